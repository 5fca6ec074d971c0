"""Follows a run through the store alone, for `gangflow logs` and `gangflow attach`."""

import contextlib
import heapq
import re
import time
from collections.abc import Callable, Iterator
from datetime import datetime

from gangflow.cli.terminal.display import Terminal
from gangflow.cli.terminal.report import debug_command
from gangflow.cli.terminal.text import Printer
from gangflow.core import values
from gangflow.core.debug import ignoring
from gangflow.core.events import Event, alert_text
from gangflow.core.task_ids import split_task_id, step_name
from gangflow.runner import event_log, holds
from gangflow.runner.api import State, owner_waits, state_of
from gangflow.store import logs, metrics
from gangflow.store.commands import on_run
from gangflow.store.logs.merge import Positions
from gangflow.store.runs import RunRecords

_ASK_SECONDS = 10.0
_TRAINING_SECONDS = 1.5
_FOLDING_SECONDS = 1.5  # each rank stores its lines once a second


def lost(records: RunRecords) -> str:
    """Return the sentence for a run whose launcher is lost."""
    stop = f"{on_run(records, 'stop')} ends it"
    if records.run()["kind"] == "manifest":
        return f"Run {records} has lost its launcher. {stop}."
    return f"Run {records} has lost its launcher. {on_run(records, 'resume')} takes it over, and {stop}."


def moment_of(text: str) -> float:
    """Parse `--since`: an age, or a date and time, which is local unless it has a zone."""
    with ignoring(ValueError):
        return time.time() - values.duration(text)
    try:
        return datetime.fromisoformat(re.sub(r"[Zz]$", "+00:00", text.strip())).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is no time. Give an age such as 10m or 2h, or '2026-01-31 14:00'.") from None


class Follower:
    """Shows a run's stored output, and if asked its events, as they arrive."""

    def __init__(
        self, records: RunRecords, is_chosen: Callable[[str, int], bool], with_events: bool, ranks: str | None = None
    ) -> None:
        self._records = records
        self._is_chosen = is_chosen
        self._with_events = with_events
        self._about = records.run()
        self.terminal = Terminal(False, ranks, _FOLDING_SECONDS)
        self._is_owned = bool(records.owner.read())
        self._gangs = {
            step["next"][0] for step in self._about["graph"]["steps"].values() if step["transition"] == "gang"
        }
        self._positions = Positions()
        self._start: tuple[float | None, int | None] | None = None
        self._events: set[str] = set()
        self._waits: list[str] = []

    def skip(self, since: float | None, tail: int | None) -> None:
        """Begin with the output from the time `since` on, and of what is stored now with only the last `tail` lines."""
        self._start = (since, tail)

    def follow(self) -> None:
        """Show the run until it ends, or its owner ends without it. A lost launcher may yet be replaced."""
        with contextlib.ExitStack() as stack:
            if self._with_events and self._about["kind"] != "manifest":
                stack.enter_context(self.terminal).begin(self._records, self._about)
            self._follow()

    def _follow(self) -> None:
        is_owned = self._is_owned
        asked = -_ASK_SECONDS
        trained = -_TRAINING_SECONDS
        while True:
            is_last = bool(self._records.end())
            self.catch_up()
            if is_last:
                return
            if self._with_events and time.monotonic() - trained > _TRAINING_SECONDS:
                trained = time.monotonic()
                self._show_training()
            if not is_owned or time.monotonic() - asked > _ASK_SECONDS:  # that is a request to the cluster
                asked = time.monotonic()
                if state_of(self._records) is State.LOST:
                    self.terminal.show({"kind": "notice", "text": lost(self._records)})
                    if is_owned:
                        return
                elif is_owned and self._with_events:
                    self._show_waits()
            time.sleep(0.5)

    def _show_training(self) -> None:
        for task, latest in metrics.of_running_tasks(self._records).items():
            self.terminal.show_progress(task, latest["progress"])
            for text in () if self._is_owned else latest["notices"]:  # an owner stores them as events
                if f"{task} {text}" not in self._events:
                    self._events.add(f"{task} {text}")
                    self.terminal.show({"kind": "notice", "task": task, "text": text})

    def _show_waits(self) -> None:
        waits = owner_waits(self._records)
        for text in waits:
            if text not in self._waits:
                self.terminal.show({"kind": "notice", "text": text})
        self._waits = waits

    def catch_up(self) -> None:
        """Show what is new in the store, in the order of time."""
        if self._with_events:
            events = sorted(self._unseen_events(), key=lambda each: each[0])
            for moment, event in heapq.merge(events, self._unseen_output(), key=lambda each: each[0]):
                self.terminal.show(event, moment)
        else:
            with contextlib.closing(Printer()) as printer:
                for _, event in self._unseen_output():
                    printer.print(event["task"], event["rank"], event["lines"])

    def _unseen_output(self) -> Iterator[tuple[float, Event]]:
        writers = {log: self._writer_of(log) for log in logs.of_run(self._records)}
        chosen = [log for log, (task, rank) in writers.items() if self._is_chosen(task, rank or 0)]
        if self._start:
            self._positions.seek(chosen, *self._start)
            self._start = None
        for log, lines in self._positions.read(chosen):
            task, rank = writers[log]
            yield lines[0][0], {"kind": "output", "task": task, "rank": rank, "lines": lines}

    def _writer_of(self, log: logs.Log) -> tuple[str, int | None]:
        """Return the task that wrote a log, and the rank if that task is a gang."""
        kind = self._about["kind"]
        if kind == "manifest":
            return log.task_id, None
        task, rank = split_task_id(log.task_id)
        is_gang = kind == "script" or step_name(task) in self._gangs
        return task, rank if is_gang else None

    def _unseen_events(self) -> Iterator[tuple[float, Event]]:
        if not self._is_owned:
            yield from _implied(self._records, self._events)
            yield from _held(self._records, self._events)
            yield from _alerts(self._records, self._events)
            return
        for moment, event in event_log.unseen(self._records, self._events):
            step = self._about["graph"]["steps"].get(step_name(event.get("task", "")), {})
            if event["kind"] in ("finished", "reused") and step.get("transition") == "foreach":
                event["verdict"] = self._records.verdicts(event["task"])[-1]  # the stored event lacks the elements
            yield moment, event


def _held(records: RunRecords, seen: set[str]) -> Iterator[tuple[float, Event]]:
    """Yield an event for each hold that has begun."""
    for task, hold in holds.of_run(records).items():
        name = f"{task} is held after {hold['attempt']}"
        if name not in seen and not records.end():
            seen.add(name)
            verdict = records.verdict(task, hold["attempt"]).require()
            yield verdict["time"], {"kind": "held", "task": task, "verdict": verdict, "until": hold["until"]}


def _alerts(records: RunRecords, seen: set[str]) -> Iterator[tuple[float, Event]]:
    """Yield a notice for each alert whose kind and ranks are new for its task."""
    for task, alert in records.present_alerts():
        key = f"{task} {alert['kind']} {alert['ranks']}"
        if key not in seen:
            seen.add(key)
            text = alert_text(alert)
            if alert["kind"] == "debugger":
                text += f" Attach with: {debug_command(records)}"
            yield alert["time"], {"kind": "notice", "task": task, "text": text}


def _implied(records: RunRecords, seen: set[str]) -> Iterator[tuple[float, Event]]:
    """Yield the events that the records of attempts imply, since a launcher on a terminal stores none."""
    for task, numbers in records.attempts_by_task().items():
        for number in sorted(numbers.started):
            place = records.start(task, number)
            if place.key in seen:
                continue
            seen.add(place.key)
            if number:
                failed = records.verdict(task, number - 1).require()
                yield failed["time"], {"kind": "restarting", "task": task, "verdict": failed, "wait": 0}
            start = place.require()
            nodes = [member.get("kubernetes-node-name") or member["host"] for member in start["members"]]
            yield start["time"], {"kind": "started", "task": task, "attempt": number, "nodes": nodes}
        for number in sorted(numbers.concluded):
            record = records.verdict(task, number)
            if record.key in seen:
                continue
            seen.add(record.key)
            if number and number not in numbers.started:
                failed = records.verdict(task, number - 1).require()
                yield failed["time"], {"kind": "caught", "task": task, "verdict": failed, "wait": 0}
            verdict = record.require()
            if not verdict["cause"]:
                is_own = verdict["made_by"] == records.id
                yield verdict["time"], {"kind": "finished" if is_own else "reused", "task": task, "verdict": verdict}
