"""Unpacks a run's stored code into a new folder. Nothing that exists is written to, and nothing is removed later."""

import io
import itertools
import json
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from gangflow.core.debug import ignoring
from gangflow.core.records import LaunchRecord, StoredCode
from gangflow.exception import GangflowError
from gangflow.runner.code import copies, editables
from gangflow.runner.code.copies import Copy
from gangflow.runner.code.listing import NEVER, is_environment, is_under
from gangflow.store import archives, code_versions, included
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords


def last_code(records: RunRecords, launch: LaunchRecord) -> StoredCode | None:
    """Return the code that the run ended with: that of a script's last attempt, or of an update after it."""
    code = launch["code"]
    version = code_versions.current(records)
    if not code or not version:
        return code
    return {**code, "package": code_versions.last_package(records) or code["package"], "included": version["included"]}


def unpack(records: RunRecords, launch: LaunchRecord, code: StoredCode, beside: Sequence[str]) -> Copy:
    """Make a copy below the working folder. It has room for the paths `beside`, which are the run's machine's."""
    blobs = Blobs(records.store)
    archive = b"".join(blobs.read(code["package"]))
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        names = [name for name in opened.namelist() if ".git" not in name.split("/")]
        root = _root_of(code, os.fsdecode(opened.comment))
    widest = os.path.commonpath([root, launch["folder"], *beside])
    below = os.path.relpath(root, widest)
    imported = [os.path.normpath(os.path.join(code["root"], name)) for name in code["imported"]]
    commit = launch["commit"]
    is_edited = launch["code"] and launch["code"]["package"]["sha"] != code["package"]["sha"]
    marker: copies.Marker = {
        "root": widest,
        "home": launch.get("home", ""),
        "names": [os.path.normpath(os.path.join(below, name)) for name in names],
        "imported": [os.path.relpath(path, widest) for path in _on_path(imported) if is_under(path, [root])],
        "imports": code.get("imports"),
        "commit": {**commit, "is_dirty": True} if commit and is_edited else commit,
    }
    try:
        top = _new_folder(f"{records.flow}-{records.id}")
    except OSError as error:
        raise GangflowError(f"Cannot write to {error.filename}: {error.strerror}. Go to another folder.") from None
    try:
        included.fetch(blobs, included.parts(blobs, code["included"]), str(top / below), lambda name: False)
        archives.unpack(archive, str(top / below))
        (top / os.path.relpath(launch["folder"], widest)).mkdir(parents=True, exist_ok=True)
        (top / copies.MARKER).write_text(json.dumps(marker))
    except BaseException as error:
        shutil.rmtree(top, ignore_errors=True)
        if isinstance(error, OSError):
            raise GangflowError(f"The code of run {records} cannot be unpacked into {top}: {error}") from None
        raise
    return Copy(top, marker)


def _root_of(code: StoredCode, file: str) -> str:
    """Return the folder that an archive stands for, from its name for the script. A later one may begin elsewhere."""
    if not code["file"] or not file or file == code["file"]:
        return code["root"]
    path = os.path.join(code["root"], code["file"])
    if not path.endswith(f"/{file}"):
        raise GangflowError(f"The run's last code has its script at {file}, and not at {code['file']}. Give --here.")
    return path.removesuffix(f"/{file}") or "/"


def _on_path(recorded: Sequence[str]) -> list[str]:
    """Return the folders that the run imported from, and those that this Python would import from in their place."""
    return list(dict.fromkeys([*recorded, *editables.search_path(os.environ.get("PYTHONPATH", ""))]))


def _new_folder(name: str) -> Path:
    around = copies.around(Path.cwd())
    folder = around.top.parent if around else Path.cwd() / copies.FOLDER
    if not folder.exists():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    for number in itertools.count(1):
        top = folder / (f"{name}-{number}" if number > 1 else name)
        with ignoring(FileExistsError):
            top.mkdir()
            break
    return top


def link(source: Path, place: Path) -> None:
    """Make a file or a folder of the user's appear in a copy. What the copy has stays."""
    if not os.path.lexists(place):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(source)
    elif place.is_dir() and not place.is_symlink() and source.is_dir():
        for child in source.iterdir():
            if child.name not in (*NEVER, copies.FOLDER):
                link(child, place / child.name)


def left_out(original: Path, copied: Path) -> Iterator[Path]:
    """Yield the outermost files and folders that a copy lacks of a folder on this machine."""
    with ignoring(OSError):
        for path in sorted(original.iterdir()):
            place = copied / path.name
            if path.name.startswith(".") or path.name in (*NEVER, copies.FOLDER) or is_environment(str(path)):
                continue
            if not os.path.lexists(place):
                yield path
            elif place.is_dir() and not place.is_symlink():
                yield from left_out(path, place)
