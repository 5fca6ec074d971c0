"""Splits a process's output into lines with no secrets in them. Agents and manifests' runs both do it here."""

import collections
import re
import time

from gangflow.core.events import Line, overwritten
from gangflow.core.redaction import Redactor

LONGEST_LINE = 1 << 20  # a longer one is cut into several
_LONGEST_BAR = 500
_LONGEST_IN_TAIL = 2000
_FIRST_REPORT_SECONDS = 5.0
_REPORT_SECONDS = 60.0
_HOLD_SECONDS = 1.0  # for the next line, after one that ends as a secret begins
_MOST_OPEN = 1 << 16  # bytes of lines that one wrapped secret is looked for in
_UP = b"\x1b[A"
_UP_AND_DOWN = re.compile(rb"(?:\x1b\[A)+\n+")  # how an inner progress bar comes back to its line


class LineSplitter:
    """Splits one stream. Of a line that carriage returns redraw, such as a progress bar, the last state counts."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._rest = b""  # the unfinished line, not yet redacted
        # The last whole lines, in which a wrapped secret may have begun:
        self._shown = b""
        self._held = b""
        self._held_since: float | None = None
        self._reported = ""
        self._pause = _FIRST_REPORT_SECONDS
        self._due: float | None = None

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that `data` completes. One that may begin a wrapped secret waits for more, or `release`."""
        data = self._rest + data
        if _UP in data:
            data = _UP_AND_DOWN.sub(b"\r", data)
        whole, line_end, rest = data.rpartition(b"\n")
        lines = self._whole_lines(whole + line_end) if line_end else []
        self._rest = last_state(rest)
        if len(self._rest) >= LONGEST_LINE:
            length = self._redactor.safe_length(self._rest[: _whole_characters(self._rest)])
            if length:
                lines += self._take(self._held + self._rest[:length] + b"\n", b"")
                self._rest = self._rest[length:]
        return lines

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def held_lines(self) -> list[str]:
        """Return the lines that `release` would give, and keep holding them."""
        return self._after_shown(self._held, b"") if self._held else []

    def release(self, now: float) -> list[str]:
        """Return the lines that have waited long enough for the rest of a secret. That is still hidden if it comes."""
        if not self._held:
            return []
        if self._held_since is None:
            self._held_since = now
        return self._take(self._held, b"") if now >= self._held_since + _HOLD_SECONDS else []

    def finish(self) -> list[str]:
        """Return what is left, apart from a progress bar that has wiped itself."""
        rest = self._rest
        self._rest = b""
        if not rest or (b"\r" in rest and not rest.strip()):
            return self._take(self._held, b"")
        return self._take(self._held + rest + b"\n", b"")

    @property
    def has_bar(self) -> bool:
        return b"\r" in self._rest

    def bar(self) -> str:
        """Return the present state of a progress bar, if the unfinished line is one."""
        if not self.has_bar:
            return ""
        safe = self._rest[: self._redactor.safe_length(self._rest)]
        return self._lines(safe)[0].replace(_UP.decode(), "")[:_LONGEST_BAR].strip()

    def report_bar(self, now: float) -> list[str]:
        """Return a progress bar's state as a line, if one is due: after 5 s, and then at pauses that grow to 60 s."""
        if not is_redrawn(self._rest):
            return []
        if self._due is None:
            self._due = now + self._pause
        state = self.bar() if now >= self._due else ""
        if not state or state == self._reported:
            return []
        self._reported = state
        self._pause = min(2 * self._pause, _REPORT_SECONDS)
        self._due = now + self._pause
        return [state]

    def _whole_lines(self, data: bytes) -> list[str]:
        if not self._redactor:
            return self._lines(data[:-1])
        data = self._held + data
        both = self._shown + data
        start, must_wait = self._redactor.wrapped_start(both)
        if len(both) - start > _MOST_OPEN:
            start = len(both)
        length = max(start - len(self._shown), 0) if must_wait else len(data)
        lines = self._take(data[:length], data[length:])
        if not self._held:  # those may also end an earlier secret
            self._shown = both[start:]
        return lines

    def _take(self, data: bytes, held: bytes) -> list[str]:
        """Return whole lines, redacted together with those before them and those that are now to be `held`."""
        self._held = held
        if not data:
            return []
        lines = self._after_shown(data, held)
        self._shown = (self._shown + data)[-_MOST_OPEN:]
        self._held_since = None
        return lines

    def _after_shown(self, data: bytes, following: bytes) -> list[str]:
        first = self._shown.count(b"\n")
        return self._lines(self._shown + data + following)[first : first + data.count(b"\n")]

    def _lines(self, data: bytes) -> list[str]:
        lines = self._redactor.redact(data).decode(errors="replace").split("\n")
        return [overwritten(line) for line in lines] if b"\r" in data else lines


class Tail:
    """A stream's last lines, each cut short, for the report of a failure."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.lines: collections.deque[str] = collections.deque(maxlen=count)

    def add(self, texts: list[str]) -> None:
        self.lines.extend(text[:_LONGEST_IN_TAIL] for text in texts[-self._count :])


def stamp(stream: str, texts: list[str]) -> list[Line]:
    """Return the texts as lines that the stream has written just now."""
    now = time.time()
    return [(now, stream, text) for text in texts]


def is_redrawn(unfinished: bytes) -> bool:
    """Whether an unfinished line is a progress bar. A carriage return at its end may be half of a line end."""
    return b"\r" in unfinished.rstrip(b"\r")


def last_state(unfinished: bytes) -> bytes:
    """Drop what a later state has overwritten, but keep the carriage return before that."""
    return unfinished[max(unfinished.rstrip(b"\r").rfind(b"\r"), 0) :]


def _whole_characters(data: bytes) -> int:
    """Return the length of the data without a last character of several bytes, which may be incomplete."""
    for length in range(len(data) - 1, len(data) - 4, -1):
        if data[length] >= 0xC0:
            return length
    return len(data)
