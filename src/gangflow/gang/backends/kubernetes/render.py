"""Renders a gang as Kubernetes objects: a JobSet, or Indexed Jobs and a Service. `--dry-run` prints the result."""

import dataclasses
import hashlib
import json
import re
from typing import NamedTuple

from gangflow.core import values
from gangflow.core.gang import Gang, Role, sizes_of, slot_count
from gangflow.core.pod import Pod
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.gang.backends.base import heartbeat_timeout
from gangflow.gang.backends.kubernetes.render_pod import (
    GANG_LABEL,
    TOKEN,
    TOKEN_KEY,
    has_secret,
    is_on_host_network,
    pod_template,
    queue_labels,
)
from gangflow.kube.objects import INDEX, OURS, Object

RUN_LABEL = "gangflow/run"
FIRST_NODE = "gangflow/first-node"  # an annotation: how many pods the gang's earlier roles have


class Timeouts(NamedTuple):
    """The settings that a pod's agents go by, in seconds."""

    heartbeat: float
    relay: float

    @classmethod
    def of(cls, settings: Settings) -> "Timeouts":
        return cls(heartbeat_timeout(settings), settings.get("RELAY_TIMEOUT", values.positive_duration))


NEVER_RUN = Timeouts(1, 1)  # for objects that are only inspected


def wants_jobsets(settings: Settings) -> bool | None:
    """Return whether gangs are to be JobSets, or None to use them where that is allowed."""
    return settings.get("KUBERNETES_JOBSET", lambda value: None if value == "auto" else values.boolean(value), None)


def gang_name(gang: Gang) -> str:
    """Return the gang's name. It is the same for every launcher of a run, which is how one adopts another's gangs."""
    task = gang.assignment
    return name_for(task["flow"], task["run"], task["step"], task["task"])


def name_for(flow: str, run: str, step: str, task: str) -> str:
    """Return a name of at most 22 characters, since a JobSet's coordinator label holds it twice, and a role's name."""
    readable = re.sub("[^a-z0-9]+", "-", step.lower())[:8].strip("-")
    digest = hashlib.sha256(f"{flow}/{run}/{task}".encode()).hexdigest()[:10]
    return f"gf-{readable}-{digest}"


def leader_host(gang: Gang) -> str:
    """Return the DNS name of the pod in slot 0."""
    return f"{_job_name(gang, gang.roles[0].name)}-0.{gang_name(gang)}"


def pod_of(role: Role) -> Pod:
    assert role.pod
    return role.pod


def in_queue(gang: Gang, default: str | None) -> Gang:
    """Return the gang with all of its roles in the queue that any of them names, or else in the default one."""
    named = sorted({queue for queue in (pod_of(role).queue for role in gang.roles) if queue})
    if len(named) > 1:
        raise GangflowError(f"A gang is admitted by one queue, and its roles name {' and '.join(named)}. Keep one.")
    queue = named[0] if named else default
    if not queue:
        return gang
    roles = (role._replace(pod=dataclasses.replace(pod_of(role), queue=queue)) for role in gang.roles)
    return gang._replace(roles=tuple(roles))


def node_of(pod: Object) -> int:
    """Return a pod's place among the pods of its gang."""
    annotations = pod["metadata"]["annotations"]
    return int(annotations[FIRST_NODE]) + int(annotations[INDEX])


def job_and_index(gang: Gang, place: int) -> tuple[str, int]:
    """Return the name of the Job that has the pod at this place in the gang, and the pod's index in that Job."""
    for role in gang.roles[:-1]:
        if place < role.replicas:
            return _job_name(gang, role.name), place
        place -= role.replicas
    return _job_name(gang, gang.roles[-1].name), place


def _job_name(gang: Gang, role: str) -> str:
    """Return the name of a role's Job, which is the one that a JobSet gives it too."""
    return f"{gang_name(gang)}-{role}-0"


def render(gang: Gang, namespace: str | None, as_jobset: bool, timeouts: Timeouts) -> list[Object]:
    """Return the gang's objects. The first is the root, and the others are to be created with it as their owner."""
    name = gang_name(gang)
    gang = in_queue(gang, None)
    leader = pod_of(gang.roles[0])
    if leader.queue and len(gang.roles) > 1 and not as_jobset:
        raise GangflowError(
            f"The queue '{leader.queue}' would admit the gang's roles one by one. Install JobSet, or use no queue."
        )

    def new(api_version: str, kind: str, name: str, **fields: object) -> Object:
        where = {"namespace": namespace} if namespace else {}
        metadata = {"name": name, **where, **_marks(gang)}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}

    jobs = {role.name: _job_spec(gang, number, timeouts) for number, role in enumerate(gang.roles)}
    if as_jobset:
        objects = [new("jobset.x-k8s.io/v1alpha2", "JobSet", name, spec=_jobset_spec(gang, jobs))]
    else:
        objects = [new("batch/v1", "Job", _job_name(gang, role), spec=job) for role, job in jobs.items()]
        if slot_count(gang.assignment) > 1:
            service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {GANG_LABEL: name}}
            objects.append(new("v1", "Service", name, spec=service))
    root = objects[0]
    root["spec"]["ttlSecondsAfterFinished"] = leader.job_ttl_seconds_after_finished
    if leader.queue:
        root["metadata"]["labels"] |= queue_labels(leader)
        root["spec"]["suspend"] = True
    if has_secret(gang.assignment):
        keys = dict.fromkeys([TOKEN_KEY, *gang.secrets], "(filled in when submitted)")
        objects.insert(1, new("v1", "Secret", name, immutable=True, stringData=keys))
    return objects


def jobs_of(objects: list[Object]) -> list[Object]:
    """Return the Jobs, or the JobSet's templates of Jobs, among a gang's rendered objects."""
    jobs = [item for item in objects if item["kind"] == "Job"]
    return jobs + [entry["template"] for entry in objects[0]["spec"].get("replicatedJobs", ())]


def _our_marks(gang: Gang) -> dict[str, dict[str, str]]:
    """Return the labels and annotations that no option may change."""
    return {
        "labels": {
            "app.kubernetes.io/name": "metaflow-task",
            "app.kubernetes.io/part-of": "metaflow",
            **OURS,
            RUN_LABEL: gang.assignment["run"],
            GANG_LABEL: gang_name(gang),
        },
        "annotations": {f"metaflow/{key}": value for key, value in gang.about.items()},
    }


def _marks(gang: Gang) -> Object:
    """Return the labels and annotations of each object but the pods: those of the first role, and ours."""
    leader = pod_of(gang.roles[0])
    ours = _our_marks(gang)
    return {"labels": leader.labels | ours["labels"], "annotations": leader.annotations | ours["annotations"]}


def _jobset_spec(gang: Gang, jobs: dict[str, Object]) -> Object:
    return {
        "coordinator": {"replicatedJob": gang.roles[0].name, "jobIndex": 0, "podIndex": 0},
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [
            {"name": role, "replicas": 1, "template": {"metadata": _marks(gang), "spec": job}}
            for role, job in jobs.items()
        ],
    }


def _job_spec(gang: Gang, number: int, timeouts: Timeouts) -> Object:
    role = gang.roles[number]
    first_node = sum(earlier.replicas for earlier in gang.roles[:number])
    sizes = sizes_of(gang.assignment)
    agent = {  # read by `gang/agent/pod.py`
        "size": slot_count(gang.assignment),
        "is_flexible": sizes.is_flexible,
        "nproc": gang.assignment["nproc"],
        "first_node": first_node,
        "token_file": f"{TOKEN}/{TOKEN_KEY}",
        "leader_host": leader_host(gang),
        "is_on_host_network": is_on_host_network(gang),
        "heartbeat_timeout": timeouts.heartbeat,
        "patience": timeouts.relay,
        "start_timeout": pod_of(role).start_timeout,
    }
    pods = role.replicas + gang.assignment.get("spares", 0)
    marks = _our_marks(gang)
    marks["annotations"][FIRST_NODE] = str(first_node)
    spec: Object = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": 2**31 - 1,  # Kubernetes replaces lost pods; the leader decides on retries
        "template": pod_template(pod_of(role), marks, json.dumps(agent), gang.assignment),
    }
    if pod_of(role).queue:
        spec["podReplacementPolicy"] = "Failed"  # a pod in its grace period still uses its share of the quota
    if sizes.is_flexible:  # or the pods that had no room would start once the others have ended, and idle
        spec["successPolicy"] = {"rules": [{"succeededCount": sizes.least}]}
    return spec
