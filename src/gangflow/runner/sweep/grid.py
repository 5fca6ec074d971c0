"""Turns a script with `{name}` placeholders into one script for each combination of the values."""

import collections
import hashlib
import itertools
import json
import math
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gangflow.core.script import Script
from gangflow.core.task_ids import label_of
from gangflow.exception import GangflowError, nearest
from gangflow.runner.code.listing import is_under

MAX_COMBINATIONS = 256
_MAX_NAMES = 16
_LONGEST_VALUE = 400
_LONGEST_FOLDER = 100
_NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,59}"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")  # {{name}}, or {name} but not ${name}
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_FOLDER_OPTIONS = {"output": "--output", "checkpoint_dir": "--checkpoint-dir"}
# The fields of a script in which placeholders are filled.
_FILLED = ("command", "env", "name", "tags", "from_run", "nodes", "nproc_per_node", *_FOLDER_OPTIONS)

Grid = dict[str, list[str]]


class Combination(NamedTuple):
    """One value for each name, and the script with them filled in."""

    values: dict[str, str]
    script: Script
    folder: str  # a folder's name that no other combination has
    places: dict[str, str]  # by each durable folder as the script names it, where it lies on this machine

    @property
    def label(self) -> str:
        return label_of(self.values)


def parse(texts: Iterable[str]) -> Grid:
    """Parse the `--sweep` options. No message repeats a value, which may be a credential."""
    grid: Grid = {}
    for text in texts:
        name, equals, values = text.partition("=")
        if not equals or not re.fullmatch(_NAME, name):
            raise GangflowError("--sweep takes a name and its values, as in --sweep lr=0.1,0.01.")
        if name in grid:
            raise GangflowError(f"--sweep {name} is given twice. Give all its values at once, as in {name}=1,2.")
        grid[name] = _split(name, values)
    return grid


def _split(name: str, text: str) -> list[str]:
    """Split at the commas that are outside brackets. A backslash makes a comma or a bracket an ordinary character."""
    values = [""]
    awaited: list[str] = []
    for piece in re.findall(r"(?s)\\[][(){},]|.", text):
        if piece == "," and not awaited:
            values.append("")
            continue
        values[-1] += piece[-1]
        if piece in _BRACKETS:
            awaited.append(_BRACKETS[piece])
        elif awaited and piece == awaited[-1]:
            awaited.pop()
    if awaited:
        raise GangflowError(f"--sweep {name} lacks a closing {awaited[-1]}. Add it, or put \\ before the opening one.")
    return values


def checked(given: Mapping[str, Sequence[object]]) -> Grid:
    """Return the values as text. Raises unless they make a sweep of a size that can run."""
    if not isinstance(given, Mapping) or not all(isinstance(it, str) and re.fullmatch(_NAME, it) for it in given):
        raise GangflowError('A sweep gives values by name, as in {"lr": [0.1, 0.01]}. A name is one word.')
    if len(given) > _MAX_NAMES:
        raise GangflowError(f"A sweep has at most {_MAX_NAMES} names, and this one has {len(given)}.")
    grid: Grid = {}
    for name, values in given.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise GangflowError(f"The sweep's {name} needs a list of values, as in [0.1, 0.01].")
    count = math.prod(map(len, given.values()))
    if count > MAX_COMBINATIONS:
        raise GangflowError(f"That makes {count:,} combinations, and a sweep has at most {MAX_COMBINATIONS}. Split it.")
    for name, values in given.items():
        grid[name] = [json.dumps(it) if isinstance(it, list | dict) else str(it) for it in values]
        _check_values(name, grid[name])
    return grid


def _check_values(name: str, values: list[str]) -> None:
    for number, value in enumerate(values, 1):
        where = f"Value {number} of --sweep {name}"
        if not value:
            raise GangflowError(f"{where} is empty. Remove the comma that is too many.")
        if value != value.strip() or not value.isprintable():
            raise GangflowError(f"{where} has a space at one end, or a control character. Remove it.")
        if len(value) > _LONGEST_VALUE:
            raise GangflowError(f"{where} is over {_LONGEST_VALUE} characters. Sweep over the names of files instead.")
        if values.index(value) + 1 < number:
            raise GangflowError(
                f"{where} repeats value {values.index(value) + 1}. To repeat a run, add a name: --sweep seed=1,2."
            )


def combinations(script: Script, grid: Grid) -> list[Combination]:
    """Return the combinations in their order, in which the last name changes fastest."""
    _check_placeholders(script, grid)
    every = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    found = []
    for values, folder in zip(every, _folder_names(every), strict=True):
        found.append(Combination(values, script_for(script, values), folder, _places(script, values, folder)))
    _check_apart(found)
    return found


def names_in(text: str) -> list[str]:
    """Return the names of the placeholders in a text."""
    return [match[2] for match in _PLACEHOLDER.finditer(text) if match[2]]


def is_placeholder(text: str, grid: Grid) -> bool:
    """Whether the text is one of the grid's placeholders, and nothing else."""
    return any(text == f"{{{name}}}" for name in grid)


def script_for(script: Script, values: Mapping[str, str]) -> Script:
    """Return the script of one combination."""
    fields = {field: filled(getattr(script, field), values) for field in _FILLED}
    return script._replace(sweep={}, max_workers=None, resume=None, **fields)


def filled(given: Any, values: Mapping[str, str]) -> Any:
    """Return a text, or an option's value that holds texts, with the placeholders filled in."""
    if isinstance(given, str | os.PathLike):
        return _PLACEHOLDER.sub(lambda match: match[1] or values.get(match[2], match[0]), os.fspath(given))
    if isinstance(given, Mapping):
        return {name: filled(value, values) for name, value in given.items()}
    if isinstance(given, list | tuple):
        return [filled(item, values) for item in given]
    return given


def _texts(given: Any) -> list[str]:
    if isinstance(given, Mapping):
        given = list(given.values())
    if isinstance(given, list | tuple):
        return [text for item in given for text in _texts(item)]
    return [os.fspath(given)] if isinstance(given, str | os.PathLike) else []


def _check_placeholders(script: Script, grid: Grid) -> None:
    used = set()
    for field in _FILLED:
        for name in (name for text in _texts(getattr(script, field)) for name in names_in(text)):
            used.add(name)
            if name not in grid and field != "env":  # a variable that is passed on may have braces of its own
                raise GangflowError(
                    f"No --sweep has the name in {{{name}}}. {nearest(name, grid)} "
                    f"To pass the braces on, write {{{{{name}}}}}."
                )
    for field in set(Script._fields) - {*_FILLED, "sweep"}:
        for name in (name for text in _texts(getattr(script, field)) for name in names_in(text) if name in grid):
            option = "--with" if field in ("kubernetes", "resources") else f"The option {field}"
            raise GangflowError(f"{option} is the same for all combinations, so it cannot have {{{name}}}.")
    for name in grid:
        if name not in used:
            raise GangflowError(f"--sweep {name} is not used. Put {{{name}}} in the script's arguments, or in --env.")


def _folder_names(every: Sequence[Mapping[str, str]]) -> Iterator[str]:
    """Yield a name for each. One that is too long, or that differs from another only in case, ends in a hash."""
    names = [urllib.parse.quote(label_of(values), safe="=,+") for values in every]
    counts = collections.Counter(name.lower() for name in names)
    for values, name in zip(every, names, strict=True):
        if len(name) > _LONGEST_FOLDER or counts[name.lower()] > 1:
            yield f"{name[:_LONGEST_FOLDER]}-{hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]}"
        else:
            yield name


def _places(script: Script, values: Mapping[str, str], folder: str) -> dict[str, str]:
    """Return where each durable folder lies here. One that lacks a placeholder is divided among the combinations."""
    here = os.getcwd()
    named = [(option, text) for field, option in _FOLDER_OPTIONS.items() for text in _texts(getattr(script, field))]
    places: dict[str, str] = {}
    for option, text in sorted(named, key=lambda each: len(os.path.abspath(filled(each[1], values)))):
        path = filled(text, values)
        outer = next((each for each in places if is_under(os.path.abspath(path), [os.path.abspath(each)])), None)
        lacking = [name for name in values if name not in names_in(text)]
        if is_under(here, [os.path.abspath(path)]):
            raise GangflowError(f"All combinations would share {option} {path or '.'}. Name a folder below this one.")
        if outer and not os.path.isabs(path):
            places[path] = os.path.normpath(os.path.join(places[outer], os.path.relpath(path, outer)))
        elif not lacking:
            places[path] = path
        elif not os.path.isabs(path) and is_under(os.path.abspath(path), [here]):
            places[path] = os.path.join(path, folder)
        else:
            better = os.path.join(text, "-".join(f"{{{name}}}" for name in lacking))
            raise GangflowError(f"Several combinations would share {option} {path}. Name one for each: {better}.")
    return places


def _check_apart(every: Sequence[Combination]) -> None:
    """Raise if a folder of one combination is another's, or lies in another's."""
    owners: dict[str, Combination] = {}
    placed = [(os.path.abspath(place), each) for each in every for place in each.places.values()]
    for place, each in sorted(placed, key=lambda item: len(item[0])):
        other = next((it for path, it in owners.items() if it is not each and is_under(place, [path])), None)
        if other:
            raise GangflowError(
                f"{other.label} and {each.label} would both write to {os.path.relpath(place)}. "
                "Change the placeholders of --output or --checkpoint-dir, so that each has a folder of its own."
            )
        owners[place] = each
