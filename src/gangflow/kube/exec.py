"""Runs a command in a container, with a two-way stream, over the API server's WebSocket."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import WSMsgType

from gangflow.core.aio import first_of
from gangflow.kube.api import PODS, Api

STDOUT = 1
_STATUS = 3
_RESIZE = 4
_CLOSE = 255
_PROTOCOLS = ["v5.channel.k8s.io", "v4.channel.k8s.io"]  # only the newer can close standard input


async def execute(
    api: Api,
    pod: str,
    command: Sequence[str],
    read: Callable[[], Awaitable[bytes]] | None,
    write: Callable[[int, bytes], Awaitable[None]],
    resized: Callable[[], Awaitable[tuple[int, int]]] | None = None,
) -> int:
    """Run a command in the pod's main container, and return its exit code.

    Its input comes from `read`, and its output goes to `write` with the channel's number. With `resized` it gets a
    terminal, which takes each size that this returns, in rows and columns. Raises ConnectionError if the stream breaks.
    """
    params = [("container", "main"), *(("command", part) for part in command)]
    params += [("stdout", "true"), ("tty" if resized else "stderr", "true")]
    if read:
        params.append(("stdin", "true"))
    async with api.client.websocket(PODS.path(api.namespace, f"{pod}/exec"), params, _PROTOCOLS) as socket:

        async def feed(read: Callable[[], Awaitable[bytes]]) -> int:
            while True:
                data = await read()
                if not data:
                    break
                await socket.send_bytes(b"\0" + data)
            if socket.protocol == _PROTOCOLS[0]:
                await socket.send_bytes(bytes([_CLOSE, 0]))
            return await asyncio.Future()

        async def resize(resized: Callable[[], Awaitable[tuple[int, int]]]) -> int:
            while True:
                rows, columns = await resized()
                await socket.send_bytes(bytes([_RESIZE]) + json.dumps({"Width": columns, "Height": rows}).encode())

        async def drain() -> int:
            while True:
                message = await socket.receive()
                if message.type is not WSMsgType.BINARY:
                    raise ConnectionError("the exec stream has ended")
                if len(message.data) <= 1:
                    continue
                channel = message.data[0]
                if channel == _STATUS:
                    return _exit_code(json.loads(message.data[1:]))
                await write(channel, message.data[1:])

        senders = [feed(read)] if read else []
        if resized:
            senders.append(resize(resized))
        return await first_of(*senders, drain())


def _exit_code(status: dict[str, object]) -> int:
    match status:
        case {"status": "Success"}:
            return 0
        case {"reason": "NonZeroExitCode", "details": {"causes": [{"message": str(code)}, *_]}}:
            return int(code)
    raise ConnectionError(status.get("message"))
