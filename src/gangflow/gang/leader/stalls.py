"""Decides when an attempt is given up for standing still: at its stall timeout, or in a certain deadlock."""

import asyncio
from typing import TYPE_CHECKING, NamedTuple

from gangflow.core.aio import first_of, now
from gangflow.core.causes import Cause
from gangflow.core.debug import ignoring
from gangflow.core.gang import TaskSpec, is_watched_for_hangs
from gangflow.gang import protocol
from gangflow.gang.connection import BEAT_SECONDS
from gangflow.gang.leader.alerts import Alerts
from gangflow.gang.leader.progress import AttemptProgress
from gangflow.gang.leader.ranks import Ranks
from gangflow.gang.leader.timing import Timer

if TYPE_CHECKING:
    from gangflow.gang.hangs.watcher import Watcher

_LOOK_SECONDS = 0.1


class Stall(NamedTuple):
    """Why an attempt is given up. Its cause has a rank if the one to blame is known."""

    cause: Cause
    since: float  # its last progress


class Stalls:
    """Follows one attempt's progress."""

    def __init__(self, task_spec: TaskSpec, ranks: Ranks, timer: Timer, alerts: Alerts) -> None:
        self._task_spec = task_spec
        self._ranks = ranks
        self._timer = timer
        self._alerts = alerts
        self._watcher: Watcher | None = None
        self.progress = AttemptProgress(is_script=not task_spec["program"]["path"])

    def on_heartbeat(self, rank: int, before: protocol.MemberStatus, status: protocol.MemberStatus) -> None:
        self.progress.hear(rank, before, status)
        if self._watcher:
            self._watcher.on_heartbeat(rank, status)

    def on_sample(self, rank: int, sample: protocol.Sample) -> None:
        if self._watcher:
            self._watcher.on_sample(rank, sample)

    async def until_stalled(self) -> Stall:
        """Watch the ranks from the barrier on, and return if they are to be stopped."""
        self.progress.excuse()
        return await first_of(self._until_overdue(), self._until_deadlocked())

    async def look_at_survivors(self) -> None:
        """See what the other ranks do after a collective has failed, before they are stopped."""
        if self._watcher:
            await self._watcher.look_at_survivors()

    def at_fault(self) -> tuple[int, str] | None:
        """Return the rank that has made a collective fail, and how, if that is known. Ask once all have ended."""
        finding = self._watcher.explain_failure() if self._watcher else None
        return (finding.ranks[0], finding.text) if finding else None

    async def _until_overdue(self) -> Stall:
        limit = self._task_spec["policy"]["stall_timeout"]
        if not limit:
            return await asyncio.Future()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if self._ranks.all_returned() or self._ranks.any_paused():
                self.progress.excuse()
            if now() - self._last_progress() > limit + BEAT_SECONDS:
                finding = await self._watcher.explain_stall() if self._watcher else None
                if now() - self._last_progress() > limit + BEAT_SECONDS:  # who waits may have changed
                    break
        missing = "no collective, step or checkpoint" if self.progress.is_training else "no output or checkpoint"
        cause: Cause = {"kind": "stalled", "message": f"{missing} for {limit:g} s"}
        if finding:
            cause["message"] += f"; {finding.text}"
            if finding.ranks:
                cause["rank"] = finding.ranks[0]
        return Stall(cause, self._last_progress())

    async def _until_deadlocked(self) -> Stall:
        if not is_watched_for_hangs(self._task_spec):
            return await asyncio.Future()
        await asyncio.sleep(BEAT_SECONDS)
        from gangflow.gang.hangs.watcher import Watcher  # which only a gang that lasts needs

        self._watcher = Watcher(self._task_spec["policy"], self._ranks, self.progress, self._alerts)
        with ignoring(Exception):  # what a private call of PyTorch's returns must not end the training
            finding = await self._watcher.run()
            cause: Cause = {"kind": "deadlock", "message": finding.text, "rank": finding.ranks[0]}
            return Stall(cause, self.progress.collectives.last)
        return await asyncio.Future()

    def _last_progress(self) -> float:
        return max(self.progress.last(), self._timer.saved)
