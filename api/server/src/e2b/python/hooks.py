"""Runs once in a Python context, and adds the forms that E2B's clients call `data` and `chart`."""

# Only modules that are loaded already: any other import would look in the context's folder first.
import builtins
import sys

import spacelet_rich

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_CELLS = 100_000
LOSSLESS_JSON = {"date_format": "iso", "double_precision": 15, "default_handler": str}
chart_globals: "dict[str, Any]" = {}


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def charts() -> "dict[str, Any]":
    """Compiled at the first chart, since most contexts never draw one."""
    if "as_json" not in chart_globals:
        exec(globals()["CHARTS"], chart_globals)
    return chart_globals


def columns(frame: "Any") -> str:
    import json

    lists = (
        json.dumps(str(name)) + ":" + column.to_json(orient="values", **LOSSLESS_JSON)
        for name, column in frame.items()
    )
    return "{" + ",".join(lists) + "}"


def e2b_forms(value: "Any") -> "dict[str, bytes]":
    try:
        if is_a(value, "pandas", "DataFrame") and value.size <= MAX_CELLS:
            return {"application/vnd.e2b.data+json": columns(value).encode()}
        if is_a(value, "matplotlib.figure", "Figure"):
            return {"application/vnd.e2b.chart+json": charts()["as_json"](value).encode()}
    except Exception:  # What the value shows by itself is still worth having.
        pass
    return {}


def describe(value: "Any") -> "dict[str, bytes]":
    return {**original_describe(value), **e2b_forms(value)}


def format_value(value: object, *others: object, **options: object) -> "Any":
    forms, metadata = original_format(value, *others, **options)
    return forms and {**forms, **e2b_forms(value)}, metadata


def show(image: object, title: object = None) -> None:
    vars(builtins)["display"](image)


def save(image: object, fp: object, *others: object, **options: object) -> None:
    """In E2B, an image that is saved under a name is also a result."""
    original_save(image, fp, *others, **options)
    if isinstance(fp, str):
        show(image)


if "spacelet_ipython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
    original_format = shell.display_formatter.format
    shell.display_formatter.format = format_value
else:
    original_describe = spacelet_rich.describe
    spacelet_rich.describe = describe
# In the template `data`, matplotlib has imported Pillow. Pillow has no viewer to open here.
if pillow := sys.modules.get("PIL.Image"):
    original_save = pillow.Image.save
    pillow.Image.show, pillow.Image.save = show, save
