"""What one collector has found in one round, on its way to the leader."""

import itertools
import math

from gangflow.core.metrics import RESOURCE_UNITS
from gangflow.core.redaction import Redactor
from gangflow.gang import protocol
from gangflow.store.metrics.columns import Column, Columns, encode

MOST_NAMES = 2000  # of one rank in one attempt
_LONGEST_NAME = 200

# Who logs: a label for people, and whatever else tells it from others with that label.
Writer = tuple[str, object]


class Names:
    """Gives each series of one rank a name that is its own, and that is safe to store and to show."""

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._given: dict[tuple[str, Writer], str] = {}
        self._taken = set(RESOURCE_UNITS)

    def of(self, logged: str, writer: Writer) -> str | None:
        """Return the name for what a writer logs under this one, or None if there are too many."""
        name = self._given.get((logged, writer))
        if name or len(self._given) >= MOST_NAMES:
            return name
        plain = self.shown(logged) or "value"
        label = self.shown(writer[0])
        numbered = (f"{plain} ({label} {number})" for number in itertools.count(2))
        name = next(it for it in itertools.chain([plain, f"{plain} ({label})"], numbered) if it not in self._taken)
        self._taken.add(name)
        self._given[logged, writer] = name
        return name

    def shown(self, text: str) -> str:
        """Return a user's text with no secret and no control character."""
        hidden = self.redactor.text(text)[:_LONGEST_NAME].strip()
        return "".join(character if character.isprintable() else "?" for character in hidden)


class Batch:
    """One message in the making. It is false while it has nothing to say."""

    def __init__(self, rank: int, names: Names) -> None:
        self._rank = rank
        self._columns: Columns = {}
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
        name = self.names.of(logged, writer)
        if not name:
            self.say(f"Only {MOST_NAMES:,} names of a rank's metrics are kept. Keep the step out of the name.")
        elif value not in self._secret_numbers:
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
            "body": encode(self._columns),
        }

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
