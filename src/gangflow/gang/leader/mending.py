"""What lets a user mend a task in its own pods: the hold after its last failure, and updates of a script's code.

The leader looks for updates in the store itself, so one reaches the gang whoever drives the run, and also if it was
made while the gang waited in a queue.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from gangflow.core import debug
from gangflow.core.aio import Changes
from gangflow.core.causes import Cause
from gangflow.core.gang import TaskSpec
from gangflow.core.records import CodeVersion, Verdict
from gangflow.exception import StoreError
from gangflow.gang import policy
from gangflow.gang.agent.store_access import StoreAccess
from gangflow.gang.leader.channel import Channel
from gangflow.store import code_versions
from gangflow.store.runs import RunRecords

_LOOK_SECONDS = 1.0


class Mending:
    """The hold and the updates of one task, under one leader."""

    def __init__(
        self, task_spec: TaskSpec, records: RunRecords, store: StoreAccess, channel: Channel, changes: Changes
    ) -> None:
        self._task_spec = task_spec
        self._records = records
        self._store = store
        self._channel = channel
        self._changes = changes
        self._is_script = not task_spec["program"]["path"]
        self._update: CodeVersion | None = None  # that is still to be taken
        self._number = 0  # of the newest version that is known
        self.is_held = False

    @property
    def has_update(self) -> bool:
        return self._update is not None

    async def catch_up(self) -> None:
        """Take the updates that were made before this leader came."""
        if self._is_script:
            self._task_spec = await self._store.call(code_versions.newest, self._records, self._task_spec)
            self._number = code_versions.number_of(self._task_spec)

    @contextlib.contextmanager
    def watching(self, stop_attempt: Callable[[Cause], None]) -> Iterator[None]:
        """Look for updates during the block, and have a running attempt stopped for each."""
        looking = asyncio.create_task(self._keep_looking(stop_attempt)) if self._is_script else None
        try:
            yield
        finally:
            if looking:
                looking.cancel()

    def task_spec(self, attempt: int) -> TaskSpec:
        """Return the task with the newest code that is known, for its next attempt."""
        if self._update:
            self._task_spec = code_versions.applied(self._task_spec, self._update, since=attempt)
            self._update = None
        return self._task_spec

    async def hold(self, verdicts: Sequence[Verdict], is_cut_short: Callable[[], object]) -> bool:
        """Keep a task that is over until its hold ends or it has an update. Return whether it had any hold left."""
        seconds = policy.hold_left(verdicts, self._task_spec["policy"], time.time())
        if not seconds or is_cut_short():
            return seconds > 0
        task = self._task_spec["task"]
        until = time.time() + seconds
        debug.log("the task %s is held for %g s", task, seconds)
        with debug.ignoring(StoreError):  # the failure itself matters more
            await self._store.call(self._records.holds[task].overwrite, {"attempt": len(verdicts) - 1, "until": until})
            self._channel.emit({"kind": "held", "task": task, "verdict": verdicts[-1], "until": until})
            self.is_held = True
            await self._changes.until(lambda: self.has_update or is_cut_short(), seconds)
            self.is_held = False
        return True

    async def _keep_looking(self, stop_attempt: Callable[[Cause], None]) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            with debug.ignoring(StoreError):
                found = await self._store.call(self._records.code_versions[self._number + 1].read)
                if found:
                    self._update = found
                    self._number = found["number"]
                    self._channel.notice(f"Update {self._number}, by {found['user']}: {found['changes']}.")
                    stop_attempt({"kind": "updated", "message": f"it was stopped for update {self._number}"})
                    self._changes.notify()
