"""Remembers how the pods of running jobs have failed, and names the first when a job fails or restarts.

Kubernetes often deletes a failed pod before its Job reads as failed, and a restarted container's log goes soon. So a
failure is noted when the watch of pods shows it, and the end of its log is read in the pass that follows. Nothing is
kept of a healthy pod, nor of a log. A new leader knows only what the pods that still exist can tell it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gangflow.core import debug
from gangflow.core.aio import all_of
from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError
from gangflow.kube.api import PODS, Api
from gangflow.kube.decision import Decision
from gangflow.kube.objects import Object, container_statuses, dig, labels_of, uid_of
from gangflow.manifests import blame
from gangflow.manifests.blame import Failure
from gangflow.manifests.kinds.jobset.fields import PREFIX
from gangflow.manifests.pod_failures import LAST_LINES, Source

_MOST_FAILURES = 2000  # of one job
_RUNS_KEPT = 3  # of one container
_LOGS_AT_ONCE = 8
_LOG_SECONDS = 15.0  # a busy kubelet is slow, and without its log a bystander may be named
_MOST_BYTES_READ = 4 << 20
_BYTES_KEPT = 64 << 10
_FOR_THE_PEER = 5.0  # seconds that a pass waits for a bystander's peer to show its own end
_FOR_THE_WATCH = 1.0  # and for any failure, since the watch of pods may lag behind that of Jobs
_Key = tuple[str, Source | None]  # a pod's uid, and the run of its container


@dataclass
class _Case:
    """One job's failures, in the order in which they were seen."""

    failures: dict[_Key, Failure] = field(default_factory=dict)
    unread: dict[Source, bool] = field(default_factory=dict)  # whether the kubelet has it as the previous run
    waits_since: float | None = None


class Diagnosis:
    """The failures of all jobs' pods. `wake` gets the uid of each job that has a new one."""

    def __init__(self, api: Api, wake: Callable[[str], None]) -> None:
        self._api = api
        self._wake = wake
        self._cases: dict[str, _Case] = {}  # by the job's uid
        self._reading = asyncio.Semaphore(_LOGS_AT_ONCE)

    def see(self, pod: Object, owner: str | None) -> None:
        """Note a pod's failures, if it is a JobSet's or `owner` is the uid of its job."""
        uid = owner or labels_of(pod).get(PREFIX + "jobset-uid")
        if not uid:
            return
        for failure in blame.failures_of(pod, time.time()):
            case = self._cases.setdefault(uid, _Case())
            source = failure.source
            taken = case.failures.get((failure.uid, None))
            if taken and failure.time >= taken.time:  # the pod's own stamp moves when its grace period is cut short
                continue
            is_new = (failure.uid, source) not in case.failures
            if source and (is_new or source in case.unread):
                case.unread[source] = _is_previous(pod, source)
            if is_new:
                _add(case, failure)
                self._wake(uid)

    def forget(self, uid: str) -> None:
        self._cases.pop(uid, None)

    async def read_logs(self, job: Object) -> None:
        """Refine the job's new failures by their logs. One that cannot be read in time is left as it is."""
        case = self._cases.get(uid_of(job))
        if not case or not case.unread:
            return
        sources = list(case.unread)
        reads = all_of(self._read(job["metadata"]["namespace"], case, source) for source in sources)
        with ignoring(asyncio.TimeoutError):
            await asyncio.wait_for(reads, _LOG_SECONDS)
        for source in sources:
            case.unread.pop(source, None)

    def explain(self, job: Object, decision: Decision) -> float | None:
        """Name the first pod to fail in a decision that has a setback, or return in how many seconds to try again."""
        if not decision.setback:
            if uid_of(job) in self._cases:  # a stale copy of the job may have begun a wait
                self._cases[uid_of(job)].waits_since = None
            return None
        case = self._cases.setdefault(uid_of(job), _Case())
        failure = blame.first_to_fail(list(case.failures.values()), decision.setback)
        if case.unread or not failure or failure.is_bystander:
            case.waits_since = case.waits_since or time.monotonic()
            left = case.waits_since + (_FOR_THE_PEER if failure else _FOR_THE_WATCH) - time.monotonic()
            if left > 0:
                return left
        case.waits_since = None
        blame.report(decision, decision.setback, failure)
        return None

    async def _read(self, namespace: str, case: _Case, source: Source) -> None:
        params = {"container": source.container, "tailLines": LAST_LINES, "limitBytes": _MOST_BYTES_READ}
        end = b""
        async with self._reading:
            params["previous"] = "true" if case.unread.get(source) else "false"
            stream = self._api.client.stream(PODS.path(namespace, f"{source.pod}/log"), params, _LOG_SECONDS)
            try:
                async with contextlib.aclosing(stream):
                    async for chunk in stream:
                        end = (end + chunk)[-_BYTES_KEPT:]
            except (OSError, GangflowError) as error:
                debug.log("the log of %s cannot be read, for a %s", source.pod, type(error).__name__)
        key = source.uid, source
        if key in case.failures:
            case.failures[key] = blame.with_log(case.failures[key], end.decode(errors="replace"))


def _add(case: _Case, failure: Failure) -> None:
    """Add a failure, and drop what is too old, since a job may restart for ever."""
    case.failures[failure.uid, failure.source] = failure
    if failure.source:
        case.failures.pop((failure.uid, failure.source._replace(restarts=failure.source.restarts - _RUNS_KEPT)), None)
    if len(case.failures) > _MOST_FAILURES:
        keys = list(case.failures)
        is_one_burst = failure.time - case.failures[keys[0]].time < 60  # of a huge job, whose first failures tell most
        del case.failures[keys[-1] if is_one_burst else keys[0]]


def _is_previous(pod: Object, source: Source) -> bool:
    """Return whether the kubelet serves that run's log as the previous one. It follows the container's `lastState`."""
    status = next(each for each in container_statuses(pod) if each["name"] == source.container)
    return source.restarts < status["restartCount"] or not dig(status, "state", "terminated")
