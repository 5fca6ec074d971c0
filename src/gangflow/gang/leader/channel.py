"""The leader's end of its channel to the launcher.

In a pod the channel is the API server's exec stream, which works on private clusters too, where pod proxying is
firewalled. Such streams get cut, so events are spooled until they are acknowledged, and none is lost or doubled.
"""

import json
import sys
import time
from collections.abc import Callable

from gangflow.core import debug
from gangflow.core.aio import Changes, first_of
from gangflow.core.events import Event, gap
from gangflow.gang import protocol
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.agent.debug_lines import DebugForwarder
from gangflow.gang.agent.spool import Spool
from gangflow.gang.connection import ChannelToLauncher, RpcClient

_BATCH = 256 << 10
_RESIGNING_SECONDS = 1.0
_TOO_FAST = "they came too fast to show; the stored log has them"

# What the channel does not handle by itself.
LauncherCommand = protocol.Assign | protocol.MemberUp | protocol.MemberDown | protocol.Room | protocol.Halt


class Channel:
    """Outlasts each connection to a launcher, with its events, its calls and its debug lines."""

    def __init__(self, config: AgentConfig, changes: Changes) -> None:
        self._config = config
        self._changes = changes
        self._spool = Spool(config.folder)
        self._added = Changes()
        self._dropped: dict[tuple[str, int | None], int] = {}  # lines, by task and rank
        self.connection: ChannelToLauncher | None = None
        self.rpc = RpcClient()
        self.debug_lines = DebugForwarder(config.slot, config.token)

    @property
    def is_open(self) -> bool:
        return self.connection is not None

    def emit(self, event: Event) -> None:
        """Spool an event. Only output is dropped when the spool is full, and a line then says how much."""
        if event["kind"] == "output" and self._spool.is_full:
            source = (event["task"], event["rank"])
            self._dropped[source] = self._dropped.get(source, 0) + len(event["lines"])
        else:
            self._note_gaps()
            self._add(event)

    def notice(self, text: str) -> None:
        self.emit({"kind": "notice", "text": text})

    async def flush(self, timeout: float) -> None:
        """Wait until the launcher has every event, if one is connected."""
        await self._changes.until(lambda: not self.connection or self._spool.start == self._spool.end, timeout)

    async def resign(self) -> None:
        """Tell the launcher that another may lead. A pod that ended at once would take the message with it."""
        if self.connection:
            self.connection.send({"op": "resigned"})
            await self._changes.until(lambda: not self.connection, _RESIGNING_SECONDS)

    async def serve(
        self,
        connection: ChannelToLauncher,
        offset: int,
        on_command: Callable[[LauncherCommand], None],
        make_heartbeat: Callable[[], protocol.LeaderHeartbeat],
    ) -> None:
        """Serve a launcher that has the events up to `offset`, until it is gone or another takes its place."""
        if self.connection:
            debug.log("a new channel takes the place of the open one")
            self.connection.abort()
        connection.send({"op": "welcome", "python": sys.version_info[:2]})
        self._use(connection)
        timeout = self._config.heartbeat_timeout if self._config.outlives_launcher else None
        try:
            await first_of(
                self._listen(connection, on_command),
                self._send_events(connection, offset),
                connection.keep_alive(timeout, make_heartbeat),
            )
        finally:
            if self.connection is connection:
                self._use(None)

    def _use(self, connection: ChannelToLauncher | None) -> None:
        self.connection = connection
        self.debug_lines.use(connection.send if connection else None)
        self.rpc.use(connection)
        self._changes.notify()

    def _note_gaps(self) -> None:
        for (task, rank), count in self._dropped.items():
            self._add({"kind": "output", "task": task, "rank": rank, "lines": [gap(time.time(), count, _TOO_FAST)]})
        self._dropped.clear()

    def _add(self, event: Event) -> None:
        self._spool.add(json.dumps(event).encode() + b"\n")
        self._added.notify()

    async def _listen(self, connection: ChannelToLauncher, on_command: Callable[[LauncherCommand], None]) -> None:
        async for message in connection:
            match message["op"]:
                case "heartbeat":
                    pass
                case "ack":
                    self._spool.release(message["offset"])
                    if not self._spool.is_full:
                        self._note_gaps()
                    self._changes.notify()
                case "reply":
                    self.rpc.on_reply(message)
                case _:
                    on_command(message)

    async def _send_events(self, connection: ChannelToLauncher, offset: int) -> None:
        offset = max(offset, self._spool.start)
        while True:
            await self._added.until(lambda: self._spool.end > offset)  # noqa: B023
            batch = self._spool.read(offset, _BATCH)
            offset += len(batch)
            connection.send({"op": "events", "offset": offset, "body": batch})
            await connection.drain()
