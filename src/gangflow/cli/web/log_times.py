"""Finds a moment in a log, by bisection. The names of a log's pieces give only offsets, so times have to be read."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from gangflow.store.logs import Log, Span, batches

_REMEMBERED = 32  # stretches of one log; more than a bisection reads

Read = Callable[[Log, Span], bytes]


class Stretch(NamedTuple):
    """Offsets of a log, and the times of the first and the last batch between them."""

    start: int
    end: int
    first: float
    last: float


class LogTimes:
    """Remembers when the logs of one run were written. A batch's offset never changes, so none of it gets stale."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], collections.deque[Stretch]] = {}

    def knows(self, log: Log) -> bool:
        return (log.task_id, log.attempt) in self._known

    def around(self, log: Log, read: Read, is_before: Callable[[float], bool]) -> tuple[Stretch | None, Stretch | None]:
        """Return the last stretch that has a batch before a moment, and the first that has one from then on."""
        earlier = None
        later = None
        low = 0
        high = log.end
        while low < high:
            stretch = self._between(log, read, low, high)
            if is_before(stretch.last):
                earlier = stretch
                low = stretch.end
            elif is_before(stretch.first):
                return stretch, stretch
            else:
                later = stretch
                high = stretch.start
        return earlier, later

    def _between(self, log: Log, read: Read, low: int, high: int) -> Stretch:
        """Return a stretch with some of those offsets. The ends come first, as they settle most logs."""
        name = (log.task_id, log.attempt)
        for stretch in list(self._known.get(name, ())):  # another thread may add one
            if stretch.start < high and low < stretch.end:
                return stretch
        offset = (low + high) // 2
        if high == log.end:
            offset = high - 1
        elif not low:
            offset = 0
        stretch = _stretch_at(log, read, offset)
        self._known.setdefault(name, collections.deque(maxlen=_REMEMBERED)).appendleft(stretch)
        return stretch


def _stretch_at(log: Log, read: Read, offset: int) -> Stretch:
    """Read the piece with that offset. One that has been scrubbed blank is joined with those before it."""
    end = 0
    for span in log.spans_backwards(offset + 1):
        if span.start > offset:  # pieces may overlap
            continue
        end = max(end, span.end)
        found = list(batches(read(log, span), span.start))
        if found:
            return Stretch(span.start, end, found[0].time, found[-1].time)
    return Stretch(0, end, 0.0, 0.0)
