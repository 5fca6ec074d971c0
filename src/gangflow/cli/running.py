"""Shows a run on the terminal, or prints what `--dry-run` would run."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from gangflow.cli.terminal import report
from gangflow.cli.terminal.display import Terminal
from gangflow.cli.terminal.progress import Progress
from gangflow.core.events import Event, Watch
from gangflow.core.gang import Gang, sizes_of
from gangflow.core.records import End, Run
from gangflow.core.settings import Settings
from gangflow.runner import api
from gangflow.runner.gangs import SAMPLE_SIZE
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.runner.flow import FlowRun


class TerminalListener(api.Listener):
    """Passes what a run does to a terminal."""

    def __init__(self, terminal: Terminal, on_start: Callable[[RunRecords], None] | None = None) -> None:
        self._terminal = terminal
        self._on_start = on_start

    def emit(self, event: Event) -> None:
        if event["kind"] == "debugger" and self._terminal.debug(event):
            return
        self._terminal.show(event)

    @contextlib.contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        with contextlib.closing(Progress(label, total, self.emit, self._terminal.draw)) as progress:
            yield progress.advance

    def prepared(self, records: RunRecords, run: Run, max_workers: int | None = None) -> Watch | None:
        return self._terminal.begin(records, run, max_workers)

    def started(self, records: RunRecords) -> None:
        if self._on_start:
            self._on_start(records)


def run_in_terminal(
    workload: api.Workload, terminal: Terminal, on_start: Callable[[RunRecords], None] | None = None
) -> int:
    """Run a workload, show it and its summary, and return the command's exit code."""
    began = time.monotonic()
    with terminal:
        end = api.start(workload, TerminalListener(terminal, on_start))
    terminal.conclude(end, report.ending(workload.records.store, workload.run, end, time.monotonic() - began))
    return exit_code(workload.run, end)


def exit_code(run: Run, end: End) -> int:
    """Return a command's exit code for a run's end. A failed flow gives 1, as in Metaflow."""
    if run["kind"] == "flow" and end["state"] == "failed":
        return 1
    return report.exit_code(end)


def print_flow(flow_run: "FlowRun") -> None:
    """Print the objects of each step that runs on Kubernetes, and the files that would be sent."""
    samples = flow_run.gangs().samples()
    for text in flow_run.plan.notices:
        click.echo(text, err=True)
    if not samples:
        click.echo("No step runs on Kubernetes. Add --with kubernetes.", err=True)
        return
    click.echo(flow_run.flow.sending().listing(), err=True)
    for gang in samples:
        size = f", shown with {SAMPLE_SIZE} ranks" if gang.assignment["framework"] else ""
        print_objects(gang, flow_run.flow.settings, f"Step {gang.assignment['step']}{size}")


def print_objects(gang: Gang, settings: Settings, heading: str) -> None:
    """Print the Kubernetes objects of a gang as YAML."""
    import yaml  # only --dry-run pays for these imports

    from gangflow.gang.backends.kubernetes.grouping import Grouping
    from gangflow.gang.backends.kubernetes.render import Timeouts, pod_of, render, wants_jobsets

    as_jobset = bool(gang.assignment["framework"] and wants_jobsets(settings))
    objects = render(gang, pod_of(gang.roles[0]).namespace, as_jobset, Timeouts.of(settings))
    Grouping().add_to(objects, sizes_of(gang.assignment).optional)
    click.echo(f"# {heading}")
    click.echo(yaml.safe_dump_all(objects, explicit_start=True, sort_keys=False), nl=False)
