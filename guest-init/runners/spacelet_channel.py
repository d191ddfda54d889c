"""For a Python context: reports and interrupts. guest-init's `interpreter.rs` has the format."""

import _thread
import os
import sys


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except Exception:  # The cell may have closed or replaced it.
            pass


class Channel:
    """Writes reports, and defers an interrupt so that it stops the cell and never a report."""

    def __init__(self) -> None:
        self.reports: int | None = None
        self.lock = _thread.allocate_lock()
        self.pid = os.getpid()
        self.main_thread = _thread.get_ident()
        self.number = 0
        # How often a cell has been interrupted, which code that swallows the exception can check.
        self.interrupts = 0
        self.is_running = self.is_sending = self.is_interrupted = False

    def open(self, path: str) -> None:
        """Reports are dropped until this is called."""
        self.reports = os.open(path, os.O_WRONLY)

    def is_in_child(self) -> bool:
        """Whether a cell has forked this process, which then can't report."""
        return os.getpid() != self.pid

    def on_interrupt(self, *_: object) -> None:
        self.is_interrupted = self.is_sending
        if self.is_running and not self.is_sending:
            self.interrupts += 1
            raise KeyboardInterrupt

    def send(self, kind: str, fields: "dict[str, bytes] | None" = None) -> None:
        if self.is_in_child() and kind == "display" and fields and "text/plain" in fields:
            print(fields["text/plain"].decode(errors="replace"))
        flush_streams()
        if self.reports is None or self.is_in_child():
            return
        body = b"".join(
            b"%d %b\n%b" % (len(value), name.encode(), value)
            for name, value in (fields or {}).items()
        )
        is_main = _thread.get_ident() == self.main_thread
        with self.lock:
            self.is_sending = is_main
            try:
                rest = memoryview(f"{kind} {self.number} {len(body)}\n".encode() + body)
                while rest:
                    rest = rest[os.write(self.reports, rest) :]
            finally:
                self.is_sending = False
        if is_main and self.is_interrupted:
            self.on_interrupt()
