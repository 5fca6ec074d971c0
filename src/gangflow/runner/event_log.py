"""The events of a run that nobody watches: printed in its pod's log, and stored for `gangflow attach`."""

import concurrent.futures
import os
import sys
import time
from collections.abc import Iterator

from gangflow.core.events import Event
from gangflow.store.runs import RunRecords


class EventLog:
    """Prints each event, and stores all but the tasks' output."""

    def __init__(self, records: RunRecords, label: str = "") -> None:
        """`label` is printed in place of the task, for a run that shares its pod's log with others."""
        self._records = records
        self._label = label
        self._writer = concurrent.futures.ThreadPoolExecutor(1)  # a slow store must not hold up the scheduler
        self._last_texts: dict[str, str] = {}  # by task

    def emit(self, event: Event) -> None:
        task = self._label or event.get("task", "")
        if event["kind"] == "output":  # which the tasks store themselves
            label = task if event["rank"] is None else f"{task} rank {event['rank']}"
            for _, stream, text in event["lines"]:
                _print(f"[{label}] {text}", stream)
            return
        text = _text_of(event)
        if "text" in event and self._last_texts.get(task) == text:
            return
        self._last_texts[task] = text
        _print(f"[{task}] {text}" if task else text, "stderr")
        verdict = event.get("verdict")
        if verdict:  # its results may be large, and are in the task's own record
            event = {**event, "verdict": {**verdict, "results": [None] * len(verdict["results"])}}
        name = f"{time.time_ns()}-{os.urandom(2).hex()}"
        self._writer.submit(self._records.events[name].overwrite, event)

    def flush(self) -> None:
        """Wait until every event so far is stored."""
        self._writer.submit(lambda: None).result()


def unseen(records: RunRecords, seen: set[str]) -> Iterator[tuple[float, Event]]:
    """Yield each stored event that is not in `seen` with its time, and add it there."""
    for name in sorted(set(records.events.names()) - seen):
        seen.add(name)
        yield int(name.partition("-")[0]) / 1e9, records.events[name].require()


def _text_of(event: Event) -> str:
    if event.get("text"):
        return event["text"]
    cause = event["verdict"]["cause"] if "verdict" in event else None
    return f"{event['kind']}: {cause['message']}" if cause else event["kind"]


def _print(text: str, stream: str) -> None:
    file = getattr(sys, stream).buffer
    file.write(f"{text}\n".encode(errors="backslashreplace"))
    file.flush()
