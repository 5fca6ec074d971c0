"""The fields of a TrainJob and of its runtime, and the labels that tie the two together."""

from gangflow.kube.objects import Object, containers_of, labels_of
from gangflow.manifests.kinds.jobset import fields as jobset
from gangflow.manifests.schema import (
    CONTAINER,
    PART,
    count,
    flag,
    list_of,
    map_of,
    matching,
    one_of,
    partial,
    pod_template,
    record,
    text,
)

GROUP = "trainer.kubeflow.org"
API_VERSION = f"{GROUP}/v1alpha1"
TRAINJOB = "TrainJob"
RUNTIME = "TrainingRuntime"
CLUSTER_RUNTIME = "ClusterTrainingRuntime"
CONTROLLER = f"{GROUP}/trainjob-controller"
MULTIKUEUE = "kueue.x-k8s.io/multikueue"
STEP = f"{GROUP}/trainjob-ancestor-step"  # a label of an entry's Job template
FRAMEWORK = f"{GROUP}/framework"  # a label of a runtime, by which the SDK knows it
TRAINER = "trainer"
NODE = "node"
INITIALIZERS = {"dataset": "dataset-initializer", "model": "model-initializer"}  # a field, and its step
CONTAINERS = {TRAINER: NODE} | {step: step for step in INITIALIZERS.values()}  # a step, and its container
POLICIES = ("torch", "jax", "xgboost")
PORT = 29500

_DOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
RUNTIME_NAME = matching(_DOMAIN, 253, "lower-case letters, digits, '-' and '.'")
_WORDS = list_of(text(maxLength=2**20), maxItems=128)
_ENV = list_of(CONTAINER["properties"]["env"]["items"] | {"title": "EnvVar"}, "name", maxItems=128)
_MARKS = partial({"labels": map_of(text()), "annotations": map_of(text())}, title="ObjectMeta")
_POD = pod_template(text())["properties"]["spec"]["properties"]
_RESOURCES = partial({"requests": partial({}), "limits": partial({})}, title="ResourceRequirements")
_INITIALIZER = record(
    {
        "storageUri": matching("[A-Za-z][-A-Za-z0-9+.]*://.+", 2048, "a URI, such as s3://bucket/folder"),
        "env": _ENV,
        "secretRef": record({"name": text(default="")}),
    }
)
_CONTAINER_PATCH = {
    "name": PART,
    "env": _ENV,
    "volumeMounts": CONTAINER["properties"]["volumeMounts"],
    "securityContext": partial({}, title="SecurityContext"),
}
_POD_PATCH = {
    "serviceAccountName": text(maxLength=253),
    "volumes": list_of(_POD["volumes"]["items"] | {"title": "Volume"}, "name", maxItems=128),
    "initContainers": list_of(record(_CONTAINER_PATCH, "name"), "name", maxItems=64),
    "containers": list_of(record(_CONTAINER_PATCH, "name"), "name", maxItems=64),
    "imagePullSecrets": _POD["imagePullSecrets"] | {"maxItems": 64},
    "securityContext": partial({}, title="PodSecurityContext"),
    "terminationGracePeriodSeconds": count(),
    "nodeSelector": _POD["nodeSelector"],
    "affinity": partial({}, title="Affinity"),
    "tolerations": list_of(partial({}, title="Toleration")),
    "schedulingGates": _POD["schedulingGates"],
}
_POD_TEMPLATE_PATCH = record({"metadata": _MARKS, "spec": record(_POD_PATCH)})
_JOB_PATCH = record({"metadata": _MARKS, "spec": record({"template": _POD_TEMPLATE_PATCH})})
_ENTRY_PATCHES = list_of(record({"name": PART, "template": _JOB_PATCH}, "name"), "name", maxItems=100)
_PATCH = {
    "manager": matching(_DOMAIN + r"/[-A-Za-z0-9/._~%!$&'()*+,;=:]+", 253, "a domain, a slash and a path"),
    "time": text(),
    "trainingRuntimeSpec": record(
        {"template": record({"metadata": _MARKS, "spec": record({"replicatedJobs": _ENTRY_PATCHES})})}
    ),
}
# What v2.2 removed from a TrainJob's spec. The API server would drop an undeclared field before it could be refused.
REMOVED = {
    "podTemplateOverrides": list_of(partial({})),
    "podSpecOverrides": list_of(partial({})),
    "labels": map_of(text()),
    "annotations": map_of(text()),
}
SPEC = record(
    {
        "runtimeRef": record(
            {"name": RUNTIME_NAME, "kind": text(default=CLUSTER_RUNTIME), "apiGroup": text(default=GROUP)}, "name"
        ),
        "trainer": record(
            {
                "image": text(maxLength=500),
                "command": _WORDS,
                "args": _WORDS,
                "env": _ENV,
                "numNodes": count(),
                "numProcPerNode": count(minimum=1),
                "resourcesPerNode": _RESOURCES,
            }
        ),
        "initializer": record(dict.fromkeys(INITIALIZERS, _INITIALIZER)),
        "runtimePatches": list_of(record(_PATCH, "manager"), "manager", maxItems=16),
        "suspend": flag(default=False),
        "activeDeadlineSeconds": count(minimum=1),
        "managedBy": one_of(CONTROLLER, MULTIKUEUE, default=CONTROLLER),
        **REMOVED,
    },
    "runtimeRef",
)

_TARGET = record(
    {"jobName": PART, "containerNames": list_of(PART, minItems=1, maxItems=8)}, "jobName", "containerNames"
)
_ML_POLICY = {
    "numNodes": count(fallback=1),
    # open, so that the fields that v2.2 removed are stored and can be refused
    "torch": partial({"envInjection": record({"targets": list_of(_TARGET, "jobName", maxItems=16)})}),
    "jax": record({}),
    "xgboost": record({}),
    "mpi": partial({}),
    "flux": partial({}),
}
_TOPOLOGY = record({"mode": one_of("hard", "soft", default="hard"), "highestTierAllowed": count()})
_POD_GROUP_POLICY = {
    "coscheduling": record({"scheduleTimeoutSeconds": count(default=60)}),
    "volcano": record({"networkTopology": _TOPOLOGY}),
}
RUNTIME_SPEC = record(
    {
        "mlPolicy": record(_ML_POLICY),
        "podGroupPolicy": record(_POD_GROUP_POLICY),
        "template": record({"metadata": _MARKS, "spec": jobset.SPEC}, "spec"),
    },
    "template",
)


def policy_of(runtime: Object) -> str | None:
    """Return the framework whose variables a runtime's trainer gets, if there is one."""
    return next((name for name in POLICIES if name in runtime["spec"].get("mlPolicy", ())), None)


def step_of(entry: Object) -> str | None:
    """Return the part of a TrainJob that applies to a replicated job, if one does."""
    step = labels_of(entry["template"]).get(STEP)
    return step if step in CONTAINERS else None


def entry_of(jobset_spec: Object, step: str) -> Object | None:
    """Return the replicated job that is labelled with that step."""
    return next((entry for entry in jobset_spec["replicatedJobs"] if step_of(entry) == step), None)


def pod_of(entry: Object) -> Object:
    pod: Object = entry["template"]["spec"]["template"]
    return pod


def container_of(entry: Object, name: str) -> Object | None:
    """Return a replicated job's container or init container of that name."""
    return next((container for container in containers_of(pod_of(entry)) if container["name"] == name), None)
