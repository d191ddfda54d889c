"""Finds the `spacelet` program."""

import os
import shutil
import sys
from importlib import metadata

from .errors import PrivateServerError


def installed_with_package() -> str | None:
    """The wheel for Linux installs it as a script, whose directory need not be on the PATH."""
    try:
        files = metadata.files("spacelet") or []
    except metadata.PackageNotFoundError:
        return None
    paths = (os.path.normpath(str(file.locate())) for file in files if file.name == "spacelet")
    return next(filter(os.path.isfile, paths), None)


def find_binary() -> str:
    if chosen := os.environ.get("SPACELET_BINARY"):
        if found := shutil.which(chosen):
            return found
        raise PrivateServerError(f"SPACELET_BINARY is {chosen!r}, which is not a program")
    if sys.platform != "linux":
        raise PrivateServerError(
            "sandboxes run only on Linux, so set SPACELET_URL and SPACELET_API_KEY to use a server"
        )
    if found := installed_with_package() or shutil.which("spacelet"):
        return found
    raise PrivateServerError(
        "SPACELET_URL is not set, and the program `spacelet` is neither in this package nor on the "
        "PATH. Set SPACELET_URL and SPACELET_API_KEY to use a server, install the package's wheel "
        "for Linux on x86-64, or set SPACELET_BINARY to the program's path"
    )
