"""Works out a run's state from its records."""

import enum
from collections.abc import Callable

from gangflow.core.records import LeaseHolder
from gangflow.core.task_ids import step_name
from gangflow.store.code_versions import has_newer
from gangflow.store.lease import has_launcher, newest_lease, seems_alive
from gangflow.store.runs import RunRecords

_NEWEST_EVENTS = 10  # that are read, since a live page asks every other second
UNRELATED = ("output", "notice", "debugger")  # the events that say nothing of a wait
HELD = "it has failed, and is held"


class State(str, enum.Enum):
    """A run's state. The last three are those of its end record."""

    RUNNING = "running"
    WAITING = "waiting"  # no task runs, and one waits for a queue, for capacity or for its pods
    LOST = "lost"  # it has not ended, and nothing drives it
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"

    def __str__(self) -> str:
        return self.value

    @property
    def has_ended(self) -> bool:
        return self not in (State.RUNNING, State.WAITING, State.LOST)


def state_and_reason(records: RunRecords, is_ownerless: Callable[[RunRecords], bool]) -> tuple[State, str]:
    """Return a run's state, and what it waits for. `is_ownerless` is asked about a run that was left to the cluster."""
    end = records.end()
    if end:
        return State(end["state"]), ""
    _, holder = newest_lease(records)
    sweep = None if holder else records.sweep()
    if sweep and not sweep.end() and has_launcher(sweep):
        return State.WAITING, f"its turn in {sweep}"
    is_lost = is_ownerless(records) if records.owner.read() else not seems_alive(holder)
    if not is_lost:
        reason = reason_under(records, holder)
        return (State.WAITING, reason) if reason and not records.open_attempts() else (State.RUNNING, "")
    end = records.end()  # it may have ended just now
    return (State(end["state"]) if end else State.LOST), ""


def reason_under(records: RunRecords, holder: LeaseHolder | None) -> str:
    """Return why a task of an unended run has not started, given its newest lease. It is empty if none waits."""
    if holder:
        reason = holder.get("waits_for", "")
        holds = records.holds.read_all() if reason == HELD else {}
        if any(has_newer(records, task, hold["attempt"]) for task, hold in holds.items()):
            return "it restarts with an update once its pods are ready"  # with no leader, the launcher is not told
        return reason
    names = sorted(records.events.names(), reverse=True)
    if not names:
        return "its first pod has not started"
    gone_on = set()  # tasks, and their steps: a pod of Argo's that has not started is known only by its step
    for name in names[:_NEWEST_EVENTS]:
        event = records.events[name].require()
        if event["kind"] == "waiting" and event["task"] not in gone_on:
            return event["text"]
        if event["kind"] not in UNRELATED:
            gone_on |= {event["task"], step_name(event["task"])}
    return ""
