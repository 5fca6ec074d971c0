"""`gangflow ls` and `gangflow cp`: the files that a script's run has stored."""

import os
import time
from typing import Any

import click

from gangflow.cli.shared import examples, json_option, print_json, store_options, table
from gangflow.core.folders import Entry, describe, describe_size, size_of
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.gang.durable import copying, reading
from gangflow.store import lookup
from gangflow.store.commands import command
from gangflow.store.location import locate, open_checked, open_store
from gangflow.store.runs import RunRecords


@click.command(epilog=examples("gangflow ls train", "gangflow ls train out/step-100 --json"))
@click.argument("run")
@click.argument("path", default=".")
@json_option
@store_options
def ls(run: str, path: str, as_json: bool, **where: Any) -> None:
    """List the files that a script's run has stored, all or those under PATH. The run may still be going."""
    records = script_run(run, where)
    entries = copying.under(reading.retrying(lambda: reading.all_files(records)), os.path.normpath(path), records)
    filled = {name.rpartition("/")[0] for name in entries}
    rows = [_row(name, entry) for name, entry in sorted(entries.items()) if name not in filled]
    if as_json:
        return print_json(rows)
    if not rows:
        return click.echo(f"Run {records} has stored no files.", err=True)
    click.echo(table([["SIZE", "MODIFIED", "PATH"], *map(_cells, rows)]))


@click.command(epilog=examples("gangflow cp train:out/model.pt .", "gangflow cp train/1798202004243840:out results"))
@click.argument("source", metavar="RUN:PATH")
@click.argument("destination", metavar="DEST")
@store_options
def cp(source: str, destination: str, **where: Any) -> None:
    """Copy a file or a folder out of a script's run, as `cp -r` would. A file in the way is kept, and named."""
    run, colon, path = source.partition(":")
    if not colon:
        store = open_store(locate(Settings.load(), where["datastore"], where["datastore_root"]))
        listing = command(store, "ls", run)
        raise GangflowError(f"Give the run and a path in it, as in {run}:out. `{listing}` lists the paths.")
    records = script_run(run, where)
    try:
        copied = copying.copy(records, path, destination, lambda text: click.echo(text, err=True))
    except OSError as error:
        raise GangflowError(f"Cannot write to {destination}: {error.strerror}. Name another place.") from None
    click.echo(f"Copied {describe(copied)} to {destination}.", err=True)


def any_run(spec: str, where: dict[str, Any]) -> RunRecords:
    """Return the run that a command which only reads is given."""
    settings = Settings.load()
    store = open_checked(locate(settings, where["datastore"], where["datastore_root"]))
    return lookup.any_run(store, spec, settings.user(), lambda text: click.echo(text, err=True))


def script_run(spec: str, where: dict[str, Any]) -> RunRecords:
    """Return the same, but raise unless it is a script's."""
    records = any_run(spec, where)
    kind = records.run()["kind"]
    if kind != "script":
        raise GangflowError(f"Only a script's run stores files, and {records} is a {kind}'s. Name another.")
    return records


def _row(name: str, entry: Entry) -> dict[str, Any]:
    modified = entry["mtime"] / 1e9 if "mtime" in entry else None
    return {
        "path": name,
        "kind": entry["kind"],
        "size": size_of(entry),
        "time": modified,
        "target": entry.get("target"),
    }


def _cells(row: dict[str, Any]) -> list[str]:
    if row["kind"] == "file":
        return [
            describe_size(row["size"]),
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"])),
            row["path"],
        ]
    return ["", "", f"{row['path']} -> {row['target']}" if row["target"] else f"{row['path']}/"]
