"""Gives this terminal to the ranks that are in the debugger, one at a time. `gang/debugger/` is their side.

A rank keeps the terminal while it steps. If a step takes long and another rank waits, that one gets it: the step may
be a collective, which cannot end until the other has gone on too.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from gangflow.cli.terminal.text import plain
from gangflow.core.aio import Changes, first_of
from gangflow.core.records import Start, leader_of
from gangflow.core.task_ids import name_ranks
from gangflow.core.terminals import UserTerminal
from gangflow.exception import GangflowError
from gangflow.gang import protocol
from gangflow.gang.backends import control
from gangflow.gang.connection import PromptConnection, WatchConnection, heartbeat
from gangflow.gang.debugger.stops import SILENCE_SECONDS
from gangflow.kube.login.prompts import can_read_terminal
from gangflow.store.commands import command
from gangflow.store.runs import RunRecords

_LEAVE_KEY = b"\x1d"  # Ctrl-]
_STEP_SECONDS = 2.0
_SETTLING_SECONDS = 2.0  # for a gang or a run to be stopped, after a prompt that has ended in a failure
_RECORD_LOOKS = 50  # a rank can stop before its attempt's start record is written
_RECORD_PAUSE_SECONDS = 0.2
_ENDINGS = {
    "exited": "Its process has ended.",
    "released": "It is being stopped.",
    "taken": "Another terminal has taken it over.",
    "lost": "The connection to it is lost.",
    "left": "It goes on waiting. Come back with: {debug}",
    "yielded": "It is still running, and will prompt again when it stops.",
}


class _Turn(NamedTuple):
    task: str
    stop: protocol.OfferedStop


class _Watched(NamedTuple):
    start: Start
    stops: protocol.Stops


class Console:
    """Watches the attempts that it is told of, and attaches to their stops. Make and use it in one event loop."""

    def __init__(
        self,
        records: RunRecords,
        say: Callable[[str], None],
        paused: Callable[[], contextlib.AbstractContextManager[None]] | None = None,
        rank: int | None = None,
    ) -> None:
        """A launcher gives `paused`, within which it keeps off the screen. `say` is for trouble."""
        self._records = records
        self._say = say
        self._paused = paused
        self._rank = rank
        self._changes = Changes()
        self._watching: dict[str, asyncio.Task[None]] = {}  # by task
        self._watched: dict[str, _Watched] = {}  # by task
        self._over: set[str] = set()  # the stops that are not to be attached to again
        self._is_taken = False
        self._screen = contextlib.ExitStack()  # undoes what a turn has done to the terminal

    def watch(self, task: str, attempt: int) -> None:
        """Begin to watch an attempt, in place of any earlier watch of its task."""
        if task in self._watching:
            self._watching[task].cancel()
        self._watching[task] = asyncio.create_task(self._watch(task, attempt))

    def is_watching(self, task: str) -> bool:
        return task in self._watching and not self._watching[task].done()

    @property
    def is_idle(self) -> bool:
        return not self._is_taken and not self._turns()

    async def serve(self, until_left: bool = False) -> None:
        """Attach to one stop after another, until nobody can type here, or the user has left the last that waits.

        The watches end with it, so that the leaders say how to attach and bound their wait.
        """
        try:
            await self._serve(until_left)
        finally:
            for watching in self._watching.values():
                watching.cancel()

    def restore(self) -> None:
        """Give the terminal back at once, for a launcher that ends without waiting for its event loop."""
        self._screen.close()

    async def _serve(self, until_left: bool) -> None:
        while can_read_terminal():
            await self._changes.until(self._turns)
            if not can_read_terminal():  # it has been closed, or this process was sent to the background
                return
            turn = self._turns()[0]
            self._is_taken = True
            with self._screen:
                ending = await self._take(turn)
            self._is_taken = False
            if ending in ("continue", "quit", "exited", "released", "left"):
                self._over.add(turn.stop["id"])
            if ending == "left" and until_left and self.is_idle:
                return
            if turn.stop["is_post_mortem"] or ending not in ("continue", "left", "yielded"):
                await asyncio.sleep(_SETTLING_SECONDS)

    def _turns(self) -> list[_Turn]:
        every = (_Turn(task, stop) for task, watched in self._watched.items() for stop in watched.stops["stops"])
        return [turn for turn in every if turn.stop["id"] not in self._over]

    async def _watch(self, task: str, attempt: int) -> None:
        try:
            start = await self._start_record(task, attempt)
            async with control.connect(leader_of(start)) as opened:
                leader: WatchConnection = opened.switch_to(f"the leader of {task}")
                leader.send({"op": "watch_stops", "task": task, "attempt": attempt, "rank": self._rank})
                await first_of(self._hear(task, start, leader), leader.keep_alive(SILENCE_SECONDS, heartbeat))
        except GangflowError as error:
            self._say(f"No debugger can be attached to {task}. {error}")

    async def _start_record(self, task: str, attempt: int) -> Start:
        record = self._records.start(task, attempt)
        for _ in range(_RECORD_LOOKS):
            if await asyncio.to_thread(record.read):
                break
            await asyncio.sleep(_RECORD_PAUSE_SECONDS)
        return await asyncio.to_thread(lambda: control.with_contexts(self._records, record.require()))

    async def _hear(self, task: str, start: Start, leader: WatchConnection) -> None:
        try:
            async for message in leader:
                if message["op"] == "stops":
                    self._watched[task] = _Watched(start, message)
                    self._changes.notify()
        finally:
            self._watched.pop(task, None)
            self._changes.notify()

    async def _take(self, turn: _Turn) -> str:
        """Join the terminal to a stop, and return why that has ended."""
        members = self._watched[turn.task].start["members"]
        rank = turn.stop["rank"]
        name = f"{turn.task} rank {rank}" if len(members) > 1 else turn.task
        terminal = UserTerminal(_screen_descriptor(), keeps_newlines=True)
        takes_output = self._paused is not None and os.isatty(1)
        ending = "lost"
        is_shown = False
        try:
            async with control.connect(members[rank]) as opened:
                agent: PromptConnection = opened.switch_to(f"the debugger of {name}")
                agent.send(
                    {"op": "attach", "stop": turn.stop["id"], "size": terminal.size(), "takes_output": takes_output}
                )
                first = await first_of(agent.receive(), asyncio.sleep(SILENCE_SECONDS))
                if first and first["op"] == "screen":
                    if self._paused:
                        self._screen.enter_context(self._paused())
                    self._screen.enter_context(terminal)
                    is_shown = True
                    _tell(terminal, self._banner(turn, name))
                    terminal.write(first["body"])
                    ending = await self._relay(turn, agent, terminal)
        except GangflowError as error:
            self._say(f"The debugger of {name} is out of reach. {error}")
        if is_shown and ending in _ENDINGS:
            _tell(
                terminal,
                f"[{name}] {_ENDINGS[ending].format(debug=command(self._records.store, 'debug', self._records))}",
            )
        elif not terminal.is_at_margin:
            terminal.write(b"\r\n")
        return ending

    def _banner(self, turn: _Turn, name: str) -> str:
        others = [other for other in self._turns() if other != turn]
        ranks = {other.stop["rank"] for other in others if other.task == turn.task}
        tasks = {other.task for other in others} - {turn.task}
        waiting = [name_ranks(ranks, 3)] if ranks else []
        if tasks:
            waiting.append(f"{len(tasks)} more tasks" if len(tasks) > 1 else tasks.pop())
        keys = "c lets it fail, q also ends its retries" if turn.stop["is_post_mortem"] else "c goes on, q ends the run"
        return f"[{name}] Debugger: {keys}." + (f" Next: {', '.join(waiting)}." if waiting else "")

    async def _relay(self, turn: _Turn, agent: PromptConnection, terminal: UserTerminal) -> str:
        async def show() -> str:
            async for message in agent:
                if message["op"] == "screen":
                    terminal.write(message["body"])
                elif message["op"] == "detached":
                    return message["why"]
            return "lost"

        async def send_keys() -> str:
            while True:
                keys = await terminal.read()
                if not keys or _LEAVE_KEY in keys:
                    return "left"
                agent.send({"op": "keys", "body": keys})

        async def send_sizes() -> str:
            while True:
                agent.send({"op": "resize", "size": await terminal.resized()})

        async def keep_alive() -> str:
            await agent.keep_alive(SILENCE_SECONDS, heartbeat)
            return "lost"

        return await first_of(
            show(), send_keys(), send_sizes(), keep_alive(), self._until_yielded(turn), self._warn(turn, terminal)
        )

    async def _until_yielded(self, turn: _Turn) -> str:
        def keeps_others_waiting() -> bool:
            turns = self._turns()
            return bool(turns) and turn not in turns

        while True:
            await self._changes.until(keeps_others_waiting)
            if not await self._changes.until(lambda: not keeps_others_waiting(), _STEP_SECONDS):
                return "yielded"

    async def _warn(self, turn: _Turn, terminal: UserTerminal) -> str:
        """Say when another rank has failed, which the user cannot see meanwhile. This never returns."""

        def failed() -> set[int]:
            watched = self._watched.get(turn.task)
            return set(watched.stops["failed"]) - {turn.stop["rank"]} if watched else set()

        await self._changes.until(failed)
        _tell(terminal, f"[{turn.task}] The gang has lost {name_ranks(failed(), 3)}, and ends when this rank goes on.")
        return await asyncio.Future()


def _tell(terminal: UserTerminal, text: str) -> None:
    """Write a line of our own between the debugger's."""
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    line = plain(text) if is_plain else f"\x1b[33m{plain(text)}\x1b[0m"
    start = "" if terminal.is_at_margin else "\r\n"
    terminal.write(f"{start}{line}\r\n".encode(errors="replace"))


def _screen_descriptor() -> int:
    """Return where to show a prompt. It never goes to a pipe or a file, which would keep the secrets that it shows."""
    return next((number for number in (2, 1) if os.isatty(number)), 0)
