"""An agent's side of the debugger: it lends each stop of its task a pseudo-terminal, and joins a user's terminal to it.

- A stop outlasts its terminals. One that attaches is shown the present prompt again, and replaces any other.
- What passes through the pseudo-terminal is neither stored nor logged. The task's own output goes on to the logs.
- When the task is stopped, no thread goes past its breakpoint before SIGTERM has had time to end it.
"""

import asyncio
import os
import re
import signal
from collections.abc import Callable

from gangflow.core.aio import Changes, first_of
from gangflow.core.causes import Cause
from gangflow.core.events import Line
from gangflow.core.terminals import PseudoTerminal, Size
from gangflow.gang import policy, protocol
from gangflow.gang.agent import proctree
from gangflow.gang.agent.output import Output
from gangflow.gang.connection import LeaderConnection, StoppedConnection, TerminalConnection, heartbeat

SILENCE_SECONDS = 60.0  # after which a terminal and an agent give each other up
_STOPPING_SECONDS = 1.0  # for a prompt to give its terminal back, and then for SIGTERM
_REPLAYED_BYTES = 16 << 10
_LONGEST_TEXT = 200
_CHILD_FAILED = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError)\b")


class _Stop:
    """One thread in the debugger."""

    def __init__(self, process: StoppedConnection, first: protocol.Stopped) -> None:
        self.id = os.urandom(4).hex()
        self.process = process
        self.about = first
        self.pty = PseudoTerminal()
        self.screen = b""  # what the present prompt has shown
        self.typed: asyncio.Queue[bytes] = asyncio.Queue()
        self.terminal: TerminalConnection | None = None
        self.takes_output = False
        self.is_waiting = False
        self.has_prompt = False  # the thread is using the pseudo-terminal
        self.is_hung_up = False
        self.is_released = False

    def answer(self) -> None:
        """Let a waiting thread go on or prompt, if it may by now."""
        if not self.is_waiting or self.has_prompt:
            return
        if self.is_released:
            self.is_waiting = False
            self.process.send({"op": "prompt", "terminal": ""})
        elif self.terminal and not self.is_hung_up:
            self.has_prompt = True
            self.process.send({"op": "prompt", "terminal": self.pty.path})

    def show(self, data: bytes) -> None:
        self.screen = (self.screen + data)[-_REPLAYED_BYTES:]
        if self.terminal and data:
            self.terminal.send({"op": "screen", "body": data})

    def flush(self) -> None:
        if not self.is_hung_up:
            self.show(self.pty.read_now())

    def resize(self, size: Size) -> None:
        self.pty.resize(size)
        proctree.send(signal.SIGWINCH, [self.about["pid"]])

    def detach(self, why: protocol.DetachReason) -> None:
        if self.terminal:
            self.terminal.send({"op": "detached", "why": why})
            self.terminal = None

    async def keep_showing(self) -> None:
        while True:
            self.show(await self.pty.read())
            if self.terminal:
                await self.terminal.drain()

    async def keep_typing(self) -> None:
        while True:
            keys = await self.typed.get()
            await self.pty.write(keys)
            # The signal reaches the main thread alone, which at another's prompt is running the program.
            if self.about["is_main_thread"] and self.pty.is_interrupt(keys):
                proctree.send(signal.SIGINT, [self.about["pid"]])


class Stops:
    """The stops of one attempt of one rank. `fail` reports a cause to the leader."""

    def __init__(self, leader: LeaderConnection, output: Output, is_gang: bool, fail: Callable[[Cause], None]) -> None:
        self._leader = leader
        self._output = output
        self._is_gang = is_gang
        self._fail = fail
        self._changes = Changes()
        self._stops: dict[str, _Stop] = {}
        self._is_closed = False
        self._is_releasing = False
        self.has_quit = False

    async def serve_process(self, connection: StoppedConnection, first: protocol.Stopped) -> None:
        """Look after a stop until it is over."""
        try:
            stop = _Stop(connection, first)
        except OSError as error:
            self._fail({"kind": "debugger", "message": f"no pseudo-terminal can be opened for its prompt: {error}"})
            await connection.receive()
            return
        stop.is_released = self._is_releasing
        self._stops[stop.id] = stop
        why: protocol.DetachReason = "exited"
        try:
            why = await first_of(self._follow(stop), self._relay(stop))
        finally:
            del self._stops[stop.id]
            stop.detach(why)
            self._report()

    async def serve_terminal(self, terminal: TerminalConnection, request: protocol.Attach) -> None:
        """Join a terminal to a stop, until the terminal closes the connection. There is no answer if it is over."""
        stop = self._stops.get(request["stop"])
        if not stop or stop.is_hung_up:
            return
        stop.detach("taken")
        stop.terminal = terminal
        stop.takes_output = request["takes_output"]
        stop.resize(request["size"])
        terminal.send({"op": "screen", "body": stop.screen})
        stop.answer()
        self._report()
        try:
            await first_of(self._listen(stop, terminal), terminal.keep_alive(SILENCE_SECONDS, heartbeat))
        finally:
            if stop.terminal is terminal:
                stop.terminal = None
                self._report()

    async def show(self, lines: list[Line]) -> bool:
        """Show the task's output on the attached terminals. Return whether the launcher then has no need of it."""
        is_taken = False
        for stop in list(self._stops.values()):
            terminal = stop.terminal
            if terminal:
                is_taken |= stop.takes_output
                stop.flush()
                stop.show("".join(f"{text}\r\n" for _, _, text in lines).encode(errors="replace"))
                await terminal.drain()
        return is_taken

    def release(self, name: str) -> None:
        """Have a stop's thread go on, with or without a prompt."""
        stop = self._stops.get(name)
        if stop:
            stop.is_released = True
            stop.answer()
            self._changes.notify()

    async def close(self) -> None:
        """End the prompts, as the task is about to be signalled. A handler may print, so it needs its streams back."""
        self._is_closed = True
        self._changes.notify()
        asyncio.get_running_loop().call_later(2 * _STOPPING_SECONDS, self._release_all)
        await self._changes.until(lambda: not any(stop.has_prompt for stop in self._stops.values()), _STOPPING_SECONDS)

    def _release_all(self) -> None:
        """Let the threads go on that SIGTERM has not ended. Their program handles it, and may have a save to make."""
        self._is_releasing = True
        for name in list(self._stops):
            self.release(name)

    async def _follow(self, stop: _Stop) -> protocol.DetachReason:
        message: protocol.Stopped | protocol.Resumed | None = stop.about
        while message:
            stop.has_prompt = False
            stop.flush()
            if message["op"] == "stopped":
                await self._output.catch_up()
                stop.about = message
                stop.screen = b""
                stop.is_waiting = True
                stop.answer()
            elif message["how"] == "step":
                stop.is_waiting = False
            else:
                if message["how"] == "quit":
                    self._on_quit(stop)
                return message["how"]
            self._report()
            message = await stop.process.receive()
        stop.flush()
        return "exited"

    async def _relay(self, stop: _Stop) -> protocol.DetachReason:
        """Pass keys and text on until the stop is released, and then hang up. This never returns."""

        async def until_released() -> None:
            await self._changes.until(lambda: stop.is_released or self._is_closed)

        try:
            await first_of(stop.keep_showing(), stop.keep_typing(), until_released())
            stop.detach("released")
        finally:
            stop.is_hung_up = True
            stop.pty.close()
        return await asyncio.Future()

    async def _listen(self, stop: _Stop, terminal: TerminalConnection) -> None:
        async for message in terminal:
            if stop.terminal is not terminal or stop.is_hung_up:
                continue
            match message["op"]:
                case "keys":
                    stop.typed.put_nowait(message["body"])
                case "resize":
                    stop.resize(message["size"])
                case "heartbeat":
                    pass
                case _:
                    protocol.unknown(message)

    def _on_quit(self, stop: _Stop) -> None:
        """Fail the task. After an exception its own failure follows, with that cause."""
        self.has_quit = True
        if not stop.about["error"]:
            self._fail({"kind": "debugger", "message": f"it was quit at {self._line(stop.about['place'])}"})

    def _report(self) -> None:
        stops = [self._describe(stop) for stop in self._stops.values() if stop.is_waiting or stop.terminal]
        self._leader.send({"op": "in_debugger", "stops": stops})
        self._changes.notify()

    def _describe(self, stop: _Stop) -> protocol.DebuggerStop:
        error = stop.about["error"]
        cause = policy.recognise({"kind": "exception", "message": error}, error, self._is_gang)
        return {
            "id": stop.id,
            "place": self._line(stop.about["place"]),
            "error": self._line(error),
            "is_bystander": cause["kind"] == "peer_lost" or bool(_CHILD_FAILED.match(error)),
            "is_waiting": stop.is_waiting,
            "is_attached": stop.terminal is not None,
        }

    def _line(self, text: str) -> str:
        """Return the text as it may stand in a stored event."""
        return " ".join(self._output.redactor.text(text).split())[:_LONGEST_TEXT]
