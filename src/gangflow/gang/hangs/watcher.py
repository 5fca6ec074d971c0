"""Watches a running gang for hangs and stragglers, in its leader.

Heartbeats tell whether the gang moves, so a healthy one is sampled only for stragglers, a few times a minute. A gang is
sampled for a hang when one of the `_Signs` appears, and then ever more seldom. These hold:

- Nothing is said, and nothing restarted, unless two samples in a row show it, with no progress between them.
- A sample counts only if every rank's agent has answered. A lost agent is not a hang.
- While a rank is paused, nothing is sampled, and that time does not count.
"""

import asyncio
import collections
import math
import time
from collections.abc import Collection
from typing import NamedTuple, NoReturn

from gangflow.core import debug
from gangflow.core.aio import Changes, first_of, now
from gangflow.core.gang import FailurePolicy
from gangflow.core.task_ids import name_ranks
from gangflow.gang import protocol
from gangflow.gang.connection import BEAT_SECONDS
from gangflow.gang.hangs import diagnosis
from gangflow.gang.hangs.diagnosis import Finding
from gangflow.gang.hangs.processes import Process
from gangflow.gang.hangs.samples import LAST_SAMPLE, Member, ProcessArrivals
from gangflow.gang.hangs.stragglers import ROUNDS, Stragglers
from gangflow.gang.leader.alerts import Alerts
from gangflow.gang.leader.progress import AttemptProgress
from gangflow.gang.leader.ranks import RankRun, Ranks, RankState

_SAMPLE_SECONDS = 8.0  # an agent waits for its probes, and then for a dump of stacks
_SUSPENDED_SECONDS = 10.0  # a leader that wakes this late was suspended, and so most likely was its gang
_STOPPED_SOONER = 4  # than a hang, since a stopped process is no matter of pace
_RECENT_SECONDS = 15.0  # from a collective's timeout, which moves the counters, until its rank has failed
_ARRIVALS = 50_000  # from all ranks together, in one round
_COST = 1 / 300  # of a process's time, at most, for reading its arrivals
_CLOCK_BEATS = 64


class _Signs(NamedTuple):
    """The reasons to sample a gang. Each is empty or false if it does not apply."""

    stopped: frozenset[int]
    is_still: bool  # its collectives are overdue
    idle: frozenset[int]  # these ranks have long been asleep, and the whole gang silent
    may_stall: bool  # the stall timeout needs to know who waits

    def is_like(self, other: "_Signs") -> bool:
        """Whether the same reasons apply. In a large gang some rank is always just waking or falling asleep."""
        return bool(self.idle) == bool(other.idle) and self._replace(idle=other.idle) == other


class Watcher:
    """Watches one attempt."""

    def __init__(self, policy: FailurePolicy, ranks: Ranks, progress: AttemptProgress, alerts: Alerts) -> None:
        self._after = policy["hang_after"]
        self._stall = policy["stall_timeout"]
        self._ranks = ranks
        self._progress = progress
        self._alerts = alerts
        self._changes = Changes()
        self._samples: dict[int, dict[int, protocol.Sample]] = {}  # by request and rank
        self._requests = 0
        self._leads: dict[int, collections.deque[float]] = {}  # by rank: its clock less ours, less the way here
        self._failed: list[Process] = []  # with their last collectives
        self._absent: Finding | None = None
        self._last_hang: tuple[Finding, float] | None = None  # and when it last held

    async def run(self) -> Finding:
        """Tell the user of hangs and stragglers until cancelled. Return only with a certain deadlock."""
        return await first_of(self._watch_hangs(), self._watch_stragglers())

    def on_heartbeat(self, rank: int, status: protocol.MemberStatus) -> None:
        if "time" in status:
            self._leads.setdefault(rank, collections.deque(maxlen=_CLOCK_BEATS)).append(status["time"] - time.time())

    def on_sample(self, rank: int, sample: protocol.Sample) -> None:
        if sample["id"] == LAST_SAMPLE:
            self._failed += _processes_of(self._ranks[rank], sample, is_idle=False) if sample["processes"] else []
        elif sample["id"] in self._samples:
            self._samples[sample["id"]][rank] = sample
            self._changes.notify()

    async def explain_stall(self) -> Finding | None:
        """Return who holds up a gang that has stalled, if its collectives or a stopped process tell."""
        signs = _Signs(self._progress.stopped(0), bool(self._progress.with_collectives), frozenset(), False)
        processes = await self._survey(signs) if any(signs) else None
        return self._diagnose(processes, signs) if processes else None

    async def look_at_survivors(self) -> None:
        """See who never came to a collective that has just failed."""
        if self._last_hang and self._last_hang[0].blamed and now() - self._last_hang[1] < _RECENT_SECONDS:
            self._absent = self._last_hang[0]
        elif self._progress.has_had_collectives:
            processes = await self._processes([rank for rank in self._ranks if not rank.cause], ())
            self._absent = diagnosis.of_timeout([each for each in processes or () if not self._ranks[each.rank].cause])

    def explain_failure(self) -> Finding | None:
        """Return who has made a collective fail."""
        is_mismatch = any(cause["kind"] == "collective_mismatch" for cause in self._ranks.causes())
        return diagnosis.of_mismatch(self._failed, is_mismatch) or (None if is_mismatch else self._absent)

    # Hangs.

    async def _watch_hangs(self) -> Finding:
        signs = self._signs()
        suspected: Finding | None = None
        shown: Finding | None = None
        due = 0.0
        pause = 0.0
        while True:
            await self._tick()
            before = signs
            signs = self._signs()
            if not signs.is_like(before):
                suspected = None
            if signs != before:
                due = 0
                pause = self._after
            if not any(signs):
                shown = None
                self._alerts.clear_hang()
            elif now() >= due:
                processes = await self._survey(signs)
                if not processes or not signs.is_like(self._signs()):
                    suspected = None
                    continue
                finding = self._diagnose(processes, signs)
                if finding and not (suspected and _is_same(suspected, finding)):
                    due = 0 if not suspected else now() + self._after / _STOPPED_SOONER
                elif finding and finding.kind == "deadlock":
                    return finding
                else:
                    shown = finding
                    self._show(finding)
                    due = now() + pause
                    pause *= 2
                suspected = finding
            if shown:
                self._last_hang = shown, now()

    async def _tick(self) -> None:
        before = now()
        await asyncio.sleep(BEAT_SECONDS)
        if self._ranks.any_paused() or now() - before > _SUSPENDED_SECONDS:
            self._progress.excuse()

    def _signs(self) -> _Signs:
        progress = self._progress
        has_collectives = bool(progress.with_collectives)
        is_silent = progress.activity.is_overdue(self._after)
        return _Signs(
            progress.stopped(self._after / _STOPPED_SOONER),
            has_collectives and progress.collectives.is_overdue(self._after),
            progress.idle(self._after) if is_silent and self._ranks.has_several_workers else frozenset(),
            has_collectives and bool(self._stall and now() - progress.collectives.last >= self._stall / 2),
        )

    async def _survey(self, signs: _Signs) -> list[Process] | None:
        """Sample all ranks, and note for the stall timeout which of them wait."""
        moved = self._progress.collectives.last
        processes = await self._processes(list(self._ranks), signs.idle)
        if processes and self._progress.with_collectives and moved == self._progress.collectives.last:
            waiting = {process.rank for process in processes if process.is_waiting}
            self._progress.note_waiting(waiting, {process.rank for process in processes if not process.is_waiting})
        return processes

    def _diagnose(self, processes: list[Process], signs: _Signs) -> Finding | None:
        workers = [process for process in processes if not self._ranks[process.rank].is_server]
        finding = diagnosis.of_stopped(processes) if signs.stopped else None
        if not finding and signs.is_still:
            finding = diagnosis.of_collectives(workers)
        if not finding and signs.idle:
            finding = diagnosis.of_silence(workers, now() - self._progress.activity.last)
        debug.log("the gang stands still: %s", finding.text if finding else "no rank is seen to wait")
        return finding

    async def _processes(self, ranks: list[RankRun], idle: Collection[int]) -> list[Process] | None:
        samples = await self._sample(ranks, 0, idle)
        if samples is None:
            return None
        return [each for rank in ranks for each in _processes_of(rank, samples.get(rank.number), rank.number in idle)]

    async def _sample(
        self, ranks: list[RankRun], arrivals: int, idle: Collection[int] = ()
    ) -> dict[int, protocol.Sample] | None:
        """Return the samples of those ranks whose code still runs, or None if one does not come in time."""
        self._requests += 1
        request = self._requests
        samples = self._samples.setdefault(request, {})
        asked = [rank for rank in ranks if rank.state is RankState.RUNNING]
        for rank in asked:
            is_idle = rank.number in idle
            rank.slot.connection.send({"op": "get_sample", "id": request, "arrivals": arrivals, "wants_stack": is_idle})
        try:
            await self._changes.until(lambda: len(samples) == len(asked), _SAMPLE_SECONDS)
        finally:
            del self._samples[request]
        return samples if all(rank.number in samples or rank.has_ended for rank in asked) else None

    def _show(self, finding: Finding | None) -> None:
        if finding:
            place = finding.blamed[0].place if finding.blamed else ""
            self._alerts.raise_hang(finding.ranks, finding.text, place.rpartition(", in ")[2])
        else:
            self._alerts.clear_hang()

    # Stragglers.

    async def _watch_stragglers(self) -> NoReturn:
        stragglers = Stragglers()
        cost = 0.0
        while True:
            began = now()
            await asyncio.sleep(max(self._after / ROUNDS, cost / _COST))
            if self._ranks.any_paused():
                continue
            if not self._progress.with_collectives:
                stragglers.forget()
            elif self._progress.collectives.last > began:
                answers = await self._arrivals()
                cost = max((answer["cost"] for answer in answers.values()), default=0)
                leads = self._leads_by_node()
                nodes = {member: self._ranks[member.rank].slot.node for member in answers}
                known = {member: leads[node] for member, node in nodes.items() if node in leads}
                stragglers.judge({member: answers[member]["pace"] for member in known}, known)
            named = stragglers.named
            self._alerts.set_stragglers(sorted({member.rank for member in named}), self._describe(named))

    async def _arrivals(self) -> dict[Member, ProcessArrivals]:
        ranks = list(self._ranks)
        samples = await self._sample(ranks, math.ceil(_ARRIVALS / len(ranks))) or {}
        return {Member(rank, each["rank"]): each for rank in sorted(samples) for each in samples[rank]["arrivals"]}

    def _leads_by_node(self) -> dict[str, float]:
        """Return how far each node's clock is ahead of ours. The heartbeat that came fastest tells best."""
        leads: dict[str, float] = {}
        for number, seen in self._leads.items():
            node = self._ranks[number].slot.node
            leads[node] = max(leads.get(node, seen[0]), *seen)
        return leads

    def _describe(self, named: dict[Member, float]) -> str:
        if not named:
            return ""
        share = min(max(named.values()), 0.99)
        nodes = sorted({self._ranks[member.rank].slot.node for member in named})
        if len(named) == 1:
            who = f"{diagnosis.name_process(*next(iter(named)), nodes[0])} keeps"
        else:
            where = ", ".join(nodes) if len(nodes) <= 3 else f"{len(nodes):,} nodes"
            who = f"{name_ranks({member.number for member in named}, 4)} on {where} keep"
        longer = share / (1 - share)
        return f"{who} the others waiting {share:.0%} of the time, which makes training take {longer:.0%} longer"


def _processes_of(rank: RankRun, sample: protocol.Sample | None, is_idle: bool) -> list[Process]:
    """Return a rank's processes that have a group. The rank as a whole stands for any others that matter."""
    whole = Process(rank.number, rank.number, rank.slot.node, is_idle=is_idle)
    if not sample:
        return [whole._replace(condition="ended")]
    found = []
    for each in sample["processes"]:
        process = whole._replace(number=each["rank"], condition=each["condition"], has_group=True)
        found.append(process._replace(stack=each["stack"], trace=each["trace"]))
    condition = rank.slot.status.get("condition", "")
    if not found or (condition == "stopped" and all(process.condition != "stopped" for process in found)):
        found.append(whole._replace(condition=condition, stack=sample["stack"]))
    return found


def _is_same(one: Finding, other: Finding) -> bool:
    return (one.kind, one.ranks) == (other.kind, other.ranks)
