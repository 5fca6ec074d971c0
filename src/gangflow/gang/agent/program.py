"""Provides what a task's program needs on its agent's host: the user's code, and the packages that it runs with."""

import asyncio
import os
from pathlib import Path

from gangflow.core import debug
from gangflow.core.gang import Packages, Program, TaskSpec
from gangflow.core.wire import ErrorReply
from gangflow.gang.agent import editables, envs, gpu_driver
from gangflow.gang.agent.config import POD_CODE, AgentConfig
from gangflow.gang.connection import RpcClient
from gangflow.gang.forkserver.server import Python
from gangflow.gang.protocol import CodeChanges, CodeRequest, PackagesReady
from gangflow.store.blobs import Blobs
from gangflow.store.location import RELAY
from gangflow.store.runs import RunRecords


class CodeFolder:
    """Knows where a program's files are, and lays them out if they come as a code package."""

    def __init__(self, config: AgentConfig, rpc: RpcClient) -> None:
        self._host = config.host
        self._rpc = rpc
        self._loop = asyncio.get_running_loop()
        self._versions: dict[str, int] = {}  # of the last task's code, by that task
        self.generation = 0  # as `provide` returned it last

    def working_folder(self, program: Program) -> str | None:
        """Return the working folder that the program names, or None if the task runs in its agent's."""
        if program.get("keeps_folder"):
            return None
        layout = program.get("layout")
        if layout:
            return os.path.normpath(os.path.join(layout["root"], layout["folder"]))
        return POD_CODE if program["code"] else None

    def flow_file(self, program: Program) -> str:
        """Return the path of the flow's file, which is empty for a script."""
        if program["path"] and program["code"]:
            return os.path.join(POD_CODE, program["path"])
        return program["path"]

    async def provide(self, task: TaskSpec, records: RunRecords) -> int:
        """Lay out the task's code package, and return a number that changes whenever the files are written afresh."""
        code = task["program"]["code"]
        if not code:
            return 0
        from gangflow.gang.agent import workspace  # zipfile is slow to import

        name = f"{records}/{task['task']}"
        version = task["program"].get("version", 0)
        if version < self._versions.get(name, 0):  # a new leader has not yet read of the task's updates
            return self.generation
        self._versions = {name: version}
        layout = task["program"].get("layout")
        durable = [folder["name"] for folder in task["work"]["durable"]["folders"]] if "durable" in task["work"] else []
        blobs = Blobs(records.store)
        self.generation = await asyncio.to_thread(
            workspace.prepare, blobs, code, layout, name, self._fetch, durable, task["store"] == RELAY
        )
        return self.generation

    def updated_paths(self) -> set[str]:
        """Return the files and folders that the task's updates have written or removed."""
        from gangflow.gang.agent import workspace  # zipfile is slow to import

        return workspace.updated_paths()

    def aliases(self) -> list[str]:
        """Return the links that lead from paths of the launcher's machine to the files here."""
        from gangflow.gang.agent import workspace  # zipfile is slow to import

        return workspace.aliases()

    def _fetch(self, request: CodeRequest) -> CodeChanges | ErrorReply:
        """Call the launcher from another thread."""
        return asyncio.run_coroutine_threadsafe(self._rpc.call(request), self._loop).result()


class TaskEnv:
    """The Python that runs a task, and the variables that give it the step's packages and editable installs."""

    def __init__(self, config: AgentConfig, rpc: RpcClient) -> None:
        self._host = config.host
        self._folder = config.folder
        self._rpc = rpc
        self.python = Python()
        self.variables: dict[str, str] = {}

    async def provide(self, program: Program, records: RunRecords) -> None:
        """Install what the program needs, and set `python` and `variables` to use it."""
        self.python = Python()
        self.variables = {}
        wanted = program["packages"]
        if wanted:
            root = await self._packages_folder(wanted, records)
            debug.log("the step's packages are in %s", root)
            self.python = Python(envs.python_of(root), self._own_source())
            self.variables = envs.variables_of(root, wanted, program["environment"])
        self._provide_editables(program)
        if self._host.is_code_shipped:  # the task's own PATH or LD_LIBRARY_PATH replaces the agent's
            self.variables |= gpu_driver.extended({**program["environment"], **self.variables})

    def source_for_children(self, program: Program) -> str:
        """Return what PYTHONPATH needs for a Python that the task starts to find gangflow. It is empty if installed."""
        if self._host.is_code_shipped or program["packages"]:
            return self._own_source()
        return ""

    async def _packages_folder(self, wanted: Packages, records: RunRecords) -> Path:
        platform = await asyncio.to_thread(envs.platform_here, wanted)
        if not self._host.is_code_shipped:
            reply = await self._ask_for_packages(platform)
            return Path(reply["folder"])
        # An agent that replaces another finds the lock in the records, and needs no launcher.
        name = envs.record_name(wanted, platform)
        lock = await asyncio.to_thread(records.packages[name].read)
        if not lock:
            await self._ask_for_packages(platform)
            lock = await asyncio.to_thread(records.packages[name].require)
        return await asyncio.to_thread(envs.unpack, lock, wanted, Blobs(records.store))

    async def _ask_for_packages(self, platform: envs.Platform) -> PackagesReady:
        reply = await self._rpc.call({"call": "packages", "platform": platform})
        if reply["reply"] == "error":
            raise envs.PackagesError(reply["error"])
        return reply

    def _provide_editables(self, program: Program) -> None:
        layout = program.get("layout")
        if not layout or not layout["imports"]:
            return
        site = Path(self._folder, "imports")
        added_packages = self.variables.get("PYTHONPATH", "").split(os.pathsep)[0]
        editables.install(layout["imports"], layout["root"], site, self.python.executable, added_packages)
        below = {**os.environ, **program["environment"], **self.variables}
        self.variables |= editables.variables(layout["imports"], layout["root"], site, below)

    def _own_source(self) -> str:
        return self._host.source or envs.own_source(self._folder)
