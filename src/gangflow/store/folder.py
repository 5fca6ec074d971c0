"""A store in a folder: the default on a laptop, and a shared volume in pods.

Each key is a file. It is written as a hidden draft, and then renamed into place, or linked if it must not exist yet.
Empty folders are removed, as a bucket has none. A user may replace any folder with a link to another disk.
In a store that several users share, new files and folders take the root's group and mode, whatever the umask.
"""

import contextlib
import copy
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator

from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.exception import StoreError
from gangflow.store.base import SUBFOLDER, Bytes, checked, is_name

_DRAFT = re.compile(r"\.[0-9a-f]{16}")
_EMPTIED = ".emptied"  # in a linked folder, which would otherwise look like a disk that is not mounted
_TRIES = 100  # against a concurrent `delete`, which removes the folders that it empties


class FolderStore:
    """A `Store` on a file system."""

    def __init__(self, root: str) -> None:
        self.url = root
        self._has_written = False
        self._is_strict = False

    def get(self, key: str) -> bytes | None:
        with self._using(key) as path:
            try:
                with open(path, "rb") as file:
                    return file.read()
            except FileNotFoundError:
                self._note_absent(path)
                return None

    def exists(self, key: str) -> bool:
        with self._using(key) as path:
            return os.path.isfile(path)

    def put(self, key: str, data: Bytes) -> None:
        with self._using(key) as path:
            self._ignore_in_git(key)
            _write(path, data, os.replace, self.url)

    def create(self, key: str, data: Bytes) -> bool:
        with self._using(key) as path:
            self._ignore_in_git(key)
            return _write(path, data, os.link, self.url)

    def delete(self, key: str) -> None:
        with self._using(key) as path, ignoring(FileNotFoundError):
            os.unlink(path)
            self._prune(key)

    def move(self, key: str, target: str) -> None:
        with self._using(key) as path, self._using(target) as new_path:
            if not os.path.islink(path) and _rename(path, new_path, self.url):
                self._prune(key)
                return
        # Links put the two on different disks, or the value is itself a link, which may hold only where it is.
        data = self.get(key)
        if data is not None:
            self.put(target, data)
            self.delete(key)

    def keys(self, folder: str) -> list[str]:
        with self._using(folder) as path:
            return sorted(self._walk(path, frozenset()))

    def folders(self, folder: str) -> list[str]:
        with self._using(folder) as path:
            return sorted(entry.name for entry in self._list(path) if entry.is_dir())

    def strictly(self) -> "FolderStore":
        """Return this store in a form that raises at a broken link or an unreadable folder, for those who delete."""
        strict = copy.copy(self)
        strict._is_strict = True
        return strict

    def real_path(self, key: str) -> str:
        """Return the path of a key or a folder, with all links followed."""
        return os.path.realpath(f"{self.url}/{checked(key)}")

    def is_link(self, key: str) -> bool:
        return os.path.islink(f"{self.url}/{checked(key)}")

    def discard_drafts(self, folder: str, before: float) -> None:
        """Delete the drafts below a folder that were last written before that time. A killed writer leaves one."""
        with self._using(folder) as path:
            for name in list(self._walk(path, frozenset(), with_drafts=True)):
                with ignoring(FileNotFoundError, PermissionError):  # it has been published, or is another user's
                    if _DRAFT.fullmatch(os.path.basename(name)) and os.lstat(f"{path}/{name}").st_mtime < before:
                        os.unlink(f"{path}/{name}")
                        self._prune(f"{folder}/{name}")

    def _walk(self, path: str, above: frozenset[str], with_drafts: bool = False) -> Iterator[str]:
        """Yield the files below a folder, through links. `above` is where earlier links have led, to end a loop."""
        for entry in self._list(path, with_drafts):
            if not entry.is_dir():
                yield entry.name
                continue
            targets = {os.path.realpath(entry.path)} if entry.is_symlink() else set()
            if not targets & above:
                yield from (f"{entry.name}/{key}" for key in self._walk(entry.path, above | targets, with_drafts))

    def _list(self, path: str, with_drafts: bool = False) -> "list[os.DirEntry[str]]":
        """List what a key can name in a folder, and so nothing like `lost+found`."""
        try:
            with os.scandir(path) as listing:
                entries = [entry for entry in listing if is_name(entry.name) or (with_drafts and _is_draft(entry))]
        except (FileNotFoundError, NotADirectoryError):
            self._note_absent(path)
            return []
        except PermissionError:
            if self._is_strict:
                raise
            debug.log("the store's folder %s may not be read, so it counts as empty", path)
            return []  # another user's, in a shared store
        if self._is_strict and not entries and os.path.islink(path) and _is_empty(path):
            raise StoreError(
                f"{path} is a link to the empty folder {os.readlink(path)}, as if a disk were not mounted. "
                f"Mount it. If the folder is meant to be empty, put a file named {_EMPTIED} into it."
            )
        broken = [entry for entry in entries if entry.is_symlink() and not os.path.exists(entry.path)]
        for entry in broken:
            self._note_absent(entry.path)
        return [entry for entry in entries if entry not in broken]

    def _note_absent(self, path: str) -> None:
        """In a strict store, raise if the path is absent only because a link on the way to it is broken."""
        if not self._is_strict:
            return
        while path and not os.path.lexists(path):
            path = os.path.dirname(path)
        if os.path.islink(path) and not os.path.exists(path):
            raise StoreError(
                f"{path} is a link to {os.readlink(path)}, which cannot be reached, so what is there is unknown. "
                "Mount it again, or remove the link if it is gone for good."
            )

    def _ignore_in_git(self, key: str) -> None:
        """Give the store a `.gitignore` before the first write, unless it has one."""
        if self._has_written or key.startswith("doctor/"):  # the doctor leaves nothing behind
            return
        self._has_written = True
        path = f"{self.url}/.gitignore"
        if os.path.basename(self.url) == SUBFOLDER and not os.path.lexists(path):
            with ignoring(OSError):  # in a shared store, the top folder may be another user's
                _write(path, b"*\n", os.link, self.url)

    def _prune(self, key: str) -> None:
        """Remove the folders above a deleted key that are empty now."""
        folder = key.rpartition("/")[0]
        while folder:
            path = f"{self.url}/{folder}"
            try:
                if os.path.islink(path) and _is_empty(path):
                    _write(f"{path}/{_EMPTIED}", b"", os.replace, self.url)
                os.rmdir(path)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    debug.log("the store's folder %s stays: %s", path, error)
                return
            folder = folder.rpartition("/")[0]

    @contextlib.contextmanager
    def _using(self, key: str) -> Iterator[str]:
        """Give the path of a key, and turn errors of the file system into `StoreError`."""
        try:
            yield f"{self.url}/{checked(key)}"
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreError(f"The disk that holds the store {self.url} is full. Free some space.") from None
            raise StoreError(f"The store {self.url} cannot be used: {error}") from None


def _is_draft(entry: "os.DirEntry[str]") -> bool:
    return bool(_DRAFT.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False)


def _is_empty(folder: str) -> bool:
    with os.scandir(folder) as listing:
        return next(listing, None) is None


def _rename(path: str, new_path: str, root: str) -> bool:
    """Rename a file, if it exists. Return False if the paths are on different file systems."""
    try:
        for _ in range(_TRIES):
            if not os.path.exists(path):
                return True
            with ignoring(FileNotFoundError, FileExistsError):  # as in `_write`
                _make_folders(os.path.dirname(new_path), _shared(root))
                os.replace(path, new_path)
                return True
        os.replace(path, new_path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _write(path: str, data: Bytes, publish: Callable[[str, str], None], root: str) -> bool:
    """Write a draft, and `publish` it under the path. Return False if that finds the path taken.

    The bytes are on disk before the name appears, and the name before this returns.
    """
    shared = _shared(root)
    for _ in range(_TRIES):
        try:
            return _write_once(path, data, publish, shared)
        except FileNotFoundError:  # the folder is new, or a concurrent `delete` or `gc` has removed it or the draft
            with ignoring(FileExistsError, FileNotFoundError):
                _make_folders(os.path.dirname(path), shared)
    return _write_once(path, data, publish, shared)


def _write_once(path: str, data: Bytes, publish: Callable[[str, str], None], shared: os.stat_result | None) -> bool:
    parent = os.path.dirname(path)
    draft = f"{parent}/.{os.urandom(8).hex()}"
    try:
        with open(draft, "xb") as file:
            if shared:
                _share(file.fileno(), shared, 0o666)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        publish(draft, path)
    except FileExistsError:
        return False
    finally:
        _discard(draft)
    with ignoring(FileNotFoundError):  # the key has been deleted already
        descriptor = os.open(parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return True


def _discard(draft: str) -> None:
    try:
        os.unlink(draft)
    except FileNotFoundError:
        return  # it has been renamed, which is the usual case


def _shared(root: str) -> os.stat_result | None:
    """Return the status of the store's folder, or of the one that it will be made in, if other users write there."""
    folder = root
    while not os.path.exists(folder):
        folder = os.path.dirname(folder) or "."
    status = os.stat(folder)
    if folder != root and status.st_mode & stat.S_ISVTX:
        return None  # as in /tmp, where each user's files are their own
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or status.st_uid != os.geteuid()
    return status if is_shared else None


def _share(target: str | int, shared: os.stat_result, bits: int) -> None:
    """Give a new file or folder the root's group, those bits of its mode, and its owner, as far as that is allowed."""
    with ignoring(OSError):
        os.chown(target, -1, shared.st_gid)
    with ignoring(OSError):
        os.chmod(target, shared.st_mode & bits)
    if os.geteuid() == 0:
        with ignoring(OSError):
            os.chown(target, shared.st_uid, -1)


def _make_folders(path: str, shared: os.stat_result | None) -> None:
    """Make a folder and those above it. A shared one gets its name last, so that nobody finds it closed."""
    if not shared:
        os.makedirs(path, exist_ok=True)
        return
    if os.path.lexists(path):
        return
    parent = os.path.dirname(path) or "."
    _make_folders(parent, shared)
    draft = f"{parent}/.{os.urandom(8).hex()}"
    os.mkdir(draft)
    _share(draft, shared, 0o777 | stat.S_ISGID)
    try:
        os.rename(draft, path)
    except OSError as error:
        os.rmdir(draft)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another writer has made it
            raise
