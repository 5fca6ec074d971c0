"""The TrainJob kind, and the CRDs of its runtimes."""

from collections.abc import Iterator, Sequence

from gangflow.kube.decision import Decision
from gangflow.kube.objects import Object, dig, name_of
from gangflow.manifests.cel import Rule
from gangflow.manifests.kind import QUEUE, CustomResource, Kind, Network, Path, in_use
from gangflow.manifests.kinds.jobset.fields import PREFIX
from gangflow.manifests.kinds.trainjob import admission, controller, fields, rules, runtimes, status
from gangflow.manifests.schema import Problem


class _Runtime(CustomResource):
    api_version = fields.API_VERSION
    spec = fields.RUNTIME_SPEC
    name_schema = fields.SPEC["properties"]["runtimeRef"]["properties"]["name"]

    def __init__(self, kind: runtimes.RuntimeKind) -> None:
        self.name = kind.name
        self.is_namespaced = kind.is_namespaced

    def admission_rules(self) -> Iterator[Rule]:
        return admission.of_runtime()


class TrainJob(Kind):
    """Kubeflow Trainer's TrainJob, but for the MPI and Flux policies and the progress endpoint."""

    api_version = fields.API_VERSION
    name = fields.TRAINJOB
    spec = fields.SPEC
    success = "Complete"
    child_kinds: tuple[str, ...] = ("JobSet",)
    templates = tuple(map(_Runtime, runtimes.KINDS.values()))
    refusal_reason = "TrainJobResourcesCreationFailed"

    def admission_rules(self) -> Iterator[Rule]:
        return admission.of_job()

    def faults(self, job: Object) -> list[Problem]:
        return rules.job_faults(self.schema, job)

    def broken_rules(self, job: Object) -> Iterator[Problem]:
        return rules.broken_rules(job)

    def references(self, job: Object, observed: Sequence[Object]) -> Iterator[Object]:
        return controller.references(job, observed)

    def reconcile(self, job: Object, observed: Sequence[Object], decision: Decision, network: Network) -> None:
        controller.reconcile(job, observed, decision)

    def reject(self, decision: Decision, message: str) -> None:
        is_unknown_runtime = message.startswith(("spec.runtimeRef.apiGroup:", "spec.runtimeRef.kind:"))
        status.fail(decision, "TrainingRuntimeNotSupported" if is_unknown_runtime else status.INVALID, message)

    def manager_path(self, job: Object) -> Path | None:
        path = ("spec", "managedBy")
        return path if dig(job, *path) == fields.MULTIKUEUE else None

    def operator_paths(self, job: Object) -> list[Path]:
        return in_use(job, QUEUE, ("spec", "suspend"), self.manager_path(job))

    def children(self, job: Object) -> list[Object]:
        """None follow from the job alone: `jobset.build` needs its runtime too."""
        return []

    def selector(self, job: Object) -> str:
        return f"{PREFIX}jobset-name={name_of(job)}"

    def hosts(self, job: Object) -> Iterator[tuple[str, str]]:
        """A TrainJob promises none itself. Its JobSet does."""
        return iter(())
