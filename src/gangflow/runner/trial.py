"""The trial run of `gangflow doctor`: a probe in two small pods, launched as a script is.

It has a folder of its own inside the store, so it takes no warm pods and shows in no list of runs.
"""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gangflow.core.debug import ignoring
from gangflow.core.gang import Gang, StoreAddress
from gangflow.core.records import End
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import StoreError
from gangflow.gang.agent import gpu_driver
from gangflow.gang.backends.kubernetes import source
from gangflow.gang.backends.kubernetes.render import RUN_LABEL, leader_host, pod_of
from gangflow.gang.backends.kubernetes.render_pod import merged
from gangflow.gang.backends.local.spawner import AgentSpawner
from gangflow.kube.api import CONFIGMAPS
from gangflow.runner.api import Listener
from gangflow.runner.launch import Launch
from gangflow.runner.lifecycle import new_run
from gangflow.runner.owner import connected
from gangflow.runner.script.plan import ScriptPlan
from gangflow.runner.script.run import run_script
from gangflow.store import archives
from gangflow.store.blobs import Blobs
from gangflow.store.location import RELAY, checked_region, is_bucket, open_store
from gangflow.store.runs import RunRecords

_BRIEF = {"start_timeout": "5m", "hostname_resolution_timeout": 60}
_SMALL = {"cpu": "100m", "memory": 512, "disk": 0}
_HOST = "kubernetes.io/hostname"
_FOLDER = f"doctor/{os.urandom(6).hex()}"


def plan_trial(probe: Path, options: Mapping[str, Any], settings: Settings, is_small: bool) -> ScriptPlan:
    """Plan the gang. `options` are those of `--with kubernetes`. A small one asks for little where they are silent."""
    pod = {**_BRIEF, **(_SMALL if is_small else {}), **options, "keep_warm": 0}
    return ScriptPlan(Script([str(probe)], nodes=2, timeout="6m", kubernetes=pod), settings)


def sample_gang(plan: ScriptPlan, settings: Settings) -> Gang:
    """Return the plan's gang, to be rendered and never run."""
    return plan.gang(new_run(plan.name, "script", settings), {"url": "", "endpoint": None})


class TrialRun:
    """The trial, as a `Workload`. The probe's arguments are the host name of rank 0, and then `arguments`."""

    def __init__(
        self, plan: ScriptPlan, arguments: Sequence[str], settings: Settings, address: StoreAddress, must_relay: bool
    ) -> None:
        """`must_relay` keeps the pods from reaching the store themselves."""
        self._plan = plan
        self._arguments = arguments
        self._settings = settings
        self._address = address
        self._must_relay = must_relay
        self.pod = pod_of(plan.roles[0])
        self.run = new_run(plan.name, "script", settings)

    def prepare(self, listener: Listener, resources: contextlib.ExitStack) -> None:
        self._spawner = resources.enter_context(contextlib.closing(AgentSpawner()))
        plan = self._plan
        assert plan.file
        self.records = RunRecords(open_store(_within(self._address)), self.run["flow"], self.run["id"])
        files = (plan.file, Path(gpu_driver.__file__))  # a script cannot import gangflow
        code = archives.pack({plan.place_in_pods(file): file for file in files})
        self.run["code"] = Blobs(self.records.store).write([code])
        gang = _spread(plan.gang(self.run, self._address))
        self.store_in_pods = RELAY if self._must_relay else gang.assignment["store"]
        self.leader_host = leader_host(gang)
        gang.assignment["store"] = _within(self.store_in_pods)
        gang.assignment["work"]["command"].extend([self.leader_host, *self._arguments])
        gang.assignment["policy"]["disruptions"] = 1
        self._gang = gang

    async def launch(self, listener: Listener) -> End:
        launch = Launch(self.records, self.run, self._spawner, self._settings, listener.emit, None)
        async with self._private_source():
            return await launch.run([self._gang], [], lambda: run_script(launch, self._gang))

    def was_jobset(self) -> bool:
        return any(site["has_jobsets"] for site in self.records.sites.read_all().values())

    @contextlib.asynccontextmanager
    async def _private_source(self) -> AsyncIterator[None]:
        """Use ConfigMaps of its own, and delete them. A run may have begun to count on the shared ones."""
        async with connected(self.pod.context, self.pod.namespace) as api:
            may_delete = await api.may("delete", CONFIGMAPS)
            if may_delete:
                source.make_private()
            try:
                yield
            finally:
                if may_delete:
                    for name in source.names():
                        await api.delete(CONFIGMAPS, name)


def _spread(gang: Gang) -> Gang:
    """Spread the gang over two nodes if it can be, since most faults of a network lie between nodes."""
    rule = {"maxSkew": 1, "topologyKey": _HOST, "whenUnsatisfiable": "ScheduleAnyway"}
    rule["labelSelector"] = {"matchLabels": {RUN_LABEL: gang.assignment["run"]}}
    (role,) = gang.roles
    # Spreading alone can lose to a node's other scores, such as for having the image.
    apart = {"weight": 100, "podAffinityTerm": {"topologyKey": _HOST, "labelSelector": rule["labelSelector"]}}
    affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}}
    overlay = merged(pod_of(role).pod_overlay, {"spec": {"topologySpreadConstraints": [rule], "affinity": affinity}})
    return gang._replace(roles=(role._replace(pod=dataclasses.replace(pod_of(role), pod_overlay=overlay)),))


def _within(address: StoreAddress) -> StoreAddress:
    return address if address == RELAY else {**address, "url": f"{address['url']}/{_FOLDER}"}


@contextlib.contextmanager
def checked_store(address: StoreAddress) -> Iterator[str | None]:
    """Raise unless the store does all that a run needs, and yield its region. The block's end removes what it wrote."""
    root = Path(address["url"])
    key = f"{_FOLDER}/probe"
    absent = [] if is_bucket(address) else [folder for folder in (root, *root.parents) if not os.path.exists(folder)]
    region = checked_region(address)
    store = open_store(address)
    try:
        if not store.create(key, b"first") or store.create(key, b"second") or store.get(key) != b"first":
            raise StoreError(
                f"The store {store.url} overwrites a key that it should create only if absent. "
                "Use an S3 server that honours If-None-Match."
            )
        yield region
    finally:
        for name in store.keys(_FOLDER):
            store.delete(f"{_FOLDER}/{name}")
        for folder in absent:
            with ignoring(OSError):
                folder.rmdir()
