"""The server that a program starts for itself when it is given none.

The server exits when its standard input ends. Only this process holds that pipe, so the server
ends with it, however it ends. Forked children use the same server for as long as it lasts.
"""

import collections
import contextlib
import json
import os
import sys
import threading
from typing import IO

from ._endpoint import Endpoint
from .errors import PrivateServerError

KEPT_MESSAGES = 20
EXIT_WAIT_SECONDS = 1.0

# The writing ends of the servers' standard inputs. No fork happens while they change.
_pipes: set[int] = set()
_pipes_lock = threading.RLock()


def _close_pipe(pipe: int) -> None:
    with _pipes_lock:
        _pipes.remove(pipe)
        os.close(pipe)


class PrivateServer:
    def __init__(self) -> None:
        # These are slow to import, and a client of another server needs neither.
        import subprocess

        from ._binary import find_binary

        command = [find_binary(), "serve", "--private"]
        self._owner = os.getpid()
        self._messages: collections.deque[str] = collections.deque(maxlen=KEPT_MESSAGES)
        self._endpoint: Endpoint | None = None
        self._announced = threading.Event()
        self._ended = threading.Event()
        with _pipes_lock:
            stdin, self._pipe = os.pipe()
            _pipes.add(self._pipe)
            try:
                # In a session of its own, Ctrl-C at the terminal doesn't reach it.
                self._process = subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    bufsize=0,
                    start_new_session=True,
                )
            except OSError as error:
                _close_pipe(self._pipe)
                raise PrivateServerError(f"{command[0]} can't start: {error}") from error
            finally:
                os.close(stdin)
        threading.Thread(target=self._watch, name="spacelet-server", daemon=True).start()

    def _watch(self) -> None:
        stdout, stderr = self._process.stdout, self._process.stderr
        assert stdout and stderr
        relay = threading.Thread(target=self._relay, args=[stderr], daemon=True)
        relay.start()
        with stdout:
            line = stdout.readline()
            try:
                announcement = json.loads(line)
                self._endpoint = Endpoint(announcement["socket"], announcement["key"])
                self._announced.set()
            except (ValueError, KeyError, TypeError):
                if line:
                    self._messages.append("It printed something other than its address.\n")
                    self._process.kill()
            self._process.wait()
        _close_pipe(self._pipe)
        relay.join(EXIT_WAIT_SECONDS)
        self._ended.set()
        self._announced.set()

    def _relay(self, stderr: IO[bytes]) -> None:
        """Passes on the server's messages through `sys.stderr`, so that a notebook shows them."""
        with stderr:
            for line in stderr:
                message = line.decode(errors="replace")
                self._messages.append(message)
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    sys.stderr.write(message)

    def is_usable(self) -> bool:
        if self._owner == os.getpid():
            return not self._ended.is_set()
        return self._endpoint is not None and os.path.exists(self._endpoint.name)

    def known_endpoint(self) -> Endpoint | None:
        return self._endpoint

    def wait_for_endpoint(self) -> Endpoint:
        self._announced.wait()
        if self._endpoint is None:
            raise self._error()
        return self._endpoint

    def raise_if_ended(self) -> None:
        """After a connection fails, this gives the better explanation, if there is one."""
        if self._owner == os.getpid() and self._ended.wait(EXIT_WAIT_SECONDS):
            raise self._error()

    def _error(self) -> PrivateServerError:
        summary = f"the private server ended with the status {self._process.returncode}"
        messages = "".join(self._messages).strip()
        return PrivateServerError(f"{summary}:\n{messages}" if messages else summary)


_current: PrivateServer | None = None


def private_server() -> PrivateServer:
    """This program's server. It is started if there is none, or the last one has ended."""
    global _current
    with _pipes_lock:
        if _current is None or not _current.is_usable():
            _current = PrivateServer()
        return _current


def _leave_servers_to_parent() -> None:
    for pipe in _pipes:
        os.close(pipe)
    _pipes.clear()
    global _pipes_lock
    _pipes_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _pipes_lock.acquire(),
        after_in_parent=lambda: _pipes_lock.release(),
        after_in_child=_leave_servers_to_parent,
    )
