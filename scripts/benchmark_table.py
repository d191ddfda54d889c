"""Replaces the table that follows the line `<!-- scripts/benchmark GROUP -->` in a page.

Usage: benchmark_table.py PAGE GROUP SAMPLES.json
"""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Series = dict[str, Any]

TEXT_COLUMNS = ["Case", "Measure", "Time"]
OUR_COLUMNS = ["Samples", "Median", "p99", "Exits", "Faults"]
THEIR_COLUMNS = ["Firecracker", "Its exits", "Its faults"]
# With fewer, the 99th percentile is one of the few largest samples.
MIN_SAMPLES_FOR_P99 = 500


def percentile(values: list[float], percent: int) -> str:
    """By nearest rank, to three significant digits or to a whole number."""
    value = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
    decimals = sum(abs(value) < bound for bound in (99.95, 9.995, 0.9995))
    return f"{value:.{decimals}f}"


def exit_cells(series: Series) -> list[str]:
    return [str(series.get(name, "")) for name in ("exits", "faults")]


def rows(all_series: list[Series]) -> list[list[str]]:
    """Leaves out the phases, and the single everyday programs."""
    by_label: dict[tuple[str, ...], dict[str, Series]] = defaultdict(dict)
    for series in all_series:
        if not series["phase"] and not series["case"].startswith("everyday/"):
            case = series["case"] + (", from a pool" if series["pool"] else "")
            label: tuple[str, ...] = (
                case,
                f"{series['measure']}, {series['unit']}",
                series["clock"],
            )
            by_label[label][series["system"]] = series
    result = []
    for label, by_system in by_label.items():
        values = by_system["spacelet"]["values"]
        p99 = percentile(values, 99) if len(values) >= MIN_SAMPLES_FOR_P99 else ""
        row = [*label, str(len(values)), percentile(values, 50), p99]
        row += exit_cells(by_system["spacelet"])
        theirs = by_system.get("firecracker")
        row += [percentile(theirs["values"], 50), *exit_cells(theirs)] if theirs else [""] * 3
        result.append(row)
    return result


def table(body: list[list[str]]) -> list[str]:
    """Leaves out the columns that are empty."""
    names = TEXT_COLUMNS + OUR_COLUMNS + THEIR_COLUMNS
    kept = [index for index in range(len(names)) if any(row[index] for row in body)]
    rule = ["---" if index < len(TEXT_COLUMNS) else "--:" for index in kept]
    lines = [f"| {' | '.join(row[index] for index in kept)} |" for row in [names, *body]]
    return [lines[0], f"|{'|'.join(rule)}|", *lines[1:]]


def main() -> None:
    page, group, samples = sys.argv[1:]
    lines = Path(page).read_text().splitlines()
    start = lines.index(f"<!-- scripts/benchmark {group} -->") + 2
    end = start
    while lines[end].startswith("|"):
        end += 1
    lines[start:end] = table(rows(json.loads(Path(samples).read_text())["series"]))
    Path(page).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
