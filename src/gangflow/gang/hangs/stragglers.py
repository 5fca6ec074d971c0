"""Pure rules for a gang that moves: which processes the others keep waiting for, and what that costs.

A process is *late* for a collective by the time from the group's median arrival to its own. That counts only if the
others did not go on to the next collective meanwhile, as they do after an asynchronous one. What a process has itself
waited is taken off, so neither jitter nor waiting for a straggler in another group makes it one.

A save or an evaluation makes a rank late once, and a straggler is late all the time. So a process is named only after
several rounds in a row, each of new collectives, and is cleared in the same way.
"""

import collections
import itertools
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from gangflow.gang.hangs.samples import Arrivals

ROUNDS = 3
_LEAST_SHARE = 0.1  # of the time; a rank that is slower by 30% costs 23%
_LEAST_COLLECTIVES = 8  # of a group, in one round
_CLOCK_SECONDS = 0.002  # by which two nodes' clocks may differ after their correction


class Member(NamedTuple):
    """A process that makes collectives."""

    rank: int  # in the gang
    number: int  # its rank in PyTorch


class Round(NamedTuple):
    """What the latest collectives show."""

    costs: dict[Member, float]  # for each that was late: the share of their time that the others waited for it
    judged: dict[str, int]  # by group, the number of the last collective that counted


def judge(arrivals: Mapping[Member, Mapping[str, Arrivals]], judged: Mapping[str, int]) -> Round:
    """Judge the collectives after those that are `judged` already. All times must be by one clock."""
    by_group: dict[str, dict[Member, Arrivals]] = collections.defaultdict(dict)
    for member, groups in arrivals.items():
        for group, each in groups.items():
            by_group[group][member] = each
    late: dict[Member, float] = collections.defaultdict(float)
    balance: dict[Member, float] = collections.defaultdict(float)
    newly_judged = {}
    for group, members in by_group.items():
        if any(each["size"] != len(members) for each in members.values()):
            continue  # one has not answered, or each rank runs a job of its own
        times = {member: dict(each["times"]) for member, each in members.items()}
        common = set.intersection(*map(set, times.values()))
        since = judged.get(group, 0)
        if since > max(common, default=0):  # the group was made anew, under its old name
            since = 0
        numbers = sorted(number for number in common if number >= since)
        if len(numbers) <= _LEAST_COLLECTIVES:
            continue
        newly_judged[group] = numbers[-1]
        for member, (kept, waited) in _shares(times, numbers).items():
            late[member] = max(late[member], kept)
            balance[member] += kept - waited
    costs = {member: share for member, share in late.items() if min(share, balance[member]) >= _LEAST_SHARE}
    return Round(costs, newly_judged)


def named(before: Mapping[Member, float], rounds: list[dict[Member, float]]) -> dict[Member, float]:
    """Return the stragglers with their costs, given those that were named before and the costs of the last rounds."""
    recent = rounds[-ROUNDS:]
    found = {}
    for member in {member for costs in recent for member in costs}:
        shares = [costs[member] for costs in recent if member in costs]
        if member in before or len(shares) == ROUNDS:
            found[member] = statistics.median(shares)
    return found


def _shares(times: Mapping[Member, Mapping[int, float]], numbers: list[int]) -> dict[Member, tuple[float, float]]:
    """Return the shares of the time for which each member has kept the others waiting, and has waited itself."""
    medians = {number: statistics.median_low(own[number] for own in times.values()) for number in numbers}
    span = medians[numbers[-1]] - medians[numbers[0]]
    if span <= 0:
        return {}
    kept = dict.fromkeys(times, 0.0)
    waited = dict.fromkeys(times, 0.0)
    for number, following in itertools.pairwise(numbers):
        last = max(own[number] for own in times.values())
        if last > medians[following] + _CLOCK_SECONDS:
            continue
        for member, own in times.items():
            kept[member] += max(own[number] - medians[number] - _CLOCK_SECONDS, 0)
            waited[member] += max(last - own[number] - _CLOCK_SECONDS, 0)
    return {member: (kept[member] / span, waited[member] / span) for member in times}
