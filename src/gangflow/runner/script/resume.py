"""Decides what `--resume` does with a script's earlier run: take it over, go on from it in a new one, or refuse.

A run is taken over only by the command that started it, so a run in pods records how it was started. Arguments,
variables and a pod overlay may hold credentials. Of those, the record has only a salted scrypt digest.
"""

import asyncio
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from gangflow.core import debug, masking, values
from gangflow.core.events import Emit
from gangflow.core.gang import Role
from gangflow.core.records import LaunchRecord, Run
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.gang.backends import registry
from gangflow.runner import launch
from gangflow.runner.api import Origin
from gangflow.store import lookup
from gangflow.store.base import Store
from gangflow.store.commands import on_run
from gangflow.store.lease import Lease
from gangflow.store.runs import RunRecords

_DIGEST_BYTES = 4  # enough to notice a change, and too few to single out one among very many guesses


class Repeated(NamedTuple):
    """The run that `gangflow rerun` or `resume` starts again."""

    records: RunRecords
    launch: LaunchRecord  # with its masks
    script: Script  # with the paths of that run's machine

    def keep_masks(self, new: LaunchRecord) -> None:
        """Mask in the new run's command all that this one had masked. An answer need not look like a credential."""
        places = [place for place in self.launch["masked"] if place["path"][0] == "command"]
        places = [place for place in places if int(place["path"][1]) < len(new["command"])]
        paths = [place["path"] for place in places]
        for _, number in paths:
            new["command"][int(number)] = self.launch["command"][int(number)]
        new["masked"] = [*places, *(place for place in new["masked"] if place["path"] not in paths)]


def run_to_launch(
    store: Store,
    script: Script,
    roles: Sequence[Role],
    new: Run,
    settings: Settings,
    emit: Emit,
    may_adopt: bool,
    repeated: Repeated | None = None,
) -> tuple[Run, Lease | None]:
    """Return the run to launch, and its lease if it is an earlier one that is taken over."""
    pod_roles = [] if new["local"] else roles
    if script.resume:
        origin = _origin(store, script.resume, new)
        if not origin.has_ended:
            compared = _from_here(repeated) if repeated else script
            differences = _differences(origin, compared, pod_roles, new, settings, may_adopt)
            debug.log("Run %s has not ended. This command differs in: %s", origin.records, differences or "nothing")
            if not differences and origin.can_be_taken_over():
                return origin.run, origin.take_over()
            # Before the lease is taken, since that ends a launcher which is only asleep.
            _refuse_if_live(origin, differences, settings)
        origin.end(settings, emit)
        new = {**new, "origin": origin.records.id}
    if pod_roles and may_adopt:  # no other run outlives its launcher and can be adopted
        record(RunRecords(store, new["flow"], new["id"]), script, pod_roles)
    return new, None


def _from_here(repeated: Repeated) -> Script:
    """Return the script with paths that are as far from the working folder as they were from that of its run."""

    def moved(given: str | Sequence[str] | None) -> list[str]:
        folder = repeated.launch["folder"]
        paths = [given] if isinstance(given, str) else given or []
        return [os.path.relpath(os.path.join(folder, path), folder) for path in paths]

    script = repeated.script
    requirements = next(iter(moved(script.requirements)), None)
    return script._replace(
        requirements=requirements, output=moved(script.output), checkpoint_dir=moved(script.checkpoint_dir)
    )


def _origin(store: Store, spec: str, new: Run) -> Origin:
    records = lookup.own_run(store, spec, new["user"])
    old = records.run()
    if old["kind"] == "sweep":
        raise GangflowError(f"--resume {records} is a sweep. Give its --sweep too, or use {on_run(records, 'resume')}.")
    if old["kind"] != "script" or old["flow"] != new["flow"]:
        named = f", with --name {old['flow']}" if old["kind"] == "script" else ""
        raise GangflowError(
            f"--resume {records} is not a run of {new['flow']}. Give the command that it had{named}, or use --from."
        )
    return Origin(records)


def _differences(
    origin: Origin, script: Script, roles: Sequence[Role], new: Run, settings: Settings, may_adopt: bool
) -> list[str]:
    """Return what keeps this command from going on with the run as it is."""
    old = origin.run
    if old["local"] != new["local"]:
        return [f"it ran {_where(old)}, and would now run {_where(new)}"]
    found = []
    if origin.has_owner:
        found.append("it was detached, and its driver has ended")
    elif not may_adopt:
        found.append("--detach cannot take over pods that a launcher started")
    if _nodes(old) and _nodes(old) != _nodes(new):
        found.append(f"the nodes were {_nodes(old)}, and are now {_nodes(new)}")
    if roles and registry.for_roles(roles).outlives_launcher:
        found += asyncio.run(launch.site_changes(origin.records, settings, roles))
        found += differences(origin.records, script, roles)
    return found


def _refuse_if_live(origin: Origin, differences: list[str], settings: Settings) -> None:
    """Raise if a new run would end a gang that is still at work."""
    records = origin.records
    if not differences or records.stop_request.read() or not records.sites.names():
        return
    if asyncio.run(launch.has_live_gang(records, settings)):
        listed = "".join(f"  - {difference}\n" for difference in differences)
        adopt = "" if origin.has_owner else f"To adopt it as it is, run {on_run(records, 'resume')}. "
        raise GangflowError(
            f"Run {records} is still running in pods, and cannot go on as it is with this command:\n{listed}"
            f"{adopt}To go on from its checkpoints with this command, run {on_run(records, 'stop')}, then resume."
        )


def _where(run: Run) -> str:
    return "on this machine" if run["local"] else "in pods"


def _nodes(run: Run) -> str:
    return ", ".join(f"{role['nodes']} {role['role']}" for role in run.get("asked", {}).get(run["flow"], []))


def record(records: RunRecords, script: Script, roles: Sequence[Role]) -> None:
    """Record how a run in pods is started, for `differences`."""
    salt = os.urandom(16).hex()
    records.script_options.claim(
        {"salt": salt, "plain": _plain(script, roles), "digests": _digests(script, roles, salt)}
    )


def differences(records: RunRecords, script: Script, roles: Sequence[Role]) -> list[str]:
    """Return a phrase for each option that differs from the run's. A run with no record has none."""
    recorded = records.script_options.read()
    if not recorded:
        return []
    found = []
    for name, value in _plain(script, roles).items():
        before = recorded["plain"].get(name, value)
        if before != value:
            found.append(f"{name} was {before}, and is now {value}")
    for name, present in _digests(script, roles, recorded["salt"]).items():
        if recorded["digests"].get(name, present) != present:
            found.append(f"{name} changed")
    return found


def _plain(script: Script, roles: Sequence[Role]) -> dict[str, str]:
    """Return the options that hold no secret, as text."""
    least, most = values.size_range(script.nodes or 1)
    options: dict[str, Any] = {
        "the least of --nodes": least if least < most else None,
        "--spares": script.spares,
        "--nproc-per-node": script.nproc_per_node,
        "--framework": script.framework,
        "--retries": script.retries,
        "--timeout": script.timeout and f"{values.duration(script.timeout):g} s",
        "--stall-timeout": script.stall_timeout and f"{values.duration(script.stall_timeout):g} s",
        "--secret": sorted(script.secrets),
        "--requirements": _paths(script.requirements),
        "--output": _paths(script.output),
        "--checkpoint-dir": _paths(script.checkpoint_dir),
    }
    for role in roles:
        pod_options = vars(role.pod) | {"disk": role.pod.disk_request} if role.pod else {}
        for name, value in pod_options.items():
            if name not in ("pod_overlay", "context", "namespace"):  # the last two are in the record of its site
                options[_pod_option(name, role, roles)] = value
    return {name: masking.hidden(_text(value)) for name, value in options.items()}


def _digests(script: Script, roles: Sequence[Role], salt: str) -> dict[str, str]:
    """Return a digest of each option that may hold a secret."""
    private: dict[str, object] = {
        "the command or its arguments": [str(word) for word in script.command],
        "--node-check": script.node_check,
        "--env": dict(script.env),
    }
    for role in roles:
        private[_pod_option("pod_overlay", role, roles)] = role.pod and role.pod.pod_overlay
    return {name: digest(value, salt + name) if value else "" for name, value in private.items()}


def digest(value: object, salt: str) -> str:
    """Return a digest that shows a change of the value, and from which a secret in it cannot be guessed."""
    data = json.dumps(value, sort_keys=True, default=str).encode()
    return hashlib.scrypt(data, salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=_DIGEST_BYTES).hex()


def _pod_option(name: str, role: Role, roles: Sequence[Role]) -> str:
    return f"the pod option {name}" if len(roles) == 1 else f"the pod option {name} of the role {role.name}"


def _paths(given: str | Sequence[str] | None) -> list[str]:
    paths = [given] if isinstance(given, str | os.PathLike) else given or []
    return sorted(os.path.relpath(path) for path in paths)


def _text(value: object) -> str:
    if isinstance(value, values.Quantity):
        return value.text
    if value in (None, [], (), {}):
        return "not set"
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
