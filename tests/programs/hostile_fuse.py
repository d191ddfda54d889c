"""Sends forged FUSE requests to a mount's server, which connects to vsock port 7000."""

import os
import socket
import struct
import sys

ROOT = 1
LOOKUP, SETATTR, SYMLINK, MKNOD, MKDIR, UNLINK, RMDIR = 1, 4, 6, 8, 9, 10, 11
LINK, OPEN, READ, WRITE, CREATE, READDIR, RENAME2 = 13, 14, 15, 16, 35, 28, 45
HELLO = 0x10000
SET_MODE, SET_SIZE, SET_TIMES = 0x1, 0x8, 0x30
WHITEOUT = 4

listener = socket.socket(socket.AF_VSOCK)
listener.bind((socket.VMADDR_CID_ANY, 7000))
listener.listen()
print(flush=True)
stream = listener.accept()[0].makefile("rwb")


def send(opcode: int, node: int, body: bytes) -> None:
    stream.write(struct.pack("<IIQQ16x", 40 + len(body), opcode, 1, node) + body)
    stream.flush()


def call(opcode: int, node: int, body: bytes) -> bytes | None:
    """The body of the reply, or None for an error."""
    send(opcode, node, body)
    while True:
        length, code, _ = struct.unpack("<IiQ", stream.read(16))
        reply = stream.read(length - 16)
        if code <= 0:
            return reply if code == 0 else None


def name(text: str) -> bytes:
    return text.encode() + b"\0"


def first_id(reply: bytes | None) -> int:
    return int.from_bytes((reply or b"")[:8], "little")


def look_up(parent: int, text: str) -> int:
    return first_id(call(LOOKUP, parent, name(text)))


def open_file(node: int, flags: int) -> bytes | None:
    return call(OPEN, node, struct.pack("<I4x", flags))


def create(parent: int, text: str, mode: int = 0o644) -> bytes | None:
    return call(CREATE, parent, struct.pack("<II8x", os.O_RDWR | os.O_TRUNC, mode) + name(text))


def make_node(parent: int, text: str, mode: int) -> bytes | None:
    return call(MKNOD, parent, struct.pack("<II8x", mode, os.makedev(1, 3)) + name(text))


def set_attributes(node: int, fields: int, mode: int = 0o777) -> bytes | None:
    return call(SETATTR, node, struct.pack("<I64xI16x", fields, mode))


def rename(old: tuple[int, str], new: tuple[int, str], flags: int = 0) -> bytes | None:
    return call(RENAME2, old[0], struct.pack("<QI4x", new[0], flags) + name(old[1]) + name(new[1]))


def write(node: int, handle: int) -> bytes | None:
    return call(WRITE, node, struct.pack("<QQI20x", handle, 0, 1) + b"!")


def link(node: int, parent: int, text: str) -> bytes | None:
    return call(LINK, parent, struct.pack("<Q", node) + name(text))


def changes_at(parent: int, text: str) -> list[bytes | None]:
    return [
        create(parent, text),
        make_node(parent, text, 0o100644),
        call(MKDIR, parent, struct.pack("<I4x", 0o755) + name(text)),
        call(SYMLINK, parent, name(text) + name("x")),
        call(UNLINK, parent, name(text)),
        call(RMDIR, parent, name(text)),
        link(look_up(ROOT, "fifo"), parent, text),
        rename((parent, text), (ROOT, "taken")),
        rename((ROOT, "fifo"), (parent, text)),
    ]


def report(replies: list[bytes | None]) -> None:
    allowed = [index for index, reply in enumerate(replies) if reply is not None]
    print(allowed or "all refused")


def change() -> None:
    file = look_up(ROOT, "set-id")
    handle = first_id(open_file(file, os.O_RDONLY))
    assert handle
    replies = changes_at(ROOT, "new") + changes_at(ROOT, "set-id") + changes_at(ROOT, "folder")
    replies += [open_file(file, os.O_WRONLY), write(file, handle)]
    replies += [set_attributes(file, fields) for fields in (SET_MODE, SET_SIZE, SET_TIMES)]
    open_file(file, os.O_RDONLY | os.O_TRUNC)
    report(replies)


def escape() -> None:
    to_folder = look_up(ROOT, "link")
    to_file = look_up(ROOT, "link-to-secret")
    assert to_folder and to_file
    places = [(ROOT, text) for text in ("..", "../new", "../outside/secret", "link/secret", "/")]
    places += [(to_folder, "secret"), (to_folder, "new"), (999, "secret")]
    replies = []
    for parent, text in places:
        replies += [call(LOOKUP, parent, name(text)), *changes_at(parent, text)]
    replies += [
        call(READDIR, to_folder, struct.pack("<QQI20x", 0, 0, 4096)),
        open_file(to_file, os.O_RDONLY),
        open_file(look_up(ROOT, "fifo"), os.O_RDWR),
        create(ROOT, "link-to-secret"),
        set_attributes(to_file, SET_MODE),
        set_attributes(to_file, SET_SIZE),
        make_node(ROOT, "character", 0o20666),
        make_node(ROOT, "block", 0o60666),
        rename((ROOT, "fifo"), (ROOT, "new"), WHITEOUT),
        link(look_up(ROOT, "set-id"), ROOT, "kept"),
    ]
    report(replies)


def set_id() -> None:
    program = look_up(ROOT, "set-id")
    assert write(program, first_id(open_file(program, os.O_WRONLY)))
    assert create(ROOT, "created", 0o6755)
    assert make_node(ROOT, "made", 0o106755)
    assert set_attributes(first_id(make_node(ROOT, "changed", 0o100644)), SET_MODE, 0o6755)
    print("done")


def race() -> None:
    seen = set()
    rounds = 0
    while rounds < 60 or not seen:
        rounds += 1
        folder = look_up(ROOT, "swapped")
        file = look_up(folder, "secret")
        set_attributes(folder, SET_MODE, 0o700)
        set_attributes(file, SET_MODE | SET_TIMES, 0o600)
        create(folder, "new")
        if handle := first_id(open_file(file, os.O_RDONLY)):
            seen.add(call(READ, file, struct.pack("<QQI20x", handle, 0, 100)))
    print(list(seen))


stream.read(16)
# A `Hello`: user 0, group 0, ids from 2, and no state.
send(HELLO, 0, bytes([0, 0, 2, 0]))
{"change": change, "escape": escape, "set-id": set_id, "race": race}[sys.argv[1]]()
