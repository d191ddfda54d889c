"""Fails on an import that runs upward or closes a circle, between crates or between modules."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

from modules import Crate, RustPath

Imports = dict[tuple[RustPath, RustPath], str]

# From the top down. A crate depends only on those after it, and never on those beside its name.
CRATES: dict[str, list[str]] = {
    "spacelet-tests": [],
    "spacelet-api": ["kvm-ioctls", "utoipa", "utoipa-axum"],
    "spacelet-server": ["clap", "spacelet-emulator", "spacelet-benches"],
    "spacelet-emulator": ["spacelet-benches", "spacelet-vmm"],
    "spacelet-benches": [],
    "spacelet-vmm": ["hyper", "kvm-ioctls"],
    "spacelet-worker": ["tokio", "spacelet-image"],
    "spacelet-machine": ["tokio", "spacelet-image"],
    "spacelet-mount": ["tokio", "spacelet-image"],
    "spacelet-error": [],
    "spacelet-guest-kernel": [],
    "spacelet-image": [],
    "spacelet-cluster": [],
    "spacelet-store": [],
    "spacelet-proxy": ["spacelet-devices", "spacelet-protocol"],
    "spacelet-devices": ["kvm-ioctls", "tokio"],
    "spacelet-guest-init": [],
    "spacelet-protocol": [],
}

# A crate's top modules in layers, from the top down. Those of one layer don't import each other,
# and those that are not named lie below them all.
MODULE_LAYERS: dict[str, list[list[str]]] = {
    "spacelet-server": [["serving"], ["router"], ["v1", "e2b", "mcp", "ports", "forwarding"]],
}


def show(module: RustPath) -> str:
    return "::".join(module) or "the crate's root"


def check_dependencies(crate: str, dependencies: list[str]) -> Iterator[str]:
    if crate not in CRATES:
        yield f"{crate} needs a place in CRATES, in scripts/imports/check.py"
        return
    order = list(CRATES)
    for dependency in dependencies:
        if dependency in order[: order.index(crate)]:
            yield f"{crate} depends upward on {dependency}"
        elif dependency in CRATES[crate]:
            yield f"{crate} must not depend on {dependency}"


def check_layers(imports: Imports, layers: list[list[str]]) -> Iterator[str]:
    depths = {name: depth for depth, layer in enumerate(layers) for name in layer}
    for (source, target), place in imports.items():
        if not source or not target or source[0] == target[0] or target[0] not in depths:
            continue
        if depths.get(source[0], len(layers)) >= depths[target[0]]:
            yield f"{place}: {show(source)} imports {show(target)}, which is not below it"


def between_siblings(imports: Imports) -> Imports:
    """The same imports, between the two sibling modules that hold their ends."""
    lifted: Imports = {}
    for (source, target), place in imports.items():
        for depth, (left, right) in enumerate(zip(source, target, strict=False), start=1):
            if left != right:
                lifted.setdefault((source[:depth], target[:depth]), place)
                break
    return lifted


def find_circles(imports: Imports) -> Iterator[str]:
    importers = defaultdict(set)
    for source, target in imports:
        importers[target].add(source)
    while True:
        try:
            TopologicalSorter(importers).prepare()
            return
        except CycleError as error:
            circle = list(pairwise(error.args[1]))
        steps = [f"\n  {imports[step]}: {show(step[0])} imports {show(step[1])}" for step in circle]
        yield "a circle of imports:" + "".join(sorted(steps))
        for source, target in circle:
            importers[target].remove(source)


def check_modules(root_file: Path, layers: list[list[str]]) -> list[str]:
    imports = Crate(root_file).imports()
    circles = [*find_circles(imports), *find_circles(between_siblings(imports))]
    return [*check_layers(imports, layers), *dict.fromkeys(circles)]


def main() -> int:
    command = ["cargo", "metadata", "--no-deps", "--format-version", "1"]
    metadata = json.loads(subprocess.check_output(command))
    problems: list[str] = []
    for package in metadata["packages"]:
        name = package["name"]
        needed = [entry["name"] for entry in package["dependencies"] if entry["kind"] != "dev"]
        problems += check_dependencies(name, needed)
        for target in package["targets"]:
            if target["kind"] in (["lib"], ["bin"]):
                root_file = Path(target["src_path"]).relative_to(Path.cwd())
                problems += check_modules(root_file, MODULE_LAYERS.get(name, []))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
