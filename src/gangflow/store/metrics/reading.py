"""Reads a task's metrics, for the commands, the browser and the client.

There are three depths, each dearer than the one before: `latest` is one small record, `curves` takes about the same
time however long the run was, and `series` and `points` read everything.

A task's metrics go on from those that it had in the runs which its run resumed. A point is *redone* if a later attempt
has logged the same name from that step or an earlier one, since its work was then lost and done again.
`beginnings` has the one exception.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Generic, NamedTuple, TypeVar

from gangflow.core.metrics import RESOURCE_UNITS, Latest, Progress, SeriesSource, importance
from gangflow.core.task_ids import sort_key
from gangflow.exception import GangflowError, StoreError, nearest
from gangflow.store import fetching
from gangflow.store.metrics import OVERVIEW, beginnings, piece_name
from gangflow.store.metrics.columns import Column, Columns, Key, decode, join
from gangflow.store.metrics.curves import Curve, Overview
from gangflow.store.runs import RunRecords

Data = TypeVar("Data", Curve, Column)
_PIECE = re.compile(r"(\d+)-(\d+)\.bin")
_TRIES = 5  # against a merge between the listing and the reads


class Point(NamedTuple):
    """One value that a rank has logged, or one sample of what it used."""

    name: str
    step: int | float | None
    value: float
    time: float  # in seconds since 1970
    rank: int
    attempt: int
    run: str  # the id of the run that made the attempt
    is_redone: bool


@dataclasses.dataclass
class Series(Generic[Data]):
    """What one rank has logged under one name in one attempt: every point of it, or its curve."""

    name: str
    rank: int
    run: str
    attempt: int
    redone_from: float  # the step; infinite if none was redone
    data: Data
    stored_as: str  # its name, unless a later attempt has begun that curve again

    @property
    def is_superseded(self) -> bool:
        return self.name != self.stored_as


class TaskMetrics:
    """The metrics of all ranks and attempts of a task. Each method reads the store when it is called."""

    def __init__(self, records: RunRecords, task: str) -> None:
        self._records = records
        self.task = task

    def __repr__(self) -> str:
        return f"<Metrics of {self._records}/{self.task}>"

    def latest(self) -> list[Latest]:
        """Return the latest figures of each attempt that has logged some, oldest first."""
        found = []
        for records in self._runs:
            folder = records.latest_metrics(self.task)
            numbers = sorted(map(int, folder.names()))
            found += fetching.each(records.store, lambda number: folder[number].read(), numbers)  # noqa: B023
        return list(filter(None, found))

    def progress(self) -> Progress | None:
        """Return how far training has got, in the last attempt that has said so."""
        latest = self.latest()
        return latest[-1]["progress"] if latest else None

    def last(self) -> dict[str, float]:
        """Return the last value under each name, from the lowest rank that logs it. Resources are left out."""
        return {name: value for each in self.latest() for name, value in each["values"].items()}

    def sources(self) -> list[SeriesSource]:
        """Return the last source of each name that has been logged."""
        for records in reversed(self._runs):
            folder = records.metric_sources(self.task)
            numbers = list(map(int, folder.names()))
            if numbers:
                return folder[max(numbers)].require()["sources"]
        return []

    def names(self) -> list[str]:
        return list(self.curves())

    def curves(self) -> dict[str, list[Series[Curve]]]:
        """Return the curves by name, losses first and resources last. A name's are in order of attempt and rank."""
        found: dict[str, list[Series[Curve]]] = {}
        redone_from: dict[str, float] = {}
        attempts = self._attempts()
        renamed = _names_of_superseded(attempts)
        for index, attempt in reversed(list(enumerate(attempts))):
            for (stored, rank), curve in sorted(attempt.curves.items(), reverse=True):
                name = renamed.get((index, stored), stored)
                since = redone_from.get(name, math.inf)
                found.setdefault(name, []).append(Series(name, rank, attempt.run, attempt.number, since, curve, stored))
            for (stored, _), curve in attempt.curves.items():
                name = renamed.get((index, stored), stored)
                if curve.first_step < redone_from.get(name, math.inf):
                    redone_from[name] = curve.first_step
        names = sorted(
            found.keys() - RESOURCE_UNITS.keys(), key=lambda name: (found[name][0].is_superseded, importance(name))
        )
        return {name: found[name][::-1] for name in (*names, *RESOURCE_UNITS) if name in found}

    def series(self, names: Collection[str] = (), rank: int | None = None) -> Iterator[Series[Column]]:
        """Yield all points of these names, or of all, attempt by attempt."""
        curves = self.curves()
        for name in names:
            if name not in curves:
                raise GangflowError(f"Task {self.task} of run {self._records} has no '{name}'. {nearest(name, curves)}")
        chosen = [each for name in names or curves for each in curves[name] if rank in (None, each.rank)]
        for attempt in self._attempts():
            of_attempt = (each for each in chosen if (each.run, each.attempt) == (attempt.run, attempt.number))
            own = {(each.stored_as, each.rank): each for each in of_attempt}
            columns = attempt.columns(0, own.__contains__) if own else {}
            for key, each in own.items():
                yield Series(
                    each.name, each.rank, each.run, each.attempt, each.redone_from, columns[key], each.stored_as
                )

    def points(self, *names: str, rank: int | None = None, with_redone: bool = False) -> list[Point]:
        """Return the points of these names, or of all. Those that were redone are left out, unless asked for."""
        points = []
        for each in self.series(names, rank):
            for step, time, value in zip(each.data.steps, each.data.times, each.data.values, strict=True):
                is_redone = step >= each.redone_from
                if with_redone or not is_redone:
                    place = (each.rank, each.attempt, each.run)
                    points.append(Point(each.name, plain_step(step), value, time, *place, is_redone))
        return points

    @functools.cached_property
    def _runs(self) -> list[RunRecords]:
        """The runs whose attempts led to this task's outcome, oldest first."""
        chain: list[RunRecords] = []
        for records, run in self._records.origins():
            if chain and run["kind"] == "flow" and self._is_run_anew(records, chain):
                break
            chain.append(records)
        return chain[::-1]

    def _is_run_anew(self, origin: RunRecords, later: list[RunRecords]) -> bool:
        """Whether the task succeeded in that run, and a later one did not reuse it."""
        verdicts = origin.verdicts(self.task)
        has_succeeded = bool(verdicts) and not verdicts[-1]["cause"]
        return has_succeeded and any(records.attempts_of(self.task).started for records in later)

    def _attempts(self) -> "list[_Attempt]":
        attempts = []
        for records in self._runs:
            numbers = records.store.folders(f"{records.metric_points_folder}/{self.task}")
            attempts += [_Attempt(records, self.task, number) for number in sorted(map(int, numbers))]
        return attempts


def tasks_with_metrics(records: RunRecords) -> dict[str, bool]:
    """List the tasks of a run that may have metrics, each with whether it has more than resources."""
    found: dict[str, bool] = {}
    for each, _ in records.origins():
        logging = set(each.store.folders(each.latest_metrics_folder))
        for task in each.store.folders(each.metric_points_folder):
            found[task] = found.get(task, False) or task in logging
    own = set(records.task_ids()) if found else set()
    return {task: found[task] for task in sorted(found.keys() & own, key=sort_key)}


def plain_step(step: float) -> int | float | None:
    """Return a stored step as it was given."""
    if math.isnan(step):
        return None
    return int(step) if step.is_integer() else step


def _names_of_superseded(attempts: "list[_Attempt]") -> dict[tuple[int, str], str]:
    """Name the series that a later attempt has begun again, by the index of their attempt and their stored name."""
    if len(attempts) < 2:
        return {}
    names = {}
    for (index, name), last in beginnings.superseded([attempt.logged() for attempt in attempts]).items():
        run = "" if attempts[last].run == attempts[-1].run else f" of run {attempts[last].run}"
        names[index, name] = f"{name} (attempt {attempts[last].number + 1}{run})"
    return names


class _Attempt:
    """The stored points of one attempt."""

    def __init__(self, records: RunRecords, task: str, number: int) -> None:
        self._store = records.store
        self._folder = f"{records.metric_points_folder}/{task}/{number}"
        self._sources = records.metric_sources(task)[number]
        self.run = records.id
        self.number = number

    @functools.cached_property
    def curves(self) -> dict[Key, Curve]:
        data = self._store.get(f"{self._folder}/{OVERVIEW}")
        overview = Overview.decode(data) if data else Overview()
        overview.add(self.columns(overview.points, lambda key: True))
        return overview.curves

    def logged(self) -> dict[str, beginnings.Logged]:
        """Return the place and the curve of each name that has a source, as resources do not."""
        curves = self.curves  # first, since a source is stored before its points
        record = self._sources.read()
        found: dict[str, beginnings.Logged] = {}
        for source in record["sources"] if record else ():  # in order of rank
            curve = curves.get((source["name"], source["rank"]))
            if curve:
                found.setdefault(source["name"], beginnings.Logged(source["place"], curve))
        return found

    def columns(self, start: int, is_wanted: Callable[[Key], bool]) -> Columns:
        """Return the wanted columns of the pieces that hold the points from `start` on."""

        def read(name: str) -> Columns | None:
            data = self._store.get(f"{self._folder}/{name}")
            return {key: column for key, column in decode(data).items() if is_wanted(key)} if data else None

        for _ in range(_TRIES):
            names = self._pieces(start)
            if names is not None:
                pieces = fetching.each(self._store, read, names)
                if None not in pieces:
                    return join(filter(None, pieces))
        raise StoreError(f"The store has lost a piece of {self._folder}.")

    def _pieces(self, start: int) -> list[str] | None:
        """List the fewest pieces that hold the points from `start` on, or return None if there is a gap."""
        matches = filter(None, map(_PIECE.fullmatch, self._store.keys(self._folder)))
        spans = sorted(((int(match[1]), int(match[2])) for match in matches), key=lambda span: (span[0], -span[1]))
        names = []
        for first, end in spans:
            if first > start:
                return None
            if end > start:
                names.append(piece_name(first, end))
                start = end
        return names
