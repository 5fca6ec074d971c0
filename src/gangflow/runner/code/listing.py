"""Lists the files of a folder that may go to pods: those that git decides on, or for `--include` all of them."""

import fnmatch
import functools
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gangflow.core import debug
from gangflow.exception import GangflowError
from gangflow.runner.code import copies, git
from gangflow.store.base import SUBFOLDER

NEVER = (".git", SUBFOLDER, ".metaflow", "__pycache__", copies.MARKER)
_UNLESS_TRACKED = ("node_modules", "site-packages", copies.FOLDER)


class File(NamedTuple):
    """A file or a link that may be sent."""

    path: str  # absolute, by way of the links that were followed
    size: int
    link: str | None = None  # the target, if it is sent as a link
    in_repository: bool = False


class Exclusions:
    """What `--exclude` names: paths, and patterns as a shell has them. A pattern with no slash holds at any depth."""

    def __init__(self, given: Sequence[str]) -> None:
        if "" in given:  # most likely a variable that is not set
            raise GangflowError("--exclude is given an empty path, which would keep back the whole working folder.")
        self._given = {text: absolute(text) for text in given}
        self.unused = dict.fromkeys(given)

    def match(self, path: str, below: str = "/") -> bool:
        """Whether an exclusion names the path, or a folder between it and `below`."""
        while self._given and path != below and path != "/":
            for text, whole in self._given.items():
                is_name_pattern = "/" not in text.rstrip("/") and any(sign in text for sign in "*?[")
                if is_name_pattern:
                    is_named = fnmatch.fnmatchcase(os.path.basename(path), text.rstrip("/"))
                else:
                    is_named = fnmatch.fnmatchcase(path, whole)
                if is_named or path == whole:
                    self.unused.pop(text, None)
                    return True
            path = os.path.dirname(path)
        return False


class Listing:
    """Finds a project's files."""

    def __init__(self, excluded: Exclusions, included: Sequence[str], durable: Sequence[str]) -> None:
        """Files under `included` are left to `everything`. Under `durable`, only those that git tracks are listed."""
        self._excluded = excluded
        self._included = set(included)
        self._durable = durable
        self._names = functools.cache(_names)
        self._is_environment = functools.cache(is_environment)

    def files(
        self, folder: Path, follow: bool, above: tuple[Path, ...] = (), endings: tuple[str, ...] = ()
    ) -> Iterator[File]:
        """Yield the project's files below the folder.

        A link to a folder outside this one is followed if `follow` is set, and one to a file always is. `above` has
        the folders that led here, so that a loop of links ends. With `endings`, a name that has another is passed over
        at no cost.
        """
        real = folder.resolve()
        names, tracked, in_repository = self._names(real)
        for name in names:
            if endings and "." in name.rpartition("/")[2] and not name.lower().endswith(endings):
                continue
            path = os.path.join(folder, name)
            if self._is_left_out(str(folder), name, name in tracked):
                continue
            try:
                status = os.lstat(path)
            except (FileNotFoundError, NotADirectoryError):
                debug.log("%s is tracked, and was deleted", path)
                continue
            if stat.S_ISREG(status.st_mode):
                yield File(path, status.st_size, None, in_repository)
            elif stat.S_ISDIR(status.st_mode) and git.is_repository(Path(path)):
                yield from self.files(Path(path), follow, (*above, real), endings)
            elif stat.S_ISLNK(status.st_mode):
                for file in self._link(path, follow, (*above, real)):
                    yield file._replace(in_repository=in_repository)

    def _link(self, path: str, follow: bool, above: tuple[Path, ...]) -> Iterator[File]:
        """Yield the link itself, or what it leads to."""
        target = Path(os.path.realpath(path))
        if target.is_relative_to(above[-1]):
            yield File(path, 0, os.path.relpath(target, os.path.realpath(os.path.dirname(path))))
        elif target.is_file():
            yield File(path, target.stat().st_size)
        elif not target.is_dir() or not follow or any(folder.is_relative_to(target) for folder in above):
            yield File(path, 0, str(target))
        elif not is_environment(str(target)):
            yield from self.files(Path(path), follow, above)

    def _is_left_out(self, folder: str, name: str, is_tracked: bool) -> bool:
        path = os.path.join(folder, name)
        parts = name.split("/")
        if any(part in NEVER for part in parts) or self._excluded.match(path):
            return True
        if self._included and not self._included.isdisjoint(with_parents(path)):
            return True
        if not is_tracked and is_under(path, self._durable):
            return True
        return any(self._is_environment(os.path.join(folder, *parts[:depth])) for depth in range(1, len(parts)))


def _names(folder: Path) -> tuple[list[str], set[str], bool]:
    """Return the names below a folder, those of them that git tracks, and whether a repository decided."""
    patterns = [*NEVER, *_UNLESS_TRACKED]
    copy = copies.around(folder)
    if copy:
        stored = copy.names_below(folder)
        added = git.unversioned(folder, [*patterns, ".*/"]) if git.is_installed() else []
        return list(dict.fromkeys([*stored, *added])), set(stored), True
    if is_versioned(folder):
        tracked = git.tracked(folder)
        return list(dict.fromkeys([*tracked, *git.untracked(folder, patterns)])), set(tracked), True
    # With no repository nobody has chosen among the hidden folders, where tools keep their caches and logins.
    patterns.append(".*" if git.holds_home(folder) else ".*/")
    names = git.unversioned(folder, patterns) if git.is_installed() else list(_walk(folder))
    return names, set(), False


def is_versioned(folder: Path) -> bool:
    """Whether the folder lies in a repository that does not ignore it."""
    top = git.repository_of(folder)
    return bool(top) and (folder == top or not git.is_ignored(folder))


def _walk(folder: Path) -> Iterator[str]:
    """Yield the names below a folder without git. Raises where git would have something to decide."""
    for parent, folders, files in os.walk(folder):
        if {".git", ".gitignore"} & {*folders, *files}:
            raise git.missing(Path(parent))
        folders[:] = [name for name in folders if name not in _UNLESS_TRACKED and not name.startswith(".")]
        folders[:] = [name for name in folders if not is_environment(f"{parent}/{name}")]
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        shown = [name for name in files if not (name.startswith(".") and git.holds_home(folder))]
        yield from (os.path.relpath(f"{parent}/{name}", folder) for name in (*shown, *links))


def everything(path: str, excluded: Exclusions) -> Iterator[File]:
    """Yield the file, or all files in the folder, through links. An empty folder's path ends with a slash."""

    def below(path: str, above: tuple[str, ...]) -> Iterator[File]:
        if os.path.isfile(path):
            yield File(path, os.path.getsize(path))
        elif os.path.isdir(path) and os.path.realpath(path) not in above:
            names = sorted(os.listdir(path))
            if not names:
                yield File(f"{path}/", 0)
            inner = (*above, os.path.realpath(path))
            for name in names:
                child = os.path.join(path, name)
                if name in NEVER or excluded.match(child, path):
                    continue
                if not (os.path.isdir(child) and is_environment(child)):
                    yield from below(child, inner)

    try:
        yield from below(path, ())
    except OSError as error:
        raise unreadable(error) from None


def included_paths(given: Sequence[str], excluded: Exclusions | None = None) -> list[str]:
    """Return what `--include` names, with its patterns expanded. A pattern skips what an included folder would."""
    paths: list[str] = []
    for text in given:
        path = os.path.expanduser(text)
        found = sorted(glob.glob(path, recursive=True)) if is_pattern(text) else [path]
        found = [absolute(it) for it in found if os.path.isfile(it) or os.path.isdir(it)]
        if not found:
            raise GangflowError(f"--include {text}: there is no such file or folder in {Path.cwd()}.")
        if is_pattern(text):
            found = _matches_to_send(found, absolute(_fixed_part(path)), excluded or Exclusions(()))
        paths += found
    return list(dict.fromkeys(paths))


def is_pattern(text: str) -> bool:
    """Whether an `--include` is taken as a pattern, which it is if no file has that very name."""
    return not os.path.exists(os.path.expanduser(text))


def _fixed_part(pattern: str) -> str:
    """Return the folder below which all of a pattern's matches lie."""
    return os.path.dirname(re.split(r"[*?[]", pattern)[0])


def _matches_to_send(matches: Sequence[str], top: str, excluded: Exclusions) -> list[str]:
    """Return a pattern's matches below `top` that are not excluded, and lie in no environment and no store."""

    @functools.cache
    def stays(path: str) -> bool:
        if path in (top, "/"):
            return False
        return os.path.basename(path) in NEVER or is_environment(path) or stays(os.path.dirname(path))

    return [path for path in matches if not stays(path) and not excluded.match(path, top)]


def unreadable(error: OSError) -> GangflowError:
    """Return the error for a file that cannot be read."""
    return GangflowError(f"{error.filename} cannot be sent to the pods: {error.strerror}. Name it with --exclude.")


def is_environment(folder: str) -> bool:
    """Whether the folder is a virtual environment, or one of conda."""
    return os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")


def is_under(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of the folders, or lies below one."""
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def with_parents(path: str) -> Iterator[str]:
    """Yield the absolute path, and every folder above it."""
    while path != "/":
        yield path
        path = path.rpartition("/")[0] or "/"
    yield path


def absolute(path: str | Path) -> str:
    """Return the path as the working folder's listing spells it, if it leads there by a link such as macOS's /tmp."""
    whole = Path(os.path.abspath(os.path.expanduser(path)))
    here = Path.cwd()
    for folder in (whole, *whole.parents):
        if here.is_relative_to(folder):
            break
        real = Path(os.path.realpath(folder))
        if here.is_relative_to(real):
            return str(real / whole.relative_to(folder))
    return str(whole)
