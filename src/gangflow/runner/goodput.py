"""Works out a run's goodput: the share of its tasks' time that trained, and what each fault has cost.

A task's time is cut into consecutive parts, so they add up to the whole:

    waiting | starting | trained | redoing | noticing | replacing | starting | trained | saving

The four cuts around a fault are the last checkpoint, the last sign of life, the order to stop, and the next start.
Each attempt's moments come from one monotonic clock, its leader's. Only the gap between two attempts is a difference
of wall clocks, and those are of two machines only if the leader has moved. `of_task` and `total` are pure.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from gangflow.core.records import SAVES_OF_A_CHECKPOINT, Saves, Timing, Verdict
from gangflow.core.task_ids import sort_key, step_name
from gangflow.gang.policy import new_checkpoints
from gangflow.store import fetching
from gangflow.store.runs import AttemptNumbers, RunRecords

PARTS = ("trained", "waiting", "starting", "saving", "noticing", "replacing", "redoing", "unknown")


class Timed(NamedTuple):
    """What goodput needs of one attempt."""

    timing: Timing
    kind: str | None = None  # of its cause; None if it has succeeded, or still runs
    is_repeat: bool = False  # its last checkpoint is one that an earlier attempt had made


class Fault(NamedTuple):
    """The seconds that one failed attempt has cost. None stands for what the records cannot tell."""

    task: str
    attempt: int
    kind: str
    noticing: float | None
    replacing: float | None
    starting: float | None
    redoing: float | None


class Goodput(NamedTuple):
    """Where the time of one or more tasks went."""

    seconds: dict[str, float]  # by part
    faults: list[Fault]

    @property
    def whole(self) -> float:
        return sum(self.seconds.values())

    @property
    def share(self) -> float:
        """The share of the time that is known to have trained."""
        return self.seconds["trained"] / self.whole if self.whole else 0.0

    @property
    def share_at_most(self) -> float:
        """The share if none of the unknown time was redone."""
        return self.share + self.seconds["unknown"] / self.whole if self.whole else 0.0

    def as_json(self) -> dict[str, Any]:
        seconds = {part: round(self.seconds[part], 3) for part in PARTS}
        return {
            "share": round(self.share, 4),
            "share_at_most": round(self.share_at_most, 4),
            "seconds": {"whole": round(sum(seconds.values()), 3), **seconds},
        }


def timed(verdicts: Sequence[Verdict]) -> list[Timed] | None:
    """Return the attempts of all of a task's verdicts, or None if one has no timing, as in runs of older versions."""
    if len(verdicts) > 1 and not verdicts[-1]["cause"] and "usage" not in verdicts[-1]:
        verdicts = verdicts[:-1]  # @catch has committed it, and nothing ran
    attempts = []
    for verdict, is_new in zip(verdicts, new_checkpoints(verdicts), strict=True):
        if "timing" not in verdict:
            return None
        kind = verdict["cause"]["kind"] if verdict["cause"] else None
        attempts.append(Timed(verdict["timing"], kind, bool(verdict["timing"]["saves"]) and not is_new))
    return attempts


def of_task(task: str, attempts: Sequence[Timed]) -> Goodput:
    """Return the goodput of a task, from all of its attempts. It must have had one."""
    attempts = _with_small_checkpoints(attempts)
    timings = [attempt.timing for attempt in attempts]
    has_checkpoints = any(timing["saves"] for timing in timings)
    is_regular = any(timing["saves"] and timing["saves"]["interval"] for timing in timings)
    starts = _starting_seconds(timings)
    seconds = dict.fromkeys(PARTS, 0.0)
    seconds["waiting"] = timings[0]["waiting"]
    seconds["starting"] = sum(starts)
    faults = []
    for number, attempt in enumerate(attempts):
        timing = attempt.timing
        following = timings[number + 1] if number + 1 < len(timings) else None
        ran = timing["worked"] - starts[number]
        if not attempt.kind or (attempt.kind == "stopped" and not following):
            seconds["trained"] += ran
            seconds["saving"] += timing["ended"] - timing["worked"]
            continue
        unsaved = _unsaved_seconds(attempt, ran)
        is_known = not unsaved or is_regular or (has_checkpoints and not _may_have_saved(timing))
        seconds["trained"] += ran - unsaved
        seconds["redoing" if is_known else "unknown"] += unsaved
        noticed = timing["worked"] if timing["noticed"] is None else timing["noticed"]
        seconds["noticing"] += noticed - timing["worked"]
        replacing = timing["ended"] - noticed
        if following:
            replacing += max(following["began"] - timing["began"] - timing["ended"], following["waiting"])
        seconds["replacing" if following else "saving"] += replacing
        faults.append(
            Fault(
                task,
                number,
                attempt.kind,
                noticing=None if timing["noticed"] is None else round(noticed - timing["worked"], 3),
                replacing=round(replacing, 3) if following else None,
                starting=round(starts[number + 1], 3) if following else None,
                redoing=round(unsaved, 3) if is_known else None,
            )
        )
    return Goodput(seconds, faults)


def total(goodputs: Iterable[Goodput]) -> Goodput:
    """Add up the time of several tasks."""
    listed = list(goodputs)
    seconds = {part: math.fsum(each.seconds[part] for each in listed) for part in PARTS}
    return Goodput(seconds, [fault for each in listed for fault in each.faults])


def by_step(records: RunRecords, only: Collection[str] | None = None) -> dict[str, Goodput]:
    """Read the goodput so far of each step that has any, or `only` of those."""
    numbers = records.attempts_by_task()
    tasks = sorted((task for task in numbers if only is None or step_name(task) in only), key=sort_key)
    found = fetching.each(records.store, lambda task: _read(records, task, numbers[task]), tasks)
    steps: dict[str, list[Goodput]] = {}
    for task, goodput in zip(tasks, found, strict=True):
        if goodput:
            steps.setdefault(step_name(task), []).append(goodput)
    return {step: total(goodputs) for step, goodputs in steps.items()}


def as_json(steps: dict[str, Goodput]) -> dict[str, Any] | None:
    """Return what `why --json` shows of a run with these steps."""
    if not steps:
        return None
    run = total(steps.values())
    faults = [fault._asdict() for fault in run.faults]
    return {**run.as_json(), "faults": faults, "steps": {step: each.as_json() for step, each in steps.items()}}


def _read(records: RunRecords, task: str, numbers: AttemptNumbers) -> Goodput | None:
    """Read a task's goodput so far. A task that was reused has none."""
    if not numbers.started:
        return None
    attempts = timed([records.verdict(task, number).require() for number in sorted(numbers.concluded)])
    if attempts is None:
        return None
    for number in numbers.started - numbers.concluded:
        timing = records.timing(task, number).read()
        if timing:  # or else it has only just begun
            attempts.append(Timed(timing))
    return of_task(task, attempts) if attempts else None


def _with_small_checkpoints(attempts: Sequence[Timed]) -> list[Timed]:
    """Count each save of a small file as a checkpoint, if any attempt has saved that file often enough."""
    files = [attempt.timing.get("small_files", {}) for attempt in attempts]
    known = {key for own in files for key, moments in own.items() if len(moments) >= SAVES_OF_A_CHECKPOINT}
    return [
        _with_saves(attempt, [moments for key, moments in own.items() if key in known])
        for attempt, own in zip(attempts, files, strict=True)
    ]


def _with_saves(attempt: Timed, files: list[list[float]]) -> Timed:
    """Return the attempt with more checkpoints, which are given as the moments of each file."""
    if not files:
        return attempt
    first = min(map(min, files))
    last = max(map(max, files))
    gaps = [later - earlier for moments in files for earlier, later in itertools.pairwise(sorted(moments))]
    saves = attempt.timing["saves"] or Saves(first=first, last=last, interval=None, digest="")
    timing = attempt.timing.copy()
    timing["saves"] = {
        **saves,
        "first": min(first, saves["first"]),
        "last": max(last, saves["last"]),
        "interval": saves["interval"] or (statistics.median(gaps) if gaps else None),
    }
    return attempt._replace(timing=timing)


def _starting_seconds(timings: Sequence[Timing]) -> list[float]:
    """Return how long each attempt took to its first step of training.

    The code's own set-up, after the barrier, is an estimate: training is taken to begin one usual interval before the
    first checkpoint. An attempt with no such checkpoint is given the median of the others.
    """
    intervals = [timing["saves"]["interval"] for timing in timings if timing["saves"] and timing["saves"]["interval"]]
    setups: dict[int, float] = {}
    for number, timing in enumerate(timings):
        saves = timing["saves"]
        if saves and intervals and timing["released"] is not None and saves["first"] <= timing["worked"]:
            interval = saves["interval"] or statistics.median(intervals)
            setups[number] = max(saves["first"] - interval - timing["released"], 0)
    usual = statistics.median(setups.values()) if setups else 0.0
    starts = []
    for number, timing in enumerate(timings):
        released = timing["worked"] if timing["released"] is None else timing["released"]
        starts.append(min(released + setups.get(number, usual), timing["worked"]))
    return starts


def _unsaved_seconds(attempt: Timed, ran: float) -> float:
    """Return how much of the seconds that a failed attempt ran came after its last checkpoint."""
    saves = attempt.timing["saves"]
    if not saves or attempt.is_repeat:
        return ran
    return min(max(attempt.timing["worked"] - saves["last"], 0), ran)


def _may_have_saved(timing: Timing) -> bool:
    """Whether an attempt has made no checkpoint, but a small file that may be one."""
    return not timing["saves"] and "small_files" in timing
