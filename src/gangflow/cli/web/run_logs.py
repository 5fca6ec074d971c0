"""Chooses the logs that a page shows, and says who wrote each."""

import functools
from collections.abc import Iterable
from typing import Any

from gangflow.cli.web import output
from gangflow.cli.web.log_times import LogTimes
from gangflow.cli.web.progress import Task, step_of
from gangflow.cli.web.responses import BadRequest, Request, link
from gangflow.client.attempts import Attempt
from gangflow.core.records import Run
from gangflow.core.task_ids import rank_task_id, sort_key, split_task_id
from gangflow.store import fetching, logs
from gangflow.store.logs import Log
from gangflow.store.runs import RunRecords


class RunLogs:
    """The logs of one run. Both public methods return the values that `output.html` needs."""

    def __init__(self, records: RunRecords, run: Run, cache: output.Cache) -> None:
        self._records = records
        self._run = run
        self._read = functools.partial(cache.read, run["time"])
        self._times = LogTimes()
        steps = run["graph"]["steps"]
        self._steps = {name: index for index, name in enumerate(steps)}
        self._gangs = {step["next"][0] for step in steps.values() if step["transition"] == "gang"}

    def of_run(self, request: Request, rank: int | None, tasks: Iterable[Task], unread_tasks: int) -> dict[str, Any]:
        """Show the run's own logs, and those of the reused ones among `tasks`."""
        found = logs.of_run(self._records)
        makers = {task.id: task.made_by for task in tasks if task.made_by != self._records.id}
        for maker in set(makers.values()):
            origin = RunRecords(self._records.store, self._records.flow, maker)
            found += [log for log in logs.of_run(origin) if makers.get(self._writer(log.task_id)[0]) == maker]
        chosen = [log for log in found if rank in (None, self._writer(log.task_id)[1])]
        window = self._window(request, chosen)
        writer = functools.partial(self._label, self._run["kind"] == "flow")
        return {"window": window, "writer": functools.cache(writer), "unread": window.unread + unread_tasks}

    def of_attempt(self, request: Request, task: str, attempt: Attempt, rank: int | None) -> dict[str, Any]:
        """Show one rank's log, or with no `rank` those of all."""
        if self._run["kind"] == "manifest" and attempt.start:
            sources = [(attempt.start["members"][0]["kubernetes-pod-name"], 0)]
        else:
            ranks = range(attempt.size) if rank is None else [rank]
            sources = [(rank_task_id(task, each), attempt.number) for each in ranks]
        chosen = fetching.each(self._records.store, lambda source: logs.of_task(attempt.records, *source), sources)
        window = self._window(request, chosen)
        writer = functools.partial(self._label, False)
        return {"window": window, "writer": functools.cache(writer), "unread": window.unread}

    def _window(self, request: Request, chosen: list[Log]) -> output.Window:
        after = request.text("after")
        before = request.text("before")
        start = output.Place.parse(after or before)
        if not start and (after or before) not in ("", "start"):
            raise BadRequest(f"'{after or before}' is no place in a log. Leave it out, to see the last lines.")
        return output.window(chosen, self._read, self._times, self._order, request.text("q"), start, bool(after))

    def _order(self, task_id: str, attempt: int) -> tuple[Any, ...]:
        task, rank = self._writer(task_id)
        return self._steps.get(step_of(task, self._run), len(self._steps)), sort_key(task), attempt, rank

    def _writer(self, task_id: str) -> tuple[str, int]:
        """Return the task and the rank that wrote a log."""
        return (task_id, 0) if self._run["kind"] == "manifest" else split_task_id(task_id)

    def _label(self, with_task: bool, task_id: str, attempt: int) -> tuple[str, str | None]:
        """Return the words for a log's writer, and the address of its page."""
        if self._run["kind"] == "manifest":
            return task_id, None
        task, rank = split_task_id(task_id)
        words = [task] if with_task else []
        if rank or not with_task or step_of(task, self._run) in self._gangs:
            words.append(f"rank {rank}")
        if attempt:
            words.append(f"attempt {attempt + 1}")
        address = link("runs", self._records.flow, self._records.id, "tasks", task, attempt=attempt + 1, rank=rank)
        return ", ".join(words), address
