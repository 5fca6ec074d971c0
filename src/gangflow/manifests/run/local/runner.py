"""Runs a job on this machine, and says what of a manifest is ignored or refused here."""

import asyncio
import os
import time
import uuid
from collections.abc import Iterator

from gangflow.core.aio import cancel
from gangflow.core.events import Emit
from gangflow.kube.decision import Decision
from gangflow.kube.objects import (
    Object,
    annotations_of,
    containers_of,
    dig,
    is_owned_by,
    is_terminating,
    timestamp,
    uid_of,
)
from gangflow.manifests import schema
from gangflow.manifests.kind import Kind
from gangflow.manifests.kinds.jobset import children
from gangflow.manifests.kinds.jobset.fields import pods_at_once
from gangflow.manifests.kinds.trainjob.bound import BoundTrainJob
from gangflow.manifests.run.choice import Manifest
from gangflow.manifests.run.local import jobs, trainjob
from gangflow.manifests.run.local.environment import Loopback
from gangflow.manifests.run.local.gpus import PodGpus
from gangflow.manifests.run.local.kubelet import Kubelet
from gangflow.manifests.run.runner import ManifestRunner
from gangflow.manifests.schema import Problem
from gangflow.store.runs import RunRecords

MAX_PODS = 200
_OF_A_JOB = {"template", "completionMode", "completions", "parallelism", "suspend", "podReplacementPolicy"}
_OF_A_JOB |= {"backoffLimit", "backoffLimitPerIndex", "maxFailedIndexes", "podFailurePolicy", "activeDeadlineSeconds"}
_OF_A_POD = {"containers", "initContainers", "restartPolicy", "terminationGracePeriodSeconds", "hostname", "subdomain"}
_OF_A_CONTAINER = {"name", "command", "args", "env", "ports", "restartPolicy", "startupProbe", "readinessProbe"}


class LocalRunner(ManifestRunner):
    """A cluster of one, in memory: it holds a job's children, and carries out what the controllers decide."""

    def __init__(self, manifest: Manifest, records: RunRecords, emit: Emit) -> None:
        job = manifest.job()
        namespace = job["metadata"].setdefault("namespace", "default")
        ignored_of_runtime: list[str] = []
        if isinstance(manifest.kind, BoundTrainJob):
            kind, ignored_of_runtime = trainjob.for_this_machine(manifest.kind, job)
            manifest = manifest._replace(kind=kind)
            manifest.refuse(trainjob.refusals(kind, job))
        self._ignored = _set_aside(manifest.kind, job) + ignored_of_runtime + manifest.others
        manifest.refuse(_refusals(manifest.kind, job))
        job["metadata"]["uid"] = str(uuid.uuid4())
        super().__init__(manifest, job, records, emit)
        self._network = Loopback(dict(self.kind.hosts(job)), namespace)
        self._gpus = PodGpus([pod for pod, count in _pods_of(self.kind, job) for _ in range(count)])
        self._children: dict[str, Object] = {}  # by uid
        self._kubelets: dict[str, tuple[Kubelet, asyncio.Task[None]]] = {}

    async def start(self) -> None:
        ignored = f" Ignored here: {', '.join(self._ignored)}." if self._ignored else ""
        self.say(f"{self.manifest.title} runs as processes on this machine.{ignored}")
        shortage = self._gpus.shortage()
        if shortage:
            self.say(shortage)

    async def step(self) -> float | None:
        decisions = []
        for job in [child for child in self._children.values() if child["kind"] == "Job"]:
            pods = [child for child in self._children.values() if is_owned_by(child, job)]
            if is_terminating(job):
                self._collect(job, pods)
                continue
            decision = jobs.decide(job, pods, time.time())
            decisions.append(decision)
            if decision.status != job.get("status"):
                job["status"] = decision.status
                self.see(job)
            self._carry_out(decision)
        decision = self.decide(self._children.values(), self._network)
        decisions.append(decision)
        self._carry_out(decision)
        return min(filter(None, (decision.recheck_at for decision in decisions)), default=None)

    async def read_out(self) -> None:
        """Do nothing: a container counts as ended only once its output has been read."""

    async def finish(self, has_succeeded: bool) -> None:
        if has_succeeded:
            await self.linger()
        await self.stop()

    async def stop(self) -> None:
        for kubelet, _ in list(self._kubelets.values()):
            self._delete(kubelet.pod)
        await self.changes.until(lambda: not self._kubelets)

    async def leave(self) -> None:
        await cancel(task for _, task in self._kubelets.values())

    def _carry_out(self, decision: Decision) -> None:
        for item in decision.delete:
            if item["kind"] in ("Job", "Pod"):
                self._delete(item)
        for item in decision.create:
            uid = str(uuid.uuid4())
            item["metadata"]["uid"] = uid
            self._children[uid] = item
            if item["kind"] == "Pod":
                kubelet = Kubelet(item, self._network, self.log_writer, self.see)
                self._kubelets[uid] = kubelet, self.background.start(self._run_pod(kubelet))
            self.see(item)

    async def _run_pod(self, kubelet: Kubelet) -> None:
        try:
            with self._gpus.held_by(kubelet.pod) as variables:
                await kubelet.run(variables)
        finally:
            del self._kubelets[uid_of(kubelet.pod)]
            self.wake()
        if is_terminating(kubelet.pod):
            self._forget(kubelet.pod)

    def _delete(self, item: Object) -> None:
        """Delete in the foreground: a Job stays until its pods are gone, and a pod until its processes are."""
        item["metadata"].setdefault("deletionTimestamp", timestamp(time.time()))
        if uid_of(item) in self._kubelets:
            self._kubelets[uid_of(item)][0].changed()
        elif item["kind"] == "Pod":
            self._forget(item)
        else:
            self._collect(item, [child for child in self._children.values() if is_owned_by(child, item)])

    def _collect(self, job: Object, pods: list[Object]) -> None:
        for pod in pods:
            if not is_terminating(pod):
                self._delete(pod)
        if not any(uid_of(pod) in self._children for pod in pods):
            self._forget(job)

    def _forget(self, item: Object) -> None:
        del self._children[uid_of(item)]
        self.see(item, deleted=True)


def _set_aside(kind: Kind, job: Object) -> list[str]:
    """Remove the fields that only a cluster could honour from a defaulted job, and name all that is ignored."""
    removed = []
    for *parents, key in kind.cluster_paths(job):
        del dig(job, *parents)[key]
        removed.append(key)
    for _, value, _ in schema.walk(kind.schema, job):
        if children.TOPOLOGY in annotations_of(value):
            del value["metadata"]["annotations"][children.TOPOLOGY]
            removed.append("exclusive placement")
    ignored = [name for child in kind.children(job) for name in _ignored_in(child)]
    return list(dict.fromkeys(ignored + removed))


def _refusals(kind: Kind, job: Object) -> Iterator[Problem]:
    """Yield what a laptop cannot run."""
    yield from kind.unsupported(job)
    for field, container, path in schema.walk(kind.schema, job):
        if field is schema.CONTAINER and not container.get("command"):
            message = "it is missing, and a laptop has no image to take it from. Add it, or run --with kubernetes."
            yield Problem(f"{path}.command", message)
    pods = sum(count for _, count in _pods_of(kind, job))
    if pods > MAX_PODS:
        yield Problem("spec", f"it has {pods} pods, and a laptop runs up to {MAX_PODS}. Run --with kubernetes.")


def _pods_of(kind: Kind, job: Object) -> Iterator[tuple[Object, int]]:
    """Yield each pod or pod template of the job, and how many of it run at once."""
    for child in kind.children(job):
        if child["kind"] == "Job":
            yield child["spec"]["template"], pods_at_once(child["spec"])
        elif child["kind"] == "Pod":
            yield child, 1


def _ignored_in(child: Object) -> Iterator[str]:
    if child["kind"] == "Job":
        yield from (key for key in child["spec"] if key not in _OF_A_JOB)
    elif child["kind"] != "Pod":
        return
    pod = child["spec"]["template"] if child["kind"] == "Job" else child
    for container in containers_of(pod):
        honoured = _OF_A_CONTAINER | ({"workingDir"} if os.path.isdir(container.get("workingDir", "")) else set())
        yield from (key for key in container if key not in honoured)
        for variable in container.get("env", ()):
            if (variable.get("valueFrom") or {}).keys() - {"fieldRef", "resourceFieldRef"}:
                yield f"the source of {variable['name']} (your own variable is used)"
    yield from (key for key in pod["spec"] if key not in _OF_A_POD)
