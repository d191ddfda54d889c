"""Uses a directory in many ways, and prints each result. It must be the same on any file system."""

import errno
import fcntl
import mmap
import os
import shutil
import socket
import sqlite3
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path


def show(action: Callable[[], object]) -> None:
    try:
        print(action())
    except OSError as error:
        print(errno.errorcode[error.errno or 0])


def names() -> None:
    os.makedirs("a/b")
    Path("a/b/file").write_text("one")
    os.symlink("b/file", "a/link")
    os.link("a/b/file", "a/hard")
    print(os.stat("a/b/file").st_nlink, os.path.samefile("a/hard", "a/link"))
    Path("a/hard").write_text("two")
    print(Path("a/link").read_text(), os.readlink("a/link"))
    os.utime("a/link", (1, 2), follow_symlinks=False)
    print(os.lstat("a/link").st_mtime)
    os.rename("a/b", "a/c")
    show(lambda: Path("a/link").read_text())
    show(lambda: os.rmdir("a"))
    show(lambda: os.mkdir("a"))
    show(lambda: os.rename("a", "a/c/d"))
    show(lambda: Path("x" * 256).touch())
    Path(os.fsdecode(b"\xff \n")).touch()
    print(sorted(os.listdir(b".")))
    print(all(entry.inode() == os.lstat(entry).st_ino for entry in os.scandir("a")))
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
        listener.bind("socket")
        listener.listen()
        client.connect("socket")
    print(stat.filemode(os.stat("fifo").st_mode), stat.filemode(os.stat("socket").st_mode))
    os.mkdir("many")
    for index in range(150):
        os.symlink("x", f"many/{index:040}")
    print(len(set(os.listdir("many"))))
    shutil.rmtree("many")


def contents() -> None:
    data = bytes(range(251)) * 12_000
    Path("large").write_bytes(data)
    shutil.copy2("large", "copy")
    with open("copy", "r+b") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        print(zlib.crc32(file.read()) == zlib.crc32(data))
        file.truncate(5000)
        with mmap.mmap(file.fileno(), 0) as memory:
            memory[4090:4100] = b"0123456789"
        os.posix_fallocate(file.fileno(), 0, 6000)
        os.fsync(file.fileno())
    with open("copy", "ab") as file:
        file.write(b"end")
    print(zlib.crc32(Path("copy").read_bytes()))
    descriptor = os.open("sealed", os.O_CREAT | os.O_WRONLY, 0o444)
    print(os.write(descriptor, b"written"), os.close(descriptor))
    show(lambda: Path("sealed").write_text(""))
    os.chmod("sealed", 0)
    os.chmod("sealed", 0o640)
    os.utime("sealed", ns=(1, 2_000_000_003))
    print(oct(os.stat("sealed").st_mode), os.stat("sealed").st_mtime_ns, Path("sealed").owner())
    with tempfile.TemporaryFile(dir=".") as unnamed:
        unnamed.write(b"kept")
        unnamed.seek(0)
        print(unnamed.read(), os.fstat(unnamed.fileno()).st_nlink)


def locks() -> None:
    with open("large") as first, open("large") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        show(lambda: fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB))
        fcntl.flock(first, fcntl.LOCK_UN)
        show(lambda: fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB))
    with tempfile.TemporaryFile(dir=".") as unnamed:
        fcntl.lockf(unnamed, fcntl.LOCK_EX)
        sys.stdout.flush()
        if os.fork() == 0:
            show(lambda: fcntl.lockf(unnamed, fcntl.LOCK_EX | fcntl.LOCK_NB))
            sys.stdout.flush()
            os._exit(0)
        os.wait()
    for mode in "delete", "wal":
        with sqlite3.connect(f"{mode}.db") as database:
            database.execute(f"pragma journal_mode={mode}")
            database.execute("create table numbers as select 42")
        print(sqlite3.connect(f"{mode}.db").execute("select * from numbers").fetchall())


os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
names()
contents()
locks()
print("done")
