"""Cells and contexts, through E2B's Python SDK."""

import base64
from typing import Any

import pytest
from e2b import NotFoundException, SandboxException, Template, TimeoutException
from e2b_code_interpreter import Sandbox
from harness import Server


@pytest.fixture(scope="module")
def sandbox(e2b_variables: None) -> Sandbox:
    return Sandbox.create(envs={"SHARED": "by all"}, timeout=3600, request_timeout=900)


def charts(sandbox: Sandbox, code: str) -> list[dict[str, Any]]:
    execution = sandbox.run_code(f"import matplotlib.pyplot as plt, pandas as pd\n{code}")
    assert execution.error is None
    for result in execution.results:
        assert base64.b64decode(result.png or "").startswith(b"\x89PNG")
    return [result.chart.to_dict() if result.chart else {} for result in execution.results]


def test_cells_share_state_and_report_all_that_they_do(sandbox: Sandbox) -> None:
    first = sandbox.run_code("import os, sys\nx = 21\nprint('é\\u2028')\n[*globals()][-3:]")
    assert (first.execution_count, first.logs.stdout) == (1, ["é\u2028\n"])
    assert first.results[0].json == ["os", "sys", "x"]
    code = "print(x * 2, file=sys.stderr); os.environ['SHARED'] + os.environ['OWN']"
    second = sandbox.run_code(code, envs={"OWN": "!"})
    assert (second.execution_count, second.logs.stderr, second.text) == (2, ["42\n"], "by all!")
    error = sandbox.run_code("os.environ['OWN']").error
    assert error and (error.name, error.value) == ("KeyError", "'OWN'")
    assert "line 1" in error.traceback


def test_cells_are_ipythons_and_its_history_holds_only_the_users(sandbox: Sandbox) -> None:
    counted = sandbox.run_code("len(In) - 1, [code for code in In if code.startswith('exec')]")
    assert counted.text == f"({counted.execution_count}, [])"
    assert sandbox.run_code("%%bash\necho $SHARED").logs.stdout == ["by all\n"]
    assert sandbox.run_code("names = !ls /\n'etc' in names").text == "True"
    code = "from IPython.display import HTML, display; display(HTML('<b>x</b>'))"
    assert [result.html for result in sandbox.run_code(code).results] == ["<b>x</b>"]


def test_a_silent_cell_is_kept_alive(sandbox: Sandbox, server: Server) -> None:
    with server.client("") as client:
        client.headers["Host"] = sandbox.get_host(49999)
        client.headers["X-Access-Token"] = sandbox._envd_access_token or ""
        lines = client.post("/execute", json={"code": "import time; time.sleep(6)"}).text
    assert '{"type":"keepalive"}' in lines.splitlines()
    assert sandbox.run_code("time.sleep(6); 7").text == "7"


def test_template_exists_knows_the_servers_templates(e2b_variables: None) -> None:
    names = ["base", "code-interpreter-v1", "absent"]
    assert [Template.exists(name) for name in names] == [True, True, False]


def test_a_cell_may_be_indented_as_a_whole(sandbox: Sandbox) -> None:
    code = """
        for number in range(3):
            last = number

        last
    """
    assert sandbox.run_code(code).text == "2"
    assert sandbox.run_code("  # odd\nif True:\n  last = 3\nlast").text == "3"


def test_each_language_has_a_context(sandbox: Sandbox) -> None:
    assert sandbox.run_code("await Promise.resolve(6 * 7)", language="js").text == "42"
    assert sandbox.run_code("echo $SHARED", language="bash").logs.stdout == ["by all\n"]
    with pytest.raises(SandboxException, match="does not support the language"):
        sandbox.run_code("1", language="r")


def test_typescript_runs_without_its_types(sandbox: Sandbox) -> None:
    code = "import type { A } from 'a'; import os from 'os'; enum E { X = 6 }; const n: number = 7"
    assert sandbox.run_code(code, language="ts").error is None
    second = sandbox.run_code("(await E.X as A) * n * os.EOL.length", language="typescript")
    assert (second.text, second.execution_count) == ("42", 2)
    error = sandbox.run_code("\nlet x: = 1", language="ts").error
    assert error and error.name == "SyntaxError" and "(2:7)" in error.value


def test_results_have_rich_forms(sandbox: Sandbox) -> None:
    code = "import pandas as pd\npd.DataFrame({'z': [1, 2], 'a': [0.5, None]})"
    [table] = sandbox.run_code(code).results
    assert list((table.data or {}).items()) == [("z", [1, 2]), ("a", [0.5, None])]
    assert "<table" in (table.html or "")
    raw = "display({'text/markdown': '*a*', 'x/y+json': [1], 'image/gif': b'GIF'}, raw=True)"
    [shown] = sandbox.run_code(raw).results
    assert (shown.markdown, shown.is_main_result) == ("*a*", False)
    assert shown.extra == {"x/y+json": [1], "image/gif": "R0lG"}
    code = "from PIL import Image; dot = Image.new('L', (1, 1)); dot.show(); dot.save('dot.png')"
    images = sandbox.run_code(code).results
    assert [base64.b64decode(image.png)[:4] for image in images] == [b"\x89PNG"] * 2


@pytest.mark.slow
def test_a_chart_comes_as_an_image_and_as_data(sandbox: Sandbox) -> None:
    code = "plt.bar(['a', 'b'], [3, 4], label='sold'); plt.ylabel('Mass (kg)'); plt.show()"
    [chart] = charts(sandbox, code)
    assert (chart["type"], chart["y_label"], chart["y_unit"]) == ("bar", "Mass (kg)", "kg")
    assert chart["elements"] == [
        {"label": "a", "group": "sold", "value": 3},
        {"label": "b", "group": "sold", "value": 4},
    ]


@pytest.mark.slow
def test_each_kind_of_chart_is_read_back(sandbox: Sandbox) -> None:
    [whole] = charts(
        sandbox,
        """
_, (line, dots, pie, box, bars, other) = plt.subplots(6)
pd.Series([1, None], pd.date_range('2024-02-28', periods=2), name='s').plot(ax=line)
dots.scatter([1, 2], [10, 100]); dots.set_yscale('log')
pie.pie([3, 1], labels=['most', 'rest'])
box.boxplot([[1, 2, 3, 4, 50]], tick_labels=['A'])
pd.DataFrame({'p': [1, 2], 'q': [3, 4]}, ['x', 'y']).plot.barh(ax=bars)
other.imshow([[1]]);""",
    )
    line, dots, pie, box, bars, other = whole["elements"]
    assert (line["type"], line["x_scale"]) == ("line", "datetime")
    assert line["elements"] == [
        {"label": "s", "points": [["2024-02-28T00:00:00", 1], ["2024-02-29T00:00:00", None]]}
    ]
    assert (dots["y_scale"], dots["elements"][0]["points"]) == ("log", [[1, 10], [2, 100]])
    assert [(wedge["label"], wedge["angle"]) for wedge in pie["elements"]] == [
        ("most", 270),
        ("rest", 90),
    ]
    quartiles = {"first_quartile": 2, "median": 3, "third_quartile": 4}
    assert box["elements"] == [{"label": "A", "min": 1, "max": 4, "outliers": [50]} | quartiles]
    assert [(bar["group"] + bar["label"], bar["value"]) for bar in bars["elements"]] == [
        ("px", 1),
        ("py", 2),
        ("qx", 3),
        ("qy", 4),
    ]
    assert other["type"] == "unknown"


def test_a_client_that_leaves_interrupts_its_cell(sandbox: Sandbox) -> None:
    sandbox.run_code("import time; kept = 1")
    with pytest.raises(TimeoutException):
        sandbox.run_code("time.sleep(600)", timeout=1)
    assert sandbox.run_code("kept", timeout=60).text == "1"


def test_contexts_are_separate_and_can_be_restarted(sandbox: Sandbox) -> None:
    def printed(code: str) -> str:
        return "".join(sandbox.run_code(code, context=context).logs.stdout)

    context = sandbox.create_code_context(cwd="/root", language="bash")
    listed = sandbox.list_code_contexts()
    assert [info.id for info in listed[:2]] == ["python", "javascript"] and listed[-1] == context
    sandbox.run_code("x=default", language="bash")
    assert printed("echo $x$PWD; x=own") == "/root\n"
    assert printed("echo $x") == "own\n"
    sandbox.restart_code_context(context)
    assert printed("echo $x") == "\n"

    error = sandbox.run_code("kill -9 $$", context=context).error
    assert error and error.name == "InterpreterDied"
    assert printed("echo again") == "again\n"

    sandbox.remove_code_context(context)
    assert context not in sandbox.list_code_contexts()
    with pytest.raises(NotFoundException):
        printed("true")
