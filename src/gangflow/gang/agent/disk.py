"""A member's side of a script's durable folders. One member on each disk answers the leader for that disk."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from gangflow.core import debug
from gangflow.core.aio import Background, Changes, cancel, first_of
from gangflow.core.debug import ignoring
from gangflow.core.folders import UNSTORED
from gangflow.core.gang import TaskSpec
from gangflow.core.wire import error_reply
from gangflow.exception import StoreError
from gangflow.gang import protocol
from gangflow.gang.agent import proctree
from gangflow.gang.agent.config import POD_CODE, AgentConfig
from gangflow.gang.agent.services import AgentServices
from gangflow.gang.connection import LeaderConnection
from gangflow.gang.durable.node import Node
from gangflow.gang.durable.others import Others
from gangflow.gang.durable.roots import Place
from gangflow.gang.durable.tracker import Ending, Status
from gangflow.gang.durable.upload import Changed
from gangflow.store.location import RELAY

_LOOK_SECONDS = 0.25  # a log's growth wakes nobody
_OTHERS_SECONDS = 2.0
_SPARE = -1  # in place of the number of a node
_UNKNOWN = Ending(has_failed=True, was_killed=True)
_SHARE_OF_A_CORE = 0.1  # that looking may take while no file is closed


class Disk:
    """Answers the leader's calls for one disk, and reports whenever its status changes.

    It lasts as long as the agent, so a new leader can still take the last cut of an attempt whose leader was lost.
    """

    def __init__(self, config: AgentConfig, services: AgentServices, changes: Changes) -> None:
        self._config = config
        self._services = services
        self._changes = changes
        self._shared = os.path.dirname(config.folder)
        self._background = Background()
        self._calling = asyncio.Lock()
        self._keeping_others = asyncio.Lock()
        self._following: list[asyncio.Task[None]] = []
        self._task_spec: TaskSpec | None = None
        self._node: Node | None = None
        self._leader: LeaderConnection | None = None
        self._reported: Status | None = None
        self._is_open = False  # the last attempt's folders are not known to be in the store
        self._ending = _UNKNOWN
        self._fetching: str | None = None  # the cut, while this disk is a spare's
        self._cuts = 0
        self._generation = 0  # of the code that the node knows
        self._uploads = 0  # under way
        self._clock_offset = 0.0
        self.owes_last_part = False
        self.failure = self._background.failure

    def hear(self, message: protocol.DiskCall, leader: LeaderConnection, task_spec: TaskSpec) -> None:
        """Answer a call in the background, and learn from it how far the leader's clock is from ours."""
        self._leader = leader
        offset = time.time() - message["now"]  # too large by the message's delay, so the smallest is the best
        if message["payload"]["call"] == "restore":
            self._clock_offset = offset
            if self._node and self._fetching not in (None, message["payload"]["cut"]):
                self._node.roots.cancel_restore()
        else:
            self._clock_offset = min(offset, self._clock_offset)
        if self._node:
            self._node.clock_offset = self._clock_offset
        self._background.start(self._answer(message, leader, task_spec))

    def owes_last_part_to(self, leader: LeaderConnection) -> bool:
        return self.owes_last_part and self._leader is leader

    async def fetch(self, task_spec: TaskSpec, cut: str) -> None:
        """Make a spare's folders hold a cut. A later attempt has begun, so nothing is left to store of an earlier."""
        async with self._calling:
            await self._stop_following()
            self._is_open = False
            self.owes_last_part = False
            self._fetching = cut
            try:
                node = await self._open_node(task_spec, _SPARE)
                await asyncio.to_thread(node.fetch, cut)
            finally:
                self._fetching = None

    async def note_stop(self) -> None:
        """See which files are open, before ranks that have lost their leader are signalled."""
        if self._node and self.owes_last_part:
            await first_of(asyncio.to_thread(self._node.note_stop), asyncio.sleep(1))

    def status(self, of_task: protocol.MemberStatus) -> protocol.MemberStatus:
        """Return the task's status for a heartbeat, with the disk's work added."""
        if not self._is_open or not self._task_spec:
            return of_task
        is_relayed = self._task_spec["store"] == RELAY
        return {
            **of_task,
            "progress": of_task.get("progress", 0) + self._cuts,
            "busy": of_task.get("busy", False) or self._uploads > 0,
            "blocked": of_task.get("blocked", False) or (is_relayed and self._uploads > 0),
        }

    async def _answer(self, call: protocol.DiskCall, leader: LeaderConnection, task_spec: TaskSpec) -> None:
        request = call["payload"]
        response: protocol.DiskResponse
        try:
            if request["call"] in ("note_stop", "at_risk"):  # these must not wait for an upload
                response = await self._call(request, task_spec)
            elif request["call"] == "finish" and self._fetching:
                response = {"reply": "ok"}
            else:
                async with self._calling:
                    response = await self._call(request, task_spec)
        except Changed as changed:
            response = {"reply": "changed", "name": changed.name}
        except (StoreError, OSError) as error:
            response = error_reply(error)
        leader.send({"op": "disk_reply", "id": call["id"], "payload": response})
        match response["reply"]:
            case "looked" | "pinned":
                self._reported = response["status"]
            case "finished":
                await leader.drain()
                self.owes_last_part = False
                self._changes.notify()

    async def _call(self, request: protocol.DiskRequest, task_spec: TaskSpec) -> protocol.DiskResponse:
        node = self._node
        if request["call"] == "restore":
            return await self._restore(request, task_spec)
        if request["call"] == "finish":
            return await self._finish(request, task_spec)
        if request["call"] == "at_risk":
            self._mark_unstored()
            return {"reply": "ok"}
        assert node
        match request["call"]:
            case "look":
                return {"reply": "looked", "status": await asyncio.to_thread(node.look)}
            case "pin":
                status, is_pinned = await asyncio.to_thread(node.pin, request["saved_at"])
                return {"reply": "pinned", "status": status, "is_pinned": is_pinned}
            case "upload":
                with self._uploading():
                    return {"reply": "uploaded", "part": await asyncio.to_thread(node.upload)}
            case "commit":
                return await self._commit(node, request)
            case "note_stop":
                return {"reply": "stop_noted", "is_ready": await asyncio.to_thread(node.note_stop, request["may_wait"])}
            case "has":
                return {"reply": "found", "found": [node.has(path) for path in request["paths"]]}
            case _:
                return protocol.unknown_call(request)

    async def _open_node(self, task_spec: TaskSpec, number: int) -> Node:
        records = await self._services.store.records(task_spec)
        await self._services.provide_code(task_spec, records)
        if not self._node or not self._is_same_run(task_spec):
            if self._node:
                await asyncio.to_thread(self._node.leave)
            cwd = self._services.code.working_folder(task_spec["program"])
            place = Place(number, self._shared, cwd or os.getcwd(), POD_CODE if task_spec["program"]["code"] else None)
            self._node = await asyncio.to_thread(Node, task_spec["work"]["durable"], place, records, self._pids)
            self._task_spec = task_spec
        elif self._generation != self._services.code.generation:
            await asyncio.to_thread(self._node.note_given, self._services.code.updated_paths())
        self._generation = self._services.code.generation
        return self._node

    async def _restore(self, message: protocol.RestoreRequest, task_spec: TaskSpec) -> protocol.DiskRestored:
        await self._stop_following()
        node = await self._open_node(task_spec, message["node"])
        await asyncio.to_thread(node.become, message["node"], message["nodes"])
        node.clock_offset = self._clock_offset
        with self._uploading():
            fetched, notices = await asyncio.to_thread(
                node.restore, message["attempt"], message["cut"], message["last_seen"]
            )
        self._is_open = True
        self.owes_last_part = True
        self._ending = _UNKNOWN
        self._reported = None
        self._following = [self._background.start(self._keep_looking(node))]
        if node.others:
            self._following.append(self._background.start(self._keep_others(node.others)))
        on_claims = sorted(node.roots.on_claims)
        return {
            "reply": "restored",
            "variables": node.roots.variables,
            "fetched": fetched,
            "notices": notices,
            "on_claims": on_claims,
            "unfollowed": node.roots.unfollowed,
        }

    async def _commit(self, node: Node, message: protocol.CommitRequest) -> protocol.DiskLooked:
        status = await asyncio.to_thread(node.commit, message["cut"], message["deleted"], message["dropped"])
        self._cuts += 1
        if message["is_last"]:
            self._is_open = False
        if message["is_last"] or not status["unsafe_since"]:
            Path(self._shared, UNSTORED).unlink(missing_ok=True)
        return {"reply": "looked", "status": status}

    async def _finish(
        self, message: protocol.FinishRequest, task_spec: TaskSpec
    ) -> protocol.DiskFinished | protocol.Ok:
        """Store the disk's part of the last cut, if it has one.

        A leader also asks before an attempt, in case the one before it could not. It then knows no `ending`.
        """
        node = self._node
        if not node or not self._is_open or not self._is_same_run(task_spec):
            return {"reply": "ok"}
        await self._stop_following()
        if message["ending"]:
            self._ending = Ending(*message["ending"])
        self._mark_unstored()
        with self._uploading():
            last_part = await asyncio.to_thread(node.finish, self._ending)
            if node.others:
                await self._try_keeping_others(node.others, is_last=True)
        return {"reply": "finished", "last_part": last_part}

    async def _keep_looking(self, node: Node) -> None:
        """Tell the leader whenever the disk's status changes."""
        loop = asyncio.get_running_loop()
        watcher = node.watcher
        assert watcher
        has_events = asyncio.Event()

        def on_event() -> None:
            watcher.read()
            has_events.set()

        if watcher.descriptor >= 0:
            loop.add_reader(watcher.descriptor, on_event)
        try:
            while True:
                has_events.clear()
                status = await asyncio.to_thread(node.look)
                if status != self._reported and self._leader:
                    self._leader.send({"op": "disk_status", "status": status})
                    self._reported = status
                await asyncio.sleep(max(2 * status["seconds"], 0.02))
                pause = max(status["seconds"] / _SHARE_OF_A_CORE, _LOOK_SECONDS)
                await first_of(has_events.wait(), asyncio.sleep(pause, True))
        finally:
            if watcher.descriptor >= 0:
                loop.remove_reader(watcher.descriptor)

    async def _keep_others(self, others: Others) -> None:
        """Store what the script writes outside its durable folders, until cancelled."""
        pause = _OTHERS_SECONDS
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            await asyncio.shield(self._background.start(self._try_keeping_others(others, is_last=False)))
            pause = min(max(_OTHERS_SECONDS, (time.monotonic() - began) / _SHARE_OF_A_CORE), 60)

    async def _try_keeping_others(self, others: Others, is_last: bool) -> None:
        try:
            await self._keep_others_once(others, is_last)
        except Changed as changed:
            debug.log("%s changed during its upload, and is left for the next round", changed.name)
        except (StoreError, OSError) as error:
            if is_last and isinstance(error, StoreError):
                raise  # the leader keeps the pod, and tries again
            if self._leader:
                text = f"What the script writes in its working folder is not stored: {error}"
                self._leader.send({"op": "disk_notice", "text": text})

    async def _keep_others_once(self, others: Others, is_last: bool) -> None:
        async with self._keeping_others:
            size, largest = await asyncio.to_thread(others.measure)
            allowance = 0
            if largest:
                request = protocol.AllowanceRequest(call="allowance", agent=self._config.id, size=size, largest=largest)
                allowance = (await self._services.rpc.call(request))["size"]
            too_large = await asyncio.to_thread(others.keep, allowance, self._ending if is_last else None)
            if too_large and self._leader:
                self._leader.send({"op": "disk_too_large", "name": too_large[-1]})

    async def _stop_following(self) -> None:
        await cancel(self._following)
        self._following = []

    def _mark_unstored(self) -> None:
        """Mark the folders as not stored, so that a local run leaves its checkpoint folder behind."""
        with ignoring(OSError):
            Path(self._shared, UNSTORED).touch()

    @contextlib.contextmanager
    def _uploading(self) -> Iterator[None]:
        self._uploads += 1
        try:
            yield
        finally:
            self._uploads -= 1

    def _is_same_run(self, task_spec: TaskSpec) -> bool:
        return self._task_spec is not None and self._task_spec["run"] == task_spec["run"]

    def _pids(self) -> set[int]:
        """Return the processes that may write to this disk.

        They all descend from the process that started its agents, or from a pod's only agent.
        """
        is_alone = self._config.host.is_isolated and self._task_spec and self._task_spec["nproc"] == 1
        return proctree.descendants(os.getpid() if is_alone else os.getppid())
