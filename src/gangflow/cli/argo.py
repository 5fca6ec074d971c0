"""`python flow.py argo-workflows COMMAND`."""

import asyncio
import json
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from gangflow.cli import deploy
from gangflow.cli.deploy import authorize_option, deployment_options
from gangflow.cli.invocation import Invocation, announce, check_run_id_file
from gangflow.cli.shared import examples, json_option, print_json
from gangflow.cli.terminal.display import Terminal
from gangflow.deploy import names
from gangflow.deploy.argo import manage
from gangflow.deploy.argo.target import ArgoTarget
from gangflow.exception import GangflowError
from gangflow.flow.config import ConfigValue
from gangflow.store.commands import on_run


class Template(NamedTuple):
    """The flow and the template that a command is about. It is the `obj` of each."""

    invocation: Invocation
    given_name: str | None

    @property
    def name(self) -> str:
        return names.name_of(self.invocation.name, self.invocation.project(), self.given_name)


@click.group(
    "argo-workflows",
    epilog=examples("python flow.py argo-workflows create", "python flow.py argo-workflows trigger --alpha 0.1"),
)
@click.option("--name", help="The template's. By default the flow's, with its project and branch.")
@click.pass_context
def argo_workflows(context: click.Context, name: str | None) -> None:
    """Deploy the flow to Argo Workflows, and manage its runs there."""
    if context.obj.given["dry_run"] and context.invoked_subcommand != "create":
        raise GangflowError("--dry-run is for `create`.")
    context.obj = Template(context.obj, name)


@argo_workflows.command(
    epilog=examples(
        "python flow.py argo-workflows create --only-role", "python flow.py --production argo-workflows create"
    )
)
@click.option("--only-json", is_flag=True, help="Print the WorkflowTemplate, and deploy nothing. It needs no cluster.")
@click.option("--only-role", is_flag=True, help="Print the Roles that the pods need, and deploy nothing.")
@click.option("--workflow-timeout", type=click.IntRange(min=1), metavar="SECONDS", help="Of a whole run.")
@click.option("--workflow-priority", type=click.IntRange(-(2**31), 2**31 - 1), metavar="N", help="Higher goes first.")
@deployment_options
@click.pass_obj
def create(template: Template, /, only_json: bool, only_role: bool, **options: Any) -> None:
    """Write or replace the flow's WorkflowTemplate, and for @schedule a CronWorkflow."""
    invocation = template.invocation
    is_dry_run = only_json or only_role or options["dry_run"] or invocation.given["dry_run"]
    deployment = deploy.deployment_of(invocation, template.name, options, is_dry_run)
    target = ArgoTarget(deployment, options["workflow_timeout"], options["workflow_priority"])
    if only_role:
        deploy.print_yaml(target.roles())
    elif only_json:
        click.echo(json.dumps(deploy.preview(invocation, target)[0], indent=2))
    elif is_dry_run:
        deploy.print_yaml(deploy.preview(invocation, target))
    else:
        deploy.install(invocation, target)


class _TriggerCommand(click.Command):
    """A command whose options include the flow's parameters."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self.params = [*ctx.obj.invocation.options(), *self.params]
        return super().parse_args(ctx, args)


@argo_workflows.command(cls=_TriggerCommand, epilog=examples("python flow.py argo-workflows trigger --alpha 0.1"))
@click.option("--run-id-file", type=click.Path(dir_okay=False), help="Write the run's id here.")
@click.pass_context
def trigger(context: click.Context, /, **options: Any) -> None:
    """Start a run of the deployed flow. A parameter that is not given has the default that it was deployed with."""
    template: Template = context.obj
    invocation = template.invocation
    check_run_id_file(options)
    given = []
    for option in invocation.options():
        name = str(option.name)
        if context.get_parameter_source(name) in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT):
            value = option.value(options[name], invocation.launch_context(ConfigValue(invocation.configs)))
            given.append(manage.Given(option.attribute, option.opts[0], value))
    records = asyncio.run(manage.trigger(invocation, template.name, given))
    announce(records, invocation, options)
    click.echo(f"Run {records} is triggered. Follow it with {on_run(records, 'attach')}.", err=True)
    click.echo(records.id)


@argo_workflows.command(epilog=examples("python flow.py argo-workflows status argo-train-x7k2p"))
@click.argument("run_id")
@json_option
@click.pass_obj
def status(template: Template, run_id: str, as_json: bool) -> None:
    """Print Pending, Running, Succeeded or Failed."""
    phase = asyncio.run(manage.status(template.invocation, run_id))
    if as_json:
        print_json({"run": run_id, "status": phase})
    else:
        click.echo(phase)


@argo_workflows.command(epilog=examples("python flow.py argo-workflows suspend argo-train-x7k2p"))
@click.argument("run_id")
@authorize_option
@click.pass_obj
def suspend(template: Template, run_id: str, authorize: str | None) -> None:
    """Start no more tasks of a run. Those that are running go on."""
    asyncio.run(manage.suspend(template.invocation, run_id, authorize))
    click.echo(f"{run_id} is suspended.")


@argo_workflows.command(epilog=examples("python flow.py argo-workflows unsuspend argo-train-x7k2p"))
@click.argument("run_id")
@authorize_option
@click.pass_obj
def unsuspend(template: Template, run_id: str, authorize: str | None) -> None:
    """Let a suspended run go on."""
    asyncio.run(manage.unsuspend(template.invocation, run_id, authorize))
    click.echo(f"{run_id} goes on.")


@argo_workflows.command(epilog=examples("python flow.py argo-workflows terminate argo-train-x7k2p"))
@click.argument("run_id")
@authorize_option
@click.pass_obj
def terminate(template: Template, run_id: str, authorize: str | None) -> None:
    """End a run and remove its gangs. No exit hook is called."""
    asyncio.run(manage.terminate(template.invocation, run_id, authorize, Terminal().show))
    click.echo(f"{run_id} is terminated.")


@argo_workflows.command(epilog=examples("python flow.py argo-workflows delete"))
@authorize_option
@click.pass_obj
def delete(template: Template, authorize: str | None) -> None:
    """Remove the template, its schedule and its trigger. Runs that are under way go on."""
    running = asyncio.run(manage.delete(template.invocation, template.name, authorize))
    deploy.print_deleted(template.name, running)


@argo_workflows.command(
    "list-workflow-templates", epilog=examples("python flow.py argo-workflows list-workflow-templates --all")
)
@click.option("--all", "everything", is_flag=True, help="Those of every flow, Metaflow's too.")
@json_option
@click.pass_obj
def list_workflow_templates(template: Template, everything: bool, as_json: bool) -> None:
    """List this flow's templates, of every branch and name."""
    rows = asyncio.run(manage.templates(template.invocation, everything))
    if as_json:
        print_json(rows)
        return
    for row in rows:
        click.echo(row["name"])
