"""The task process of a step: it runs the flow's file, waits for the gang, runs the step, and reports."""

import atexit
import os
import signal
import sys
from typing import NoReturn, cast

from gangflow.core.debug import ignoring
from gangflow.exception import TimeoutException
from gangflow.flow import loader, metrics
from gangflow.flow.current import current
from gangflow.flow.flowspec import STEP_ARGUMENTS, FlowSpec
from gangflow.gang import debugger, tracebacks
from gangflow.gang.forkserver import late_notes
from gangflow.gang.forkserver.ending import Ending
from gangflow.gang.protocol import Work
from gangflow.task import secrets
from gangflow.task.agent_client import AgentClient
from gangflow.task.step import StepRun

_BEFORE_RESTART_SECONDS = 1.0  # for a failed rank's artifacts, while the whole gang waits


def run(descriptor: int) -> NoReturn:
    """Run the task whose agent is at that socket, and end the process."""
    agent = AgentClient(descriptor)
    agent.begin()
    agent.show_collectives()
    if "torch" in sys.modules and late_notes.MODULE not in sys.modules:
        late_notes.watch(os.path.join(agent.attempt_spec["folder"], late_notes.FOLDER))
    atexit.register(current._let_go)  # after the flow's own hooks
    ending = Ending(agent.attempt_spec["task_spec"]["policy"]["grace"])
    ending.end(Task(agent).run())


class Task:
    """One attempt of one step, in its own process."""

    def __init__(self, agent: AgentClient) -> None:
        self._agent = agent
        self._attempt_spec = agent.attempt_spec
        self._work = cast(Work, agent.attempt_spec["task_spec"]["work"])
        self._pid = os.getpid()
        self._has_begun = False

    def run(self) -> int:
        """Run the flow's file, whose `MyFlow()` calls `run_step`. Return the process's exit code."""
        # A library that starts this command line again then comes back into the step, and starts no second run.
        command, option = STEP_ARGUMENTS
        arguments = [command, self._attempt_spec["task_spec"]["step"], option, self._attempt_spec["control_socket"]]
        try:
            loader.run_for_task(self._attempt_spec["path"], arguments, self.run_step)
        except BaseException as error:
            if not self._has_begun and os.getpid() == self._pid:
                return self._fail(error, None)
            return tracebacks.exit_code(error)

    def run_step(self, flow: type[FlowSpec]) -> int:
        """Run the step of a flow whose file has run, and return the process's exit code."""
        self._has_begun = True
        agent = self._agent
        task_spec = self._attempt_spec["task_spec"]
        step = None
        try:
            if self._work["secrets"] and not self._attempt_spec["has_begun"]:
                secrets.provide(self._work["secrets"], agent)
            step = StepRun(flow, self._attempt_spec, agent.records(), agent.report_progress)
            if not self._attempt_spec["has_begun"]:
                agent.pass_barrier()
            limit = task_spec["policy"]["timeout"]
            if limit:
                signal.signal(signal.SIGALRM, lambda *_: _time_out(task_spec["step"], limit))
            try:
                step.execute()
            finally:
                metrics.note_event_writers()
                if _inherits_secrets(self._work):
                    agent.share_secrets()  # a fork may have loaded one, and handed it back
            if os.getpid() != self._pid:
                return 0  # a fork of the step's own, which returned
            self._begin_saving()
            result = step.result()
            if step.reports:
                step.reports.finish("succeeded")
            agent.report_result(result)
            return 0
        except BaseException as error:
            if os.getpid() != self._pid:
                raise
            return self._fail(error, step)

    def _fail(self, error: BaseException, step: StepRun | None) -> int:
        """Report the error, store the step's artifacts and cards, and return the exit code."""
        caught = self._work["catch"] if self._attempt_spec["is_last_try"] else None
        if self._attempt_spec["task_spec"]["policy"]["pdb"] and not caught:
            debugger.post_mortem(error)
        # The failure makes the leader stop the gang, and this process has yet to save and to run its exit hooks.
        _ignore(signal.SIGTERM)
        cause = tracebacks.cause_of(error)
        if not debugger.is_quit(error) and (not caught or caught.get("print_exception", True)):
            print(cause.get("traceback") or cause["message"], file=sys.stderr)
        reports = step.reports if step and cause["kind"] != "store" else None
        if self._work["is_gang"]:
            self._agent.report_failure(cause)  # at once: its peers are about to fail more loudly
        if caught and step:
            self._begin_saving()
            with ignoring(Exception):  # @catch then passes on what the task was given
                self._agent.report_result(step.save(skip_unpicklable=True))
        if reports:
            self._begin_saving()
            reports.finish("failed")
        self._agent.report_failure(cause)
        if step and not caught and cause["kind"] != "store":
            self._salvage(step)  # last, so that nothing that goes wrong in it can hide the error
        return 1

    def _salvage(self, step: StepRun) -> None:
        """Store a failed step's artifacts for the client. The verdict has a cause, so no later task gets them."""
        seconds = self._attempt_spec["task_spec"]["policy"]["grace"] / 2
        if self._work["is_gang"] and not self._attempt_spec["is_last_try"]:
            seconds = min(seconds, _BEFORE_RESTART_SECONDS)
        self._begin_saving()
        with ignoring(Exception):
            self._agent.report_result(step.salvage(seconds))

    def _begin_saving(self) -> None:
        _ignore(signal.SIGALRM)
        self._agent.report_saving()


def _inherits_secrets(work: Work) -> bool:
    return any("secrets" in ref for parent in work["parents"] for ref in parent["artifacts"].values())


def _ignore(number: int) -> None:
    """Ignore a signal in this process. Its children would inherit `SIG_IGN`."""
    signal.signal(number, lambda *_: None)


def _time_out(step: str, limit: float) -> None:
    raise TimeoutException(f"Step '{step}' timed out after {limit:g} s.")
