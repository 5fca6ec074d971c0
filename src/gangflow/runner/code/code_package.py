"""Chooses the files that are sent to pods with a flow or a script.

The code package is the first of these that fits the limit: the repository, the working folder, the script's folder.
What `--include` names is sent beside it, with no limit. Pods get both below one root, which is the deepest folder
that holds them all and the working folder, so every relative path between them stays as it is.

A local run's package is only a record of its code. It is kept small, since every such run pays for it, and always fits.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gangflow.core import debug
from gangflow.core.location import is_installed
from gangflow.exception import GangflowError
from gangflow.runner.code import copies, git, listing
from gangflow.runner.code.credentials import is_credential
from gangflow.runner.code.listing import Exclusions, File, Listing, absolute, is_under
from gangflow.store import archives

SUFFIXES = (".py", ".R", ".RDS")
MAX_BYTES = 256 << 20
_MAX_LOCAL_BYTES = 16 << 20
_MAX_LOCAL_FILES = 2000
_MAX_LOCAL_FILE_BYTES = 1 << 20  # a larger one is most likely data, or a checkpoint


class Request(NamedTuple):
    """What a script or a flow needs in its pods."""

    file: Path | None  # the script, or the flow's file; it is always sent
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    durable: Sequence[str] = ()  # folders whose untracked files stay behind
    projects: Sequence[str] = ()  # the folders that a requirements file names
    imported: Sequence[str] = ()  # the paths of editable installs and of PYTHONPATH
    suffixes: Sequence[str] | None = None  # a flow's; outside a repository, only files with these endings are sent
    is_local: bool = False
    only_included: bool = False  # the image has the code


class Choice(NamedTuple):
    """A candidate for the code package: which folders to list, and how."""

    folders: tuple[Path, ...]
    follows_links: bool = True
    only_code: bool = False  # a flow's suffixes hold in a repository too


class Package(NamedTuple):
    """The files that were chosen, by their absolute paths on this machine."""

    root: str
    choice: Choice
    too_large: Choice | None  # the first choice, if it did not fit
    file: str | None
    code: dict[str, File]
    named: list[str]  # by --include
    included: dict[str, File]
    credentials: list[str]  # which stay behind
    idle_exclusions: list[str]  # which match nothing

    def name(self, path: str) -> str:
        """Return the path relative to the root."""
        return path[len(self.root) :].lstrip("/") or "."

    def sources(self) -> list[str]:
        """Return the folders of the code, and what --include names."""
        return [*map(str, self.choice.folders), *self.named]

    def place(self, path: str) -> str | None:
        """Return the name of that file or folder, if it is sent or holds a file that is."""
        sent = [*self.code, *self.included]
        for spelling in (path, os.path.realpath(path)):
            if is_under(spelling, [self.root]) and any(is_under(it, [spelling]) for it in sent):
                return self.name(spelling)
        return None

    def archive(self, with_git: bool = True) -> bytes:
        """Pack the code, with a stand-in `.git` at the top of each repository."""
        members: dict[str, archives.Member] = {}
        folders = {*self.choice.folders, Path.cwd()}
        if self.file:
            folders.add(Path(self.file).resolve().parent)
        for top in set(_repositories(folders if with_git else ())):
            if is_under(str(top), [self.root]):
                members |= {self.name(os.path.join(top, name)): text for name, text in git.marker(top).items()}
        for path, file in self.code.items():
            members[self.name(path)] = archives.Link(file.link) if file.link else Path(path)
        try:
            return archives.pack(members, comment=self.name(self.file) if self.file else "")
        except OSError as error:
            raise listing.unreadable(error) from None


def choose(request: Request) -> Package:
    """Return the files to send, with the credentials among them taken out."""
    here = str(Path.cwd())
    excluded = Exclusions(request.exclude)
    named = listing.included_paths(request.include, excluded)
    durable = [folder for folder in map(absolute, request.durable) if not is_under(here, [folder])]
    file = absolute(request.file) if request.file else None
    choices = list(dict.fromkeys(_choices(file, request)))
    choice, code = _first_that_fits(choices, Listing(excluded, named, durable), request)

    named = [_through_links(path, code) for path in named]
    included: dict[str, File] = {}
    for path in named:
        included |= {found.path: found for found in listing.everything(path, excluded)}
    code = {path: found for path, found in code.items() if path not in included}
    wanted = {_through_links(absolute(text), code) for text in request.include if not listing.is_pattern(text)}
    if file:
        target = _through_links(file, code)
        wanted.add(target)
        code[target] = File(target, os.path.getsize(target))
        included.pop(target, None)
    credentials = sorted(it.path for it in (*code.values(), *included.values()) if _stays_behind(it, wanted))
    for path in credentials:
        code.pop(path, None)
        included.pop(path, None)
    for path, found in list(code.items()):
        if not found.link and not _is_utf8(path):
            included[path] = code.pop(path)  # a zip archive cannot hold its name

    root = os.path.commonpath([here, *choice.folders, *named, *wanted, file or here])
    idle = [] if copies.around(Path(here)) else list(excluded.unused)  # a copy lacks what they named
    too_large = None if choice == choices[0] else choices[0]
    debug.log("code package: %d files, %d included and %d kept back", len(code), len(included), len(credentials))
    return Package(root, choice, too_large, file, code, named, included, credentials, idle)


def only_the_file(request: Request) -> Package:
    """Return the script alone, as the local copy where git cannot list its folder."""
    here = str(Path.cwd())
    file = absolute(request.file) if request.file else None
    code = {file: File(file, os.path.getsize(file))} if file else {}
    code = {path: found for path, found in code.items() if found.size <= _MAX_LOCAL_BYTES}
    return Package(os.path.commonpath([here, file or here]), Choice(()), None, file, code, [], {}, [], [])


def _choices(file: str | None, request: Request) -> Iterator[Choice]:
    """Yield the sets of folders to try, the widest first."""
    if request.only_included:
        yield Choice(_outermost(frozenset(map(Path, request.projects))))
        return
    here = Path.cwd()
    copy = copies.around(here)
    if copy:
        yield Choice((copy.top,), follows_links=False)
    is_in_environment = file and (is_installed(file) or listing.is_environment(str(Path(file).parent.parent)))
    own = [Path(file).parent] if file and not is_in_environment else []
    working = [] if file and is_shared(here) else [here]
    tops = _repositories([*working, *own])
    outer = [git.outermost(top) for top in set(tops)]
    imported = [Path(path) for path in request.imported if _is_own_folder(path, outer)]
    projects = list(map(Path, request.projects))
    wider: list[list[Path]] = [
        [*outer, *projects, *imported],  # a repository's listing lacks the imported folders that git ignores
        [*outer, *projects],
        [*tops, *projects],
        [*imported, *projects],
        imported,
        [],
    ]
    narrowing = [[*more, *working, *own] for more in wider]
    if file:
        narrowing.append([*own, *imported])
        narrowing.append(own)
    distinct = [_outermost(folders) for folders in dict.fromkeys(map(frozenset, narrowing))]
    if request.is_local:
        for folders in (each for each in (*distinct, ()) if not any(map(is_shared, each))):
            yield Choice(folders, follows_links=False)
            yield Choice(folders, follows_links=False, only_code=True)
        return
    filters = [False] if request.suffixes is None else [False, True]
    for only_code in filters:
        for folders in distinct:
            yield Choice(folders, follows_links=True, only_code=only_code)
            yield Choice(folders, follows_links=False, only_code=only_code)


def is_shared(folder: Path) -> bool:
    """Whether the folder holds much more than one project."""
    return git.holds_home(folder) or folder == Path(tempfile.gettempdir()).resolve()


def _repositories(folders: Iterable[Path]) -> list[Path]:
    """Return the top of each folder's repository, for those that have one."""
    return [top for top in map(git.repository_of, folders) if top]


def _is_own_folder(path: str, repositories: Sequence[Path]) -> bool:
    """Whether the folder lies in one of the repositories, and is not where an installer keeps its packages."""
    return os.path.isdir(path) and is_under(path, map(str, repositories)) and not is_installed(path)


def _outermost(folders: frozenset[Path]) -> tuple[Path, ...]:
    """Return the folders, without those that another's listing covers."""
    kept: list[Path] = []
    for folder in sorted(folders):
        if not any(_covers(other, folder) for other in kept):
            kept.append(folder)
    return tuple(kept)


def _covers(outer: Path, folder: Path) -> bool:
    """Whether the listing of `outer` has the folder.

    A listing lacks what git ignores, or with no repository what is hidden.
    """
    if not folder.is_relative_to(outer):
        return False
    if folder != folder.resolve():  # the listing decides about links
        return True
    top = git.repository_of(folder)
    if top and top.is_relative_to(outer) and top != outer:
        return False
    if top and listing.is_versioned(outer):
        return listing.is_versioned(folder)
    return not any(part.startswith(".") for part in folder.relative_to(outer).parts)


def _first_that_fits(choices: Sequence[Choice], project: Listing, request: Request) -> tuple[Choice, dict[str, File]]:
    """Return the first choice whose files fit the limit, and those files."""
    suffixes = request.suffixes
    max_bytes = _MAX_LOCAL_BYTES if request.is_local else MAX_BYTES
    endings = tuple(suffix.lower() for suffix in (*SUFFIXES, *(suffixes or ())))

    def is_wanted(file: File, choice: Choice) -> bool:
        if request.is_local:
            return file.size <= _MAX_LOCAL_FILE_BYTES and (not choice.only_code or file.path.lower().endswith(endings))
        takes_all = suffixes is None or (file.in_repository and not choice.only_code)
        return takes_all or file.path.lower().endswith(endings) or bool(file.link and os.path.isdir(file.path))

    def collect(choice: Choice, files: dict[str, File]) -> bool:
        """Add the choice's files to `files`, and return whether they fit. The listing stops at the limit."""
        size = 0
        only = endings if request.is_local and choice.only_code else ()
        for folder in choice.folders:
            for file in project.files(folder, choice.follows_links, endings=only):
                if is_wanted(file, choice) and file.path not in files:
                    files[file.path] = file
                    size += file.size
                if size > max_bytes or (request.is_local and len(files) > _MAX_LOCAL_FILES):
                    return False
        return True

    for choice in choices:
        files: dict[str, File] = {}
        if collect(choice, files):
            return choice, files
        debug.log("code package: %s is over the limit", choice)
    largest = max(files.values(), key=lambda file: file.size)
    raise GangflowError(
        f"The code under {choices[-1].folders[0]} is over {MAX_BYTES >> 20} MiB; a large file there is {largest.path}. "
        "Send data with --include PATH, which has no limit, or leave it behind with --exclude PATH."
    )


def _through_links(path: str, code: dict[str, File]) -> str:
    """Return where a named file must lie, for pods to find it at `path`.

    A link on the way that would lead out of the code is removed from `code`.
    """
    for place in reversed([path, *map(str, Path(path).parents)]):
        link = code[place].link if place in code else None
        if link and os.path.isabs(link):
            del code[place]
        elif link:
            target = os.path.normpath(os.path.join(os.path.dirname(place), link))
            return _through_links(target + path[len(place) :], code)
    return path


def _stays_behind(file: File, wanted: set[str]) -> bool:
    """Whether the file is a credential that the user has not asked for by name."""
    try:
        is_plain = not file.link and not file.path.endswith("/")
        return is_plain and file.path not in wanted and is_credential(file.path, file.size)
    except OSError as error:
        raise listing.unreadable(error) from None


def _is_utf8(path: str) -> bool:
    return path.isascii() or not any("\udc80" <= letter <= "\udcff" for letter in path)
