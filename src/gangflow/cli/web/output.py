"""A window on stored output, with the lines of many logs in the order of time.

However much there is, a page reads and shows only so much of it. Each log waits in a queue, under the nearest position
that its unread lines can have. Pieces are read in that order, until the queue's head lies beyond a page of lines. So no
more than a page and a few pieces are ever held.

Each log's own order is kept. If its clock was set back, a line counts as no earlier than the one before it.
"""

import collections
import heapq
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gangflow.cli.web.log_times import LogTimes, Read
from gangflow.core.events import overwritten
from gangflow.store import fetching
from gangflow.store.base import Store
from gangflow.store.logs import Log, Span, batches, check

LINES = 400
_LONGEST = 1000
# that one page searches
_MOST_PIECES = 1000
_MOST_CHARACTERS = 16 << 20
_CACHED_BYTES = 32 << 20
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

SortKey = Callable[[str, int], Any]  # among logs with lines of the same time, from a log's task id and its attempt
_Distance = tuple[float, ...]  # sorts positions in the direction of reading


class Place(NamedTuple):
    """The position just before one line of a batch of a log. Its time also gives a position in every other log."""

    time: float
    task_id: str
    attempt: int
    offset: int
    line: int

    @classmethod
    def parse(cls, text: str) -> "Place | None":
        match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?)_(.+)\.(\d{1,18})\.(\d{1,18})\.(\d{1,18})", text)
        return cls(float(match[1]), match[2], int(match[3]), int(match[4]), int(match[5])) if match else None

    def __str__(self) -> str:
        return f"{self.time}_{self.task_id}.{self.attempt}.{self.offset}.{self.line}"


class Shown(NamedTuple):
    """One line as a page shows it."""

    source: tuple[str, int]  # the id that it is stored under, and the attempt
    time: float
    stream: str
    parts: list[str]  # every second one is a match


class Window(NamedTuple):
    """The lines of one page."""

    lines: list[Shown]
    earlier: Place | None  # where the windows beside it begin
    later: Place | None
    is_forward: bool
    unread: int  # logs whose times are not known yet, and whose lines may be missing


class Cache:
    """Keeps the pieces that were last read, so that a page which updates itself fetches only what is new."""

    def __init__(self) -> None:
        self._pieces: collections.OrderedDict[tuple[str, object], bytes] = collections.OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def read(self, began: float, log: Log, span: Span) -> bytes:
        """Return a span's bytes. `began` tells a run from a deleted one of the same name."""
        return log.read(span, lambda key: self._get(log.records.store, key, (began, log.scrubbed)))

    def _get(self, store: Store, key: str, version: object) -> bytes | None:
        with self._lock:
            if (key, version) in self._pieces:
                self._pieces.move_to_end((key, version))
                return self._pieces[key, version]
        data = store.get(key)
        check(key, data or b"")
        with self._lock:
            if data is not None and (key, version) not in self._pieces:
                self._pieces[key, version] = data
                self._size += len(data)
            while self._size > _CACHED_BYTES or len(self._pieces) > 10 * _MOST_PIECES:
                self._size -= len(self._pieces.popitem(last=False)[1])
        return data


def window(
    logs: list[Log], read: Read, times: LogTimes, order: SortKey, text: str, start: Place | None, ahead: bool
) -> Window:
    """Return the lines with `text` that come next from `start`, or with no `start` from the first or the last."""
    logs = [log for log in logs if log.end]
    names = {(log.task_id, log.attempt) for log in logs}
    if start:
        names.add((start.task_id, start.attempt))
    numbers = {name: number for number, name in enumerate(sorted(names, key=lambda name: order(*name)))}
    logs.sort(key=lambda log: numbers[log.task_id, log.attempt], reverse=not ahead)
    new = [log for log in logs if not times.knows(log)]
    unread = set(new[_MOST_PIECES:])
    shown: list[Shown] = []
    rest = None
    if logs:
        search = _Search(logs[0].records.store, read, numbers, text, start, ahead)
        shown, rest = search.run([log for log in logs if log not in unread], times)
    if ahead:
        return Window(shown, start, rest, True, len(unread))
    return Window(shown[::-1], rest, start, False, len(unread))


class _Cursor(NamedTuple):
    """How far a log has been read."""

    distance: _Distance  # no unread line is nearer
    place: Place
    log: Log
    spans: Iterator[Span]
    size: int | None = None  # of the piece that was read last


class _Found(NamedTuple):
    distance: _Distance
    place: Place  # where a window that begins with this line begins
    line: Shown


class _Search:
    """Finds the lines of one window."""

    def __init__(
        self, store: Store, read: Read, numbers: dict[tuple[str, int], int], text: str, start: Place | None, ahead: bool
    ) -> None:
        self._store = store
        self._read = read
        self._numbers = numbers
        self._pattern = re.compile(f"({re.escape(text)})", re.IGNORECASE) if text else None
        self._start = start
        self._ahead = ahead
        self._sign = 1 if ahead else -1
        self._queue: list[_Cursor] = []
        self._found: list[_Found] = []  # the nearest, and one more than a page
        self._read_in_all = _Amount()
        self._passed = _Amount()  # what the next window need not read again

    def run(self, logs: list[Log], times: LogTimes) -> tuple[list[Shown], Place | None]:
        """Return the lines, the nearest first, and the place where the next window begins."""
        self._queue = list(filter(None, fetching.each(self._store, lambda log: self._open(log, times), logs)))
        heapq.heapify(self._queue)
        width = 1
        while True:
            due = self._take(width)
            if not due:
                break
            pieces = fetching.each(self._store, lambda pair: self._read(pair[0].log, pair[1]), due)
            for (cursor, span), data in zip(due, pieces, strict=True):
                self._scan(cursor, span, data)
            # Many small pieces are fetched together, and large ones one by one.
            is_small = sum(map(len, pieces)) < 1 << 18
            width = min(2 * width, fetching.AT_ONCE) if is_small else 1
        head = self._queue[0] if self._queue else None
        certain = [each for each in self._found if not head or each.distance <= head.distance]
        shown = [each.line for each in certain[:LINES]]
        if len(certain) > LINES:
            return shown, certain[LINES].place
        return shown, head.place if head else None

    def _distance(self, place: Place) -> _Distance:
        number = self._numbers[place.task_id, place.attempt]
        return tuple(self._sign * part for part in (place.time, number, place.offset, place.line))

    def _is_before_start(self, log: Log, time: float) -> bool:
        """Return whether a batch of that time comes before the start, which is in another log."""
        if not self._start:
            return not self._ahead
        number = self._numbers[log.task_id, log.attempt]
        return (time, number) < (self._start.time, self._numbers[self._start.task_id, self._start.attempt])

    def _has_left_start(self, cursor: _Cursor) -> bool:
        return not self._start or cursor.distance > self._distance(self._start)

    def _holds_start(self, log: Log) -> bool:
        return bool(self._start and (self._start.task_id, self._start.attempt) == (log.task_id, log.attempt))

    def _open(self, log: Log, times: LogTimes) -> _Cursor | None:
        """Return a cursor at the start, or None if the log has nothing beyond it."""
        start = self._start
        if start and self._holds_start(log):
            before = start.offset + 1 if start.line else start.offset
            spans = log.spans(start.offset) if self._ahead else log.spans_backwards(before)
            return _Cursor(self._distance(start), start, log, spans)
        earlier, later = times.around(log, self._read, lambda time: self._is_before_start(log, time))
        if self._ahead and later:
            place = Place(later.first, log.task_id, log.attempt, later.start, 0)
            return _Cursor(self._distance(place), place, log, log.spans(later.start))
        if not self._ahead and earlier:
            place = Place(earlier.last, log.task_id, log.attempt, earlier.end, 0)
            return _Cursor(self._distance(place), place, log, log.spans_backwards(earlier.end))
        return None

    def _take(self, count: int) -> list[tuple[_Cursor, Span]]:
        """Take up to that many logs from the queue, each with its next span. There are none when the window is done."""
        due: list[tuple[_Cursor, Span]] = []
        while self._queue and len(due) < count and not self._is_beyond_page(self._queue[0].distance):
            cursor = self._queue[0]
            if self._has_read_enough() and self._has_left_start(cursor):
                break
            heapq.heappop(self._queue)
            if cursor.size is not None:
                self._passed.add(cursor.size)
            span = next(cursor.spans, None)
            if span:
                due.append((cursor, span))
        return due

    def _has_read_enough(self) -> bool:
        """The next window reads each log's present piece again, so with many logs this one goes on for longer."""
        passed = self._passed
        has_pieces = passed.pieces >= max(_MOST_PIECES, self._read_in_all.pieces - passed.pieces)
        return has_pieces or passed.size >= max(_MOST_CHARACTERS, self._read_in_all.size - passed.size)

    def _is_beyond_page(self, distance: _Distance) -> bool:
        return len(self._found) > LINES and distance > self._found[LINES].distance

    def _scan(self, cursor: _Cursor, span: Span, data: bytes) -> None:
        """Keep a piece's nearest matches, and queue its log again."""
        self._read_in_all.add(len(data))
        log = cursor.log
        place = cursor.place
        found: list[_Found] = []
        for place, moment, stream, text in self._lines(cursor, span, data):
            if len(found) > LINES:
                break
            if not self._pattern or self._pattern.search(text):
                distance = self._distance(place)
                if self._is_beyond_page(distance):
                    break
                line = Shown((log.task_id, log.attempt), moment, stream, _parts(text, self._pattern))
                found.append(_Found(distance, place if self._ahead else place._replace(line=place.line + 1), line))
        else:
            end = place._replace(offset=span.end if self._ahead else span.start, line=0)
            place = max(end, cursor.place, key=self._distance)  # a merged piece may reach behind the cursor
            heapq.heappush(self._queue, _Cursor(self._distance(place), place, log, cursor.spans, len(data)))
        if found:
            self._found = sorted(self._found + found)[: LINES + 1]

    def _lines(self, cursor: _Cursor, span: Span, data: bytes) -> Iterator[tuple[Place, float, str, str]]:
        """Yield the span's lines beyond the cursor and the start, going away from them."""
        log = cursor.log
        edge = cursor.place
        unread = iter(list(batches(data, span.start))[:: self._sign])
        if not self._holds_start(log) and not self._has_left_start(cursor):
            unread = itertools.dropwhile(lambda batch: self._is_before_start(log, batch.time) == self._ahead, unread)
        time = edge.time
        for batch in unread:
            if self._sign * (batch.offset - edge.offset) < 0:
                continue
            time = max(time, batch.time) if self._ahead else min(time, batch.time)
            for number, (moment, stream, text) in list(enumerate(batch.lines()))[:: self._sign]:
                if ((batch.offset, number) >= (edge.offset, edge.line)) == self._ahead:
                    yield Place(time, log.task_id, log.attempt, batch.offset, number), moment, stream, _plain(text)


class _Amount:
    """Counts pieces and their bytes."""

    def __init__(self) -> None:
        self.pieces = 0
        self.size = 0

    def add(self, size: int) -> None:
        self.pieces += 1
        self.size += size


def _plain(line: str) -> str:
    """Return what a terminal would be left with: no colours, and a progress bar's last state."""
    line = overwritten(line)
    return _ESCAPES.sub("", line) if "\x1b" in line else line


def _parts(line: str, pattern: re.Pattern[str] | None) -> list[str]:
    """Split a line at its matches. A long line is cut around the first."""
    match = pattern.search(line) if pattern and len(line) > _LONGEST else None
    first = max(match.start() - _LONGEST // 2, 0) if match else 0
    kept = line[first : first + _LONGEST]
    left_out = len(line) - first - _LONGEST
    parts = pattern.split(kept, 20) if pattern else [kept]
    if first > 0:
        parts[0] = "… " + parts[0]
    if left_out > 0:
        parts[-1] += f" … and {left_out:,} more characters"
    return parts
