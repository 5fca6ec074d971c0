"""Replaces a gang's lost pods at once. Their Job would wait 10 s, and twice as long after each loss, up to 10 minutes.

A replacement is the pod that the Job would make, so the Job counts it as its own, and makes no other. The Job remains
in charge: it replaces the pod if the launcher is gone or may not create pods, and if both have made one, it deletes the
one that is further behind.

- The Job is read anew for each try. Its template then has what a queue has added, and nothing is created for a Job that
  is suspended, has ended or is being deleted.
- The new pod starts while the old one uses its grace period, except in a queue, whose quota has no room for both.
- It stays off the nodes that the gang has left. It avoids one that has gone silent, which counts as ready for a while,
  and is by then the emptiest.
- Only pods that fail at their start, one after another, make the next one wait.
"""

import asyncio
import collections
from collections.abc import Callable

from gangflow.core import debug
from gangflow.core.aio import Background
from gangflow.core.causes import Cause
from gangflow.core.gang import Gang
from gangflow.gang.backends.kubernetes import avoidance
from gangflow.gang.backends.kubernetes.gang_pods import GangPods
from gangflow.gang.backends.kubernetes.render import job_and_index, node_of
from gangflow.gang.policy import DISRUPTIONS
from gangflow.kube import pod_status
from gangflow.kube.api import JOBS, PODS, Api, ApiError
from gangflow.kube.objects import (
    INDEX,
    Object,
    containers_of,
    dig,
    has_ended,
    is_owned_by,
    is_terminating,
    mark,
    name_of,
    new_child,
    random_suffix,
    reference_to,
    uid_of,
)
from gangflow.kube.obstacles import obstacle_to_creating

_TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"  # a Job counts no pod's success without it
_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
_START_SECONDS = 10.0  # a pod that fails sooner has failed at its start
_LONGEST_PAUSE = 60.0  # after failed starts
_SHORTEST_RETRY = 0.25  # after a refusal that may pass
_LONGEST_RETRY = 8.0
_JOBS_TURN_SECONDS = 2.0  # a Job that is not backing off adds a pod within this time
_POLL_SECONDS = 0.05


def pod_for(job: Object, index: int) -> Object:
    """Return a pod such as the Indexed Job makes for that index."""
    hostname = f"{name_of(job)}-{index}"
    pod = new_child(job, "Pod", f"{hostname}-{random_suffix()}", job["spec"]["template"])
    mark(pod, {INDEX: str(index)}, {INDEX: str(index)})
    metadata = pod["metadata"]
    # Some clusters allow `blockOwnerDeletion` only to those who may update the Job's finalizers, which `edit` may not.
    metadata["ownerReferences"] = [reference_to(job) | {"controller": True}]
    metadata["finalizers"] = [*metadata.get("finalizers", ()), _TRACKING_FINALIZER]
    pod["spec"]["hostname"] = hostname
    variable = {"name": _INDEX_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}}
    for container in containers_of(pod):
        variables = container.setdefault("env", [])
        if all(each["name"] != _INDEX_VARIABLE for each in variables):
            variables.append(variable)
    return pod


class Replacer:
    """Fills the places that one gang's pods have left. A place is a pod's number in the gang."""

    def __init__(
        self, api: Api, gang: Gang, pods: GangPods, background: Background, is_wanted: Callable[[], bool]
    ) -> None:
        """`is_wanted` says whether a task still needs the gang."""
        self._api = api
        self._gang = gang
        self._pods = pods
        self._background = background
        self._is_wanted = is_wanted
        self._filling: dict[int, asyncio.Task[None]] = {}  # by place
        self._failed_starts: collections.Counter[int] = collections.Counter()  # in a row, by place

    def replace(self, lost: Object, cause: Cause) -> None:
        """Begin to replace a pod that has just gone down, unless its place has another."""
        place = node_of(lost)
        if self._is_vacant(place):
            self._start(place, lost, self._pause_after(lost, cause))
            if self._pods.needed < self._pods.size:
                self.fill_vacancies()  # the back-off also holds back the pods that a quota has had no room for

    def fill_vacancies(self) -> None:
        """Begin to create the pods that the gang lacks from earlier, if its Job is backing off."""
        taken = {node_of(pod) for pod in self._pods.living().values()}
        taken |= {place for place, filling in self._filling.items() if not filling.done()}
        for place in set(range(self._pods.size)) - taken:
            self._start(place, None, 0)

    def _start(self, place: int, lost: Object | None, pause: float) -> None:
        if place in self._filling:
            self._filling[place].cancel()
        self._filling[place] = self._background.start(self._fill(place, lost, pause))

    def _is_vacant(self, place: int) -> bool:
        return self._is_wanted() and not self._pods.living_at(place)

    def _pause_after(self, lost: Object, cause: Cause) -> float:
        """Count a failed start, and return the seconds that the next pod has to wait."""
        place = node_of(lost)
        was_up = uid_of(lost) in self._pods.up
        if not was_up and pod_status.main_state(lost, "running"):
            # An earlier launcher's pod may still be saving, and no leader would wait for it.
            return float(lost["metadata"].get("deletionGracePeriodSeconds", 0))
        if (was_up and cause["kind"] in DISRUPTIONS) or self._pods.age(uid_of(lost)) > _START_SECONDS:
            self._failed_starts[place] = 0
            return 0
        self._failed_starts[place] += 1
        return min(2.0 ** min(self._failed_starts[place] - 1, 10), _LONGEST_PAUSE)

    async def _fill(self, place: int, lost: Object | None, pause: float) -> None:
        """Create a pod for the place, unless the Job does so first."""
        await asyncio.sleep(pause)
        while self._pods.is_queued and self._is_ending(lost):
            await asyncio.sleep(_POLL_SECONDS)
        retry = _SHORTEST_RETRY
        try:
            while self._is_vacant(place):
                if self._pods.is_suspended or not lost:
                    lost = None
                    await self._leave_to_job()
                try:
                    if not self._is_vacant(place) or await self._try(place, lost):
                        return
                except ApiError as error:
                    debug.log("a replacement for pod %d was refused: %s", place, error)
                    if obstacle_to_creating(str(error), self._pods.needed).patience is not None:
                        return  # the Job may have the right, or else its own refusal is reported
                    self._pods.refusals[place] = str(error)
                await asyncio.sleep(retry)
                if not self._is_ending(lost):  # or else a quota is about to have room
                    retry = min(retry * 2, _LONGEST_RETRY)
        finally:
            self._pods.refusals.pop(place, None)

    async def _try(self, place: int, lost: Object | None) -> bool:
        """Create the pod if its Job wants one. Return False if the Job is suspended, and so may want one later."""
        name, index = job_and_index(self._gang, place)
        job = await self._api.get(JOBS, name)
        if not job or _is_over(job):
            return True
        if job["spec"].get("suspend"):
            return False
        if lost and not is_owned_by(lost, job):
            return True  # it is left of an earlier Job of this name
        if not lost and not dig(job, "status", "failed"):
            return True  # the Job is not backing off
        if lost and not is_terminating(lost) and not has_ended(lost):
            await self._api.delete(PODS, name_of(lost))  # or the Job would keep it, and delete the new one
        if self._is_vacant(place):
            pod = pod_for(job, index)
            avoidance.exclude(pod["spec"], self._pods.bad_nodes)
            avoidance.prefer_others(pod["spec"], self._pods.doubted_nodes | self._pods.lost_nodes)
            debug.log("creating the pod %s in place of a lost one", name_of(pod))
            await self._api.create(PODS, pod)
        return True

    async def _leave_to_job(self) -> None:
        """Return once the gang is not suspended, and its Jobs have stopped adding pods by themselves."""
        count = None
        while self._pods.is_suspended or count != len(self._pods.present):
            count = None if self._pods.is_suspended else len(self._pods.present)
            await asyncio.sleep(_JOBS_TURN_SECONDS)

    def _is_ending(self, lost: Object | None) -> bool:
        return lost is not None and uid_of(lost) in self._pods.present


def _is_over(job: Object) -> bool:
    """Return whether the Job needs no more pods. One agent ends well only when all do."""
    return is_terminating(job) or pod_status.is_finished(job) or bool(dig(job, "status", "succeeded"))
