"""Finds the durable folders on one node, and decides what restoring a state may change there.

A pod's folders are the run's alone. On a laptop they are the user's, who may keep other things in them.
"""

import fcntl
import os
import socket
from collections.abc import Collection
from typing import NamedTuple

from gangflow.core.debug import ignoring
from gangflow.core.folders import CHECKPOINTS, OUTPUT_VARIABLE, PRIVATE, Durable, Entries, size_of
from gangflow.gang.durable.layout import FOLDER, Layout, Stamp, Stored
from gangflow.gang.durable.restore import Restorer, SetAside
from gangflow.store.cuts import State
from gangflow.store.runs import RunRecords

_UNSTORED_SECONDS = 300.0  # a local script whose launcher was killed may have written this long after its last cut


class Place(NamedTuple):
    """Where a node's script runs."""

    node: int
    shared: str  # the folder of the node's agents
    cwd: str
    code: str | None  # the top of the code in a pod; None on a laptop


class Roots:
    """The durable folders of one node. `paths` has each one's path by its name."""

    def __init__(self, durable: Durable, place: Place, records: RunRecords) -> None:
        self._place = place
        self._records = records
        self._claims = [os.path.realpath(path) for path in durable["claims"]]
        self.paths = {each["name"]: self._make(each["name"], n) for n, each in enumerate(durable["folders"])}
        self.on_claims = {name for name, path in self.paths.items() if any(_holds(c, path) for c in self._claims)}
        self._outputs = [folder["name"] for folder in durable["folders"] if folder["is_output"]]
        self.variables = {CHECKPOINTS: self.paths[CHECKPOINTS]}
        if self._outputs:
            self.variables[OUTPUT_VARIABLE] = self.paths[self._outputs[0]]
        self.become(place.node)
        listing = self.layout.listing()
        self._given = {
            name: listing[name] for name in listing if self._root(name) not in (CHECKPOINTS, *self.on_claims)
        }
        self._restorer: Restorer | None = None
        self._locks = {} if place.code else {name: _lock(path) for name, path in self.paths.items()}
        self._contended: set[str] = set()

    def become(self, node: int) -> None:
        """Choose the folders that this node follows. One on a claim is only brought back, which node 0 does for all."""
        skipped = self.on_claims - set(self._outputs) if node == 0 else self.on_claims
        self.unfollowed = [self.paths[name] for name in sorted(skipped)]
        left_out = [*self._claims, self._records.store.url or self._place.shared, *self.unfollowed]
        self.layout = Layout({name: path for name, path in self.paths.items() if name not in skipped}, left_out)

    def cancel_restore(self) -> None:
        """Have a restore in another thread raise, unless it has fetched all already."""
        if self._restorer:
            self._restorer.is_cancelled = True

    def given(self) -> set[str]:
        """Return the names that were here before the script, and are stored only if the script changes them."""
        return {name for name in self._given if self._has_others_files(self._root(name))}

    def note_given(self, paths: Collection[str]) -> None:
        """Take these paths as they are now for what was here before the script."""
        for name, stamp in self.layout.listed(paths).items():
            if stamp:
                self._given[name] = stamp
            else:
                self._given.pop(name, None)

    def contended(self) -> list[str]:
        """Return the local folders in which another run has been seen at work."""
        self._contended.update(name for name, lock in self._locks.items() if not _is_only_holder(lock))
        return sorted(self._contended)

    def restore(
        self, state: State | None, stored: dict[str, Stored], torn: Collection[str], last_seen: float
    ) -> tuple[dict[str, Stored], int, list[str]]:
        """Restore the state. Return what the store has of the disk afterwards, the bytes fetched, and notices.

        `stored` is what was known before, `torn` what the last attempt left half written, and `last_seen` the time
        of the newest cut.
        """
        set_aside = SetAside(self.layout, self._records.id) if not self._place.code else None
        restorer = Restorer(self.layout, self._records.store, set_aside)
        self._restorer = restorer
        entries = state.entries if state else {}
        ours = {name: e for name, e in entries.items() if self.layout.holds(name) and not e.get("is_duplicate")}
        # A file that the state lacks may be the user's, even if a later cut held it, so it is set aside.
        here = {name: each for name, each in stored.items() if each.entry and self.layout.holds(name)}
        restorer.stored = {name: each for name, each in here.items() if name in ours or not set_aside}
        if state and self._is_from_here(state):
            self._contended.update(state.cut["contended"])
        self.contended()
        listing = self.layout.listing()
        wanted: Entries = {name: ours[name] for name in ours if self._may_write(name, listing, state, torn)}
        extras = [name for name in listing.keys() - ours.keys() if self._may_remove(name, state, torn, last_seen)]
        if state and self._is_from_here(state):
            extras += self._moved(listing.keys() - ours.keys(), ours, listing)
        restorer.restore(wanted, extras)
        restorer.recognise({name: ours[name] for name in ours.keys() - wanted.keys()})
        listing = self.layout.listing()
        if not self._place.code:  # what the run had written before this agent came is not the user's
            self._given = {name: each for name, each in self._given.items() if name in listing and name not in wanted}
        after = {name: Stored(self._given[name], None) for name in (self.given() & listing.keys()) - ours.keys()}
        after |= {name: Stored(Stamp(0), ours[name]) for name in ours.keys() - wanted.keys()}
        after |= {name: each for name, each in restorer.stored.items() if name in ours}
        return after, restorer.fetched, set_aside.notices() if set_aside else []

    def leave(self) -> None:
        """Release the folders. A pod may go on to another run, so it deletes what this one left outside its code."""
        for lock in self._locks.values():
            os.close(lock)
        code = self._place.code
        if not code:
            return
        for name in sorted(self.layout.listing().keys() - self._given.keys(), reverse=True):
            path = self.layout.path(name)
            if self._root(name) in self.on_claims or _holds(code, path):
                continue
            with ignoring(OSError):
                if self.layout.stamp(name) == FOLDER:
                    os.rmdir(path)
                else:
                    os.unlink(path)

    def _may_write(self, name: str, listing: dict[str, Stamp], state: State | None, torn: Collection[str]) -> bool:
        """Whether a restore may write the state's version of this name."""
        root = self._root(name)
        if root in self.on_claims:
            return False
        if name not in listing or name in torn:
            return True
        if self._is_not_ours_alone(root):
            return False
        is_inherited = state is not None and state.cut["attempt"] < 0
        return not (is_inherited and name in self._given and _holds(self.paths[root], self._place.cwd))  # newer code

    def _may_remove(self, name: str, state: State | None, torn: Collection[str], last_seen: float) -> bool:
        """Whether a restore may remove this name, which the state lacks."""
        root = self._root(name)
        if root in self.on_claims:
            return False
        if self._is_not_ours_alone(root):
            return name in torn and name not in self._given
        if name not in self._given:
            return True
        if not state:
            return False
        if self._place.code:
            return not self._has_others_files(root) and state.cut["attempt"] >= 0  # the script has deleted it
        slack = 0 if state.cut["is_final"] and state.cut["time"] == last_seen else _UNSTORED_SECONDS
        stamp = self._given[name]
        changed_at = os.lstat(self.layout.path(name)).st_ctime if stamp == FOLDER else stamp.changed_at
        return self._is_from_here(state) and state.cut["began"] <= changed_at <= last_seen + slack

    def _moved(self, extras: set[str], entries: Entries, listing: dict[str, Stamp]) -> list[str]:
        """Return the state's own files that the script has since renamed, known by their size and time."""
        missing = {(size_of(entry), entry.get("mtime")) for name, entry in entries.items() if name not in listing}
        found = [name for name in extras if (listing[name].size, listing[name].mtime) in missing]
        return [name for name in found if not self._is_not_ours_alone(self._root(name))]

    def _is_from_here(self, state: State) -> bool:
        return not self._place.code and state.cut["host"] == socket.gethostname()

    def _is_not_ours_alone(self, root: str) -> bool:
        """Whether the user or another run writes there too, so that nothing may be rolled back."""
        return not self._place.code and (root in self._contended or _holds(self.paths[root], self._place.cwd))

    def _has_others_files(self, root: str) -> bool:
        code = self._place.code
        path = self.paths[root]
        if root in self.on_claims:
            return False
        return not code or not _holds(code, path) or _holds(path, self._place.cwd)

    def _root(self, name: str) -> str:
        return self.layout.root_of(name)

    def _make(self, name: str, number: int) -> str:
        """Make a folder and return its path, which is the same as on the laptop unless a pod cannot have it there."""
        place = self._place
        path = f"{place.shared}/{PRIVATE}" if name == CHECKPOINTS else os.path.normpath(os.path.join(place.cwd, name))
        if place.code:
            with ignoring(OSError):
                os.makedirs(path, exist_ok=True)
            if not os.access(path, os.W_OK) or _holds(path, place.shared):
                path = f"{place.shared}/output/{number}"
        os.makedirs(path, exist_ok=True)
        return path


def _holds(folder: str, path: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder).rstrip('/')}/")


def _lock(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    with ignoring(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _is_only_holder(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some file systems have no such locks
    finally:
        with ignoring(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return True
