"""The warm context: a Python context that is started before the snapshot, and waits for its job.

It is a process apart from the warm Python, so that programs see nothing of IPython. It imports the
template's modules itself, once its shell exists, since libraries look for a notebook on import.
"""

import gc
import importlib
import os
import site
import sys
import time

from spacelet_context import Context
from spacelet_hidden import HiddenModules
from spacelet_preload import folder_stamp, load_template, local_modules_changed, receive_job

OOM_SCORE_FILE = "/proc/self/oom_score_adj"
KILL_FIRST = "1000"


def package_stamps(folders: "list[str]") -> "list[object]":
    """Changes when a package is installed, upgraded or removed."""
    return [folder_stamp(folder) for folder in folders]


def swap_oom_score(score: str) -> str:
    with open(OOM_SCORE_FILE, "r+") as file:
        previous = file.read()
        file.seek(0)
        file.write(score)
    return previous


def forget_start_up() -> None:
    """Renews what standard modules have noted of the time and the variables."""
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None
    if "logging" in sys.modules:
        logging = vars(sys.modules["logging"])
        is_in_nanoseconds = isinstance(logging.get("_startTime"), int)
        logging["_startTime"] = time.time_ns() if is_in_nanoseconds else time.time()


def main() -> None:
    imports = os.environ.pop("SPACELET_IMPORTS").split()
    hidden_imports = os.environ.pop("SPACELET_HIDDEN_IMPORTS").split()
    channel = int(os.environ.pop("SPACELET_CHANNEL"))
    context = Context()
    context.shell.warm_up(lambda: load_template(imports))
    importlib.invalidate_caches()  # Each cell calls it, and the first call imports much.
    # A hidden `random` would bypass the import hook by which a context reseeds it in a copy.
    importlib.import_module("random")
    HiddenModules(hidden_imports)
    folders = [*sys.path, *site.getsitepackages(), site.getusersitepackages()]
    # Uploads change the working folder, whose preloaded modules have stamps of their own.
    folders = [folder for folder in folders if os.path.abspath(folder) != os.getcwd()]
    stamps = package_stamps(folders)
    # A program that needs this memory gets it, and a context then starts cold.
    oom_score = swap_oom_score(KILL_FIRST)
    gc.collect()
    gc.freeze()
    os.write(channel, b"0\n")

    _, script, arguments = receive_job(channel)
    swap_oom_score(oom_score)
    if package_stamps(folders) != stamps or local_modules_changed():
        os.dup2(context.numbers, 0)
        os.execv(sys.executable, [sys.executable, script, *arguments])
    forget_start_up()
    context.serve(arguments[-1])


main()
