"""A member's standard output and error: read in whole lines, sent on live, and stored with the task."""

import asyncio
import collections
import contextlib
import os
import re
import select
import time
from collections.abc import Awaitable, Callable, Iterable

from gangflow.agent.spool import Spool
from gangflow.exception import StoreError
from gangflow.spec.events import Line, overwritten
from gangflow.store import logs
from gangflow.store.runs import RunRecords
from gangflow.waiting import Changes

LONGEST_LINE = 1 << 20  # a longer one is cut into several
_STREAMS = ("stdout", "stderr")
_STORE_EVERY_SECONDS = 1.0
_LAST_LINES = 200  # a native stack trace comes after the message that explains it
_SHORTEST_SECRET = 4  # hiding every `1` would spoil the output, and tell the secret
_PIECE = 4 << 20
_LONGEST_BAR = 500
_UP_AND_DOWN = re.compile(rb"(?:\x1b\[A)+\n+")  # how an inner progress bar comes back to its line


class Pipes:
    """Made once, before the event loop, and inherited by the template and so by every task."""

    def __init__(self) -> None:
        self.read_ends, self.write_ends = zip(os.pipe(), os.pipe(), strict=True)
        for descriptor in self.read_ends:
            os.set_blocking(descriptor, False)


class Output:
    """The output of one attempt."""

    def __init__(
        self, pipes: Pipes, folder: str, send: Callable[[list[Line]], Awaitable[None]], secrets: list[str]
    ) -> None:
        self._hidden: list[bytes] = []
        self.hide(os.environ.get(name, "") for name in secrets)
        self._streams, self._send = dict(zip(pipes.read_ends, _STREAMS, strict=True)), send
        self._partial = dict.fromkeys(pipes.read_ends, b"")
        self._unstored = Spool(folder)
        self._changes = Changes()
        self._ended = self._read_out = False
        self.last_errors: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        self.bytes_read = self._dropped = 0

    def hide(self, secrets: Iterable[str]) -> None:
        lines = (line for secret in secrets for line in os.fsencode(secret).splitlines())
        self._hidden += (line for line in lines if len(line) >= _SHORTEST_SECRET)
        self._hidden.sort(key=len, reverse=True)

    def text_without_secrets(self, text: str) -> str:
        return self._without_secrets(text.encode(errors="replace")).decode(errors="replace")

    def _without_secrets(self, data: bytes) -> bytes:
        for secret in self._hidden:
            data = data.replace(secret, b"***")
        return data

    def bar(self) -> str:
        """An unfinished line that is being redrawn, if there is one."""
        rest = next((rest for rest in reversed(self._partial.values()) if b"\r" in rest), b"")
        for secret in self._hidden:  # of which only the start may have been written so far
            starts = (secret[:length] for length in range(len(secret), 0, -1))
            rest = rest.removesuffix(next(filter(rest.endswith, starts), b""))
        return overwritten(rest.decode(errors="replace"))[:_LONGEST_BAR].strip()

    async def until_bar(self) -> bool:
        return await self._changes.until(lambda: any(b"\r" in rest for rest in self._partial.values()))

    def end(self) -> None:
        """No process is left to write more."""
        self._ended = True
        self._changes.notify()

    async def catch_up(self) -> None:
        """Return when what has been written so far is read, though other processes may write on."""
        for _ in range(100):
            if not select.select(list(self._streams), [], [], 0)[0]:
                return
            await asyncio.sleep(0.001)

    async def follow(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            was_ended, before = self._ended, self.bytes_read
            for descriptor in self._streams:
                await self._take(descriptor, self._read(descriptor))
            if self.bytes_read > before:
                self._changes.notify()
                await asyncio.sleep(0)
            elif was_ended:
                break
            else:
                readable: list[int] = []
                for descriptor in self._streams:
                    loop.add_reader(descriptor, self._wake, readable, descriptor)
                try:
                    await self._changes.until(lambda: readable or self._ended)  # noqa: B023
                finally:
                    for descriptor in self._streams:
                        loop.remove_reader(descriptor)
        for descriptor, rest in self._partial.items():
            is_wiped = b"\r" in rest and not overwritten(rest.decode(errors="replace")).strip()
            await self._take(descriptor, b"\n" if rest and not is_wiped else b"")
        self._read_out = True
        self._changes.notify()

    async def store(self, records: RunRecords, task_id: str, attempt: int) -> None:
        """Keep storing until all is stored. A failure counts only at the end: the next round may succeed."""
        spool = self._unstored
        while True:
            await self._changes.until(lambda: self._read_out or spool.start < spool.end)
            is_last = await self._changes.until(lambda: self._read_out, _STORE_EVERY_SECONDS)
            with contextlib.suppress(*[StoreError] * (not is_last)):
                while spool.start < spool.end:
                    piece, batches = logs.Piece(task_id, attempt, spool.start), spool.read(spool.start, _PIECE)
                    await asyncio.to_thread(logs.write, records, piece, batches)
                    spool.release(piece.offset + len(batches))
                    if len(batches) < _PIECE and not is_last:
                        break
            if is_last:
                return

    def _wake(self, readable: list[int], descriptor: int) -> None:
        readable.append(descriptor)
        self._changes.notify()

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return b""
        self.bytes_read += len(data)
        return data

    async def _take(self, descriptor: int, data: bytes) -> None:
        if not data:
            return
        data = self._without_secrets(self._partial[descriptor] + data)
        *whole, rest = (_UP_AND_DOWN.sub(b"\r", data) if b"\x1b[A" in data else data).split(b"\n")
        rest = rest[max(rest.rstrip(b"\r").rfind(b"\r"), 0) :]
        if len(rest) >= LONGEST_LINE:
            whole, rest = [*whole, rest], b""
        self._partial[descriptor] = rest
        now, stream = time.time(), self._streams[descriptor]
        if lines := [(now, stream, line.decode(errors="replace")) for line in whole]:
            if b"\r" in data or b"\x1b[A" in data:
                lines = [(now, stream, overwritten(text)) for _, _, text in lines]
            if stream == "stderr":
                self.last_errors.extend(text[:2000] for _, _, text in lines[-_LAST_LINES:])
            gap = [(now, "stderr", f"({self._dropped} lines are missing here: the store could not keep up)")]
            is_kept = self._unstored.add(logs.encode(gap * bool(self._dropped) + lines), droppable=True)
            self._dropped = 0 if is_kept else self._dropped + len(lines)
            await self._send(lines)
