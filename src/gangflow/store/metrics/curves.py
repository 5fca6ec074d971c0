"""Sums up any number of points in a few hundred buckets, so that a long run is as quick to draw as a short one.

Each bucket of a curve holds equally many consecutive points. When there are too many, neighbours are joined. A bucket
keeps its least and its greatest value, and counts those that are not finite, so no spike and no NaN is lost.
"""

import functools
import math
from array import array
from typing import NamedTuple

from gangflow.store.metrics.columns import Column, Columns, Key, pack, unpack

_MOST_BUCKETS = 512
_FEWEST_BUCKETS = 16
_BUCKETS_OF_ALL_RANKS = 4096  # for one name; the lowest rank that logs it always gets the most


class Bucket(NamedTuple):
    """Some consecutive points. The step and the time are those of the last. With no finite value, the next are NaN."""

    step: float
    time: float
    mean: float
    low: float
    high: float
    finite: float  # how many
    not_finite: float

    @classmethod
    def of(cls, column: Column, start: int, end: int) -> "Bucket":
        values = column.values[start:end]
        mean = sum(values) / len(values)
        if not math.isfinite(mean):
            values = array("d", filter(math.isfinite, values))
            mean = sum(value / len(values) for value in values) if values else math.nan
        low = min(values, default=math.nan)
        high = max(values, default=math.nan)
        count = len(values)
        return cls(column.steps[end - 1], column.times[end - 1], mean, low, high, count, end - start - count)

    def before(self, later: "Bucket") -> "Bucket":
        """Return the bucket of this one's points and the next one's."""
        not_finite = self.not_finite + later.not_finite
        if not self.finite or not later.finite:
            kept = self if self.finite else later
            return kept._replace(step=later.step, time=later.time, not_finite=not_finite)
        finite = self.finite + later.finite
        mean = self.mean * (self.finite / finite) + later.mean * (later.finite / finite)
        low = min(self.low, later.low)
        high = max(self.high, later.high)
        return Bucket(later.step, later.time, mean, low, high, finite, not_finite)


_FIELDS = len(Bucket._fields)


class Curve:
    """All that one rank has logged under one name in one attempt, in buckets."""

    def __init__(self, first_step: float, first_time: float, last: float = 0, count: int = 0, width: int = 1) -> None:
        self.first_step = first_step
        self.first_time = first_time
        self.last = last  # value
        self.count = count  # of points
        self.width = width  # points in each bucket but the last
        self.numbers = array("d")  # the buckets' fields, which as tuples would take five times the memory

    @property
    def last_step(self) -> float:
        return self.numbers[-_FIELDS]

    def buckets(self) -> list[Bucket]:
        return list(map(Bucket, *(self.numbers[field::_FIELDS] for field in range(_FIELDS))))

    def mean(self) -> float:
        """Return the mean of the finite values, or NaN if there are none."""
        return functools.reduce(Bucket.before, self.buckets()).mean

    def add(self, column: Column, most_buckets: int) -> None:
        """Add those of the column's points that it does not have yet."""
        at = max(self.count - column.start, 0)
        size = len(column)
        if math.isnan(self.first_step) and not math.isnan(column.steps[-1]):
            self.first_step = next(step for step in column.steps if not math.isnan(step))
        while self.count + size - at > most_buckets * self.width:
            self._widen()
        while at < size:
            filled = self.count % self.width
            end = min(at + self.width - filled, size)
            bucket = Bucket.of(column, at, end)
            if filled:
                bucket = Bucket(*self.numbers[-_FIELDS:]).before(bucket)
                del self.numbers[-_FIELDS:]
            self.numbers.extend(bucket)
            self.count += end - at
            self.last = column.values[end - 1]
            at = end

    def _widen(self) -> None:
        buckets = self.buckets()
        self.numbers = array("d")
        for earlier, later in zip(buckets[::2], buckets[1::2], strict=False):
            self.numbers.extend(earlier.before(later))
        if len(buckets) % 2:
            self.numbers.extend(buckets[-1])
        self.width *= 2


class Overview:
    """The curves of one attempt."""

    def __init__(self) -> None:
        self.curves: dict[Key, Curve] = {}

    @property
    def points(self) -> int:
        return sum(curve.count for curve in self.curves.values())

    @property
    def buckets(self) -> int:
        return sum(len(curve.numbers) for curve in self.curves.values()) // _FIELDS

    def add(self, columns: Columns) -> None:
        for key, column in columns.items():
            if key not in self.curves:
                self.curves[key] = Curve(column.steps[0], column.times[0])
        lowest = dict(sorted(self.curves, reverse=True))
        ranks = len({rank for _, rank in self.curves}) or 1
        share = min(max(_BUCKETS_OF_ALL_RANKS // ranks, _FEWEST_BUCKETS), _MOST_BUCKETS)
        for (name, rank), column in columns.items():
            self.curves[name, rank].add(column, _MOST_BUCKETS if rank == lowest[name] else share)

    def encode(self) -> bytes:
        header = [
            (*key, len(curve.numbers), curve.first_step, curve.first_time, curve.last, curve.count, curve.width)
            for key, curve in self.curves.items()
        ]
        return pack(header, (curve.numbers for curve in self.curves.values()))

    @classmethod
    def decode(cls, data: bytes) -> "Overview":
        overview = cls()
        header, numbers = unpack(data)
        at = 0
        for name, rank, size, *fields in header:
            curve = Curve(*fields)
            curve.numbers = numbers[at : at + size]
            overview.curves[name, rank] = curve
            at += size
        return overview
