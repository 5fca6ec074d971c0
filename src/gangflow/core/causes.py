"""Why a task failed, as data, and what a user can do about each kind of cause."""

import re
from typing import Literal, TypedDict

Kind = Literal[
    "exception", "exit_code", "signal", "out_of_memory", "cuda_out_of_memory", "nccl_timeout", "disk_eviction",
    "timeout", "data_loader", "agent_lost", "peer_lost", "stopped", "store", "packages", "debugger",
    "collective_timeout", "collective_mismatch", "deadlock",
    "stalled", "pod_deleted", "preempted", "drained", "suspended", "node_lost", "stale_import", "resized", "updated",
    "image_pull", "no_python", "missing_reference", "refused", "start_timeout", "gang_deleted",
    "hardware", "node_check", "combination",
]  # fmt: skip


class _Cause(TypedDict):
    kind: Kind
    message: str


class Cause(_Cause, total=False):
    """Why one rank, or a whole attempt, failed."""

    rank: int
    role: str  # with the rank within it, in a gang that has several
    node: str
    pod: str
    exit_code: int  # as a shell gives it
    type: str  # of the exception, with its module
    traceback: str  # the user's frames only
    stacks: dict[str, str]  # by rank
    advice: str  # in place of that of its kind
    late: bool  # seen only after the rank was told to stop
    quit: bool  # its debugger was quit or never attached to, so no attempt follows
    final: bool  # the `restartPolicy` of a manifest's role allows no other attempt


NO_RETRY = 202  # the exit code by which a task forbids another attempt, as in Metaflow
AGENT_DONE = "gangflow's agent is done"  # the termination message of a container whose agent exits with 0
# The rank that reports one of these is seldom the one to blame.
COLLECTIVE_FAILURES = ("nccl_timeout", "collective_timeout", "collective_mismatch")
_SAME_ORDER = (
    "Every rank must make the same collectives in the same order. Look for one under an `if`, or in a loop whose "
    "length differs between ranks."
)
ADVICE: dict[Kind, str] = {
    "exception": "Fix the error, then resume.",
    "exit_code": "Something ended the process before the step returned. Read its last output, then resume.",
    "signal": "Native code crashed, or something outside killed the process. Check the library on the last line.",
    "out_of_memory": "The step needs more memory: raise memory= in @resources or @kubernetes, or hold less at once.",
    "cuda_out_of_memory": "Lower the batch size, use mixed precision, or ask for a GPU with more memory.",
    "nccl_timeout": "A rank never joined a collective, or the network failed. NCCL_DEBUG=INFO shows which.",
    "collective_timeout": "See what kept that rank away. If it was only slow, raise timeout= in init_process_group.",
    "collective_mismatch": _SAME_ORDER,
    "deadlock": _SAME_ORDER,
    "disk_eviction": "The step needs more disk: raise disk= in @resources or @kubernetes, or write to a volume claim.",
    "timeout": "Raise @timeout if the work is just slow. If one rank's stack differs, the others were waiting for it.",
    "data_loader": "Give the DataLoader's workers more memory or more shared_memory, or use fewer of them.",
    "agent_lost": "The process that watches the rank was killed. Add @retry to ride this out, or resume.",
    "peer_lost": "No rank reported a failure of its own. Look for one that returned early, then check the network.",
    "stopped": "Resume the run to go on from where it stopped.",
    "store": "Make the store writable and reachable again, then resume. What was committed is whole.",
    "packages": "Correct the names and versions of the packages, or the settings of their index, then resume.",
    "debugger": "Take the breakpoint out, or skip it with PYTHONBREAKPOINT=0. Then resume.",
    "stalled": "The stacks show where the ranks hung. If they were only quiet, raise stall_timeout.",
    "pod_deleted": "Find out who deletes the pods, or allow more restarts with @retry(disruptions=...).",
    "preempted": "Use a higher priority_class, or allow more restarts with @retry(disruptions=...).",
    "drained": "Use nodes that are not being drained, or allow more restarts with @retry(disruptions=...).",
    "suspended": "Ask for a share of the queue that is not taken back, or raise @retry(disruptions=...).",
    "node_lost": "Check the node and the network, or allow more restarts with @retry(disruptions=...).",
    "stale_import": "Resume the run.",
    "hardware": "Check the node's GPUs with `nvidia-smi -q` and `dmesg`, or have it drained. Then resume.",
    "node_check": "Mend the check or the node, then resume. The check runs in a shell, with the task's code.",
    "combination": "`gangflow why` on each failed run says why. Resuming skips those that have succeeded.",
    "resized": "Resume the run.",
    "updated": "Resume the run.",
    "image_pull": "Check the image's name and tag, and image_pull_secrets for a private registry.",
    "no_python": "Use an image with Python 3.10 or later, or name its interpreter with executable=. If the image's "
    "ENTRYPOINT sets Python up, keep it with use_entrypoint=True.",
    "missing_reference": "Create it in the step's namespace, or correct its name in @kubernetes.",
    "refused": "Change the pod to meet that rule, or ask the cluster's admin to change the rule.",
    "start_timeout": "Ask for less, loosen the placement, free some capacity, or raise start_timeout.",
    "gang_deleted": "Resume the run. To end a run on purpose, use `gangflow stop`.",
}
# How a quota and a LimitRange refuse a pod that has no limits, or has been given a default below its request.
_LACKS_LIMITS = re.compile(r"must specify .*limits\.|[Nn]o limit is specified|must be less than or equal to \S+ limit")
_ADD_LIMITS = 'The namespace requires limits. Give qos="guaranteed" in @kubernetes, which sets them to the requests.'
# What replaces each phrase of the advice when the task is a script's.
_OPTIONS_OF_SCRIPTS = {
    "Something ended the process before the step returned. ": "",
    "The step": "The script",
    "@resources or @kubernetes": "--with kubernetes",
    "@kubernetes": "--with kubernetes",
    "@retry(disruptions=...)": "GANGFLOW_DISRUPTIONS",
    "@retry": "--retries",
    "@timeout": "--timeout",
    "stall_timeout": "--stall-timeout",
}


def forbids_retry(cause: Cause) -> bool:
    """Return whether the task is not to be tried again, by its exit code, its manifest, or its debugger."""
    if cause.get("quit") or cause.get("final"):
        return True
    return cause["kind"] == "exit_code" and cause.get("exit_code") == NO_RETRY


def advice_for(cause: Cause, has_retries: bool, is_script: bool) -> str:
    """Return what to do about a cause that has ended a task for good."""
    advice = cause.get("advice") or ADVICE[cause["kind"]]
    if cause["kind"] == "refused" and _LACKS_LIMITS.search(cause["message"]):
        advice = _ADD_LIMITS
    if cause.get("final"):
        return "Its role's restartPolicy allows no restart after this. Read its last output, then resume."
    if forbids_retry(cause) and not cause.get("quit"):
        return f"Exit code {NO_RETRY} forbids a retry. Read its last output, then resume."
    if has_retries:
        advice = advice.replace("Add @retry to ride this out", "Its retries are used up. Allow more with @retry")
    if is_script:
        for decorator, option in _OPTIONS_OF_SCRIPTS.items():
            advice = advice.replace(decorator, option)
    return advice


def describe_memory(used: float | None, limit: float | None) -> str:
    """Return what the cause `out_of_memory` says of the limit and the use, which are in bytes."""
    bound = f"its limit is {limit / 1e6:.0f} MB" if limit else "it has no limit of its own, so the machine ran out"
    return f"{bound}, and its last known use was {used / 1e6:.0f} MB" if used else bound
