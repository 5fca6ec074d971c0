"""A pod's working folder. Each task begins with its code there, and with nothing that an earlier task has left.

The agents of a pod share the folder, and take turns by a file lock. Beside it lie the code's archive and a `_State`,
which says what was laid out last. A pod that has an earlier run's code is sent only the files that have changed.

A task that comes again with other code has had an update. Only the files that differ are then written or removed, and
none in a durable folder, so the task keeps all that it has written.
"""

import fcntl
import glob
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.core.folders import parents
from gangflow.core.gang import Layout
from gangflow.core.records import Ref
from gangflow.core.wire import ErrorReply
from gangflow.exception import StoreError
from gangflow.gang.agent import mounts
from gangflow.gang.agent.config import POD_CODE, POD_WORK
from gangflow.gang.protocol import CodeChanges, CodeRequest
from gangflow.store import archives, included
from gangflow.store.blobs import Blobs

_OF_SCRIPTS = ("checkpoints", "output")  # folders beside the code
_STATE = Path(f"{POD_CODE}.json")
_ARCHIVE = Path(f"{POD_CODE}.zip")
_LOCK = Path(f"{POD_CODE}.lock")

Stamps = dict[str, list[int]]  # by path: a file's size and time of change, or [0] for a folder


class _State(TypedDict):
    """What the folder was last laid out with."""

    task: str
    sha: str  # of the code package
    placed: list[Any] | None  # the parts of the layout that decide where files lie
    generation: int  # rises whenever the files are written afresh
    parts: list[str]  # keys of the included files' parts
    aliases: list[str]
    files: Stamps  # as they were just after they were written
    updated: list[str]  # the names that this task's updates have written or removed


def prepare(
    blobs: Blobs,
    code: Ref,
    layout: Layout | None,
    task: str,
    call: Callable[[CodeRequest], CodeChanges | ErrorReply],
    durable: Sequence[str] = (),
    is_relayed: bool = True,
) -> int:
    """Lay the folder out for a task, once. Return a number that changes whenever its files are written afresh.

    `durable` names a script's durable folders.
    """
    placed = [layout["folder"], layout["included"], layout["aliases"]] if layout else None
    with _LOCK.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        last = _read_state()
        is_same = last["sha"] == code["sha"] and last["placed"] == placed
        if is_same and last["task"] == task:
            return last["generation"]
        if layout and last["task"] == task and last["placed"] and last["placed"][0] == layout["folder"]:
            # A launcher that is away must not hold up a pod that can reach the store itself.
            archive = _fetch_changes(code, call) if is_relayed else b"".join(blobs.read(code))
            updated = _update(blobs, archive, layout, last, durable)
            _STATE.write_text(json.dumps({**updated, "sha": code["sha"], "placed": placed}))
            return updated["generation"]
        if not last["sha"]:
            _ARCHIVE.write_bytes(b"".join(blobs.read(code)))
        elif last["sha"] != code["sha"]:
            _ARCHIVE.write_bytes(_fetch_changes(code, call))
        is_new_task = last["task"] not in ("", task)
        if is_new_task:
            for name in _OF_SCRIPTS:
                mounts.remove(f"{POD_WORK}/{name}", set(), mounts.by_path())
        state: _State = {**last, "task": task, "sha": code["sha"], "placed": placed, "updated": []}
        if not is_same or last["files"] != _stamps():
            debug.log("laying out the code for %s", task)
            state["parts"], state["aliases"] = _renew(blobs, _ARCHIVE.read_bytes(), layout, last, is_new_task)
            state["generation"] += 1
            state["files"] = _stamps()
        _STATE.write_text(json.dumps(state))
        return state["generation"]


def aliases() -> list[str]:
    """Return the links that lead from paths of the launcher's machine to the files here."""
    return _read_state()["aliases"]


def updated_paths() -> set[str]:
    """Return the files that the task's updates have written or removed, and the folders above them."""
    return {f"{POD_CODE}/{each}" for name in _read_state()["updated"] for each in (name, *parents(name))}


def remove_bytecode(path: str) -> None:
    """Remove a module's cached bytecode, which Python would trust if the size and the second were the same."""
    folder, name = os.path.split(path)
    if name.endswith(".py"):
        for cached in Path(folder, "__pycache__").glob(f"{glob.escape(name[:-3])}.*.pyc"):
            with ignoring(OSError):
                cached.unlink()


def lay_out(blobs: Blobs, archive: bytes, layout: Layout) -> None:
    """Write the code and the included files into a folder that no task has used."""
    _write(blobs, archive, layout, included.parts(blobs, layout["included"]))


def _read_state() -> _State:
    if not _STATE.exists():
        return {
            "task": "",
            "sha": "",
            "placed": None,
            "generation": 0,
            "parts": [],
            "aliases": [],
            "files": {},
            "updated": [],
        }
    return cast(_State, json.loads(_STATE.read_bytes()))


def _fetch_changes(code: Ref, call: Callable[[CodeRequest], CodeChanges | ErrorReply]) -> bytes:
    """Return the code's archive, of which the launcher sends only what the last one lacks."""
    with zipfile.ZipFile(_ARCHIVE) as old:
        reply = call({"call": "code", "code": code, "have": digests(old)})
    return _updated(_ARCHIVE, reply)


def _update(blobs: Blobs, archive: bytes, layout: Layout, last: _State, durable: Sequence[str]) -> _State:
    """Write and remove the files that differ from those that were laid out last. Return the new state."""
    assert last["placed"]
    with zipfile.ZipFile(_ARCHIVE) as old_archive, zipfile.ZipFile(io.BytesIO(archive)) as new_archive:
        old = digests(old_archive)
        new = digests(new_archive)
    parts = included.parts(blobs, layout["included"])
    fetched = [part for part in parts if part.key not in last["parts"]]
    had = {*old, *last["updated"], *_names_in(included.parts(blobs, last["placed"][1]))}
    changed = {name for name in new if new[name] != old.get(name) or name in last["updated"]}
    removed = had - new.keys() - _names_in(parts)
    kept = _kept_folders(layout, durable)
    names = {name for name in changed | removed | _names_in(fetched) if not f"{name}/".startswith(kept)}
    debug.log("updating %d files of the code", len(names))
    # If this is cut short, the next try takes these files for unknown. No later task may trust the folder either.
    state: _State = {**last, "sha": "unknown", "files": {}, "updated": sorted({*names, *last["updated"]})}
    state["parts"] = [part.key for part in parts if part.key in last["parts"]]
    _STATE.write_text(json.dumps(state))
    for name in sorted(names, reverse=True):
        remove_bytecode(f"{POD_CODE}/{name}")
        if name in removed:
            _remove(name)
        elif name in changed:
            with ignoring(OSError):
                os.unlink(f"{POD_CODE}/{name}")  # its mode may have changed, or it may have been a link
    links = _write(blobs, archive, layout, fetched, skips=lambda name: name not in names)
    _ARCHIVE.write_bytes(archive)
    keys = [part.key for part in parts]
    return {**state, "generation": last["generation"] + 1, "parts": keys, "aliases": last["aliases"] + links}


def _names_in(parts: list[included.Part]) -> set[str]:
    return {piece.name for part in parts for piece in part.pieces}


def _kept_folders(layout: Layout, durable: Sequence[str]) -> tuple[str, ...]:
    """Return the volumes and the durable folders among the code, each with a slash, unless one holds the code."""
    root = os.path.realpath(POD_CODE)
    cwd = Path(root, layout["folder"])
    paths = [*mounts.by_path(), *(os.path.realpath(cwd / name) for name in durable)]
    return tuple(f"{os.path.relpath(path, root)}/" for path in paths if not cwd.is_relative_to(path))


def _remove(name: str) -> None:
    """Remove a file of the code, and the folders that this leaves empty: Python would import one as a package."""
    with ignoring(OSError):
        os.unlink(f"{POD_CODE}/{name}")
        for folder in parents(name):
            with ignoring(OSError):
                os.rmdir(f"{POD_CODE}/{folder}/__pycache__")
            os.rmdir(f"{POD_CODE}/{folder}")


def _renew(
    blobs: Blobs, archive: bytes, layout: Layout | None, last: _State, is_new_task: bool
) -> tuple[list[str], list[str]]:
    """Write the files afresh, keeping included ones that are unchanged. Return the parts' keys, and the aliases."""
    parts = included.parts(blobs, layout["included"] if layout else None)
    earlier = set(last["parts"])
    stamps = _stamps() if earlier else {}

    def is_intact(part: included.Part) -> bool:
        paths = [f"{POD_CODE}/{piece.name}" for piece in part.pieces]
        return part.key in earlier and all(stamps.get(it, 0) == last["files"].get(it) for it in paths)

    intact = {part.key: part for part in parts if is_intact(part)}
    for alias in last["aliases"]:
        with ignoring(OSError):
            os.unlink(alias)
    if is_new_task:  # a task that comes again with other code keeps what it has written
        kept = {f"{POD_CODE}/{piece.name}" for part in intact.values() for piece in part.pieces}
        mounts.remove(POD_CODE, kept, mounts.by_path())
    if not layout:
        archives.unpack(archive, POD_CODE)
        return [], []
    links = _write(blobs, archive, layout, [part for part in parts if part.key not in intact])
    return [part.key for part in parts], links


def _write(
    blobs: Blobs,
    archive: bytes,
    layout: Layout,
    parts: list[included.Part],
    skips: Callable[[str], bool] = lambda name: False,
) -> list[str]:
    """Write the files, and return the aliases that were made. A volume below the root hides what would lie there."""
    root = layout["root"]
    volumes = tuple(f"{mount[len(root) + 1 :]}/" for mount in mounts.by_path() if mount.startswith(f"{root}/"))

    def is_hidden(name: str) -> bool:
        return f"{name}/".startswith(volumes) or skips(name)

    archives.unpack(archive, root, is_hidden)
    included.fetch(blobs, parts, root, is_hidden)
    os.makedirs(os.path.join(root, layout["folder"]), exist_ok=True)
    targets = {os.path.expanduser(alias): os.path.join(root, name) for alias, name in layout["aliases"].items()}
    made = []
    for alias, target in sorted(targets.items()):
        if _link(alias, os.path.normpath(target), root):
            made.append(alias)
    return made


def _link(alias: str, target: str, root: str) -> bool:
    """Make a path of the launcher's machine lead to its files here, if it is free, on no volume, and writable."""
    nearest = next(folder for folder in Path(alias).parents if os.path.exists(folder)).resolve()
    on = max((mount for mount in mounts.by_path() if nearest.is_relative_to(mount)), key=len, default="/")
    if os.path.lexists(alias) or on not in ("/", POD_WORK) or nearest.is_relative_to(root):
        return False
    try:
        os.makedirs(os.path.dirname(alias), exist_ok=True)
        os.symlink(target, alias)
    except OSError as error:
        debug.log("the alias %s cannot be made: %s", alias, error)
        return False
    return True


def changes(blobs: Blobs, code: Ref, have: dict[str, str]) -> CodeChanges:
    """Answer, on the launcher, a pod that has an earlier run's code: name the files to keep, and send the others."""
    with zipfile.ZipFile(io.BytesIO(b"".join(blobs.read(code)))) as new:
        wanted = digests(new)
        changed = [(new, name) for name in wanted if have.get(name) != wanted[name]]
        same = [name for name in wanted if have.get(name) == wanted[name]]
        return {"reply": "code", "same": same, "body": _joined(changed)}


def _updated(archive: Path, reply: CodeChanges | ErrorReply) -> bytes:
    """Return the archive with the launcher's changes applied."""
    if reply["reply"] == "error":
        raise StoreError(reply["error"])
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(io.BytesIO(reply["body"])) as new:
        return _joined([(old, name) for name in reply["same"]] + [(new, name) for name in new.namelist()])


def digests(archive: zipfile.ZipFile) -> dict[str, str]:
    members = archive.infolist()
    return {it.filename: f"{it.external_attr}-{hashlib.sha256(archive.read(it)).hexdigest()}" for it in members}


def _joined(members: list[tuple[zipfile.ZipFile, str]]) -> bytes:
    """Return one archive with these members of others."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as joined:
        for archive, name in members:
            content = archive.read(name)
            joined.writestr(archive.getinfo(name), content, compresslevel=1)
    return buffer.getvalue()


def _stamps() -> Stamps:
    """Return the stamps of the working folder's files, apart from bytecode and volumes."""
    found: Stamps = {}
    mounted = mounts.by_path()
    if POD_CODE in mounted:
        return found
    for parent, folders, files in os.walk(POD_CODE):
        folders[:] = [name for name in folders if name != "__pycache__" and f"{parent}/{name}" not in mounted]
        found |= {f"{parent}/{name}": [0] for name in folders}
        stats = {f"{parent}/{name}": os.lstat(f"{parent}/{name}") for name in files}
        found |= {path: [stat.st_size, stat.st_ctime_ns] for path, stat in stats.items()}
    return found
