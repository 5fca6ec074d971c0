"""Names a script's run: as the user says, or after the program that does the work."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath

from gangflow.core.task_ids import script_name
from gangflow.exception import GangflowError

_LONGEST = 60  # characters
_SHELL = r"(ba|da|z|k)?sh"
# Programs and modules that only run another.
_WRAPPER = (
    rf"{_SHELL}|i?python[\d.]*|env|exec|time|timeout|nice|nohup|setsid|stdbuf|numactl|taskset|xvfb-run|uvx?|poetry|pdm"
    r"|pixi|conda|(micro)?mamba|torchrun|accelerate|deepspeed|composer|horovodrun|mpirun|mpiexec|nsys|ncu|Rscript|julia"
    r"|torch\.distributed\.(run|launch)|accelerate\.commands\.launch|cProfile|pdb|debugpy|coverage"
)
_NO_PROGRAM = r"run|launch|profile|\d[\d.,-]*[smhd]?|.*=.*"  # what a wrapper takes before the program
_FLAGS = ("--", "-i", "-u", "--standalone", "--no-python", "--no-capture-output", "--no-sync", "--frozen")
_SETS_UP = (
    r"cd|export|set|source|\.|echo|printf|sleep|mkdir|cp|mv|rm|ls|cat|tee|touch|test|\[|exit|true|wait|trap|pip3?"
)
_KEYWORDS = ("if", "then", "else", "elif", "fi", "while", "until", "do", "done", "{", "}", "!")
_SCRIPT = r"(?is).*\.(py|sh|r|jl)"
_CONFIG = r"(?i)(^|[/_.-])(conf|configs?|cfgs?|settings)[/.]"


def name_of(command: Sequence[str], given: str | None) -> str:
    """Return the run's name. `given` is that of --name."""
    if given is None:
        words = ["python", *command] if command[0] == "-m" else command
        return script_name(_program(words))[:_LONGEST] or "command"
    if not isinstance(given, str) or not re.search(r"[^\W_]", given) or len(given) > _LONGEST:
        raise GangflowError(f"--name takes up to {_LONGEST} characters, with a letter or a digit among them.")
    return script_name(given)


def _program(words: Sequence[str]) -> str:
    """Return the name of the script, module or program that a command comes to. No other word may be returned."""
    first = words[0] if os.path.isfile(words[0]) else (words[0].split() or [""])[0]
    own = os.path.basename(first)
    if re.fullmatch(_SCRIPT, own):
        return PurePath(own).stem
    is_wrapper = re.fullmatch(_WRAPPER, own)
    for number, word in enumerate(words[1:], 1):
        before = words[number - 1]
        may_be_value = before.startswith("-") and "=" not in before and before not in _FLAGS
        if re.fullmatch(_SHELL, own) and re.fullmatch(r"-[a-z]*c", before):
            return _of_shell_line(word) or own
        if "python" in own and before == "-c":
            break
        if is_wrapper and before in ("-m", "--module"):
            return _program(words[number:]) if re.fullmatch(_WRAPPER, word) else word
        if _is_script(word) and not re.search(_CONFIG, f"{before}/") and (is_wrapper or not may_be_value):
            return PurePath(word).stem
        is_program = not may_be_value and not word.startswith("-") and not re.fullmatch(_NO_PROGRAM, word)
        if is_wrapper and (is_program or re.fullmatch(_WRAPPER, os.path.basename(word))):
            return _program(words[number:])
    return PurePath(own).stem


def _is_script(word: str) -> bool:
    is_one_word = os.path.isfile(word) or not re.search(r"[\s=]", word)
    return is_one_word and bool(re.fullmatch(_SCRIPT, word)) and not re.search(_CONFIG, word)


def _of_shell_line(line: str) -> str | None:
    """Return the name of the line's last command that runs a script, or else of the last that is no preparation."""
    commands = _commands(line)
    working = [command for command in commands if not re.fullmatch(_SETS_UP, _program(command) or ".")]
    with_script = [command for command in working if "-m" in command or any(map(_is_script, command))]
    return _program((with_script or working or commands[:1])[-1]) if commands else None


def _commands(line: str) -> list[list[str]]:
    """Split a line into its commands, without their variables, their redirections and what they are piped to."""
    lexer = shlex.shlex(line.replace("\\\n", " "), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    try:
        tokens = list(lexer)
    except ValueError:  # the shell will say what is wrong
        return []
    commands: list[list[str]] = [[]]
    is_skipping = False
    for token in tokens:
        if token and not token.strip("();<>|&\n"):
            is_skipping = token == "|" or not {"<", ">", "("}.isdisjoint(token) or token == ")"
            commands.append([])
        elif not is_skipping and (commands[-1] or not ("=" in token or token in _KEYWORDS)):
            commands[-1].append(token)
    return [command for command in commands if command and command[0] not in ("for", "case")]
