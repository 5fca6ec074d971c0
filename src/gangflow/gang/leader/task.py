"""One task under one leader: it waits for enough slots, gives out the ranks, runs an attempt, and goes again.

The leader decides on retries itself, by `gang.policy`, so that a gang needs no launcher to recover.

Invariants:

- At most one attempt is under way.
- The records are the only state that outlives a leader. Start records and verdicts are created if absent, so no two
  leaders run the same attempt, and each attempt has one verdict. A leader that loses either race ends.
- A new leader first abandons the attempt that its predecessor has left open.
- A leader that is told to end finishes its attempt, and leaves the next to its successor.
"""

import asyncio
import dataclasses
import time
from typing import TYPE_CHECKING

from gangflow.core import debug
from gangflow.core.aio import Background, Changes, cancel, first_of, now
from gangflow.core.causes import Cause
from gangflow.core.events import Rank
from gangflow.core.gang import TaskSpec, resized, sizes_of
from gangflow.core.records import NO_ATTEMPT, Start, Verdict
from gangflow.exception import StoreError
from gangflow.gang import protocol
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.agent.store_access import StoreAccess
from gangflow.gang.leader.attempt import Attempt
from gangflow.gang.leader.channel import Channel
from gangflow.gang.leader.growth import grow_when_due
from gangflow.gang.leader.membership import Membership, Slot
from gangflow.gang.leader.mending import Mending
from gangflow.gang.leader.nodes import NodeGuard
from gangflow.gang.leader.placement import Place, Placement, describe_change
from gangflow.gang.leader.preloading import Preloader
from gangflow.gang.leader.timing import Timer
from gangflow.gang.policy import explain_futility, is_last_try, wait_before_next
from gangflow.store import code_versions
from gangflow.store.location import RELAY
from gangflow.store.runs import RunRecords, new_verdict

if TYPE_CHECKING:
    from gangflow.gang.leader.cuts import Cutter

_MOVED_SETTLING_SECONDS = 3.0  # for the ranks that have moved to fail too, before a node is blamed
_PREDECESSOR_LOST: Cause = {"kind": "node_lost", "message": "the gang lost its leader, with nobody watching"}
_STOPPED = "the run was stopped"


@dataclasses.dataclass
class Leadership:
    """What a leader shares with each of its tasks."""

    config: AgentConfig
    store: StoreAccess
    membership: Membership
    channel: Channel
    preloader: Preloader
    changes: Changes
    background: Background
    waiting_since: float  # for agents, or since the last attempt
    is_halted: bool = False  # the run was stopped
    is_terminating: bool = False  # this leader is to end


class TaskRun:
    """Runs one task's attempts until the task is over, or its leader is."""

    def __init__(self, task_spec: TaskSpec, leadership: Leadership) -> None:
        self._leadership = leadership
        self._config = leadership.config
        self._store = leadership.store
        self._membership = leadership.membership
        self._channel = leadership.channel
        self._preloader = leadership.preloader
        self._changes = leadership.changes
        self._background = leadership.background
        self._nodes = NodeGuard(
            self._config, task_spec, self._membership, self._channel, self._changes, self._background
        )
        self._placement = Placement(task_spec, self._membership, self._changes, self._nodes.admits)
        self._mending: Mending | None = None
        self.task_spec = task_spec  # with its newest code
        self.next_task_spec: TaskSpec | None = None  # of a task that waits for this one
        self.attempt: Attempt | None = None
        self._preloader.begin(task_spec)
        if self._should_preload():
            self._preload(self._membership.all())

    @property
    def is_held(self) -> bool:
        return bool(self._mending and self._mending.is_held)

    async def run(self) -> Verdict | None:
        """Return the task's last verdict, or None if that is left to the next leader."""
        task_spec = self.task_spec
        try:
            records = await self._store.records(task_spec)
            self._mending = Mending(task_spec, records, self._store, self._channel, self._changes)
            await self._mending.catch_up()
            with self._mending.watching(self._interrupt_attempt):
                return await self._run_attempts(task_spec, records, self._mending)
        except StoreError as error:
            debug.log("the task %s cannot go on without its store: %s", task_spec["task"], error)
            return new_verdict(task_spec, NO_ATTEMPT, cause={"kind": "store", "message": str(error)})

    def halt(self) -> None:
        if self.attempt:
            self.attempt.halt(_STOPPED)

    def on_joined(self, slot: Slot) -> None:
        self._nodes.on_joined(slot)
        if self.attempt and self._config.is_flexible:
            self._ready_spares([slot])
        else:
            self.on_successor(slot)

    def on_successor(self, slot: Slot) -> None:
        if self._should_preload() or self._should_preload_replacement():
            self._preload([slot])

    def on_checked(self, slot: Slot, result: protocol.NodeChecked) -> None:
        self._nodes.on_checked(slot, result)

    def rank_views(self) -> list[Rank]:
        if self.attempt:
            return self.attempt.rank_views()
        views = [Rank()] * self.task_spec["size"]
        for slot in self._membership.all():
            if not slot.is_terminating:
                views[self._placement.likely_rank(slot)] = Rank("ready", slot.node)
        return views

    async def _run_attempts(self, task_spec: TaskSpec, records: RunRecords, mending: Mending) -> Verdict | None:
        lost: Cause = _PREDECESSOR_LOST if self._config.is_flexible else {**_PREDECESSOR_LOST, "rank": 0}
        verdicts = await self._store.call(records.abandon_open_attempt, task_spec, lost)
        announced = len(verdicts)
        task_spec = self._newest(verdicts)
        if self._config.host.is_isolated and wait_before_next(verdicts, task_spec["policy"]) is not None:
            if verdicts:
                self._preloader.on_restart()  # so that this pod loads while it waits for the others
            await first_of(self._clean_pods(task_spec), self._changes.until(self._is_interrupted))
        await self._nodes.begin(records, verdicts)
        while True:
            wait = wait_before_next(verdicts, self._newest(verdicts)["policy"])
            if wait is None:
                has_hold = await mending.hold(verdicts, lambda: self._is_interrupted() or self.next_task_spec)
                if mending.has_update and not self._leadership.is_halted:
                    announced = 0  # a new leader too must say that the hold is over
                    continue
                return None if has_hold and self._leadership.is_terminating else verdicts[-1]
            debug.log("attempt %d is due in %g s; absent slots: %s", len(verdicts), wait, self._membership.absent()[:8])
            if len(verdicts) > announced and not self._leadership.is_halted:
                task = task_spec["task"]
                self._channel.emit({"kind": "restarting", "task": task, "verdict": verdicts[-1], "wait": wait})
            if verdicts and not self._is_interrupted():
                self._preloader.on_restart()
                if wait or not self._placement.has_enough():
                    self._preload([slot for slot in self._membership.all() if not slot.is_terminating])
            self._nodes.leave_bad_nodes()
            await self._changes.until(lambda: self._is_interrupted() or mending.has_update, wait)
            await self._until_placed(len(verdicts))
            if self._nodes.failure:
                return new_verdict(task_spec, NO_ATTEMPT, cause=self._nodes.failure)
            if self._leadership.is_halted:
                return new_verdict(task_spec, NO_ATTEMPT, cause={"kind": "stopped", "message": _STOPPED})
            if self._leadership.is_terminating:
                debug.log("this leader is ending, and leaves attempt %d to its successor", len(verdicts))
                return None
            verdict = await self._run_attempt(self._newest(verdicts), records, verdicts)
            if not verdict:
                debug.log("this leader was given up for lost: attempt %d is another's", len(verdicts))
                self._leadership.is_terminating = True
                return None
            verdicts.append(verdict)
            self.attempt = None
            self._leadership.waiting_since = now()
            await self._nodes.review(verdicts)
            self._changes.notify()

    async def _until_placed(self, attempt: int) -> None:
        """Return when the attempt can begin, with any ranks that are to move on another node if they can be."""
        await self._placement.until_due(attempt, self._is_interrupted)
        move = self._nodes.move
        if move and not self._is_interrupted() and not self._placement.moved(self._placement.choose(attempt), move):
            await first_of(self._nodes.relocate(move), self._changes.until(self._is_interrupted))
            await self._placement.until_due(attempt, self._is_interrupted)

    def _choose_places(self, task_spec: TaskSpec, attempt: int) -> list[Place]:
        places = self._placement.choose(attempt)
        move = self._nodes.move
        moved = self._placement.moved(places, move) if move else None
        if move and moved and moved != places:
            rank = move.number * task_spec["nproc"]
            to = moved[move.number].first.node
            self._channel.notice(f"Rank {rank} moves from {move.node} to {to}, to see whether the fault follows it.")
        return moved or places

    async def _run_attempt(self, task_spec: TaskSpec, records: RunRecords, verdicts: list[Verdict]) -> Verdict | None:
        """Run the next attempt, and store its verdict. Returns None if another leader has done either."""
        task = task_spec["task"]
        places = self._choose_places(task_spec, len(verdicts))
        task_spec = resized(task_spec, len(places))
        slots = self._give_ranks(task_spec, len(verdicts), places)
        start: Start = {
            "attempt": len(verdicts),
            "time": time.time(),
            "members": [self._membership.metadata(slot) for slot in slots],
            "slots": [slot.index for slot in slots],
            "waiting": round(max(now() - self._leadership.waiting_since, 0), 4),
        }
        if self._membership.own and self._membership.own is not slots[0]:
            start["leader"] = self._membership.metadata(self._membership.own)
        timer = Timer(start, records.timing(task, len(verdicts)))
        cutter = self._cutter(task_spec, records, verdicts, slots, timer)
        self.attempt = Attempt(
            task_spec, len(verdicts), slots, self._membership, self._channel, self._changes, cutter, timer, records
        )
        if self._nodes.move:
            self.attempt.least_settling = _MOVED_SETTLING_SECONDS
        debug.log("attempt %d begins; its slots, by rank: %s", start["attempt"], start["slots"])
        claim = self._store.call(records.begin, task, code_versions.with_code(start, task_spec))
        growing = []
        if cutter and len(places) < sizes_of(task_spec).most:
            growth = grow_when_due(self.attempt, len(places), self._placement, timer, cutter, self._channel.notice)
            growing.append(self._background.start(growth))
        verdict = await self.attempt.run(
            claim, is_last_try(verdicts, task_spec["policy"]), self._leadership.waiting_since
        )
        await cancel(growing)
        if not verdict:
            return None
        if self._config.host.is_remote and (verdicts or verdict["cause"]):
            verdict["placement"] = self.attempt.placement(verdict)
        verdict = explain_futility(verdict, verdicts, task_spec["policy"])
        stored = await self._store.call(records.conclude, task, verdict)
        return verdict if stored == verdict else None

    def _give_ranks(self, task_spec: TaskSpec, attempt: int, places: list[Place]) -> list[Slot]:
        """Return the slots by rank. The others become spares."""
        change = describe_change(task_spec, attempt, places)
        if change:
            self._channel.notice(change)
        slots = [slot for place in places for slot in place.slots]
        for rank, slot in enumerate(slots):
            slot.last_rank = protocol.attempt_id(task_spec, attempt), rank
            slot.is_spare = False
        ranked = set(slots)
        self._ready_spares([slot for slot in self._membership.all() if slot not in ranked and not slot.is_terminating])
        return slots

    def _newest(self, verdicts: list[Verdict]) -> TaskSpec:
        """Return the task with the code that its next attempt gets."""
        assert self._mending
        self.task_spec = self._mending.task_spec(len(verdicts))
        self._preloader.use(self.task_spec)
        if verdicts and verdicts[-1].get("version", 0) != code_versions.number_of(self.task_spec):
            self._nodes.forget_move()
        return self.task_spec

    def _interrupt_attempt(self, cause: Cause) -> None:
        if self.attempt:
            self.attempt.interrupt(cause)

    def _is_interrupted(self) -> bool:
        return self._leadership.is_halted or self._leadership.is_terminating or bool(self._nodes.failure)

    async def _clean_pods(self, task_spec: TaskSpec) -> None:
        """Return once the pods look like new ones. If they cannot, the launcher removes them."""
        await self._changes.until(lambda: self._membership.count() >= sizes_of(task_spec).least * task_spec["nproc"])
        changed = await self._membership.clean_pods(task_spec["run"], task_spec["task"])
        if changed:
            await self._channel.rpc.call({"call": "retire", "changed": changed})
            await asyncio.Future()

    def _cutter(
        self, task_spec: TaskSpec, records: RunRecords, verdicts: list[Verdict], slots: list[Slot], timer: Timer
    ) -> "Cutter | None":
        if "durable" not in task_spec["work"]:
            return None
        from gangflow.gang.leader.cuts import Cutter  # which no flow needs

        say = self._channel.notice
        on_save = self._preloader.on_checkpoint
        return Cutter(self._config, task_spec, records, verdicts, slots, self._changes, say, timer, on_save)

    # Slots that have no rank just now.

    def _should_preload(self) -> bool:
        if not self._config.host.is_remote or self.attempt:
            return False
        return not self._placement.has_enough()

    def _should_preload_replacement(self) -> bool:
        """Return whether a pod may get ready while an attempt ends. Through the relay it would slow the last saves."""
        if not self._config.host.is_remote or not self.attempt:
            return False
        return self.task_spec["store"] != RELAY

    def _preload(self, slots: list[Slot]) -> None:
        """Have pods that are up early load the flow's libraries, as the wait for the last pod is otherwise idle."""
        for slot in slots:
            self._preloader.preload(slot, self._placement.likely_rank(slot))

    def _ready_spares(self, slots: list[Slot]) -> None:
        """Have slots that have no rank in the running attempt get ready to take one."""
        for slot in slots:
            slot.is_spare = True
        self._preloader.keep_spares(
            slot for slot in self._membership.all() if slot.is_spare and not slot.is_terminating
        )
