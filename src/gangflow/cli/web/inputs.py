"""Finds a task's input: its element of each foreach around it, as the task that split it has stored it."""

import functools
from typing import NamedTuple

from gangflow.client import attempts
from gangflow.client.rows import enclosing_splits
from gangflow.core.records import Ref, Run
from gangflow.core.task_ids import TaskId
from gangflow.core.values import size_text
from gangflow.store.runs import RunRecords

_REMEMBERED_SPLITS = 128  # a page of a nested foreach may need one for each of its tasks


class Input(NamedTuple):
    """One element of a foreach."""

    split: str  # the task that has opened the foreach
    text: str


def value_text(ref: Ref) -> str:
    """Return a stored value's short text, or else its type and its size."""
    return ref.get("text") or f"<{ref['type'].removeprefix('builtins.')}, {size_text(ref['size'])}>"


class Inputs:
    """The inputs of one run's tasks. A split is read once, since it is committed before any of its tasks begins."""

    def __init__(self, records: RunRecords, run: Run) -> None:
        self._records = records
        self._splits = enclosing_splits(run["graph"]) if run["kind"] == "flow" else {}
        self._elements = functools.lru_cache(_REMEMBERED_SPLITS)(self._read)

    def of(self, task: str) -> list[Input]:
        """Return the task's inputs, the outermost first."""
        place = TaskId.parse(task)
        if not place:
            return []
        found = []
        # A gang is the innermost split of its step, and has no index in a task's id.
        for depth, (step, index) in enumerate(zip(self._splits.get(place.step, ()), place.indices, strict=False)):
            split = str(TaskId(step, place.indices[:depth]))
            found += [Input(split, text) for text in self._elements(split)[index : index + 1]]
        return found

    def _read(self, split: str) -> list[str]:
        history = attempts.read(self._records, split)
        result = history[-1].result(0) if history else None
        return [value_text(ref) for ref in result.get("splits", ())] if result else []
