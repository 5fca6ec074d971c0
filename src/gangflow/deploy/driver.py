"""A driver pod: the launcher of `run --detach`, and of each run of `gangflow deploy`.

Its Job replaces it until the run has ended. Each pod takes the run's lease, and adopts the last one's gangs.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from gangflow.core import debug
from gangflow.core.aio import Background
from gangflow.core.gang import Gang, StoreAddress
from gangflow.core.records import End, Run
from gangflow.deploy import bundle as bundles
from gangflow.deploy import start_deadline
from gangflow.deploy.boot import FAILED, REPLACE_ME, PodStart
from gangflow.deploy.bundle import Bundle
from gangflow.deploy.render import JOB_VARIABLE
from gangflow.exception import GangflowError, StoreError
from gangflow.gang.backends.local.spawner import AgentSpawner
from gangflow.kube.api import ApiError
from gangflow.kube.objects import Object, moment_of
from gangflow.runner.event_log import EventLog
from gangflow.runner.gangs import Gangs
from gangflow.runner.launch import Launch
from gangflow.runner.lifecycle import Failed, abandon, run_loop
from gangflow.runner.owner import Owner
from gangflow.runner.owner_pods import end_of_driver
from gangflow.runner.script.run import run_script
from gangflow.runner.sweep.schedule import Scheduler, Sweep, Turn, run_combination
from gangflow.runner.tasks import run_flow
from gangflow.store.lease import Lease, StillDriven
from gangflow.store.location import open_store
from gangflow.store.runs import RunRecords


def main(start: PodStart) -> int:
    """Drive the Job's run to its end, and return the pod's exit code."""
    store = open_store(start.address)
    bundle = start.load(store)
    if bundle.indexes:
        bundle.indexes.apply()
    owner = Owner("Job", os.environ[JOB_VARIABLE], os.environ["METAFLOW_KUBERNETES_POD_NAMESPACE"], bundle.context)
    job = asyncio.run(owner.get())
    if not job:
        debug.log("There is nothing to drive, since %s is gone", owner)
        return FAILED
    run = bundle.run if bundle.run["id"] else _scheduled(bundle.run, job)
    records = RunRecords(store, run["flow"], run["id"])
    bundles.begin(records, start.key, run, owner.as_record())
    try:
        asyncio.run(start_deadline.lift(job, bundle.context))
    except ApiError as error:  # the deadline would otherwise end the run midway
        records.finish(end_of_driver(records, f"{error}. Apply `gangflow driver-role` again."))
    while True:
        end = records.end()
        if end:
            return 0 if end["state"] == "succeeded" else FAILED
        # The pod that this one replaces may still hold the lease.
        with debug.ignoring(StillDriven), contextlib.closing(AgentSpawner()) as spawner:
            driver = Driver(records, bundle, start.address, job, spawner, Lease.take(records))
            run_loop(driver.drive())


def _scheduled(template: Run, job: Object) -> Run:
    """Return the run of a CronJob's Job. Its id follows from the Job alone, so every pod of it comes to the same."""
    created = moment_of(job["metadata"]["creationTimestamp"])
    digits = int(job["metadata"]["uid"][:8], 16) % 10**6
    return {**template, "id": f"{created:.0f}{digits:06d}", "time": created}


class Driver:
    """One pod's turn at a run. It launches the bundle's work, and puts into the run's report what a terminal shows."""

    def __init__(
        self,
        records: RunRecords,
        bundle: Bundle,
        address: StoreAddress,
        job: Object,
        spawner: AgentSpawner,
        lease: Lease,
    ) -> None:
        run = records.run()
        self._records = records
        self._bundle = bundle
        self._lease = lease
        self._held: set[Lease] = set()  # those of a sweep's running combinations
        self._events = EventLog(records)
        self._launch = Launch(records, run, spawner, bundle.settings, self._events.emit, lease, owner=job)
        self._job = job
        self._work = bundle.gangs(run, address) if isinstance(bundle.work, Gangs) else bundle.work

    async def drive(self) -> None:
        """Do the work, and record the run's end. Raises `Abandoned` if that is left to the next pod."""
        background = Background()

        def on_sigterm(stop: Callable[[], None]) -> None:
            background.start(self._stop_or_abandon(stop))

        try:
            samples = [self._work] if isinstance(self._work, Gang) else self._work.samples()
            await self._launch.run(samples, (), self._perform, self._afterwards, on_sigterm)
        except GangflowError as error:
            if self._launch.is_taken_over:
                raise  # these checks have passed before, so they may pass for the next pod
            report = Failed.outside_tasks("driver", str(error)).report
            self._report(self._records.finish({"state": "failed", "time": time.time(), "report": report}))

    async def _perform(self) -> None:
        try:
            if isinstance(self._work, Gang):
                await run_script(self._launch, self._work)
            elif isinstance(self._work, Sweep):
                await Scheduler(self._launch, self._work, self._run_combination).run()
            else:
                await run_flow(self._launch, self._work, self._bundle.max_workers)
        except GangflowError as error:
            raise Failed.outside_tasks("driver", str(error)) from None

    async def _run_combination(self, turn: Turn) -> None:
        """Drive one of a sweep's runs, which has the same owner and events of its own."""
        records = turn.records
        records.owner.claim(self._records.owner.require())
        events = EventLog(records, turn.planned.label)
        settings = self._bundle.settings
        launch = Launch(records, turn.planned.run, None, settings, events.emit, turn.lease, owner=self._job)
        self._held.add(turn.lease)
        await run_combination(launch, turn.planned.gang, turn, afterwards=lambda end: asyncio.to_thread(events.flush))
        self._held.remove(turn.lease)

    async def _afterwards(self, end: End) -> None:
        if self._bundle.hooks and isinstance(self._work, Gangs):
            await self._bundle.hooks.call(self._work, end["state"], self._launch.run_gang, self._events.emit)
        await asyncio.to_thread(self._report, end)

    def _report(self, end: End) -> None:
        """Tell Slack of the end, and store the last events."""
        if self._bundle.slack:
            self._bundle.slack.tell(self._records, end, self._events.emit)
        self._events.flush()

    async def _stop_or_abandon(self, stop: Callable[[], None]) -> None:
        """Stop the run if its Job is ending. A pod that is only being taken away leaves its gangs to the next."""
        if await Owner.of(self._records).is_ending():
            debug.log("SIGTERM: the Job is ending, so the run stops")
            stop()
        else:
            debug.log("SIGTERM: the Job goes on, so the run is left to its next pod")
            with debug.ignoring(StoreError):
                for lease in self._held:  # or the next pod would wait for each to expire
                    lease.release()
            abandon(self._lease, REPLACE_ME)
