"""The bundle: all that a pod needs to run a flow or a script with no launcher, and with none of the user's imports.

A bundle's *record* is JSON in the store, and pods are given its key. It names two blobs: gangflow's source, and the
pickled `Bundle`. A *private* bundle may hold secrets, so its pickle is in a Kubernetes Secret and not in the store.
"""

import hashlib
import importlib.util
import json
import pickle
import ssl
import struct
import sys
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gangflow.core import debug
from gangflow.core.gang import Gang, StoreAddress
from gangflow.core.location import PACKAGE
from gangflow.core.records import FORMAT, OwnerRecord, Ref, Run, UpstreamRun
from gangflow.core.settings import Settings
from gangflow.deploy.slack import Slack
from gangflow.exception import GangflowError
from gangflow.flow.decorators import Use
from gangflow.gang.envs.tools import IndexSettings
from gangflow.runner.gangs import Gangs
from gangflow.runner.hooks import Hooks
from gangflow.runner.plan import Plan, StepPlan
from gangflow.store import archives
from gangflow.store.base import Store
from gangflow.store.blobs import Blobs
from gangflow.store.records import RecordFolder
from gangflow.store.runs import DEPLOYMENTS, RunRecords

if TYPE_CHECKING:
    from gangflow.runner.api import Listener
    from gangflow.runner.flow import FlowRun
    from gangflow.runner.script.run import ScriptRun
    from gangflow.runner.sweep.run import SweepRun
    from gangflow.runner.sweep.schedule import Sweep

CA_BUNDLE = "ca_bundle.pem"  # the launcher's certificates, beside the source
_ROOT = Path(PACKAGE)
_SELDOM_RUN = ("cli", "manifests")  # in a pod, so their bytecode is not worth sending
_MAIN = b"""import sys
if sys.version_info < (3, 10):
    sys.stderr.write("The image has Python %d.%d, and gangflow needs 3.10 or later." % sys.version_info[:2])
    sys.exit(3)  # `FAILED`, as no other pod would do better
from gangflow.deploy.boot import main
main()
"""


class Bundle(NamedTuple):
    """A run's plan and settings. It can be a pickle, since the source that reads it is stored with it."""

    run: Run  # that of a deployment has no id
    work: "Gangs | Gang | Sweep"  # of a flow, of a script, or of a sweep
    variables: dict[str, str]  # the launcher's settings
    context: str | None = None  # of the launcher's kubeconfig
    max_workers: int = 1
    hooks: Hooks | None = None
    slack: Slack | None = None
    indexes: IndexSettings | None = None  # for a script's requirements, so only in a private bundle

    @classmethod
    def of_flow(
        cls, flow_run: "FlowRun", records: RunRecords, variables: dict[str, str], listener: "Listener"
    ) -> "Bundle":
        """Store a flow's code and lock its packages, in `records`, and return its bundle."""
        gangs = flow_run.store_code(records, listener)
        plan = flow_run.plan
        for text in plan.notices:
            listener.emit({"kind": "notice", "text": text})
        steps = {name: _without_user_objects(step) for name, step in plan.steps.items()}
        graph = plan.graph._replace(nodes={name: step.node for name, step in steps.items()})
        gangs = gangs._replace(plan=Plan(graph, steps, []))
        return cls(flow_run.run, gangs, variables, max_workers=flow_run.options.max_workers, hooks=flow_run.hooks)

    @classmethod
    def of_script(cls, script_run: "ScriptRun", variables: dict[str, str], listener: "Listener") -> "Bundle":
        """Store a script's code and folders, and return its bundle."""
        from gangflow.runner.script.run import output_command

        script_run.store(listener)
        notices = script_run.notices
        if script_run.script.output:
            notices.append(f"{output_command(script_run.records)} brings back the output.")
        for text in notices:
            listener.emit({"kind": "notice", "text": text})
        return cls(script_run.run, script_run.gang, variables, indexes=_indexes_for(script_run.gang))

    @classmethod
    def of_sweep(cls, sweep_run: "SweepRun", variables: dict[str, str], listener: "Listener") -> "Bundle":
        """Store a sweep's code and its combinations' folders, and return its bundle."""
        from gangflow.runner.script.run import output_command

        sweep = sweep_run.store(listener)
        plan = sweep_run.plan
        if not sweep.planned:
            raise GangflowError(f"Every combination of {plan.script.resume} has succeeded, so nothing is left to run.")
        if plan.script.output:
            plan.notices.append(f"{output_command(plan.records)} brings back the output.")
        for text in plan.notices:
            listener.emit({"kind": "notice", "text": text})
        return cls(plan.run, sweep, variables, indexes=_indexes_for(plan.whole.gang))

    @property
    def settings(self) -> Settings:
        return Settings({"the launcher's settings": self.variables})

    def gangs(self, run: Run, store: StoreAddress) -> Gangs:
        """Return a flow's gangs for one of its runs, with the store as this pod sees it."""
        assert isinstance(self.work, Gangs)
        return self.work._replace(run=run, store=store)

    def packed(self) -> bytes:
        return zlib.compress(pickle.dumps(self, protocol=5))


def _indexes_for(gang: Gang) -> IndexSettings | None:
    from gangflow.gang.envs import pypi  # it imports uv, which most pods that load a bundle lack

    wanted = gang.assignment["program"]["packages"]
    return pypi.index_settings(wanted["folder"] or ".") if wanted else None


def _without_user_objects(step: StepPlan) -> StepPlan:
    """Drop the decorators' raw arguments, which may be objects of the user's own classes."""
    node = step.node._replace(decorators=[Use(use.name, {}) for use in step.node.decorators])
    return step._replace(node=node, options={name: it for name, it in step.options.items() if name != "kubernetes"})


class DeploymentRecords(RunRecords):
    """The records that a deployment's runs share."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__(store, "", name)
        self.folder = f"{DEPLOYMENTS}/{name}"

    @property
    def values(self) -> RecordFolder[Ref]:
        """The values of parameters that are too large for Argo, by their hash."""
        return self._folder("values")

    @property
    def finished(self) -> RecordFolder[UpstreamRun]:
        """The newest run of each flow that triggers this one."""
        return self._folder("finished")

    @property
    def used(self) -> RecordFolder[UpstreamRun]:
        """The runs that have triggered this flow."""
        return self._folder("used")

    @classmethod
    def of(cls, store: Store, key: str) -> "DeploymentRecords":
        """Return the deployment that the key of a bundle's record lies in."""
        return cls(store, key.split("/")[1])

    def delete(self) -> None:
        for key in self.store.keys(self.folder):
            self.store.delete(f"{self.folder}/{key}")


def save(records: RunRecords, bundle: Bundle, is_private: bool, **more: Any) -> str:
    """Store the bundle, and return the key of its record. That names every blob that is needed, and has `more`."""
    store = records.store
    blobs = Blobs(store)
    fields = {
        "source": blobs.write([_source_archive()]),  # `fetch` of any version reads this one
        "bundle": None if is_private else blobs.write([bundle.packed()]),
        "run": bundle.run,
        "context": bundle.context,
        "packages": records.packages.read_all(),
        **more,
    }
    data = json.dumps({"format": FORMAT, **fields}).encode()
    key = records.bundle_key(hashlib.sha256(data).hexdigest()[:16])
    store.put(key, data)
    debug.log("The bundle's record is %s, and its plan goes to %s", key, "a Secret" if is_private else "the store")
    return key


def _source_archive() -> bytes:
    """Pack gangflow's source as a folder that Python can run, with this machine's bytecode and certificates."""
    members: dict[str, archives.Member] = {"__main__.py": _MAIN}
    for path in _ROOT.rglob("*"):
        if path.is_file() and "__pycache__" not in path.parts and not path.is_relative_to(_ROOT / "cli/web"):
            name = Path("gangflow", path.relative_to(_ROOT))
            members[str(name)] = path
            bytecode = _bytecode(path) if path.suffix == ".py" and name.parts[1] not in _SELDOM_RUN else None
            if bytecode:
                members[f"{name.parent}/__pycache__/{name.stem}.{sys.implementation.cache_tag}.pyc"] = bytecode
    certificates = ssl.get_default_verify_paths().cafile
    if certificates:  # for an image that has none
        members[CA_BUNDLE] = Path(certificates)
    return archives.pack(members)


def _bytecode(path: Path) -> bytes | None:
    """Return a module's .pyc file, if Python has an up-to-date one here. Each pod would otherwise compile it again."""
    try:
        cached = Path(importlib.util.cache_from_source(str(path), optimization="")).read_bytes()
    except OSError:
        return None
    stat = path.stat()
    header = importlib.util.MAGIC_NUMBER + struct.pack("<3I", 0, int(stat.st_mtime) & 0xFFFFFFFF, stat.st_size)
    if not cached.startswith(header):
        return None
    # An unpacked file has another time, so the copy goes by the hash of its source.
    checked_hash = struct.pack("<I", 0b11) + importlib.util.source_hash(path.read_bytes())
    return importlib.util.MAGIC_NUMBER + checked_hash + cached.removeprefix(header)


def record(store: Store, key: str) -> dict[str, Any]:
    """Return a bundle's record."""
    data = store.get(key)
    if not data:
        raise GangflowError(f"The store has no {key}. Use the store that it was deployed with, or deploy again.")
    return dict(json.loads(data))


def begin(records: RunRecords, key: str, run: Run, owner: OwnerRecord) -> Run:
    """Record a run of the bundle, unless that has been done. The run's own record comes last."""
    for name, lock in record(records.store, key)["packages"].items():
        records.packages[name].claim(lock)
    records.owner.claim(owner)
    return records.register(run)


def load(store: Store, key: str, private_file: str) -> Bundle:
    """Return the bundle, from the store or else from the file where its Secret is mounted."""
    ref = record(store, key)["bundle"]
    packed = b"".join(Blobs(store).read(ref)) if ref else Path(private_file).read_bytes()
    bundle: Bundle = pickle.loads(zlib.decompress(packed))
    return bundle
