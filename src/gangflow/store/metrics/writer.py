"""Writes an attempt's points, so that the number of objects grows with the points and not with ranks or writes."""

from typing import NamedTuple

from gangflow.core.debug import ignoring
from gangflow.exception import StoreError
from gangflow.store import fetching
from gangflow.store.metrics import OVERVIEW, piece_name
from gangflow.store.metrics.columns import Columns, encode, join, size_of
from gangflow.store.metrics.curves import Overview
from gangflow.store.runs import RunRecords

FULL_PIECE = 200_000  # points; such a piece is not merged again
_MERGED_AT_ONCE = 8
_BEYOND_OVERVIEW = 20_000  # points, that a reader may have to add to it


class _Recent(NamedTuple):
    """A piece that may yet be merged. The writer keeps its points, to do that with no read."""

    start: int
    end: int
    level: int  # how often it has been merged
    columns: Columns


class MetricsWriter:
    """The one writer of an attempt's points. A call that fails may be made again, with the same points."""

    def __init__(self, records: RunRecords, task: str, attempt: int) -> None:
        self._store = records.store
        self._folder = f"{records.metric_points_folder}/{task}/{attempt}"
        self._recent: list[_Recent] = []
        self._obsolete: list[str] = []
        self._overview = Overview()
        self._overview_end = 0
        self._end = 0

    def append(self, columns: Columns) -> None:
        """Store points with one write. They are safe when this returns."""
        for key, column in columns.items():
            curve = self._overview.curves.get(key)
            column.start = curve.count if curve else 0
        end = self._end + size_of(columns)
        is_full = end - (self._recent[0].start if self._recent else self._end) >= FULL_PIECE
        kept, level = (0, 0) if is_full else self._to_keep()
        replaced = self._recent[kept:]
        start = replaced[0].start if replaced else self._end
        piece = _Recent(start, end, level, join([*(each.columns for each in replaced), columns]))
        self._store.put(self._key(piece), encode(piece.columns))
        self._recent[kept:] = [] if is_full else [piece]
        self._obsolete += map(self._key, replaced)
        self._end = end
        self._overview.add(columns)

    def tidy(self) -> None:
        """Renew the overview if that is due, and delete the pieces that were merged. The next call makes up for one."""
        with ignoring(StoreError):
            if self._end - self._overview_end >= max(_BEYOND_OVERVIEW, self._overview.buckets):
                self._store.put(f"{self._folder}/{OVERVIEW}", self._overview.encode())
                self._overview_end = self._end
            if self._obsolete:
                fetching.each(self._store, self._store.delete, self._obsolete)
                self._obsolete = []

    def _to_keep(self) -> tuple[int, int]:
        """Return how many recent pieces stay as they are, and the level of the one that replaces the others."""
        others = _MERGED_AT_ONCE - 1
        kept = len(self._recent)
        level = 0
        while kept >= others and self._recent[kept - others].level == level:
            kept -= others
            level += 1
        return kept, level

    def _key(self, piece: _Recent) -> str:
        return f"{self._folder}/{piece_name(piece.start, piece.end)}"
