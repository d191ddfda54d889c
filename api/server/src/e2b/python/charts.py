"""Reads a drawn matplotlib figure back into data, in the form of E2B's `chart`."""

import json
import math
import re
from typing import Any

from matplotlib import category, dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import Wedge

# A figure with more is described without its elements.
MAX_POINTS = 100_000

Fields = dict[str, Any]


def as_json(figure: Any) -> str:
    charts = [chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    title = figure.get_suptitle() or None
    if len(charts) == 1:
        return json.dumps(charts[0] | {"title": charts[0]["title"] or title}, allow_nan=False)
    return json.dumps({"type": "superchart", "title": title, "elements": charts}, allow_nan=False)


def chart(axes: Any) -> Fields:
    found = {"type": "unknown", "elements": []}
    drawn = [line.get_xydata() for line in axes.lines] + [
        dots.get_offsets() for dots in axes.collections
    ]
    if sum(map(len, drawn)) <= MAX_POINTS:
        found = pie(axes) or bars(axes) or boxes(axes) or points(axes) or found
    return found | {"title": axes.get_title() or None}


def pie(axes: Any) -> Fields | None:
    elements = [
        {
            "label": wedge.get_label(),
            "angle": round(float(wedge.theta2 - wedge.theta1), 4),
            "radius": wedge.r,
        }
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def bars(axes: Any) -> Fields | None:
    groups = [group for group in axes.containers if isinstance(group, BarContainer)]
    if not groups:
        return None
    side = int(groups[0].orientation == "horizontal")
    elements = []
    for index, group in enumerate(groups):
        positions = [bar.get_center()[side] for bar in group]
        for label, value in zip(names(axes, side, positions), group.datavalues, strict=True):
            name = label_of(group, f"Group {index}")
            elements.append({"label": label, "group": name, "value": number(value)})
    return {"type": "bar", "elements": elements} | titles(axes, side)


def boxes(axes: Any) -> Fields | None:
    """Matplotlib keeps no record of a box plot. For each box it draws two whiskers, two caps,
    the median and the outliers, after the outline unless that is a patch."""
    count = 6 if axes.patches else 7
    lines = [line.get_xydata() for line in axes.lines]
    groups = [lines[start : start + count][-6:] for start in range(0, len(lines), count)]
    if not lines or len(lines) % count or any(len(line) != 2 for box in groups for line in box[:5]):
        return None
    # The median lies across the direction of the values.
    side = int(groups[0][4][0][0] == groups[0][4][1][0])
    if any(box[0][0][side] != box[1][1][side] for box in groups):
        return None
    elements = []
    labels = names(axes, side, [box[0][0][side] for box in groups])
    for label, box in zip(labels, groups, strict=True):
        lower, upper, _, _, median, outliers = (
            list(map(number, line[:, 1 - side])) for line in box
        )
        quartiles = {"first_quartile": lower[0], "median": median[0], "third_quartile": upper[0]}
        elements.append(
            {"label": label, "min": lower[1], "max": upper[1], "outliers": outliers} | quartiles
        )
    return {"type": "box_and_whisker", "elements": elements} | titles(axes, side)


def points(axes: Any) -> Fields | None:
    # Rules across the whole chart, as from `axhline`, aren't in the data's units.
    lines = [
        (line, line.get_xydata()) for line in axes.lines if line.get_transform() == axes.transData
    ]
    dots = [
        (series, series.get_offsets())
        for series in axes.collections
        if isinstance(series, PathCollection)
    ]
    if bool(lines) == bool(dots):
        return None
    fields: Fields = {"type": "line" if lines else "scatter", "elements": []} | titles(axes, 0)
    for index, (artist, pairs) in enumerate(lines or dots):
        xs, ys = values(axes.xaxis, pairs[:, 0]), values(axes.yaxis, pairs[:, 1])
        label = label_of(artist, f"{'Line' if lines else 'Dataset'} {index}")
        fields["elements"].append({"label": label, "points": list(zip(xs, ys, strict=True))})
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        fields[f"{name}_scale"] = scale(axis)
        fields[f"{name}_ticks"] = values(axis, axis.get_ticklocs())
        fields[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return fields


def titles(axes: Any, side: int) -> Fields:
    """`x` is the axis `side`. A unit is what a label ends with in brackets."""
    fields: Fields = {}
    for name, label in zip(
        "yx" if side else "xy", (axes.get_xlabel(), axes.get_ylabel()), strict=True
    ):
        unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
        fields |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}
    return fields


def names(axes: Any, side: int, positions: list[float]) -> list[str]:
    """For each position on an axis, the name of its category, or else its own value."""
    axis = (axes.xaxis, axes.yaxis)[side]
    ticks = {
        round(label.get_position()[side], 6): label.get_text()
        for label in axis.get_ticklabels()
        if scale(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator"
    }
    own = [value if isinstance(value, str) else f"{value:g}" for value in values(axis, positions)]
    nearest = (
        min(ticks, key=lambda tick: abs(tick - position), default=None) for position in positions
    )
    return [name if tick is None else ticks[tick] for tick, name in zip(nearest, own, strict=True)]


def scale(axis: Any) -> str:
    converter = axis.get_converter()
    if isinstance(converter, category.StrCategoryConverter):
        return "categorical"
    kind = type(converter).__name__
    return "datetime" if "Date" in kind or "Period" in kind else str(axis.get_scale())


def values(axis: Any, coordinates: Any) -> list[Any]:
    numbers = [number(coordinate) for coordinate in coordinates]
    if scale(axis) != "datetime":
        return numbers
    # pandas draws a regular series in numbers of periods, and notes their length on the axis.
    if period := getattr(axis, "freq", None):
        import pandas

        starts = (
            None if ordinal is None else pandas.Period(ordinal=int(ordinal), freq=period)
            for ordinal in numbers
        )
        return [None if start is None else start.start_time.isoformat() for start in starts]
    return [None if days is None else dates.num2date(days).isoformat() for days in numbers]


def label_of(artist: Any, default: str) -> str:
    label = str(artist.get_label() or "_")
    return default if label.startswith("_") else label


def number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
