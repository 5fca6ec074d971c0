"""Gathers what the page that compares runs shows: how their records, their code and their curves differ."""

import functools
from typing import Any

from gangflow.cli.web import labels
from gangflow.cli.web.charts import STYLES
from gangflow.cli.web.compared_curves import ComparedCurves, RunCurves
from gangflow.cli.web.listing import Entry
from gangflow.cli.web.responses import BadRequest, NotFound, Request
from gangflow.store import code_changes, description, fetching
from gangflow.store.base import Store

_MOST_FILES = 200
_MOST_LINES = 2000  # of all files' changes
_REMEMBERED_CHANGES = 4


def chosen(request: Request) -> list[str]:
    """Return the runs that the address names, each as NAME/ID. There are no more than have lines of their own kind."""
    named = request.texts("run")
    if not 2 <= len(named) <= STYLES:
        raise BadRequest(f"Choose from 2 to {STYLES} runs in the list to compare them, not {len(named)}.")
    return named


class Comparisons:
    """Compares runs. It keeps the last changes of code, which a live page would have fetched and compared each time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changes: dict[tuple[str, ...], list[code_changes.Change] | None] = {}

    def of(self, request: Request, entries: list[Entry]) -> dict[str, Any]:
        """Return the values for the page's template. Runs are put in order, the oldest first."""
        entries = sorted(entries, key=lambda entry: entry.run["time"])
        names = _names(entries)
        task = request.text("task")
        reads = [
            functools.partial(RunCurves.read, it.records, name, task) for it, name in zip(entries, names, strict=True)
        ]
        curves = ComparedCurves(
            fetching.each(self._store, lambda read: read(), reads),
            request.text("q").strip(),
            is_by_time=bool(request.choice("by", ["time"])),
            is_logarithmic=bool(request.choice("scale", ["log"])),
        )
        if task and task not in curves.tasks:
            raise NotFound(f"None of these runs has a task '{task}' with metrics.")
        return {
            "entries": entries,
            "names": names,
            "rows": _rows(entries),
            "curves": curves,
            "changes": self._code_changes(*entries) if len(entries) == 2 else None,
            "most_files": _MOST_FILES,
        }

    def _code_changes(self, old: Entry, new: Entry) -> list[code_changes.Change] | None:
        packages = [description.package_of(entry.records, entry.run) for entry in (old, new)]
        key = (str(old.records), str(new.records), *(package["sha"] for package in packages if package))
        known = self._changes  # another thread may replace it
        if key not in known:
            changes = code_changes.between((old.records, old.run), (new.records, new.run))
            known = dict(list(known.items())[1 - _REMEMBERED_CHANGES :]) | {key: changes and _shortened(changes)}
            self._changes = known
        return known[key]


def _rows(entries: list[Entry]) -> dict[str, list[str | None]]:
    """Return the differences, with parameters and arguments first. Whole commands are left out if those say it all."""
    rows = description.compare([(entry.records, entry.run) for entry in entries])
    inputs = {name: texts for name, texts in rows.items() if name.startswith(("parameter ", "argument ", "swept "))}
    programs = {description.command_of(entry.run).partition(" ")[0] for entry in entries}
    if inputs and len(programs) == 1 and programs != {"-m"}:
        rows.pop("command", None)
    return inputs | rows


def _names(entries: list[Entry]) -> list[str]:
    """Name each run by what it was given if that tells them all apart, and else by its id too."""
    has_one_name = len({entry.records.flow for entry in entries}) == 1
    given = [label.differing for label in labels.of_runs([entry.run for entry in entries])]
    if has_one_name and all(given) and len(set(given)) == len(given):
        return given
    ids = [entry.records.id if has_one_name else str(entry.records) for entry in entries]
    return [f"{run} {text}".strip() for run, text in zip(ids, given, strict=True)]


def _shortened(changes: list[code_changes.Change]) -> list[code_changes.Change]:
    """Keep the first lines of all changes."""
    kept = []
    room = _MOST_LINES
    for change in changes:
        lines = change.lines[:room]
        room -= len(lines)
        if len(lines) < len(change.lines):
            lines.append(f"… and {len(change.lines) - len(lines):,} more lines, which `gangflow diff` prints")
        kept.append(change._replace(lines=lines))
    return kept
