"""The leader: the agent that runs one task after another on its gang, and keeps the launcher told.

The launcher assigns a task and reports agents that come and go. The leader passes that, and what its members say, to
its `Membership` and to the `TaskRun` of the task. Its agents then wait for the next task.

Invariants:

- At most one task is under way.
- If no launcher is there to tell a new leader the task, it learns that from a member.
- Assigning a task again is harmless: the records say how far it has got.
- A gang ends by itself only after it has needed a launcher, and had none, for longer than its patience.
"""

import asyncio

from gangflow.core import debug, wire
from gangflow.core.aio import Background, Changes, first_of, now
from gangflow.core.events import watching_seconds
from gangflow.core.gang import TaskSpec, resized, sizes_of
from gangflow.gang import protocol
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.agent.services import AgentServices
from gangflow.gang.connection import BEAT_SECONDS, ChannelToLauncher, WatcherConnection
from gangflow.gang.leader.attempt import Attempt
from gangflow.gang.leader.calls import MemberCalls
from gangflow.gang.leader.channel import Channel, LauncherCommand
from gangflow.gang.leader.membership import MemberReport, Membership, Slot
from gangflow.gang.leader.preloading import Preloader
from gangflow.gang.leader.task import Leadership, TaskRun
from gangflow.store.location import RELAY

# Once its task is in a store that it reaches itself, a gang has only its last lines to show. This outlasts an outage.
_LINGER_SECONDS = 120.0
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
        self._state = Leadership(
            config,
            services.store,
            self.membership,
            self._channel,
            self._preloader,
            self._changes,
            self._background,
            now(),
        )
        self._task: TaskRun | None = None  # that is under way
        self._last_task_spec: TaskSpec | None = None  # of that task, or else of the last
        self._replacing: dict[str, asyncio.Task[protocol.Ok]] = {}  # by agent
        self._is_watched = False

    @property
    def _attempt(self) -> Attempt | None:
        return self._task.attempt if self._task else None

    async def lead(self) -> bool:
        """Return when the agent should end: True if the whole gang ends, False if a new leader should go on."""
        await first_of(
            self._changes.until(lambda: self._state.is_terminating and not self._attempt),
            self._until_abandoned(),
            self._background.failure(),
            self.membership.failure(),
        )
        if self._state.is_terminating:
            await self._channel.flush(timeout=2)
            await self._channel.resign()
            return False
        for slot in self.membership.all():
            slot.connection.send({"op": "dismiss"})
        return True

    def terminate(self) -> None:
        """End this leader once its attempt has ended."""
        self._state.is_terminating = True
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
                self._state.is_halted = True
                if self._task:
                    self._task.halt()
            case _:
                protocol.unknown(message)
        self._changes.notify()

    def _on_assign(self, message: protocol.Assign) -> None:
        self.membership.note_briefed()
        if not self._attempt:
            self._state.waiting_since = now() - message["waited"]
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
        if self._task:
            self._task.on_joined(slot)
        elif hello["last_task"] and not self._last_task_spec:
            self._accept(hello["last_task"])

    def on_successor(self, slot: Slot) -> None:
        self._preloader.on_connected(slot)
        if self._task:
            self._task.on_successor(slot)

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
                if self._task:
                    self._task.on_checked(slot, report)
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
        if not self._last_task_spec:
            return
        task = self._last_task_spec["task"]
        rank = output["rank"] if self._last_task_spec["framework"] else None
        self._channel.emit(
            {"kind": "output", "task": task, "rank": rank, "lines": output["lines"], "is_bar": output["is_bar"]}
        )

    async def _keep_showing(self) -> None:
        """Send what the ranks are doing to a live view. It goes past the spool, since only the present is of use."""
        shown = None
        while True:
            await asyncio.sleep(watching_seconds(self._config.size))
            connection = self._channel.connection
            if not connection or not self._task:
                continue
            views = self._task.rank_views()
            states: protocol.RankStates = {"op": "ranks", "task": self._task.task_spec["task"], "ranks": views}
            if shown != (connection, states):
                shown = (connection, states)
                connection.send(states)
                await connection.drain()

    # One task after another.

    def _accept(self, task_spec: TaskSpec) -> None:
        """Begin a task, unless one is under way."""
        if self._task:
            if _follows(task_spec, self._task.task_spec):
                debug.log("the task %s has to wait for %s", task_spec["task"], self._task.task_spec["task"])
                self._task.next_task_spec = task_spec
            return
        debug.log("beginning the task %s of the run %s", task_spec["task"], task_spec["run"])
        task_spec = resized(task_spec, sizes_of(task_spec).most)  # a member knows only its last attempt's copy
        self._last_task_spec = task_spec
        self._calls.begin_task(task_spec)
        self._task = TaskRun(task_spec, self._state)
        self._background.start(self._work(self._task))

    async def _work(self, task: TaskRun) -> None:
        verdict = await task.run()
        self._task = None
        if verdict:
            debug.log("the task %s is over", task.task_spec["task"])
            self._channel.emit({"kind": "finished", "task": task.task_spec["task"], "verdict": verdict})
            if task.next_task_spec:
                self._accept(task.next_task_spec)
        self._changes.notify()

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
        is_held = bool(self._task and self._task.is_held)
        return is_held or (is_busy and not is_blocked)

    def _patience(self) -> float:
        if not self._last_task_spec or self._task:
            return self._config.patience
        if self._last_task_spec["policy"]["keep_warm"]:
            return self._last_task_spec["policy"]["keep_warm"]
        if self._last_task_spec["store"] == RELAY:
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
