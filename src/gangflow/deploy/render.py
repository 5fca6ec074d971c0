"""Renders the pods that start with no launcher: a driver's, and those of Argo. Pure functions."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gangflow.core import values
from gangflow.core.gang import Gang, Role, StoreAddress
from gangflow.core.pod import TASKS_ONLY, Pod
from gangflow.deploy.boot import FAILED
from gangflow.deploy.fetch import REFUSED, SOURCE
from gangflow.gang.agent.config import POD_WORK
from gangflow.gang.backends.kubernetes import source
from gangflow.gang.backends.kubernetes.render import pod_of
from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL, merged, pod_template, queue_labels
from gangflow.kube.objects import OURS, QUEUE_LABEL, Object

DRIVER_LABEL = "gangflow/driver"
JOB_VARIABLE = "GANGFLOW_JOB_NAME"
PRIVATE_KEY = "bundle"  # in a private bundle's Secret
_PRIVATE_FOLDER = "/gangflow/private"
_FETCH = "gangflow-fetch"
_OF_ACCOUNT = ("serviceAccountName", "serviceAccount", "automountServiceAccountToken")
_STOPPING_SECONDS = 30  # that a driver gets beyond its gangs' grace period, to stop them first
_SIZES = {"cpu": values.cores("100m"), "memory": values.megabytes("256Mi"), "disk": values.megabytes("100Mi")}


class Boot(NamedTuple):
    """How a pod comes by gangflow's source and by its work."""

    image: str  # has gangflow installed
    store: StoreAddress  # as pods see it
    key: str  # of the bundle's record
    secret: str | None  # holds the bundle, if that must stay out of the store


def driver_of(pods: Sequence[Pod], otherwise: Pod, image: str) -> Pod:
    """Return the driver's pod, which is small and outside any queue.

    Of the other options it has each on which all of the tasks' `pods` agree, and else that of `otherwise`.
    """
    first = pods[0]
    shared = {}
    for field in dataclasses.fields(Pod):
        value = getattr(first, field.name)
        if all(getattr(it, field.name) == value for it in pods):
            shared[field.name] = value
    common = [name for name in first.secrets if all(name in it.secrets for it in pods)]  # as the store's keys are
    shared["secrets"] = tuple(dict.fromkeys([*otherwise.secrets, *common]))
    pod = dataclasses.replace(otherwise, **shared)

    changes: Object = {**_SIZES, **{name: getattr(Pod(), name) for name in TASKS_ONLY}}
    changes["termination_grace_period"] = max(it.termination_grace_period for it in pods) + _STOPPING_SECONDS
    return dataclasses.replace(pod, **changes, image=image, pod_overlay=_driver_overlay(pod.pod_overlay))


def _driver_overlay(of_tasks: Object) -> Object:
    """Return the tasks' `pod_overlay` without its queue, its account, its image, its resources and its sidecars."""
    overlay = merged(copy.deepcopy(of_tasks), {"metadata": {"labels": {QUEUE_LABEL: None}}})
    for field in _OF_ACCOUNT:
        overlay.get("spec", {}).pop(field, None)
    containers = overlay.get("spec", {}).get("containers")
    if containers:
        main = [it for it in containers if it.get("name") == "main"]  # a sidecar would keep the Job from ending
        overlay["spec"]["containers"] = [merged(it, {"image": None, "resources": None}) for it in main]
        overlay["spec"] = {key: value for key, value in overlay["spec"].items() if value != []}
    return dict(overlay)


def as_driver(driver: Pod, gang: Gang) -> Gang:
    """Return a gang of one in the driver's pod, with nothing that is a task's own."""
    assignment = gang.assignment.copy()
    assignment.update({"size": 1, "framework": None, "secrets": [], "kubernetes_secrets": []})
    assignment.pop("spares", None)
    assignment.pop("elastic", None)
    about = {key: value for key, value in gang.about.items() if key not in ("step_name", "task_id")}
    return Gang((Role("main", 1, driver),), assignment, about)


def unattended_pod(gang: Gang, boot: Boot, module: str, labels: Object) -> Object:
    """Render the pod of a gang of one. An init container fetches gangflow's source, and `module` replaces the agent."""
    pod = dataclasses.replace(pod_of(gang.roles[0]), same_topology=None)
    annotations = {f"metaflow/{key}": value for key, value in gang.about.items() if not key.endswith("_id")}
    labels = {**OURS, **labels}
    if pod.queue:
        labels |= queue_labels(pod)
    labels[GANG_LABEL] = ""  # rendering needs it, but this pod is in no gang
    template = pod_template(pod, {"labels": labels, "annotations": annotations}, "", gang.assignment)
    del template["metadata"]["labels"][GANG_LABEL]
    spec = template["spec"]
    (main,) = [it for it in spec["containers"] if it["name"] == "main"]

    # The source comes from the store, and not from the ConfigMaps that agents use.
    spec["volumes"] = [it for it in spec["volumes"] if it["name"] != source.VOLUME]
    main["volumeMounts"] = [it for it in main["volumeMounts"] if it["mountPath"] != source.FOLDER]
    if boot.secret:
        spec["volumes"].append({"name": "gangflow-private", "secret": {"secretName": boot.secret}})
        main["volumeMounts"].append({"name": "gangflow-private", "mountPath": _PRIVATE_FOLDER})
    spec["initContainers"] = [*spec.get("initContainers", ()), _fetch_container(pod, boot, main)]

    # `stacks` and `exec` reach an agent's control socket through a program that they expect in the ConfigMaps' place.
    (work,) = [it["name"] for it in main["volumeMounts"] if it["mountPath"] == POD_WORK]
    control_mount = {"name": work, "mountPath": source.CONNECT_SCRIPT, "subPath": f"{SOURCE}/{source.CONNECT_SOURCE}"}
    main["volumeMounts"] = [*main["volumeMounts"], control_mount]
    key = "command" if "command" in main else "args"  # which go to the image's ENTRYPOINT
    python = main[key][0]
    main[key] = [python, f"{POD_WORK}/{SOURCE}", module, *_where(boot), f"{_PRIVATE_FOLDER}/{PRIVATE_KEY}"]
    return template


def _fetch_container(pod: Pod, boot: Boot, main: Object) -> Object:
    """Render the init container, which reaches the store as the main container does."""
    sizes = {"cpu": _SIZES["cpu"].text, "memory": _SIZES["memory"].text}
    if pod.disk_request.amount:
        sizes["ephemeral-storage"] = _SIZES["disk"].text
    resources = {"requests": sizes}
    if pod.qos == "guaranteed":
        resources["limits"] = sizes
    shared = ("workingDir", "env", "envFrom", "securityContext", "volumeMounts", "terminationMessagePolicy")
    container = {
        "name": _FETCH,
        "image": boot.image,
        "command": ["python3", "-m", "gangflow.deploy.fetch", *_where(boot)],  # a contract: see that module
        "resources": resources,
        **{key: main[key] for key in shared if key in main},
    }
    return dict(merged({}, container))


def _where(boot: Boot) -> list[str]:
    """Return the arguments that lead to the bundle's record, escaped so that Kubernetes expands nothing in them."""
    return [part.replace("$", "$$") for part in (boot.store["url"], boot.store["endpoint"] or "", boot.key)]


def driver_job(driver: Gang, boot: Boot, name: str) -> Object:
    """Render the spec of a driver's Job. Its pod is replaced until the run has ended."""
    template = unattended_pod(driver, boot, "gangflow.deploy.driver", {DRIVER_LABEL: name})
    job_name = {"name": JOB_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['job-name']"}}}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"containerName": "main", "operator": "In", "values": [FAILED]}},
        {"action": "FailJob", "onExitCodes": {"containerName": _FETCH, "operator": "In", "values": [REFUSED]}},
    ]
    return {
        "backoffLimit": 20,
        "podFailurePolicy": {"rules": rules},
        "ttlSecondsAfterFinished": pod_of(driver.roles[0]).job_ttl_seconds_after_finished,
        "template": merged(template, {"spec": {"containers": [{"name": "main", "env": [job_name]}]}}),
    }


def metadata(name: str, driver: Pod, annotations: Object) -> Object:
    """Render the metadata of a Job, a CronJob or one of Argo's objects."""
    about: Object = {"name": name}
    if driver.namespace:
        about["namespace"] = driver.namespace
    about["labels"] = driver.labels | OURS
    about["annotations"] = driver.annotations | annotations
    return about
