"""Decides which of a task's checkpoints are one rank's to load.

A name that one rank saves under holds the state of the whole gang. A name that several save under holds a state for
each of them, and no rank is given another's.

A gang may fail before its slower ranks have saved. So a rank other than 0 counts as the only saver only once it has
gone on saving, in one attempt, with no other rank doing so.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from gangflow.exception import GangflowError
from gangflow.store.checkpoints import Checkpoints, Entry, complete_shards

Stored = tuple[Checkpoints, Entry]
_SEVERAL_NAMES = 4  # fewer may be the parts of one state, such as a model and its optimizer


class Saved:
    """A task's stored checkpoints, as one rank sees them."""

    def __init__(
        self, chain: list[Checkpoints], rank: int, size: int, nproc: int, counts: Callable[[Checkpoints, Entry], bool]
    ) -> None:
        """`chain` has the task's series in each run, newest first. `counts` chooses among their whole checkpoints."""
        self._chain = chain
        self._rank = rank
        self._size = size
        self._nproc = nproc
        self._whole: list[Stored] = []  # both newest first
        self._shards: list[Stored] = []  # the first part stands for a checkpoint of another size
        self._savers: dict[int, set[int]] = {}  # by group
        self._repeated: set[int] = set()  # the groups that a rank has saved to again within an attempt
        self._most_names = 0  # that one rank has saved under within an attempt
        for series in chain:
            entries = series.entries()
            whole = [entry for entry in reversed(entries) if not entry.shards and counts(series, entry)]
            announced = series.announced() if size > 1 else []
            for entry in (*whole, *(entry for entry in announced if counts(series, entry))):
                self._savers.setdefault(entry.group, set()).add(entry.rank)
            self._note_repeats(series, whole, announced, counts)
            self._whole += [(series, entry) for entry in whole]
            for parts in reversed(complete_shards(entries)):
                self._shards.append((series, parts[rank if len(parts) == size else 0]))

    def listed(self) -> list[Stored]:
        """Return all that this rank may load, newest first."""
        if self._shards:
            self._check_size(*self._shards[0])
        shards = [(series, entry) for series, entry in self._shards if entry.shards == self._size]
        found = [*shards, *((series, entry) for series, entry in self._whole if self._is_mine(entry))]
        found.sort(key=lambda stored: stored[1], reverse=True)
        found.sort(key=lambda stored: self._chain.index(stored[0]))
        return found

    def latest(self, shard: bool) -> tuple[Checkpoints, Entry, dict[str, Any]] | None:
        """Return the checkpoint that `load()` gives this rank, with its record."""
        if shard:
            found = _first_latest(self._shards)
            if found:
                self._check_size(found[0], found[1])
            return found
        own = [(series, entry) for series, entry in self._whole if entry.rank == self._rank]
        under_own_name = [(series, entry) for series, entry in own if len(self._savers[entry.group]) == 1]
        if _first_latest(under_own_name):  # as when each rank puts its number into the name
            return _first_latest(own)
        return _first_latest([(series, entry) for series, entry in self._whole if self._is_mine(entry)])

    def _check_size(self, series: Checkpoints, entry: Entry) -> None:
        if entry.shards != self._size:
            afresh = "To start afresh, begin a new run, or name this step to `resume`, without load_policy='eager'"
            raise other_size(series, entry, self._size, afresh)

    def _note_repeats(
        self,
        series: Checkpoints,
        whole: list[Entry],
        announced: list[Entry],
        counts: Callable[[Checkpoints, Entry], bool],
    ) -> None:
        """Note who has gone on saving. The announcement of a second save tells that even after pruning."""
        saves = Counter(entry._replace(number=0) for entry in whole)
        self._repeated.update(entry.group for entry, count in saves.items() if count > 1)
        for entry in announced:
            if entry.number and (entry._replace(number=0) in saves or counts(series, entry)):
                self._repeated.add(entry.group)
        names = Counter((entry.attempt, entry.rank) for entry in saves)
        self._most_names = max([self._most_names, *names.values()])

    def _is_the_gangs(self, group: int) -> bool:
        """Whether the checkpoints under this name hold the state of the whole gang."""
        savers = self._savers[group]
        if len(savers) > 1:
            return False
        if savers == {0} or group in self._repeated:
            return True
        return self._most_names >= _SEVERAL_NAMES and all(each == savers for each in self._savers.values())

    def _is_mine(self, entry: Entry) -> bool:
        savers = self._savers[entry.group]
        if self._is_the_gangs(entry.group):
            return True
        if all(rank % self._nproc == 0 for rank in savers):  # each node's first process saves for its node
            return entry.rank == self._rank - self._rank % self._nproc
        return entry.rank == self._rank


def other_size(series: Checkpoints, entry: Entry, size: int, otherwise: str) -> GangflowError:
    """Return the error for a sharded checkpoint that a gang of this size has no part of."""
    return GangflowError(
        f"current.checkpoint: run {series.records} saved this sharded checkpoint with {entry.shards} ranks, and the "
        f"step now has {size}. Give it {entry.shards} again, by num_parallel and nproc_per_node. {otherwise}."
    )


def _first_latest(candidates: list[Stored]) -> tuple[Checkpoints, Entry, dict[str, Any]] | None:
    """Return the first that still exists and was not saved with `latest=False`."""
    for series, entry in candidates:
        record = series.describe(entry)
        if record and record.get("latest", True):
            return series, entry, record
    return None
