"""Makes a kind out of a declaration, with the fields and the rules that all of Kubeflow's jobs share.

As in Kubeflow's operator, most of the fields' defaults are applied in memory, and are not stored.
"""

from collections.abc import Iterator, Sequence

from gangflow.kube import pod_groups
from gangflow.kube.decision import Decision
from gangflow.kube.objects import Object, dig
from gangflow.manifests import restart
from gangflow.manifests.cel import Rule
from gangflow.manifests.kind import QUEUE, Kind, Network, Path, in_use, too_many
from gangflow.manifests.kinds.training import admission, children, pod_group
from gangflow.manifests.kinds.training.controller import Pass
from gangflow.manifests.kinds.training.model import Declaration, Replica, Role, Training, as_selector
from gangflow.manifests.kinds.training.status import Conditions
from gangflow.manifests.schema import (
    Problem,
    Schema,
    count,
    flag,
    map_of,
    one_of,
    partial,
    pod_template,
    record,
    repeated,
    suggest,
    text,
    too_long,
)

OTHER_MANAGER = "kueue.x-k8s.io/multikueue"
TEMPLATE = pod_template(one_of("Always", "OnFailure", "Never"), title="PodTemplateSpec")
_SCHEDULING = {
    "minAvailable": count(),
    "queue": text(),
    "minResources": partial({}),
    "priorityClass": text(),
    "scheduleTimeoutSeconds": count(),
}
_RUN_POLICY = {
    "cleanPodPolicy": one_of("None", "Running", "All", fallback="None"),
    "backoffLimit": count(),
    "activeDeadlineSeconds": count(),
    "ttlSecondsAfterFinished": count(),
    "suspend": flag(default=False),
    "managedBy": one_of("kubeflow.org/training-operator", OTHER_MANAGER),
    "schedulingPolicy": record(_SCHEDULING),
}
_POLICY = ("spec", "runPolicy")
_LONGEST_VARIABLE = 128 << 10


def spec_of(kind: Declaration) -> Schema:
    role = {
        "replicas": count(fallback=1),
        "restartPolicy": one_of("Always", "OnFailure", "Never", "ExitCode", fallback=kind.restart_policy),
        "template": TEMPLATE,
    }
    roles = map_of(record(role, "template")) | {"maxProperties": 16}  # bounds the cost of the API server's rules
    fields = {kind.role_map: roles, "runPolicy": record(_RUN_POLICY, fallback={})}
    return record({**fields, **kind.fields}, kind.role_map, *kind.required)


class TrainingKind(Kind):
    """The kind that a `Declaration` describes."""

    api_version = "kubeflow.org/v1"
    success = "Succeeded"
    form = Training

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.name = declaration.name
        self.spec = spec_of(declaration)
        self.child_kinds = ("Service", "Pod")
        if "elasticPolicy" in declaration.fields:
            self.child_kinds += ("HorizontalPodAutoscaler",)

    def admission_rules(self) -> Iterator[Rule]:
        return admission.rules(self.declaration)

    def subresources(self) -> Object:
        if not self.declaration.is_scalable:
            return super().subresources()
        scale = {
            "specReplicasPath": f".spec.{self.declaration.role_map}.Worker.replicas",
            "statusReplicasPath": ".status.replicaStatuses.Worker.active",
            "labelSelectorPath": ".status.replicaStatuses.Worker.selector",
        }
        return super().subresources() | {"scale": scale}

    def broken_rules(self, job: Object) -> Iterator[Problem]:
        yield from restart.faults(job, "spec.runPolicy.backoffLimit")
        training = self._view(job)
        roles = list(training.written_roles())
        basic = [*repeated((role.path, role.name) for role in roles), *too_many(training.roles_path, training.total)]
        basic += [problem for role in roles for problem in self._broken_by_role(training, role)]
        problems = basic or list(self.declaration.broken_rules(training))
        if problems:
            yield from problems
            return
        goal = self.declaration.goal(training)
        if not goal.replicas:
            yield Problem(training.roles_path, f"no pod's end would end the job. Give {goal.role} a replica.")
        else:
            for name, value in self.declaration.environment(training, goal.replicas[0]).items():
                if len(str(value)) >= _LONGEST_VARIABLE:
                    message = f"{name} would pass Linux's limit of 128 KiB. Use fewer replicas, or a shorter name."
                    yield Problem(training.roles_path, message)

    def reconcile(self, job: Object, observed: Sequence[Object], decision: Decision, network: Network) -> None:
        Pass(self.form(self.declaration, job, network), observed, decision).run()

    def reject(self, decision: Decision, message: str) -> None:
        Conditions(self.name, decision).enter("Failed", message)

    def manager_path(self, job: Object) -> Path | None:
        path = (*_POLICY, "managedBy")
        return path if dig(job, *path) == OTHER_MANAGER else None

    def operator_paths(self, job: Object) -> list[Path]:
        policies = [(*_POLICY, name) for name in ("suspend", "ttlSecondsAfterFinished")]
        return in_use(job, QUEUE, *policies, ("spec", "elasticPolicy", "metrics"), self.manager_path(job))

    def cluster_paths(self, job: Object) -> list[Path]:
        return self.operator_paths(job) + in_use(job, (*_POLICY, "schedulingPolicy"))

    def scheduler_name(self, job: Object) -> str | None:
        return pod_group.scheduler_name(self._view(job))

    def children(self, job: Object) -> list[Object]:
        """With no cluster to ask, a gang scheduler is known by its usual name."""
        support = pod_groups.Support(pod_groups.named(self.scheduler_name(job)))
        training = self.form(self.declaration, job, Network(gang_support=support))
        group = pod_group.PodGroup(training, {})
        made = [group.wanted] if group.wanted else []
        made += [children.service(training, each) for each in training.replicas()]
        made += [group.admit(each, children.pod(training, each)) for each in training.replicas()]
        return made + self.declaration.other_children(training)

    def selector(self, job: Object) -> str:
        return as_selector(self._view(job).job_labels())

    def hosts(self, job: Object) -> Iterator[tuple[str, str]]:
        training = self._view(job)
        for replica in training.replicas():
            yield training.host(replica), training.pod_name(replica)

    def _view(self, job: Object) -> Training:
        return self.form(self.declaration, job, Network())

    def _broken_by_role(self, job: Training, role: Role) -> Iterator[Problem]:
        if role.name not in self.declaration.roles:
            yield Problem(role.path, f"'{role.name}' is not a role. {suggest(role.name, self.declaration.roles)}")
        last = Replica(role.name, max(role.replicas - 1, 0))
        yield from too_long("metadata.name", "the Service", job.host(last), "Shorten this name.")
        path = f"{role.path}.template.spec.containers"
        if not job.main_container(role.template):
            yield Problem(path, f"none is named '{self.declaration.container}'. Give the main one that name.")
        for number, container in enumerate(role.template["spec"]["containers"]):
            if not container.get("image"):
                yield Problem(f"{path}[{number}].image", "it is missing. Add it.")
