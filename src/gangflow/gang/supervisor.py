"""The launcher's side of one gang: it keeps a channel to the leader, and passes on what only the launcher can know.

The back end reports agents that come and go. The supervisor tells the leader of them and of the task, hands the
leader's events to the launcher, and has `GangCalls` answer its calls. The leader runs the attempts. Only when the
leader itself is lost does the supervisor step in: it abandons the open attempt, and applies the same `gang.policy`.

Invariants:

- A lost channel ends nothing. The gang goes on, and the supervisor connects again. It has the leader replaced only if
  the back end, too, finds signs that its machine is gone.
- Other agents may be up while the leader uses its grace period. None is asked to lead until it resigns or is gone.
- Every new channel is told all: the agents that are down, those that are up, and the task.
- Each event is passed on once. The offset counts within one leader's spool, and starts again with a new leader.
- Events and verdicts that an agent still has from another task, or from an earlier launcher's attempts, are dropped.
- Cancelling stops the gang, with its grace period. The allocation is released however the supervisor ends, and is
  reused only after a verdict that came from the leader.
"""

import asyncio
import collections
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator

from gangflow.core import debug, secrets, wire
from gangflow.core.aio import Background, Changes, cancel, first_of, now
from gangflow.core.causes import Cause
from gangflow.core.events import Emit, Event, Rank, Watch
from gangflow.core.gang import Gang, sizes_of, slot_count
from gangflow.core.records import NO_ATTEMPT, Verdict
from gangflow.gang import policy, protocol
from gangflow.gang.appointment import Appointments
from gangflow.gang.backends.base import (
    Allocation,
    AllocationEvent,
    AllocationFailed,
    Backend,
    Down,
    Expired,
    GaveWay,
    OpenChannel,
    Room,
    Up,
    Waiting,
)
from gangflow.gang.connection import ChannelToLeader, heartbeat
from gangflow.gang.supervisor_calls import GangCalls
from gangflow.store import code_versions
from gangflow.store.runs import RunRecords, new_verdict

MAX_STARTUP_FAILURES = 3  # deaths of one slot's agent with no attempt in between
_QUIET_SECONDS = 10.0  # trouble that is shorter is not worth a line
_ADOPTING_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0


async def run_gang(
    gang: Gang, backend: Backend, records: RunRecords, emit: Emit, heartbeat_timeout: float, watch: Watch | None = None
) -> Verdict:
    """Run a task, and return its last verdict. Cancelling stops the gang, with its grace period."""
    debug.hide(gang.secrets.values())
    debug.hide(secrets.inline_values(gang.assignment["work"].get("secrets")))
    waiting_since = now()
    while True:
        supervisor = GangSupervisor(gang, records, emit, heartbeat_timeout, watch)
        supervisor.waiting_since = waiting_since
        verdict = await supervisor.run(backend)
        if verdict:
            return verdict
        waiting_since = supervisor.waiting_since


class GangSupervisor:
    """Supervises one task on one allocation."""

    _allocation: Allocation
    _calls: GangCalls

    def __init__(
        self, gang: Gang, records: RunRecords, emit: Emit, heartbeat_timeout: float, watch: Watch | None
    ) -> None:
        self._gang = gang
        self._task_spec = gang.assignment
        self._task = self._task_spec["task"]
        self._records = records
        self._emit = emit
        self._heartbeat_timeout = heartbeat_timeout
        self._watch = watch
        self._changes = Changes()
        self._background = Background()
        self.waiting_since = now()
        # What the back end has said:
        self._up: dict[int, Up] = {}  # by slot
        self._down: dict[str, Down] = {}  # by agent
        self._deaths: collections.Counter[int] = collections.Counter()  # by slot, since the last attempt began
        self._failure: Cause | None = None  # why the allocation is of no use
        self._has_expired = False
        self._is_suspended = False  # by its queue
        self._room: Room | None = None
        self._appointments = Appointments(self._task_spec, self._up, self._down)
        # What the leader has said:
        self._leader: Up | None = None
        self._is_running = False  # an attempt is
        self._reached: set[str] = set()  # the agents that were up when an attempt began
        self._channel: ChannelToLeader | None = None
        self._offset = 0
        self._announced = 0  # attempts whose failure has been shown
        self._leader_status: protocol.MemberStatus = {}
        self._unreachable_since: float | None = None  # of agents that are up, and that the leader cannot reach
        self._is_storing = False
        self._is_retired = False
        self._verdict: Verdict | None = None

    async def run(self, backend: Backend) -> Verdict | None:
        """Return the task's last verdict, or None if the gang has to be allocated again."""
        self._show_waiting()
        self._log("allocating %d slots", slot_count(self._task_spec))
        self._allocation = await backend.allocate(self._gang, self._on_allocation_event)
        self._calls = GangCalls(self._task_spec, self._records, self._allocation, self._emit, self._retire)
        supervising = asyncio.create_task(
            first_of(self._supervise(), self._background.failure(), self._allocation.failure())
        )
        verdict: Verdict | None = None
        try:
            verdict = await asyncio.shield(supervising)
            return verdict
        except asyncio.CancelledError:
            await self._halt(supervising)
            raise
        finally:
            await cancel([supervising])
            await self._background.close()
            is_reusable = verdict is not None and verdict is self._verdict
            self._log("releasing the allocation; reusable=%s", is_reusable)
            await self._allocation.release(reusable=is_reusable)

    async def _halt(self, supervising: "asyncio.Task[Verdict | None]") -> None:
        """Have the leader stop the task, and wait for that as long as it is worth it."""
        if not self._channel:
            return
        self._channel.send({"op": "halt"})
        await asyncio.wait([supervising], timeout=self._task_spec["policy"]["grace"] + 5)
        while not supervising.done() and self._channel and self._is_storing:
            self._emit({"kind": "notice", "text": "The last files are being stored. Ctrl-C gives them up."})
            await asyncio.wait([supervising], timeout=2)

    # One leader after another.

    async def _supervise(self) -> Verdict | None:
        if sizes_of(self._task_spec).is_flexible:
            await self._recall_open_attempt()
        while True:
            await self._changes.until(lambda: self._appointments.candidate() or self._is_broken() or self._is_retired)
            leader = self._appointments.candidate()
            if leader and not self._is_broken() and not self._is_retired:
                await self._follow(leader)
            if self._verdict or self._is_retired:
                return self._verdict
            if leader and self._appointments.is_passed_over(leader) and not self._is_broken():
                continue
            verdict = await self._on_leader_lost(leader)
            if verdict or self._has_expired:
                return verdict

    async def _recall_open_attempt(self) -> None:
        """Wait a moment for a member of the attempt that an earlier launcher has left running, if there is one."""
        numbers = await asyncio.to_thread(self._records.attempts_of, self._task)
        for number in numbers.started - numbers.concluded:
            start = await asyncio.to_thread(self._records.start(self._task, number).require)
            self._is_running = True
            self._appointments.ranked = set(start.get("slots", ()))
            if self._appointments.ranked:
                await self._changes.until(self._appointments.has_ranked_agent, _ADOPTING_SECONDS)

    async def _follow(self, leader: Up) -> None:
        """Return when the task is finished, or this leader cannot finish it."""
        self._appointments.begin()
        self._leader = leader
        self._offset = 0
        self._leader_status = {}
        self._unreachable_since = None
        retired = self._changes.until(lambda: self._is_retired)
        await first_of(self._keep_channel(leader), self._until_lost(leader), retired)

    async def _until_lost(self, leader: Up) -> None:
        def is_gone() -> bool:
            return leader.id in self._down and self._down[leader.id].gone

        def is_done() -> bool:
            return self._appointments.has_ended(leader) or self._appointments.is_passed_over(leader)

        await self._changes.until(lambda: is_gone() or is_done() or self._is_broken())
        await self._changes.until(lambda: is_done() or not self._channel, timeout=1)  # for its last lines

    async def _on_leader_lost(self, leader: Up | None) -> Verdict | None:
        """Abandon the open attempt. Returns the task's last verdict, or None if a new leader is to go on."""
        self.waiting_since = now()
        self._show_waiting()
        self._is_running = False
        cause = self._cause_of_loss(leader)
        if leader:
            self._appointments.note_ended(leader)
        self._log("the gang has no leader (%s); abandoning any open attempt", cause["kind"])
        verdicts = await asyncio.to_thread(self._records.abandon_open_attempt, self._task_spec, cause)
        has_succeeded = bool(verdicts) and verdicts[-1]["cause"] is None
        if self._failure and not has_succeeded:
            if sizes_of(self._task_spec).is_flexible:
                self._failure.pop("rank", None)  # which is a slot, and need not have had any
            return new_verdict(self._task_spec, NO_ATTEMPT, cause=self._failure)
        if await self._is_over(verdicts):
            return await self._hold_for_next_leader(verdicts)
        self._log("attempt %d is left to the next leader", len(verdicts))
        if len(verdicts) > self._announced:
            self._on_event({"kind": "restarting", "task": self._task, "verdict": verdicts[-1], "wait": 0})
        elif cause["kind"] != "suspended":  # or else the back end says what the gang waits for
            self._say_waiting(f"the gang's leader is replaced: {cause['message']}")
        return None

    async def _is_over(self, verdicts: list[Verdict]) -> bool:
        """Return whether the task gets no further attempt, with its newest code."""
        updated = await asyncio.to_thread(code_versions.newest, self._records, self._task_spec)
        return policy.wait_before_next(verdicts, updated["policy"]) is None

    async def _hold_for_next_leader(self, verdicts: list[Verdict]) -> Verdict | None:
        """Return the last verdict if the task's hold ends before it has a new leader, which may never come."""

        def has_lost_pods() -> bool:
            return self._is_suspended or self._is_broken()

        def may_go_on() -> bool:
            return bool(self._appointments.candidate()) or self._is_retired

        seconds = policy.hold_left(verdicts, self._task_spec["policy"], time.time())
        if not seconds:
            return verdicts[-1]
        is_in_time = await self._changes.until(lambda: has_lost_pods() or may_go_on(), seconds)
        if is_in_time and not has_lost_pods():
            return None
        return verdicts[-1] if await self._is_over(verdicts) else None

    def _is_broken(self) -> bool:
        return bool(self._failure) or self._has_expired

    def _cause_of_loss(self, leader: Up | None) -> Cause:
        if self._failure:
            return self._failure
        if leader and leader.id in self._down:
            return policy.with_memory(self._down[leader.id].cause, self._leader_status)
        if leader and self._appointments.has_ended(leader):
            return {"kind": "pod_deleted", "message": "its agent was told to end"}
        return {"kind": "stopped", "message": "its pods waited too long for a launcher"}

    # What the back end says.

    def _on_allocation_event(self, event: AllocationEvent) -> None:
        match event:
            case Up():
                self._log("slot %d is up, as the agent %s", event.slot, event.id)
                self._up.pop(event.slot, None)  # so that it counts as the newest
                self._up[event.slot] = event
                self._is_suspended = False
                self._send(_member_up(event))
            case Down():
                self._on_down(event)
            case Waiting():
                self._say_waiting(event.reason)
            case Room():
                self._room = event
                self._send({"op": "room", "nodes": event.nodes})
                if event.shortage:
                    self._emit({"kind": "notice", "text": event.shortage})
            case AllocationFailed():
                self._give_up(event.cause)
            case Expired():
                self._log("the agents have ended, for lack of a launcher")
                self._has_expired = True
            case GaveWay():
                self._say_waiting(event.reason)
                self._is_retired = True
        self._changes.notify()

    def _on_down(self, down: Down) -> None:
        self._log("slot %d is down (%s); gone=%s", down.slot, down.cause["kind"], down.gone)
        if down.gone and down.cause["kind"] not in policy.DISRUPTIONS:
            self._deaths[down.slot] += 1
            if self._deaths[down.slot] >= MAX_STARTUP_FAILURES and not self._has_enough_without(down.slot):
                self._log("giving up: slot %d has lost %d agents in a row", down.slot, self._deaths[down.slot])
                self._failure = down.cause
        self._is_suspended |= down.cause["kind"] == "suspended"
        up = self._up.get(down.slot)
        if down.gone and up and up.id == down.id:
            del self._up[down.slot]
        self._down[down.id] = down
        self._send(_member_down(down))

    def _has_enough_without(self, slot: int) -> bool:
        """Return whether the other pods that are up would do for an attempt, or one runs without this slot's."""
        nproc = self._task_spec["nproc"]
        places = {up.slot // nproc for up in self._up.values() if up.id not in self._down} - {slot // nproc}
        return len(places) >= sizes_of(self._task_spec).least or self._can_do_without_one()

    def _can_do_without_one(self) -> bool:
        """Return whether an attempt runs that may not need a slot which is in trouble, as when that is a spare."""
        return self._is_running and sizes_of(self._task_spec).is_flexible

    def _give_up(self, cause: Cause) -> None:
        if not self._failure:
            self._log("giving up (%s): %s", cause["kind"], cause["message"])
            self._failure = cause
        self._changes.notify()

    # The channel.

    def _send(self, message: protocol.LauncherToLeader) -> None:
        if self._channel:
            self._channel.send(message)

    async def _keep_channel(self, leader: Up) -> None:
        """Connect again and again, until the task is finished."""
        last_heard = now()
        has_connected = False
        pause = _FIRST_PAUSE_SECONDS
        while True:
            trouble = "it does not answer"
            try:
                async with self._open_channel(leader) as (channel, is_new):
                    if not is_new or await self._is_welcomed(channel):
                        await first_of(self._listen(channel), channel.keep_alive(self._heartbeat_timeout, heartbeat))
                        last_heard = now()
                        if channel.fell_silent:
                            last_heard -= self._heartbeat_timeout
                        has_connected = True
                        pause = _FIRST_PAUSE_SECONDS
            except ConnectionError as error:
                trouble = str(error)
            if self._verdict:
                return
            self._log("no channel to the leader: %s", trouble)
            if now() - last_heard > _QUIET_SECONDS:
                self._show_waiting()
                self._say_waiting(f"no channel to the gang's leader ({trouble}); the gang goes on, and so do the tries")
            if now() - last_heard > self._heartbeat_timeout and await self._allocation.seems_lost(leader.id):
                self._log("replacing the leader %s, whose machine seems lost", leader.id)
                await self._allocation.replace(leader.id)
            if not has_connected and now() - last_heard > self._allocation.meeting_timeout:
                self._give_up(
                    {"kind": "start_timeout", "message": f"no channel to the gang's leader opened: {trouble}"}
                )
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    @contextlib.asynccontextmanager
    async def _open_channel(self, leader: Up) -> AsyncIterator[tuple[ChannelToLeader, bool]]:
        """Yield a channel, and whether it is new. The last task may have left one, and this one leaves it in turn."""
        async with contextlib.AsyncExitStack() as stack:
            left = self._allocation.channel
            self._allocation.channel = None
            if left:
                stack.push_async_callback(left.close)
            reused = left if left and left.leader == leader.id else None
            channel: ChannelToLeader
            if reused:
                channel = reused.connection.switch_to(f"the leader of {self._task}")
                self._offset = reused.offset
            else:
                channel = await self._connect(leader, stack)
            self._channel = channel
            try:
                self._brief(channel)
                yield channel, not reused
                if self._verdict:
                    closing = stack.pop_all()
                    if reused:
                        closing = reused.closing  # the new stack wraps it, and would nest deeper with each task
                    self._allocation.channel = OpenChannel(leader.id, channel, self._offset, closing)
            finally:
                self._channel = None
                self._changes.notify()

    async def _connect(self, leader: Up, stack: contextlib.AsyncExitStack) -> ChannelToLeader:
        control = await stack.enter_async_context(self._allocation.connect(leader.id))
        hello: protocol.LauncherHello = {
            "op": "launcher",
            "version": wire.VERSION,
            "offset": self._offset,
            "is_debugging": debug.is_enabled(),
            "term": self._appointments.term,
            "deposed": self._appointments.deposed,
        }
        control.send(hello)
        return control.switch_to(f"the leader of {self._task}")

    def _brief(self, channel: ChannelToLeader) -> None:
        for down in self._down.values():
            channel.send(_member_down(down))
        for up in self._up.values():
            channel.send(_member_up(up))
        if self._room:
            channel.send({"op": "room", "nodes": self._room.nodes})
        waited = now() - self.waiting_since
        channel.send({"op": "assign", "task_spec": self._task_spec, "waited": waited, "is_watched": bool(self._watch)})

    async def _is_welcomed(self, channel: ChannelToLeader) -> bool:
        """Wait for the leader's first message. Returns False if none comes."""
        first = await first_of(channel.receive(), asyncio.sleep(self._heartbeat_timeout))
        if first:
            self._on_message(first, channel)
        return bool(first and first["op"] != "led_by")

    async def _listen(self, channel: ChannelToLeader) -> None:
        async for message in channel:
            self._on_message(message, channel)
            if self._verdict:
                return

    # What the leader says.

    def _on_message(self, message: protocol.LeaderToLauncher, channel: ChannelToLeader) -> None:
        match message["op"]:
            case "welcome":
                self._appointments.note_accepted()
                self._check_python(message["python"])
            case "led_by":
                self._appointments.note_named(message["agent"])
                self._changes.notify()
            case "resigned":
                assert self._leader
                self._appointments.note_ended(self._leader)
                self._changes.notify()
            case "refused":
                self._give_up({"kind": "refused", "message": message["why"]})
            case "heartbeat":
                self._on_heartbeat(message)
            case "events":
                for line in message["body"].splitlines():
                    self._on_event(json.loads(line))
                self._offset = message["offset"]
                channel.send({"op": "ack", "offset": self._offset})
            case "ranks":
                if self._watch and message["task"] == self._task:
                    self._watch(self._task, [Rank(*rank) for rank in message["ranks"]])
            case "debug_line":
                debug.log("%s slot %d: %s", self._task, message["slot"], message["text"])
            case "call":
                self._background.start(self._calls.reply(message, channel))
            case _:
                protocol.unknown(message)

    def _check_python(self, version: tuple[int, int]) -> None:
        theirs = "{}.{}".format(*version)
        ours = "{}.{}".format(*sys.version_info)
        if theirs != ours:
            text = (
                f"An image has Python {theirs} and this launcher has {ours}. Plain data crosses safely, but artifacts "
                f"of some classes, such as paths, may not load. To be safe, use an image with Python {ours}."
            )
            self._emit({"kind": "notice", "text": text})

    def _on_event(self, event: Event) -> None:
        if not self._is_of_this_task(event):
            self._log("dropping a '%s' event of the agent's last task", event["kind"])
            return
        if event["kind"] == "finished":
            is_earlier_launchers = 0 <= event["verdict"]["attempt"] < self._task_spec["policy"]["since"]
            if not is_earlier_launchers:
                self._verdict = event["verdict"]
            return
        if event["kind"] == "started":
            self._deaths.clear()
            self._is_running = True
            self._reached = {up.id for up in self._up.values()}
        if event["kind"] == "restarting":
            self._is_running = False
            self.waiting_since = now()
            self._announced = event["verdict"]["attempt"] + 1
        self._emit(event)

    def _is_of_this_task(self, event: Event) -> bool:
        if "verdict" in event and event["verdict"]["made_by"] != self._task_spec["run"]:
            return False
        return event.get("task", self._task) == self._task

    def _on_heartbeat(self, beat: protocol.LeaderHeartbeat) -> None:
        self._is_storing = beat["is_storing"]
        if "memory" in beat["status"]:
            self._leader_status = beat["status"]
        ending = {down.slot for down in self._down.values() if not down.gone}  # their replacements have to wait
        up = {slot for slot, agent in self._up.items() if agent.id not in self._down}
        unreachable = [slot for slot in beat["absent"] if slot in up - ending]
        if not unreachable:
            self._unreachable_since = None
            return
        if self._unreachable_since is None:
            self._unreachable_since = now()
        seconds = now() - self._unreachable_since
        lost = [self._up[slot].id for slot in unreachable if self._up[slot].id in self._reached]
        if lost and seconds > self._heartbeat_timeout:  # with the last leader, which could not report them
            self._reached.difference_update(lost)
            for agent in lost:
                self._background.start(self._allocation.replace(agent))
            return
        if self._can_do_without_one():
            if seconds > self._allocation.meeting_timeout:  # or it would end for want of a leader, and the Job with it
                self._unreachable_since = None
                for slot in unreachable:
                    self._background.start(self._allocation.replace(self._up[slot].id))
            return
        ports = sorted({self._up[slot].port for slot in unreachable})
        trouble = f"rank 0 cannot reach ranks {unreachable} on the ports {ports}; does a NetworkPolicy block them?"
        if seconds > self._allocation.meeting_timeout:
            self._give_up({"kind": "start_timeout", "message": trouble})
        elif seconds > _QUIET_SECONDS + self._task_spec["policy"]["grace"]:
            self._say_waiting(trouble)

    def _retire(self, changed: str) -> None:
        self._say_waiting(f"it gets a new pod, as an earlier task has changed {changed} in the idle one")
        self._is_retired = True
        self._changes.notify()

    def _show_waiting(self) -> None:
        if self._watch:
            self._watch(self._task, [Rank()] * self._task_spec["size"])

    def _say_waiting(self, reason: str) -> None:
        self._emit({"kind": "waiting", "task": self._task, "text": reason})

    def _log(self, message: str, *arguments: object) -> None:
        debug.log("%s: " + message, self._task, *arguments)


def _member_up(up: Up) -> protocol.MemberUp:
    return {"op": "member_up", "slot": up.slot, "id": up.id, "host": up.host, "port": up.port, "about": up.about}


def _member_down(down: Down) -> protocol.MemberDown:
    return {"op": "member_down", "slot": down.slot, "id": down.id, "cause": down.cause, "gone": down.gone}
