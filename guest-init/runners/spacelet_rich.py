"""For a Python context: values, charts and errors as the fields of a bundle."""

import io
import os
import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

REPR_METHODS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_json_": "application/json",
    "_repr_javascript_": "application/javascript",
    "_repr_pdf_": "application/pdf",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
}
# As in Jupyter, a string of one of these types is base64.
BINARY_TYPES = ("application/pdf", "image/gif", "image/jpeg", "image/png", "image/webp")
BACKEND = "spacelet_inline"
OWN_FOLDER = os.path.dirname(__file__)
# How the names of cells start, in the plain shell and in IPython.
CELL_NAMES = ("<cell ", "<ipython-input-")


def utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def clean_json(data: "Any") -> object:
    """Converts the values that libraries put in a bundle, and that JSON has no form for."""
    if isinstance(data, float):
        return data if data - data == 0 else None
    if data is None or isinstance(data, (str, int)):
        return data
    if isinstance(data, dict):
        return {
            key if key is None or isinstance(key, (str, int)) else str(key): clean_json(value)
            for key, value in data.items()
        }
    if isinstance(data, bytes):
        import binascii

        return binascii.b2a_base64(data, newline=False).decode()
    if hasattr(data, "isoformat"):
        return data.isoformat()
    if hasattr(data, "tolist"):
        return clean_json(data.tolist())
    if hasattr(data, "__iter__"):
        return [clean_json(item) for item in data]
    raise TypeError(f"JSON has no form for the type {type(data).__name__}")


def add_json(forms: "dict[str, Any]", value: object) -> None:
    """Adds a list or a dict as JSON, if JSON holds all of it."""
    if isinstance(value, (dict, list)) and "application/json" not in forms:
        import json

        try:  # noqa: SIM105
            forms["application/json"] = json.dumps(value, allow_nan=False).encode()
        except (TypeError, ValueError, RecursionError):
            pass


def encode(media_type: str, data: object) -> bytes:
    if isinstance(data, (bytes, bytearray)):
        return bytes(data)
    if not isinstance(data, str):
        import json

        return json.dumps(clean_json(data), allow_nan=False).encode()
    if media_type in BINARY_TYPES:
        import binascii

        return binascii.a2b_base64(data)
    return utf8(data)


def describe_raw(bundle: "Any") -> "dict[str, bytes]":
    return {" ".join(kind.split()): encode(kind, data) for kind, data in bundle.items()}


def describe(value: "Any") -> "dict[str, bytes]":
    """Without IPython. A form that fails is left out, and only a failing `repr` fails the cell."""
    fields = {"text/plain": utf8(repr(value))}
    for method, media_type in [*REPR_METHODS.items(), ("_repr_mimebundle_", "")]:
        # Looked up on the type, so that a class or a catch-all `__getattr__` doesn't match.
        if not callable(getattr(type(value), method, None)):
            continue
        try:
            options = {} if media_type else {"include": None, "exclude": None}
            data = getattr(value, method)(**options)
            data = data[0] if isinstance(data, tuple) else data  # The rest is metadata.
            if data is not None:
                fields.update(describe_raw({media_type: data} if media_type else data))
        except NotImplementedError:
            pass
        except Exception as error:
            print(f"{type(value).__name__}.{method} failed: {error!r}", file=sys.stderr)
    add_json(fields, value)
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        figure: Any = value
        figure.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        fields["image/png"] = png.getvalue()
    return fields


def error_fields(error: BaseException, trace: str) -> "dict[str, bytes]":
    try:
        value = str(error)
    except Exception:
        value = "<exception str() failed>"
    return {"name": utf8(type(error).__name__), "value": utf8(value), "traceback": utf8(trace)}


def describe_error(error: BaseException) -> "dict[str, bytes]":
    try:
        return error_fields(error, format_traceback(error))
    except Exception:  # A module of the user's may hide one that this needs.
        return error_fields(error, "")


def format_traceback(error: BaseException) -> str:
    import traceback

    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(OWN_FOLDER)]
    # The frames before the cell's belong to the shell or the event loop.
    cells = (index for index, frame in enumerate(frames) if frame.filename.startswith(CELL_NAMES))
    report.stack[:] = frames[next(cells, len(frames)) :]
    return "".join(report.format())


class Charts:
    """Displays pyplot's figures at `plt.show()` and at a cell's end, and closes them."""

    def __init__(self, display: "Callable[[object], None]") -> None:
        self.display = display

    @property
    def pyplot(self) -> "Any":
        return sys.modules.get("matplotlib.pyplot")

    def hook_pyplot(self, pyplot: ModuleType) -> None:
        pyplot.switch_backend(self.make_backend())

    def make_backend(self) -> str:
        """Returns the name by which matplotlib finds it."""
        agg: Any = __import__("matplotlib.backends.backend_agg", fromlist=["FigureCanvasAgg"])
        charts = self

        class Manager(agg.FigureManagerBase):  # type: ignore[misc]
            def show(self) -> None:
                charts.display(self.canvas.figure)
                charts.pyplot.close(self.canvas.figure)

            @classmethod
            def pyplot_show(cls, **_: object) -> None:
                charts.show()

        class Canvas(agg.FigureCanvasAgg):  # type: ignore[misc]
            manager_class = Manager

        sys.modules[BACKEND] = ModuleType(BACKEND)
        # matplotlib before 3.6 knows no `manager_class`, and calls the module's `show`.
        vars(sys.modules[BACKEND]).update(FigureCanvas=Canvas, show=Manager.pyplot_show)
        return f"module://{BACKEND}"

    def show(self, skipping: object = None) -> None:
        for number in self.pyplot.get_fignums() if self.pyplot else ():
            figure = self.pyplot.figure(number)
            self.pyplot.close(figure)
            if figure is not skipping and (figure.axes or figure.texts or figure.images):
                self.display(figure)

    def discard(self) -> None:
        if self.pyplot:
            self.pyplot.close("all")
