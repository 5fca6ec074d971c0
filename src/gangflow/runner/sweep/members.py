"""Reads the runs of a sweep's combinations from the store."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gangflow.core.events import Event
from gangflow.core.records import End
from gangflow.core.task_ids import label_of
from gangflow.store import fetching
from gangflow.store.runs import RunRecords

Key = frozenset[tuple[str, str]]  # a combination, whatever the order of its names


class Member(NamedTuple):
    """A combination, and its run."""

    values: dict[str, str]
    records: RunRecords
    folder: str  # the name of its share of an output folder

    @property
    def label(self) -> str:
        return label_of(self.values)


def key_of(values: Mapping[str, str]) -> Key:
    return frozenset(values.items())


def of(sweep: RunRecords) -> list[Member]:
    """Return a sweep's combinations in their order. A run may be missing: not yet recorded, or deleted."""
    record = sweep.combinations.read()
    listed = record["combinations"] if record else []
    return [Member(it["values"], RunRecords(sweep.store, *it["run"].split("/")), it["folder"]) for it in listed]


def latest(sweep: RunRecords) -> Iterator[tuple[RunRecords, dict[Key, RunRecords]]]:
    """Yield a sweep and those that it has resumed, each with the combinations whose newest run it has."""
    known: set[Key] = set()
    for records, _ in sweep.origins():
        unknown = [member for member in of(records) if key_of(member.values) not in known]
        exist = fetching.each(sweep.store, lambda member: member.records.run_record.exists(), unknown)
        found = {key_of(it.values): it.records for it, exists in zip(unknown, exist, strict=True) if exists}
        known.update(found)
        yield records, found


def ended_event(label: str, records: RunRecords, end: End | None) -> Event:
    """Return the event that tells how a combination has ended. With no `end`, the sweep has had to leave it."""
    how = {"succeeded": "succeeded", "failed": "failed", "stopped": "was stopped"}[end["state"]] if end else "is left"
    return {"kind": "ended", "task": label, "text": f"Run {records} {how}."}
