"""Matplotlib's back end in this template: a chart that is shown becomes `chart-N.png`."""

import itertools
import os

from matplotlib import pyplot
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

WORKING_FOLDER = "/run/spacelet/workdir"


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    def show(self) -> None:
        folder = WORKING_FOLDER if os.access(WORKING_FOLDER, os.W_OK) else os.path.expanduser("~")
        paths = (f"{folder}/chart-{number}.png" for number in itertools.count(1))
        path = next(it for it in paths if not os.path.lexists(it))
        self.canvas.figure.savefig(path, bbox_inches="tight")
        pyplot.close(self.canvas.figure)

    @classmethod
    def pyplot_show(cls, **_: object) -> None:
        for number in pyplot.get_fignums():
            pyplot.figure(number).canvas.manager.show()


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    manager_class = FigureManager
