"""Maps the names in a cut to paths on one disk, and lists what the folders hold now."""

import os
import stat
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.core.folders import Entry, is_within, join, relative_to
from gangflow.exception import StoreError

STAGING = ".gangflow-staging-"  # begins the name of a folder in which files are put together
_NOT_THE_SCRIPTS = (".git", ".gangflow")


class Stamp(NamedTuple):
    """The part of a file's status that changes whenever the file does. A folder's stamp never changes."""

    mode: int
    inode: tuple[int, int] = (0, 0)  # with its device
    size: int = 0
    mtime: int = 0
    ctime: int = 0

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        if stat.S_ISDIR(status.st_mode):
            return FOLDER
        inode = status.st_dev, status.st_ino
        return cls(status.st_mode, inode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def changed_at(self) -> float:
        return self.ctime / 1e9


FOLDER = Stamp(stat.S_IFDIR)


class Stored(NamedTuple):
    """A file on this disk, and the entry that it matched while it had that stamp."""

    stamp: Stamp
    entry: Entry | None  # None if it was there before the script, and is not stored


class Layout:
    """The durable folders on one disk. Each is a *root*, and a file's name begins with that of its root."""

    def __init__(self, roots: Mapping[str, str], left_out: Collection[str] = ()) -> None:
        """`roots` gives each folder's path by its name. Nothing under a path in `left_out` is listed."""
        self.roots = {name: os.path.realpath(path) for name, path in roots.items()}
        self._innermost_first = sorted(roots, key=lambda name: (name == ".", -len(name)))
        self._left_out = {os.path.realpath(path) for path in left_out}

    def holds(self, name: str) -> bool:
        return any(is_within(name, root) for root in self.roots)

    def root_of(self, name: str) -> str:
        for root in self._innermost_first:
            if is_within(name, root):
                return root
        raise KeyError(name)

    def path(self, name: str) -> str:
        """Return the path of a name. Raise if it would lie outside its root."""
        root = self.root_of(name)
        relative = relative_to(name, root)
        if name != root and {"", ".", ".."} & set(relative.split("/")):
            raise StoreError(f"The store names the file {name!r}, which would lie outside {self.roots[root]}.")
        return f"{self.roots[root]}/{relative}" if relative else self.roots[root]

    def name(self, path: str) -> str | None:
        """Return the name of an absolute path, if it lies in one of the folders."""
        folder, last = os.path.split(os.path.normpath(path))
        path = os.path.join(os.path.realpath(folder), last)
        for root, place in sorted(self.roots.items(), key=lambda item: -len(item[1])):
            if path == place:
                return root
            if path.startswith(f"{place}/"):
                return join(root, path[len(place) + 1 :])
        return None

    def stamp(self, name: str) -> Stamp | None:
        try:
            return Stamp.of(os.lstat(self.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def listing(self) -> dict[str, Stamp]:
        """Return every file, link and folder below the roots. Links are not followed."""
        found: dict[str, Stamp] = {}
        waiting = list(self.roots.items())
        while waiting:
            folder, path = waiting.pop()
            for item in _items(path):
                name = join(folder, item.name)
                if name in self.roots or item.path in self._left_out or _is_never_listed(folder, item.name):
                    continue
                with ignoring(FileNotFoundError):
                    stamp = Stamp.of(item.stat(follow_symlinks=False))
                    if stamp == FOLDER:
                        waiting.append((name, item.path))
                    if stamp == FOLDER or stamp.is_file or stat.S_ISLNK(stamp.mode):
                        found[name] = stamp
        return found

    def listed(self, paths: Collection[str]) -> dict[str, Stamp | None]:
        """Return what a listing has for each of these absolute paths that lies in a folder, by its name."""
        listing = self.listing()
        return {name: listing.get(name) for name in map(self.name, paths) if name}

    def link_entry(self, name: str) -> Entry:
        """Describe a link. An absolute one into a folder is stored by name, since the next disk has it elsewhere."""
        target = os.readlink(self.path(name))
        inside = self.name(target) if os.path.isabs(target) else None
        if inside is None:
            return {"kind": "link", "target": target}
        return {"kind": "link", "target": inside, "is_rooted": True}

    def link_target(self, entry: Entry) -> str:
        target = entry["target"]
        return self.path(target) if entry.get("is_rooted") and self.holds(target) else target


def _is_never_listed(folder: str, name: str) -> bool:
    """Whether it is a cache, a staging folder, or the repository or the store in the working folder."""
    return name == "__pycache__" or name.startswith(STAGING) or (folder == "." and name in _NOT_THE_SCRIPTS)


def _items(path: str) -> list[os.DirEntry[str]]:
    """List a folder. One that has just gone, or that cannot be read, such as lost+found, counts as empty."""
    try:
        with os.scandir(path) as items:
            return list(items)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        debug.log("a folder is not listed: %s", error)
        return []
