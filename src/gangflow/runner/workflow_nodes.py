"""Reads from an Argo Workflow's nodes what has become of its pods. Pure functions.

Argo keeps a node for each pod, with the pod's phase and a message. That is all that tells of a pod which never ran our
code, and so wrote nothing to the store.
"""

import base64
import gzip
import json
import re
import shlex

from gangflow.core.causes import Cause, Kind
from gangflow.core.debug import ignoring
from gangflow.core.records import Report
from gangflow.kube.api import place_options
from gangflow.kube.objects import Object, dig, name_of
from gangflow.runner.lifecycle import Failed

DRIVER = "driver"  # stands for the step of a pod that has none
WATCH = "watch"  # the template of the pod that watches the others, whose own failure is not the run's
_FAILED = ("Failed", "Error")
_PAST_DEADLINE = re.compile(r"(Step|retry) exceeded (its|workflow) deadline")
_TIMED_OUT = ("timeout", "Pod was active on the node longer than the specified deadline")  # Argo's, and the kubelet's
_KINDS: dict[Kind, str] = {
    "store": r"^gangflow-fetch: .*(The store|\(exit code 3\))",
    "no_python": r"executable file not found|gangflow needs 3\.10",
    "out_of_memory": r"^(\S+ )?OOMKilled|low on resource: memory",
    "disk_eviction": r"^(Pod ephemeral|Usage of EmptyDir)|low on resource: ephemeral",
    "pod_deleted": r"^pod deleted|^[^(]*\(exit code 143\)",
    "refused": r"is forbidden|denied the request|is invalid",
}


def nodes_of(workflow: Object) -> dict[str, Object] | None:
    """Return the nodes by id, or None if they cannot be read, as when Argo has moved them to its database."""
    status = workflow.get("status", {})
    if status.get("offloadNodeStatusVersion"):
        return None
    if not status.get("compressedNodes"):
        return dict(status.get("nodes") or {})
    with ignoring(gzip.BadGzipFile):
        return dict(json.loads(gzip.decompress(base64.b64decode(status["compressedNodes"]))))
    return None


def step_of(node: Object) -> str:
    """Return the step whose pod the node is. This undoes `deploy.argo.nesting.step_template_name`."""
    kind, _, step = str(node.get("templateName")).partition("-")
    return step.replace("-", "_") if kind == "step" else DRIVER


def has_ended(workflow: Object, call: str) -> bool:
    """Return whether the call of that name, in a `steps` template, is over."""
    nodes = (nodes_of(workflow) or {}).values()
    return any(it.get("displayName") == call and it["phase"] not in ("Pending", "Running") for it in nodes)


def running_steps(workflow: Object) -> set[str]:
    """Return the steps of which a pod is running."""
    nodes = (nodes_of(workflow) or {}).values()
    return {step_of(it) for it in nodes if it["type"] == "Pod" and it["phase"] == "Running"}


def is_past_deadline(workflow: Object) -> bool:
    """Return whether Argo has cut a pod short, because of `--workflow-timeout`."""
    return any(_PAST_DEADLINE.match(it.get("message", "")) for it in (nodes_of(workflow) or {}).values())


def report_of(workflow: Object, context: str | None = None) -> Report:
    """Return why the Workflow has failed, from the first pod that Argo gave up on."""
    attempts = _first_given_up(workflow)
    last = attempts[-1] if attempts else {}
    said = last.get("message") or dig(workflow, "status", "message") or "Argo gives no reason"
    cause = _timeout_of(workflow) if is_past_deadline(workflow) else _cause_of(said.strip(), workflow, context)
    return Failed.for_cause(step_of(last), cause, max(len(attempts), 1)).report


def _first_given_up(workflow: Object) -> list[Object]:
    """Return the nodes of one pod and its replacements, of which the last has failed before any other's last."""
    nodes = (nodes_of(workflow) or {}).values()
    pods = [it for it in nodes if it["type"] == "Pod" and not it.get("templateName", "").startswith(WATCH)]
    by_call: dict[str, list[Object]] = {}
    for node in sorted(pods, key=lambda it: (len(it["name"]), it["name"])):
        by_call.setdefault(re.sub(r"\(\d+\)", "", node["name"]), []).append(node)  # less the attempt's number
    failed = [attempts for attempts in by_call.values() if attempts[-1]["phase"] in _FAILED]
    return min(failed, key=lambda it: (it[-1].get("finishedAt") or "", step_of(it[-1]) == DRIVER), default=[])


def _timeout_of(workflow: Object) -> Cause:
    spec = dig(workflow, "status", "storedWorkflowTemplateSpec") or workflow["spec"]
    return {
        "kind": "timeout",
        "message": f"the run took longer than its --workflow-timeout of {spec.get('activeDeadlineSeconds')} s",
        "advice": "Deploy the flow with a longer --workflow-timeout, or resume this run.",
    }


def _cause_of(said: str, workflow: Object, context: str | None) -> Cause:
    if said in _TIMED_OUT:
        advice = "Check the driver's image, and the Secrets, claims and placement that all steps share, then resume."
        return {"kind": "start_timeout", "message": "its pod did not start within start_timeout", "advice": advice}
    for kind, pattern in _KINDS.items():
        if re.search(pattern, said):
            return {"kind": kind, "message": said}
    namespace = dig(workflow, "metadata", "namespace")
    logs = shlex.join(["argo", "logs", *place_options(context, namespace), name_of(workflow)])
    return {"kind": "agent_lost", "message": said, "advice": f"See `{logs}`, mend that, then resume."}
