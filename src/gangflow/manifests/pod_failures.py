"""Pure functions that read from the status of a manifest's pod how it has failed, for a launcher and the operator."""

import signal
from collections.abc import Iterator
from typing import NamedTuple

from gangflow.core.causes import Cause
from gangflow.gang import policy
from gangflow.kube import pod_status
from gangflow.kube.objects import Object, container_statuses, dig, name_of, uid_of

RELATED_SECONDS = 10.0  # a failure that long before the last one was ridden out
LAST_LINES = 100  # of a container's output, in which its cause is looked for
SEGFAULT_OR_ABORT = 128 + signal.SIGSEGV  # a container's first process gets no SIGABRT, so its abort() faults


class Source(NamedTuple):
    """One run of one container, between two of its restarts."""

    pod: str
    uid: str
    container: str
    restarts: int


def placed(cause: Cause, pod: Object) -> Cause:
    """Return the cause with the pod's name and node."""
    cause = {**cause, "pod": name_of(pod)}
    node = pod["spec"].get("nodeName")
    return {**cause, "node": node} if node else cause


def outside_cause(pod: Object, is_deleted: bool) -> Cause | None:
    """Return what ended the pod from outside, if anything did."""
    bare = {key: value for key, value in pod.get("status", {}).items() if key != "containerStatuses"}
    cause = pod_status.end_of(pod | {"status": bare}, (), is_deleted, suspended=False)
    if cause and cause["kind"] == "agent_lost":  # it has failed, and nobody took it away
        return None if any(bad_exits(pod)) else {**cause, "kind": "node_lost"}
    return cause


def bad_exits(pod: Object) -> Iterator[tuple[Source, Object]]:
    """Yield each failed run of a container that the status shows, with its `terminated` state."""
    sidecars = [each["name"] for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy") == "Always"]
    for container in container_statuses(pod):
        count = container["restartCount"]
        previous = count if "waiting" in container["state"] else count - 1  # a restart counts once it has happened
        for key, restarts in (("lastState", previous), ("state", count)):
            ended = dig(container, key, "terminated") or {}
            if ended.get("exitCode") and (container["name"] not in sidecars or ended.get("reason") == "StartError"):
                yield Source(name_of(pod), uid_of(pod), container["name"], restarts), ended


def cause_of(source: Source, ended: Object) -> Cause:
    """Return the cause for a failed run. It holds nothing of the termination message, which may be log text."""
    code = ended["exitCode"]
    who = f"its container {source.container}"
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return {"kind": "refused", "message": f"{who} cannot start"}
    if ended.get("reason") == "OOMKilled":
        return {"kind": "out_of_memory", "message": f"{who} was killed for lack of memory", "exit_code": code}
    name = next((known.name for known in signal.Signals if known == code - 128), None)
    if code == SEGFAULT_OR_ABORT:
        name = "SIGSEGV, or an abort of its first process"
    if name:
        return {"kind": "signal", "message": f"{who} ended with code {code}, as after {name}", "exit_code": code}
    return {"kind": "exit_code", "message": f"{who} exited with code {code}", "exit_code": code}


def refined(cause: Cause, last_output: str, in_gang: bool) -> Cause:
    """Refine a container's cause by its last output, which the result may quote. One that was killed has no say."""
    if cause["kind"] == "out_of_memory" or cause.get("exit_code") == 128 + signal.SIGKILL:
        return cause
    return policy.recognise(cause, last_output, in_gang)
