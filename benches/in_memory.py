"""For benchmarks in counted time."""

import os
import shutil
import tempfile
from pathlib import Path


def move_server_to_memory() -> Path:
    """The counted clock jumps whenever the machine waits for a disk, and timeouts then expire."""
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    home = os.environ.get("SPACELET_HOME")
    cache = Path(home, "cache") if home else caches / "spacelet"
    folder = tempfile.mkdtemp(dir="/dev/shm")
    for pattern in ("base-*", "kernel-*"):
        for entry in cache.glob(pattern):
            shutil.copytree(entry, Path(folder, "cache", entry.name), symlinks=True)
    binary = shutil.copy(os.environ["SPACELET_BINARY"], folder)
    os.environ.update(
        SPACELET_BINARY=binary, SPACELET_HOME=folder, SPACELET_SCRATCH=folder, TMPDIR=folder
    )
    return Path(folder)
