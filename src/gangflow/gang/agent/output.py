"""Reads a rank's standard output and error in whole lines, sends them on live, and stores them with the task."""

import asyncio
import os
import select
import time
from collections.abc import Awaitable, Callable

from gangflow.core import redaction
from gangflow.core.aio import Changes
from gangflow.core.events import Line
from gangflow.gang.agent.lines import LineSplitter, Tail, stamp
from gangflow.gang.agent.log_upload import LogUpload
from gangflow.store.logs.writer import LogWriter
from gangflow.store.runs import RunRecords

_STREAMS = ("stdout", "stderr")
_LAST_LINES = 200  # a native stack trace comes after the message that explains it
_LOOK_SECONDS = 1.0  # between looks at a progress bar that stands still, or at a line that is held back

# Takes lines, and whether they only report the state of a progress bar.
Send = Callable[[list[Line], bool], Awaitable[None]]


class Pipes:
    """The pipes of a rank's two streams. They are made before the event loop, and every task inherits them."""

    def __init__(self) -> None:
        self.read_ends, self.write_ends = zip(os.pipe(), os.pipe(), strict=True)
        for descriptor in self.read_ends:
            os.set_blocking(descriptor, False)


class Output:
    """The output of one attempt."""

    def __init__(self, pipes: Pipes, folder: str, send: Send, secrets: list[str]) -> None:
        """`secrets` are names of variables."""
        self.redactor = redaction.from_environment(secrets)
        self._descriptors = dict(zip(_STREAMS, pipes.read_ends, strict=True))
        self._splitters = {stream: LineSplitter(self.redactor) for stream in _STREAMS}
        self._send = send
        self._upload = LogUpload(folder)
        self._changes = Changes()
        self._ended = False
        self.last_lines: list[str] = []  # added to standard error, after all that the task wrote
        self._error_tail = Tail(_LAST_LINES)
        self.bytes_read = 0

    @property
    def last_errors(self) -> list[str]:
        """The end of standard error, to explain a process's end by. No more of a secret will follow a held line."""
        return [*self._error_tail.lines, *self._splitters["stderr"].held_lines()]

    def bar(self) -> str:
        """Return the unfinished line that is being redrawn, if there is one."""
        return self._splitters["stderr"].bar() or self._splitters["stdout"].bar()

    async def until_bar(self) -> bool:
        return await self._changes.until(self._has_bar)

    def end(self) -> None:
        """Tell `follow` that no process is left to write more."""
        self._ended = True
        self._changes.notify()

    async def catch_up(self) -> None:
        """Return when what has been written so far is read, though other processes may write on."""
        for _ in range(100):
            if not select.select(list(self._descriptors.values()), [], [], 0)[0]:
                return
            await asyncio.sleep(0.001)

    async def follow(self) -> None:
        """Read and pass on the output, until `end`."""
        while True:
            was_ended = self._ended
            before = self.bytes_read
            for stream, splitter in self._splitters.items():
                data = self._read(self._descriptors[stream])
                if data:
                    await self._pass_on(stream, splitter.feed(data))
                await self._pass_on(stream, splitter.release(time.monotonic()))
                await self._pass_on(stream, splitter.report_bar(time.monotonic()), is_bar=True)
            if self.bytes_read > before:
                self._changes.notify()
                await asyncio.sleep(0)
            elif was_ended:
                break
            else:
                is_holding = any(splitter.is_holding for splitter in self._splitters.values())
                await self._until_readable(_LOOK_SECONDS if is_holding or self._has_bar() else None)
        for stream, splitter in self._splitters.items():
            await self._pass_on(stream, splitter.finish())
        await self._pass_on("stderr", [self.redactor.text(line) for line in self.last_lines])
        self._upload.close()

    async def store(self, records: RunRecords, task_id: str, attempt: int) -> None:
        """Keep storing until `follow` has ended and all is stored."""
        await self._upload.run(LogWriter(records, task_id, attempt))

    def _has_bar(self) -> bool:
        return any(splitter.has_bar for splitter in self._splitters.values())

    async def _until_readable(self, timeout: float | None) -> None:
        loop = asyncio.get_running_loop()
        is_readable = False

        def wake() -> None:
            nonlocal is_readable
            is_readable = True
            self._changes.notify()

        for descriptor in self._descriptors.values():
            loop.add_reader(descriptor, wake)
        try:
            await self._changes.until(lambda: is_readable or self._ended, timeout)
        finally:
            for descriptor in self._descriptors.values():
                loop.remove_reader(descriptor)

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return b""
        self.bytes_read += len(data)
        return data

    async def _pass_on(self, stream: str, texts: list[str], is_bar: bool = False) -> None:
        if not texts:
            return
        if stream == "stderr" and not is_bar:
            self._error_tail.add(texts)
        lines = stamp(stream, texts)
        await self._upload.until_room()
        self._upload.add(lines)
        await self._send(lines, is_bar)
