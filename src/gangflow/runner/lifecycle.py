"""A launcher's life, whatever it runs: hold the run's lease, obey a stop, and write the end record.

A launcher ends in one of two ways.

* **The run ends**, because its work succeeds, fails or is interrupted (Ctrl-C, SIGTERM, `gangflow stop`). The launcher
  then stops everything, removes the pods and writes the end record, in that order.
* **The launcher abandons the run**, because its terminal has closed or another launcher has taken the lease. It then
  stops nothing on the cluster and writes no end record, exactly as if it had been killed. A closed laptop must not end
  a day of training.

A run has one launcher at a time, by its lease, which is renewed until the end record is about to be written.
"""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from gangflow.core import debug
from gangflow.core.aio import Background, cancel
from gangflow.core.causes import Cause, advice_for
from gangflow.core.debug import ignoring
from gangflow.core.gang import TaskSpec
from gangflow.core.records import End, Report, Run, RunKind, Verdict
from gangflow.core.settings import Settings
from gangflow.exception import StoreError
from gangflow.runner.waits import Waits
from gangflow.store.lease import RENEWAL_SECONDS, Lease
from gangflow.store.runs import RunRecords, new_run_id

T = TypeVar("T")
STOPPING = "Stopping. Press Ctrl-C again not to wait out the grace period."
_abandoned_tasks: set["asyncio.Task[Any]"] = set()  # kept, since collecting one would run its `finally` blocks
Afterwards = Callable[[End], Coroutine[Any, Any, None]]  # what is done once a run's outcome is known
OnInterrupt = Callable[[Callable[[], None]], None]  # is given the function that interrupts a run


class Abandoned(SystemExit):
    """The run goes on without this launcher, whose process should now exit with `status`.

    It is a `SystemExit`, so raising it in any task or callback stops the event loop at once. `run_loop` then cancels no
    task, since their clean-up would stop the gangs. Whoever catches it must not wait for threads, which may be blocked.
    """

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Failed(Exception):
    """Ends a run's work as a failure, with its report."""

    def __init__(self, report: Report) -> None:
        self.report = report

    @classmethod
    def by(cls, verdict: Verdict, assignment: TaskSpec) -> "Failed":
        """Return the failure for a task's last verdict."""
        assert verdict["cause"]
        has_retries = assignment["policy"]["retries"] > 0
        return cls(
            {
                "step": assignment["step"],
                "task": assignment["task"],
                "size": len(verdict["results"]) * assignment["nproc"],  # an elastic gang's differs by attempt
                "attempts": verdict["attempt"] + 1,
                "cause": verdict["cause"],
                "bystanders": verdict["bystanders"],
                "advice": advice_for(verdict["cause"], has_retries, is_script=not assignment["program"]["path"]),
            }
        )

    @classmethod
    def outside_tasks(cls, where: str, message: str) -> "Failed":
        """Return a failure that no task caused. A run that nobody watches has only its report to say why."""
        return cls.for_cause(where, {"kind": "refused", "message": message}, otherwise="Mend that, then resume.")

    @classmethod
    def for_cause(
        cls, where: str, cause: Cause, attempts: int = 1, is_script: bool = False, otherwise: str | None = None
    ) -> "Failed":
        """Return a failure that has no verdict. `otherwise` replaces the general advice for that kind of cause."""
        advised: Cause = {"advice": otherwise, **cause} if otherwise else cause
        return cls(
            {
                "step": where,
                "task": where,
                "size": 1,
                "attempts": attempts,
                "cause": cause,
                "bystanders": [],
                "advice": advice_for(advised, has_retries=False, is_script=is_script),
            }
        )


def new_run(name: str, kind: RunKind, settings: Settings) -> Run:
    """Return the record of a new run, with defaults for all that depends on its kind."""
    user = settings.user()
    python = "python_version:{}.{}.{}".format(*sys.version_info)
    return {
        "kind": kind,
        "flow": name,
        "id": new_run_id(),
        "time": time.time(),
        "user": user,
        "tags": [],
        "system_tags": [f"user:{user}", "runtime:dev", python, "metaflow_version:2.19.41+gangflow"],
        "namespace": f"user:{user}",
        "project": {},
        "graph": {"steps": {}},
        "constants": {},
        "parameter_names": [],
        "code": None,
        "origin": None,
        "rerun": None,
        "decospecs": [],
        "local": False,
    }


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Run a launcher's coroutine as `asyncio.run` does, but leave all tasks as they are if one raises `Abandoned`."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    is_abandoned = False
    try:
        return loop.run_until_complete(main)
    except Abandoned:
        is_abandoned = True
        _abandoned_tasks.update(asyncio.all_tasks(loop))
        raise
    finally:
        if not is_abandoned:
            loop.run_until_complete(cancel(asyncio.all_tasks(loop)))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.run_until_complete(loop.shutdown_default_executor())
            loop.close()
        asyncio.set_event_loop(None)


async def supervise(
    records: RunRecords,
    lease: Lease,
    waits: Waits,
    work: Coroutine[Any, Any, None],
    clean_up: Callable[[End], Awaitable[None]],
    afterwards: Afterwards | None = None,
    on_sigterm: OnInterrupt | None = None,
    leaves_pods: Callable[[], Awaitable[bool]] | None = None,
    on_interrupt: OnInterrupt | None = None,
) -> End:
    """Run `work`, then `afterwards`, then `clean_up`, and record the run's end. Call it under `run_loop`.

    Ctrl-C, SIGTERM, SIGHUP and `gangflow stop` cancel `work`, or `afterwards` once that has begun. If `on_sigterm` is
    given, it decides: it gets the function that cancels. On SIGHUP the run is abandoned if `leaves_pods` says yes.
    A run that shares its process is given `on_interrupt`, which gets that function in place of all signals.
    """
    emit = waits.emit
    working = asyncio.create_task(work)
    background = Background()
    is_ending = False

    def interrupt() -> None:
        nonlocal is_ending
        is_ending = True
        debug.log("Run %s is interrupted", records)
        emit({"kind": "notice", "text": STOPPING})
        working.cancel()

    async def hang_up() -> None:
        if is_ending:
            return  # another interrupt would cut the grace period short
        if leaves_pods and await leaves_pods():
            emit({"kind": "notice", "text": f"The terminal has closed. The pods of run {records} keep running."})
            abandon(lease, 128 + signal.SIGHUP)
        interrupt()

    def start_hanging_up() -> None:
        background.start(hang_up())

    renewing = asyncio.create_task(_renew_lease(records, lease, waits, interrupt))
    loop = asyncio.get_running_loop()
    if on_interrupt:
        on_interrupt(interrupt)
    else:
        loop.add_signal_handler(signal.SIGINT, interrupt)
        if on_sigterm:
            loop.add_signal_handler(signal.SIGTERM, on_sigterm, interrupt)
        else:
            loop.add_signal_handler(signal.SIGTERM, interrupt)
        _on_hangup(start_hanging_up)
    state = "failed"
    report = None
    try:
        await working
        state = "succeeded"
    except Failed as failure:
        report = failure.report
    except asyncio.CancelledError:
        state = "stopped"
    finally:
        is_ending = True
        await background.close()
        end: End = {"state": state, "time": time.time(), "report": report}
        debug.log("The work of run %s is over: %s", records, state)
        if afterwards:
            working = asyncio.create_task(afterwards(end))
            with ignoring(asyncio.CancelledError):
                await working
        await clean_up(end)
        renewing.cancel()  # only now, since cleaning up takes a while
        _record_end(records, end)
    return end


def _record_end(records: RunRecords, end: End) -> None:
    debug.log("Recording the end of run %s", records)
    if end["state"] == "succeeded":
        records.finish(end)
        return
    with ignoring(StoreError):  # or it would hide the first failure
        records.finish(end)


async def _renew_lease(records: RunRecords, lease: Lease, waits: Waits, interrupt: Callable[[], None]) -> None:
    """Keep the lease, and interrupt the run once if it has a stop request."""
    is_stopping = False
    while True:
        await asyncio.sleep(RENEWAL_SECONDS)
        with ignoring(StoreError):
            if not await asyncio.to_thread(lease.renew, waits.reason):
                waits.emit({"kind": "notice", "text": f"Another launcher has taken over run {records}."})
                raise Abandoned(1)  # the gangs are the other's now
            if is_stopping:
                continue
            if await asyncio.to_thread(records.stop_request.read):
                debug.log("Run %s has a stop request", records)
                is_stopping = True
                interrupt()


def end_unattended(records: RunRecords) -> None:
    """Record a run that has no launcher as stopped, unless it has an end already."""
    records.finish({"state": "stopped", "time": time.time(), "report": None})


def _on_hangup(callback: Callable[[], None]) -> None:
    """Call back at the first SIGHUP, and discard what is written to the terminal from then on.

    A closed terminal often sends two, one from the shell and one from the kernel. Under `nohup` they stay ignored.
    """
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]  # a closed one is no longer a tty
    loop = asyncio.get_running_loop()

    def handle() -> None:
        loop.add_signal_handler(signal.SIGHUP, lambda: None)
        with open(os.devnull, "wb") as nowhere:
            for descriptor in terminals:
                os.dup2(nowhere.fileno(), descriptor)
        callback()

    loop.add_signal_handler(signal.SIGHUP, handle)


def abandon(lease: Lease, status: int) -> NoReturn:
    """Give up the lease and raise `Abandoned`, so that the next launcher can adopt the run's pods at once."""
    try:
        with ignoring(StoreError):
            lease.release()
    finally:
        raise Abandoned(status)
