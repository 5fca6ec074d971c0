"""Draws the curves of several runs, with one chart for each name and one line for each run."""

import functools
import math
from typing import NamedTuple

from gangflow.cli.terminal.training import value_text
from gangflow.cli.web.charts import Axis, Chart, Line
from gangflow.cli.web.metrics import MOST_CHARTS, STEPS, lines_of, time_axis, title_of
from gangflow.core.metrics import RESOURCE_UNITS, importance
from gangflow.store.metrics.curves import Bucket, Curve
from gangflow.store.metrics.reading import Series, TaskMetrics, tasks_with_metrics
from gangflow.store.runs import RunRecords


class RunCurves(NamedTuple):
    """One task's curves in one run. Of each name, it has those of the lowest rank that logs it."""

    label: str
    tasks: list[str]  # all of the run's that have metrics
    task: str  # empty if it has none to show
    curves: dict[str, list[Series[Curve]]]

    @classmethod
    def read(cls, records: RunRecords, label: str, wanted: str) -> "RunCurves":
        """Read the `wanted` task, or by default the first that has logged something."""
        tasks = tasks_with_metrics(records)
        task = wanted or max(tasks, key=tasks.__getitem__, default="")
        if task not in tasks:
            return cls(label, list(tasks), "", {})
        curves = {}
        for name, series in TaskMetrics(records, task).curves().items():
            rank = min(each.rank for each in series)
            curves[name] = [each for each in series if each.rank == rank]
        return cls(label, list(tasks), task, curves)

    def lines(self, name: str, colour: int, is_by_time: bool) -> list[Line]:
        """Return a name's lines. Time counts from the run's own first point, so that all runs begin together."""
        began = min((series[0].data.first_time for series in self.curves.values()), default=0)

        def x_of(bucket: Bucket) -> float:
            return bucket.time - began if is_by_time else bucket.step

        return lines_of(self.curves.get(name, []), self.label, colour, x_of, is_joined=not is_by_time)


class ComparedCurves:
    """The charts of several runs. A run's place among them is its colour."""

    def __init__(self, runs: list[RunCurves], wanted: str, is_by_time: bool, is_logarithmic: bool) -> None:
        """Only names that hold the `wanted` text are shown."""
        self.runs = runs
        self._is_by_time = is_by_time
        self._is_logarithmic = is_logarithmic
        self.tasks = list(dict.fromkeys(task for run in runs for task in run.tasks))
        names = {name for run in runs for name in run.curves if wanted.lower() in name.lower()}
        self._logged = sorted(names - RESOURCE_UNITS.keys(), key=self._order)
        self._resources = [name for name in RESOURCE_UNITS if name in names]

    @property
    def has_lost_points(self) -> bool:
        return any(each.data.last_step >= each.redone_from for name in self._logged for each in self._series(name))

    def last_values(self) -> dict[str, list[str]]:
        """Return each run's last value under each logged name. It is empty where a run has none."""
        return {
            name: [value_text(run.curves[name][-1].data.last) if name in run.curves else "" for run in self.runs]
            for name in self._logged
        }

    def logged(self) -> tuple[list[Chart], int]:
        """Return the first charts of what was logged more than once, and how many more there are."""
        names = [name for name in self._logged if any(each.data.count > 1 for each in self._series(name))]
        return list(map(self._chart, names[:MOST_CHARTS])), len(names[MOST_CHARTS:])

    def resources(self) -> list[Chart]:
        return list(map(self._chart, self._resources))

    def _order(self, name: str) -> tuple[object, ...]:
        return self._series(name)[0].is_superseded, importance(name)

    def _series(self, name: str) -> list[Series[Curve]]:
        return [each for run in self.runs for each in run.curves.get(name, ())]

    def _chart(self, name: str) -> Chart:
        # A run that gives no steps would be missing from a chart by step.
        has_no_steps = (all(math.isnan(each.data.last_step) for each in series) for series in self._by_run(name))
        is_by_time = self._is_by_time or any(has_no_steps)
        lines = [line for colour, run in enumerate(self.runs) for line in run.lines(name, colour, is_by_time)]
        across = time_axis(max(spot.x for line in lines for spot in line.spots)) if is_by_time else STEPS
        is_resource = name in RESOURCE_UNITS
        text = functools.partial(value_text, name=name)
        up = Axis(text, has_zero=is_resource, is_logarithmic=self._is_logarithmic and not is_resource)
        return Chart(title_of(name), "", lines, [], across, up)

    def _by_run(self, name: str) -> list[list[Series[Curve]]]:
        return [run.curves[name] for run in self.runs if name in run.curves]
