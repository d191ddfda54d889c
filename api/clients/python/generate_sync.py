"""Makes the blocking client, in src/spacelet/_sync, from the async one. It needs ruff.

Usage: generate_sync.py [--check]    --check only fails if a file is out of date
"""

import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent / "src/spacelet"
WRITTEN_TWICE = ("__init__.py", "runtime.py")
REPLACEMENTS = {
    r"\basync (def|for|with)\b": r"\1",
    r"\bawait ": "",
    r"\bAsyncGenerator\[(\w+(?:\.\w+)?), None\]": r"Generator[\1, None, None]",
    r"\bAsyncGenerator\b": "Generator",
    r"\baclosing\b": "closing",
    r"\b__a(enter|exit)__\b": r"__\1__",
}


def ruff(source: str, path: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", f"--stdin-filename={path}"]
    return subprocess.check_output(command, input=source, text=True)


def translate(original: Path, target: Path) -> str:
    source = original.read_text()
    for pattern, replacement in REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    source = f"# Made by generate_sync.py from _async/{original.name}. Edit that file.\n{source}"
    return ruff(ruff(source, target, "check", "--fix-only"), target, "format")


def main(is_check: bool) -> None:
    names = {path.name for path in PACKAGE.glob("_*sync/*.py")}.difference(WRITTEN_TWICE)
    for name in sorted(names):
        original = PACKAGE / "_async" / name
        target = PACKAGE / "_sync" / name
        if not original.exists():
            sys.exit(f"{target} has no original, so remove it")
        source = translate(original, target)
        if target.exists() and target.read_text() == source:
            continue
        if is_check:
            sys.exit(f"{target} is out of date, so run {__file__}")
        target.write_text(source)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit(__doc__)
    main(is_check=bool(sys.argv[1:]))
