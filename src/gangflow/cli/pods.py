"""`python flow.py kubernetes`: the pods of a flow's runs."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import click

from gangflow.cli.invocation import Invocation
from gangflow.cli.main import stop_run
from gangflow.cli.shared import examples, json_option, print_json, table
from gangflow.exception import GangflowError
from gangflow.gang.backends.kubernetes.render import RUN_LABEL
from gangflow.kube.api import PODS
from gangflow.kube.objects import Object, has_ended
from gangflow.runner.owner import connected
from gangflow.runner.owner_pods import OWNER_LABELS
from gangflow.store import catalog
from gangflow.store.location import open_checked
from gangflow.store.runs import RunRecords

F = TypeVar("F", bound=Callable[..., Any])


def _choice(command: F) -> F:
    command = click.option("--my-runs", is_flag=True, help="All your runs of the flow.")(command)
    command = click.option("--user", help="All runs of the flow by that user.")(command)
    return click.option("--run-id", help="Your last run by default.")(command)


@click.group(epilog=examples("python flow.py kubernetes list"))
def kubernetes() -> None:
    """List or remove the pods of this flow's runs."""


@kubernetes.command("list", epilog=examples("python flow.py kubernetes list --my-runs --json"))
@_choice
@json_option
@click.pass_obj
def list_(invocation: Invocation, /, as_json: bool, **choice: Any) -> None:
    """List the pods that wait or run."""
    columns = ("run", "task", "namespace", "pod", "state", "created")
    rows = []
    for records, pods in asyncio.run(_pods(_chosen(invocation, **choice))).items():
        for pod in pods:
            about = pod["metadata"]
            notes = about.get("annotations", {})
            state = pod["status"]["phase"]
            task = notes.get("metaflow/task_id") or notes.get("metaflow/step_name", "-")
            rows.append([records.id, task, about["namespace"], about["name"], state, about["creationTimestamp"]])
    if as_json:
        return print_json([dict(zip(columns, row, strict=True)) for row in rows])
    if not rows:
        return click.echo("No pod is waiting or running.", err=True)
    click.echo(table([[name.upper() for name in columns], *rows]))


@kubernetes.command(epilog=examples("python flow.py kubernetes kill --run-id 1798202004243840"))
@_choice
@click.pass_obj
def kill(invocation: Invocation, /, **choice: Any) -> None:
    """Stop the runs that have pods, and remove those. `resume` goes on from there."""
    found = asyncio.run(_pods(_chosen(invocation, **choice)))
    if not found:
        click.echo("No pod is waiting or running.", err=True)
    for records in found:  # a pod that is only deleted would be replaced, and its task restarted
        stop_run(records, invocation.settings)


def _chosen(invocation: Invocation, run_id: str | None, user: str | None, my_runs: bool) -> list[RunRecords]:
    if my_runs and (user or run_id):
        raise click.UsageError("--my-runs goes with neither --user nor --run-id.")
    store = open_checked(invocation.store)
    flow = invocation.flow.__name__
    if run_id:
        records = catalog.find(store, f"{flow}/{run_id.removeprefix(flow + '/')}")
        return [records] if user in (None, records.run()["user"]) else []
    tag = f"user:{user or invocation.settings.user()}"
    theirs = (records for records, run in catalog.newest_first(store, flow, [tag]) if tag in run["system_tags"])
    if user or my_runs:
        return list(theirs)
    last = next(theirs, None)
    if not last:
        raise GangflowError(f"{store.url} has no run of {flow} by you. Name one with --run-id.")
    return [last]


async def _pods(chosen: list[RunRecords]) -> dict[RunRecords, list[Object]]:
    """Return the live pods of each run that has any. One request covers all runs in a namespace."""
    searches: dict[tuple[str | None, str, str], dict[str, RunRecords]] = {}  # the runs, by their value of a label
    for records in chosen:
        for site in records.sites.read_all().values():
            searches.setdefault((site["context"], site["namespace"], RUN_LABEL), {})[records.id] = records
        owner = records.owner.read()
        if owner:
            search = owner["context"], owner["namespace"], OWNER_LABELS[owner["kind"]]
            searches.setdefault(search, {})[owner["name"]] = records
    found: dict[RunRecords, dict[str, Object]] = {}
    for (context, namespace, label), wanted in searches.items():
        async with connected(context, namespace) as api:
            for pod in (await api.list(PODS, labelSelector=label))["items"]:
                run = wanted.get(pod["metadata"]["labels"][label])
                if run and not has_ended(pod):
                    found.setdefault(run, {})[pod["metadata"]["uid"]] = pod
    return {records: list(pods.values()) for records, pods in found.items()}
