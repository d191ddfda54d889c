"""The warm Python runner: waits for a job, then becomes `python3 FILE` or `python3 -c CODE`.

guest-init starts `python3 -m program` with this file as `sitecustomize`. For `-m`, the interpreter
fetches `runpy._run_module_as_main` and calls it. Here the fetch waits for the job, and the call
reaches the user's code through built-in callables alone. So no frame of ours is ever on the stack,
and the interpreter itself prints tracebacks, joins threads and chooses the exit status.

Only modules that every start of Python loads may stay in `sys.modules`. Others would hide the
user's modules of the same name, so the common standard modules are loaded as hidden modules. What
an image preloads does stay, so a program beside a module of the same name starts cold.
"""

# ruff: noqa: E402, SIM105 - when a module is imported matters here, and so does which

import io
import os
import site
import stat
import sys

_LOADED_AT_START = set(sys.modules)

import linecache
from _collections import defaultdict  # type: ignore[import-not-found]
from _frozen_importlib_external import SourceFileLoader
from _functools import partial  # type: ignore[import-not-found]

from quick_exit import QuickExit
from spacelet_cow_holder import CowHolder
from spacelet_heap import use_up_free_blocks
from spacelet_hidden import HiddenModules
from spacelet_preload import (
    LOCAL_MODULES,
    TRAINING_SCRIPT,
    folder_stamp,
    load_template,
    local_modules_changed,
    read_all,
    receive_job,
    run_script,
)

for _name in set(sys.modules) - _LOADED_AT_START:
    del sys.modules[_name]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

FOLDER, _has_path, _image_path = os.environ.pop("PYTHONPATH").partition(":")
if _has_path:
    os.environ["PYTHONPATH"] = _image_path
IMPORTS = os.environ.pop("SPACELET_IMPORTS").split()
HIDDEN_IMPORTS = os.environ.pop("SPACELET_HIDDEN_IMPORTS").split()
CHANNEL = int(os.environ.pop("SPACELET_CHANNEL"))
QUICK_EXIT = QuickExit(os.environ.pop("SPACELET_EXIT_FIFO"))
SIGKILL = 9


class NeedsColdStart(Exception):
    """Only an interpreter that starts afresh would do the right thing."""


class ProgramCall(partial):  # type: ignore[misc]
    """The interpreter drops it when the program ends, before it handles the program's exception."""

    is_file = False

    def __del__(self) -> None:
        QUICK_EXIT.note_ending()
        # `python3 FILE` flushes at this point.
        for name in ("stderr", "stdout") if self.is_file else ():
            try:
                getattr(sys, name).flush()
            except Exception:  # The interpreter's last flush, at exit, reports the error.
                pass


def frameless_callable(code: "CodeType") -> object:
    """A callable that ignores its arguments and runs `code` as `__main__`."""
    run = partial(exec, code, vars(sys.modules["__main__"]))
    # `format` allows spare arguments, and looking up the missing key calls `run`.
    result = defaultdict(run)
    QUICK_EXIT.watch(code, result, HIDDEN.release)
    call = ProgramCall("{0[0]}".format, result)
    call.is_file = sys.argv[0] != "-c"
    return call


def user_packages_stamp() -> "int | None":
    """Changes when the user's site-packages folder, which start-up reads, does."""
    return folder_stamp(site.getusersitepackages())


def preload() -> "frozenset[str]":
    """Imports and runs what the template asks for, and returns the top-level modules added."""
    before = set(sys.modules)
    if not load_template(IMPORTS):
        return frozenset()
    __import__("ctypes")  # For `CowHolder`.
    # A preloaded `runpy` is replaced by `RunpyStub`, and is imported again when needed.
    return frozenset(name for name in set(sys.modules) - before if "." not in name)


def shadows_any(folder: str, modules: "frozenset[str]") -> bool:
    """Whether an import might find one of `modules` in `folder` first."""
    for name in os.listdir(folder) if modules else ():
        if name.partition(".")[0] in modules:
            path = os.path.abspath(os.path.join(folder, name))
            if not name.endswith((".py", ".pyc", ".so")):
                path = os.path.join(path, "__init__.py")
            if path not in LOCAL_MODULES and os.path.exists(path):
                return True
    return False


def compile_program(source: "str | bytes", name: str) -> "CodeType":
    """Prints warnings only after a success, since after a failure a cold start repeats them."""
    stderr = sys.stderr
    sys.stderr = warnings = io.StringIO()
    try:
        code = compile(source, name, "exec", dont_inherit=True)
    finally:
        sys.stderr = stderr
    if warnings.tell():
        stderr.write(warnings.getvalue())
    return code


def check_leaves_openssl_alone(source: str) -> None:
    """OpenSSL is loaded already, so it would miss the variables that a program sets for it."""
    if "OPENSSL_CONF" in source or "OPENSSL_MODULES" in source:
        raise NeedsColdStart


def prepare_file(path: str) -> "CodeType":
    """Does what `python3 FILE` does ahead of running a plain source file."""
    full_path = os.path.join(os.getcwd(), path)
    if path.endswith(".pyc") or not stat.S_ISREG(os.stat(path).st_mode):
        raise NeedsColdStart
    source = read_all(os.open(path, os.O_RDONLY))
    # The interpreter reads files more strictly than `compile` reads bytes, and knows lone CRs.
    check_leaves_openssl_alone(source.decode())
    code = compile_program(source.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), full_path)
    sys.path[0] = os.path.dirname(os.path.realpath(full_path))
    vars(sys.modules["__main__"]).update(
        __loader__=SourceFileLoader("__main__", full_path),
        __file__=full_path,
        __cached__=None,
    )
    return code


def prepare_code(source: str) -> "CodeType":
    """Does what `python3 -c CODE` does ahead of running it."""
    check_leaves_openssl_alone(source)
    source += "\n"
    code = compile_program(source, "<string>")
    sys.path[0] = ""
    # From 3.13 on, tracebacks quote the code. Early releases key it by name.
    lines = HIDDEN.modules.get("linecache", linecache)
    register = getattr(lines, "_register_code", None)
    if register:
        sys.modules["linecache"] = lines
        key = code if hasattr(lines, "_interactive_cache") else "<string>"
        register(key, source, "<string>")
    return code


def wait_for_program() -> "CodeType":
    """Tells guest-init that all is ready, and sets up the job that comes after the snapshot."""
    stamp = user_packages_stamp()
    # First uses build tables and bind symbols. guest-init discards the output.
    exec(compile_program("print(1 + 1, flush=True)", "<string>"), {})
    cow_holder = CowHolder() if PRELOADED else None
    QUICK_EXIT.freeze(use_up_free_blocks)
    cow_holder_pid = cow_holder.start() if cow_holder else 0
    if cow_holder_pid:
        # This copies the pages that a first program is likely to write to, so they lie together.
        run_script(TRAINING_SCRIPT)
        QUICK_EXIT.freeze(list)
    os.write(CHANNEL, b"%d\n" % cow_holder_pid)

    kind, source, arguments = receive_job(CHANNEL)
    start = [source] if kind == "file" else ["-c", source]
    sys.argv[:] = [start[0], *arguments]
    sys.orig_argv = [sys.executable, *start, *arguments]
    try:
        if user_packages_stamp() != stamp:
            raise NeedsColdStart
        folder = os.path.dirname(os.path.realpath(source)) if PRELOADED and kind == "file" else "."
        if shadows_any(folder, PRELOADED) or local_modules_changed():
            raise NeedsColdStart
        return prepare_file(source) if kind == "file" else prepare_code(source)
    except Exception:  # A cold interpreter reports the error in its own way.
        if cow_holder_pid:
            os.kill(cow_holder_pid, SIGKILL)
        os.execv(sys.executable, sys.orig_argv)


class RunpyStub:
    """Stands in for the module `runpy`, once."""

    @property
    def _run_module_as_main(self) -> object:
        del sys.modules["runpy"]
        return frameless_callable(wait_for_program())


sys.path.remove(FOLDER)
sys.path_importer_cache.pop(FOLDER, None)
del sys.modules["sitecustomize"]
try:
    __import__("sitecustomize")  # The image's own.
finally:
    # In `finally`, so that `site` still gets the import's error: it ignores a missing module, and
    # reports any other error.
    PRELOADED = preload()
    HIDDEN = HiddenModules(HIDDEN_IMPORTS)
    sys.modules["runpy"] = RunpyStub()  # type: ignore[assignment]
