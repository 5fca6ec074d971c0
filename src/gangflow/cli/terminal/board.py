"""The state of a run, for the live view. It is given the time, and keeps only counts of tasks that are not active."""

from collections.abc import Mapping
from typing import Any

from gangflow.core.events import Event, Rank
from gangflow.core.metrics import Progress
from gangflow.core.task_ids import step_name
from gangflow.flow.graph import SPLITS


class Task:
    """A task that is waiting or running."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.attempt = 0
        self.waits_for = ""
        self.ranks = [Rank()]
        self.is_running = False
        self.progress: Progress | None = None
        self._uploads: dict[int, tuple[float, int]] = {}  # by rank: when it was first seen, and how far it was then

    def see(self, ranks: list[Rank], now: float) -> None:
        self.ranks = ranks
        self.progress = ranks[0].progress
        self._uploads = {
            number: self._uploads.get(number, (now, rank.uploaded))
            for number, rank in enumerate(ranks)
            if rank.uploaded
        }
        self.is_running = any(rank.state not in ("waiting", "loading", "ready") for rank in ranks)

    def upload(self, now: float) -> tuple[int, float]:
        """Return the bytes that its ranks have uploaded so far, and their rate in bytes a second."""
        total = 0
        rate = 0.0
        for number, (first_seen, first_amount) in self._uploads.items():
            amount = self.ranks[number].uploaded
            total += amount
            if now - first_seen >= 1:
                rate += (amount - first_amount) / (now - first_seen)
        return total, rate


class Step:
    """A step's active tasks, and the counts of its others."""

    def __init__(self, name: str, foreach: str | None = None, is_certain: bool = True) -> None:
        """`foreach` is the step that begins the innermost one around it. A switch may skip one that is not certain."""
        self.name = name
        self.foreach = foreach
        self.is_certain = is_certain
        self.active: dict[str, Task] = {}
        self.has_pods = False  # whether it is a manifest's job, whose tasks are its pods
        self.expected = 0
        self.ready = 0
        self.done = 0
        self.reused = 0
        self.caught = 0
        self.began: float | None = None
        self.ended = 0.0  # when its latest task did

    @property
    def total(self) -> int:
        return max(self.expected, self.ready, self.done + len(self.active))

    @property
    def queued(self) -> int:
        """Tasks that have their inputs, and have not been given to a back end."""
        return max(self.ready - self.done - len(self.active), 0)

    @property
    def is_done(self) -> bool:
        return 0 < self.done == self.total

    def seconds_left(self, now: float) -> float | None:
        """Estimate the time left at the pace so far, which leaves reused tasks out."""
        if self.began is None or self.done == self.reused or not self.is_certain:
            return None
        pace = (self.ended - self.began) / (self.done - self.reused)
        return max(pace * (self.total - self.done) - (now - self.ended), 0)


class Board:
    """The steps of one run, kept up to date from its events."""

    def __init__(self, graph: Mapping[str, Any], max_workers: int | None = None) -> None:
        self._graph = graph["steps"]
        self.max_workers = max_workers
        self.steps = _steps_of(self._graph)
        self._sweep = None  # the step that has all tasks, if those are a sweep's combinations
        if "combinations" in graph:
            self._sweep = self.steps["sweep"] = Step("sweep", foreach="sweep")
            self._sweep.ready = graph["combinations"]
        self._job = None  # the same, if they are a manifest's pods
        if "job" in graph:
            self._job = self.steps[graph["job"]] = Step(graph["job"])
            self._job.has_pods = True
        self._finished: set[str] = set()

    def see(self, name: str, ranks: list[Rank], now: float) -> None:
        """Record what a task's ranks are doing. A pod with none has ended."""
        if not ranks:
            self.step_of(name).active.pop(name, None)
            return
        task = self._task(name, now)
        if task:
            if any(rank.state == "waiting" for rank in task.ranks) and all(rank.state != "waiting" for rank in ranks):
                task.waits_for = ""
            task.see(ranks, now)

    def see_progress(self, name: str, progress: Progress, now: float) -> None:
        """Record how far a task's training has got, for a view that is not told what ranks are doing."""
        task = self._task(name, now)
        if task:
            task.progress = progress

    def hear(self, event: Event, now: float) -> None:
        """Record an event of the run."""
        if event["kind"] in ("finished", "reused", "ended"):
            return self._finish(event, now)
        if self._job and event["kind"] != "waiting":  # only `see` tells of pods, and only the job itself waits
            if event["kind"] == "started":
                self._job.active.pop(self._job.name, None)
            return
        task = self._task(event["task"], now) if "task" in event else None
        if not task:
            return
        task.waits_for = event["text"] if event["kind"] == "waiting" else ""
        if event["kind"] == "started":
            task.attempt = event["attempt"]
            task.see([Rank("running", node) for node in event["nodes"]], now)
        elif event["kind"] == "restarting":
            task.attempt = event["verdict"]["attempt"] + 1
            task.see([Rank()] * len(task.ranks), now)
            task.waits_for = f"it restarts after {event['wait']:g} s" if event["wait"] else ""
        elif event["kind"] == "held":
            task.waits_for = "it has failed, and is held"
        elif event["kind"] == "caught":
            self.step_of(task.name).caught += 1

    def step_of(self, task: str) -> Step:
        only = self._sweep or self._job
        name = only.name if only else step_name(task)
        if name not in self.steps:  # a script, or the exit hooks
            self.steps[name] = Step(name)
        return self.steps[name]

    def lacks_workers(self) -> bool:
        return bool(self.max_workers and sum(len(step.active) for step in self.steps.values()) >= self.max_workers)

    def _task(self, name: str, now: float) -> Task | None:
        if name in self._finished:
            return None
        step = self.step_of(name)
        if name not in step.active:
            step.active[name] = Task(name)
            if step.began is None:
                step.began = now
        return step.active[name]

    def _finish(self, event: Event, now: float) -> None:
        if event["task"] in self._finished:  # a launcher that took over has told of it again
            return
        self._finished.add(event["task"])
        step = self.step_of(event["task"])
        step.active.pop(event["task"], None)
        step.done += 1
        if event["kind"] == "reused":
            step.reused += 1
        step.ended = now
        about = self._graph.get(step.name)
        if not about or about["transition"] == "switch":
            return
        count = 1
        if about["transition"] == "foreach":
            result = event["verdict"]["results"][0]
            count = len(result.get("splits", ())) if result else 0
            for inner in self.steps.values():
                if inner.foreach == step.name and inner.is_certain:
                    inner.expected += count
        for name in about["next"]:
            if not self._graph[name]["is_join"]:
                self.steps[name].ready += count


def _steps_of(graph: Mapping[str, Any]) -> dict[str, Step]:
    """Make the steps of a graph, which has each step after those that lead to it."""
    steps: dict[str, Step] = {}
    paths: dict[str, tuple[str, ...]] = {}  # the splits that are open at a step, and the switches since
    for name, about in graph.items():
        path = paths.get(name, ())
        if about["is_join"]:
            path = path[: max(n for n, it in enumerate(path) if graph[it]["transition"] in SPLITS)]
        ways = [graph[it]["transition"] for it in path]
        inner = max((n for n, way in enumerate(ways) if way == "foreach"), default=None)
        steps[name] = Step(name) if inner is None else Step(name, path[inner], "switch" not in ways[inner:])
        for target in about["next"]:
            paths.setdefault(target, (*path, name) if about["transition"] in (*SPLITS, "switch") else path)
    return steps
