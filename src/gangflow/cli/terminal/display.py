"""Shows a run. Piped, tasks' output keeps its stream, and our own words go to standard error."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from gangflow.cli.terminal import holding
from gangflow.cli.terminal.held import HeldEvents
from gangflow.cli.terminal.progress import Draw
from gangflow.cli.terminal.report import headline
from gangflow.cli.terminal.summary import Summary
from gangflow.cli.terminal.text import clock, labelled, parse_ranks, plain, write
from gangflow.core.debug import ignoring
from gangflow.core.events import Event, Line, Watch, overwritten
from gangflow.core.metrics import Progress
from gangflow.core.records import End, Run
from gangflow.core.task_ids import name_ranks
from gangflow.exception import StoreError
from gangflow.kube.login import prompts
from gangflow.store import blobs
from gangflow.store.commands import completed, on_run
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.cli.terminal.console import Console
    from gangflow.cli.terminal.live import Live


class Terminal:
    """Shows a run's events as plain lines. Inside a `with` block, a terminal also gets the live view."""

    def __init__(self, quiet: bool = False, ranks: str | None = None, patience: float = 0.5) -> None:
        """`patience` is how far apart two ranks' lines may arrive, and still fold."""
        self._quiet = quiet
        self._ranks = parse_ranks(ranks)
        self._patience = patience
        self._noticed: set[str] = set()
        self._waiting: dict[str, str] = {}  # by task, the reason last shown
        self._live: Live | None = None
        self._summary: Summary | None = None
        self._is_sweep = False
        self._console: Console | None = None
        self._prompting: asyncio.Task[None] | None = None
        self._held: HeldEvents | None = None  # while a rank has the terminal

    def __enter__(self) -> "Terminal":
        if _has_colour() and os.isatty(1) and os.path.sameopenfile(1, 2) and not self._quiet:
            from gangflow.cli.terminal.live import Live

            self._live = Live(self._ranks, self._patience)
            blobs.listeners.append(self._live.note_upload)
            prompts.pauses.append(self._live.paused)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console:
            self._console.restore()
        live = self._live
        if live:
            self._live = None
            blobs.listeners.remove(live.note_upload)
            prompts.pauses.remove(live.paused)
            live.close()

    def begin(self, records: RunRecords, run: Run, max_workers: int | None = None) -> Watch | None:
        """Begin to show a run. If there is a view, return the function that tells it what ranks are doing."""
        self._records = records
        graph = run["graph"]
        self._is_sweep = run["kind"] == "sweep"
        if self._is_sweep:
            graph = {**graph, "combinations": len(records.combinations.require()["combinations"])}
        elif run["kind"] == "manifest":
            graph = {**graph, "job": run["flow"]}
        else:
            self._summary = Summary(run)
        return self._live.begin(graph, max_workers) if self._live else None

    @property
    def draw(self) -> Draw | None:
        """The function that shows a progress bar, if there is a view."""
        return self._live.show_bar if self._live else None

    def debug(self, event: Event) -> bool:
        """Take up a `debugger` event in the launcher's event loop. Return False if nobody can type here."""
        if not prompts.can_read_terminal():
            return False
        if not self._console or not self._prompting or self._prompting.done():
            from gangflow.cli.terminal.console import Console  # which a run with no breakpoint does not pay for

            self._console = Console(self._records, lambda text: self._notice(text, time.time()), self._lent)
            self._prompting = asyncio.create_task(self._console.serve())
        self._console.watch(event["task"], event["attempt"])
        return True

    @contextlib.contextmanager
    def _lent(self) -> Iterator[None]:
        """Keep off the screen during the block, and then show what has happened meanwhile."""
        held = HeldEvents(may_drop=os.isatty(1))
        if self._live:
            self._live.clear()
        try:
            with self._live.paused() if self._live else contextlib.nullcontext():
                self._held = held
                yield
        finally:
            self._held = None
            for event, moment in held.take():
                self.show(event, moment)

    def show(self, event: Event, moment: float | None = None) -> None:
        """Show an event. `moment` is when it happened, if that was not just now."""
        kind = event["kind"]
        task = event.get("task", "")
        moment = moment or time.time()
        if self._held and self._held.add(event, moment):
            return
        if self._summary and "text" in event:
            event = {**event, "text": completed(event["text"], self._records)}
        if self._summary:
            self._summary.hear(event)
        is_in_view = self._live.hear(event, moment) if self._live else False
        if kind == "output":
            if not (self._live and event.get("is_bar")):
                self.show_lines(task, event["rank"], event["lines"])
        elif kind == "notice" and task:
            self._say(f"[{task}] {plain(event['text'])}", moment, "yellow")
        elif kind == "notice":
            self._notice(event["text"], moment)
        elif kind == "debugger":
            if self._quiet:  # or the run would seem to hang
                write("stderr", f"[{task}] {plain(event['text'])}\n")
            self._say(f"[{task}] {plain(event['text'])}", moment, "yellow")
        elif kind == "held":
            self._say_held(event, moment)
        elif kind == "waiting":
            if self._waiting.get(task) != event["text"] and not is_in_view:
                self._waiting[task] = event["text"]
                self._say(f"[{task}] Waiting: {event['text']}", moment, "yellow")
        else:
            self._waiting.pop(task, None)
            if not is_in_view:
                colour = "yellow" if kind in ("restarting", "caught") else None
                self._say(f"[{task}] {_progress(event)}", moment, colour)
            if kind == "started" and self._ranks and 1 < len(event["nodes"]) <= min(self._ranks):
                has = name_ranks(range(len(event["nodes"])))
                self._notice(f"--ranks hides all output of {task.partition('-')[0]}, which has {has}.", moment)

    def show_progress(self, task: str, progress: Progress) -> None:
        """Show how far a task's training has got, if there is a view."""
        if self._live:
            self._live.show_progress(task, progress)

    def show_lines(self, task: str, rank: int | None, lines: Sequence[Line]) -> None:
        if rank is not None and self._ranks is not None and rank not in self._ranks:
            return
        if self._live:
            return self._live.log(task, rank, [(when, stream, overwritten(text)) for when, stream, text in lines])
        for stream, text in labelled(task, rank, lines, self._quiet):
            write(stream, text)

    def conclude(self, end: End, text: str) -> None:
        """Show the summary, and then `text`, which says how the run ended."""
        if self._is_sweep:
            self._sum_up_sweep()
        if self._summary and not self._quiet:
            self._sum_up(self._summary, "\n" if end["state"] == "succeeded" else "")
        if end["state"] == "succeeded":
            self._say(text, time.time(), "green")
        else:
            write("stderr", f"\n{text}\n")

    def _sum_up(self, summary: Summary, after: str) -> None:
        with ignoring(StoreError):  # which the report is about, then
            for task in summary.unfinished:
                for verdict in self._records.verdicts(task):
                    summary.add(task, verdict)
        table = summary.table()
        if table:
            hints = [_styled(hint, fg="yellow") for hint in summary.hints()]
            write(
                "stderr",
                "\n".join(["", _styled(table[0], bold=True), *table[1:], *hints, *self._goodput(summary), after]),
            )

    def _sum_up_sweep(self) -> None:
        from gangflow.cli.terminal import sweep  # which only a sweep pays for
        from gangflow.runner.sweep import results

        with ignoring(StoreError):  # which the report is about, then
            found = results.of(self._records)
            if not self._quiet:
                heading, _, rows = sweep.summary(self._records, found).partition("\n")
                write("stderr", f"\n{_styled(heading, bold=True)}\n{rows}\n")
            failures = sweep.failures(self._records.store, found)
            if failures:
                write("stderr", f"\n{failures}\n")
            elif not self._quiet and all(each["state"] == "succeeded" for each in found):
                write("stderr", "\n")

    def _goodput(self, summary: Summary) -> list[str]:
        """Return the goodput of the steps that were restarted. No event tells of attempts under an earlier launcher."""
        if not summary.restarted:
            return []
        from gangflow.cli.terminal.goodput import lines  # which a run with no fault does not pay for
        from gangflow.runner.goodput import by_step

        found = []
        with ignoring(StoreError):
            for step, goodput in by_step(self._records, summary.restarted).items():
                if goodput.faults:
                    found += ["", *lines(step, goodput, on_run(self._records, "why", "--json"))]
        return found

    def _say_held(self, event: Event, moment: float) -> None:
        """Say so even with `--quiet`, which would otherwise leave a failed run silent for the whole hold."""
        heading = f"{clock(moment)} [{event['task']}] {_progress(event)}"
        for line in [heading, *holding.commands(self._records, event["task"], event["verdict"]).splitlines()]:
            if self._live:
                self._live.say(line, "yellow")
            else:
                write("stderr", f"{_styled(line, fg='yellow')}\n")

    def _notice(self, text: str, moment: float) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self._say(text, moment)
            if self._live:
                self._live.clear()  # it may be the launcher's last word

    def _say(self, text: str, moment: float, colour: str | None = None) -> None:
        line = f"{clock(moment)} {text}"
        if self._live:
            self._live.say(line, colour)
        elif not self._quiet:
            write("stderr", f"{_styled(line, fg=colour, dim=not colour)}\n")


def _progress(event: Event) -> str:
    if event["kind"] == "started":
        nodes = event["nodes"]
        where = f" {len(nodes)} ranks on {', '.join(sorted(set(nodes))[:8])}" if len(nodes) > 1 else f" on {nodes[0]}"
        attempt = f", attempt {event['attempt'] + 1}" if event["attempt"] else ""
        return f"Started{where}{attempt}."
    if event["kind"] == "ended":
        return event["text"]
    verdict = event["verdict"]
    cause = verdict["cause"]
    if not cause:
        return "Done." if event["kind"] == "finished" else f"Reused from run {verdict['made_by']}."
    if cause["kind"] == "resized":
        return f"Attempt {verdict['attempt'] + 1} ends after a checkpoint, as {cause['message']}."
    if cause["kind"] == "updated":
        return f"Attempt {verdict['attempt'] + 1} was stopped for the update. Restarting."
    if event["kind"] == "held":
        outlook = f"It is {holding.until(event['until'])}"
    elif event["kind"] == "caught":
        outlook = "@catch lets the flow go on"
    else:
        outlook = f"Restarting in {event['wait']:g} s" if event["wait"] else "Restarting"
    size = len(verdict["results"]) + len(verdict["bystanders"])
    return f"Attempt {verdict['attempt'] + 1} failed: {headline(cause, size).rstrip('.')}. {outlook}."


def _styled(text: str, fg: str | None = None, bold: bool | None = None, dim: bool | None = None) -> str:
    return click.style(text, fg=fg, bold=bold, dim=dim) if _has_colour() else text


def _has_colour() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
