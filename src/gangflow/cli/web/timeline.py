"""Tasks, ranks and attempts as bars in time. A wide step gets a summary, and the lanes that stand out."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gangflow.cli.web.progress import Span, Task

# a straggler passes the median of its peers by both
_SLOW_FACTOR = 1.5
_SLOW_SECONDS = 1.0
_ALL_LANES = 16
_NOTABLE_LANES = 6
_ATTEMPTS = 30
_SLICES = 160
_MINUTES = [60 * count for count in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)]
_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, *_MINUTES, *(86400 << n for n in range(16)))


class Bar(NamedTuple):
    """One attempt in a lane."""

    span: Span
    state: str  # also `bystander`, for a rank whose attempt another has failed
    returned: float  # from then to the attempt's end, the rank waited for the others
    ended: float
    usual: float | None  # the seconds that its peers took, if it is a straggler

    @property
    def seconds(self) -> float:
        return self.returned - self.span.began


class Lane(NamedTuple):
    """The attempts of one task, or of one of its ranks."""

    task: str
    rank: int | None  # None stands for the whole task
    bars: list[Bar]  # of its last attempts
    seconds: float  # of all its attempts in this run

    @property
    def slowness(self) -> float | None:
        last = self.bars[-1]
        return last.seconds / last.usual if last.usual else None


class Group(NamedTuple):
    """The lanes of one step."""

    step: str
    lanes: list[Lane]
    tasks: int = 0  # if not all have a lane
    load: Sequence[float] = ()  # how many ran, on average, in each slice of time


class Timeline:
    """The span of time that some tasks took, and their lanes in it."""

    def __init__(self, tasks: Iterable[Task], now: float | None, began: float | None = None) -> None:
        """`now` is None if nothing runs any more. Reused tasks ran in another run's time, and do not count."""
        spans = [span for task in tasks for span in task.spans if span.state != "reused"]
        times = [time for span in spans for time in (span.began, span.ended) if time]
        if began:
            times.append(began)
        if now and (began or any(not span.ended for span in spans)):
            times.append(now)
        self.began = min(times, default=0.0)
        self.ended = max(times, default=0.0)
        self._seconds = max(self.ended - self.began, 0.01)

    def at(self, time: float) -> float:
        """Return a time's position, in per cent of the width."""
        return round((time - self.began) / self._seconds * 100, 2)

    def is_seen(self, began: float, ended: float) -> bool:
        """Return whether a span of time is wide enough to draw."""
        return ended - began > self._seconds / 200

    def ticks(self) -> list[tuple[float, float]]:
        """Return each tick's position, and its seconds since the start."""
        gap = next((gap for gap in _TICKS if self._seconds / gap <= 8), self._seconds)
        return [(self.at(self.began + n * gap), n * gap) for n in range(int(self._seconds * 0.97 / gap) + 1)]

    def group(self, step: str, tasks: list[Task]) -> Group:
        lanes = self.task_lanes(tasks)
        if len(tasks) > _ALL_LANES:
            return Group(step, _notable(lanes), len(tasks), self._load(tasks))
        gangs = zip(lanes, map(self.rank_lanes, tasks), strict=True)
        if sum(task.last.size for task in tasks) > _ALL_LANES:
            return Group(step, [lane for whole, ranks in gangs for lane in (whole, *_notable(ranks))])
        return Group(step, [lane for whole, ranks in gangs for lane in ranks or [whole]])

    def task_lanes(self, tasks: list[Task]) -> list[Lane]:
        """Return a lane for each task. None is a straggler until half have succeeded, and show what is usual."""
        done = [self._end(task.last) - task.last.began for task in tasks if task.last.state == "succeeded"]
        usual = statistics.median_low(done) if done and 2 * len(done) >= len(tasks) else None
        return [_lane(task, None, [self._bar(span, usual) for span in task.spans]) for task in tasks]

    def rank_lanes(self, task: Task) -> list[Lane]:
        """Return a lane for each rank, or none for a gang of one or one that did not run here."""
        size = max(span.size for span in task.spans[-_ATTEMPTS:])  # an elastic gang's differs by attempt
        if size == 1 or task.last.state == "reused":
            return []
        by_attempt = [self._rank_bars(span) for span in task.spans]
        return [_lane(task, rank, [bars[rank] for bars in by_attempt if rank < len(bars)]) for rank in range(size)]

    def _end(self, span: Span) -> float:
        return span.ended or self.ended

    def _bar(self, span: Span, usual: float | None, rank: int | None = None) -> Bar:
        ended = self._end(span)
        returned = ended
        if rank is not None and span.returns:
            returned = span.returns[rank] or ended
        is_bystander = span.state in ("failed", "caught") and rank is not None and span.blamed not in (None, rank)
        seconds = returned - span.began
        is_slow = usual and seconds > max(usual * _SLOW_FACTOR, usual + _SLOW_SECONDS)
        usual = usual if is_slow and span.state in ("succeeded", "running") else None
        return Bar(span, "bystander" if is_bystander else span.state, returned, ended, usual)

    def _rank_bars(self, span: Span) -> list[Bar]:
        times = [time - span.began for time in span.returns if time]
        usual = statistics.median_low(times) if times else None
        return [self._bar(span, usual, rank) for rank in range(span.size)]

    def _load(self, tasks: list[Task]) -> list[float]:
        changes = [0.0] * (_SLICES + 2)
        for span in (span for task in tasks for span in task.spans if span.state != "reused"):
            for time, change in ((span.began, 1), (self._end(span), -1)):
                whole, part = divmod((time - self.began) * _SLICES / self._seconds, 1)
                changes[int(whole)] += change * (1 - part)
                changes[int(whole) + 1] += change * part
        return [round(count, 2) for count in itertools.accumulate(changes[:_SLICES])]


def _lane(task: Task, rank: int | None, bars: list[Bar]) -> Lane:
    return Lane(task.id, rank, bars[-_ATTEMPTS:], sum(bar.seconds for bar in bars if not bar.span.is_reused))


def _notable(lanes: list[Lane]) -> list[Lane]:
    """Choose failures, stragglers and restarts in turn, so that many of one kind do not hide the others."""
    kinds = (
        [lane for lane in lanes if lane.bars[-1].state in ("failed", "caught")],
        sorted((lane for lane in lanes if lane.slowness), key=lambda lane: -lane.bars[-1].seconds),
        [lane for lane in lanes if any(bar.state == "failed" for bar in lane.bars[:-1])],
    )
    in_turn = (lane for turn in itertools.zip_longest(*(kind[:_NOTABLE_LANES] for kind in kinds)) for lane in turn)
    chosen = {(lane.task, lane.rank): lane for lane in in_turn if lane}
    return sorted([*chosen.values()][:_NOTABLE_LANES], key=lambda lane: (lane.bars[0].span.began, lane.rank or 0))
