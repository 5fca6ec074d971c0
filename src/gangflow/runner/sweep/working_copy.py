"""The working folder of a combination that runs on this machine.

A local script reads its files in place, so an edit would reach the combinations that start later, and all of them would
write to the same names. Each therefore gets a temporary tree that mirrors the machine's:

- The files of the sweep's code package are copies.
- Each durable folder is a link to the combination's own place.
- Everything else, such as data and environments, is a link to the original. So every relative path holds.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from gangflow.core.debug import ignoring
from gangflow.runner.code.listing import is_under
from gangflow.store import archives

_LOOKED_AT = 100  # of a linked folder's entries; it may hold a data set
_BYTECODE = "__pycache__"  # that of the originals would be overwritten


class WorkingCopy:
    """One combination's tree. Making one fills it."""

    def __init__(self, archive: bytes, root: str, places: Mapping[str, str]) -> None:
        """`root` is the folder that the archive was made of, and `places` are those of the durable folders."""
        self._top = os.path.realpath(tempfile.mkdtemp(prefix="gangflow-sweep-"))
        self.root = self._inside(root)
        self._here = self._inside(os.getcwd())
        self._originals: dict[str, float] = {}  # of the links in the working folder, with their last changes
        try:
            self._fill(archive, root, places)
        except OSError:
            shutil.rmtree(self._top, ignore_errors=True)
            raise
        self._given = dict(self._stamps())

    def changed_originals(self) -> list[str]:
        """Return the linked files and folders of the working folder that have changed since the copy was made."""
        return sorted(path for path, moment in self._originals.items() if _last_change(path) != moment)

    def close(self, keep_in: Path) -> list[str]:
        """Move the files that the script has written to `keep_in`, delete the tree, and return their names."""
        written = sorted(path for path, stamp in self._stamps() if self._given.get(path) != stamp)
        names = []
        for path in written:
            is_below = is_under(path, [self._here])
            names.append(os.path.relpath(path, self._here) if is_below else f"outside{path.removeprefix(self._top)}")
            target = keep_in / names[-1]
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        shutil.rmtree(self._top, ignore_errors=True)  # which follows no link
        return names

    def _inside(self, path: str) -> str:
        return os.path.normpath(self._top + path)

    def _fill(self, archive: bytes, root: str, places: Mapping[str, str]) -> None:
        os.makedirs(self._here)
        linked: list[str] = []
        for name, place in sorted((os.path.abspath(name), os.path.abspath(place)) for name, place in places.items()):
            os.makedirs(place, exist_ok=True)
            if not is_under(name, linked):
                os.makedirs(os.path.dirname(self._inside(name)), exist_ok=True)
                os.symlink(place, self._inside(name))
                linked.append(name)

        def is_skipped(name: str) -> bool:
            return ".git" in name.split("/") or is_under(os.path.join(root, name), linked)

        archives.unpack(archive, self.root, is_skipped)
        for folder, _, _ in list(os.walk(self._top)):
            self._link_the_rest(folder)

    def _link_the_rest(self, folder: str) -> None:
        original = folder.removeprefix(self._top) or "/"
        try:
            names = set(os.listdir(original))
        except OSError:
            return  # it is gone, or may only be passed through
        for name in names - {*os.listdir(folder), _BYTECODE}:
            os.symlink(os.path.join(original, name), os.path.join(folder, name))
            if is_under(folder, [self._here]) and not name.startswith("."):
                path = os.path.join(original, name)
                self._originals[path] = _last_change(path)

    def _stamps(self) -> Iterator[tuple[str, tuple[int, int, int]]]:
        """Yield each file and link, with what changes when it does."""
        for parent, folders, files in os.walk(self._top):
            folders[:] = [name for name in folders if name != _BYTECODE]
            for path in (os.path.join(parent, name) for name in (*folders, *files)):
                with ignoring(FileNotFoundError):
                    status = os.lstat(path)
                    if os.path.islink(path) or not os.path.isdir(path):
                        yield path, (status.st_ino, status.st_size, status.st_mtime_ns)


def _last_change(path: str) -> float:
    """Return when a file was last written, or a folder or one of its first entries."""
    moments = [0.0]
    with ignoring(OSError):
        moments.append(os.stat(path).st_mtime)
        with os.scandir(path) as entries:
            moments += [entry.stat().st_mtime for entry in itertools.islice(entries, _LOOKED_AT)]
    return max(moments)
