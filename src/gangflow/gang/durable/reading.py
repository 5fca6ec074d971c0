"""Reads a script's stored files from outside the run, which may be replacing them meanwhile."""

import os
import socket
from collections.abc import Callable, Mapping
from typing import TypeVar

from gangflow.core import debug
from gangflow.core.folders import Entries, content_of, innermost, is_within, join, relative_to, size_of
from gangflow.exception import GangflowError
from gangflow.gang.durable import followed, history, others
from gangflow.gang.durable.layout import Layout
from gangflow.gang.durable.restore import Restorer, SetAside
from gangflow.store import snapshots
from gangflow.store.commands import on_run
from gangflow.store.cuts import Cuts, Missing, State
from gangflow.store.runs import RunRecords

T = TypeVar("T")
_TRIES = 20
_RESCUED = "incomplete"


def latest(records: RunRecords) -> State | None:
    """Return the state that a restart would get. For a run that has ended, add all that could be rescued."""
    states = Cuts(records).all()
    return _latest(states, bool(records.end())) if states else snapshots.read(records)


def all_files(records: RunRecords) -> Entries:
    """Return the files of the durable folders, and those that were kept of the working folder."""
    state = latest(records)
    entries = {**others.read(records), **(state.entries if state else {})}
    return {name: entry for name, entry in entries.items() if entry["kind"] != "gone"}


def retrying(read: Callable[[], T]) -> T:
    """Call `read`, and again whenever the run has deleted something that it was about to read."""
    for _ in range(_TRIES - 1):
        try:
            return read()
        except Missing as error:
            debug.log("reading the run's files again: %s", error)
    return read()


class OutputCopy:
    """Keeps folders on this machine the same as a run's output folders.

    It overwrites and deletes only files whose content the run has had. Any other in the way is set aside.
    """

    def __init__(self, records: RunRecords, paths: Mapping[str, str], origin: RunRecords | None = None) -> None:
        """`paths` says where each folder goes, by its name."""
        self._records = records
        self._cuts = Cuts(records)
        self._origin = origin
        self._layout = Layout(paths)
        self._set_aside = SetAside(self._layout, records.id)
        self._restorer = Restorer(self._layout, records.store, self._set_aside)
        self._states: dict[str, State] = {}
        self._shown: str | None = None
        self.entries: Entries = {}  # what the folders here hold of the run

    def update(self, has_ended: bool) -> list[str]:
        """Bring the folders up to date, and return what to tell the user."""
        retrying(lambda: self._update(has_ended))
        return self._set_aside.notices()

    def cancel(self) -> None:
        self._restorer.is_cancelled = True

    def _update(self, has_ended: bool) -> None:
        if self._origin:
            for earlier in Cuts(self._origin).all():
                self._restorer.recognise(self._chosen(earlier))
            self._origin = None
        known = self._states
        self._states = {}
        for name in self._cuts.names():
            self._states[name] = known.get(name) or self._cuts.read(name)
        state = _latest(list(self._states.values()), has_ended)
        if not state and has_ended:
            state = snapshots.read(self._records, next(iter(self._layout.roots)))
        if not state or (state.name == self._shown and not has_ended):
            return
        for name in self._states.keys() - known.keys():
            self._restorer.recognise(self._chosen(self._states[name]))
        entries = self._chosen(state)
        stored = self._restorer.stored
        unchanged = [name for name in stored.keys() - entries.keys() if self._is_ours(name)]
        # Two runs that come back to one name would set each other's file aside at every save.
        yielded = set() if has_ended else {name for name in self._set_aside.names if not self._is_ours(name)}
        self._restorer.restore({name: entry for name, entry in entries.items() if name not in yielded}, unchanged)
        self._shown = state.name
        self.entries = entries

    def _is_ours(self, name: str) -> bool:
        stamp = self._layout.stamp(name)
        stored = self._restorer.stored.get(name)
        return stamp is None or (stored is not None and stored.stamp == stamp)

    def _chosen(self, state: State) -> Entries:
        """Return the state's entries in the output folders, without the checkpoint folders that lie inside them."""
        roots = self._layout.roots
        folders = {*roots, *(folder["name"] for folder in state.cut["folders"])}
        inner = [name for name in folders - roots.keys() if any(is_within(name, root) for root in roots)]
        return {
            name: entry
            for name, entry in state.entries.items()
            if entry["kind"] != "gone" and name not in roots and innermost(name, [*roots, *inner]) in roots
        }


def output_paths(records: RunRecords, folder: str) -> dict[str, str]:
    """Return where each output folder is copied to: a run's only one to `folder`, and several below it.

    A folder that a local run is itself writing to is left out.
    """
    named = records.durable_folders.read() or {"folders": [{"name": "output", "is_output": True}], "where": None}
    outputs = [each["name"] for each in named["folders"] if each["is_output"]]
    if not outputs:
        raise GangflowError(f"Run {records} was given no --output. {on_run(records, 'ls')} lists what it has stored.")
    paths = {}
    for name in outputs:
        below = inside(name) if len(outputs) > 1 else ""
        paths[name] = os.path.normpath(os.path.join(folder, below))
    host, cwd = named["where"] or ["", ""]
    if host != socket.gethostname() or records.end():
        return paths
    real = os.path.realpath
    return {name: path for name, path in paths.items() if real(path) != real(os.path.join(cwd, name))}


def inside(name: str) -> str:
    """Return the name without the parts that would lead out of a folder."""
    return "/".join(part for part in name.split("/") if part not in ("", ".."))


def _latest(states: list[State], has_ended: bool) -> State | None:
    """Return the last whole state, with what was rescued after it if the run has ended.

    A rescued file replaces only a log that it continues. Any other lies apart, under `incomplete`.
    """
    whole = next(iter(history.candidates(states)), None)
    if not has_ended or not states or states[-1].cut["is_whole"]:
        return whole
    last = states[-1]
    entries = dict(whole.entries) if whole else {}
    for name, entry in last.entries.items():
        earlier = entries.get(name, {"kind": "gone"})
        if entry["kind"] != "file" or content_of(entry) == content_of(earlier):
            continue
        is_log = followed.is_log(name) or followed.is_table(name)
        if not is_log or size_of(entry) < size_of(earlier):
            root = innermost(name, [folder["name"] for folder in last.cut["folders"]]) or "."
            name = join(root, f"{_RESCUED}/{relative_to(name, root)}")
        entries[name] = entry
    return last._replace(entries=entries)
