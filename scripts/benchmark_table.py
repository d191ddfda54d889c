"""Replaces one benchmark's rows in the table of results.

Usage: benchmark_table.py PAGE BENCHMARK SAMPLES.json
"""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

HEADER = "| Benchmark | Case | Measure | Time | Samples | Median | p99 | Firecracker's median |"
# With fewer, the 99th percentile is one of the few largest samples.
MIN_SAMPLES_FOR_P99 = 500


def percentile(values: list[float], percent: int) -> str:
    """By nearest rank, to three significant digits or to a whole number."""
    value = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
    decimals = sum(abs(value) < bound for bound in (99.95, 9.995, 0.9995))
    return f"{value:.{decimals}f}"


def rows(benchmark: str, all_series: list[dict[str, Any]]) -> list[str]:
    samples: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(dict)
    for series in all_series:
        if not series["phase"]:
            case = series["case"] + (", from a pool" if series["pool"] else "")
            key = (case, f"{series['measure']}, {series['unit']}", series["clock"])
            samples[key][series["system"]] = series["values"]
    lines = []
    for label, by_system in samples.items():
        ours = by_system["spacelet"]
        p99 = percentile(ours, 99) if len(ours) >= MIN_SAMPLES_FOR_P99 else ""
        theirs = percentile(by_system["firecracker"], 50) if "firecracker" in by_system else ""
        cells = [benchmark, *label, str(len(ours)), percentile(ours, 50), p99, theirs]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    page, benchmark, samples = sys.argv[1:]
    lines = Path(page).read_text().splitlines()
    table = range(lines.index(HEADER), lines.index("", lines.index(HEADER)))
    old = [index for index in table if lines[index].startswith(f"| {benchmark} |")]
    start = old[0] if old else table.stop
    new = rows(benchmark, json.loads(Path(samples).read_text())["series"])
    lines[start : start + len(old)] = new
    Path(page).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
