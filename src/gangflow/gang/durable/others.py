"""Keeps what a script writes in a pod's working folder, outside its durable folders. It is never restored."""

import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable

from gangflow.core.folders import Entries, content_of
from gangflow.core.records import FORMAT
from gangflow.gang.durable.batch import Batch
from gangflow.gang.durable.kernel import Watcher
from gangflow.gang.durable.layout import FOLDER, Layout, Stored
from gangflow.gang.durable.merge import duplicate_name
from gangflow.gang.durable.roots import Place
from gangflow.gang.durable.tracker import Ending, Tracker
from gangflow.gang.durable.upload import Uploader
from gangflow.store.cuts import Objects, read_list
from gangflow.store.runs import RunRecords

LIMIT = 1 << 30  # bytes, for all nodes together


class Others:
    """The other files of one pod, through all its attempts. Every call blocks."""

    def __init__(self, records: RunRecords, name: str, place: Place, left_out: Collection[str]) -> None:
        """`name` is the node and the attempt in which the pod joined."""
        assert place.code
        self._records = records
        self._name = name
        self._place = place
        self._layout = Layout({".": place.code}, left_out)
        self._stored = {name: Stored(stamp, None) for name, stamp in self._layout.listing().items()}
        self._objects = Objects(records.store, f"{records.other_objects_folder}/{name}")
        self._uploader = Uploader(self._objects)
        self._keys: set[str] = set()
        self._is_recorded = True
        self._lock = threading.Lock()  # for the tracker; it is not held during an upload
        self._watcher: Watcher | None = None
        self._tracker: Tracker

    def begin(self, sentinels: str, pids: Callable[[], Iterable[int]]) -> None:
        with self._lock:
            self.end()
            self._watcher = Watcher(self._layout, sentinels)
            self._watcher.watch(["."])
            self._tracker = Tracker(self._layout, self._stored, self._watcher, pids)

    def end(self) -> None:
        if self._watcher:
            self._watcher.close()

    def note_given(self, paths: Collection[str]) -> None:
        """Take these paths as they are now for part of the code, unless the script's own version is stored."""
        with self._lock:
            for name, stamp in self._layout.listed(paths).items():
                if name in self._stored and self._stored[name].entry:
                    continue
                if stamp:
                    self._stored[name] = Stored(stamp, None)
                else:
                    self._stored.pop(name, None)

    def note_stop(self) -> None:
        with self._lock:
            self._tracker.note_stop()

    def measure(self) -> tuple[int, str | None]:
        """Return how many bytes could be kept of what the script has written, and the largest such file."""
        with self._lock:
            self._tracker.look()
            sizes = self._written()
        totals = itertools.accumulate(sorted(sizes.values()))
        largest = max(sizes, key=sizes.__getitem__, default=None)
        return max((total for total in totals if total <= LIMIT), default=0), largest and self._shown(largest)

    def keep(self, allowance: int, ending: Ending | None) -> list[str]:
        """Store what fits, and return the files that do not. `ending` is given once the ranks have ended."""
        tracker = self._tracker
        with self._lock:
            tracker.look()
            held_back = tracker.unfinished() if not ending else self._torn(ending)
            chosen, too_large = self._choose(allowance, held_back)
            has_removed = any(self._stored[name].entry for name in tracker.removed())
            tracker.operations.clear()
            batch = Batch(tracker, chosen, self._place.shared) if chosen or has_removed else None
        if batch:
            batch.upload(self._uploader)
            with self._lock:
                batch.commit()
            self._is_recorded = False
        if not self._is_recorded:
            self._record()
        return too_large

    def _torn(self, ending: Ending) -> set[str]:
        """Return the torn files to hold back.

        A part of a file is better than none, but worse than a whole older one.
        """
        torn = self._tracker.torn(ending.was_killed) if ending.has_failed else set()
        return torn & self._stored.keys()

    def _written(self) -> dict[str, int]:
        """Return the size of each file that the script has written, as of the last look."""
        return {
            name: stamp.size
            for name, stamp in self._tracker.listing.items()
            if stamp != FOLDER and self._stored.get(name) != Stored(stamp, None)
        }

    def _choose(self, allowance: int, held_back: set[str]) -> tuple[list[str], list[str]]:
        """Return the changed files that fit, smallest first, and those that do not."""
        sizes = self._written()
        kept = {name: each.stamp.size for name, each in self._stored.items() if each.entry and name in sizes}
        room = allowance - sum(kept.values())
        chosen = []
        too_large = []
        for name in sorted(self._tracker.changed() & sizes.keys(), key=sizes.__getitem__):
            growth = sizes[name] - kept.get(name, 0)
            if growth > max(room, 0):
                too_large.append(self._shown(name))
            elif name not in held_back:
                room -= growth
                chosen.append(name)
        return chosen, too_large

    def _record(self) -> None:
        entries = {self._shown(name): each.entry for name, each in self._stored.items() if each.entry}
        listed, keys = self._objects.write_list(entries, self._keys)
        self._records.other_files[self._name].overwrite({"format": FORMAT, **listed})
        unused = (self._keys | self._uploader.written) - keys
        self._keys = keys
        self._is_recorded = True
        self._uploader.written.clear()
        self._uploader.forget(unused)
        self._objects.delete(unused)

    def _shown(self, name: str) -> str:
        return os.path.relpath(self._layout.path(name), self._place.cwd)


def read(records: RunRecords) -> Entries:
    """Return the other files of all pods. The lowest node's last pod keeps a name, and others lie under `node-N`."""

    def order(name: str) -> tuple[int, int]:
        node, attempt = map(int, name.split("-"))
        return node, -attempt

    found: Entries = {}
    for name in sorted(records.other_files.names(), key=order):
        entries, _ = read_list(records.store, records.other_files[name].read() or {})
        for path, entry in entries.items():
            if content_of(found.setdefault(path, entry)) != content_of(entry):
                found[duplicate_name(path, order(name)[0], ["."], found)] = {**entry, "is_duplicate": True}
    return found
