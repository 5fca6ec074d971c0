"""`gangflow update` sends a script's edited files to its gang, and `gangflow code` shows what each attempt ran."""

import os
from typing import Any

import click

from gangflow.cli.files import any_run
from gangflow.cli.running import TerminalListener
from gangflow.cli.shared import examples, store_options, table
from gangflow.cli.terminal.display import Terminal
from gangflow.core.records import Ref, Start
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.runner.script.update import Update, until_taken
from gangflow.store import archives, code_versions, lookup
from gangflow.store.blobs import Blobs
from gangflow.store.description import package_of
from gangflow.store.location import locate, open_checked
from gangflow.store.runs import RunRecords


@click.command(epilog=examples("gangflow update train", "gangflow update train/1798202004243840 --include vocab.json"))
@click.argument("run")
@click.option("--include", multiple=True, metavar="PATH", help="From now on, also send this file or folder.")
@click.option("--exclude", multiple=True, metavar="PATH", help="From now on, keep this file or pattern back.")
@click.option("--force", is_flag=True, help="Restart even if no file has changed, or one does not compile here.")
@store_options
def update(run: str, include: tuple[str, ...], exclude: tuple[str, ...], force: bool, **where: Any) -> None:
    """Restart a script's gang with your edited files, from its checkpoint and in the same pods."""
    settings = Settings.load()
    store = open_checked(locate(settings, where["datastore"], where["datastore_root"]))
    records = lookup.own_run(store, run, settings.user())
    version = Update(records, include, exclude).send(settings.user(), force, TerminalListener(Terminal()))
    click.echo(f"Update {version['number']} of run {records}: {version['changes']}.")
    attempt = until_taken(records, version["number"])
    if attempt is None:
        click.echo("The gang is not ready to start yet. Its next attempt will have the update.")
    else:
        click.echo(f"Attempt {attempt + 1} has begun with it.")


@click.command(epilog=examples("gangflow code train", "gangflow code train --attempt 1 before"))
@click.argument("run")
@click.argument("folder", required=False)
@click.option("--attempt", type=click.IntRange(min=1), metavar="N", help="From 1; the last by default.")
@store_options
def code(run: str, folder: str | None, attempt: int | None, **where: Any) -> None:
    """List the code that each attempt of a script ran, or write the files of any run into a new FOLDER."""
    records = any_run(run, where)
    about = records.run()
    if about["kind"] != "script":
        if attempt or not folder:
            raise GangflowError(f"Run {records} is a {about['kind']}'s, whose code never changes. Give only a FOLDER.")
        return _extract(records, package_of(records, about), folder, f"run {records}")
    numbers = sorted(records.attempts_of(records.flow).started)
    if not numbers or (attempt and attempt - 1 not in numbers):
        raise GangflowError(f"Run {records} has no such attempt. It has begun {len(numbers)}.")
    starts = [records.start(records.flow, number).require() for number in ([attempt - 1] if attempt else numbers)]
    if folder:
        package = code_versions.package_of(records, starts[-1])
        return _extract(records, package, folder, f"attempt {starts[-1]['attempt'] + 1}")
    click.echo(table([["ATTEMPT", "UPDATE", "PACKAGE", "CHANGES"], *(_cells(records, start) for start in starts)]))


def _cells(records: RunRecords, start: Start) -> list[str]:
    number = start.get("version", 0)
    package = code_versions.package_of(records, start)
    changes = records.code_versions[number].require()["changes"] if number else ""
    in_place = records.attempt_code[start["attempt"]].read()
    if in_place and in_place["changes"]:
        changes = in_place["changes"]
    return [str(start["attempt"] + 1), str(number or "-"), package["sha"][:12] if package else "-", changes]


def _extract(records: RunRecords, package: Ref | None, folder: str, what: str) -> None:
    if not package:
        raise GangflowError(f"No copy of the code of {what} was stored.")
    archive = b"".join(Blobs(records.store).read(package))
    try:
        os.makedirs(folder)
        archives.unpack(archive, folder)
    except OSError as error:
        raise GangflowError(f"Cannot write to {folder}: {error.strerror}. Name a new folder.") from None
    click.echo(f"Wrote the code of {what} to {folder}.", err=True)
