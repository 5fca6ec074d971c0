"""Checks a command line, or a synopsis such as `gangflow ps [--all]`, against the real commands. Nothing is run."""

import re
import shlex

import click

from gangflow.cli import flow_file
from gangflow.cli.flow import commands as flow_commands
from gangflow.cli.main import main as tool_commands

ROOTS = {"gangflow": tool_commands, "python flow.py": flow_commands}
LINE = re.compile(r"(?:^|\$\()(?:\w+=\S+ )*(gangflow|python \w+\.py) (.*)")


def subcommands(command):
    context = click.Context(command)
    names = command.list_commands(context) if isinstance(command, click.Group) else ()
    return {name: command.get_command(context, name) for name in names}


def every_command(roots=ROOTS):
    """By the words that lead to it."""
    for path, command in roots.items():
        yield path, command
        yield from every_command({f"{path} {name}": it for name, it in subcommands(command).items()})


def mistake(line, parameters=("--alpha",)):
    """What is wrong with the line, if anything. `parameters` are the options of its flow."""
    program, rest = LINE.search(line).groups()
    rest = re.sub(r'\)"$| \| kubectl .*', "", rest)
    words = [word.strip("[]") for word in shlex.split(rest, comments=True) if word != "|"]
    return _mistake(tool_commands if program == "gangflow" else flow_commands, words, parameters)


def _mistake(command, words, parameters):
    options = [it for it in command.params if isinstance(it, click.Option)]
    takes = {name: 0 if it.is_flag else it.nargs for it in options for name in (*it.opts, *it.secondary_opts)}
    takes |= {"--help": 0} | dict.fromkeys(parameters if command.name in ("run", "trigger") else (), 1)
    below, is_tools = subcommands(command), command in subcommands(tool_commands).values()
    while words and (word := words.pop(0)) != "--":
        if re.fullmatch(r"-[a-z]{2,}", word):  # several short flags in one
            words[:0] = [f"-{letter}" for letter in word[1:]]
        elif word.startswith("-"):
            if (name := word.partition("=")[0]) not in takes:
                return f"`{command.name}` has no option {name}"
            del words[: takes[name] - (name != word)]
        elif is_tools and command.name == "deploy":
            return _mistake(flow_commands, flow_words(words, "deploy"), parameters)
        elif is_tools and command.name == "run" and word == "flow.py":
            before, name, after = flow_file.split(words)
            return _mistake(flow_commands, [*before, name, *after], parameters)
        elif is_tools and command.name == "run" and not word.endswith(".yaml"):
            return None  # the rest is the script's
        elif word in below:
            return _mistake(below[word], words, parameters)
        elif command.name == "logs" and below:
            return _mistake(below["show"], words, parameters)
        elif below:
            return None if word.isupper() or word == "..." else f"there is no command `{word}`"
    return None


def flow_words(words, command):
    """`gangflow deploy` takes the options from both sides of a flow's command."""
    before = {name for option in flow_commands.params for name in option.opts if option.is_flag}
    return [*(word for word in words if word in before), command, *(word for word in words if word not in before)]
