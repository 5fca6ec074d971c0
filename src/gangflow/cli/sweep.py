"""What the commands do for a sweep: `run --sweep`, and `attach`, `logs`, `why` and `metrics` on its run."""

import contextlib
import heapq
import json
import math
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from gangflow.cli.following import Follower
from gangflow.cli.running import print_objects
from gangflow.cli.shared import print_json
from gangflow.cli.terminal import sweep as words
from gangflow.core.events import Event
from gangflow.core.redaction import from_environment
from gangflow.exception import GangflowError, nearest
from gangflow.gang.durable.reading import output_paths
from gangflow.runner.script.run import OutputFollower
from gangflow.runner.sweep import members, results
from gangflow.runner.sweep.plan import SweepPlan
from gangflow.runner.sweep.run import labelled
from gangflow.store import metrics
from gangflow.store.runs import RunRecords

Timed = tuple[float, Event]


def print_dry_run(plan: SweepPlan, is_detached: bool) -> None:
    """Print each combination's command and folders, and for pods the files and the first gang's objects."""
    is_local = plan.run["local"]
    hidden = from_environment(plan.script.secrets).text
    for text in plan.notices:
        click.echo(text, err=True)
    for each in plan.combinations:
        line = shlex.join(hidden(str(word)) for word in each.script.command)
        places = "".join(f"\n  {path} is {place} here" for path, place in each.places.items() if path != place)
        click.echo(f"[{each.label}] {line}{places}", err=not is_local)
    if is_local:
        return
    click.echo(plan.whole.sending().listing(), err=True)
    if is_detached:
        from gangflow.cli.deploy import print_driver

        print_driver(plan.whole)
    label, first = next(iter(plan.runs.items()))
    print_objects(first.gang, plan.settings, f"The gang of {label}. Its command and variables are sent to it later.")


def explanation(sweep: RunRecords) -> str:
    """Return the table of a sweep's combinations, and why some have failed."""
    found = results.of(sweep)
    return "\n\n".join(filter(None, [words.summary(sweep, found), words.failures(sweep.store, found)]))


def show_metrics(sweep: RunRecords, names: Sequence[str], as_json: bool) -> None:
    """Print the last value of each metric, or of those names, in each combination."""
    found = results.of(sweep)
    known = words.metric_names(found)
    for name in names:
        if name not in known:
            raise GangflowError(f"No combination of {sweep} has a metric '{name}'. {nearest(name, known)}")
    if not as_json:
        click.echo(words.results_table(found, names or known))
        return
    rows = []
    for each in found:
        chosen = {name: value for name, value in each["metrics"].items() if not names or name in names}
        rows.append({**each, "metrics": {k: v if math.isfinite(v) else json.dumps(v) for k, v in chosen.items()}})
    print_json({"run": str(sweep), "combinations": rows})


class SweepFollower(Follower):
    """Shows the stored output of all combinations, each as a task that is named by its values.

    They start in order, so it looks at those that are running and at the next, however many there are.
    """

    def __init__(
        self, records: RunRecords, is_chosen: Callable[[str, int], bool], with_events: bool, ranks: str | None = None
    ) -> None:
        super().__init__(records, is_chosen, with_events, ranks)
        self._output: Path | None = None
        self._waiting = members.of(records)
        self._running: list[tuple[members.Member, Follower]] = []
        self._ended: list[members.Member] = []  # whose output is yet to be brought

    def bring_output_to(self, folder: Path) -> None:
        """Have each combination's output brought to a folder of its own below that one, once it has ended."""
        if not self._about["launch"]["options"].get("output"):
            raise GangflowError(f"Run {self._records} was given no --output. Leave it out here too.")
        self._output = folder

    def catch_up(self) -> None:
        self._find_started()
        super().catch_up()
        while self._output and self._ended:
            self._bring(self._ended.pop(0), self._output)

    def _find_started(self) -> None:
        is_over = bool(self._records.end())
        while self._waiting:
            records = self._waiting[0].records
            # One that is older than the sweep had succeeded before, and may have been deleted since.
            is_due = records.id > self._records.id and not is_over
            if is_due and not records.leases.names() and not records.end():
                break
            member = self._waiting.pop(0)
            if records.run():
                follower = Follower(records, self._is_chosen, self._with_events)
                if self._start:
                    follower.skip(*self._start)
                self._running.append((member, follower))
        self._start = None

    def _unseen_events(self) -> Iterator[Timed]:
        return iter(())  # those of a combination come with its output

    def _unseen_output(self) -> Iterator[Timed]:
        streams = [self._unseen_of(*each) for each in list(self._running)]
        return heapq.merge(*streams, key=lambda each: each[0])

    def _unseen_of(self, member: members.Member, follower: Follower) -> Iterator[Timed]:
        end = member.records.end()  # first, so that all its output is stored
        events = sorted(follower._unseen_events(), key=lambda each: each[0]) if self._with_events else []
        for moment, event in heapq.merge(events, follower._unseen_output(), key=lambda each: each[0]):
            shown = labelled(event, member.label, member.records)
            if shown:
                yield moment, shown
        if end:
            self._running.remove((member, follower))
            self._ended.append(member)
            if self._with_events:
                yield end["time"], members.ended_event(member.label, member.records, end)

    def _show_training(self) -> None:
        for member, _ in self._running:
            for latest in metrics.of_running_tasks(member.records).values():
                self.terminal.show_progress(member.label, latest["progress"])

    def _bring(self, member: members.Member, folder: Path) -> None:
        def say(text: str) -> None:
            self.terminal.show({"kind": "notice", "text": text})

        records = member.records
        paths = output_paths(records, os.path.join(folder, member.folder))
        origin = records.run()["origin"]
        resumed = RunRecords(records.store, records.flow, origin) if origin else None
        if records.cuts.names():
            with contextlib.closing(OutputFollower(records, paths, say, resumed)) as output:
                output.finish()
