"""Serves Kubeflow Trainer's progress protocol to one rank, on loopback. Hugging Face's `Trainer` speaks it unasked.

A client posts its whole state every few seconds, with a bearer token. Each report repeats the values that were logged
last, however long ago, so a value becomes a point only when it changes.
"""

import asyncio
import collections
import contextlib
import hmac
import json
import math
import socket
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from gangflow.core.debug import ignoring
from gangflow.gang.metrics.batch import Batch, Writer, is_step, number
from gangflow.gang.metrics.rank import URL_PATH

_LARGEST_BODY = 64 << 10
_REQUEST_SECONDS = 10.0
_WRITER = Writer("trainer", "trainer")


class Reports:
    """Turns one client's reports into points."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}  # of the last report, as text, since NaN equals nothing
        self._steps: collections.deque[tuple[float, float]] = collections.deque(maxlen=2)  # each with its time
        self._total: float | None = None

    def add(self, batch: Batch, status: dict[str, Any], now: float) -> None:
        """Add a `trainerStatus`. One of another shape raises KeyError, TypeError or AttributeError."""
        given = {str(each["name"]): number(each["value"]) for each in status.get("metrics") or ()}
        values = {name: value for name, value in given.items() if value is not None}
        percentage = number(status.get("progressPercentage"))
        seconds_left = number(status.get("estimatedRemainingSeconds"))
        total = values.pop("total_steps", None)
        step = values.pop("current_step", None)
        if total is not None:
            batch.set_total(total)
            self._total = batch.total_steps
        if step is None and percentage == 100 and self._may_have_reached_total(now):
            step = self._total
        if step is not None and is_step(step):
            self._steps.append((step, now))
            batch.step = (step, now)
        if is_step(seconds_left):
            batch.seconds_left = seconds_left
        if values.get("loss") == 0 and math.isnan(values.get("grad_norm", 0)):
            values["loss"] = math.nan  # which `Trainer` leaves out of its average, by `logging_nan_inf_filter`
        for name, value in values.items():
            if self._values.get(name) != repr(value):
                batch.add(_WRITER, name, self._steps[-1][0] if self._steps else math.nan, now, value)
        self._values = {name: repr(value) for name, value in values.items()}

    def _may_have_reached_total(self, now: float) -> bool:
        """Whether the pace allows it. The last report names no step, and says 100% after an early stop too."""
        if not self._total or not self._steps:
            return False
        step, moment = self._steps[-1]
        if len(self._steps) == 1:
            return step >= self._total / 2
        earlier_step, earlier_moment = self._steps[0]
        rate = (step - earlier_step) / max(moment - earlier_moment, 0.001)
        return step + 1.5 * rate * min(now - moment, moment - earlier_moment) + 1 >= self._total


async def serve(
    listener: socket.socket, token: str, new_batch: Callable[[], Batch], send: Callable[[Batch], None]
) -> asyncio.AbstractServer:
    """Answer the requests that come to the socket, until the returned server is closed. The socket stays open."""
    reports = Reports()

    async def answer(reader: asyncio.StreamReader) -> HTTPStatus:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
        fields = (line.partition(":") for line in lines)
        headers = {name.lower(): value.strip() for name, _, value in fields}
        length = headers.get("content-length", "0")
        if not length.isdecimal() or len(length) > 9 or int(length) > _LARGEST_BODY:
            return HTTPStatus.UNPROCESSABLE_ENTITY
        body = await reader.readexactly(int(length))
        if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
            return HTTPStatus.FORBIDDEN
        if first.split()[:2] != ["POST", URL_PATH]:
            return HTTPStatus.NOT_FOUND
        batch = new_batch()
        try:
            reports.add(batch, json.loads(body)["trainerStatus"], time.time())
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return HTTPStatus.UNPROCESSABLE_ENTITY
        send(batch)
        return HTTPStatus.OK

    async def on_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), ignoring(OSError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError):
            status = await asyncio.wait_for(answer(reader), _REQUEST_SECONDS)
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            writer.write(head.encode())

    return await asyncio.start_server(on_client, sock=listener.dup())
