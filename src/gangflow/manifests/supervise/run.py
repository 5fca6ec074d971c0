"""A supervised run of a manifest. It is a script's run, whose command is the manifest's path."""

import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from gangflow.core import masking
from gangflow.core.gang import StoreAddress
from gangflow.core.records import LaunchRecord
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.kube.objects import Object, annotations_of
from gangflow.manifests.run.choice import Manifest
from gangflow.manifests.supervise.plan import LAST_APPLIED, SupervisedPlan
from gangflow.runner.again.recalling import MASKED_PREFIX
from gangflow.runner.script.run import ScriptRun

if TYPE_CHECKING:
    from gangflow.runner.sending import Sending


class Supervision(NamedTuple):
    """What a supervised run has beside the options of a script."""

    manifest: Manifest  # with its runtime
    runtime_path: str | None
    retries: int | None  # None leaves the job's own limit


class SupervisedRun(ScriptRun):
    """One supervised job, as a `Workload`."""

    plan: SupervisedPlan

    def __init__(
        self,
        script: Script,
        supervision: Supervision,
        settings: Settings,
        address: StoreAddress,
        is_unattended: bool = False,
    ) -> None:
        self._supervision = supervision
        super().__init__(script._replace(kubernetes=script.kubernetes or {}), settings, address, is_unattended)

    def sending(self) -> "Sending":
        sending = super().sending()
        idle = [text for text in sending.package.idle_exclusions if text not in self.plan.own_exclusions]
        sending.package = sending.package._replace(idle_exclusions=idle)
        return sending

    def _plan(self) -> SupervisedPlan:
        manifest, runtime_path, retries = self._supervision
        paths = [self.script.command[0], *filter(None, [runtime_path])]
        return SupervisedPlan(self.script, self.settings, manifest, retries, paths)

    def _launch_record(self) -> LaunchRecord:
        """Add the manifest, with a mask for the value of each variable."""
        record = super()._launch_record()
        manifest, runtime_path, retries = self._supervision
        options = {"supervise": True, "runtime": runtime_path, "retries": retries}
        record["options"] |= {name: value for name, value in options.items() if value is not None}
        if not record["omits_arguments"]:
            stored = json.loads(json.dumps(manifest.as_recorded(), default=str))
            items = stored.get("items", [stored])
            for item in items:
                annotations_of(item).pop(LAST_APPLIED, None)
                item["metadata"].pop("managedFields", None)
            masks = _Masks(items, self.script)
            record["manifest"] = masks.tree(stored, ["manifest"], "the manifest")
            record["masked"] += masks.masked
        return record


class _Masks(masking.Masker):
    """Masks a manifest's variables as those of --env are.

    Each is asked for under a name of ours: the user's own PATH is not the container's, and roles may differ.
    """

    def __init__(self, items: list[Object], script: Script) -> None:
        self._asked_as: dict[tuple[str, str], str] = {}
        counts: dict[str, int] = {}
        for name, value in dict.fromkeys(_variables(items)):
            plain = MASKED_PREFIX + "ENV_" + re.sub(r"\W", "_", name)
            counts[plain] = counts.get(plain, 0) + 1
            self._asked_as[name, value] = plain if counts[plain] == 1 else f"{plain}__{counts[plain]}"
        env = {asked_as: value for (_, value), asked_as in self._asked_as.items()}
        secrets = {name: os.environ[name] for name in script.secrets}
        super().__init__(masking.secret_values(secrets, env | dict(script.env), os.environ))

    def tree(self, value: Any, path: masking.Path, label: str, name: str = "") -> Any:
        if name != "env" or not isinstance(value, dict) or not value.get("value"):
            return super().tree(value, path, label, name)
        where = next((f" of {path[at + 1]}" for at, key in enumerate(path) if str(key).endswith("ReplicaSpecs")), "")
        asked_as = self._asked_as[value["name"], value["value"]]
        return value | {"value": self.whole([*path, "value"], f"{value['name']} in the env{where}", asked_as)}


def _variables(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each variable that is written out."""
    if isinstance(value, list):
        for item in value:
            yield from _variables(item, field)
    elif isinstance(value, dict) and field == "env" and value.get("value"):
        yield value["name"], value["value"]
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _variables(item, key)
