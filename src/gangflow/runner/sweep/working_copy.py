"""The working folder of a combination that runs on this machine.

A local script reads its files in place, so an edit would reach the combinations that start later, and all of them would
write to the same names. Each therefore gets a tree that mirrors the machine's:

- The files of the sweep's code package are copies.
- Each durable folder is a link to the combination's own place.
- The project's other folders are its own too, with copies of their small files, within the limits below.
- The rest is linked, so every relative path holds. `Shared` notices a write through such a link in the project.

The tree lies beside the folder in which the script's files are kept, which is a link into it meanwhile. So they are
where they belong even if the launcher is killed.
"""

import collections
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError
from gangflow.runner.code.code_package import is_shared
from gangflow.runner.code.listing import is_environment, is_under, with_parents
from gangflow.runner.sending import shown
from gangflow.store import archives

_MAX_FILE_BYTES = 8 << 20
_MAX_BYTES = 64 << 20
_MAX_FOLDER_ENTRIES = 1000  # a larger folder is most likely a data set
_MAX_ENTRIES = 5000
_MAX_WATCHED = 20_000  # entries inside linked folders
_BYTECODE = "__pycache__"  # that of the originals would be overwritten
_OF_TOOLS = r"\.git|\.gangflow|sweep-\d+"

Stamp = tuple[int, int, int]


class Shared:
    """The project's files and folders that a sweep's combinations reach through links, as they were first seen."""

    def __init__(self, exempt: Iterable[str]) -> None:
        """`exempt` are the paths that may change: the store, the durable folders, and what `--include` names."""
        self._exempt = {spelling(path) for path in exempt for spelling in (os.path.abspath, os.path.realpath)}
        self._above_exempt = {folder for path in self._exempt for folder in with_parents(path)}
        self._stamps: dict[str, Stamp | None] = {}

    def is_left_alone(self, path: str) -> bool:
        """Whether the path is linked and not watched, as it holds no script's results or is shared on purpose."""
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if os.path.islink(path) else path
        if not self._exempt.isdisjoint([*with_parents(path), *with_parents(real)]) or re.fullmatch(_OF_TOOLS, name):
            return True
        if name.startswith(".") and is_shared(Path(folder)):
            return True
        return os.path.isdir(path) and (is_environment(path) or os.path.exists(os.path.join(path, "CACHEDIR.TAG")))

    def watch(self, linked: Iterable[str]) -> None:
        """Note the state of these paths, and of what is in them, the shallowest first."""
        waiting = collections.deque(linked)
        left = _MAX_WATCHED
        while waiting:
            path = waiting.popleft()
            if path not in self._above_exempt and not _is_our_output(path):
                self._stamps.setdefault(path, _stamp(path))
            names = _first_names(path, min(left, _MAX_FOLDER_ENTRIES)) or []
            left -= len(names)
            inside = (os.path.join(path, name) for name in names if name != _BYTECODE)
            waiting += itertools.filterfalse(self.is_left_alone, inside)

    def check(self) -> None:
        """Raise if one has changed. Nothing tells who changed it, or who has read it since."""
        for path, stamp in list(self._stamps.items()):
            if _stamp(path) != stamp and not os.path.isdir(os.path.join(path, _BYTECODE)):
                raise GangflowError(
                    f"{shown(path)} has changed, and all combinations share it, so one may have used "
                    "another's results. If the script writes there, name that folder with --output or "
                    "--checkpoint-dir. If they are meant to share it, name it with --include."
                )


class WorkingCopy:
    """One combination's tree. Making one fills it."""

    def __init__(self, archive: bytes, root: str, places: Mapping[str, str], keep_in: Path, shared: Shared) -> None:
        """`root` is the folder that the archive was made of, and `places` are those of the durable folders."""
        self._keep_in = keep_in.absolute()
        self._shared = shared
        self._entries_left = _MAX_ENTRIES
        self._bytes_left = _MAX_BYTES
        self._durable: list[str] = []
        keep_in.parent.mkdir(exist_ok=True)
        self._top = os.path.realpath(tempfile.mkdtemp(prefix=".copy-", dir=keep_in.parent))
        self.root = self._inside(root)
        self._here = self._inside(os.getcwd())
        self._project = [os.getcwd()] if is_shared(Path(root)) else [os.getcwd(), root]
        try:
            self._fill(archive, root, places)
            self._keep_in.symlink_to(os.path.relpath(self._here, os.path.dirname(self._top)))
        except OSError:
            shutil.rmtree(self._top, ignore_errors=True)
            raise
        self._given = dict(self._stamps())

    def close(self) -> list[str]:
        """Move the files that the script has written to `keep_in`, delete the tree, and return their names."""
        written = sorted(path for path, stamp in self._stamps() if self._given.get(path) != stamp)
        self._keep_in.unlink(missing_ok=True)
        names = []
        for path in written:
            is_below = is_under(path, [self._here])
            names.append(os.path.relpath(path, self._here) if is_below else f"outside{path.removeprefix(self._top)}")
            target = self._keep_in / names[-1]
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        shutil.rmtree(self._top, ignore_errors=True)  # which follows no link
        return names

    def _inside(self, path: str) -> str:
        return os.path.normpath(self._top + path)

    def _fill(self, archive: bytes, root: str, places: Mapping[str, str]) -> None:
        os.makedirs(self._here)
        for name, place in sorted((os.path.abspath(name), os.path.abspath(place)) for name, place in places.items()):
            os.makedirs(place, exist_ok=True)
            if not is_under(name, self._durable):
                os.makedirs(os.path.dirname(self._inside(name)), exist_ok=True)
                os.symlink(place, self._inside(name))
                self._durable.append(name)

        def is_skipped(name: str) -> bool:
            return ".git" in name.split("/") or is_under(os.path.join(root, name), self._durable)

        archives.unpack(archive, self.root, is_skipped)
        folders = [folder.removeprefix(self._top) or "/" for folder, _, _ in os.walk(self._top)]
        links = [path for folder in folders for path in self._link_the_rest(folder)]
        links = [path for path in links if is_under(path, self._project)]
        self._make_own(sorted(links, key=lambda path: not is_under(path, self._project[:1])))

    def _link_the_rest(self, original: str) -> list[str]:
        """Link what the copy of that folder lacks. Return all that is linked there, by the originals' paths."""
        folder = self._inside(original)
        try:
            paths = [os.path.join(original, name) for name in sorted(os.listdir(original)) if name != _BYTECODE]
        except OSError:
            return []  # it is gone, or may only be passed through
        present = set(os.listdir(folder))
        for path in paths:
            if os.path.basename(path) not in present and path != str(self._keep_in.parent):
                os.symlink(path, self._inside(path))
        return [path for path in paths if os.path.islink(self._inside(path)) and path not in self._durable]

    def _make_own(self, links: list[str]) -> None:
        """Replace links with copies, the shallowest first, and have those watched that stay."""
        waiting = collections.deque(links)
        shared = []
        while waiting:
            path = waiting.popleft()
            link = self._inside(path)
            if self._shared.is_left_alone(path) or is_under(os.path.realpath(link), [self._top]):
                continue
            real = os.path.realpath(path)
            if os.path.islink(path) and (is_under(real, self._project) or is_under(os.getcwd(), [real])):
                os.unlink(link)
                os.symlink(self._inside(real), link)  # such as `latest`, which must follow the copy's own
            elif self._takes_folder(path):
                os.unlink(link)
                os.mkdir(link)
                waiting += self._link_the_rest(path)
            elif self._takes_file(path):
                os.unlink(link)
                self._copy(path, link)
            elif os.path.isfile(path) or os.path.isdir(path):
                shared.append(path)
        self._shared.watch(shared)

    def _takes_folder(self, path: str) -> bool:
        most = min(self._entries_left, _MAX_FOLDER_ENTRIES)
        names = _first_names(path, most + 1)
        is_loop = os.path.islink(path) and is_under(os.path.realpath(os.path.dirname(path)), [os.path.realpath(path)])
        if names is None or len(names) > most or is_loop:
            return False
        self._entries_left -= len(names)
        return True

    def _takes_file(self, path: str) -> bool:
        stamp = _stamp(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None
        if not stamp or stamp[1] > min(self._bytes_left, _MAX_FILE_BYTES):
            return False
        self._bytes_left -= stamp[1]
        return True

    def _copy(self, path: str, target: str) -> None:
        with ignoring(FileNotFoundError):  # such as an editor's temporary file
            shutil.copy2(path, target)

    def _stamps(self) -> Iterator[tuple[str, Stamp]]:
        """Yield each file and link, with what changes when it does."""
        for parent, folders, files in os.walk(self._top):
            folders[:] = [name for name in folders if name != _BYTECODE]
            for path in (os.path.join(parent, name) for name in (*folders, *files)):
                with ignoring(FileNotFoundError):
                    status = os.lstat(path)
                    if os.path.islink(path) or not os.path.isdir(path):
                        yield path, (status.st_ino, status.st_size, status.st_mtime_ns)


def _stamp(path: str) -> Stamp | None:
    with ignoring(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _first_names(folder: str, count: int) -> list[str] | None:
    """Return up to `count` of a folder's names, or None if it is no folder that can be listed."""
    with ignoring(OSError), os.scandir(folder) as entries:
        return [entry.name for entry in itertools.islice(entries, count)]
    return None


def _is_our_output(path: str) -> bool:
    """Whether this process prints to that file, as under `nohup`."""
    with ignoring(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False
