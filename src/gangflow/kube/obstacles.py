"""Why a pod does not run yet, and when to stop waiting for it. Gangs, drivers and manifests all follow these rules.

Nothing here asks the API server. A pod that is refused, as by a quota, leaves no trace but its Job's Event.
"""

import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gangflow.core import values
from gangflow.core.causes import Cause
from gangflow.kube.objects import Object, container_statuses
from gangflow.kube.pod_status import false_condition, start_error

_OURS = r'"(?:gf-[^"]*-[0-9a-f]{10}|gangflow-[0-9a-f]{16})"'  # made a moment after the pods, or before them
_MISSING = re.compile(rf'(secret|configmap|serviceaccount|persistentvolumeclaim) (?!{_OURS})"[^"]+" not found')
_BY_A_RULE = re.compile(r"is forbidden|denied the request|denied request|is invalid")
_PASSING = re.compile(r"failed calling webhook|status unknown for quota|timeout|Operation cannot be fulfilled")
_BAD_IMAGE = ("InvalidImageName", "ErrImageNeverPull")
_FAILED_PULL = ("ErrImagePull", "ImagePullBackOff")
_RATE_LIMITED = re.compile(r"too ?many ?requests|rate limit|rate exceeded|pull QPS exceeded", re.IGNORECASE)
_FAILED_START = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_RETRY_SECONDS = 15.0  # the kubelet tries again after 10
_MOUNT_SECONDS = 5.0


class Obstacle(NamedTuple):
    """Why a pod does not run yet, and for how many seconds that is worth waiting out."""

    cause: Cause
    patience: float | None = None  # None: until the start's timeout


class ObstacleTimer:
    """Remembers since when each obstacle has stood, and says when one has stood for too long."""

    def __init__(self, timeout: float | None = None, least_patience: float = 0) -> None:
        """`timeout` limits the obstacles that have no patience of their own."""
        self._timeout = timeout
        self._least_patience = least_patience
        self._since: dict[tuple[str, str], float] = {}

    def expired(self, obstacles: Mapping[str, Obstacle]) -> Cause | None:
        """Take note of the present obstacles, by their objects' ids. Return the cause of one that is overdue."""
        now = time.monotonic()
        keys = [(uid, obstacle.cause["kind"]) for uid, obstacle in obstacles.items()]
        self._since = {key: self._since.get(key, now) for key in keys}
        for uid, (cause, patience) in obstacles.items():
            lasted = now - self._since[uid, cause["kind"]]
            if patience is not None and lasted >= max(patience, self._least_patience):
                return cause
            if patience is None and self._timeout is not None and lasted >= self._timeout:
                return {**cause, "message": timed_out(self._timeout, cause["message"])}
        return None


def timed_out(seconds: float, reason: str) -> str:
    return f"it did not start within {seconds:g} s: {reason}"


def obstacle_of(pod: Object, events: Sequence[Object]) -> Obstacle | None:
    """Return what keeps a pod from running, from its status and its warnings."""
    unscheduled = false_condition(pod, "PodScheduled")
    if unscheduled:
        said = unscheduled.get("message", "")
        return _missing_reference(said) or Obstacle({"kind": "start_timeout", "message": _in_short(said)})
    for container in container_statuses(pod):
        obstacle = _obstacle_of_container(container, events)
        if obstacle:
            return obstacle
    for event in reversed(events):
        said = event.get("message", "")
        missing = _missing_reference(said, _MOUNT_SECONDS)
        if missing:
            return missing
        if event.get("reason") != "FailedScheduling" and not re.search(_OURS, said):
            return Obstacle({"kind": "start_timeout", "message": said})
    return None


def obstacle_to_creating(message: str, size: int) -> Obstacle:
    """Return what keeps `size` pods from being created, from the message that refused one."""
    said = re.sub(r'^(.*?Error creating: )?(pods "[^"]*" is forbidden: )?', "", message)
    missing = _missing_reference(said)
    if missing:
        return missing
    quota = re.search(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)", said)
    if quota:
        may_pass = _fits(values.pairs(quota[1]), size, values.pairs(quota[2]))
    else:
        may_pass = not _BY_A_RULE.search(message) or bool(_PASSING.search(said))
    return Obstacle({"kind": "refused", "message": said}, None if may_pass else 0)


def _obstacle_of_container(container: Object, events: Sequence[Object]) -> Obstacle | None:
    waiting = container["state"].get("waiting", {})
    reason = waiting.get("reason", "")
    said = waiting.get("message", "")
    if reason in _BAD_IMAGE or reason in _FAILED_PULL:
        # A registry may have a bad moment, and the second pull may be a long one that succeeds.
        is_final = reason in _BAD_IMAGE or "not found" in said or _failed_pulls(events) > 1
        message = f"the image {container['image']} cannot be pulled: {said}"
        return Obstacle({"kind": "image_pull", "message": message}, 0 if is_final else None)
    missing = _missing_reference(said)
    if missing:
        return missing
    if reason in _FAILED_START:
        return Obstacle(start_error(said), _RETRY_SECONDS)
    return None


def _failed_pulls(events: Sequence[Object]) -> int:
    """Count a pod's failed pulls, apart from those that the registry or the kubelet refused for their rate."""
    failed = [event for event in events if "Failed to pull" in event.get("message", "")]
    return sum(event.get("count", 1) for event in failed if not _RATE_LIMITED.search(event["message"]))


def _missing_reference(said: str, patience: float = 0) -> Obstacle | None:
    missing = _MISSING.search(said)
    return Obstacle({"kind": "missing_reference", "message": missing[0]}, patience) if missing else None


def _fits(requested: Mapping[str, str], size: int, limits: Mapping[str, str]) -> bool:
    """Return whether that many pods would fit the quota if nothing else used it."""
    return all(values.quantity(requested[key]).amount * size <= values.quantity(limits[key]).amount for key in limits)


def _in_short(message: str) -> str:
    """Return the scheduler's message without its remarks on preemption."""
    said = re.split(r"\.? (?:no new claims to deallocate|preemption:)", message)[0].rstrip(".")
    said = said.replace(" are available", "").replace("Insufficient", "insufficient")
    return re.sub(r"node\(s\) (had )?", "", said)
