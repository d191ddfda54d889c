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
MOST_POINTS = 100_000

Fields = dict[str, Any]


def as_json(figure: Any) -> str:
    charts = [chart(it) for it in figure.axes if it.get_label() != "<colorbar>"]
    title = figure.get_suptitle() or None
    if len(charts) == 1:
        return json.dumps(charts[0] | {"title": charts[0]["title"] or title}, allow_nan=False)
    return json.dumps({"type": "superchart", "title": title, "elements": charts}, allow_nan=False)


def chart(axes: Any) -> Fields:
    found = {"type": "unknown", "elements": []}
    drawn = [it.get_xydata() for it in axes.lines] + [it.get_offsets() for it in axes.collections]
    if sum(map(len, drawn)) <= MOST_POINTS:
        found = pie(axes) or bars(axes) or boxes(axes) or points(axes) or found
    return found | {"title": axes.get_title() or None}


def pie(axes: Any) -> Fields | None:
    elements = [
        {"label": it.get_label(), "angle": round(float(it.theta2 - it.theta1), 4), "radius": it.r}
        for it in axes.patches
        if isinstance(it, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def bars(axes: Any) -> Fields | None:
    groups = [it for it in axes.containers if isinstance(it, BarContainer)]
    if not groups:
        return None
    side = int(groups[0].orientation == "horizontal")
    elements = []
    for index, group in enumerate(groups):
        places = [it.get_center()[side] for it in group]
        for label, value in zip(names(axes, side, places), group.datavalues, strict=True):
            name = label_of(group, f"Group {index}")
            elements.append({"label": label, "group": name, "value": number(value)})
    return {"type": "bar", "elements": elements} | titles(axes, side)


def boxes(axes: Any) -> Fields | None:
    """Matplotlib keeps no record of a box plot. For each box it draws two whiskers, two caps,
    the median and the outliers, after the outline unless that is a patch."""
    count = 6 if axes.patches else 7
    lines = [it.get_xydata() for it in axes.lines]
    groups = [lines[start : start + count][-6:] for start in range(0, len(lines), count)]
    if not lines or len(lines) % count or any(len(it) != 2 for box in groups for it in box[:5]):
        return None
    # The median lies across the direction of the values.
    side = int(groups[0][4][0][0] == groups[0][4][1][0])
    if any(box[0][0][side] != box[1][1][side] for box in groups):
        return None
    elements = []
    labels = names(axes, side, [box[0][0][side] for box in groups])
    for label, box in zip(labels, groups, strict=True):
        lower, upper, _, _, median, outliers = (list(map(number, it[:, 1 - side])) for it in box)
        quartiles = {"first_quartile": lower[0], "median": median[0], "third_quartile": upper[0]}
        elements.append(
            {"label": label, "min": lower[1], "max": upper[1], "outliers": outliers} | quartiles
        )
    return {"type": "box_and_whisker", "elements": elements} | titles(axes, side)


def points(axes: Any) -> Fields | None:
    # Rules across the whole chart, as from `axhline`, aren't in the data's units.
    lines = [(it, it.get_xydata()) for it in axes.lines if it.get_transform() == axes.transData]
    dots = [(it, it.get_offsets()) for it in axes.collections if isinstance(it, PathCollection)]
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
        fields[f"{name}_tick_labels"] = [it.get_text() for it in axis.get_ticklabels()]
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


def names(axes: Any, side: int, places: list[float]) -> list[str]:
    """For each place on an axis the name of its category, or else its own value."""
    axis = (axes.xaxis, axes.yaxis)[side]
    ticks = {
        round(it.get_position()[side], 6): it.get_text()
        for it in axis.get_ticklabels()
        if scale(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator"
    }
    own = [it if isinstance(it, str) else f"{it:g}" for it in values(axis, places)]
    nearest = (min(ticks, key=lambda tick: abs(tick - it), default=None) for it in places)
    return [name if tick is None else ticks[tick] for tick, name in zip(nearest, own, strict=True)]


def scale(axis: Any) -> str:
    converter = axis.get_converter()
    if isinstance(converter, category.StrCategoryConverter):
        return "categorical"
    kind = type(converter).__name__
    return "datetime" if "Date" in kind or "Period" in kind else str(axis.get_scale())


def values(axis: Any, coordinates: Any) -> list[Any]:
    numbers = [number(it) for it in coordinates]
    if scale(axis) != "datetime":
        return numbers
    # pandas draws a regular series in numbers of periods, and notes their length on the axis.
    if period := getattr(axis, "freq", None):
        import pandas

        starts = (
            it if it is None else pandas.Period(ordinal=int(it), freq=period) for it in numbers
        )
        return [None if it is None else it.start_time.isoformat() for it in starts]
    return [None if it is None else dates.num2date(it).isoformat() for it in numbers]


def label_of(artist: Any, default: str) -> str:
    label = str(artist.get_label() or "_")
    return default if label.startswith("_") else label


def number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
