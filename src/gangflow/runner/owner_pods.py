"""What the cluster says of the pods of a run's Job or Workflow, which cannot speak for themselves until they run."""

import time
from typing import NamedTuple

from gangflow.core.causes import Cause
from gangflow.core.debug import ignoring
from gangflow.core.records import End
from gangflow.exception import GangflowError
from gangflow.gang.backends.kubernetes import sites
from gangflow.kube import pod_status
from gangflow.kube.api import EVENTS, PODS, Api
from gangflow.kube.objects import (
    Object,
    annotations_of,
    container_statuses,
    dig,
    is_terminating,
    name_of,
    phase_of,
    true_condition,
    uid_of,
)
from gangflow.kube.obstacles import Obstacle, obstacle_of, obstacle_to_creating
from gangflow.kube.workloads import Workloads, is_held
from gangflow.runner import workflow_nodes
from gangflow.runner.lifecycle import Failed
from gangflow.runner.owner import Owner, connected, is_over
from gangflow.runner.workflow_nodes import DRIVER
from gangflow.store.runs import RunRecords

OWNER_LABELS = {"Job": "batch.kubernetes.io/job-name", "Workflow": "workflows.argoproj.io/workflow"}
_NODE_ID = "workflows.argoproj.io/node-id"


class Pending(NamedTuple):
    """A pod that does not run yet."""

    step: str
    obstacle: Obstacle | None  # None while it is starting as it should
    queued: Object | None = None  # the pod, or its Job, if a queue holds that back


async def pending(api: Api, owner: Object) -> dict[str, Pending]:
    """Return the pods of a Job or a Workflow that do not run yet, each by a key that lasts while it waits."""
    if owner["kind"] == "Job" and is_held(owner):
        return {uid_of(owner): Pending(DRIVER, await Workloads.once(api, owner), owner)}
    if owner["kind"] == "Job":
        pods = await _pods(api, owner)
        return {uid_of(it): await _pending(api, DRIVER, it) for it in pods if phase_of(it) == "Pending"}
    nodes = workflow_nodes.nodes_of(owner) or {}
    waiting = {key: it for key, it in nodes.items() if it["type"] == "Pod" and it["phase"] == "Pending"}
    if not waiting:
        return {}
    by_node = {annotations_of(it).get(_NODE_ID): it for it in await _pods(api, owner)}
    found = {}
    for key, node in waiting.items():
        step = workflow_nodes.step_of(node)
        pod = by_node.get(key)
        if pod and phase_of(pod) == "Pending":
            found[key] = await _pending(api, step, pod)
        elif not pod and "exceeded quota" in node.get("message", ""):  # Argo tries again, and gives up on other rules
            found[key] = Pending(step, obstacle_to_creating(node["message"], 1))
    return found


async def waits(records: RunRecords) -> list[str]:
    """Return a sentence for each thing that keeps a driver's own pod from starting. A running one explains the rest."""
    owner = Owner.of(records)
    with ignoring(GangflowError):
        found = await owner.get()
        if found:
            async with connected(owner.context, owner.namespace) as api:
                pods = [it for it in (await pending(api, found)).values() if it.step == DRIVER]
            return sorted({f"[{DRIVER}] Waiting: {it.obstacle.cause['message']}" for it in pods if it.obstacle})
    return []


async def record_end(records: RunRecords) -> None:
    """Record the end of a run whose owner has ended with no pod to record it.

    A run that has gangs to take over stays lost. So does one whose store or cluster refuses a request.
    """
    owner = Owner.of(records)
    with ignoring(GangflowError):
        found = await owner.get()
        if not found or not is_over(found):
            return
        if owner.kind == "Workflow" and not await sites.has_live_gang(records):
            records.finish(end_of_workflow(records, found))
        elif owner.kind == "Job" and not records.sites.names():
            async with connected(owner.context, owner.namespace) as api:
                crashes = [crash for crash in map(crash_of, await _pods(api, found)) if crash]
            reason = crashes[-1] if crashes else dig(true_condition(found, "Failed"), "message")
            records.finish(end_of_driver(records, str(reason)))


async def note_images(api: Api, records: RunRecords, workflow: str) -> None:
    """Record the digests of the images that a Workflow's own pods have run."""
    listed = await api.list(PODS, labelSelector=f"{OWNER_LABELS['Workflow']}={workflow}")
    images = {image for image in (pod_status.digests(pod).get("main") for pod in listed["items"]) if image}
    for image in images:
        records.note_image(*image)


def end_of_workflow(records: RunRecords, workflow: Object | None) -> End:
    """Return the end of a run whose Workflow has not succeeded, or is deleted. Its records come before Argo's word."""
    report = records.failure.read()
    if not report:
        if not workflow or is_terminating(workflow) or workflow["spec"].get("shutdown"):
            return {"state": "stopped", "time": time.time(), "report": None}
        earlier = None if workflow_nodes.is_past_deadline(workflow) else records.last_error.read()
        owner = records.owner.read()
        report = workflow_nodes.report_of(workflow, owner["context"] if owner else None)
        if earlier and report["step"] in (earlier["step"], DRIVER):  # it says more than the pod's last lines
            report = earlier
    return {"state": "failed", "time": time.time(), "report": report}


def end_of_driver(records: RunRecords, reason: str) -> End:
    """Return the end of a run whose driver never began."""
    cause: Cause = {"kind": "refused", "message": f"The driver's pod cannot start: {reason}"}
    is_script = records.run()["kind"] in ("script", "sweep")
    failure = Failed.for_cause(DRIVER, cause, is_script=is_script, otherwise="Mend that, then start the run again.")
    return {"state": "failed", "time": time.time(), "report": failure.report}


def crash_of(pod: Object) -> str | None:
    """Describe the container that has failed, unless the pod is being taken away and will be replaced."""
    if is_terminating(pod) or true_condition(pod, "DisruptionTarget"):
        return None
    for container in container_statuses(pod):
        ended = container["state"].get("terminated")
        if ended and ended["exitCode"]:
            last_output = ended.get("message", "").strip()  # which the kubelet keeps short
            return f"{container['image']} ended with code {ended['exitCode']}: {last_output}"
    return None


async def _pods(api: Api, owner: Object) -> list[Object]:
    selector = f"{OWNER_LABELS[owner['kind']]}={name_of(owner)}"
    listed = await api.list(PODS, labelSelector=selector, fieldSelector="status.phase!=Succeeded")
    return list(listed["items"])


async def _pending(api: Api, step: str, pod: Object) -> Pending:
    if is_held(pod):
        pod = {"apiVersion": "v1", "kind": "Pod", **pod}  # which a list's items omit
        # The pod that watches a Workflow explains its steps' waits, and nothing explains its own.
        return Pending(step, await Workloads.once(api, pod) if step == DRIVER else None, pod)
    events = await api.list(EVENTS, fieldSelector=f"type=Warning,involvedObject.uid={uid_of(pod)}")
    return Pending(step, obstacle_of(pod, events["items"]))
