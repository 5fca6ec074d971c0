"""The rows, as `local`, `pods` and `scale` declare them."""

from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    sides: Callable  # given a `Bench`, returns functions that each take one measurement: ours, and its peer's
    peer: str | None
    at_most: float  # times the peer's median; with no peer, the limit of every measurement
    unit: str
    is_long: bool  # 3 repetitions by default, and no warm-up


class Unavailable(Exception):
    """A row cannot be measured here."""


ROWS = {}


def row(at_most, peer=None, unit="s", is_long=False):
    def declare(sides):
        ROWS[sides.__name__.replace("_", "-")] = Row(sides, peer, at_most, unit, is_long)
        return sides

    return declare
