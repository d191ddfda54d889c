"""What `listener.py` runs ahead of Firecracker's snapshot, so that it has what Spacelet's has.

It becomes the module `warm_up`, whose functions the host then calls.
"""

import contextlib
import gc
import io
import os
import sys

SCRIPTS = ["/etc/spacelet/warm.py", "/etc/spacelet/rehearsal.py"]
MOUNTS = "mount -t proc proc /proc && mount -t tmpfs tmpfs /tmp && mount -t tmpfs tmpfs /home"
waiting_bash: list[int] = []


def prepare_system() -> None:
    """Gives programs the folders and variables that they expect."""
    os.environ.update(PATH="/usr/local/bin:/usr/bin:/bin", HOME="/home", LANG="C.UTF-8")
    if os.system(MOUNTS) != 0:
        raise OSError("cannot mount")
    os.chdir("/home")
    for descriptor in range(3):
        os.dup2(os.open("/dev/null", os.O_RDWR), descriptor)


def preload(modules: list[str]) -> None:
    """Imports the modules, and runs the image's own scripts."""
    for name in modules:
        with contextlib.suppress(ImportError):
            __import__(name)
    for path in filter(os.path.exists, SCRIPTS):
        with open(path) as script, contextlib.redirect_stdout(io.StringIO()):
            exec(script.read(), {"__name__": "warm"})
    gc.collect()
    gc.freeze()


def fill_page_cache(scripts: list[str]) -> None:
    """Runs each with bash, so that the files that it reads are in memory."""
    for script in scripts:
        os.waitpid(os.posix_spawnp("bash", ["bash", "-c", script], os.environ), 0)
    os.system("rm -rf /home/* /tmp/*")


def become_node(source: str, modules: list[str]) -> None:
    """Replaces this process, and passes the listening socket on."""
    os.dup2(sys.modules["listener"].listener.fileno(), 9)
    os.execvp("node", ["node", "-e", source, *modules])


def start_bash() -> None:
    """Starts a bash that waits for its script."""
    script, script_input = os.pipe()
    output, bash_output = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, script, 200), (os.POSIX_SPAWN_DUP2, bash_output, 1)]
    os.posix_spawnp("bash", ["bash", "-c", ". /proc/self/fd/200"], os.environ, file_actions=actions)
    os.close(script)
    os.close(bash_output)
    waiting_bash[:] = [script_input, output]


def run_bash(code: str) -> None:
    script_input, output = waiting_bash
    os.write(script_input, code.encode())
    os.close(script_input)
    with open(output, "rb") as stream:
        sys.stdout.write(stream.read().decode())
