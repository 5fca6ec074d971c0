"""What an agent keeps from one task to the next, and the order in which it readies that for a task.

There are five jobs, each with a class of its own:

- `StoreAccess` opens the store, and `ObstoreProvider` provides obstore to an image that lacks it.
- `CodeFolder` lays out the user's code.
- `TaskEnv` provides the step's packages and the user's editable installs.
- `ForkServerManager` keeps a fork server that suits the task.
- `Leftovers` clears what the last task has left on an isolated host.

One lock covers them all, since an agent may still be loading ahead when its task's attempt begins.
"""

import asyncio
import os
from collections.abc import Mapping
from typing import NamedTuple

from gangflow.core import debug, main_file
from gangflow.core.debug import ignoring
from gangflow.core.gang import Imports, Program, TaskSpec
from gangflow.exception import StoreError
from gangflow.gang import barrier
from gangflow.gang.agent import container_log, gpu_driver, proctree
from gangflow.gang.agent.config import CUDA_VARIABLE, AgentConfig
from gangflow.gang.agent.envs import PackagesError
from gangflow.gang.agent.leftovers import Leftovers
from gangflow.gang.agent.output import Pipes
from gangflow.gang.agent.program import CodeFolder, TaskEnv
from gangflow.gang.agent.standby import Standby, starter
from gangflow.gang.agent.store_access import ObstoreProvider, StoreAccess
from gangflow.gang.agent.usage import MemoryGauge
from gangflow.gang.connection import RpcClient
from gangflow.gang.forkserver import libraries
from gangflow.gang.forkserver.client import ForkServer
from gangflow.gang.forkserver.server import Python
from gangflow.store.runs import RunRecords


class AgentServices:
    """The parts of an agent that its leader, its member and each task's process share."""

    def __init__(self, config: AgentConfig, pipes: Pipes, fork_server: ForkServer) -> None:
        """`fork_server` is a fork of the agent itself, made before its event loop."""
        self._config = config
        self._lock = asyncio.Lock()
        self._provided: tuple[Program, int] | None = None  # the last program, and the generation of its code's folder
        self._leftovers = Leftovers() if config.host.is_isolated else None
        self._has_driver = False  # known to load, with the last program's variables
        self.pipes = pipes
        self.container_log = container_log.of_this_agent(config.folder) if config.host.has_container_log else None
        self.gauge = MemoryGauge()
        self.rpc = RpcClient()
        self.standby = Standby(config.folder, self.gauge)
        self.fork_servers = ForkServerManager(pipes, fork_server, self.standby)
        self.obstore = ObstoreProvider(config, self.rpc, self.fork_servers.discard)
        self.store = StoreAccess(config, self.rpc, self.obstore, self._lock)
        self.code = CodeFolder(config, self.rpc)
        self.env = TaskEnv(config, self.rpc)

    async def prepare(self, task: TaskSpec, records: RunRecords, variables: Mapping[str, str]) -> ForkServer:
        """Provide the task's code and packages, and return a fork server for a rank that has these variables."""
        fork_server = await self._provide(task, records, variables)
        is_first_in_pod = self._config.slot % task["nproc"] == 0
        if CUDA_VARIABLE in os.environ and is_first_in_pod and not self._has_driver:
            await self._check_driver({**os.environ, **variables, **self.env.variables})
        return fork_server

    async def provide_code(self, task: TaskSpec, records: RunRecords) -> None:
        """Lay the task's code out, unless that is done."""
        async with self._lock:
            await self.code.provide(task, records)

    async def _check_driver(self, variables: Mapping[str, str]) -> None:
        """Begin the task's standard error with a warning if it cannot load its GPUs' driver."""
        trouble = await asyncio.to_thread(gpu_driver.trouble, variables)
        self._has_driver = not trouble
        if trouble:
            line = gpu_driver.warning(trouble).encode()
            # Not awaited: imports may have filled the pipe, which is read only once the task starts.
            asyncio.get_running_loop().run_in_executor(None, os.write, self.pipes.write_ends[1], line)

    async def _provide(self, task: TaskSpec, records: RunRecords, variables: Mapping[str, str]) -> ForkServer:
        async with self._lock:
            program = task["program"]
            generation = await self.code.provide(task, records)
            if self._provided != (program, generation):
                await self.env.provide(program, records)
                self._provided = program, generation
                self._has_driver = False
                self.fork_servers.load_again()
            interpreter = self._interpreter_for(program, variables)
            cwd = self.code.working_folder(program) or os.getcwd()
            return self.fork_servers.get(interpreter, self.code.flow_file(program), cwd, variables)

    async def preload(self, task: TaskSpec, rank: int | None) -> None:
        """Prepare for the task that the standby expects. Its attempt meets any error again, and reports it."""
        neighbours = 0 if self._config.host.is_isolated else self.neighbours(task)  # in a pod, no rank needs room too
        if self.standby.has_run(task):
            self.standby.keep_ahead(None, neighbours)
            return
        with ignoring(StoreError, PackagesError, OSError):
            variables = barrier.known_ahead(task, self._config.slot % task["nproc"] if rank is None else rank)
            fork_server = await self._provide(task, await self.store.records(task), variables)
            cwd = self.code.working_folder(task["program"]) or os.getcwd()
            start = starter(task, fork_server, self._config.folder, cwd, variables | self.env.variables)
            self.standby.keep_ahead(start, neighbours)

    def neighbours(self, task: TaskSpec) -> int:
        """Return the number of the task's ranks on this host."""
        return task["nproc"] if self._config.host.is_remote else task["size"]

    async def clear_leftovers(self) -> str | None:
        """Make this host look like a new one. Return a path that has changed for good, if there is one."""
        assert self._leftovers
        self.standby.discard()
        async with self._lock:
            return await asyncio.to_thread(self._leftovers.clear, self.code.aliases())

    def _interpreter_for(self, program: Program, variables: Mapping[str, str]) -> "Interpreter":
        if not program["path"]:  # a script's command is a process of its own
            return Interpreter(self.env.python, {}, None)
        needed = libraries.read_at_import({**variables, **self.env.variables})
        differing = {name: value for name, value in needed.items() if os.environ.get(name) != value}
        layout = program.get("layout")
        return Interpreter(self.env.python, differing, layout["imports"] if layout else None)


class Interpreter(NamedTuple):
    """How a fork server is started. It serves any task that would start it the same way."""

    python: Python
    variables: dict[str, str]  # where they differ from the agent's
    imports: Imports | None


class ForkServerManager:
    """Keeps an agent's one fork server, and replaces it when a task needs another interpreter."""

    def __init__(self, pipes: Pipes, fork_server: ForkServer, standby: Standby) -> None:
        self._pipes = pipes
        self._standby = standby
        self._server: ForkServer | None = fork_server
        self._interpreter = Interpreter(Python(), {}, None)
        self._is_loaded = False

    def get(self, interpreter: Interpreter, flow_file: str, cwd: str, variables: Mapping[str, str]) -> ForkServer:
        """Return a fork server with this interpreter, which has been told to load the flow's libraries."""
        if interpreter != self._interpreter:
            self.discard()
        if not self._server:
            debug.log("starting a fork server with %s", interpreter.python.executable)
            outputs = self._pipes.write_ends
            self._server = ForkServer.spawn(interpreter.variables, outputs, cwd, python=interpreter.python)
            self._interpreter = interpreter
            self._is_loaded = False
        if flow_file and not self._is_loaded:
            settings = {name: variables[name] for name in main_file.VARIABLES if name in variables}
            self._server.load(flow_file, cwd, settings, str(self._standby.pace_file))
            self._is_loaded = True
        return self._server

    def load_again(self) -> None:
        """Have the next `get` read the flow's file again, as the program has changed."""
        self._standby.discard()
        self._is_loaded = False

    def discard(self) -> int:
        """Kill the fork server, and return its exit code."""
        self._standby.discard()
        server = self._server
        self._server = None
        return server.close(kill=True) if server else 0

    def task_pids(self) -> set[int]:
        """Return the agent's descendants, apart from the fork server and the standby."""
        pids = proctree.descendants() - self._standby.pids()
        if self._server:
            return pids - {self._server.pid}
        return pids
