"""The nodes that gangs have left as bad.

A run keeps its own records of them. Each has a copy under `nodes/` for a week, so that `gangflow nodes` and new gangs
find them with one listing.
"""

import hashlib
import time

from gangflow.core.debug import ignoring
from gangflow.core.records import LeftNode
from gangflow.exception import StoreError
from gangflow.store.base import Store
from gangflow.store.records import RecordFolder
from gangflow.store.runs import RunRecords

RECENT_SECONDS = 7 * 24 * 3600
_RECENT = "nodes"  # the folder of the copies


def note(records: RunRecords, task: str, node: str, why: str) -> bool:
    """Record that a task has left a node. Return False if that was known."""
    left: LeftNode = {"node": node, "run": str(records), "task": task, "time": time.time(), "why": why}
    name = _name(records, task, node)
    if not records.left_nodes[name].create(left):
        return False
    _recent(records.store)[name].overwrite(left)
    return True


def withdraw(records: RunRecords, task: str, node: str) -> None:
    """Delete the record of a node that was not to blame after all."""
    name = _name(records, task, node)
    _recent(records.store)[name].delete()
    records.left_nodes[name].delete()


def of_run(records: RunRecords) -> list[LeftNode]:
    """Return the nodes that a run has left, in that order."""
    return sorted(records.left_nodes.read_all().values(), key=lambda left: left["time"])


def recent(store: Store) -> list[LeftNode]:
    """Return the nodes that any run has left lately, newest first. Older copies are deleted on the way."""
    found = []
    for name, left in _recent(store).read_all().items():
        if time.time() - left["time"] < RECENT_SECONDS:
            found.append(left)
        else:
            with ignoring(StoreError):  # a reader may have no right to
                _recent(store)[name].delete()
    return sorted(found, key=lambda left: -left["time"])


def forget(store: Store, node: str) -> bool:
    """Take a node off the list, and return whether it was on it. The runs keep their own records."""
    names = [name for name, left in _recent(store).read_all().items() if left["node"] == node]
    for name in names:
        _recent(store)[name].delete()
    return bool(names)


def _recent(store: Store) -> RecordFolder[LeftNode]:
    return RecordFolder(store, _RECENT)


def _name(records: RunRecords, task: str, node: str) -> str:
    return hashlib.sha256(f"{records}/{task}/{node}".encode()).hexdigest()[:16]
