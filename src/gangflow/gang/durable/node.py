"""One node's part in restoring and in taking cuts. Every call blocks, and the agent makes it from a thread.

An attempt begins with `restore`. The leader then calls `look` to learn of changes, and takes a cut with `pin`, `look`,
`upload` and `commit`. `note_stop` comes before the ranks are signalled, and `finish` after they have ended.

At most one batch is pinned at a time, and a new `pin` drops it. Times that leave this module are on the leader's clock.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import TypedDict

from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.core.folders import SENTINELS, Durable
from gangflow.gang.durable import followed
from gangflow.gang.durable.batch import Batch
from gangflow.gang.durable.kernel import Watcher
from gangflow.gang.durable.layout import FOLDER, Stamp, Stored
from gangflow.gang.durable.merge import Delta
from gangflow.gang.durable.others import Others
from gangflow.gang.durable.roots import Place, Roots
from gangflow.gang.durable.tracker import Ending, Status, Tracker
from gangflow.gang.durable.upload import Changed, Uploader
from gangflow.store.cuts import Cuts
from gangflow.store.runs import RunRecords

_FREEING_SECONDS = 30.0  # a node's script has this long to delete its own part of a folder that another has deleted
_CLOSING_TRIES = 5


class Part(TypedDict):
    """A node's part of a cut, once the store has its files."""

    delta: Delta
    keys: list[str]  # the objects that it has written since the last cut
    contended: list[str]


class LastPart(Part):
    """A node's part of an attempt's last cut, with what the leader needs to judge whether that cut is whole."""

    attempt: int
    node: int  # in that attempt, which had so many `nodes`
    nodes: int
    has_failed: bool
    base: str | None  # the cut that the delta builds on
    torn: list[str]  # half written, and so left as they were in that cut
    unprotected: list[str]  # of those, the ones that were there before the script, and so have no copy
    doubted_at: float | None  # one of them may have been finished then, so nothing later is safe without it
    empty_folders: dict[str, float]  # the new ones, each with its time
    is_mixed: bool  # one of those has an earlier content, which does not belong with the rest
    is_after_stop: bool  # all was written after the ranks were told to stop


class Node:
    """The durable folders of one node, through all its attempts."""

    def __init__(self, durable: Durable, place: Place, records: RunRecords, pids: Callable[[], Iterable[int]]) -> None:
        self._place = place
        self._records = records
        self._pids = pids
        self._cuts = Cuts(records)
        self.roots = Roots(durable, place, records)
        self._claims = durable["claims"]
        self._sentinels = f"{place.shared}/{SENTINELS}"
        os.makedirs(self._sentinels, exist_ok=True)
        self._lock = threading.Lock()  # for the tracker; it is not held during an upload
        self._uploader = Uploader(self._cuts.objects)
        self._stored: dict[str, Stored] = {}
        self._restored: set[Stamp] = set()
        self._torn: set[str] = set()
        self._freeing: dict[str, float] = {}
        self._batch: Batch | None = None
        self._attempt = 0
        self._nodes = 1
        self._base: str | None = None
        self._tracker: Tracker
        self.watcher: Watcher | None = None
        self.others: Others | None = None
        self.clock_offset = 0.0  # from the leader's

    def become(self, node: int, nodes: int) -> None:
        """Take this place in the next attempt, which may not be the one in the last."""
        with self._lock:
            self._place = self._place._replace(node=node)
            self._nodes = nodes
            self.roots.become(node)

    def fetch(self, name: str) -> None:
        """Make the folders hold that cut between attempts, so that the next `restore` has little to fetch."""
        state = self._cuts.read(name)
        with self._lock:
            self._drop_batch()
            self._stop_watching()
            self._stored, fetched, _ = self.roots.restore(state, self._stored, self._torn, state.cut["time"])
            self._torn = set()
        debug.log("fetched the cut %s ahead: %d bytes", name, fetched)

    def restore(self, attempt: int, name: str | None, last_seen: float) -> tuple[int, list[str]]:
        """Make the folders hold that cut, and begin to follow them. Returns the bytes fetched, and notices."""
        state = self._cuts.read(name) if name else None
        with self._lock:
            self._attempt = attempt
            self._base = name
            self._stored, fetched, notices = self.roots.restore(state, self._stored, self._torn, last_seen)
            self._restored = {each.stamp for each in self._stored.values()} - {FOLDER}
            self._torn = set()
            self._freeing = {}
            self._uploader = Uploader(self._cuts.objects)
            self._uploader.remember(state.entries if state else {})
            self._stop_watching()
            layout = self.roots.layout
            self.watcher = Watcher(layout, self._sentinels)
            self.watcher.watch([*layout.roots, *(name for name, each in self._stored.items() if each.stamp == FOLDER)])
            self._tracker = Tracker(layout, self._stored, self.watcher, self._pids)
            self._tracker.look()
        self._begin_others(attempt)
        debug.log("restored the cut %s, and fetched %d bytes for it", name, fetched)
        return fetched, notices

    def note_given(self, paths: Collection[str]) -> None:
        """Record that an update has written or removed these, so that they are not taken for the script's work."""
        with self._lock:
            self.roots.note_given(paths)
        if self.others:
            self.others.note_given(paths)

    def look(self) -> Status:
        with self._lock:
            self._tracker.look()
            self._free()
            return self._status()

    def pin(self, saved_at: float) -> tuple[Status, bool]:
        """Look, and pin what has changed. Returns the status, and whether that could be done."""
        with self._lock:
            self._drop_batch()
            tracker = self._tracker
            tracker.look()
            tracker.note_save(saved_at + self.clock_offset)
            status = self._status()
            if not status["hold"] or status["hold"]["since"] is not None:
                with ignoring(Changed):
                    self._batch = Batch(tracker, tracker.changed() - tracker.unfinished(), self._place.shared)
            return status, self._batch is not None

    def upload(self) -> Part:
        """Store what is pinned, and return the node's part of the cut."""
        assert self._batch
        self._batch.upload(self._uploader)
        delta = self._batch.delta(self.roots.given(), self._restored, self.clock_offset)
        return {"delta": delta, "keys": sorted(self._uploader.written), "contended": self.roots.contended()}

    def commit(self, name: str | None, deleted: list[str], dropped: list[str]) -> Status:
        """Record that the batch is in the cut `name`.

        `deleted` are keys that the store no longer has, and `dropped` are files of ours that the state no longer has.
        """
        with self._lock:
            if self._batch:
                self._batch.commit()
            self._batch = None
            self._base = name
            self._uploader.written.clear()
            self._uploader.forget(set(deleted))
            self._freeing.update(dict.fromkeys(dropped, time.time() + _FREEING_SECONDS))
            return self._status()

    def note_stop(self, may_wait: bool = False) -> bool:
        """Record that the ranks are about to be signalled.

        With `may_wait`, return False and record nothing while a file that has no stored copy is being rewritten.
        """
        with self._lock:
            tracker = self._tracker
            if may_wait:
                tracker.look()
                if (tracker.open() - tracker.logs()) & tracker.unprotected():
                    return False
            tracker.note_stop()
        if self.others:
            self.others.note_stop()
        return True

    def finish(self, ending: Ending) -> LastPart:
        """Store and return the node's part of the attempt's last cut, now that its ranks have ended."""
        tracker = self._tracker
        for tries_left in reversed(range(_CLOSING_TRIES)):
            try:
                with self._lock:
                    self._drop_batch()
                    tracker.look()
                    self._torn = set()
                    if ending.has_failed:
                        self._torn = tracker.torn(ending.was_killed) & tracker.changed()
                    self._batch = Batch(tracker, tracker.changed() - self._torn, self._place.shared)
                part = self.upload()
                break
            except Changed as changed:  # by something other than the script, in a user's folder or on a claim
                debug.log("%s changed during the last upload", changed.name)
                if not tries_left:
                    raise
        doubted_at = tracker.may_have_ended_at(self._torn)
        return {
            **part,
            "attempt": self._attempt,
            "node": self._place.node,
            "nodes": self._nodes,
            "has_failed": ending.has_failed,
            "base": self._base,
            "torn": sorted(self._torn),
            "unprotected": sorted(self._torn & tracker.unprotected()),
            "doubted_at": doubted_at and doubted_at - self.clock_offset,
            "empty_folders": self._empty_folders(part["delta"]),
            "is_mixed": not all(tracker.is_new(name) or followed.is_table(name) for name in self._torn),
            "is_after_stop": tracker.is_all_after_stop(),
        }

    def has(self, path: str) -> tuple[bool, str]:
        """Return whether a path that a rank names is here, and the folder that would have to be shared for it."""
        whole = os.path.normpath(os.path.join(self._place.cwd, path))
        name = self.roots.layout.name(whole)
        folder = self.roots.paths[self.roots.layout.root_of(name)] if name else os.path.dirname(whole)
        return os.path.lexists(whole), folder

    def leave(self) -> None:
        with self._lock:
            self._drop_batch()
            self._stop_watching()
            if self.others:
                self.others.end()
            self.roots.leave()

    def _empty_folders(self, delta: Delta) -> dict[str, float]:
        listing = self._tracker.listing
        filled = {name.rpartition("/")[0] for name in listing}
        times = {}
        for name in delta["written"].keys() - filled - self._tracker.stored.keys():
            if listing.get(name) == FOLDER:
                with ignoring(OSError):
                    times[name] = os.lstat(self.roots.layout.path(name)).st_mtime - self.clock_offset
        return times

    def _begin_others(self, attempt: int) -> None:
        place = self._place
        if place.code and not self.others:
            left_out = [*self.roots.paths.values(), *self._claims]
            if os.path.realpath(place.code) not in map(os.path.realpath, left_out):
                self.others = Others(self._records, f"{place.node}-{attempt}", place, left_out)
        if self.others:
            self.others.begin(self._sentinels, self._pids)

    def _status(self) -> Status:
        """Return the tracker's status, with times on the leader's clock."""
        status = self._tracker.status()
        offset = self.clock_offset
        status["changed_at"] -= offset
        if status["unsafe_since"]:
            status["unsafe_since"] -= offset
        hold = status["hold"]
        if hold:
            hold["until"] -= offset
            if hold["since"]:
                hold["since"] -= offset
        return status

    def _free(self) -> None:
        """Delete our part of the folders that another node has deleted, or old shards would fill the disk."""
        for name in [name for name, due in self._freeing.items() if due < time.time()]:
            del self._freeing[name]
            stamp = self.roots.layout.stamp(name)
            if stamp and stamp != FOLDER and name in self._stored and self._stored[name].stamp == stamp:
                with ignoring(OSError):
                    os.unlink(self.roots.layout.path(name))
                    self._tracker.note_freed(name)

    def _drop_batch(self) -> None:
        if self._batch:
            self._batch.close()
        self._batch = None

    def _stop_watching(self) -> None:
        if self.watcher:
            self.watcher.close()
        self.watcher = None
