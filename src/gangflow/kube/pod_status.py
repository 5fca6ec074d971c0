"""Pure functions that read from a pod's status whether it runs, and why it has ended."""

import re
from collections.abc import Sequence

from gangflow.core import values
from gangflow.core.causes import AGENT_DONE, Cause, Kind, describe_memory
from gangflow.core.debug import ignoring
from gangflow.kube.objects import Object, container_statuses, containers_of, dig, has_ended, true_condition

OLD_PYTHON = 86  # the exit code of our container when the image's Python is too old
ARCHIVE_NAME = "gangflow.zip"  # which our container runs
_NOT_FOUND = 127
_KILLED = 137
_LONGEST_MESSAGE = 1500
_DISRUPTIONS: dict[str, Kind] = {
    "PreemptionByScheduler": "preempted",
    "EvictionByEvictionAPI": "drained",
    "TerminationByKubelet": "drained",
    "DeletionByTaintManager": "node_lost",
    "DeletionByPodGC": "node_lost",
}


def is_node_silent(pod: Object) -> bool:
    """Whether the node controller has marked the pod, as it does when the node's heartbeats have stopped.

    It changes `Ready` alone. A pod that was last seen starting is not ready either, but neither are its containers.
    """
    return bool(false_condition(pod, "Ready") and true_condition(pod, "ContainersReady"))


def false_condition(item: Object, name: str) -> Object | None:
    """Return the condition of that type, if its status is False."""
    for condition in dig(item, "status", "conditions") or ():
        if condition["type"] == name and condition["status"] == "False":
            return dict(condition)
    return None


def main_state(pod: Object, state: str) -> Object | None:
    """Return the details of the container `main`, if it is in that state: waiting, running or terminated."""
    statuses = dig(pod, "status", "containerStatuses") or ()
    return next((status["state"].get(state) for status in statuses if status["name"] == "main"), None)


def digests(pod: Object) -> dict[str, tuple[str, str]]:
    """Return, by container, its image as it was asked for and that image's digest, once the node has reported it."""
    asked = {container["name"]: container.get("image", "") for container in containers_of(pod)}
    return {
        status["name"]: (asked[status["name"]], re.split("@|://", status["imageID"])[-1])
        for status in container_statuses(pod)
        if status.get("imageID") and status["name"] in asked
    }


def main_has_ended(pod: Object) -> bool:
    """Return whether the container `main` has ended. The pod's phase follows later, or with a sidecar never."""
    return bool(main_state(pod, "terminated")) or has_ended(pod)


def is_finished(job: Object) -> bool:
    """Return whether a Job or a JobSet has completed or failed."""
    return bool(true_condition(job, "Complete", "Completed", "Failed"))


def end_of(pod: Object, events: Sequence[Object], deleted: bool, suspended: bool) -> Cause | None:
    """Return why the pod has ended or is about to, or None if it lives."""
    status = pod.get("status", {})
    for report in (status, *events):
        if report.get("reason") == "Evicted":
            return _eviction(report)
    is_deleted = deleted or "deletionTimestamp" in pod["metadata"]
    disruption = true_condition(pod, "DisruptionTarget")
    if disruption and (is_deleted or main_has_ended(pod)):
        kind = _DISRUPTIONS.get(disruption.get("reason", ""), "preempted")
        return {"kind": kind, "message": f"its pod was taken away: {disruption.get('message', 'no reason given')}"}
    ended = main_state(pod, "terminated") or {}
    if ended.get("reason") == "OOMKilled" and ended["exitCode"] == _KILLED:
        known = describe_memory(None, _memory_limit(pod))
        return {"kind": "out_of_memory", "message": f"the whole container was killed; {known}"}
    if is_deleted and suspended:
        return {"kind": "suspended", "message": "the gang was suspended, as a queue does to make room"}
    if is_deleted:
        return {"kind": "pod_deleted", "message": "its pod was deleted"}
    if not main_has_ended(pod):
        return None
    return _entrypoint_error(pod, ended) or _exit(ended, status)


def _memory_limit(pod: Object) -> float | None:
    """Return the main container's limit in bytes, if it has one."""
    limit = dig(pod["spec"]["containers"][0], "resources", "limits", "memory") or ""
    with ignoring(ValueError):
        return values.quantity(limit).amount
    with ignoring(ValueError):
        return float(limit)  # the API server keeps an exponent, as in 300e6
    return None


def start_error(message: str) -> Cause:
    """Return the cause for what the container runtime said of a container that it could not start."""
    missing = re.search(r'exec: ("[^"]+"): .*(not found|no such file)', message)
    if missing:
        return {"kind": "no_python", "message": f"the image has no {missing[1]}"}
    return {"kind": "refused", "message": f"its container could not start: {message}"}


def _eviction(report: Object) -> Cause:
    message = f"the kubelet evicted its pod: {report.get('message', '').strip()}"
    if re.search(r"ephemeral|EmptyDir|inodes", message):
        return {"kind": "disk_eviction", "message": message}
    return {"kind": "out_of_memory" if "resource: memory" in message else "drained", "message": message}


def _entrypoint_error(pod: Object, ended: Object) -> Cause | None:
    """Return the cause if the image's ENTRYPOINT was to start an agent, and has ended without doing so."""
    arguments = [word for container in pod["spec"]["containers"] for word in container.get("args", ())]
    if not any(word.endswith(f"/{ARCHIVE_NAME}") for word in arguments):
        return None
    said = ended.get("message", "").strip()[-_LONGEST_MESSAGE:]
    if ended.get("exitCode") == _NOT_FOUND:
        return {"kind": "no_python", "message": f"the image's ENTRYPOINT has not found a command: {said}"}
    if ended.get("exitCode") == 0 and said != AGENT_DONE:
        return {
            "kind": "no_python",
            "message": "the image's ENTRYPOINT has ended without running its arguments",
            "advice": 'End the ENTRYPOINT with `exec "$@"`, or leave use_entrypoint out.',
        }
    return None


def _exit(ended: Object, status: Object) -> Cause:
    if not ended:
        said = ": ".join(filter(None, (status.get("reason"), status.get("message")))) or "no reason given"
        return {"kind": "agent_lost", "message": f"its pod failed: {said}"}
    message = ended.get("message", "").strip()[-_LONGEST_MESSAGE:]
    if ended.get("exitCode") == OLD_PYTHON:
        return {"kind": "no_python", "message": message}
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return start_error(message)
    message = f"its container ended with code {ended['exitCode']}. {message}".strip()
    if ended["exitCode"] == _KILLED:  # a runtime may miss the kernel's event when all processes die at once
        advice = "It was killed, most often for lack of memory: raise memory= in @resources or @kubernetes."
        return {"kind": "agent_lost", "message": message, "advice": advice}
    return {"kind": "agent_lost", "message": message}
