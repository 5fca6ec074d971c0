"""Follows a rank's `GANGFLOW_METRICS_FILE`, in which each line is a JSON object of numbers."""

import json
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from gangflow.core.debug import ignoring
from gangflow.core.metrics import FILE_VARIABLE, TIME_KEY
from gangflow.gang.metrics.batch import Batch, Writer, is_step, number

LONGEST_LINE = 1 << 20
_CHECKED_BYTES = 256  # that were read last, and tell a file that has grown from one that was written anew
_STEPS = ("step", "global_step")
_TOTALS = ("total_steps", "max_steps")
_WRITER = Writer("file", "file")
_LIKE_A_NUMBER = re.compile(r"[-+\u2212(]?\d[\d.,'\s]*[%)]?|tensor\(.*")
_EXAMPLE = '{"step": 1, "loss": 0.5}'


class LinesFile:
    """Reads what is added to one file. It need not exist yet."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0
        self._checked = b""
        self._rest = b""  # of a line that has not ended
        self._count = 0  # of lines
        self._read_at = time.time()
        self._step = math.nan
        self._is_skipping = False  # the rest of a line that is too long
        self._has_complained = False

    def read(self, batch: Batch, is_last: bool) -> bool:
        """Add the next lines to the batch, and return whether there may be more."""
        data = self._next()
        has_more = len(data) == LONGEST_LINE
        lines = (self._rest + data).split(b"\n")
        is_cut_short = lines[-1].startswith(b"{") and lines[-1].count(b"{") > lines[-1].count(b"}")  # by a crash
        self._rest = b"" if is_last and not has_more and not is_cut_short else lines.pop()
        if self._is_skipping and lines:
            self._is_skipping = False
            lines[0] = b""
        since = self._read_at
        self._read_at = time.time()
        for number_in_round, line in enumerate(lines, 1):
            self._count += 1
            now = since + (self._read_at - since) * number_in_round / len(lines)  # as if they had come evenly
            for part in line.split(b"\r"):
                self._add(batch, part.decode(errors="replace").strip("\ufeff \t"), now)
        if len(self._rest) > LONGEST_LINE:
            self._complain(batch, self._count + 1, "is over 1 MiB. End each line with a line feed")
            self._rest = b""
            self._is_skipping = True
        return has_more

    def _next(self) -> bytes:
        with ignoring(OSError):
            if not os.path.isfile(self._path):
                return b""
            with open(self._path, "rb") as file:
                file.seek(self._offset - len(self._checked))
                if file.read(len(self._checked)) != self._checked:
                    file.seek(0)
                    self._checked = b""
                    self._rest = b""
                    self._count = 0
                data = file.read(LONGEST_LINE)
                self._offset = file.tell()
            self._checked = (self._checked + data)[-_CHECKED_BYTES:]
            return data
        return b""

    def _add(self, batch: Batch, line: str, now: float) -> None:
        if not line:
            return
        try:
            fields = list(_flattened(json.loads(line), ""))
        except (ValueError, AttributeError, RecursionError):
            self._complain(batch, self._count, f"is no JSON object. Write one on each line, as in {_EXAMPLE}")
            return
        values = {}
        for name, given in fields:
            value = number(given)
            key = name.strip().lower()
            if key in _STEPS and given is not None:
                if value is None or not is_step(value):
                    self._complain(batch, self._count, f"has a step that is no number. Write it as in {_EXAMPLE}")
                    return
                self._step = value
            elif value is None:
                if isinstance(given, str) and _LIKE_A_NUMBER.fullmatch(given):
                    self._complain(batch, self._count, f"has text for '{batch.names.shown(name)}'. Write it as in 0.5")
            elif key in _TOTALS:
                batch.set_total(value)
            elif key == TIME_KEY:
                now = value if 0 < value < now else now
            else:
                values[name] = value
        for name, value in values.items():
            batch.add(_WRITER, name, self._step, now, value)
        if not values and not math.isnan(self._step):
            batch.step = (self._step, now)

    def _complain(self, batch: Batch, line: int, text: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            batch.say(f"Line {line:,} of {FILE_VARIABLE} {text}. What cannot be read there is left out.")


def _flattened(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value
