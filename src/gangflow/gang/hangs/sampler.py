"""An agent's view of its running rank: whether its collectives move, and whether it is busy, asleep or stopped.

The probes of the rank's processes connect to the sampler. It asks each for its counters once a second, and for more
only when the leader does. A probe does not answer while its process is stopped, or holds the GIL in native code.
"""

import asyncio
import json
import os
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from gangflow.core.aio import Background, Changes, all_of, now
from gangflow.core.debug import ignoring
from gangflow.core.redaction import Redactor
from gangflow.gang import cells, protocol, tracebacks
from gangflow.gang.agent import proctree
from gangflow.gang.connection import BEAT_SECONDS
from gangflow.gang.hangs.probe import SOCKET
from gangflow.gang.hangs.samples import LAST_SAMPLE, Condition, ProcessArrivals, ProcessSample

_ANSWER_SECONDS = 3.0
_LONGEST_ANSWER = 16 << 20
_LOOKS = 12  # at the processes, within the time after which a gang counts as hung
_SAMPLED_RANKS = 64  # more on one machine are looked at less often
_BUSY = 0.05  # of a core; Gloo's threads take a little even while they wait
_RUNNABLE = b"R"  # on a crowded machine, a process that computes may get less than that
_CPU_FIELDS = slice(11, 15)  # of `proctree.status`: its own ticks, and those of the children that it has waited for
_TICKS = os.sysconf("SC_CLK_TCK")


class _ProbeConnection:
    """The agent's end of one probe."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hello: dict[str, int]) -> None:
        self._reader = reader
        self._writer = writer
        self._changes = Changes()
        self._requests: list[tuple[str, int, asyncio.Future[Any]]] = []
        self.pid = hello["pid"]
        self.rank = hello["rank"]
        self.counters: list[int] = []

    async def ask(self, name: str, count: int = 0) -> Any:
        """Return the probe's answer, or None if it gives none soon."""
        answer = asyncio.get_running_loop().create_future()
        self._requests = [request for request in self._requests if not request[2].done()]
        self._requests.append((name, count, answer))
        self._changes.notify()
        with ignoring(asyncio.TimeoutError):
            return await asyncio.wait_for(answer, _ANSWER_SECONDS)

    async def serve(self, on_move: Callable[[], None]) -> None:
        """Send the requests one at a time, and in between ask for the counters. Raises when the probe has ended."""
        while True:
            counters = await self._call("counters", 0)
            if counters != self.counters and any(counter > 0 for counter in counters):
                self.counters = counters
                on_move()
            # Somewhat more often than the heartbeat, so that each one has news of a rank that moves.
            if await self._changes.until(lambda: self._requests, 0.8 * BEAT_SECONDS):
                name, count, answer = self._requests.pop(0)
                result = None if answer.done() else await self._call(name, count)
                if not answer.done():
                    answer.set_result(result)

    async def _call(self, name: str, count: int) -> Any:
        self._writer.write(json.dumps([name, count]).encode() + b"\n")
        return json.loads(await self._reader.readline())


class Sampler:
    """Samples one attempt of one rank."""

    def __init__(
        self, folder: str, pids: Callable[[], set[int]], stack: Callable[[], Awaitable[str]], redactor: Redactor
    ) -> None:
        """`folder` is the agent's. `pids` lists the rank's processes, and `stack` has them dump theirs, by a signal."""
        self._folder = Path(folder)
        self._pids = pids
        self._stack = stack
        self._redactor = redactor
        self._probes: list[_ProbeConnection] = []
        self._moves = 0
        self._conditions: dict[int, Condition] = {}  # by process
        self._condition: Condition = ""  # of all together

    async def run(self, hang_after: float, neighbours: int) -> None:
        """Serve the probes and look at the processes, until cancelled. `neighbours` are the ranks on this machine."""
        background = Background()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            background.start(self._serve(reader, writer))

        for path in self._folder.glob(f"{SOCKET}*"):
            path.unlink()
        listener = socket.create_server(str(self._folder / SOCKET), family=socket.AF_UNIX)
        server = await asyncio.start_unix_server(accept, sock=listener, limit=_LONGEST_ANSWER)
        try:
            await self._keep_looking(max(hang_after / _LOOKS, BEAT_SECONDS) * max(1, neighbours / _SAMPLED_RANKS))
        finally:
            server.close()
            await background.close()

    def status(self) -> protocol.MemberStatus:
        """Return the sampler's part of a heartbeat."""
        status: protocol.MemberStatus = {"condition": self._condition}
        if any(probe.counters for probe in self._probes):
            status["collectives"] = self._moves
            status["time"] = time.time()
        return status

    async def sample(self, request: protocol.GetSample) -> protocol.Sample:
        """Answer the leader."""
        probes = list(self._probes)
        sample: protocol.Sample = {"op": "sample", "id": request["id"], "processes": [], "stack": "", "arrivals": []}
        if request["arrivals"]:
            answers = await all_of(self._arrivals(probe, request["arrivals"]) for probe in probes)
            sample["arrivals"] = [answer for answer in answers if answer]
            return sample
        processes = await all_of(map(self._process, probes))
        sample["processes"] = processes
        if self._condition == "stopped":
            return sample
        # A signal can cut a system call short, so it is the last resort.
        if len(processes) == 1 and not processes[0]["trace"]:
            processes[0]["stack"] = await self._stack()
        elif not processes and request["wants_stack"]:
            sample["stack"] = await self._stack()
        return sample

    def last_sample(self) -> protocol.Sample:
        """Return the traces that the rank's processes have left as they failed."""
        processes: list[ProcessSample] = []
        for path in self._folder.glob(f"{SOCKET}.*"):
            with ignoring(OSError, ValueError):  # it was killed as it wrote
                left = json.loads(path.read_bytes())
                processes.append({"rank": left["rank"], "condition": "ended", "stack": "", "trace": left["trace"]})
        return {"op": "sample", "id": LAST_SAMPLE, "processes": processes, "stack": "", "arrivals": []}

    async def _process(self, probe: _ProbeConnection) -> ProcessSample:
        condition = self._conditions.get(probe.pid, self._condition)
        answer = None if condition == "stopped" else await probe.ask("trace")
        cells.recall(str(self._folder))
        stack = self._redactor.text(tracebacks.from_frames(answer["frames"])) if answer else ""
        return {"rank": probe.rank, "condition": condition, "stack": stack, "trace": answer and answer["trace"]}

    async def _arrivals(self, probe: _ProbeConnection, count: int) -> ProcessArrivals | None:
        answer = await probe.ask("arrivals", count)
        return {"rank": probe.rank, "pace": answer["pace"], "cost": answer["cost"]} if answer else None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with ignoring(OSError, ValueError):  # the process has ended, or has destroyed its group
            try:
                probe = _ProbeConnection(reader, writer, json.loads(await reader.readline()))
                self._probes.append(probe)
                try:
                    await probe.serve(self._note_move)
                finally:
                    self._probes.remove(probe)
            finally:
                writer.close()

    def _note_move(self) -> None:
        self._moves += 1

    async def _keep_looking(self, interval: float) -> None:
        before: dict[int, int] = {}
        while True:
            looked = now()
            await asyncio.sleep(interval)
            statuses = {pid: proctree.status(pid) for pid in self._pids()}
            ticks = {pid: sum(map(int, fields[_CPU_FIELDS])) for pid, fields in statuses.items() if fields}
            cores = {pid: (ticks[pid] - before.get(pid, 0)) / _TICKS / (now() - looked) for pid in ticks}
            self._conditions = {pid: _condition({statuses[pid][0]}, cores[pid]) for pid in ticks}
            self._condition = _condition({statuses[pid][0] for pid in ticks}, sum(cores.values())) if ticks else ""
            before = ticks


def _condition(states: set[bytes], cores: float) -> Condition:
    if proctree.STOPPED in states:
        return "stopped"
    return "busy" if cores >= _BUSY or _RUNNABLE in states else "asleep"
