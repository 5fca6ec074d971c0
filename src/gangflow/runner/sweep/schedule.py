"""Runs a sweep's combinations in order, a few at a time, under the sweep's own `Launch`.

Each combination has a `Launch` of its own in the same event loop, and so a lease, a stop request and an end of its own.
Only the sweep hears signals. It passes each interrupt on, and waits until every combination has cleaned up.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gangflow.core.causes import Cause
from gangflow.core.gang import Gang
from gangflow.core.records import Run
from gangflow.exception import GangflowError
from gangflow.runner.launch import Launch
from gangflow.runner.lifecycle import Afterwards, Failed, OnInterrupt, end_unattended
from gangflow.runner.script.folders import ScriptFolders
from gangflow.runner.script.run import run_script
from gangflow.runner.sweep import members
from gangflow.store import fetching
from gangflow.store.lease import Lease, StillDriven
from gangflow.store.runs import RunRecords


class Planned(NamedTuple):
    """A combination's run, which is ready to start."""

    label: str
    run: Run
    gang: Gang
    is_adopted: bool = False  # an earlier launcher has left it in pods


class Sweep(NamedTuple):
    """The combinations that a sweep has yet to run. A driver gets this in its bundle."""

    planned: list[Planned]
    max_workers: int

    def samples(self) -> list[Gang]:
        """Return a gang with which to check the cluster before any run exists, or none for a local sweep."""
        # With no user, the sweep itself takes none of the warm pods, which are for its combinations.
        return [it.gang._replace(about={**it.gang.about, "user": ""}) for it in self.planned[:1] if not it.run["local"]]


class Turn(NamedTuple):
    """What a combination is given when its turn has come."""

    planned: Planned
    records: RunRecords
    lease: Lease
    worker: int  # no other combination has this number meanwhile
    on_interrupt: OnInterrupt


class Scheduler:
    """The work of a sweep's run."""

    def __init__(self, launch: Launch, sweep: Sweep, run_one: Callable[[Turn], Awaitable[None]]) -> None:
        """`run_one` sees a combination to its end. If it raises `GangflowError`, only that one has failed."""
        self._launch = launch
        self._store = launch.records.store
        self._sweep = sweep
        self._run_one = run_one
        self._waiting = sorted(sweep.planned, key=lambda planned: not planned.is_adopted)
        self._interrupts: dict[int, Callable[[], None]] = {}  # by worker
        self._is_stopping = False

    async def run(self) -> None:
        """Run the combinations. Raises `Failed` if any has failed, and is cancelled if any was stopped."""
        adopted = sum(planned.is_adopted for planned in self._waiting)
        await self._outlasting_interrupts(asyncio.to_thread(self._register))
        count = min(max(self._sweep.max_workers, adopted), len(self._waiting))
        workers = [asyncio.create_task(self._work(number)) for number in range(count)]
        try:
            await self._outlasting_interrupts(asyncio.gather(*workers))
        except Exception:  # a fault of the sweep's own, which must leave no gang behind
            self._interrupt()
            await self._outlasting_interrupts(asyncio.gather(*workers, return_exceptions=True))
            raise
        await self._outlasting_interrupts(asyncio.to_thread(self._end_the_waiting))
        if self._is_stopping:
            raise asyncio.CancelledError
        self._conclude(await asyncio.to_thread(self._states))

    def _register(self) -> None:
        """Record every run, so that those which wait are listed too, and `gangflow gc` leaves their files alone."""
        fetching.each(self._store, lambda planned: self._records(planned).register(planned.run), self._waiting)

    async def _outlasting_interrupts(self, work: Awaitable[object]) -> None:
        future = asyncio.ensure_future(work)
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError:
                self._interrupt()
        future.result()

    def _interrupt(self) -> None:
        self._is_stopping = True
        for interrupt in list(self._interrupts.values()):
            interrupt()

    async def _work(self, number: int) -> None:
        while self._waiting and (not self._is_stopping or self._waiting[0].is_adopted):
            await self._take_turn(self._waiting.pop(0), number)
            if number >= self._sweep.max_workers:
                return  # it was only there for an adopted gang

    async def _take_turn(self, planned: Planned, worker: int) -> None:
        records = self._records(planned)

        def on_interrupt(interrupt: Callable[[], None]) -> None:
            self._interrupts[worker] = interrupt
            if self._is_stopping:
                interrupt()

        try:
            lease = await asyncio.to_thread(_lease_unless_ended, records)
            if lease:
                await self._run_one(Turn(planned, records, lease, worker, on_interrupt))
        except GangflowError as error:
            self._launch.emit({"kind": "notice", "task": planned.label, "text": str(error)})
            # One that has begun elsewhere, or earlier, may still be at work.
            if not isinstance(error, StillDriven) and not records.sites.names():
                report = Failed.outside_tasks(records.flow, str(error)).report
                records.finish({"state": "failed", "time": time.time(), "report": report})
        finally:
            self._interrupts.pop(worker, None)
        end = await asyncio.to_thread(records.end)
        self._launch.emit(members.ended_event(planned.label, records, end))

    def _end_the_waiting(self) -> None:
        def end(records: RunRecords) -> None:
            if not records.leases.names():
                end_unattended(records)

        fetching.each(self._store, end, map(self._records, self._waiting))

    def _states(self) -> list[str]:
        ends = fetching.each(self._store, lambda member: member.records.end(), members.of(self._launch.records))
        return [end["state"] if end else "failed" for end in ends]

    def _conclude(self, states: list[str]) -> None:
        if "failed" in states:
            message = f"{states.count('failed')} of {len(states)} combinations failed"
            cause: Cause = {"kind": "combination", "message": message}
            raise Failed.for_cause(self._launch.records.flow, cause, is_script=True)
        if "stopped" in states:
            raise asyncio.CancelledError

    def _records(self, planned: Planned) -> RunRecords:
        return RunRecords(self._store, planned.run["flow"], planned.run["id"])


async def run_combination(
    launch: Launch,
    gang: Gang,
    turn: Turn,
    folders: ScriptFolders | None = None,
    afterwards: Afterwards | None = None,
    check: Callable[[], None] | None = None,
) -> None:
    """See a combination's run to its end, with its own `launch`. If `check` raises after a success, it has failed."""

    async def work() -> None:
        try:
            await run_script(launch, gang, folders)
            if check:
                await asyncio.to_thread(check)
        except GangflowError as error:
            raise Failed.outside_tasks(turn.records.flow, str(error)) from None

    await launch.run([] if turn.planned.run["local"] else [gang], (), work, afterwards, on_interrupt=turn.on_interrupt)


def _lease_unless_ended(records: RunRecords) -> Lease | None:
    """Take a combination's lease. It may have been stopped while it waited, or have ended under an earlier driver."""
    if records.end():
        return None
    lease = Lease.take(records)
    return None if records.end() else lease
