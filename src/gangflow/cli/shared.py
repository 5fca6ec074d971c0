"""What a flow's commands and the `gangflow` command have in common."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import click

from gangflow.cli.terminal.text import give_up, parse_ranks
from gangflow.core import debug, values
from gangflow.core.settings import Settings, variables
from gangflow.exception import GangflowError
from gangflow.flow.not_offered import COMMANDS
from gangflow.runner import debug_log
from gangflow.runner.lifecycle import Abandoned
from gangflow.store.base import is_name
from gangflow.store.catalog import flow_names, run_ids
from gangflow.store.location import KINDS, locate, open_checked

F = TypeVar("F", bound=Callable[..., Any])
_ERASE_BELOW = "\r\x1b[J"
json_option = click.option("--json", "as_json", is_flag=True, help="Print data, not text.")


class ExplainingGroup(click.Group):
    """A group of commands that shows a user's mistake as a message, with no traceback."""

    def __init__(self, *arguments: Any, later: Mapping[str, str] = {}, **settings: Any) -> None:
        """`later` names commands as `module:name`. Each is imported when it is asked for, so `run` starts sooner."""
        super().__init__(*arguments, **settings)
        self._later = later

    def main(self, *arguments: Any, **settings: Any) -> Any:
        _open_closed_streams()
        try:
            return super().main(*arguments, **settings)
        except Abandoned as abandoned:
            exit_at_once(abandoned.status)
        except OSError as error:
            stream = _echoed_to(error)
            if not stream:
                raise
            raise SystemExit(f"Error: {give_up(stream, error)}") from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self._later})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._later:
            module, _, name = self._later[cmd_name].partition(":")
            self.add_command(getattr(importlib.import_module(module), name), cmd_name)
        return super().get_command(ctx, cmd_name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        instead = COMMANDS.get(args[0])
        if instead:
            ctx.fail(f"gangflow does not offer Metaflow's command '{args[0]}'. {instead}.")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GangflowError as error:
            raise click.ClickException(str(error)) from None


def _open_closed_streams() -> None:
    """Open /dev/null for each standard stream that is closed, or the next file opened would be written to."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # it gets the lowest free number
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def exit_at_once(status: int) -> NoReturn:
    """End the process of a launcher that has abandoned its run, without waiting for its threads."""
    for stream in (sys.stdout, sys.stderr):
        with debug.ignoring(OSError):
            stream.flush()
    os._exit(status)


def _echoed_to(error: OSError) -> str | None:
    """Return the standard stream that `click.echo` was writing to, if the error is from there."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code is not click.echo.__code__:
        trace = trace.tb_next
    if not trace:
        return None
    return "stderr" if trace.tb_frame.f_locals["err"] else "stdout"


def keep_warm(context: click.Context, option: click.Parameter, value: str | None) -> None:
    """Turn `--keep-warm` into its setting, which is the default of the pod option."""
    if value is not None:
        try:
            os.environ["GANGFLOW_KUBERNETES_KEEP_WARM"] = str(values.duration(value))
        except ValueError as error:
            raise click.BadParameter(str(error)) from None


def _set_pdb(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    """Turn `--pdb` into its setting."""
    if is_given:
        os.environ["GANGFLOW_PDB"] = "true"


pdb_option = click.option(
    "--pdb", is_flag=True, expose_value=False, callback=_set_pdb, help="Open the debugger on an uncaught exception."
)


def _start_debug_log(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    if context.resilient_parsing or debug.is_enabled():
        return
    if is_given or _is_debug_set():
        # The cursor rests above the live view. Each line erases that view, which its next frame draws again.
        can_erase = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        debug_log.enable(_ERASE_BELOW if can_erase else "")


def _is_debug_set() -> bool:
    try:
        settings = Settings.load()
    except GangflowError:
        return False  # the command itself reports that, each in its own way
    try:
        return debug_log.is_asked_for(settings)
    except GangflowError as error:
        raise click.ClickException(str(error)) from None


debug_option = click.option(
    "--debug",
    is_flag=True,
    expose_value=False,
    callback=_start_debug_log,
    help="Log what the launcher and the agents do, on standard error.",
)


def _checked_ranks(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    try:
        parse_ranks(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return value


ranks_option = click.option(
    "--ranks", "shown_ranks", metavar="LIST", callback=_checked_ranks, help="Show only these ranks' output: 0,3 or 0-7."
)


def store_options(command: F) -> F:
    """Add `--datastore` and `--datastore-root` to a command."""

    def option(name: str, **settings: Any) -> Callable[[F], F]:
        return click.option(f"--{name}", envvar=variables(name.upper().replace("-", "_")), **settings)

    kind = option("datastore", type=click.Choice(KINDS), help="Where runs are kept.")
    return kind(option("datastore-root", help="The store's folder or bucket.")(command))


def runs_like(context: click.Context, argument: click.Parameter, begun: str) -> list[str]:
    """Complete a run: first its name, and after the slash its id."""
    store = open_checked(locate(Settings.load(), context.params["datastore"], context.params["datastore_root"]))
    flow, slash, _ = begun.partition("/")
    names = flow_names(store)
    if slash and flow in names:
        names = [f"{flow}/{run}" for run in run_ids(store, flow)]
    return [name for name in names if name.startswith(begun) and all(map(is_name, name.split("/")))]


def examples(*lines: str) -> str:
    """Return a command's `epilog`."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return aligned columns. A user's text in them cannot move the cursor or begin a line."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
