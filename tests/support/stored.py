"""Searches a project's store."""

import base64
import io
import re
import zipfile
from pathlib import Path


def stored_with(project, text):
    """The store's files that hold the text: as it is, in an archive, or in a small value inside a record."""

    found = []
    for path in filter(Path.is_file, (project.folder / ".gangflow").rglob("*")):
        data = path.read_bytes()
        forms = [data, *map(base64.b64decode, re.findall(rb'"inline": ?"([^"]*)"', data))]
        for packed in [io.BytesIO(form) for form in forms if form.startswith(b"PK\3\4")]:
            with zipfile.ZipFile(packed) as archive:
                forms += map(archive.read, archive.namelist())
        if any(text.encode() in form for form in forms):
            found.append(path)
    return found
