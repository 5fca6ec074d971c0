"""A TrainJob's status, which follows its JobSet's.

The SDK reads a job as `Running` only while it has no conditions at all, so none is added but `Suspended` and the end.
"""

from gangflow.kube.decision import Decision, Event
from gangflow.kube.objects import Object, dig, true_condition
from gangflow.manifests import blame
from gangflow.manifests.kinds.jobset.status import turn_off, turn_on

DEADLINE_EXCEEDED = "DeadlineExceeded"
INVALID = "InvalidSpec"
_COUNTERS = ("ready", "succeeded", "failed", "active", "suspended")
_ENDINGS = {"Completed": "Complete", "Failed": "Failed"}  # a JobSet's, and the TrainJob's


def count_jobs(jobset: Object | None, decision: Decision) -> None:
    """Copy the JobSet's counts of Jobs. Without those, only the counts of ended Jobs still hold."""
    entries = dig(jobset, "status", "replicatedJobsStatus")
    if not entries:
        entries = [entry | {"ready": 0, "active": 0, "suspended": 0} for entry in decision.status.get("jobsStatus", ())]
    if entries:
        decision.status["jobsStatus"] = [
            {"name": entry["name"], **{counter: entry.get(counter, 0) for counter in _COUNTERS}} for entry in entries
        ]


def follow_failures(jobset: Object | None, decision: Decision) -> None:
    """Copy the JobSet's count of restarts and its first pod to fail, each with an Event when it changes."""
    if not dig(jobset, "status"):
        return
    restarts = dig(jobset, "status", "restarts") or 0
    if restarts > decision.status.pop("restarts", 0):
        decision.events.append(Event("Restarting", f"restart {restarts} of all pods", is_warning=True))
    if restarts:
        decision.status["restarts"] = restarts
    named = dig(jobset, "status", blame.FIELD)
    before = decision.status.pop(blame.FIELD, None)
    if named:
        decision.status[blame.FIELD] = named
    if named and named != before:
        decision.events.append(blame.event_of(named))


def follow_suspension(job: Object, decision: Decision) -> None:
    if job["spec"]["suspend"]:
        turn_on(decision, "Suspended", "Suspended", "the TrainJob is suspended")
    else:
        turn_off(decision, "Suspended", "Resumed", "the TrainJob is resumed")


def follow_ending(jobset: Object | None, decision: Decision) -> bool:
    """End the job if its JobSet has ended, and return whether it has."""
    ending = true_condition(jobset or {}, *_ENDINGS)
    if ending:
        turn_on(decision, _ENDINGS[ending["type"]], ending["reason"], ending["message"])
    return bool(ending)


def enforce_deadline(job: Object, decision: Decision) -> bool:
    """Fail the job if its deadline has passed since it was created or last resumed, and return whether it has."""
    seconds = job["spec"].get("activeDeadlineSeconds")
    if not seconds or job["spec"]["suspend"]:
        return False
    resumed = [each for each in decision.status.get("conditions", ()) if each["type"] == "Suspended"]
    since = resumed[0]["lastTransitionTime"] if resumed else job["metadata"]["creationTimestamp"]
    if not decision.has_passed(since, seconds):
        return False
    fail(decision, DEADLINE_EXCEEDED, f"the TrainJob was active for longer than its deadline of {seconds} s")
    return True


def fail(decision: Decision, reason: str, message: str) -> None:
    turn_on(decision, "Failed", reason, message)
