"""Finds a task's input: its element of each foreach around it, as the task that split it has stored it."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from gangflow.client import attempts
from gangflow.client.rows import enclosing_splits
from gangflow.core.records import Ref, Run
from gangflow.core.task_ids import TaskId
from gangflow.core.values import size_text
from gangflow.store import fetching
from gangflow.store.runs import RunRecords

_REMEMBERED_SPLITS = 256  # a page of a nested foreach may need one for each of its tasks


class Input(NamedTuple):
    """One element of a foreach."""

    split: str  # the task that has opened the foreach
    text: str


def _text(ref: Ref) -> str:
    """Return a stored value's short text, or else its type and its size."""
    return ref.get("text") or f"<{ref['type'].removeprefix('builtins.')}, {size_text(ref['size'])}>"


class Inputs:
    """The inputs of one run's tasks. A split is read once, since it is committed before any of its tasks begins."""

    def __init__(self, records: RunRecords, run: Run) -> None:
        self._records = records
        self._splits = enclosing_splits(run["graph"]) if run["kind"] == "flow" else {}
        self._elements = functools.lru_cache(_REMEMBERED_SPLITS)(self._read)

    def of(self, tasks: Iterable[str]) -> dict[str, list[Input]]:
        """Return each task's inputs, the outermost first."""
        places = {task: self._places(task) for task in tasks}
        splits = list({split for each in places.values() for split, _ in each})
        elements = dict(zip(splits, fetching.each(self._records.store, self._elements, splits), strict=True))
        return {
            task: [Input(split, elements[split][index]) for split, index in each if index < len(elements[split])]
            for task, each in places.items()
        }

    def _places(self, task: str) -> list[tuple[str, int]]:
        """Return the task that has opened each foreach around this one, with this one's index in it."""
        place = TaskId.parse(task)
        if not place:
            return []
        # A gang is the innermost split of its step, and has no index in a task's id.
        pairs = zip(self._splits.get(place.step, ()), place.indices, strict=False)
        return [(str(TaskId(step, place.indices[:depth])), index) for depth, (step, index) in enumerate(pairs)]

    def _read(self, split: str) -> list[str]:
        history = attempts.read(self._records, split)
        result = history[-1].result(0) if history else None
        return [_text(ref) for ref in result.get("splits", ())] if result else []
