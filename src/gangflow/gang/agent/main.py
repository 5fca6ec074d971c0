"""An agent's process, in a pod or as a fork on a laptop: its sockets, its member, and in one of them the leader.

Each rank has its own agent, also when several share a pod, so that output, stacks and blame need no second code path.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from gangflow.core import debug
from gangflow.core.aio import Background, first_of
from gangflow.gang import protocol
from gangflow.gang.agent import proctree, seeking
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.agent.member import Member
from gangflow.gang.agent.output import Pipes
from gangflow.gang.agent.services import AgentServices
from gangflow.gang.connection import (
    BUFFER,
    ChannelToLauncher,
    ClientConnection,
    Connection,
    InnerConnection,
    LeaderConnection,
)
from gangflow.gang.forkserver.client import ForkServer
from gangflow.gang.leader.leader import Leader

_DNS_AFTER_SECONDS = 5.0  # a look-up that comes too early is remembered as a miss
_SEARCHES_BEFORE_LEADING = 3  # a launcher that is only slow would depose this leader, which costs its pod
_OWN_FILES = 200
_REPLACE_ME = 143  # a Job replaces a pod that fails, and never one that exits with 0


def on_laptop(*descriptors: int, config: list[Any]) -> NoReturn:
    """Run a local agent on the sockets that the launcher has opened: the control socket, and one for the leader."""
    pipes = Pipes()
    fork_server = ForkServer.from_here(pipes.write_ends, shed=[*descriptors, *pipes.read_ends])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    live(AgentConfig.from_json(config), pipes, fork_server, *sockets)


def live(
    config: AgentConfig,
    pipes: Pipes,
    fork_server: ForkServer,
    control_socket: socket.socket,
    listener: socket.socket | None = None,
    *,
    on_done: Callable[[], None] = lambda: None,
) -> NoReturn:
    """Run an agent, and end the process with it. Other agents call on `listener`. `on_done` precedes exit code 0."""

    async def until_done() -> NoReturn:
        code = 1
        try:
            code = await Agent(config, AgentServices(config, pipes, fork_server)).run(control_socket, listener)
            if code == 0:
                on_done()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(code)  # a thread may still be waiting for the store

    proctree.adopt_orphans()
    asyncio.run(until_done())


class Agent:
    """Hands each connection that comes in to the member, the leader or the task."""

    def __init__(self, config: AgentConfig, services: AgentServices) -> None:
        self._config = config
        self._services = services
        self._member = Member(config, services)
        self._leader = Leader(config, services) if config.slot == 0 and not config.is_flexible else None
        self._deposed = asyncio.Event()
        self._background = Background()

    async def run(self, control_socket: socket.socket, listener: socket.socket | None) -> int:
        """Serve until this agent should end, and return its exit code."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminate)
        servers = [await asyncio.start_unix_server(self._on_client, sock=control_socket, limit=BUFFER)]
        if listener:
            servers.append(await asyncio.start_server(self._on_agent, sock=listener, limit=BUFFER))
        is_done = await first_of(self._work(), self._background.failure())
        for server in servers:
            server.close()
        return 0 if is_done else _REPLACE_ME

    def _terminate(self) -> None:
        debug.log("this agent has got SIGTERM")
        self._member.terminate()
        if self._leader:
            self._leader.terminate()

    async def _work(self) -> bool:
        """Serve leaders, or be one. Returns True if no replacement for this agent is wanted."""
        is_done = False if self._leader else await self._follow()
        if self._leader:
            return await first_of(self._lead(self._leader), self._until_deposed())
        return is_done

    async def _lead(self, leader: Leader) -> bool:
        """Lead the gang, with this agent's own member in it."""
        proctree.allow_open_files(2 * self._config.size + _OWN_FILES)  # each member's connection, and its port
        await self._member.leave()
        inner: InnerConnection[protocol.LeaderToMember, protocol.MemberToLeader] = InnerConnection()
        self._background.start(leader.membership.serve(inner))
        self._background.start(self._member.serve(inner.other, None))
        return await leader.lead()

    async def _until_deposed(self) -> bool:
        await self._deposed.wait()
        return False

    def _become_leader(self) -> None:
        debug.log("this agent becomes the leader")
        self._member.stop_debug_lines()
        self._leader = Leader(self._config, self._services)
        self._member.changes.notify()

    async def _follow(self) -> bool:
        """Serve one leader after another, until this agent ends or leads."""
        member = self._member
        patience = None
        if self._config.outlives_launcher:
            patience = max(self._config.patience, self._config.start_timeout)
            self._background.start(self._seek_leader())

        def may_end() -> bool:
            return bool(self._leader) or member.is_dismissed or (member.is_terminating and not member.is_working)

        while await member.changes.until(lambda: member.leader or may_end(), patience) and not may_end():
            await member.changes.until(lambda: not member.leader or may_end())
        if member.leader and not self._leader:
            await member.leader.drain()
        return member.is_dismissed or not member.is_terminating

    async def _seek_leader(self) -> None:
        """Find the leader by DNS whenever it does not call, which it can only if a launcher tells it where to."""
        member = self._member
        searches = 0  # since it last had a leader
        while not self._leader:
            if member.leader:
                searches = 0
            await member.changes.until(lambda: not member.leader)
            await asyncio.sleep(_DNS_AFTER_SECONDS)
            if member.leader or self._leader:
                continue
            found = await seeking.seek(self._config)
            searches += 1
            if isinstance(found, seeking.Found):
                searches = 0
                await self._join(*found)
            elif searches >= _SEARCHES_BEFORE_LEADING and self._is_left_to_lead(found):
                self._become_leader()

    def _is_left_to_lead(self, hints: list[protocol.LeaderHint]) -> bool:
        """Return whether to lead with no launcher's word. Only slot 0 does, and only if a peer answers it."""
        member = self._member
        if self._config.slot or not hints or self._leader or member.leader or member.is_terminating:
            return False
        return member.has_lost_leader or any(hint["has_lost_leader"] for hint in hints)

    def _on_agent(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._background.start(self._serve_agent(Connection(reader, writer)))

    async def _serve_agent(self, connection: Connection[Any, Any]) -> None:
        """Serve a leader that calls, or an agent that looks for one."""
        member = self._member
        with contextlib.closing(connection):
            if not await connection.authenticate(self._config.token, calling=False):
                return
            first: protocol.Lead | protocol.Seek | None = await connection.receive()
            if not first:
                return
            if first["op"] == "lead":
                await self._join(connection.switch_to("the leader"), first)
            elif self._leader:
                await self._leader.membership.serve(connection)
            else:
                connection.send(seeking.hint(member.lead, member.has_lost_leader))
                await connection.drain()

    async def _join(self, leader: LeaderConnection, lead: protocol.Lead) -> None:
        """Serve that leader, unless this agent has or is one whose term is no earlier."""
        member = self._member
        with contextlib.closing(leader):
            if self._leader and lead["term"] > self._leader.membership.term:
                debug.log("this leader ends, as the agent %s was appointed after it", lead["agent"])
                self._deposed.set()
            if member.is_terminating:
                return
            if member.lead and member.lead["agent"] != lead["agent"] and lead["term"] > member.lead["term"]:
                await member.leave()
            if not member.leader and not self._leader:
                await member.serve(leader, lead)

    async def _serve_launcher(self, launcher: ChannelToLauncher, hello: protocol.LauncherHello) -> None:
        """Lead for this launcher, or name the agent that does."""
        member = self._member
        if self._config.is_flexible and not self._leader and not member.is_terminating:
            if member.lead and member.lead["agent"] != hello["deposed"]:
                launcher.send({"op": "led_by", "agent": member.lead["agent"]})
                await launcher.drain()
                return
            self._become_leader()
        if self._leader:
            await self._leader.serve_launcher(launcher, hello)

    def _on_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._background.start(self._serve_client(Connection(reader, writer, "the control socket")))

    async def _serve_client(self, client: ClientConnection) -> None:
        """Serve a connection to the control socket. Only the agent's own user can open it, so no token is needed."""
        with contextlib.closing(client):
            request = await client.receive()
            if request:
                await self._answer(request, client)

    async def _answer(self, request: protocol.ControlRequest, client: ClientConnection) -> None:
        """Answer a client. One that asks for a leader or a task where there is none gets no answer."""
        process = self._member.process
        match request["op"]:
            case "launcher":
                await self._serve_launcher(client.switch_to("the launcher"), request)
            case "get_stacks":
                if self._leader:
                    client.send({"op": "stacks", "stacks": await self._leader.membership.stacks()})
            case "watch_stops":
                if self._leader:
                    await self._leader.serve_watcher(client.switch_to("a terminal"), request)
            case "stopped":
                if process:
                    await process.stops.serve_process(client.switch_to(f"process {request['pid']}"), request)
            case "attach":
                if process:
                    await process.stops.serve_terminal(client.switch_to("a terminal"), request)
            case "get_task_environment":
                process = self._member.last_process
                if process:
                    environment = {**os.environ, **process.environment}
                    client.send({"op": "task_environment", "environment": environment, "cwd": process.cwd})
            case "call":
                if process:
                    client.send({"op": "reply", "id": "", "payload": await process.answer(request["payload"])})
                    await client.drain()
            case "reenter":
                if process:
                    await process.serve_reentered(client.switch_to(f"process {request['pid']}"), request["pid"])
            case "get_leader_contact":
                client.send({"op": "leader_contact", "has_lost_leader": self._member.has_lost_leader})
            case _:
                protocol.unknown(request)
