import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    (root / "notes").mkdir()
    for index in range(3):
        (root / "notes" / f"day{index}.txt").write_text("line\n" * (index + 1))
    for path in sorted(root.rglob("*.txt")):
        print(path.relative_to(root), len(path.read_text().splitlines()))
