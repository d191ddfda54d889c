"""Adds the `spacelet` binary to a wheel, where there is one to add.

`scripts/package` names a release's files in SPACELET_WHEEL_TREE. Without that, a build from a
checkout compiles the binary if this machine can run it and has Cargo. Any other wheel is the
client alone.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CLIENT_ONLY = "SPACELET_CLIENT_ONLY"


class AddBinary(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        checkout = Path(self.root, "../../..").resolve()
        if tree := os.environ.get("SPACELET_WHEEL_TREE"):
            binary = Path(tree, "bin/spacelet")
            # The binary looks for its files in ../lib/spacelet.
            for folder in ["lib/spacelet", "share/doc/spacelet"]:
                build_data["shared_data"][str(Path(tree, folder))] = folder
            system = os.environ["SPACELET_WHEEL_PLATFORM"]
        elif version != "editable" and can_compile(checkout):
            binary = compile_binary(checkout)
            system = "linux_x86_64"
        else:
            return
        build_data["shared_scripts"][str(binary)] = "spacelet"
        build_data["tag"] = f"py3-none-{system}"


def can_compile(checkout: Path) -> bool:
    return (
        not os.environ.get(CLIENT_ONLY)
        and (sys.platform, platform.machine()) == ("linux", "x86_64")
        and (checkout / "vmm/Cargo.toml").exists()
        and shutil.which("cargo") is not None
    )


def compile_binary(checkout: Path) -> Path:
    command = "cargo build --release --locked -p spacelet-api"
    built = subprocess.run(
        [*command.split(), "--message-format=json-render-diagnostics"],
        cwd=checkout,
        stdout=subprocess.PIPE,
        check=False,
    )
    if built.returncode != 0:
        raise RuntimeError(f"`{command}` failed; set {CLIENT_ONLY}=1 to install the client alone")
    executables = (json.loads(line).get("executable") for line in built.stdout.splitlines())
    return next(Path(path) for path in executables if path and Path(path).name == "spacelet")
