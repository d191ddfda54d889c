"""Spares a program that has finished the interpreter's teardown, when that could show no effect.

Taking the interpreter apart costs far more than a short program. So the last `atexit` hook flushes
the standard streams and says farewell to guest-init, which reports status 0 and kills it later.
Any doubt leaves the ending to the interpreter.

Objects from before the snapshot are frozen, so that the collector lists only the program's own.
"""

import _thread
import atexit
import gc
import sys
from _signal import SIG_BLOCK, pause, pthread_sigmask, valid_signals  # type: ignore
from _weakref import CallableProxyType, ProxyType, ReferenceType
from io import (
    BufferedRandom,
    BufferedReader,
    BufferedWriter,
    BytesIO,
    FileIO,
    StringIO,
    TextIOWrapper,
)
from posix import O_WRONLY, closerange, getpid, write
from posix import open as open_descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILES = (BufferedRandom, BufferedReader, BufferedWriter, FileIO, TextIOWrapper)
GENERATOR = type(it for it in "")
# Modules in C that keep nothing for the end of the process.
PLAIN_MODULES = frozenset(
    """_ast _asyncio _bisect _blake2 _bz2 _collections _contextvars _csv _datetime _decimal
    _elementtree _functools _hashlib _heapq _json _locale _lzma _md5 _opcode _operator _pickle
    _posixsubprocess _queue _random _sha1 _sha2 _sha3 _socket _sre _ssl _statistics _string _struct
    _suggestions _sysconfig _tokenize _typing _uuid _zoneinfo array atexit binascii cmath errno
    fcntl gc grp itertools math pwd pyexpat resource select termios unicodedata zlib""".split()  # noqa: SIM905
)
# Their weak references' callbacks only prune their own tables.
BOOKKEEPERS = frozenset(["_weakrefset", "importlib._bootstrap", "logging", "weakref"])
BUILT_IN_BOOKKEEPERS = frozenset(["_destroy", "clear_locals"])
# Listing more objects than this could take memory that the program has left no room for.
MOST_BLOCKS = 1_000_000
SIGNALS = tuple(valid_signals())


def has_last_word(objects: "list[object]") -> bool:
    """Whether the end of one of these would run code."""
    suspects = set(filter(is_suspect, set(map(type, objects))))
    return bool(suspects) and not all(is_spent(it) for it in objects if type(it) in suspects)


def is_suspect(kind: type) -> bool:
    # The second attribute marks a C library that ctypes has loaded.
    has_finalizer = hasattr(kind, "__del__") or hasattr(kind, "_func_flags_")
    return has_finalizer or issubclass(kind, (ReferenceType, ProxyType, CallableProxyType))


def is_spent(suspect: "Any") -> bool:
    kind = type(suspect)
    if kind in FILES:
        return bool(suspect.closed)
    if kind is GENERATOR:
        return suspect.gi_frame is None
    if not issubclass(kind, ReferenceType) or hasattr(kind, "__del__"):
        return kind in (BytesIO, StringIO)
    callback = suspect.__callback__
    if isinstance(callback, type(len)):
        return callback.__name__ in BUILT_IN_BOOKKEEPERS
    return callback is None or getattr(callback, "__module__", None) in BOOKKEEPERS


def is_plain(module: object) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None or spec.name in PLAIN_MODULES:
        return True
    return not (spec.origin == "built-in" or str(spec.origin).endswith(".so"))


class QuickExit:
    """Make it before any other `atexit` hook, so that it runs after them all."""

    def __init__(self, farewell: str) -> None:
        self.farewell = farewell
        self.is_possible = atexit._ncallbacks() == 0
        self.pid = getpid()
        self.streams = sys.stdout, sys.stderr
        self.modules: frozenset[str] = frozenset()
        self.c_library = None
        self.result: dict[int, object] = {}
        atexit.register(self.leave)

    def freeze(self) -> None:
        """Call it once everything that the snapshot is to hold has been loaded."""
        self.modules = frozenset(sys.modules)
        if "ctypes" in sys.modules:
            self.c_library = sys.modules["ctypes"].CDLL(None)
        gc.collect()
        writers = [it for it in gc.get_objects() if type(it) in (BufferedWriter, BufferedRandom)]
        # The image has opened a file of its own, to which the program may write.
        self.is_possible &= sum(not it.closed for it in writers) <= len(self.streams)
        del writers
        gc.freeze()
        self.collections = gc.get_stats()
        self.sentinel: list[object] = []

    def watch(self, result: "dict[int, object]") -> None:
        """Call it as the program starts. `result` gets an entry if the program returns."""
        self.result = result
        self.module_count = len(sys.modules)

    def teardown_matters(self) -> bool:
        return bool(
            not self.is_possible
            or getpid() != self.pid
            or _thread._count()
            or gc.callbacks
            or gc.get_debug()
            or sys.stdout is not self.streams[0]
            or sys.stderr is not self.streams[1]
            or self.has_odd_modules()
            or self.has_too_many_objects()
            # If it is missing, the program has frozen objects too, and so hidden them.
            or id(self.sentinel) not in map(id, objects := gc.get_objects())
            or has_last_word(objects)
        )

    # The first test in each of these two spares a short program many page faults.

    def has_odd_modules(self) -> bool:
        modules = sys.modules
        return len(modules) != self.module_count and not all(
            is_plain(modules[name]) for name in modules.keys() - self.modules
        )

    def has_too_many_objects(self) -> bool:
        may_have = gc.get_stats() != self.collections or gc.get_count()[0] > MOST_BLOCKS
        return may_have and sys.getallocatedblocks() > MOST_BLOCKS

    def say_farewell(self) -> None:
        fifo = open_descriptor(self.farewell, O_WRONLY)
        pthread_sigmask(SIG_BLOCK, SIGNALS)
        closerange(3, fifo)
        closerange(fifo + 1, 2**31 - 1)
        write(fifo, b"0")
        while True:
            pause()

    def leave(self) -> None:
        try:
            if self.result and not self.teardown_matters():
                for stream in self.streams:
                    stream.flush()
                if self.c_library:
                    self.c_library.fflush(None)
                self.say_farewell()
        except Exception:  # The interpreter meets the same trouble, and reports it.
            pass
        # It holds the program's globals, whose files must be closed in order and not as a cycle.
        self.result = {}
        # Or cycles that hold the program's globals would never be finalized.
        gc.unfreeze()
