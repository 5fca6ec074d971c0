"""Points, held as arrays of doubles, and their encoding for messages and for the store."""

import json
import struct
import sys
import zlib
from array import array
from collections.abc import Iterable
from typing import Any

from gangflow.exception import StoreError

Key = tuple[str, int]  # a name, and a rank
_SIZE = struct.Struct("<I")


class Column:
    """Consecutive points that one rank has logged under one name. A step of NaN stands for none."""

    __slots__ = ("start", "steps", "times", "values")

    def __init__(self, start: int = 0) -> None:
        """`start` is the number of its points that came before these, in the same attempt."""
        self.start = start
        self.steps = array("d")
        self.times = array("d")
        self.values = array("d")

    def __len__(self) -> int:
        return len(self.values)

    def extend(self, other: "Column", skip: int = 0) -> None:
        self.steps += other.steps[skip:]
        self.times += other.times[skip:]
        self.values += other.values[skip:]


Columns = dict[Key, Column]


def size_of(columns: Columns) -> int:
    return sum(map(len, columns.values()))


def join(pieces: Iterable[Columns]) -> Columns:
    """Join an attempt's pieces, which come in order. Points that two of them hold are taken once."""
    joined: Columns = {}
    for piece in pieces:
        for key, column in piece.items():
            if key not in joined:
                joined[key] = Column(column.start)
            whole = joined[key]
            whole.extend(column, max(whole.start + len(whole) - column.start, 0))
    return joined


def encode(columns: Columns) -> bytes:
    header = [(*key, column.start, len(column)) for key, column in columns.items()]
    return pack(header, (part for each in columns.values() for part in (each.steps, each.times, each.values)))


def decode(data: bytes) -> Columns:
    header, numbers = unpack(data)
    columns: Columns = {}
    at = 0
    for name, rank, start, count in header:
        column = Column(start)
        column.steps = numbers[at : at + count]
        column.times = numbers[at + count : at + 2 * count]
        column.values = numbers[at + 2 * count : at + 3 * count]
        columns[name, rank] = column
        at += 3 * count
    return columns


def pack(header: object, parts: "Iterable[array[float]]") -> bytes:
    """Compress the header's length, the header as JSON, and the numbers as little-endian doubles."""
    numbers = array("d")
    for part in parts:
        numbers += part
    if sys.byteorder == "big":
        numbers.byteswap()
    text = json.dumps(header).encode()
    return zlib.compress(_SIZE.pack(len(text)) + text + numbers.tobytes(), 1)


def unpack(data: bytes) -> "tuple[Any, array[float]]":
    try:
        plain = zlib.decompress(data)
    except zlib.error:
        raise StoreError("A piece of this run's metrics is corrupt in the store.") from None
    end = _SIZE.size + _SIZE.unpack_from(plain)[0]
    numbers = array("d", plain[end:])
    if sys.byteorder == "big":
        numbers.byteswap()
    return json.loads(plain[_SIZE.size : end]), numbers
