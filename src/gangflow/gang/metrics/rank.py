"""Offers a rank the ways to log metrics. It loads the code that collects them only once that has work to do."""

import asyncio
import collections
import functools
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gangflow.core.aio import Changes
from gangflow.core.debug import ignoring
from gangflow.core.events import watching_seconds
from gangflow.core.folders import CHECKPOINTS, OUTPUT_VARIABLE
from gangflow.core.gang import TaskSpec
from gangflow.core.metrics import FILE_VARIABLE, URL_VARIABLE
from gangflow.core.redaction import Redactor
from gangflow.gang.agent.config import SCRATCH, AgentConfig
from gangflow.gang.agent.usage import Meter
from gangflow.gang.connection import LeaderConnection

URL_PATH = "/gangflow/status"
_TOKEN_VARIABLE = "KUBEFLOW_TRAINER_SERVER_TOKEN"
_BRIEF_SECONDS = 2.0
_RANKS_A_SECOND = 16  # on one machine, whose agents may begin to collect
_LAST_ROUND_SECONDS = 60.0  # a disk that hangs must not hold up the gang


class Source(NamedTuple):
    """One attempt of one rank, as the collectors of its metrics need to know it."""

    config: AgentConfig
    task_spec: TaskSpec
    rank: int
    neighbours: int  # the ranks on its host
    leader: LeaderConnection
    redactor: Redactor
    meter: Meter


class RankMetrics:
    """The metrics of one attempt of one rank. Call `begin` at the barrier, and `finish` once no process is left."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.began = time.time()
        self.file = Path(source.config.folder, "metrics.jsonl")
        self.token = ""
        self.listener: socket.socket | None = None
        self.durable_folders: list[str] = []
        self.cwd = ""
        self.environment: Mapping[str, str] = {}
        self.pid: int | None = None  # of the task's own process
        self._changes = Changes()
        self._is_over = False
        self._has_caller = False
        self._running: asyncio.Task[None] | None = None

    def begin(self, cwd: str, environment: dict[str, str], pid: int | None) -> dict[str, str]:
        """Begin to collect, and return the variables that the rank needs for it. `environment` has its others."""
        self.cwd = cwd
        self.environment = collections.ChainMap(environment, os.environ)
        self.pid = pid
        self.durable_folders = self._durable_folders()
        variables = {FILE_VARIABLE: str(self.file)}
        with ignoring(OSError):
            self.file.unlink(missing_ok=True)
            variables |= self._offer_protocol()
        self._running = asyncio.create_task(self._run())
        return variables

    async def finish(self) -> None:
        """Send what is left."""
        self._is_over = True
        self._changes.notify()
        if self._running:
            await asyncio.wait([self._running], timeout=_LAST_ROUND_SECONDS)

    def close(self) -> None:
        if self._running:
            self._running.cancel()

    async def until_next_round(self) -> bool:
        """Wait for a moment, and return whether the rank has ended."""
        return await self._changes.until(lambda: self._is_over, 2 * watching_seconds(self.source.task_spec["size"]))

    async def _run(self) -> None:
        if await self._until_needed():
            from gangflow.gang.metrics.collector import collect

            await collect(self)

    async def _until_needed(self) -> bool:
        """Return True once the rank has lasted or may have logged something, and False if it ends before that."""
        loop = asyncio.get_running_loop()
        due = loop.time() + max(_BRIEF_SECONDS, self.source.neighbours / _RANKS_A_SECOND)
        if self.listener:
            loop.add_reader(self.listener, self._note_caller)
        try:
            while not (self._is_over or self._has_caller or self.file.exists() or loop.time() >= due):
                await self._changes.until(lambda: self._is_over or self._has_caller, _BRIEF_SECONDS / 2)
        finally:
            if self.listener:
                loop.remove_reader(self.listener)
        return not self._is_over or self.file.exists() or any(map(_has_content, self.durable_folders))

    def _note_caller(self) -> None:
        self._has_caller = True
        self._changes.notify()

    def _durable_folders(self) -> list[str]:
        """Return a script's durable folders, or the one that holds a step's `current.checkpoint.directory`."""
        durable = self.source.task_spec["work"].get("durable")
        if not durable:
            return [os.path.join(self.source.config.folder, SCRATCH)]
        given = [self.environment[name] for name in (CHECKPOINTS, OUTPUT_VARIABLE) if name in self.environment]
        named = [os.path.join(self.cwd, each["name"]) for each in durable["folders"] if each["name"] != CHECKPOINTS]
        return list(dict.fromkeys(map(os.path.normpath, [*given, *named])))

    def _offer_protocol(self) -> dict[str, str]:
        """Return the variables of Kubeflow's progress protocol, unless the rank has them from a real TrainJob."""
        if not self.environment.get(URL_VARIABLE, URL_PATH).endswith(URL_PATH):
            return {}
        token_file = f"{self.source.config.folder}/metrics-token"
        self.token = _token(token_file)
        self.listener = _listener()
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}{URL_PATH}"
        return {URL_VARIABLE: url, _TOKEN_VARIABLE: token_file}


@functools.cache
def _listener() -> socket.socket:
    """Return the agent's one socket for the protocol, which all its tasks use in turn."""
    return socket.create_server(("127.0.0.1", 0))


@functools.cache
def _token(file: str) -> str:
    """Make the agent's token, and write it to the file."""
    token = os.urandom(16).hex()
    Path(file).write_text(token)
    return token


def _has_content(folder: str) -> bool:
    with ignoring(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False
