"""Words a hold, with the commands that can be pasted into another terminal meanwhile."""

import os
import time
from pathlib import Path
from typing import Any

from gangflow.cli.terminal import report
from gangflow.core.records import Hold, Verdict
from gangflow.runner.api import Status
from gangflow.runner.code import copies
from gangflow.store import code_versions
from gangflow.store.commands import command
from gangflow.store.runs import RunRecords


def until(moment: float) -> str:
    """Say when a hold ends, with the date if that is another day."""
    end = time.localtime(moment)
    is_today = end[:3] == time.localtime()[:3]
    return time.strftime("held until %H:%M:%S" if is_today else "held until %Y-%m-%d %H:%M:%S", end)


def fields(status: Status) -> dict[str, Any]:
    """Return what holds add to a run's row in `ps`. A run with a task that runs keeps its state."""
    if not status.holds:
        return {}
    found: dict[str, Any] = {"held_until": {task: hold["until"] for task, hold in status.holds.items()}}
    if not status.tasks:
        found["state"] = "held"
        found["waits_for"] = until(min(found["held_until"].values()))
    return found


def summary(records: RunRecords, task: str, hold: Hold) -> str:
    """Return a line on a hold, and its commands."""
    verdict = records.verdict(task, hold["attempt"]).require()
    return f"{_heading(records, task, hold)}\n{commands(records, task, verdict)}"


def explanation(records: RunRecords, task: str, hold: Hold) -> str:
    """Return the same, with the failure in full."""
    verdict = records.verdict(task, hold["attempt"]).require()
    assert verdict["cause"]
    size = len(records.start(task, hold["attempt"]).require()["members"])
    details = report.details(verdict["cause"], verdict["bystanders"], size)
    return "\n\n".join([_heading(records, task, hold), details, commands(records, task, verdict)])


def _heading(records: RunRecords, task: str, hold: Hold) -> str:
    what = f"Run {records}" if task == records.flow else f"Task {task} of run {records}"
    return f"{what} has failed, and is {until(hold['until'])}."


def commands(records: RunRecords, task: str, verdict: Verdict) -> str:
    """Return indented lines that say what can be done with a held task."""
    is_script = records.run()["kind"] == "script"
    store = records.store
    rank = verdict["cause"].get("rank", 0) if verdict["cause"] else 0
    chosen = [] if is_script else ["--task", task]
    lines = [f"Look inside:      {command(store, 'exec', '-it', records, *chosen, '--rank', rank, '--', 'bash')}"]
    if is_script:
        lines.append(f"Send your edits:  {command(store, 'update', records, folder=_elsewhere(records))}")
    lines.append(f"Let it fail now:  {command(store, 'stop', records)}")
    return "\n".join(f"  {line}" for line in lines)


def _elsewhere(records: RunRecords) -> str | None:
    """Return the folder that an update must come from, unless the user's shell is in it. It never is in a new copy."""
    version = code_versions.current(records)
    folder = version["source"]["folder"] if version else os.getcwd()
    return folder if copies.around(Path(folder)) or not Path.cwd().is_relative_to(folder) else None
