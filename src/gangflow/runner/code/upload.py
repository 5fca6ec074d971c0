"""Stores what a run's pods need from this machine, and says where they are to put it."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gangflow.core.debug import ignoring
from gangflow.core.gang import Layout
from gangflow.core.location import is_installed
from gangflow.core.records import Ref
from gangflow.gang.agent.config import POD_CODE
from gangflow.runner.code import copies, left_out, listing
from gangflow.runner.code.code_package import Package
from gangflow.runner.code.editables import Editables
from gangflow.runner.code.listing import is_under, with_parents
from gangflow.store import included
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords

_MAX_LEFT_OUT = 10_000  # names that are stored
_MAX_ALIASED = 100  # paths; they are part of every message that assigns a task


def store(
    records: RunRecords, package: Package, editables: Editables, on_progress: Callable[[int], None]
) -> tuple[Ref, Layout]:
    """Store the package, and return the code's reference and its layout in pods.

    `on_progress` is told of the included bytes as they are done.
    """
    blobs = Blobs(records.store)
    code = blobs.write([package.archive()])
    index = store_included(records, package, on_progress)
    stayed = left_out.store(blobs, _left_out(package, editables))
    included.keep(records, [code, stayed])
    copy = copies.around(Path(package.root))
    layout: Layout = {
        "root": POD_CODE,
        "folder": package.name(os.getcwd()),
        "file": package.name(package.file) if package.file else "",
        "imports": (copy and copy.marker["imports"]) or editables.imports(package.place),
        "included": index,
        "aliases": _aliases(package, copy),
        "left_out": stayed,
    }
    return code, layout


def store_included(records: RunRecords, package: Package, on_progress: Callable[[int], None]) -> Ref | None:
    """Store the files of `--include`, and return their index if there are any."""
    sizes = {package.name(path): file.size for path, file in package.included.items()}
    try:
        return included.upload(records, package.root, sizes, on_progress) if sizes else None
    except OSError as error:
        raise listing.unreadable(error) from None


def _aliases(package: Package, copy: copies.Copy | None) -> dict[str, str]:
    """Return the links that make absolute paths, and those that begin with ~, hold in pods too."""
    paths = set(package.sources())
    while len(paths) > _MAX_ALIASED:  # the many matches of a pattern are reached through their folders
        deepest = max(path.count("/") for path in paths)
        paths = {os.path.dirname(path) if path.count("/") == deepest else path for path in paths}
    names = {path: package.name(path) for path in sorted(paths)}
    aliases = _with_tildes(names, listing.absolute("~"))
    if copy:  # its code and its arguments may spell out the paths of the run that it is from
        originals = {copy.original(path): name for path, name in names.items() if is_under(path, [str(copy.top)])}
        aliases |= _with_tildes(originals, copy.marker["home"])
    return aliases


def _with_tildes(names: dict[str, str], home: str) -> dict[str, str]:
    aliases = {}
    for path, name in names.items():
        if path != "/":
            aliases[path] = name
        if path != "/" and home and is_under(path, [home]):
            aliases[f"~{path[len(home) :]}"] = name
    return aliases


def _left_out(package: Package, editables: Editables) -> left_out.LeftOut:
    """Describe what stays on this machine, so that a failure in a pod can be explained by it."""
    sources = set(package.sources())
    sent = {*package.code, *(path.rstrip("/") for path in package.included)}
    folders = _with_all_parents(map(os.path.dirname, [*sent, *package.credentials]))
    searched = [os.getcwd(), *editables.pythonpath, *editables.folders]
    if package.file:
        searched.insert(0, os.path.dirname(package.file))

    listed = {folder for folder in (*folders, *searched) if not sources.isdisjoint(with_parents(folder))}
    listed.update(folder for folder in editables.folders if not is_installed(folder))
    listed.update(editables.pythonpath)
    candidates: list[str] = []
    for folder in sorted(listed, key=len):
        candidates += _children(folder)
    candidates += editables.modules.values()

    in_pods = sent | folders | _with_all_parents(sources)
    stayed = [path for path in candidates if path not in in_pods][:_MAX_LEFT_OUT]
    return {
        "root": package.root,
        "sent": sorted(sources),
        "paths": stayed,
        "packages": [path for path in stayed if any(Path(path).glob("*.py"))],
        "credentials": package.credentials,
        "searched": [folder for folder in searched if not is_installed(folder)],
        "modules": editables.modules,
    }


def _with_all_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in set(paths):
        found.update(with_parents(path))
    return found


def _children(folder: str) -> Iterator[str]:
    with ignoring(OSError):
        yield from (os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name not in listing.NEVER)
