"""Copies a rank's output to its container's own log, where `kubectl logs` and log collectors read it.

The container runtime may stop reading, as it does when a node's disk is busy or full. So a thread does the writing, and
lines that find no room to wait are left out of this copy alone.
"""

import collections
import fcntl
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Mapping
from types import TracebackType

from gangflow.core.debug import ignoring
from gangflow.core.events import Line, gap

TERMINATION_LOG = "/dev/termination-log"
_ROOM = 8 << 20  # bytes that may wait
_LONGEST_TERMINATION_MESSAGE = 4000
_TOO_SLOW = "the container's log did not take them in time; the stored log has them"


class ContainerLog:
    """One agent's part of the log. The agents of a pod take turns by a lock on `lock_file`, so lines stay whole."""

    def __init__(self, lock_file: str, descriptors: Mapping[str, int]) -> None:
        """`descriptors` is by the name of each stream."""
        self._lock_file = lock_file
        self._descriptors = descriptors
        self._changed = threading.Condition()
        self._waiting: collections.deque[tuple[str, bytes]] = collections.deque()
        self._size = 0
        self._dropped = 0
        self._prefix = ""
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def add(self, lines: list[Line], prefix: str = "") -> None:
        """Queue lines that have no secret in them. It never waits for the log."""
        with self._changed:
            self._prefix = prefix
            if self._dropped or self._size >= _ROOM:
                self._dropped += len(lines)
            else:
                self._queue(lines)

    def _queue(self, lines: list[Line]) -> None:
        for stream, group in itertools.groupby(lines, key=lambda line: line[1]):
            data = "".join(f"{self._prefix}{text}\n" for _, _, text in group).encode(errors="replace")
            self._waiting.append((stream, data))
            self._size += len(data)
        self._changed.notify()

    def _keep_writing(self) -> None:
        with open(self._lock_file, "w") as lock:
            while True:
                stream, data = self._next()
                fcntl.flock(lock, fcntl.LOCK_EX)
                with ignoring(OSError):
                    _write_all(self._descriptors[stream], data)
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _next(self) -> tuple[str, bytes]:
        """Wait for something to write. A gap ends once half of the room is free again."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            stream, data = self._waiting.popleft()
            self._size -= len(data)
            if self._dropped and self._size < _ROOM / 2:
                self._queue([gap(0, self._dropped, _TOO_SLOW)])
                self._dropped = 0
            return stream, data


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def of_this_agent(folder: str) -> ContainerLog:
    """Return the log of the agent that has this folder, and keep tasks' output out of the pod's status.

    A container that fails with no termination message is given its log's last lines as one. That explains a failed
    start. From now on those lines are a task's, so the message is blank unless the agent itself crashes.
    """
    with ignoring(OSError), open(TERMINATION_LOG, "a") as file:
        file.write("\n")
    sys.excepthook = _report_crash
    return ContainerLog(os.path.join(os.path.dirname(folder), "log.lock"), {"stdout": 1, "stderr": 2})


def _report_crash(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    with ignoring(OSError), open(TERMINATION_LOG, "w", encoding="utf-8", errors="replace") as file:
        file.write("".join(traceback.format_exception(kind, error, frames))[-_LONGEST_TERMINATION_MESSAGE:])
    sys.__excepthook__(kind, error, frames)
