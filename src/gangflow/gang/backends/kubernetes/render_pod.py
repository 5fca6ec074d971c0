"""Renders a `Pod` as a pod template, with no side effects.

Each option is rendered here and nowhere else, so a new one touches two files: this and `core/pod.py`.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

from gangflow.core.gang import Gang, StoreAddress, TaskSpec, slot_count
from gangflow.core.pod import Pod
from gangflow.core.redaction import POD_PREFIX
from gangflow.core.secrets import prefix_in_pods
from gangflow.gang.agent.config import CUDA_VARIABLE, POD_PYTHON, POD_VARIABLES, POD_WORK
from gangflow.gang.backends.kubernetes import source
from gangflow.kube.objects import PRIORITY_LABEL, QUEUE_LABEL, Object, dig
from gangflow.store import s3_settings

GANG_LABEL = "gangflow/gang"
STORE = "/gangflow/store"
TOKEN = "/gangflow/gang"
TOKEN_KEY = "gang-token"  # which no variable can be called

_NO_MESH = {"sidecar.istio.io/inject": "false"}  # a sidecar would keep a finished pod running
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_GKE_SPOT_LABELS = {
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("cloud.google.com/gke-provisioning", "spot"),
    ("cloud.google.com/compute-class", "autopilot-spot"),
}
_DEFAULT_ANNOTATIONS = {
    **_NO_MESH,
    "linkerd.io/inject": "disabled",
    _SAFE_TO_EVICT: "false",
    "karpenter.sh/do-not-disrupt": "true",
}


def pod_template(pod: Pod, ours: Mapping[str, Object], argument: str, assignment: TaskSpec) -> Object:
    """Return the template of a role's pods.

    `ours` holds the labels and annotations that nothing may change, and `argument` configures the agent.
    """
    gang = ours["labels"][GANG_LABEL]
    volumes = _volumes(pod, bool(assignment["framework"]), gang if has_secret(assignment) else None)
    container = _container(pod, argument, assignment, gang, volumes)
    pool = {"outerbounds.co/compute-pool": pod.compute_pool} if pod.compute_pool else {}
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(pod.termination_grace_period),
        "subdomain": gang if slot_count(assignment) > 1 else None,
        "serviceAccountName": pod.service_account,
        "imagePullSecrets": [{"name": name} for name in pod.image_pull_secrets],
        "securityContext": pod.pod_security_context,
        "nodeSelector": pod.node_selector | pool,
        "tolerations": list(pod.tolerations),
        "affinity": _affinity(pod, gang),
        "priorityClassName": pod.priority_class,
        "schedulerName": pod.scheduler_name,
        "runtimeClassName": pod.runtime_class,
        "containers": [container],
        "volumes": [{"name": name, **volume} for name, (volume, _) in volumes.items()],
    }
    mesh = {key: pod.annotations.get(key, default) for key, default in _NO_MESH.items()}
    topology = {f"kueue.x-k8s.io/podset-{strength}-topology": level for strength, level in (pod.topology or {}).items()}
    metadata = {"labels": mesh | pod.labels, "annotations": _DEFAULT_ANNOTATIONS | pod.annotations | topology}
    overlaid = merged({"metadata": metadata, "spec": _present(spec)}, pod.pod_overlay)
    template: Object = merged(overlaid, {"metadata": ours})
    for each in dig(template, "spec", "containers") or ():
        if dig(each, "name") == "main":
            _mark_secrets(each, gang)
            _mark_cuda(each)
    if dig(template, "spec", "hostNetwork"):
        template["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")  # or no member could look its leader up
    is_stated = _SAFE_TO_EVICT in pod.annotations or dig(pod.pod_overlay, "metadata", "annotations", _SAFE_TO_EVICT)
    if not is_stated and _GKE_SPOT_LABELS & _wanted_labels(template.get("spec", {})):
        template["metadata"]["annotations"].pop(_SAFE_TO_EVICT, None)  # Autopilot adds no Spot node for such a pod
    return template


def python_for_exec(pod: Pod) -> str:
    """Return the interpreter for an exec into the pod, which does not go through the image's ENTRYPOINT."""
    return POD_PYTHON if pod.use_entrypoint else pod.executable


def is_on_host_network(gang: Gang) -> bool:
    """Return whether any of the gang's pods shares its node's network."""
    return any(role.pod and dig(role.pod.pod_overlay, "spec", "hostNetwork") for role in gang.roles)


def _wanted_labels(spec: Object) -> set[tuple[str, str]]:
    """Return the labels that a pod requires or prefers its node to have."""
    affinity = dig(spec, "affinity", "nodeAffinity") or {}
    required = dig(affinity, "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms") or ()
    preferred = [dig(it, "preference") for it in dig(affinity, "preferredDuringSchedulingIgnoredDuringExecution") or ()]
    wanted = {(key, str(value)) for key, value in (dig(spec, "nodeSelector") or {}).items()}
    for term in (*required, *preferred):
        for rule in dig(term, "matchExpressions") or ():
            if dig(rule, "operator") == "In":
                wanted.update((str(rule.get("key")), str(value)) for value in rule.get("values") or ())
    return wanted


def _mark_cuda(container: Object) -> None:
    """Tell the agent of a container with NVIDIA's GPUs, or with parts of them, to check their driver."""
    limits = dig(container, "resources", "limits") or {}
    if any(name.startswith(("nvidia.com/gpu", "nvidia.com/mig")) and str(limits[name]) != "0" for name in limits):
        container.setdefault("env", []).append({"name": CUDA_VARIABLE, "value": "1"})


def _container(
    pod: Pod, argument: str, assignment: TaskSpec, gang: str, volumes: dict[str, tuple[Object, Object]]
) -> Object:
    secrets = [{"name": it, "valueFrom": {"secretKeyRef": {"name": gang, "key": it}}} for it in assignment["secrets"]]
    sources: list[Object] = [{"secretRef": {"name": name}} for name in pod.secrets]
    for number, name in enumerate(assignment["kubernetes_secrets"]):
        sources.append({"secretRef": {"name": name}, "prefix": prefix_in_pods(number)})
    command = [_literal(part) for part in (pod.executable, source.FIRST_PART, argument)]
    container = {
        "name": "main",
        "image": pod.image,
        "imagePullPolicy": pod.image_pull_policy,
        "args" if pod.use_entrypoint else "command": command,
        "workingDir": POD_WORK,
        "env": _variables(pod, assignment["store"]) + secrets,
        "envFrom": sources,
        "ports": [{"containerPort": pod.port}] if pod.port else None,
        "resources": _resources(pod),
        "securityContext": pod.security_context,
        "volumeMounts": [{"name": name, **mount} for name, (_, mount) in volumes.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return _present(container)


def _mark_secrets(container: Object, our_secret: str) -> None:
    """Give the container a marked copy of each variable from the user's Secrets, so that its agent hides the values."""
    for each in list(container.get("envFrom", ())):
        prefix = str(dig(each, "prefix") or "")
        if dig(each, "secretRef") and not prefix.startswith("GANGFLOW_"):
            container["envFrom"].append({**each, "prefix": POD_PREFIX + prefix})
    for each in list(container.get("env", ())):
        if dig(each, "valueFrom", "secretKeyRef", "name") not in (None, our_secret):
            container["env"].append({**each, "name": f"{POD_PREFIX}{each.get('name')}"})


def queue_labels(pod: Pod) -> dict[str, str]:
    """Return the labels of the one object that the pod's queue is to admit."""
    labels = {QUEUE_LABEL: pod.queue, PRIORITY_LABEL: pod.workload_priority_class}
    return {key: value for key, value in labels.items() if value}


def has_secret(assignment: TaskSpec) -> bool:
    """Return whether the gang needs a Secret of its own, for its token or for the user's variables."""
    return slot_count(assignment) > 1 or bool(assignment["secrets"])


def merged(base: Any, patch: Any) -> Any:
    """Apply a JSON merge patch, except that lists of named things merge by name."""
    if isinstance(patch, Mapping):
        result = dict(base) if isinstance(base, Mapping) else {}
        for key, value in patch.items():
            if value is None:
                result.pop(key, None)
            else:
                result[key] = merged(result.get(key), value)
        return result
    if _is_named(base) and _is_named(patch):
        # New items are all kept, because two mounts of one volume share a name.
        patches = {item["name"]: item for item in patch}
        known = {item["name"] for item in base}
        added = [merged({}, item) for item in patch if item["name"] not in known]
        return [merged(item, patches.get(item["name"], {})) for item in base] + added
    return copy.deepcopy(patch)


def _is_named(items: Any) -> bool:
    return bool(items) and isinstance(items, list) and all(isinstance(item, dict) and "name" in item for item in items)


def _present(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _literal(text: str) -> str:
    """Escape the text, since Kubernetes expands `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def has_tmpfs(pod: Pod) -> bool:
    return pod.use_tmpfs or bool(pod.tmpfs_size and pod.tmpfs_size.amount)


def _variables(pod: Pod, store: StoreAddress) -> list[Object]:
    values = {"METAFLOW_KUBERNETES_WORKLOAD": "1"}
    values |= s3_settings.variables(store.get("settings", {}))  # a pod with no launcher has no other way to them
    if has_tmpfs(pod) and pod.tmpfs_tempdir:
        values["METAFLOW_TEMPDIR"] = pod.tmpfs_path
    return [
        *({"name": name, "value": _literal(value)} for name, value in values.items()),
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, (_, path) in POD_VARIABLES.items()),
    ]


def _resources(pod: Pod) -> Object:
    requests = {"cpu": pod.cpu.text, "memory": pod.memory.text}
    if pod.disk_request.amount:
        requests["ephemeral-storage"] = pod.disk_request.text
    limits = dict(requests) if pod.qos == "guaranteed" else {}
    if pod.gpu:
        limits[f"{pod.gpu_vendor}.com/gpu"] = str(pod.gpu)
    return _present({"requests": requests | pod.extended_resources, "limits": limits | pod.extended_resources})


def _volumes(pod: Pod, is_gang: bool, token_secret: str | None) -> dict[str, tuple[Object, Object]]:
    """Return each volume and its mount, by name."""

    def in_memory(size: str | None, path: str) -> tuple[Object, Object]:
        return {"emptyDir": _present({"medium": "Memory", "sizeLimit": size})}, {"mountPath": path}

    volumes: dict[str, tuple[Object, Object]] = {
        source.VOLUME: (source.volume(), {"mountPath": source.FOLDER}),
        "gangflow-work": ({"emptyDir": {}}, {"mountPath": POD_WORK}),
    }
    if token_secret:
        volumes["gangflow-gang"] = {"secret": {"secretName": token_secret}}, {"mountPath": TOKEN}
    if pod.shared_memory and pod.shared_memory.amount:
        volumes["shared-memory"] = in_memory(pod.shared_memory.text, "/dev/shm")
    elif not pod.shared_memory and (is_gang or pod.gpu):
        volumes["shared-memory"] = in_memory(None, "/dev/shm")
    if has_tmpfs(pod):
        size = pod.tmpfs_size.text if pod.tmpfs_size else str(int(pod.memory.amount // 2))
        volumes["tmpfs"] = in_memory(size, pod.tmpfs_path)
    for number, (claim, mount) in enumerate(pod.persistent_volume_claims.items()):
        volumes[f"claim-{number}"] = {"persistentVolumeClaim": {"claimName": claim}}, mount
    if pod.store_claim:
        volumes["gangflow-store"] = {"persistentVolumeClaim": {"claimName": pod.store_claim}}, {"mountPath": STORE}
    return volumes


def _affinity(pod: Pod, gang: str) -> Object:
    affinity = copy.deepcopy(pod.affinity)
    if pod.same_topology:
        terms = affinity.setdefault("podAffinity", {}).setdefault("requiredDuringSchedulingIgnoredDuringExecution", [])
        terms.append({"labelSelector": {"matchLabels": {GANG_LABEL: gang}}, "topologyKey": pod.same_topology})
    return affinity
