"""Converts a flow's parameters to Argo's, which are text, and back.

A value is JSON, escaped so that neither Argo nor Kubernetes expands anything in it. One that is long, or that JSON
would change, stays in the store, and its text is a pointer.
"""

import json
import re
from typing import Any, NamedTuple

from gangflow.core.records import Ref
from gangflow.deploy.bundle import DeploymentRecords
from gangflow.exception import GangflowError
from gangflow.runner.inputs import check_value
from gangflow.runner.record import with_texts
from gangflow.store.blobs import Blobs

_STORED = "gangflow-stored:"
_LONGEST = 1000  # characters
_KINDS: dict[str, tuple[type, ...]] = {"integer": (int,), "float": (int, float), "boolean": (bool,)}


class Parameter(NamedTuple):
    """A parameter of a deployed flow."""

    name: str  # Argo's
    kind: str  # text, integer, float, boolean, or anything else for any JSON
    default: str | None  # as text; None if it is required
    help: str

    def value(self, text: str, deployment: DeploymentRecords, is_shown: bool = True) -> Ref:
        """Store the value that the text stands for, and return its reference. Raises if it is of another kind."""
        if re.fullmatch(f"{_STORED}[0-9a-f]+", text):
            ref = deployment.values[text.removeprefix(_STORED)].read()
            if ref:
                return ref
        value = self._parse(text)
        check_value(f"The parameter '{self.name}'", value)
        ref = Blobs(deployment.store).dump(value)
        return with_texts(ref, self.name, value) if is_shown else ref

    def _parse(self, text: str) -> Any:
        """Return the value of the JSON. In Argo's UI a person may also type a text parameter's value bare."""
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            if self.kind == "text":
                return text
            raise self._mismatch(text) from None
        if value is None or isinstance(value, list):  # any kind may be unset, or have several values
            return value
        if self.kind == "text":
            return value if isinstance(value, str) else text
        if self.kind in _KINDS and type(value) not in _KINDS[self.kind]:
            raise self._mismatch(text)
        return float(value) if self.kind == "float" else value

    def _mismatch(self, text: str) -> GangflowError:
        return GangflowError(f"The parameter '{self.name}' is {text!r}, which is no {self.kind} value in JSON.")


def name_for(attribute: str) -> str:
    """Return an attribute's name in the ASCII that Argo takes."""
    return re.sub(r"\W", lambda match: f"-{ord(match[0]):x}", attribute, flags=re.ASCII)


def as_text(value: Any, ref: Ref, deployment: DeploymentRecords) -> str:
    """Return the value as JSON where that is exact and short, and else as a pointer into the store."""
    if _is_json(value):
        text = escaped(value)
        if len(text) <= _LONGEST:
            return text
    deployment.values[ref["sha"]].claim(ref)
    return _STORED + ref["sha"]


def escaped(value: Any) -> str:
    """Return the value as JSON with no `{{` and no `$`. Outside strings, neither can occur."""

    def escape(string: re.Match[str]) -> str:
        return string[0].replace("{", r"\u007b").replace("$", r"\u0024")

    return re.sub(r'"(?:\\.|[^"\\])*"', escape, json.dumps(value))


def _is_json(value: Any) -> bool:
    """Whether JSON gives the value back with the same types."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return type(value) in (str, int, float, bool, type(None))
