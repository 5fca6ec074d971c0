"""Checks decorators' arguments, and adds those of `--with`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gangflow.core import values
from gangflow.exception import GangflowError, nearest
from gangflow.flow.config import evaluate
from gangflow.flow.decorators import Use
from gangflow.flow.not_offered import refusal

Parsers = Mapping[str, Callable[[Any], Any]]
Options = dict[str, dict[str, Any]]  # by decorator, its parsed arguments


def _variables(value: object) -> dict[str, str]:
    variables = {name: str(item) for name, item in values.mapping(value).items()}
    for name, item in variables.items():
        if not name or "=" in name or "\0" in name + item:
            raise ValueError(f"{name!r} cannot be a variable: its name has no '=', and neither part has a NUL.")
    return variables


def _attribute(value: object) -> str:
    if not values.text(value).isidentifier():
        raise values.refuse(value, "the name of an attribute")
    return str(value)


def _project_name(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9_]{1,128}", values.text(value)):
        raise values.refuse(value, "at most 128 lower-case letters, digits and '_'")
    return str(value)


def _port(value: object) -> int:
    if not 0 < values.count(value) < 65536:
        raise values.refuse(value, "a port, from 1 to 65535")
    return values.count(value)


def _versions(value: object) -> dict[str, str]:
    return {name: values.scalar(version) for name, version in values.mapping(value).items()}


def _python(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"3\.[1-9]\d(\.\d+|\.\*)?", value):
        raise values.refuse(value, 'a version from 3.10 on, in quotes: "3.11" or "3.11.9"')
    return value.removesuffix(".*")


def _functions(value: object) -> list[Callable[..., object] | str]:
    if not isinstance(value, (list, tuple)) or not all(callable(it) or isinstance(it, str) for it in value):
        raise values.refuse(value, "a list of functions, or of their names")
    return list(value)


def _sources(value: object) -> list[object]:
    if not isinstance(value, (list, tuple)):
        raise ValueError("it must be a list.")  # and is not repeated, as it may hold a secret
    return list(value)


_PYPI: Parsers = {"packages": _versions, "python": _python, "disabled": values.boolean}
_CONDA: Parsers = {**_PYPI, "libraries": _versions}
_ON_STEPS: dict[str, Parsers | None] = {
    "step": {"start": values.boolean, "end": values.boolean},
    "parallel": {
        "framework": values.text,
        "nproc_per_node": values.at_least_one,
        "master_port": _port,
        "spares": values.count,
        "node_check": values.shell_line,
    },
    "retry": {"times": values.count, "minutes_between_retries": values.number, "disruptions": values.count},
    "catch": {"var": _attribute, "print_exception": values.boolean},
    "timeout": dict.fromkeys(("seconds", "minutes", "hours"), values.number)
    | {"stall_timeout": values.positive_duration},
    "resources": {
        "cpu": values.cores,
        "memory": values.megabytes,
        "disk": values.disk,
        "gpu": values.count,
        "shared_memory": values.mebibytes,
    },
    "environment": {"vars": _variables},
    "checkpoint": {
        "load_policy": values.one_of("fresh", "eager", "none"),
        "show_card": values.boolean,  # accepted, and without effect
        "temp_dir_root": values.text,
        "keep": values.at_least_one,
    },
    "card": {
        "type": values.text,
        "id": values.text,
        "options": values.mapping,
        "timeout": values.number,
        "save_errors": values.boolean,
        "refresh_interval": values.number,
        "customize": values.boolean,
        "rank": values.one_of("high", "medium", "low"),
    },
    "secrets": {"sources": _sources, "role": values.text, "allow_override": values.boolean},
    "pypi": _PYPI,
    "conda": _CONDA,
    "kubernetes": None,  # `spec.pod` parses these, with their settings
}
_ON_FLOWS: dict[str, Parsers | None] = {
    "project": {"name": _project_name, "branch": _project_name, "production": values.boolean},
    "schedule": dict.fromkeys(("hourly", "daily", "weekly"), values.boolean)
    | dict.fromkeys(("cron", "timezone"), values.text)
    | {"concurrency_policy": values.one_of("Allow", "Forbid", "Replace")},
    "pypi_base": _PYPI,
    "conda_base": _CONDA,
    "exit_hook": {"on_success": _functions, "on_error": _functions, "options": values.mapping},
    "trigger_on_finish": None,
}
_REPEATABLE = ("card", "exit_hook")  # their arguments are listed under "each"
_ADDABLE = _ON_STEPS.keys() - {"step", "parallel"}


def of_step(uses: Sequence[Use], configs: Mapping[str, Any], where: str) -> Options:
    """Return the checked arguments of a step's decorators. `where` begins an error's message."""
    return _parse(uses, _ON_STEPS, configs, where)


def of_flow(uses: Sequence[Use], configs: Mapping[str, Any], where: str) -> Options:
    """Return the checked arguments of the decorators on a flow's class."""
    return _parse(uses, _ON_FLOWS, configs, where)


def _parse(uses: Sequence[Use], known: Mapping[str, Parsers | None], configs: Mapping[str, Any], where: str) -> Options:
    options: Options = {}
    for name, given, positional in uses:
        try:
            if name not in known:
                raise ValueError(f"it belongs on {'the class' if name in _ON_FLOWS else 'a step'}.")
            if name in options and name not in _REPEATABLE:
                raise ValueError("it is there twice. Keep one.")
            if positional:
                raise ValueError(f"its arguments need names, and {positional[0]!r} has none.")
            given = evaluate(given, configs)
            parsers = known[name]
            parsed = given if parsers is None else values.arguments(given, parsers)
            if name in _REPEATABLE:
                options.setdefault(name, {"each": []})["each"].append(parsed)
            else:
                options[name] = parsed
        except (ValueError, GangflowError) as error:
            raise GangflowError(f"{where}, @{name}: {error}") from None
    return options


def parse_spec(spec: str) -> Use:
    """Parse `name:key=value,...`, as given to `--with`."""
    name, _, rest = (part.strip() for part in spec.partition(":"))
    if name == "batch":
        raise GangflowError(str(refusal(name)))
    if name not in _ADDABLE:
        raise GangflowError(f"--with cannot add '{name}'. {nearest(name, _ADDABLE)}")
    return Use(name, parse_arguments(f"--with {name}", rest))


def parse_arguments(option: str, rest: str) -> dict[str, Any]:
    """Parse `key=value,...`. A value is JSON if it can be, and otherwise text."""
    arguments: dict[str, Any] = {}
    if not re.search(r'(?<!\\)"', rest):  # every quote is escaped
        rest = rest.replace('\\"', '"')
    for pair in _pairs(rest):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or key in arguments:
            raise GangflowError(f"{option}: '{key}' must be given once, as key=value.")
        arguments[key] = _value(value)
    return arguments


def _pairs(text: str) -> list[str]:
    """Split at each comma that a `key=` follows, outside double quotes."""
    if not text:
        return []
    pairs = []
    start = 0
    for match in re.finditer(r'"(?:\\.|[^"\\])*"|,(?=[\w ]+=)', text):
        if match[0] == ",":
            pairs.append(text[start : match.start()])
            start = match.end()
    return [*pairs, text[start:]]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text == "None" else text
