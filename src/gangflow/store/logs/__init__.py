"""Finds and reads the stored output of tasks. `writer` writes a log, and `merge` reads many as one.

A log is what one rank prints in one attempt. It is a stream of JSON lines, each a batch of lines that were read at one
moment. No bucket can append, so the stream is stored in pieces, which are named by the offsets of their start and end:

- New batches go to `logs/` each second. The writer merges these recent pieces, so a log has few there, but at least
  one. One listing of `logs/` therefore tells which logs there are and where each ends, however long the run.
- Older batches are in large pieces under `log-archive/`, in a folder for every 64 MiB.

The invariants:

- A log has one writer, and a batch's offset never changes. So an offset is all that a follower has to remember.
- Pieces begin and end between batches. They may overlap, and then agree.
- A piece is deleted only after another has its batches, so a reader that misses one lists again.
- Only scrubbing changes a piece. It puts blanks in place of what it erases, and so keeps the offsets.

Format 1 has all of its pieces in `logs/`. They never overlap, and their names give only their order.
"""

import bisect
import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from gangflow.core import debug
from gangflow.core.events import Line
from gangflow.exception import StoreError
from gangflow.store.runs import RunRecords

_ARCHIVE_FOLDER = 64 << 20  # more than any piece holds
_FORMAT_1_SPAN = 1 << 32  # the offsets that each piece of format 1 is given; its batches take the first of them
_NAME = re.compile(r"(\d+)-(\d+)(?:-(\d+))?\.(jsonl|scrubbed)")
_TRIES = 5

Get = Callable[[str], bytes | None]


class Piece(NamedTuple):
    """One stored object of a log, and the offsets that it holds."""

    start: int
    end: int
    name: str
    is_archived: bool = False


class Span(NamedTuple):
    """Offsets of a log that one piece held when it was listed."""

    start: int
    end: int


class Batch(NamedTuple):
    """The lines that were read at one moment, as they are stored."""

    offset: int
    data: bytes  # with its line end

    @property
    def time(self) -> float:
        """The batch's time, read without parsing its lines."""
        try:
            return float(self.data[2 : self.data.index(b",")])
        except ValueError:
            raise self._damaged() from None

    def lines(self) -> list[Line]:
        try:
            return [(moment, stream, text) for moment, stream, text in json.loads(self.data.decode())]
        except (ValueError, TypeError):
            raise self._damaged() from None

    def _damaged(self) -> StoreError:
        return StoreError(f"A log in the store is damaged at its byte {self.offset:,}. Choose another task or rank.")


class Log:
    """One log, as a listing of `logs/` showed it."""

    def __init__(self, records: RunRecords, task_id: str, attempt: int, names: Iterable[str] = ()) -> None:
        self.records = records
        self.task_id = task_id
        self.attempt = attempt
        self.scrubbed = 0  # when it last was, in nanoseconds; 0 if never
        self._folder = f"{records.logs_folder}/{task_id}"
        self._recent = self._parse(names)
        self._archived: dict[int, list[Piece]] = {}  # by folder, those that have been listed
        self.end = max((piece.end for piece in self._recent), default=0)

    def recent_key(self, start: int, end: int) -> str:
        return f"{self._folder}/{self.attempt}-{start}-{end}.jsonl"

    def archive_key(self, start: int, end: int) -> str:
        return f"{self._archive_folder(start // _ARCHIVE_FOLDER)}/{start}-{end}.jsonl"

    def was_scrubbed(self) -> bool:
        """Ask the store whether the log has ever been scrubbed."""
        self._list_again()
        return bool(self.scrubbed)

    def spans(self, start: int = 0) -> Iterator[Span]:
        """Yield the log's spans from a batch's offset to its end."""
        while start < self.end:
            piece = self._locate(start)
            end = min(piece.end, self.end)
            yield Span(start, end)
            start = end

    def spans_backwards(self, before: int | None = None) -> Iterator[Span]:
        """Yield the log's spans backwards, from its end or from the piece with the byte before `before`."""
        end = self.end
        if before is not None and before < end:
            if not before:
                return
            end = min(self._locate(before - 1).end, end)
        while end > 0:
            start = self._locate(end - 1).start
            yield Span(start, end)
            end = start

    def read(self, span: Span, get: Get | None = None) -> bytes:
        """Return the span's batches, wherever they are by now. `get` stands in for the store's, as a cache does."""
        parts = []
        start = span.start
        while start < span.end:
            piece, data = self._fetch(start, get or self.records.store.get)
            parts.append(data[start - piece.start : span.end - piece.start])
            start = piece.end
        return b"".join(parts)

    def lines(self) -> Iterator[Line]:
        for span in self.spans():
            for batch in batches(self.read(span), span.start):
                yield from batch.lines()

    def last_lines(self, count: int) -> list[Line]:
        """Return the last `count` lines, oldest first, and read no more pieces than they need."""
        found: list[Line] = []
        for span in self.spans_backwards():
            for batch in reversed(list(batches(self.read(span), span.start))):
                found.extend(reversed(batch.lines()))
                if len(found) >= count:
                    return found[:count][::-1]
        return found[::-1]

    def scrub(self, streams: Collection[str], has_ended: bool) -> None:
        """Erase the lines of those streams. A marker tells the writer, and readers that keep copies."""
        store = self.records.store
        self._mark_scrubbed()
        keys = self._keys()
        is_empty = True
        for key in keys:
            data = store.get(key) if key.endswith(".jsonl") else None
            if data:
                kept = b"".join(_without(streams, batch) for batch in data.splitlines(keepends=True))
                is_empty = is_empty and not kept.strip()
                if kept != data:
                    store.put(key, kept)
        if is_empty and has_ended:
            for key in keys:
                store.delete(key)
        else:
            self._mark_scrubbed()

    def _mark_scrubbed(self) -> None:
        self.records.store.put(f"{self._folder}/{self.attempt}-{time.time_ns()}.scrubbed", b"")

    def _keys(self) -> list[str]:
        """List all of the log's keys. A piece moves only from `logs/` to the archive, so that is listed last."""
        folders = (self._folder, f"{self.records.log_archive_folder}/{self.task_id}")
        listed = ((folder, name) for folder in folders for name in self.records.store.keys(folder))
        return [f"{folder}/{name}" for folder, name in listed if name.startswith(f"{self.attempt}-")]

    def _parse(self, names: Iterable[str]) -> list[Piece]:
        """Return this attempt's recent pieces among the names, in order, and note its scrubbing."""
        pieces = []
        of_format_1 = []
        for name in names:
            match = _NAME.fullmatch(name)
            if not match or int(match[1]) != self.attempt:
                continue
            if match[4] == "scrubbed":
                self.scrubbed = max(self.scrubbed, int(match[2]))
            elif match[3]:
                pieces.append(Piece(int(match[2]), int(match[3]), name))
            else:
                of_format_1.append(name)
        of_format_1.sort(key=lambda name: (len(name), name))
        for number, name in enumerate(of_format_1):
            pieces.append(Piece(number * _FORMAT_1_SPAN, (number + 1) * _FORMAT_1_SPAN, name))
        return sorted(pieces)

    def _list_again(self) -> None:
        self._recent = self._parse(self.records.store.keys(self._folder))
        self._archived = {}

    def _fetch(self, offset: int, get: Get) -> tuple[Piece, bytes]:
        """Return the piece that holds the offset, and its bytes. Those are empty if it is gone for good."""
        for _ in range(_TRIES):
            piece = self._locate(offset)
            if not piece.name:
                break
            key = self.archive_key(piece.start, piece.end) if piece.is_archived else f"{self._folder}/{piece.name}"
            data = get(key)
            if data is not None:
                return piece, data
            debug.log("%s has been merged or deleted, so its log is listed again", key)
            self._list_again()
        return piece, b""

    def _locate(self, offset: int) -> Piece:
        """Return the piece that holds the offset. If someone has deleted it, a nameless one stands for the hole."""
        piece = self._search(offset)
        if not piece:
            self._list_again()  # a listing that met a merge may have missed both sides of it
            piece = self._search(offset)
        if piece:
            return piece
        known = [*self._recent, *(each for pieces in self._archived.values() for each in pieces)]
        if not known:
            return Piece(0, self.end, "")
        folder_start = offset - offset % _ARCHIVE_FOLDER
        start = max([folder_start, *(each.end for each in known if each.end <= offset)])
        end = min([folder_start + _ARCHIVE_FOLDER, *(each.start for each in known if each.start > offset)])
        return Piece(start, end, "")

    def _search(self, offset: int) -> Piece | None:
        piece = _holding(self._recent, offset)
        number = offset // _ARCHIVE_FOLDER
        for folder in (number, number - 1):
            if not piece and folder >= 0:
                piece = _holding(self._archive(folder), offset)
        return piece

    def _archive(self, number: int) -> list[Piece]:
        """Return the pieces in one of the archive's folders, which is listed only once."""
        archived = self._archived  # another thread may replace it
        if number not in archived:
            pieces = []
            for name in self.records.store.keys(self._archive_folder(number)):
                match = _NAME.fullmatch(name)
                if match:
                    pieces.append(Piece(int(match[1]), int(match[2]), name, is_archived=True))
            archived[number] = sorted(pieces)
        return archived[number]

    def _archive_folder(self, number: int) -> str:
        return f"{self.records.log_archive_folder}/{self.task_id}/{self.attempt}-{number}"


def of_run(records: RunRecords) -> list[Log]:
    """Return all of a run's logs, from one listing."""
    names: dict[tuple[str, int], list[str]] = {}
    for key in records.store.keys(records.logs_folder):
        task_id, _, name = key.partition("/")
        match = _NAME.fullmatch(name)
        if match:
            names.setdefault((task_id, int(match[1])), []).append(name)
    return [Log(records, task_id, attempt, names[task_id, attempt]) for task_id, attempt in sorted(names)]


def of_task(records: RunRecords, task_id: str, attempt: int) -> Log:
    """Return one log, which is empty if nothing was printed."""
    return Log(records, task_id, attempt, records.store.keys(f"{records.logs_folder}/{task_id}"))


def encode(lines: Iterable[Line]) -> bytes:
    """Return one line or more as a stored batch."""
    return json.dumps(list(lines)).encode() + b"\n"


def batches(data: bytes, offset: int) -> Iterator[Batch]:
    """Yield the whole batches in what was read at that offset."""
    start = 0
    end = data.find(b"\n") + 1
    while end:
        if data.startswith(b"[[", start):
            yield Batch(offset + start, data[start:end])
        start = end
        end = data.find(b"\n", start) + 1


def check(key: str, piece: bytes) -> None:
    """Raise if a stored piece has been cut short or overwritten. `batches` would pass over such parts."""
    is_cut = piece[-1:] not in (b"", b"\n")
    if is_cut or any(line.strip() and not line.startswith(b"[[") for line in piece.split(b"\n")):
        raise StoreError(f"The log {key} in the store is damaged. Delete that file to see the rest.")


def blank(size: int) -> bytes:
    """Return what stands in place of that many erased bytes."""
    return b"\n".rjust(size) if size > 0 else b""


def _without(streams: Collection[str], batch: bytes) -> bytes:
    """Return the batch without the lines of those streams, padded to its old size."""
    kept = [line for line in json.loads(batch) if line[1] not in streams] if batch.strip() else []
    data = encode(kept) if kept else b""
    return data + blank(len(batch) - len(data))


def _holding(pieces: list[Piece], offset: int) -> Piece | None:
    """Return the last of the sorted pieces that holds the offset, which wastes least for a follower."""
    for index in reversed(range(bisect.bisect_right(pieces, offset, key=lambda piece: piece.start))):
        if offset < pieces[index].end:
            return pieces[index]
    return None
