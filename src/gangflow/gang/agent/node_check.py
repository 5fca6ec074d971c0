"""Runs the user's check of a node, before the node gets a rank."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping

from gangflow.core import redaction
from gangflow.core.gang import TaskSpec
from gangflow.exception import StoreError
from gangflow.gang import barrier, protocol
from gangflow.gang.agent import proctree
from gangflow.gang.agent.envs import PackagesError
from gangflow.gang.agent.services import AgentServices

LIMIT_SECONDS = 600
_READ_BYTES = 1 << 20  # from the end of its output; far more than is shown, so that no secret is cut in two
_SHOWN_LINES = 10
_SHOWN_CHARACTERS = 2000


async def check(task_spec: TaskSpec, services: AgentServices, slot: int) -> protocol.NodeChecked:
    """Run the task's check in a shell, with the task's code, packages and variables."""
    variables = barrier.known_ahead(task_spec, slot % task_spec["size"])
    try:
        await services.prepare(task_spec, await services.store.records(task_spec), variables)
    except (StoreError, PackagesError, OSError):
        return {"op": "node_checked", "code": 0, "output": ""}  # the attempt meets the error again, and reports it
    cwd = services.code.working_folder(task_spec["program"]) or os.getcwd()
    environment = {**os.environ, **variables, **services.env.variables}
    code, output = await asyncio.to_thread(_run, task_spec["node_check"], cwd, environment)
    lines = redaction.from_environment(task_spec["secrets"]).text(output).strip().splitlines()
    return {"op": "node_checked", "code": code, "output": "\n".join(lines[-_SHOWN_LINES:])[-_SHOWN_CHARACTERS:]}


def _run(command: str, cwd: str, environment: Mapping[str, str]) -> tuple[int | None, str]:
    """Return the exit code as a shell gives it, or None after too long, and the end of the output."""
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                shell=True,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return protocol.NO_COMMAND, str(error)
        try:
            code = proctree.shell_code(process.wait(LIMIT_SECONDS))
        except subprocess.TimeoutExpired:
            code = None
        proctree.send(signal.SIGKILL, [-process.pid])  # what it leaves could hold a GPU
        output.seek(max(output.seek(0, os.SEEK_END) - _READ_BYTES, 0))
        return code, output.read().decode(errors="replace")
