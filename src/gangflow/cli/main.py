"""The `gangflow` command: look at runs, and into them, from any terminal that has the same store."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any

import click

from gangflow.cli.following import Follower, lost, moment_of
from gangflow.cli.operator import operator
from gangflow.cli.run import check, run_command
from gangflow.cli.running import exit_code
from gangflow.cli.shared import (
    ExplainingGroup,
    debug_option,
    examples,
    json_option,
    local_time,
    print_json,
    ranks_option,
    runs_like,
    store_options,
    table,
)
from gangflow.cli.terminal import holding, report, training
from gangflow.cli.terminal.display import Terminal
from gangflow.core.records import Start, leader_of
from gangflow.core.settings import Settings
from gangflow.core.task_ids import EXIT_HOOK, label_of, step_name
from gangflow.exception import GangflowError, nearest
from gangflow.gang.backends import control
from gangflow.kube.login.prompts import can_read_terminal
from gangflow.runner import api, goodput, holds
from gangflow.store import catalog, commands, left_nodes, lookup
from gangflow.store.base import Store
from gangflow.store.commands import on_run
from gangflow.store.location import locate, open_checked
from gangflow.store.runs import RunRecords
from gangflow.store.warm import warm_rows

_LATER = {
    "code": "gangflow.cli.update:code",
    "completion": "gangflow.cli.completion:completion",
    "config": "gangflow.cli.config:config",
    "cp": "gangflow.cli.files:cp",
    "deploy": "gangflow.cli.deploy:deploy_file",
    "diff": "gangflow.cli.record:diff",
    "doctor": "gangflow.cli.doctor.command:doctor",
    "driver-role": "gangflow.cli.deploy:driver_role",
    "gc": "gangflow.cli.gc:gc",
    "ls": "gangflow.cli.files:ls",
    "nodes": "gangflow.cli.nodes:nodes",
    "show": "gangflow.cli.record:show",
    "rerun": "gangflow.cli.again:rerun",
    "resume": "gangflow.cli.again:resume",
    "ui": "gangflow.cli.ui:ui",
    "update": "gangflow.cli.update:update",
}
_STATES = [*(state.value for state in api.State), "held", "warm"]
_TRAINING_TASKS = 8  # of one run, in `ps`
_task = click.option("--task", help="A task, or a step, if the run has several.")


@click.group(
    cls=ExplainingGroup,
    later=_LATER,
    epilog=examples(
        "gangflow run --nodes 2 --nproc-per-node 4 train.py", "gangflow why", "gangflow doctor", "gangflow run --help"
    ),
)
@click.version_option(package_name="gangflow")
@debug_option
def main() -> None:
    """Run scripts, manifests and flows as gangs, and look at runs. RUN is NAME/ID, ID, or NAME for your newest."""


main.add_command(run_command)
main.add_command(check)
main.add_command(operator)


def _store(datastore: str | None, datastore_root: str | None) -> Store:
    return open_checked(locate(Settings.load(), datastore, datastore_root))


def _own_run(spec: str, where: dict[str, Any]) -> RunRecords:
    return lookup.own_run(_store(**where), spec, Settings.load().user())


def _any_run(spec: str, where: dict[str, Any]) -> RunRecords:
    return lookup.any_run(_store(**where), spec, Settings.load().user(), lambda text: click.echo(text, err=True))


_run = click.argument("run", shell_complete=runs_like)


@main.command(
    epilog=examples(
        "gangflow ps", "gangflow ps --all --json", "gangflow ps --name 'train*' --tag baseline --state failed"
    )
)
@click.option("--all", "everything", is_flag=True, help="Ended runs too.")
@click.option("--name", "names", multiple=True, metavar="NAME", help="Only runs of this name, or of a pattern.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only runs that have each such tag.")
@click.option("--user", "users", multiple=True, metavar="USER", help="Only this user's runs.")
@click.option("--state", "states", multiple=True, type=click.Choice(_STATES), help="Only runs in this state.")
@json_option
@store_options
def ps(
    everything: bool,
    names: list[str],
    tags: list[str],
    users: list[str],
    states: list[str],
    as_json: bool,
    **where: Any,
) -> None:
    """List the runs that have not ended. One is `lost` if its launcher is; `resume` takes it over."""
    store = _store(**where)
    only = api.Filter(names, tags, users)
    with_ended = everything or any(state.has_ended for state in api.State if state.value in states)
    statuses = api.statuses(store, with_ended, lambda text: click.echo(text, err=True), only)
    if states:
        statuses = [it for it in statuses if holding.fields(it).get("state", it.state.value) in states]
    rows = [_row(status) | holding.fields(status) for status in statuses]
    for row in warm_rows(store) if not states or "warm" in states else ():
        records = RunRecords(store, *row["run"].split("/"))
        if only.takes_name(records.flow) and only.takes(records):
            rows.append(row)
    if as_json:
        return print_json(rows)
    heading = ["RUN", "STATE", "USER", "STARTED", "RUNNING", "PROGRESS" if any("progress" in it for it in rows) else ""]
    click.echo(table([heading, *(line for row in rows for line in _lines(row))]))
    for status in statuses:
        for task, hold in status.holds.items():
            click.echo(f"\n{holding.summary(status.records, task, hold)}")
        for task, alert in status.alerts:
            click.echo(f"\n{status.records} {report.alert(status.records, task, alert)}")


def _row(status: api.Status) -> dict[str, Any]:
    run = status.run
    state = status.state.value
    row = {"run": str(status.records), "state": state, "user": run["user"], "time": run["time"], "tasks": status.tasks}
    if "sweep" in run:
        row |= {"sweep": run["sweep"], "combination": run["combination"]}
    if status.alerts:
        row["alerts"] = [{"task": task, **alert} for task, alert in status.alerts]
    if status.progress:
        row["progress"] = {task: training.for_json(each) for task, each in status.progress.items()}
    return row | {"waits_for": status.waits_for} if status.waits_for else row


def _lines(row: dict[str, Any]) -> list[list[str]]:
    """Return a run's line of the table, and one more for each of its first tasks that train side by side."""
    progress = {
        task: training.facts(training.from_json(it), time.time()) for task, it in row.get("progress", {}).items()
    }
    if len(row["tasks"]) == 1:
        return [[*_cells(**row), "  ".join(progress.get(row["tasks"][0], ()))]]
    tasks = [["", "", "", "", f"  {task}", "  ".join(facts)] for task, facts in progress.items()]
    return [[*_cells(**row), ""], *tasks[:_TRAINING_TASKS]]


def _cells(run: str, state: str, user: str, tasks: list[str], waits_for: str = "", **row: Any) -> list[str]:
    running = _some_of(tasks) or waits_for
    if "combination" in row:
        running = label_of(row["combination"]) + (f": {waits_for}" if waits_for else "")
    return [run, state, user, local_time(row["time"]), running]


def _some_of(tasks: list[str]) -> str:
    named = ", ".join(tasks[:3])
    return f"{named} and {len(tasks) - 3} more" if len(tasks) > 3 else named


@main.command(epilog=examples("gangflow why", "gangflow why Train/1798202004243840 --json"))
@click.argument("run", required=False, shell_complete=runs_like)
@json_option
@store_options
def why(run: str | None, as_json: bool, **where: Any) -> None:
    """Say why a run failed. Without RUN, your newest."""
    records = _any_run(run, where) if run else _newest_own(_store(**where))
    state, reason = api.state_and_reason(records)
    end = records.end()
    left = left_nodes.of_run(records)
    if as_json:
        more = {"goodput": goodput.as_json(goodput.by_step(records)), "left_nodes": left}
        print_json({"run": str(records), "state": state.value, **((end and end["report"]) or {}), **more})
        return
    if records.run()["kind"] == "sweep":
        from gangflow.cli import sweep  # which only a sweep pays for

        click.echo(f"{sweep.explanation(records)}\n")
    if end:
        click.echo(report.ending(records.store, records.run(), end))
    elif state is api.State.LOST:
        click.echo(lost(records))
    elif holds.of_run(records):
        click.echo("\n\n".join(holding.explanation(records, *each) for each in holds.of_run(records).items()))
    else:
        how = f"is waiting: {reason}" if state is api.State.WAITING else "is still running."
        alerts = [report.alert(records, task, alert) for task, alert in records.present_alerts()]
        click.echo("\n".join([f"Run {records} {how}", *api.owner_waits(records), *alerts]))
    for each in left:
        click.echo(f"Task {each['task']} has left the node {each['node']}: {each['why']}.")


def _newest_own(store: Store) -> RunRecords:
    user = Settings.load().user()
    for records, about in catalog.newest_first(store):
        if about["user"] == user:
            return records.sweep() or records
    raise GangflowError("The store has no run of yours. Run this where you ran the flow, or give --datastore.")


@main.command(
    epilog=examples("gangflow logs -f --tail 20 Train", "gangflow logs Train --task train --rank 2 --since 1h")
)
@_run
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends, through any change of launcher.")
@_task
@click.option("--rank", type=int, help="Only this rank.")
@click.option("-n", "--tail", type=click.IntRange(min=0), metavar="N", help="Only the last N lines, of all together.")
@click.option("--since", type=moment_of, metavar="WHEN", help="Only lines since then: 10m, 2h, '2026-01-31 14:00'.")
@store_options
def logs(
    run: str, follow: bool, task: str | None, rank: int | None, tail: int | None, since: float | None, **where: Any
) -> None:
    """Print the stored output of every rank and attempt."""
    records = _any_run(run, where)
    _check_step(records, task)
    is_chosen = _is_chosen_pod if records.run()["kind"] == "manifest" else _is_chosen
    follower = _follower_class(records)(
        records, lambda its_task, its_rank: is_chosen(its_task, task) and rank in (None, its_rank), False
    )
    follower.skip(since, tail)
    return follower.follow() if follow else follower.catch_up()


@main.command(epilog=examples("gangflow metrics Train", "gangflow metrics Train --name loss --rank 0 --json"))
@_run
@_task
@click.option("--name", "names", multiple=True, help="Only this metric. It may be repeated.")
@click.option("--rank", type=click.IntRange(min=0), help="Only this rank.")
@json_option
@store_options
def metrics(run: str, task: str | None, names: tuple[str, ...], rank: int | None, as_json: bool, **where: Any) -> None:
    """Show a run's loss and other metrics, and what each rank has used. --json gives every point."""
    from gangflow.cli.metrics import show  # only this command pays for the import

    records = _any_run(run, where)
    if records.run()["kind"] != "sweep":
        return show(records, task, names, rank, as_json)
    from gangflow.cli import sweep  # which only a sweep pays for

    if task or rank is not None:
        raise GangflowError(f"Run {records} is a sweep. For --task and --rank, name the run of one combination.")
    sweep.show_metrics(records, names, as_json)


def _follower_class(records: RunRecords) -> type[Follower]:
    if records.run()["kind"] != "sweep":
        return Follower
    from gangflow.cli.sweep import SweepFollower  # which only a sweep pays for

    return SweepFollower


@main.command(epilog=examples("gangflow attach Train", "gangflow attach train/1798202004243840 --output out"))
@_run
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), help="Bring a script's output to here.")
@ranks_option
@store_options
def attach(run: str, output: Path | None, shown_ranks: str | None, **where: Any) -> None:
    """Show a run from its start to its end, and exit with its code. Ctrl-C leaves it running."""
    records = _any_run(run, where)
    follower = _follower_class(records)(records, lambda task, rank: True, True, shown_ranks)
    about = records.run()
    if output and about["kind"] not in ("script", "sweep"):
        raise GangflowError(f"--output is for a script, and {records} is a {about['kind']}. Leave it out.")
    try:
        if output:
            _follow_with_output(follower, records, output)
        else:
            follower.follow()
    except KeyboardInterrupt:
        click.echo(f"\nRun {records} goes on. {on_run(records, 'stop')} ends it.", err=True)
        raise SystemExit(130) from None
    end = records.end()
    if not end:
        raise SystemExit(1)
    follower.terminal.conclude(end, report.ending(records.store, about, end, seconds=end["time"] - about["time"]))
    raise SystemExit(exit_code(about, end))


def _follow_with_output(follower: Follower, records: RunRecords, folder: Path) -> None:
    from gangflow.cli.sweep import SweepFollower  # only --output pays for these imports
    from gangflow.gang.durable.reading import output_paths
    from gangflow.runner.script.run import OutputFollower

    if isinstance(follower, SweepFollower):
        follower.bring_output_to(folder)
        return follower.follow()
    paths = output_paths(records, str(folder))
    if not paths:
        return follower.follow()
    origin = records.run()["origin"]
    resumed = RunRecords(records.store, records.flow, origin) if origin else None

    def say(text: str) -> None:
        follower.terminal.show({"kind": "notice", "text": text})

    with contextlib.closing(OutputFollower(records, paths, say, resumed)) as output:
        follower.follow()
        output.finish()


@main.command(epilog=examples("gangflow stop Train", "gangflow stop Train/1798202004243840"))
@_run
@store_options
def stop(run: str, **where: Any) -> None:
    """Stop a run, and remove its pods. Its launcher need not live. Another user's run takes its id."""
    stop_run(_own_run(run, where), Settings.load())


def stop_run(records: RunRecords, settings: Settings) -> None:
    """Stop a run, and say what was stopped."""
    about = records.run()
    if about["kind"] == "manifest":
        from gangflow.manifests.run.workload import remove_pods  # loads every kind of manifest

        result = api.stop(records, settings, Terminal().show, remove_pods)
    else:
        result = api.stop(records, settings, Terminal().show)
    if not result.was_stopped:
        click.echo(f"Run {records} had already ended ({result.state}). Nothing of it is running.")
        return
    text = f"Stopped run {records}, which {about['user']} started at {local_time(about['time'])}."
    if result.tasks and about["kind"] == "flow":
        text += f" It was running {_some_of(result.tasks)}."
    if result.state is api.State.FAILED:
        text += f" That has ended its hold, and {on_run(records, 'why')} says why it has failed."
    click.echo(text)


@main.command(epilog=examples("gangflow stacks Train", "gangflow stacks Train --task train-2"))
@_run
@_task
@store_options
def stacks(run: str, task: str | None, **where: Any) -> None:
    """Print the Python stack of every running rank."""
    for name, start in _running(_any_run(run, where), task).items():
        click.echo(f"Task {name}\n{report.stacks(asyncio.run(control.stacks(leader_of(start))))}")


@main.command(epilog=examples("gangflow debug Train", "gangflow debug Train --task train-2 --rank 3"))
@_run
@click.option("--rank", type=click.IntRange(min=0), help="Only this rank.")
@_task
@store_options
def debug(run: str, rank: int | None, task: str | None, **where: Any) -> None:
    """Attach to the ranks that wait in the debugger, and to those that stop later."""
    from gangflow.cli import interactive  # which no other command needs

    records = _own_run(run, where)
    _refuse_manifest(records)
    _check_step(records, task)
    if records.end():
        raise GangflowError(f"Run {records} has ended. To stop at its failure, run it again with --pdb.")
    sizes = [len(start["members"]) for name, start in records.open_attempts().items() if _is_chosen(name, task)]
    if rank is not None and sizes and rank >= max(sizes) and (task or records.run()["kind"] == "script"):
        raise GangflowError(f"Run {records} has ranks 0 to {max(sizes) - 1} there, and no rank {rank}.")
    raise SystemExit(interactive.debug(records, task, rank))


@main.command(
    "exec", epilog=examples("gangflow exec Train --rank 2 -- nvidia-smi", "gangflow exec -it Train --rank 2 -- bash")
)
@_run
@click.argument("command", nargs=-1, required=True)
@click.option("--rank", type=click.IntRange(min=0), default=0, show_default=True, help="The rank to run beside.")
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal, as a shell needs.")
@click.option("-i", "--stdin", is_flag=True, expose_value=False, help="kubectl's; input is always passed on.")
@_task
@store_options
def exec_(run: str, command: tuple[str, ...], rank: int, tty: bool, task: str | None, **where: Any) -> None:
    """Run a command beside a rank, with its variables."""
    running = _running(_own_run(run, where), task, with_held=True)
    if len(running) > 1:
        raise GangflowError(f"Several tasks are running. Choose one with --task: {', '.join(running)}.")
    ((name, start),) = running.items()
    if rank >= len(start["members"]):
        raise GangflowError(f"Task {name} has ranks 0 to {len(start['members']) - 1}, and no rank {rank}.")
    if tty and can_read_terminal():
        from gangflow.cli import interactive  # which no other command needs

        raise SystemExit(interactive.run_on_terminal(start["members"][rank], command))
    if tty:
        click.echo("Standard input is not a terminal, so the command gets none.", err=True)
    raise SystemExit(asyncio.run(control.run_beside(start["members"][rank], command)))


def _is_chosen(task: str, chosen: str | None) -> bool:
    return chosen in (None, task, step_name(task))


def _is_chosen_pod(pod: str, chosen: str | None) -> bool:
    """The beginning of a name chooses too: a role, or a JobSet's pod with those that have replaced it."""
    return not chosen or f"{pod}-".startswith(f"{chosen}-")


def _check_step(records: RunRecords, task: str | None) -> None:
    steps = records.run()["graph"]["steps"]
    if task and steps and step_name(task) not in (*steps, EXIT_HOOK):
        raise GangflowError(f"Run {records} has no step '{task}'. {nearest(task, steps)}")


def _refuse_manifest(records: RunRecords) -> None:
    if records.run()["kind"] == "manifest":
        raise GangflowError(f"Run {records} is a manifest, whose pods have no agent. Enter them with kubectl.")


def _running(records: RunRecords, chosen: str | None, with_held: bool = False) -> dict[str, Start]:
    """Return the start records of the chosen tasks that are running. Raises if there is none."""
    _refuse_manifest(records)
    attempts = {} if records.end() else records.open_attempts()
    if with_held and not records.end():
        attempts |= {task: records.start(task, it["attempt"]).require() for task, it in holds.of_run(records).items()}
    running = {task: start for task, start in attempts.items() if _is_chosen(task, chosen)}
    if not running:
        listing = commands.command(records.store, "ps")
        raise GangflowError(f"Run {records} has no such task running. `{listing}` lists those that are.")
    return {task: control.with_contexts(records, start) for task, start in running.items()}
