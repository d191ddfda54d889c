"""What a notebook gets from the Python client's results."""

import re
from base64 import b64encode
from typing import Any

import pandas
import pytest
import spacelet
from IPython.core.formatters import DisplayFormatter
from python_client import RESULT


def shown(value: object) -> str:
    """The HTML that a notebook shows, without the client's own wrappers."""
    bundle, _ = DisplayFormatter().format(value)
    assert set(bundle) == {"text/plain", "text/html"}
    return re.sub(r'</?div>|<div class="[\w ]+">| class="[\w ]+"', "", bundle["text/html"])


def cell(**fields: Any) -> spacelet.CellResult:
    return spacelet.CellResult(RESULT | {"status": "succeeded", "displays": []} | fields)


def test_a_cell_shows_its_output_charts_and_table() -> None:
    table = pandas.DataFrame({"price": ["<5"]})._repr_html_()
    chart = {"image/png": "AAAA", "text/plain": "<Figure>"}
    html = shown(cell(displays=[chart], value={"text/html": table, "text/plain": "plain"}))
    assert html.startswith('<pre>42</pre><img src="data:image/png;base64,AAAA">')
    assert "<th>price</th>" in html and "<td>&lt;5</td>" in html and "dataframe" not in html


def test_a_run_shows_its_pictures_and_its_text_as_text() -> None:
    svg = b64encode(b"<svg onload='f()'/>").decode()
    files = [{"path": path, "content_base64": svg} for path in ("a.SVG", "a.html")]
    result = spacelet.RunResult(RESULT | {"stdout": "\x1b[1m<b>", "files": files})
    assert shown(result) == f'<pre>&lt;b&gt;</pre><img src="data:image/svg+xml;base64,{svg}">'


def test_an_error_and_a_broken_picture_stay_text() -> None:
    error = {"name": "E", "value": "", "traceback": "<i>"}
    html = shown(cell(stdout="", error=error, displays=[{"image/png": '"><b>'}]))
    assert html == '<img src="data:image/png;base64,&quot;&gt;&lt;b&gt;"><pre>&lt;i&gt;</pre>'


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<script>f()</script><style>*{}</style>", "<pre>plain</pre>"),
        ('<b onclick="f()" style="position: fixed">a', "<b>a</b>"),
        ('<a href="javascript:f()">a</a><img src="https://example.com/">', "a"),
        ('<form action="https://example.com/"><input>a</form>', "a"),
        ("</div></table><p><i>a</p>&lt;u&gt;", "<p><i>a</i></p>&lt;u&gt;"),
        ("<td colspan=2 rowspan='1\" onclick=\"f()'>a</td>", '<td colspan="2">a</td>'),
        ("<!-- <b> -->a", "a"),
        ("<b>" * 1000 + "a", "<b>" * 32 + "a" + "</b>" * 32),
    ],
    ids=lambda text: text[:20],
)
def test_a_guests_html_keeps_only_text_and_tables(markup: str, expected: str) -> None:
    forms = {"text/html": markup, "text/plain": "plain", "application/javascript": "f()"}
    assert shown(spacelet.Forms(forms)) == expected
