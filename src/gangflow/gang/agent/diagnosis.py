"""Works out why a task has failed, from its exit code, its stacks, its last output and its memory cgroup."""

import asyncio
import errno
import os
import shutil
import signal
from pathlib import Path

from gangflow.core.causes import Cause, describe_memory
from gangflow.core.debug import ignoring
from gangflow.core.gang import TaskSpec
from gangflow.gang import cells, policy, tracebacks
from gangflow.gang.agent import data_loader, proctree, stacks
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.agent.output import Output
from gangflow.gang.agent.usage import Memory, MemoryGauge
from gangflow.gang.hangs.stack_hook import CRASH_FILE

STOPPED: Cause = {"kind": "stopped", "message": "it was stopped"}
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGKILL)  # those that the agent sends
_FULL_DISK = 1 << 20  # bytes that are free


class Diagnosis:
    """The evidence about one attempt of one rank. Make it before the process starts.

    An exit `code` is negative for a signal. `is_stopping` says that the agent has been told to stop the task.
    """

    def __init__(self, config: AgentConfig, task_spec: TaskSpec, gauge: MemoryGauge, output: Output) -> None:
        self._config = config
        self._gauge = gauge
        self._output = output
        self._is_script = not task_spec["program"]["path"]
        self._is_gang = task_spec["size"] > 1
        self._asking = asyncio.Lock()
        self._kills_before = gauge.kills()
        self._memory: Memory | None = None
        self._shared_memory = data_loader.SharedMemory(0, 0)  # at its fullest

    def sample_memory(self) -> Memory:
        """Read the cgroup's memory, and keep the figure: after a kill for lack of memory it is too late to read."""
        self._memory = self._gauge.read()
        self._shared_memory = max(self._shared_memory, data_loader.shared_memory())
        return self._memory

    async def stack(self) -> str:
        """Have the rank's Pythons dump their stacks, and return them. It works even if one hangs in native code."""
        async with self._asking:
            with ignoring(OSError):
                return self._readable(await stacks.dump(self._config.folder))
        return ""

    def note_signal(self, code: int, is_stopping: bool) -> None:
        """End the task's standard error with the signal that killed it, unless that was ours."""
        is_ours = is_stopping and -code in _STOP_SIGNALS
        if code < 0 and not is_ours:
            meaning = (signal.strsignal(-code) or "unknown").lower()
            self._output.last_lines = [f"Task failed: it was killed by signal {-code} ({meaning})."]

    def of_error(self, cause: Cause, is_stopping: bool, is_ready: bool) -> Cause:
        """Return the real cause behind an error that the task has raised."""
        if is_stopping and (cause["kind"] == "exit_code" or not is_ready):
            return STOPPED
        of_worker = self._of_worker(cause, is_stopping)
        if of_worker:
            return of_worker
        if self._config.host.is_isolated and self._has_memory_kill():
            return {**cause, **self._out_of_memory("one of its child processes")}
        return policy.recognise(cause, f"{cause.get('type')}: {cause['message']}", self._is_gang)

    def of_exit(self, code: int, is_stopping: bool, is_ready: bool) -> Cause:
        """Return the cause of an exit that the task has not explained."""
        if code == -signal.SIGKILL and self._has_memory_kill():
            return {**self._out_of_memory("its process"), "exit_code": 128 + signal.SIGKILL}
        raised = tracebacks.from_output(self._output.last_errors) if self._is_script and code else None
        if raised and code == 1:
            return self.of_error({**raised, "exit_code": 1}, is_stopping, is_ready)
        # A rank whose worker has died may abort on its way out, or be so slow that its peers have it stopped.
        if raised and (is_stopping or code == -signal.SIGABRT):
            of_worker = self._of_worker(raised, is_stopping)
            if of_worker:
                return of_worker
        if is_stopping and (code >= 0 or -code in _STOP_SIGNALS):
            return STOPPED
        cause = self._describe_exit(code)
        cause["exit_code"] = proctree.shell_code(code)
        with ignoring(OSError):
            stack = self._readable(Path(self._config.folder, CRASH_FILE).read_text("utf-8", "replace"))
            if stack:
                cause["traceback"] = "Stack (most recent call last):\n" + stack.partition("\nThread ")[0]
        # Native code explains itself on standard error, and then aborts.
        last_errors = "\n".join(self._output.last_errors) if code in (-signal.SIGABRT, 1) else ""
        return policy.recognise(cause, last_errors, self._is_gang)

    def for_report(self, cause: Cause) -> Cause:
        """Return a copy of the cause with no secret in it, and with advice if a full disk is behind it."""
        cause = cause.copy()
        cause["message"] = self._output.redactor.text(cause["message"])
        if "traceback" in cause:
            cause["traceback"] = self._output.redactor.text(cause["traceback"])
        lacks_space = cause["kind"] in ("store", "agent_lost") and f"[Errno {errno.ENOSPC}]" in cause["message"]
        if lacks_space and self._is_temporary_disk_full():
            cause["message"] = f"the disk of the temporary folder {os.path.realpath(self._config.folder)} is full"
            cause["advice"] = "Free some space there, or set TMPDIR to a folder on another disk. Then resume."
        return cause

    def _describe_exit(self, code: int) -> Cause:
        if code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            return {"kind": "signal", "message": f"its process was killed by {name} ({signal.strsignal(-code)})"}
        where = "" if self._is_script else " inside the step"
        return {"kind": "exit_code", "message": f"its process exited with code {code}{where}"}

    def _readable(self, dump: str) -> str:
        cells.recall(self._config.folder)
        return tracebacks.from_dump(dump, self._output.redactor)

    def _has_memory_kill(self) -> bool:
        return self._gauge.kills() > self._kills_before

    def _of_worker(self, error: Cause, is_stopping: bool) -> Cause | None:
        """Return the error as the death of a DataLoader's worker, if it is that."""
        evidence = data_loader.Evidence(
            has_memory_kill=self._has_memory_kill(),
            memory=self._describe_memory(),
            shared_memory=max(self._shared_memory, data_loader.shared_memory()),
            is_in_pod=self._config.host.is_code_shipped,
            is_stopping=is_stopping,
        )
        return data_loader.explain(error, self._output.last_errors, evidence)

    def _describe_memory(self) -> str:
        used, limit = self._memory or self._gauge.read()
        is_own_cgroup = self._config.host.is_isolated or limit
        return describe_memory(used if is_own_cgroup else None, limit)

    def _out_of_memory(self, victim: str) -> Cause:
        known = self._describe_memory()
        return {"kind": "out_of_memory", "message": f"the kernel killed {victim} for lack of memory; {known}"}

    def _is_temporary_disk_full(self) -> bool:
        if self._config.host.is_isolated:
            return False
        with ignoring(OSError):
            return shutil.disk_usage(self._config.folder).free < _FULL_DISK
        return False
