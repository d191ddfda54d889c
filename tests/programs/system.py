"""Asserts what ordinary programs expect of the system that guest-init sets up."""

import ctypes
import getpass
import os
import pty
import socket
import subprocess
import time

CLONE_NEWUSER = 0x10000000


def shell(command: str) -> str:
    """The output of a command that must succeed."""
    return subprocess.check_output(command, shell=True, text=True)


assert (getpass.getuser(), os.getresuid(), os.getresgid()) == ("user", (1000,) * 3, (1000,) * 3)
assert os.getsid(0) == os.getpgid(0) == os.getpid()
assert os.umask(0o022) == 0o022
assert shell("grep -E 'Sig(Blk|Ign)|CapEff' /proc/self/status | cut -f2").split() == ["0" * 16] * 3

with open("/dev/stdin") as stdin, open("/dev/stdout", "w") as stdout:
    stdout.write(stdin.read())

terminal, device = pty.openpty()
assert os.ttyname(device) == "/dev/pts/0"
assert os.stat("/tmp").st_dev == os.stat("/home/user").st_dev
assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"

for family, address in [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]:
    found = socket.getaddrinfo("localhost", 80, family, flags=socket.AI_ADDRCONFIG)
    assert found[0][4][0] == address
    with socket.create_server((address, 80), family=family):
        socket.create_connection((address, 80)).close()

# An orphan's entry goes only once PID 1 has reaped it.
orphan = shell("true & echo $!").strip()
while os.path.exists(f"/proc/{orphan}"):
    time.sleep(0.01)

assert ctypes.CDLL(None).unshare(CLONE_NEWUSER) == 0
