"""For a Python context: values, charts and errors as the fields of a bundle."""

import io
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


def utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def encode(media_type: str, data: object) -> bytes:
    if isinstance(data, bytes | bytearray):
        return bytes(data)
    if not isinstance(data, str):
        import json

        return json.dumps(data, allow_nan=False).encode()
    if media_type in BINARY_TYPES:
        import binascii

        return binascii.a2b_base64(data)
    return utf8(data)


def describe_raw(bundle: "Any") -> "dict[str, bytes]":
    return {" ".join(kind.split()): encode(kind, data) for kind, data in bundle.items()}


def describe(value: "Any") -> "dict[str, bytes]":
    """A form that fails is left out, with a note. Only a failing `repr` fails the cell."""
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
    if isinstance(value, dict | list) and "application/json" not in fields:
        try:  # noqa: SIM105
            fields["application/json"] = encode("application/json", value)
        except (TypeError, ValueError, RecursionError):
            pass
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        figure: Any = value
        figure.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        fields["image/png"] = png.getvalue()
    return fields


def describe_error(error: BaseException, own_folder: str) -> "dict[str, bytes]":
    try:
        value, trace = format_error(error, own_folder)
    except Exception:  # A module of the user's may hide one that this needs.
        value, trace = ", ".join(arg for arg in error.args if isinstance(arg, str)), ""
    return {"name": utf8(type(error).__name__), "value": utf8(value), "traceback": utf8(trace)}


def format_error(error: BaseException, own_folder: str) -> "tuple[str, str]":
    import traceback

    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(own_folder)]
    # The frames before the cell's belong to the event loop.
    cells = (index for index, frame in enumerate(frames) if frame.filename.startswith("<cell "))
    report.stack[:] = frames[next(cells, len(frames)) :]
    return str(report), "".join(report.format())


class Charts:
    """Displays pyplot's figures at `plt.show()` and at a cell's end, and closes them."""

    def __init__(self, display: "Callable[[object], None]") -> None:
        self.display = display
        self.pyplot: Any = None

    def hook_pyplot(self, pyplot: ModuleType) -> None:
        agg: Any = __import__("matplotlib.backends.backend_agg", fromlist=["FigureCanvasAgg"])
        charts = self

        class Manager(agg.FigureManagerBase):  # type: ignore[misc]
            def show(self) -> None:
                charts.display(self.canvas.figure)
                pyplot.close(self.canvas.figure)

            @classmethod
            def pyplot_show(cls, **_: object) -> None:
                charts.show()

        class Canvas(agg.FigureCanvasAgg):  # type: ignore[misc]
            manager_class = Manager

        sys.modules[BACKEND] = ModuleType(BACKEND)
        vars(sys.modules[BACKEND])["FigureCanvas"] = Canvas
        pyplot.switch_backend(f"module://{BACKEND}")
        self.pyplot = pyplot

    def show(self, skipping: object = None) -> None:
        for number in self.pyplot.get_fignums() if self.pyplot else ():
            figure = self.pyplot.figure(number)
            self.pyplot.close(figure)
            if figure is not skipping and (figure.axes or figure.texts or figure.images):
                self.display(figure)

    def discard(self) -> None:
        if self.pyplot:
            self.pyplot.close("all")
