"""Has a spare's pod fetch each new checkpoint, so that its first attempt fetches only what has changed since.

A script's cut is restored into its folders. A step's files wait in a folder of their own, by their hashes, where
`current.checkpoint.load` looks first. Nothing depends on this: the attempt fetches whatever is missing.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gangflow.core import debug
from gangflow.core.aio import Changes
from gangflow.core.gang import TaskSpec
from gangflow.exception import StoreError
from gangflow.gang.agent.config import POD_FETCHED
from gangflow.gang.agent.services import AgentServices
from gangflow.store.checkpoints import Checkpoints, Entry, complete_shards
from gangflow.store.location import RELAY, is_bucket
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.gang.agent.disk import Disk

_OF_ALL_RANKS_BYTES = 1 << 30  # a spare cannot know whose files it will need, and its disk is sized for one rank's


class Prefetcher:
    """Fetches one checkpoint at a time, and passes over those that a newer one has followed meanwhile."""

    def __init__(self, services: AgentServices, open_disk: Callable[[], "Disk"]) -> None:
        self._services = services
        self._open_disk = open_disk
        self._changes = Changes()
        self._wanted: tuple[TaskSpec, str | None] | None = None
        self._is_called_off = threading.Event()

    def want(self, task: TaskSpec, cut: str | None) -> None:
        """Fetch a script's cut, or with none a step's latest checkpoint."""
        self._wanted = (task, cut)
        self._is_called_off.clear()
        self._changes.notify()

    def call_off(self) -> None:
        """Begin no more fetching, as an attempt begins."""
        self._wanted = None
        self._is_called_off.set()

    async def run(self) -> None:
        while True:
            await self._changes.until(lambda: self._wanted)
            assert self._wanted
            task, cut = self._wanted
            self._wanted = None
            try:
                if cut:
                    await self._open_disk().fetch(task, cut)
                elif is_bucket(task["store"]) or task["store"] == RELAY:
                    records = await self._services.store.records(task)
                    await asyncio.to_thread(fetch_latest, task, records, Path(POD_FETCHED), self._is_called_off)
            except (StoreError, OSError) as error:
                debug.log("a checkpoint is not fetched ahead: %s", error)  # it may have been pruned meanwhile


def fetch_latest(task: TaskSpec, records: RunRecords, folder: Path, is_called_off: threading.Event) -> None:
    """Make the folder hold the files that a rank of the step is likely to load."""
    wanted: dict[str, tuple[Checkpoints, Entry, Any]] = {}
    size = 0
    for series, entry, record in _latest(task, records):
        files = {file["sha"]: file for file in record["files"].values() if file["sha"] not in wanted}
        size += sum(file["size"] for file in files.values())
        if wanted and size > _OF_ALL_RANKS_BYTES:
            break
        wanted |= {sha: (series, entry, file) for sha, file in files.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name in set(os.listdir(folder)) - wanted.keys():
        (folder / name).unlink()
    for sha, (series, entry, file) in wanted.items():
        if is_called_off.is_set():
            return
        if not (folder / sha).exists():
            series.restore(entry, file, folder / sha)
    debug.log("fetched a checkpoint ahead: %d files", len(wanted))


def _latest(task: TaskSpec, records: RunRecords) -> Iterator[tuple[Checkpoints, Entry, dict[str, Any]]]:
    """Yield each rank's latest whole checkpoint, newest first, and then the shards of the latest sharded one."""
    for run in (records.id, *task["work"]["earlier_runs"]):
        series = Checkpoints.of_inputs(RunRecords(records.store, records.flow, run), task["task"], task["lineage"])
        entries = series.entries()
        whole = [entry for entry in reversed(entries) if not entry.shards]
        shards = [entry for parts in complete_shards(entries)[::-1] for entry in parts]
        found = set()
        for entry in (*whole, *shards):
            record = None if (entry.rank, entry.shards) in found else series.describe(entry)
            if record and record.get("latest", True):
                found.add((entry.rank, entry.shards))
                yield series, entry, record
        if found:
            return
