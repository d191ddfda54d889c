"""The examples in the manual."""

import os
import re
import shutil
from pathlib import Path

import httpx
import pytest
from harness import CHECKOUT, HERE, Server, make_certificate, output_of, spacelet, startup_error


def blocks(page: str, language: str) -> str:
    text = (CHECKOUT / "docs" / page).read_text()
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", ["api.md", "server.md", "operating.md", "command-line.md"])
def test_the_commands_print_what_they_say(
    server: Server, api: httpx.Client, tmp_path: Path, page: str
) -> None:
    (tmp_path / "spacelet").symlink_to(spacelet())
    # Only the first key can manage keys, and only the purge of another removes what is left.
    key = (
        server.key
        if page in ["server.md", "operating.md"]
        else api.headers["Authorization"].split()[1]
    )
    env = {"SPACELET_URL": server.url, "SPACELET_API_KEY": key}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    script = blocks(page, "sh")
    output = output_of(["bash", "-euo", "pipefail", "-c", script], env=env, cwd=tmp_path)
    promised = re.findall(r"# prints: (.*)", script)
    assert promised and re.search(".*".join(map(re.escape, promised)), output, re.DOTALL), output


def test_the_config_passes_every_check(tmp_path: Path) -> None:
    make_certificate(tmp_path)
    shutil.copy(HERE / "ceiling.toml", tmp_path)
    # The key is checked last.
    error = startup_error(tmp_path, blocks("server.md", "toml"), {"SPACELET_API_KEY": "short"})
    assert "16 or more" in error
