"""Lists the flows and the runs that a store holds, and finds a run by its exact name."""

from collections.abc import Collection, Iterator

from gangflow.core.records import Run
from gangflow.exception import GangflowError
from gangflow.store import index
from gangflow.store.base import Store, is_name
from gangflow.store.commands import command
from gangflow.store.runs import FLOWS, RunRecords


def flow_names(store: Store) -> list[str]:
    """List the flows, scripts and manifests that have a folder of runs."""
    return store.folders(FLOWS)


def run_ids(store: Store, flow: str) -> list[str]:
    """List the folders of a flow's runs. Some may hold no run: its record may be unwritten, or set aside."""
    return store.folders(f"{FLOWS}/{flow}")


def candidates(store: Store, flow: str | None = None, tags: Collection[str] = ()) -> list[RunRecords]:
    """List runs, newest first, without reading them.

    `tags` only spares reads: most runs that lack one are left out, but not all.
    """
    found = []
    for name in [flow] if flow else flow_names(store):
        ids = run_ids(store, name)
        needs_index = tags or not all(map(str.isdecimal, ids))
        entries = index.entries(store, name) if needs_index else {}
        for run_id in ids:
            began = _began(RunRecords(store, name, run_id), entries.get(run_id), tags)
            if began is not None:
                found.append((began, run_id, name))
    return [RunRecords(store, name, run_id) for _, run_id, name in sorted(found, reverse=True)]


def _began(records: RunRecords, entry: index.Entry | None, tags: Collection[str]) -> int | None:
    """Return the run's start in microseconds, or None if it is known to lack a tag or not to exist."""
    if entry:
        return entry.began if entry.may_have(tags) else None
    if records.id.isdecimal():
        return int(records.id)
    run = records.run_record.read()
    return index.began(run) if run else None


def newest_first(
    store: Store, flow: str | None = None, tags: Collection[str] = (), reverse: bool = False
) -> Iterator[tuple[RunRecords, Run]]:
    """Yield the `candidates` that exist, each with its record, which is read only when its turn comes."""
    listed = candidates(store, flow, tags)
    if reverse:
        listed.reverse()
    for records in listed:
        run = records.run_record.read()
        if run:
            yield records, run


def find(store: Store, spec: str) -> RunRecords:
    """Return the run that `FLOW/ID` or `ID` names, or anyone's newest run of `FLOW`.

    For what a user types, see `lookup`.
    """
    flow, _, run_id = spec.rpartition("/")
    flows = flow_names(store)
    if spec in flows:
        for records, _ in newest_first(store, spec):
            return records
    for name in flows:
        records = RunRecords(store, name, run_id)
        if flow in ("", name) and is_name(run_id) and records.run_record.read():
            return records
    raise GangflowError(f"The store has no run '{spec}'. `{command(store, 'ps', '--all')}` lists those that it has.")
