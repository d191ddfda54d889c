"""Skips the interpreter's teardown after a program has finished, if that has no visible effect.

Teardown costs far more than a short program. So the last `atexit` hook flushes the standard streams
and writes to the exit FIFO. guest-init then reports the status, and kills the process later. In any
doubtful case the interpreter exits as usual.

Objects from before the snapshot are frozen, so that the collector lists only the program's own.
"""

import _thread
import _warnings
import atexit
import gc
import sys
from _signal import SIG_BLOCK, pause, pthread_sigmask, valid_signals  # type: ignore
from io import BufferedRandom, BufferedWriter
from posix import O_WRONLY, closerange, getpid, listdir, write
from posix import open as open_descriptor

from spacelet_finalizers import close_all, unfinished

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType

# C modules that have nothing to do at the end of the process.
STATELESS_MODULES = frozenset(
    """_ast _asyncio _bisect _blake2 _bz2 _collections _contextvars _csv _datetime _decimal
    _elementtree _functools _hashlib _heapq _json _locale _lzma _md5 _opcode _operator _pickle
    _posixsubprocess _queue _random _sha1 _sha2 _sha3 _socket _sre _ssl _statistics _string
    _struct _suggestions _sysconfig _tokenize _typing _uuid _zoneinfo array atexit binascii cmath
    errno fcntl gc grp itertools math pwd pyexpat resource select termios unicodedata
    zlib""".split()  # noqa: SIM905
)
# Before this version a connection has no finalizer to be found by, though it has to be closed.
if sys.version_info >= (3, 12):  # noqa: UP036
    STATELESS_MODULES |= {"_sqlite3"}
# Listing more objects than this could take memory that the program has left no room for.
MAX_BLOCKS = 1_000_000
SIGNALS = tuple(valid_signals())


def exit_status(error: BaseException) -> "int | None":
    """The status of a program that `error` has ended, or None if that is not certain."""
    if type(error) is not SystemExit:
        return 1 if isinstance(error, Exception) and sys.excepthook is sys.__excepthook__ else None
    code = error.code
    if code is None:
        return 0
    if type(code) in (int, bool) and 0 <= int(code) <= 255:
        return int(code)
    return 1 if type(code) is str else None


def needs_no_teardown(module: object) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None or spec.name in STATELESS_MODULES:
        return True
    return not (spec.origin == "built-in" or str(spec.origin).endswith(".so"))


class OnRemoval:
    """An entry of `sys.modules` that calls `action` once the teardown has removed every module."""

    def __init__(self, action: "Callable[[], None]") -> None:
        self.action = action

    def __del__(self) -> None:
        self.action()


class QuickExit:
    """Create it before any other `atexit` hook is registered, so that it runs after them all."""

    def __init__(self, exit_fifo: str) -> None:
        self.exit_fifo = exit_fifo
        self.is_possible = atexit._ncallbacks() == 0
        self.pid = getpid()
        self.warning_filters = list(_warnings.filters)
        self.streams = sys.stdout, sys.stderr
        self.modules: frozenset[str] = frozenset()
        self.c_library = None
        self.allocated: list[object] = []
        self.result: dict[int, object] = {}
        self.status: int | None = None
        self.release_modules: Callable[[], object] = tuple
        atexit.register(self.on_exit)

    def freeze(self, allocate: "Callable[[], object]") -> None:
        """Call it once everything that the snapshot is to hold has been loaded. What `allocate`
        returns, after the garbage is freed, is frozen too."""
        self.modules = frozenset(sys.modules)
        if "ctypes" in sys.modules:
            self.c_library = sys.modules["ctypes"].CDLL(None)
        # The collector forgets an empty dict, so the program's globals stay unfrozen.
        main = vars(sys.modules["__main__"])
        main_items = dict(main)
        main.clear()
        gc.collect()
        writers = [
            value for value in gc.get_objects() if type(value) in (BufferedWriter, BufferedRandom)
        ]
        # Any further writer is a file that the image has opened, and the program may write to it.
        self.is_possible &= sum(not writer.closed for writer in writers) <= len(self.streams)
        del writers
        self.allocated.append(allocate())
        gc.freeze()
        main.update(main_items)
        self.collections = gc.get_stats()
        self.sentinel: list[object] = []

    def watch(
        self, code: "CodeType", result: "dict[int, object]", release_modules: "Callable[[], object]"
    ) -> None:
        """Call it as `code` starts. `result` gets an entry if the program returns.
        `release_modules` is called ahead of a full teardown."""
        self.code = code
        self.result = result
        self.release_modules = release_modules
        self.module_count = len(sys.modules)

    def note_ending(self) -> None:
        """Call it as the program ends, while the interpreter still holds its exception, if any."""
        if self.result:
            self.status = 0
        elif sys.version_info >= (3, 12) and not self.has_too_many_objects():  # noqa: UP036
            # From that version on, an exception has its traceback even before it is caught.
            errors = [
                value
                for value in gc.get_objects()
                if issubclass(type(value), BaseException)
                and (traceback := BaseException.__traceback__.__get__(value))  # type: ignore
                and traceback.tb_frame.f_code is self.code
            ]
            if len(errors) == 1:
                self.status = exit_status(errors[0])

    def needs_full_teardown(self) -> bool:
        return bool(
            not self.is_possible
            or getpid() != self.pid
            or _thread._count()
            or gc.callbacks
            or gc.get_debug()
            or sys.stdout is not self.streams[0]
            or sys.stderr is not self.streams[1]
            or self.has_modules_needing_teardown()
            or self.has_too_many_objects()
            # A missing sentinel means that the program has frozen objects too, and so hidden them.
            or id(self.sentinel) not in map(id, gc.get_objects())
        )

    def has_usual_filters(self) -> bool:
        """The teardown warns of each file that was left open, which the usual filters ignore."""
        return bool(sys.modules.get("warnings", _warnings).filters == self.warning_filters)

    # In the next two methods, the first test saves a short program many page faults.

    def has_modules_needing_teardown(self) -> bool:
        modules = sys.modules
        return len(modules) != self.module_count and not all(
            needs_no_teardown(modules[name]) for name in modules.keys() - self.modules
        )

    def has_too_many_objects(self) -> bool:
        may_have = gc.get_stats() != self.collections or gc.get_count()[0] > MAX_BLOCKS
        return may_have and sys.getallocatedblocks() > MAX_BLOCKS

    def report_and_sleep(self, status: int) -> None:
        fifo = open_descriptor(self.exit_fifo, O_WRONLY)
        pthread_sigmask(SIG_BLOCK, SIGNALS)
        closerange(3, fifo)
        # A Python that was built without `close_range` tries each number in the range.
        closerange(fifo + 1, max(map(int, listdir("/proc/self/fd"))) + 1)
        write(fifo, b"0%c" % status)
        while True:
            pause()

    def on_exit(self) -> None:
        # This holds the program's globals, whose files must be closed in order, not as a cycle.
        self.result = {}
        try:
            if self.status is not None and not self.needs_full_teardown():
                left = unfinished(gc.get_objects())
                if not left or (self.has_usual_filters() and close_all(left)):
                    for stream in self.streams:
                        stream.flush()
                    if self.c_library:
                        self.c_library.fflush(None)
                    self.report_and_sleep(self.status)
                if self.has_usual_filters():
                    sys.modules[__name__ + " hook"] = OnRemoval(self.collect)  # type: ignore
                    return
        except Exception:  # The interpreter will hit the same error, and report it.
            pass
        self.unfreeze()

    def collect(self) -> None:
        """Frees the program's objects, and the far more numerous frozen ones only if it has to."""
        gc.collect()
        try:
            if all(type(value) is OnRemoval for value in unfinished(gc.get_objects())):
                # The streams are frozen too, so nothing else would flush them.
                for stream in self.streams:
                    stream.flush()
                return
        except Exception:  # The full teardown will hit the same error.
            pass
        self.unfreeze()

    def unfreeze(self) -> None:
        """Otherwise frozen cycles that hold the program's objects would never be finalized."""
        self.release_modules()
        gc.unfreeze()
