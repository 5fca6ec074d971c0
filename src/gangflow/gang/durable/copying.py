"""Copies a file or a folder out of a script's run, for `gangflow cp` and for the client."""

import os
from collections.abc import Callable

from gangflow.core.folders import Entries
from gangflow.exception import GangflowError
from gangflow.gang.durable import reading
from gangflow.gang.durable.layout import Layout
from gangflow.gang.durable.restore import Restorer, SetAside
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords


def copy(records: RunRecords, path: str, destination: str, say: Callable[[str], None]) -> Entries:
    """Copy as `cp -r` would, and return what was copied. A file in the way is kept, and `say` is told where."""
    return reading.retrying(lambda: _copy(records, os.path.normpath(path), destination, say))


def under(entries: Entries, path: str, records: RunRecords) -> Entries:
    """Return the entries at or below the path. Raises if there are none."""
    if path == ".":
        return entries
    found = {name: entry for name, entry in entries.items() if name == path or name.startswith(f"{path}/")}
    if not found:
        raise GangflowError(f"Run {records} has stored nothing at {path}. {on_run(records, 'ls')} lists what it has.")
    return found


def _copy(records: RunRecords, path: str, destination: str, say: Callable[[str], None]) -> Entries:
    entries = under(reading.all_files(records), path, records)
    last = reading.inside(path).rpartition("/")[2] or "."
    is_into = os.path.isdir(destination) or destination.endswith("/")
    target = os.path.normpath(os.path.join(destination, last) if is_into else destination)
    if path in entries and entries[path]["kind"] != "folder":
        folder, name = os.path.split(target)
        layout = Layout({"to": folder or "."})
        wanted = {f"to/{name}": entries[path]}
    else:
        start = 0 if path == "." else len(path) + 1
        layout = Layout({"to": target, **({path: target} if path != "." else {})})  # the second, for its links
        wanted = {f"to/{reading.inside(name[start:])}": entry for name, entry in entries.items() if name != path}
    set_aside = SetAside(layout, records.id)
    Restorer(layout, records.store, set_aside).restore(wanted)
    for text in set_aside.notices():
        say(text)
    return wanted
