"""`current.checkpoint`: saves files so that a retry, or a resumed run, can go on from them."""

import builtins
import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from gangflow.core import redaction
from gangflow.core.records import Result
from gangflow.exception import GangflowError
from gangflow.gang.agent.config import POD_FETCHED, SCRATCH
from gangflow.gang.protocol import AttemptSpec, Work
from gangflow.store import mentions
from gangflow.store.catalog import newest_first
from gangflow.store.checkpoints import KEY, Checkpoints, Entry, group_of
from gangflow.store.runs import RunRecords
from gangflow.task.holds import Holds
from gangflow.task.saved import Saved, other_size

KEEP = 3
_EAGER_RUNS = 100  # the newest, which load_policy="eager" looks through
_OTHER_RUN = "run-"  # begins the name of a holder that is no rank of the task

Where = str | os.PathLike[str]


class Info(NamedTuple):
    """Describes a checkpoint. As a dict, it is the reference that `save` returns and `load` takes."""

    name: str | None
    metadata: dict[str, Any]
    attempt: int
    key: str


@contextlib.contextmanager
def _sigterm_deferred() -> Iterator[None]:
    """Run the step's SIGTERM handler after the block, not inside it.

    Such a handler usually saves, and would first overwrite the files that a save or a load is working on.
    """
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGTERM, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if arrived:
            handler(*arrived[0])


class Checkpointer:
    """The type of `current.checkpoint`, for one rank of one attempt."""

    def __init__(
        self, records: RunRecords, attempt_spec: AttemptSpec, flow: object, on_save: Callable[[str, int], None]
    ) -> None:
        task_spec = attempt_spec["task_spec"]
        work = cast(Work, task_spec["work"])
        earlier = (RunRecords(records.store, records.flow, run) for run in work["earlier_runs"])
        self._own = Checkpoints.of_inputs(records, task_spec["task"], task_spec["lineage"])
        self._inherited = [Checkpoints.of_inputs(run, task_spec["task"], task_spec["lineage"]) for run in earlier]
        self._records = records
        self._attempt_spec = attempt_spec
        self._options = work["checkpoint"] or {}
        self._on_save = on_save
        self._rank: int = attempt_spec["rank"]
        self._size: int = task_spec["size"]
        self._keep: int = self._options.get("keep", KEEP)
        self._shards_saved = 0
        self._loads = 0  # calls that asked for the latest
        self._lock = threading.RLock()  # a step may save from several threads
        self._holds = Holds(flow, self, self._keep)
        self._published: set[str] = set()
        self._loaded: set[str] = set()  # the ids of the last one loaded, and of those that it names
        self._last_saved: dict[tuple[int, int], Entry] = {}  # by shards and group
        self._saved_again: set[int] = set()  # groups
        self.info: Info | None = None

    @functools.cached_property
    def directory(self) -> str:
        """An empty folder of this rank's own: what `save()` and `load()` use when given no path."""
        root = self._options.get("temp_dir_root") or f"{self._attempt_spec['folder']}/{SCRATCH}"
        path = os.path.join(root, f"checkpoint-{os.urandom(6).hex()}")
        os.makedirs(path)
        return path

    def refresh_directory(self) -> None:
        """Empty `directory`."""
        shutil.rmtree(self.directory, ignore_errors=True)
        os.makedirs(self.directory, exist_ok=True)

    @property
    def is_loaded(self) -> bool:
        return self.info is not None

    @_sigterm_deferred()
    def save(
        self,
        path: Where | None = None,
        name: str | None = None,
        metadata: dict[str, Any] | None = None,
        latest: bool = True,
        storage_format: str = "files",  # Metaflow's; a "tar" loads as the same files
        *,
        shard: bool = False,
    ) -> dict[str, Any]:
        """Store a file or folder, whole or not at all. Unless it is `latest`, only its reference will load it.

        With `shard`, it is this rank's part of a checkpoint, which counts once every rank has saved as many times.
        """
        source = Path(path or self.directory)
        if not source.exists():
            raise GangflowError(f"current.checkpoint.save: there is no file or folder {source}. Write it first.")
        if not isinstance(name, str | None):
            raise GangflowError("current.checkpoint.save: the name must be a string. Give metadata as metadata=.")
        try:
            about = json.loads(json.dumps({"name": name, "metadata": metadata or {}, "latest": bool(latest)}))
        except (TypeError, ValueError) as error:
            raise GangflowError(f"current.checkpoint.save: metadata must be plain data: {error}.") from None
        about["name"] = _redacted(about["name"])
        about["metadata"] = _redacted(about["metadata"])
        if shard:
            self._shards_saved += 1
            number = self._shards_saved
            shards = self._size
        else:
            number = time.time_ns()
            shards = 0
        entry = Entry(self._attempt_spec["attempt"], number, self._rank, shards, group_of(name, bool(latest)))
        if self._size > 1 and not shard:
            self._announce(entry)
        with self._lock:
            self._publish_holds()
        record = self._own.save(entry, source, {**about, "loads": self._loads})
        self._on_save(_digest(record), number if shard else 0)
        self._prune(entry, set(record["checkpoints"]))
        return self._reference(self._own, entry, about)

    @_sigterm_deferred()
    def load(
        self, reference: Info | Mapping[str, Any] | str | None = None, path: Where | None = None, *, shard: bool = False
    ) -> Path | None:
        """Restore a checkpoint, by default the latest or with `shard` this rank's part of it, and return where.

        Return None if there is none yet.
        """
        if reference:
            self._tell_peers()
            found: tuple[Checkpoints, Entry, dict[str, Any]] | None = self._referred_to(reference, shard)
        else:
            self._loads += 1
            found = self._latest(shard)
        if not found:
            return None
        series, entry, record = found
        if reference and not path:
            self.refresh_directory()
        restored = Path(path or self.directory)
        if record["is_folder"]:
            restored.mkdir(parents=True, exist_ok=True)
        elif restored.is_dir() or (reference and path):
            restored /= next(iter(record["files"]))
        for name, file in record["files"].items():
            series.restore(entry, file, restored / name if record["is_folder"] else restored, Path(POD_FETCHED))
        self.info = _info(series, entry, record)
        self._loaded = {series.id_of(entry), *record.get("checkpoints", ())}
        return restored

    def list(self, name: str | None = None, *, attempt: int | None = None) -> builtins.list[dict[str, Any]]:
        """Return references to what this task has kept, newest first. Where several ranks save, only this rank's."""
        saved = self._saved([self._own, *self._inherited], with_peers=True)
        found = []
        for series, entry in saved.listed():
            record = series.describe(entry)
            if record and _redacted(name) in (None, record["name"]) and attempt in (None, entry.attempt):
                found.append(self._reference(series, entry, record))
        self._tell_peers()
        return found

    def finish(self, result: Result) -> None:
        """Delete the old checkpoints that the step held while it ran, and that none of its artifacts names."""
        if self._size > 1 or not self._last_saved:
            return  # a peer may have been sent a reference, and may not have stored its artifacts yet
        needed = mentions.ids_in(json.dumps(result, ensure_ascii=False)) | self._holds.in_checkpoints()
        for entry in self._last_saved.values():
            self._own.prune(entry, self._keep, needed, spare_inherited=False, holders=_OTHER_RUN)

    def _announce(self, entry: Entry) -> None:
        """Record the first save under a name. Ranks other than 0 record the second too, which `Saved` asks of them."""
        if (0, entry.group) not in self._last_saved:
            self._own.announce(entry)
        elif self._rank and entry.group not in self._saved_again:
            self._own.announce(entry, is_again=True)
            self._saved_again.add(entry.group)

    def _reference(self, series: Checkpoints, entry: Entry, record: Mapping[str, Any]) -> dict[str, Any]:
        info = _info(series, entry, record)
        with self._lock:
            self._holds.hand_out(info.key)
        return info._asdict()

    def _prune(self, saved: Entry, named: set[str]) -> None:
        with self._lock:
            self._holds.note_saved((saved.shards, saved.group), named)
            self._last_saved[saved.shards, saved.group] = saved
            is_known = self._holds.search()
            self._publish_holds()
        if is_known:
            self._own.prune(saved, self._keep, self._loaded, spare_inherited=self._size > 1)

    def _tell_peers(self) -> None:
        """Publish what this rank holds, since it may never save while the rank that does goes on pruning."""
        if self._size > 1:
            with self._lock:
                self._holds.search()
                self._publish_holds()

    def _publish_holds(self) -> None:
        """Record in the store what this rank holds, for its peers and for later attempts."""
        holder = f"{self._attempt_spec['attempt']}-{self._rank}"
        held = self._own.own_ids(self._holds.ids())
        for checkpoint in held - self._published:
            self._own.hold(checkpoint, holder)
        for checkpoint in self._published - held:
            self._own.release(checkpoint, holder)
        self._published = held

    def _saved(self, chain: builtins.list[Checkpoints], with_peers: bool = False) -> Saved:
        counts = (lambda series, entry: True) if with_peers else self._precedes_this_load
        return Saved(chain, self._rank, self._size, self._attempt_spec["task_spec"]["nproc"], counts)

    def _precedes_this_load(self, series: Checkpoints, entry: Entry) -> bool:
        """Whether the checkpoint was saved before its saver came to the `load()` that this rank is making.

        So a slow rank starts where the others did, however far they have got, and a load that follows a save and a
        barrier still gets that save.
        """
        if series is not self._own or entry.attempt < self._attempt_spec["attempt"] or entry.rank == self._rank:
            return True
        if (0, entry.group) in self._last_saved:
            return False  # this rank has its own, and need not read every peer's record
        record = series.describe(entry)
        return bool(record and record["loads"] < self._loads)

    def _latest(self, shard: bool) -> tuple[Checkpoints, Entry, dict[str, Any]] | None:
        others = ([series] for series in self._of_other_runs())
        for chain in itertools.chain([[self._own, *self._inherited]], others):
            found = self._saved(chain).latest(shard)
            if found:
                series, entry, _ = found
                if chain[0] is not self._own and not series.records.end():
                    series.hold(series.id_of(entry), f"{_OTHER_RUN}{self._records.id}")
                return found
        return None

    def _of_other_runs(self) -> Iterator[Checkpoints]:
        if self._options.get("load_policy") != "eager":
            return
        namespace = self._records.run()["namespace"]
        for records, run in itertools.islice(newest_first(self._records.store, self._records.flow), _EAGER_RUNS):
            if records.id != self._records.id and run["namespace"] == namespace:
                yield from Checkpoints.of_task(records, self._attempt_spec["task_spec"]["task"])

    def _referred_to(
        self, reference: Info | Mapping[str, Any] | str, shard: bool
    ) -> tuple[Checkpoints, Entry, dict[str, Any]]:
        key = reference.get("key") if isinstance(reference, Mapping) else getattr(reference, "key", reference)
        match = re.fullmatch(KEY, str(key))
        if not match:
            raise GangflowError(
                f"current.checkpoint.load: {reference!r} is not what save() or list() returned. "
                "To load the latest checkpoint to some place, give that as path=."
            )
        flow, run, name, place = match.groups()
        series = Checkpoints(RunRecords(self._records.store, flow, run), name)
        entry = Entry.parse(place)
        if shard and entry.shards:
            if entry.shards != self._size:
                by_parts = "To divide it anew, load each rank's own reference, without shard=True"
                raise other_size(series, entry, self._size, by_parts)
            entry = entry._replace(rank=self._rank)
        record = series.describe(entry)
        if not record:
            raise GangflowError(
                f"current.checkpoint.load: {key} is gone. Only the last few of each name are kept, and those "
                "that an artifact or a variable of the step refers to. Keep its reference on self."
            )
        return series, entry, record


def _info(series: Checkpoints, entry: Entry, record: Mapping[str, Any]) -> Info:
    return Info(record["name"], record["metadata"], entry.attempt, f"{series}/{entry}")


def _digest(record: Mapping[str, Any]) -> str:
    """Return a value that is equal for checkpoints with the same files and metadata."""
    contents = sorted(file["sha"] for file in record["files"].values())
    return hashlib.sha256(json.dumps([contents, record["metadata"]]).encode()).hexdigest()


def _redacted(data: Any) -> Any:
    """Return plain data with no secret in its strings. A checkpoint's key stays, since it must still load."""
    if isinstance(data, dict):
        return {_redacted(name): _redacted(value) for name, value in data.items()}
    if isinstance(data, list):
        return [_redacted(each) for each in data]
    if isinstance(data, str) and not re.fullmatch(KEY, data):
        return redaction.of_task().text(data)
    return data
