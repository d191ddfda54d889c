"""Prints the inode numbers of things from both layers. With an argument, it first changes them."""

import os
import subprocess
import sys

# The last two are hard links to one file.
OF_IMAGE = [
    "/etc/apt",
    "/etc/issue",
    "/etc/motd",
    "/srv",
    "/usr/bin/perlbug",
    "/usr/bin/perlthanks",
]
RENAMED = ["/etc/apt", "/etc/issue", "/etc/greeting", "/served", *OF_IMAGE[-2:]]
NEW = ["/tmp/folder", "/tmp/folder/inner", "/tmp/folder/file", "/etc/apt/link"]
CHANGES = """
touch /etc/apt/new
echo changed >>/etc/issue
mv /etc/motd /etc/greeting
mv /srv /served
echo '# changed' >>/usr/bin/perlbug
mkdir -p /tmp/folder/inner
touch /tmp/folder/file
ln -s new /etc/apt/link
"""


def sudo(script: str) -> None:
    subprocess.run(["sudo", "sh", "-ec", script], check=True)


def number(path: str) -> int:
    folder, name = os.path.split(path)
    with os.scandir(folder) as entries:
        listed = next(entry.inode() for entry in entries if entry.name == name)
    status = os.lstat(path)
    assert (status.st_ino, status.st_dev) == (listed, os.stat("/").st_dev), path
    return listed


def numbers(paths: list[str]) -> list[int]:
    return [number(path) for path in paths]


if sys.argv[1:]:
    before = numbers(OF_IMAGE)
    sudo(CHANGES)
    assert numbers(RENAMED) == before
    new = numbers(NEW)
    sudo("sync; echo 3 >/proc/sys/vm/drop_caches")
    assert numbers(RENAMED + NEW) == before + new

with open("/usr/bin/perlthanks") as other_name:
    assert other_name.read().endswith("# changed\n")
found = numbers(RENAMED + NEW)
assert len(set(found)) == len(found) - 1
print(found)
