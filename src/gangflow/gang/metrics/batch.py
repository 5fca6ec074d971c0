"""What one collector has found in one round, on its way to the leader."""

import math
from typing import NamedTuple

from gangflow.core.metrics import SeriesSource
from gangflow.core.redaction import Redactor
from gangflow.gang import protocol
from gangflow.gang.metrics.naming import free_name
from gangflow.store.metrics.columns import Column, Columns, encode

MOST_NAMES = 2000  # of one rank in one attempt
_LONGEST_NAME = 200


class Writer(NamedTuple):
    """Who logs."""

    label: str  # for people
    place: str  # by which a later attempt knows it again
    pid: int | None = None


class Names:
    """Gives each series of one rank a name that is its own in this attempt, and that is safe to store and to show."""

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._given: dict[tuple[str, Writer], str] = {}
        self._taken: set[str] = set()

    def of(self, logged: str, writer: Writer) -> str | None:
        """Return the name for what a writer logs under this one, if it has been given one."""
        return self._given.get((logged, writer))

    def give(self, logged: str, writer: Writer, rank: int, step: float) -> SeriesSource | None:
        """Name a new series that begins at this step, or return None if there are too many."""
        if len(self._given) >= MOST_NAMES:
            return None
        tag = self.shown(logged) or "value"
        label = self.shown(writer.label)
        name = free_name(tag, label, self._taken)
        self._taken.add(name)
        self._given[logged, writer] = name
        place = "/".join(map(self.shown, self.redactor.text(writer.place).split("/")))
        first_step = step if math.isfinite(step) else None
        return {"name": name, "rank": rank, "tag": tag, "label": label, "place": place, "first_step": first_step}

    def shown(self, text: str) -> str:
        """Return a user's text with no secret and no control character."""
        hidden = self.redactor.text(text)[:_LONGEST_NAME].strip()
        return "".join(character if character.isprintable() else "?" for character in hidden)


class Batch:
    """One message in the making. It is false while it has nothing to say."""

    def __init__(self, rank: int, names: Names) -> None:
        self._rank = rank
        self._columns: Columns = {}
        self._sources: list[SeriesSource] = []
        self._secret_numbers = names.redactor.numbers()
        self.names = names
        self.step: tuple[float, float] | None = None  # with its time; for one that comes with no value
        self.total_steps: int | None = None
        self.seconds_left: float | None = None
        self.gpu_use: dict[str, float] = {}
        self.notices: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._columns or self.step or self.total_steps or self.notices) or self.seconds_left is not None

    def add(self, writer: Writer, logged: str, step: float, time: float, value: float) -> None:
        """Add a point that the task has logged. A step of NaN stands for none."""
        if value in self._secret_numbers:
            return
        name = self.names.of(logged, writer) or self._begin_series(logged, writer, step)
        if name:
            self._add(name, step, time, value)

    def add_sample(self, name: str, time: float, value: float) -> None:
        self._add(name, math.nan, time, value)

    def set_total(self, steps: float) -> None:
        """Note the last step, unless the number stands for none, as a `max_steps` of -1 does."""
        if is_step(steps) and steps >= 1:
            self.total_steps = int(steps)

    def say(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def message(self) -> protocol.Metrics:
        return {
            "op": "metrics",
            "step": self.step,
            "total_steps": self.total_steps,
            "seconds_left": self.seconds_left,
            "gpu_use": self.gpu_use,
            "notices": self.notices,
            "sources": self._sources,
            "body": encode(self._columns),
        }

    def _begin_series(self, logged: str, writer: Writer, step: float) -> str | None:
        source = self.names.give(logged, writer, self._rank, step)
        if not source:
            self.say(f"Only {MOST_NAMES:,} names of a rank's metrics are kept. Keep the step out of the name.")
            return None
        self._sources.append(source)
        return source["name"]

    def _add(self, name: str, step: float, time: float, value: float) -> None:
        column = self._columns.get((name, self._rank))
        if column is None:
            column = Column()
            self._columns[name, self._rank] = column
        column.steps.append(step)
        column.times.append(time)
        column.values.append(value)


def number(value: object) -> float | None:
    """Return a value from JSON as a number, if it is one or the text of one."""
    if not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def is_step(value: float | None) -> bool:
    """Whether a number can be a step, or a count of steps."""
    return value is not None and abs(value) < 2**63
