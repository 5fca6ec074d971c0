"""Keeps the live view under the logs. A thread writes both, so that an event costs the scheduler next to nothing."""

import collections
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from gangflow.cli.terminal.board import Board
from gangflow.cli.terminal.folding import Folding
from gangflow.cli.terminal.text import clock, only_colours, plain, write
from gangflow.core.debug import ignoring
from gangflow.core.events import Event, Line, Rank, Watch
from gangflow.core.metrics import Progress
from gangflow.core.task_ids import name_ranks

if TYPE_CHECKING:
    from gangflow.cli.terminal.view import View

_TICK_SECONDS = 0.05
_FRAME_SECONDS = 0.25
_DELAY_SECONDS = 0.5  # a run's first task has started by then, and a short run never loads rich
_UPLOAD_PAUSE_SECONDS = 2.0
_NOTABLE_UPLOAD = 4 << 20
_MOST_HELD_LINES = 10_000  # during a pause
_ERASE = "\r\x1b[J"


class Live:
    """The live view of a run, and the lines above it.

    The cursor rests on a blank line above the view. What else is written, or typed, then lands there and stays.
    """

    def __init__(self, ranks: frozenset[int] | None, patience: float) -> None:
        self._board = Board({"steps": {}})
        self._ranks = ranks
        self._patience = patience
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._unwritten: list[str] = []
        self._foldings: dict[str, Folding] = {}  # by task
        self._sizes: dict[str, int] = {}  # of each gang, in ranks that are shown
        self._chunks: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)  # when, and the sum by then
        self._frame: list[str] = []
        self._drawn: list[str] = []
        self._bar = ""
        self._pauses = 0

    def begin(self, graph: Mapping[str, Any], max_workers: int | None) -> Watch:
        self._board = Board(graph, max_workers)
        return self._watch

    def hear(self, event: Event, now: float) -> bool:
        """Record an event. Return whether the view says all of it, so that it needs no line."""
        with self._lock:
            self._board.hear(event, now)
            self._wake()
            if event["kind"] == "started" and len(event["nodes"]) > 1:
                shown = [rank for rank in range(len(event["nodes"])) if self._ranks is None or rank in self._ranks]
                self._sizes[event["task"]] = len(shown)
            if ("verdict" in event or event["kind"] == "ended") and event["task"] in self._foldings:
                self._unfold(event["task"], math.inf)
                del self._foldings[event["task"]]
            if event["kind"] in ("started", "finished", "reused"):
                return bool(self._board.step_of(event["task"]).foreach)
            return event["kind"] == "waiting"

    def note_upload(self, size: int) -> None:
        if os.getpid() != self._pid:
            return  # a script's agents are forks of this process
        with self._lock:
            self._chunks.append((time.monotonic(), self._upload()[0] + size))
            self._wake()

    def show_progress(self, task: str, progress: Progress) -> None:
        with self._lock:
            self._board.see_progress(task, progress, time.time())

    def show_bar(self, line: str) -> None:
        """Show a progress bar in place of the view, until the line is empty."""
        with self._lock:
            self._bar = line
            self._chunks.clear()
            self._wake()

    def say(self, line: str, colour: str | None) -> None:
        with self._lock:
            self._unwritten += (f"{click.style(plain(it), fg=colour, dim=not colour)}\n" for it in line.split("\n"))

    def log(self, task: str, rank: int | None, lines: Sequence[Line]) -> None:
        with self._lock:
            if rank is None:
                self._log(task, lines)
            else:
                folding = self._foldings.setdefault(task, Folding(self._patience))
                folding.add(rank, lines, time.monotonic())
                if folding.is_full():
                    self._unfold(task, math.inf)

    def clear(self) -> None:
        """Write what is held back, and take the view away until its next frame."""
        with self._lock:
            self._frame = []
            self._write(math.inf)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Take the view away and hold lines back, while another program uses the terminal."""
        with self._lock:
            self._frame = []
            self._write(time.monotonic())
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1

    def close(self) -> None:
        self._closed.set()
        self.clear()

    def _watch(self, task: str, ranks: list[Rank]) -> None:
        with self._lock:
            self._board.see(task, ranks, time.time())

    def _log(self, label: str, lines: Sequence[Line]) -> None:
        prefix = f"\x1b[2m{clock(lines[0][0])} [{label}]\x1b[0m "
        self._unwritten += (f"{prefix}{only_colours(text)}\n" for _, _, text in lines)

    def _unfold(self, task: str, now: float) -> None:
        for ranks, line in self._foldings[task].take(now, self._sizes.get(task)):
            self._log(f"{task} {name_ranks(ranks, 3)}", [line])

    def _upload(self) -> tuple[int, float]:
        """Return the bytes of the launcher's own upload, if one is under way, and its rate in bytes a second."""
        if not self._chunks or time.monotonic() - self._chunks[-1][0] > _UPLOAD_PAUSE_SECONDS:
            self._chunks.clear()
            return 0, 0
        (began, first) = self._chunks[0]
        (ended, last) = self._chunks[-1]
        return last, (last - first) / (ended - began) if ended > began else 0

    def _wake(self) -> None:
        """Start the thread, once there is something to show: the launcher must have none when it forks its agents."""
        if not self._thread:
            self._thread = threading.Thread(target=self._keep_up, daemon=True)
            self._thread.start()

    def _keep_up(self) -> None:
        try:
            self._tick(time.monotonic() + _DELAY_SECONDS)
        finally:  # the logs must go on, even if rich cannot be loaded
            self._frame = []
            self._tick(math.inf)

    def _tick(self, due: float) -> None:
        """Write lines and draw frames until closed. `due` is the time of the first frame."""
        view = None
        while not self._closed.wait(_TICK_SECONDS):
            if not view and time.monotonic() >= due:
                from gangflow.cli.terminal.view import View

                view = View(sys.stderr, self._ranks)
            with self._lock:
                if self._pauses and len(self._unwritten) < _MOST_HELD_LINES:
                    continue
                if view and time.monotonic() >= due and not self._pauses and not self._closed.is_set():
                    self._frame = self._draw(view)
                    due = time.monotonic() + _FRAME_SECONDS
                self._write(time.monotonic())

    def _draw(self, view: "View") -> list[str]:
        with ignoring(OSError):
            if os.tcgetpgrp(2) != os.getpgrp():
                return []  # in the background, where the screen is the shell's
        width = 0
        height = 0
        with ignoring(OSError):
            width, height = os.get_terminal_size(2)
        if self._bar:
            return [self._bar[: (width or 80) - 1]]
        uploaded = self._upload()
        if uploaded[0] < _NOTABLE_UPLOAD:
            uploaded = (0, 0.0)
        return view.draw(self._board, uploaded, time.time(), width or 80, (height or 24) * 3 // 5)

    def _write(self, now: float) -> None:
        for task in self._foldings:
            self._unfold(task, now)
        if self._unwritten or self._frame != self._drawn:
            erase = _ERASE if self._drawn else ""
            view = "".join(f"\n{line}" for line in self._frame)
            if self._frame:
                view += f"\r\x1b[{len(self._frame)}A"  # the cursor goes back above it
            write("stderr", erase + "".join(self._unwritten) + view)
            self._unwritten = []
            self._drawn = self._frame
