"""An agent's way to the store: a folder, the relay, or a bucket, for which its image may lack obstore."""

import asyncio
import importlib
import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gangflow.core import debug
from gangflow.core.gang import StoreAddress, TaskSpec
from gangflow.exception import StoreError
from gangflow.gang import protocol
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.connection import RpcClient
from gangflow.store import cloud_variables
from gangflow.store.base import Store
from gangflow.store.location import RELAY, is_bucket, open_store
from gangflow.store.relay import StoreRequest, StoreResponse
from gangflow.store.runs import RunRecords

T = TypeVar("T")
_REACH_SECONDS = 20


class ObstoreProvider:
    """Fetches obstore and a CA bundle for an image that lacks them, and keeps a copy for the gang's other agents."""

    def __init__(self, config: AgentConfig, rpc: RpcClient, on_new_variables: Callable[[], object]) -> None:
        """`on_new_variables` is called when the agent's environment has changed."""
        self._config = config
        self._rpc = rpc
        self._on_new_variables = on_new_variables
        self.bundle: protocol.ObstoreBundle | None = None  # if one was fetched
        self.folders: list[str] = []  # to add to a task's `sys.path`

    async def provide(self) -> None:
        """Make obstore importable, and give it a CA bundle, without which it does not start."""
        import ssl

        trusted = ssl.get_default_verify_paths()
        has_ca_bundle = trusted.cafile or (trusted.capath and os.listdir(trusted.capath))
        if not importlib.util.find_spec("obstore"):
            here: list[str | int] = [platform.machine(), *sys.version_info[:2], platform.libc_ver()[0]]
        elif self._config.host.is_remote and not has_ca_bundle and not self.bundle:
            here = []  # asks for the CA bundle alone
        else:
            return
        debug.log("fetching the obstore bundle for %s", here)
        reply = await self._rpc.call({"call": "obstore_bundle", "platform": here})
        if reply["reply"] == "error":
            raise StoreError(reply["error"])
        self.bundle = reply
        await self._install(reply["body"])
        if reply["ca_bundle"] and not trusted.cafile:
            self._trust(reply["ca_bundle"])

    async def _install(self, archive: bytes) -> None:
        from gangflow.store import archives  # zipfile is slow to import

        folder = f"{self._config.folder}/libraries"
        self.folders = [folder]
        await asyncio.to_thread(archives.unpack, archive, folder)
        sys.path.append(folder)
        importlib.invalidate_caches()

    def _trust(self, ca_bundle: str) -> None:
        file = Path(self._config.folder, "authorities.pem")
        file.write_text(ca_bundle, "utf-8")
        os.environ["SSL_CERT_FILE"] = str(file)
        self._on_new_variables()


class StoreAccess:
    """Opens each task's store, and keeps the last one open."""

    def __init__(self, config: AgentConfig, rpc: RpcClient, obstore: ObstoreProvider, lock: asyncio.Lock) -> None:
        self._config = config
        self._rpc = rpc
        self._obstore = obstore
        self._lock = lock
        self._loop = asyncio.get_running_loop()
        self._address: StoreAddress | None = None
        self._store: Store | None = None

    async def records(self, task: TaskSpec) -> RunRecords:
        """Return the records of the task's run."""
        async with self._lock:
            if self._store is None or self._address != task["store"]:
                self._store = await self._open(task)
                self._address = task["store"]
            return RunRecords(self._store, task["flow"], task["run"])

    def cloud_variables(self) -> dict[str, str]:
        """Return those with which the agent and its tasks open a bucket."""
        given = self._config.cloud_variables
        return cloud_variables.for_store() if given is None else given

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function that uses the store, in a thread unless that would take longer than the call."""
        is_local_folder = not self._config.host.is_remote and self._address and not is_bucket(self._address)
        if is_local_folder:
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)

    def _relay(self, request: StoreRequest) -> StoreResponse:
        """Send a request to the launcher, and block until its reply. The event loop's own thread must not call it."""
        return asyncio.run_coroutine_threadsafe(self._rpc.call(request), self._loop).result()

    async def _open(self, task: TaskSpec) -> Store:
        address = task["store"]
        if is_bucket(address):
            await self._obstore.provide()
        if self._config.host.is_remote and address != RELAY:
            with cloud_variables.in_environment(self.cloud_variables()):
                await asyncio.to_thread(_check_reach, task)
        if is_bucket(address):
            with cloud_variables.in_environment(self.cloud_variables()):
                return await asyncio.to_thread(open_store, address, self._relay)
        return open_store(address, self._relay)


def _check_reach(task: TaskSpec) -> None:
    """Fail soon if this host has no way to the store, or sees another store than the launcher does."""
    store = open_store(task["store"], patience=_REACH_SECONDS)
    if not RunRecords(store, task["flow"], task["run"]).run():
        raise StoreError(
            f"The pod does not find this run in {task['store']['url']}. "
            "Its bucket, or its store_claim, must hold the same files as the launcher's store."
        )
