"""Reaches the control socket of an agent in a pod, through the API server's exec stream.

Exec works on private clusters, where proxying to a pod is firewalled. A pod's log would not do either, as it rotates.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import socket
import threading
from collections.abc import AsyncIterator, Sequence

from gangflow.core.aio import cancel
from gangflow.core.debug import ignoring
from gangflow.core.terminals import UserTerminal
from gangflow.exception import GangflowError
from gangflow.gang.agent.config import CONTROL_SOCKET
from gangflow.gang.backends.base import Member
from gangflow.gang.backends.kubernetes import source
from gangflow.gang.connection import BUFFER, Connection, ControlConnection, expect_reset
from gangflow.kube import config
from gangflow.kube.api import Api
from gangflow.kube.exec import STDOUT, execute
from gangflow.kube.login.credentials import LoginFailed

_READ_BYTES = 256 << 10


@contextlib.asynccontextmanager
async def connect(api: Api, pod: str, executable: str, folder: str) -> AsyncIterator[ControlConnection]:
    """Connect to the agent that has this folder in the pod.

    If the stream breaks, the connection ends, and leaving the block raises ConnectionError.
    """
    near, far = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=far, limit=BUFFER)
    expect_reset(writer)

    async def write(stream: int, data: bytes) -> None:
        if stream == STDOUT:
            writer.write(data)
            await writer.drain()

    command = _connect_command(executable, folder)
    stream = asyncio.create_task(execute(api, pod, command, lambda: reader.read(_READ_BYTES), write))
    stream.add_done_callback(lambda _: writer.close())
    try:
        connection: ControlConnection = await Connection.over(near, f"the pod {pod}")
        with contextlib.closing(connection):
            yield connection
        if stream.done():
            stream.result()
    finally:
        await cancel([stream])


@contextlib.asynccontextmanager
async def connect_to(member: Member) -> AsyncIterator[ControlConnection]:
    api = _api(member)
    async with api.client, connect(api, member["kubernetes-pod-name"], member["executable"], member["folder"]) as agent:
        yield agent


async def run_beside(member: Member, command: Sequence[str]) -> int:
    async def write(stream: int, data: bytes) -> None:
        while data:
            written = os.write(stream, data)
            data = data[written:]

    whole = [*_connect_command(member["executable"], member["folder"]), *command]
    api = await _logged_in(member)
    return await execute(api, member["kubernetes-pod-name"], whole, _standard_input().get, write)


async def run_on_terminal(member: Member, command: Sequence[str], terminal: UserTerminal) -> int:
    async def write(stream: int, data: bytes) -> None:
        terminal.write(data)

    whole = [*_connect_command(member["executable"], member["folder"]), *command]
    api = await _logged_in(member)
    with terminal:
        return await execute(api, member["kubernetes-pod-name"], whole, terminal.read, write, terminal.resized)


async def _logged_in(member: Member) -> Api:
    api = _api(member)
    try:
        await api.client.login.credentials()  # a plugin may need the terminal, which is the command's from here on
    except LoginFailed as error:
        raise GangflowError(str(error)) from None
    return api


def _connect_command(executable: str, folder: str) -> list[str]:
    return [executable, "-I", "-S", source.CONNECT_SCRIPT, f"{folder}/{CONTROL_SOCKET}"]


def _api(member: Member) -> Api:
    access = config.connect(member["kubernetes-context"] or None)
    return Api(access, member["kubernetes-pod-namespace"], lambda text: None)


def _standard_input() -> asyncio.Queue[bytes]:
    """Return a queue of what the user types, ending with b"". Its thread does not keep the process alive."""
    loop = asyncio.get_running_loop()
    queue = asyncio.Queue[bytes](16)

    def read() -> None:
        with ignoring(OSError, RuntimeError, concurrent.futures.CancelledError):  # the loop may have ended
            while True:
                data = os.read(0, 1 << 16)
                asyncio.run_coroutine_threadsafe(queue.put(data), loop).result()
                if not data:
                    return

    threading.Thread(target=read, daemon=True).start()
    return queue
