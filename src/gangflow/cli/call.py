"""The launcher that `gangflow.call` starts. It shows the run as `gangflow run` does, and writes how it has ended."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from gangflow.cli.running import TerminalListener
from gangflow.cli.shared import exit_at_once
from gangflow.cli.submit import follow_caller
from gangflow.cli.terminal import report
from gangflow.cli.terminal.display import Terminal
from gangflow.core.causes import ADVICE
from gangflow.core.events import Watch
from gangflow.core.records import End, Run
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.runner import api, debug_log
from gangflow.runner.lifecycle import Abandoned
from gangflow.runner.script.call import CallRun
from gangflow.store.location import locate
from gangflow.store.runs import RunRecords

_MISSING_MODULE = (
    "The ranks need every module that the function uses. Name a package in the file of requirements=, or use an image "
    "that has it."
)


def main() -> None:
    """Run the call on standard input, and write its outcome, as a line of JSON, to the file of the first argument."""
    request = json.loads(sys.stdin.readline())
    try:
        outcome = _run(request)
    except GangflowError as error:
        outcome = {"error": str(error)}
    except Abandoned as abandoned:
        exit_at_once(abandoned.status)
    Path(sys.argv[1]).write_text(json.dumps(outcome) + "\n")


def _run(request: dict[str, Any]) -> dict[str, Any]:
    began = time.monotonic()
    settings = Settings.load()
    if debug_log.is_asked_for(settings):
        debug_log.enable()
    terminal = Terminal(request["quiet"], request["ranks"])
    call_run = CallRun(Script(**request["script"]), settings, locate(settings), request["call"])
    end = api.start(call_run, _Listener(terminal))
    _advise(end)
    text = report.ending(call_run.records.store, call_run.run, end, seconds=time.monotonic() - began)
    terminal.conclude(end, text if end["state"] == "succeeded" else "")  # the caller raises the others
    return {**end, "run": str(call_run.records), "store": call_run.address, "text": text}


def _advise(end: End) -> None:
    """Say how to provide a missing module, unless it is one of the user's that stayed behind."""
    failure = end["report"]
    is_missing = failure and failure["cause"].get("type") == "builtins.ModuleNotFoundError"
    if failure and is_missing and failure["advice"] == ADVICE["exception"]:
        failure["advice"] = _MISSING_MODULE


class _Listener(TerminalListener):
    def prepared(self, records: RunRecords, run: Run, max_workers: int | None = None) -> Watch | None:
        follow_caller()
        return super().prepared(records, run, max_workers)
