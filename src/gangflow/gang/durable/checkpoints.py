"""Tells when a script has made a checkpoint, and not only written what it writes at each start.

A file with a new content that is no log, table or settings may still be a description of the run with the time in it,
which must not refill the disruption budget. So it must also give a sign of being a checkpoint: its name, its size, or
that it is saved again and again. `CheckpointFinder` looks in cuts, and `ClaimWatcher` in folders that are never cut.
"""

import collections
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable
from typing import NamedTuple

from gangflow.core.debug import ignoring
from gangflow.core.folders import content_of, innermost, relative_to, size_of
from gangflow.core.records import SAVES_OF_A_CHECKPOINT
from gangflow.gang.durable import followed
from gangflow.gang.durable.merge import Delta, Write

_LARGE = 64 << 10  # bytes
_NAME = re.compile(
    r"(ckpt|checkpoint|snapshot|weights|epoch|step|(?<![a-z])(state|iter|iteration|last|latest)(?![a-z]))[^/]*$"
    r"|(ckpt|checkpoint|epoch|step|iter)[-_=]?\d"
    r"|\.(pth?|safetensors|distcp|npz|msgpack|h5|keras)$"
)


class Checkpoint(NamedTuple):
    """What a script has saved in one go."""

    digest: str  # of the content alone, so that the same files in a new folder are nothing new
    time: float  # of the last write, by the leader's clock


class SmallFile(NamedTuple):
    """One of the first saves of a file whose name and size give no sign. Other attempts may show what it is."""

    pattern: str  # of its name
    time: float


class _Saved(NamedTuple):
    name: str  # within its durable folder
    size: int
    has_lines: bool
    content: object
    time: float


class CheckpointFinder:
    """Looks at what one attempt saves, in its order."""

    def __init__(self) -> None:
        self._saves: collections.Counter[str] = collections.Counter()  # by the pattern of a name
        self._small_files: list[SmallFile] = []

    def take_small_files(self) -> list[SmallFile]:
        """Return those that were saved since the last call."""
        found = self._small_files
        self._small_files = []
        return found

    def in_cut(self, deltas: Iterable[Delta], folders: list[str]) -> Checkpoint | None:
        """Return the checkpoint in the nodes' changes, if there is one."""
        files = []
        for delta in deltas:
            for name in delta["saved"]:
                entry, _, moment = Write(*delta["written"][name])
                if entry["kind"] == "file" and moment:  # no link, and no restored file that was only moved
                    within = relative_to(name, innermost(name, folders) or ".")
                    files.append(_Saved(within, size_of(entry), "has_lines" in entry, content_of(entry), moment))
        return self.among(files)

    def among(self, files: list[_Saved]) -> Checkpoint | None:
        self._saves.update({followed.pattern(file.name) for file in files})
        small = {followed.pattern(file.name): file.time for file in files if not _gives_sign(file)}
        for pattern, moment in small.items():
            if self._saves[pattern] <= SAVES_OF_A_CHECKPOINT:
                self._small_files.append(SmallFile(pattern, moment))
        found = [file for file in files if _gives_sign(file) or self._is_repeated(file)]
        if not found:
            return None
        contents = sorted(str(file.content) for file in found)
        return Checkpoint(hashlib.sha256(str(contents).encode()).hexdigest(), max(file.time for file in found))

    def _is_repeated(self, file: _Saved) -> bool:
        return self._saves[followed.pattern(file.name)] >= SAVES_OF_A_CHECKPOINT


def _gives_sign(file: _Saved) -> bool:
    """Whether a file's size or name shows it to be a checkpoint."""
    is_bulk = file.size >= _LARGE and not file.has_lines
    return is_bulk or bool(_NAME.search(file.name.lower()))


class ClaimWatcher:
    """Finds checkpoints in folders on a claim, by listing them. A file's size and both ends stand for its content."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self.finder = CheckpointFinder()
        self._listing = self._list()

    def look(self) -> Checkpoint | None:
        """Return the checkpoint that was written since the last look, if there is one."""
        before = self._listing
        self._listing = self._list()
        files = []
        for (folder, name), (size, _) in self._listing.items() - before.items():
            with ignoring(OSError), open(os.path.join(folder, name), "rb") as file:
                sample = followed.Sample.of(file.fileno(), size)
                earlier_size, _ = before.get((folder, name), (size, 0))
                is_growing_text = sample.has_lines and earlier_size < size
                if size and not is_growing_text:
                    files.append(_Saved(name, size, sample.has_lines, sample, time.time()))
        return self.finder.among(files)

    def _list(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Return the size and time of each file that may be a checkpoint, by its folder and its name there."""
        listing = {}
        for folder in self._folders:
            for parent, _, names in os.walk(folder):
                for name in names:
                    if followed.is_log(name) or followed.is_table(name) or followed.is_settings(name):
                        continue
                    path = os.path.join(parent, name)
                    with ignoring(OSError):
                        status = os.lstat(path)
                        if stat.S_ISREG(status.st_mode):
                            listing[folder, os.path.relpath(path, folder)] = (status.st_size, status.st_mtime_ns)
        return listing
