"""Describes a task as a gang, for a back end to run."""

from typing import Any, NamedTuple

from gangflow.core import secrets
from gangflow.core.events import Emit
from gangflow.core.gang import MAX_RANKS, Gang, Layout, Role, StoreAddress, TaskSpec
from gangflow.core.records import Run
from gangflow.gang.backends import registry
from gangflow.gang.protocol import Work
from gangflow.runner import s3_access
from gangflow.runner.envs import keep_locks, lock_ahead
from gangflow.runner.plan import Plan, wiring_of
from gangflow.runner.walk import Task
from gangflow.store.location import RELAY, is_bucket
from gangflow.store.runs import RunRecords

SAMPLE_SIZE = 2  # of a gang whose size only a run can tell


def store_as_seen_from(role: Role, store: StoreAddress) -> StoreAddress:
    """Return a role's address for the store: the launcher's own, a mounted claim, or the relay."""
    if is_bucket(store):
        return s3_access.address_to_send(store)
    if not registry.for_roles([role]).is_code_shipped:
        return store
    if not role.pod or not role.pod.store_claim:
        return RELAY
    from gangflow.gang.backends.kubernetes.render_pod import STORE

    return {"url": f"{STORE}/{store['url'].rpartition('/')[2]}", "endpoint": None}


class Gangs(NamedTuple):
    """All that is needed to turn any task of a run into a gang."""

    plan: Plan
    run: Run
    store: StoreAddress
    path: str  # of the flow's file
    max_splits: int
    layout: Layout | None = None  # of the files in pods, once they are stored

    def of(self, task: Task, since: int, earlier_runs: list[str]) -> Gang:
        """Return a task's gang. Its failures count from attempt `since`, and `earlier_runs` may have checkpoints."""
        step = self.plan.steps[task.node.name]
        run = self.run
        is_gang = task.node.has("parallel")
        parallel = step.options.get("parallel", {})
        nproc = parallel.get("nproc_per_node", 1)
        slots = (task.size + parallel.get("spares", 0)) * nproc
        if slots > MAX_RANKS:
            raise task.node.error(f"would have {slots} ranks, and a gang has at most {MAX_RANKS}.")
        work: Work = {
            "is_join": task.node.is_join,
            "is_gang": is_gang,
            "transition": task.node.transition,
            "max_splits": self.max_splits,
            "parents": [
                {"step": parent.step, "artifacts": parent.result["artifacts"], "frames": list(parent.frames)}
                for parent in task.parents
            ],
            "frames": list(task.frames),
            "constants": run["constants"],
            "defers_constants": run.get("defers_constants", False),
            "current": self._current(),
            "catch": step.options.get("catch"),
            "checkpoint": step.options.get("checkpoint"),
            "cards": step.options.get("card", {}).get("each", []),
            "secrets": step.options.get("secrets"),
            "earlier_runs": earlier_runs,
        }
        layout = self.layout if step.is_code_shipped else None
        assignment: TaskSpec = {
            "flow": run["flow"],
            "run": run["id"],
            "step": task.node.name,
            "task": task.id,
            "lineage": task.lineage,
            "size": task.size * nproc,
            "nproc": nproc,
            "framework": wiring_of(task.node, step.options, step.pod, task.size) if is_gang else None,
            "store": store_as_seen_from(step.role(), self.store),
            "program": {
                "path": layout["file"] if layout else self.path,
                "code": run["code"] if step.is_code_shipped else None,
                "environment": step.environment,
                "packages": step.packages,
                "layout": layout,
            },
            "policy": {**step.policy, "since": since},
            "secrets": [],
            "kubernetes_secrets": secrets.in_cluster(step.options.get("secrets")),
            "node_environments": [],
            "work": work,
        }
        if "node_check" in parallel:
            assignment["node_check"] = parallel["node_check"]
        if parallel.get("spares"):
            assignment["spares"] = parallel["spares"]
        about = {"flow_name": run["flow"], "run_id": run["id"], "step_name": task.node.name, "task_id": task.id}
        about |= {"user": run["user"], **{key: value for key, value in run["project"].items() if key.endswith("name")}}
        return Gang((step.role(task.size),), assignment, about)

    def lock_packages(self, records: RunRecords, emit: Emit) -> None:
        """Lock every step's packages before any task, so that one that cannot be had does not fail a late step."""
        if self.run["origin"]:
            keep_locks(RunRecords(records.store, records.flow, self.run["origin"]), records)
        lock_ahead([(step.packages, step.role()) for step in self.plan.steps.values()], records, emit)

    def samples(self) -> list[Gang]:
        """Return one gang for each step that runs on other machines, to check or to show."""
        return [
            self.of(Task(step.node, name, (), [], SAMPLE_SIZE if step.node.has("parallel") else 1), 0, [])
            for name, step in self.plan.steps.items()
            if step.is_code_shipped
        ]

    def _current(self) -> dict[str, Any]:
        """Return what a task's `current` has from the run."""
        run = self.run
        return {
            "origin_run_id": run["origin"],
            "namespace": run["namespace"],
            "username": run["user"],
            "tags": run["tags"],
            "parameter_names": run["parameter_names"],
            **run["project"],
        }
