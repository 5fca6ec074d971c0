"""`Run` and `Step`. Each reads the store when it is asked."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from gangflow.client import attempts, rows
from gangflow.client.artifacts import MetaflowData
from gangflow.client.attempts import Attempt
from gangflow.client.node import Node
from gangflow.client.tasks import Task, code_of
from gangflow.core import records as stored
from gangflow.core.task_ids import TaskId, split_task_id
from gangflow.store import logs, states, tags
from gangflow.store.base import is_name
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.client.code import MetaflowCode
    from gangflow.client.files import RunFiles
    from gangflow.store.metrics.reading import TaskMetrics

_PARAMETERS = "_parameters"  # an unlisted step, whose one task holds the run's inputs


class LogLine(NamedTuple):
    """One line of `Run.logs()`."""

    time: datetime  # local
    task: str  # a gang's id, or a manifest's pod
    rank: int
    attempt: int  # from 0
    stream: str  # stdout or stderr
    text: str


class Step(Node[Task]):
    """`Step("Flow/run/step")`: all tasks of one step. It exists once one has begun."""

    _DEPTH = 3
    _parent: "Run"

    @property
    def task(self) -> Task | None:
        """The newest task."""
        return next(iter(self), None)

    def tasks(self, *tags: str) -> Iterator[Task]:
        """Iterate over the tasks, newest first, if the run has all of the tags."""
        return self._having(tags)

    @property
    def control_task(self) -> Task | None:
        """Rank 0 of a gang; None for any other step."""
        return next(self.control_tasks(), None)

    def control_tasks(self, *tags: str) -> Iterator[Task]:
        return (task for task in self.tasks(*tags) if self._is_gang and not task._place.rank)

    @property
    def finished_at(self) -> datetime | None:
        """When its last task ended; None while one runs."""
        times = [task.finished_at for task in self]
        return max(filter(None, times), default=None) if all(times) else None

    @property
    def parent_steps(self) -> "Iterator[Step]":
        steps = self._parent._about["graph"]["steps"]
        return self._parent._children(name for name, step in steps.items() if self.id in step["next"])

    @property
    def child_steps(self) -> "Iterator[Step]":
        step = self._parent._about["graph"]["steps"].get(self.id, {})
        return self._parent._children(step.get("next", ()))

    def __iter__(self) -> Iterator[Task]:
        oldest_first = sorted(self._tasks(self._places()), key=Task._created)
        return reversed(oldest_first)

    @property
    def _is_gang(self) -> bool:
        about = self._parent._about
        return self.id != _PARAMETERS and (about["kind"] == "script" or rows.is_gang(about["graph"], self.id))

    def _places(self) -> list[TaskId]:
        """List the ids of the step's tasks. A gang has one, that of its rank 0."""
        if self.id == _PARAMETERS:
            return [TaskId(_PARAMETERS)]
        return [place for place in attempts.places(self._parent._records) if place.step == self.id]

    def _tasks(self, gangs: Iterable[TaskId]) -> Iterator[Task]:
        """Yield every rank of those gangs."""
        for gang in gangs:
            known = self._read(gang)
            if not known:
                continue
            for rank in range(known[-1].size):
                place = gang._replace(rank=rank)
                yield Task._new_child(self, str(place), _place=place, _known=known)

    def _read(self, gang: TaskId) -> list[Attempt]:
        """Return a gang's attempts. The task that holds the run's inputs is given one that has succeeded."""
        records = self._parent._records
        time = self._parent._created()
        if self.id != _PARAMETERS:
            return attempts.read(records, gang.gang)
        given = stored.Verdict(
            attempt=0, time=time, results=[None], cause=None, bystanders=[], lineage="", made_by=records.id
        )
        return [Attempt(records, 0, None, given)]

    def _child(self, name: str) -> Task | None:
        place = TaskId.parse(name) if is_name(name) else None
        if not place or place.step != self.id:
            return None
        return next((task for task in self._tasks([place._replace(rank=0)]) if task.id == name), None)

    def _created(self) -> float:
        first = next(self._tasks(self._places()), None)
        return (first or self._parent)._created()


class Run(Node[Step]):
    """`Run("Flow/run")`. Its outcome and its data are those of its end task.

    A script's run has one step, which has the run's name and a task for each rank. A manifest's has none.
    """

    _DEPTH = 2
    _records: RunRecords
    _about: stored.Run

    def steps(self, *tags: str) -> Iterator[Step]:
        """Iterate over the steps that have begun, newest first, if the run has all of the tags."""
        return self._having(tags)

    @property
    def kind(self) -> str:
        """`flow`, `script` or `manifest`."""
        return self._about["kind"]

    @property
    def state(self) -> str:
        """Its state, as `gangflow ps` names it. The cluster is not asked, so a detached run is never `lost`."""
        state, _ = states.state_and_reason(self._records, lambda records: False)
        return state.value

    @property
    def report(self) -> stored.Report | None:
        """Why it failed, as `gangflow why --json` gives it."""
        end = self._records.end()
        return end["report"] if end else None

    @property
    def record(self) -> dict[str, str]:
        """How it was started, as `gangflow show` prints it."""
        from gangflow.store.description import describe

        return describe(self._records, self._about)

    @property
    def command(self) -> list[str] | None:
        """A script's command with its masks, or the file of a flow or a manifest; None for an older run."""
        return list(self._about["launch"]["command"]) if "launch" in self._about else None

    def logs(self) -> Iterator[LogLine]:
        """Iterate over what all of its ranks and attempts have printed so far, in the order of time."""
        from gangflow.store.logs.merge import Positions

        for log, lines in Positions().read(logs.of_run(self._records)):
            task, rank = (log.task_id, 0) if self.kind == "manifest" else split_task_id(log.task_id)
            for time, stream, text in lines:
                yield LogLine(datetime.fromtimestamp(time), task, rank, log.attempt, stream, text)

    @property
    def files(self) -> "RunFiles":
        """The files that a script's run has stored so far, by their paths."""
        from gangflow.client.files import RunFiles

        return RunFiles(self._records)

    @property
    def end_task(self) -> Task | None:
        """The task of a flow's last step, or a script's rank 0."""
        name = self._about["graph"]["end"] if self.kind == "flow" else self._records.flow
        return Step._new_child(self, name)._child(name) if name in self._step_names else None

    @property
    def data(self) -> MetaflowData | None:
        """The end task's artifacts; None until the run has finished."""
        end = self.end_task
        return end.data if end and end.finished else None

    @property
    def finished(self) -> bool:
        """Whether the end task has finished, so False for a run that has failed."""
        if self.kind != "flow":
            return self.successful
        end = self.end_task
        return bool(end and end.finished)

    @property
    def successful(self) -> bool:
        if self.kind != "flow":
            return self.state == "succeeded"
        end = self.end_task
        return bool(end and end.successful)

    @property
    def finished_at(self) -> datetime | None:
        if self.kind != "flow":
            ended = self._records.end()
            return datetime.fromtimestamp(ended["time"]) if ended else None
        end = self.end_task
        return end.finished_at if end else None

    @property
    def code(self) -> "MetaflowCode | None":
        """The code that its pods were given, or the copy that a local run has stored."""
        return code_of(self._records, self._about)

    @property
    def metrics(self) -> "dict[str, TaskMetrics]":
        """The metrics of each task that has any, by its id. A gang has that of its rank 0."""
        from gangflow.store.metrics import reading

        return {task: reading.TaskMetrics(self._records, task) for task in reading.tasks_with_metrics(self._records)}

    @property
    def trigger(self) -> "Trigger | None":
        """The runs whose end started this one."""
        record = self._records.trigger.read()
        if not record:
            return None
        return Trigger([Run(spec, _namespace_check=False, _store=self._store) for spec in record["runs"]])

    @property
    def user_tags(self) -> frozenset[str]:
        return frozenset(tags.read(self._records, self._about))

    @property
    def system_tags(self) -> frozenset[str]:
        return frozenset(self._about["system_tags"])

    @property
    def origin_pathspec(self) -> str | None:
        return f"{self._records.flow}/{self._about['origin']}" if self._about["origin"] else None

    def add_tag(self, tag: str) -> None:
        self.replace_tags((), tag)

    def add_tags(self, tags: Iterable[str]) -> None:
        self.replace_tags((), tags)

    def remove_tag(self, tag: str) -> None:
        self.replace_tags(tag, ())

    def remove_tags(self, tags: Iterable[str]) -> None:
        self.replace_tags(tags, ())

    def replace_tag(self, tag_to_remove: str, tag_to_add: str) -> None:
        self.replace_tags(tag_to_remove, tag_to_add)

    def replace_tags(self, tags_to_remove: Iterable[str], tags_to_add: Iterable[str]) -> None:
        """Remove and then add, as one change."""
        tags.change(self._records, self._about, _several(tags_to_remove), _several(tags_to_add))

    def __iter__(self) -> Iterator[Step]:
        oldest_first = sorted(self._children(self._step_names), key=Step._created)
        return reversed(oldest_first)

    @property
    def _step_names(self) -> Collection[str]:
        return [self._records.flow] if self.kind == "script" else list(self._about["graph"]["steps"])

    def _children(self, names: Iterable[str]) -> Iterator[Step]:
        """Iterate over those of the named steps that have begun."""
        steps = self._step_names
        begun = {_PARAMETERS, *(place.step for place in attempts.places(self._records) if place.step in steps)}
        return (Step._new_child(self, name) for name in names if name in begun)

    def _child(self, name: str) -> Step | None:
        return next(self._children([name]), None)

    def _created(self) -> float:
        return self._about["time"]


class Trigger:
    """The runs whose end started a run. `trigger["FlowName"]` gives one."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.run = runs[0]

    @property
    def data(self) -> MetaflowData | None:
        return self.run.data

    def __getitem__(self, flow: str) -> Run:
        return {run.path_components[0]: run for run in self.runs}[flow]

    def __repr__(self) -> str:
        return f"<Trigger: {', '.join(run.pathspec for run in self.runs)}>"


def _several(tags: Iterable[str]) -> Iterable[str]:
    """Return one tag as a list of it, and several as they are."""
    return tags if isinstance(tags, Iterable) and not isinstance(tags, str | bytes) else [tags]
