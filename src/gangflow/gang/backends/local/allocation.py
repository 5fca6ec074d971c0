"""The local agents of one gang. One that dies is replaced, as a Job would replace its pod."""

import asyncio
import contextlib
import math
import os
import signal
from collections.abc import Awaitable, Callable

from gangflow.core import debug
from gangflow.core.aio import Background
from gangflow.core.causes import Cause
from gangflow.core.wire import error_reply
from gangflow.gang.agent import proctree
from gangflow.gang.agent.config import AgentConfig, Host
from gangflow.gang.backends.base import AllocationFailed, Down, Listener, OpenChannel, Up
from gangflow.gang.backends.local import control
from gangflow.gang.backends.local.spawner import AgentSpawner, Kind
from gangflow.gang.connection import ControlConnection
from gangflow.gang.forkserver.client import Child
from gangflow.gang.protocol import BackendRequest, BackendResponse


class LocalAllocation:
    """An `Allocation` of processes, which start as soon as it is made."""

    meeting_timeout = math.inf
    channel: OpenChannel | None = None

    def __init__(
        self, spawner: AgentSpawner, kinds: list[Kind], heartbeat_timeout: float, host: Host, is_flexible: bool
    ) -> None:
        """`kinds` has one for each slot."""
        self.is_code_shipped = host.is_code_shipped
        self._spawner = spawner
        self._kinds = kinds
        token = os.urandom(16).hex()
        self._config = AgentConfig("", 0, len(kinds), "", token, heartbeat_timeout, host, is_flexible=is_flexible)
        self._agents: dict[int, tuple[Up, Child]] = {}  # by slot
        self._silent: set[str] = set()  # agents that were killed because their heartbeat stopped
        self._listener: Listener = lambda event: None
        self._on_release: Callable[[bool], Awaitable[None]]
        self._background = Background()
        for slot in range(len(kinds)):
            self._background.start(self._keep_filled(slot))

    def assign(self, listener: Listener, on_release: Callable[[bool], Awaitable[None]]) -> None:
        """Give the agents to a task, whose listener first hears of those that are up."""
        self._listener = listener
        self._on_release = on_release
        for up, _ in self._agents.values():
            listener(up)

    def connect(self, agent: str) -> contextlib.AbstractAsyncContextManager[ControlConnection]:
        return control.connect(f"{self._spawner.folder}/{agent}")

    async def seems_lost(self, agent: str) -> bool:
        return True  # there is no network to blame

    async def replace(self, agent: str) -> None:
        self._silent.add(agent)
        _kill([child for up, child in self._agents.values() if up.id == agent])

    def leave(self, agent: str, is_bad: bool) -> None:
        """Do nothing: there is no other node, and so no leader asks for one."""

    def return_to(self, node: str) -> None:
        pass

    async def answer(self, request: BackendRequest) -> BackendResponse:
        if request["call"] == "secret":
            from gangflow.gang.backends.local import secrets  # which loads the Kubernetes client

            return await secrets.read(request["name"])
        return error_reply("obstore is not installed. Run `pip install obstore`.")

    async def failure(self) -> None:
        await self._background.failure()

    async def release(self, reusable: bool) -> None:
        self._listener = lambda event: None
        await self._on_release(reusable)

    async def kill(self) -> None:
        """Kill the agents. The fork server of each then kills what is left of its task."""
        _kill([child for _, child in self._agents.values()])
        await self._background.close()
        if self.channel:
            await self.channel.close()

    async def _keep_filled(self, slot: int) -> None:
        while True:
            try:
                agent = self._spawner.start(self._config._replace(slot=slot), self._kinds[slot])
            except OSError as error:
                why = f"its agent could not be started ({error}). Lower --max-workers, or raise `ulimit -n`"
                self._listener(AllocationFailed({"kind": "agent_lost", "rank": slot, "message": why}))
                return
            up = Up(slot, agent.id, "127.0.0.1", agent.port, {})
            self._agents[slot] = up, agent.child
            self._listener(up)
            ended = await agent.child.wait()
            del self._agents[slot]
            if not ended:
                self._spawner.discard(agent.fork_server)
            cause = self._cause(slot, agent.id, ended.code if ended else -signal.SIGKILL)
            debug.log("agent %s in slot %d is replaced: %s", agent.id, slot, cause["message"])
            self._listener(Down(slot, agent.id, cause, gone=True))
            await asyncio.sleep(0)

    def _cause(self, slot: int, agent: str, code: int) -> Cause:
        cause: Cause
        if agent in self._silent:
            cause = {"kind": "node_lost", "message": "its heartbeat stopped"}
        elif code < 0:
            cause = {"kind": "agent_lost", "message": f"its agent was killed by {signal.Signals(-code).name}"}
        else:
            cause = {"kind": "agent_lost", "message": f"its agent ended with code {code}"}
        return {**cause, "rank": slot, "node": self._config.host.node}


def _kill(children: list[Child]) -> None:
    proctree.send(signal.SIGKILL, [child.pid for child in children if child.pid])
