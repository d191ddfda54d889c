"""Uses the libraries of the template `data`, in its warm Python."""

import io
import sys
import warnings

assert "pandas" in sys.modules
assert not {"plotly", "pyarrow", "requests", "seaborn", "sklearn", "sympy"} & sys.modules.keys()
with open("/proc/self/maps") as maps:
    assert "libarrow" not in maps.read()


def assert_has_glyphs() -> None:
    import matplotlib.pyplot as plt

    plt.title("売上 销售 매출")
    # Matplotlib warns of each missing glyph.
    with warnings.catch_warnings(action="error"):
        plt.savefig(io.BytesIO(), format="png")
    plt.close()


def use_pyarrow() -> None:
    import pandas as pd

    numbers = pd.Series([1, 2], dtype="int64[pyarrow]")
    assert (numbers + 1 == 2).tolist() == [True, False]
    parquet = pd.DataFrame({"word": ["a"]}).to_parquet()
    words = pd.read_parquet(io.BytesIO(parquet), dtype_backend="pyarrow")["word"]
    assert words.str.upper().tolist() == ["A"]


def use_others() -> None:
    import PIL.Image
    import plotly.express
    import requests
    import seaborn
    import sympy
    from sklearn.linear_model import LinearRegression

    # Its theme replaces the settings for fonts.
    seaborn.set_theme()
    assert_has_glyphs()
    assert PIL.Image.new("L", (2, 3)).rotate(90, expand=True).size == (3, 2)
    assert "plotly.js v" in plotly.express.bar(y=[1, 2]).to_html()
    assert (
        requests.Request("GET", "http://site.test", params={"a": 1}).prepare().path_url == "/?a=1"
    )
    assert str(sympy.diff("x**2")) == "2*x"
    assert round(LinearRegression().fit([[1], [2]], [3, 6]).coef_[0]) == 3


assert_has_glyphs()
use_pyarrow()
use_others()
print("done")
