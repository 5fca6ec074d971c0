"""Readies the back ends for a run, and runs its gangs on them."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gangflow.core.aio import cancel
from gangflow.core.events import Emit, Watch
from gangflow.core.gang import Gang, Role, TaskSpec
from gangflow.core.records import End, Run, Verdict
from gangflow.core.settings import Settings
from gangflow.gang.backends import registry
from gangflow.gang.backends.base import Backend, BackendContext, heartbeat_timeout
from gangflow.gang.backends.local.spawner import AgentSpawner
from gangflow.gang.backends.registry import BackendType
from gangflow.gang.supervisor import run_gang
from gangflow.runner import holds
from gangflow.runner.lifecycle import Afterwards, OnInterrupt, end_unattended, supervise
from gangflow.runner.waits import Waits
from gangflow.store.lease import Lease
from gangflow.store.location import RELAY
from gangflow.store.runs import RunRecords

RELAYED = (
    "Pods reach the store through this process. If it is lost they keep running, and wait to be resumed when they "
    "need the store. For long runs use a bucket (--datastore) or a store_claim."
)


class Launch:
    """One launcher's turn at a run: it registers the run, does its work on the back ends, and cleans up."""

    def __init__(
        self,
        records: RunRecords,
        run: Run,
        spawner: AgentSpawner | None,
        settings: Settings,
        emit: Emit,
        lease: Lease | None,
        watch: Watch | None = None,
        owner: dict[str, Any] | None = None,
        gpus: Sequence[str] | None = None,
    ) -> None:
        """`lease` is given if it has been taken already. A driver gives the object that owns its run as `owner`.

        With no `spawner`, no gang can run on this machine. `gpus` are those that it may use here, if not all.
        """
        self.records = records
        self._waits = Waits(emit)
        self.emit = self._waits.emit
        self.is_attended = owner is None  # a person started it, and wants a task that failed for good tried afresh
        self.is_taken_over = bool(lease and not lease.is_first)
        self._run = run
        self._lease = lease
        self._watch = watch
        self._heartbeat_timeout = heartbeat_timeout(settings)
        self._context = BackendContext(records, settings, self.emit, spawner, owner, gpus=gpus)
        self._backends: dict[BackendType, Backend] = {}
        if spawner:
            self._backends[registry.LOCAL] = registry.LOCAL.create(self._context)
        self._running: dict[asyncio.Task[Verdict], BackendType] = {}
        self._holdable: dict[str, TaskSpec] = {}  # by task
        self._is_leaving = False

    async def run(
        self,
        samples: Sequence[Gang],
        notices: Sequence[str],
        work: Callable[[], Coroutine[Any, Any, None]],
        afterwards: Afterwards | None = None,
        on_sigterm: OnInterrupt | None = None,
        on_interrupt: OnInterrupt | None = None,
    ) -> End:
        """Do the run's work, and return its end.

        `samples` has one of each gang that will not run on this machine. The last three arguments are those of
        `supervise`.
        """
        await self._prepare(samples)
        lease = self._lease or Lease.take(self.records)
        self.records.register(self._run)
        for backend in self._backends.values():
            backend.record_sites()
        self._announce(samples, notices)
        hooks = (afterwards, on_sigterm, self._leave_running, on_interrupt)
        return await supervise(self.records, lease, self._waits, work(), self._clean_up, *hooks)

    async def run_gang(self, gang: Gang) -> Verdict:
        """Run a task on its back end, and return its last verdict."""
        await self._hold_if_leaving()
        if gang.assignment["policy"].get("hold"):
            self._holdable[gang.assignment["task"]] = gang.assignment
        chosen = self._type_for(gang)
        running = asyncio.create_task(
            run_gang(gang, self._backends[chosen], self.records, self.emit, self._heartbeat_timeout, self._watch)
        )
        self._running[running] = chosen
        try:
            return await running
        finally:
            del self._running[running]
            await self._hold_if_leaving()

    def failing_if_held(self) -> AbstractContextManager[None]:
        """Return the context for the run's work, in which a hold that is cut short raises its task's failure."""
        return holds.failing_with_true_cause(self.records, self._holdable)

    def dismiss(self, gang: Gang) -> None:
        """Remove the agents that an earlier launcher has left for a task which turns out to be over."""
        self._backends[self._type_for(gang)].dismiss(gang)

    async def _prepare(self, samples: Sequence[Gang]) -> None:
        by_type: dict[BackendType, list[Gang]] = {}
        for gang in samples:
            by_type.setdefault(registry.for_roles(gang.roles), []).append(gang)
        added = {chosen: chosen.create(self._context) for chosen in by_type if chosen not in self._backends}
        self._backends |= added
        try:
            for chosen, gangs in by_type.items():
                await self._backends[chosen].prepare(gangs)
        except BaseException:
            if not self.is_taken_over:  # or else the earlier launcher's gangs must stay
                for backend in added.values():
                    await backend.close()
            raise

    def _type_for(self, gang: Gang) -> BackendType:
        """Return the gang's back end. With no sample it runs here, as an ordinary step does in Argo's own pod."""
        chosen = registry.for_roles(gang.roles)
        return chosen if chosen in self._backends else registry.LOCAL

    def _announce(self, samples: Sequence[Gang], notices: Sequence[str]) -> None:
        if self.is_taken_over:
            how = "goes on where its launcher was lost"
        elif self._run["origin"]:
            how = f"resumes run {self._run['origin']}"
        else:
            how = "starts"
        texts = [f"Run {self.records} {how}.", *notices]
        relayed = [gang for gang in samples if gang.assignment["store"] == RELAY]
        if any(self._type_for(gang).outlives_launcher for gang in relayed):
            texts.append(RELAYED)
        for text in texts:
            self.emit({"kind": "notice", "text": text})

    async def _leave_running(self) -> bool:
        """Return whether a closed terminal leaves the run to gangs that outlive it. If so, the others are stopped."""
        if not any(chosen.outlives_launcher for chosen in self._backends):
            return False
        dependent = [task for task, chosen in self._running.items() if not chosen.outlives_launcher]
        # A run that was taken over may have gangs which this launcher has not come to yet.
        if dependent and len(dependent) == len(self._running) and not self.is_taken_over:
            return False
        self._is_leaving = True
        await cancel(dependent)
        return True

    async def _hold_if_leaving(self) -> None:
        """Wait for ever once the launcher is leaving. No task may start then, and none may end the run."""
        if self._is_leaving:
            await asyncio.Future()

    async def _clean_up(self, end: End) -> None:
        for backend in self._backends.values():
            await backend.close(end["state"] == "succeeded")


def wind_up(records: RunRecords, settings: Settings, emit: Emit) -> None:
    """End a run whose lease the caller has taken, so that a new run can go on from it."""
    asyncio.run(clear(records, settings, emit))
    end_unattended(records)


async def clear(records: RunRecords, settings: Settings, emit: Emit) -> None:
    """Remove the agents of a run that has no launcher."""
    for backend in registry.left_behind(BackendContext(records, settings, emit)):
        try:
            await backend.recall_sites()
        finally:
            await backend.close()


async def has_live_gang(records: RunRecords, settings: Settings) -> bool:
    """Return whether a run that has no launcher has a gang with agents, or one that is waiting for some."""
    for backend in registry.left_behind(BackendContext(records, settings, _drop)):
        if await backend.has_live_gang():
            return True
    return False


async def site_changes(records: RunRecords, settings: Settings, roles: Sequence[Role]) -> list[str]:
    """Describe how the places where a run has left its gangs differ from the one that these roles would get today."""
    chosen = registry.for_roles(roles)
    if not chosen.outlives_launcher:
        return []
    return await chosen.create(BackendContext(records, settings, _drop)).site_changes(roles[0])


def _drop(event: object) -> None:
    pass
