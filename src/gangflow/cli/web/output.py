"""A window on stored output. However much there is, a page reads and shows only so much of it."""

import collections
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gangflow.core.events import Line, overwritten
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

SortKey = Callable[[str, int], Any]  # a log's sort key, from its task id and its attempt
Read = Callable[[Log, Span], bytes]


class Place(NamedTuple):
    """The position just before one line of a batch of a log."""

    task_id: str
    attempt: int
    offset: int
    line: int

    @classmethod
    def parse(cls, text: str) -> "Place | None":
        match = re.fullmatch(r"(.+)\.(\d{1,18})\.(\d{1,18})\.(\d{1,18})", text)
        return cls(match[1], int(match[2]), int(match[3]), int(match[4])) if match else None

    def __str__(self) -> str:
        return ".".join(map(str, self))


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


def window(logs: list[Log], read: Read, order: SortKey, text: str, start: Place | None, ahead: bool) -> Window:
    """Return the lines with `text` that come next from `start`, or with no `start` from the first or the last."""
    pattern = re.compile(f"({re.escape(text)})", re.IGNORECASE) if text else None
    shown: list[Shown] = []
    rest = None
    searched = 0
    spans = _spans(logs, order, start, ahead)
    pieces = _fetched(logs[0].records.store, read, spans) if logs else ()
    for count, (log, span, data) in enumerate(pieces):
        if count >= _MOST_PIECES or searched >= _MOST_CHARACTERS:
            rest = Place(log.task_id, log.attempt, span.start if ahead else span.end, 0)
            break
        searched += len(data)
        for place, (time, stream, line) in _lines(log, span, data, start, ahead):
            if not pattern or pattern.search(_plain(line)):
                if len(shown) == LINES:
                    rest = place if ahead else place._replace(line=place.line + 1)
                    break
                shown.append(Shown((log.task_id, log.attempt), time, stream, _parts(_plain(line), pattern)))
        if rest:
            break
    return Window(shown, start, rest, True) if ahead else Window(shown[::-1], rest, start, False)


def _spans(logs: list[Log], order: SortKey, start: Place | None, ahead: bool) -> Iterator[tuple[Log, Span]]:
    """Yield the spans of all logs, from the one that holds `start`."""
    edge = order(start.task_id, start.attempt) if start else None
    for log in sorted(logs, key=lambda log: order(log.task_id, log.attempt), reverse=not ahead):
        key = order(log.task_id, log.attempt)
        if start and key == edge:
            before = start.offset + 1 if start.line else start.offset
            spans = log.spans(start.offset) if ahead else log.spans_backwards(before)
        elif start and (key < edge if ahead else key > edge):
            continue
        else:
            spans = log.spans() if ahead else log.spans_backwards()
        for span in spans:
            yield log, span


def _fetched(store: Store, read: Read, spans: Iterator[tuple[Log, Span]]) -> Iterator[tuple[Log, Span, bytes]]:
    """Yield each span with its bytes. Many small pieces are fetched together, and large ones one by one."""
    width = 1
    while True:
        some = list(itertools.islice(spans, width))
        if not some:
            return
        found = fetching.each(store, lambda pair: read(*pair), some)
        for (log, span), data in zip(some, found, strict=True):
            yield log, span, data
        is_small = sum(map(len, found)) < 1 << 18
        width = min(2 * width, fetching.AT_ONCE) if is_small else 1


def _lines(log: Log, span: Span, data: bytes, start: Place | None, ahead: bool) -> Iterator[tuple[Place, Line]]:
    """Yield the span's lines on that side of `start`, going away from it."""
    edge = start if start and start[:2] == (log.task_id, log.attempt) else None
    step = 1 if ahead else -1
    for batch in list(batches(data, span.start))[::step]:
        for number, line in list(enumerate(batch.lines()))[::step]:
            place = Place(log.task_id, log.attempt, batch.offset, number)
            if not edge or (place >= edge if ahead else place < edge):
                yield place, line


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
