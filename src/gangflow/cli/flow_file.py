"""`gangflow run flow.py`: becomes `python flow.py run`, with gangflow standing in for Metaflow if need be."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click
from click.core import ParameterSource

from gangflow.core import main_file
from gangflow.exception import GangflowError
from gangflow.flow.source import library_of

# Our options that a flow takes before its command, and after it.
_BEFORE = ("datastore", "datastore_root", "quiet", "dry_run", "include", "exclude")
_AFTER = ("specs", "max_workers", "tags", "detach", "shown_ranks")
_BOOT = "from gangflow.flow.loader import run_as_main; run_as_main()"


def is_flow(path: str) -> bool:
    """Whether the path is a Python file that defines a flow, gangflow's or Metaflow's."""
    return path.lower().endswith(".py") and library_of(path) is not None


def hand_over(context: click.Context, path: str, arguments: Sequence[str]) -> NoReturn:
    """Replace this process by the flow's command line, with the options that were given to `context`'s command."""
    if not os.path.isfile(path):
        raise GangflowError(f"There is no flow {path} in {os.getcwd()}.")
    given = _given_words(context, path)
    before = [word for name in _BEFORE for word in given.get(name, ())]
    after = [word for name in _AFTER for word in given.get(name, ())]
    top, command, rest = split(arguments)
    become(path, [*before, *top, command, *after, *rest])


def become(path: str, arguments: Sequence[str], new_copy: str | None = None) -> NoReturn:
    """Replace this process by the flow's command line, which removes `new_copy` if it starts no run."""
    removal = f"from gangflow.runner.code import copies; copies.remove_at_exit({new_copy!r}); " if new_copy else ""
    variables = {} if library_of(path) == "gangflow" else {main_file.METAFLOW_VARIABLE: "1"}
    line = [sys.executable, "-c", removal + _BOOT, path, *arguments]
    os.execve(sys.executable, line, {**os.environ, **variables})


def _given_words(context: click.Context, path: str) -> dict[str, list[str]]:
    """Return, by name, the words of each option that was typed. Raises for one that a flow does not take."""
    given = {}
    for option in context.command.params:
        name = str(option.name)
        # An option that exposes no value has set a variable, which the flow inherits.
        if not option.expose_value or name in ("command", "is_flow"):
            continue
        if context.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
            continue
        if name not in _BEFORE + _AFTER:
            raise GangflowError(f"{option.opts[0]} is for a script, and {path} is a flow. Leave it out.")
        value = context.params[name]
        several = value if isinstance(value, tuple) else [value]
        given[name] = [option.opts[0] if item is True else f"{option.opts[0]}={item}" for item in several]
    return given


def split(arguments: Sequence[str]) -> tuple[Sequence[str], str, Sequence[str]]:
    """Return the options before the flow's command, that command, and the rest. The command is `run` by default."""
    from gangflow.cli.flow import commands  # a script's run does not pay for the import

    options = [option for option in commands.params if isinstance(option, click.Option)]
    takes = {name: 0 if it.is_flag else it.nargs for it in options for name in (*it.opts, *it.secondary_opts)}
    end = _end_of_options(arguments, takes)
    is_command_named = end < len(arguments) and arguments[end] in commands.list_commands(click.Context(commands))
    if not is_command_named:
        del takes["--debug"]  # many flows have a parameter of that name, and `run` takes ours too
        end = _end_of_options(arguments, takes)
    if end < len(arguments) and not arguments[end].startswith("-"):
        return arguments[:end], arguments[end], arguments[end + 1 :]
    return arguments[:end], "run", arguments[end:]


def _end_of_options(arguments: Sequence[str], takes: Mapping[str, int]) -> int:
    """Return the index of the first word that belongs to none of these options, each with its number of values."""
    end = 0
    while end < len(arguments):
        name, equals, _ = arguments[end].partition("=")
        if name not in takes:
            break
        end += max(takes[name], 1) if equals else takes[name] + 1
    return end
