"""Shows the pods' output live, stores it under each pod's name, and keeps its end for the report.

Splitting and uploading are the agents' own code, in `gang.agent.lines` and `gang.agent.log_upload`.
"""

import asyncio
import collections
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gangflow.core.aio import Changes
from gangflow.core.debug import ignoring
from gangflow.core.events import Emit
from gangflow.core.redaction import Redactor
from gangflow.exception import StoreError
from gangflow.gang.agent.lines import LineSplitter, Tail, stamp
from gangflow.gang.agent.log_upload import LogUpload
from gangflow.manifests.pod_failures import LAST_LINES, Source
from gangflow.store.logs.writer import LogWriter
from gangflow.store.records import Record, Shape
from gangflow.store.runs import RunRecords

_LAST_STREAMS = 10_000  # a job may restart for ever


class _Stream(NamedTuple):
    splitter: LineSplitter
    tail: Tail


class PodLogWriter:
    """Takes the output of all of a run's containers, and writes its records in the background."""

    def __init__(self, records: RunRecords, emit: Emit) -> None:
        self._records = records
        self._emit = emit
        self.redactor = Redactor()
        self._streams: dict[tuple[Source, str], _Stream] = {}
        self._prompt: dict[tuple[Source, str], LineSplitter] = {}  # of output that is read for its bars alone
        self._uploads: dict[str, LogUpload] = {}  # by pod
        self._storing: list[asyncio.Task[None]] = []
        self._unwritten: collections.deque[Callable[[], None]] = collections.deque()
        self._is_closed = False
        self._changes = Changes()

    def feed(self, source: Source, stream: str, data: bytes) -> None:
        """Take output, which may end within a line."""
        if (source, stream) not in self._streams:
            self._streams[source, stream] = _Stream(LineSplitter(self.redactor), Tail(LAST_LINES))
        self._pass_on(source, stream, self._streams[source, stream].splitter.feed(data))
        if len(self._streams) > _LAST_STREAMS:
            oldest = next(iter(self._streams))
            self.end(*oldest)
            del self._streams[oldest]

    def write(self, source: Source, stream: str, lines: Iterable[bytes]) -> None:
        """Take whole lines, without their line ends."""
        self.feed(source, stream, b"".join(line + b"\n" for line in lines))

    def end(self, source: Source, stream: str) -> None:
        """Pass on the stream's unfinished line."""
        if (source, stream) in self._streams:
            self._pass_on(source, stream, self._streams[source, stream].splitter.finish())

    def feed_bars(self, source: Source, stream: str, data: bytes) -> None:
        """Take output for its progress bar alone. Its lines will also come by `feed`, only later."""
        if (source, stream) not in self._prompt:
            self._prompt[source, stream] = LineSplitter(self.redactor)
        self._prompt[source, stream].feed(data)

    def end_bars(self, source: Source) -> None:
        for stream in ("stdout", "stderr"):
            self._prompt.pop((source, stream), None)

    def bars(self) -> dict[str, str]:
        """Return, by pod, the present state of a progress bar."""
        states = ((source.pod, splitter.bar()) for (source, _), splitter in self._with_bars())
        return {pod: state for pod, state in states if state}

    def rest(self, pod: str) -> None:
        """Merge the log of a pod that is gone."""
        if pod in self._uploads:
            self._uploads[pod].rest()

    async def until_room(self, pod: str) -> None:
        """Wait while the store is too far behind that pod's output."""
        if pod in self._uploads:
            await self._uploads[pod].until_room()

    def record(self, place: Record[Shape], record: Shape) -> None:
        """Write a record soon, after those that were given earlier."""
        self._unwritten.append(lambda: place.overwrite(record))

    def last_words(self, source: Source) -> list[str]:
        """Return the last lines of standard error, or else of standard output."""
        for stream in ("stderr", "stdout"):
            found = self._streams.get((source, stream))
            if found and found.tail.lines:
                return list(found.tail.lines)
        return []

    async def keep(self) -> None:
        """Store records and report progress bars each second, until `close`. Then wait until all is stored."""
        while not await self._changes.until(lambda: self._is_closed, 1.0):
            for (source, name), stream in self._streams.items():
                self._pass_on(source, name, stream.splitter.release(time.monotonic()))
            for (source, name), splitter in self._with_bars():
                name = "stdout" if (source, name) in self._prompt else name  # as the log will have its last state
                self._pass_on(source, name, splitter.report_bar(time.monotonic()), is_bar=True)
            with ignoring(StoreError):
                await self._store_records()
        for source, name in self._streams:
            self.end(source, name)
        for upload in self._uploads.values():
            upload.close()
        for outcome in await asyncio.gather(self._store_records(), *self._storing, return_exceptions=True):
            if isinstance(outcome, StoreError):
                self._emit({"kind": "notice", "text": f"Some output is not stored: {outcome}"})
            elif outcome:
                raise outcome

    def close(self) -> None:
        self._is_closed = True
        self._changes.notify()

    def _with_bars(self) -> list[tuple[tuple[Source, str], LineSplitter]]:
        """Return the streams that hold a progress bar. Of a container that `feed_bars` tells of, the log's is old."""
        prompt = {source for source, _ in self._prompt}
        logged = {key: stream.splitter for key, stream in self._streams.items() if key[0] not in prompt}
        return [(key, splitter) for key, splitter in (logged | self._prompt).items() if splitter.has_bar]

    def _pass_on(self, source: Source, stream: str, texts: list[str], is_bar: bool = False) -> None:
        if not texts:
            return
        lines = stamp(stream, texts)
        self._emit({"kind": "output", "task": source.pod, "rank": None, "lines": lines, "is_bar": is_bar})
        if not is_bar:
            self._streams[source, stream].tail.add(texts)
        if not self._upload_of(source.pod).add(lines):
            self._emit({"kind": "notice", "text": f"The store cannot keep up, and lacks output of {source.pod}."})

    def _upload_of(self, pod: str) -> LogUpload:
        if pod not in self._uploads:
            self._uploads[pod] = LogUpload(None)
            self._storing.append(asyncio.create_task(self._uploads[pod].run(LogWriter(self._records, pod, 0))))
        return self._uploads[pod]

    async def _store_records(self) -> None:
        while self._unwritten:
            await asyncio.to_thread(self._unwritten[0])
            self._unwritten.popleft()
