"""`gangflow run --dry-run` and `--detach` for a script."""

import shlex
from typing import TYPE_CHECKING

import click

from gangflow.cli.running import print_objects
from gangflow.cli.terminal.display import Terminal
from gangflow.core.gang import Gang, StoreAddress, roles_by_rank
from gangflow.core.redaction import from_environment
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.gang import barrier
from gangflow.runner.script.run import ScriptRun

if TYPE_CHECKING:
    from gangflow.runner.sweep.run import SweepRun


def run_of(
    script: Script, settings: Settings, address: StoreAddress, is_unattended: bool = False
) -> "ScriptRun | SweepRun":
    """Return the run of a script, which may be a sweep."""
    if script.sweep:
        from gangflow.runner.sweep.run import SweepRun  # which only a sweep pays for

        return SweepRun(script, settings, address, is_unattended)
    if script.max_workers is not None:
        raise GangflowError("--max-workers is for --sweep, and a script is one gang. For its size, give --nodes.")
    return ScriptRun(script, settings, address, is_unattended)


def detached(script_run: "ScriptRun | SweepRun", quiet: bool) -> None:
    from gangflow.cli.deploy import detach_script

    detach_script(script_run, Terminal(quiet))


def print_dry_run(script_run: "ScriptRun | SweepRun", detach: bool) -> None:
    """Print the objects for Kubernetes, or the command and variables of each local rank."""
    if not isinstance(script_run, ScriptRun):
        from gangflow.cli import sweep  # which only a sweep pays for

        return sweep.print_dry_run(script_run.plan, detach)
    script = script_run.script
    gang = script_run.gang
    for text in script_run.plan.notices:
        click.echo(text, err=True)
    if script.kubernetes is None:
        _print_ranks(script, gang)
        return
    click.echo(script_run.sending().listing(), err=True)
    if detach:
        from gangflow.cli.deploy import print_driver

        print_driver(script_run)
    heading = f"The gang of {script_run.plan.name}. Its command and variables are sent to it later."
    print_objects(gang, script_run.settings, heading)


def _print_ranks(script: Script, gang: Gang) -> None:
    hidden = from_environment(script.secrets).text  # before the shell's quoting, which the redactor does not know
    command = shlex.join(hidden(str(word)) for word in script.command)
    with barrier.rank_variables(gang.assignment, 0, ["127.0.0.1"] * gang.assignment["size"]) as by_rank:
        for rank, (role, told) in enumerate(zip(roles_by_rank(gang.assignment), by_rank, strict=True)):
            variables = (told["defaults"] | told["environment"]).items()
            click.echo(f"# Rank {rank}, {role}: {command}")
            click.echo("".join(f"{name}={shlex.quote(hidden(value))}\n" for name, value in variables))
