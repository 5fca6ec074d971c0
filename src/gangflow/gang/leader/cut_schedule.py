"""Decides when a cut of a script's folders is due, from the last status of each disk. `cuts.py` takes it."""

import time

from gangflow.gang.durable.tracker import Hold, Status

_QUIET_SECONDS = 0.15
_RESTLESS_SECONDS = 2.0  # folders that are never quiet are cut all the same
_NEW_FILE_SECONDS = 30.0  # a new file that is open for longer is left out, and holds nothing back


class CutSchedule:
    """What so many disks have last reported. Its times are on the leader's clock."""

    def __init__(self, disks: int) -> None:
        self._disks = disks
        self.statuses: dict[int, Status] = {}  # by node

    def seconds_to_wait(self, last_cut: float, pause: float) -> float | None:
        """Return the time until a cut is due, or None if only a new status can make one due."""
        statuses = self.statuses.values()
        if len(statuses) < self._disks or not any(status["has_changes"] for status in statuses):
            return None
        unsafe_since = self.unsafe_since()
        due = last_cut + pause
        if unsafe_since and any(status["has_steady_changes"] for status in statuses):
            due = min(self.saved_at() + _QUIET_SECONDS, max(unsafe_since, last_cut) + _RESTLESS_SECONDS)
        for hold in self.holds():
            if hold["since"] is None:
                return None
            due = max(due, hold["since"] + _NEW_FILE_SECONDS)
        return due - time.time()

    def has_changes(self, node: int) -> bool:
        return node in self.statuses and self.statuses[node]["has_changes"]

    def unsafe_since(self) -> float | None:
        """Return the time of the oldest change that is in no cut."""
        times = [status["unsafe_since"] for status in self.statuses.values() if status["has_changes"]]
        return min(filter(None, times), default=None)

    def saved_at(self) -> float:
        return max(status["changed_at"] for status in self.statuses.values())

    def holds(self) -> list[Hold]:
        """Return the files that hold a cut back, as they are still being written."""
        holds = [status["hold"] for status in self.statuses.values()]
        return [hold for hold in holds if hold and hold["until"] > self.saved_at()]
