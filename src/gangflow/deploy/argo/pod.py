"""What Argo's pods have in common: the run, its bundle, and a back end for their one gang at a time."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from gangflow.core.causes import Cause
from gangflow.core.gang import Gang, Layout
from gangflow.core.records import Verdict
from gangflow.deploy.argo.workflows import WorkflowRun
from gangflow.deploy.boot import PodStart
from gangflow.gang import policy
from gangflow.gang.agent import workspace
from gangflow.gang.agent.config import this_pod
from gangflow.gang.backends import registry
from gangflow.gang.backends.base import BackendContext, heartbeat_timeout
from gangflow.gang.backends.local.backend import LocalBackend
from gangflow.gang.backends.local.spawner import AgentSpawner
from gangflow.gang.supervisor import run_gang
from gangflow.runner.event_log import EventLog
from gangflow.runner.gangs import Gangs
from gangflow.runner.hooks import RunGang, gangs_with
from gangflow.runner.lifecycle import Abandoned
from gangflow.store.blobs import Blobs
from gangflow.store.location import open_store

if TYPE_CHECKING:
    from gangflow.runner.owner import Owner

# The cause of an attempt that an earlier pod has left open. A pod that is told to end records that itself.
# This is not a disruption, or running out of memory would be tried ten times.
_VANISHED: Cause = {
    "kind": "agent_lost",
    "message": "its pod ended without a word: out of memory, or its node was lost",
}
_TAKEN_AWAY: Cause = {"kind": "pod_deleted", "message": "its pod was deleted, preempted or drained"}


class ArgoPod:
    """This pod's view of its run. As a context manager, it waits at the end until its events are stored."""

    def __init__(self, start: PodStart, workflow: str, namespace: str) -> None:
        """Make and enter the folder for the flow's code, and load the bundle."""
        os.makedirs("code", exist_ok=True)
        os.chdir("code")
        self._spawner = AgentSpawner()  # first, since it forks, and the store starts threads
        self._address = start.address
        store = open_store(start.address)
        self.records = WorkflowRun(store, start.key, workflow, namespace)
        self.bundle = start.load(store)
        self._events = EventLog(self.records)
        self.emit = self._events.emit

    def __enter__(self) -> "ArgoPod":
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if not isinstance(error, Abandoned):  # a pod that is being taken away must not wait for the store
            self._events.flush()

    @property
    def gangs(self) -> Gangs:
        return self.bundle.gangs(self.records.run(), self._address)

    @property
    def owner(self) -> "Owner":
        """The run's Workflow. Only a driver may ask, since the user's image has no Kubernetes client."""
        from gangflow.runner.owner import Owner

        return Owner.of(self.records)

    @contextlib.asynccontextmanager
    async def here(self, step: str) -> AsyncIterator[tuple[Gangs, RunGang]]:
        """Unpack the flow's code, and yield what runs the step's tasks in this very pod."""
        gangs = self.gangs
        timeout = heartbeat_timeout(self.bundle.settings)
        assert gangs.run["code"] and gangs.layout
        layout: Layout = {**gangs.layout, "root": os.getcwd()}
        blobs = Blobs(self.records.store)
        workspace.lay_out(blobs, b"".join(blobs.read(gangs.run["code"])), layout)
        backend = LocalBackend(self._spawner, self.emit, timeout, this_pod())

        async def run(gang: Gang) -> Verdict:
            gang.assignment["program"]["layout"] = layout
            verdicts = await asyncio.to_thread(self._settle_earlier_attempt, gang)
            self._announce_lost_pod(gang, verdicts)
            return await run_gang(gang, backend, self.records, self.emit, timeout)

        try:
            local = gangs_with(gangs, gangs.plan.steps[step]._replace(pod=None))
            yield local._replace(path=os.path.abspath(layout["file"])), run
        finally:
            await backend.close()

    def _settle_earlier_attempt(self, gang: Gang) -> list[Verdict]:
        """Record the true cause of the last pod's attempt, and return all of the task's verdicts.

        A pod that is told to end cannot tell why, and records a stop. Since it has a successor, it was taken away.
        """
        verdicts = self.records.abandon_open_attempt(gang.assignment, _VANISHED)
        cause = verdicts[-1]["cause"] if verdicts else None
        if cause and cause["kind"] == "stopped":
            verdicts[-1]["cause"] = cause | _TAKEN_AWAY
            self.records.verdict(gang.assignment["task"], verdicts[-1]["attempt"]).overwrite(verdicts[-1])
        return verdicts

    def _announce_lost_pod(self, gang: Gang, verdicts: Sequence[Verdict]) -> None:
        """Say that an attempt has ended with its pod and gets a successor, which that pod could not know."""
        cause = verdicts[-1]["cause"] if verdicts else None
        if not cause or (cause != _VANISHED and cause["kind"] not in policy.DISRUPTIONS - policy.STALLS):
            return
        wait = policy.wait_before_next(verdicts, gang.assignment["policy"])
        if wait is not None:
            self.emit({"kind": "restarting", "task": gang.assignment["task"], "verdict": verdicts[-1], "wait": wait})

    @contextlib.asynccontextmanager
    async def as_driver(self, gang: Gang) -> AsyncIterator[tuple[Gangs, RunGang]]:
        """Yield what runs the gang in pods of its own, which the Workflow owns. They are removed afterwards."""
        workflow = await self.owner.get()
        if not workflow:
            raise asyncio.CancelledError
        timeout = heartbeat_timeout(self.bundle.settings)
        context = BackendContext(self.records, self.bundle.settings, self.emit, owner=workflow, only_gang=gang)
        backend = registry.for_roles(gang.roles).create(context)
        await backend.prepare([gang])  # if this fails, a gang that an earlier pod has left must stay

        async def run(gang: Gang) -> Verdict:
            return await run_gang(gang, backend, self.records, self.emit, timeout)

        try:
            backend.record_sites()
            yield self.gangs, run
        finally:
            await backend.close()
