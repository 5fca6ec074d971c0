"""Rules for a gang that moves: which processes the others keep waiting for, and what that costs.

A straggler waits less than the typical member of its group, and the difference is what it costs. A process's waiting
is what its probe has timed, and what `arrivals.py` infers. The difference must also hold with the waiting in all other
groups added, so a process that is late only because it has waited for a straggler there is not one. A wait for Gloo
sleeps, so no more is inferred than the process has slept: it may have computed on for a while before it waited.

A save or an evaluation makes a rank late once, and a straggler is late all the time. So a process is named only after
several rounds in a row, each of new operations, and is cleared in the same way. A step may outlast a round, so after
one in which a group was kept waiting, the next is drawn out until that group has worked again.
"""

import collections
import statistics
from collections.abc import Mapping
from typing import Literal, NamedTuple

from gangflow.gang.hangs.arrivals import LEAST_OPERATIONS, GroupArrivals
from gangflow.gang.hangs.samples import Arrival, GroupPace, Member, Pace

ROUNDS = 3
_MOST_SAMPLES = 15  # in a round that is drawn out; the group may never be used again
_LEAST_SHARE = 0.1  # of the time; a rank that is slower by 30% costs 23%


class _Peers(NamedTuple):
    """The members of one group that have worked together in a round."""

    inferred: dict[Member, float]  # the share of its time that each has waited in the group, beyond what was timed
    is_pipeline: bool  # most of their operations were sends and receives


class Stragglers:
    """Judges one attempt, round by round."""

    def __init__(self) -> None:
        self.named: dict[Member, float] = {}  # each with the share of their time that the others wait for it
        self._rounds: collections.deque[dict[Member, float]] = collections.deque(maxlen=ROUNDS)
        self._arrivals: dict[str, GroupArrivals] = collections.defaultdict(GroupArrivals)
        self._before: dict[Member, Pace] = {}  # at the last round
        self._groups: dict[str, _Peers] = {}  # that have worked in this round
        self._awaited: set[str] = set()  # the groups that were kept waiting in the last
        self._samples = 0  # in this round

    def judge(self, paces: Mapping[Member, Pace], leads: Mapping[Member, float]) -> None:
        """Judge a round, unless too little has happened since the last. `leads` is how far each clock is ahead."""
        by_group: dict[str, dict[Member, GroupPace]] = collections.defaultdict(dict)
        for member, pace in paces.items():
            if member in self._before and pace["began"] != self._before[member]["began"]:
                del self._before[member]
            for group, each in pace["groups"].items():
                by_group[group][member] = each
        for group, members in by_group.items():
            peers = self._peers(group, members, leads)
            if peers:
                self._groups.setdefault(group, peers)
        self._samples += 1
        if self._awaited <= self._groups.keys() or self._samples >= _MOST_SAMPLES:
            self._end_round(paces)

    def forget(self) -> None:
        """Clear all, since the gang has no collectives any more."""
        self._rounds.clear()
        self._groups = {}
        self._awaited = set()
        self.named = {}

    def _end_round(self, paces: Mapping[Member, Pace]) -> None:
        groups = {group: peers for group, peers in self._groups.items() if peers.inferred.keys() <= paces.keys()}
        if not groups:
            return
        timed = {member: self._share(member, pace, "waited") for member, pace in paces.items()}
        asleep = {member: 1 - self._share(member, pace, "busy") - timed[member] for member, pace in paces.items()}
        groups |= {group: _at_most(peers, asleep) for group, peers in groups.items() if group.startswith("gloo:")}
        costs, self._awaited = _costs(groups, timed)
        self._rounds.append(costs)
        self._before |= paces
        self._groups = {}
        self._samples = 0
        self._name()

    def _peers(self, group: str, members: dict[Member, GroupPace], leads: Mapping[Member, float]) -> _Peers | None:
        if any(each["size"] != len(members) for each in members.values()):
            return None  # one has not answered, or each rank runs a job of its own
        arrivals = {member: _shifted(each, leads[member]) for member, each in members.items()}
        inferred = self._arrivals[group].waits(arrivals)
        new = {member: self._new_counts(member, group, each) for member, each in members.items()}
        active = inferred or {member: 0.0 for member in members if new[member][0] > LEAST_OPERATIONS}
        if len(active) < 2:
            return None
        return _Peers(active, any(operations > 2 * collectives for operations, collectives in new.values()))

    def _new_counts(self, member: Member, group: str, now: GroupPace) -> tuple[int, int]:
        """Return how many operations a member has made in a group since the last round, and how many collectives."""
        before = self._before[member]["groups"].get(group, now) if member in self._before else None
        if not before or before["operations"] > now["operations"]:  # the process or the group is new
            return now["operations"], now["collectives"]
        return now["operations"] - before["operations"], now["collectives"] - before["collectives"]

    def _share(self, member: Member, now: Pace, state: Literal["waited", "busy"]) -> float:
        """Return the share of its time since the last round that a member was seen to wait, or to be busy."""
        spent, until = now[state]
        earlier, since = self._before[member][state] if member in self._before else (0, now["began"])
        return (spent - earlier) / (until - since) if until > since else 0

    def _name(self) -> None:
        named = {}
        for member in {member for costs in self._rounds for member in costs}:
            shares = [costs[member] for costs in self._rounds if member in costs]
            if member in self.named or len(shares) == ROUNDS:
                named[member] = statistics.median(shares)
        self.named = named


def _at_most(peers: _Peers, limits: Mapping[Member, float]) -> _Peers:
    inferred = {member: max(min(share, limits[member]), 0) for member, share in peers.inferred.items()}
    return peers._replace(inferred=inferred)


def _costs(groups: Mapping[str, _Peers], timed: Mapping[Member, float]) -> tuple[dict[Member, float], set[str]]:
    """Return, for each process that has kept others waiting, the share of their time, and the groups of that cost."""
    in_all = dict(timed)
    for peers in groups.values():
        for member, share in peers.inferred.items():
            in_all[member] += share
    costs: dict[Member, float] = {}
    places: dict[Member, str] = {}
    for group, peers in groups.items():
        # Half of those that send and receive may only serve the others.
        median = statistics.median_low if peers.is_pipeline else statistics.median_high
        here = {member: timed[member] + share for member, share in peers.inferred.items()}
        usual_here = median(here.values())
        usual_in_all = median(in_all[member] for member in here)
        for member in here:
            cost = min(usual_here - here[member], usual_in_all - in_all[member])
            if cost >= max(_LEAST_SHARE, costs.get(member, 0)):
                costs[member] = cost
                places[member] = group
    return costs, set(places.values())


def _shifted(pace: GroupPace, lead: float) -> list[Arrival]:
    return [
        Arrival(number, entered - lead, went_on - lead, kind, ends_in_wait)
        for number, entered, went_on, kind, ends_in_wait in pace["arrivals"]
    ]
