"""What one run uses in one namespace: its checks before any pod exists, its watches, and its clean-up.

There is one watch for each kind of object, and no polling, so the API server's load grows neither with time nor with
the gangs. Each change is passed to the watcher of the gang that it concerns.
"""

import asyncio
import enum
from collections.abc import Callable, Collection, Iterable

from gangflow.core import debug
from gangflow.core.aio import Background, Changes, all_of
from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError
from gangflow.gang.backends.kubernetes import access, fast_start, source
from gangflow.gang.backends.kubernetes.render import RUN_LABEL
from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from gangflow.kube import api as kube
from gangflow.kube import pod_status, rbac
from gangflow.kube.actions import for_each
from gangflow.kube.api import Api, ApiError, Resource
from gangflow.kube.informer import Feed, Informer, Reflector
from gangflow.kube.objects import Object, has_ended, is_terminating, labels_of, name_of, uid_of
from gangflow.kube.workloads import Workloads

RESOURCES = {"Job": kube.JOBS, "JobSet": kube.JOBSETS, "Service": kube.SERVICES, "Secret": kube.SECRETS}
_DIGEST_SECONDS = 2.0
_NODE_LABELS = {  # each with the key of the task's metadata that it fills
    "node.kubernetes.io/instance-type": "kubernetes-node-instance-type",
    "topology.kubernetes.io/zone": "kubernetes-node-zone",
}


class Watched(enum.Enum):
    """What a watch follows."""

    POD = enum.auto()
    ROOT = enum.auto()  # a Job or a JobSet
    WARNING = enum.auto()  # an Event that may explain a wait or an end
    START = enum.auto()  # the Event of a container's start


Watcher = Callable[[Watched, Object, bool], None]  # the last argument says whether the object was deleted


class NamespaceSession:
    """One run's connection to one namespace."""

    def __init__(self, api: Api, run: str, only_gang: str = "", driver: str = "") -> None:
        """With `only_gang`, the run's other gangs are neither watched nor cleared. `driver` names the run's owner."""
        self.api = api
        self.has_jobsets = False
        self.is_open = False
        self.watchers: dict[str, Watcher] = {}  # by the gang's name
        self.proven: set[str] = set()  # the uids of pods that have run a task, which their status may not show yet
        self.note_image: Callable[[str, str], None] | None = None  # called in a thread, with an image and its digest
        self._runs = {run}
        self._used: set[str] = set()  # the gangs that have had a task of this run
        self._images: dict[tuple[str, str], asyncio.Future[None]] = {}  # each with its call of `note_image`
        self._only_gang = only_gang
        self._informers: list[tuple[Watched, Reflector[Object]]] = []
        self._nodes: dict[str, asyncio.Task[dict[str, str]]] = {}
        self._deletions: dict[str, asyncio.Task[None]] = {}
        self._background = Background()
        self._changes = Changes()
        self.workloads = Workloads(api, self._background, driver)

    async def check_permissions(self, for_gangs: bool) -> None:
        missing = await rbac.missing(self.api, access.needed(for_gangs))
        if missing:
            raise GangflowError(
                f"In the namespace '{self.api.namespace}' you may not: {', '.join(missing)}. "
                "Ask for the built-in role `edit` there, or choose another namespace."
            )

    async def accepts_jobset(self, jobset: Object) -> bool:
        """Return whether JobSets can be used. The strict dry run also finds an API too old to have `coordinator`."""
        try:
            if await rbac.missing(self.api, access.FOR_JOBSETS):
                return False
            await self.api.create(kube.JOBSETS, jobset, dry_run=True)
        except ApiError as error:
            debug.log("a trial JobSet was refused: %s", error)
            return error.status not in (403, 404) and "spec.coordinator" not in str(error)
        return True

    async def open(self, inherited: Iterable[str]) -> None:
        """Start the watches, and provide gangflow's source. `inherited` names runs whose pods this one has taken."""
        self._runs.update(inherited)
        self._watch(Watched.POD, kube.PODS, labelSelector=self._selector())
        for resource in self._roots():
            self._watch(Watched.ROOT, resource, labelSelector=self._selector())
        self._watch(Watched.WARNING, kube.EVENTS, fieldSelector="type=Warning")
        if fast_start.MAX_PODS:
            self._watch(Watched.START, kube.EVENTS, fieldSelector=fast_start.EVENT_SELECTOR)
        providing = map(self._provide_source, source.names())
        await all_of([*providing, *(informer.sync() for _, informer in self._informers)])
        self.api.outlast_outages()
        self.is_open = True
        for _, informer in self._informers:
            self._background.start(informer.follow())

    def replay(self, gang: str, watcher: Watcher) -> None:
        """Tell a watcher what is known of the gang already."""
        self._used.add(gang)
        for what, informer in self._informers:
            for item in list(informer.objects.values()):
                if _concerns(item, gang):
                    self._note_images(what, item)
                    watcher(what, item, False)

    def about_node(self, name: str) -> "asyncio.Task[dict[str, str]]":
        """Read a node's metadata, once. It is empty for a user who may not read nodes."""
        if name not in self._nodes:
            self._nodes[name] = self._background.start(self._read_node(name))
        return self._nodes[name]

    def discard(self, resource: Resource, root: Object) -> None:
        """Delete a gang while the run goes on. Its name is free again only when its pods are gone."""
        name = name_of(root)
        debug.log("deleting the gang %s", name)
        deletion = self._background.start(self._delete_gang(resource, root, propagationPolicy="Foreground"))
        deletion.add_done_callback(lambda _: self._deletions.pop(name, None))
        self._deletions[name] = deletion

    def discard_gang(self, gang: str) -> None:
        """Delete the root of the gang that has this name, if the watches know one."""
        for informer in self._informers_of(Watched.ROOT):
            for item in informer.objects.values():
                if _concerns(item, gang) and not _is_part(item, gang):
                    self.discard(informer.resource, item)

    async def discarded(self, name: str) -> None:
        """Wait until a request to delete that root has been answered, if one is under way."""
        if name in self._deletions:
            await asyncio.shield(self._deletions[name])

    async def clear(self, spared: Collection[str], patience: float) -> None:
        """Delete the run's gangs but the spared ones, and wait up to that long until none of their pods runs."""
        (pods,) = self._informers_of(Watched.POD)

        def is_spared(item: Object) -> bool:
            return labels_of(item).get(GANG_LABEL) in spared

        def is_clear() -> bool:
            return all(is_spared(pod) or has_ended(pod) for pod in pods.objects.values())

        for resource in reversed(self._roots()):
            listed = await self.api.list(resource, labelSelector=self._selector())
            for item in listed["items"]:
                if not is_spared(item):
                    await self._delete_gang(resource, item)
        await self._changes.until(is_clear, patience)
        # A very short task ends before its pod's status has told that it began.
        await self._changes.until(lambda: not any(map(self._awaits_digest, pods.objects.values())), _DIGEST_SECONDS)

    async def failure(self) -> None:
        await self._background.failure()

    async def close(self) -> None:
        await self._background.close()
        await asyncio.gather(*self._images.values())
        await self.api.client.aclose()

    async def _delete_gang(self, resource: Resource, root: Object, **options: object) -> None:
        """Delete a root, and before it the pods that are still starting, with the least grace.

        A container's first process drops a SIGTERM that comes before its handler. Such a pod would keep its node for
        the whole grace period, which cannot be cut short once the kubelet has begun it.

        Such a pod's Job would replace it, so the Job is deleted next, and not left to the garbage collector.
        """
        (pods,) = self._informers_of(Watched.POD)
        gang = labels_of(root).get(GANG_LABEL)
        own = [pod for pod in pods.objects.values() if labels_of(pod).get(GANG_LABEL) == gang]
        starting = [pod for pod in own if _is_starting(pod) and uid_of(pod) not in self.proven]
        await for_each(starting, lambda pod: self.api.delete(kube.PODS, name_of(pod), gracePeriodSeconds=1))
        await self.api.delete(resource, name_of(root), **options)
        jobs = {owner["name"] for pod in starting for owner in pod["metadata"].get("ownerReferences", ())}
        await all_of(self.api.delete(kube.JOBS, job, **options) for job in jobs - {name_of(root)})

    def _note_images(self, what: Watched, item: Object) -> None:
        if what is Watched.POD and self.note_image and labels_of(item).get(GANG_LABEL) in self._used:
            for image in set(pod_status.digests(item).values()) - self._images.keys():
                self._images[image] = asyncio.get_running_loop().run_in_executor(None, self.note_image, *image)

    def _awaits_digest(self, pod: Object) -> bool:
        """Whether the pod may have run an image whose digest is not known yet."""
        is_used = labels_of(pod).get(GANG_LABEL) in self._used
        if not is_used or not pod["spec"].get("nodeName") or pod["status"].get("phase") != "Pending":
            return False
        known = {image for image, _ in self._images}
        return any(container["image"] not in known for container in pod["spec"]["containers"])

    def _selector(self) -> str:
        of_runs = f"{RUN_LABEL} in ({','.join(sorted(self._runs))})"
        return f"{of_runs},{GANG_LABEL}={self._only_gang}" if self._only_gang else of_runs

    def _roots(self) -> list[Resource]:
        return [kube.JOBS, kube.JOBSETS] if self.has_jobsets else [kube.JOBS]

    def _informers_of(self, wanted: Watched) -> list[Reflector[Object]]:
        return [informer for what, informer in self._informers if what is wanted]

    def _watch(self, what: Watched, resource: Resource, **selectors: str) -> None:
        def on_change(item: Object, deleted: bool) -> None:
            self._note_images(what, item)
            name = _name_with_gang(item)
            for gang, watcher in list(self.watchers.items()):
                if gang in name:
                    watcher(what, item, deleted)
            self._changes.notify()

        reflector = Feed if what is Watched.START else Informer
        self._informers.append((what, reflector(self.api, resource, on_change, **selectors)))

    async def _read_node(self, name: str) -> dict[str, str]:
        labels = {}
        with ignoring(ApiError):
            labels = labels_of(await self.api.get(kube.NODES, name) or {})
        return {key: labels[label] for label, key in _NODE_LABELS.items() if label in labels}

    async def _provide_source(self, name: str) -> None:
        if not await self.api.has(kube.CONFIGMAPS, name):
            await self.api.create(kube.CONFIGMAPS, source.config_map(name))


def _is_starting(pod: Object) -> bool:
    return bool(pod["spec"].get("nodeName")) and pod["status"].get("phase") == "Pending" and not is_terminating(pod)


def _is_part(item: Object, gang: str) -> bool:
    """Return whether the gang's root owns it. The root itself may belong to the Job or Workflow that drives the run."""
    return any(gang in owner["name"] for owner in item["metadata"].get("ownerReferences", ()))


def _concerns(item: Object, gang: str) -> bool:
    return gang in _name_with_gang(item)


def _name_with_gang(item: Object) -> str:
    """Return a name that contains that of the item's gang. An Event has no labels, so its object's name serves."""
    about = item.get("involvedObject")
    return str(about.get("name", "")) if about else labels_of(item).get(GANG_LABEL, "")
