"""Cells in a real guest's IPython, through /v1 and MCP."""

import io
import json
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

import httpx
import IPython
import pytest
import rich
import tqdm
from calls import create, ok
from harness import run_async
from notebook import Result, assert_same_results
from notebook_cells import LIBRARIES, WITHOUT_LIBRARIES
from test_mcp import connect

WORKING_FOLDER = "/home/user/work"


def start_context(api: httpx.Client, sandbox: str) -> Callable[[str], Result]:
    request = {"command": ["mkdir", "-p", WORKING_FOLDER]}
    assert ok(api.post(f"{sandbox}/exec", json=request))["exit_code"] == 0
    context = ok(api.post(f"{sandbox}/contexts", json={"folder": WORKING_FOLDER}))["id"]
    return lambda code: dict(
        ok(api.post(f"{sandbox}/contexts/{context}/cells", json={"code": code}))
    )


def upload_packages(api: httpx.Client, sandbox: str, folder: str) -> None:
    """Copies this machine's rich and tqdm, which no template has."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for package in (rich, tqdm):
            [source] = map(Path, package.__path__)
            for path in source.rglob("*.py"):
                tar.add(path, path.relative_to(source.parent))
    ok(api.put(f"{sandbox}/folders/archive", params={"path": folder}, content=archive.getvalue()))


def test_cells_give_the_same_results_as_in_jupyter(api: httpx.Client, tmp_path: Path) -> None:
    sandbox = create(api, template="data")
    run = start_context(api, sandbox)
    packages = "/tmp/site-packages"
    upload_packages(api, sandbox, packages)
    cells = [*WITHOUT_LIBRARIES, f"import sys; sys.path.append({packages!r})", *LIBRARIES]
    assert_same_results(cells, run, WORKING_FOLDER, sys.executable, tmp_path)
    version = run("import IPython; IPython.__version__")["value"]
    assert version == {"text/plain": repr(IPython.__version__)}


@pytest.mark.slow
def test_the_libraries_of_data_find_a_notebook(api: httpx.Client) -> None:
    run = start_context(api, create(api, template="data"))
    plotted = run("import plotly.graph_objects as go; go.Figure(go.Bar(y=[7])).show()")
    figure = json.loads(plotted["displays"][-1]["application/vnd.plotly.v1+json"])
    assert (figure["data"], plotted["stderr"]) == ([{"y": [7], "type": "bar"}], "")
    root = run("import sympy; sympy.init_printing(use_latex='mathjax'); sympy.sqrt(2)")["value"]
    assert root == {"text/plain": "√2", "text/latex": r"$\displaystyle \sqrt{2}$"}
    [chart] = run("import seaborn; seaborn.histplot([1, 2, 2]);")["displays"]
    assert chart["image/png"].startswith("iVBOR")
    model = run("from sklearn.dummy import DummyClassifier; DummyClassifier()")["value"]
    assert "DummyClassifier" in model["text/html"]
    [picture] = run("import PIL.Image; PIL.Image.new('L', (1, 1)).show()")["displays"]
    assert picture["image/png"].startswith("iVBOR")


def test_a_model_gets_magics_and_displays_as_text(api: httpx.Client) -> None:
    async def main() -> None:
        async with connect(api) as caller:
            await caller.succeed("run_code", code="%%writefile a.txt\nhi")
            for code, expected in [
                ("lines = !cat a.txt\nlines", "['hi']"),
                ("from IPython.display import *; display(HTML('<b>x</b>'))", "<b>x</b>"),
                ("Markdown('*m*')", "*m*"),
            ]:
                assert await caller.succeed("run_code", code=code) == expected
            failure = await caller.fail("run_code", code="%%time\n[][1]")
            assert "IndexError" in failure and "\x1b" not in failure

    run_async(main())
