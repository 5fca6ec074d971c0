"""The stored code of a run."""

import io
import os
import re
import tarfile
import tempfile
import zipfile

from gangflow.core.records import Ref
from gangflow.exception import MetaflowNotFound
from gangflow.store import archives
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords


class MetaflowCode:
    """The files that a run's pods were given, or the copy of a local run's."""

    def __init__(self, records: RunRecords, ref: Ref, is_flow: bool = True) -> None:
        self._is_flow = is_flow
        self._flow = records.flow
        self._data = b"".join(Blobs(records.store).read(ref))
        self._archive = zipfile.ZipFile(io.BytesIO(self._data))

    def __repr__(self) -> str:
        return f"<MetaflowCode of {self._flow}: {len(self._archive.namelist())} files>"

    @property
    def script_name(self) -> str:
        """The file that defines the flow's class, or a script's own."""
        launched = os.fsdecode(self._archive.comment)
        if not self._is_flow and launched in self._archive.namelist():
            return launched
        if not self._is_flow:
            raise MetaflowNotFound(f"The command of {self._flow} names no script. See all files with extract().")
        definition = re.compile(rb"(?m)^class +%b\b" % self._flow.encode())
        # The file that was launched comes first, and then those at the top.
        for name in sorted(self._archive.namelist(), key=lambda name: (name != launched, "/" in name)):
            if name.endswith(".py") and definition.search(self._archive.read(name)):
                return name
        raise MetaflowNotFound(f"No file of the package defines the class {self._flow}. See them all with extract().")

    @property
    def flowspec(self) -> str:
        """The text of that file."""
        return self._archive.read(self.script_name).decode()

    @property
    def tarball(self) -> tarfile.TarFile:
        """The files, as a tar archive in memory."""
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for member in self._archive.infolist():
                entry = tarfile.TarInfo(member.filename)
                entry.mode = (member.external_attr >> 16) & 0o777
                if member.is_dir():
                    entry.type = tarfile.DIRTYPE
                elif archives.is_link(member):
                    entry.type = tarfile.SYMTYPE
                    entry.linkname = os.fsdecode(self._archive.read(member))
                else:
                    entry.size = member.file_size
                tar.addfile(entry, io.BytesIO(self._archive.read(member)))
        buffer.seek(0)
        return tarfile.open(fileobj=buffer)

    def extract(self) -> "tempfile.TemporaryDirectory[str]":
        """Write the files into a folder that lasts as long as the returned object."""
        folder = tempfile.TemporaryDirectory(prefix="gangflow-code-")
        archives.unpack(self._data, folder.name)
        return folder
