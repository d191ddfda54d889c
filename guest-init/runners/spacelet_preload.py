"""What the warm Python and the warm context share: a template's preloading, and reading a job."""

import io
import os
import sys

PRELOAD_SCRIPT = "/etc/spacelet/warm.py"
TRAINING_SCRIPT = "/etc/spacelet/rehearsal.py"
LOCAL_MODULES: "dict[str, tuple[int, int] | None]" = {}


def read_all(descriptor: int) -> bytes:
    """Reads to the end, and closes the descriptor."""
    with io.FileIO(descriptor) as file:
        return file.readall()


def run_script(path: str) -> None:
    """Runs one of the image's scripts, if it has it. guest-init discards the output."""
    if os.path.exists(path):
        exec(compile(read_all(os.open(path, os.O_RDONLY)), path, "exec"), {"__name__": "warm"})
        sys.stdout.flush()


def file_stamp(path: str) -> "tuple[int, int] | None":
    """Changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def folder_stamp(path: str) -> "int | None":
    """Changes when an entry is added to the folder, or is removed."""
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def import_template_modules(names: "list[str]") -> None:
    """Imports as a program in the working folder would, and notes the modules that are there."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    for name in names:
        __import__(name)
    sys.path.remove(folder)
    sys.path_importer_cache.pop(folder, None)
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and path.startswith(os.path.join(folder, name.partition(".")[0])):
            LOCAL_MODULES[path] = file_stamp(path)


def local_modules_changed() -> bool:
    for path, known in LOCAL_MODULES.items():  # noqa: SIM110 - a generator costs page faults
        if file_stamp(path) != known:
            return True
    return False


def load_template(imports: "list[str]") -> bool:
    """Imports and runs what the template asks for. Returns whether there was anything."""
    if not imports and not os.path.exists(PRELOAD_SCRIPT):
        return False
    if imports:
        import_template_modules(imports)
    run_script(PRELOAD_SCRIPT)
    run_script(TRAINING_SCRIPT)
    return True


def reseed() -> None:
    """Reseeds the generators that an image may have imported."""
    for name in ("random", "numpy.random"):
        if name in sys.modules:
            sys.modules[name].seed()
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["_name_sequence"] = None


def receive_job(channel: int) -> "tuple[str, str, list[str]]":
    """Waits for the job, sets its variables and reseeds. Returns its kind, source and arguments."""
    kind, source, count, *rest = read_all(channel).decode().split("\0")[:-1]
    variables = rest[int(count) :]
    for index in range(0, len(variables), 2):
        os.environ[variables[index]] = variables[index + 1]
    reseed()
    return kind, source, rest[: int(count)]
