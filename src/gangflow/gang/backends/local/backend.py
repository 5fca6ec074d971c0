"""The back end that runs agents as processes on this machine. One that has run an ordinary step goes on to the next."""

import asyncio
import os
from collections.abc import Sequence

from gangflow.core import debug
from gangflow.core.aio import Changes
from gangflow.core.events import Emit
from gangflow.core.gang import Gang, Role, TaskSpec, sizes_of, slot_count
from gangflow.gang import barrier
from gangflow.gang.agent.config import Host, this_machine
from gangflow.gang.backends.base import Backend, BackendContext, Listener, heartbeat_timeout
from gangflow.gang.backends.local.allocation import LocalAllocation
from gangflow.gang.backends.local.gpus import Gpus
from gangflow.gang.backends.local.spawner import AgentSpawner, Kind
from gangflow.gang.forkserver import libraries

_GROWTH_SECONDS = 0.15  # that a task waits for an idle agent before the pool grows


def create(context: BackendContext) -> Backend:
    assert context.spawner
    timeout = heartbeat_timeout(context.settings)
    return LocalBackend(context.spawner, context.emit, timeout, this_machine(), context.gpus)


class LocalBackend:
    """A `Backend` whose agents end with their launcher, so that it never has any to find or to adopt."""

    def __init__(
        self, spawner: AgentSpawner, emit: Emit, heartbeat_timeout: float, host: Host, gpus: Sequence[str] | None = None
    ) -> None:
        self._spawner = spawner
        self._heartbeat_timeout = heartbeat_timeout
        self._host = host
        self._gpus = Gpus(emit, gpus)
        self._idle: dict[tuple[Kind, str], list[LocalAllocation]] = {}  # by their fork server and their packages
        self._allocations: set[LocalAllocation] = set()
        self._freed = Changes()
        self._growing = asyncio.Lock()
        self._pool_size = (os.cpu_count() or 1) + 1

    async def prepare(self, samples: Sequence[Gang]) -> None:
        pass

    def record_sites(self) -> None:
        pass

    async def recall_sites(self) -> None:
        pass

    async def has_live_gang(self) -> bool:
        return False

    async def site_changes(self, role: Role) -> list[str]:
        return []

    async def allocate(self, gang: Gang, listener: Listener) -> LocalAllocation:
        task = gang.assignment
        is_single = slot_count(task) == 1
        devices = await self._gpus.take(gang)
        task["node_environments"] = [{"CUDA_VISIBLE_DEVICES": ",".join(ids)} for ids in devices]
        kinds = [_kind(task, slot % task["size"]) for slot in range(slot_count(task))]
        idle = self._idle.setdefault((kinds[0], repr(task["program"]["packages"])), [])
        if is_single:
            await self._wait_for_idle(idle)
        if is_single and idle:
            debug.log("task %s takes an idle agent", task["task"])
            allocation = idle.pop()
        else:
            debug.log("task %s gets %d new agents", task["task"], len(kinds))
            is_flexible = sizes_of(task).is_flexible
            allocation = LocalAllocation(self._spawner, kinds, self._heartbeat_timeout, self._host, is_flexible)
            self._allocations.add(allocation)

        async def on_release(reusable: bool) -> None:
            if reusable and is_single:
                idle.append(allocation)
                self._freed.notify()
            else:
                self._allocations.discard(allocation)
                self._freed.notify()
                await allocation.kill()
            self._gpus.give_back(devices)

        allocation.assign(listener, on_release)
        return allocation

    def dismiss(self, gang: Gang) -> None:
        pass

    async def close(self, has_succeeded: bool = False) -> None:
        """Kill the agents. After a success every result is stored, so their fork servers are left to finish that."""
        for allocation in self._allocations:
            await allocation.kill()
        self._spawner.close(wait=not has_succeeded)

    async def _wait_for_idle(self, idle: list[LocalAllocation]) -> None:
        """Wait briefly for an idle agent if the pool is full, and double the pool if none comes.

        With every core busy, a short task ends sooner than a new agent starts.
        """
        async with self._growing:
            if not await self._freed.until(lambda: idle or len(self._allocations) < self._pool_size, _GROWTH_SECONDS):
                self._pool_size = 2 * len(self._allocations)


def _kind(task: TaskSpec, slot: int) -> Kind:
    """Return the fork server for a slot's agent. Where the task will need another interpreter, it loads nothing."""
    program = task["program"]
    if not program["path"] or program["packages"] or program.get("layout"):
        return Kind.of({}, "")
    return Kind.of(libraries.read_at_import(barrier.known_ahead(task, slot)), program["path"])
