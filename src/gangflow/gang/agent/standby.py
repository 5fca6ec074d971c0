"""Keeps a task's next process ready, beside an attempt or ahead of one. `gang/forkserver/standby.py` is its side.

- Beside an attempt, a standby starts only once that has lasted, so that a short run does not pay for it.
- An agent that has not run the task starts one as soon as it has the notes of an agent that has.
- It is paced (`gang/forkserver/pacing.py`) until an attempt may be waiting for it.
- It lives only while memory is plentiful, and never again after a kill for lack of it.
- Its processes are not the running attempt's: they get none of its signals, and do not count towards its usage.
"""

import asyncio
import os
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from gangflow.core import debug, settings
from gangflow.core.aio import Changes
from gangflow.core.debug import ignoring
from gangflow.core.gang import TaskSpec
from gangflow.gang import protocol
from gangflow.gang.agent import proctree
from gangflow.gang.agent.usage import MemoryGauge
from gangflow.gang.forkserver import late_notes, server
from gangflow.gang.forkserver.client import Child, ForkServer

_AFTER_SECONDS = 10.0  # by when an attempt that makes its own imports has made them
_AGAIN_AFTER_SECONDS = 2.0  # in an attempt that has taken a standby
_LOOK_SECONDS = 0.25
_ANSWER_SECONDS = 30.0  # it may be in the middle of an import
_BYTES = 512 << 20  # allowed for each standby that is about to start
_FULLEST = 0.75  # of the memory


class Started(NamedTuple):
    """A task's process, and the socket on which it waits."""

    child: Child
    socket: socket.socket


Start = Callable[[], Started]


def entry_of(task: TaskSpec) -> str:
    """Return the function that the task's process runs."""
    if not task["program"]["path"]:
        return server.SCRIPT
    return server.EXIT_HOOK if "hooks" in task["work"] else server.STEP


def starter(
    task: TaskSpec, fork_server: ForkServer, agent_folder: str, cwd: str, environment: Mapping[str, str]
) -> Start | None:
    """Return the function that starts a standby for the task, if it can have one."""
    entry = entry_of(task)
    if entry == server.EXIT_HOOK or sys.platform != "linux":
        return None
    argument: object = os.path.join(agent_folder, late_notes.FOLDER)
    if entry == server.SCRIPT:
        argument = {"work": task["work"], "folder": agent_folder, "cwd": cwd, "environment": environment}
    return lambda: Started(*fork_server.fork_task(entry, environment, standby=argument))


class Standby:
    """An agent's one standby, if it has one, and the notes on its task's late import."""

    def __init__(self, agent_folder: str, gauge: MemoryGauge) -> None:
        self._folder = Path(agent_folder, late_notes.FOLDER)
        self._gauge = gauge
        self._changes = Changes()
        self._task: tuple[str, str] | None = None  # with its run
        self._kills = 0  # for lack of memory, before the task
        self._start: Start | None = None
        self._started: Started | None = None
        self._has_run = False  # this agent has begun an attempt of the task
        self._was_taken = False  # by the running attempt
        self._keeping: asyncio.Task[None] | None = None
        self.pace_file = self._folder / late_notes.PACED

    def pids(self) -> set[int]:
        """Return its processes."""
        child = self._started.child if self._started else None
        if not child or not child.pid or child.exit().done():
            return set()
        return {child.pid, *proctree.descendants(child.pid)}

    @property
    def is_loading(self) -> bool:
        """Whether a standby is to come or has started, and has yet to load its libraries."""
        if not self._keeping or self._keeping.done() or not self._has_notes():
            return False
        return not self._started or not (self._folder / late_notes.LOADED).exists()

    def has_run(self, task: TaskSpec) -> bool:
        """Whether this agent's last attempt was of that task."""
        return self._has_run and self._task == (task["run"], task["task"])

    async def take(self, task: TaskSpec, start: Start | None) -> Started | None:
        """Begin an attempt, and return the standby if it can serve. `start` is for the task's later standbys."""
        self._turn_to(task["run"], task["task"])
        self.was_stale()
        self._stop_keeping()
        self._start = start
        if start and not self._started and not self._has_run and self._has_notes():
            self._started = start()  # it loads while a script's folders are restored
        self._has_run = True
        self._was_taken = False
        started = self._started
        try:
            if not started or not await _wake(started.socket):
                return None
            debug.log("the attempt takes the standby")
            self._was_taken = True
            self._started = None
            return started
        finally:
            self.discard()

    def keep(self, task: TaskSpec, neighbours: int) -> None:
        """Start a standby beside the attempt in due course. `neighbours` counts the ranks that share this memory."""
        variables = {**os.environ, **task["program"]["environment"]}
        given = next((variables[name] for name in settings.variables("STANDBY_AFTER") if name in variables), "")
        seconds = float(given) if given.isdecimal() else _AFTER_SECONDS
        if self._was_taken:
            seconds = min(seconds, _AGAIN_AFTER_SECONDS)
        self._keeping = asyncio.create_task(self._keep(seconds, neighbours, is_paced=True))

    def expect(self, task: TaskSpec, is_paced: bool) -> None:
        """Turn to a task of which no attempt runs here. What is loaded for it from now on is paced, or not."""
        self._turn_to(task["run"], task["task"])
        self._pace(is_paced)

    def keep_ahead(self, start: Start | None, neighbours: int) -> None:
        """Start a standby for the expected task, unless it has one. With no `start`, the last attempt's is used."""
        if not self._started:
            self._stop_keeping()
            self._start = start or self._start
            self._keeping = asyncio.create_task(self._keep(0, neighbours, is_paced=False))

    def call_off(self) -> None:
        """Start no standby any more, as an attempt ends or begins. One that has started stays, and hurries."""
        self._pace(False)
        if not self._started:
            self._stop_keeping()

    def notes(self) -> protocol.LateNotes | None:
        """Return what another agent needs for a standby, once an attempt has shown that the task can have one."""
        if not self._task:
            return None
        with ignoring(OSError):
            text = (self._folder / late_notes.NOTES).read_text("ascii")
            is_barred = (self._folder / late_notes.BARRED).exists()
            run, task = self._task
            return {"op": "late_notes", "run": run, "task": task, "text": text, "is_barred": is_barred}
        return None

    def adopt(self, notes: protocol.LateNotes) -> None:
        """Take the notes of other agents, unless this one has run the task itself."""
        self._turn_to(notes["run"], notes["task"])
        if self._has_run:
            return
        with ignoring(OSError):
            self._folder.mkdir(exist_ok=True)
            if notes["is_barred"]:
                (self._folder / late_notes.BARRED).touch()
            late_notes.write(str(self._folder / late_notes.NOTES), notes["text"])
        if notes["text"]:
            debug.log("the notes of the late import have come")
        self._changes.notify()

    def was_stale(self) -> bool:
        """Whether the attempt has ended because its late import had been made in another state. It is told once."""
        marker = self._folder / late_notes.STALE
        exists = marker.exists()
        marker.unlink(missing_ok=True)
        return exists

    def discard(self) -> None:
        """End the standby."""
        self._stop_keeping()
        if self._started:
            proctree.send(signal.SIGKILL, self.pids())
            self._started.socket.close()  # which ends it too, if its id is not known yet
            self._started.child.exit().cancel()
            self._started = None

    def _turn_to(self, run: str, task: str) -> None:
        if self._task != (run, task):
            self.discard()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._task = (run, task)
            self._kills = self._gauge.kills()
            self._start = None
            self._has_run = False

    def _pace(self, is_paced: bool) -> None:
        with ignoring(OSError):
            if is_paced:
                self._folder.mkdir(exist_ok=True)
                self.pace_file.touch()
            else:
                self.pace_file.unlink(missing_ok=True)

    def _stop_keeping(self) -> None:
        if self._keeping:
            self._keeping.cancel()
            self._keeping = None

    async def _keep(self, delay: float, neighbours: int, is_paced: bool) -> None:
        if not self._start:
            return
        await asyncio.sleep(delay)
        while not await self._changes.until(self._has_notes, _LOOK_SECONDS):
            pass  # an attempt writes them with no word
        if is_paced:
            self._pace(True)
        if self._has_room(neighbours * _BYTES):
            with ignoring(OSError):
                debug.log("starting a standby")
                (self._folder / late_notes.LOADED).unlink(missing_ok=True)
                self._started = self._start()
                ended = self._started.child.exit()
                while not ended.done() and self._has_room(0):
                    await asyncio.sleep(_LOOK_SECONDS)
        debug.log("the task has no standby: it has ended, or memory is short")
        self.discard()

    def _has_notes(self) -> bool:
        return (self._folder / late_notes.NOTES).exists()

    def _has_room(self, size: int) -> bool:
        return self._gauge.kills() == self._kills and self._gauge.fullness(size) < _FULLEST


async def _wake(sock: socket.socket) -> bool:
    """Wake a standby, and return whether it takes the attempt."""
    with ignoring(OSError, asyncio.TimeoutError):
        sock.send(late_notes.SIGN)
        sock.setblocking(False)
        return await asyncio.wait_for(asyncio.get_running_loop().sock_recv(sock, 1), _ANSWER_SECONDS) == late_notes.SIGN
    return False
