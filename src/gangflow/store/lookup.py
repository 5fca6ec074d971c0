"""Finds the run that a user names, and the runs that have not ended.

`NAME/ID` and `ID` name anyone's run, and a bare `NAME` the user's own newest.

In a bucket, an empty key `ended/FLOW/ID` says that a run has ended, so one listing rules out a thousand runs. It is
only a hint: a run that has none is looked at. A folder has no such keys, since looking there costs next to nothing.
"""

from collections.abc import Callable

from gangflow.core.debug import ignoring
from gangflow.core.records import Run
from gangflow.core.task_ids import script_name
from gangflow.exception import GangflowError, StoreError
from gangflow.store import catalog, fetching, runs
from gangflow.store.base import Store
from gangflow.store.folder import FolderStore
from gangflow.store.runs import RunRecords


def own_run(store: Store, spec: str, user: str) -> RunRecords:
    """Return the run for a command that changes or enters it. Another user's run must be named by its id."""
    newest = _newest(store, spec, user)
    if newest is None:
        return catalog.find(store, spec)
    records, run = newest
    if run["user"] != user:
        raise GangflowError(
            f"You ({user}) have no run of {spec}. The newest is {run['user']}'s. "
            f"If you mean that one, give its id: {records}."
        )
    return records


def any_run(store: Store, spec: str, user: str, say: Callable[[str], None]) -> RunRecords:
    """Return the run for a command that only reads it. If a name falls back to another user's run, `say` is told."""
    newest = _newest(store, spec, user)
    if newest is None:
        return catalog.find(store, spec)
    records, run = newest
    if run["user"] != user:
        say(f"You ({user}) have no run of {spec}, so this is {run['user']}'s run {records}.")
    return records


def _newest(store: Store, name: str, user: str) -> tuple[RunRecords, Run] | None:
    """Return the user's newest run of that name, or else anyone's, or else None."""
    names = catalog.flow_names(store)
    if name not in names and "/" not in name:
        name = script_name(name)  # as it was given to --name
    if name not in names:
        return None
    anyones = None
    for records, run in catalog.newest_first(store, name):  # not by the tag `user:`, which a deployed run lacks
        if run["user"] == user:
            return records, run
        anyones = anyones or (records, run)
    return anyones


def unended(store: Store, flow: str | None = None, add_hints: bool = False) -> list[RunRecords]:
    """List the runs that have not ended, newest first. With `add_hints`, give ended runs the hints they lack."""
    candidates = catalog.candidates(store, flow)
    if isinstance(store, FolderStore):
        return [records for records in candidates if not _has_end(records)]
    hinted = {f"{runs.ENDED}/{key}" for key in store.keys(runs.ENDED)}
    unknown = [records for records in candidates if records.ended_key not in hinted]
    has_end = dict(zip(unknown, fetching.each(store, _has_end, unknown), strict=True))
    if add_hints:
        unhinted = [records for records in unknown if has_end[records]]
        with ignoring(StoreError):  # the credentials may be for reading only
            fetching.each(store, lambda records: store.put(records.ended_key, b""), unhinted)
    return [records for records in unknown if not has_end[records]]


def _has_end(records: RunRecords) -> bool:
    return records.end_record.exists()
