"""`gangflow gc`: deletes old runs, and says what it keeps and why."""

import time
from typing import Any

import click

from gangflow.cli.shared import examples, store_options
from gangflow.core import values
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError, nearest
from gangflow.store.base import Store
from gangflow.store.catalog import flow_names
from gangflow.store.commands import command
from gangflow.store.gc import retention
from gangflow.store.gc.collector import Collector, Plan, Waiting
from gangflow.store.location import locate, open_checked

_AGE: dict[str, Any] = {"type": values.duration, "metavar": "AGE"}


@click.command(epilog=examples("gangflow gc --older-than 30d --dry-run", "gangflow gc --keep 5 --flow Train"))
@click.option("--older-than", **_AGE, help="Delete runs that began longer ago than this: 30d, 12h.")
@click.option("--keep", type=click.IntRange(min=0), metavar="N", help="Delete all but the newest N runs of each flow.")
@click.option("--flow", "flows", multiple=True, metavar="NAME", help="Only runs of this flow or script. Repeatable.")
@click.option("--all-users", is_flag=True, help="Everyone's runs, and deployed ones, not only yours.")
@click.option("--latest-too", is_flag=True, help="Do not spare the newest successful run of each flow and branch.")
@click.option("--grace", **_AGE, default="1h", show_default=True, help="How long things stay set aside.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@store_options
def gc(
    older_than: float | None,
    keep: int | None,
    flows: tuple[str, ...],
    all_users: bool,
    latest_too: bool,
    grace: float,
    dry_run: bool,
    **where: Any,
) -> None:
    """Delete old runs, and the blobs that nothing refers to. It is safe beside running flows.

    They are first set aside, and a `gc` after the grace period deletes them. With both --older-than and --keep, a run
    goes only if both say so. With neither, no run does. The newest successful run of each flow and project branch
    stays, and so does every checkpoint that a remaining run names.
    """
    settings = Settings.load()
    store = open_checked(locate(settings, where["datastore"], where["datastore_root"]))
    known = flow_names(store)
    for name in flows:
        if name not in known:
            raise GangflowError(f"{store.url} has no runs of '{name}'. {nearest(name, known)}")
    collector = Collector(store)
    chosen: list[str] = []
    latest: set[str] = set()
    if older_than is not None or keep is not None:
        tag = None if all_users else f"user:{settings.user()}"
        mine = {name: run for name, run in collector.runs().items() if not tag or tag in run["system_tags"]}
        runs = {name: run for name, run in mine.items() if not flows or run["flow"] in flows}
        chosen = retention.old(runs, older_than, keep)
        latest = set() if latest_too else retention.latest_successful(store, runs)
    plan = collector.plan([name for name in chosen if name not in latest])
    going = set(plan.runs)
    for name in chosen:
        if name in going:
            click.echo(f"{'Would remove' if dry_run else 'Removing'} {name}.")
        else:
            click.echo(f"Keeping {name}: {_why_kept(store, name, plan, latest)}.")
    for name, count in sorted(plan.named.items()):
        click.echo(f"Keeping the checkpoints of {name} that a remaining run names: {count}.")
    if not dry_run:
        collector.mark(plan)
    click.echo(f"{'Would set' if dry_run else 'Set'} aside {_amount(len(plan.runs), len(plan.chunks))}.")
    swept = collector.sweep(grace, dry_run)
    click.echo(f"{'Would delete' if dry_run else 'Deleted'} {_amount(len(swept.runs), swept.chunks)} for good.")
    if swept.waiting:
        click.echo(_when(store, swept.waiting))


def _why_kept(store: Store, name: str, plan: Plan, latest: set[str]) -> str:
    if name in latest:
        return "it is the newest that succeeded; --latest-too deletes it"
    if name in plan.origins:
        return "a run that stays has resumed it"
    if name in plan.linked:
        return "a link in the store gives it a second name"
    return f"it has not ended; `{command(store, 'stop', name)}` ends it"


def _amount(runs: int, chunks: int) -> str:
    return f"{_counted(runs, 'run')} and {_counted(chunks, 'blob chunk')}"


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _when(store: Store, waiting: list[Waiting]) -> str:
    until = max(each.until for each in waiting)
    busy = sorted({run for each in waiting for run in each.busy})
    conditions = []
    if until > time.time():
        conditions.append(f"after {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(until))}")
    if busy:
        conditions.append(f"when these runs have ended: {', '.join(busy)}")
    return f"To free what is set aside, run `{command(store, 'gc')}` again {', and '.join(conditions) or 'now'}."
