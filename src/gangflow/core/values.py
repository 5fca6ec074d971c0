"""Parsers for option values, which may come from Python, a command line, the environment or a JSON file.

Each returns the clean value, or raises ValueError with what is allowed.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from gangflow.exception import nearest

T = TypeVar("T")

_SUFFIXES = {"": 1.0, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_SUFFIXES |= {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40, "Pi": 2.0**50}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Quantity(NamedTuple):
    """An amount in cores or bytes, and its spelling for Kubernetes."""

    amount: float
    text: str


def refuse(value: object, allowed: str) -> ValueError:
    """Make the error for a value that is not one of those `allowed`."""
    return ValueError(f"got {value!r}, but it must be {allowed}.")


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)) or value == "":
        raise refuse(value, "text")
    return str(value)


def boolean(value: object) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("1", "true", "yes", "0", "false", "no"):
        raise refuse(value, "true or false")
    return spelling in ("1", "true", "yes")


def number(value: Any) -> float:
    """Parse a finite number that is not negative."""
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan  # which is refused below
    if isinstance(value, bool) or not 0 <= parsed < math.inf:
        raise refuse(value, "a number, 0 or more")
    return parsed


def count(value: object) -> int:
    if not re.fullmatch(r"\d+(\.0*)?", str(value).strip()):
        raise refuse(value, "a whole number, 0 or more")
    return int(number(value))


def duration(value: object) -> float:
    """Parse seconds from `90`, `90s`, `30m`, `2h` or `1d`."""
    match = re.fullmatch(r"(\d+\.?\d*) *([smhd]?)", str(value).strip())
    if not match:
        raise refuse(value, "a number of seconds, or a duration such as 90s, 30m or 2h")
    return float(match[1]) * _SECONDS[match[2]]


def positive_duration(value: object) -> float:
    seconds = duration(value)
    if not seconds:
        raise refuse(value, "longer than 0")
    return seconds


def quantity(value: object, bare_unit: str = "") -> Quantity:
    """Parse a Kubernetes quantity. A number with no suffix is counted in `bare_unit`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([A-Za-z]*)", str(value).strip())
    if not match or match[2] not in _SUFFIXES:
        raise refuse(value, "a number, or a quantity such as 500m or 8Gi")
    digits = match[1].removesuffix(".0")
    suffix = match[2] or bare_unit
    return Quantity(float(digits) * _SUFFIXES[suffix], digits + suffix)


def cores(value: object) -> Quantity:
    parsed = quantity(value)
    if parsed.amount < 0.001 or parsed.text[-1] not in "0123456789m":
        raise refuse(value, "a number of cores above 0, such as 2, 0.5 or 500m")
    return parsed


def megabytes(value: object) -> Quantity:
    """Parse a size above 0. A bare number is in MB."""
    parsed = mebibytes(value, "M")
    if not parsed.amount:
        raise refuse(value, "a size above 0, such as 4096 (MB) or 8Gi")
    return parsed


def disk(value: object) -> Quantity:
    """Parse a size, which may be 0. A bare number is in MB."""
    return mebibytes(value, "M")


def mebibytes(value: object, bare_unit: str = "Mi") -> Quantity:
    """Parse a size, which may be 0. A bare number is in `bare_unit`."""
    parsed = quantity(value, bare_unit)
    if parsed.text.endswith("m"):
        raise refuse(value, "a size such as 500M or 500Mi; to Kubernetes a small m means thousandths of a byte")
    return parsed


def one_of(*choices: str) -> Callable[[object], str]:
    """Return a parser that takes any of the choices, in any case."""

    def parse(value: object) -> str:
        for choice in choices:
            if str(value).lower() == choice.lower():
                return choice
        raise refuse(value, "one of " + ", ".join(choices))

    return parse


def _from_json(value: object, allowed: str) -> object:
    """Parse text as JSON, and return anything else as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        quoted = "; the single quotes around it reached the program" if value.startswith("'") else ""
        raise refuse(value, allowed + quoted) from None


def mapping(value: object) -> dict[str, Any]:
    parsed = _from_json(value, "a dict, or a JSON object")
    if not isinstance(parsed, Mapping) or not all(isinstance(key, str) for key in parsed):
        raise refuse(value, "a dict with text keys, or a JSON object")
    return dict(parsed)


def shell_line(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("it must be a command, as one text, such as 'nvidia-smi'.")
    return value


def size_range(value: object) -> tuple[int, int]:
    """Parse a size of 1 or more, or `MIN:MAX`."""
    if not isinstance(value, str) or ":" not in value:
        return at_least_one(value), at_least_one(value)
    least, most = map(at_least_one, value.split(":", 1))
    if least > most:
        raise ValueError(f"{value} has its larger number first. Write {most}:{least}.")
    return least, most


def at_least_one(value: object) -> int:
    if not count(value):
        raise refuse(value, "1 or more")
    return count(value)


def sequence(value: object) -> list[Any]:
    parsed = _from_json(value, "a list, or a JSON array")
    if not isinstance(parsed, (list, tuple)):
        raise refuse(value, "a list, or a JSON array")
    return list(parsed)


def pairs(value: object) -> dict[str, str]:
    """Parse a dict of text, also from `k=v,k2=v2`."""
    if not isinstance(value, str) or value.lstrip().startswith(("{", "'")):
        return {key: scalar(item) for key, item in mapping(value).items()}
    parsed: dict[str, str] = {}
    for pair in value.split(","):
        key, equals, item = (part.strip() for part in pair.partition("="))
        if not equals or key in parsed:
            raise refuse(value, "key=value pairs, separated by commas, with no key twice")
        parsed[key] = item
    return parsed


def scalar(value: object) -> str:
    """Parse text that may be empty, with booleans spelt as in YAML."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value in ("", None) else text(value)


def arguments(given: Mapping[str, Any], parsers: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    """Parse named arguments. One that is None counts as not given."""
    parsed = {}
    for name, value in given.items():
        if name not in parsers:
            raise ValueError(f"there is no argument '{name}'. {nearest(name, parsers)}")
        try:
            if value is not None:
                parsed[name] = parsers[name](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return parsed


def size_text(amount: float) -> str:
    """Return a number of bytes as text, in powers of ten, as `memory=` counts."""
    if amount < 999.5:
        return f"{amount:.0f} B"
    if amount < 999.5e3:
        return f"{amount / 1e3:.0f} kB"
    if amount < 999.5e6:
        return f"{amount / 1e6:.0f} MB"
    return f"{round(amount / 1e9, 1):g} GB"
