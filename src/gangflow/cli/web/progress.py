"""What a run's tasks have done so far, and its graph with the state of each step.

Records never change, so each task is read again only when it has a new one.
"""

import threading
from collections import Counter
from typing import Any, NamedTuple

from gangflow.cards.layout import Layout, lay_out
from gangflow.cards.outcome import was_stopped
from gangflow.client import attempts
from gangflow.client.attempts import Attempt
from gangflow.core.records import Run
from gangflow.core.task_ids import sort_key, step_name
from gangflow.runner.goodput import Timed, timed
from gangflow.store import fetching
from gangflow.store.runs import AttemptNumbers, RunRecords

PODS = "pods"  # the one step of a manifest
TASKS_AT_A_TIME = 1000
_WORST_FIRST = ("running", "failed", "stopped", "caught", "succeeded", "reused")
# What a step's tasks are counted and chosen by. A restarted task also has one of the others.
TASK_STATES = ("failed", "caught", "lost", "stopped", "running", "restarted", "succeeded", "reused")


class Span(NamedTuple):
    """An attempt, without its large fields."""

    number: int
    outcome: str  # running, succeeded, failed, caught or stopped
    began: float
    ended: float | None
    size: int
    released: float | None  # when the barrier opened
    returns: list[float | None]  # by rank, when its code returned or failed
    blamed: int | None
    is_reused: bool = False  # it ran in an earlier run

    @property
    def state(self) -> str:
        return "reused" if self.is_reused else self.outcome

    @classmethod
    def of(cls, attempt: Attempt, run: Run) -> "Span":
        verdict = attempt.verdict
        if not verdict:
            return cls(attempt.number, "running", attempt.began, None, attempt.size, None, [], None)
        cause = verdict["cause"] or attempt.caught
        is_reused = attempt.records.id != run["id"] or verdict["made_by"] != run["id"]
        if not cause or attempt.caught:
            state = "caught" if cause else "succeeded"
        else:  # a manifest's controller deletes the pods that it no longer needs
            is_cleared = run["kind"] == "manifest" and cause["kind"] == "pod_deleted"
            state = "stopped" if is_cleared or was_stopped(cause) else "failed"
        released = None
        returns = []
        usage = verdict.get("usage")
        if usage:
            released = attempt.began + usage["startup"]
            returns = [released + rank["seconds"] if rank else None for rank in usage["ranks"]]
        blamed = cause.get("rank") if cause else None
        ended = verdict["time"]
        return cls(attempt.number, state, attempt.began, ended, attempt.size, released, returns, blamed, is_reused)


class Task(NamedTuple):
    """A task and its attempts."""

    id: str
    spans: list[Span]  # oldest first, and never none
    splits: int  # of the foreach that it opens
    timed: list[Timed] | None  # its attempts that have ended; None if it has no goodput
    made_by: str  # the run that has its logs

    @classmethod
    def of(cls, task: str, history: list[Attempt], run: Run) -> "Task":
        result = history[-1].result(0) if history[-1].is_committed else None
        spans = [Span.of(attempt, run) for attempt in history]
        splits = len(result.get("splits", ())) if result else 0
        has_timings = all(each.start and "waiting" in each.start for each in history) and spans[-1].state != "reused"
        return cls(task, spans, splits, _timed(task, history) if has_timings else None, history[-1].records.id)

    @property
    def last(self) -> Span:
        return self.spans[-1]

    def states(self, run_state: str) -> list[str]:
        """Return those of `TASK_STATES` that it has."""
        state = shown_state(self.last.state, run_state)
        if state == "waiting":
            state = "running"
        return [state, "restarted"] if len(self.spans) > 1 and state != "reused" else [state]


def tally(tasks: list[Task], run_state: str) -> dict[str, int]:
    """Count the tasks in each state that has any."""
    counts = Counter(state for task in tasks for state in task.states(run_state))
    return {state: counts[state] for state in TASK_STATES if counts[state]}


def _timed(task: str, history: list[Attempt]) -> list[Timed] | None:
    """Return the attempts that have ended. Of one that was caught, `history` holds only what `@catch` committed."""
    verdicts = [each.records.verdict(task, each.number).read() if each.caught else each.verdict for each in history]
    return timed([verdict for verdict in verdicts if verdict])


class Snapshot(NamedTuple):
    """The tasks that have been read, by step, and how many are left to read."""

    steps: dict[str, list[Task]]  # both in order
    unread: int


def step_of(task: str, run: Run) -> str:
    return PODS if run["kind"] == "manifest" else step_name(task)


class Progress:
    """Follows one run's tasks. Any thread may call `advance`."""

    def __init__(self, records: RunRecords, run: Run) -> None:
        self._records = records
        self._listed: dict[str, AttemptNumbers] = {}
        self._run = run
        self._lock = threading.Lock()
        self._tasks: dict[str, Task] = {}
        self._order: list[str] = []
        self._unread: list[str] = []
        self._is_final = False

    def advance(self, has_ended: bool) -> Snapshot:
        """Read some more, so that the first page of a wide run waits for no more than that of a narrow one."""
        with self._lock:
            if not self._unread and not self._is_final:
                self._list()
                self._is_final = has_ended
            batch = self._unread[:TASKS_AT_A_TIME]
            histories = fetching.each(
                self._records.store, lambda task: attempts.read(self._records, task, self._listed[task]), batch
            )
            for task, history in zip(batch, histories, strict=True):
                if history:
                    self._tasks[task] = Task.of(task, history, self._run)
            del self._unread[: len(batch)]
            steps: dict[str, list[Task]] = {name: [] for name in self._run["graph"]["steps"]}
            for task in filter(self._tasks.__contains__, self._order):
                steps.setdefault(step_of(task, self._run), []).append(self._tasks[task])
            # What was listed before the end lacks the last records.
            return Snapshot(steps, len(self._unread) or int(has_ended and not self._is_final))

    def _list(self) -> None:
        before = self._listed
        now = self._records.attempts_by_task()
        self._listed = now
        widths = Counter(step_of(task, self._run) for task in now)
        self._order = sorted(now, key=sort_key)

        def urgency(task: str) -> int:
            """Put first those that are running or were restarted, and then those of narrow steps."""
            has_one_ended_attempt = len(now[task].started) + len(now[task].concluded) == 2
            return widths[step_of(task, self._run)] if has_one_ended_attempt else 0

        changed = [task for task in self._order if now[task] != before.get(task)]
        self._unread = sorted(changed, key=urgency)


class Graph(NamedTuple):
    """A flow's graph, ready to draw."""

    layout: Layout
    labels: dict[str, tuple[str, str]]  # by step, its state and a few words


def graph_of(steps: dict[str, Any], tasks: dict[str, list[Task]], run_state: str) -> Graph:
    expected = dict.fromkeys(steps, 0)
    labels = {}
    for name, step in steps.items():
        labels[name] = _label(tasks[name], expected[name], run_state)
        for target in step["next"]:
            if step["transition"] == "foreach":
                expected[target] = sum(task.splits for task in tasks[name])
            elif step["transition"] != "switch" and not steps[target]["is_join"]:
                expected[target] = expected[name]

    def width(name: str) -> int:
        return 42 + max(8 * len(name), 6 * len(labels[name][1]))

    return Graph(lay_out(steps, width, 46), labels)


def shown_state(state: str, run_state: str) -> str:
    """Return the state to show. An attempt with no verdict is not running if its run is not."""
    if state != "running":
        return state
    return run_state if run_state in ("running", "waiting", "lost") else "stopped"


def _label(tasks: list[Task], expected: int, run_state: str) -> tuple[str, str]:
    if not tasks:
        return "pending", "not yet" if run_state in ("running", "waiting") else "not run"
    counts = Counter(task.last.state for task in tasks)
    total = max(expected, len(tasks))
    done = counts["succeeded"] + counts["caught"] + counts["reused"]
    state = next(filter(counts.get, _WORST_FIRST))
    is_short = done == len(tasks) < total and run_state != "succeeded"  # or else the rest are just not read yet
    state = shown_state("running" if is_short else state, run_state)
    size = tasks[0].last.size
    restarts = sum(len(task.spans) - 1 for task in tasks)
    words = []
    if total > 1:
        words.append(f"{done:,} of {total:,}" if done < total else f"{total:,} tasks")
    if size > 1:
        words.append(f"{size:,} ranks")
    for kind, count in tally(tasks, run_state).items():
        if kind in ("failed", "caught", "lost"):
            words.append(f"{count:,} {kind}" if total > 1 else kind)
    if restarts:
        words.append("1 restart" if restarts == 1 else f"{restarts:,} restarts")
    return state, ", ".join(words) or state
