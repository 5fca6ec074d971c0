"""The annotation that makes one pod's failure restart all pods of a job, and what it means for a TrainJob's JobSet.

In either kind the pods get `restartPolicy: Never`. A container that restarted in place would meet its old peers.
"""

from collections.abc import Iterator

from gangflow.kube.objects import Object, annotations_of, labels_of
from gangflow.manifests.schema import Problem, join

ANNOTATION = "gangflow/restart"
LIMIT = "gangflow/max-restarts"  # a TrainJob's annotation
ATTEMPT = "gangflow/restart-attempt"  # a label of a training job's pods: the restarts before it was made
_DEFAULT_LIMIT = 6  # as a Job's `backoffLimit`
_ANNOTATIONS = "metadata.annotations"
_OF_ONE_POD = ("Ignore", "FailIndex")  # actions of a `podFailurePolicy` that leave the other pods running
_FOR_ALL = {"RestartJob": "RestartJobSet", "RestartJobAndIgnoreMaxRestarts": "RestartJobSetAndIgnoreMaxRestarts"}


def is_gang(job: Object) -> bool:
    return annotations_of(job).get(ANNOTATION) == "gang"


def attempt_of(pod: Object) -> int | None:
    """Return the attempt of a training job's pod, if it was made under the annotation."""
    value = labels_of(pod).get(ATTEMPT, "")
    return int(value) if value.isdecimal() else None


def attempt_id(job_uid: str, attempt: int) -> str:
    """Return what stands for all pods of one attempt among a `Setback`'s suspects: a lost pod's uid is unknown."""
    return f"{job_uid}/{attempt}"


def faults(job: Object, limit_field: str | None = None) -> Iterator[Problem]:
    """Yield what is wrong with the annotations. `limit_field` is where the kind has its own limit, if it has one."""
    given = annotations_of(job)
    if ANNOTATION in given and not is_gang(job):
        message = f"it is {given[ANNOTATION][:40]!r}, and the only value is 'gang'. Correct it, or remove it."
        yield Problem(join(_ANNOTATIONS, ANNOTATION), message)
    if LIMIT not in given:
        return
    path = join(_ANNOTATIONS, LIMIT)
    if limit_field:
        yield Problem(path, f"only a TrainJob takes it. Use {limit_field}.")
    elif not (given[LIMIT].isdecimal() and len(given[LIMIT]) <= 9):
        yield Problem(path, f"it is {given[LIMIT][:40]!r}. Give a whole number from 0 to 999999999, in quotes.")
    elif ANNOTATION not in given:
        yield Problem(path, f"it needs the annotation {ANNOTATION}: gang. Add that, or remove this.")


def faults_of_jobset(jobset: Object) -> Iterator[Problem]:
    for name in (ANNOTATION, LIMIT):
        if name in annotations_of(jobset):
            message = (
                "only a training job or a TrainJob takes it. To restart all pods of a JobSet, set "
                "failurePolicy.maxRestarts, and give its Jobs backoffLimit: 0 and restartPolicy: Never."
            )
            yield Problem(join(_ANNOTATIONS, name), message)


def apply(trainjob: Object, spec: Object) -> None:
    """Make the JobSet's spec restart as a gang, if its TrainJob asks for that.

    The first failed pod then fails its Job, and so the JobSet's own rules count the restart, whoever controls it.
    """
    if not is_gang(trainjob):
        return
    policy = spec.setdefault("failurePolicy", {})
    policy["restartStrategy"] = "BlockingRecreate"
    policy["maxRestarts"] = int(annotations_of(trainjob).get(LIMIT) or policy.get("maxRestarts") or _DEFAULT_LIMIT)
    for rule in policy.get("rules", ()):
        rule["action"] = _FOR_ALL.get(rule["action"], rule["action"])
    for entry in spec["replicatedJobs"]:
        _fail_with_first_pod(entry["template"]["spec"])


def _fail_with_first_pod(job: Object) -> None:
    job["backoffLimit"] = 0
    job["template"]["spec"]["restartPolicy"] = "Never"
    for key in ("backoffLimitPerIndex", "maxFailedIndexes", "podReplacementPolicy"):
        job.pop(key, None)
    rules = [rule for rule in job.pop("podFailurePolicy", {}).get("rules", ()) if rule["action"] not in _OF_ONE_POD]
    if rules:
        job["podFailurePolicy"] = {"rules": rules}
