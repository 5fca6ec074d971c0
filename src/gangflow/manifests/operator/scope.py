"""Which jobs an operator looks after, and the permissions that this takes."""

from collections.abc import Iterator
from typing import NamedTuple

from gangflow.exception import GangflowError
from gangflow.kube import pod_groups
from gangflow.kube.actions import resource_of
from gangflow.kube.api import CONFIGMAPS, EVENTS, JOBS, PODS, Resource
from gangflow.kube.rbac import Permission
from gangflow.manifests import catalog, schema
from gangflow.manifests.kind import CustomResource, Kind
from gangflow.manifests.kinds.training import pod_group
from gangflow.manifests.kinds.training.kind import TrainingKind

NAME = "gangflow-operator"
HOME = "gangflow-system"
LABELS = {"app.kubernetes.io/name": NAME}  # of all that installs the operator
_UPDATED = ("Job", "JobSet", "HorizontalPodAutoscaler")
SHARED = ("Service", "PersistentVolumeClaim")  # a job uses these as they are, whoever owns them


class Scope(NamedTuple):
    """The kinds and the namespace that an operator serves."""

    kinds: tuple[Kind, ...]
    namespace: str  # empty for all
    is_default: bool = False  # whether there was no `--kinds`
    may_watch_pods: bool = True

    @classmethod
    def of(cls, kinds: str | None, namespace: str | None) -> "Scope":
        """Return the scope that `--kinds` and `--namespace` ask for."""
        if namespace is not None:
            for problem in schema.check(schema.PART, namespace, "--namespace"):
                raise GangflowError(str(problem))
        chosen = catalog.KINDS if kinds is None else dict.fromkeys(_kind(name.strip()) for name in kinds.split(","))
        return cls(tuple(chosen), namespace or "", is_default=kinds is None)

    @property
    def templates(self) -> list[CustomResource]:
        """The kinds of runtime, which come with TrainJob."""
        return [template for kind in self.kinds for template in kind.templates]

    @property
    def resources(self) -> list[CustomResource]:
        """All that needs a CRD of ours."""
        return [*self.kinds, *self.templates]

    @property
    def child_kinds(self) -> list[str]:
        return sorted({child for kind in self.kinds for child in kind.child_kinds})

    @property
    def runs_pods(self) -> bool:
        """Whether it does so itself. A TrainJob's JobSet may be another controller's."""
        return not {"Pod", "Job"}.isdisjoint(self.child_kinds)

    def permissions(self) -> Iterator[Permission]:
        """Yield the permissions that the operator needs, but for those on the Lease."""
        for resource in map(served_as, self.kinds):
            yield Permission(resource, ("get", "list", "watch", "delete"))
            yield Permission(resource, ("update",), "status")
        for child in self.child_kinds:
            verbs = ["get", "list", "watch", "create"]
            if child in _UPDATED:
                verbs.append("update")
            if child != "PersistentVolumeClaim":
                verbs.append("delete")
            yield Permission(resource_of(child), tuple(verbs))
        if "Job" in self.child_kinds:
            yield Permission(JOBS, ("update",), "status")  # to clear the start time of one that is resumed
        if self.templates:
            # A snapshot is read by its name. With no `list` or `watch`, others' ConfigMaps never reach the operator.
            yield Permission(CONFIGMAPS, ("get", "create"))
        yield from (Permission(served_as(it), ("get",)) for it in self.templates if it.is_namespaced)
        yield Permission(EVENTS, ("create",))

    def cluster_permissions(self) -> list[Permission]:
        """Return the permissions on what is in no namespace, which an operator for one namespace needs too."""
        return [Permission(served_as(it), ("get",)) for it in self.templates if not it.is_namespaced]

    def optional_permissions(self) -> list[Permission]:
        """Return the permissions that the operator starts without: on PodGroups, and to name a failed pod."""
        has_groups = self.templates or any(isinstance(kind, TrainingKind) for kind in self.kinds)
        groups = pod_groups.permissions(pod_group.VERBS) if has_groups else []
        to_diagnose = [Permission(PODS, ("list", "watch")), Permission(PODS, ("get",), "log")]
        return groups + to_diagnose if self.runs_pods else groups


def served_as(kind: CustomResource) -> Resource:
    return resource_of(kind.name, kind.api_version)


def full_name(kind: CustomResource) -> str:
    """Return the name of the kind's CRD."""
    return f"{kind.plural}.{served_as(kind).group}"


def _kind(name: str) -> Kind:
    """Return the kind of that name. A short name means Kubeflow's kind, where dl-operator has one of that name too."""
    for kind in catalog.KINDS:
        if any(name.lower() in (it.name.lower(), it.plural, full_name(it)) for it in (kind, *kind.templates)):
            return kind
    known = {spelling for kind in catalog.KINDS for spelling in (kind.name, full_name(kind))}
    raise GangflowError(f"--kinds: there is no kind '{name}'. {schema.suggest(name, known)}")
