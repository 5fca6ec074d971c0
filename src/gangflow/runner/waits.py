"""What a run waits for, as another process can read it: from its lease, or with no launcher from its stored events."""

from gangflow.core.events import Emit, Event
from gangflow.core.records import LeaseHolder
from gangflow.core.task_ids import step_name
from gangflow.store.lease import newest_lease
from gangflow.store.runs import RunRecords

_NEWEST_EVENTS = 10  # that are read, since a live page asks every other second
_UNRELATED = ("output", "notice", "debugger")


class Waits:
    """Passes a run's events on, and keeps the latest reason for a wait. A task that still waits says so again."""

    def __init__(self, emit: Emit) -> None:
        self.reason = ""
        self._emit = emit

    def emit(self, event: Event) -> None:
        if event["kind"] == "waiting":
            self.reason = event["text"]
        elif event["kind"] == "held":
            self.reason = "it has failed, and is held"
        elif event["kind"] not in _UNRELATED:
            self.reason = ""
        self._emit(event)


def reason_of(records: RunRecords) -> str:
    """Return why a task of an unended run has not started. It is empty if none waits."""
    _, holder = newest_lease(records)
    return reason_under(records, holder)


def reason_under(records: RunRecords, holder: LeaseHolder | None) -> str:
    """Return the same, for a caller that has read the run's newest lease."""
    if holder:
        return holder.get("waits_for", "")
    names = sorted(records.events.names(), reverse=True)
    if not names:
        return "its first pod has not started"
    gone_on = set()  # tasks, and their steps: a pod of Argo's that has not started is known only by its step
    for name in names[:_NEWEST_EVENTS]:
        event = records.events[name].require()
        if event["kind"] == "waiting" and event["task"] not in gone_on:
            return event["text"]
        if event["kind"] not in _UNRELATED:
            gone_on |= {event["task"], step_name(event["task"])}
    return ""
