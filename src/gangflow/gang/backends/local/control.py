"""Reaches the control socket of an agent on this machine."""

import asyncio
import contextlib
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence

from gangflow.core.aio import first_of
from gangflow.core.terminals import PseudoTerminal, UserTerminal
from gangflow.gang.agent import connect as connect_script
from gangflow.gang.agent.config import CONTROL_SOCKET
from gangflow.gang.agent.proctree import shell_code
from gangflow.gang.backends.base import Member
from gangflow.gang.connection import Connection, ControlConnection

_POLL_SECONDS = 0.05


@contextlib.asynccontextmanager
async def connect(folder: str) -> AsyncIterator[ControlConnection]:
    """Connect to the agent that has this folder."""
    try:
        reader, writer = await asyncio.open_unix_connection(f"{folder}/{CONTROL_SOCKET}")
    except OSError as error:
        raise ConnectionError(error.strerror) from None
    connection: ControlConnection = Connection(reader, writer)
    with contextlib.closing(connection):
        yield connection


def connect_to(member: Member) -> contextlib.AbstractAsyncContextManager[ControlConnection]:
    return connect(member["folder"])


async def run_beside(member: Member, command: Sequence[str]) -> int:
    async with connect_to(member):  # fails at once if the agent is gone, where the script would wait for it
        return subprocess.call(_beside(member, command))


async def run_on_terminal(member: Member, command: Sequence[str], terminal: UserTerminal) -> int:
    async with connect_to(member):
        with contextlib.closing(PseudoTerminal()) as pty, terminal:  # closing it hangs up on what is left there
            process = subprocess.Popen(
                _beside(member, command), stdin=pty.device, stdout=pty.device, stderr=pty.device, start_new_session=True
            )
            code = await first_of(_exit_code(process), _join(pty, terminal))
            terminal.write(pty.read_now())
            return code


async def _exit_code(process: "subprocess.Popen[bytes]") -> int:
    """Wait with no thread, which would keep a cancelled command from ending while the process lives."""
    while process.poll() is None:
        await asyncio.sleep(_POLL_SECONDS)
    return shell_code(process.returncode)


async def _join(pty: PseudoTerminal, terminal: UserTerminal) -> int:
    """Pass on keys, text and sizes. If the user's terminal closes, return the code of a command that it has ended."""

    async def show() -> None:
        while True:
            terminal.write(await pty.read())

    async def send_keys() -> None:
        while True:
            keys = await terminal.read()
            if not keys:
                return
            await pty.write(keys)

    async def send_sizes() -> None:
        while True:
            pty.resize(await terminal.resized())

    await first_of(show(), send_keys(), send_sizes())
    return 128 + signal.SIGHUP


def _beside(member: Member, command: Sequence[str]) -> list[str]:
    return [sys.executable, "-I", "-S", connect_script.__file__, f"{member['folder']}/{CONTROL_SOCKET}", *command]
