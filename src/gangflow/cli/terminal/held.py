"""Holds a run's events back while a rank's debugger has the terminal."""

import collections
import time

from gangflow.core.events import Event, gap

_MOST_LINES = 10_000
_WHY = "they came while the debugger had the terminal; the stored log has them"


class HeldEvents:
    """Keeps every event, but only so much output. `may_drop` says that the rest is not wanted by a pipe or a file."""

    def __init__(self, may_drop: bool) -> None:
        self._may_drop = may_drop
        self._events: list[tuple[Event, float]] = []
        self._lines = 0
        self._dropped: collections.Counter[tuple[str, int | None]] = collections.Counter()  # by task and rank

    def add(self, event: Event, moment: float) -> bool:
        """Take an event. Return False if it has to be shown at once."""
        if event["kind"] == "output":
            if not self._may_drop:
                return False
            if self._lines >= _MOST_LINES:
                self._dropped[event["task"], event["rank"]] += len(event["lines"])
                return True
            self._lines += len(event["lines"])
        self._events.append((event, moment))
        return True

    def take(self) -> list[tuple[Event, float]]:
        """Return the events with their times, and last a line for each rank whose output was dropped."""
        now = time.time()
        gaps: list[tuple[Event, float]] = [
            ({"kind": "output", "task": task, "rank": rank, "lines": [gap(now, count, _WHY)]}, now)
            for (task, rank), count in self._dropped.items()
        ]
        return self._events + gaps
