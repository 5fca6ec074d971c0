"""Writes a plain value as a short text, which is stored beside its pickle so that readers need not unpickle it.

The work is bounded by the text's length, however large the value is. No code of the user's is called.
"""

import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from gangflow.core import redaction
from gangflow.core.masking import Masker, may_be_a_credential
from gangflow.core.records import MASK

LONGEST = 200  # characters
_CUT = "…"
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
_LOOKED_AT = 1000  # characters of a string; a credential that the cut would split is still seen whole
_MOST_BITS = 600  # of a whole number that is written out
_SHOWN_AS_TEXT = ("datetime", "decimal", "fractions", "pathlib", "uuid")  # modules


def preview(name: str, value: object) -> str | None:
    """Return the value much as `repr` writes it, with credentials masked. Return None unless it is plain."""
    if type(value) not in _BRACKETS and not issubclass(type(value), dict) and _scalar(value) is None:
        return None
    text = ""
    for piece in _named(name, value):
        text += piece
        if len(text) > LONGEST:
            break
    text = redaction.of_task().text(text)
    return text if len(text) <= LONGEST else text[: LONGEST - 1] + _CUT


def _named(key: object, value: object) -> Iterator[str]:
    name = key[-LONGEST:] if type(key) is str else ""
    if may_be_a_credential(name, value):
        yield MASK
    else:
        yield from _pieces(value, name)


def _pieces(value: Any, name: str = "") -> Iterator[str]:
    """Yield the text bit by bit. Every level yields before it descends, so the caller's limit also ends a cycle."""
    kind = type(value)
    if issubclass(kind, dict):  # as a config is
        yield "{"
        for position, (key, item) in enumerate(dict.items(value)):
            yield ", " if position else ""
            yield from _pieces(key)
            yield ": "
            yield from _named(key, item)
        yield "}"
    elif kind in (set, frozenset) and not value:
        yield "set()"
    elif kind in _BRACKETS:
        yield _BRACKETS[kind][0]
        for position, item in enumerate(_in_order(value)):
            yield ", " if position else ""
            yield from _pieces(item, name)
        yield ",)" if kind is tuple and len(value) == 1 else _BRACKETS[kind][1]
    else:
        yield _scalar(value, name) or f"<{kind.__name__}>"


def _in_order(items: Collection[object]) -> Iterable[object]:
    """Sort a small set, whose order would differ between processes."""
    if type(items) in (set, frozenset) and len(items) <= LONGEST:
        return sorted(items, key=lambda item: _scalar(item) or "")
    return items


def _scalar(value: Any, name: str = "") -> str | None:
    kind = type(value)
    if kind is str:
        return repr(Masker({}).text(value[:_LOOKED_AT], [], "", name))
    if kind is int:
        return repr(value) if value.bit_length() <= _MOST_BITS else None
    if value is None or kind in (bool, float, complex):
        return repr(value)
    module = str(kind.__module__).partition(".")[0]
    numpy = sys.modules.get("numpy")
    is_numpy_number = numpy and module == "numpy" and issubclass(kind, (numpy.number, numpy.bool_))
    if is_numpy_number or kind is range or module in _SHOWN_AS_TEXT:
        try:
            return str(value)[:_LOOKED_AT].encode(errors="backslashreplace").decode()
        except ValueError:  # it has more digits than Python will write
            return None
    return None
