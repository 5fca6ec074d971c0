"""The launcher that `gangflow.submit` starts. It reads a script as JSON, and writes lines of JSON."""

import asyncio
import contextlib
import json
import select
import sys
from collections.abc import Callable, Iterator

from gangflow.cli.running import exit_code
from gangflow.cli.script import run_of
from gangflow.cli.shared import exit_at_once
from gangflow.cli.terminal.progress import Progress
from gangflow.core.events import Event
from gangflow.core.records import Run
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.runner import api, debug_log
from gangflow.runner.lifecycle import Abandoned
from gangflow.store.location import locate
from gangflow.store.runs import RunRecords


def main() -> None:
    """Run the `Script` on standard input, and write what happens as lines of JSON.

    That input ends when the caller does, and the run is then abandoned.
    """
    script = Script(**json.loads(sys.stdin.readline()))
    try:
        settings = Settings.load()
        if debug_log.is_asked_for(settings):
            debug_log.enable()
        script_run = run_of(script, settings, locate(settings))
        end = api.start(script_run, _JsonListener())
        if script.sweep:
            from gangflow.runner.sweep import results  # which only a sweep pays for

            _write({"results": results.of(script_run.records)})
        _write({"outcome": [end["state"], exit_code(script_run.run, end), end["report"]]})
    except GangflowError as error:
        _write({"error": str(error)})
    except Abandoned as abandoned:
        exit_at_once(abandoned.status)


class _JsonListener(api.Listener):
    """Writes a run's events for the caller of `submit`, and abandons the run once that caller has ended."""

    def emit(self, event: Event) -> None:
        _write(event)

    @contextlib.contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        yield Progress(label, total, self.emit, None).advance

    def prepared(self, records: RunRecords, run: Run, max_workers: int | None = None) -> None:
        follow_caller()

    def started(self, records: RunRecords) -> None:
        _write({"run": str(records)})


def follow_caller() -> None:
    """Abandon the run once standard input ends, as it does with the caller. Call it in the event loop."""
    has_ended, _, _ = select.select([sys.stdin], [], [], 0)
    if has_ended:
        _abandon()
    asyncio.get_running_loop().add_reader(sys.stdin, _abandon)


def _abandon() -> None:
    raise Abandoned(1)


def _write(record: object) -> None:
    print(json.dumps(record), flush=True)
