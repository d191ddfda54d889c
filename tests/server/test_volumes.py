"""Volumes, in /v1 and through E2B's SDK."""

import io
import os
from collections.abc import Iterator

import httpx
import pytest
from calls import crash, create, ok, problem_of, sh
from e2b import Sandbox, Volume
from e2b.exceptions import AuthenticationException, NotFoundException, VolumeException
from harness import Server, eventually

VOLUME = "/v1/volumes/data"
READ_ONLY = {"volume": "data", "path": "/data"}
WRITABLE = READ_ONLY | {"writable": True}
ODDITIES = """
import os
os.chdir("/data")
os.symlink("/etc", "absolute")
os.symlink("../../keys", "relative")
os.symlink("loop", "loop")
os.makedirs("locked/" + "d/" * 30)
os.chmod("locked/d", 0)
"""


def read(api: httpx.Client, path: str) -> bytes:
    return api.get(f"{VOLUME}/files", params={"path": path}).raise_for_status().content


def test_files_without_a_sandbox(api: httpx.Client, server: Server) -> None:
    ok(api.post("/v1/volumes", json={"name": "data"}))
    data = bytes(range(256)) * 40_000
    info = ok(api.put(f"{VOLUME}/files?path=a/b/é", content=data))
    assert (info["path"], info["size"], info["mode"]) == ("/a/b/é", len(data), 0o644)
    assert read(api, "/a/b/é") == data
    assert 0 <= ok(api.get(VOLUME))["stored_bytes"] - len(data) < 1 << 20

    def broken_body() -> Iterator[bytes]:
        yield b"half"
        raise InterruptedError

    with pytest.raises(InterruptedError):
        api.put(f"{VOLUME}/files?path=a/b/é", content=broken_body())
    assert read(api, "a/b/é") == data

    ok(api.put(f"{VOLUME}/folders?path=a/c/d"))
    first = ok(api.get(f"{VOLUME}/folders?path=a&limit=1"))
    second = ok(api.get(f"{VOLUME}/folders?path=a&after={first['next']}"))
    assert [item["path"] for item in first["items"] + second["items"]] == ["/a/b", "/a/c"]
    for method, path in [("GET", "a"), ("PUT", "a"), ("GET", "../x"), ("DELETE", "/")]:
        reply = api.request(method, f"{VOLUME}/files", params={"path": path})
        assert problem_of(reply) == (400, "invalid")
    ok(api.delete(f"{VOLUME}/files?path=a"))
    assert problem_of(api.get(f"{VOLUME}/files/info?path=a")) == (404, "not_found")

    with server.client() as stranger:
        assert problem_of(stranger.get(VOLUME)) == (404, "not_found")
        reply = stranger.post("/v1/sandboxes", json={"mounts": [READ_ONLY]})
        assert problem_of(reply) == (404, "not_found")
    for mounts, status in [
        ([{"volume": "/etc", "path": "/data"}], 404),
        ([{"volume": "..", "path": "/data"}], 404),
        ([{"client_folder": "/etc", "path": "/data"}], 404),
        ([{"path": "/data"}], 400),
        ([READ_ONLY | {"path": "relative"}], 400),
        ([READ_ONLY, WRITABLE], 400),
    ]:
        assert problem_of(api.post("/v1/sandboxes", json={"mounts": mounts}))[0] == status
    ok(api.delete(VOLUME))
    assert ok(api.get("/v1/volumes"))["items"] == []


def test_sandboxes_share_a_volume_that_outlasts_them(api: httpx.Client) -> None:
    ok(api.post("/v1/volumes", json={"name": "data"}))
    writer = create(api, mounts=[WRITABLE], timeout_seconds=3600)
    reader = create(api, mounts=[READ_ONLY], timeout_seconds=3600)
    ok(api.put(f"{VOLUME}/files?path=log", content=b"api\n"))
    sh(api, writer, "echo writer >>/data/log; sync")
    assert sh(api, reader, "! touch /data/new && cat /data/log") == "api\nwriter\n"

    ok(api.post(f"{reader}/pause"))
    crash(api, writer)
    ok(api.post(f"{writer}/resume", json={"recover": True}))
    sh(api, writer, f"echo recovered >>/data/log; python3 -c '{ODDITIES}'")
    ok(api.delete(writer))
    assert problem_of(api.delete(VOLUME)) == (409, "conflict")
    ok(api.post(f"{reader}/resume"))
    assert sh(api, reader, "cat /data/log") == "api\nwriter\nrecovered\n"
    ok(api.delete(reader))

    kinds = [item["kind"] for item in ok(api.get(f"{VOLUME}/folders?path=/"))["items"]]
    assert kinds == ["link", "folder", "file", "link", "link"]
    for path, status in [
        ("absolute/passwd", 403),
        ("relative/first.json", 403),
        ("loop/file", 400),
        ("log/file", 400),
    ]:
        for method in ["GET", "PUT", "DELETE"]:
            reply = api.request(method, f"{VOLUME}/files", params={"path": path})
            assert problem_of(reply)[0] == status, reply.text
    assert ok(api.get(VOLUME))["stored_bytes"] >= 35 * 4096
    ok(api.delete(VOLUME))


@pytest.mark.one_server
def test_a_guests_writes_count_against_the_quota(server: Server) -> None:
    with server.client() as admin:
        key = ok(admin.post("/v1/keys", json={"name": "test", "profile": "small"}))
        with server.client(key["secret"]) as api:
            folder = (
                server.data / "volumes" / ok(api.post("/v1/volumes", json={"name": "data"}))["id"]
            )
            mounts = [WRITABLE, READ_ONLY | {"path": "/read"}]
            sandbox = create(api, mounts=mounts, timeout_seconds=3600)
            fill = "! dd if=/dev/zero of=/data/large bs=1M count=40 conv=fsync 2>&1"
            assert "quota exceeded" in sh(api, sandbox, fill)
            assert 0 < (folder / "large").stat().st_size <= 16 << 20
            reply = api.put(f"{VOLUME}/files?path=more", content=bytes(8 << 20))
            assert problem_of(reply) == (409, "disk_full")

            # A deleted file counts while any mount has it open.
            size = (folder / "large").stat().st_size
            hold = "exec 3</read/large; rm /data/large; exec sleep 1000"
            ok(api.post(f"{sandbox}/processes", json={"command": ["sh", "-c", hold]}))
            eventually(lambda: not (folder / "large").exists())
            eventually(lambda: ok(api.get(VOLUME))["stored_bytes"] >= size)
            sh(api, sandbox, "pkill -x sleep")
            eventually(lambda: ok(api.get(VOLUME))["stored_bytes"] < size)
            sh(api, sandbox, "dd if=/dev/zero of=/data/small bs=1M count=5")
        ok(admin.post(f"/v1/keys/{key['id']}/purge"))
    assert not folder.exists()


@pytest.mark.usefixtures("e2b_variables")
def test_e2bs_volume_calls(server: Server) -> None:
    volume = Volume.create("shared")
    assert [(info.name, info.volume_id) for info in Volume.list()] == [("shared", volume.volume_id)]
    assert Volume.get_info(volume.volume_id).domain == server.url.replace(
        "http://127.0.0.1", "localhost"
    )
    volume = Volume.connect(volume.volume_id)
    volume.make_dir("/a/b", force=True, mode=0o750)
    volume.write_file("/a/b/note", "old", uid=1000, gid=1000, mode=0o600)
    info = volume.write_file("/a/b/note", io.BytesIO("é".encode()))
    assert (info.name, info.type.value, info.size, info.mode) == ("note", "file", 2, 0o600)
    assert volume.update_metadata("/a/b/note", mode=0o640).mode == 0o640
    assert [entry.path for entry in volume.list("/", depth=2)] == ["/a", "/a/b"]
    assert volume.get_info("/a/b").mode == 0o750 and not volume.exists("/none")
    with pytest.raises(VolumeException, match="exists"):
        volume.write_file("/a/b/note", "new", force=False)
    with pytest.raises(VolumeException, match="exists"):
        volume.make_dir("/a")
    with pytest.raises(VolumeException, match="uid or gid"):
        volume.update_metadata("/a", uid=0)
    with pytest.raises(NotFoundException):
        volume.make_dir("/none/below")
    with pytest.raises(AuthenticationException):
        volume.read_file("/a/b/note", token=os.environ["E2B_API_KEY"])

    sandbox = Sandbox.create(volume_mounts={"/mnt/shared": volume})
    assert sandbox.get_info().volume_mounts == [{"name": "shared", "path": "/mnt/shared"}]
    assert sandbox.files.read("/mnt/shared/a/b/note") == "é"
    sandbox.files.write("/mnt/shared/a/uploaded", "by the SDK")
    sandbox.commands.run("stat -c %u:%g /mnt/shared/a >/mnt/shared/owner")
    with pytest.raises(VolumeException, match="mounted by"):
        Volume.destroy(volume.volume_id)
    sandbox.kill()
    assert volume.read_file("/a/uploaded") == "by the SDK"
    assert b"".join(volume.read_file("/owner", format="stream")) == b"1000:1000\n"
    volume.remove("/a")
    assert [entry.name for entry in volume.list("/")] == ["owner"]
    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)
