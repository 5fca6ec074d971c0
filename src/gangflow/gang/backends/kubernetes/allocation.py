"""The pods of one gang: submits them, and turns what the session's watches show into allocation events.

The state is split four ways:

- `GangPods` is what the watches have shown: the root (a Job or a JobSet), the pods and the Events.
- `StartMonitor` explains why pods are not up yet, and gives up on them.
- `Replacer` creates a pod in the place of each lost one.
- `PodAllocation` reports each pod's agents to the task that has them now, and outlasts that task in the pool.

A pod holds `nproc` agents in consecutive slots, which come up and go down together. A pod is reported up at most once,
never after it was reported down, and only once the pod before it in those slots is down. Its first cause of going down
is the one that stands. An allocation that has lost a pod, or has failed to get one, is degraded, and is not used for
another task.
"""

import asyncio
import collections
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable, Mapping

from gangflow.core import debug
from gangflow.core.aio import Background, cancel, first_of
from gangflow.core.causes import Cause
from gangflow.core.debug import ignoring
from gangflow.core.gang import Gang
from gangflow.exception import GangflowError
from gangflow.gang.agent import ports
from gangflow.gang.agent.config import pod_agent_folder
from gangflow.gang.backends.base import (
    AllocationEvent,
    AllocationFailed,
    Down,
    Expired,
    GaveWay,
    Listener,
    OpenChannel,
    Room,
    Up,
    Waiting,
)
from gangflow.gang.backends.kubernetes import control, fast_start
from gangflow.gang.backends.kubernetes.gang_pods import SLOW_SECONDS, TICK, GangPods, StartMonitor, Stopwatch
from gangflow.gang.backends.kubernetes.render import gang_name, leader_host, node_of, pod_of
from gangflow.gang.backends.kubernetes.render_pod import TOKEN_KEY, is_on_host_network, python_for_exec
from gangflow.gang.backends.kubernetes.replacement import Replacer
from gangflow.gang.backends.kubernetes.session import RESOURCES, NamespaceSession, Watched
from gangflow.gang.backends.kubernetes.siblings import Siblings
from gangflow.gang.backends.kubernetes.standoff import Standoff, Surroundings
from gangflow.gang.connection import ControlConnection
from gangflow.gang.protocol import BackendRequest, BackendResponse
from gangflow.kube import pod_status
from gangflow.kube.actions import resource_of
from gangflow.kube.api import PODS, ApiError
from gangflow.kube.objects import Object, annotations_of, is_terminating, name_of, reference_to, uid_of

_ANNOTATE_SECONDS = 2.0  # a shorter task is not worth the requests
_WITNESS_SECONDS = 5.0
_UNREADY_SECONDS = 10.0
_MOST_LEAVINGS = 4  # a Job's own pods go wherever they fit


class _Task:
    """The task that has the pods now."""

    def __init__(
        self, listener: Listener, on_release: Callable[[bool], Awaitable[None]], annotating: "asyncio.Task[None]"
    ) -> None:
        self.listener = listener
        self.on_release = on_release
        self.annotating = annotating


class PodAllocation:
    """An `Allocation` of pods."""

    is_code_shipped = True
    channel: OpenChannel | None = None

    def __init__(
        self,
        session: NamespaceSession,
        gang: Gang,
        objects: list[Object],
        answer: Callable[[BackendRequest], Awaitable[BackendResponse]],
        on_room: "Callable[[PodAllocation, bool], None]",
    ) -> None:
        """`answer` serves the agents' requests, and `on_room` hears whether the gang is short of room."""
        options = pod_of(gang.roles[0])
        self.meeting_timeout = options.hostname_resolution_timeout
        self.is_degraded = False
        self.has_given_way = False
        self.standoff = Standoff(Surroundings(session.api), options.start_timeout)
        self._session = session
        self._gang = gang
        self._objects = objects
        self._answer = answer
        self._on_room = on_room
        self._task: _Task | None = None
        self._ups: list[Up] = []  # for the next task's listener
        self._background = Background()
        self._pods = GangPods(gang)
        self._monitor = StartMonitor(self._pods, options, session.workloads, self._tell, self._note_room, self._give_up)
        self._replacer = Replacer(session.api, gang, self._pods, self._background, lambda: self._task is not None)
        self._unready = Stopwatch()
        self._leavings: collections.Counter[tuple[int, str]] = collections.Counter()  # by place and node
        self._fast_start: fast_start.FastStart | None = None
        if self._pods.size <= fast_start.MAX_PODS:
            self._fast_start = fast_start.FastStart(
                session.api, python_for_exec(options), self._pods, self._background, self._note_up
            )

    def assign(
        self, listener: Listener, on_release: Callable[[bool], Awaitable[None]], about: Mapping[str, str]
    ) -> None:
        """Give the pods to a task, whose listener first hears of the agents that are up."""
        self._task = _Task(listener, on_release, self._background.start(self._annotate(about)))
        for up in self._ups:
            listener(up)

    def join(self, siblings: Siblings, task: str) -> None:
        """Count the pods as that task's, among the tasks that may wait for each other's room."""
        siblings.add(task, self._pods)

    async def submit(self, has_begun: Callable[[], Awaitable[bool]]) -> None:
        """Create each object that is absent, which either starts the gang or adopts it, and begin to watch them.

        `has_begun` says whether pods that it adopts may have run an attempt of the task.
        """
        root, *owned = self._objects
        try:
            self._pods.root = await self._create_root(root)
            for item in owned:
                item["metadata"]["ownerReferences"] = [reference_to(self._pods.root)]
                if item["kind"] == "Secret":
                    item["stringData"] = {TOKEN_KEY: secrets.token_hex(32), **self._gang.secrets}
                await self._session.api.create(resource_of(item["kind"], item["apiVersion"]), item)
        except ApiError as error:
            self._tell(AllocationFailed({"kind": "refused", "message": str(error)}))
            return
        if self._pods.is_queued:
            self._session.workloads.watch()
        self._session.replay(self._name, self._observe_at_start)
        self._session.watchers[self._name] = self._observe
        if self._pods.root.get("status"):  # which a new one lacks
            self._replacer.fill_vacancies()
        self._background.start(self._monitor.run(self.standoff.waited))
        if self._pods.needed > 1:
            self._background.start(self._give_way_when_due(has_begun))

    def connect(self, agent: str) -> contextlib.AbstractAsyncContextManager[ControlConnection]:
        """Connect to the first agent of that agent's pod, which is the only one that a launcher needs."""
        pod = self._pods.of_agent(agent)
        if not pod:
            raise ConnectionError("its pod has ended")
        executable = python_for_exec(pod_of(self._gang.roles[0]))
        return control.connect(self._session.api, name_of(pod), executable, pod_agent_folder(0))

    async def seems_lost(self, agent: str) -> bool:
        """Ask a pod on another node whether it has lost the leader too, or else go by the pod's readiness.

        A broken exec stream alone proves nothing: the API server or the kubelet may only be restarting.
        """
        pod = self._pods.of_agent(agent)
        if not pod:
            return False
        witness = self._pods.witness_of(pod)
        if witness:
            with ignoring(ConnectionError):
                async with self.connect(witness) as connection:
                    connection.send({"op": "get_leader_contact"})
                    reply = await first_of(connection.receive(), asyncio.sleep(_WITNESS_SECONDS))
                    if reply and reply["op"] == "leader_contact":
                        return reply["has_lost_leader"]
        return self._unready.seconds(agent, pod_status.is_node_silent(pod)) > _UNREADY_SECONDS

    async def replace(self, agent: str) -> None:
        pod = self._pods.of_agent(agent)
        if pod:
            self._give_up(pod)

    def leave(self, agent: str, is_bad: bool) -> None:
        pod = self._pods.of_agent(agent)
        if not pod or uid_of(pod) in self._pods.down:
            return
        node = pod["spec"]["nodeName"]
        if is_bad:
            self._pods.bad_nodes.add(node)
            self._leavings[node_of(pod), node] += 1
        else:
            self._pods.doubted_nodes.add(node)  # the new pod may well come back there
        if self._leavings[node_of(pod), node] > _MOST_LEAVINGS and not self._can_do_without(pod):
            message = f"its Job keeps putting a pod on {node}, which the gang has left"
            advice = "Let the launcher create pods, or keep that node out with node_selector or affinity. Then resume."
            self._tell(AllocationFailed({"kind": "refused", "message": message, "advice": advice}))
            return
        self._delete(pod)
        self._report_down(
            pod, {"kind": "pod_deleted", "message": f"it makes way for a pod away from {node}"}, gone=False
        )

    def return_to(self, node: str) -> None:
        self._pods.bad_nodes.discard(node)

    async def answer(self, request: BackendRequest) -> BackendResponse:
        return await self._answer(request)

    async def failure(self) -> None:
        await first_of(self._background.failure(), self._session.failure())

    async def release(self, reusable: bool) -> None:
        task = self._task
        assert task
        self._task = None
        self._note_room(False)
        await cancel([task.annotating])
        is_intact = reusable and not self.is_degraded
        if is_intact and self._pods.needed == self._pods.size:  # a pod that it can do without may be starting
            self._session.proven |= self._pods.up
        await task.on_release(is_intact and not self._pods.is_queued)

    async def let_go(self) -> None:
        """Stop watching the pods, and leave them as they are."""
        self._session.watchers.pop(self._name, None)
        await self._background.close()
        if self.channel:
            await self.channel.close()

    async def remove(self) -> None:
        """Stop watching the pods, and delete them."""
        await self.let_go()
        if self._pods.root:
            self._session.discard(RESOURCES[self._root_kind], self._pods.root)

    @functools.cached_property
    def _name(self) -> str:
        return gang_name(self._gang)

    @property
    def _root_kind(self) -> str:
        return str(self._objects[0]["kind"])

    def _tell(self, event: AllocationEvent) -> None:
        if not isinstance(event, Waiting):
            debug.log("%s: %r", self._name, event)
        if isinstance(event, Up):
            self._ups.append(event)
        elif not isinstance(event, Waiting | Room):
            self.is_degraded = True
        if self._task:
            self._task.listener(event)

    def _note_room(self, is_short_of_room: bool) -> None:
        self._on_room(self, is_short_of_room)

    async def _give_way_when_due(self, has_begun: Callable[[], Awaitable[bool]]) -> None:
        reason = await self.standoff.until_due(self._name, self._pods, has_begun)
        self.has_given_way = True
        self._tell(GaveWay(reason))

    async def _annotate(self, about: Mapping[str, str]) -> None:
        """Make each pod say which task it has now."""
        await asyncio.sleep(_ANNOTATE_SECONDS)
        annotations = {f"metaflow/{key}": value for key, value in about.items()}
        for pod in list(self._pods.present.values()):
            if not annotations.items() <= annotations_of(pod).items():
                with ignoring(GangflowError):  # the permission is optional
                    await self._session.api.patch(PODS, name_of(pod), {"metadata": {"annotations": annotations}})

    async def _create_root(self, root: Object) -> Object:
        """Create the root, or adopt a live one of its name. One that has finished is deleted first."""
        api = self._session.api
        resource = RESOURCES[root["kind"]]
        name = name_of(root)
        await self._session.discarded(name)
        waited = 0.0
        while True:
            found = await api.create(resource, root) or await api.get(resource, name)
            if found and not pod_status.is_finished(found) and not is_terminating(found):
                return found
            if waited > SLOW_SECONDS:
                self._tell(Waiting(f"an earlier {root['kind']} {name} is still being deleted"))
            await api.delete(resource, name, propagationPolicy="Foreground")
            await asyncio.sleep(TICK)
            waited += TICK

    def _observe_at_start(self, what: Watched, item: Object, deleted: bool) -> None:
        """Observe what was known already, apart from pods that ended and warnings that came before this task."""
        is_history = what is Watched.WARNING or (what is Watched.POD and pod_status.main_has_ended(item))
        if not is_history:
            self._observe(what, item, deleted)

    def _observe(self, what: Watched, item: Object, deleted: bool) -> None:
        if what is Watched.POD:
            self._observe_pod(item, deleted)
        elif what is Watched.ROOT:
            self._observe_root(item, deleted)
        else:
            self._observe_event(what, item)

    def _observe_event(self, what: Watched, event: Object) -> None:
        uid = event["involvedObject"].get("uid", "")
        if what is Watched.WARNING:
            self._pods.add_event(uid, event)
        elif self._fast_start:
            self._fast_start.note_started(uid)
        if uid in self._pods.present:
            self._observe_pod(self._pods.present[uid], deleted=False)

    def _observe_root(self, root: Object, deleted: bool) -> None:
        if uid_of(root) != uid_of(self._pods.root):
            return
        self._pods.root = root
        if deleted or is_terminating(root):
            message = f"its {self._root_kind} {name_of(root)} was deleted from outside"
            self._tell(AllocationFailed({"kind": "gang_deleted", "message": message}))
        elif pod_status.is_finished(root):
            self._tell(Expired())

    def _observe_pod(self, pod: Object, deleted: bool) -> None:
        uid = uid_of(pod)
        if uid in self._pods.gone:
            return
        self._pods.add(pod)
        if pod["spec"].get("nodeName"):
            self._session.about_node(pod["spec"]["nodeName"])  # so that it is known when the pod is up
        cause = pod_status.end_of(pod, self._pods.events_of(uid), deleted, self._pods.is_suspended)
        if cause:
            self._observe_end(pod, cause, deleted)
        elif pod_status.main_state(pod, "running") and pod["status"].get("podIP"):
            self._note_up(pod, pod["status"]["podIP"])
        elif self._fast_start:
            self._fast_start.consider(pod)

    def _observe_end(self, pod: Object, cause: Cause, deleted: bool) -> None:
        terminated = pod_status.main_state(pod, "terminated") or {}
        eviction = self._session.workloads.eviction(self._pods.root) if cause["kind"] == "suspended" else None
        if eviction:
            cause = {**cause, "message": f"its queue has suspended the gang: {eviction}"}
        if cause["kind"] in ("no_python", "refused") and not self._can_do_without(pod):
            self._tell(AllocationFailed(self._pods.placed(pod, cause)))
        elif terminated.get("exitCode") == 0:
            self._tell(Expired())
        else:
            has_ended = pod_status.main_has_ended(pod)
            self._report_down(pod, cause, gone=deleted or has_ended or uid_of(pod) not in self._pods.up)
            if has_ended and not deleted and len(pod["spec"]["containers"]) > 1:
                self._delete(pod)  # a sidecar would keep it from being replaced

    def _can_do_without(self, pod: Object) -> bool:
        """Return whether enough other pods are up, as when this one is a new spare."""
        others = self._pods.up.intersection(self._pods.living()) - {uid_of(pod)}
        return len(others) >= self._pods.needed

    def _note_up(self, pod: Object, address: str) -> None:
        uid = uid_of(pod)
        if uid in self._pods.up or uid in self._pods.down:
            return
        if any(uid_of(twin) in self._pods.up for twin in self._pods.living_at(node_of(pod))):
            return  # the Job is about to delete one of the two
        self._pods.up.add(uid)
        self._pods.lost_nodes.discard(pod["spec"]["nodeName"])
        self._background.start(self._report_up(pod, address))

    async def _report_up(self, pod: Object, address: str) -> None:
        about = await asyncio.shield(self._session.about_node(pod["spec"]["nodeName"]))
        about = {**about, "kubernetes-context": self._session.api.context or ""}
        if self._root_kind == "JobSet":
            about["kubernetes-jobset-name"] = self._name
        if uid_of(pod) not in self._pods.down:
            for slot, agent in self._pods.agents_of(pod).items():
                port = ports.first(slot, self._pods.nproc, leader_host(self._gang), is_on_host_network(self._gang))
                self._tell(Up(slot, agent, address, port, about, pod["spec"]["nodeName"]))

    def _report_down(self, pod: Object, cause: Cause, gone: bool) -> None:
        uid = uid_of(pod)
        is_news = uid not in self._pods.down
        if not is_news and not gone:
            return
        cause = self._pods.down.setdefault(uid, self._pods.placed(pod, cause))
        if gone:
            self._pods.gone.add(uid)
            del self._pods.present[uid]
        for slot, agent in self._pods.agents_of(pod).items():
            self._tell(Down(slot, agent, cause, gone))
        if is_news:
            self._replacer.replace(pod, cause)
            for twin in self._pods.living_at(node_of(pod)):
                self._observe_pod(twin, deleted=False)

    def _give_up(self, pod: Object) -> None:
        """Take the pod's node for lost, and delete the pod with no grace period."""
        self._pods.lost_nodes.add(pod["spec"]["nodeName"])
        self._report_down(pod, {"kind": "node_lost", "message": "its heartbeat stopped"}, gone=True)
        self._delete(pod, gracePeriodSeconds=0)

    def _delete(self, pod: Object, **options: object) -> None:
        """Delete it in the background, since the event that reports its end may cancel our caller."""
        self._background.start(self._session.api.delete(PODS, name_of(pod), **options))
