"""Brings each task of a flow to a committed verdict. Launchers, drivers and Argo's pods all do it here.

A task's verdict comes from the first of these that has one:

1. The run's own records, if the run was taken over from a lost launcher.
2. The records of the runs that it resumes, if the task there started from the same results.
3. A gang on a back end, with its retries.

`@catch` then turns a last failure into a success that holds the error. Any other failure raises `Failed`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext

from gangflow.core import debug
from gangflow.core.causes import Cause
from gangflow.core.events import Emit
from gangflow.core.gang import Gang, Layout, TaskSpec
from gangflow.core.records import Result, Run, Verdict
from gangflow.exception import CaughtException, FailureHandledByCatch, GangflowError, TimeoutException
from gangflow.gang import policy
from gangflow.runner.gangs import Gangs
from gangflow.runner.launch import Launch
from gangflow.runner.lifecycle import Failed
from gangflow.runner.walk import Task, Walk
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords, new_verdict

_NEEDS = {"foreach": "splits", "gang": "num_parallel", "switch": "case"}  # by transition, a key of the result


async def run_flow(launch: Launch, gangs: Gangs, max_workers: int) -> None:
    """Run every task of a flow. Raises `Failed` if one fails for good."""
    records = launch.records
    tasks = Tasks(
        records,
        gangs,
        launch.run_gang,
        launch.dismiss,
        launch.emit,
        max_workers,
        launch.is_taken_over,
        renews_budgets=launch.is_attended,
    )
    with _explaining(records, gangs.layout, launch.is_attended), launch.failing_if_held():
        await Walk(gangs.plan.graph, tasks.perform).run()


def _explaining(records: RunRecords, layout: Layout | None, is_launcher: bool) -> AbstractContextManager[None]:
    if not layout:
        return nullcontext()
    from gangflow.runner.code.left_out import explaining  # a local run does not pay for the import

    return explaining(records, layout, is_launcher)


class Tasks:
    """Performs a run's tasks, at most `max_workers` at a time."""

    def __init__(
        self,
        records: RunRecords,
        gangs: Gangs,
        run_gang: Callable[[Gang], Awaitable[Verdict]],
        dismiss: Callable[[Gang], None],
        emit: Emit,
        max_workers: int,
        is_taken_over: bool,
        renews_budgets: bool = True,
    ) -> None:
        """`dismiss` gives back the pods of a gang that finished under an earlier launcher.

        With `renews_budgets`, a task that failed for good under such a launcher is tried afresh.
        """
        self._records = records
        self._gangs = gangs
        self._emit = emit
        self._run_gang = run_gang
        self._dismiss = dismiss
        self._workers = asyncio.Semaphore(max_workers)
        self._history = History(records, gangs.run)
        self._is_taken_over = is_taken_over
        self._renews_budgets = renews_budgets

    async def perform(self, task: Task) -> Verdict:
        """Return the task's successful verdict, or raise `Failed`."""
        step = self._gangs.plan.steps[task.node.name]
        async with self._workers:
            own = await asyncio.to_thread(self._records.verdicts, task.id) if self._is_taken_over else []
            done = await self._recorded(task, own)
            if done:
                debug.log("Task %s is reused from run %s", task.id, done["made_by"])
                if own:
                    self._dismiss(self._gangs.of(task, 0, []))
                self._emit({"kind": "reused", "task": task.id, "verdict": done})
                return done
            # A task that failed for good while no launcher watched is caught, or else gets its budget afresh.
            is_spent = policy.has_run_out(own, step.policy)
            if is_spent and not self._renews_budgets and policy.hold_left(own, step.policy, time.time()):
                is_spent = False  # its gang is still held
            earlier = [records.id for records in self._history.runs_for(task.node.name)]
            gang = self._gangs.of(task, len(own) if is_spent else 0, earlier)
            has_catch = "catch" in step.options
            awaits_catch = is_spent and has_catch and policy.may_be_caught(own[-1]) and is_for(task, own[-1])
            if awaits_catch or (is_spent and not self._renews_budgets):
                debug.log("Task %s failed for good under an earlier launcher, and is not run again", task.id)
                self._dismiss(gang)
                verdict = own[-1]
            else:
                debug.log("Task %s is to run, with %d earlier attempts", task.id, len(own))
                verdict = await self._run_gang(gang)
            if has_catch and policy.may_be_caught(verdict):
                self._emit({"kind": "caught", "task": task.id, "verdict": verdict})
                var = step.options["catch"].get("var")
                verdict = await asyncio.to_thread(commit_caught, self._records, task, gang.assignment, verdict, var)
            if verdict["cause"]:
                raise Failed.by(verdict, gang.assignment)
        self._emit({"kind": "finished", "task": task.id, "verdict": verdict})
        return verdict

    async def _recorded(self, task: Task, own: list[Verdict]) -> Verdict | None:
        """Return a successful verdict that spares running the task: one of its `own`, or a copy of an earlier run's."""
        if own and own[-1]["cause"] is None:
            if not fits(task, own[-1]):
                raise GangflowError(f"The graph has changed at '{task.id}' since it ran. Resume again, as a new run.")
            return own[-1]
        if own or not self._gangs.run["origin"]:
            return None
        found = await asyncio.to_thread(self._history.reusable, task)
        if not found:
            return None
        copy: Verdict = {**found, "attempt": 0}
        stands = await asyncio.to_thread(self._records.conclude, task.id, copy)
        return None if stands["cause"] else stands


class History:
    """The runs that a run resumes. All are searched, since one may have ended before it reused all that it could."""

    def __init__(self, records: RunRecords, run: Run) -> None:
        origin = RunRecords(records.store, records.flow, run["origin"]) if run["origin"] else None
        self._chain = [(records, run), *(origin.origins() if origin else ())]

    def runs_for(self, step: str) -> list[RunRecords]:
        """Return the earlier runs that count for a step, newest first, back to the one that was told to redo it."""
        found = []
        for (_, later), (records, _) in zip(self._chain, self._chain[1:], strict=False):
            if later["rerun"] == step:
                break
            found.append(records)
        return found

    def reusable(self, task: Task) -> Verdict | None:
        for records in self.runs_for(task.node.name):
            for verdict in records.verdicts(task.id)[-1:]:
                if verdict["cause"] is None and fits(task, verdict):
                    return verdict
        return None


def is_for(task: Task, verdict: Verdict) -> bool:
    """Whether a verdict came from the same inputs."""
    return verdict["lineage"] == task.lineage and len(verdict["results"]) == task.size


def fits(task: Task, verdict: Verdict) -> bool:
    """Whether a committed verdict is for this task, and has what the present code's transition needs."""
    result = verdict["results"][0] or {"artifacts": {}}
    return (
        is_for(task, verdict)
        and _NEEDS.get(task.node.transition, "artifacts") in result
        and (task.node.transition != "switch" or result["case"] in task.node.targets)
    )


def commit_caught(records: RunRecords, task: Task, assignment: TaskSpec, failed: Verdict, var: str | None) -> Verdict:
    """Commit a success in place of a failure. No process is needed, so this works when the pod is dead.

    Each rank keeps what it could save, or else what it was given.
    """
    assert failed["cause"]
    given: Result = {"artifacts": task.parents[0].result["artifacts"] if task.parents and not task.node.is_join else {}}
    error = {var: Blobs(records.store).dump(_wrapped(failed["cause"]))} if var else {}
    results: dict[int, Result] = {
        rank: {**(saved or given), "artifacts": (saved or given)["artifacts"] | error}
        for rank, saved in enumerate(failed["results"])
    }
    return records.conclude(task.id, new_verdict(assignment, failed["attempt"] + 1, results))


def _wrapped(cause: Cause) -> CaughtException:
    unraised = TimeoutException if cause["kind"] == "timeout" else FailureHandledByCatch
    kind = cause.get("type", f"{unraised.__module__}.{unraised.__name__}")
    return CaughtException(kind, cause["message"], cause.get("traceback", ""))
