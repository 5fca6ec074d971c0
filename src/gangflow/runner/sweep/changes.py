"""Tells whether a resumed sweep still runs the same command, so that its table never mixes the results of two.

Arguments and variables may hold credentials, so a sweep records only digests of them.
"""

from collections.abc import Mapping

from gangflow.core.script import Script
from gangflow.runner.script import resume
from gangflow.store.runs import RunRecords

_OPTIONS = "the options"


def digests(script: Script, sweep: RunRecords) -> dict[str, str]:
    """Return a digest of each part that decides results. Limits such as retries and memory decide none."""
    asked = [script.kubernetes or {}, script.resources or {}]
    roles = {name: it.get("nodes", 1) if isinstance(it, Mapping) else it for name, it in script.roles.items()}
    options = [script.nodes or 1, script.nproc_per_node, script.framework, script.requirements, script.from_run]
    options += [it.get(name) for it in asked for name in ("image", "gpu")]
    parts = {
        "the arguments": [str(word) for word in script.command],
        "--env": {name: str(value) for name, value in script.env.items()},
        _OPTIONS: [str(it) for it in (*options, *sorted(f"{name}={nodes}" for name, nodes in roles.items()))],
    }
    return {name: resume.digest(value, sweep.id + name) for name, value in parts.items()}


def since(sweep: RunRecords, script: Script, repeated: resume.Repeated | None) -> list[str]:
    """Return the parts in which the script differs from that sweep's."""
    record = sweep.combinations.read()
    recorded = record["digests"] if record else {}
    present = digests(repeated.script if repeated else script, sweep)
    if repeated and repeated.records.id == sweep.id:
        del present[_OPTIONS]  # they are the recorded ones, in which --from has become a run's id
    return [name for name, digest in present.items() if recorded.get(name, digest) != digest]
