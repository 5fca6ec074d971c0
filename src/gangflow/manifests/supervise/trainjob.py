"""Reads a TrainJob as a `Job`, from the JobSet that it and its runtime come to."""

from collections.abc import Iterator

from gangflow.gang import replicas
from gangflow.kube.objects import INDEX, QUEUE_LABEL, Object, annotations_of, dig, labels_of, name_of
from gangflow.manifests.kinds.jobset import children
from gangflow.manifests.kinds.jobset.fields import ALPHA, PREFIX
from gangflow.manifests.kinds.trainjob import fields
from gangflow.manifests.kinds.trainjob.jobset import build
from gangflow.manifests.schema import Problem, join
from gangflow.manifests.supervise.job import NO_DEADLINE, NOT_RESUMED, USUAL_RETRIES, Job, JobRole, reference

_OF_JOBS = ("completionMode", "completions", "parallelism", "backoffLimit", "podReplacementPolicy", "template")
_OWN_RULES = "the gang's leader decides on restarts and on success. Remove this."


def read(job: Object, runtime: Object) -> Job:
    """Return the gang's view of a TrainJob and its runtime, which are valid and defaulted."""
    jobset = build(job, runtime)
    spec = jobset["spec"]
    entry = fields.entry_of(spec, fields.TRAINER) or spec["replicatedJobs"][0]
    where = f"{runtime['kind']} {name_of(runtime)}, spec"
    path = f"{where}.template.spec.replicatedJobs[{spec['replicatedJobs'].index(entry)}].template"
    role = _role(jobset, entry, fields.policy_of(runtime), f"{path}.spec.template")
    of_job = entry["template"]["spec"].get("backoffLimit", USUAL_RETRIES)
    of_entry = {key: value for key, value in labels_of(entry["template"]).items() if key != fields.STEP}
    metadata = {
        "labels": labels_of(job) | labels_of(jobset) | of_entry,
        "annotations": annotations_of(job) | annotations_of(jobset),
    }
    problems = [*_job_problems(job), *_runtime_problems(runtime, jobset, entry, where), *_entry_problems(entry, path)]
    return Job(
        roles=[role],
        hosts=[f"{children.job_name(jobset, entry['name'], 0)}-{i}.{children.subdomain(jobset)}" for i in _all(entry)],
        metadata=job["metadata"] | metadata,
        retries=(of_job + 1) * ((dig(spec, "failurePolicy", "maxRestarts") or 0) + 1) - 1,
        least=role.replicas,
        ttl=spec.get("ttlSecondsAfterFinished"),
        is_jax=fields.policy_of(runtime) == "jax",
        problems=problems,
    )


def _all(entry: Object) -> range:
    return range(entry["template"]["spec"]["completions"])


def _role(jobset: Object, entry: Object, policy: str | None, path: str) -> JobRole:
    template = fields.pod_of(entry)
    main = fields.container_of(entry, fields.NODE) or template["spec"]["containers"][0]
    for variable in main.get("env", ()):
        if policy == "xgboost" and variable["name"] == "DMLC_TRACKER_PORT":
            variable["value"] = reference(replicas.PORT)  # the tracker cannot listen on that of the attempt before
    made = children.job(jobset, entry, 0)
    marks = {key: value for key, value in labels_of(made["spec"]["template"]).items() if key.startswith(PREFIX)}
    marks |= dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), name_of(made))
    return JobRole(
        name=fields.NODE,
        path=path,
        replicas=len(_all(entry)),
        template=template,
        main=main["name"],
        variables=[{"name": "JOB_COMPLETION_INDEX", "value": reference(replicas.INDEX)}],
        ports=main.get("ports", []),
        marks=marks | {INDEX: reference(replicas.INDEX)},
        deciding=len(_all(entry)),
        is_server=False,
    )


def _job_problems(job: Object) -> Iterator[Problem]:
    if "activeDeadlineSeconds" in job["spec"]:
        yield Problem("spec.activeDeadlineSeconds", NO_DEADLINE)
    if job["spec"].get("suspend") and QUEUE_LABEL not in labels_of(job):
        yield Problem("spec.suspend", NOT_RESUMED)


def _runtime_problems(runtime: Object, jobset: Object, trainer: Object, where: str) -> Iterator[Problem]:
    if runtime["spec"].get("podGroupPolicy"):
        message = "a gang makes its own PodGroup, for the schedulerName of its pod template. Set that, and remove this."
        yield Problem(f"{where}.podGroupPolicy", message)
    for key in annotations_of(jobset):
        if key.startswith(ALPHA):
            message = "a gang has no exclusive placement. Remove this, and give --with kubernetes:same_topology=LABEL."
            yield Problem(join(f"{where}.template.metadata.annotations", key), message)
    spec = jobset["spec"]
    where = f"{where}.template.spec"
    for number, entry in enumerate(spec["replicatedJobs"]):
        if entry is not trainer:
            message = f"a gang runs only the trainer, and not '{entry['name']}'. Make that an init container."
            yield Problem(f"{where}.replicatedJobs[{number}]", message)
    if dig(spec, "failurePolicy", "rules"):
        yield Problem(f"{where}.failurePolicy.rules", _OWN_RULES)
    if spec.get("volumeClaimPolicies"):
        yield Problem(f"{where}.volumeClaimPolicies", "a gang makes no claims. Create them, and name them in volumes.")
    if trainer["replicas"] != 1:
        yield Problem(f"{where}.replicatedJobs[0].replicas", "a gang is one Job. Set this to 1.")


def _entry_problems(entry: Object, path: str) -> Iterator[Problem]:
    for name in entry["template"]["spec"]:
        if name not in _OF_JOBS:
            yield Problem(f"{path}.spec.{name}", NO_DEADLINE if name == "activeDeadlineSeconds" else _OWN_RULES)
    for key in annotations_of(entry["template"]):
        message = "the gang's Job does not get it. Move it to the pod template, or remove it."
        yield Problem(join(f"{path}.metadata.annotations", key), message)
