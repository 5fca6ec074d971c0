"""`gangflow run`, for a script, a manifest or a flow, and `gangflow check`."""

import os
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from gangflow.cli import flow_file
from gangflow.cli.shared import debug_option, examples, keep_warm, pdb_option, ranks_option, store_options
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.flow.options import parse_arguments, parse_spec
from gangflow.gang import frameworks
from gangflow.store.location import locate

if TYPE_CHECKING:
    from gangflow.runner.script.run import ScriptRun
    from gangflow.runner.sweep.run import SweepRun

_RENDEZVOUS = "gangflow starts every node, and sets the addresses, ports and ranks. Leave it out"
_LOGS = "Every rank's output is shown and stored. Choose ranks with --ranks, and read them with `gangflow logs`"
_NO_NEED = "gangflow starts and watches the ranks itself. Leave it out"
# By what to do instead, the flags of torchrun that `gangflow run` does not take.
_TORCHRUN_FLAGS = {
    _RENDEZVOUS: "rdzv-backend rdzv-endpoint rdzv-id rdzv-conf master-addr master-port node-rank local-addr",
    _LOGS: "r redirects t tee log-dir local-ranks-filter logs-specs duplicate-stdout-filters duplicate-stderr-filters",
    _NO_NEED: "monitor-interval start-method run-path event-log-handler numa-binding signals-to-handle use-env "
    "virtual-local-rank shutdown-timeout",
    "Give the program after --, as in `gangflow run -- ./train.sh`": "no-python",
}


def _refuse_torchrun_flag(option: str) -> None:
    """Raise if the unknown option is torchrun's."""
    name = option.lstrip("-").replace("_", "-")
    for instead, names in _TORCHRUN_FLAGS.items():
        if name in names.split():
            raise click.UsageError(f"{option} is a flag of torchrun that gangflow does not take. {instead}.")


_KEEP_WARM = "Keep the pods this long, for your next run."
_EXAMPLES = examples(
    "gangflow run --nodes 2 --nproc-per-node 4 train.py --epochs 3",
    "gangflow run --nodes 2 --with kubernetes:image=IMAGE,gpu=1 train.py",
    "gangflow run --framework tensorflow --role chief=1 --role ps=2 train.py",
    "gangflow run --sweep lr=0.1,0.01 --max-workers 2 train.py --lr {lr}",
    "gangflow run job.yaml",
    "gangflow run job.yaml --supervise --spares 1",
    "gangflow run flow.py --alpha 0.1",
)
_FRAMEWORK = f"One of {', '.join(frameworks.built_in())}; torch by default."
_FOR_MANIFESTS = {"command", "specs", "tags", "replace", "runtime", "dry_run", "debug", "datastore", "datastore_root"}

_SET_BY_MANIFESTS = {"nodes", "nproc_per_node", "framework", "roles", "sweep", "max_workers", "is_flow", "keep_warm"}
_runtime_option = click.option("--runtime", metavar="FILE", help="A file with a TrainJob's runtime.")


def _is_manifest(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml", ".json"))


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Leave what follows a script to it. A manifest takes no arguments, so our options may follow that."""
        ctx.allow_interspersed_args = False
        try:
            command = self.make_parser(ctx).parse_args(list(args))[0].get("command")
        except click.NoSuchOption as error:
            _refuse_torchrun_flag(error.option_name)
            raise
        ctx.allow_interspersed_args = isinstance(command, tuple) and bool(command) and _is_manifest(command[0])
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        is_ours = ctx.allow_interspersed_args or not ctx.params.get("command")
        return super().shell_complete(ctx, incomplete) if is_ours else []


@click.command("run", cls=_RunCommand, options_metavar="[OPTIONS]", epilog=_EXAMPLES)
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND | MANIFEST")
@click.option("-m", "--module", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.option("--name", help="The run's name; by default the script's.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Tag the run. Repeatable.")
@click.option("--nodes", "--nnodes", metavar="N|MIN:MAX", help="The workers; 1 by default. A range is elastic.")
@click.option("--spares", type=int, default=0, metavar="N", help="Nodes that wait, ready to take a lost one's place.")
@click.option("--node-check", metavar="CMD", help="Must succeed on each node before it is used.")
@click.option("--nproc-per-node", "--nproc_per_node", default="1", metavar="N|gpu|cpu|auto", help="Ranks on each node.")
@click.option("--framework", default="torch", help=_FRAMEWORK)
@click.option("--role", "roles", multiple=True, metavar="NAME=NODES[:KEY=VALUE,...]", help="As in ps=2:cpu=8.")
@click.option("--retries", "--max-restarts", "--max_restarts", type=int, default=0, help="Restarts after a failure.")
@click.option("--hold", metavar="DURATION", help="Keep the gang this long after its last failure, for exec and update.")
@click.option("--timeout", metavar="DURATION", help="Of each attempt, as in 90, 30m or 2h.")
@click.option("--stall-timeout", metavar="DURATION", help="Restart when training makes no progress for this long.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Set a variable, or pass one of yours on.")
@click.option("--secret", "secrets", multiple=True, metavar="NAME", help="Pass a variable on, and never show it.")
@click.option("--requirements", metavar="FILE", help="Add these packages over those of the image.")
@click.option("--include", multiple=True, metavar="PATH", help="Send an ignored or outside file or folder to pods.")
@click.option("--exclude", multiple=True, metavar="PATH", help="Keep a file, a folder or a pattern from pods.")
@click.option("--flow/--script", "is_flow", default=None, help="Say what the file is, if the guess is wrong.")
@click.option("--output", multiple=True, metavar="DIR", help="A folder that outlasts restarts, and comes back here.")
@click.option("--checkpoint-dir", multiple=True, metavar="DIR", help="The same, but it does not come back.")
@click.option("--from", "from_run", metavar="RUN", help="Start with the folders of that run, of any script.")
@click.option("--sweep", multiple=True, metavar="NAME=A,B", help="Run once for each value, with {NAME} filled in.")
@click.option("--max-workers", type=int, metavar="N", help="How many of a sweep's gangs run at a time; 1 by default.")
@click.option("--with", "specs", multiple=True, metavar="SPEC", help="kubernetes[:KEY=VALUE,...] or resources:...")
@click.option("--resume", metavar="RUN", help="Adopt a run whose launcher was lost, or go on from its checkpoints.")
@click.option("--detach", is_flag=True, help="Run on Kubernetes with no launcher here, and return at once.")
@click.option("--keep-warm", metavar="DURATION", expose_value=False, callback=keep_warm, help=_KEEP_WARM)
@click.option("--supervise", is_flag=True, help="Run a manifest's job as a gang in pods, with all that a script has.")
@click.option("--replace", is_flag=True, help="Replace a manifest's job that is still running.")
@_runtime_option
@click.option("--dry-run", is_flag=True, help="Print what would run and be sent, and run nothing.")
@click.option("--quiet", is_flag=True, help="Show only the script's output, and failures.")
@click.option("--standalone", is_flag=True, expose_value=False, help="torchrun's; it changes nothing here.")
@ranks_option
@pdb_option
@debug_option
@store_options
@click.pass_context
def run_command(context: click.Context, /, **given: Any) -> None:
    """Run a script, a command, a manifest or a flow.

    The flow may be Metaflow's. gangflow's options come first, and all that follows a script is the script's.
    """
    path, *more = given["command"]
    if given["is_flow"] or (given["is_flow"] is None and not given["is_module"] and flow_file.is_flow(path)):
        flow_file.hand_over(context, path, more)
    settings = Settings.load()
    store = locate(settings, given["datastore"], given["datastore_root"])
    is_manifest = _is_manifest(path) and not given["is_module"]
    _refuse_unfit_options(context, is_manifest, given["supervise"])
    if is_manifest and more:
        raise GangflowError(f"A manifest takes no arguments, and {path} is followed by {more[0]}.")
    # A manifest and a script each load only their own code.
    if is_manifest and not given["supervise"]:
        from gangflow.cli import manifest

        context.exit(
            manifest.run(
                path,
                given["specs"],
                given["tags"],
                given["replace"],
                given["dry_run"],
                store,
                runtime_path=given["runtime"],
            )
        )
    from gangflow.cli import script
    from gangflow.cli.running import run_in_terminal
    from gangflow.cli.terminal.display import Terminal

    if given["detach"] and given["shown_ranks"] and not given["dry_run"]:
        raise GangflowError("--detach shows no output. Give --ranks to `gangflow attach`.")
    if is_manifest:
        from gangflow.cli import supervise

        has_retries = context.get_parameter_source("retries") is ParameterSource.COMMANDLINE
        request = supervise.Request(given["retries"] if has_retries else None, given["runtime"], given["dry_run"])
        script_run: ScriptRun | SweepRun = supervise.run_of(script_of(given), request, settings, store, given["detach"])
    else:
        script_run = script.run_of(script_of(given), settings, store, given["detach"])
    if given["dry_run"]:
        return script.print_dry_run(script_run, given["detach"])
    if given["detach"]:
        return script.detached(script_run, given["quiet"])
    context.exit(run_in_terminal(script_run, Terminal(given["quiet"], given["shown_ranks"])))


def _refuse_unfit_options(context: click.Context, is_manifest: bool, is_supervised: bool) -> None:
    for option in context.command.params:
        name = str(option.name)
        flag = option.opts[0]
        if context.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
            continue
        if not is_manifest and name in ("replace", "runtime", "supervise"):
            raise GangflowError(f"{flag} is for a manifest. Leave it out.")
        if is_manifest and name in _SET_BY_MANIFESTS:
            raise GangflowError(f"{flag} is for a script. Leave it out.")
        if is_manifest and not is_supervised and name not in _FOR_MANIFESTS:
            raise GangflowError(f"{flag} is for a script. Leave it out, or add --supervise.")
        if is_supervised and name == "replace":
            raise GangflowError("--supervise starts a gang with a name of its own. Leave out --replace.")


def script_of(given: dict[str, Any]) -> Script:
    """Translate the options of `run`."""
    added: dict[str, dict[str, Any]] = {"kubernetes": {}} if given["detach"] else {}
    for name, arguments, _ in map(parse_spec, reversed(given["specs"])):
        if name not in ("kubernetes", "resources"):
            raise GangflowError(f"A script takes no --with {name}. See --retries, --timeout and --env.")
        added[name] = arguments
    command = ["-m", *given["command"]] if given["is_module"] else list(given["command"])
    return Script(**{name: given[name] for name in Script._fields if name in given})._replace(
        command=command,
        sweep=_sweep(given.get("sweep", ())),
        roles=_roles(given["roles"]),
        env=dict(map(_variable, given["env"])),
        kubernetes=added.get("kubernetes"),
        resources=added.get("resources"),
    )


def _sweep(texts: tuple[str, ...]) -> dict[str, list[str]]:
    if not texts:
        return {}
    from gangflow.runner.sweep import grid  # which only a sweep pays for

    return grid.parse(texts)


def _roles(texts: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    roles = {}
    for text in texts:
        count, _, rest = text.partition(":")
        name, equals, nodes = (part.strip().lower() for part in count.partition("="))
        if not equals or name in roles:
            raise GangflowError(f"--role {name} must be given once, with its nodes, as in {name}=2.")
        roles[name] = {**parse_arguments(f"--role {name}", rest), "nodes": nodes}
    return roles


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise GangflowError(f"--env {name} is not set here. Give it as {name}=VALUE.")
    return name, value if equals else os.environ[name]


@click.command(epilog=examples("gangflow check job.yaml"))
@click.argument("files", nargs=-1, required=True)
@_runtime_option
def check(files: tuple[str, ...], runtime: str | None) -> None:
    """Validate manifests. Each is a JobSet, TrainJob, runtime, TFJob, PyTorchJob, MXJob, XGBoostJob or JAXJob."""
    from gangflow.cli import manifest

    raise SystemExit(manifest.check(files, runtime))
