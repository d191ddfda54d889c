"""The progress bar of a batch."""

import sys
from importlib.util import find_spec
from typing import Any


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress:
    """Without `is_wanted`, it shows on a terminal or in a notebook."""

    def __init__(self, is_wanted: bool | None, total: int | None) -> None:
        self._bar: Any = None
        self._failed = 0
        if is_wanted is None:
            is_wanted = is_in_notebook() or bool(sys.stderr and sys.stderr.isatty())
        if not is_wanted:
            return
        if is_in_notebook() and find_spec("ipywidgets"):
            from tqdm.notebook import tqdm
        else:
            from tqdm import tqdm
        self._bar = tqdm(total=total, unit="run")

    def count(self, is_ok: bool) -> None:
        if self._bar is None:
            return
        if not is_ok:
            self._failed += 1
            self._bar.set_postfix_str(f"{self._failed} failed", refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
