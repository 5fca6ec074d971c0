"""Recognises a copy: a folder into which `gangflow rerun` or `resume` has unpacked a run's stored code.

A copy is a project of its own, whatever repository lies around it. A marker at its top lists its files, so a run that
starts there stores and sends the same ones, also those that git had tracked against an ignore rule.
"""

import atexit
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple, TypedDict

from gangflow.core.gang import Imports
from gangflow.core.records import Commit

FOLDER = "gangflow-runs"  # holds the copies
MARKER = ".gangflow-copy.json"


class Marker(TypedDict):
    """What a copy knows of the run that it is from."""

    root: str  # the folder that the copy stands for, on the run's machine
    home: str  # the home folder there
    names: list[str]
    imported: list[str]  # folders for `sys.path`, relative to the top
    imports: Imports | None  # what the run's pods had
    commit: Commit | None


class Copy(NamedTuple):
    """A copy on this machine."""

    top: Path
    marker: Marker

    def names_below(self, folder: Path) -> list[str]:
        """Return the stored files below a folder of the copy, relative to it."""
        prefix = "" if folder == self.top else f"{folder.relative_to(self.top)}/"
        return [name.removeprefix(prefix) for name in self.marker["names"] if name.startswith(prefix)]

    def original(self, path: str) -> str:
        """Return the path that a file of the copy had on the run's machine."""
        return os.path.normpath(os.path.join(self.marker["root"], os.path.relpath(path, self.top)))

    def commit(self) -> Commit | None:
        """Return the run's commit, which is dirty if a file of the copy has been edited or deleted."""
        commit = self.marker["commit"]
        unpacked = (self.top / MARKER).stat().st_mtime_ns
        for path in (self.top / name for name in self.marker["names"]):
            if commit and (not os.path.lexists(path) or path.lstat().st_mtime_ns > unpacked):
                return {**commit, "is_dirty": True}
        return commit


def remove_at_exit(top: str) -> None:
    """Have a new copy removed when this process exits, unless `keep` is called before."""
    atexit.register(_remove, top, os.getpid())


def keep() -> None:
    """Undo `remove_at_exit`, since a run has started."""
    atexit.unregister(_remove)


def _remove(top: str, pid: int) -> None:
    if os.getpid() == pid:  # and not a fork of it
        shutil.rmtree(top, ignore_errors=True)


def is_top(folder: Path) -> bool:
    return folder.parent.name == FOLDER and (folder / MARKER).is_file()


def around(folder: Path) -> Copy | None:
    """Return the copy that holds the folder, if one does."""
    for top in (folder, *folder.parents):
        if is_top(top):
            return Copy(top, json.loads((top / MARKER).read_bytes()))
    return None
