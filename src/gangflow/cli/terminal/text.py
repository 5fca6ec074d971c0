"""Formats and writes a run's text: labelled lines, sets of ranks, durations and sizes."""

import functools
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence

from gangflow.core.debug import ignoring
from gangflow.core.events import Line, overwritten
from gangflow.core.gang import MAX_RANKS
from gangflow.exception import GangflowError

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_COLOUR = re.compile(r"\x1b\[[\d;:]*m")


def clock(moment: float) -> str:
    return f"{_whole_second(int(moment))}.{int(moment % 1 * 1000):03d}"


@functools.lru_cache(1)
def _whole_second(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


def labelled(task: str, rank: int | None, lines: Sequence[Line], quiet: bool = False) -> Iterator[tuple[str, str]]:
    """Yield each stream with the text of its lines. Unless `quiet`, they begin with the time, the task and the rank."""
    label = task if rank is None else f"{task} rank {rank}"
    for stream in ("stdout", "stderr"):
        mine = [line for line in lines if line[1] == stream]
        if mine:
            prefix = "" if quiet else f"{clock(mine[0][0])} [{label}] "
            yield stream, "".join(f"{prefix}{overwritten(text)}\n" for _, _, text in mine)


def write(stream: str, text: str) -> None:
    """Write a run's text, or drop it. Neither a closed pipe nor a full disk must end a run."""
    try:
        _write(stream, text)
    except BrokenPipeError:
        _discard(stream)
    except BlockingIOError as error:  # a slow reader of a stream that does not wait, which may take the next
        _say_once(stream, _unwritable(stream, error))
    except OSError as error:
        _say_once(stream, give_up(stream, error))


def give_up(stream: str, error: OSError) -> str:
    """Drop all further text of a stream that cannot be written, and return a sentence that says why."""
    _discard(stream)
    return _unwritable(stream, error)


def _unwritable(stream: str, error: OSError) -> str:
    name = "Standard output" if stream == "stdout" else "Standard error"
    return f"{name} could not be written: {error.strerror or error}."


def _discard(stream: str) -> None:
    """Point the stream at /dev/null. Otherwise Python would meet the error again as it exits, and exit with 120."""
    with ignoring(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), getattr(sys, stream).fileno())


@functools.cache
def _say_once(stream: str, problem: str) -> None:
    if stream == "stdout":
        write("stderr", f"{problem} The run goes on, and its output is stored.\n")


def _write(stream: str, text: str) -> None:
    file = getattr(sys, stream)
    if file:
        file.write(text.encode(file.encoding, "backslashreplace").decode(file.encoding))
        file.flush()


class Printer:
    """Prints stored lines in large writes. A closed pipe raises, so that `gangflow logs | head` ends."""

    def __init__(self) -> None:
        self._stream = "stdout"
        self._texts: list[str] = []
        self._size = 0

    def print(self, task: str, rank: int | None, lines: Sequence[Line]) -> None:
        for stream, text in labelled(task, rank, lines):
            if stream != self._stream or self._size >= 1 << 16:
                self.close()
                self._stream = stream
            self._texts.append(text)
            self._size += len(text)

    def close(self) -> None:
        """Write what is held."""
        text = "".join(self._texts)
        self._texts = []
        self._size = 0
        if not text:
            return
        try:
            _write(self._stream, text)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise GangflowError(give_up(self._stream, error)) from None


def plain(text: str) -> str:
    """Remove escape sequences and control characters, which would move the cursor under the live view."""
    return _ESCAPE.sub("", text).expandtabs()


def only_colours(text: str) -> str:
    """Remove escape sequences but for colours, and end those with the line."""
    kept = _ESCAPE.sub(lambda found: found[0] if _COLOUR.fullmatch(found[0]) else "", text)
    return f"{kept}\x1b[0m" if "\x1b" in kept else kept


def parse_ranks(text: str | None) -> frozenset[int] | None:
    """Parse ranks such as `0,3` or `0-7`. None stands for all."""
    if text is None:
        return None
    chosen: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part, re.ASCII)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < MAX_RANKS:
            raise ValueError(f"got {text!r}, but it must be ranks from 0 to {MAX_RANKS - 1}, as in 0,3 or 0-7.")
        chosen.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return frozenset(chosen)


def aligned(rows: list[list[str]]) -> list[str]:
    """Return a table's lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append("  ".join(cells).rstrip())
    return lines


def duration(seconds: float) -> str:
    if seconds < 9.995:
        return f"{seconds:.2f}s"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    return whole_duration(seconds)


def whole_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"
