"""The back end that runs agents as pods. It checks all that it can before the first pod exists.

A Job only provides agents. Tasks arrive as messages, and Kubernetes never decides a retry. That lets a gang restart in
its own pods, although a pod template is immutable and a completed index never returns. `replacement.py` spares a
lost pod the Job controller's back-off.

Ctrl-C closes the back end, which removes the pods. A launcher that is lost removes nothing, since a closed laptop must
not end a day of training.
"""

import asyncio
import functools
import json
import time
from collections.abc import Sequence

from gangflow.core import debug
from gangflow.core.aio import all_of
from gangflow.core.debug import ignoring
from gangflow.core.gang import Gang, Role, sizes_of
from gangflow.core.pod import Pod
from gangflow.core.records import AllocationId, Kept
from gangflow.core.wire import error_reply
from gangflow.exception import GangflowError
from gangflow.gang.agent.config import POD_WORK
from gangflow.gang.agent.envs import digest
from gangflow.gang.backends.base import Backend, BackendContext, Listener
from gangflow.gang.backends.kubernetes import avoidance, sites
from gangflow.gang.backends.kubernetes.access import check_queue_of_step
from gangflow.gang.backends.kubernetes.allocation import PodAllocation
from gangflow.gang.backends.kubernetes.allocation_ids import NO_ID, AllocationIds, name_of, named_after
from gangflow.gang.backends.kubernetes.grouping import Grouping
from gangflow.gang.backends.kubernetes.pool import Idle, Pool, idle_seconds
from gangflow.gang.backends.kubernetes.render import Timeouts, gang_name, in_queue, pod_of, render, wants_jobsets
from gangflow.gang.backends.kubernetes.render_pod import has_tmpfs
from gangflow.gang.backends.kubernetes.session import RESOURCES, NamespaceSession
from gangflow.gang.backends.kubernetes.siblings import Siblings
from gangflow.gang.backends.kubernetes.standoff import Standoff
from gangflow.gang.protocol import BackendRequest, BackendResponse
from gangflow.kube.api import Api, ApiError
from gangflow.kube.config import connect
from gangflow.kube.objects import QUEUE_LABEL, Object, labels_of, reference_to
from gangflow.store import warm
from gangflow.store.commands import on_run

Place = tuple[str | None, str | None]  # a context and a namespace, as the user gave them
_CLEAN_UP_SECONDS = 30.0
_UNKNOWN_GRACE = 30.0  # seconds, for gangs that an earlier launcher started


def create(context: BackendContext) -> Backend:
    return KubernetesBackend(context)


class KubernetesBackend:
    """A `Backend` with a session for each namespace that the run uses, and a pool of idle gangs."""

    def __init__(self, context: BackendContext) -> None:
        self._records = context.records
        self._emit = context.emit
        self._owner = context.owner
        self._only_gang = gang_name(context.only_gang) if context.only_gang else ""
        self._shares_pods = not context.owner  # with the user's other runs; a driver's would go with their owner
        self._timeouts = Timeouts.of(context.settings)
        self._wants_jobsets = wants_jobsets(context.settings)
        self._sessions: dict[Place, NamespaceSession] = {}
        self._given_queues: dict[str, str | None] = {}  # by step, the queue that the API server puts its gangs in
        self._default_queue: str | None = None  # for exit hooks, which have no sample
        self._groupings: dict[NamespaceSession, Grouping] = {}
        self._standoffs: dict[str, Standoff] = {}  # by task, of the gangs that have just given way
        self._siblings = Siblings()
        self._grace = 0.0
        self._bundling = asyncio.Lock()
        self._left_lately = avoidance.LeftLately(context.records.store)
        self._ids = AllocationIds(context.records)

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool()  # it needs a running event loop

    async def prepare(self, samples: Sequence[Gang]) -> None:
        by_place: dict[Place, list[Gang]] = {}
        for gang in samples:
            by_place.setdefault(_place(gang), []).append(gang)
        for place, gangs in by_place.items():
            self._sessions[place] = self._new_session(*place)
            self._sessions[place].note_image = self._records.note_image
            await self._check(self._sessions[place], gangs)
        await self._ids.recall()
        if self._shares_pods:
            self._inherit(samples[0].about["user"])
        labels = warm.labels_of(self._records)
        for session in self._sessions.values():
            await session.open(labels)
        self._grace = max(gang.assignment["policy"]["grace"] for gang in samples)

    def record_sites(self) -> None:
        for session in self._sessions.values():
            sites.record(self._records, session.api, session.has_jobsets)

    async def recall_sites(self) -> None:
        warm.withdraw(self._records)
        labels = warm.labels_of(self._records)
        if not labels:
            return  # another run has taken its pods
        self._grace = _UNKNOWN_GRACE
        for name, site in self._records.sites.read_all().items():
            session = self._new_session(site["context"], site["namespace"])
            session.has_jobsets = site["has_jobsets"]
            self._sessions[name, None] = session
            await session.open(labels)

    async def has_live_gang(self) -> bool:
        return await sites.has_live_gang(self._records)

    async def site_changes(self, role: Role) -> list[str]:
        return await sites.changes(self._records, pod_of(role))

    async def allocate(self, gang: Gang, listener: Listener) -> PodAllocation:
        session = self._sessions[_place(gang)]
        task = gang.assignment["task"]
        standoff = self._standoffs.pop(task, None)
        if standoff:
            await standoff.pause()
        kind = self._kind(session, gang)
        adopted = self._ids.take_left(task)
        idle = await self._pool.take(kind, gang.assignment["step"]) if kind and not adopted else None
        allocation_id = idle.kept["host"] if idle else adopted or self._ids.new(gang)
        debug.log("task %s gets %s (adopted: %s, idle: %s)", task, name_of(allocation_id), bool(adopted), bool(idle))
        watched = idle.allocation if idle else None
        allocation = watched or await self._new_allocation(session, named_after(gang, allocation_id))

        async def has_begun() -> bool:
            return bool(adopted and (await asyncio.to_thread(self._records.attempts_of, task)).started)

        async def on_release(reusable: bool) -> None:
            self._siblings.remove(task)
            if allocation.has_given_way:
                self._standoffs[task] = allocation.standoff
            if reusable and kind:
                self._keep(allocation, allocation_id, kind, gang)
            else:
                await allocation.remove()

        await self._ids.note(allocation_id, task)
        allocation.assign(listener, on_release, gang.about)
        allocation.join(self._siblings, task)
        if not watched:
            allocation.standoff = standoff or allocation.standoff
            await allocation.submit(has_begun)
        return allocation

    def dismiss(self, gang: Gang) -> None:
        left = self._ids.take_left(gang.assignment["task"])
        if left:
            self._sessions[_place(gang)].discard_gang(name_of(left))

    async def close(self, has_succeeded: bool = False) -> None:
        kept = await self._pool.close()
        spared = {name_of(gang["host"]) for gang in kept}
        for session in self._sessions.values():
            try:
                if session.is_open:
                    clearing = session.clear(spared, 0 if has_succeeded else self._grace + 10)
                    await asyncio.wait_for(clearing, self._grace + _CLEAN_UP_SECONDS)
            except (asyncio.TimeoutError, GangflowError) as error:
                debug.log("clearing the namespace %s failed: %r", session.api.namespace, error)
                stop = on_run(self._records, "stop")
                self._say(f"Pods may be left, as the API server does not answer. Run {stop}.")
            finally:
                with ignoring(Exception):  # no error of a closing connection may hide the run's outcome
                    await session.close()
        if kept and self._records.run():
            warm.offer(self._records, self._places(), kept)
            self._say(f"Pods stay warm for your next run. {on_run(self._records, 'stop')} removes them sooner.")

    async def _check(self, session: NamespaceSession, samples: list[Gang]) -> None:
        """Check the permissions, choose between JobSets and Jobs, and submit each distinct gang as a dry run."""
        gangs = [gang for gang in samples if gang.assignment["framework"]]
        await session.check_permissions(for_gangs=bool(gangs))
        if gangs and self._wants_jobsets is None:
            session.has_jobsets = await session.accepts_jobset(render(gangs[0], None, True, self._timeouts)[0])
        elif gangs:
            session.has_jobsets = bool(self._wants_jobsets)
        debug.log("the namespace %s runs gangs as JobSets: %s", session.api.namespace, session.has_jobsets)
        grouping = Grouping()
        await grouping.prepare(session.api, [self._render(session, gang) for gang in samples], self._say)
        self._groupings[session] = grouping
        distinct: dict[str, list[Gang]] = {}
        for gang in samples:
            distinct.setdefault(json.dumps(self._nameless(session, gang)), []).append(gang)
        await all_of(self._check_alike(session, alike) for alike in distinct.values())

    async def _check_alike(self, session: NamespaceSession, alike: list[Gang]) -> None:
        """Check gangs that render alike, and learn their queue. A LocalQueue `default` takes those that name none."""
        gang = alike[0]
        stored = await self._try_out(session, gang)
        given = labels_of(stored).get(QUEUE_LABEL)
        for each in alike:
            self._given_queues[each.assignment["step"]] = given
        if not gang.assignment["framework"] and not pod_of(gang.roles[0]).queue:
            self._default_queue = given
        sizes = sizes_of(gang.assignment)
        if given and sizes.least < sizes.most:
            self._say(f"The queue '{given}' admits the gang whole, so it needs quota for all {sizes.total} pods.")
        await check_queue_of_step(session.api, gang, labels_of(self._render(session, gang)[0]))

    async def _try_out(self, session: NamespaceSession, gang: Gang) -> Object:
        """Return the gang's root as the API server would store it, or nothing if that cannot be told."""
        stored = []
        for item in self._render(session, gang):
            if item["kind"] not in ("Job", "JobSet"):
                continue
            resource = RESOURCES[item["kind"]]
            try:
                made = await session.api.create(resource, item, dry_run=True)
                stored.append(made or await session.api.get(resource, item["metadata"]["name"]))
            except ApiError as error:
                if "exceeded quota" in str(error):
                    debug.log("step %s may have to wait for its quota: %s", gang.assignment["step"], error)
                    return {}
                raise GangflowError(
                    f"Step '{gang.assignment['step']}': Kubernetes refuses its {item['kind']}: {error}. "
                    "See it with `run --dry-run`."
                ) from None
        return stored[0] or {}

    def _new_session(self, context: str | None, namespace: str | None) -> NamespaceSession:
        if self._owner:
            api = Api(connect(context), self._owner["metadata"]["namespace"], self._say)
            api.context = self._records.owner.require()["context"]  # by which a terminal finds this cluster
        else:
            api = Api(connect(context), namespace, self._say)
        driver = self._owner["metadata"]["name"] if self._owner else ""
        return NamespaceSession(api, self._records.id, self._only_gang, driver)

    async def _new_allocation(self, session: NamespaceSession, gang: Gang) -> PodAllocation:
        objects = self._render(session, gang)
        await self._left_lately.avoid_in(objects)
        return PodAllocation(session, gang, objects, self._bundle_obstore, self._pool.note_room)

    def _keep(self, allocation: PodAllocation, allocation_id: AllocationId, kind: str, gang: Gang) -> None:
        """Put a gang's pods in the pool, for the next task of their kind."""
        pod = pod_of(gang.roles[0])
        kept: Kept = {
            "host": allocation_id,
            "kind": kind,
            "pods": sum(role.replicas for role in gang.roles),
            "until": time.time() + idle_seconds(pod),
        }
        outlasts_run = self._shares_pods and bool(pod.keep_warm)
        self._pool.add(Idle(kept, allocation, allocation.remove, outlasts_run))

    def _inherit(self, user: str) -> None:
        """Put the pods that the user's last runs have kept in the pool."""
        for kept in warm.take(self._records, user, self._places()):
            remove = functools.partial(self._discard, name_of(kept["host"]))
            self._pool.add(Idle(kept, None, remove, outlasts_run=True))

    async def _discard(self, name: str) -> None:
        for session in self._sessions.values():
            session.discard_gang(name)

    def _places(self) -> list[str]:
        return sorted(f"{session.api.context}/{session.api.namespace}" for session in self._sessions.values())

    def _kind(self, session: NamespaceSession, gang: Gang) -> str:
        """Return a key that is equal for gangs that can use each other's pods, and empty if a gang shares none."""
        pods = [pod_of(role) for role in gang.roles]
        objects = self._nameless(session, gang)
        is_queued = QUEUE_LABEL in objects[0]["metadata"]["labels"]
        has_volume_in_work = f'"mountPath": "{POD_WORK}/' in json.dumps(objects)
        is_cleanable = not has_volume_in_work and not any(has_tmpfs(pod) or _shares_memory(pod) for pod in pods)
        if sizes_of(gang.assignment).is_flexible:
            return ""  # an idle one could lack pods that it would never get
        if is_queued or gang.secrets or not is_cleanable or not all(pod.reuse for pod in pods):
            return ""
        task = gang.assignment
        return digest([session.api.context, objects, task["program"]["packages"], task["store"]])

    def _render(self, session: NamespaceSession, gang: Gang) -> list[Object]:
        as_jobset = session.has_jobsets and bool(gang.assignment["framework"])
        gang = in_queue(gang, self._given_queues.get(gang.assignment["step"], self._default_queue))
        objects = render(gang, session.api.namespace, as_jobset, self._timeouts)
        if self._owner:
            objects[0]["metadata"]["ownerReferences"] = [reference_to(self._owner)]
        if session in self._groupings:
            self._groupings[session].add_to(objects, sizes_of(gang.assignment).optional)
        return objects

    def _nameless(self, session: NamespaceSession, gang: Gang) -> list[Object]:
        """Render the gang without anything that names its task."""
        return self._render(session, named_after(gang, NO_ID)._replace(about={}))

    async def _bundle_obstore(self, request: BackendRequest) -> BackendResponse:
        if request["call"] == "secret":
            return error_reply("a pod gets its Secrets from the kubelet")
        from gangflow.gang.backends.kubernetes import obstore_bundle  # which loads importlib.metadata

        async with self._bundling:
            return await asyncio.to_thread(obstore_bundle.bundle, request["platform"])

    def _say(self, text: str) -> None:
        self._emit({"kind": "notice", "text": text})


def _place(gang: Gang) -> Place:
    pod = pod_of(gang.roles[0])
    return pod.context, pod.namespace


def _shares_memory(pod: Pod) -> bool:
    """Return whether its /dev/shm may hold the files of the node or of a sidecar, which its agent must not clear."""
    spec = pod.pod_overlay.get("spec") or {}
    has_sidecar = any(container.get("name") != "main" for container in spec.get("containers") or ())
    is_mounted = '"/dev/shm' in json.dumps([pod.pod_overlay, pod.persistent_volume_claims])
    return bool(spec.get("hostIPC") or spec.get("initContainers")) or has_sidecar or is_mounted
