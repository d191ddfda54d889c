"""The oldest and the newest IPython that an image may have, each against its own ipykernel."""

import os
from pathlib import Path

import pytest
from native_context import native_context
from notebook import assert_same_results
from notebook_cells import WITHOUT_LIBRARIES


@pytest.mark.parametrize("version", [7, 9])
def test_cells_give_the_same_results_as_in_jupyter(version: int, tmp_path: Path) -> None:
    python = f"{os.environ[f'IPYTHON_{version}_ENVIRONMENT']}/bin/python"
    work = tmp_path / "ours/work"
    with native_context(python, work.parent) as run:
        assert_same_results(WITHOUT_LIBRARIES, run, str(work), python, tmp_path / "theirs")
        major = run("import IPython; IPython.version_info[0]")["value"]
        assert major == {"text/plain": str(version)}
        # The image may have ipykernel too.
        code = (
            "import ipykernel.ipkernel; isinstance(shell, ipykernel.zmqshell.ZMQInteractiveShell)"
        )
        assert run(f"shell = get_ipython()\n{code}")["value"] == {"text/plain": "True"}
    assert {path.name for path in work.parent.iterdir()} == {"context", "work", "stdout", "stderr"}
