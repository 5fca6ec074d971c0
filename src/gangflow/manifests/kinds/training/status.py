"""A training job's conditions, and what its failed pods mean for it."""

from collections.abc import Mapping
from typing import NamedTuple

from gangflow.kube.decision import Decision, Event
from gangflow.kube.objects import (
    Object,
    container_statuses,
    dig,
    has_ended,
    is_terminating,
    phase_of,
    restarts_of,
    timestamp,
    true_condition,
)
from gangflow.manifests.kinds.training.model import Replica, Training

_EXCLUDES = {"Running": "Restarting", "Restarting": "Running"}
Pods = Mapping[Replica, Object]


class Conditions:
    """Sets a job's conditions. Clients take the last one for its state, so one that changes moves to the end."""

    def __init__(self, kind: str, decision: Decision) -> None:
        self._kind = kind
        self._decision = decision
        self._now = timestamp(decision.now)

    def holds(self, name: str) -> bool:
        return bool(true_condition({"status": self._decision.status}, name))

    def enter(self, name: str, message: str) -> None:
        if name in ("Suspended", "Succeeded", "Failed"):
            self._stop_running(name)
        if name in ("Succeeded", "Failed"):
            self._decision.status["completionTime"] = self._now
        if not self.holds(name) or name == "Restarting":
            self._put(name, "True", name, message)

    def resume(self) -> None:
        if self.holds("Suspended"):
            self._put("Suspended", "False", "Resumed", "the job is resumed")

    def _put(self, name: str, status: str, why: str, message: str) -> None:
        before = self._decision.status.get("conditions", [])
        same: Object = next((each for each in before if (each["type"], each["status"]) == (name, status)), {})
        changed = {"type": name, "status": status, "reason": self._kind + why, "message": message}
        changed |= {"lastUpdateTime": self._now, "lastTransitionTime": same.get("lastTransitionTime", self._now)}
        kept = [each for each in before if each["type"] not in (name, _EXCLUDES.get(name))]
        self._decision.status["conditions"] = [*kept, changed]
        if name not in ("Created", "Running"):
            self._decision.events.append(Event(self._kind + why, message, name in ("Restarting", "Failed")))

    def _stop_running(self, why: str) -> None:
        for each in self._decision.status.get("conditions", ()):
            if each["type"] in _EXCLUDES and each["status"] == "True":
                each |= {"status": "False", "lastUpdateTime": self._now, "lastTransitionTime": self._now}
                if why == "Suspended":
                    each["reason"] = self._kind + why


class Failures(NamedTuple):
    """The failed pods that end the job, and those that are to be replaced."""

    fatal: list[Object]
    to_replace: list[Object]


def state_of(pod: Object) -> str | None:
    """Return the status's counter that the pod adds to. One that exits 0 because it is deleted has not succeeded."""
    if is_terminating(pod):
        return "failed" if phase_of(pod) in ("Running", "Failed") else None
    return {"Running": "active", "Succeeded": "succeeded", "Failed": "failed"}.get(phase_of(pod))


def main_exit(job: Training, pod: Object) -> Object:
    """Return how the main container ended, or nothing if it has not, or never ran."""
    name = dig(job.main_container(pod), "name")
    return next((dig(it, "state", "terminated") or {} for it in container_statuses(pod) if it["name"] == name), {})


def has_failed_container(pod: Object) -> bool:
    """Return whether a container has failed. The pod's phase follows only once all its containers have ended."""
    return any(dig(it, "state", "terminated", "exitCode") for it in dig(pod, "status", "containerStatuses") or ())


def failures(job: Training, pods: Pods) -> Failures:
    found = Failures([], [])
    for replica, pod in pods.items():
        if state_of(pod) == "failed":
            if _is_retried(job, job.roles[replica.role].restart_policy, pod):
                found.to_replace.append(pod)
            elif not job.kind.may_fail(job, replica):
                found.fatal.append(pod)
    return found


def cost_of_replacing(pods: list[Object]) -> int:
    """Return the restarts that replacing these pods counts for. Their containers' own would be forgotten."""
    return sum(1 + restarts_of(pod) for pod in pods)


def is_past_limit(job: Training, pods: Pods, replaced: int) -> bool:
    """Return whether `backoffLimit` is used up. Pending pods count too, or an init container could fail for ever."""
    limit = job.spec["runPolicy"].get("backoffLimit")
    living = (
        pod
        for replica, pod in pods.items()
        if job.roles[replica.role].restart_policy != "Never" and not has_ended(pod) and not is_terminating(pod)
    )
    return limit is not None and replaced + sum(map(restarts_of, living)) >= max(limit, 1)


def _is_retried(job: Training, policy: str, pod: Object) -> bool:
    if policy == "ExitCode":
        return is_terminating(pod) or not 1 <= main_exit(job, pod).get("exitCode", 0) <= 127
    return policy != "Never"
