"""A JobSet's success policy and failure policy. A restart is only counted here; the next pass finds the Jobs old."""

import math

import re2

from gangflow.core.debug import ignoring
from gangflow.kube.decision import Decision, Event, Setback
from gangflow.kube.objects import Object, moment_of, name_of, true_condition, uid_of
from gangflow.manifests.kinds.jobset.fields import is_target, rules_of
from gangflow.manifests.kinds.jobset.status import RESTARTING, Tally, entry_of, finish, index_of, turn_on

OF_ONE_JOB = ("RestartJob", "RestartJobAndIgnoreMaxRestarts")
_QUIET = re2.Options()
_QUIET.log_errors = False


def has_succeeded(spec: Object, tally: Tally) -> bool:
    policy = spec["successPolicy"]
    targets = [entry for entry in spec["replicatedJobs"] if is_target(policy, entry["name"])]
    needed = 1 if policy["operator"] == "Any" else sum(entry["replicas"] for entry in targets)
    succeeded = sum(tally.counts[entry["name"]]["succeeded"] for entry in targets)
    return tally.total("succeeded") > 0 and succeeded >= needed


def handle_failure(spec: Object, tally: Tally, decision: Decision) -> None:
    """Fail the JobSet or count a restart, as the first rule that fits a failed Job says."""
    rule, culprit = _choose(rules_of(spec), tally.failed)
    action = rule["action"]
    blame = f"(first failed job: {name_of(culprit)})"
    is_charged = not action.endswith("IgnoreMaxRestarts")
    limit = spec.get("failurePolicy", {}).get("maxRestarts")
    if "failurePolicy" not in spec:
        message = f"a Job failed {blame}"
        finish(decision, "Failed", "FailedJobs", message)
    elif action == "FailJobSet":
        message = f"the rule {rule['name']} fails the JobSet {blame}"
        finish(decision, "Failed", "FailJobSetFailurePolicyAction", message)
    elif is_charged and _spent(tally, decision.status) >= limit:
        message = f"maxRestarts ({limit}) is used up {blame}"
        finish(decision, "Failed", "ReachedMaxRestarts", message)
    else:
        if action in OF_ONE_JOB:
            restarts = _restart_job(spec, tally, culprit, is_charged)
            message = f"restart {restarts} of one Job {blame}"
        else:
            restarts = _restart_set(decision.status, is_charged)
            message = f"restart {restarts} of the JobSet {blame}"
            reason = f"FailurePolicy_{rule['name']}" if "name" in rule else "DefaultFailurePolicy"
            turn_on(decision, RESTARTING, reason, message)
        decision.events.append(Event(f"{action}FailurePolicyAction", message, is_warning=True))
    jobs = tally.failed + tally.unfinished
    is_late = _failure(culprit).get("reason") == "DeadlineExceeded"  # which is no pod's doing
    decision.setback = Setback(message, {} if is_late else {uid_of(job): _given_up_at(job) for job in jobs})


def _given_up_at(job: Object) -> float:
    """Return when Kubernetes began to delete the pods of a failing Job."""
    failing = true_condition(job, "FailureTarget", "Failed") or {}
    return moment_of(failing["lastTransitionTime"]) if failing.get("lastTransitionTime") else math.inf


def _choose(rules: list[Object], failed: list[Object]) -> tuple[Object, Object]:
    """Return the first rule that fits a failed Job, and the earliest such Job."""
    in_order = sorted(failed, key=lambda job: _failure(job).get("lastTransitionTime", ""))
    return next((rule, job) for rule in (*rules, {"action": "RestartJobSet"}) for job in in_order if _fits(rule, job))


def _failure(job: Object) -> Object:
    return true_condition(job, "Failed") or {}


def _fits(rule: Object, job: Object) -> bool:
    failure = _failure(job)
    reasons = rule.get("onJobFailureReasons")
    patterns = rule.get("onJobFailureMessagePatterns")
    return (
        is_target(rule, entry_of(job))
        and (not reasons or failure.get("reason") in reasons)
        and (not patterns or any(_is_found(pattern, failure.get("message", "")) for pattern in patterns))
    )


def _is_found(pattern: str, message: str) -> bool:
    with ignoring(re2.error):
        return bool(re2.search(pattern, message, _QUIET))
    return False


def _spent(tally: Tally, status: Object) -> int:
    """Return the restarts that count towards `maxRestarts`."""
    by_jobs = sum(sum(counts.get("jobRestartsCountTowardsMax", ())) for counts in tally.counts.values())
    return int(status.get("restartsCountTowardsMax", 0) + by_jobs)


def _restart_set(status: Object, is_charged: bool) -> int:
    counters = ["restarts", "restartsCountTowardsMax"] if is_charged else ["restarts"]
    for counter in counters:
        status[counter] = status.get(counter, 0) + 1
    return int(status["restarts"])


def _restart_job(spec: Object, tally: Tally, job: Object, is_charged: bool) -> int:
    name = entry_of(job)
    index = index_of(job)
    replicas = next(entry["replicas"] for entry in spec["replicatedJobs"] if entry["name"] == name)
    counters = ["jobRestarts", "jobRestartsCountTowardsMax"] if is_charged else ["jobRestarts"]
    for counter in counters:
        restarts = tally.counts[name].setdefault(counter, [])
        restarts += [0] * (max(replicas, index + 1) - len(restarts))
        restarts[index] += 1
    return tally.own_restarts(name, index)
