"""Pure rules for a failed attempt: whether the task gets another and when, and which rank is to blame.

A gang's leader applies them, and the launcher does when the leader dies. The loudest error is usually a bystander's,
so blame goes by the kind of each cause first, and only then by the order of arrival.

The budgets follow from the task's verdicts alone, so all who read those agree:

- A failure uses a retry. A disruption uses the disruption budget, which each new checkpoint refills.
- A checkpoint is *new* if no earlier attempt has ended on the same content.
- A stall is *futile* if it is the third in a row at one place, with no new checkpoint between them. It uses a retry.
- A stale import is our own doing, and uses nothing. No agent has more than one in a task.
- Nor do the attempts that `gang/bad_nodes.py` puts down to a node. Its test of a suspect may take one retry more.
- Nor does an elastic gang's growth, which needs a checkpoint each time.
"""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gangflow.core.causes import ADVICE, COLLECTIVE_FAILURES, Cause, Kind, describe_memory, forbids_retry
from gangflow.core.gang import FailurePolicy
from gangflow.core.records import NO_ATTEMPT, Verdict
from gangflow.gang import bad_nodes
from gangflow.gang.protocol import MemberStatus

STALLS = frozenset({"stalled", "deadlock"})
_OUR_OWN = frozenset({"stale_import", "resized"})
# A restart may well get past these, so they have a budget apart from @retry.
DISRUPTIONS = STALLS | _OUR_OWN | {"pod_deleted", "preempted", "drained", "suspended", "node_lost", "stopped"}
_UNCAUGHT = ("store", "packages", "stopped")
LONGEST_BACKOFF = 60.0
_FUTILE_STALLS = 3
_FUTILE_ADVICE = (
    "Another restart would stall there too, so the disruption budget no longer pays for it. The stacks show the place. "
    "If the ranks were only quiet there, raise stall_timeout."
)
_FRAME = re.compile(r'(?m)^  File "(?:.*/)?(.*)", line (\d+), in (.*)$')
# A main thread that is in one of these waits for another thread or process, whose place is the one that tells.
_DELEGATING = re.compile(r'/(threading|subprocess|queue)\.py"|/(concurrent|multiprocessing|asyncio|elastic)/')


class _Spent(NamedTuple):
    """What a task's attempts have used of its budgets."""

    retries: int
    failures: int  # the retries since the last new checkpoint
    disruptions: int  # since then too
    is_last_disrupted: bool
    stalls: int  # at the end, in a row and at one place, with no new checkpoint between them


def wait_before_next(verdicts: Sequence[Verdict], policy: FailurePolicy) -> float | None:
    """Return the seconds until the next attempt, or None if the task is over."""
    if verdicts and verdicts[-1]["cause"] is None:
        return None
    if any(verdict["cause"] and forbids_retry(verdict["cause"]) for verdict in verdicts[policy["since"] :]):
        return None
    spent = _spent(verdicts, policy)
    failures = spent.failures
    move = judge_nodes(verdicts).move
    if move and move.attempt < len(verdicts) - 1:
        move = None  # it has had its attempt
    retries = policy["retries"] + 1 if move and move.is_free else policy["retries"]
    if spent.disruptions > policy["disruptions"]:
        return None
    if spent.retries > retries and not spent.is_last_disrupted:
        return None
    if not failures or spent.is_last_disrupted:
        return 0.0
    if policy["wait"] is not None:
        return policy["wait"]
    if failures == 1 or move:
        return 0.0
    doublings = min(failures - 2, 16)  # more would overflow in the end
    return min(2.0**doublings, LONGEST_BACKOFF)


def has_run_out(verdicts: Sequence[Verdict], policy: FailurePolicy) -> bool:
    """Return whether the task is over, or was so before the disruptions that a renewed budget has since paid for."""
    earlier = list(verdicts)
    while earlier and earlier[-1]["cause"] and earlier[-1]["cause"]["kind"] in DISRUPTIONS:
        earlier.pop()
    return wait_before_next(verdicts, policy) is None or wait_before_next(earlier, policy) is None


def hold_left(verdicts: Sequence[Verdict], policy: FailurePolicy, now: float) -> float:
    """Return for how many more seconds the agents of a task that is over are kept. `now` is the time."""
    cause = verdicts[-1]["cause"]
    if not cause or cause["kind"] in ("stopped", "suspended"):
        return 0
    passed = max(now - verdicts[-1]["time"], 0)
    return max(policy.get("hold", 0) - passed, 0)


def may_be_caught(verdict: Verdict) -> bool:
    """Return whether `@catch` applies. It does not if the step could not start or be stored, or forbade a retry."""
    cause = verdict["cause"]
    if cause is None or forbids_retry(cause):
        return False
    return verdict["attempt"] != NO_ATTEMPT and cause["kind"] not in _UNCAUGHT


def is_last_try(verdicts: Sequence[Verdict], policy: FailurePolicy) -> bool:
    """Return whether an exception in the next attempt would end the task."""
    return _spent(verdicts, policy).retries >= policy["retries"]


def judge_nodes(verdicts: Sequence[Verdict]) -> bad_nodes.Judgement:
    return bad_nodes.judge(verdicts, new_checkpoints(verdicts))


def explain_futility(verdict: Verdict, earlier: Sequence[Verdict], policy: FailurePolicy) -> Verdict:
    """Return the verdict, whose cause now says so if it is a futile stall."""
    cause = verdict["cause"]
    stalls = _spent([*earlier, verdict], policy).stalls
    if not cause or stalls < _FUTILE_STALLS:
        return verdict
    message = f"{cause['message']}; {stalls} attempts in a row have stalled at the same place, with no new checkpoint"
    advice = _FUTILE_ADVICE if cause["kind"] == "stalled" else ADVICE[cause["kind"]]
    return {**verdict, "cause": {**cause, "message": message, "advice": advice}}


def new_checkpoints(verdicts: Sequence[Verdict]) -> list[bool]:
    """Return, for each attempt, whether it has made a new checkpoint."""
    seen = set()
    found = []
    for verdict in verdicts:
        saves = verdict["timing"]["saves"] if "timing" in verdict else None
        found.append(saves is not None and saves["digest"] not in seen)
        if saves:
            seen.add(saves["digest"])
    return found


def _spent(verdicts: Sequence[Verdict], policy: FailurePolicy) -> _Spent:
    excused = judge_nodes(verdicts).excused
    retries = 0
    failures = 0
    disruptions = 0
    is_disrupted = False
    stalls = 0
    last_place = None
    have_saved = new_checkpoints(verdicts)
    for attempt in range(policy["since"], len(verdicts)):
        has_saved = have_saved[attempt]
        cause = verdicts[attempt]["cause"]
        if not cause:
            continue
        place = _place(cause.get("stacks", {})) if cause["kind"] in STALLS else None
        if has_saved:
            failures = 0
            disruptions = 0
        if attempt in excused:
            is_disrupted = True
            stalls = 0
            continue
        if has_saved or place != last_place:
            stalls = 0
        if place:
            stalls += 1
        last_place = place
        is_disrupted = cause["kind"] in DISRUPTIONS and stalls < _FUTILE_STALLS
        if not is_disrupted:
            retries += 1
            failures += 1
        elif cause["kind"] not in _OUR_OWN:
            disruptions += 1
    return _Spent(retries, failures, disruptions, is_disrupted, stalls)


def _place(stacks: Mapping[str, str]) -> set[tuple[tuple[str, ...], ...]]:
    """Return where a gang stands, whichever rank or thread stands where. It is empty if no stack is known."""
    place: set[tuple[tuple[str, ...], ...]] = set()
    for stack in set(stacks.values()):
        threads = re.split(r"(?m)^Thread .*$", re.sub(r"0x[0-9a-f]+", "", stack))
        if not _DELEGATING.search(threads[0]):
            del threads[1:]  # those in the background may be anywhere
        place.update(tuple(_FRAME.findall(thread)) for thread in threads)
    return place - {()}


# In order: an NCCL timeout also mentions its peers.
_PATTERNS: dict[Kind, str] = {
    # NVIDIA's Xids 13, 31, 43 and 45 follow a program's own errors.
    "hardware": r"(?i:(uncorrectable|double.bit) (ECC|NVLink)|(ECC|NVLink)_?Uncorrectable|fallen off the bus)"
    r"|GPU is lost|GPU requires reset|\bXid( \(PCI:[^)]*\))?:? (?!(13|31|43|45)\b)\d+|HW Exception by GPU",
    "cuda_out_of_memory": r"CUDA (error: )?out of memory|HIP out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CUBLAS_STATUS_ALLOC_FAILED",
    "nccl_timeout": r"Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck",
    "collective_timeout": r"Timed out waiting \d+ms for (send|recv) operation to complete",
    "collective_mismatch": r"op\.preamble\.length <= op\.nbytes",
    "peer_lost": r"Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|ncclRemoteError"
    r"|remote process exited|NCCL communicator was aborted|Connection was likely closed",
}
_WAITING = re.compile(r"torch/distributed|torch/nn/parallel|xgboost/collective")


def recognise(cause: Cause, evidence: str, in_gang: bool) -> Cause:
    """Refine a cause by the words of its exception, or of the process's last output."""
    for kind, pattern in _PATTERNS.items():
        if kind == "peer_lost" and not in_gang:
            continue
        match = re.search(f"(?m)^.*(?:{pattern}).*$", evidence)
        if match:
            message = cause["message"] if "type" in cause else match[0].strip()
            return {**cause, "kind": kind, "message": message}
    return cause


def settling_time(causes: Sequence[Cause], has_collectives: bool = False) -> float:
    """Return how long to listen before stopping the other ranks: longer while only bystanders have spoken.

    A collective that goes wrong fails on all who wait in it, and a script's rank says so only once it has exited. The
    ranks that are left after that are those that never came.
    """
    if has_collectives and all(cause["kind"] in ("peer_lost", *COLLECTIVE_FAILURES) for cause in causes):
        return 5.0
    return 0.6 if all(cause["kind"] == "peer_lost" for cause in causes) else 0.05


def culprit(causes: Sequence[Cause]) -> Cause:
    """Return the likeliest origin among causes that are given in their order of arrival."""
    return min(causes, key=_innocence)


def _innocence(cause: Cause) -> int:
    """Return a number that is lowest for the causes that are likeliest to be the origin."""
    if forbids_retry(cause):
        return -1  # only the culprit's cause decides on a retry
    if cause["kind"] == "stopped":
        return 5
    if cause["kind"] == "peer_lost":
        return 4
    if cause.get("late"):
        return 3
    if cause["kind"] in COLLECTIVE_FAILURES:
        return 2
    if cause["kind"] == "data_loader":
        return 0  # the rank has raised, but its worker was killed
    return 1 if "type" in cause else 0  # raised, or killed


def straggler(stacks: Mapping[str, str]) -> int:
    """Return the rank that the others wait for: outside any collective if possible, and with the rarest stack."""
    main_threads = {int(rank): stack.partition("\nThread ")[0] for rank, stack in stacks.items()}
    counts = collections.Counter(main_threads.values())

    def innocence(rank: int) -> tuple[bool, int, int]:
        stack = main_threads[rank]
        return bool(_WAITING.search(stack)), counts[stack], rank

    return min(main_threads, key=innocence)


def with_memory(cause: Cause, last_status: MemberStatus) -> Cause:
    """Add the figures of an agent's last heartbeat to a pod's status, which only says that its memory ran out."""
    if cause["kind"] != "out_of_memory" or "memory" not in last_status:
        return cause
    return {**cause, "message": f"the whole container was killed; {describe_memory(*last_status['memory'])}"}
