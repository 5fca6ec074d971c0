"""`Metaflow` and `Flow`. Each reads the store when it is asked."""

import itertools
from collections.abc import Iterator

from gangflow.client import scope
from gangflow.client.node import Node
from gangflow.client.runs import Run
from gangflow.core.debug import ignoring
from gangflow.exception import MetaflowNamespaceMismatch, MetaflowNotFound, nearest
from gangflow.store import catalog
from gangflow.store.base import is_name
from gangflow.store.runs import RunRecords


class Flow(Node[Run]):
    """`Flow("Name")`: the runs of a flow, a script or a manifest that are in the namespace."""

    _DEPTH = 1

    @property
    def latest_run(self) -> Run | None:
        """The newest run, whether it is running, has failed or has succeeded."""
        return next(iter(self), None)

    @property
    def latest_successful_run(self) -> Run | None:
        return next((run for run in self if run.successful), None)

    def runs(self, *tags: str, max_runs: int | None = None) -> Iterator[Run]:
        """Iterate over the runs that have all of the tags, newest first."""
        if self._namespace:
            tags = (*tags, self._namespace)
        return itertools.islice(self._runs(*tags), max_runs)

    def __iter__(self) -> Iterator[Run]:
        return self.runs()

    def _runs(self, *tags: str) -> Iterator[Run]:
        """Yield the runs that have all of the tags, whatever the namespace is."""
        if not is_name(self.id):
            return
        for records, about in catalog.newest_first(self._store, self.id, tags):
            run = Run._new_child(self, records.id, _records=records, _about=about)
            if all(map(run._is_in, tags)):
                yield run

    def _check(self) -> None:
        if not self.latest_run:
            if not any(self._runs()):
                raise MetaflowNotFound(f"{self!r} does not exist: {self._lacks('')}")
            super()._check()

    def _is_in(self, namespace: str | None) -> bool:
        return any(self._runs(namespace) if namespace else self._runs())

    def _lacks(self, name: str) -> str:
        where = scope.describe(self._store)
        flows = catalog.flow_names(self._store)
        if any(self._runs()):
            return f"{where} has no run {name} of that flow. list({self!r}) gives those that it has."
        hint = nearest(self.id, flows) if flows and self.id not in flows else ""
        return f"{where} has no such flow. To look in another store, call metadata(FOLDER or URL). {hint}".strip()

    def _child(self, name: str) -> Run | None:
        if not is_name(self.id) or not is_name(name):
            return None
        records = RunRecords(self._store, self.id, name)
        about = records.run_record.read()
        if not about:
            return None
        return Run._new_child(self, name, _records=records, _about=about)

    def _created(self) -> float:
        """Return when its oldest stored run began."""
        _, oldest = next(catalog.newest_first(self._store, self.id, reverse=True))
        return oldest["time"]


class Metaflow:
    """The flows that have a run in the namespace."""

    @property
    def flows(self) -> list[Flow]:
        return list(self)

    def __iter__(self) -> Iterator[Flow]:
        for name in catalog.flow_names(scope.store()):
            with ignoring(MetaflowNotFound, MetaflowNamespaceMismatch):
                yield Flow(name)

    def __getitem__(self, name: str) -> Flow:
        return Flow(name)

    def __repr__(self) -> str:
        return "Metaflow()"

    def _ipython_key_completions_(self) -> list[str]:
        return [flow.id for flow in self]
