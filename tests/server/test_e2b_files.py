"""Files and watches, through E2B's Python SDK."""

import gzip
import io
import random

import pytest
from e2b import (
    FileNotFoundException,
    FilesystemEvent,
    FileType,
    InvalidArgumentException,
    Sandbox,
    SandboxException,
)
from harness import Server, eventually

BYTES = random.Random(1).randbytes(150_000) + bytes(150_000)


@pytest.fixture(scope="module")
def sandbox(e2b_variables: None) -> Sandbox:
    return Sandbox.create()


def test_bytes_survive_each_way_of_sending_them(sandbox: Sandbox) -> None:
    files = sandbox.files
    assert files.write("ways/form", BYTES).path == "/home/user/ways/form"
    files.write("~/ways/stream", io.BytesIO(BYTES))
    files.write("ways/gzip", BYTES, gzip=True)
    assert files.read("ways/form", format="bytes") == BYTES
    assert b"".join(files.read("ways/stream", format="stream")) == BYTES
    assert files.read("ways/gzip", format="bytes", gzip=True) == BYTES
    written = files.write_files([{"path": "a/é ü", "data": "é"}, {"path": "/tmp/b", "data": ""}])
    assert [files.read(entry.path) for entry in written] == ["é", ""]
    assert [entry.name for entry in written] == ["é ü", "b"]


def test_entries_are_described_moved_and_removed(sandbox: Sandbox) -> None:
    files = sandbox.files
    assert files.make_dir("tree/inner")
    assert not files.make_dir("tree/inner")
    files.write("tree/old", "four")
    moved = files.rename("tree/old", "tree/inner/new")
    assert (moved.type, moved.size, moved.permissions) == (FileType.FILE, 4, "-rw-r--r--")
    sandbox.commands.run("ln -s ../tree/inner tree/link; ln -s loop tree/loop")
    assert [entry.name for entry in files.list("tree")] == ["inner", "link", "loop"]
    assert [entry.name for entry in files.list("tree", depth=2)] == ["inner", "new", "link", "loop"]
    link = files.get_info("tree/link")
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)
    assert link.symlink_target == "/home/user/tree/inner"
    files.remove("tree")
    files.remove("tree")
    assert not files.exists("tree")
    with pytest.raises(FileNotFoundException):
        files.read("tree/inner/new")


def test_any_path_can_be_used_and_the_named_account_owns_what_is_made(sandbox: Sandbox) -> None:
    files = sandbox.files
    files.write("/app/site/index.html", "hello")
    files.write("/top", "hello")
    assert {files.get_info(path).owner for path in ["/app", "/app/site/index.html", "/top"]} == {
        "user"
    }
    assert files.write("private", "mine", user="root").path == "/root/private"
    assert files.read("/root/private") == "mine"
    files.remove("/app")
    assert not files.exists("/app")


def test_what_is_refused_leaves_the_files_as_they_were(sandbox: Sandbox, server: Server) -> None:
    sandbox.files.write("kept", "old")
    with pytest.raises(InvalidArgumentException, match="4000 bytes"):
        sandbox.files.write("kept", "new", metadata={"a": "b" * 4000})
    with pytest.raises(InvalidArgumentException):
        sandbox.files.make_dir("kept")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.remove("")
    with server.client("") as client:
        truncated, headers = gzip.compress(BYTES)[:-3], {"Content-Encoding": "gzip"}
        assert client.post(
            sandbox.upload_url("kept"), content=truncated, headers=headers
        ).is_client_error
    assert sandbox.files.read("kept") == "old"


def test_a_signed_url_opens_one_path_for_one_purpose(sandbox: Sandbox, server: Server) -> None:
    upload = sandbox.upload_url("signed", use_signature_expiration=600)
    download = sandbox.download_url("signed")
    with server.client("") as client:
        client.post(upload, files={"file": ("other", b"hello")}).raise_for_status()
        assert client.get(download).text == "hello"
        client.post(upload, files=[("file", ("other", b"hello"))] * 2)
        assert not sandbox.files.exists("other")
        for refused in [
            upload,
            download.replace("path=signed", "path=other"),
            download + "&username=root",
            sandbox.download_url("signed", use_signature_expiration=-10),
        ]:
            assert client.get(refused).status_code == 401


def test_a_watch_reports_each_change_once(sandbox: Sandbox) -> None:
    sandbox.files.make_dir("watched/inner")
    watch = sandbox.files.watch_dir("watched", recursive=True, include_entry=True)
    events: list[FilesystemEvent] = []

    def has_received(count: int) -> bool:
        events.extend(watch.get_new_events())
        return len(events) >= count

    sandbox.files.write("watched/inner/file", "four")
    eventually(lambda: has_received(2))
    sandbox.files.remove("watched/inner/file")
    eventually(lambda: has_received(3))
    assert [
        (event.type.value, event.name, event.entry and event.entry.size) for event in events
    ] == [
        ("create", "inner/file", 4),
        ("write", "inner/file", 4),
        ("remove", "inner/file", None),
    ]
    watch.stop()
    with pytest.raises(SandboxException):
        watch.stop()
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("nowhere")


def test_metadata_follows_its_file_until_that_is_replaced(sandbox: Sandbox) -> None:
    setting = "import os; os.setxattr('by-command', 'user.e2b.author', b'C. D.')"
    sandbox.commands.run(f'touch by-command; python3 -c "{setting}"')
    assert sandbox.files.get_info("by-command").metadata == {"author": "C. D."}
    metadata = {"author": "A. B.", "empty": "", "long": "x" * 3800}
    assert sandbox.files.write("tagged/a", "", metadata=metadata).metadata == metadata
    sandbox.commands.run("cd tagged; mv a b; touch c")
    assert [entry.metadata for entry in sandbox.files.list("tagged")] == [metadata, None]
    sandbox.files.write("tagged/b", "")
    assert sandbox.files.get_info("tagged/b").metadata is None
