"""Start, resume, stop and status of a run, whatever it runs.

A run is started from a `Workload`, which is one of:

    flow.FlowRun(flow, options)               or, to resume, FlowRun.resuming(...)
    script.run.ScriptRun(script, ...)         which resumes if the script says so
    sweep.run.SweepRun(script, ...)           the same, for each combination of some values
    manifests.run.workload.ManifestRun(...)   which lies above this folder
    trial.TrialRun(...)                       the gang of `gangflow doctor`

Nothing in this folder knows of the command line or the terminal. A run reports to a `Listener`, and a user's mistake
raises `GangflowError`. Nothing here ends the process either: see `lifecycle.Abandoned`.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from gangflow.core import debug
from gangflow.core.events import Emit, Event, Watch
from gangflow.core.metrics import Progress
from gangflow.core.records import Alert, End, Hold, Run
from gangflow.core.settings import Settings
from gangflow.core.task_ids import script_name
from gangflow.exception import StoreError
from gangflow.runner import holds, launch, lifecycle
from gangflow.store import catalog, fetching, lookup, metrics, states, tags
from gangflow.store.base import Store
from gangflow.store.lease import Lease, StillDriven
from gangflow.store.runs import RunRecords
from gangflow.store.states import State as State


class Listener:
    """Is told what a run does. Each method does nothing until a subclass overrides it."""

    def emit(self, event: Event) -> None:
        """Take one of the run's events."""

    @contextlib.contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Follow an upload of `total` bytes. Any thread may call the yielded function with the bytes just sent."""
        yield lambda amount: None

    def prepared(self, records: RunRecords, run: Run, max_workers: int | None = None) -> Watch | None:
        """Learn which run the next events belong to. Return a function to be told what its ranks are doing."""
        return None

    def started(self, records: RunRecords) -> None:
        """Learn that the run is in the store, and that its work begins."""


class Workload(Protocol):
    """A flow, a script or a manifest that is about to run."""

    run: Run

    @property
    def records(self) -> RunRecords:
        """The run's place in the store, once it is prepared."""

    def prepare(self, listener: Listener, resources: contextlib.ExitStack) -> None:
        """Store what the run needs. No event loop exists yet. `resources` is closed after the run."""

    async def launch(self, listener: Listener) -> End:
        """Record the run, and see it to its end through `lifecycle.supervise`."""


def start(workload: Workload, listener: Listener) -> End:
    """Run a workload to its end, with this process as its launcher.

    Call it from the main thread, since it handles signals. Raises `Abandoned` if the run goes on without this process.
    """
    with contextlib.ExitStack() as resources:
        debug.log("Preparing a run of the %s %s", workload.run["kind"], workload.run["flow"])
        workload.prepare(listener, resources)
        return lifecycle.run_loop(workload.launch(listener))


class Origin:
    """The run that is being resumed, by a flow or a script. Making one raises if a driver or a Workflow drives it.

    A run that has never ended may be taken over under its own id, so that its gangs are adopted. Otherwise a new run
    goes on from it, and reuses its finished tasks and its checkpoints.
    """

    def __init__(self, records: RunRecords) -> None:
        self.records = records
        self.run: Run = records.run()
        self.has_ended = records.end() is not None
        self.has_owner = bool(records.owner.read())
        if self.has_owner and not self.has_ended:
            from gangflow.runner.owner import refuse_if_driven  # loads the Kubernetes client

            refuse_if_driven(records)

    def can_be_taken_over(self) -> bool:
        """Whether a launcher could go on with it, given the same program and options."""
        return not self.has_ended and not self.has_owner and not self.records.stop_request.read()

    def take_over(self) -> Lease:
        """Take its lease. Raises if its launcher is alive."""
        debug.log("Taking over run %s", self.records)
        return Lease.take(self.records)

    def end(self, settings: Settings, emit: Emit) -> None:
        """End it and remove its pods, so that a new run can go on from it. Raises if its launcher is alive."""
        debug.log("Going on from run %s in a new run", self.records)
        if not self.records.end():
            Lease.take(self.records)
            launch.wind_up(self.records, settings, emit)


class Status(NamedTuple):
    """A run, with its state and the tasks that it is running."""

    records: RunRecords
    run: Run
    state: State
    tasks: list[str]
    waits_for: str  # if its state is WAITING
    holds: dict[str, Hold]  # by task
    alerts: list[tuple[str, Alert]]  # each with its task
    progress: dict[str, Progress]  # of training, by running task


def has_lost_owner(records: RunRecords) -> bool:
    """Ask the cluster whether the run's Job or Workflow is gone or over. False if it cannot be asked.

    If it has failed with no pod to say so, this records the run's end, with the cluster's reason.
    """
    from gangflow.runner import owner_pods  # loads the Kubernetes client
    from gangflow.runner.owner import Owner

    if not Owner.of(records).is_gone():
        return False
    asyncio.run(owner_pods.record_end(records))
    return True


def owner_waits(records: RunRecords) -> list[str]:
    """Ask the cluster what keeps the pods of the run's Job or Workflow from starting, if it has one."""
    if not records.owner.read():
        return []
    from gangflow.runner import owner_pods  # loads the Kubernetes client

    return asyncio.run(owner_pods.waits(records))


def state_of(records: RunRecords, is_ownerless: Callable[[RunRecords], bool] = has_lost_owner) -> State:
    """Work out a run's state. `is_ownerless` is asked about an unended run that was left to the cluster."""
    state, _ = state_and_reason(records, is_ownerless)
    return state


def state_and_reason(
    records: RunRecords, is_ownerless: Callable[[RunRecords], bool] = has_lost_owner
) -> tuple[State, str]:
    """Return a run's state, and what it waits for if that is WAITING."""
    return states.state_and_reason(records, is_ownerless)


def status(records: RunRecords) -> Status | None:
    """Return a run's status, or None for a run that `gangflow gc` has hidden."""
    run = records.run()
    if not run:
        return None
    state, reason = state_and_reason(records)
    tasks = [] if state.has_ended else list(records.open_attempts())
    latest = metrics.of_running_tasks(records) if tasks else {}
    progress = {task: each["progress"] for task, each in latest.items()}
    alerts = records.present_alerts() if tasks else []
    is_driven = state in (State.RUNNING, State.WAITING)
    return Status(records, run, state, tasks, reason, holds.of_run(records) if is_driven else {}, alerts, progress)


class Filter(NamedTuple):
    """Which runs to list. A run must have all of the tags, and one of each of the rest that are given."""

    names: Sequence[str] = ()  # or a shell's patterns
    tags: Sequence[str] = ()
    users: Sequence[str] = ()

    def takes_name(self, name: str) -> bool:
        return not self.names or any(fnmatchcase(name, it) or name == script_name(it) for it in self.names)

    def takes(self, records: RunRecords) -> bool:
        if not self.tags and not self.users:
            return True
        run = records.run()
        if not run or (self.users and run["user"] not in self.users):
            return False
        return not self.tags or {*run["system_tags"], *tags.read(records, run)}.issuperset(self.tags)


def statuses(store: Store, with_ended: bool, warn: Callable[[str], None], only: Filter | None = None) -> list[Status]:
    """Return the status of each run, newest first. One that cannot be read is left out, with a warning."""
    only = only or Filter()

    def read(records: RunRecords) -> Status | None:
        try:
            return status(records) if only.takes(records) else None
        except StoreError as error:
            warn(f"Run {records} cannot be read: {error}")
            return None

    listed = catalog.candidates(store, tags=only.tags) if with_ended else lookup.unended(store, add_hints=True)
    listed = [records for records in listed if only.takes_name(records.flow)]
    found = [each for each in fetching.each(store, read, listed) if each]
    return [each for each in found if with_ended or not each.state.has_ended]


class StopResult(NamedTuple):
    """What `stop` found and did."""

    was_stopped: bool  # false if the run had ended, or ended by itself meanwhile
    state: State
    tasks: list[str]  # those that were running


def stop(
    records: RunRecords, settings: Settings, emit: Emit, remove_pods: Callable[[RunRecords], None] | None = None
) -> StopResult:
    """Stop a run from any process, and remove its pods. A launcher that is alive does the work, and is waited for.

    `remove_pods` is for a workload whose pods are not gangs, which is a manifest.
    """
    had_ended = records.end() is not None
    tasks = [] if had_ended else list(records.open_attempts())
    was_held = not had_ended and bool(holds.of_run(records))
    records.stop_request.claim({"time": time.time()})
    _wait_for_launcher(records)
    if remove_pods:
        remove_pods(records)
    else:
        _end_owner(records)
        asyncio.run(launch.clear(records, settings, emit))
    lifecycle.end_unattended(records)
    if records.combinations.exists():
        _stop_combinations(records, settings, emit)
    state = state_of(records)
    return StopResult(was_held or (not had_ended and state is State.STOPPED), state, tasks)


def _stop_combinations(sweep: RunRecords, settings: Settings, emit: Emit) -> None:
    """Stop the runs that a sweep's launcher has left, unless a later sweep has adopted them."""
    from gangflow.runner.sweep import members  # which only a sweep pays for

    def stop_if_left(member: members.Member) -> None:
        records = member.records
        if records.run_record.exists() and not records.end():
            with debug.ignoring(StillDriven):
                Lease.take(records)
                launch.wind_up(records, settings, emit)

    fetching.in_threads(stop_if_left, members.of(sweep), fetching.AT_ONCE)


def _wait_for_launcher(records: RunRecords) -> None:
    """Wait until the run has ended, or its lease is ours."""
    while not records.end():
        with debug.ignoring(StillDriven):
            Lease.take(records)
            debug.log("Run %s has no launcher, so this process ends it", records)
            return


def _end_owner(records: RunRecords) -> None:
    if not records.owner.read() or records.end() or records.sweep():  # whose driver has other runs too
        return
    from gangflow.runner.owner import Owner  # loads the Kubernetes client

    lifecycle.end_unattended(records)  # first, or a driver would take the loss of its gangs for a failure
    asyncio.run(Owner.of(records).end())
