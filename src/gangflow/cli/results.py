"""`python flow.py dump` and `logs`: what tasks have left."""

import pickle
import sys
from collections.abc import Callable
from datetime import timezone
from pathlib import Path
from typing import Any, TypeVar

import click

from gangflow.cli.invocation import Invocation
from gangflow.cli.shared import examples
from gangflow.client import Step, Task, scope
from gangflow.exception import GangflowError, nearest
from gangflow.store import logs as stored_logs
from gangflow.store.commands import command
from gangflow.store.logs.scrubbing import erase_failures
from gangflow.store.runs import RunRecords

F = TypeVar("F", bound=Callable[..., Any])
_path = click.argument("path", metavar="RUN/STEP[/TASK]")
_attempt = click.option("--attempt", type=click.IntRange(min=0), help="Counted from 0. The latest by default.")


def tasks_named(invocation: Invocation, path: str, attempt: int | None = None) -> list[Task]:
    """Return any user's tasks at that path, oldest first. A step's tasks that never had the attempt are left out."""
    flow = invocation.flow.__name__
    store = scope.opened(invocation.store)
    parts = path.removeprefix(f"{flow}/").split("/")
    if len(parts) not in (2, 3) or not all(parts):
        listing = command(store, "ps", "--all")
        raise click.UsageError(f"Give RUN/STEP or RUN/STEP/TASK, not '{path}'. `{listing}` lists the runs.")
    pathspec = "/".join([flow, *parts])
    if len(parts) == 3:
        return [Task(pathspec, attempt, False, _store=store)]
    tasks = list(Step(pathspec, None, False, _store=store))[::-1]
    if attempt is None:
        return tasks
    having = [task for task in tasks if attempt <= task.current_attempt] or tasks
    return [Task(task.pathspec, attempt, False, _store=store) for task in having]


@click.command(
    epilog=examples(
        "python flow.py dump 1798202004243840/end", "python flow.py dump 1798202004243840/train --include loss,epoch"
    )
)
@_path
@click.option("--include", metavar="A,B", help="Only these artifacts.")
@click.option("--private/--no-private", help="Also those whose names begin with `_`.")
@click.option("--max-value-size", default=1000, show_default=True, help="Of a larger one, print only size and type.")
@click.option("--file", type=click.Path(dir_okay=False, path_type=Path), help="Pickle the values there instead.")
@click.pass_obj
def dump(
    invocation: Invocation, path: str, include: str | None, private: bool, max_value_size: int, file: Path | None
) -> None:
    """Print the artifacts of a step's tasks, or of one task."""
    tasks = {task: task._refs() for task in tasks_named(invocation, path)}
    included = {name.strip() for name in (include or "").split(",")} - {""}
    known = {name for refs in tasks.values() for name in refs}
    unknown = sorted(included - known)
    if unknown:
        raise GangflowError(f"{path} has no artifact '{unknown[0]}'. {nearest(unknown[0], known)}")
    values = {}
    for task, refs in tasks.items():
        if included:
            names = sorted(included & refs.keys())
        else:
            names = sorted(name for name in refs if private or not name.startswith("_"))
        if file:
            values[task.pathspec.partition("/")[2]] = {name: task[name].data for name in names}
            continue
        _announce(invocation, f"Artifacts of {task.pathspec}")
        for name in names:
            size = refs[name]["size"]
            kind = refs[name]["type"].removeprefix("builtins.")
            value = task[name].data if size <= max_value_size else "(too large; see --max-value-size)"
            click.echo(f"{click.style(name, bold=True)} [size: {size} type: {kind}] = {value}")
    if file:
        try:
            file.write_bytes(pickle.dumps(values))
        except OSError as error:
            raise GangflowError(f"--file {file} cannot be written: {error.strerror}.") from None
        _announce(invocation, f"The artifacts are in {file}, as a dict by RUN/STEP/TASK and name.")


class _ShowByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if not args or args[0] in (*self.commands, "--help") else ["show", *args])


@click.group(cls=_ShowByDefault, epilog=examples("python flow.py logs 1798202004243840/train"))
def logs() -> None:
    """Print or erase tasks' output. `logs RUN/STEP` is `logs show RUN/STEP`."""


def _stream_options(command: F) -> F:
    for name in ("both", "stderr", "stdout"):
        text = "Both streams, which is the default." if name == "both" else f"Only {name}."
        command = click.option(f"--{name}/--no-{name}", default=None, help=text)(command)
    return command


def _streams(both: bool | None, **given: bool | None) -> list[str]:
    chosen = [stream for stream in ("stdout", "stderr") if given[stream]]
    return chosen if chosen and not both else [stream for stream in ("stdout", "stderr") if given[stream] is not False]


@logs.command(epilog=examples("python flow.py logs show 1798202004243840/train --stderr --attempt 0"))
@_path
@_stream_options
@click.option("--timestamps/--no-timestamps", help="Put the local time before each line.")
@_attempt
@click.pass_obj
def show(invocation: Invocation, /, path: str, timestamps: bool, attempt: int | None, **streams: Any) -> None:
    """Print the output of a step's tasks, or of one task."""
    for task in tasks_named(invocation, path, attempt):
        for stream in _streams(**streams):
            _announce(invocation, f"{stream} of {task.pathspec}, attempt {task.current_attempt}")
            for time, line in task.loglines(stream):
                local = time.replace(tzinfo=timezone.utc).astimezone().replace(tzinfo=None)
                click.echo(f"{local.isoformat(' ', 'milliseconds')} {line}" if timestamps else line)


@logs.command(epilog=examples("python flow.py logs scrub 1798202004243840/train --all"))
@_path
@_stream_options
@_attempt
@click.option("--latest/--all", default=True, help="The latest attempt, or all of them.")
@click.option("--include-not-done", is_flag=True, help="Also attempts that have not ended, and may write more.")
@click.pass_obj
def scrub(
    invocation: Invocation, /, path: str, attempt: int | None, latest: bool, include_not_done: bool, **streams: Any
) -> None:
    """Erase the stored output of a step's tasks, or of one task. With standard error goes the text of failures."""
    if attempt is not None and not latest:
        raise click.UsageError("Give either --attempt or --all.")
    chosen = _streams(**streams)
    skipped = False
    failed: dict[str, tuple[RunRecords, list[tuple[str, int]]]] = {}  # by the run that did the work
    for task in tasks_named(invocation, path, attempt):
        for each in task._attempts()[-1 if latest else 0 :]:
            which = f"{task.pathspec}, attempt {each.number}"
            has_ended = bool(each.verdict or each.records.end())
            if not has_ended and not include_not_done:
                skipped = True
                click.echo(f"{which}, has not ended. To erase what it has so far, add --include-not-done.", err=True)
                continue
            stored_logs.of_task(each.records, task.id, each.number).scrub(chosen, has_ended)
            _announce(invocation, f"Erased {' and '.join(chosen)} of {which}.")
            if "stderr" in chosen and (each.caught or (each.verdict and each.verdict["cause"])):
                _, attempts = failed.setdefault(each.records.id, (each.records, []))
                attempts.append((task.id, each.number))
    for records, attempts in failed.values():
        erase_failures(records, attempts)
    sys.exit(1 if skipped else 0)


def _announce(invocation: Invocation, text: str) -> None:
    if not invocation.given["quiet"]:
        click.secho(text, dim=True, err=True)
