"""One pass over one job: decide from the cache, make sure that the job was current, and carry the decision out.

The cache may lag, its watches keep no order among themselves, and the process may die between any two writes. So:

- The job's status is written before any child is touched, guarded by its `resourceVersion`. If that write fails the
  copy was stale, and nothing else is done. A crash or a stale cache then never counts a restart twice.
- If the status is unchanged but children are to change, the job is read afresh for the same guarantee.
- Only a new job's first children come before its status, since it has no past to be wrong about.
- A pass is put off until the cache has seen the last pass's writes, or it would repeat them.
- Nothing is written once this process has stopped leading.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gangflow.core import debug
from gangflow.core.aio import Background
from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError
from gangflow.kube import actions, pod_groups
from gangflow.kube.api import Api, ApiError, Resource
from gangflow.kube.config import ClusterAccess
from gangflow.kube.decision import Decision, Event
from gangflow.kube.objects import Object, dig, is_terminating, moment_of, name_of, timestamp, uid_of
from gangflow.kube.workloads import is_held
from gangflow.manifests.kind import Kind, Network
from gangflow.manifests.kinds.training import pod_group
from gangflow.manifests.operator import endpoints
from gangflow.manifests.operator.cache import Cache
from gangflow.manifests.operator.scope import NAME

_BACKLOG = 10_000
_LONGEST_MESSAGE = 1024
_LONGEST_WAIT = 30.0
_log = logging.getLogger(__name__)
_CATCH_UP_SECONDS = 30.0
_IN_REASONS = {"Service": "HeadlessService", "PersistentVolumeClaim": "PVC"}  # as upstream's Events spell these kinds


class EventRecorder:
    """Sends Kubernetes Events in the background, so that no pass waits for one. They may be lost, but never repeat."""

    def __init__(self, api: Api, is_busy: Callable[[], bool]) -> None:
        self._api = api
        self._is_busy = is_busy  # Events give way for a while when jobs wait for a pass
        self._unsent: asyncio.Queue[Object] = asyncio.Queue(_BACKLOG)

    def add(self, job: Object, event: Event) -> None:
        """Queue an Event. Its name follows from its content, so a refusal that recurs with each retry is one Event."""
        metadata = job["metadata"]
        now = timestamp(time.time())
        digest = hashlib.sha256(repr((uid_of(job), metadata["resourceVersion"], event)).encode()).hexdigest()
        about = {key: metadata[key] for key in ("name", "namespace", "uid", "resourceVersion")}
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{name_of(job)}.{digest[:16]}", "namespace": metadata["namespace"]},
            "involvedObject": {"apiVersion": job["apiVersion"], "kind": job["kind"], **about},
            "type": "Warning" if event.is_warning else "Normal",
            "reason": event.reason,
            "message": event.message[:_LONGEST_MESSAGE],
            "source": {"component": NAME},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with ignoring(asyncio.QueueFull):
            self._unsent.put_nowait(body)

    async def send(self) -> None:
        while True:
            event = await self._unsent.get()
            while self._is_busy() and time.time() < moment_of(event["firstTimestamp"]) + _LONGEST_WAIT:
                await asyncio.sleep(0.1)
            try:
                await actions.create(self._api, event)
            except GangflowError as error:  # its text may quote the Event, and that a template
                debug.log("the Event %s is lost to a %s", name_of(event), type(error).__name__)
            self._unsent.task_done()

    async def sent(self) -> None:
        await self._unsent.join()


class Result(NamedTuple):
    """Whether a pass has failed, and in how many seconds the job needs another."""

    again_in: float | None = None
    has_failed: bool = False


class _Writer(Api):
    """Writes only for the leader, and notes the versions that it makes."""

    def __init__(self, connection: ClusterAccess, is_leader: Callable[[], bool]) -> None:
        super().__init__(connection, None, _log.warning)
        self._is_leader = is_leader
        self.versions: dict[Resource, int] = {}

    async def request(self, method: str, path: str, **options: Any) -> Object:
        if not self._is_leader():
            raise GangflowError("This operator no longer leads.")
        if method == "GET":
            return await super().request(method, path, **options)
        endpoints.WRITES.labels(method).inc()
        stored = await super().request(method, path, **options)
        version = dig(stored, "metadata", "resourceVersion")
        if version:
            resource = actions.resource_of(stored["kind"], stored["apiVersion"])
            self.versions[resource] = max(int(version), self.versions.get(resource, 0))
        return stored


@dataclass
class _Memory:
    """What is known of a job between passes. It only saves work, and a new leader does without."""

    generation: int | None = None
    looks_up: bool = False  # whether a pass asks for its `references`
    shared: list[tuple[str, str]] = field(default_factory=list)
    support: pod_groups.Support = field(default_factory=pod_groups.Support)
    written: dict[Resource, int] = field(default_factory=dict)
    written_at: float = 0.0


class Reconciler:
    """Makes passes over the cache's jobs."""

    def __init__(
        self,
        connection: ClusterAccess,
        cache: Cache,
        events: EventRecorder,
        network: Network,
        is_leader: Callable[[], bool],
        background: Background,
    ) -> None:
        """`background` gets the watches that jobs turn out to need."""
        self._connection = connection
        self._cache = cache
        self._events = events
        self._network = network
        self._is_leader = is_leader
        self._background = background
        self._memories: dict[str, _Memory] = {}

    async def run(self, uid: str) -> Result:
        """Make one pass over a job. It never raises, so a bad job stops no other."""
        found = self._cache.job(uid)
        if not found:
            self._memories.pop(uid, None)
            self._cache.watch_shared(uid, ())
            self._cache.diagnosis.forget(uid)
            return Result()
        kind, job = found
        memory = self._memories.setdefault(uid, _Memory())
        if time.monotonic() < memory.written_at + _CATCH_UP_SECONDS and not self._cache.has_seen(memory.written):
            return Result(again_in=1)  # it would only repeat the last pass's writes
        api = _Writer(self._connection, self._is_leader)
        result = Result(has_failed=True)
        try:
            with endpoints.PASS_SECONDS.labels(kind.name).time():
                result = await self._pass(api, kind, job, memory)
        except GangflowError as error:
            self._report_failure(job, "PassFailed", error)
        except Exception:
            _log.exception("%s: the pass has failed.", _title(job))
        memory.written = api.versions
        memory.written_at = time.monotonic()
        endpoints.FAILED_PASSES.labels(kind.name).inc(result.has_failed)
        return result

    async def _pass(self, api: Api, kind: Kind, job: Object, memory: _Memory) -> Result:
        is_new = memory.generation is None and "status" not in job
        if memory.generation != job["metadata"]["generation"]:
            defaulted = kind.defaulted(job)
            is_valid = not kind.faults(defaulted)
            memory.looks_up = bool(kind.templates) and is_valid and not kind.manager_path(job)
            memory.shared = kind.shared(defaulted) if is_valid else []
            memory.support = await self._support(kind.scheduler_name(defaulted) if is_valid else None)
            memory.generation = job["metadata"]["generation"]
            self._cache.watch_shared(uid_of(job), [(job["metadata"]["namespace"], *each) for each in memory.shared])
        scheduler = memory.support.usable
        if scheduler and not await self._cache.watch_also(scheduler.resource, self._background):
            memory.support = pod_groups.Support(scheduler, is_served=False)
        network = Network(self._network.domain, memory.support)
        diagnosis = self._cache.diagnosis
        if kind.outcome(job) or is_held(job):
            diagnosis.forget(uid_of(job))
        await diagnosis.read_logs(job)
        decision = await self._decide(api, kind, job, network, memory.looks_up and not is_terminating(job))
        patience = diagnosis.explain(job, decision)
        if patience:
            return Result(again_in=patience)
        # A new job has no past to be wrong about, so one status after its children are made does for two.
        current = job if is_new and decision.create else await self._confirm(api, kind, job, decision)
        if not current:
            debug.log("%s: the cache's copy is stale, so the pass ends", _title(job))
            return Result()  # the watch will bring what has changed
        refusals = await actions.carry_out(api, decision, memory.shared)
        if refusals:
            item, error = refusals[0]
            verb = "Update" if "uid" in item["metadata"] else "Creation"
            reason = f"{_IN_REASONS.get(item['kind'], item['kind'])}{verb}Failed"
            self._report_failure(current, kind.refusal_reason or reason, error)
        if decision.obstacle:
            self._report_failure(current, kind.refusal_reason, GangflowError(decision.obstacle))
        again_in = decision.recheck_at - time.time() if decision.recheck_at else None
        return Result(again_in, has_failed=bool(refusals or decision.obstacle))

    async def _decide(self, api: Api, kind: Kind, job: Object, network: Network, looks_up: bool) -> Decision:
        """Read what the job refers to, and decide. If that cannot be read, the job can still be suspended or ended."""
        observed = self._cache.observed(uid_of(job))
        try:
            for reference in kind.references(kind.defaulted(job), observed) if looks_up else ():
                observed += await self._look_up(api, job, reference)
        except GangflowError as error:
            decision = kind.decide(job, observed, time.time(), network)
            return replace(decision, create=[], obstacle=str(error))
        return kind.decide(job, observed, time.time(), network)

    async def _look_up(self, api: Api, job: Object, reference: Object) -> list[Object]:
        """Return the object if it exists. Only PodGroups are watched for this; anything else is read, and not held."""
        if reference["kind"] != pod_groups.KIND:
            found = await actions.read(api, reference)
            return [found] if found else []
        known = {f"{it.resource.group}/{it.resource.version}": it for it in pod_groups.SCHEDULERS}
        scheduler = known.get(reference["apiVersion"])
        if not scheduler or not await self._cache.watch_also(scheduler.resource, self._background):
            lack = pod_groups.Support(scheduler, is_served=False).lack
            raise GangflowError(
                f"The job needs a PodGroup, but {lack}. Install that scheduler, or use another runtime."
            )
        return [item for item in self._cache.observed(uid_of(job)) if item["kind"] == pod_groups.KIND]

    async def _support(self, scheduler_name: str | None) -> pod_groups.Support:
        """Ask what the cluster offers to the job's scheduler. PodGroups that are watched are known to be usable."""
        known = pod_groups.named(scheduler_name) or pod_groups.COSCHEDULING
        if scheduler_name and known.resource in self._cache.watches:
            return pod_groups.Support(known)
        return await pod_groups.support(self._cache.api, scheduler_name, pod_group.VERBS)

    async def _confirm(self, api: Api, kind: Kind, job: Object, decision: Decision) -> Object | None:
        """Store the decided status and return the job, or None if the decision rests on a stale copy.

        Watches keep no order among themselves, so a child's deletion can be seen before its owner's.
        """
        if decision.status == (job.get("status") or {}):
            if not (decision.create or decision.update or decision.update_status or decision.delete):
                return job
            version = dig(await actions.read(api, job), "metadata", "resourceVersion")
            return job if version == job["metadata"]["resourceVersion"] else None
        stored = await actions.replace(api, job | {"status": decision.status}, "/status")
        if stored:
            for event in decision.events:
                _log.info("%s: %s", _title(job), event.reason)
                self._events.add(stored, event)
            ending = kind.outcome(stored)
            if ending and not kind.outcome(job):
                endpoints.count_end(job, ending["type"])
        return stored

    def _report_failure(self, job: Object, reason: str, error: GangflowError) -> None:
        """Log a failure. The server's text may quote a template, so it goes only to the job's own namespace."""
        status = f" ({error.status})" if isinstance(error, ApiError) else ""
        _log.warning("%s: %s%s. Its events have the cause.", _title(job), reason, status)
        self._events.add(job, Event(reason, str(error), is_warning=True))


def _title(job: Object) -> str:
    return f"{job['kind']} {job['metadata']['namespace']}/{name_of(job)}"
