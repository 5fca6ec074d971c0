"""Pure rules by which the operator names the pod that failed first.

Time alone cannot tell. A kubelet's stamps are whole seconds, and a pod that loses its peer often exits before the peer
does. So the failures are first sorted by what they are:

- A *bystander* lost its peer or waited for it in vain, as the end of its log shows. It is named only if no other
  failure is known.
- A deletion that follows a Job's failure is Kubernetes' clean-up, and no failure.
- The others are *origins*. Containers that restart in place may have ridden out earlier ones, so only those count that
  came shortly before the last. The earliest is named.

More people may read a job and its Events than its pods' logs. So a log only chooses among our own phrases.
"""

import math
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gangflow.core.causes import COLLECTIVE_FAILURES, Cause, Kind
from gangflow.gang import policy
from gangflow.kube.decision import Decision, Event, Setback
from gangflow.kube.objects import Object, dig, is_terminating, moment_of, phase_of, timestamp, true_condition, uid_of
from gangflow.manifests import pod_failures, restart
from gangflow.manifests.pod_failures import RELATED_SECONDS, Source

FIELD = "lastFailure"  # of a job's status
_LONGEST_CAUSE = 400
# How a program ends on any error, a peer's among them. Within a second, a higher number comes later.
_REACTIONS = {pod_failures.SEGFAULT_OR_ABORT: 1, 1: 2, 128 + signal.SIGABRT: 2}
_SEEN_IN_LOG: dict[Kind, str] = {
    "hardware": "after a fault of a GPU",
    "cuda_out_of_memory": "after it ran out of GPU memory",
    "nccl_timeout": "after a collective timed out",
    "collective_timeout": "after a collective timed out",
    "collective_mismatch": "after the ranks made different collectives",
    "peer_lost": "after it lost the connection to a peer",
}


class Failure(NamedTuple):
    """The little that is kept of one failure of a pod."""

    cause: Cause
    time: float
    uid: str  # of the pod
    owner: str  # the uid of its Job or its job, or a gang's `attempt_id`
    created: float
    source: Source | None  # None if it was ended from outside

    @property
    def is_bystander(self) -> bool:
        return self.cause["kind"] in ("peer_lost", *COLLECTIVE_FAILURES)


def failures_of(pod: Object, now: float) -> Iterator[Failure]:
    """Yield the failures that a pod's status shows. An exit that its deletion or eviction has caused is none."""
    if phase_of(pod) == "Succeeded" and not is_terminating(pod):
        return
    metadata = pod["metadata"]
    owner = next((each["uid"] for each in metadata.get("ownerReferences", ())), "")
    attempt = restart.attempt_of(pod)
    if attempt is not None:
        owner = restart.attempt_id(owner, attempt)
    created = moment_of(metadata["creationTimestamp"])
    outside = pod_failures.outside_cause(pod, is_terminating(pod))
    taken_at = _taken_at(pod, now) if outside else math.inf
    for source, ended in pod_failures.bad_exits(pod):
        finished = moment_of(ended["finishedAt"]) if ended.get("finishedAt") else now
        if finished < taken_at and not (outside and dig(pod, "status", "reason") == "Evicted"):
            cause = pod_failures.placed(pod_failures.cause_of(source, ended), pod)
            yield Failure(cause, finished, uid_of(pod), owner, created, source)
    if outside and not _had_ended_before(pod, taken_at):
        cause = pod_failures.placed({**outside, "message": outside["message"][:_LONGEST_CAUSE]}, pod)
        yield Failure(cause, taken_at, uid_of(pod), owner, created, None)


def with_log(failure: Failure, last_output: str) -> Failure:
    """Return the failure as the end of its log explains it, with none of that text."""
    kind = pod_failures.refined(failure.cause, last_output, in_gang=True)["kind"]
    if kind not in _SEEN_IN_LOG:
        return failure
    message = f"{failure.cause['message']}, {_SEEN_IN_LOG[kind]}"
    return failure._replace(cause={**failure.cause, "kind": kind, "message": message})


def first_to_fail(failures: Sequence[Failure], setback: Setback) -> Failure | None:
    """Return the failure behind a setback, among a job's failures in the order in which they were seen."""
    suspects: list[Failure] = []
    for failure in failures:
        cleared_at = setback.suspects.get(failure.owner, setback.suspects.get(failure.uid))
        if cleared_at is None:
            continue
        is_clean_up = failure.cause["kind"] == "pod_deleted" and failure.time >= cleared_at
        if not (is_clean_up and suspects):  # with nothing before it, it is what failed the Job within that second
            suspects.append(failure)
    suspects.sort(key=lambda failure: (failure.time, _REACTIONS.get(failure.cause.get("exit_code", 0), 0)))
    origins = [failure for failure in suspects if not failure.is_bystander]
    if origins:
        return next(failure for failure in origins if origins[-1].time - failure.time < RELATED_SECONDS)
    if not suspects:
        return None
    cause = policy.culprit([failure.cause for failure in suspects])
    return next(failure for failure in suspects if failure.cause is cause)


def report(decision: Decision, setback: Setback, failure: Failure | None) -> None:
    """Name the failure in the job's status, in an Event of its own, and in each message that tells of the setback."""
    earlier = decision.status.pop(FIELD, None)
    if not failure:
        return
    cause = failure.cause
    named = {"pod": cause["pod"], "node": cause.get("node", ""), "reason": cause["kind"], "message": cause["message"]}
    named["time"] = timestamp(failure.time)
    if earlier and failure.is_bystander and failure.created <= moment_of(earlier["time"]):
        named = earlier  # the peer that it has lost was replaced alone
    decision.status[FIELD] = named
    message = f"{describe(named)}; {setback.message}"
    for condition in decision.status.get("conditions", ()):
        if condition.get("message") == setback.message:
            condition["message"] = message
    decision.events = [it._replace(message=message) if it.message == setback.message else it for it in decision.events]
    decision.events.append(event_of(named))


def describe(named: Object) -> str:
    """Return a status's `lastFailure` in words."""
    where = f" on node {named['node']}" if named.get("node") else ""
    return f"pod {named['pod']}{where} failed first: {named['message']}"


def event_of(named: Object) -> Event:
    return Event("PodFailedFirst", describe(named), is_warning=True)


def _taken_at(pod: Object, now: float) -> float:
    """Return when the pod's end was asked for. `deletionTimestamp` is when its grace period ends."""
    metadata = pod["metadata"]
    disruption = true_condition(pod, "DisruptionTarget") or {}
    if disruption.get("lastTransitionTime"):
        return moment_of(disruption["lastTransitionTime"])
    if is_terminating(pod):
        return moment_of(metadata["deletionTimestamp"]) - float(metadata.get("deletionGracePeriodSeconds", 0))
    return math.floor(now)


def _had_ended_before(pod: Object, moment: float) -> bool:
    """Return whether a deleted pod's containers had all ended by then, so that its deletion ended nothing."""
    ends = [dig(each, "state", "terminated", "finishedAt") for each in dig(pod, "status", "containerStatuses") or ()]
    if not ends or dig(pod, "status", "reason") == "Evicted":
        return False
    return all(end and moment_of(end) < moment for end in ends)
