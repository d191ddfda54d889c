"""Uses FUSE, a tun device and io_uring, as an ordinary user and without libraries for them."""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import stat
import struct
import subprocess

libc = ctypes.CDLL(None, use_errno=True)


def serve_fuse(device: int) -> None:
    """Serves a file system in which every name is a link to `greeting`."""
    lookup, readlink, init = 1, 5, 26
    attributes = struct.pack("6Q10I", 2, 8, *[0] * 7, stat.S_IFLNK | 0o777, 1, *[0] * 5)
    answers = {
        init: struct.pack("4I2HI", 7, 22, 0, 0, 0, 0, 4096),
        lookup: struct.pack("4Q2I", 2, *[0] * 5) + attributes,
        readlink: b"greeting",
    }
    while True:
        _, opcode, unique = struct.unpack_from("IIQ", os.read(device, 1 << 17))
        answer = answers.get(opcode, b"")
        error = 0 if answer else -errno.ENOSYS
        os.write(device, struct.pack("IiQ", 16 + len(answer), error, unique) + answer)
        if opcode == readlink:
            return


def use_fuse() -> str:
    os.mkdir("fuse")
    ours, theirs = socket.socketpair()
    environment = {**os.environ, "_FUSE_COMMFD": str(theirs.fileno())}
    subprocess.run(["fusermount3", "fuse"], env=environment, pass_fds=[theirs.fileno()], check=True)
    [device] = socket.recv_fds(ours, 1, 1)[1]
    reader = subprocess.Popen(["readlink", "-n", "fuse/any"], stdout=subprocess.PIPE, text=True)
    serve_fuse(device)
    target = reader.communicate()[0]
    os.close(device)
    subprocess.run(["fusermount3", "-u", "fuse"], check=True)
    return target


def ip(*commands: str) -> None:
    subprocess.run(["sudo", "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def use_tun() -> str:
    ip("tuntap add tun0 mode tun user user", "address add 10.2.0.1/24 dev tun0")
    set_interface, tun_without_header = 0x400454CA, 0x1001
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, set_interface, struct.pack("16sH22x", b"tun0", tun_without_header))
    # A link that was up before it had a reader drops packets until a kernel worker has run.
    ip("link set tun0 up")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"ping", ("10.2.0.2", 9))
    while (packet := os.read(device, 2000))[0] >> 4 != 4:
        pass
    return packet[28:].decode()


def use_io_uring() -> str:
    """Writes to a pipe through the ring."""
    setup, enter, write, wait_for_events, entries_offset = 425, 426, 23, 1, 0x10000000
    parameters = ctypes.create_string_buffer(120)
    ring = libc.syscall(setup, 1, parameters)
    assert ring >= 0, os.strerror(ctypes.get_errno())
    [tail] = struct.unpack_from("I", parameters, 44)
    reader, writer = os.pipe()
    message = ctypes.create_string_buffer(b"ring")
    entries = mmap.mmap(ring, 64, offset=entries_offset)
    struct.pack_into("BxxxiqQI", entries, 0, write, writer, -1, ctypes.addressof(message), 4)
    struct.pack_into("I", mmap.mmap(ring, 64), tail, 1)
    assert libc.syscall(enter, ring, 1, 1, wait_for_events, None, 0) == 1
    return os.read(reader, 100).decode()


print("FUSE:", use_fuse())
print("tun:", use_tun())
print("io_uring:", use_io_uring())
