"""A manifest's job as a workload for `runner.api`, on this machine or on a cluster."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gangflow.core import pod, values
from gangflow.core.events import Emit
from gangflow.core.gang import StoreAddress
from gangflow.core.records import End
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.flow.options import parse_spec
from gangflow.kube.objects import dig, name_of
from gangflow.manifests.kinds.trainjob.kind import TrainJob
from gangflow.manifests.run import runtimes
from gangflow.manifests.run.choice import Manifest
from gangflow.runner.api import Listener
from gangflow.runner.code.code_package import Request
from gangflow.runner.lifecycle import Failed, new_run, supervise
from gangflow.runner.record import Recorder, store_small_copy
from gangflow.runner.waits import Waits
from gangflow.store import tags
from gangflow.store.lease import Lease
from gangflow.store.location import open_checked
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.manifests.run.cluster.control import Options
    from gangflow.manifests.run.runner import ManifestRunner


class ManifestRun:
    """One run of a manifest. It runs on a cluster if it has `options`, and else on this machine."""

    def __init__(
        self, manifest: Manifest, options: "Options | None", replace: bool, settings: Settings, store: StoreAddress
    ) -> None:
        """`replace` lets it replace a job of the same name that is still running."""
        self._manifest = manifest
        self._options = options
        self._replace = replace
        self._settings = settings
        self._store = store
        self.run = new_run(name_of(manifest.written), "manifest", settings)

    def record_start(
        self, path: str, specs: Sequence[str], user_tags: Sequence[str], runtime_path: str | None = None
    ) -> None:
        """Put the manifest, its files, each `--with` and the tags in the run's record."""
        recorder = Recorder(self._settings, Path(path), has_pods=bool(self._options))
        recorder.add_manifest(self._manifest.as_recorded())
        options = {"specs": specs, "replace": self._replace, "runtime": runtime_path}
        self.run["launch"] = recorder.of_file(path, options, {"replace": False})
        self.run["tags"] = tags.checked(user_tags)

    def prepare(self, listener: Listener, resources: contextlib.ExitStack) -> None:
        self.records = RunRecords(open_checked(self._store), self.run["flow"], self.run["id"])
        started = self.run.get("launch")
        if started and not self._options:
            # Its commands run on this machine's files. The manifest's own are left out, since they have no masks.
            own = [started["command"][0], *filter(None, [started["options"].get("runtime")])]
            request = Request(None, exclude=own, is_local=True)
            started["code"] = store_small_copy(self.records.store, request, "")

    async def launch(self, listener: Listener) -> End:
        records = self.records
        waits = Waits(listener.emit)
        watch = listener.prepared(records, self.run)
        runner = await self._open_runner(waits.emit)

        async def work() -> None:
            listener.started(records)
            failure = await runner.run(watch)
            if failure:
                raise Failed(failure)

        async def leaves_pods() -> bool:
            return self._options is not None

        lease = Lease.take(records)
        records.register(self.run)
        listener.emit({"kind": "notice", "text": f"Run {records} starts."})
        if self._manifest.runtime:
            listener.emit({"kind": "notice", "text": f"{self._manifest.title} uses {self._manifest.runtime}."})
        return await supervise(records, lease, waits, work(), lambda end: runner.close(), leaves_pods=leaves_pods)

    async def _open_runner(self, emit: Emit) -> "ManifestRunner":
        # Each is imported only if it is used: the cluster's loads the Kubernetes client.
        if self._options:
            from gangflow.manifests.run.cluster.control import open_runner

            user = self.run["user"]
            return await open_runner(self._manifest, self._options, self.records, emit, user, self._replace)
        from gangflow.manifests.run.local.runner import LocalRunner

        return LocalRunner(self._manifest, self.records, emit)


def with_runtime(manifest: Manifest, options: "Options | None") -> Manifest:
    """Return a TrainJob with its runtime, and any other job as it is. With `options`, that cluster is asked too."""
    if not isinstance(manifest.kind, TrainJob):
        return manifest
    runtime = manifest.runtime
    if options:
        from gangflow.manifests.run.cluster.control import read_runtime

        stored = asyncio.run(read_runtime(manifest, options))
        runtime = runtimes.settled(runtime, stored)
    runtime = runtime or runtimes.built_in(manifest.written)
    if not runtime:
        raise GangflowError(f"{manifest.where}: {runtimes.missing(manifest.written, bool(options))}")
    return manifest.bound_to(runtime)


def remove_pods(records: RunRecords) -> None:
    """Remove what a run has left on a cluster. Local processes have died with their launcher."""
    from gangflow.manifests.run.cluster import control

    asyncio.run(control.clear(records))


def cluster_options(manifest: Manifest, specs: Sequence[str], settings: Settings) -> "Options":
    """Work out where the job goes, from each `--with`, the manifest and the settings, in that order of strength."""
    from gangflow.manifests.run.cluster.control import Options

    parsers = {name: pod.OPTIONS[name]["parse"] for name in Options._fields}
    chosen = {
        name: settings.get(pod.setting_name(name), parse, getattr(pod.Pod(), name)) for name, parse in parsers.items()
    }
    chosen["namespace"] = dig(manifest.written, "metadata", "namespace") or chosen["namespace"]
    for name, given, _ in map(parse_spec, specs):
        if name != "kubernetes":
            raise GangflowError(f"--with {name} does not apply to a manifest. Say it in the manifest itself.")
        refused = [key for key in given if key in pod.OPTIONS and key not in parsers]
        if refused:
            raise GangflowError(
                f"--with kubernetes: {', '.join(refused)} does not apply to a manifest, whose pods are kept as "
                f"written. Say it in the manifest. Allowed here: {', '.join(parsers)}."
            )
        try:
            chosen |= values.arguments(given, parsers)
        except ValueError as error:
            raise GangflowError(f"--with kubernetes: {error}") from None
    return Options(**chosen)
