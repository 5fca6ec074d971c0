"""Runs pdb's prompts on a pseudo-terminal that the rank's agent lends. pdb itself is Python's own, with its readline.

- The process has the terminal only while it is at a prompt. Under `next` its output goes to the logs, as ever.
- A thread's *stop* is a connection to the agent, and lasts from its first prompt until it continues, quits or ends.
- One thread at a time is at a prompt, since the standard streams belong to the whole process.
- The agent can take the terminal away by closing it. The thread then waits until it is signalled or told to go on.

A script's Python gets a copy of this file, so it imports nothing of ours, and spells its messages by hand.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Stack = list[tuple[FrameType, int]]

_HEADER = struct.Struct("!II")  # as in `gangflow.core.wire`


class _Stop:
    """A thread's connection to the agent."""

    def __init__(self, control_socket: str) -> None:
        self.messages = io.StringIO()  # what pdb says between two prompts, such as "--Return--"
        self.debugger: Any = None
        self.stdout: Any = None  # that debugger's own
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)
        self.socket.connect(control_socket)

    def __del__(self) -> None:
        self.socket.close()

    def ask_for_terminal(self, place: str, error: str) -> str:
        """Return the path of a terminal, once someone has attached. It is empty if the thread is to go on."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._send(op="stopped", pid=os.getpid(), is_main_thread=is_main_thread, place=place, error=error)
        return str(self._receive().get("terminal", ""))

    def resume(self, how: str) -> None:
        self._send(op="resumed", how=how)
        if how != "step":
            self._receive()  # so that the agent hears of a quit before it sees its effects

    def _send(self, **message: object) -> None:
        text = json.dumps(message).encode()
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(_HEADER.pack(len(text), 0) + text)

    def _receive(self) -> Any:
        with contextlib.suppress(ConnectionError, struct.error):
            size, _ = _HEADER.unpack(self.socket.recv(_HEADER.size, socket.MSG_WAITALL))
            return json.loads(self.socket.recv(size, socket.MSG_WAITALL))
        return {}


class Prompts:
    """Patches the class `Pdb` of that module. The frames of the files in `own_folder` are hidden, if one is given."""

    def __init__(self, pdb: ModuleType, control_socket: str, own_folder: str) -> None:
        self._pdb = pdb
        self._control_socket = control_socket
        self._own_folder = own_folder
        self._lock = threading.RLock()
        self._thread = threading.local()  # has its `stop`, which thus ends with it, and the `error` of a post mortem
        self._saved_streams: list[contextlib.ExitStack] = []
        self.exit: SystemExit | None = None  # that a quit has raised
        interaction = pdb.Pdb.interaction
        get_stack = pdb.Pdb.get_stack
        pdb.Pdb.interaction = lambda debugger, frame, trace: self._interact(interaction, debugger, frame, trace)
        if own_folder:
            pdb.Pdb.get_stack = lambda debugger, frame, trace: self._without_ours(*get_stack(debugger, frame, trace))
        os.register_at_fork(after_in_child=self._forget)

    def post_mortem(self, error: Exception) -> None:
        """Prompt at the place of an uncaught error, unless none of its frames is the user's."""
        if not self._users(list(traceback.walk_tb(error.__traceback__))):
            return
        debugger = self._pdb.Pdb()
        debugger.reset()
        self._thread.error = error
        try:
            debugger.interaction(None, error if sys.version_info >= (3, 13) else error.__traceback__)
        finally:
            self._thread.error = None

    def _interact(self, plain: Callable[..., None], debugger: Any, frame: FrameType | None, trace: Any) -> None:
        """Stand in for `Pdb.interaction`, which is `plain`. A post mortem has no frame."""
        with self._lock:
            if not debugger.use_rawinput or os.isatty(0):  # it has streams of its own, or this is a nested prompt
                return plain(debugger, frame, trace)
            if frame and self._is_ours(frame):
                return self._step_out(debugger, frame)
            try:
                stop = getattr(self._thread, "stop", None) or _Stop(self._control_socket)
            except OSError:
                return plain(debugger, frame, trace)
            self._thread.stop = stop
            try:
                how = self._prompt(stop, debugger, frame, trace, lambda: plain(debugger, frame, trace))
            except BaseException:
                self._thread.stop = None
                stop.socket.close()
                raise
            self._resume(how)
            if how == "quit" and frame:
                self.exit = SystemExit(1)  # as pdb does since 3.14: `except Exception` would swallow a BdbQuit
                raise self.exit

    def _prompt(self, stop: _Stop, debugger: Any, frame: FrameType | None, trace: Any, run: Callable[[], None]) -> str:
        """Take commands until one resumes the program, and return how it does."""
        error = getattr(self._thread, "error", None)
        summary = "".join(traceback.format_exception_only(type(error), error)) if error is not None else ""
        place = self._place(debugger, frame, trace)
        debugger.nosigint = True  # or `continue` would leave its handler in the program
        while True:
            terminal = stop.ask_for_terminal(place, summary)
            if not terminal:
                debugger.clear_all_breaks()
                debugger.set_continue()
                return "continue"
            with contextlib.suppress(_HungUp), self._on_terminal(terminal, debugger):
                sys.stdout.write(stop.messages.getvalue() if error is None else self._describe(error))
                try:
                    run()
                except SystemExit:  # from `exit()` under `interact`, and since 3.14 from `quit`
                    debugger.set_quit()
                if not os.isatty(0):
                    raise _HungUp
                break
        if debugger.quitting:
            return "quit"
        if not frame or (debugger.stoplineno == -1 and debugger.stopframe is debugger.botframe):
            return "continue"
        if stop.debugger is not debugger:
            stop.debugger = debugger
            stop.stdout = debugger.stdout
        stop.messages = io.StringIO()
        debugger.stdout = stop.messages
        return "step"

    def _resume(self, how: str) -> None:
        stop = getattr(self._thread, "stop", None)
        if not stop:
            return
        stop.resume(how)
        if how != "step":
            self._thread.stop = None
            stop.socket.close()
            if stop.debugger:
                stop.debugger.stdout = stop.stdout

    @contextlib.contextmanager
    def _on_terminal(self, path: str, debugger: Any) -> Iterator[None]:
        """Give the terminal to the process and the debugger during the block. Raises `_HungUp` if it is closed."""
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        with contextlib.ExitStack() as saved:
            self._saved_streams = [saved]
            try:
                _redirect(path, debugger, saved)
                yield
            except (OSError, EOFError):
                if os.isatty(0):
                    raise
                raise _HungUp from None

    def _forget(self) -> None:
        """In a fork, give up the parent's stop and its terminal. A DataLoader's worker may well outlast both."""
        stop = getattr(self._thread, "stop", None)
        if stop:
            stop.socket.close()
        self._thread = threading.local()
        self._lock = threading.RLock()
        while self._saved_streams:
            self._saved_streams.pop().close()

    def _step_out(self, debugger: Any, frame: FrameType) -> None:
        """Run on from one of gangflow's frames to the user's code that has called it, or to the end."""
        callers = self._users(list(traceback.walk_stack(frame))[::-1])
        stop = getattr(self._thread, "stop", None)
        if stop:
            stop.messages.seek(0)
            stop.messages.truncate()
        if callers:
            debugger.set_next(callers[-1][0])
        else:
            debugger.set_continue()
            self._resume("continue")

    def _is_ours(self, frame: FrameType) -> bool:
        return bool(self._own_folder) and frame.f_code.co_filename.startswith(self._own_folder)

    def _users(self, stack: Stack) -> Stack:
        """Return the user's frames, oldest first. Those below the task's entry point are the fork server's."""
        entry = os.path.join(self._own_folder, "task", "main.py")
        start = max((index for index, (frame, _) in enumerate(stack) if frame.f_code.co_filename == entry), default=0)
        return [each for each in stack[start:] if not self._is_ours(each[0])]

    def _without_ours(self, stack: Stack, index: int) -> tuple[Stack, int]:
        users = self._users(stack)
        if not users:
            return stack, index
        return users, users.index(stack[index]) if stack[index] in users else len(users) - 1

    def _place(self, debugger: Any, frame: FrameType | None, trace: Any) -> str:
        stack, index = debugger.get_stack(frame, getattr(trace, "__traceback__", trace))
        there, line = stack[index]
        return f"{os.path.basename(there.f_code.co_filename)}:{line}, in {there.f_code.co_name}"

    def _describe(self, error: Exception) -> str:
        frames = traceback.StackSummary.extract(iter(self._users(list(traceback.walk_tb(error.__traceback__)))))
        last = traceback.format_exception_only(type(error), error)
        return "".join(["Traceback (most recent call last):\n", *frames.format(), *last])


class _HungUp(Exception):
    """The agent has closed the terminal."""


def _redirect(path: str, debugger: Any, saved: contextlib.ExitStack) -> None:
    """Point the standard streams at the terminal, and have `saved` undo that."""
    terminal = os.open(path, os.O_RDWR | os.O_NOCTTY)
    saved.callback(os.close, terminal)
    # Other threads' logging stays in the logs, unless `input` needs standard error for its prompt.
    for number in (0, 1) if "readline" in sys.modules else (0, 1, 2):
        original = os.dup(number)
        saved.callback(os.close, original)
        saved.callback(os.dup2, original, number)
        os.dup2(terminal, number)
    # These are never closed, since a module that is imported at the prompt may keep one.
    stdin = open(0, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
    stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
    for owner, names in ((sys, ("stdin", "stdout", "stderr")), (debugger, ("stdin", "stdout"))):
        for name in names:
            saved.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stdin if name == "stdin" else stdout)
    handler = signal.getsignal(signal.SIGINT)
    if handler is not None and threading.current_thread() is threading.main_thread():
        saved.callback(signal.signal, signal.SIGINT, handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
