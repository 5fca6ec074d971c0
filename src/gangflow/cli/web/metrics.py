"""Makes the charts and the table of ranks for one task's metrics. `lines_of` serves any chart of stored curves."""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from gangflow.cli.terminal.text import whole_duration
from gangflow.cli.terminal.training import value_text
from gangflow.cli.web.charts import COLOURS, Axis, Chart, Line, Mark, Spot
from gangflow.core.metrics import RESOURCE_UNITS
from gangflow.store.metrics.curves import Bucket, Curve
from gangflow.store.metrics.reading import Series

MOST_CHARTS = 24  # of what was logged, on one page
_GREY_RANKS = 16  # beside those in colour; the ones that differ most
_LOGGED_COLUMNS = 2  # in the table of ranks
STEPS = Axis(lambda step: f"{step / 1e6:g}M" if abs(step) >= 1e6 and not step % 1e4 else f"{step:,.0f}", is_whole=True)


class Cell(NamedTuple):
    """A rank's value in the table, and its share of the column's greatest, in percent."""

    text: str
    share: float


def lines_of(
    attempts: list[Series[Curve]], label: str, colour: int | None, x_of: Callable[[Bucket], float], is_joined: bool
) -> list[Line]:
    """Return one rank's curves as lines, and what restarts have lost as faded ones. `is_joined` bridges attempts."""
    lines = []
    last: list[Spot] = []  # that was kept
    for series in attempts:
        kept: list[Spot] = []
        lost: list[Spot] = []
        for each in series.data.buckets():
            spot = Spot(x_of(each), each.mean, each.low, each.high, bool(each.not_finite))
            if not math.isnan(spot.x):
                (lost if each.step >= series.redone_from else kept).append(spot)
        if not is_joined:
            last = []
        if kept:
            lines.append(Line(label, colour, last + kept))
            last = kept[-1:]
        if lost:
            lines.append(Line(label, colour, last + lost, is_faded=True))
    return lines


def time_axis(seconds: float) -> Axis:
    """Return the axis for that much time."""
    unit = 3600 if seconds > 3 * 3600 else 60 if seconds > 180 else 1
    return Axis(whole_duration, unit, has_zero=True, is_whole=True)


class TaskCharts:
    """The charts of one task."""

    def __init__(
        self,
        curves: dict[str, list[Series[Curve]]],
        ranks: Collection[int] | None,
        is_by_time: bool,
        is_logarithmic: bool,
    ) -> None:
        """`ranks` are those to draw in colour. By default they are the first."""
        self._curves = curves
        self._is_by_time = is_by_time
        self._is_logarithmic = is_logarithmic
        every = [each for series in curves.values() for each in series]
        self.ranks = sorted({each.rank for each in every})
        chosen = [rank for rank in self.ranks if ranks is None or rank in ranks]
        self.colours = {rank: colour for colour, rank in enumerate(chosen[:COLOURS])}
        self._began = min((each.data.first_time for each in every), default=0)
        self._attempts: dict[tuple[str, int], float] = {}  # when each has its first point
        for each in sorted(every, key=lambda each: each.data.first_time):
            self._attempts.setdefault((each.run, each.attempt), each.data.first_time)
        logged = [name for name in curves if name not in RESOURCE_UNITS]
        self._single = [name for name in logged if len(curves[name]) == 1 and curves[name][0].data.count == 1]
        self._drawn = [name for name in logged if name not in self._single]

    @property
    def has_lost_points(self) -> bool:
        return any(each.data.last_step >= each.redone_from for series in self._curves.values() for each in series)

    def logged(self, wanted: str) -> tuple[list[Chart], int]:
        """Return the first charts of the logged names that hold this text, and how many more there are."""
        names = [name for name in self._drawn if wanted.lower() in name.lower()]
        return list(map(self._chart, names[:MOST_CHARTS])), len(names[MOST_CHARTS:])

    def single_values(self, wanted: str) -> dict[str, str]:
        """Return what was logged only once, and so needs no chart."""
        names = [name for name in self._single if wanted.lower() in name.lower()]
        return {name: value_text(self._curves[name][0].data.last) for name in names}

    def resources(self) -> list[Chart]:
        return [self._chart(name) for name in self._curves if name in RESOURCE_UNITS]

    def table(self) -> dict[str, dict[int, Cell]]:
        """Return, by heading and rank, the last attempt's last logged values and its mean use of each resource."""
        last = next(reversed(self._attempts), None)
        own = {name: [it for it in each if (it.run, it.attempt) == last] for name, each in self._curves.items()}
        shared = [name for name in self._drawn if len(own[name]) > 1][:_LOGGED_COLUMNS]
        columns = {f"Last {name}": _cells({it.rank: it.data.last for it in own[name]}, name) for name in shared}
        for name in RESOURCE_UNITS:
            if own.get(name):
                columns[title_of(name)] = _cells({it.rank: it.data.mean() for it in own[name]}, name)
        return columns

    def _chart(self, name: str) -> Chart:
        series = self._curves[name]
        is_by_time = self._is_by_time or all(math.isnan(each.data.last_step) for each in series)

        def x_of(bucket: Bucket) -> float:
            return bucket.time - self._began if is_by_time else bucket.step

        shown = self._shown_ranks(series)
        lines = []
        for rank in sorted(shown):
            own = [each for each in series if each.rank == rank]
            lines += lines_of(own, f"rank {rank}", self.colours.get(rank), x_of, is_joined=not is_by_time)
        across = time_axis(max(spot.x for line in lines for spot in line.spots)) if is_by_time else STEPS
        is_resource = name in RESOURCE_UNITS
        text = functools.partial(value_text, name=name)
        up = Axis(text, has_zero=is_resource, is_logarithmic=self._is_logarithmic and not is_resource)
        newest = min(reversed(series), key=lambda each: (each.rank not in self.colours, each.rank))
        return Chart(title_of(name), text(newest.data.last), lines, self._restarts(series, is_by_time), across, up)

    def _shown_ranks(self, series: list[Series[Curve]]) -> set[int]:
        """Return the ranks in colour, and of the others those with the lowest and the highest means."""
        means = {each.rank: each.data.mean() for each in series if each.rank not in self.colours}
        has_nan = {each.rank for each in series if not math.isfinite(each.data.last)}
        ordered = sorted(means, key=lambda rank: math.inf if rank in has_nan else means[rank])
        return {*self.colours, *ordered[: _GREY_RANKS // 2], *ordered[-_GREY_RANKS // 2 :]}

    def _restarts(self, series: list[Series[Curve]], is_by_time: bool) -> list[Mark]:
        marks = []
        for (run, attempt), began in list(self._attempts.items())[1:]:
            steps = [each.data.first_step for each in series if (each.run, each.attempt) == (run, attempt)]
            x = began - self._began if is_by_time else min(filter(math.isfinite, steps), default=None)
            if x is not None:
                earlier = [each.data.last_step for each in series if self._attempts[each.run, each.attempt] < began]
                end = x if is_by_time else max([x, *filter(math.isfinite, earlier)])
                label = f"attempt {attempt + 1}" if attempt else "resumed"
                marks.append(Mark(x, end, label, f"Attempt {attempt + 1} of run {run} begins"))
        return marks


def title_of(name: str) -> str:
    """Return a metric's heading. A resource's is in words."""
    if name not in RESOURCE_UNITS:
        return name
    first, *rest = name.partition("/")[2].split("_")
    return " ".join([first.upper() if first in ("cpu", "gpu") else first.capitalize(), *rest])


def _cells(values: dict[int, float], name: str) -> dict[int, Cell]:
    sizes = {rank: abs(value) if math.isfinite(value) else 0 for rank, value in values.items()}
    greatest = max(sizes.values()) or 1
    return {rank: Cell(value_text(values[rank], name), round(100 * (size / greatest))) for rank, size in sizes.items()}
