"""The schedulers that place all pods of a gang or none, and the PodGroup by which each learns of a gang.

Volcano, the coscheduling plug-in and KAI each have a PodGroup in an API group of their own, and a pod joins one by a
label or an annotation. Volcano and KAI are known by the pods' `schedulerName`. The plug-in runs inside a scheduler of
any name, so it is assumed for every other name where its API is served. If that is wrong, nothing reads the group.

`minResources` is set only on request. A group is placed whole without it.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gangflow.kube import rbac
from gangflow.kube.api import Api, Resource
from gangflow.kube.objects import Object, annotations_of, dig, labels_of, mark

KIND = "PodGroup"
DEFAULT_SCHEDULER = "default-scheduler"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"  # an annotation
_KAI_QUEUE = "kai.scheduler/queue"  # a label
_KAI_TOPOLOGY = {  # the fields of a constraint, and the annotations that fill them
    "topology": "kai.scheduler/topology",
    "requiredTopologyLevel": "kai.scheduler/topology-required-placement",
    "preferredTopologyLevel": "kai.scheduler/topology-preferred-placement",
}


class Policy(NamedTuple):
    """What a gang asks of its scheduler. Each scheduler takes the fields that its PodGroup has."""

    members: int
    queue: str | None = None
    priority_class: str | None = None
    resources: Mapping[str, object] | None = None
    timeout: int | None = None  # seconds


class Scheduler:
    """One gang scheduler's API."""

    title: str
    usual_names: tuple[str, ...]  # a `schedulerName` that contains one of these means this scheduler
    resource: Resource
    member_key: tuple[str, str]  # the part of a pod's metadata that names its group, and the key there
    prefix: str  # of the labels and annotations that it reads from a group
    needs_its_api = True  # whether it cannot run on a cluster that lacks its PodGroup

    def group_of(self, pod: Object) -> str | None:
        """Return the name of the group that a pod or a pod template has joined."""
        name: str | None = dig(pod, "metadata", *self.member_key)
        return name

    def join(self, pod: Object, group: Object) -> None:
        """Make a pod or a pod template a member of the group."""
        part, key = self.member_key
        metadata = pod.setdefault("metadata", {})
        metadata[part] = (metadata.get(part) or {}) | {key: group["metadata"]["name"]}

    def group(self, metadata: Object, policy: Policy, sources: Iterable[Object]) -> Object:
        """Return a PodGroup. `sources` are the gang's job and pod templates, the one that counts most first.

        What they say to this scheduler is passed on, as it would be to a group that the scheduler made by itself.
        """
        said: Object = {}
        for source in reversed(list(sources)):
            mark(said, labels_of(source), annotations_of(source))
            said["priority_class"] = dig(source, "spec", "priorityClassName") or said.get("priority_class")
        group = {"apiVersion": f"{self.resource.group}/{self.resource.version}", "kind": KIND}
        made: Object = group | {"metadata": dict(metadata)}
        mark(made, self._own(labels_of(said)), self._own(annotations_of(said)))
        policy = policy._replace(priority_class=policy.priority_class or self._priority_class(said))
        spec = {"minMember": max(policy.members, 1), **self._spec(policy, said)}
        made["spec"] = {key: value for key, value in spec.items() if value}
        return made

    def annotate(self, root: Object, jobs: list[Object], optional: int = 0) -> bool:
        """Ask the scheduler to group these Jobs' pods by itself. Return whether one group will have them all.

        The group can start without `optional` of its pods.
        """
        return False

    def _spec(self, policy: Policy, said: Object) -> Object:
        raise NotImplementedError

    def _priority_class(self, said: Object) -> str | None:
        return said.get("priority_class")

    def _own(self, marks: dict[str, str]) -> dict[str, str]:
        return {key: value for key, value in marks.items() if key.startswith(self.prefix)}


class _Volcano(Scheduler):
    title = "Volcano"
    usual_names = ("volcano",)
    resource = Resource("scheduling.volcano.sh", "v1beta1", "podgroups")
    member_key = ("annotations", "scheduling.k8s.io/group-name")
    prefix = "volcano.sh/"

    def annotate(self, root: Object, jobs: list[Object], optional: int = 0) -> bool:
        for job in jobs:  # it looks no further up than a pod's own Job
            mark(job, {}, {"scheduling.volcano.sh/group-min-member": str(job["spec"]["parallelism"] - optional)})
        return len(jobs) == 1

    def _spec(self, policy: Policy, said: Object) -> Object:
        return {
            "queue": policy.queue or annotations_of(said).get(_VOLCANO_QUEUE),
            "priorityClassName": policy.priority_class,
            "minResources": _quantities(policy),
        }


class _Coscheduling(Scheduler):
    title = "the coscheduling plug-in"
    usual_names = ("scheduler-plugins", "coscheduling")
    resource = Resource("scheduling.x-k8s.io", "v1alpha1", "podgroups")
    member_key = ("labels", "scheduling.x-k8s.io/pod-group")
    prefix = "scheduling.x-k8s.io/"
    needs_its_api = False

    def _spec(self, policy: Policy, said: Object) -> Object:
        return {"minResources": _quantities(policy), "scheduleTimeoutSeconds": policy.timeout}


class _Kai(Scheduler):
    title = "KAI"
    usual_names = ("kai-scheduler",)
    resource = Resource("scheduling.run.ai", "v2alpha2", "podgroups")
    member_key = ("annotations", "pod-group-name")
    prefix = "kai.scheduler/"

    def join(self, pod: Object, group: Object) -> None:
        """Before 0.15, KAI moves the pod to a group of its own making, and takes the queue from the pod's label."""
        super().join(pod, group)
        mark(pod, {_KAI_QUEUE: group["spec"]["queue"]}, {"kai.scheduler/skip-podgrouper": "true"})

    def annotate(self, root: Object, jobs: list[Object], optional: int = 0) -> bool:
        size = sum(job["spec"]["parallelism"] for job in jobs) - optional
        mark(root, {}, {"kai.scheduler/batch-min-member": str(size)})
        return "ownerReferences" not in root["metadata"]  # it reads only a pod's topmost owner

    def _spec(self, policy: Policy, said: Object) -> Object:
        labels = labels_of(said)
        annotations = annotations_of(said)
        return {
            "queue": policy.queue or labels.get(_KAI_QUEUE) or labels.get("project") or "default-queue",
            "priorityClassName": policy.priority_class,
            "preemptibility": labels.get("kai.scheduler/preemptibility"),
            "topologyConstraint": {name: annotations[key] for name, key in _KAI_TOPOLOGY.items() if key in annotations},
        }

    def _priority_class(self, said: Object) -> str | None:
        return labels_of(said).get("priorityClassName") or said.get("priority_class") or "train"


VOLCANO = _Volcano()
COSCHEDULING = _Coscheduling()
KAI = _Kai()
SCHEDULERS = (VOLCANO, COSCHEDULING, KAI)


class Support(NamedTuple):
    """What a cluster offers to the pods that name one scheduler."""

    scheduler: Scheduler | None = None  # None if that is no gang scheduler
    is_served: bool = True
    denied: tuple[str, ...] = ()  # each a verb and its target

    @property
    def lack(self) -> str:
        """Why the scheduler cannot be given a PodGroup, or nothing if it can."""
        if not self.scheduler:
            return ""
        api = f"{self.scheduler.resource.group}/{self.scheduler.resource.version}"
        if not self.is_served:
            return f"the cluster does not serve the PodGroup of {self.scheduler.title} ({api})"
        return f"there is no permission to {', '.join(self.denied)} ({api})" if self.denied else ""

    @property
    def is_absent(self) -> bool:
        """Whether the scheduler cannot be running on this cluster."""
        return bool(self.scheduler and self.scheduler.needs_its_api and not self.is_served)

    @property
    def usable(self) -> Scheduler | None:
        """The scheduler, if it can be given a PodGroup."""
        return None if self.lack else self.scheduler


def named(name: str | None) -> Scheduler | None:
    """Return the scheduler that usually has this name."""
    return next((it for it in SCHEDULERS if any(usual in (name or "") for usual in it.usual_names)), None)


async def support(api: Api, name: str | None, verbs: tuple[str, ...]) -> Support:
    """Ask the cluster which gang scheduler has this name, and whether we may do that to its PodGroups."""
    if not name:
        return Support()
    scheduler = named(name) or COSCHEDULING
    if not await api.serves(scheduler.resource):
        return Support(named(name), is_served=False)
    denied = [f"{verb} podgroups" for verb in verbs if not await api.may(verb, scheduler.resource)]
    return Support(scheduler, denied=tuple(denied))


def permissions(verbs: tuple[str, ...]) -> list[rbac.Permission]:
    """Return those verbs on the PodGroups of every scheduler."""
    return [rbac.Permission(scheduler.resource, verbs) for scheduler in SCHEDULERS]


def scheduler_name(templates: Iterable[Object]) -> str | None:
    """Return the scheduler that a gang's pod templates name. Of several, one with a usual name comes first."""
    names = [name for name in (dig(template, "spec", "schedulerName") for template in templates) if name]
    return min(names, key=lambda name: (not named(name), name == DEFAULT_SCHEDULER), default=None)


def _quantities(policy: Policy) -> dict[str, str]:
    return {name: str(amount) for name, amount in (policy.resources or {}).items()}
