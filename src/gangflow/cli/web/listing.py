"""One page of the list of runs."""

import time
from typing import NamedTuple

from gangflow.core.records import Alert, End, Run
from gangflow.exception import StoreError
from gangflow.runner import waits
from gangflow.runner.api import has_lost_owner, state_of
from gangflow.store import fetching, lookup, runs, tags
from gangflow.store.base import Store
from gangflow.store.runs import RunRecords

_FRESH_SECONDS = 10.0
STATES = ("running", "waiting", "succeeded", "failed", "stopped", "lost")
_SHOWN = 50
_SEARCHED = 500


class Owners:
    """Remembers what the cluster has said of each detached run's owner, since a live page asks every other second."""

    def __init__(self) -> None:
        self._answers: dict[str, tuple[float, bool]] = {}

    def is_lost(self, records: RunRecords) -> bool:
        expiry, is_lost = self._answers.get(str(records), (0.0, False))
        if time.monotonic() >= expiry:
            is_lost = has_lost_owner(records)
            self._answers[str(records)] = time.monotonic() + _FRESH_SECONDS, is_lost
        return is_lost


# runs, for one page


class Entry(NamedTuple):
    """One run, with its state and tags."""

    records: RunRecords
    state: str
    run: Run
    end: End | None
    tags: list[str]

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "waiting")

    @property
    def waits_for(self) -> str:
        return waits.reason_of(self.records) if self.state == "waiting" else ""

    @property
    def alerts(self) -> list[tuple[str, Alert]]:
        return self.records.present_alerts() if self.state in ("running", "lost") else []

    @classmethod
    def read(cls, records: RunRecords, owners: Owners) -> "Entry | None":
        run = records.run()
        if not run:
            return None
        end = records.end()
        state = end["state"] if end else state_of(records, owners.is_lost).value
        return cls(records, state, run, end, tags.read(records, run))


class Listing(NamedTuple):
    """The runs on one page."""

    entries: list[Entry]
    problems: list[str]  # of runs that cannot be read, which must not hide the others
    older: int | None  # how many runs to skip for the next page


def search(store: Store, owners: Owners, flow: str, tag: str, state: str, skip: int) -> Listing:
    """Return the matching runs after the first `skip` candidates. An empty filter matches all."""

    def read(records: RunRecords) -> Entry | None:
        try:
            return Entry.read(records, owners)
        except StoreError as error:
            problems.append(str(error))
            return None

    def matches(entry: Entry) -> bool:
        return state in ("", entry.state) and tag in ("", *entry.tags, *entry.run["system_tags"])

    if state in ("running", "waiting", "lost"):
        candidates = lookup.unended(store, flow)
    else:
        candidates = runs.candidates(store, flow, [tag] if tag else [])
    found: list[Entry] = []
    problems: list[str] = []
    last = min(skip + _SEARCHED, len(candidates))
    while skip < last and len(found) < _SHOWN:
        batch = candidates[skip : min(skip + max(_SHOWN - len(found), fetching.AT_ONCE), last)]
        found += filter(matches, filter(None, fetching.each(store, read, batch)))
        skip += len(batch)
    return Listing(found, problems, skip if skip < len(candidates) else None)
