"""Typed two-way streams of messages, with heartbeats, a handshake between agents, and remote calls over them."""

import asyncio
import hmac
import itertools
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Generic, TypeVar, overload

from gangflow.core import debug, wire
from gangflow.core.debug import ignoring
from gangflow.gang import protocol
from gangflow.store.relay import StoreRequest, StoreResponse

BEAT_SECONDS = 1.0
BUFFER = 1 << 20
_HANDSHAKE_SECONDS = 5.0
_READ = 120 << 10  # at asyncio's 256 KiB, malloc maps and unmaps memory for every message

Sent = TypeVar("Sent", bound=Mapping[str, object])
Received = TypeVar("Received", bound=Mapping[str, object])


def expect_reset(writer: asyncio.StreamWriter) -> None:
    """Keep asyncio from logging a reset as never retrieved, which it may do by the order of garbage collection."""

    def retrieve(closed: "asyncio.Future[None]") -> None:
        if not closed.cancelled():
            closed.exception()

    writer._protocol._closed.add_done_callback(retrieve)  # type: ignore[attr-defined]


def heartbeat() -> protocol.Heartbeat:
    return {"op": "heartbeat"}


class Connection(Generic[Sent, Received]):
    """One end of a stream, typed by the messages that it sends and receives. `peer` is for the debug log."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str = "an agent") -> None:
        self.peer = peer
        self.fell_silent = False
        self._reader = reader
        self._writer = writer
        self._missed_beats = 0
        writer.transport.max_size = _READ  # type: ignore[attr-defined]
        expect_reset(writer)

    @classmethod
    async def over(cls, sock: socket.socket, peer: str) -> "Connection[Sent, Received]":
        reader, writer = await asyncio.open_connection(sock=sock, limit=BUFFER)
        return cls(reader, writer, peer)

    def switch_to(self, peer: str) -> "Connection[Any, Any]":
        """Return this connection for the caller to type anew, once its first message has said what it is for."""
        self.peer = peer
        return self

    def send(self, message: Sent) -> None:
        """Queue a message. This never blocks or fails: the reading side finds out that a connection has ended."""
        protocol.log("sent to", self.peer, message)
        head, body = wire.encode_parts(message)
        if len(body) > _READ:
            self._write(head)
            self._write(memoryview(body))
        else:
            self._write(head + body)

    async def drain(self) -> None:
        with ignoring(OSError):
            await self._writer.drain()

    async def receive(self) -> Received | None:
        """Return the next message, or None once the connection has ended."""
        try:
            text_size, body_size = wire.HEADER.unpack(await self._read(wire.HEADER.size))
            text = await self._read(text_size)
            message: Received = wire.decode(text, await self._read(body_size))
        except (OSError, EOFError, ValueError) as error:
            debug.log("the connection to %s has ended (%s)", self.peer, type(error).__name__)
            return None
        protocol.log("received from", self.peer, message)
        return message

    async def __aiter__(self) -> AsyncIterator[Received]:
        while True:
            message = await self.receive()
            if message is None:
                return
            yield message

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def keep_alive(self, timeout: float | None, make_heartbeat: Callable[[], Sent]) -> None:
        """Send heartbeats until the peer has been silent for too long, then end the connection.

        Beats are counted, not seconds, so a process that was frozen itself does not blame its peer.
        """
        while timeout is None or self._missed_beats * BEAT_SECONDS <= timeout:
            await asyncio.sleep(BEAT_SECONDS)
            self.send(make_heartbeat())
            self._missed_beats += 1
        debug.log("%s has been silent for over %g s", self.peer, timeout)
        self.fell_silent = True
        self.abort()

    async def authenticate(self, token: str, calling: bool) -> bool:
        """Have each side prove that it knows the token, without sending it. Nothing is parsed before that."""

        async def exchange() -> bool:
            ours = os.urandom(16)
            self._writer.write(ours)
            theirs = await self._read(16)
            self._writer.write(hmac.digest(token.encode(), bytes([calling]) + theirs + ours, "sha256"))
            expected = hmac.digest(token.encode(), bytes([not calling]) + ours + theirs, "sha256")
            return hmac.compare_digest(await self._read(32), expected)

        with ignoring(OSError, EOFError, asyncio.TimeoutError):
            if await asyncio.wait_for(exchange(), _HANDSHAKE_SECONDS):
                return True
        debug.log("%s has not proved that it knows the gang's token", self.peer)
        self.abort()
        return False

    def _write(self, data: bytes | memoryview) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def _read(self, size: int) -> bytearray:
        whole = bytearray()
        while len(whole) < size:  # in pieces, so that a large message on a slow network counts as a sign of life
            part = await self._reader.read(min(size - len(whole), _READ))
            if not part:
                raise EOFError
            whole += part
            self._missed_beats = 0
        return whole


class InnerConnection(Connection[Sent, Received]):
    """One end of the connection between a leader and the member in its own process. Nothing is encoded."""

    def __init__(self, other: "InnerConnection[Received, Sent] | None" = None) -> None:
        self.peer = "the leader" if other else "its own member"
        self.fell_silent = False
        self._inbox: asyncio.Queue[Received | None] = asyncio.Queue()
        self._missed_beats = 0
        self._is_open = True
        self.other: InnerConnection[Received, Sent] = other or InnerConnection(self)

    def send(self, message: Sent) -> None:
        if self._is_open:
            protocol.log("sent to", self.peer, message)  # once is enough, as both ends have the same log
            self.other._inbox.put_nowait(message)

    async def drain(self) -> None:
        while self._is_open and not self.other._inbox.empty():
            await asyncio.sleep(0)

    async def receive(self) -> Received | None:
        if not self._is_open and self._inbox.empty():
            return None
        return await self._inbox.get()

    def close(self) -> None:
        for end in (self, self.other):
            end._is_open = False
            end._inbox.put_nowait(None)

    def abort(self) -> None:
        self.close()


# Each is named for who is at the other end.
ChannelToLeader = Connection[protocol.LauncherToLeader, protocol.LeaderToLauncher]
ChannelToLauncher = Connection[protocol.LeaderToLauncher, protocol.LauncherToLeader]
MemberConnection = Connection[protocol.LeaderToMember, protocol.MemberToLeader]
LeaderConnection = Connection[protocol.MemberToLeader, protocol.LeaderToMember]
TaskConnection = Connection[protocol.AgentToTask, protocol.TaskToAgent]
WatcherConnection = Connection[protocol.Stops | protocol.Heartbeat, protocol.Heartbeat]
WatchConnection = Connection[protocol.WatchStops | protocol.Heartbeat, protocol.Stops | protocol.Heartbeat]
StoppedConnection = Connection[protocol.Prompt, protocol.Stopped | protocol.Resumed]
_Typed = protocol.Keys | protocol.Resize | protocol.Heartbeat
_Shown = protocol.Screen | protocol.Detached | protocol.Heartbeat
TerminalConnection = Connection[_Shown, _Typed]
PromptConnection = Connection[protocol.Attach | _Typed, _Shown]
ControlConnection = Connection[protocol.ControlRequest, protocol.ControlReply]  # an agent's control socket
ClientConnection = Connection[protocol.ControlReply, protocol.ControlRequest]  # whoever has opened that socket


async def dial(host: str, port: int, token: str, peer: str) -> Connection[Any, Any] | None:
    """Connect to another agent of the gang. Returns None if none answers there."""
    try:
        opening = asyncio.open_connection(host, port, limit=BUFFER)
        reader, writer = await asyncio.wait_for(opening, _HANDSHAKE_SECONDS)
    except (OSError, asyncio.TimeoutError):
        return None  # not logged, as callers try many times a second
    connection: Connection[Any, Any] = Connection(reader, writer, peer)
    if await connection.authenticate(token, calling=True):
        return connection
    return None


class RpcClient:
    """Makes remote calls. A call outlasts a connection, and is sent again on the next."""

    def __init__(self) -> None:
        self._pending: dict[str, tuple[protocol.Call, asyncio.Future[protocol.Response]]] = {}
        self._ids = (f"{os.urandom(4).hex()}-{number}" for number in itertools.count())
        self._connection: LeaderConnection | ChannelToLauncher | None = None

    def use(self, connection: LeaderConnection | ChannelToLauncher | None) -> None:
        """Send the pending calls, and all later ones, on this connection. With None they wait."""
        self._connection = connection
        if connection:
            for call, _ in self._pending.values():
                connection.send(call)

    @overload
    async def call(self, request: StoreRequest) -> StoreResponse: ...
    @overload
    async def call(self, request: protocol.SecretRequest) -> protocol.SecretValues | wire.ErrorReply: ...
    @overload
    async def call(self, request: protocol.PackagesRequest) -> protocol.PackagesReady | wire.ErrorReply: ...
    @overload
    async def call(self, request: protocol.CodeRequest) -> protocol.CodeChanges | wire.ErrorReply: ...
    @overload
    async def call(self, request: protocol.ObstoreRequest) -> protocol.ObstoreBundle | wire.ErrorReply: ...
    @overload
    async def call(self, request: protocol.AllowanceRequest) -> protocol.Allowance: ...
    @overload
    async def call(self, request: protocol.ReplaceRequest | protocol.RetireRequest) -> protocol.Ok: ...
    @overload
    async def call(self, request: protocol.LeaveRequest | protocol.ReturnRequest) -> protocol.Ok: ...
    async def call(self, request: protocol.Request) -> protocol.Response:
        """Send a request, and wait for its response however long that takes."""
        return await self.forward(request)

    async def forward(self, request: protocol.Request) -> protocol.Response:
        """Make a call of any kind for someone else, who knows the type of its response."""
        call: protocol.Call = {"op": "call", "id": next(self._ids), "payload": request}
        response: asyncio.Future[protocol.Response] = asyncio.get_running_loop().create_future()
        self._pending[call["id"]] = (call, response)
        try:
            if self._connection:
                self._connection.send(call)
            return await response
        finally:
            del self._pending[call["id"]]

    def on_reply(self, reply: protocol.Reply) -> None:
        """Complete the call that this answers, unless it was cancelled or has been answered already."""
        if reply["id"] in self._pending:
            _, response = self._pending[reply["id"]]
            if not response.done():
                response.set_result(reply["payload"])
