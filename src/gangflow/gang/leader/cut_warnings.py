"""Tells the user when a script's files are not safe in the store, and when they are again. `cuts.py` stores them."""

import asyncio
import time
from collections.abc import Callable

from gangflow.exception import StoreError
from gangflow.gang.durable import notices
from gangflow.gang.leader.cut_schedule import CutSchedule
from gangflow.gang.leader.disks import DiskClient

_BEHIND_SECONDS = 10.0


class CutWarnings:
    """The warnings of one attempt."""

    def __init__(self, schedule: CutSchedule, disks: DiskClient, say: Callable[[str], None]) -> None:
        self._schedule = schedule
        self._disks = disks
        self._say = say
        self.trouble: str | None = None  # why the last cut failed
        self.has_failed = False  # the store has, and has not worked since
        self.where_the_copy_is = ""  # a sentence, if the files outlast the run on the user's machine

    async def watch_delay(self) -> None:
        """Say so when a change has waited long for a cut, and again whenever the wait has doubled."""
        limit = _BEHIND_SECONDS
        while True:
            await asyncio.sleep(1)
            since = self._schedule.unsafe_since()
            if since and time.time() - since > limit and not self.has_failed:
                holds = self._schedule.holds()
                why = f"{holds[0]['name']} is still being written" if holds else self.trouble
                self._say(notices.behind(time.time() - since, why, self.where_the_copy_is))
                self._mark_at_risk()
                limit = 2 * (time.time() - since)

    def fail(self, error: StoreError) -> None:
        if not self.has_failed:
            self._say(notices.failing(error, self.where_the_copy_is))
        self.has_failed = True
        self._mark_at_risk()

    def recover(self) -> None:
        if self.has_failed:
            self._say(notices.recovered())
        self.has_failed = False

    def _mark_at_risk(self) -> None:
        self._disks.send(0, "", {"call": "at_risk"})
