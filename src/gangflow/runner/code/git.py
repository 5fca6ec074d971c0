"""Asks git which files of a folder belong to the user's project.

git decides because it alone knows what is tracked, and all the places where a file can be ignored.
"""

import contextlib
import contextvars
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from gangflow.core import debug
from gangflow.core.records import Commit
from gangflow.exception import GangflowError
from gangflow.runner.code import copies

# A git hook that starts a run has these set, and they would apply to every folder that we ask about.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_PATIENCE_SECONDS = 3.0
_timeout: contextvars.ContextVar[float | None] = contextvars.ContextVar("timeout", default=None)


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """Raise GangflowError where git takes long, as in a huge folder. This is for work that a run can do without."""
    token = _timeout.set(_PATIENCE_SECONDS)
    try:
        yield
    finally:
        _timeout.reset(token)


def commit_of(folders: Sequence[Path]) -> Commit | None:
    """Return the state of the repository that holds the first of the folders that is in one. It never raises."""
    with impatient(), debug.ignoring(GangflowError, OSError):
        copy = copies.around(folders[0])
        if copy:
            return copy.commit()
        top = next(filter(None, map(repository_of, folders)), None)
        return _commit(top) if top else None
    return None


def _commit(repository: Path) -> Commit:
    try:
        arguments = ("--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-unormal")
        lines = _output(_git(repository, *arguments), repository).decode(errors="replace").splitlines()
    except GangflowError:
        head = _output(_git(repository, "rev-parse", "HEAD"), repository)
        return {"sha": head.decode().strip(), "branch": None, "is_dirty": None}
    about = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
    return {
        "sha": None if about["branch.oid"] == "(initial)" else about["branch.oid"],
        "branch": None if about["branch.head"] == "(detached)" else about["branch.head"],
        "is_dirty": any(not line.startswith("# ") for line in lines),
    }


def repository_of(folder: Path) -> Path | None:
    """Return the top of the repository that holds the folder. One that holds the home folder does not count."""
    for candidate in (folder, *folder.parents):
        if holds_home(candidate):
            return None
        if is_repository(candidate):
            return candidate
        if copies.is_top(candidate):
            return None
    return None


def outermost(repository: Path) -> Path:
    """Return the repository of which this one is a submodule, at any depth, or else this one."""
    printed = _git(repository, "rev-parse", "--show-superproject-working-tree").stdout.removesuffix(b"\n")
    if not printed:
        return repository
    above = Path(os.fsdecode(printed))
    return repository if holds_home(above) else outermost(above)


def is_repository(folder: Path) -> bool:
    """Whether it is the top of a repository, a worktree or a submodule."""
    try:
        status = os.lstat(folder / ".git")
    except OSError:
        return False
    return _is_top(folder, status.st_ino, status.st_ctime_ns)


@functools.lru_cache(maxsize=64)
def _is_top(folder: Path, *version: int) -> bool:
    """Ask git, once for each `version` of the folder's `.git`. A run's start would otherwise ask five times."""
    done = _git(folder, "rev-parse", "--show-cdup")
    if b"not a git repository" in done.stderr or b"invalid gitfile" in done.stderr:
        return False
    return not _output(done, folder).strip()


def holds_home(folder: Path) -> bool:
    return Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder)


def tracked(folder: Path) -> list[str]:
    """Return the names in the index, relative to the folder. A submodule is one name."""
    return _names(folder, "ls-files", "-z", "--cached")


def untracked(folder: Path, patterns: Sequence[str]) -> list[str]:
    """Return the other names that neither git nor `patterns` ignore. A nested repository is one name."""
    return _names(folder, *_others(patterns))


def unversioned(folder: Path, patterns: Sequence[str]) -> list[str]:
    """Return the names that `untracked` would give if the folder were a new repository."""
    with tempfile.TemporaryDirectory() as empty:
        os.mkdir(f"{empty}/objects")
        os.mkdir(f"{empty}/refs")
        Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
        return _names(folder, f"--git-dir={empty}", "--work-tree=.", *_others(patterns))


def is_ignored(folder: Path) -> bool:
    """Whether its repository ignores the whole folder, and tracks nothing in it."""
    return _git(folder.parent, "check-ignore", "--quiet", f"./{folder.name}").returncode == 0 and not tracked(folder)


def marker(repository: Path) -> dict[str, bytes]:
    """Return the files of a `.git` that knows only its commit, for code that looks for the repository's top."""
    head = _git(repository, "rev-parse", "--verify", "--quiet", "HEAD").stdout or b"ref: refs/heads/main\n"
    return {".git/HEAD": head, ".git/objects/": b"", ".git/refs/": b""}


def is_installed() -> bool:
    return bool(shutil.which("git"))


def missing(path: Path) -> GangflowError:
    """Return the error for a folder that needs git, where that is not installed."""
    return GangflowError(f"git decides which files of {path} go to the pods, and is not on PATH. Install git.")


def _others(patterns: Sequence[str]) -> list[str]:
    return ["ls-files", "-z", "--others", "--exclude-standard", *(f"--exclude={pattern}" for pattern in patterns)]


def _names(folder: Path, *arguments: str) -> list[str]:
    listed = _output(_git(folder, *arguments), folder)
    return [os.fsdecode(name).rstrip("/") for name in listed.split(b"\0") if name]


def _git(folder: Path, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
    if not is_installed():
        raise missing(folder)
    debug.log("git %s, in %s", " ".join(arguments), folder)
    variables = {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}
    try:
        return subprocess.run(
            ["git", "-C", folder, "-c", "core.fsmonitor=", *arguments],
            env={**variables, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            timeout=_timeout.get(),
        )
    except subprocess.TimeoutExpired as error:
        raise GangflowError(f"git has not answered within {error.timeout:g} s in {folder}.") from None


def _output(done: "subprocess.CompletedProcess[bytes]", folder: Path) -> bytes:
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise GangflowError(f"git decides which files of {folder} go to the pods, and it says:\n{said}")
    return done.stdout
