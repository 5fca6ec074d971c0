"""A flow's command line, `python flow.py COMMAND`: its options, and `run`, `resume`, `check` and `show`."""

import inspect
import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

from gangflow.cli.invocation import Invocation, announce, check_run_id_file
from gangflow.cli.running import print_flow, run_in_terminal
from gangflow.cli.shared import (
    ExplainingGroup,
    debug_option,
    examples,
    json_option,
    keep_warm,
    pdb_option,
    print_json,
    ranks_option,
    store_options,
)
from gangflow.cli.terminal.display import Terminal
from gangflow.core import values
from gangflow.core.settings import variables
from gangflow.exception import GangflowError, nearest
from gangflow.runner.flow import FlowRun
from gangflow.runner.plan import flow_options

F = TypeVar("F", bound=Callable[..., Any])
_WITH = "Add a decorator to every step that lacks it: NAME or NAME:KEY=VALUE,... Repeatable."
_LOCAL = "Run every step on this machine, whatever @kubernetes says."
_DRY_RUN = "Print the Kubernetes manifests and run nothing."
_KEEP_WARM = "Keep the pods this long, for your next run."
_HOLD = "Keep a task's pods this long after its last failure, for `gangflow exec`."
_DETACH = "Run every step, and the scheduler too, on Kubernetes, and return at once."
_ENVIRONMENT = "`uv` gives every step the packages of the project's uv.lock. @pypi and @conda need no option."
_ENVIRONMENTS = ("local", "pypi", "conda", "uv")
_LATER = {
    "argo-workflows": "gangflow.cli.argo:argo_workflows",
    "card": "gangflow.cli.cards:card",
    "deploy": "gangflow.cli.deploy:deploy",
    "dump": "gangflow.cli.results:dump",
    "kubernetes": "gangflow.cli.pods:kubernetes",
    "logs": "gangflow.cli.results:logs",
    "tag": "gangflow.cli.tags:tag",
}


_EXAMPLES = examples(
    "python flow.py run",
    "python flow.py run --with kubernetes:image=IMAGE",
    "python flow.py --datastore-root s3://bucket/runs resume",
    "python flow.py run --help",
)


@click.group(cls=ExplainingGroup, later=_LATER, invoke_without_command=True, epilog=_EXAMPLES)
@store_options
@click.option("--with", "decospecs", multiple=True, metavar="SPEC", help=_WITH)
@click.option("--config", type=(str, str), multiple=True, metavar="NAME PATH", help="A file for a Config.")
@click.option("--config-value", type=(str, str), multiple=True, metavar="NAME TEXT", help="A value for a Config.")
@click.option("--package-suffixes", envvar=variables("PACKAGE_SUFFIXES"), help="More files for pods: .txt,.yaml")
@click.option("--include", multiple=True, metavar="PATH", help="Send an ignored or outside file or folder to pods.")
@click.option("--exclude", multiple=True, metavar="PATH", help="Keep a file, a folder or a pattern from pods.")
@click.option("--branch", envvar=variables("BRANCH"), help="The @project's branch.")
@click.option("--production", is_flag=True, envvar=variables("PRODUCTION"), help="The @project's production branch.")
@click.option("--quiet/--not-quiet", help="Show only the steps' output, and failures.")
@click.option("--local", is_flag=True, help=_LOCAL)
@click.option("--dry-run", is_flag=True, help=_DRY_RUN)
@click.option("--environment", type=click.Choice(_ENVIRONMENTS), envvar=variables("ENVIRONMENT"), help=_ENVIRONMENT)
@debug_option
@click.option("--rerun-of", hidden=True)  # of `gangflow rerun`
# Metaflow's scripts pass these, and none changes what we do.
@click.option("--metadata", type=click.Choice(["local", "service"]), hidden=True)
@click.option("--pylint/--no-pylint", hidden=True)
@click.option("--event-logger", type=click.Choice(["nullSidecarLogger"]), hidden=True)
@click.option("--monitor", type=click.Choice(["nullSidecarMonitor"]), hidden=True)
@click.pass_context
def commands(context: click.Context, /, **given: Any) -> None:
    context.obj = Invocation(given, *context.obj)
    if not context.invoked_subcommand:
        context.invoke(check)
        click.echo("See the steps with `show`, run them with `run`, and get more with --help.")


def _run_options(command: F) -> F:
    def option(*names: str, **settings: Any) -> Callable[[F], F]:
        return click.option(*names, envvar=variables(f"RUN_{names[-1].upper()}"), show_default=True, **settings)

    positive = click.IntRange(min=1)
    for add in (
        option("--local", "local", is_flag=True, help=_LOCAL),
        click.option("--keep-warm", metavar="DURATION", expose_value=False, callback=keep_warm, help=_KEEP_WARM),
        click.option("--hold", "hold_seconds", metavar="DURATION", type=values.duration, help=_HOLD),
        ranks_option,
        pdb_option,
        debug_option,
        click.option("--detach", is_flag=True, help=_DETACH),
        option("--runner-attribute-file", "runner_attribute_file", hidden=True),
        option("--max-log-size", "max_log_size", type=int, hidden=True),
        option("--run-id-file", "run_id_file", type=click.Path(dir_okay=False), help="Write the run's id here."),
        option("--namespace", "user_namespace", help="The value of current.namespace."),
        option("--max-num-splits", "max_num_splits", type=positive, default=100, help="The widest foreach."),
        option("--max-workers", "max_workers", type=positive, default=16, help="Tasks at once; a gang counts as one."),
        option("--tag", "tags", multiple=True, help="Tag the run. Repeatable."),
        option("--with", "decospecs", multiple=True, metavar="SPEC", help=_WITH),
    ):
        command = add(command)
    return command


def _check_run_options(options: dict[str, Any]) -> None:
    if options.get("detach") and options.get("shown_ranks"):
        raise GangflowError("--detach shows no output. Give --ranks to `gangflow attach`.")
    check_run_id_file(options)


def _start(invocation: Invocation, flow_run: FlowRun, options: dict[str, Any]) -> int:
    """Run the flow here, or hand it to a driver. Return the exit code."""
    terminal = Terminal(invocation.given["quiet"], options.get("shown_ranks"))
    if not options.get("detach"):
        return run_in_terminal(flow_run, terminal, lambda records: announce(records, invocation, options))
    from gangflow.cli.deploy import detach_flow

    detach_flow(flow_run, terminal)
    announce(flow_run.records, invocation, options)
    return 0


class _RunCommand(click.Command):
    """A command whose options include the flow's parameters, whose defaults may come from configs."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = ctx.obj.options()
        # A flow may well have a parameter `dry-run` or `local`. Ours then goes before the command.
        taken = {name.replace("_", "-") for option in own for name in option.opts}
        self.params = [*own, *(option for option in self.params if not taken & {*option.opts})]
        if args[:1] == ["--runner-keywords"]:  # Runner's, as JSON: only here are the options' names and kinds known
            names = {_keyword(key): str(option.name) for option in self.params for key in (option.name, *option.opts)}
            given = {_keyword(key): value for key, value in json.loads(args[1]).items()}
            args = args[2:]
            for key in given:
                if key not in names:
                    raise click.UsageError(f"The flow has no parameter or option '{key}'. {nearest(key, names)}")
            ctx.default_map = {names[key]: value for key, value in given.items()}
        return super().parse_args(ctx, args)


def _keyword(name: str | None) -> str:
    return str(name).lstrip("-").replace("-", "_").lower()


@commands.command(
    cls=_RunCommand,
    epilog=examples(
        "python flow.py run --tag baseline",
        "python flow.py run --with kubernetes:image=IMAGE,gpu=1 --with retry",
        "python flow.py run --with kubernetes --dry-run",
    ),
)
@_run_options
@click.option("--dry-run", is_flag=True, help=_DRY_RUN)
@click.pass_context
def run(context: click.Context, /, **options: Any) -> None:
    """Run the flow."""
    invocation: Invocation = context.obj
    _check_run_options(options)
    flow_run = FlowRun(invocation, invocation.run_options(options, is_unattended=options.get("detach", False)))
    invocation.keep_repeated_inputs(flow_run, context)
    if not options.get("dry_run") and not invocation.given["dry_run"]:
        context.exit(_start(invocation, flow_run, options))
    if options.get("detach"):
        from gangflow.cli.deploy import print_driver

        print_driver(flow_run)
    print_flow(flow_run)


def _steps_like(context: click.Context, argument: click.Parameter, begun: str) -> list[str]:
    """Complete a step's name. The context then holds an `Outline`."""
    return [step for step in context.obj.steps() if step.startswith(begun)]


@commands.command(
    epilog=examples("python flow.py resume", "python flow.py resume train --origin-run-id 1798202004243840")
)
@click.argument("step", required=False, shell_complete=_steps_like)
@click.option("--origin-run-id", help="The run to resume. Your last one by default.")
@_run_options
@click.pass_context
def resume(context: click.Context, /, step: str | None, origin_run_id: str | None, **options: Any) -> None:
    """Go on from where a run failed, or again from STEP.

    It runs the present code. A run whose launcher was lost goes on under its own id, and its pods are adopted.
    """
    invocation: Invocation = context.obj
    _check_run_options(options)
    if invocation.given["dry_run"]:
        raise GangflowError("--dry-run is for `run`.")
    run_options = invocation.run_options(options, is_unattended=options.get("detach", False))
    flow_run = FlowRun.resuming(invocation, run_options, step, origin_run_id, Terminal(invocation.given["quiet"]).show)
    context.exit(_start(invocation, flow_run, options))


@commands.command(epilog=examples("python flow.py check"))
@click.option("--warnings/--no-warnings", hidden=True)
@click.pass_obj
def check(invocation: Invocation, warnings: bool) -> None:
    """Check the graph, the decorators and the parameters."""
    from gangflow.deploy.argo.triggers import upstreams_of
    from gangflow.deploy.schedule import Schedule

    name = invocation.flow.__name__
    declared = flow_options(invocation.flow, invocation.configs)
    invocation.options()
    invocation.hooks()
    Schedule.of(name, declared.get("schedule"))
    upstreams_of(name, declared.get("trigger_on_finish"), invocation.project())
    for notice in invocation.plan(invocation.specs(()), invocation.given["local"]).notices:
        click.echo(notice)
    click.echo(f"{invocation.flow.__name__} is valid: {len(invocation.graph.nodes)} steps.")


@commands.command(epilog=examples("python flow.py show", "python flow.py show --json"))
@json_option
@click.pass_obj
def show(invocation: Invocation, as_json: bool) -> None:
    """Print each step, and what follows it."""
    if as_json:
        return print_json(invocation.graph.describe())
    click.echo(inspect.cleandoc(invocation.flow.__doc__ or invocation.flow.__name__))
    for node in invocation.graph.nodes.values():
        click.echo(f"\nStep {click.style(node.name, bold=True)}{' (join)' if node.is_join else ''}")
        for line in node.doc.splitlines():
            click.echo(f"    {line}".rstrip())
        if node.targets:
            how = " ".join(filter(None, (node.transition, node.variable)))
            click.echo(f"    => {', '.join(node.targets)}{'' if how == 'linear' else f' ({how})'}")
