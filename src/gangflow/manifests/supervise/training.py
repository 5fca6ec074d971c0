"""Reads a PyTorchJob, a TFJob, a JAXJob, an XGBoostJob or an MXJob as a `Job`.

The variables and the rule for success come from the kind's own declaration, so they cannot drift from the operator's.
"""

from collections.abc import Iterator

from gangflow.gang import replicas
from gangflow.kube.objects import QUEUE_LABEL, Object, labels_of
from gangflow.manifests import restart
from gangflow.manifests.kind import Network
from gangflow.manifests.kinds.training.kind import TrainingKind
from gangflow.manifests.kinds.training.model import PREFIX, Replica, Training
from gangflow.manifests.schema import Problem
from gangflow.manifests.supervise.job import NO_DEADLINE, NOT_RESUMED, USUAL_RETRIES, Job, JobRole, reference

_ANY = 918_273_645  # a replica's number that no other value holds, to find where the kind puts it
_FIRST = ("Chief", "Master", "Scheduler", "Worker", "Tuner")  # in the order of ranks; the others serve, or evaluate
_SCHEDULING = {
    "minAvailable": "a gang starts whole. Remove this.",
    "queue": "a gang's PodGroup names no queue. Remove this, or use Kueue's label.",
    "minResources": "a gang's PodGroup asks for what its pods do. Remove this.",
    "priorityClass": "set priorityClassName in the pod templates instead.",
    "scheduleTimeoutSeconds": "give --with kubernetes:start_timeout=SECONDS instead.",
}


def read(kind: TrainingKind, written: Object) -> Job:
    """Return the gang's view of a valid, defaulted job."""
    job = kind.form(kind.declaration, written, Network())
    names = [name for name in dict.fromkeys([*_FIRST, *job.kind.roles]) if job.count(name)]
    elastic = job.spec.get("elasticPolicy")
    least = job.total
    if elastic and names == ["Worker"]:
        least = min(elastic.get("minReplicas") or elastic.get("maxReplicas") or least, least)
    return Job(
        roles=[_role(job, name) for name in names],
        hosts=[job.host(each) for each in job.replicas(*names)],
        metadata=written["metadata"],
        retries=_retries(job),
        least=least,
        ttl=job.spec["runPolicy"].get("ttlSecondsAfterFinished"),
        is_jax=job.kind.name == "JAXJob",
        problems=list(_problems(job)),
    )


def _role(job: Training, name: str) -> JobRole:
    role = job.roles[name]
    main = job.main_container(role.template)
    assert main
    # Under a chief with parameter servers, TensorFlow's workers are servers too.
    serves_chief = name == "Worker" and job.count("PS") > 0 and job.first_of("Chief", "Master", "Worker") != name
    deciding = sum(each.role == name for each in job.kind.goal(job).replicas)
    is_evaluator = name == "Evaluator"  # which may still have the last checkpoint before it, or may never end
    is_left_running = job.spec["runPolicy"].get("cleanPodPolicy", "None") == "None"
    marks = job.job_labels() | {PREFIX + "replica-type": name.lower()}
    return JobRole(
        name=name.lower(),
        path=f"{role.path}.template",
        replicas=role.replicas,
        template=role.template,
        main=main["name"],
        variables=[{"name": key, "value": value} for key, value in _variables(job, name).items()],
        ports=list({(it["containerPort"], it.get("protocol", "TCP")): it for it in job.service_ports(name)}.values()),
        marks=marks | {PREFIX + "replica-index": reference(replicas.INDEX)},
        deciding=deciding,
        is_server=not deciding and not is_evaluator and (name not in _FIRST or serves_chief),
        finishing=None if is_left_running and not is_evaluator else replicas.FINISHING_SECONDS,
        restart_policy=_restart_policy(job, name),
    )


def _variables(job: Training, role: str) -> dict[str, str]:
    variables = {}
    for name, value in job.kind.environment(job, Replica(role, _ANY)).items():
        text = str(value).replace(str(_ANY), reference(replicas.INDEX))
        variables[name] = text.replace(str(_ANY + 1), reference(replicas.RANK))  # a worker's, after its master
    if job.kind.name == "XGBoostJob":  # whose tracker cannot listen on the port of the attempt before
        variables["MASTER_PORT"] = reference(replicas.PORT)
    if "elasticPolicy" in job.spec:
        # The leader resizes and restarts the gang, with its folders restored. torchrun must do neither by itself.
        variables["PET_NNODES"] = "{0}:{0}".format(reference(replicas.COUNT))
        variables["PET_MAX_RESTARTS"] = "0"
        variables["PET_LOCAL_ADDR"] = reference("GANGFLOW_POD_IP")  # a new pod's name may not resolve yet
    return variables


def _restart_policy(job: Training, role: str) -> str:
    """Return a role's policy, unless the annotation or torchrun would restart it after any failure."""
    if restart.is_gang(job.object) or job.spec.get("elasticPolicy", {}).get("maxRestarts"):
        return "OnFailure"
    return job.roles[role].restart_policy


def _retries(job: Training) -> int:
    policies = {role.restart_policy for role in job.roles.values() if role.replicas}
    limit = job.spec["runPolicy"].get("backoffLimit", USUAL_RETRIES + 1)
    # The operator fails the job at the restart that reaches the limit.
    of_pods = limit - 1 if policies != {"Never"} or restart.is_gang(job.object) else 0
    return int(max(of_pods, job.spec.get("elasticPolicy", {}).get("maxRestarts", 0), 0))


def _problems(job: Training) -> Iterator[Problem]:
    policy = job.spec["runPolicy"]
    if "activeDeadlineSeconds" in policy:
        yield Problem("spec.runPolicy.activeDeadlineSeconds", NO_DEADLINE)
    if policy.get("suspend") and QUEUE_LABEL not in labels_of(job.object):
        yield Problem("spec.runPolicy.suspend", NOT_RESUMED)
    for name, value in policy.get("schedulingPolicy", {}).items():
        if (name, value) != ("minAvailable", job.total):
            yield Problem(f"spec.runPolicy.schedulingPolicy.{name}", _SCHEDULING[name])
    if job.spec.get("enableDynamicWorker"):
        yield Problem("spec.enableDynamicWorker", "a gang restarts whole when a worker fails. Remove this.")
    elastic = job.spec.get("elasticPolicy", {})
    if elastic.get("metrics"):
        yield Problem("spec.elasticPolicy.metrics", "no autoscaler can resize a gang. Remove this.")
    message = "a rendezvous outside the gang would outlive each attempt. Remove this, to use c10d on the first worker."
    if elastic.get("rdzvBackend", "c10d") != "c10d":
        yield Problem("spec.elasticPolicy.rdzvBackend", message)
    if "rdzvHost" in elastic and elastic["rdzvHost"] not in map(job.host, job.replicas()):
        yield Problem("spec.elasticPolicy.rdzvHost", message)
