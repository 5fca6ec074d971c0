"""One page of the list of runs."""

import time
from typing import NamedTuple

from gangflow.core.records import Alert, End, Run
from gangflow.exception import StoreError
from gangflow.runner import waits
from gangflow.runner.api import has_lost_owner, state_of
from gangflow.store import catalog, fetching, lookup, tags
from gangflow.store.base import Store
from gangflow.store.runs import RunRecords

_FRESH_SECONDS = 10.0
STATES = ("running", "waiting", "succeeded", "failed", "stopped", "lost")
_SHOWN = 50
_SEARCHED = 500  # runs, for one page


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


class Filter(NamedTuple):
    """What the listed runs must have. An empty field matches all."""

    flow: str
    state: str
    tag: str  # a whole one
    text: str  # each of its words is part of a run's name, id, user or tags, in any case

    def matches(self, entry: Entry) -> bool:
        system_tags = entry.run["system_tags"]
        if self.state not in ("", entry.state) or self.tag not in ("", *entry.tags, *system_tags):
            return False
        own = " ".join([str(entry.records), entry.run["user"], *entry.tags]).casefold()
        # Every run has system tags with words such as "flow" and "dev", so those count only for KEY:VALUE.
        with_system_tags = " ".join([own, *system_tags]).casefold()
        return all(word in (with_system_tags if ":" in word else own) for word in self.text.casefold().split())


def search(store: Store, owners: Owners, wanted: Filter, skip: int) -> Listing:
    """Return the matching runs after the first `skip` candidates."""

    def read(records: RunRecords) -> Entry | None:
        try:
            return Entry.read(records, owners)
        except StoreError as error:
            problems.append(str(error))
            return None

    if wanted.state in ("running", "waiting", "lost"):
        candidates = lookup.unended(store, wanted.flow)
    else:
        candidates = catalog.candidates(store, wanted.flow, [wanted.tag] if wanted.tag else [])
    # A whole id is found at once, however old its run is.
    candidates.sort(key=lambda records: wanted.text not in (records.id, str(records)))
    found: list[Entry] = []
    problems: list[str] = []
    last = min(skip + _SEARCHED, len(candidates))
    while skip < last and len(found) < _SHOWN:
        batch = candidates[skip : min(skip + max(_SHOWN - len(found), fetching.AT_ONCE), last)]
        found += filter(wanted.matches, filter(None, fetching.each(store, read, batch)))
        skip += len(batch)
    return Listing(found, problems, skip if skip < len(candidates) else None)
