"""The files that a script's run has stored."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from gangflow.core.folders import Entry, size_of
from gangflow.gang.durable import copying, reading
from gangflow.store.runs import RunRecords


class RunFile:
    """One stored file. Reading it gives its newest content."""

    def __init__(self, records: RunRecords, path: str, entry: Entry) -> None:
        self._records = records
        self.path = path
        self.size = size_of(entry)
        self.modified_at = datetime.fromtimestamp(entry["mtime"] / 1e9) if "mtime" in entry else None

    def __repr__(self) -> str:
        return f"<RunFile {self.path}: {self.size} bytes>"

    def read_bytes(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="gangflow-file-") as folder:
            copying.copy(self._records, self.path, f"{folder}/file", warnings.warn)
            return Path(folder, "file").read_bytes()

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)


class RunFiles(Mapping[str, RunFile]):
    """A run's regular files by their paths, as `gangflow ls` listed them when this was made."""

    def __init__(self, records: RunRecords) -> None:
        self._records = records
        entries = reading.retrying(lambda: reading.all_files(records))
        self._entries = {path: entry for path, entry in sorted(entries.items()) if entry["kind"] == "file"}

    def __getitem__(self, path: str) -> RunFile:
        return RunFile(self._records, path, self._entries[path])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<RunFiles of {self._records}: {len(self)} files>"

    def download(self, path: str, destination: str | os.PathLike[str]) -> None:
        """Copy a file or a folder to this machine, as `gangflow cp` does."""
        copying.copy(self._records, path, os.fspath(destination), warnings.warn)
