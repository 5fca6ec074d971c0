"""Writes the leader's cuts: merges the nodes' parts, commits them, and deletes what no kept cut needs.

- A cut's record is written after all of its objects, and deleted before them. So every record can be restored.
- A cut is *whole* if a shared disk could have held it. Only an attempt's last cut may be stored without being whole. It
  can then be read, and is never restored.
- `base` is the whole cut that the nodes' next changes build on. It is never deleted.
- Cuts with the same *save* number differ only in what shows no progress, such as logs. `history` keeps the last few
  saves, so a growing log never pushes a checkpoint out.
- Nothing is written once the attempt has a verdict, because another leader has then taken over.

A cut's objects belong to its run, and not to the shared blobs. So the leader can delete old saves as it goes, with no
lock against other writers.
"""

import math
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.core.folders import Cut, Folder, size_of, total_size
from gangflow.exception import StoreError
from gangflow.gang.durable import followed, history
from gangflow.gang.durable.checkpoints import Checkpoint, CheckpointFinder
from gangflow.gang.durable.merge import Delta, Merged, Owner
from gangflow.gang.durable.node import LastPart, Part
from gangflow.store.cuts import Cuts, State
from gangflow.store.runs import RunRecords

_CLOCK_SECONDS = 0.01
_SMALL = 4096  # bytes
_STARTING_CUTS = 3  # a script that has saved this often is past its start


class Committed(NamedTuple):
    """What the nodes are told after a commit."""

    name: str | None  # of the cut that the nodes now build on
    deleted: list[str]  # keys that they may no longer refer to
    dropped: list[Owner]


class Ledger:
    """The cuts that one attempt writes. Every call blocks."""

    def __init__(self, records: RunRecords, task: str, attempt: int, folders: list[Folder], host: str | None) -> None:
        self._cuts = Cuts(records)
        self._attempt = attempt
        self._folders = folders
        self._host = host
        self._verdict = records.verdict(task, attempt)
        self.states = self._cuts.all()
        self._present = self._cuts.objects.keys() if attempt else set()  # a lost attempt may have left some behind
        self._present.update(*(state.keys for state in self.states))
        self._began = time.time()
        self._number = 0
        self.base: State | None = None
        self._merged = Merged({}, [])
        self.has_saved = False
        self._small_saves = 0
        self.finder = CheckpointFinder()
        self.checkpoint: Checkpoint | None = None  # the newest in a whole cut, until the leader takes it

    def build_on(self, base: State | None) -> None:
        """Make this the state that the nodes' changes apply to."""
        self.base = base
        self.has_saved = False
        self.checkpoint = None
        self._merged = Merged(dict(base.entries) if base else {}, [folder["name"] for folder in self._folders])

    def mark_start(self) -> Committed:
        """Record that an attempt writes in a user's folders from now on, in case it is killed before its first cut."""
        self._began = time.time()
        self.base = self._write(self._merged, {}, self._began, is_whole=True, is_final=False)
        return Committed(self.base.name, [], [])

    def commit(self, parts: Mapping[int, Part], moment: float) -> Committed | None:
        """Commit the parts as one cut. Return None if they make no state that a shared disk held."""
        merged = self._merge(parts)
        if not merged.is_whole:
            debug.log("no cut: a node's part of a renamed folder was overwritten before it was pinned")
            return None
        if merged.entries != self._merged.entries:
            self.base = self._write(merged, parts, moment, is_whole=True, is_final=False)
        self._merged = merged
        return Committed(self.base.name if self.base else None, self._prune(), merged.dropped)

    def conclude(self, parts: Mapping[int, LastPart], lost: Mapping[int, bool]) -> bool:
        """Commit an attempt's last cut, and say whether nothing was written that cannot be restored.

        `lost` has the nodes that gave no part, each with whether it was known to have unstored changes.
        """
        parts = _without_late_folders(parts)
        merged = self._merge(parts)
        is_whole = merged.is_whole and self._is_whole(parts, lost, merged)
        is_changed = merged.entries != self._merged.entries
        if is_changed or (self._host and self.base):
            state = self._write(merged, parts, time.time(), is_whole, is_final=True)
            if is_whole:
                self.base = state
        if is_whole:
            self._merged = merged
        self._prune()
        return is_whole or not is_changed

    def conclude_earlier(self, found: Collection[LastPart]) -> bool:
        """Commit the last cut of an earlier attempt, whose leader did not. Return as `conclude` does."""
        attempt = max(part["attempt"] for part in found)
        parts = {part["node"]: part for part in found if part["attempt"] == attempt}  # the nodes may be others by now
        first = next(iter(parts.values()))
        named = {state.name: state for state in self.states}
        own = [state for state in self.states if state.cut["attempt"] >= attempt and state.cut["is_whole"]]
        if own:
            self.build_on(own[-1])
        else:
            self.build_on(named.get(first["base"] or ""))
        return self.conclude(parts, {node: False for node in range(first["nodes"]) if node not in parts})

    def _is_whole(self, parts: Mapping[int, LastPart], lost: Mapping[int, bool], merged: Merged) -> bool:
        """Whether an attempt's last parts make a state that may be restored."""
        base = self.base
        if any(part["is_mixed"] or part["base"] != (base.name if base else None) for part in parts.values()):
            return False
        deltas = [part["delta"] for part in parts.values()]
        # A log may run ahead of a doubted file only where the cut has a save that would otherwise be lost.
        has_save = any(delta["saved"] or delta["operations"] for delta in deltas)
        if any(_last_change(delta, with_logs=not has_save) >= _first_doubt(parts) for delta in deltas):
            return False
        is_torn = any(part["torn"] for part in parts.values())
        if is_torn and total_size(merged.entries) < 0.75 * total_size(self._merged.entries):
            return False  # the old save was deleted to make room for one that was never finished
        if not lost:
            return True
        # What the others saved on being stopped needs nothing of a node that never writes.
        has_writer = any(lost.values()) or bool(base and lost.keys() & set(base.cut["writers"]))
        return not has_writer and all(part["is_after_stop"] for part in parts.values())

    def _main_file(self, parts: Mapping[int, Part]) -> tuple[str, int] | None:
        """Return the largest file that is saved in these parts, with its size, or None if they show no progress.

        A script that fails on the state that it restored may still write the same few files at each start.
        """
        deltas = [part["delta"] for part in parts.values()]
        sizes = {name: size_of(delta["written"][name][0]) for delta in deltas for name in delta["saved"]}
        if not sizes:
            return None
        largest = max(sizes, key=sizes.__getitem__)
        last = self.base.cut["main_file"] if self.base else None
        if self.base and last and not self.has_saved and sizes[largest] < max(last[1] / 2, _SMALL):
            rewritten = set(map(followed.pattern, self.base.entries)) - {followed.pattern(last[0])}
            self._small_saves += 1
            if self._small_saves < _STARTING_CUTS and rewritten.issuperset(map(followed.pattern, sizes)):
                return None
        return largest, sizes[largest]

    def _emptied_at(self, merged: Merged, moment: float) -> float | None:
        """Return when the script deleted its last save, if it has not made another since."""
        base = self.base
        if not base or not base.cut["main_file"] or base.cut["main_file"][0] in merged.entries:
            return None
        is_emptied = total_size(merged.entries) < total_size(base.entries) / 2
        return base.cut["emptied_at"] or (moment if is_emptied else None)

    def duplicate(self) -> str | None:
        """Return where a node's own version of a file is kept, if one is."""
        return self._merged.duplicate()

    def _merge(self, parts: Mapping[int, Part]) -> Merged:
        self._present.update(*(part["keys"] for part in parts.values()))
        return self._merged.after({node: part["delta"] for node, part in parts.items()})

    def _write(self, merged: Merged, parts: Mapping[int, Part], moment: float, is_whole: bool, is_final: bool) -> State:
        if self._verdict.exists():
            raise StoreError("Another leader has taken over.")
        base = self.base.cut if self.base else None
        has_succeeded = is_final and not any(part.get("has_failed") for part in parts.values())
        save = base["save"] if base else 0
        main = self._main_file(parts) if is_whole else None
        if main:
            save = 1 + max((state.cut["save"] for state in self.states), default=0)
        writers = {owner.node for owner in merged.owners.values()}
        contended = {name for part in parts.values() for name in part["contended"]}
        is_same_host = base is not None and base["host"] == self._host
        cut: Cut = {
            "time": moment,
            "saved_at": base["saved_at"] if base and save == base["save"] else moment,
            "attempt": self._attempt,
            "save": save,
            "main_file": main or (base["main_file"] if base else None),
            "emptied_at": None if main or has_succeeded else self._emptied_at(merged, moment),
            "is_whole": is_whole,
            "is_final": is_final,
            "folders": self._folders,
            "writers": sorted(writers.union(base["writers"] if base else ())),
            "host": self._host,
            "contended": sorted(contended.union(base["contended"] if base and is_same_host else ())),
            "began": self._began,
            "failures": base["failures"] if base and save == base["save"] else 0,
        }
        self._number += 1
        state = self._cuts.write(f"{self._attempt + 1}-{self._number}", cut, merged.entries, self._present)
        debug.log("wrote the cut %s: save %d, whole %s, final %s", state.name, save, is_whole, is_final)
        self.has_saved = self.has_saved or main is not None
        if is_whole:
            deltas = [part["delta"] for part in parts.values()]
            names = [folder["name"] for folder in self._folders]
            self.checkpoint = self.finder.in_cut(deltas, names) or self.checkpoint
        self.states.append(state)
        self._present |= state.keys
        return state

    def _prune(self) -> list[str]:
        """Delete the cuts that are not kept, and return the keys of the objects that went with them.

        What cannot be deleted now only takes space, and a later attempt frees it.
        """
        kept = history.to_keep(self.states, self.base.name if self.base else None)
        going = [state for state in self.states if state.name not in kept]
        unused = self._present.difference(*(state.keys for state in self.states if state.name in kept))
        try:
            for state in going:
                self._cuts.delete(state.name)
                self.states.remove(state)
        except StoreError as error:
            debug.log("old cuts are not deleted: %s", error)
            return []
        self._present -= unused
        with ignoring(StoreError):
            self._cuts.objects.delete(unused)
        return sorted(unused)


def _first_doubt(parts: Mapping[int, LastPart]) -> float:
    """Return the time from which on a change may depend on a file that is left out."""
    doubts = [part["doubted_at"] for part in parts.values() if part["doubted_at"]]
    return min(doubts, default=math.inf) - _CLOCK_SECONDS


def _without_late_folders(parts: Mapping[int, LastPart]) -> dict[int, LastPart]:
    """Leave out the empty folders that were made after a file that is left out."""
    doubt = _first_doubt(parts)
    kept = {}
    for node, part in parts.items():
        late = {name for name, moment in part["empty_folders"].items() if moment >= doubt}
        kept[node] = part.copy()
        kept[node]["delta"] = part["delta"].copy()
        kept[node]["delta"]["written"] = {
            name: write for name, write in part["delta"]["written"].items() if name not in late
        }
    return kept


def _last_change(delta: Delta, with_logs: bool) -> float:
    """Return the time of the last write or operation."""
    times = [operation[0] for operation in delta["operations"]]
    for name, (_, _, moment) in delta["written"].items():
        if with_logs or not (followed.is_log(name) or followed.is_table(name)):
            times.append(moment)
    return max(times, default=0)
