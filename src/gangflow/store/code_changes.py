"""Compares the stored code of two runs, file by file."""

import difflib
import io
import json
import posixpath
import zipfile
from typing import Literal, NamedTuple

from gangflow.core.records import Run
from gangflow.store.blobs import Blobs
from gangflow.store.description import package_of
from gangflow.store.runs import RunRecords

_MANIFEST = "(manifest)"
_MAX_COMPARED = 256 << 10  # bytes; difflib's time can grow with the square of a file's lines


class Change(NamedTuple):
    """One file that differs."""

    path: str
    kind: Literal["changed", "added", "deleted"]
    lines: list[str]  # the hunks of a unified diff; none for a binary or a large file


class _File(NamedTuple):
    digest: tuple[int, int]  # its size and its checksum
    source: bytes | tuple[zipfile.ZipFile, zipfile.ZipInfo]

    def lines(self) -> list[str] | None:
        if self.digest[0] > _MAX_COMPARED:
            return None
        data = self.source if isinstance(self.source, bytes) else self.source[0].read(self.source[1])
        return None if b"\0" in data else io.StringIO(data.decode(errors="replace"), newline="\n").readlines()


def between(first: tuple[RunRecords, Run], second: tuple[RunRecords, Run]) -> list[Change] | None:
    """Return how the second run's files differ from the first's, or None if either has stored none."""
    old = _files(*first)
    new = _files(*second)
    if not old or not new:
        return None
    # Packages may begin at different folders, so go by the working folder if more files then meet.
    moved_old = _from_working_folder(old, first[1])
    moved_new = _from_working_folder(new, second[1])
    if len(moved_old.keys() & moved_new.keys()) > len(old.keys() & new.keys()):
        old = moved_old
        new = moved_new
    changes = [_change(path, old.get(path), new.get(path)) for path in sorted(old.keys() | new.keys())]
    return [change for change in changes if change]


def _files(records: RunRecords, run: Run) -> dict[str, _File]:
    """Return the run's files without the stand-in for `.git`, as a commit is no edit. A manifest counts as one."""
    files = {}
    package = package_of(records, run)
    if package:
        archive = zipfile.ZipFile(io.BytesIO(b"".join(Blobs(records.store).read(package))))
        for member in archive.infolist():
            if not member.is_dir() and ".git" not in member.filename.split("/"):
                files[member.filename] = _File((member.file_size, member.CRC), (archive, member))
    if "launch" in run and "manifest" in run["launch"]:
        text = f"{json.dumps(run['launch']['manifest'], indent=2, sort_keys=True)}\n".encode()
        files[_MANIFEST] = _File((len(text), hash(text)), text)
    return files


def _from_working_folder(files: dict[str, _File], run: Run) -> dict[str, _File]:
    code = run["launch"]["code"] if "launch" in run else None
    folder = code["folder"] if code else "."
    return {posixpath.relpath(f"/{path}", f"/{folder}"): file for path, file in files.items()}


def _change(path: str, old: _File | None, new: _File | None) -> Change | None:
    if old and new and old.digest == new.digest:
        return None
    before = old.lines() if old else []
    after = new.lines() if new else []
    lines = []
    if before is not None and after is not None:
        for line in list(difflib.unified_diff(before, after))[2:]:
            lines += [line[:-1]] if line.endswith("\n") else [line, "\\ No newline at end of file"]
    return Change(path, "changed" if old and new else "added" if new else "deleted", lines)
