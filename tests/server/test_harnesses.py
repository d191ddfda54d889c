"""Evaluation harnesses, unchanged and over TLS. scripts/test-harnesses runs these."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import CHECKOUT, KEY, configured_server, make_certificate, output_of, registry_with

pytestmark = [pytest.mark.harnesses, pytest.mark.timeout(2400)]

DOMAIN = "spacelet.localhost"
CONFIG = """
allow_builds = true
registry_mirrors = ["{registry}"]
tls = {{ certificate = "certificate.pem", key = "key.pem" }}
limits = {{ memory = "4G", disk = "1T" }}
templates.base = {{}}
profiles.default = {{ public_ports = true, ceiling = "{ceiling}" }}
"""
Run = Callable[..., str]


@pytest.fixture(scope="module")
def registry(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The address of a registry that has the image debian:essential."""
    tree = tmp_path_factory.mktemp("image")
    bootstrap = "mmdebstrap --quiet --variant=essential trixie - | tar x --exclude=./dev/*"
    subprocess.run(["bash", "-o", "pipefail", "-c", bootstrap], cwd=tree, check=True, timeout=1200)
    with registry_with(tree, "library/debian:essential") as address:
        yield address


@pytest.fixture(scope="module")
def variables(registry: str) -> Iterator[dict[str, str]]:
    """What points a client at a server whose mirror is that registry."""
    ceiling = CHECKOUT / "tests/server/ceiling.toml"
    with configured_server(CONFIG.format(registry=registry, ceiling=ceiling)) as server:
        make_certificate(server.folder, f"DNS:*.{DOMAIN}")
        server.start()
        yield {
            "E2B_DOMAIN": f"{DOMAIN}:{server.url.rsplit(':', 1)[1]}",
            "E2B_API_KEY": KEY,
            "SSL_CERT_FILE": str(server.folder / "certificate.pem"),
        }


@pytest.fixture
def run(variables: dict[str, str], tmp_path: Path) -> Run:
    """Runs a program of a harness's own Python environment, in a copy of tests/harnesses."""
    shutil.copytree(CHECKOUT / "tests/harnesses", tmp_path, dirs_exist_ok=True)
    offline = {
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "true",
        "HF_HUB_OFFLINE": "1",
    }
    env = (
        variables
        | offline
        | {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path), "PATH": os.defpath}
    )

    def run_program(harness: str, program: str, *arguments: str) -> str:
        path = Path(os.environ[f"{harness.upper()}_ENVIRONMENT"], "bin", program)
        return subprocess.check_output([path, *arguments], cwd=tmp_path, env=env, text=True)

    return run_program


def test_harbor(run: Run, tmp_path: Path) -> None:
    printed = run("harbor", "harbor", "run", "--path=task", "--agent=oracle", "--env=e2b")
    [path] = tmp_path.glob("jobs/*/*/result.json")
    result = json.loads(path.read_text())
    assert result["exception_info"] is None, printed
    assert result["verifier_result"]["rewards"] == {"reward": 1}


def test_inspect(run: Run) -> None:
    assert run("inspect", "python", "inspect_task.py") == "1.0\n"


def test_verifiers(run: Run, registry: str, tmp_path: Path) -> None:
    # verifiers takes only images, so buildah makes one of the task's Dockerfile.
    image = f"{registry}/largest-number:v1"
    storage = ["--storage-driver=vfs", f"--root={tmp_path}/images", f"--runroot={tmp_path}/run"]
    source = f"--from={registry}/library/debian:essential"
    build = ["build", "--isolation=chroot", "--tls-verify=false", source, f"--tag={image}"]
    output_of(["buildah", *storage, *build, tmp_path / "task/environment"])
    output_of(["buildah", *storage, "push", "--tls-verify=false", image])
    settings = {"type": "e2b", "image": image, "cpu": "1", "memory": "0.25"}
    runtime = [word for name, value in settings.items() for word in (f"--runtime.{name}", value)]
    run("verifiers", "vf-validate", "largest-number", *runtime, "-o", "out")
    [path] = tmp_path.glob("out/*/results.jsonl")
    assert json.loads(path.read_text())["valid"] is True, path.read_text()


def test_the_agents_sdk(run: Run) -> None:
    assert run("agents", "python", "agents_task.py") == "from a command\n42\nfrom a port\n"
