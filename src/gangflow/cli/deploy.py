"""The commands that leave runs to the cluster with no Argo: `--detach`, `deploy` and `driver-role`.

`argo-workflows create` shares the options and the output of `deploy`.
"""

import asyncio
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click
import yaml

from gangflow.cli import flow_file
from gangflow.cli.flow import commands as flow_commands
from gangflow.cli.invocation import Invocation
from gangflow.cli.running import TerminalListener
from gangflow.cli.shared import examples
from gangflow.cli.terminal.display import Terminal
from gangflow.cli.terminal.report import ending
from gangflow.core.settings import Settings, variables
from gangflow.deploy import cron, deployment, driver_spec, job, names
from gangflow.deploy.bundle import Bundle
from gangflow.deploy.deployment import Deployment, DeployOptions, FlowParameter, Release, Site, Target
from gangflow.deploy.driver_spec import DriverSpec
from gangflow.deploy.slack import Slack
from gangflow.exception import GangflowError
from gangflow.kube.objects import Object
from gangflow.runner.flow import FlowRun
from gangflow.runner.script.run import ScriptRun
from gangflow.runner.sweep.run import SweepRun
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords

F = TypeVar("F", bound=Callable[..., Any])
authorize_option = click.option("--authorize", metavar="TOKEN", help="The token of another user's deployment.")


def deployment_options(command: F) -> F:
    """Add the options that `deploy` and `argo-workflows create` share."""
    positive = click.IntRange(min=1)
    slack = variables("NOTIFY_SLACK_WEBHOOK_URL")
    for add in (
        click.option("--dry-run", is_flag=True, help="Print the objects as YAML, and deploy nothing."),
        click.option("--new-token", metavar="TOKEN", help="Use this production token from now on."),
        click.option("--generate-new-token", is_flag=True, help="Use a new production token from now on."),
        authorize_option,
        click.option("--notify-slack-webhook-url", envvar=slack, metavar="URL", help="Where to notify."),
        click.option("--notify-on-success/--no-notify-on-success", help="Tell Slack of each run that succeeds."),
        click.option("--notify-on-error/--no-notify-on-error", help="Tell Slack of each run that does not."),
        click.option("--max-num-splits", type=positive, default=100, show_default=True, help="The widest foreach."),
        click.option("--max-workers", type=positive, default=100, show_default=True, help="Tasks at once."),
        click.option("--namespace", "user_namespace", help="The value of current.namespace."),
        click.option("--tag", "tags", multiple=True, help="Tag every run. Repeatable."),
        click.option("--with", "decospecs", multiple=True, metavar="SPEC", help="As for `run`."),
    ):
        command = add(command)
    return command


@click.command(epilog=examples("python flow.py --production deploy", "python flow.py deploy --delete"))
@click.option("--name", help="The CronJob's. By default the flow's, with its project and branch.")
@click.option("--delete", is_flag=True, help="Remove the CronJob.")
@deployment_options
@click.pass_obj
def deploy(invocation: Invocation, /, name: str | None, delete: bool, **options: Any) -> None:
    """Run the flow on its @schedule, as a CronJob. It needs no Argo."""
    name = names.name_of(invocation.name, invocation.project(), name)
    is_dry_run = options["dry_run"] or invocation.given["dry_run"]
    if delete and is_dry_run:
        raise GangflowError("--delete has no --dry-run.")
    if delete:
        running = asyncio.run(cron.delete(invocation, name, options["decospecs"], options["authorize"]))
        print_deleted(name, running)
        return
    target = cron.CronTarget(deployment_of(invocation, name, options, is_dry_run))
    if is_dry_run:
        print_yaml(preview(invocation, target))
    else:
        install(invocation, target)


@click.command(
    "deploy",
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    epilog=examples("gangflow deploy flow.py --production", "gangflow deploy flow.py --delete"),
)
@click.argument("flow", type=click.Path(exists=True, dir_okay=False))
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def deploy_file(context: click.Context, flow: str, options: tuple[str, ...]) -> None:
    """Run a flow on its @schedule, as a CronJob. For the options: gangflow deploy FLOW --help"""
    if not flow_file.is_flow(flow):
        raise GangflowError(f"{flow} defines no flow. Only a flow can have a @schedule.")
    before, after = _split_options(options)
    flow_file.hand_over(click.Context(click.Command("deploy"), context), flow, [*before, "deploy", *after])


def _split_options(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words that go before a flow's command, and those that are for `deploy` itself."""
    own = {name for option in deploy.params for name in option.opts}
    value_counts: dict[str, int] = {}
    for option in flow_commands.params:
        is_flag = isinstance(option, click.Option) and option.is_flag
        for name in set(option.opts) - own:
            value_counts[name] = 0 if is_flag else option.nargs
    before: list[str] = []
    after: list[str] = []
    words = list(given)
    while words:
        word = words.pop(0)
        name, equals, _ = word.partition("=")
        if name not in value_counts:
            after.append(word)
            continue
        count = value_counts[name] - 1 if equals else value_counts[name]
        before += [word, *words[:count]]
        words = words[count:]
    return before, after


@click.command("driver-role", epilog=examples("gangflow driver-role -n research | kubectl apply -f -"))
@click.option("--service-account", help="By default the one that the settings give a driver.")
@click.option("--namespace", "-n", help="By default that of the settings, or else of the kubeconfig's context.")
def driver_role(service_account: str | None, namespace: str | None) -> None:
    """Print the account and the Role that `run --detach` and `deploy` need, for `kubectl apply -f -`."""
    print_yaml(driver_spec.driver_role(Settings.load(), service_account, namespace))


def deployment_of(invocation: Invocation, name: str, options: Mapping[str, Any], is_dry_run: bool) -> Deployment:
    """Translate the `deployment_options`."""
    flow_run = FlowRun(invocation, invocation.run_options(options, is_unattended=True))
    parameters = []
    for option in invocation.options():
        kind = "any" if option.metavar or option.multiple else option.type.name
        parameters.append(FlowParameter(option.attribute, option.opts[0], option.required, kind, option.help or ""))
    chosen = DeployOptions(
        name=name,
        parameters=parameters,
        slack=_slack(options),
        authorize=options["authorize"],
        new_token=options["new_token"],
        generate_new_token=options["generate_new_token"],
        is_dry_run=is_dry_run,
    )
    return Deployment(flow_run, chosen, _warn)


def _slack(options: Mapping[str, Any]) -> Slack | None:
    slack = Slack(options["notify_slack_webhook_url"] or "", options["notify_on_success"], options["notify_on_error"])
    if not slack.on_success and not slack.on_error:
        if slack.url:
            _warn("Slack is told nothing without --notify-on-error or --notify-on-success.")
        return None
    if not re.fullmatch(r"https?://[!-~]+", slack.url):
        raise GangflowError("To notify, give --notify-slack-webhook-url the https:// URL of an incoming webhook.")
    return slack


def preview(invocation: Invocation, target: Target) -> list[Object]:
    """Return the objects of a dry run. They work as they are, since the code goes to the store."""
    if target.deployment.driver.is_private:
        _warn("Its pods mount a Secret with values that may be secret, which only deploying makes.")
    return target.render(_store(invocation, target, Site.assumed(target.deployment)))


def install(invocation: Invocation, target: Target) -> None:
    """Deploy the flow, and say so."""
    site = asyncio.run(deployment.check(target, _warn))
    release = _store(invocation, target, site)
    asyncio.run(deployment.install(target, site, release))
    deployed = target.deployment
    namespace = release.bundle.run["namespace"]
    click.echo(f"Deployed {deployed.claim.flow} as {deployed.name}. Its runs are in the namespace {namespace}.")
    if deployed.schedule:
        click.echo(f"It starts at '{deployed.schedule.cron}', {deployed.schedule.timezone} time.")


def _store(invocation: Invocation, target: Target, site: Site) -> Release:
    with Terminal(invocation.given["quiet"]) as terminal:
        return deployment.store(target, site, TerminalListener(terminal))


def print_deleted(name: str, running: Sequence[str]) -> None:
    if running:
        click.echo(f"Still running: {', '.join(running)}. So its code stays in the store.")
    click.echo(f"Deleted {name}. Its runs stay in the store.")


def detach_flow(flow_run: FlowRun, terminal: Terminal) -> None:
    """Do `run --detach` or `resume --detach` for a flow."""
    flow_run.store_inputs()
    driver = DriverSpec.of_flow(flow_run, is_dry_run=False, warn=_warn)
    with terminal:
        bundle = Bundle.of_flow(flow_run, flow_run.records, driver.variables(), TerminalListener(terminal))
    _detach(flow_run.records, bundle, driver)


def detach_script(script_run: ScriptRun | SweepRun, terminal: Terminal) -> None:
    """Do `run --detach` for a script or a sweep."""
    sample = script_run.plan.whole if isinstance(script_run, SweepRun) else script_run
    driver = DriverSpec.of_script(sample, is_dry_run=False, warn=_warn)
    with terminal:
        if isinstance(script_run, SweepRun):
            bundle = Bundle.of_sweep(script_run, driver.variables(), TerminalListener(terminal))
        else:
            bundle = Bundle.of_script(script_run, driver.variables(), TerminalListener(terminal))
    _detach(script_run.records, bundle, driver)


def _detach(records: RunRecords, bundle: Bundle, driver: DriverSpec) -> None:
    early_end = asyncio.run(job.start(records, bundle, driver, _warn))
    if early_end:
        raise GangflowError(ending(records.store, bundle.run, early_end))
    click.echo(f"Run {records} goes on in the cluster. Follow it with {on_run(records, 'attach')}.", err=True)
    click.echo(str(records))


def print_driver(workload: FlowRun | ScriptRun) -> None:
    """Print the driver's Job, for `run --detach --dry-run`."""
    if isinstance(workload, FlowRun):
        driver = DriverSpec.of_flow(workload, is_dry_run=True, warn=_warn)
    else:
        driver = DriverSpec.of_script(workload, is_dry_run=True, warn=_warn)
    click.echo("# The driver")
    print_yaml([job.preview(workload.run, driver)])


def print_yaml(objects: Sequence[Object]) -> None:
    unshared = json.loads(json.dumps(objects))  # or YAML would have anchors
    click.echo(yaml.safe_dump_all(unshared, explicit_start=True, sort_keys=False, width=120), nl=False)


def _warn(text: str) -> None:
    click.echo(text, err=True)
