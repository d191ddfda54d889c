"""The TypeScript client: its own tests, and its README's examples with the installed tarball."""

import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from harness import CHECKOUT, TIMEOUT, Server, output_of

CLIENT = CHECKOUT / "api/clients/typescript"
REAL_SERVER_TESTS = CLIENT / "test/real-server.test.mjs"


@pytest.fixture(scope="module")
def tarball(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Packing also compiles the client, which its own tests import."""
    folder = tmp_path_factory.mktemp("npm")
    output_of(["npm", "pack", "--silent", "--pack-destination", folder, CLIENT])
    [packed] = folder.glob("spacelet-*.tgz")
    return packed


@pytest.fixture
def env(server: Server, api: httpx.Client) -> dict[str, str]:
    key = api.headers["Authorization"].split()[1]
    return {**os.environ, "SPACELET_URL": server.url, "SPACELET_API_KEY": key}


def run_node_tests(files: list[Path], env: dict[str, str] | None = None) -> None:
    flags = ["--test", "--test-concurrency=4", "--test-reporter=spec"]
    subprocess.run(["node", *flags, *files], check=True, timeout=TIMEOUT, env=env)


@pytest.mark.usefixtures("tarball")
def test_with_a_fake_server() -> None:
    run_node_tests(sorted(set(CLIENT.glob("test/*.test.mjs")) - {REAL_SERVER_TESTS}))


@pytest.mark.usefixtures("tarball")
def test_with_a_real_server(server: Server, env: dict[str, str]) -> None:
    run_node_tests([REAL_SERVER_TESTS], env | {"FIRST_KEY": server.key})


def test_the_tarball_runs_the_readmes_examples(
    tarball: Path, api: httpx.Client, env: dict[str, str], tmp_path: Path
) -> None:
    (tmp_path / "package.json").write_text('{"type": "module"}')
    output_of(["npm", "install", "--offline", "--no-audit", "--no-fund", tarball], cwd=tmp_path)
    readme = (tmp_path / "node_modules/spacelet/README.md").read_text()
    examples = re.findall(r"^```(js|ts)\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    assert {language for language, _ in examples} == {"js", "ts"}
    for number, (language, code) in enumerate(examples):
        (tmp_path / f"{number}.{language}").write_text(code)

    tools = CHECKOUT / "node_modules"
    flags = ["--strict", "--skipLibCheck", "--module", "node16", "--target", "es2022"]
    types = ["--lib", "es2022", "--typeRoots", str(tools / "@types")]
    compiler = [tools / ".bin/tsc", *tmp_path.glob("*.ts")]
    subprocess.run([*compiler, *flags, *types], check=True, timeout=TIMEOUT, cwd=tmp_path)
    for number, (_, code) in enumerate(examples):
        printed = output_of(["node", f"{number}.js"], cwd=tmp_path, env=env)
        assert printed.splitlines() == re.findall(r"// prints: (.*)", code)
    # `await using` has removed them.
    assert api.get("/v1/sandboxes").json()["items"] == []
