"""Deletes runs, and the blobs that nothing refers to, beside running flows and with no lock.

A writer skips a chunk that exists, and writes the record that refers to it later. So no scan can prove a chunk dead,
and deleting takes two phases:

1. `mark` only sets things aside. A run is hidden by renaming its record. Chunks move into `trash/BATCH/`, where
   readers still find them and writers do not. The batch is then sealed with a list of the runs that were busy.
2. `sweep` waits until those runs have ended and a grace period has passed. It scans again, puts back what is in use
   after all, and deletes the rest.

The invariants:

- A chunk that a record names can always be read, from `blobs/` or from the trash.
- Only a run that has ended is set aside, and none that a remaining run has resumed or holds files of.
- Checkpoints outlive their run while anything names them. A running task may hold a reference that is in no record
  yet, so they too are only listed by `mark`, and deleted by a `sweep` that has waited for those tasks.
- A collector may be killed at any moment, and several may run at once. A later one finishes what was begun.
- What cannot be read is never taken for unused: a corrupt record or a broken link stops the collector.
"""

import collections
import itertools
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypedDict, TypeVar, cast

from gangflow.core import debug
from gangflow.core.records import Run
from gangflow.store import catalog, checkpoints, fetching, index, mentions, runs
from gangflow.store.base import Store
from gangflow.store.blobs import SHARED, TRASH
from gangflow.store.folder import FolderStore
from gangflow.store.gc import retention
from gangflow.store.gc.references import References, Used
from gangflow.store.lease import has_launcher
from gangflow.store.records import SUFFIX, Record
from gangflow.store.runs import RunRecords

T = TypeVar("T")
R = TypeVar("R")
_LONGEST_START = 86400  # seconds from a run's first write to its own record
_LONGEST_WRITE = 86400  # seconds after which a draft's writer counts as killed
_THREADS = 16  # a bucket's requests mostly wait
_SHA = re.compile(r"[0-9a-f]{64}")
_SEAL = "batch"  # the name of a batch's own record, among its chunks


class _Batch(TypedDict):
    time: float
    chunks: list[str]
    busy: list[str]  # the runs that may have been writing


class Batch(_Batch, total=False):
    """What one `mark` has set aside."""

    checkpoints: list[str]  # their ids


class Plan(NamedTuple):
    """What `mark` would set aside, and what stays though it was chosen."""

    runs: list[str]  # to set aside, as FLOW/ID
    origins: list[str]  # chosen too, but kept for the runs that resumed them
    linked: list[str]  # chosen too, but kept since a link gives them a second name
    chunks: set[str]
    checkpoints: set[str]  # of runs that go or are gone, and named by nothing that stays
    named: dict[str, int]  # by such a run, how many of its checkpoints stay


class Waiting(NamedTuple):
    """Something that is set aside, and cannot be deleted before that time and the end of those runs."""

    until: float
    busy: list[str]


class Swept(NamedTuple):
    """What a sweep has deleted, and what it had to leave."""

    runs: list[str]
    chunks: int
    waiting: list[Waiting]


class Collector:
    """Marks and sweeps one store. Runs are named as FLOW/ID throughout."""

    def __init__(self, store: Store) -> None:
        # What a broken link or an unreadable folder hides must not be taken for gone.
        self._store = store.strictly() if isinstance(store, FolderStore) else store
        self._references = References(self._store)

    def runs(self) -> dict[str, Run]:
        """Return every run that is not set aside."""
        names = self._names()
        found = _each(lambda name: self._records(name).run_record.read(), names)
        return {name: run for name, run in zip(names, found, strict=True) if run}

    def plan(self, chosen: Collection[str]) -> Plan:
        """Work out what can go, and change nothing. Of the chosen runs, only those that have ended can."""
        linked = self._second_names()
        ended = {name for name in chosen if self._records(name).end()} - linked
        # First, so that a chunk which is newer than the scan is left alone.
        chunks = set(filter(_SHA.fullmatch, self._store.keys(SHARED)))
        needed = self._with_origins(self.runs().keys() - ended)
        never_begun, deleted = self._without_record()
        going = (ended | self._set_aside().keys() | never_begun | deleted) - needed
        saved = self._checkpoints(going).keys()
        used = self._used(going, with_checkpoints=bool(saved))
        named = mentions.among(saved, used.checkpoints)
        return Plan(
            runs=sorted(ended - needed),
            origins=sorted(ended & needed),
            linked=sorted(linked.intersection(chosen)),
            chunks=chunks - used.chunks,
            checkpoints=saved - named,
            named=collections.Counter(map(runs.run_of_key, named)),
        )

    def mark(self, plan: Plan) -> None:
        """Set aside what the plan names. Nothing is lost until a later `sweep`."""
        batch = f"{time.time_ns() // 1000}-{os.urandom(4).hex()}"
        debug.log("gc sets aside %d runs, and %d chunks in the batch %s", len(plan.runs), len(plan.chunks), batch)
        waiting = {each for earlier in self._batches().values() for each in earlier.get("checkpoints", ())}
        for records in map(self._records, plan.runs):
            run = records.run_record.read()
            if run:
                records.set_aside.overwrite({**run, "set_aside": time.time()})
                records.run_record.delete()
        _each(retention.mark, map(self._records, plan.origins))
        self._drop_packages(plan.chunks)
        _each(lambda sha: self._store.move(f"{SHARED}/{sha}", f"{TRASH}/{batch}/{sha}"), plan.chunks)
        self._seal(batch, plan.checkpoints - waiting)

    def sweep(self, grace: float, dry_run: bool = False) -> Swept:
        """Delete what has been set aside for long enough, and put back what is in use after all.

        `grace` covers those who write before they have a run: a launcher at its start, or a deployment.
        """
        now = time.time()
        due_batches, waiting = self._due_batches(now, grace)

        aside = self._set_aside()
        young = {name: since for name, since in aside.items() if now < since + grace}
        if young:
            waiting.append(Waiting(max(young.values()) + grace, []))
        visible = self.runs().keys() if aside else set()
        needed = self._with_origins(visible) & aside.keys()
        never_begun, deleted = self._without_record()
        unneeded = aside.keys() - self._with_origins({*visible, *young})
        doomed = sorted(unneeded | never_begun)
        gone = {*doomed, *deleted}

        listed = {each for batch in due_batches.values() for each in batch.get("checkpoints", ())}
        due_checkpoints = {each for each in listed if runs.run_of_key(each) in gone}
        used = self._used(gone, with_checkpoints=bool(due_checkpoints)) if due_batches else Used(set(), set())
        dead = {sha for batch in due_batches.values() for sha in batch["chunks"]} - used.chunks

        if not dry_run:
            debug.log("gc puts back %d runs, and deletes %d runs and %d chunks", len(needed), len(doomed), len(dead))
            _each(self._restore, needed)
            self._delete(doomed)
            self._delete_checkpoints(due_checkpoints - mentions.among(due_checkpoints, used.checkpoints))
            retention.sweep(map(self._records, self._names()), now - grace)
            self._drop_packages(dead)
            for name, batch in due_batches.items():
                self._empty(name, batch["chunks"], used.chunks)
            for folder in (runs.FLOWS, runs.DEPLOYMENTS, runs.PACKAGES, SHARED, TRASH):
                self._discard_drafts(folder, now - _LONGEST_WRITE)
        return Swept(doomed, len(dead), waiting)

    # Runs.

    def _names(self) -> list[str]:
        return [
            f"{flow}/{run}" for flow in catalog.flow_names(self._store) for run in catalog.run_ids(self._store, flow)
        ]

    def _records(self, name: str) -> RunRecords:
        return RunRecords(self._store, *name.split("/"))

    def _set_aside(self) -> dict[str, float]:
        """Return the runs that are set aside, each with the time at which it was."""
        names = self._names()
        found = _each(lambda name: self._records(name).set_aside.read(), names)
        return {name: record["set_aside"] for name, record in zip(names, found, strict=True) if record}

    def _without_record(self) -> tuple[set[str], set[str]]:
        """Return the folders that hold no run, in two kinds.

        The first were left by launchers that failed long ago, before they wrote their run's record. The second hold
        only the checkpoints of a run that has been deleted.
        """

        def has_no_record(name: str) -> bool:
            records = self._records(name)
            # The run's record is read twice, since it may be renamed in either direction meanwhile.
            return not (records.run_record.read() or records.set_aside.read() or records.run_record.read())

        never_begun: set[str] = set()
        deleted: set[str] = set()
        for records in map(self._records, _filter(has_no_record, self._names())):
            is_old = records.id.isdecimal() and int(records.id) / 1e6 < time.time() - _LONGEST_START
            if not self._own_keys(records):
                deleted.add(str(records))
            elif is_old and not has_launcher(records):
                never_begun.add(str(records))
        return never_begun, deleted

    def _own_keys(self, records: RunRecords) -> list[str]:
        """List what goes with a run: all but its checkpoints."""
        keys = (f"{records.folder}/{key}" for key in self._store.keys(records.folder))
        return [key for key in keys if not key.startswith(f"{records.checkpoints_folder}/")]

    def _with_origins(self, names: Iterable[str]) -> set[str]:
        """Return those runs and the ones that they need.

        A resumed run needs the logs of all runs before it, and a script's run needs those that hold its files.
        """

        def needed(name: str) -> set[str]:
            chain = list(self._records(name).origins())
            is_script = any(run["kind"] == "script" for _, run in chain)
            holders = retention.runs_referred_to(self._records(name)) if is_script else set()
            return {name, *(str(records) for records, _ in chain), *holders}

        return set[str]().union(*_each(needed, names))

    def _second_names(self) -> set[str]:
        """Return the runs that links give more than one name. Deleting one name would delete the others too."""
        if not isinstance(self._store, FolderStore):
            return set()
        places = {name: self._store.real_path(self._records(name).folder) for name in self._names()}
        counts = collections.Counter(places.values())
        return {name for name, place in places.items() if counts[place] > 1}

    def _restore(self, name: str) -> None:
        records = self._records(name)
        aside = records.set_aside.read()
        if aside:
            run = {key: value for key, value in aside.items() if key != "set_aside"}
            records.run_record.claim(cast(Run, run))
            records.set_aside.delete()

    def _delete(self, names: list[str]) -> None:
        doomed = list(map(self._records, names))
        flows = {records.flow for records in doomed}
        entries = {flow: index.entries(self._store, flow) for flow in flows}

        def delete(records: RunRecords) -> None:
            self._remove_users_links(records)
            self._discard_drafts(records.folder, math.inf)
            self._store.delete(records.ended_key)
            entry = entries[records.flow].get(records.id)
            hints = entry.keys if entry else []
            # The record that says it is set aside goes last, so that a later sweep finishes one that was killed.
            own = sorted(self._own_keys(records), key=lambda key: key == records.set_aside.key)
            for key in hints + own:
                self._store.delete(key)

        _each(delete, doomed)

    def _remove_users_links(self, records: RunRecords) -> None:
        """Delete the links that someone has put into a run's folder. What they lead to stays."""
        if isinstance(self._store, FolderStore):
            for name in self._store.folders(records.folder):
                key = f"{records.folder}/{name}"
                if name not in runs.LARGE_FOLDERS and self._store.is_link(key):
                    self._store.delete(key)

    def _discard_drafts(self, folder: str, before: float) -> None:
        if isinstance(self._store, FolderStore):
            self._store.discard_drafts(folder, before)

    # Checkpoints.

    def _checkpoints(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return the keys of those runs' checkpoints, by id."""
        found: dict[str, list[str]] = {}
        for keys in _each(checkpoints.keys_by_id, map(self._records, names)):
            found.update(keys)
        return found

    def _delete_checkpoints(self, ids: set[str]) -> None:
        keys = self._checkpoints(set(map(runs.run_of_key, ids)))

        def delete(checkpoint: str) -> None:
            for key in keys.get(checkpoint, ()):
                self._store.delete(key)

        _each(delete, ids)

    # Chunks.

    def _used(self, without: Collection[str], with_checkpoints: bool) -> Used:
        """Scan all records, except those of these runs, for what they refer to."""
        left_out = set(without)
        keys = [key for key in self._record_keys(runs.FLOWS) if runs.run_of_key(key) not in left_out]
        keys += self._record_keys(runs.DEPLOYMENTS)

        def read(key: str) -> Used | None:
            found = self._references.of_record(key, with_checkpoints)
            if found is not None:
                return found
            renamed = self._other_name(key)
            return self._references.of_record(renamed, with_checkpoints) if renamed else None

        used = Used(set(), set())
        for found in filter(None, _each(read, keys)):
            used.chunks.update(found.chunks)
            used.checkpoints.update(found.checkpoints)
        return used

    def _other_name(self, key: str) -> str | None:
        """Return the key that a run's own record has if another collector has just set it aside, or put it back."""
        if not key.startswith(f"{runs.FLOWS}/") or "/" not in runs.run_of_key(key):
            return None
        records = self._records(runs.run_of_key(key))
        visible = records.run_record.key
        hidden = records.set_aside.key
        return {visible: hidden, hidden: visible}.get(key)

    def _record_keys(self, folder: str) -> list[str]:
        return [f"{folder}/{key}" for key in self._store.keys(folder) if key.endswith(SUFFIX)]

    def _drop_packages(self, going: set[str]) -> None:
        """Delete the shared locks that name one of those chunks. They are a cache, which keeps nothing alive."""
        if not going:
            return
        for key in self._record_keys(runs.PACKAGES):
            used = self._references.of_record(key)
            if used and used.chunks & going:
                self._store.delete(key)

    def _batch_record(self, name: str) -> Record[Batch]:
        return Record(self._store, f"{TRASH}/{name}/{_SEAL}")

    def _batches(self) -> dict[str, Batch]:
        """Return the sealed batches, by name."""
        found = {name: self._batch_record(name).read() for name in self._store.folders(TRASH)}
        return {name: batch for name, batch in found.items() if batch}

    def _due_batches(self, now: float, grace: float) -> tuple[dict[str, Batch], list[Waiting]]:
        """Return the batches that can be emptied, by name, and what each of the others waits for."""
        due = {}
        waiting = []
        for name, batch in self._batches().items():
            busy = [run for run in batch["busy"] if _is_busy(self._records(run))]
            if busy or now < batch["time"] + grace:
                waiting.append(Waiting(batch["time"] + grace, busy))
            else:
                due[name] = batch
        return due, waiting

    def _seal(self, own: str, checkpoint_ids: set[str]) -> None:
        """Note who is writing, now that the chunks have been moved. This also seals a killed collector's batch."""
        listed = {name: self._store.keys(f"{TRASH}/{name}") for name in self._store.folders(TRASH)}
        unsealed = {name: keys for name, keys in listed.items() if keys and _SEAL + SUFFIX not in keys}
        if not unsealed and not checkpoint_ids:
            return
        busy = _filter(lambda name: _is_busy(self._records(name)), self._names())
        batches = {name: Batch(time=time.time(), chunks=chunks, busy=busy) for name, chunks in unsealed.items()}
        if checkpoint_ids:  # in a batch of their own, since another collector may have sealed that of the chunks
            ids = sorted(checkpoint_ids)
            batches[f"{own}-checkpoints"] = Batch(time=time.time(), chunks=[], busy=busy, checkpoints=ids)
        for name, batch in batches.items():
            self._batch_record(name).create(batch)

    def _empty(self, batch: str, chunks: list[str], live: set[str]) -> None:
        """Put the batch's live chunks back, and delete the others."""

        def settle(sha: str) -> None:
            key = f"{TRASH}/{batch}/{sha}"
            if sha in live:
                self._store.move(key, f"{SHARED}/{sha}")
            else:
                self._store.delete(key)

        _each(settle, chunks)
        self._batch_record(batch).delete()


def _is_busy(records: RunRecords) -> bool:
    """Return whether anything may still write for the run."""
    return not records.end() and (has_launcher(records) or bool(records.open_attempts()))


def _filter(holds: Callable[[T], bool], items: list[T]) -> list[T]:
    return list(itertools.compress(items, _each(holds, items)))


def _each(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    return fetching.in_threads(work, items, _THREADS)
