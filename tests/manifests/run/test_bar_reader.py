"""The launcher's attachment to containers, which must never hold up their output."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

from gangflow.manifests.pod_failures import Source
from gangflow.manifests.run.cluster import bars


def test_a_launcher_whose_event_loop_is_stuck_lets_go_of_the_containers(monkeypatch):
    monkeypatch.setattr(bars, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(bars, "_STUCK_SECONDS", 0.05)
    ours, theirs = socket.socketpair()
    theirs.settimeout(30)

    async def stall():
        is_attached = asyncio.Event()

        @contextlib.asynccontextmanager
        async def websocket(*_):
            is_attached.set()
            yield SimpleNamespace(get_extra_info=lambda _: ours, receive=asyncio.Event().wait)

        api = SimpleNamespace(namespace="default", client=SimpleNamespace(websocket=websocket))
        source = Source._make(["pod"] * len(Source._fields))
        reader = bars.BarReader(api, SimpleNamespace(end_bars=lambda _: None), lambda: [source])
        reading = asyncio.create_task(reader.run())
        await is_attached.wait()
        received = theirs.recv(1)  # blocks the loop, as a write to a full pipe would
        reading.cancel()
        await asyncio.wait([reading])
        return received

    with ours, theirs:
        assert asyncio.run(stall()) == b""
