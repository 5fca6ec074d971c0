"""`gangflow show` prints how a run was started, and `gangflow diff` how two runs differ."""

from typing import Any

import click

from gangflow.cli.files import any_run
from gangflow.cli.shared import examples, json_option, print_json, printable, runs_like, store_options, table
from gangflow.core.records import MASK, Run
from gangflow.runner import api
from gangflow.store import code_changes, description
from gangflow.store.code_changes import Change
from gangflow.store.runs import RunRecords

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_ABSENT = "(none)"
_WIDEST = 100  # characters of a row's name and texts, beyond which each text gets a line


@click.command(epilog=examples("gangflow show train", "gangflow show train/1798202004243840 --json"))
@click.argument("run", shell_complete=runs_like)
@json_option
@store_options
def show(run: str, as_json: bool, **where: Any) -> None:
    """Print a run's command or parameters, its options, its commit, its code and its images."""
    records = any_run(run, where)
    about = records.run()
    rows = {"run": "", "state": api.state_of(records).value} | description.describe(records, about)
    if as_json:
        images = list(records.images.read_all().values())
        more = {"parameters": description.parameters_of(about), "launch": about.get("launch"), "images": images}
        return print_json({"run": rows["run"], "state": rows["state"], "record": rows, **more})
    click.echo(table(list(rows.items())))


@click.command(epilog=examples("gangflow diff 1798202004243840 train", "gangflow diff baseline wide --name-only"))
@click.argument("first", metavar="RUN", shell_complete=runs_like)
@click.argument("second", metavar="RUN", shell_complete=runs_like)
@click.option("--name-only", is_flag=True, help="Name the files that differ, without their lines.")
@json_option
@store_options
def diff(first: str, second: str, name_only: bool, as_json: bool, **where: Any) -> None:
    """Show how two runs differ: in their commands, parameters, options, commits, images and code."""
    old, new = [(records, records.run()) for records in (any_run(first, where), any_run(second, where))]
    rows = description.compare([old, new])
    changes = code_changes.between(old, new)
    rows.pop("code", None)  # its files say more
    if as_json:
        files = None if changes is None else [change._asdict() for change in changes]
        return print_json({"runs": [str(old[0]), str(new[0])], "differences": rows, "code": files})
    click.echo(_side_by_side([str(old[0]), str(new[0])], rows))
    for text in _limits([old, new], changes):
        click.echo(text)
    for change in changes or ():
        _print_change(change, name_only)


def _side_by_side(runs: list[str], rows: dict[str, list[str | None]]) -> str:
    """Return the table of differences. Long texts stand one above the other, after it."""
    if not rows:
        return f"Runs {runs[0]} and {runs[1]} agree in all that is recorded of their start."
    cells = [[name, *(text or _ABSENT for text in texts)] for name, texts in rows.items()]
    short = [row for row in cells if max(map(len, row[1:])) * 2 + len(row[0]) <= _WIDEST]
    lines = [table([["", *runs], *short])]
    for name, before, after in (row for row in cells if row not in short):
        lines += ["", printable(name), _coloured(f"- {printable(before)}"), _coloured(f"+ {printable(after)}")]
    return "\n".join([*lines, ""])


def _limits(runs: list[tuple[RunRecords, Run]], changes: list[Change] | None) -> list[str]:
    """Return what to say of the code, and of what could not be compared."""
    texts = []
    launches = [run["launch"] for _, run in runs if "launch" in run]
    parameters = [text for _, run in runs for text in description.parameters_of(run).values()]
    if any(launch["masked"] for launch in launches) or any(MASK in text for text in parameters):
        texts.append(f"What is shown as {MASK} is not compared.")
    if changes is None:
        lacking = [str(records) for records, run in runs if not description.package_of(records, run)]
        return [*texts, f"The code is not compared, since none is stored for {' and '.join(lacking)}."]
    if changes and len({launch["code"]["is_sent"] for launch in launches if launch["code"]}) > 1:
        texts.append("One run was local, so its copy of the code lacks large files.")
    return texts if changes else [*texts, "The code is the same."]


def _print_change(change: Change, name_only: bool) -> None:
    is_opaque = change.kind == "changed" and not change.lines and not name_only
    click.secho(f"{change.kind} {printable(change.path)}{' (binary or large)' if is_opaque else ''}", bold=True)
    for line in [] if name_only else change.lines:
        click.echo(_coloured(printable(line.expandtabs())))


def _coloured(line: str) -> str:
    return click.style(line, fg=_COLOURS.get(line[:1]))
