"""What a run waits for, as another process can read it: from its lease, or with no launcher from its stored events."""

from gangflow.core.events import Emit, Event
from gangflow.store.lease import newest_lease
from gangflow.store.runs import RunRecords
from gangflow.store.states import HELD, UNRELATED, reason_under


class Waits:
    """Passes a run's events on, and keeps the latest reason for a wait. A task that still waits says so again."""

    def __init__(self, emit: Emit) -> None:
        self.reason = ""
        self._emit = emit

    def emit(self, event: Event) -> None:
        if event["kind"] == "waiting":
            self.reason = event["text"]
        elif event["kind"] == "held":
            self.reason = HELD
        elif event["kind"] not in UNRELATED:
            self.reason = ""
        self._emit(event)


def reason_of(records: RunRecords) -> str:
    """Return why a task of an unended run has not started. It is empty if none waits."""
    _, holder = newest_lease(records)
    return reason_under(records, holder)
