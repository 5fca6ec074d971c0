"""Ends the deadlock of gangs that each hold some of their pods, where no queue or gang scheduler prevents it.

A gang that has held the same part of its pods for a while *gives way*: it deletes all its objects, pauses, and is
submitted again. No attempt has begun in those pods, so that costs no retry.

- Gangs of one namespace see each other. The one that lacks the fewest pods is *ahead*. The others give way soon, and
  pause until it has its pods.
- Any other gang may be the rival too, unseen. So all gangs that are still stuck give way together, when the clock
  reaches a full minute, and come back after random pauses. The first to come back finds all the room free.
- A gang that gets back all that it gave was only waiting for running work, and gives way less often from then on. The
  longer periods are multiples of the shorter ones, so such gangs still give way together.
- A gang keeps its pods while an autoscaler or a preemption is making room, while a queue has it, and while it has a pod
  that was part of the complete gang, since that pod may hold a task's files.

The API server is asked only while a gang is stuck or pauses.
"""

import asyncio
import collections
import random
import time
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from gangflow.core.aio import now
from gangflow.gang.backends.kubernetes.gang_pods import TICK, GangPods, is_unschedulable
from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from gangflow.kube.api import EVENTS, PODS, Api
from gangflow.kube.objects import Object, dig, has_ended, is_terminating, labels_of, moment_of

HOLD_SECONDS = 20.0  # before it gives way to a gang that is ahead; an autoscaler has spoken by then
PAUSE_SECONDS = 12.0  # the scheduler tries another gang's pod again within 10
_PERIODS = (60, 240, 480)  # seconds, by how often in a row it has given way for nothing
_SPREAD = 30.0  # of the random pauses
_LONGEST_PAUSE = 180.0
_QUOTA_PAUSE = 65.0  # a Job tries to create a refused pod again within 60
_PROVISIONING_SECONDS = 900.0  # after which the cluster autoscaler gives up on a node
_SCALING_UP = ("TriggeredScaleUp", "Nominated")  # Events on a pod, from the cluster autoscaler and from Karpenter
_NOT_SCALING_UP = "NotTriggerScaleUp"


class Surroundings:
    """What the API server says of the other gangs in a namespace, and of autoscalers."""

    def __init__(self, api: Api) -> None:
        self._api = api

    async def unplaced(self) -> collections.Counter[str]:
        """Count each gang's pods that the scheduler has no room for."""
        pods = await self._pods(GANG_LABEL, fieldSelector="spec.nodeName=")
        return collections.Counter(labels_of(pod)[GANG_LABEL] for pod in pods if is_unschedulable(pod))

    async def holding(self, gangs: Collection[str]) -> set[str]:
        """Return those of the gangs that have a pod on a node, and are not giving it back."""
        pods = await self._pods(f"{GANG_LABEL} in ({','.join(gangs)})", fieldSelector="spec.nodeName!=")
        return {labels_of(pod)[GANG_LABEL] for pod in pods if not is_terminating(pod)}

    async def has_pods(self, gang: str) -> bool:
        return bool(await self._pods(f"{GANG_LABEL}={gang}"))

    async def is_scaling_up(self, pods: Collection[str]) -> bool:
        """Return whether an autoscaler's last word on one of these pods, by uid, is that it is adding a node."""
        events = []
        for reason in (*_SCALING_UP, _NOT_SCALING_UP):
            listed = await self._api.list(EVENTS, fieldSelector=f"reason={reason}")
            events += [event for event in listed["items"] if event["involvedObject"].get("uid") in pods]
        latest = {event["involvedObject"]["uid"]: event for event in sorted(events, key=_moment)}
        recent = [event for event in latest.values() if _moment(event) > time.time() - _PROVISIONING_SECONDS]
        return any(event["reason"] in _SCALING_UP for event in recent)

    async def _pods(self, labels: str, **selectors: str) -> list[Object]:
        listed = await self._api.list(PODS, labelSelector=labels, **selectors)
        return [pod for pod in listed["items"] if not has_ended(pod)]


class _Turn(NamedTuple):
    """One time that a gang gives way."""

    pods: int = 0
    rival: str = ""  # the gang that is furthest ahead, if any is seen
    pause: float = 0
    fruitless: int = 0  # how often in a row it had given way for nothing before


class Standoff:
    """Decides when a gang gives way, and for how long. It lasts through all the gang's submissions for one task."""

    def __init__(self, surroundings: Surroundings, start_timeout: float) -> None:
        self._surroundings = surroundings
        self._start_timeout = start_timeout
        self._since = now()  # when the gang began to wait
        self._name = ""
        self._last = _Turn()

    @property
    def waited(self) -> float:
        """The seconds that count against `start_timeout` already."""
        return now() - self._since

    async def until_due(self, name: str, pods: GangPods, has_begun: Callable[[], Awaitable[bool]]) -> str:
        """Return when the gang is to give way, with the line that says so.

        `has_begun` says whether the pods that it has at first may have run an attempt, under an earlier launcher.
        """
        self._name = name
        veterans = set(_placed(pods))
        if veterans and not await has_begun():
            veterans = set()
        held = 0
        held_since = now()
        asked = now()
        clock = time.time()
        while True:
            await asyncio.sleep(TICK)
            placed = _placed(pods)
            period = _PERIODS[min(self._fruitless(held, ""), len(_PERIODS) - 1)]
            is_new_period = time.time() // period > clock // period
            clock = time.time()
            if pods.is_behind_sibling:
                self._since = now()
            if len(placed) >= pods.needed:
                self._since = now()
                self._last = _Turn()
                if pods.up.issuperset(placed):
                    veterans = set(placed)
            if len(placed) != held or not veterans.isdisjoint(placed) or not _is_stuck(pods, len(placed)):
                held = len(placed)
                held_since = now()
                continue
            is_everyones_turn = is_new_period and now() - held_since >= 2 * HOLD_SECONDS
            if is_everyones_turn or now() - max(held_since, asked) >= HOLD_SECONDS:
                asked = now()
                turn = await self._plan(pods, held, now() - held_since, is_everyones_turn)
                if turn and await self._may_take(turn, pods):
                    self._last = turn
                    return _announcement(turn, pods.needed)

    async def pause(self) -> None:
        """Wait until the gang's pods are gone, and the other gangs have had their turn."""
        limit = now() + min(_LONGEST_PAUSE, (self._start_timeout - self.waited) / 2)
        while now() < limit and await self._surroundings.has_pods(self._name):
            await asyncio.sleep(2 * TICK)
        await asyncio.sleep(self._last.pause)
        while self._last.rival and now() < limit and self._last.rival in await self._surroundings.unplaced():
            await asyncio.sleep(PAUSE_SECONDS)

    def _fruitless(self, held: int, rival: str) -> int:
        """Return how often in a row the gang has got back all that it gave, to that rival or to nobody in sight."""
        is_same = 0 < self._last.pods <= held and rival in ("", self._last.rival)
        return self._last.fruitless + 1 if is_same else 0

    async def _plan(self, pods: GangPods, held: int, seconds: float, is_everyones_turn: bool) -> _Turn | None:
        """Return how a gang that has held so many pods for so long gives way, if it is time."""
        unplaced = await self._surroundings.unplaced()
        least_pause = _QUOTA_PAUSE if pods.is_over_quota else PAUSE_SECONDS
        if self._name not in unplaced and not pods.is_over_quota:
            return None  # the watch is behind
        ours = (pods.needed - held, self._name)
        closer = [gang for gang, count in unplaced.items() if gang != self._name and (count, gang) < ours]
        ahead = await self._surroundings.holding(closer) if closer else set()
        rival = min(ahead, key=lambda gang: (unplaced[gang], gang), default="")
        fruitless = self._fruitless(held, rival)
        if rival and seconds >= HOLD_SECONDS * 4**fruitless:
            return _Turn(held, rival, least_pause * random.uniform(1, 1.5), fruitless)  # so that they return one by one
        if is_everyones_turn:
            return _Turn(held, "", least_pause + random.uniform(0, _SPREAD), self._fruitless(held, ""))
        return None

    async def _may_take(self, turn: _Turn, pods: GangPods) -> bool:
        if self.waited + turn.pause + HOLD_SECONDS > self._start_timeout:
            return False  # there would be no time for another try
        waiting = [uid for uid, pod in pods.living().items() if is_unschedulable(pod)]
        return not await self._surroundings.is_scaling_up(waiting) and len(_placed(pods)) == turn.pods


def _announcement(turn: _Turn, size: int) -> str:
    what = f"only {turn.pods} of {size} pods have room, so it gives them back"
    if turn.rival:
        return f"{what} for the gang {turn.rival}, which is stuck too, and then tries again"
    return f"{what} in case another gang is stuck too, and tries again in {turn.pause:.0f} s"


def _placed(pods: GangPods) -> list[str]:
    return [uid for uid, pod in pods.living().items() if pod["spec"].get("nodeName")]


def _is_stuck(pods: GangPods, held: int) -> bool:
    """Return whether the gang holds some room and lacks more, with nobody in charge of getting it."""
    if not 0 < held < pods.needed or pods.is_suspended:
        return False
    if pods.is_queued:
        return False
    waiting = [pod for pod in pods.living().values() if not pod["spec"].get("nodeName")]
    if any(dig(pod, "status", "nominatedNodeName") for pod in waiting):  # the scheduler is preempting for it
        return False
    return pods.lacks_room


def _moment(event: Object) -> float:
    return moment_of(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
