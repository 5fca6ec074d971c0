"""A page's request, the errors that it may raise, and the templates that draw it."""

import time
from collections.abc import Collection
from urllib.parse import parse_qsl, quote, urlencode

import jinja2

from gangflow.cli.terminal import goodput, report, text, training
from gangflow.cli.web import charts, labels
from gangflow.cli.web.progress import shown_state
from gangflow.core.values import size_text
from gangflow.exception import GangflowError
from gangflow.runner.goodput import PARTS
from gangflow.store.commands import command


class NotFound(GangflowError):
    """The store has no such thing."""


class BadRequest(GangflowError):
    """A field of the address has a wrong value."""


class Request:
    """The path and the fields of a page's address."""

    def __init__(self, target: str) -> None:
        path, _, query = target.partition("?")
        self.path = path.rstrip("/") or "/"
        self._pairs = parse_qsl(query, keep_blank_values=True)
        self._fields = dict(self._pairs)

    def text(self, name: str, default: str = "") -> str:
        return self._fields.get(name, default)

    def texts(self, name: str) -> list[str]:
        """Return the different values of a field that may be repeated."""
        return list(dict.fromkeys(value for key, value in self._pairs if key == name))

    def choice(self, name: str, allowed: Collection[str]) -> str:
        value = self.text(name)
        if value and value not in allowed:
            raise BadRequest(f"'{name}' must be one of {', '.join(allowed)}, not '{value}'.")
        return value

    def number(self, name: str, default: int | None = None) -> int | None:
        """Return a field as a whole number, or None if it is given and empty."""
        if name not in self._fields:
            return default
        value = self._fields[name]
        if value and not (value.isdecimal() and len(value) < 19):
            raise BadRequest(f"'{name}' must be a whole number from 0, not '{value}'.")
        return int(value) if value else None

    def link(self, **changes: object) -> str:
        """Return a link to this page with other fields. None takes one away."""
        return _with_fields(self.path, self._fields | changes)


def link(*parts: object, **fields: object) -> str:
    return _with_fields("/" + "/".join(quote(str(part), safe="") for part in parts), fields)


def _with_fields(path: str, fields: dict[str, object]) -> str:
    query = urlencode({name: value for name, value in fields.items() if value is not None})
    return f"{path}?{query}" if query else path


def templates() -> jinja2.Environment:
    """Return the templates, which escape all that is put into them."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gangflow.cli.web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"ending": report.ending, "headline": report.headline}  # as a terminal words them
    environment.filters["command"] = command
    environment.filters |= {"debug_command": report.debug_command}
    environment.filters |= {"seconds": text.duration, "size": size_text}
    environment.filters |= {"tick": _tick, "clock": _clock, "commas": "{:,}".format}
    environment.filters |= {"given": labels.whole, "metric": training.value_text}
    environment.filters |= {"share": goodput.share, "costs": goodput.costs}
    environment.globals |= {"link": link, "shown_state": shown_state, "PARTS": PARTS, "CHART_SIZE": charts.SIZE}
    environment.globals["MOST_COMPARED"] = charts.STYLES
    return environment


def _tick(seconds: float) -> str:
    parts = {"h": seconds // 3600, "m": seconds // 60 % 60, "s": seconds % 60}
    return "".join(f"{count:g}{unit}" for unit, count in parts.items() if count) or "0"


def _clock(moment: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(moment))
