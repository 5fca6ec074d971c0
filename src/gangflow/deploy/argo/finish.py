"""The program of Argo's pod that ends a run: it records the outcome, clears the gangs, and tells those who wait."""

import asyncio
import time

from gangflow.core.debug import ignoring
from gangflow.core.records import End, Run
from gangflow.deploy.argo import triggers
from gangflow.deploy.argo.pod import ArgoPod
from gangflow.deploy.boot import PodStart
from gangflow.deploy.names import full_name
from gangflow.exception import GangflowError
from gangflow.kube.objects import Object
from gangflow.runner import launch
from gangflow.runner.owner import connected
from gangflow.runner.owner_pods import end_of_workflow, note_images


def main(start: PodStart, workflow: str, namespace: str, status: str, *given: str) -> int:
    """End the run. `status` is Argo's, and `given` has the parameters, in case the start step never recorded them."""
    with ArgoPod(start, workflow, namespace) as pod:
        records = pod.records
        with ignoring(GangflowError):  # a value that does not fit has failed the start step already
            records.open(*given)
        run = records.open()
        with ignoring(GangflowError):  # the run must end all the same
            asyncio.run(_note_images(pod))
        end = records.finish(_end(pod, status))
        try:
            asyncio.run(launch.clear(records, pod.bundle.settings, pod.emit))
            if end["state"] == "succeeded":
                asyncio.run(_start_followers(pod, run))
        finally:
            if pod.bundle.slack and not records.notified.read():
                pod.bundle.slack.tell(records, end, pod.emit)
                records.notified.claim({"time": time.time()})
    return 0


async def _note_images(pod: ArgoPod) -> None:
    owner = pod.owner
    async with connected(owner.context, owner.namespace) as api:
        await note_images(api, pod.records, owner.name)


async def _start_followers(pod: ArgoPod, run: Run) -> None:
    owner = pod.owner
    async with connected(owner.context, owner.namespace) as api:
        await triggers.fire(api, pod.records, full_name(run["flow"], run["project"]), pod.emit)


def _end(pod: ArgoPod, status: str) -> End:
    if status == "Succeeded":
        return {"state": "succeeded", "time": time.time(), "report": None}
    workflow: Object | None = {"metadata": {"name": pod.owner.name}, "spec": {}}
    with ignoring(GangflowError):  # the run must end all the same
        workflow = asyncio.run(pod.owner.get())
    return end_of_workflow(pod.records, workflow)
