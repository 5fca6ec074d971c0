"""What happens during a run, as told to whoever is watching it."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypedDict

from gangflow.core.metrics import Progress
from gangflow.core.records import Alert, Verdict

Line = tuple[float, str, str]  # time, "stdout" or "stderr", text


class _Event(TypedDict):
    kind: Literal[
        "notice", "waiting", "started", "output", "restarting", "finished", "reused", "caught", "debugger", "held",
        "ended",
    ]  # fmt: skip


class Event(_Event, total=False):
    """Something that a person watching a run is told. Its `kind` says which of the other fields it has.

    notice: text, and task if it is an alert. waiting: task, text. started: task, attempt, nodes.
    output: task, rank, lines, is_bar. restarting: task, verdict, wait. finished, reused and caught: task, verdict.
    held: task, verdict, until. ended: task, text; the run of one of a sweep's combinations is over.
    debugger: task, attempt, text; a rank waits in the debugger, and no terminal watches it.
    """

    task: str
    rank: int | None  # None outside a gang
    text: str
    lines: list[Line]
    is_bar: bool  # the lines only report the state of a progress bar, which a live view shows by itself
    attempt: int
    nodes: list[str]
    verdict: Verdict
    wait: float
    until: float  # a time


Emit = Callable[[Event], None]


class Rank(NamedTuple):
    """What one rank is doing just now."""

    # Then loading, ready, running, saving, done; or debugger, slow, awaited, failed, stopping, stopped.
    state: str = "waiting"
    node: str = ""
    bar: str = ""  # a line that it keeps rewriting
    uploaded: int = 0  # bytes, of an upload that is under way
    progress: Progress | None = None  # of the whole gang's training; only rank 0 carries it


# Given a task and its ranks, for a live view. Unlike an event, this is never stored, and may be missed.
Watch = Callable[[str, list[Rank]], None]


def watching_seconds(size: int) -> float:
    """Return how often a gang says what its ranks are doing."""
    return 0.25 + size / 1000


def alert_text(alert: Alert) -> str:
    """Return the notice of an alert."""
    return f"{alert['kind'].capitalize()}: {alert['text']}."


def gap(moment: float, count: int, reason: str) -> Line:
    """Return the line that stands where `count` lines were dropped."""
    lines = "1 line is" if count == 1 else f"{count} lines are"
    return moment, "stderr", f"({lines} missing here: {reason})"


def overwritten(text: str) -> str:
    """Return what is left of a line whose carriage returns redraw it, as those of a progress bar do."""
    return text.rstrip("\r").rpartition("\r")[2]
