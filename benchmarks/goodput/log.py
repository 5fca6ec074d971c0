"""Reads the script's log, and measures a run from it and from the times of its faults. Nothing else is consulted."""

import json
from typing import NamedTuple

STALL_SECONDS = 10.0  # a script that has made no step for this long is not training


class Start(NamedTuple):
    """A rank's process is about to train."""

    time: float
    process: str
    rank: int
    node: str
    pod: str
    pid: int


class Step(NamedTuple):
    """Rank 0 has made a step, and perhaps saved after it."""

    time: float
    process: str
    step: int
    weights: str
    saved: bool


class Log:
    """The whole lines of a log that may still grow."""

    def __init__(self, path):
        self._path = path
        self._offset = 0
        self.steps = []
        self.ranks = {}  # each one's latest start

    def read(self):
        if not self._path.exists():
            return self
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(lines + newline)
        for fields in map(json.loads, lines.splitlines()):
            if "step" in fields:
                self.steps.append(Step(**fields))
            else:
                self.ranks[fields["rank"]] = Start(**fields)
        return self


def seconds_per_step(steps, since, until):
    """Return the mean time of the steps that were gained between those times."""
    counted = [each for each in steps if since <= each.time <= until]
    return (counted[-1].time - counted[0].time) / (counted[-1].step - counted[0].step)


def restarted(steps, fault_time):
    """Return the steps of the processes that began to train after the fault."""
    old = {each.process for each in steps if each.time <= fault_time}
    return [each for each in steps if each.process not in old]


def caught_up(steps, fault_time):
    """Return the restarted steps that go beyond all of those that the fault has interrupted."""
    old = {each.process for each in steps if each.time <= fault_time}
    reached = max(each.step for each in steps if each.process in old)
    return [each for each in steps if each.process not in old and each.step > reached]


def has_recovered(steps, fault_time, bound):
    """Return whether the script has caught up within the bound, and has saved since."""
    ahead = caught_up(steps, fault_time)
    return any(each.saved for each in ahead) and ahead[0].time <= fault_time + bound


def measure_fault(steps, fault_time, until, bound):
    """Return the figures of one fault, whose window ends at `until`. Raise ValueError if it had no effect."""
    steps = [each for each in steps if each.time <= until]
    before = [each for each in steps if each.time <= fault_time][-1]
    is_training = until - steps[-1].time < STALL_SECONDS
    new = restarted(steps, fault_time)
    if is_training and not new:
        raise ValueError("the fault did not interrupt the script")
    ahead = caught_up(steps, fault_time)
    interrupted = steps[-len(new) - 1]
    return {
        "is_recovered": is_training and has_recovered(steps, fault_time, bound),
        "seconds_to_next_step": new[0].time - fault_time if new else None,
        "seconds_to_catch_up": ahead[0].time - interrupted.time if ahead else None,
        "seconds": until - fault_time,
        "steps": steps[-1].step - before.step,
    }


def has_same_weights(steps, reference):
    """Return whether the weights after every step, and so the final ones, are those of the reference's step."""
    expected = {each.step: each.weights for each in reference}
    return bool(steps) and all(each.weights == expected.get(each.step) for each in steps)
