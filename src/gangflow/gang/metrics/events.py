"""Reads the scalars of one TensorBoard event file, while it grows.

The file is a series of TFRecords: a length, its checksum, an `Event` of protocol buffers, and that one's checksum. The
numbers of the fields below are those of event.proto, summary.proto and tensor.proto.
"""

import functools
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from gangflow.core.debug import ignoring

_HEAD = struct.Struct("<QI")
_TAIL_BYTES = 4
_LARGEST_EVENT = 1 << 20  # a larger one holds an image or a graph
_BYTES_AT_A_TIME = 1 << 20
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
# By DataType: the format of a number, and the field that holds it unless `tensor_content` does.
_TENSOR_TYPES = {1: ("<f", 5), 2: ("<d", 6)}


class Scalar(NamedTuple):
    """One point of an event file."""

    tag: str
    step: int
    time: float
    value: float


class EventFile:
    """One file, and how far it has been read."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.is_corrupt = False
        self.has_more = False
        self._offset = 0
        self._scalar_tags: set[bytes] = set()  # a writer may name a tag's plug-in only once

    def read(self) -> list[Scalar]:
        """Return the next scalars. A record that is not whole yet is left for the next call."""
        scalars: list[Scalar] = []
        with ignoring(OSError):
            for event in self._records():
                with ignoring(ValueError, LookupError, TypeError, AttributeError, struct.error):  # it is damaged
                    scalars += self._scalars(event)
        return scalars

    def _records(self) -> Iterator[bytes]:
        self.has_more = False
        size = os.path.getsize(self.path)
        if self.is_corrupt or size <= self._offset:
            return
        enough = self._offset + _BYTES_AT_A_TIME
        with open(self.path, "rb") as file:
            while self._offset + _HEAD.size <= size and not self.has_more:
                file.seek(self._offset)
                length, checksum = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size, b"\0"))
                self.is_corrupt = checksum != _checksum(length)
                end = self._offset + _HEAD.size + length + _TAIL_BYTES
                if self.is_corrupt or end > size:
                    return
                self._offset = end
                self.has_more = end >= enough
                if length <= _LARGEST_EVENT:
                    yield file.read(length)

    def _scalars(self, data: bytes) -> Iterator[Scalar]:
        event = dict(_fields(data))
        if 5 not in event:  # summary
            return
        (time,) = struct.unpack("<d", event.get(1, bytes(8)))  # wall_time
        step = event.get(2, 0)
        if step >= 2**63:
            step -= 2**64
        for field, content in _fields(event[5]):
            summary = dict(_fields(content)) if field == 1 else {}
            value = self._value(summary)
            if value is not None:
                yield Scalar(summary.get(1, b"").decode(errors="replace"), step, time, value)

    def _value(self, summary: dict[int, Any]) -> float | None:
        """Return the number of a `Summary.Value`, or None if it holds something else."""
        if 2 in summary:  # simple_value
            return float(struct.unpack("<f", summary[2])[0])
        tag = summary.get(1, b"")
        plugin = dict(_fields(summary.get(9, b""))).get(1, b"")  # metadata.plugin_data
        if dict(_fields(plugin)).get(1) == b"scalars":
            self._scalar_tags.add(tag)
        if tag not in self._scalar_tags:
            return None
        tensor = dict(_fields(summary.get(8, b"")))
        if tensor.get(1) not in _TENSOR_TYPES:
            return None
        form, field = _TENSOR_TYPES[tensor[1]]
        return float(struct.unpack(form, tensor.get(4) or tensor.get(field, b""))[0])


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the number and the content of each field of a message: an int for a varint, and else bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        kind = key & 7
        if kind == 0:
            value, at = _varint(data, at)
            yield key >> 3, value
            continue
        if kind == 2:
            size, at = _varint(data, at)
        elif kind in _FIXED_BYTES:
            size = _FIXED_BYTES[kind]
        else:
            raise ValueError(f"there is no wire type {kind}")
        yield key >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number that begins there, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a varint is too long")


@functools.lru_cache(1024)
def _checksum(length: int) -> int:
    """Return the masked CRC-32C of a record's length. That of its data would take too long in Python."""
    crc = 0xFFFFFFFF
    for byte in length.to_bytes(8, "little"):
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
