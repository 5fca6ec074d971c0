"""dl-operator's MXJob and TFJob: Kubeflow's rules, with a list of roles for a spec and with other names."""

import dataclasses
from collections.abc import Iterator

from gangflow.kube.objects import Object
from gangflow.manifests.cel import NAME_LENGTH, Rule, last_index_digits, name_too_long
from gangflow.manifests.kinds import mxnet, tensorflow
from gangflow.manifests.kinds.training import kind
from gangflow.manifests.kinds.training.kind import TrainingKind
from gangflow.manifests.kinds.training.model import Declaration, Replica, Role, Training
from gangflow.manifests.schema import Problem, count, list_of, record, text

_ROLE = {"replicas": count(), "replicaType": text(), "template": kind.TEMPLATE}
_TFJOB = dataclasses.replace(
    tensorflow.TFJOB,
    roles=("PS", "Worker"),
    environment=lambda job, me: tensorflow.config(job, me, in_cloud=False),
)


class _Listed(Training):
    """A training job in dl-operator's form, whose spec is a list of roles."""

    roles_path = "spec"
    port_name = "dlport0"

    @property
    def spec(self) -> Object:
        return {"runPolicy": {"cleanPodPolicy": "Running"}}

    def written_roles(self) -> Iterator[Role]:
        for number, role in enumerate(self.object["spec"]):
            name = self.kind.spelt(role["replicaType"])
            template = role["template"]
            policy = template["spec"].get("restartPolicy", "Never")
            yield Role(name, f"spec[{number}]", role["replicas"], policy, template)

    def pod_name(self, replica: Replica) -> str:
        return f"{replica.role.lower()}-{self.name}-{replica.number}"

    def host(self, replica: Replica) -> str:
        return f"{self.pod_name(replica)}-service"

    def full_host(self, replica: Replica) -> str:
        return self.host(replica)

    def declared_port(self, role: str) -> int:
        return self.kind.port

    def main_container(self, pod: Object) -> Object | None:
        containers: list[Object] = pod["spec"]["containers"]
        return containers[0]

    def job_labels(self) -> dict[str, str]:
        return {"job_name": self.name}

    def pod_labels(self, replica: Replica) -> dict[str, str]:
        return self.job_labels() | self.service_selector(replica)

    def service_selector(self, replica: Replica) -> dict[str, str]:
        return {"pod_name": self.pod_name(replica)}

    def service_labels(self, replica: Replica) -> dict[str, str]:
        return self.job_labels() | {"service_name": self.host(replica)}

    def service_ports(self, role: str) -> list[Object]:
        return [{"name": self.port_name, "containerPort": self.kind.port}]


class _ListedKind(TrainingKind):
    api_version = "mpba.fbk.eu/v1"
    form = _Listed

    def __init__(self, declaration: Declaration) -> None:
        super().__init__(dataclasses.replace(declaration, wires_sidecars=False))
        self.spec = list_of(record(_ROLE, *_ROLE), minItems=1)

    def admission_rules(self) -> Iterator[Rule]:
        service = f"{NAME_LENGTH} + size(role.replicaType) + {last_index_digits('role.replicas')} + {len('---service')}"
        yield Rule("", f"self.spec.all(role, {service} <= 63)", name_too_long("a Service's name", "metadata.name"))


def _one_scheduler(job: Training) -> Iterator[Problem]:
    if job.count("Scheduler") != 1:
        yield Problem("spec", "an MXJob needs one entry with replicaType: SCHEDULER and replicas: 1.")


_MXJOB = dataclasses.replace(
    mxnet.MXJOB,
    roles=("Scheduler", "Server", "Worker"),
    port=9000,
    environment=lambda job, me: mxnet.dmlc(job, me) | {"PS_VERBOSE": 2},
    broken_rules=_one_scheduler,
)
KINDS = (_ListedKind(_MXJOB), _ListedKind(_TFJOB))
