"""What it takes to run a job on a cluster, whoever controls it: its root, its watches, and its pods' logs."""

import asyncio
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from gangflow.core.aio import all_of
from gangflow.core.debug import ignoring
from gangflow.core.events import Emit
from gangflow.exception import GangflowError
from gangflow.kube import actions, queues
from gangflow.kube.actions import Refusal, resource_of
from gangflow.kube.api import EVENTS, PODS, Api, ApiError, Resource
from gangflow.kube.informer import Informer
from gangflow.kube.objects import (
    Object,
    container_statuses,
    containers_of,
    dig,
    has_ended,
    is_terminating,
    labels_of,
    mark,
    name_of,
    phase_of,
    uid_of,
)
from gangflow.kube.obstacles import Obstacle, ObstacleTimer, obstacle_of, obstacle_to_creating
from gangflow.kube.pod_status import is_finished
from gangflow.kube.workloads import Workloads, is_held
from gangflow.manifests.kinds.jobset.fields import pods_at_once
from gangflow.manifests.pod_failures import Source, placed
from gangflow.manifests.run.choice import Manifest
from gangflow.manifests.run.cluster import roots
from gangflow.manifests.run.cluster.bars import BarReader
from gangflow.manifests.run.cluster.logs import Follower, PodSecrets
from gangflow.manifests.run.runner import CannotStart, ManifestRunner
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords

_LOG_SECONDS = 30.0
_SPARE_SECONDS = 30.0
_LEAST_PATIENCE = 2.0  # the scheduler may hear of a pod before it hears of the claim that we made first


class ClusterRunner(ManifestRunner):
    """The part of a run on a cluster that does not depend on who controls the job."""

    def __init__(self, manifest: Manifest, api: Api, records: RunRecords, emit: Emit, start_timeout: float) -> None:
        super().__init__(manifest, manifest.job(api.namespace), records, emit)
        self.api = api
        self.root = self.new_root()
        self._selector = self.kind.selector(self.job)  # now, since the job as it is stored may lack its defaults
        self._waits = _Waits(start_timeout, Workloads(api, self.background))
        self.is_settled = True  # whether nothing runs that should not
        self._predecessors: list[Object] = []
        self._preexisting: set[str] | None = None  # what matched our selector before the job was made
        self._followers: dict[str, list[Follower]] = {}  # by the pod's uid
        self._secrets = PodSecrets(api, self.log_writer.redactor)
        self._events = Informer(api, EVENTS, lambda item, deleted: None, fieldSelector="type=Warning")
        self._watches = [
            self._events,
            Informer(api, self._resource, self._on_root, fieldSelector=f"metadata.name={name_of(self.root)}"),
        ]
        self.children = {
            kind: Informer(api, resource_of(kind), self._on_child, **selector)
            for kind, selector in self.watched({"labelSelector": self._selector}).items()
        }

    @abstractmethod
    def new_root(self) -> Object:
        """Return the root to create."""

    def watched(self, ours: dict[str, str]) -> dict[str, dict[str, str]]:
        """Return the kinds of children to watch, each with its selector."""
        return {kind: ours for kind in ("Pod", "Job") if kind in ("Pod", *self.kind.child_kinds)}

    def first_objects(self) -> list[Object]:
        """Return the objects that `prepare` tries out in a dry run."""
        return [self.root]

    async def check_queue(self, item: Object, stored: Object) -> None:
        """Raise if the queue of one of the first objects would not do. `stored` is what the server makes of it."""
        await queues.check(self.api, labels_of(stored))

    async def prepare(self, user: str, replace: bool) -> None:
        """Check all that can be checked before anything is deleted or made."""
        mark(self.root, {}, {roots.RUN: str(self.records), roots.USER: user})
        await self._sync()
        stand_in = roots.stand_in(self.kind, self.job)
        for root in (self.job, stand_in):  # an earlier run may have been controlled in the other way
            found = await roots.read(self.api, root)
            if found:
                roots.check_replaceable(found, self.manifest, user, replace)
                self._predecessors.append(found)
        shared = self.kind.shared(self.job)
        for item, error in await actions.for_each(self.first_objects(), lambda it: self._try_out(it, shared)):
            if "exceeded quota" not in str(error):
                raise GangflowError(
                    f"{self.manifest.where}: Kubernetes refuses the {item['kind']} {name_of(item)}: {error}"
                )

    async def start(self) -> None:
        identity = {"apiVersion": self.root["apiVersion"], "kind": self.root["kind"]}
        identity["metadata"] = {"name": name_of(self.root), "namespace": self.api.namespace}
        self.records.manifest_root.claim({"context": self.api.context, "root": identity})
        self.api.outlast_outages()
        for root in self._predecessors:
            self.say(f"Removing the earlier {self.manifest.title}.")
            await roots.remove(self.api, root)
        stand_in = roots.stand_in(self.kind, self.job)
        if await roots.has_children(self.api, stand_in):
            self.say(f"Waiting for the pods of the earlier {self.manifest.title} to end.")
            await roots.until_gone(self.api, stand_in)
        await self._sync()
        self._preexisting = {uid for watch in self.children.values() for uid in watch.objects}
        self.is_settled = False
        try:
            made = await actions.create(self.api, self.root) or await self.stored_root()
        except ApiError as error:
            raise CannotStart({"kind": "refused", "message": str(error)}) from None
        if not made:
            raise CannotStart({"kind": "refused", "message": f"another run has just made {self.manifest.title}"})
        self.see_root(made)
        for watch in (*self._watches, *self.children.values()):
            self.background.start(watch.follow())
        self.background.start(BarReader(self.api, self.log_writer, self._running_containers).run())

    async def stored_root(self) -> Object | None:
        return await roots.of_run(self.api, self.root, str(self.records))

    def deletion(self) -> CannotStart:
        return CannotStart({"kind": "gang_deleted", "message": f"{self.manifest.title} was deleted or replaced"})

    def see_root(self, root: Object) -> None:
        self.root = root

    def check(self, refusals: Sequence[Refusal] = ()) -> bool:
        """Tell the user why pods wait, and return whether there was a reason. Raise if the job cannot go on."""
        if self.kind.outcome(self.job):
            return False
        if is_terminating(self.root):
            raise self.deletion()
        jobs = self.children["Job"].objects.values() if "Job" in self.children else ()
        items = [*self.tracker.pods.values(), *(job for job in jobs if uid_of(job) not in (self._preexisting or ()))]
        is_ending = is_held(self.job) and bool(self.tracker.running())  # its pods get their grace period first
        queued = [] if is_ending else [self.job, *self.tracker.running()]
        reason = self._waits.reason(items, queued, self._events.objects.values(), refusals)
        if reason:
            self.emit({"kind": "waiting", "task": name_of(self.job), "text": reason})
        return bool(reason)

    async def read_out(self) -> None:
        """Wait for the logs of the pods that have ended.

        They are listed afresh: their watch may lag behind the Jobs'.
        """
        listed = await self.api.list(PODS, labelSelector=self._selector)
        ended = {uid_of(pod) for pod in listed["items"] if has_ended(pod)} - (self._preexisting or set())

        def is_read() -> bool:
            is_known = ended <= self._followers.keys() and ended.isdisjoint(map(uid_of, self.tracker.running()))
            return is_known and not any(each.is_behind for followers in self._followers.values() for each in followers)

        if not await self.changes.until(is_read, _LOG_SECONDS):
            self.say("Some output may be missing: a pod's log cannot be read.")

    async def finish(self, has_succeeded: bool) -> None:
        await self.linger()
        await self.changes.until(lambda: not any(map(is_terminating, self.tracker.running())), self._patience())
        await self.read_out()
        self.is_settled = True
        running = self.tracker.running()
        if running:
            command = self.api.kubectl("delete", self._resource.plural, name_of(self.root))
            names = ", ".join(sorted(map(name_of, running))[:5])
            self.say(f"Still running, as the job's clean-up policy allows: {names}. To end them: {command}")

    async def stop(self) -> None:
        with ignoring(asyncio.TimeoutError, GangflowError):
            await asyncio.wait_for(self._remove(), self._patience())

    async def leave(self) -> None:
        try:
            await asyncio.wait_for(self._delete_without_waiting(), _SPARE_SECONDS)
        except (asyncio.TimeoutError, GangflowError):
            self.say(f"Pods may be left, as the cluster does not answer. Run {on_run(self.records, 'stop')}.")
        finally:
            await self.background.close()
            await self.api.client.aclose()

    @property
    def _resource(self) -> Resource:
        return resource_of(self.root["kind"], self.root["apiVersion"])

    async def _sync(self) -> None:
        await all_of(watch.sync() for watch in (*self._watches, *self.children.values()))

    async def _remove(self) -> None:
        root = None if self.is_settled else await self.stored_root()
        if root:
            await roots.remove(self.api, root)
        self.is_settled = True

    async def _delete_without_waiting(self) -> None:
        """Delete the root without waiting. A kubelet would not shorten a grace period that has begun."""
        if self.is_settled:
            return
        root = await self.stored_root()
        if root:
            await actions.delete(self.api, root)
        if root or await roots.has_children(self.api, self.root):
            self.say(f"{self.manifest.title} is deleted. Its pods end within their grace period.")

    def _patience(self) -> float:
        graces = (pod["spec"].get("terminationGracePeriodSeconds", 30) for pod in self.tracker.running())
        return float(max(graces, default=0)) + _SPARE_SECONDS

    async def _try_out(self, item: Object, shared: Sequence[tuple[str, str]]) -> None:
        stored = await actions.create(self.api, item, dry_run=True)
        await self.check_queue(item, stored or item)
        if stored or (item["kind"], name_of(item)) in shared:
            return
        holder = await actions.read(self.api, item)
        if holder and not is_terminating(holder) and not await self._goes_with_predecessor(holder):
            raise ApiError(409, "one of that name exists, and is not this job's. Give the job another name.")

    async def _goes_with_predecessor(self, item: Object) -> bool:
        going = set(map(uid_of, self._predecessors))
        if going & {uid_of(item), *actions.owners_of(item)}:
            return True
        for owner in item["metadata"].get("ownerReferences", ()):
            if going and owner["kind"] == "JobSet":  # which an operator has made for a TrainJob
                jobset = await roots.read(self.api, owner | {"metadata": item["metadata"] | {"name": owner["name"]}})
                return bool(jobset and going & actions.owners_of(jobset))
        return False

    def _running_containers(self) -> list[Source]:
        followers = (follower for uid in self.tracker.pods for follower in self._followers.get(uid, ()))
        return [follower.running for follower in followers if follower.running]

    async def _follow(self, follower: Follower) -> None:
        await self.changes.until(lambda: follower.is_deleted or follower.has_started)
        if not follower.is_deleted:
            await self._secrets.hide(follower.pod)
            await follower.follow()

    def _on_root(self, root: Object, deleted: bool) -> None:
        if uid_of(root) == self.root["metadata"].get("uid"):
            if deleted:
                root["metadata"].setdefault("deletionTimestamp", "")
            self.see_root(root)
            self.wake()

    def _on_child(self, item: Object, deleted: bool) -> None:
        uid = uid_of(item)
        if self._preexisting is None or uid in self._preexisting:
            return self.wake()
        if item["kind"] == "Pod":
            if uid not in self._followers:
                names = [container["name"] for container in containers_of(item)]
                self._followers[uid] = [Follower(self.api, item, name, self.log_writer, self.changes) for name in names]
                for follower in self._followers[uid]:
                    self.background.start(self._follow(follower))
            for follower in self._followers[uid]:
                follower.pod = item
                follower.is_deleted = deleted
        self.see(item, deleted)


class _Waits:
    """Says why pods do not run yet, and gives up when they never will."""

    def __init__(self, start_timeout: float, workloads: Workloads) -> None:
        self._timer = ObstacleTimer(start_timeout, _LEAST_PATIENCE)
        self._workloads = workloads

    def reason(
        self, items: Iterable[Object], queued: Sequence[Object], events: Iterable[Object], refusals: Sequence[Refusal]
    ) -> str | None:
        """Return why the run's pods and Jobs wait, if they do. Raise CannotStart once that has lasted too long.

        `queued` has the objects that a queue may be holding.
        """
        by_object: dict[str, list[Object]] = {}
        for event in events:
            by_object.setdefault(event["involvedObject"].get("uid", ""), []).append(event)
        found = {uid_of(it): each for it in items for each in _obstacle(it, by_object.get(uid_of(it), []))}
        if refusals:
            found[""] = obstacle_to_creating(str(refusals[0].error), 1)
        in_queue = self._workloads.obstacle(queued)
        if in_queue:
            found["queue"] = in_queue
        expired = self._timer.expired(found)
        if expired and expired["kind"] == "no_python":  # any command may be the missing one
            raise CannotStart({**expired, "kind": "refused"})
        if expired:
            raise CannotStart(expired)
        first = next((obstacle.cause for obstacle in found.values()), None)
        if not first:
            return None
        return ": ".join(filter(None, (first.get("pod"), first["message"])))


def _obstacle(item: Object, events: list[Object]) -> Iterator[Obstacle]:
    if is_terminating(item) or is_held(item):
        return
    if item["kind"] == "Job":
        counted = sum(dig(item, "status", key) or 0 for key in ("active", "succeeded"))
        refused = [event["message"] for event in events if event.get("reason") == "FailedCreate"]
        if refused and counted < pods_at_once(item["spec"]) and not is_finished(item):
            yield obstacle_to_creating(refused[-1], pods_at_once(item["spec"]))
    elif phase_of(item) == "Pending":
        has_begun = any("waiting" not in each["state"] or each["restartCount"] for each in container_statuses(item))
        pulls = [event for event in events if "Failed to pull" in event.get("message", "")]
        obstacle = obstacle_of(item, pulls if has_begun else events)
        if obstacle:
            yield obstacle._replace(cause=placed(obstacle.cause, item))
