"""What the leader makes of an attempt's metrics as they come: the step and its pace, the loss, NaN and idle GPUs."""

import collections
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from gangflow.core.aio import now
from gangflow.core.metrics import RESOURCE_UNITS, Latest, Progress, importance, is_loss, is_training_loss
from gangflow.gang import protocol
from gangflow.store.metrics.columns import Column, Columns, Key

IDLE_SECONDS = 300.0
_IDLE_PERCENT = 3.0
_REPORT_SECONDS = 65.0  # by when every rank has sampled its GPUs again
_RATE_SECONDS = 60.0
_LEAST_RATE_SECONDS = 2.0  # a line's time is only that of its reading, so a shorter span would mislead
_SILENT_SECONDS = 300.0  # after which the series that gave the step gives way to any other
_MOST_NOTICES = 10


class _Span(NamedTuple):
    """When one rank has logged its first and last points under a name. One point from each of many ranks is no span."""

    rank: int
    first: float
    last: float


class Training:
    """Follows one attempt.

    Its step is that of the series which has got furthest, as some may count epochs. One that is beyond the total gives
    way to one that is not, as it may count samples or tokens. A training loss that begins after others have ended is
    that of a new stage or fold, and gives both the step and the loss from then on.
    """

    def __init__(self, lasting_name: Callable[[str, int], str]) -> None:
        """`lasting_name` gives the name under which a rank's series is stored."""
        self._lasting_name = lasting_name
        self.step: int | None = None
        self.moves = 0  # how often any series has reached another step
        self.notices: list[str] = []
        self._steps: dict[Key, float] = {}  # the last of each series
        self._losses: dict[str, _Span] = {}  # of each training loss
        self._stepped_at = now()  # when the step last changed, by the event loop's clock
        self._stepped_time = time.time()
        self._interval = 0.0
        self._leading: Key | None = None
        self._marks: collections.deque[tuple[float, float]] = collections.deque()  # recent steps, with their times
        self._total: int | None = None
        self._told_left: float | None = None
        self._values: dict[str, tuple[int, float]] = {}  # by name: the lowest rank, and its last value
        self._first_nan: tuple[Key, float] | None = None  # of any loss: its series and its step
        self._has_said_nan = False
        self._gpus: dict[str, tuple[int, float]] = {}  # by id: a rank that has it, and when it was last busy
        self._idle_gpus = 0
        self._said_idle = 0
        self._idle_due = 0.0

    def hear(self, rank: int, report: protocol.Metrics, columns: Columns) -> None:
        self._total = report["total_steps"] or self._total
        if report["step"]:
            self._note_step(("", rank), *report["step"])
        if report["seconds_left"] is not None:
            self._told_left = report["seconds_left"]
        for (name, _), column in columns.items():
            if name not in RESOURCE_UNITS:
                self._note_column(name, rank, column)
        if report["gpu_use"]:
            self._note_gpus(rank, report["gpu_use"])
        for text in report["notices"]:
            if len(self.notices) < _MOST_NOTICES / 2:  # each rank may have its own, and others must find room
                self.say(text)

    def say(self, text: str) -> None:
        """Add a notice, unless it was given."""
        if text not in self.notices:
            self.notices.append(text)

    def say_nan(self) -> None:
        """Add a notice if a loss has turned NaN, once. Call this when the series have their lasting names."""
        if not self._first_nan or self._has_said_nan:
            return
        self._has_said_nan = True
        (name, rank), step = self._first_nan
        where = "" if math.isnan(step) else f" at step {step:,.0f}"
        self.say(f"'{self._lasting_name(name, rank)}' has turned NaN{where}, on rank {rank}.")

    def progress(self) -> Progress | None:
        """Return how far training has got, or None if there is nothing to tell."""
        if self.step is None and self._told_left is None and not self._values and not self.notices:
            return None
        loss_name = self._loss_name()
        rate = self._rate()
        left = self._told_left  # only as a last resort: that of `Trainer` is too short after a restart
        if rate and self._total and self.step is not None:
            left = max(self._total - self.step, 0) / rate
        return {
            "step": self.step,
            "total_steps": self._total,
            "rate": rate,
            "seconds_left": left,
            "loss_name": self._lasting_name(loss_name, self._values[loss_name][0]) if loss_name else None,
            "loss": self._values[loss_name][1] if loss_name else None,
            "time": self._stepped_time,
            "interval": self._interval,
            "idle_gpus": self._idle_gpus,
        }

    def latest(self) -> Latest | None:
        progress = self.progress()
        if not progress:
            return None
        values = {self._lasting_name(name, rank): value for name, (rank, value) in self._values.items()}
        return {"progress": progress, "values": values, "notices": list(self.notices)}

    def _loss_name(self) -> str | None:
        stage_began = max((span.first for span in self._losses.values() if span.last > span.first), default=0)
        present = [name for name, span in self._losses.items() if span.last >= stage_began]
        return min(present or filter(is_loss, self._values), key=importance, default=None)

    def _begins_stage(self, name: str) -> bool:
        """Whether this is a training loss that has begun, and has gone on, since the step last changed."""
        span = self._losses.get(name)
        return span is not None and span.last > span.first > self._marks[-1][1]

    def _note_column(self, name: str, rank: int, column: Column) -> None:
        if is_training_loss(name):
            span = self._losses.get(name) or _Span(rank, column.times[0], 0)
            if span.rank == rank:
                self._losses[name] = span._replace(last=max(span.last, column.times[-1]))
        if not math.isnan(column.steps[-1]):
            self._note_step((name, rank), column.steps[-1], column.times[-1])
        if name not in self._values or rank <= self._values[name][0]:
            self._values[name] = (rank, column.values[-1])
        if is_loss(name) and not self._first_nan and any(map(math.isnan, column.values)):
            step = next(step for step, value in zip(column.steps, column.values, strict=True) if math.isnan(value))
            self._first_nan = ((name, rank), step)

    def _note_step(self, key: Key, step: float, moment: float) -> None:
        if self._steps.get(key) != step:
            self._steps[key] = step
            self.moves += 1
        if self._marks:
            last = self._marks[-1][0]
            is_further = (self._is_within_total(step), step) > (self._is_within_total(last), last)
            has_ended = now() - self._stepped_at > _SILENT_SECONDS or self._begins_stage(key[0])
            may_lead = key == self._leading or is_further or has_ended
            if step == last or not may_lead:
                return
            if step < last:
                self._marks.clear()
        self._marks.append((step, moment))
        while len(self._marks) > 2 and self._marks[1][1] < moment - _RATE_SECONDS:
            self._marks.popleft()
        self._leading = key
        self._interval = now() - self._stepped_at if self.step is not None else 0
        self.step = int(step)
        self._stepped_at = now()
        self._stepped_time = time.time()

    def _is_within_total(self, step: float) -> bool:
        return not self._total or step <= self._total

    def _rate(self) -> float | None:
        if not self._marks:
            return None
        first_step, first_moment = self._marks[0]
        step, moment = self._marks[-1]
        seconds = moment - first_moment
        return (step - first_step) / seconds if seconds >= _LEAST_RATE_SECONDS else None

    def _note_gpus(self, rank: int, uses: dict[str, float]) -> None:
        for gpu, use in uses.items():
            if use >= _IDLE_PERCENT or gpu not in self._gpus:
                self._gpus[gpu] = (rank, now())
        if now() < self._idle_due:
            return
        self._idle_due = now() + 1  # or each report of a large gang would cost a pass over it
        if all(now() - busy_at < IDLE_SECONDS for _, busy_at in self._gpus.values()):
            self._idle_gpus = 0
            return
        # GPUs that stop together are sampled at different moments, and must count together.
        idle = [rank for rank, busy_at in self._gpus.values() if now() - busy_at >= IDLE_SECONDS - _REPORT_SECONDS]
        self._idle_gpus = len(idle)
        if len(idle) > self._said_idle and len(self.notices) < _MOST_NOTICES:
            self._said_idle = len(idle)
            self.say(_idle_notice(idle, len(self._gpus)))


def _idle_notice(ranks: list[int], gpus: int) -> str:
    """Return the notice for idle GPUs, of which each has its rank in `ranks`."""
    how_long = f"idle for {IDLE_SECONDS / 60:g} minutes"
    if len(ranks) == gpus:
        which = "Its GPU has" if gpus == 1 else f"All {gpus:,} of its GPUs have"
        return f"{which} been {how_long}. It may be waiting for data, stuck, or training on the CPU."
    verb = "has" if len(ranks) == 1 else "have"
    return (
        f"{len(ranks):,} of its {gpus:,} GPUs {verb} been {how_long}, the first on rank {min(ranks)}. "
        "Give each GPU a process that uses it, or ask for fewer."
    )
