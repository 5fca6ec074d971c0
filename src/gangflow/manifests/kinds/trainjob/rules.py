"""What makes a TrainJob, a runtime, or the two together invalid. Each function takes defaulted objects.

Upstream leaves most of this to webhooks. Here `gangflow check`, a launcher and the operator apply it.
"""

from collections.abc import Iterator

from gangflow.kube.objects import Object, annotations_of, containers_of, dig, labels_of, name_of
from gangflow.manifests import restart, schema
from gangflow.manifests.kinds.trainjob import fields, jobset
from gangflow.manifests.kinds.trainjob.fields import NODE, container_of, pod_of, step_of
from gangflow.manifests.schema import Problem, Schema, join, suggest

_GONE = "Kubeflow Trainer v2.2 removed this field."
_PATCHES = "spec.runtimePatches"
_POLICY = ("spec", "mlPolicy")
_USE_ANOTHER = "Use the policy torch, jax or xgboost, or run this job under Kubeflow's own controller."
REFUSED_IN_JOB: dict[tuple[str, ...], str] = {
    ("spec", "podTemplateOverrides"): f"{_GONE} Use {_PATCHES}.",
    ("spec", "podSpecOverrides"): f"Kubeflow Trainer v2.1 removed this field. Use {_PATCHES}.",
    ("spec", "labels"): f"{_GONE} Use trainingRuntimeSpec.template.metadata.labels in {_PATCHES}.",
    ("spec", "annotations"): f"{_GONE} Use trainingRuntimeSpec.template.metadata.annotations in {_PATCHES}.",
}
REFUSED_IN_RUNTIME: dict[tuple[str, ...], str] = {
    (*_POLICY, "torch", "numProcPerNode"): f"{_GONE} Set spec.trainer.numProcPerNode in the TrainJob.",
    (*_POLICY, "torch", "elasticPolicy"): f"{_GONE} Nothing replaced it: use a PyTorchJob for an elastic job.",
    (*_POLICY, "mpi"): f"gangflow does not support the MPI policy. {_USE_ANOTHER}",
    (*_POLICY, "flux"): f"gangflow does not support the Flux policy. {_USE_ANOTHER}",
}
_TUNE = (
    "gangflow does not support `tune run`, whose recipe Kubeflow's controller chooses. Add the recipe to the command."
)
_ENTRIES = "spec.template.spec.replicatedJobs"
_VOLUME = "initializer"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def job_faults(whole: Schema, job: Object) -> list[Problem]:
    """Return what is wrong with a TrainJob whatever its runtime. `whole` is the schema of the whole object."""
    refused = list(_refused(job, REFUSED_IN_JOB))
    if dig(job, "spec", "trainer", "numProcPerNode") in ("auto", "cpu", "gpu"):
        message = "since Kubeflow Trainer v2.2 this is a number. Remove it to get a process for each GPU, or else CPU."
        refused.append(Problem("spec.trainer.numProcPerNode", message))
    return _with_schema_faults(refused, whole, job) or list(broken_rules(job))


def runtime_faults(whole: Schema, runtime: Object) -> list[Problem]:
    """Return what is wrong with a runtime. `whole` is the schema of the whole object."""
    refused = list(_refused(runtime, REFUSED_IN_RUNTIME))
    return _with_schema_faults(refused, whole, runtime) or list(_broken_runtime_rules(runtime))


def broken_rules(job: Object) -> Iterator[Problem]:
    """Yield the faults of a TrainJob that fits its schema."""
    yield from restart.faults(job)
    spec = job["spec"]
    if spec["runtimeRef"]["apiGroup"] != fields.GROUP:
        yield Problem("spec.runtimeRef.apiGroup", f"it must be {fields.GROUP}.")
    kinds = (fields.CLUSTER_RUNTIME, fields.RUNTIME)
    yield from schema.check(schema.one_of(*kinds), spec["runtimeRef"]["kind"], "spec.runtimeRef.kind")
    if dig(spec, "trainer", "command") == ["tune", "run"]:
        yield Problem("spec.trainer.command", _TUNE)
    for path, entry in _patched_entries(job):
        for where, container in _patched_containers(path, entry):
            if container.get("env") and container["name"] in fields.CONTAINERS.values():
                message = "a patch cannot set this container's variables. Use spec.trainer.env or spec.initializer."
                yield Problem(f"{where}.env", message)


def mismatches(job: Object, runtime: Object) -> list[Problem]:
    """Return why a valid TrainJob cannot run with this valid runtime. The paths are the job's."""
    found = [
        *_trainer_mismatches(job, runtime),
        *_initializer_mismatches(job, runtime),
        *_patch_mismatches(job, runtime),
    ]
    return found or list(_jobset_faults(jobset.build(job, runtime), runtime))


def _refused(item: Object, messages: dict[tuple[str, ...], str]) -> Iterator[Problem]:
    return (Problem(".".join(path), message) for path, message in messages.items() if dig(item, *path) is not None)


def _with_schema_faults(refused: list[Problem], whole: Schema, item: Object) -> list[Problem]:
    said = {problem.path for problem in refused}
    return refused + [problem for problem in schema.check(whole, item) if problem.path not in said]


def _broken_runtime_rules(runtime: Object) -> Iterator[Problem]:
    spec = runtime["spec"]
    policies = [name for name in fields.POLICIES if name in spec.get("mlPolicy", ())]
    for field, chosen in (("mlPolicy", policies), ("podGroupPolicy", list(spec.get("podGroupPolicy", ())))):
        if len(chosen) > 1:
            yield Problem(f"spec.{field}", f"it has {' and '.join(chosen)}. Keep one.")
    for key in dig(spec, "mlPolicy", "torch") or ():
        if key != "envInjection":
            yield Problem(join("spec.mlPolicy.torch", key), f"there is no such field. {suggest(key, ['envInjection'])}")
    entries = spec["template"]["spec"]["replicatedJobs"]
    if not entries:
        yield Problem(_ENTRIES, "it is empty. Add an entry.")
    labelled = [(f"{_ENTRIES}[{number}]", entry) for number, entry in enumerate(entries) if step_of(entry)]
    label = join("template.metadata.labels", fields.STEP)
    yield from schema.repeated((f"{path}.{label}", step_of(entry) or "") for path, entry in labelled)
    if labels_of(runtime).get(f"{fields.GROUP}/webhook-validation") != "disabled":
        for path, entry in labelled:
            yield from _step_faults(path, entry)
    yield from _injection_faults(runtime)
    for problem in jobset.KIND.broken_rules(_sized(runtime)):
        yield problem._replace(path=f"spec.template.{problem.path}")


def _sized(runtime: Object) -> Object:
    """Return the runtime's JobSet for a job that has the shortest name and changes nothing."""
    bare = runtime | {"spec": runtime["spec"] | {"mlPolicy": {"numNodes": 1}}}
    made = jobset.build({"metadata": {"name": "a"}, "spec": {}}, bare)
    made["spec"].pop("coordinator", None)  # whether its pod exists depends on the job's numNodes
    return made


def _step_faults(path: str, entry: Object) -> Iterator[Problem]:
    step = step_of(entry) or ""
    name = fields.CONTAINERS[step]
    if entry["replicas"] != 1:
        yield Problem(f"{path}.replicas", f"it must be 1 for the step '{step}'. A trainer's size is numNodes.")
    if not any(container["name"] == name for container in pod_of(entry)["spec"]["containers"]):
        where = f"{path}.template.spec.template.spec.containers"
        yield Problem(where, f"none is named '{name}', which the step '{step}' needs. Give the main one that name.")


def _injection_faults(runtime: Object) -> Iterator[Problem]:
    entries = _entries(runtime)
    for number, target in enumerate(dig(runtime, *_POLICY, "torch", "envInjection", "targets") or ()):
        path = f"spec.mlPolicy.torch.envInjection.targets[{number}]"
        entry = entries.get(target["jobName"])
        if not entry:
            yield _no_entry(f"{path}.jobName", target["jobName"], entries)
            continue
        for index, name in enumerate(target["containerNames"]):
            if name == NODE:
                yield Problem(f"{path}.containerNames[{index}]", f"'{NODE}' always gets the variables. Remove it.")
            elif not container_of(entry, name):
                names = [container["name"] for container in containers_of(pod_of(entry))]
                message = f"'{entry['name']}' has no container '{name}'. {suggest(name, names)}"
                yield Problem(f"{path}.containerNames[{index}]", message)


def _trainer_mismatches(job: Object, runtime: Object) -> Iterator[Problem]:
    trainer = job["spec"].get("trainer", {})
    entry = fields.entry_of(runtime["spec"]["template"]["spec"], fields.TRAINER)
    container = container_of(entry, NODE) if entry else None
    if trainer and not container:
        message = f"{_title(runtime)} has no replicated job with the label {fields.STEP}: trainer and a container node."
        yield Problem("spec.trainer", f"{message} Add one, or use another runtime.")
    policy = fields.policy_of(runtime)
    reserved = jobset.VARIABLES[policy] if policy and policy != "jax" else ()
    for number, variable in enumerate(trainer.get("env", ())):
        if variable["name"] in reserved:
            message = f"the runtime's {policy} policy sets {variable['name']}. Remove it."
            yield Problem(f"spec.trainer.env[{number}].name", message)


def _initializer_mismatches(job: Object, runtime: Object) -> Iterator[Problem]:
    for key in job["spec"].get("initializer", ()):
        step = fields.INITIALIZERS[key]
        entry = _entries(runtime).get(step)
        container = container_of(entry, step) if entry and step_of(entry) == step else None
        if not container:
            message = f"{_title(runtime)} has no replicated job '{step}' with that step's label and container."
            yield Problem(f"spec.initializer.{key}", f"{message} Add one, or use another runtime.")
        elif not any(mount["name"] == _VOLUME for mount in container.get("volumeMounts", ())):
            message = f"the container '{step}' of {_title(runtime)} mounts no volume '{_VOLUME}' to download into."
            yield Problem(f"spec.initializer.{key}", f"{message} Mount one there and in the trainer.")


def _patch_mismatches(job: Object, runtime: Object) -> Iterator[Problem]:
    entries = _entries(runtime)
    for path, patch in _patched_entries(job):
        entry = entries.get(patch["name"])
        if not entry:
            yield _no_entry(f"{path}.name", patch["name"], entries)
            continue
        for where, container in _patched_containers(path, patch):
            part = where.rpartition(".")[2].partition("[")[0]
            names = [each["name"] for each in pod_of(entry)["spec"].get(part, ())]
            if container["name"] not in names:
                message = f"'{entry['name']}' has no '{container['name']}' among its {part}."
                yield Problem(
                    f"{where}.name", f"{message} {suggest(container['name'], names) if names else ''}".strip()
                )


def _jobset_faults(made: Object, runtime: Object) -> Iterator[Problem]:
    """Yield what only the JobSet shows, such as a pod's name that is too long."""
    for problem in jobset.KIND.faults(made):
        if "the limit is 63" in problem.message:
            yield Problem("metadata.name", f"{problem.message.partition('. ')[0]}. Shorten the TrainJob's name.")
        else:
            yield Problem("spec", f"its JobSet would be invalid at {problem}")
    for entry in made["spec"]["replicatedJobs"]:
        if step_of(entry) == fields.TRAINER and not dig(container_of(entry, NODE), "image"):
            yield Problem("spec.trainer.image", f"it is missing, and {_title(runtime)} names no image. Add it.")
    if "volcano" in runtime["spec"].get("podGroupPolicy", ()) and annotations_of(made).get(_VOLCANO_QUEUE) == "":
        yield Problem("spec", f"its JobSet's annotation {_VOLCANO_QUEUE} would be empty. Name a queue, or remove it.")


def _patched_entries(job: Object) -> Iterator[tuple[str, Object]]:
    for number, patch in enumerate(job["spec"].get("runtimePatches", ())):
        for index, entry in enumerate(dig(patch, "trainingRuntimeSpec", "template", "spec", "replicatedJobs") or ()):
            yield f"{_PATCHES}[{number}].trainingRuntimeSpec.template.spec.replicatedJobs[{index}]", entry


def _patched_containers(path: str, entry: Object) -> Iterator[tuple[str, Object]]:
    for part in ("initContainers", "containers"):
        for index, container in enumerate(dig(entry, "template", "spec", "template", "spec", part) or ()):
            yield f"{path}.template.spec.template.spec.{part}[{index}]", container


def _entries(runtime: Object) -> dict[str, Object]:
    return {entry["name"]: entry for entry in runtime["spec"]["template"]["spec"]["replicatedJobs"]}


def _no_entry(path: str, name: str, entries: dict[str, Object]) -> Problem:
    return Problem(path, f"the runtime has no replicated job '{name}'. {suggest(name, entries)}")


def _title(runtime: Object) -> str:
    return f"the runtime {name_of(runtime)}"
