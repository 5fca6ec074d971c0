"""`gangflow nodes`: the nodes that recent runs have left as bad."""

import click

from gangflow.cli.shared import examples, json_option, local_time, print_json, store_options, table
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.store import left_nodes
from gangflow.store.commands import command
from gangflow.store.location import locate, open_checked


@click.command(epilog=examples("gangflow nodes", "gangflow nodes --forget gpu-17"))
@click.option("--forget", metavar="NODE", help="Take a node off the list, as it has been mended.")
@json_option
@store_options
def nodes(forget: str | None, as_json: bool, datastore: str | None, datastore_root: str | None) -> None:
    """List the nodes that runs have left in the last week. New gangs prefer others."""
    store = open_checked(locate(Settings.load(), datastore, datastore_root))
    if forget is not None and not left_nodes.forget(store, forget):
        listing = command(store, "nodes")
        raise GangflowError(f"No run has left a node {forget} in the last week. `{listing}` lists those.")
    found = left_nodes.recent(store)
    if as_json:
        print_json(found)
    elif found:
        rows = [(left["node"], local_time(left["time"]), left["run"], left["why"]) for left in found]
        click.echo(table([("NODE", "LEFT", "RUN", "WHY"), *rows]))
    else:
        click.echo("No run has left a node in the last week.")
