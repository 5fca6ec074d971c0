"""The pods' output: shown live, stored under each pod's name, and its end kept for the report."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple

from gangflow.agent.output import LONGEST_LINE
from gangflow.exception import StoreError
from gangflow.spec.events import Emit
from gangflow.store import logs
from gangflow.store.runs import RunRecords
from gangflow.waiting import Changes

_LAST_LINES, _LAST_STREAMS = 100, 10_000
_MOST_UNSTORED = 64 << 20  # bytes of one pod, while the store does not answer


class Source(NamedTuple):
    """One life of one container."""

    pod: str
    uid: str
    container: str
    restarts: int


class Journal:
    def __init__(self, records: RunRecords, emit: Emit) -> None:
        self._records, self._emit = records, emit
        self._unstored: dict[str, bytearray] = collections.defaultdict(bytearray)
        self._stored: dict[str, int] = collections.defaultdict(int)
        self._last: dict[tuple[Source, str], collections.deque[str]] = {}
        self._unwritten: collections.deque[tuple[str, dict[str, object]]] = collections.deque()
        self._is_closed, self._changes = False, Changes()

    def write(self, source: Source, stream: str, raw: Iterable[bytes]) -> None:
        now = time.time()
        if not (lines := [(now, stream, line.removesuffix(b"\r").decode(errors="replace")) for line in raw]):
            return
        self._emit({"kind": "output", "task": source.pod, "rank": None, "lines": lines})
        last = self._last.setdefault((source, stream), collections.deque(maxlen=_LAST_LINES))
        last.extend(text[:2000] for _, _, text in lines[-_LAST_LINES:])
        if len(self._last) > _LAST_STREAMS:  # a job may restart for ever
            del self._last[next(iter(self._last))]
        if len(self._unstored[source.pod]) < _MOST_UNSTORED:
            self._unstored[source.pod] += logs.encode(lines)
        else:
            self._emit({"kind": "notice", "text": f"The store cannot keep up, and lacks output of {source.pod}."})

    def record(self, name: str, **fields: object) -> None:
        self._unwritten.append((name, fields))

    def last_words(self, source: Source) -> list[str]:
        return list(self._last.get((source, "stderr")) or self._last.get((source, "stdout")) or ())

    async def keep(self) -> None:
        """Store what is new each second, until `close`."""
        while not await self._changes.until(lambda: self._is_closed, 1.0):
            with contextlib.suppress(StoreError):
                await self._store()
        try:
            await self._store()
        except StoreError as error:
            self._emit({"kind": "notice", "text": f"Some output is not stored: {error}"})

    def close(self) -> None:
        self._is_closed = True
        self._changes.notify()

    async def _store(self) -> None:
        while self._unwritten:
            await asyncio.to_thread(self._records.overwrite, *self._unwritten[0])
            self._unwritten.popleft()
        for pod, unstored in list(self._unstored.items()):
            if batches := bytes(unstored):
                await asyncio.to_thread(logs.write, self._records, logs.Piece(pod, 0, self._stored[pod]), batches)
                self._stored[pod] += len(batches)
                del unstored[: len(batches)]


async def whole_lines(
    chunks: AsyncIterator[bytes], hold: Callable[[bytes], None] | None = None
) -> AsyncIterator[list[bytes]]:
    """A last line without its line end goes to `hold` instead, if there is one."""
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) >= LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        yield lines
    if rest and hold:
        hold(rest)
    elif rest:
        yield [rest]
