"""The leader's view of its members: which slots are filled, and by which agents.

A back end gives slots, each with an index. An agent that replaces a lost one has the same index and a new id. Ranks
belong to an attempt, and `gang/leader/placement.py` alone gives them out.

A replacement may come while the agent before it still uses its grace period. It then waits as that slot's *successor*:
it can get ready for the task, but fills the slot only when the other is gone, and so has saved all that it will.

The leader calls its members at the addresses that the launcher reports, because clusters cache "no such name" for up
to 30 s. A member looks the leader up in DNS only when nobody calls.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Protocol

from gangflow.core import debug
from gangflow.core.aio import Background, Changes, first_of, now
from gangflow.core.causes import Cause
from gangflow.gang import protocol
from gangflow.gang.agent import ports
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.connection import MemberConnection, dial, heartbeat

JOINING_SECONDS = 5.0  # within which an agent that is up has normally answered
_STACK_SECONDS = 5.0
_FREQUENT = ("heartbeat", "output", "metrics", "call", "debug_line")  # nothing waits for these

# What the membership does not handle by itself.
MemberReport = (
    protocol.MemberHeartbeat
    | protocol.Output
    | protocol.RankReport
    | protocol.DiskReport
    | protocol.NodeChecked
    | protocol.DebugLine
    | protocol.LateNotes
    | protocol.Call
)


class Slot:
    """A slot as one agent fills it, for as long as that agent's connection lasts."""

    def __init__(self, connection: MemberConnection, hello: protocol.Hello) -> None:
        self.connection = connection
        self.hello = hello
        self.id = hello["id"]
        self.index = hello["slot"]
        self.address = hello["address"]
        self.rank_ports = hello["rank_ports"]
        self.node = hello["node"]
        self.about = hello["about"]
        self.obstore_platform = hello["obstore_platform"]
        self.has_old_task = hello["has_old_task"]
        self.last_rank = hello["last_rank"]
        self.joined = now()
        # It has had no rank in the attempt that runs, or in the last.
        self.is_spare = bool(hello["last_task"]) and not hello["last_rank"]
        self.is_terminating = False
        self.is_gone = False
        self.status: protocol.MemberStatus = {}  # of its last heartbeat
        # Its answers to the membership's requests:
        self.stack: protocol.Stack | None = None
        self.cleaned: protocol.PodCleaned | None = None
        self.obstore_bundle: protocol.ObstoreBundle | None = None


class MembershipListener(Protocol):
    """Hears what becomes of the members."""

    def on_joined(self, slot: Slot, hello: protocol.Hello) -> None: ...

    def on_successor(self, slot: Slot) -> None: ...

    def on_report(self, slot: Slot, report: MemberReport) -> None: ...

    def on_terminating(self, slot: Slot) -> None: ...

    def on_gone(self, slot: Slot) -> None: ...


class Membership:
    """Admits at most one agent to each slot, and never one that the launcher has reported down."""

    def __init__(self, config: AgentConfig, changes: Changes, listener: MembershipListener) -> None:
        self._config = config
        self._changes = changes
        self._listener = listener
        self._background = Background()
        self._slots: dict[int, Slot] = {}  # by index
        self._successors: dict[int, Slot] = {}  # by index
        self._reported_up: dict[int, protocol.MemberUp] = {}  # by index
        self._awaited: dict[str, float] = {}  # by agent that has not joined, since when it is reported up
        self._briefed: set[str] = set()  # those of them that were up before the launcher came
        self._began = now()
        self.term = 0.0  # of this leader's appointment
        self.room = config.size  # the nodes that the back end can provide just now, or more
        self.down_causes: dict[str, Cause] = {}  # by agent: what the launcher knows of its end
        self.failure = self._background.failure

    def all(self) -> list[Slot]:
        """Return the filled slots, in order."""
        return [self._slots[index] for index in sorted(self._slots)]

    def count(self) -> int:
        return len(self._slots)

    @property
    def own(self) -> Slot | None:
        """The slot of the leader's own agent."""
        return self._slots.get(self._config.slot)

    def absent(self) -> list[int]:
        """Return the indexes of the slots that are empty, or are about to be."""
        staying = {slot.index for slot in self._slots.values() if not slot.is_terminating}
        return [index for index in range(self._config.size) if index not in staying]

    def note_briefed(self) -> None:
        """Note that the launcher has reported all the agents that were up before it came."""
        self._briefed = set(self._awaited)

    def is_awaiting_any(self, is_full: Callable[[], bool]) -> bool:
        """Return whether an agent is about to join: it has only just been reported up, or is looking for a leader.

        A gang that `is_full` awaits only those that may have had a rank, and no new pod.
        """
        if not self.term and self.absent():
            return now() - self._began < JOINING_SECONDS
        awaited = {agent for agent, since in self._awaited.items() if now() - since < JOINING_SECONDS}
        if awaited and self._config.host.is_remote and is_full():
            awaited &= self._briefed
        return bool(awaited)

    def metadata(self, slot: Slot) -> dict[str, str]:
        """Return what the agent and its back end say about it."""
        up = self._reported_up.get(slot.index)
        if up and up["id"] == slot.id:
            return slot.about | up["about"]
        return dict(slot.about)

    async def serve(self, connection: MemberConnection) -> None:
        """Admit the member at the other end, and listen to it until it is gone."""
        with contextlib.closing(connection):
            config = self._config
            address = config.host.address
            connection.send(
                {"op": "lead", "agent": config.id, "slot": config.slot, "address": address, "term": self.term}
            )
            hello = await self._admit(connection)
            if not hello:
                return
            slot = Slot(connection, hello)
            self._awaited.pop(slot.id, None)
            connection.peer = f"slot {slot.index}"
            if slot.index in self._slots:
                debug.log("the agent %s is the successor in slot %d", slot.id, slot.index)
                self._successors[slot.index] = slot
                self._listener.on_successor(slot)
            else:
                self._fill(slot)
            timeout = None if slot is self.own else config.heartbeat_timeout
            await first_of(self._listen(slot), connection.keep_alive(timeout, heartbeat))
            self._remove(slot)

    def member_up(self, up: protocol.MemberUp) -> None:
        """Note where an agent listens, and call it."""
        index = up["slot"]
        known = self._reported_up.get(index)
        self._reported_up[index] = up
        is_news = not known or known["id"] != up["id"]
        if is_news and not self._connected(index, up["id"]) and up["id"] not in self.down_causes:
            self._awaited[up["id"]] = now()
        if index != self._config.slot and not known:
            self._background.start(self._keep_calling(index))

    def member_down(self, down: protocol.MemberDown) -> None:
        """Note that an agent is being taken away, or is gone, and why."""
        self.down_causes[down["id"]] = down["cause"]
        self._awaited.pop(down["id"], None)
        slot = self._connected(down["slot"], down["id"])
        if slot:
            self._on_terminating(slot)
            if down["gone"] and slot is not self.own:
                slot.connection.abort()
        self._changes.notify()

    async def stacks(self) -> dict[str, str]:
        """Return the stacks, by rank, of the tasks whose agents answer soon."""
        slots = self.all()
        for slot in slots:
            slot.stack = None
            slot.connection.send({"op": "get_stack"})
        await self._changes.until(lambda: all(slot.stack or slot.is_gone for slot in slots), _STACK_SECONDS)
        answers = [slot.stack for slot in slots if slot.stack]
        return {str(answer["rank"]): answer["text"] for answer in answers if answer["text"]}

    async def clean_pods(self, run: str, task: str) -> str | None:
        """Have the pods look like new ones to this task. Returns a path that has changed for good in one of them."""
        slots = self.all()
        for slot in slots:
            slot.cleaned = None
            slot.connection.send({"op": "clean_pod", "run": run, "task": task})
        await self._changes.until(lambda: all(slot.cleaned or slot.is_gone for slot in slots))
        for slot in slots:
            if slot.cleaned and slot.cleaned["changed"]:
                return slot.cleaned["changed"]
        return None

    async def fetch_from_peer(self, platform: list[str | int]) -> protocol.ObstoreBundle:
        """Return the obstore bundle for that platform, as soon as a member that has it has joined."""

        def holders() -> list[Slot]:
            return [slot for slot in self.all() if slot.obstore_platform == platform]

        while True:
            await self._changes.until(holders)
            holder = holders()[0]
            holder.connection.send({"op": "fetch_from_peer"})
            await self._changes.until(lambda: holder.obstore_bundle or holder.is_gone)  # noqa: B023
            if holder.obstore_bundle:
                return holder.obstore_bundle

    async def _admit(self, connection: MemberConnection) -> protocol.Hello | None:
        """Return the member's first message, or None if it may not join."""
        try:
            hello = await asyncio.wait_for(connection.receive(), self._config.heartbeat_timeout)
        except asyncio.TimeoutError:
            hello = None
        if not hello or hello["op"] != "hello":
            debug.log("turning away %s, which has not said hello", connection.peer)
            return None
        if not self._has_room(hello["slot"]):
            debug.log("turning away the agent %s: slot %d is filled", hello["id"], hello["slot"])
            return None
        if hello["id"] in self.down_causes:
            debug.log("turning away the agent %s: it was reported down", hello["id"])
            return None
        return hello

    def _has_room(self, index: int) -> bool:
        """Return whether an agent could fill the slot, or be its successor. The leader's own slot has none."""
        if index not in self._slots:
            return True
        return index != self._config.slot and self._slots[index].is_terminating and index not in self._successors

    def _connected(self, index: int, agent: str) -> Slot | None:
        for slot in (self._slots.get(index), self._successors.get(index)):
            if slot and slot.id == agent:
                return slot
        return None

    def _fill(self, slot: Slot) -> None:
        self._slots[slot.index] = slot
        self._listener.on_joined(slot, slot.hello)
        self._changes.notify()

    def _remove(self, slot: Slot) -> None:
        """Forget an agent whose connection has ended, and give its slot to the successor."""
        debug.log("the agent %s of slot %d is gone", slot.id, slot.index)
        slot.is_gone = True
        successor = self._successors.pop(slot.index, None)
        if successor is not slot:
            del self._slots[slot.index]
        self._listener.on_gone(slot)
        if successor and successor is not slot:
            self._fill(successor)
        self._changes.notify()

    async def _listen(self, slot: Slot) -> None:
        async for message in slot.connection:
            match message["op"]:
                case "hello":
                    debug.log("ignoring a second hello from slot %d", slot.index)
                case "stack":
                    slot.stack = message
                case "old_task_ended":
                    slot.has_old_task = False
                case "pod_cleaned":
                    slot.cleaned = message
                case "peer_bundle":
                    slot.obstore_bundle = message["payload"]
                case "terminating":
                    self._on_terminating(slot)
                case _:
                    self._listener.on_report(slot, message)
            if message["op"] not in _FREQUENT:
                self._changes.notify()

    def _on_terminating(self, slot: Slot) -> None:
        slot.is_terminating = True
        self._listener.on_terminating(slot)

    async def _keep_calling(self, index: int) -> None:
        for tries in itertools.count():
            up = self._reported_up[index]
            if self._has_room(index) and not self._connected(index, up["id"]) and up["id"] not in self.down_causes:
                choices = ports.choices(up["port"], self._config)
                connection = await dial(up["host"], choices[tries % len(choices)], self._config.token, f"slot {index}")
                if connection:
                    await self._serve_until_down(connection, up["id"])
            await asyncio.sleep(0.02 if tries < 100 else 0.1)  # one that has just started is about to listen

    async def _serve_until_down(self, connection: MemberConnection, agent: str) -> None:
        """Serve a member, and return when another may have to be called. It is served on through its grace period."""
        serving = self._background.start(self.serve(connection))
        serving.add_done_callback(lambda _: self._changes.notify())
        await self._changes.until(lambda: serving.done() or agent in self.down_causes)
