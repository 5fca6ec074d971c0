"""Turns what became of an attempt's ranks into its verdict: who is to blame, and how long each phase took."""

import dataclasses

from gangflow.core.causes import COLLECTIVE_FAILURES, Cause
from gangflow.core.gang import TaskSpec
from gangflow.core.records import Placed, Usage, Verdict
from gangflow.gang import replicas
from gangflow.gang.bad_nodes import may_be_the_nodes, signature
from gangflow.gang.leader.ranks import RankRun, Ranks
from gangflow.gang.policy import STALLS, culprit
from gangflow.store.runs import new_verdict


@dataclasses.dataclass
class Findings:
    """What the leader itself has seen of an attempt, beside what its ranks have reported."""

    halted: Cause | None = None  # it was ended from outside, or by the store
    overdue: Cause | None = None  # it has timed out or stalled, and `rank` is the straggler
    stacks: dict[str, str] = dataclasses.field(default_factory=dict)  # of those who kept a collective waiting
    at_fault: tuple[int, str] | None = None  # the rank that has made a collective fail, and how


def verdict_of(task_spec: TaskSpec, attempt: int, ranks: Ranks, findings: Findings) -> Verdict:
    results = {rank.number: rank.result for rank in ranks if rank.result}
    if not ranks.failed and not findings.halted:
        return new_verdict(task_spec, attempt, results)
    causes = [_placed(ranks, rank, rank.cause) for rank in ranks.failed if rank.cause]
    cause = _main_cause(ranks, causes, findings)
    rendezvous = task_spec["framework"]
    if rendezvous and "job" in rendezvous and not findings.overdue and replicas.is_final(rendezvous["job"], cause):
        cause["final"] = True
    bystanders = [_brief(other) for other in causes if other["rank"] != cause.get("rank")]
    return new_verdict(task_spec, attempt, results, cause, bystanders)


def placement_of(task_spec: TaskSpec, ranks: Ranks, cause: Cause | None) -> Placed:
    """Return where the pods ran, and which have failed as the culprit's did. Only hardware moves an ordinary step."""
    nproc = task_spec["nproc"]
    placed: Placed = {"nodes": [rank.slot.node for rank in ranks][::nproc], "failed": []}
    if not cause or not may_be_the_nodes(cause):
        return placed
    if task_spec["framework"] or cause["kind"] == "hardware":
        alike = [rank.number for rank in ranks.failed if rank.cause and signature(rank.cause) == signature(cause)]
        placed["failed"] = list(dict.fromkeys(number // nproc for number in (cause["rank"], *alike)))
    return placed


def usage_of(ranks: Ranks, waiting_since: float, began: float, released: float, ended: float) -> Usage:
    """Return the attempt's phases. They are durations, so that no reader has to compare two clocks."""
    after_barrier = ended - released
    reported = [rank.usage["seconds"] for rank in ranks if rank.usage]
    code = min(max(reported, default=after_barrier), after_barrier)
    return {
        "waiting": round(max(began - waiting_since, 0), 4),
        "startup": round(released - began, 4),
        "code": round(code, 4),
        "saving": round(after_barrier - code, 4),
        "ranks": [rank.usage for rank in ranks],
    }


def _main_cause(ranks: Ranks, causes: list[Cause], findings: Findings) -> Cause:
    if findings.halted:
        return findings.halted
    if findings.overdue:
        straggler = ranks[findings.overdue["rank"]]
        # What a stalled rank raises is only its answer to the stop, as torchrun's SignalException is.
        has_timed_out = findings.overdue["kind"] not in STALLS
        if has_timed_out and straggler.cause and "type" in straggler.cause:  # its traceback shows where it was
            return _placed(ranks, straggler, {**straggler.cause, **findings.overdue})
        return _placed(ranks, straggler, findings.overdue)
    cause = culprit(causes)
    if findings.at_fault and cause["kind"] in COLLECTIVE_FAILURES:
        rank, text = findings.at_fault
        cause = _placed(
            ranks, ranks[rank], {**cause, "message": f"{text}; rank {cause['rank']} was the first to notice"}
        )
    if findings.stacks:
        cause["stacks"] = findings.stacks
    return cause


def _placed(ranks: Ranks, rank: RankRun, cause: Cause) -> Cause:
    """Return the cause with its rank, node and pod, and with its role if the gang has several."""
    placed: Cause = {**cause, "rank": rank.number, "node": rank.slot.node}
    if ranks[0].role != ranks[-1].role:
        first_of_role = next(other for other in ranks if other.role == rank.role)
        placed["role"] = f"{rank.role} {rank.number - first_of_role.number}"
    pod = rank.slot.about.get("kubernetes-pod-name")
    if pod:
        placed["pod"] = pod
    return placed


def _brief(cause: Cause) -> Cause:
    first_line = cause["message"].partition("\n")[0]
    return {"kind": cause["kind"], "rank": cause["rank"], "message": first_line[:200]}
