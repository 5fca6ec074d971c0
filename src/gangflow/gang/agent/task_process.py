"""Runs one attempt of one rank's task for the leader.

The attempt forks a process, gives it its `AttemptSpec`, and passes messages between it and the leader: `ready`, `go`,
`saving`, and then a result or a failure. These hold:

- The leader hears of at most one failure, the first, and hears of it at once: other ranks are about to fail because of
  it. One that comes after a stop is marked `late`.
- `done` is the last message. It is sent once no process of the attempt is left and its output is stored.
- A task that has a result may take as long as it likes to exit, unless it is stopped.
- A result that comes after a stop counts only with a failure, as under `@catch`. A step that returns early on SIGTERM
  has not finished its work.
- No signal but a stop's is sent before the task is ready, since it has no handlers until then.

`RankProcess` watches and ends the processes, `Reentries` counts those that come back into the step, `Diagnosis` says
why the task has failed, and `ProgressReporter` says how it is getting on.
"""

import asyncio
import os
import shutil
import signal
import time
from typing import TYPE_CHECKING

from gangflow.core import debug, secrets
from gangflow.core.aio import Background, Changes, first_of
from gangflow.core.causes import Cause
from gangflow.core.events import Line, watching_seconds
from gangflow.core.gang import is_watched_for_hangs, sizes_of
from gangflow.core.records import Result
from gangflow.core.task_ids import rank_task_id
from gangflow.exception import StoreError
from gangflow.gang import barrier, protocol
from gangflow.gang.agent import proctree
from gangflow.gang.agent.config import CONTROL_SOCKET, SCRATCH, AgentConfig
from gangflow.gang.agent.diagnosis import STOPPED, Diagnosis
from gangflow.gang.agent.envs import PackagesError
from gangflow.gang.agent.lines import stamp
from gangflow.gang.agent.output import Output
from gangflow.gang.agent.progress import ProgressReporter
from gangflow.gang.agent.rank_process import RankProcess, Reentries
from gangflow.gang.agent.services import AgentServices
from gangflow.gang.agent.standby import entry_of, starter
from gangflow.gang.agent.usage import Meter
from gangflow.gang.connection import Connection, LeaderConnection, TaskConnection
from gangflow.gang.debugger.stops import Stops
from gangflow.gang.forkserver.client import Exit, ForkServer
from gangflow.gang.metrics.rank import RankMetrics, Source
from gangflow.store import relay
from gangflow.store.location import RELAY, is_bucket

if TYPE_CHECKING:
    from gangflow.gang.hangs.sampler import Sampler

_EXIT_SECONDS = 5.0  # from a result to the end of its process; the leader is told of a longer wait
_POLL_SECONDS = 0.05
_STALE: Cause = {
    "kind": "stale_import",
    "message": "it imported PyTorch's compiler with other variables or settings than the attempt before",
}


class TaskProcess:
    """One attempt of one rank's task. Await `run`, and call the other methods as the leader's messages come."""

    _listening: "asyncio.Task[None]"

    def __init__(
        self,
        config: AgentConfig,
        services: AgentServices,
        leader: LeaderConnection,
        prepare: protocol.Prepare,
        changes: Changes,
    ) -> None:
        task_spec = prepare["task_spec"]
        self._config = config
        self._services = services
        self._leader = leader
        self._prepare = prepare
        self._task_spec = task_spec
        self._changes = changes
        self.environment = barrier.with_defaults(prepare["variables"])
        self.cwd = services.code.working_folder(task_spec["program"]) or os.getcwd()
        # Its parts:
        self._background = Background()
        self._output = Output(services.pipes, config.folder, self._send_lines, task_spec["secrets"])
        self._diagnosis = Diagnosis(config, task_spec, services.gauge, self._output)
        self._progress = ProgressReporter(leader, self._output, changes)
        self.stops = Stops(leader, self._output, task_spec["size"] > 1, self._fail)
        self._meter = Meter()
        neighbours = services.neighbours(task_spec)
        source = Source(config, task_spec, self.rank, neighbours, leader, self._output.redactor, self._meter)
        self._metrics = RankMetrics(source)
        self._reentries = Reentries(self._control_socket)
        self._process: RankProcess | None = None  # until no process is left
        self._connection: TaskConnection | None = None
        self._sampler: Sampler | None = None
        # How far it has got:
        self._is_ready = False
        self._has_begun = False
        self._is_stopping = False
        self._result: Result | None = None
        self._cause: Cause | None = None
        self._hidden: list[str] = []  # the values of its secrets
        self._hide(secrets.inline_values(task_spec["work"].get("secrets")))

    @property
    def rank(self) -> int:
        return self._prepare["rank"]

    async def run(self) -> None:
        """Run the attempt, and send `done` to the leader once no process of it is left."""
        observing = asyncio.get_running_loop().call_later(watching_seconds(1), self._start_observing)
        try:
            await first_of(self._run(), self._background.failure())
        except StoreError as error:
            self._fail({"kind": "store", "message": str(error)})
        except PackagesError as error:
            self._fail({"kind": "packages", "message": f"its packages cannot be installed: {error}"})
        except OSError as error:
            self._fail({"kind": "agent_lost", "message": f"its agent could not go on: {error}"})
        finally:
            observing.cancel()
            self._metrics.close()
            self._services.standby.call_off()
            if not self._cause:
                self._services.standby.discard()
            await self._background.close()
        if self._sampler and self._cause:
            self._leader.send(self._sampler.last_sample())
        self._leader.send({"op": "done", "result": self._result, "usage": self._meter.usage()})

    def go(self, message: protocol.Go) -> None:
        """Let the task pass the barrier."""
        self.environment |= message["environment"]
        if self._process and self._connection and not self._is_stopping:
            for_metrics = self._metrics.begin(self.cwd, self.environment, self._process.pid)
            self.environment |= for_metrics
            self._connection.send({**message, "environment": message["environment"] | for_metrics})
            self._has_begun = True
            self._meter.begin()
            if self._may_restart_here:
                self._services.standby.keep(self._task_spec, self._services.neighbours(self._task_spec))

    def alarm(self) -> None:
        """Tell the task that its time is up."""
        if self._is_ready and self._process and self._process.pid:
            proctree.send(signal.SIGALRM, [self._process.pid])

    def stop(self) -> None:
        """Have `run` end the task's processes."""
        self._is_stopping = True
        self._services.standby.call_off()
        self._changes.notify()

    async def stack(self) -> str:
        """Return the stacks of the task's threads, or nothing if it is not running."""
        return await self._diagnosis.stack() if self._is_ready and self._process else ""

    def send_sample(self, request: protocol.GetSample) -> None:
        """Send the leader what the task's processes are doing."""

        async def send(sampler: "Sampler") -> None:
            self._leader.send(await sampler.sample(request))

        if self._sampler:
            self._background.start(send(self._sampler))

    def status(self) -> protocol.MemberStatus:
        """Return the task's part of a heartbeat."""
        return {
            **(self._sampler.status() if self._sampler else protocol.MemberStatus()),
            "memory": self._diagnosis.sample_memory(),
            "progress": self._progress.count,
            "busy": self._process is not None,
            "blocked": self._progress.is_blocked,
        }

    async def answer(self, request: protocol.TaskRequest) -> protocol.Response:
        """Answer a remote call of the task's, or pass it on towards the launcher."""
        if request["call"] == "hide":
            self._hide(request["values"])
            return {"reply": "hidden", "values": self._hidden}
        if request["call"] != "secret" and self._serves_store:
            records = await self._services.store.records(self._task_spec)
            return await asyncio.to_thread(relay.answer, records.store, request)
        with self._progress.blocked():
            return await self._services.rpc.forward(request)

    async def serve_reentered(self, connection: TaskConnection, pid: int) -> None:
        """Give the attempt's spec to a process that comes back into the step, and listen to it until it ends."""
        if self._process and self._connection and pid == self._process.pid:
            debug.log("the task has started its command line again, with exec")
            self._connection.close()
            self._connect(connection)
            await self._listening
            return
        connection.send(self._attempt_spec(is_task=False))
        with self._reentries.connected():
            await self._listen(connection)

    @property
    def _is_script(self) -> bool:
        return not self._task_spec["program"]["path"]

    @property
    def _serves_store(self) -> bool:
        """Whether the agent reaches the store for the task, whose own Python may lack obstore or its credentials."""
        return bool(self._task_spec["program"]["packages"]) and is_bucket(self._task_spec["store"])

    @property
    def _may_restart_here(self) -> bool:
        """Whether this agent may see another attempt. In the last try it takes a disruption that spares this node."""
        policy = self._task_spec["policy"]
        sizes = sizes_of(self._task_spec)
        may_be_disrupted = policy["disruptions"] > 0 and (sizes.total > 1 or bool(policy["stall_timeout"]))
        return may_be_disrupted or sizes.least < sizes.most or not self._prepare["is_last_try"]

    @property
    def _control_socket(self) -> str:
        return f"{self._config.folder}/{CONTROL_SOCKET}"

    async def _run(self) -> None:
        records = await self._services.store.records(self._task_spec)
        fork_server = await self._services.prepare(self._task_spec, records, self.environment)
        self.environment |= self._services.env.variables
        if self._is_stopping:
            self._fail(STOPPED)
            return
        heading = f"Run {records}, task {self._task_spec['task']}, rank {self.rank}"
        self._copy_to_container_log(stamp("stderr", [f"gangflow: {heading}, attempt {self._prepare['attempt'] + 1}"]))
        following = self._background.start(self._output.follow())
        task_id = rank_task_id(self._task_spec["task"], self.rank)
        storing = asyncio.ensure_future(self._output.store(records, task_id, self._prepare["attempt"]))
        try:
            ended = await self._run_process(fork_server)
            self._meter.end()
            self._output.end()
            await following
            self._fail_if_unexplained(ended)
            await self._metrics.finish()
            shutil.rmtree(f"{self._config.folder}/{SCRATCH}", ignore_errors=True)
            await storing
        finally:
            storing.cancel()

    async def _run_process(self, fork_server: ForkServer) -> Exit:
        """Fork the task's process, and return how it exited once none of its descendants is left either."""
        start = starter(self._task_spec, fork_server, self._config.folder, self.cwd, self.environment)
        started = await first_of(self._services.standby.take(self._task_spec, start), self._until_stopping())
        child, sock = started or fork_server.fork_task(entry_of(self._task_spec), self.environment)
        process = RankProcess(child, fork_server.pid, self._services.fork_servers, self._background, self._changes)
        self._process = process
        self._connect(await Connection.over(sock, "the task"))
        await self._changes.until(lambda: process.has_exited or self._is_stopping or self._result)
        self._services.standby.call_off()
        if not await self._until_over(process, _EXIT_SECONDS):
            self._leader.send({"op": "lingering"})
            await self._until_over(process, None)
        if not process.has_exited:
            await self._end_all(process)
        ended = process.collect_exit()
        self._diagnosis.note_signal(ended.code, self._is_stopping)
        if not ended.alone:
            # What it left behind holds its sockets open, and must not delay the report of a failure.
            await asyncio.wait([self._listening], timeout=_POLL_SECONDS)
            self._fail_if_unexplained(ended)
            if not self._cause and not self._is_stopping:
                await self._note_abandoned(process, fork_server.pid)
            await self._end_all(process)
        await self._listening
        self._process = None
        assert self._connection
        self._connection.close()
        return ended

    async def _until_stopping(self) -> None:
        await self._changes.until(lambda: self._is_stopping)

    async def _until_over(self, process: RankProcess, seconds: float | None) -> bool:
        """Wait for a stop, or for the process and after a result its re-entries. Return False if it takes too long."""
        began = time.monotonic()
        if not await self._changes.until(lambda: process.has_exited or self._is_stopping, seconds):
            return False
        while self._result and not self._is_stopping and self._reentries.outlive(process):
            if seconds is not None and time.monotonic() > began + seconds:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def _note_abandoned(self, process: RankProcess, fork_server_pid: int) -> None:
        from gangflow.gang.agent import abandoned  # few tasks leave processes

        self._output.last_lines += await abandoned.notices(process, fork_server_pid)

    async def _end_all(self, process: RankProcess) -> None:
        if self._connection and not self._is_ready:
            self._connection.close()  # it is still importing, and exits when it finds its connection closed
        await self.stops.close()
        await process.end_all(self._task_spec["policy"]["grace"], self._is_script)

    def _connect(self, connection: TaskConnection) -> None:
        """Make this the connection to the task's own process."""
        self._connection = connection
        connection.send(self._attempt_spec(is_task=True))
        self._listening = self._background.start(self._listen(connection))

    def _attempt_spec(self, is_task: bool) -> protocol.AttemptSpec:
        program = self._task_spec["program"]
        return {
            "op": "attempt",
            "task_spec": {**self._task_spec, "store": RELAY} if self._serves_store else self._task_spec,
            "attempt": self._prepare["attempt"],
            "rank": self.rank,
            "is_last_try": self._prepare["is_last_try"],
            "path": self._services.code.flow_file(program),
            "cwd": self.cwd,
            "environment": self.environment,
            "cloud_variables": self._services.store.cloud_variables(),
            "source": "" if self._is_script else self._services.env.source_for_children(program),
            "libraries": self._services.obstore.folders,
            "folder": self._config.folder,
            "control_socket": self._control_socket,
            "hidden": self._hidden,
            "has_secret_variables": self._config.host.has_secret_variables,
            "is_task": is_task,
            "has_begun": self._has_begun,
        }

    async def _listen(self, connection: TaskConnection) -> None:
        async for message in connection:
            match message["op"]:
                case "ready":
                    self._meter.hear(*message["used"])
                    self._is_ready = True
                    self._leader.send({"op": "ready"})
                case "progress":
                    self._progress.note_checkpoint(message["digest"], message["shard"])
                case "uploaded":
                    self._progress.note_upload(message["size"])
                case "saving":
                    self._meter.hear(*message["used"])
                    self._is_ready = True
                    self._leader.send({"op": "saving"})
                case "result":
                    self._meter.hear(*message["used"])
                    if self._cause or not self._is_stopping:
                        self._result = message["result"]
                        self._changes.notify()
                case "failed":
                    self._meter.hear(*message["used"])
                    self._fail(self._diagnosis.of_error(message["cause"], self._is_stopping, self._is_ready))
                case "exited":
                    self._meter.hear(*message["used"])
                    self._diagnosis.note_signal(message["code"], self._is_stopping)
                    await self._output.catch_up()
                    self._fail(self._diagnosis.of_exit(message["code"], self._is_stopping, self._is_ready))
                case _:
                    protocol.unknown(message)

    def _hide(self, values: list[str]) -> None:
        self._hidden = list(dict.fromkeys([*self._hidden, *values]))
        self._output.redactor.add(values)
        debug.hide(values)

    def _start_observing(self) -> None:
        """Begin to sample and to report activity. It comes late, so that only a task that lasts pays for it."""
        neighbours = self._services.neighbours(self._task_spec)
        self._background.start(self._meter.keep_sampling(self._services.fork_servers.task_pids, neighbours))
        self._background.start(self._progress.keep_reporting(self._task_spec["size"]))
        if is_watched_for_hangs(self._task_spec):
            from gangflow.gang.hangs.sampler import Sampler  # which an ordinary step does not need

            pids = self._services.fork_servers.task_pids
            self._sampler = Sampler(self._config.folder, pids, self.stack, self._output.redactor)
            hang_after = self._task_spec["policy"]["hang_after"]
            self._background.start(self._sampler.run(hang_after, neighbours))

    async def _send_lines(self, lines: list[Line], is_bar: bool) -> None:
        self._copy_to_container_log(lines)
        if not is_bar and await self.stops.show(lines):
            return
        self._leader.send({"op": "output", "rank": self.rank, "lines": lines, "is_bar": is_bar})
        await self._leader.drain()

    def _copy_to_container_log(self, lines: list[Line]) -> None:
        """Name the rank only where several share the pod, so that a collector can parse a lone rank's lines."""
        if self._services.container_log:
            self._services.container_log.add(lines, f"[rank {self.rank}] " if self._task_spec["nproc"] > 1 else "")

    def _fail_if_unexplained(self, ended: Exit) -> None:
        if not self._result and not self._cause:
            self._fail(self._diagnosis.of_exit(ended.code, self._is_stopping, self._is_ready))

    def _fail(self, cause: Cause) -> None:
        """Report the failure to the leader, unless one was reported before."""
        if self._cause:
            return
        self._cause = self._diagnosis.for_report(_STALE if self._services.standby.was_stale() else cause)
        if self._is_stopping:
            self._cause["late"] = True
        if self.stops.has_quit:
            self._cause["quit"] = True
        self._leader.send({"op": "failed", "cause": self._cause})
