"""The part of every agent that runs a task as the leader says, and stops it when cut off from the leader."""

import asyncio
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from gangflow.core import debug
from gangflow.core.aio import Background, Changes, first_of
from gangflow.core.gang import TaskSpec
from gangflow.gang import protocol
from gangflow.gang.agent import ports
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.agent.debug_lines import DebugForwarder
from gangflow.gang.agent.services import AgentServices
from gangflow.gang.agent.task_process import TaskProcess
from gangflow.gang.connection import LeaderConnection

if TYPE_CHECKING:
    from gangflow.gang.agent.disk import Disk
    from gangflow.gang.agent.prefetch import Prefetcher

_RANK_PORTS = 4  # which its attempts use in turn


class Member:
    """Fills one slot, under one leader after another. It has a rank only while an attempt gives it one."""

    def __init__(self, config: AgentConfig, services: AgentServices) -> None:
        self._config = config
        self._services = services
        self._background = Background()
        self._debug_lines = DebugForwarder(config.slot, config.token)
        self._task_spec: TaskSpec | None = None  # of its last attempt
        self._waiting_preload: protocol.Preload | None = None  # for a task of its last leader to end
        self._preloaded: TaskSpec | None = None  # since its last attempt
        self._preloading: asyncio.Task[None] | None = None  # of that task
        self._told_notes: protocol.LateNotes | None = None  # to this leader
        self._known_task: TaskSpec | None = None  # or of the one that it has got ready for since
        self._checks: dict[tuple[str, str], asyncio.Task[protocol.NodeChecked]] = {}  # by run and task
        self._last_rank: tuple[str, int] | None = None
        self._disk: Disk | None = None
        self._prefetcher: Prefetcher | None = None
        self._reservations = contextlib.ExitStack()  # which last as long as the agent
        count = _RANK_PORTS if config.is_on_host_network else 0
        self._rank_ports = [self._reservations.enter_context(ports.reserved()) for _ in range(count)]
        self.changes = Changes()
        self.leader: LeaderConnection | None = None
        self.lead: protocol.Lead | None = None  # who that leader is, unless it is this agent
        self.process: TaskProcess | None = None
        self.last_process: TaskProcess | None = None  # which may have ended, for `exec` into a held task
        self.is_terminating = False
        self.is_dismissed = False
        self.has_lost_leader = False

    @property
    def is_working(self) -> bool:
        """Whether its leader still needs something of it."""
        if not self.leader:
            return False
        return bool(self.process or (self._disk and self._disk.owes_last_part))

    async def serve(self, leader: LeaderConnection, lead: protocol.Lead | None) -> None:
        """Work for this leader until the connection ends. `lead` is None for the leader in this process."""
        self.leader = leader
        self.lead = lead
        self.has_lost_leader = False
        self.changes.notify()
        leader.send(self._hello())
        self._debug_lines.use(leader.send)
        self._services.rpc.use(leader)
        timeout = self._config.heartbeat_timeout if lead else None
        try:
            await first_of(
                self._listen(leader), leader.keep_alive(timeout, self._heartbeat), self._background.failure()
            )
        finally:
            leader.close()
            self.has_lost_leader = True
            self._debug_lines.use(None)
            self._services.rpc.use(None)
        if self._disk:
            await self._disk.note_stop()
        if self.process:
            debug.log("stopping the task, as its leader is lost")
            self.process.stop()  # the next leader is let in meanwhile, as what the task saves may need the relay
        self.leader = None
        self.lead = None
        self.changes.notify()

    async def leave(self) -> None:
        """End the connection to the present leader, and return once another can be served."""
        leader = self.leader
        if leader:
            leader.abort()
            await self.changes.until(lambda: self.leader is not leader)

    def stop_debug_lines(self) -> None:
        """Leave the debug log to the leader that begins in this process."""
        self._debug_lines.set_enabled(False)

    def terminate(self) -> None:
        """Tell the leader that this agent was told to end, which in a pod means that the pod is being taken away."""
        self.is_terminating = True
        if self.leader:
            self.leader.send({"op": "terminating"})
        self.changes.notify()

    async def _listen(self, leader: LeaderConnection) -> None:
        async for message in leader:
            self._on_message(message, leader)
            if self.is_dismissed:
                return

    def _on_message(self, message: protocol.LeaderToMember, leader: LeaderConnection) -> None:
        match message["op"]:
            case "heartbeat" | "lead":
                pass
            case "set_debug":
                self._debug_lines.set_enabled(message["is_enabled"])
            case "preload":
                self._known_task = message["task_spec"]
                self._waiting_preload = message
                self._preload()
            case "late_notes":
                if not self.process:
                    self._services.standby.adopt(message)
            case "fetch_checkpoint":
                if self._preloaded and not (self._disk and self._disk.owes_last_part_to(leader)):
                    self._open_prefetcher().want(self._preloaded, message["cut"])
            case "clean_pod":
                self._background.start(self._clean_pod(message, leader))
            case "check_node":
                self._background.start(self._check_node(message["task_spec"], leader))
            case "prepare":
                _hide_secrets(message["task_spec"])
                self._end_preloading()
                self._task_spec = message["task_spec"]
                self._known_task = self._task_spec
                self._last_rank = protocol.attempt_id(self._task_spec, message["attempt"]), message["rank"]
                self.process = TaskProcess(self._config, self._services, leader, message, self.changes)
                self.last_process = self.process
                self._background.start(self._run(self.process, leader))
            case "go":
                if self.process:
                    self.process.go(message)
            case "alarm":
                if self.process:
                    self.process.alarm()
            case "stop":
                if self.process:
                    self.process.stop()
            case "leave_debugger":
                if self.process:
                    self.process.stops.release(message["stop"])
            case "get_stack":
                self._background.start(self._send_stack(leader))
            case "get_sample":
                if self.process:
                    self.process.send_sample(message)
            case "fetch_from_peer":
                if self._services.obstore.bundle:
                    leader.send({"op": "peer_bundle", "payload": self._services.obstore.bundle})
            case "disk_call":
                if self._task_spec:
                    self._open_disk().hear(message, leader, self._task_spec)
            case "reply":
                self._services.rpc.on_reply(message)
            case "dismiss":
                self.is_dismissed = True
            case _:
                protocol.unknown(message)

    async def _run(self, process: TaskProcess, leader: LeaderConnection) -> None:
        await process.run()
        if self.process is process:
            self.process = None
        if self.leader and self.leader is not leader:
            self.leader.send({"op": "old_task_ended"})
        self._preload()
        self.changes.notify()

    def _preload(self) -> None:
        message = self._waiting_preload
        if not message or self.process:
            return
        self._waiting_preload = None
        self._preloaded = message["task_spec"]
        _hide_secrets(self._preloaded)
        self._services.standby.expect(self._preloaded, is_paced=message["rank"] is None)
        self._preloading = self._background.start(self._services.preload(self._preloaded, message["rank"]))

    def _end_preloading(self) -> None:
        self._waiting_preload = None
        self._preloaded = None
        self._preloading = None
        self._services.standby.call_off()
        if self._prefetcher:
            self._prefetcher.call_off()

    async def _clean_pod(self, message: protocol.CleanPod, leader: LeaderConnection) -> None:
        """Clear what another task has left, if this is the first agent of its pod."""
        last = self._task_spec
        changed = None
        if last and (last["run"], last["task"]) != (message["run"], message["task"]):
            is_first_in_pod = self._config.slot % last["nproc"] == 0
            if is_first_in_pod:
                changed = await self._services.clear_leftovers()
        leader.send({"op": "pod_cleaned", "changed": changed})

    async def _check_node(self, task_spec: TaskSpec, leader: LeaderConnection) -> None:
        """Report the check's outcome. It runs once for a task, however many leaders ask."""
        from gangflow.gang.agent import node_check  # which few tasks have

        _hide_secrets(task_spec)
        task = (task_spec["run"], task_spec["task"])
        if task not in self._checks:
            self._checks[task] = self._background.start(node_check.check(task_spec, self._services, self._config.slot))
        leader.send(await self._checks[task])

    async def _send_stack(self, leader: LeaderConnection) -> None:
        process = self.process
        if process:
            leader.send({"op": "stack", "rank": process.rank, "text": await process.stack()})
        else:
            leader.send({"op": "stack", "rank": None, "text": ""})

    def _hello(self) -> protocol.Hello:
        config = self._config
        bundle = self._services.obstore.bundle
        self._told_notes = self._services.standby.notes()
        about = {"python": "{}.{}.{}".format(*sys.version_info), "folder": config.folder, "pid": str(os.getpid())}
        return {
            "op": "hello",
            "id": config.id,
            "slot": config.slot,
            "address": config.host.address,
            "rank_ports": self._rank_ports,
            "node": config.host.node,
            "about": about | config.host.metadata,
            "late_notes": self._told_notes,
            "last_task": self._known_task,
            "last_rank": self._last_rank,
            "obstore_platform": bundle["platform"] if bundle else None,
            "has_old_task": self.process is not None,
        }

    def _tell_notes(self) -> None:
        notes = self._services.standby.notes()
        if self.leader and notes and notes != self._told_notes:
            self._told_notes = notes
            self.leader.send(notes)

    def _heartbeat(self) -> protocol.MemberHeartbeat:
        self._tell_notes()
        status = self.process.status() if self.process else protocol.MemberStatus()
        if self._disk:
            status = self._disk.status(status)
        if self.process or (self._preloading and self._preloading.done()):
            status["is_loaded"] = not self._services.standby.is_loading
        return {"op": "heartbeat", "status": status}

    def _open_disk(self) -> "Disk":
        if not self._disk:
            from gangflow.gang.agent.disk import Disk  # which no flow needs

            self._disk = Disk(self._config, self._services, self.changes)
            self._background.start(self._disk.failure())
        return self._disk

    def _open_prefetcher(self) -> "Prefetcher":
        if not self._prefetcher:
            from gangflow.gang.agent.prefetch import Prefetcher  # which only a spare needs

            self._prefetcher = Prefetcher(self._services, self._open_disk)
            self._background.start(self._prefetcher.run())
        return self._prefetcher


def _hide_secrets(task_spec: TaskSpec) -> None:
    debug.hide(os.environ[name] for name in task_spec["secrets"] if name in os.environ)
