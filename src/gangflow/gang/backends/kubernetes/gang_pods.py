"""What the watches have shown of one gang's pods, and why some are not up yet. Nothing here asks the API server."""

import asyncio
from collections.abc import Callable

from gangflow.core.causes import Cause
from gangflow.core.gang import Gang, sizes_of
from gangflow.core.pod import Pod
from gangflow.gang.agent.config import pod_agent_id
from gangflow.gang.backends.base import AllocationFailed, Listener, Room, Waiting
from gangflow.gang.backends.kubernetes.render import node_of
from gangflow.kube.objects import QUEUE_LABEL, Object, is_terminating, labels_of, name_of, uid_of
from gangflow.kube.obstacles import Obstacle, ObstacleTimer, obstacle_of, obstacle_to_creating, timed_out
from gangflow.kube.pod_status import false_condition
from gangflow.kube.workloads import Workloads, is_held

TICK = 0.5  # seconds
SLOW_SECONDS = 4.0  # a start that takes longer is explained even if nothing is wrong
_STRANDED_SECONDS = 10.0
_WARNING_SECONDS = 30.0
_NOT_CREATED = ("FailedCreate", "JobCreationFailed")  # from a Job, and from a JobSet


def is_unschedulable(pod: Object) -> bool:
    condition = false_condition(pod, "PodScheduled") or {}
    return condition.get("reason") == "Unschedulable" and not is_terminating(pod)


class GangPods:
    """A gang's root, pods and Events, and how far each pod has come. Pods are keyed by uid."""

    def __init__(self, gang: Gang) -> None:
        sizes = sizes_of(gang.assignment)
        self.size = sizes.total  # in pods
        self.needed = sizes.least  # for an attempt
        self.nproc = gang.assignment["nproc"]
        self.root: Object = {}  # the Job or the JobSet, once it exists
        self.present: dict[str, Object] = {}  # all that are not gone
        self.up: set[str] = set()  # those that have ever been
        self.down: dict[str, Cause] = {}
        self.gone: set[str] = set()  # of those that are down
        self.lost_nodes: set[str] = set()
        self.doubted_nodes: set[str] = set()  # that replacements avoid if they can
        self.bad_nodes: set[str] = set()  # that they never run on
        self.refusals: dict[int, str] = {}  # why the launcher cannot create a replacement yet, by its place
        self.has_running_sibling: Callable[[], bool] = lambda: False  # another task of a foreach, with all its pods
        self._first_seen: dict[str, float] = {}
        self._events: dict[str, dict[str, Object]] = {}  # by the uid of their object, then their own

    @property
    def is_suspended(self) -> bool:
        return bool(self.root["spec"].get("suspend"))

    @property
    def is_queued(self) -> bool:
        """Whether it holds a queue's quota, by the objects as the API server has them."""
        return any(QUEUE_LABEL in labels_of(item) for item in (self.root, *self.present.values()))

    @property
    def is_whole(self) -> bool:
        return len(self.up - self.down.keys()) >= self.needed

    @property
    def is_over_quota(self) -> bool:
        is_short = len(self.living()) < self.size
        return is_short and bool(self.latest_message(lambda event: "exceeded quota" in event.get("message", "")))

    @property
    def lacks_room(self) -> bool:
        unplaced = [pod for pod in self.living().values() if not pod["spec"].get("nodeName")]
        return any(map(is_unschedulable, unplaced)) or self.is_over_quota

    @property
    def is_behind_sibling(self) -> bool:
        """Whether it lacks room that a sibling will give back. Its `start_timeout` counts only from when none does."""
        return self.lacks_room and self.has_running_sibling()

    def add(self, pod: Object) -> None:
        """Note a pod, or its new state."""
        self.present[uid_of(pod)] = pod
        self._first_seen.setdefault(uid_of(pod), asyncio.get_running_loop().time())

    def age(self, uid: str) -> float:
        """Return the seconds since the pod was first seen."""
        return asyncio.get_running_loop().time() - self._first_seen[uid]

    def living(self) -> dict[str, Object]:
        return {uid: pod for uid, pod in self.present.items() if uid not in self.down}

    def living_at(self, place: int) -> list[Object]:
        """Return the living pods of that place. It has two for a moment if the Job and the launcher both made one."""
        return [pod for pod in self.living().values() if node_of(pod) == place]

    def of_agent(self, agent: str) -> Object | None:
        return self.present.get(agent.partition("/")[0])

    def agents_of(self, pod: Object) -> dict[int, str]:
        """Return the ids of the pod's agents, by slot."""
        first = node_of(pod) * self.nproc
        return {first + place: pod_agent_id(uid_of(pod), place) for place in range(self.nproc)}

    def witness_of(self, leader: Object) -> str | None:
        """Return a member that is up on another node. The leader's replacement is none, since it follows nobody."""
        for uid, pod in self.present.items():
            is_member = uid in self.up and node_of(pod) != node_of(leader)
            if is_member and pod["spec"]["nodeName"] != leader["spec"]["nodeName"]:
                return pod_agent_id(uid, 0)
        return None

    def placed(self, pod: Object, cause: Cause) -> Cause:
        """Return the cause with the pod's name, its node and its first slot."""
        placed: Cause = {**cause, "rank": node_of(pod) * self.nproc, "pod": name_of(pod)}
        if pod["spec"].get("nodeName"):
            placed["node"] = pod["spec"]["nodeName"]
        return placed

    def add_event(self, uid: str, event: Object) -> None:
        self._events.setdefault(uid, {})[uid_of(event)] = event

    def events_of(self, uid: str) -> list[Object]:
        return list(self._events.get(uid, {}).values())

    def latest_message(self, is_wanted: Callable[[Object], bool]) -> str | None:
        """Return the message of the newest wanted Event, whichever object it is about."""
        wanted = [event for events in self._events.values() for event in events.values() if is_wanted(event)]
        if not wanted:
            return None
        newest = max(wanted, key=lambda event: int(event["metadata"]["resourceVersion"]))
        return str(newest["message"])

    def forget_old_events(self) -> None:
        """Keep only the Events of living pods, so that an old refusal does not explain a later wait."""
        living = self.living()
        self._events = {uid: events for uid, events in self._events.items() if uid in living}


class Stopwatch:
    """Measures for how long something has held without a break, for each of several keys."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def seconds(self, key: str, holds: bool) -> float:
        if not holds:
            self._since.pop(key, None)
            return 0
        now = asyncio.get_running_loop().time()
        return now - self._since.setdefault(key, now)


class StartMonitor:
    """Says why a gang's pods are not all up, and fails the allocation when waiting will not help."""

    def __init__(
        self,
        pods: GangPods,
        options: Pod,
        workloads: Workloads,
        tell: Listener,
        note_room: Callable[[bool], None],
        give_up: Callable[[Object], None],
    ) -> None:
        """`note_room` hears whether the gang is short of room, and `give_up` replaces a pod whose node is lost."""
        self._pods = pods
        self._options = options
        self._workloads = workloads
        self._tell = tell
        self._note_room = note_room
        self._give_up = give_up
        self._waited = 0.0  # seconds since all were up, apart from those in a queue
        self._timer = ObstacleTimer()
        self._queue_timer = ObstacleTimer(options.start_timeout)
        self._stranded = Stopwatch()
        self._room = pods.size  # as last told

    async def run(self, waited: float) -> None:
        """`waited` is the seconds that the gang's earlier submissions have taken of its `start_timeout`."""
        self._waited = waited
        while True:
            await asyncio.sleep(TICK)
            living = self._pods.living()
            pending = {uid: pod for uid, pod in living.items() if uid not in self._pods.up}
            running = len(living) - len(pending)
            held = list(filter(is_held, (self._pods.root, *pending.values())))
            self._explain_queue(held)
            if running >= self._pods.needed:
                self._waited = 0
                self._timer = ObstacleTimer()
                self._watch_the_rest(pending, running)
            elif held:
                self._note_room(True)
            else:
                self._waited = 0 if self._pods.is_behind_sibling else self._waited + TICK
                self._replace_stranded(pending)
                self._explain_wait(pending, running)

    def _watch_the_rest(self, pending: dict[str, Object], running: int) -> None:
        """Look after the pods that the gang can do without, and say when the room for them changes."""
        self._replace_stranded(pending)
        obstacles = {uid: each for uid, each in self._obstacles(pending, running).items() if self._lasts(uid, each)}
        self._note_room(bool(obstacles))
        size = self._pods.size
        if running >= size:
            self._pods.forget_old_events()
        missing = size - running - len(pending) if "" in obstacles else 0
        room = size - missing - len(obstacles.keys() - {""})
        if room != self._room:
            self._room = room
            why = next((obstacle.cause["message"] for obstacle in obstacles.values()), None)
            self._tell(Room(room, f"There is room for {room} of {size} pods, which will do; {why}." if why else ""))

    def _lasts(self, uid: str, obstacle: Obstacle) -> bool:
        """Return False for a mere warning about a new pod that has a node, such as a mount that is tried again."""
        pod = self._pods.present.get(uid)
        if not pod or not pod["spec"].get("nodeName") or obstacle.cause["kind"] != "start_timeout":
            return True
        return self._pods.age(uid) > _WARNING_SECONDS

    def _explain_queue(self, held: list[Object]) -> None:
        """Say why the root or some pods are held. A suspended gang first gets its grace period, to save its work."""
        is_ending = self._pods.is_suspended and not self._pods.up.isdisjoint(self._pods.present)
        obstacle = None if is_ending else self._workloads.obstacle(held)
        expired = self._queue_timer.expired({"": obstacle} if obstacle else {})
        if expired:
            self._tell(AllocationFailed(expired))
        elif obstacle:
            self._tell(Waiting(obstacle.cause["message"]))

    def _replace_stranded(self, pending: dict[str, Object]) -> None:
        """Replace pods that were put on a lost node, which counts as ready for a while after its loss."""
        for uid, pod in pending.items():
            is_stranded = pod["spec"].get("nodeName") in self._pods.lost_nodes and "startTime" not in pod["status"]
            if self._stranded.seconds(uid, is_stranded) > _STRANDED_SECONDS:
                self._give_up(pod)

    def _explain_wait(self, pending: dict[str, Object], running: int) -> None:
        obstacles = self._obstacles(pending, running)
        self._note_room(bool(obstacles))
        expired = self._timer.expired(obstacles)
        if expired:
            self._tell(AllocationFailed(expired))
            return
        first = next((obstacle.cause for obstacle in obstacles.values()), None)
        if first:
            why = first["message"]
        elif pending:
            why = "the next is being started, or its image pulled"
        else:
            why = "the next is being created"
        reason = f"{running} of {self._pods.needed} pods running; {why}"
        if self._pods.bad_nodes:
            reason += f"; the gang has left {', '.join(sorted(self._pods.bad_nodes))}"
        if self._waited > self._options.start_timeout:
            message = timed_out(self._options.start_timeout, reason)
            self._tell(AllocationFailed({"kind": first["kind"] if first else "start_timeout", "message": message}))
        elif first or self._waited > SLOW_SECONDS:
            self._tell(Waiting(reason))

    def _obstacles(self, pending: dict[str, Object], running: int) -> dict[str, Obstacle]:
        """Return them by the pod's uid, with an empty key for pods that cannot be created."""
        obstacles = {}
        for uid, pod in pending.items():
            obstacle = obstacle_of(pod, self._pods.events_of(uid))
            if obstacle:
                obstacles[uid] = obstacle._replace(cause=self._pods.placed(pod, obstacle.cause))
        if running + len(pending) < self._pods.size:
            to_job = self._pods.latest_message(lambda event: event.get("reason") in _NOT_CREATED)
            said = next(iter(self._pods.refusals.values()), to_job)
            if said:
                obstacles[""] = obstacle_to_creating(said, self._pods.needed)
        return obstacles
