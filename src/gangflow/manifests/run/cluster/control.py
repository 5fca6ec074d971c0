"""The two ways to run a job on a cluster, the choice between them, and the clearing of a job whose launcher is lost."""

import asyncio
import time
from typing import NamedTuple

from gangflow.core import debug
from gangflow.core.events import Emit
from gangflow.core.records import Report
from gangflow.exception import GangflowError
from gangflow.kube import actions, pod_groups
from gangflow.kube.actions import resource_of
from gangflow.kube.api import Api, ApiError
from gangflow.kube.config import connect
from gangflow.kube.informer import Informer
from gangflow.kube.objects import QUEUE_LABEL, Object, dig, is_terminating, labels_of, mark, name_of, uid_of
from gangflow.kube.workloads import is_held
from gangflow.manifests.kind import Kind, Network
from gangflow.manifests.kinds.training import pod_group
from gangflow.manifests.kinds.trainjob.fields import RUNTIME
from gangflow.manifests.run import runtimes
from gangflow.manifests.run.choice import Manifest
from gangflow.manifests.run.cluster import roots
from gangflow.manifests.run.cluster.runner import ClusterRunner
from gangflow.manifests.schema import Problem
from gangflow.store.runs import RunRecords

_SLOW_SECONDS = 5.0
_CLEARING_SECONDS = 120.0


class ControllingRunner(ClusterRunner):
    """Runs a job on a cluster that does not serve its kind. The launcher is its controller while it runs."""

    _has_expired = False
    _support = pod_groups.Support()

    def new_root(self) -> Object:
        return roots.stand_in(self.kind, self.job)

    def watched(self, ours: dict[str, str]) -> dict[str, dict[str, str]]:
        shared = {kind for kind, _ in self.kind.shared(self.job)}  # these may lack our labels
        kinds = {"Pod", *(child["kind"] for child in self.kind.children(self.job))} - {pod_groups.KIND}
        return {kind: {} if kind in shared else ours for kind in kinds}

    def first_objects(self) -> list[Object]:
        children = self.kind.children(self.job)
        return [self.root, *(it for it in children if self._support.usable or it["kind"] != pod_groups.KIND)]

    async def prepare(self, user: str, replace: bool) -> None:
        name = self.kind.scheduler_name(self.job)
        self._support = await pod_groups.support(self.api, name, pod_group.VERBS)
        if self.manifest.runtime and self._support.lack:  # its pods are marked as members, and would wait for the group
            raise GangflowError(
                f"{self.manifest.where}: its runtime has a podGroupPolicy, but {self._support.lack}. Put that right, "
                "or use a runtime without the policy."
            )
        if self._support.is_absent:
            raise GangflowError(
                f"{self.manifest.where}: schedulerName is '{name}', but {self._support.lack}, so nothing would place "
                "the pods. Install that scheduler, or remove the field."
            )
        if self._support.usable:
            resource = self._support.usable.resource
            selector = self.kind.selector(self.job)
            self.children[pod_groups.KIND] = Informer(self.api, resource, self._on_group, labelSelector=selector)
        await super().prepare(user, replace)

    def _on_group(self, group: Object, deleted: bool) -> None:
        self.wake()

    async def check_queue(self, item: Object, stored: Object) -> None:
        if item["kind"] not in ("Job", "Pod"):
            return
        await super().check_queue(item, stored)
        if QUEUE_LABEL in labels_of(stored).keys() - labels_of(item).keys():
            raise GangflowError(
                f"{self.manifest.where}: the queue '{labels_of(stored)[QUEUE_LABEL]}' would admit the job's "
                f"{stored['kind']}s one by one. Install an operator for {self.kind.name}, or use another namespace."
            )

    def see_root(self, root: Object) -> None:
        self.root = root
        self.job["metadata"]["uid"] = uid_of(root)

    async def start(self) -> None:
        await super().start()
        self.say(
            f"{self.manifest.title} runs in the namespace '{self.api.namespace}', with this process as its controller. "
            "If this process is lost the pods keep running, but nothing restarts or ends the job."
        )

    async def step(self) -> float | None:
        if is_terminating(self.root):
            self.check()
            return None
        observed = [item for watch in self.children.values() for item in watch.objects.values()]
        decision = self.decide(observed, Network(gang_support=self._support))
        self._has_expired |= any(item["kind"] == self.kind.name for item in decision.delete)
        decision.delete = [item for item in decision.delete if item["kind"] != self.kind.name]
        for item in decision.create:
            roots.adopt(self.root, item)
        if decision.delete:
            await self.read_out()  # a pod's log goes with it
        self.check(await actions.carry_out(self.api, decision, self.kind.shared(self.job)))
        return decision.recheck_at

    async def explain(self, ending: str) -> Report:
        """Explain a failure, unless the job was deleted: its pods' deletion can be seen before its own."""
        root = await self.stored_root()
        if not root or is_terminating(root):
            raise self.deletion()
        return await super().explain(ending)

    async def finish(self, has_succeeded: bool) -> None:
        if self._has_expired:
            return await self.stop()
        while True:
            root = await self.stored_root()
            if not root:
                break
            mark(root, {}, {roots.OUTCOME: "succeeded" if has_succeeded else "failed"})
            if await actions.replace(self.api, root):
                break
        await super().finish(has_succeeded)


class SubmittingRunner(ClusterRunner):
    """Runs a job on a cluster that serves its kind. It is submitted as it was written, and followed."""

    def new_root(self) -> Object:
        written = {key: value for key, value in self.manifest.written.items() if key != "status"}
        return written | {"metadata": dict(self.job["metadata"])}

    def see_root(self, root: Object) -> None:
        self.root = root
        self.job = self.kind.defaulted(root)  # a CRD stores only some of the defaults

    async def start(self) -> None:
        await super().start()
        self._last_explained = time.monotonic()
        self.say(f"{self.manifest.title} is submitted to the namespace '{self.api.namespace}', for its operator.")

    async def step(self) -> float | None:
        if self.check() or is_held(self.job) or self.tracker.pods:
            self._last_explained = time.monotonic()
        elif not self.kind.outcome(self.job) and time.monotonic() > self._last_explained + _SLOW_SECONDS:
            # What holds up a TrainJob is only in an Event.
            ours = [it for it in self._events.objects.values() if it["involvedObject"].get("uid") == uid_of(self.root)]
            ours.sort(key=lambda event: event.get("lastTimestamp") or "")
            latest = (dig(self.job, "status", "conditions") or ours or [{}])[-1]
            said = latest.get("message") or latest.get("type") or "its operator has not acted on it; is that running?"
            self.emit({"kind": "waiting", "task": name_of(self.job), "text": f"it has no pods: {said}"})
        return None


class Options(NamedTuple):
    """The options of `--with kubernetes` that a manifest leaves open."""

    context: str | None
    namespace: str | None
    start_timeout: float


async def open_runner(
    manifest: Manifest, options: Options, records: RunRecords, emit: Emit, user: str, replace: bool
) -> ClusterRunner:
    """Return the runner that suits the cluster, with its checks made and nothing created yet."""
    _refuse_others(manifest)
    api = Api(connect(options.context), options.namespace, lambda text: emit({"kind": "notice", "text": text}))
    runner = None
    try:
        is_served = await _serves(api, manifest.kind)
        is_submitted = is_served and (not manifest.runtime or manifest.runtime.is_on_cluster)
        if not is_submitted:
            manifest.refuse(roots.needs_an_operator(manifest, is_served))
        if is_served and not is_submitted:
            text = f"The cluster's operator is not used, as it lacks {manifest.runtime}. To use it, apply that runtime."
            emit({"kind": "notice", "text": text})
        runner_class = SubmittingRunner if is_submitted else ControllingRunner
        debug.log("%s is run by a %s", manifest.title, runner_class.__name__)
        runner = runner_class(manifest, api, records, emit, options.start_timeout)
        await runner.prepare(user, replace)
        return runner
    except BaseException:
        if runner:
            await runner.close()
        else:
            await api.client.aclose()
        raise


async def read_runtime(manifest: Manifest, options: Options) -> Object | None:
    """Return the cluster's runtime of the kind and name that a TrainJob asks for, if it has one."""
    kind_name, name = runtimes.reference_of(manifest.written)
    resource = resource_of(kind_name, manifest.kind.api_version)
    api = Api(connect(options.context), options.namespace, lambda text: None)
    async with api.client:
        if not await api.serves(resource):
            return None
        try:
            return await api.unless(404, "GET", resource.path(api.namespace if kind_name == RUNTIME else None, name))
        except ApiError as error:
            if error.status != 403:
                raise
            if manifest.runtime:
                return None
            hint = " `gangflow operator manifests --runtimes-only` prints a file with the built-in one."
            raise GangflowError(
                f"{manifest.where}: you may not read the cluster's {kind_name} {name}. Ask for the permission to get "
                f"{resource.plural}, or give the runtime's file with --runtime."
                + (hint if runtimes.built_in(manifest.written) else "")
            ) from None


def objects_of(manifest: Manifest, namespace: str | None) -> list[Object]:
    """Return the objects that a cluster without the kind would get."""
    _refuse_others(manifest)
    manifest.refuse(roots.needs_an_operator(manifest))
    job = manifest.job(namespace)
    return [roots.stand_in(manifest.kind, job), *manifest.kind.children(job)]


async def clear(records: RunRecords) -> None:
    """Delete what a run has left on its cluster, and wait until that is gone."""
    where = records.manifest_root.read()
    if not where:
        return
    api = Api(connect(where["context"]), where["root"]["metadata"]["namespace"], lambda text: None)
    async with api.client:
        root = await roots.of_run(api, where["root"], str(records))
        if root:
            try:
                await asyncio.wait_for(roots.remove(api, root), _CLEARING_SECONDS)
            except asyncio.TimeoutError:
                raise GangflowError(f"The pods of {name_of(root)} are deleted, but have not ended yet.") from None


def _refuse_others(manifest: Manifest) -> None:
    message = "only the job is run. Create this with kubectl, and remove it from the file."
    manifest.refuse(Problem(other, message) for other in manifest.others)


async def _serves(api: Api, kind: Kind) -> bool:
    """Return whether this user can create the kind here. Upstream does not add JobSet to the role `edit`."""
    resource = resource_of(kind.name, kind.api_version)
    return await api.serves(resource) and await api.may("create", resource)
