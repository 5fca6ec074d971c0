"""Stores and prunes a task's checkpoints.

A *series* holds the checkpoints of one task with one set of inputs. Under `checkpoints/SERIES/` of a run lie:

    index/ENTRY.json            a checkpoint's record
    ENTRY/SHA256                its chunks
    held/ATTEMPT-NUMBER.HOLDER  empty: a rank of some attempt, or another run, holds a reference to that checkpoint
    savers/ENTRY                empty: that rank has begun to save under that name, in that attempt (number 0),
                                or has begun a second save (number 1)

The invariants:

- A checkpoint exists once its record does, and a sharded one once every rank's does. The record is written after the
  chunks and deleted before them, so a kill never leaves one that is half there.
- Each entry has chunks of its own, apart from the shared blobs. So deleting them races with no other writer.
- A rank prunes only its own entries, and the chunks that a killed save of an earlier attempt has left.
- Pruning counts only complete checkpoints, and spares those that are held or that something still names.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.store import mentions
from gangflow.store.blobs import CHUNK, Blobs, write_whole
from gangflow.store.records import RecordFolder
from gangflow.store.runs import CHECKPOINTS, FLOWS, RunRecords

_ENTRY = r"\d+(?:-\d+){3,4}"
KEY = rf"{FLOWS}/([^/]+)/([^/]+)/{CHECKPOINTS}/([^/]+)/({_ENTRY})"  # flow, run, series and entry
_STORED = re.compile(r"([^/]+)/(?:index/|held/|savers/)?(\d+-\d+)[-.].*")


class Entry(NamedTuple):
    """One rank's part of a checkpoint. `shards` is 0 for a whole one."""

    attempt: int
    number: int
    rank: int
    shards: int
    group: int = 0  # each is pruned apart from the others

    def __str__(self) -> str:
        parts = self if self.group else self[:-1]
        return "-".join(map(str, parts))

    @classmethod
    def parse(cls, text: str) -> "Entry":
        return cls(*map(int, text.split("-")))


def group_of(name: str | None, latest: bool) -> int:
    """Return the group that a checkpoint is pruned in, so that one named "best" outlives the routine ones."""
    return zlib.crc32(f"{name} {latest}".encode()) if name or not latest else 0


def keys_by_id(records: RunRecords) -> dict[str, list[str]]:
    """List the keys of the run's checkpoints, by the id of each. A record comes before its chunks."""
    folder = records.checkpoints_folder
    found: dict[str, list[str]] = {}
    for key in sorted(records.store.keys(folder), key=lambda key: "/index/" not in key):
        match = _STORED.fullmatch(key)
        if match:
            found.setdefault(f"{folder}/{match[1]}/{match[2]}", []).append(f"{folder}/{key}")
    return found


class Checkpoints:
    """One series of checkpoints. `str()` gives its folder."""

    def __init__(self, records: RunRecords, series: str) -> None:
        self.records = records
        self._folder = f"{records.checkpoints_folder}/{series}"
        self._index: RecordFolder[dict[str, Any]] = RecordFolder(records.store, f"{self._folder}/index")

    def __str__(self) -> str:
        return self._folder

    @classmethod
    def of_inputs(cls, records: RunRecords, task: str, lineage: str) -> "Checkpoints":
        """Return a task's series. With the lineage in its name, only a task with the same inputs finds it again."""
        return cls(records, f"{task}.{lineage}")

    @classmethod
    def of_task(cls, records: RunRecords, task: str) -> "list[Checkpoints]":
        """Return all of a task's series, whatever its inputs were."""
        every = records.store.folders(records.checkpoints_folder)
        return [cls(records, series) for series in every if series.rpartition(".")[0] == task]

    def id_of(self, entry: Entry) -> str:
        """Return the id of the entry's checkpoint, which all of its shards share."""
        return f"{self}/{entry.attempt}-{entry.number}"

    def own_ids(self, named: set[str]) -> set[str]:
        """Return the ids in this series that those ids, exact or loose, stand for."""
        own = {each for each in named if each.startswith(f"{self}/")}
        if any(each.startswith(mentions.ANY_SERIES) for each in named):
            own |= mentions.among(map(self.id_of, self.entries()), named)
        return own

    def save(self, entry: Entry, source: Path, about: dict[str, Any]) -> dict[str, Any]:
        """Store a file or a folder, and return its record, whose `checkpoints` are the ids of those that it names."""
        blobs = self._blobs(entry)
        is_folder = source.is_dir()
        files = {}
        named = mentions.ids_in(json.dumps(about, ensure_ascii=False))
        for path in _files(source) if is_folder else [source]:
            scanner = mentions.Scanner()
            name = path.relative_to(source if is_folder else source.parent).as_posix()
            files[name] = blobs.write(_chunks(path, scanner))
            named |= scanner.ids()
        record = {**about, "is_folder": is_folder, "files": files, "checkpoints": sorted(named)}
        self._index[str(entry)].claim(record)
        return record

    def entries(self) -> list[Entry]:
        """List the entries that have a record, oldest first."""
        return sorted(map(Entry.parse, self._index.names()))

    def describe(self, entry: Entry) -> dict[str, Any] | None:
        """Return the entry's record, or None if it has been pruned."""
        return self._index[str(entry)].read()

    def restore(self, entry: Entry, file: Any, target: Path, fetched: Path | None = None) -> None:
        """Write one of the files in the entry's record to `target`. The folder `fetched` may have it, by its hash."""
        if fetched:
            with ignoring(FileNotFoundError), (fetched / file["sha"]).open("rb") as copy:
                return write_whole(iter(lambda: copy.read(CHUNK), b""), target)
        write_whole(self._blobs(entry).read(file), target)

    def announce(self, entry: Entry, is_again: bool = False) -> None:
        """Record that a rank saves under a name, so that this is known even if its save never ends."""
        self.records.store.put(f"{self}/savers/{entry._replace(number=int(is_again))}", b"")

    def announced(self) -> list[Entry]:
        """List what `announce` has recorded."""
        return list(map(Entry.parse, self.records.store.keys(f"{self}/savers")))

    def hold(self, checkpoint: str, holder: str) -> None:
        """Keep the checkpoint with that id from being pruned."""
        self.records.store.put(self._hold_key(checkpoint, holder), b"")

    def release(self, checkpoint: str, holder: str) -> None:
        """Undo `hold`."""
        self.records.store.delete(self._hold_key(checkpoint, holder))

    def prune(self, saved: Entry, keep: int, needed: set[str], spare_inherited: bool, holders: str = "") -> None:
        """Delete the rank's checkpoints of the same kind as `saved`, except the last `keep` and the `needed` ids.

        Those that are held stay too, if their holder's name begins with `holders`.
        With `spare_inherited`, the newest of the earlier attempts stays, since a slower rank may yet have to load it.
        """
        indexed = self.entries()
        outdated = self._outdated(indexed, saved, keep, needed, spare_inherited, holders)
        for entry in outdated | self._torn(indexed, saved.attempt):
            debug.log("pruning the checkpoint %s/%s", self, entry)
            self._index[str(entry)].delete()
            for chunk in self.records.store.keys(f"{self}/{entry}"):
                self.records.store.delete(f"{self}/{entry}/{chunk}")

    def _outdated(
        self, indexed: list[Entry], saved: Entry, keep: int, needed: set[str], spare_inherited: bool, holders: str
    ) -> set[Entry]:
        alike = [entry for entry in indexed if entry.shards == saved.shards and entry.group == saved.group]
        own = [entry for entry in alike if entry.rank == saved.rank]
        complete = [parts[saved.rank] for parts in complete_shards(alike)] if saved.shards else own
        if not complete:
            return set()
        oldest_kept = complete[-keep:][0]
        older = [entry for entry in own if entry < oldest_kept]
        if not older:
            return set()
        staying = self._held(holders)  # listed after the index: a peer holds one before it saves the next
        staying |= mentions.among(map(self.id_of, older), needed)
        inherited = [entry for entry in complete if entry.attempt < saved.attempt]
        if spare_inherited and inherited:
            staying.add(self.id_of(inherited[-1]))
        return {entry for entry in older if self.id_of(entry) not in staying}

    def _torn(self, indexed: list[Entry], attempt: int) -> set[Entry]:
        """Return the entries of earlier attempts that have chunks and no record, as a killed save leaves them."""
        with_data = {Entry.parse(name) for name in self.records.store.folders(str(self)) if re.fullmatch(_ENTRY, name)}
        return {entry for entry in with_data.difference(indexed) if entry.attempt < attempt}

    def _held(self, holders: str) -> set[str]:
        holds = (key.partition(".") for key in self.records.store.keys(f"{self}/held"))
        return {f"{self}/{place}" for place, _, holder in holds if holder.startswith(holders)}

    def _hold_key(self, checkpoint: str, holder: str) -> str:
        return f"{self}/held/{checkpoint.rpartition('/')[2]}.{holder}"

    def _blobs(self, entry: Entry) -> Blobs:
        return Blobs(self.records.store, f"{self}/{entry}")


def complete_shards(entries: list[Entry]) -> list[list[Entry]]:
    """Return the complete sharded checkpoints, oldest first, each as its parts by rank."""
    parts: dict[Entry, list[Entry]] = {}
    for entry in sorted(entries):
        if entry.shards:
            parts.setdefault(entry._replace(rank=0), []).append(entry)
    return [each for each in parts.values() if len(each) >= each[0].shards]


def _files(folder: Path) -> list[Path]:
    """List every file below the folder. An unreadable subfolder raises, where `os.walk` would leave it out."""

    def fail(error: OSError) -> None:
        raise error

    walk = os.walk(folder, onerror=fail, followlinks=True)
    return [Path(parent, name) for parent, _, names in walk for name in names]


def _chunks(path: Path, scanner: mentions.Scanner) -> Iterator[bytes]:
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(CHUNK), b""):
            scanner.feed(chunk)
            yield chunk
