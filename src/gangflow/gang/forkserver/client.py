"""The owner's side of a fork server: starts it, asks it for processes, and ends it."""

import asyncio
import collections
import contextlib
import os
import select
import signal
import socket
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from gangflow.core import wire
from gangflow.core.debug import ignoring
from gangflow.gang import protocol
from gangflow.gang.agent import proctree
from gangflow.gang.connection import Connection
from gangflow.gang.forkserver import server

_ENDING_SECONDS = 2.0
_POLL_SECONDS = 0.1


class Exit(NamedTuple):
    """How a forked process has ended."""

    code: int  # negative for a signal
    alone: bool  # it left no process behind


class Child:
    """A process that a fork server has been asked for.

    It keeps our copies of the sockets that were sent until the fork server has answered. macOS may shut a socket down
    if its only reference is in flight.
    """

    def __init__(self, status: socket.socket, sent: Sequence[socket.socket], control: socket.socket) -> None:
        self.status = status
        self._sent = sent
        self._control = control
        self.pid: int | None = None  # known once the fork server has finished importing
        self._exit: asyncio.Task[Exit | None] | None = None

    def exit(self) -> "asyncio.Task[Exit | None]":
        """Return the one task that runs `wait`, for a process that several look after in turn."""
        if not self._exit:
            self._exit = asyncio.create_task(self.wait())
        return self._exit

    async def wait(self) -> Exit | None:
        """Wait for the process to exit. Return None if the fork server died first."""
        status: Connection[NoReturn, protocol.FromForkServer] = await Connection.over(self.status, "the fork server")
        watching = asyncio.create_task(self._watch_server())
        with contextlib.closing(status), contextlib.ExitStack() as stack:
            stack.callback(watching.cancel)
            stack.callback(self._close_copies)
            async for message in status:
                match message["op"]:
                    case "forked":
                        self.pid = message["pid"]
                        stack.close()
                    case "exited":
                        return Exit(message["code"], message["alone"])
                    case _:
                        protocol.unknown(message)
        return None

    def is_in_flight(self) -> bool:
        """Return whether the fork server has yet to answer. If it has answered, our copies are closed."""
        if self.pid or _is_readable_or_closed(self.status):
            self._close_copies()
            return False
        return True

    async def _watch_server(self) -> None:
        """Close our copies if the fork server ends with no answer, since they hide that from `wait`."""
        while not _is_readable_or_closed(self._control):  # the fork server never writes to it
            await asyncio.sleep(_POLL_SECONDS)
        self._close_copies()

    def _close_copies(self) -> None:
        for sock in self._sent:
            sock.close()


class ForkServer:
    """A running fork server. Start one with `from_here` or `spawn`."""

    def __init__(self, pid: int, control: socket.socket, process: "subprocess.Popen[bytes] | None" = None) -> None:
        self.pid = pid
        self._control = control
        self._process = process
        self._asked: collections.deque[Child] = collections.deque()  # oldest first

    @classmethod
    def from_here(cls, output: Sequence[int] = (), shed: Iterable[int] = (), folder: str = "") -> "ForkServer":
        """Start a fork server as a fork of this process, which must have no event loop yet.

        It writes to the descriptors in `output`, and closes those in `shed`.
        """
        ours, theirs = socket.socketpair()
        pid = server.fork()
        if not pid:
            os.setsid()
            for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), *output)):
                os.dup2(descriptor, number)
            for descriptor in (ours.detach(), *shed):
                os.close(descriptor)
            server.serve(theirs, folder)
        theirs.close()
        return cls(pid, ours)

    @classmethod
    def spawn(
        cls,
        variables: Mapping[str, str],
        output: Sequence[int],
        cwd: str | None = None,
        folder: str = "",
        python: server.Python | None = None,
    ) -> "ForkServer":
        """Start a fork server in a fresh interpreter. It deletes `folder` when it ends."""
        ours, theirs = socket.socketpair()
        python = python or server.Python()
        with theirs:
            process = subprocess.Popen(
                python.server_command(theirs.fileno(), folder),
                stdin=subprocess.DEVNULL,
                stdout=output[0],
                stderr=output[1],
                cwd=cwd,
                env={**os.environ, **variables},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(process.pid, ours, process)

    def load(self, path: str, cwd: str, settings: Mapping[str, str], pace_file: str = "") -> None:
        """Have it load the libraries of a flow, while it has no child. `settings` are the task's variables of ours."""
        request = protocol.Load(
            op="load", path=path, cwd=cwd, settings=dict(settings), usable=None, pace_file=pace_file
        )
        protocol.log("sent to", "the fork server", request)
        with ignoring(ConnectionError):  # `Child.wait` will tell
            self._control.sendall(wire.encode(request))

    def fork(
        self, entry: str, sockets: Sequence[socket.socket], variables: Mapping[str, str], **arguments: Any
    ) -> Child:
        """Call `module:function(*descriptors, **arguments)` in a new process. The sockets are given away.

        `variables` are a task's, for the case that it needs a new interpreter.
        """
        request: protocol.Fork = {"op": "fork", "entry": entry, "variables": dict(variables), "arguments": arguments}
        protocol.log("sent to", "the fork server", request)
        encoded = wire.encode(request)
        while self._asked and not self._asked[0].is_in_flight():  # a large gang is asked for before any is awaited
            self._asked.popleft()
        ours, theirs = socket.socketpair()
        sent = [theirs, *sockets]
        with ignoring(ConnectionError):  # `Child.wait` will tell
            socket.send_fds(self._control, [encoded[: wire.HEADER.size]], [sock.fileno() for sock in sent])
            self._control.sendall(encoded[wire.HEADER.size :])
        child = Child(ours, sent, self._control)
        self._asked.append(child)
        return child

    def fork_task(self, entry: str, variables: Mapping[str, str], **arguments: Any) -> tuple[Child, socket.socket]:
        """Fork a task's process, and return it with the socket on which it waits for its `AttemptSpec`."""
        ours, theirs = socket.socketpair()
        return self.fork(entry, [theirs], variables, **arguments), ours

    def let_go(self) -> None:
        """Tell the fork server to kill its descendants and end, without waiting for that."""
        self._control.close()

    def close(self, kill: bool = False) -> int:
        """End the fork server, wait for it, and return its exit code."""
        self.let_go()
        if kill:
            proctree.send(signal.SIGKILL, [self.pid])
        if self._process:
            with ignoring(subprocess.TimeoutExpired):
                return self._process.wait(_ENDING_SECONDS)
            proctree.send(signal.SIGKILL, [-self.pid])  # it hangs in an import, and so has not seen us go
            return self._process.wait()
        with ignoring(ChildProcessError):  # the flow ignores SIGCHLD
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return 0


def _is_readable_or_closed(sock: socket.socket) -> bool:
    if sock.fileno() < 0:
        return True
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(0))
