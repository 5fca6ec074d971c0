"""Brings a process back into the running step when a library starts the task's command line again.

Lightning's DDP does that for each device. The new process sees the step's inputs and `current`, and runs the step's
method. Its artifacts and cards are dropped, as those of any local rank but the first are. The task lasts until it has
ended, and fails if it does. A task that starts its command line with `exec` is still the task.
"""

import os
import socket
import sys
from collections.abc import Sequence

from gangflow.core import wire
from gangflow.flow.flowspec import STEP_ARGUMENTS, FlowSpec
from gangflow.gang import debugger, tracebacks
from gangflow.gang.hangs import stack_hook
from gangflow.gang.protocol import Reenter
from gangflow.task.agent_client import AgentClient
from gangflow.task.main import Task
from gangflow.task.step import StepRun


def run(flow: type[FlowSpec], given: Sequence[str]) -> int:
    """Run the step of the task whose arguments are in `given`, and return the exit code."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(given[given.index(STEP_ARGUMENTS[1]) + 1])
    except (OSError, IndexError):
        raise SystemExit("Error: This command line belongs to a task that has ended. Use `run` or `resume`.") from None
    connection.sendall(wire.encode(Reenter(op="reenter", pid=os.getpid())))
    agent = AgentClient(connection.detach())
    if agent.attempt_spec["is_task"]:
        stack_hook.install(agent.attempt_spec["folder"])
        return Task(agent).run_step(flow)
    me = os.getpid()
    try:
        StepRun(flow, agent.attempt_spec, agent.records(), agent.report_progress).execute(keeps_cards=False)
    except BaseException as error:
        if os.getpid() != me or (isinstance(error, SystemExit) and not error.code):
            raise
        if agent.attempt_spec["task_spec"]["policy"]["pdb"]:
            debugger.post_mortem(error)
        cause = tracebacks.cause_of(error)
        print(cause.get("traceback") or cause["message"], file=sys.stderr, flush=True)
        agent.report_failure(cause)
        return 1
    return 0
