"""All that a command, a launcher or the operator needs to know of a kind of job.

A manifest's pods get no agent, since their images may hold no Python. A kind's controller is instead a pure function,
from the job and its children to a `Decision`. The laptop, a launcher on a cluster and the operator each carry that out,
and so follow the same rules.

To add a kind, write a `Declaration` under `kinds/` if it has roles like Kubeflow's jobs, or else a subclass of `Kind`,
and list it in `catalog.KINDS`. Its CRD and roles follow from what it declares.
"""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gangflow.kube.decision import Decision
from gangflow.kube.objects import QUEUE_LABEL, Object, dig, is_terminating, true_condition
from gangflow.kube.pod_groups import Support
from gangflow.manifests import schema
from gangflow.manifests.cel import Rule
from gangflow.manifests.schema import Problem, Schema

Path = tuple[str, ...]
MAX_REPLICAS = 20_000  # in all; each is an object that a pass has to hold
QUEUE: Path = ("metadata", "labels", QUEUE_LABEL)


class Network:
    """Where pods listen, and what places them. This class describes a cluster, and a local run has a subclass."""

    interface = ""  # for a framework that has to be told which one to use

    def __init__(self, domain: str = "", gang_support: Support | None = None) -> None:
        self.domain = domain  # what follows `svc` in a TFJob's addresses
        self.gang_support = gang_support or Support()  # for the job's `scheduler_name`

    def port(self, host: str, declared: int) -> int:
        return declared


class Column(NamedTuple):
    """A column of `kubectl get`."""

    name: str
    type: str
    path: str


AGE = Column("Age", "date", ".metadata.creationTimestamp")
STATE = Column("State", "string", ".status.conditions[-1:].type")


class CustomResource:
    """What a CRD says of a kind of object: its schema, its admission rules and its columns."""

    api_version: str
    name: str
    spec: Schema
    name_schema = schema.LABEL
    is_namespaced = True
    columns: tuple[Column, ...] = (AGE,)

    @property
    def plural(self) -> str:
        return self.name.lower() + "s"

    @functools.cached_property
    def schema(self) -> Schema:
        names = {"name": self.name_schema, "namespace": schema.PART, "generateName": schema.text()}
        metadata = schema.partial(schema.METADATA["properties"] | names, "name", title="ObjectMeta")
        fields = {"apiVersion": schema.text(), "kind": schema.text(), "metadata": metadata, "spec": self.spec}
        return schema.record(fields | {"status": schema.partial({})}, "metadata", "spec")

    def defaulted(self, job: Object) -> Object:
        return dict(schema.with_defaults(self.schema, job))

    def admission_rules(self) -> Iterator[Rule]:
        """Yield what the API server checks besides the schema."""
        return iter(())

    def subresources(self) -> Object:
        return {}


class Kind(CustomResource, ABC):
    """A kind of job: its schema, its rules and its controller. Every method is pure."""

    child_kinds: tuple[str, ...]
    success: str  # the type of the condition
    columns: tuple[Column, ...] = (STATE, AGE)
    templates: tuple[CustomResource, ...] = ()  # the kinds that its jobs are made from, which are served with it
    refusal_reason = ""  # of the Event for any child that cannot be written, if the kind has just one

    def subresources(self) -> Object:
        return {"status": {}}

    def faults(self, job: Object) -> list[Problem]:
        """Return what is wrong with a defaulted job. The methods below `decide` take only one with no faults."""
        return list(schema.check(self.schema, job)) or list(self.broken_rules(job))

    def decide(self, job: Object, observed: Iterable[Object], now: float, network: Network | None = None) -> Decision:
        """Make one pass over a job as it is stored, valid or not.

        `observed` holds its children, and what `shared` and `references` name. Other objects there do no harm.
        """
        decision = Decision(now, copy.deepcopy(job.get("status") or {}))
        if is_terminating(job) or self.manager_path(job):
            return decision
        job = self.defaulted(job)
        faults = self.faults(job) or list(self.unsupported(job))
        if faults:
            if not self.outcome(job):
                self.reject(decision, " ".join(map(str, faults[:5])))
        else:
            self.reconcile(job, list(observed), decision, network or Network())
        return decision

    def outcome(self, job: Object) -> Object | None:
        """Return the condition that has ended the job, if one has."""
        return true_condition(job, self.success, "Failed")

    def unsupported(self, job: Object) -> Iterator[Problem]:
        """Yield what is valid, but needs upstream's controller."""
        return iter(())

    def shared(self, job: Object) -> list[tuple[str, str]]:
        """Return the kinds and names of the children that are used as they are if they exist, whoever owns them."""
        return []

    def references(self, job: Object, observed: Sequence[Object]) -> Iterator[Object]:
        """Yield the kind, name and namespace of each object that this pass needs besides those that are watched.

        The caller adds each that exists to `observed` before it takes the next, which may thus depend on it.
        """
        return iter(())

    def scheduler_name(self, job: Object) -> str | None:
        """Return the scheduler that gets a PodGroup for the job, if the cluster knows it as a gang scheduler."""
        return None

    def cluster_paths(self, job: Object) -> list[Path]:
        """Return the fields in use that mean nothing on a laptop."""
        return self.operator_paths(job)

    @abstractmethod
    def broken_rules(self, job: Object) -> Iterator[Problem]:
        """Yield the faults that the schema cannot express."""

    @abstractmethod
    def reconcile(self, job: Object, observed: Sequence[Object], decision: Decision, network: Network) -> None:
        """Fill in the decision for a valid job."""

    @abstractmethod
    def reject(self, decision: Decision, message: str) -> None:
        """Fill in the decision that fails an invalid job."""

    @abstractmethod
    def manager_path(self, job: Object) -> Path | None:
        """Return the field that hands the job to another controller, if one does. The job may be invalid."""

    @abstractmethod
    def operator_paths(self, job: Object) -> list[Path]:
        """Return the fields in use that mean something only to a controller that outlives a launcher."""

    @abstractmethod
    def children(self, job: Object) -> list[Object]:
        """Return all that the first attempt makes, whatever the start order."""

    @abstractmethod
    def selector(self, job: Object) -> str:
        """Return a label selector for the job's pods and Jobs."""

    @abstractmethod
    def hosts(self, job: Object) -> Iterator[tuple[str, str]]:
        """Yield each host name that is promised, without a namespace, and the `hostname` of the pod behind it."""


def in_use(job: Object, *paths: Path | None) -> list[Path]:
    """Return those of the paths that the job sets."""
    return [path for path in paths if path and dig(job, *path)]


def too_many(path: str, replicas: int) -> Iterator[Problem]:
    if replicas > MAX_REPLICAS:
        yield Problem(path, f"the replicas add up to {replicas}, and the limit is {MAX_REPLICAS}.")
