"""The JobSet that a TrainJob and its runtime come to.

`build` is the one place where the two are merged. The laptop, a launcher on a cluster and the operator all call it, and
whatever follows is the JobSet's doing.
"""

import copy
import math
from collections.abc import Iterable
from typing import Any

from gangflow.kube import pod_groups
from gangflow.kube.objects import INDEX, Object, dig, name_of, new_child
from gangflow.kube.queues import amount_of
from gangflow.manifests import restart, schema
from gangflow.manifests.kinds.jobset import children
from gangflow.manifests.kinds.jobset.kind import JobSet
from gangflow.manifests.kinds.trainjob import fields
from gangflow.manifests.kinds.trainjob.fields import NODE, PORT, container_of, pod_of, step_of

KIND = JobSet()
VARIABLES = {
    "torch": ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
    "jax": ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS"),
    "xgboost": ("DMLC_TRACKER_URI", "DMLC_TRACKER_PORT", "DMLC_TASK_ID", "DMLC_NUM_WORKER"),
}
_SCHEDULERS = {"coscheduling": pod_groups.COSCHEDULING, "volcano": pod_groups.VOLCANO}
_NAMED_LISTS = ("replicatedJobs", "containers", "initContainers", "env", "volumes", "imagePullSecrets")
_MERGE_KEYS = dict.fromkeys((*_NAMED_LISTS, "schedulingGates"), "name") | {"volumeMounts": "mountPath"}
_ONE_SOURCE = ("env", "volumes")  # lists whose items are invalid with two sources, so a patch's source replaces the old


def build(job: Object, runtime: Object, port: int = PORT) -> Object:
    """Return the JobSet, with its defaults. Each of the two must be defaulted, and `rules.mismatches` must be empty.

    The JobSet has the job's name and namespace, and the job controls it if that has a UID. `port` is where the
    first pod listens for the others.
    """
    template = runtime["spec"]["template"]
    for patch in job["spec"].get("runtimePatches", ()):
        template = _merged(template, dig(patch, "trainingRuntimeSpec", "template") or {})
    jobset = new_child(job, KIND.name, name_of(job), template)
    jobset["apiVersion"] = KIND.api_version
    jobset["spec"]["suspend"] = bool(job["spec"].get("suspend"))
    scheduler = scheduler_of(runtime)
    for entry in jobset["spec"]["replicatedJobs"]:
        _set_size(entry, job, runtime)
        if scheduler:
            scheduler.join(pod_of(entry), jobset)  # the PodGroup has the job's name too
    for key, step in fields.INITIALIZERS.items():
        _set_initializer(jobset, step, dig(job, "spec", "initializer", key) or {})
    _set_trainer(jobset, job["spec"].get("trainer", {}), runtime, port)
    restart.apply(job, jobset["spec"])
    return copy.deepcopy(dict(schema.with_defaults(KIND.schema, jobset)))


def scheduler_of(runtime: Object) -> pod_groups.Scheduler | None:
    """Return the gang scheduler that the runtime's `podGroupPolicy` names."""
    return next((_SCHEDULERS[name] for name in runtime["spec"].get("podGroupPolicy", ())), None)


def master_host(jobset: Object, entry: Object) -> str:
    """Return the host name of the first pod of that replicated job."""
    return f"{children.job_name(jobset, entry['name'], 0)}-0.{children.subdomain(jobset)}"


def _merged(base: Any, patch: Any, field: str = "") -> Any:
    """Return Kubernetes' strategic merge of the two, for the fields that a patch may hold. Neither is changed."""
    if isinstance(base, dict) and isinstance(patch, dict):
        if field == "valueFrom" and patch.keys() - base.keys():  # it too takes only one source
            return patch
        return base | {key: _merged(base.get(key), value, key) for key, value in patch.items()}
    if not (isinstance(base, list) and isinstance(patch, list) and field in _MERGE_KEYS):
        return patch
    key = _MERGE_KEYS[field]
    patches = {item[key]: item for item in patch}
    items = []
    for item in base:
        change = patches.get(item[key], {})
        is_new_source = field in _ONE_SOURCE and change.keys() - item.keys()
        items.append(change if is_new_source else _merged(item, change))
    known = {item[key] for item in base}
    return items + [item for item in patch if item[key] not in known]


def _set_size(entry: Object, job: Object, runtime: Object) -> None:
    spec = entry["template"]["spec"]
    pods = spec.get("parallelism", 1)
    if step_of(entry):
        entry["replicas"] = 1
    if step_of(entry) == fields.TRAINER:
        pods = runtime["spec"].get("mlPolicy", {}).get("numNodes", pods)
        pods = job["spec"].get("trainer", {}).get("numNodes", pods)
    spec["parallelism"] = pods
    spec["completions"] = pods


def _set_initializer(jobset: Object, step: str, given: Object) -> None:
    entry = fields.entry_of(jobset["spec"], step)
    container = container_of(entry, step) if entry else None
    if not container:
        return
    if "storageUri" in given:
        _set_variables(container, [{"name": "STORAGE_URI", "value": given["storageUri"]}])
    _set_variables(container, given.get("env", ()))
    if dig(given, "secretRef", "name"):
        container.setdefault("envFrom", []).append({"secretRef": given["secretRef"]})


def _set_trainer(jobset: Object, trainer: Object, runtime: Object, port: int) -> None:
    entry = fields.entry_of(jobset["spec"], fields.TRAINER)
    container = container_of(entry, NODE) if entry else None
    if not entry or not container:
        return
    if "resourcesPerNode" in trainer:
        container["resources"] = _merged(container.get("resources"), trainer["resourcesPerNode"])
    policy = fields.policy_of(runtime)
    if policy:
        variables = _variables(policy, jobset, entry, trainer.get("numProcPerNode"), port)
        for each in (container, *_injected(jobset, runtime)):
            _set_variables(each, variables)
        ports = container.setdefault("ports", [])
        if not any(each["containerPort"] == port for each in ports):
            ports.append({"containerPort": port})
    container.update({key: trainer[key] for key in ("image", "command", "args") if key in trainer})
    _set_variables(container, trainer.get("env", ()))


def _variables(policy: str, jobset: Object, entry: Object, processes: int | None, port: int) -> list[Object]:
    """Return the variables by which a framework's processes find each other."""
    resources = dig(container_of(entry, NODE), "resources")
    nodes = entry["template"]["spec"]["completions"]
    host = master_host(jobset, entry)
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}
    gpus = _amount(resources, "gpu")
    values: dict[str, tuple[object, ...]] = {
        "torch": (nodes, processes or ("auto" if gpus else _amount(resources, "cpu") or 1), index, host, port),
        "jax": (nodes, index, f"{host}:{port}"),
        "xgboost": (host, port, index, nodes * (gpus or 1)),
    }
    return [
        {"name": name, "valueFrom": value} if value is index else {"name": name, "value": str(value)}
        for name, value in zip(VARIABLES[policy], values[policy], strict=True)
    ]


def _amount(resources: Object | None, word: str) -> int:
    """Return how much is asked of the resource with that word in its name, rounded up. Requests come before limits."""
    for part in ("requests", "limits"):
        for name, quantity in sorted((dig(resources, part) or {}).items()):
            amount = amount_of(quantity)
            if word in name.lower() and "mem" not in name.lower() and 0 < amount < math.inf:
                return math.ceil(amount)
    return 0


def _injected(jobset: Object, runtime: Object) -> list[Object]:
    """Return the further containers that get torch's variables."""
    entries = {entry["name"]: entry for entry in jobset["spec"]["replicatedJobs"]}
    targets = dig(runtime, "spec", "mlPolicy", "torch", "envInjection", "targets") or ()
    found = (container_of(entries[target["jobName"]], name) for target in targets for name in target["containerNames"])
    return [container for container in found if container]


def _set_variables(container: Object, variables: Iterable[Object]) -> None:
    """Set each variable in the place of the one that has its name, or else at the end."""
    given = {variable["name"]: variable for variable in variables}
    old = container.get("env", [])
    known = {variable["name"] for variable in old}
    added = [variable for name, variable in given.items() if name not in known]
    if given:
        container["env"] = [given.get(variable["name"], variable) for variable in old] + added
