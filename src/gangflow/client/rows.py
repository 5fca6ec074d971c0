"""The rows of `Task.metadata`, under Metaflow's names. None is stored as such: all follow from the records."""

import json
from collections.abc import Mapping
from typing import Any

from gangflow.client import scope
from gangflow.client.attempts import Attempt
from gangflow.core.records import Run
from gangflow.core.task_ids import TaskId
from gangflow.store.runs import RunRecords

_OF_MEMBERS = {"python": "python_version", "host": "host", "pid": "pid"}
_OF_TAGS = ("user", "runtime", "metaflow_version", "project", "project_branch")


def of_attempt(records: RunRecords, run: Run, place: TaskId, attempt: Attempt) -> dict[str, str]:
    """Return the rows of one rank's attempt, by name."""
    rows = {}
    for tag in run["system_tags"]:
        name, _, value = tag.partition(":")
        if name in _OF_TAGS:
            rows[name] = value
    rows |= {"attempt": str(attempt.number), "origin-run-id": str(run["origin"])}
    rows |= {"ds-type": scope.kind(records.store), "ds-root": records.store.url, **(records.metadata.read() or {})}
    if attempt.records.id != records.id:
        rows["origin-task-id"] = str(place)
    if attempt.verdict:
        rows |= {"attempt_ok": str(attempt.is_committed), "attempt-done": str(attempt.number)}
    rows |= _of_member(attempt, place.rank)
    if "kubernetes-pod-name" in rows:
        maker = attempt.records.run_record.read() or run
        if maker["code"]:
            package = {"ds_type": rows["ds-type"], "sha": maker["code"]["sha"], "location": rows["ds-root"]}
            rows["code-package"] = json.dumps(package)
    indices = list(place.indices)
    if is_gang(run["graph"], place.step):
        nodes = len(attempt.verdict["results"]) if attempt.verdict else _nodes(attempt)
        indices.append(place.rank * nodes // max(attempt.size, 1))
        rows |= {"parallel-node-index": str(indices[-1]), "parallel-world-size": str(nodes)}
        if place.rank == 0:
            rows["internal_task_type"] = "control_task"
    if indices:
        steps = [run["graph"]["steps"][split]["next"][0] for split in enclosing_splits(run["graph"])[place.step]]
        rows["foreach-execution-path"] = ",".join(
            f"{step}:{index}" for step, index in zip(steps, indices, strict=False)
        )
    return rows


def is_gang(graph: Mapping[str, Any], step: str) -> bool:
    """Return whether the step runs as a gang."""
    return any(node["transition"] == "gang" and step in node["next"] for node in graph["steps"].values())


def _of_member(attempt: Attempt, rank: int) -> dict[str, str]:
    """Return the rows that say where a rank ran."""
    about = dict(attempt.start["members"][rank]) if attempt.start and rank < attempt.size else {}
    result = attempt.result(rank)
    if result:
        about |= result.get("metadata", {})
    return {
        _OF_MEMBERS.get(name, name): value
        for name, value in about.items()
        if value and (name in _OF_MEMBERS or name.startswith(("kubernetes-", "argo-")))
    }


def _nodes(attempt: Attempt) -> int:
    """Count the nodes of an attempt that still runs. Ranks that share a pod are one node."""
    members = attempt.start["members"] if attempt.start else []
    return len({member.get("kubernetes-pod-id", rank) for rank, member in enumerate(members)})


def enclosing_splits(graph: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return, by step, the step that opens each foreach or gang around it, the outermost first."""
    stacks: dict[str, list[str]] = {}
    for name, node in graph["steps"].items():  # each comes after those that lead to it
        stacks.setdefault(name, [])
        for target in node["next"]:
            opened = {"foreach": [name], "gang": [name], "branch": [""]}.get(node["transition"], [])
            stack = stacks[name] + opened  # a branch has a nameless entry, for its join to take off
            stacks.setdefault(target, stack[:-1] if graph["steps"][target]["is_join"] else stack)
    return {name: list(filter(None, stack)) for name, stack in stacks.items()}
