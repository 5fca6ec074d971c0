"""`submit`: `gangflow run` for a script, from Python."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from gangflow.client.launcher import Launcher
from gangflow.core.debug import ignoring
from gangflow.core.events import Event
from gangflow.core.records import CombinationResult, Report
from gangflow.core.script import Script
from gangflow.exception import GangflowError

_LAUNCHER = "import sys; del sys.path[0]; from gangflow.cli.submit import main; main()"


class Outcome(NamedTuple):
    """How a submitted run has ended."""

    state: str  # succeeded, failed or stopped
    exit_code: int
    report: Report | None  # why it failed, as `gangflow why --json` gives it


class Submission:
    """A script's run. As a context manager, it stops the run at the end of the block."""

    run: str  # NAME/ID, as the `gangflow` commands take it

    def __init__(self, script: Script) -> None:
        request = json.dumps(script._asdict(), default=plain).encode() + b"\n"
        self._is_sweep = bool(script.sweep)
        self._launcher = Launcher()
        self._launcher.start([sys.executable, "-c", _LAUNCHER], captured=["stdout"], request=request)
        self.run = self._find("run")

    def events(self) -> Iterator[Event]:
        """Yield every event from the run's start, as it happens, until the run's end."""
        return (cast(Event, record) for record in self._records() if "kind" in record)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Wait for the run's end. Raises TimeoutError if it still goes on after `timeout` seconds."""
        try:
            self._launcher.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"Run {self.run} is still running after {timeout:g} s.") from None
        return Outcome(*self._find("outcome"))

    def results(self) -> list[CombinationResult]:
        """Wait for a sweep's end, and return each combination's values, run, state and last metrics."""
        if not self._is_sweep:
            raise GangflowError(f"Run {self.run} is no sweep. Its outcome comes from wait().")
        self.wait()
        return list(self._find("results"))

    def stop(self) -> Outcome:
        """Stop the ranks, with their grace period. A run that has ended keeps its outcome."""
        self._launcher.stop()
        return self.wait()

    def __enter__(self) -> "Submission":
        return self

    def __exit__(self, *exception: object) -> None:
        with ignoring(GangflowError):
            self.stop()

    def _find(self, key: str) -> Any:
        for record in self._records():
            if key in record:
                return record[key]
        raise GangflowError(f"The run's launcher ended with code {self._launcher.wait()}. See `gangflow ps`.")

    def _records(self) -> Iterator[dict[str, Any]]:
        """Yield each line of JSON that the launcher writes, until it has ended. Raises the error that it reports."""
        position = 0
        for _ in self._launcher.polls():
            for after, line in self._launcher.lines("stdout", position, with_unfinished=False):
                position = after
                record = json.loads(line)
                if "error" in record:
                    raise GangflowError(record["error"])
                yield record


def submit(script: Script) -> Submission:
    """Start a script's gang, and return once the run exists. Raises GangflowError if it cannot."""
    return Submission(script)


def plain(value: object) -> object:
    """Return an option's value in a form that JSON has."""
    if isinstance(value, range):  # of a sweep's values
        return list(value)
    return dict(value) if isinstance(value, Mapping) else str(value)
