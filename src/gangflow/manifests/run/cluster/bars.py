"""Reads containers' progress bars by attaching to them, since their logs have a bar too late.

A container runtime holds an unfinished line back until it is long: containerd waits for 16 KiB, which takes a slow bar
minutes. An attached client gets each write at once. Only the bar is taken from there, and all lines come from the log.

A runtime also waits for an attached client, so one that stopped reading would in the end block the container's output.
We therefore let go of a container that writes fast, whose log is prompt anyway, and of all before Ctrl-Z takes effect.
A thread cuts the connections when the event loop stands still, as it does behind a pager.
"""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable

from aiohttp import ClientWebSocketResponse, WSMsgType

from gangflow.core import debug
from gangflow.core.aio import cancel
from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError
from gangflow.kube.api import PODS, Api
from gangflow.kube.client import Declined
from gangflow.manifests.pod_failures import Source
from gangflow.manifests.run.logs import PodLogWriter

_PROTOCOLS = ["v5.channel.k8s.io", "v4.channel.k8s.io"]
_STREAMS = {1: "stdout", 2: "stderr"}  # by channel
_MOST_CONTAINERS = 16
_TICK_SECONDS = 1.0
_WINDOW_SECONDS = 10.0
_FAST_BYTES = 40 << 10  # within that time
_STUCK_SECONDS = 5.0
_PAUSE_SECONDS = 30.0  # before a container is attached to again


class BarReader:
    """Stays attached to the first few of the containers that `running` gives, whose Secrets must be hidden by then."""

    def __init__(self, api: Api, log_writer: PodLogWriter, running: Callable[[], Iterable[Source]]) -> None:
        self._api = api
        self._log_writer = log_writer
        self._running = running
        self._readers: dict[Source, asyncio.Task[None]] = {}
        self._is_allowed = True
        self._must_suspend = asyncio.Event()
        self._sockets: set[socket.socket] = set()
        self._ticked = time.monotonic()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        has_ended = threading.Event()
        threading.Thread(target=self._cut_when_stuck, args=[has_ended], daemon=True).start()
        try:
            while self._is_allowed:
                loop.add_signal_handler(signal.SIGTSTP, self._must_suspend.set)
                await self._follow_until_suspended()
                await self._let_go(list(self._readers))
                loop.remove_signal_handler(signal.SIGTSTP)
                if self._must_suspend.is_set():
                    self._must_suspend.clear()
                    os.kill(os.getpid(), signal.SIGTSTP)
        finally:
            has_ended.set()
            await self._let_go(list(self._readers))
            loop.remove_signal_handler(signal.SIGTSTP)

    def _cut_when_stuck(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(_TICK_SECONDS):
            if time.monotonic() > self._ticked + _STUCK_SECONDS:
                for each in self._sockets.copy():
                    with ignoring(OSError):
                        each.shutdown(socket.SHUT_RDWR)

    async def _follow_until_suspended(self) -> None:
        while self._is_allowed and not self._must_suspend.is_set():
            self._ticked = time.monotonic()
            wanted = sorted(self._running(), key=_lowest_index_first)[:_MOST_CONTAINERS]
            await self._let_go([source for source in self._readers if source not in wanted])
            for source in wanted:
                if source not in self._readers:
                    self._readers[source] = asyncio.create_task(self._follow(source))
            with ignoring(asyncio.TimeoutError):
                await asyncio.wait_for(self._must_suspend.wait(), _TICK_SECONDS)

    async def _let_go(self, sources: list[Source]) -> None:
        await cancel([self._readers.pop(source) for source in sources])

    async def _follow(self, source: Source) -> None:
        while True:
            try:
                await self._attach(source)
            except (OSError, GangflowError) as error:
                debug.log("the bars of %s come from its log, after a %s", source.pod, type(error).__name__)
                if isinstance(error, Declined) and error.status == 403:
                    self._is_allowed = False
            finally:
                self._log_writer.end_bars(source)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _attach(self, source: Source) -> None:
        path = PODS.path(self._api.namespace, f"{source.pod}/attach")
        params = {"container": source.container, "stdout": "true", "stderr": "true"}
        async with self._api.client.websocket(path, params, _PROTOCOLS) as stream:
            connection = stream.get_extra_info("socket")
            if not connection:
                return  # it has closed already
            self._sockets.add(connection)
            try:
                await self._read_while_slow(source, stream)
            finally:
                self._sockets.remove(connection)

    async def _read_while_slow(self, source: Source, stream: ClientWebSocketResponse) -> None:
        since = time.monotonic()
        amount = 0
        while amount < _FAST_BYTES:
            message = await stream.receive()
            if message.type is not WSMsgType.BINARY:
                return
            if time.monotonic() > since + _WINDOW_SECONDS:
                since = time.monotonic()
                amount = 0
            amount += len(message.data)
            if len(message.data) > 1 and message.data[0] in _STREAMS:
                self._log_writer.feed_bars(source, _STREAMS[message.data[0]], message.data[1:])


def _lowest_index_first(source: Source) -> list[str]:
    """Return a key by which `job-worker-2` comes before `job-worker-10`, since often only rank 0 draws a bar."""
    return [part.zfill(10) if part.isdecimal() else part for part in source.pod.split("-")]
