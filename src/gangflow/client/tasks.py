"""`Task` and `DataArtifact`. Each reads the store when it is asked."""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, NamedTuple

from gangflow.client import attempts, rows
from gangflow.client.artifacts import MetaflowArtifacts, MetaflowData, load
from gangflow.client.attempts import Attempt
from gangflow.client.node import Node
from gangflow.core import records as stored
from gangflow.core.task_ids import TaskId
from gangflow.exception import CaughtException, GangflowError, MetaflowNotFound
from gangflow.store import logs
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.client.code import MetaflowCode
    from gangflow.client.runs import Run, Step
    from gangflow.store.metrics.reading import TaskMetrics


class Metadata(NamedTuple):
    """One row of `Task.metadata`."""

    name: str
    value: str
    created_at: int  # in milliseconds
    type: str
    task: "Task"
    tags: tuple[str, ...]


class DataArtifact(Node[Any]):
    """`DataArtifact("Flow/run/step/task/name")`: one stored value."""

    _DEPTH = 5
    _parent: "Task"
    _ref: stored.Ref

    @property
    def data(self) -> Any:
        """The value, loaded anew each time."""
        return load(self._parent._records, self.id, self._ref)

    @property
    def size(self) -> int:
        """Its size in bytes, as stored."""
        return self._ref["size"]

    @property
    def sha(self) -> str:
        return self._ref["sha"]

    @property
    def finished_at(self) -> datetime:
        return self.created_at

    def _created(self) -> float:
        last = self._parent._last()
        return last.verdict["time"] if last.verdict else last.began


class Task(Node[DataArtifact]):
    """`Task("Flow/run/step/task")`: one task, or one rank of a gang. It shows its latest attempt by default."""

    _DEPTH = 4
    _parent: "Step"
    _place: TaskId
    _known: list[Attempt]  # as they were last read

    @property
    def data(self) -> MetaflowData:
        """The artifacts' values, as attributes."""
        return MetaflowData(self)

    @property
    def artifacts(self) -> MetaflowArtifacts:
        """The DataArtifact objects, as attributes."""
        return MetaflowArtifacts(self)

    @property
    def finished(self) -> bool:
        """Whether the flow can go on from it."""
        return self._last().is_committed

    @property
    def successful(self) -> bool:
        """Whether it has finished, and did not raise an exception that @catch took."""
        last = self._last()
        return last.is_committed and not (last.caught and "type" in last.caught)

    @property
    def finished_at(self) -> datetime | None:
        verdict = self._last().verdict
        return datetime.fromtimestamp(verdict["time"]) if verdict else None

    @property
    def exception(self) -> CaughtException | None:
        """Why the attempt failed. All ranks of a gang give the cause that was blamed."""
        verdict = self._last().verdict
        cause = verdict["cause"] if verdict else None
        if not cause:
            return None
        return CaughtException(cause.get("type", cause["kind"]), cause["message"], cause.get("traceback", ""))

    @property
    def current_attempt(self) -> int:
        return self._last().number

    @property
    def index(self) -> int | None:
        """Its place in a foreach or a gang, as `self.index` was in the step."""
        if self._run.kind == "script":
            return self._place.rank
        if self._parent._is_gang:
            return int(self.metadata_dict["parallel-node-index"])
        return self._place.indices[-1] if self._place.indices else None

    @property
    def stdout(self) -> str:
        return "".join(f"{line}\n" for _, line in self.loglines("stdout"))

    @property
    def stderr(self) -> str:
        return "".join(f"{line}\n" for _, line in self.loglines("stderr"))

    @property
    def stdout_size(self) -> int:
        return len(self.stdout.encode())

    @property
    def stderr_size(self) -> int:
        return len(self.stderr.encode())

    def loglines(self, stream: str, as_unicode: bool = True) -> Iterator[tuple[datetime, Any]]:
        """Iterate over the lines of `stdout` or `stderr`, each with its time in UTC."""
        if stream not in ("stdout", "stderr"):
            raise GangflowError(f"The stream must be 'stdout' or 'stderr', not {stream!r}.")
        last = self._last()
        lines = logs.of_task(last.records, self.id, last.number).lines()
        return (
            (datetime.fromtimestamp(time, timezone.utc).replace(tzinfo=None), text if as_unicode else text.encode())
            for time, its_stream, text in lines
            if its_stream == stream
        )

    @property
    def metrics(self) -> "TaskMetrics":
        """What all ranks of its gang have logged and used, in all attempts."""
        from gangflow.store.metrics.reading import TaskMetrics

        return TaskMetrics(self._records, self._place.gang)

    @property
    def metadata(self) -> list[Metadata]:
        """The rows of every attempt, oldest first, or those of the chosen one."""
        return [
            Metadata(name, value, int(attempt.began * 1000), name, self, (f"attempt_id:{attempt.number}",))
            for attempt in self._attempts()
            for name, value in rows.of_attempt(self._records, self._run._about, self._place, attempt).items()
        ]

    @property
    def metadata_dict(self) -> dict[str, str]:
        """The rows of the attempt that it shows, by name."""
        return rows.of_attempt(self._records, self._run._about, self._place, self._last())

    @property
    def runtime_name(self) -> str | None:
        return self.metadata_dict.get("runtime")

    @property
    def code(self) -> "MetaflowCode | None":
        """The code that its pod was given; None for a local task."""
        if "code-package" not in self.metadata_dict:
            return None
        records = self._last().records
        return code_of(records, records.run() or self._run._about)

    @property
    def parent_tasks(self) -> "Iterator[Task]":
        """The tasks whose artifacts it was given."""
        for step in self._parent.parent_steps:
            places = [place for place in step._places() if self._place.may_follow(place)]
            yield from (task for task in step._tasks(places) if task._leads_to(self._place.step))

    @property
    def child_tasks(self) -> "Iterator[Task]":
        """The tasks that were given its artifacts."""
        for step in self._parent.child_steps:
            if self._leads_to(step.id):
                yield from step._tasks([place for place in step._places() if place.may_follow(self._place)])

    @property
    def parent_task_pathspecs(self) -> Iterator[str]:
        return (task.pathspec for task in self.parent_tasks)

    @property
    def child_task_pathspecs(self) -> Iterator[str]:
        return (task.pathspec for task in self.child_tasks)

    @property
    def origin_pathspec(self) -> str | None:
        maker = self._last().records
        return None if maker.id == self._records.id else f"{maker}/{self._parent.id}/{self.id}"

    def __iter__(self) -> Iterator[DataArtifact]:
        public = {name: ref for name, ref in self._refs().items() if not name.startswith("_")}
        return (DataArtifact._new_child(self, name, _ref=ref) for name, ref in public.items())

    @property
    def _run(self) -> "Run":
        return self._parent._parent

    @property
    def _records(self) -> RunRecords:
        return self._run._records

    def _attempts(self) -> list[Attempt]:
        """Return the chosen attempt, or all. They are read again until one is committed."""
        if not self._known[-1].is_committed:
            self._known = attempts.read(self._records, self._place.gang) or self._known
        return [attempt for attempt in self._known if self._attempt in (None, attempt.number)]

    def _last(self) -> Attempt:
        return self._attempts()[-1]

    def _choose(self, attempt: int) -> None:
        numbers = [each.number for each in self._attempts()]
        if attempt not in numbers:
            raise MetaflowNotFound(f"{self!r} has no attempt {attempt}. Its last is {numbers[-1]}.")
        self._attempt = attempt

    def _leads_to(self, step: str) -> bool:
        """Return whether it has left a result for that step, which a switch may not have chosen."""
        last = self._last()
        result = last.result(self._place.rank)
        return last.is_committed and result is not None and result.get("case", step) == step

    def _refs(self) -> dict[str, stored.Ref]:
        """Return its artifacts by name, with the run's parameters and constants."""
        result = self._last().result(self._place.rank)
        name = Blobs(self._store).dump(self._records.flow)  # so short that it is not stored
        about = self._run._about
        deferred = self._records.deferred_constants() if about.get("defers_constants") else None
        artifacts = result["artifacts"] if result else {}
        return {"name": name, **artifacts, **(deferred or {}), **about["constants"]}

    def _child(self, name: str) -> DataArtifact | None:
        ref = self._refs().get(name)
        return DataArtifact._new_child(self, name, _ref=ref) if ref else None

    def _created(self) -> float:
        return self._known[0].began


def code_of(records: RunRecords, about: stored.Run) -> "MetaflowCode | None":
    """Return the code package of a run, if it has one."""
    from gangflow.client.code import MetaflowCode  # which loads zipfile and tarfile
    from gangflow.store.description import package_of

    package = package_of(records, about)
    return MetaflowCode(records, package, about["kind"] == "flow") if package else None
