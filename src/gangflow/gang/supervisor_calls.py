"""The launcher's answers to a gang's remote calls: the relay, packages, code, secrets, and the leader's requests."""

import asyncio
from collections.abc import Callable

from gangflow.core import debug, wire
from gangflow.core.events import Emit, Event
from gangflow.core.gang import TaskSpec
from gangflow.gang import protocol
from gangflow.gang.backends.base import Allocation
from gangflow.gang.connection import ChannelToLeader
from gangflow.store import relay
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords


class GangCalls:
    """Answers the calls of one task's gang. `on_retire` is given the file whose change makes its pods unfit."""

    def __init__(
        self,
        task_spec: TaskSpec,
        records: RunRecords,
        allocation: Allocation,
        emit: Emit,
        on_retire: Callable[[str], None],
    ) -> None:
        self._task_spec = task_spec
        self._records = records
        self._allocation = allocation
        self._emit = emit
        self._on_retire = on_retire

    async def reply(self, call: protocol.Call, channel: ChannelToLeader) -> None:
        channel.send({"op": "reply", "id": call["id"], "payload": await self._answer(call["payload"])})

    async def _answer(self, request: protocol.Request) -> protocol.Response:
        match request["call"]:
            case "replace":
                await self._allocation.replace(request["agent"])
                return {"reply": "ok"}
            case "leave":
                self._allocation.leave(request["agent"], request["is_bad"])
                return {"reply": "ok"}
            case "return":
                self._allocation.return_to(request["node"])
                return {"reply": "ok"}
            case "retire":
                self._on_retire(request["changed"])
                return {"reply": "ok"}
            case "get" | "exists" | "put" | "create" | "delete" | "keys" | "folders":
                return await asyncio.to_thread(relay.answer, self._records.store, request)
            case "packages":
                return await self._install_packages(request)
            case "code":
                return await self._code_changes(request)
            case "secret" | "obstore_bundle":
                response = await self._allocation.answer(request)
                if response["reply"] == "secret":
                    debug.hide(response["values"].values())
                return response
            case "allowance":
                return wire.error_reply("Only the leader gives allowances.")
            case _:
                return protocol.unknown_call(request)

    async def _install_packages(self, request: protocol.PackagesRequest) -> protocol.PackagesReady | wire.ErrorReply:
        from gangflow.gang.envs import locks  # which most steps need not load
        from gangflow.gang.envs.tools import Target

        wanted = self._task_spec["program"]["packages"]
        if not wanted:
            return wire.error_reply("The task has no packages of its own.")
        loop = asyncio.get_running_loop()

        def emit(event: Event) -> None:
            loop.call_soon_threadsafe(self._emit, event)

        target = Target(wanted, request["platform"], self._allocation.is_code_shipped)
        return await asyncio.to_thread(locks.answer, self._records, target, emit)

    async def _code_changes(self, request: protocol.CodeRequest) -> protocol.CodeChanges:
        from gangflow.gang.agent import workspace  # zipfile is slow to import

        return await asyncio.to_thread(workspace.changes, Blobs(self._records.store), request["code"], request["have"])
