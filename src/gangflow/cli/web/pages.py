"""Gathers what each page shows. Artifacts are known by their references alone, so nothing is unpickled."""

import functools
import time
from collections.abc import Mapping
from typing import Any

from gangflow.cards import outcome
from gangflow.cards.reading import cards_of
from gangflow.cli.terminal import training
from gangflow.cli.terminal.text import parse_ranks
from gangflow.cli.web import comparison, labels, listing, output
from gangflow.cli.web.inputs import Inputs
from gangflow.cli.web.listing import Entry, Owners
from gangflow.cli.web.metrics import TaskCharts
from gangflow.cli.web.progress import TASK_STATES, Progress, Snapshot, Task, graph_of, step_of, tally
from gangflow.cli.web.responses import BadRequest, NotFound, Request, link, templates
from gangflow.cli.web.run_logs import RunLogs
from gangflow.cli.web.timeline import Lane, Timeline
from gangflow.client import attempts
from gangflow.client.attempts import Attempt
from gangflow.core.folders import size_of
from gangflow.core.records import Run
from gangflow.core.task_ids import rank_task_id
from gangflow.gang.durable import reading
from gangflow.runner import goodput
from gangflow.runner.sweep import results
from gangflow.store import description, fetching
from gangflow.store.base import Store, is_name
from gangflow.store.catalog import flow_names
from gangflow.store.metrics.reading import TaskMetrics, tasks_with_metrics
from gangflow.store.runs import RunRecords

_LANES = 100  # on one page
_REMEMBERED_RUNS = 8
_FRESH_TASKS = 16  # of a step, that run, and whose timing is read for each page


class Pages:
    """Draws the pages. Each method that takes a request is one page, and returns its HTML."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._templates = templates()
        self._owners = Owners()
        self._comparisons = comparison.Comparisons(store)
        self._inputs = functools.lru_cache(_REMEMBERED_RUNS)(self._new_inputs)
        self._progress = functools.lru_cache(_REMEMBERED_RUNS)(self._new_progress)
        self._log_cache = output.Cache()
        self._logs = functools.lru_cache(_REMEMBERED_RUNS)(self._new_logs)

    def runs(self, request: Request) -> str:
        flows = flow_names(self._store)
        flow = request.text("flow")
        state = request.choice("state", listing.STATES)
        if flow and flow not in flows:
            raise NotFound(f"The store has no flow, script or manifest '{flow}'.")
        wanted = listing.Filter(flow, state, request.text("tag").strip(), request.text("q").strip())
        found = listing.search(self._store, self._owners, wanted, request.number("skip") or 0)
        return self.draw(
            "runs",
            request=request,
            wanted=wanted,
            found=found,
            labels=labels.of_runs([entry.run for entry in found.entries]),
            flows=flows,
            states=listing.STATES,
        )

    def named(self, request: Request, name: str) -> str:
        """Draw the runs of that name, or the run with that id."""
        flows = flow_names(self._store)
        if name in flows:
            return self.runs(Request(request.link(flow=name).replace(request.path, "/", 1)))
        for flow in flows:
            if is_name(name) and RunRecords(self._store, flow, name).run_record.exists():
                return self.run(Request(link("runs", flow, name)), flow, name)
        raise NotFound(f"The store has no run with the name or the id '{name}'.")

    def compare(self, request: Request) -> str:
        named = [name.partition("/") for name in comparison.chosen(request)]
        entries = fetching.each(self._store, lambda parts: self._entry(parts[0], parts[2]), named)
        return self.draw("compare", request=request, **self._comparisons.of(request, entries))

    def record(self, request: Request, flow: str, run: str) -> str:
        entry = self._entry(flow, run)
        return self._draw_run("record", request, entry, rows=description.describe(entry.records, entry.run))

    def run(self, request: Request, flow: str, run: str) -> str:
        entry = self._entry(flow, run)
        if entry.run["kind"] == "sweep":
            return self._draw_run("sweep", request, entry, results=results.of(entry.records), blamed=None)
        steps, unread = self._snapshot(entry)
        tasks = [task for each in steps.values() for task in each]
        timeline = Timeline(tasks, _now(entry), entry.run["time"])
        known = entry.run["graph"]["steps"]
        return self._draw_run(
            "run",
            request,
            entry,
            unread=unread,
            blamed=_blamed(entry, tasks),
            graph=graph_of(known, steps, entry.state) if known else None,
            steps=steps,
            goodputs={} if unread else _goodputs(entry.records, steps),
            timeline=timeline,
            groups=[timeline.group(step, each) for step, each in steps.items() if each],
            parameters=description.parameters_of(entry.run),
        )

    def step(self, request: Request, flow: str, run: str, step: str) -> str:
        entry = self._entry(flow, run)
        steps, unread = self._snapshot(entry)
        if step not in steps:
            raise NotFound(f"Run {entry.records} has no step '{step}'.")
        tasks = steps[step]
        state = request.choice("state", TASK_STATES)
        timeline = Timeline(tasks, _now(entry))
        pairs = zip(tasks, timeline.task_lanes(tasks), strict=True)
        lanes = _paged(request, [lane for task, lane in pairs if not state or state in task.states(entry.state)])
        inputs = self._inputs(flow, run, entry.run["time"]).of(lane.task for lane in lanes["lanes"])
        about = {"step": step, "tasks": tasks, "state": state, "inputs": inputs}
        return self._draw_run("step", request, entry, unread=unread, timeline=timeline, **about, **lanes)

    def task(self, request: Request, flow: str, run: str, name: str) -> str:
        entry = self._entry(flow, run)
        history, attempt, rank = _chosen(request, entry, name)
        task = Task.of(name, history, entry.run)
        timeline = Timeline([task], _now(entry))
        lanes = timeline.rank_lanes(task) or timeline.task_lanes([task])
        verdict = attempt.records.verdict(name, attempt.number).read() if attempt.caught else attempt.verdict
        return self._draw_run(
            "task",
            request,
            entry,
            task=task,
            step=step_of(name, entry.run),
            history=history,
            goodputs=_goodputs(entry.records, {name: [task]}),
            attempt=attempt,
            rank=rank,
            inputs=self._inputs(flow, run, entry.run["time"]).of([name])[name],
            blame=outcome.blame(verdict, rank, attempt.size) if verdict else None,
            has_metrics=bool(self._store.folders(f"{attempt.records.metric_points_folder}/{name}")),
            timeline=timeline,
            artifacts=_artifacts(entry.run, attempt, rank or 0),
            cards=cards_of(attempt.records, rank_task_id(name, rank or 0), attempt.number),
            **_paged(request, lanes),
            **self._logs_of(entry).of_attempt(request, name, attempt, rank),
        )

    def card(self, request: Request, flow: str, run: str, name: str, number: str) -> str:
        _, attempt, rank = _chosen(request, self._entry(flow, run), name)
        for index, card in enumerate(cards_of(attempt.records, rank_task_id(name, rank or 0), attempt.number)):
            if str(index) == number:
                return card.get()
        raise NotFound(f"Task {name} has no card {number}.")

    def logs(self, request: Request, flow: str, run: str) -> str:
        entry = self._entry(flow, run)
        rank = request.number("rank")
        steps, unread = self._snapshot(entry) if entry.run["origin"] else Snapshot({}, 0)
        tasks = [task for each in steps.values() for task in each]
        shown = self._logs_of(entry).of_run(request, rank, tasks, unread)
        return self._draw_run("logs", request, entry, rank=rank, **shown)

    def metrics(self, request: Request, flow: str, run: str) -> str:
        entry = self._entry(flow, run)
        tasks = tasks_with_metrics(entry.records)
        name = request.text("task") or max(tasks, key=tasks.__getitem__, default="")  # the first that has logged some
        if name and name not in tasks:
            raise NotFound(f"Run {entry.records} has no task '{name}' with metrics.")
        try:
            ranks = parse_ranks(request.text("ranks").strip() or None)
        except ValueError as error:
            raise BadRequest(f"'ranks' {error}") from None
        task = TaskMetrics(entry.records, name)
        is_by_time = bool(request.choice("by", ["time"]))
        charts = TaskCharts(task.curves() if name else {}, ranks, is_by_time, bool(request.choice("scale", ["log"])))
        facts, notices = training.stored_facts(entry.records, task) if name else ([], [])
        about = {"task": name, "tasks": tasks, "facts": facts, "notices": notices}
        paging = {"skip": request.number("skip") or 0, "page": _LANES}
        return self._draw_run("metrics", request, entry, charts=charts, **about, **paging)

    def draw(self, template: str, **values: Any) -> str:
        return self._templates.get_template(f"{template}.html").render(values, store=self._store.url, now=time.time())

    def _entry(self, flow: str, run: str) -> Entry:
        if is_name(flow) and is_name(run):
            entry = Entry.read(RunRecords(self._store, flow, run), self._owners)
            if entry:
                return entry
        raise NotFound(f"The store has no run {flow}/{run}.")

    def _new_progress(self, flow: str, run: str, began: float) -> Progress:
        """Start to follow a run. `began` is part of the cache's key, to tell it from a deleted one of the same name."""
        records = RunRecords(self._store, flow, run)
        return Progress(records, records.run())

    def _new_inputs(self, flow: str, run: str, began: float) -> Inputs:
        """`began` is part of the cache's key, as for `_new_progress`."""
        records = RunRecords(self._store, flow, run)
        return Inputs(records, records.run())

    def _snapshot(self, entry: Entry) -> Snapshot:
        return self._progress(entry.records.flow, entry.records.id, entry.run["time"]).advance(bool(entry.end))

    def _new_logs(self, flow: str, run: str, began: float) -> RunLogs:
        records = RunRecords(self._store, flow, run)
        return RunLogs(records, records.run(), self._log_cache)

    def _logs_of(self, entry: Entry) -> RunLogs:
        return self._logs(entry.records.flow, entry.records.id, entry.run["time"])

    def _draw_run(self, template: str, request: Request, entry: Entry, **values: Any) -> str:
        inside = functools.partial(link, "runs", entry.records.flow, entry.records.id)
        return self.draw(template, request=request, entry=entry, inside=inside, tally=tally, **values)


def _now(entry: Entry) -> float | None:
    return time.time() if entry.is_live else None


def _goodputs(records: RunRecords, steps: Mapping[str, list[Task]]) -> dict[str, goodput.Goodput]:
    """Return the goodput so far of each step. One with many running tasks has none yet, rather than a partial one."""
    found = {}
    for step, tasks in steps.items():
        running = {task.id: task.last.number for task in tasks if task.timed is not None and task.last.ended is None}
        if len(running) > _FRESH_TASKS:
            continue
        timings = fetching.each(records.store, lambda each: records.timing(*each).read(), running.items())
        so_far = {task: [goodput.Timed(timing)] for task, timing in zip(running, timings, strict=True) if timing}
        timed = {task.id: (task.timed or []) + so_far.get(task.id, []) for task in tasks}
        known = [goodput.of_task(task, each) for task, each in timed.items() if each]
        if known:
            found[step] = goodput.total(known)
    return found


def _blamed(entry: Entry, tasks: list[Task]) -> str | None:
    """Return the task that the run's report blames. A manifest's names a pod, which may be its slot plus a suffix."""
    name = entry.end["report"]["task"] if entry.end and entry.end["report"] else ""
    names = [name, name.rpartition("-")[0]] if entry.run["kind"] == "manifest" else [name]
    return max((task.id for task in tasks if task.id in names), default=None)


def _paged(request: Request, lanes: list[Lane]) -> dict[str, Any]:
    if request.choice("order", ["slowest"]):
        lanes = sorted(lanes, key=lambda lane: -lane.seconds)
    skip = request.number("skip") or 0
    return {"lanes": lanes[skip : skip + _LANES], "skip": skip, "page": _LANES, "total": len(lanes)}


def _chosen(request: Request, entry: Entry, task: str) -> tuple[list[Attempt], Attempt, int | None]:
    """Return a task's attempts, and the attempt and rank that are asked for.

    By default those are the last attempt that had the rank, and the rank that was blamed. None stands for all ranks.
    """
    history = attempts.read(entry.records, task) if is_name(task) else []
    if not history:
        raise NotFound(f"Run {entry.records} has no task '{task}' that has begun.")
    number = request.number("attempt")
    fitting = [each for each in reversed(history) if number in (None, each.number + 1)]
    if not fitting:
        raise NotFound(f"Task {task} has no attempt {number}. Its last is {history[-1].number + 1}.")
    attempt = next((each for each in fitting if (request.number("rank") or 0) < max(each.size, 1)), fitting[0])
    cause = (attempt.verdict["cause"] if attempt.verdict else None) or attempt.caught
    rank = request.number("rank", cause.get("rank", 0) if cause else 0)
    if (rank or 0) >= max(attempt.size, 1):
        raise NotFound(f"Task {task} has ranks 0 to {attempt.size - 1}, and no rank {rank}.")
    return history, attempt, rank


def _artifacts(run: Run, attempt: Attempt, rank: int) -> Mapping[str, Mapping[str, Any]]:
    """Return a rank's artifacts by name. Those of a script are the files that its run has stored."""
    if run["kind"] == "script":
        files = reading.retrying(lambda: reading.all_files(attempt.records))
        return {name: {"size": size_of(entry)} for name, entry in sorted(files.items()) if entry["kind"] == "file"}
    result = attempt.result(rank)
    return {name: ref for name, ref in sorted(result["artifacts"].items()) if name[:1] != "_"} if result else {}
