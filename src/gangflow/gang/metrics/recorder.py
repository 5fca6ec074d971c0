"""Stores the metrics of all ranks of one attempt, every few seconds, and passes on what they give notice of."""

import asyncio
import collections
import json
from collections.abc import Callable

from gangflow.core import debug
from gangflow.core.aio import Changes, now
from gangflow.core.metrics import Latest, SeriesSource
from gangflow.exception import StoreError
from gangflow.gang import protocol
from gangflow.gang.metrics.naming import Naming
from gangflow.gang.metrics.training import Training
from gangflow.store.metrics.columns import Columns, decode, size_of
from gangflow.store.metrics.reading import TaskMetrics
from gangflow.store.metrics.writer import FULL_PIECE, MetricsWriter
from gangflow.store.runs import RunRecords

STORING_SECONDS = 2.0
MOST_WAITING = 10_000_000  # points, of 24 bytes each


class Recorder:
    """The leader's end of an attempt's metrics. It begins to store when it is made."""

    def __init__(self, records: RunRecords, task: str, attempt: int, notice: Callable[[str], None]) -> None:
        self.training = Training(self._lasting_name)
        self._notice = notice
        self._notices_given = 0
        self._writer = MetricsWriter(records, task, attempt)
        self._record = records.latest_metrics(task)[attempt]
        self._earlier = TaskMetrics(records, task)
        self._sources_record = records.metric_sources(task)[attempt]
        self._naming: Naming | None = None  # until the earlier attempts' sources are needed, and have been read
        self._unnamed: list[SeriesSource] = []
        self._has_new_names = False
        self._changes = Changes()
        self._open: Columns = {}  # takes the points that come
        self._open_size = 0
        self._closed: collections.deque[Columns] = collections.deque()  # wait for the store, oldest first
        self._waiting = 0  # points, in both
        self._stored_latest = ""
        self._has_news = False
        self._is_over = False
        self._storing = asyncio.create_task(self._keep_storing())

    def hear(self, rank: int, report: protocol.Metrics) -> None:
        columns = decode(report["body"])
        self.training.hear(rank, report, columns)
        self._unnamed += report["sources"]
        if self._waiting < MOST_WAITING:
            self._add(columns)
        else:
            self.training.say("Some metrics are left out, since the store has not taken them in time.")
        self._give_notices()
        self._has_news = True
        self._changes.notify()

    async def finish(self) -> None:
        """Store what is left. A store that fails does not fail the attempt."""
        self._is_over = True
        self._changes.notify()
        await self._storing

    def _give_notices(self) -> None:
        if not self._unnamed or self._is_over:
            self.training.say_nan()
        for text in self.training.notices[self._notices_given :]:
            self._notice(text)
        self._notices_given = len(self.training.notices)

    def _add(self, columns: Columns) -> None:
        size = size_of(columns)
        for key, column in columns.items():
            if key in self._open:
                self._open[key].extend(column)
            else:
                self._open[key] = column
        self._open_size += size
        self._waiting += size
        if self._open_size >= FULL_PIECE:
            self._close_batch()

    def _close_batch(self) -> None:
        if self._open:
            self._closed.append(self._open)
            self._open = {}
            self._open_size = 0

    async def _keep_storing(self) -> None:
        spent = 0.0  # on the last round, which must not delay the next
        while not self._is_over:
            await self._changes.until(lambda: self._has_news or self._is_over)
            await self._changes.until(lambda: self._closed or self._is_over, STORING_SECONDS - spent)
            began = now()
            if await self._store():
                await asyncio.to_thread(self._writer.tidy)
            else:
                await self._changes.until(lambda: self._is_over, STORING_SECONDS)
            spent = now() - began
        if self._has_news and not await self._store():
            self._give_notices()
            self._notice("Its last metrics could not be stored.")

    async def _store(self) -> bool:
        """Store all that has come so far, and return whether that has worked."""
        self._has_news = False
        try:
            await self._name_series()
            latest = self.training.latest()
            await self._store_closed()
            self._close_batch()
            await self._store_closed()
            await self._store_latest(latest)
        except StoreError as error:
            debug.log("the metrics will be stored later: %s", error)
            self._has_news = True
            return False
        return True

    async def _store_closed(self) -> None:
        while self._closed:
            await self._name_series()
            await self._store_sources()
            named = {(self._lasting_name(name, rank), rank): each for (name, rank), each in self._closed[0].items()}
            await asyncio.to_thread(self._writer.append, named)
            self._waiting -= size_of(self._closed.popleft())

    async def _name_series(self) -> None:
        """Give a lasting name to each series that has been heard of."""
        if not self._unnamed:
            return
        if not self._naming:
            self._naming = Naming(await asyncio.to_thread(self._earlier.sources))
        for source in self._unnamed:
            self._naming.add(source)
        self._unnamed = []
        self._has_new_names = True
        self._give_notices()

    def _lasting_name(self, name: str, rank: int) -> str:
        return self._naming.of(name, rank) if self._naming else name

    async def _store_sources(self) -> None:
        if self._naming and self._has_new_names:
            await asyncio.to_thread(self._sources_record.overwrite, {"sources": self._naming.sources()})
            self._has_new_names = False

    async def _store_latest(self, latest: Latest | None) -> None:
        text = json.dumps(latest)  # in which NaN equals NaN
        if latest and text != self._stored_latest:
            await asyncio.to_thread(self._record.overwrite, latest)
            self._stored_latest = text
