"""Notes when things happen in one attempt, and what it has saved. The budgets and goodput are worked out from that.

All moments are read from the leader's monotonic clock. The record goes into the verdict, and is also stored while the
attempt runs, for whoever has to write the verdict if this leader is lost.
"""

import asyncio
import collections
import hashlib
import itertools
import os
from collections.abc import Iterable

from gangflow.core.aio import Changes, now
from gangflow.core.debug import ignoring
from gangflow.core.records import Saves, Start, Timing, first_timing
from gangflow.exception import StoreError
from gangflow.store.records import Record

_STORING_SECONDS = 5.0  # between writes of the record
_PAUSE_SECONDS = 1.0  # and at least, however often checkpoints come
_CLOCK_SECONDS = 0.5  # a file's time may be this far off
_MOST_SMALL_FILES = 64
_RECENT = 256  # checkpoints, from which their usual interval is taken


class Timer:
    """The timing of one attempt."""

    def __init__(self, start: Start, record: Record[Timing]) -> None:
        self._timing = first_timing(start)
        self._record = record
        self._began = now()
        self._changes = Changes()
        self._is_stored = True
        self._is_stalled = False
        self._first_save = 0.0
        self.saved = 0.0  # when the last checkpoint was stored, by the loop's clock
        self._saves: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._digests: dict[int, str] = {}  # of each rank's last checkpoint
        self._shards: dict[int, dict[int, str]] = {}  # by number and rank, until all ranks have saved theirs
        self._small_files: dict[str, list[float]] = {}
        self.checkpoints = 0

    async def until_more_than(self, checkpoints: int) -> None:
        await self._changes.until(lambda: self.checkpoints > checkpoints)

    def note_release(self) -> None:
        self._timing["released"] = self._since(now())

    def note_stop(self, fault: float | None, is_stalled: bool) -> None:
        """Note that the ranks are told to stop. `fault` is the last sign of life of a gang that has failed."""
        self._is_stalled = is_stalled
        if fault is not None:
            self._timing["worked"] = max(self._since(fault), self._timing["released"] or 0)
            self._timing["noticed"] = self._since(now())

    def note_shard(self, rank: int, digest: str, number: int, size: int) -> None:
        """Note a rank's part of a checkpoint, which counts once all `size` ranks have saved theirs."""
        parts = self._shards.setdefault(number, {})
        parts[rank] = digest
        if len(parts) == size:
            self.note_checkpoint(_combined(self._shards.pop(number)))

    def note_checkpoint(self, digest: str, rank: int = 0, age: float = 0.0) -> None:
        """Note a checkpoint that was written `age` seconds ago, and is stored now."""
        moment = self._since(now() - age)
        if self._answers_stall(moment):
            return  # a save on SIGTERM must not keep a task alive that always stalls
        if self._saves:
            moment = max(moment, self._saves[-1])
        else:
            self._first_save = moment
        self._saves.append(moment)
        self.checkpoints += 1
        self.saved = now()
        self._digests[rank] = digest
        self._is_stored = False
        self._changes.notify()

    def note_small_file(self, pattern: str, age: float) -> None:
        """Note a save of a file that may turn out to be a checkpoint, by the pattern of its name."""
        moment = self._since(now() - age)
        if self._answers_stall(moment):
            return
        files = self._small_files
        key = hashlib.sha256(os.fsencode(pattern)).hexdigest()[:8]
        files[key] = [*files.get(key, ()), moment]
        if len(files) > _MOST_SMALL_FILES:
            del files[min(files, key=lambda each: len(files[each]))]  # the oldest of those that were saved least

    def timing(self, code: float | None = None) -> Timing:
        """Return the record up to now. `code` is how long the user's code has run, once it has returned."""
        timing = self._timing.copy()
        timing["ended"] = self._since(now())
        if timing["noticed"] is None:
            returned = timing["ended"] if code is None else (timing["released"] or 0) + code
            timing["worked"] = round(min(returned, timing["ended"]), 4)
        timing["saves"] = self._summary()
        if self._small_files:
            timing["small_files"] = dict(self._small_files)
        return timing

    async def keep_storing(self) -> None:
        """Store the record until cancelled. A brief attempt with no checkpoint costs no write."""
        while True:
            await self._changes.until(lambda: not self._is_stored, _STORING_SECONDS - _PAUSE_SECONDS)
            self._is_stored = True
            with ignoring(StoreError):  # the next write makes up for it
                await asyncio.to_thread(self._record.overwrite, self.timing())
            await asyncio.sleep(_PAUSE_SECONDS)

    def _answers_stall(self, moment: float) -> bool:
        return self._is_stalled and moment >= (self._timing["noticed"] or 0) - _CLOCK_SECONDS

    def _summary(self) -> Saves | None:
        if not self._saves:
            return None
        noticed = self._timing["noticed"]
        routine = [moment for moment in self._saves if noticed is None or moment < noticed]
        return {
            "first": self._first_save,
            "last": self._saves[-1],
            "interval": _usual_interval(routine),
            "digest": _combined(self._digests),
        }

    def _since(self, moment: float) -> float:
        return round(max(moment - self._began, 0), 4)


def _usual_interval(moments: Iterable[float]) -> float | None:
    """Return the median gap, weighted by its length, so that several saves in one go count as one."""
    gaps = sorted(later - earlier for earlier, later in itertools.pairwise(moments))
    half = sum(gaps) / 2
    for gap, so_far in zip(gaps, itertools.accumulate(gaps), strict=True):
        if so_far >= half:
            return round(gap, 4)
    return None


def _combined(digests: dict[int, str]) -> str:
    return hashlib.sha256(str(sorted(digests.items())).encode()).hexdigest()[:16]
