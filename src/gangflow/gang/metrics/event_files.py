"""Finds and follows the TensorBoard event files that one rank writes in one attempt.

A file's name holds when, on which host and by which process it was made. So a rank leaves alone the files that were
restored from an earlier attempt, and those of other ranks and other runs in the same folder.
"""

import heapq
import math
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from gangflow.core.debug import ignoring
from gangflow.gang.agent import stacks
from gangflow.gang.metrics.batch import Batch, Writer
from gangflow.gang.metrics.events import EventFile
from gangflow.gang.metrics.rank import RankMetrics

_PREFIX = "events.out.tfevents."
_NOT_SEARCHED = ("__pycache__", "node_modules", "site-packages")
_SPLITS = ("train", "training", "val", "valid", "validation", "eval", "evaluation", "test")
_PART = re.compile(r"(fold|split|stage|phase|trial)[-_=]?\d{1,3}", re.IGNORECASE)  # of one training, among several
_STEPS_FOLDER = re.compile(r"checkpoint-[0-9a-f]{12}")  # `current.checkpoint.directory`, whose name is new each time
_ENTRIES_OF_WORKING_FOLDER = 10_000  # it may hold a data set
_SEARCH_SECONDS = 1.0  # between searches, or more if they would take over this share of a core:
_SHARE_OF_A_CORE = 0.01


class EventFiles:
    """All event files of one rank's attempt."""

    def __init__(self, rank: RankMetrics) -> None:
        self._rank = rank
        host = rf"{re.escape(socket.gethostname())}(?![a-zA-Z0-9-])"  # the pod `train-1` is not `train-10`
        self._host = re.compile(rf"(?<![a-zA-Z0-9]){re.escape(socket.gethostname())}")
        self._name = re.compile(rf"{re.escape(_PREFIX)}(\d+)\.{host}(?:\.(\d+)\.\d+)?")
        self._files: dict[object, tuple[EventFile, Writer, str]] = {}  # each with the prefix of its tags
        self._folders: set[str] = set()  # of those files
        self._search_due = 0.0
        self._has_searched_last = False

    def read(self, batch: Batch, is_last: bool) -> bool:
        """Add the next scalars to the batch, and return whether there may be more."""
        if not self._has_searched_last and (is_last or time.monotonic() >= self._search_due):
            spent = time.thread_time()
            self._search()
            cost = (time.thread_time() - spent) * self._rank.source.neighbours
            self._search_due = time.monotonic() + max(_SEARCH_SECONDS, cost / _SHARE_OF_A_CORE)
            self._has_searched_last = is_last
        for file, writer, prefix in self._files.values():
            was_corrupt = file.is_corrupt
            for tag, step, moment, value in file.read():
                batch.add(writer, prefix + tag, step, moment if 0 < moment < 2**32 else time.time(), value)
            if file.is_corrupt and not was_corrupt:
                batch.say(f"{batch.names.shown(file.path)} is damaged, so its later scalars are left out.")
            if file.has_more:
                return True  # first, since a later file may go on with the same tags
        return False

    def _search(self) -> None:
        rank = self._rank
        host = rank.source.config.host
        # For each file: where its place is counted from, and whether other runs cannot write there.
        found = {
            path: (os.path.dirname(folder), True)
            for folder in rank.durable_folders
            for path in _event_files(folder, math.inf)
        }
        for path in _event_files(rank.cwd, _ENTRIES_OF_WORKING_FOLDER):
            found.setdefault(path, (rank.cwd, host.is_isolated))
        if not found:
            return
        pids = rank.source.meter.all_pids | {rank.pid} | set(stacks.files(rank.source.config.folder))
        is_first_on_host = rank.source.rank % rank.source.neighbours == 0
        copies: dict[object, list[tuple[int, int, str, int | None]]] = {}  # a checkpoint may hold one
        for path, (_, is_not_shared) in found.items():
            name = os.path.basename(path)
            match = self._name.match(name)
            if not match or int(match[1]) < int(rank.began):
                continue
            pid = int(match[2]) if match[2] else None  # tensorboardX and TensorFlow 1 name none
            is_ours = pid in pids if pid else is_first_on_host and is_not_shared
            if is_ours:
                with ignoring(OSError):
                    status = os.stat(path)
                    identity: object = name if pid else (name, status.st_ino)
                    copies.setdefault(identity, []).append((-status.st_size, status.st_ctime_ns, path, pid))
        originals = {identity: min(each)[2:] for identity, each in copies.items()}
        for identity, (path, pid) in sorted(originals.items(), key=lambda item: _order(item[1][0])):
            self._follow(identity, path, pid, root=found[path][0])

    def _follow(self, identity: object, path: str, pid: int | None, root: str) -> None:
        if identity in self._files:
            self._files[identity][0].path = path  # its folder may have been renamed
            return
        folder = os.path.dirname(path)
        label = os.path.basename(folder)
        # A run's own folder often has the time in its name, which would break each curve at a restart.
        is_part_of_name = label.lower() in _SPLITS or os.path.dirname(folder) in self._folders
        prefixes = [name for name in Path(folder).parts[-3:] if _PART.fullmatch(name)]
        if is_part_of_name and label not in prefixes:
            prefixes.append(label)
        place = self._host.sub("HOST", os.path.relpath(folder, root))  # a restart may be on another
        writer = Writer(label, _STEPS_FOLDER.sub("checkpoint", f"./{place}"), pid)
        self._files[identity] = (EventFile(path), writer, "".join(f"{name}/" for name in prefixes))
        self._folders.add(folder)


def _order(path: str) -> tuple[list[int], int]:
    """Sort files as they were made, by the time, the process and the count in their names."""
    return [int(part) for part in os.path.basename(path).split(".") if part.isdecimal()], path.count("/")


def _event_files(root: str, most_entries: float) -> Iterator[str]:
    """Yield the event files below a folder. The folders that have changed last are searched first."""
    waiting = [(0.0, root)]
    seen = 0
    while waiting and seen < most_entries:
        _, folder = heapq.heappop(waiting)
        with ignoring(OSError), os.scandir(folder) as entries:
            for count, entry in enumerate(entries):
                seen += 1
                if count > most_entries / 4:
                    break
                if entry.is_dir(follow_symlinks=False):
                    if not entry.name.startswith(".") and entry.name not in _NOT_SEARCHED:
                        with ignoring(OSError):
                            heapq.heappush(waiting, (-entry.stat().st_mtime, entry.path))
                elif entry.name.startswith(_PREFIX) and entry.is_file():
                    yield entry.path
