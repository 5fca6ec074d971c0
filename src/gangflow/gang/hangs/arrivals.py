"""Infers from their arrivals how long a group's members have waited for each other, where no probe can time that.

DDP waits in native code, and NCCL on the GPU. A member that arrives early has then waited for the last one only if the
collective *holds* it. It does not if the member went on before the last one came. Nor does it if the member merely had
work for long enough, as between DDP's buckets. One arrival cannot show that, but the jitter of many does: a member that
is held goes on at a steady time after the last arrival, and one that is not at a steady time after its own.
"""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gangflow.gang.hangs.samples import Arrival, Member

LEAST_OPERATIONS = 8  # of a group, in one round
_CLOCK_SECONDS = 0.002  # by which two nodes' clocks may differ after their correction
_FEWEST_GAPS = 6  # of one kind of collective, to tell whether it holds
_MOST_GAPS = 64
_MOST_KINDS = 4096  # of one group
_MARGIN = 1.1  # by which one spread must exceed the other to count as evidence


class _Kind(NamedTuple):
    """What the collectives that have the same place in each step have in common."""

    of_probe: int
    ends_in_wait: bool
    work: int  # the power of two of the seconds until the last to arrive went on; DDP's buckets may differ only in that


class _Gap(NamedTuple):
    """How long it took a typical member to go on from a collective."""

    after_own: float  # arrival
    after_last: float


class GroupArrivals:
    """Follows one group's collectives from round to round."""

    def __init__(self) -> None:
        self._judged = 0  # the number of the first collective that has not counted yet
        self._gaps: dict[_Kind, collections.deque[_Gap]] = {}  # by kind, the one that was seen last at the end

    def waits(self, arrivals: Mapping[Member, Sequence[Arrival]]) -> dict[Member, float]:
        """Return the share of its time that each member has waited since the last answer, or nothing if it is too soon.

        All times must be by one clock.
        """
        numbered = [{each.number: each for each in own} for own in arrivals.values()]
        common = set.intersection(*map(set, numbered))
        if self._judged > max(common, default=self._judged):  # the group was made anew, under its old name
            self._judged = 0
        collectives = [[own[number] for own in numbered] for number in sorted(common) if number >= self._judged]
        if len(collectives) <= LEAST_OPERATIONS:
            return {}
        latest = collectives.pop()
        self._judged = latest[0].number
        span = _typical_entry(latest) - _typical_entry(collectives[0])
        if span <= 0:
            return {}
        kinds = [self._note_gap(collective) for collective in collectives]
        holding = {kind for kind in set(kinds) if _holds(self._gaps.get(kind, ()), kind.ends_in_wait)}
        seconds = dict.fromkeys(arrivals, 0.0)
        for kind, collective in zip(kinds, collectives, strict=True):
            if kind not in holding:
                continue
            last = max(each.entered for each in collective) - _CLOCK_SECONDS
            for member, each in zip(arrivals, collective, strict=True):
                if each.entered < last <= each.went_on:
                    seconds[member] += last - each.entered
        return {member: waited / span for member, waited in seconds.items()}

    def _note_gap(self, collective: list[Arrival]) -> _Kind:
        """Note how long the members took to go on from a collective, and return its kind."""
        went_on = statistics.median_low(each.went_on for each in collective)
        last = max(collective, key=lambda each: each.entered)
        work = math.floor(math.log2(max(last.went_on - last.entered, _CLOCK_SECONDS)))
        kind = _Kind(collective[0].kind, collective[0].ends_in_wait, work)
        gaps = self._gaps.pop(kind, None) or collections.deque(maxlen=_MOST_GAPS)
        gaps.append(_Gap(went_on - _typical_entry(collective), went_on - last.entered))
        self._gaps[kind] = gaps
        if len(self._gaps) > _MOST_KINDS:
            del self._gaps[next(iter(self._gaps))]
        return kind


def _holds(gaps: Sequence[_Gap], ends_in_wait: bool) -> bool:
    """Whether a kind of collective holds its members. In doubt it does, unless a timed wait follows, perhaps for it."""
    if len(gaps) < _FEWEST_GAPS:
        return False
    after_own = _spread([gap.after_own for gap in gaps])
    after_last = _spread([gap.after_last for gap in gaps])
    if ends_in_wait:
        return after_last * _MARGIN < after_own
    return after_last <= after_own * _MARGIN


def _spread(values: list[float]) -> float:
    """Return the mean distance from the median, without the farthest quarter, such as the pauses for saves."""
    middle = statistics.median(values)
    distances = sorted(abs(value - middle) for value in values)
    return round(statistics.fmean(distances[: len(values) - len(values) // 4]), 5)


def _typical_entry(collective: list[Arrival]) -> float:
    return statistics.median_low(each.entered for each in collective)
