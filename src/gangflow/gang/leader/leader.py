"""The leader: the agent that runs a task's attempts until the task is over.

The launcher assigns a task and reports agents that come and go. The leader waits until it has enough slots, gives
out the ranks, runs an `Attempt`, stores its verdict, and asks `gang.policy` whether to go again. It decides on retries
itself so that a gang needs no launcher to recover. Its agents then wait for the next task.

Invariants:

- At most one task is under way, and at most one attempt of it.
- The records are the only state that outlives a leader. Start records and verdicts are created if absent, so no two
  leaders run the same attempt, and each attempt has one verdict. A leader that loses either race ends.
- A new leader first abandons the attempt that its predecessor has left open. If no launcher is there to tell it the
  task, it learns that from a member.
- Assigning a task again is harmless: the records say how far it has got.
- A leader that is told to end finishes its attempt, and leaves the next to its successor.
- A gang ends by itself only after it has needed a launcher, and had none, for longer than its patience.
"""

import asyncio
import time
from typing import TYPE_CHECKING

from gangflow.core import debug, wire
from gangflow.core.aio import Background, Changes, cancel, first_of
from gangflow.core.causes import Cause
from gangflow.core.events import Rank, watching_seconds
from gangflow.core.gang import TaskSpec, resized, sizes_of
from gangflow.core.records import NO_ATTEMPT, Start, Verdict
from gangflow.exception import StoreError
from gangflow.gang import protocol
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.agent.services import AgentServices
from gangflow.gang.connection import BEAT_SECONDS, ChannelToLauncher, WatcherConnection
from gangflow.gang.leader.attempt import Attempt
from gangflow.gang.leader.calls import MemberCalls
from gangflow.gang.leader.channel import Channel, LauncherCommand
from gangflow.gang.leader.growth import grow_when_due
from gangflow.gang.leader.membership import MemberReport, Membership, Slot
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

# Once its task is in a store that it reaches itself, a gang has only its last lines to show. This outlasts an outage.
_LINGER_SECONDS = 120.0
_MOVED_SETTLING_SECONDS = 3.0  # for the ranks that have moved to fail too, before a node is blamed
_PREDECESSOR_LOST: Cause = {"kind": "node_lost", "message": "the gang lost its leader, with nobody watching"}
_STOPPED = "the run was stopped"
_OTHER_VERSION = "Its pods run another version of gangflow. Resume the run with that version."


class Leader:
    """Leads a gang through one task after another."""

    def __init__(self, config: AgentConfig, services: AgentServices) -> None:
        self._config = config
        self._services = services
        self._changes = Changes()
        self._background = Background()
        self._channel = Channel(config, self._changes)
        self.membership = Membership(config, self._changes, self)
        self._calls = MemberCalls(services, self._channel, self.membership)
        self._preloader = Preloader(config.host.is_remote)
        self._task_spec: TaskSpec | None = None  # of the task under way, or else of the last
        self._next_task_spec: TaskSpec | None = None
        self._nodes: NodeGuard  # of that task
        self._placement: Placement
        self._attempt: Attempt | None = None
        self._mending: Mending | None = None
        self._replacing: dict[str, asyncio.Task[protocol.Ok]] = {}  # by agent
        self._is_working = False
        self._is_halted = False
        self._is_terminating = False
        self._is_watched = False
        self._waiting_since = asyncio.get_running_loop().time()

    async def lead(self) -> bool:
        """Return when the agent should end: True if the whole gang ends, False if a new leader should go on."""
        await first_of(
            self._changes.until(lambda: self._is_terminating and not self._attempt),
            self._until_abandoned(),
            self._background.failure(),
            self.membership.failure(),
        )
        if self._is_terminating:
            await self._channel.flush(timeout=2)
            await self._channel.resign()
            return False
        for slot in self.membership.all():
            slot.connection.send({"op": "dismiss"})
        return True

    def terminate(self) -> None:
        """End this leader once its attempt has ended."""
        self._is_terminating = True
        self._changes.notify()

    # What the launcher says.

    async def serve_launcher(self, connection: ChannelToLauncher, hello: protocol.LauncherHello) -> None:
        if hello["version"] != wire.VERSION:
            connection.send({"op": "refused", "why": _OTHER_VERSION})
            return
        self.membership.term = hello["term"]
        if hello["is_debugging"] != self._channel.debug_lines.is_enabled:
            self._channel.debug_lines.set_enabled(hello["is_debugging"])
            for slot in self.membership.all():
                self._send_debug_setting(slot)
        await self._channel.serve(connection, hello["offset"], self._on_command, self._heartbeat)

    async def serve_watcher(self, connection: WatcherConnection, request: protocol.WatchStops) -> None:
        """Tell a terminal which ranks are in the debugger, if the attempt that it names is under way."""
        if self._attempt:
            await self._attempt.debugging.serve(connection, request, self._config.heartbeat_timeout)

    def _send_debug_setting(self, slot: Slot) -> None:
        if slot.index != self._config.slot:  # whose member shares this process, and its log
            slot.connection.send({"op": "set_debug", "is_enabled": self._channel.debug_lines.is_enabled})

    def _on_command(self, message: LauncherCommand) -> None:
        match message["op"]:
            case "assign":
                self._on_assign(message)
            case "member_up":
                self.membership.member_up(message)
            case "member_down":
                self.membership.member_down(message)
            case "room":
                self.membership.room = message["nodes"]
            case "halt":
                self._is_halted = True
                if self._attempt:
                    self._attempt.halt(_STOPPED)
            case _:
                protocol.unknown(message)
        self._changes.notify()

    def _on_assign(self, message: protocol.Assign) -> None:
        self.membership.note_briefed()
        if not self._attempt:
            self._waiting_since = asyncio.get_running_loop().time() - message["waited"]
        if message["is_watched"] and not self._is_watched:
            self._is_watched = True
            self._background.start(self._keep_showing())
        self._accept(message["task_spec"])

    # What the members say and do, as a `MembershipListener`.

    def on_joined(self, slot: Slot, hello: protocol.Hello) -> None:
        self._send_debug_setting(slot)
        self._preloader.on_connected(slot)
        if slot.id in self._replacing:
            debug.log("the agent %s is back, and need not be replaced", slot.id)
            self._replacing.pop(slot.id).cancel()
        if self._is_working:
            self._nodes.on_joined(slot)
        if hello["last_task"] and not self._task_spec:
            self._accept(hello["last_task"])
        elif self._attempt and self._config.is_flexible:
            self._ready_spares([slot])
        elif self._should_preload() or self._should_preload_replacement():
            self._preload([slot])

    def on_successor(self, slot: Slot) -> None:
        self._preloader.on_connected(slot)
        if self._should_preload() or self._should_preload_replacement():
            self._preload([slot])

    def on_report(self, slot: Slot, report: MemberReport) -> None:
        match report["op"]:
            case "heartbeat":
                if self._attempt:
                    self._attempt.on_heartbeat(slot, report["status"])
                slot.status = report["status"]
            case (
                "ready"
                | "saving"
                | "lingering"
                | "activity"
                | "metrics"
                | "sample"
                | "checkpointed"
                | "in_debugger"
                | "failed"
                | "done"
            ):
                if self._attempt:
                    self._attempt.on_rank_report(slot, report)
                if report["op"] == "checkpointed":
                    self._preloader.on_checkpoint()
            case "late_notes":
                self._preloader.on_notes(report)
            case "disk_reply" | "disk_status" | "disk_notice" | "disk_too_large":
                if self._attempt:
                    self._attempt.on_disk_report(slot, report)
            case "node_checked":
                self._nodes.on_checked(slot, report)
            case "output":
                self._emit_output(report)
            case "call":
                self._background.start(self._calls.answer(slot, report))
            case "debug_line":
                self._channel.debug_lines.forward(report)
            case _:
                protocol.unknown(report)

    def on_terminating(self, slot: Slot) -> None:
        if self._attempt:
            self._attempt.on_terminating(slot)

    def on_gone(self, slot: Slot) -> None:
        if self._attempt:
            self._attempt.on_gone(slot)
        if slot.connection.fell_silent:
            replacing = self._channel.rpc.call({"call": "replace", "agent": slot.id})
            self._replacing[slot.id] = self._background.start(replacing)

    # What the launcher is told.

    def _heartbeat(self) -> protocol.LeaderHeartbeat:
        own = self.membership.own
        return {
            "op": "heartbeat",
            "status": own.status if own else {},
            "absent": self.membership.absent()[:8],
            "is_storing": bool(self._attempt and self._attempt.has_folders),
        }

    def _emit_output(self, output: protocol.Output) -> None:
        if not self._task_spec:
            return
        task = self._task_spec["task"]
        rank = output["rank"] if self._task_spec["framework"] else None
        self._channel.emit(
            {"kind": "output", "task": task, "rank": rank, "lines": output["lines"], "is_bar": output["is_bar"]}
        )

    async def _keep_showing(self) -> None:
        """Send what the ranks are doing to a live view. It goes past the spool, since only the present is of use."""
        shown = None
        while True:
            await asyncio.sleep(watching_seconds(self._config.size))
            connection = self._channel.connection
            if not connection or not self._task_spec or not self._is_working:
                continue
            views = self._rank_views(self._task_spec)
            states: protocol.RankStates = {"op": "ranks", "task": self._task_spec["task"], "ranks": views}
            if shown != (connection, states):
                shown = (connection, states)
                connection.send(states)
                await connection.drain()

    def _rank_views(self, task_spec: TaskSpec) -> list[Rank]:
        if self._attempt:
            return self._attempt.rank_views()
        views = [Rank()] * sizes_of(task_spec).most * task_spec["nproc"]
        for slot in self.membership.all():
            if not slot.is_terminating:
                views[self._placement.likely_rank(slot)] = Rank("ready", slot.node)
        return views

    # A task and its attempts.

    def _accept(self, task_spec: TaskSpec) -> None:
        """Begin a task, unless one is under way."""
        if self._is_working:
            if self._task_spec and _follows(task_spec, self._task_spec):
                debug.log("the task %s has to wait for %s", task_spec["task"], self._task_spec["task"])
                self._next_task_spec = task_spec
            return
        debug.log("beginning the task %s of the run %s", task_spec["task"], task_spec["run"])
        task_spec = resized(task_spec, sizes_of(task_spec).most)  # a member knows only its last attempt's copy
        self._task_spec = task_spec
        self._next_task_spec = None
        self._nodes = NodeGuard(
            self._config, task_spec, self.membership, self._channel, self._changes, self._background
        )
        self._placement = Placement(task_spec, self.membership, self._changes, self._nodes.admits)
        self._is_working = True
        self._calls.begin_task(task_spec)
        self._preloader.begin(task_spec)
        self._background.start(self._work(task_spec))
        if self._should_preload():
            self._preload(self.membership.all())

    def _should_preload(self) -> bool:
        if not self._config.host.is_remote or not self._is_working or self._attempt:
            return False
        return not self._placement.has_enough()

    def _should_preload_replacement(self) -> bool:
        """Return whether a pod may get ready while an attempt ends. Through the relay it would slow the last saves."""
        if not self._config.host.is_remote or not self._attempt or not self._task_spec:
            return False
        return self._task_spec["store"] != RELAY

    def _preload(self, slots: list[Slot]) -> None:
        """Have pods that are up early load the flow's libraries, as the wait for the last pod is otherwise idle."""
        for slot in slots:
            self._preloader.preload(slot, self._placement.likely_rank(slot))

    def _ready_spares(self, slots: list[Slot]) -> None:
        """Have slots that have no rank in the running attempt get ready to take one."""
        for slot in slots:
            slot.is_spare = True
        self._preloader.keep_spares(slot for slot in self.membership.all() if slot.is_spare and not slot.is_terminating)

    async def _work(self, task_spec: TaskSpec) -> None:
        try:
            records = await self._services.store.records(task_spec)
            self._mending = Mending(task_spec, records, self._services.store, self._channel, self._changes)
            await self._mending.catch_up()
            with self._mending.watching(self._interrupt_attempt):
                verdict = await self._run_attempts(task_spec, records, self._mending)
        except StoreError as error:
            debug.log("the task %s cannot go on without its store: %s", task_spec["task"], error)
            verdict = new_verdict(task_spec, NO_ATTEMPT, cause={"kind": "store", "message": str(error)})
        self._is_working = False
        self._attempt = None
        if verdict:
            debug.log("the task %s is over", task_spec["task"])
            self._channel.emit({"kind": "finished", "task": task_spec["task"], "verdict": verdict})
            if self._next_task_spec:
                self._accept(self._next_task_spec)
        self._changes.notify()

    async def _run_attempts(self, task_spec: TaskSpec, records: RunRecords, mending: Mending) -> Verdict | None:
        """Return the task's last verdict, or None if that is left to the next leader."""
        lost: Cause = _PREDECESSOR_LOST if self._config.is_flexible else {**_PREDECESSOR_LOST, "rank": 0}
        verdicts = await self._services.store.call(records.abandon_open_attempt, task_spec, lost)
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
                has_hold = await mending.hold(verdicts, lambda: self._is_interrupted() or self._next_task_spec)
                if mending.has_update and not self._is_halted:
                    continue
                return None if has_hold and self._is_terminating else verdicts[-1]
            debug.log("attempt %d is due in %g s; absent slots: %s", len(verdicts), wait, self.membership.absent()[:8])
            if len(verdicts) > announced and not self._is_halted:
                task = task_spec["task"]
                self._channel.emit({"kind": "restarting", "task": task, "verdict": verdicts[-1], "wait": wait})
            if verdicts and not self._is_interrupted():
                self._preloader.on_restart()
                if wait or not self._placement.has_enough():
                    self._preload([slot for slot in self.membership.all() if not slot.is_terminating])
            self._nodes.leave_bad_nodes()
            await self._changes.until(lambda: self._is_interrupted() or mending.has_update, wait)
            await self._until_placed(len(verdicts))
            if self._nodes.failure:
                return new_verdict(task_spec, NO_ATTEMPT, cause=self._nodes.failure)
            if self._is_halted:
                return new_verdict(task_spec, NO_ATTEMPT, cause={"kind": "stopped", "message": _STOPPED})
            if self._is_terminating:
                debug.log("this leader is ending, and leaves attempt %d to its successor", len(verdicts))
                return None
            verdict = await self._run_attempt(self._newest(verdicts), records, verdicts)
            if not verdict:
                debug.log("this leader was given up for lost: attempt %d is another's", len(verdicts))
                self.terminate()
                return None
            verdicts.append(verdict)
            self._attempt = None
            self._waiting_since = asyncio.get_running_loop().time()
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
            "members": [self.membership.metadata(slot) for slot in slots],
            "slots": [slot.index for slot in slots],
            "waiting": round(max(asyncio.get_running_loop().time() - self._waiting_since, 0), 4),
        }
        if self.membership.own and self.membership.own is not slots[0]:
            start["leader"] = self.membership.metadata(self.membership.own)
        timer = Timer(start, records.timing(task, len(verdicts)))
        cutter = self._cutter(task_spec, records, verdicts, slots, timer)
        self._attempt = Attempt(
            task_spec, len(verdicts), slots, self.membership, self._channel, self._changes, cutter, timer, records
        )
        if self._nodes.move:
            self._attempt.least_settling = _MOVED_SETTLING_SECONDS
        debug.log("attempt %d begins; its slots, by rank: %s", start["attempt"], start["slots"])
        claim = self._services.store.call(records.begin, task, code_versions.with_code(start, task_spec))
        growing = []
        if cutter and len(places) < sizes_of(task_spec).most:
            growth = grow_when_due(self._attempt, len(places), self._placement, timer, cutter, self._channel.notice)
            growing.append(self._background.start(growth))
        verdict = await self._attempt.run(claim, is_last_try(verdicts, task_spec["policy"]), self._waiting_since)
        await cancel(growing)
        if not verdict:
            return None
        if self._config.host.is_remote and (verdicts or verdict["cause"]):
            verdict["placement"] = self._attempt.placement(verdict)
        verdict = explain_futility(verdict, verdicts, task_spec["policy"])
        stored = await self._services.store.call(records.conclude, task, verdict)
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
        self._ready_spares([slot for slot in self.membership.all() if slot not in ranked and not slot.is_terminating])
        return slots

    def _newest(self, verdicts: list[Verdict]) -> TaskSpec:
        """Return the task with the code that its next attempt gets."""
        assert self._mending
        self._task_spec = self._mending.task_spec(len(verdicts))
        self._preloader.use(self._task_spec)
        if verdicts and verdicts[-1].get("version", 0) != code_versions.number_of(self._task_spec):
            self._nodes.forget_move()
        return self._task_spec

    def _interrupt_attempt(self, cause: Cause) -> None:
        if self._attempt:
            self._attempt.interrupt(cause)

    def _is_interrupted(self) -> bool:
        return self._is_halted or self._is_terminating or bool(self._nodes.failure)

    async def _clean_pods(self, task_spec: TaskSpec) -> None:
        """Return once the pods look like new ones. If they cannot, the launcher removes them."""
        await self._changes.until(lambda: self.membership.count() >= sizes_of(task_spec).least * task_spec["nproc"])
        changed = await self.membership.clean_pods(task_spec["run"], task_spec["task"])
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

    # Life without a launcher.

    async def _until_abandoned(self) -> None:
        """Return when the gang has needed a launcher for too long."""
        waited = 0.0
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if not self._config.outlives_launcher:
                continue
            if self._channel.is_open or self._works_unaided():
                waited = 0
            else:
                waited += BEAT_SECONDS
            if waited > self._patience():
                debug.log("the gang ends, after %g s without a launcher", waited)
                return

    def _works_unaided(self) -> bool:
        statuses = [slot.status for slot in self.membership.all()]
        is_busy = any(status.get("busy") for status in statuses)
        is_blocked = any(status.get("blocked") for status in statuses)
        is_held = bool(self._mending and self._mending.is_held)
        return is_held or (is_busy and not is_blocked)

    def _patience(self) -> float:
        if not self._task_spec or self._is_working:
            return self._config.patience
        if self._task_spec["policy"]["keep_warm"]:
            return self._task_spec["policy"]["keep_warm"]
        if self._task_spec["store"] == RELAY:
            return self._config.patience
        return min(self._config.patience, _LINGER_SECONDS)


def _follows(new: TaskSpec, present: TaskSpec) -> bool:
    """Whether a task has to run after the present one.

    A leader that replaces another may first have heard of the gang's last task. And a launcher that resumes a held task
    gives it a new budget.
    """
    return _identity(new) != _identity(present) or new["policy"]["since"] > present["policy"]["since"]


def _identity(task_spec: TaskSpec) -> tuple[str, str]:
    return task_spec["run"], task_spec["task"]
