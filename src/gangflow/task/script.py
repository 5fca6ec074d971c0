"""The task process of a script: it runs the command. Its agent looks after the durable folders."""

import os
import pkgutil
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

from gangflow.core.debug import ignoring
from gangflow.core.gang import is_watched_for_hangs
from gangflow.core.location import PROBE_COPY, STACK_HOOK_COPY
from gangflow.exception import StoreError
from gangflow.gang import replicas
from gangflow.gang.forkserver.late_notes import VARIABLE
from gangflow.gang.protocol import ScriptWork
from gangflow.task.agent_client import AgentClient

if TYPE_CHECKING:
    from gangflow.task.held_python import HeldPython

_HOOK = "hook"  # the folder, in the agent's, that goes first on the command's PYTHONPATH
_POST_MORTEM = "post-mortem"  # a file there, which has an uncaught exception open the debugger
_HOOK_FILES = {
    "sitecustomize.py": ("gangflow.task", "sitecustomize.py"),
    "_gangflow_late_notes.py": ("gangflow.gang.forkserver", "late_notes.py"),
    "_gangflow_pdb_hook.py": ("gangflow.gang.debugger", "hook.py"),
    "_gangflow_prompts.py": ("gangflow.gang.debugger", "prompts.py"),
    PROBE_COPY: ("gangflow.gang.hangs", "probe.py"),
    "_gangflow_flight_recorder.py": ("gangflow.gang.hangs", "flight_recorder.py"),
    STACK_HOOK_COPY: ("gangflow.gang.hangs", "stack_hook.py"),
}


class StandbySpec(TypedDict):
    """What a standby knows of its attempt ahead."""

    work: ScriptWork
    folder: str
    cwd: str
    environment: dict[str, str]


def run(descriptor: int, standby: StandbySpec | None = None) -> int:
    """Run the script whose agent is at that socket. The command's outcome goes to the agent, not into the code."""
    held = None
    if standby:
        from gangflow.task import held_python  # few scripts' attempts begin so

        variables = _with_hook({"PYTHONUNBUFFERED": "1", **os.environ, **standby["environment"]}, standby["folder"])
        command = _command(standby["work"], standby["folder"])
        with ignoring(OSError):
            os.chdir(standby["cwd"])
            if can_be_held(command, variables):
                _write_hook(Path(standby["folder"], _HOOK))
                held = held_python.HeldPython(command, variables)
        held_python.until_attempt(descriptor, standby["folder"], held)
    agent = AgentClient(descriptor)
    try:
        agent.begin()
        Script(agent, held).run()
    except (OSError, StoreError) as error:
        agent.report_failure({"kind": "store", "message": str(error)})
    return 0


class Script:
    """One attempt of one rank's command."""

    def __init__(self, agent: AgentClient, held: "HeldPython | None") -> None:
        self._agent = agent
        self._held = held
        self._work = cast(ScriptWork, agent.attempt_spec["task_spec"]["work"])
        self._hook = Path(agent.attempt_spec["folder"], _HOOK)

    def run(self) -> None:
        _write_hook(self._hook)
        if not is_watched_for_hangs(self._agent.attempt_spec["task_spec"]):
            (self._hook / PROBE_COPY).unlink(missing_ok=True)
        if self._agent.attempt_spec["task_spec"]["policy"]["pdb"]:
            (self._hook / _POST_MORTEM).touch()
        else:
            (self._hook / _POST_MORTEM).unlink(missing_ok=True)
        if "call" in self._work:
            return self._run_call()
        self._agent.pass_barrier()
        code = self._execute()
        if code:
            self._agent.report_exit(code)
        else:
            self._agent.report_saving()
            self._agent.report_result({"artifacts": {}})

    def _run_call(self) -> None:
        from gangflow.task.call import CallAttempt  # which a script does not pay for

        attempt = CallAttempt(self._agent, self._work["call"])
        refusal = attempt.refusal()
        if refusal:
            return self._agent.report_failure(refusal)
        attempt.lay_out()
        self._agent.pass_barrier()
        attempt.report(self._execute())

    def _execute(self) -> int:
        """Run the command, and return its exit code. This process outlives it, whatever signals the agent sends."""
        command, variables = self._command_and_variables()
        variables = _with_hook(variables, self._agent.attempt_spec["folder"])
        signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, lambda number, _: signals.append(number))
        process = self._held.release(command, variables) if self._held else None
        if can_be_held(command, variables):
            variables[VARIABLE] = ""
        try:
            process = process or subprocess.Popen(command, env=variables)
        except OSError as error:
            print(f"{command[0]}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        if signal.SIGTERM in signals:
            process.terminate()
        return process.wait()

    def _command_and_variables(self) -> tuple[list[str], dict[str, str]]:
        attempt = self._agent.attempt_spec
        rendezvous = attempt["task_spec"]["framework"]
        if rendezvous and "job" in rendezvous:
            return replicas.container(rendezvous["job"], attempt["rank"], os.environ)
        return _command(self._work, attempt["folder"]), dict(os.environ)


def can_be_held(command: list[str], variables: dict[str, str]) -> bool:
    """Whether the command is this very Python, with a script or a module and no option or variable that changes how."""
    program = shutil.which(command[0], path=variables.get("PATH"))
    if not program or len(command) < 2 or variables.get("PYTHONSAFEPATH") or variables.get("PYTHONINSPECT"):
        return False
    is_beside_ours = os.path.dirname(program) == os.path.dirname(sys.executable)  # or it is another environment's
    if not is_beside_ours or not os.path.samefile(program, sys.executable):
        return False
    if command[1] == "-m":
        return len(command) > 2
    return command[1].endswith(".py") and not command[1].startswith("-") and os.path.isfile(command[1])


def _write_hook(hook: Path) -> None:
    """Write the files that are missing. None is ever taken away: a standby that found none would run the script."""
    hook.mkdir(exist_ok=True)
    for name, resource in _HOOK_FILES.items():
        if not (hook / name).exists():
            (hook / "new").write_bytes(pkgutil.get_data(*resource) or b"")
            (hook / "new").rename(hook / name)


def _command(work: ScriptWork, folder: str) -> list[str]:
    if "call" in work:
        from gangflow.task.call import main_file

        return [sys.executable, str(main_file(folder))]
    return [sys.executable, *work["command"]] if work["is_python"] else work["command"]


def _with_hook(variables: dict[str, str], folder: str) -> dict[str, str]:
    folders = (os.path.join(folder, _HOOK), variables.get("PYTHONPATH"))
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
