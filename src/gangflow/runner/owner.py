"""The object in a cluster that sees a run to its end in a launcher's place: a driver's Job, or an Argo Workflow."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from gangflow.core.debug import ignoring
from gangflow.core.records import OwnerRecord
from gangflow.exception import GangflowError
from gangflow.kube.api import JOBS, WORKFLOWS, Api, Resource
from gangflow.kube.config import connect
from gangflow.kube.objects import Object, is_terminating
from gangflow.kube.pod_status import is_finished
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords


class Owner(NamedTuple):
    """Names a run's Job or Workflow, and asks the cluster about it."""

    kind: str  # Job or Workflow
    name: str
    namespace: str
    context: str | None

    @classmethod
    def of(cls, records: RunRecords) -> "Owner":
        return cls(**records.owner.require())

    def as_record(self) -> OwnerRecord:
        return {"kind": self.kind, "name": self.name, "namespace": self.namespace, "context": self.context}

    def __str__(self) -> str:
        return f"the {self.kind} {self.name} in the namespace '{self.namespace}'"

    async def get(self) -> Object | None:
        async with connected(self.context, self.namespace) as api:
            return await api.get(self._resource, self.name)

    async def is_ending(self) -> bool:
        """Whether it is being deleted or shut down, so that a pod of it which is told to end gets no successor."""
        with ignoring(GangflowError):
            found = await self.get()
            return not found or is_terminating(found) or bool(found["spec"].get("shutdown"))
        return False

    def is_gone(self) -> bool:
        """Whether it is deleted or has finished. False if the cluster cannot be asked."""
        with ignoring(GangflowError):
            found = asyncio.run(self.get())
            return not found or is_over(found)
        return False

    async def end(self) -> None:
        """Delete the Job, or terminate the Workflow, unless it has finished."""
        async with connected(self.context, self.namespace) as api:
            found = await api.get(self._resource, self.name)
            if not found or is_over(found):
                return
            if self.kind == "Job":
                await api.delete(JOBS, self.name)
            else:
                await api.patch(WORKFLOWS, self.name, {"spec": {"shutdown": "Terminate"}})

    @property
    def _resource(self) -> Resource:
        return JOBS if self.kind == "Job" else WORKFLOWS


def is_over(owner: Object) -> bool:
    return is_finished(owner) or owner.get("status", {}).get("phase") in ("Succeeded", "Failed", "Error")


def refuse_if_driven(records: RunRecords) -> None:
    """Raise unless the run's owner is gone."""
    owner = Owner.of(records)
    if not owner.is_gone():
        raise GangflowError(
            f"Run {records} is still driven by {owner}. "
            f"Follow it with {on_run(records, 'attach')}, or end it with {on_run(records, 'stop')}."
        )


@contextlib.asynccontextmanager
async def connected(context: str | None, namespace: str | None) -> AsyncIterator[Api]:
    api = Api(connect(context, "run this where there is one"), namespace, lambda text: None)
    try:
        yield api
    finally:
        await api.client.aclose()
