"""Chooses the files that travel to pods with a flow or a script."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gangflow.exception import GangflowError
from gangflow.store import archives

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

SUFFIXES = (".py", ".R", ".RDS")
MAX_BYTES = 256 << 20
Rules = list[tuple[Path, "GitIgnoreSpec"]]


def package(flow_file: Path, more_suffixes: Sequence[str]) -> bytes:
    root = flow_file.parent
    suffixes = tuple(suffix.lower() for suffix in (*SUFFIXES, *more_suffixes))
    files = {flow_file, *(path for path in _walk(root, _rules_above(root), ()) if path.name.lower().endswith(suffixes))}
    return _pack(root, {path.relative_to(root).as_posix(): path for path in files})


def package_folder(root: Path, script: Path | None, output: str | None, place: Callable[[Path], str]) -> bytes:
    """Every file, since nobody can tell which of them a script reads. What earlier runs brought back stays here."""
    left_out = Path(output).resolve() if output and Path(output).resolve() != root.resolve() else None
    files = [path for path in _walk(root, _rules_above(root), ()) if left_out not in path.resolve().parents]
    return _pack(root, {place(path): path for path in (*files, *filter(None, [script]))})


def _pack(root: Path, files: Mapping[str, Path]) -> bytes:
    sizes = {path: path.stat().st_size for path in files.values()}
    if sum(sizes.values()) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise GangflowError(
            f"The code under {root} is over {MAX_BYTES >> 20} MiB; its largest file is {largest}. "
            "Put such files in .gitignore, or move the code to a folder of its own."
        )
    try:
        return archives.pack(files)
    except OSError as error:
        raise GangflowError(f"The code cannot be packaged: {error}. Put that file in .gitignore.") from None


def _walk(folder: Path, rules: Rules, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Hidden files and `.env` files are left out, because that is where credentials are kept."""
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    if (is_environment and ancestors) or folder.resolve() in ancestors or not os.access(folder, os.R_OK | os.X_OK):
        return
    rules = rules + _rules_in(folder)
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name.lower().endswith(".env") or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.name not in ("__pycache__", "node_modules", "site-packages"):
            yield from _walk(path, rules, (*ancestors, folder.resolve()))


def _rules_in(folder: Path, name: str = ".gitignore") -> Rules:
    if not (folder / name).is_file():
        return []
    from pathspec import GitIgnoreSpec

    def is_pattern(line: str) -> bool:
        """Git passes over a line that it cannot read, such as the `build\\` of a Windows user."""
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):
            return False
        return True

    lines = (folder / name).read_text("utf-8-sig", errors="replace").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(filter(is_pattern, lines)))]


def _rules_above(root: Path) -> Rules:
    """Those of the repository, unless they ignore the flow's whole folder, as they may a scratch folder."""
    chain = [root, *root.parents]
    top = next((folder for folder in chain if (folder / ".git").exists()), root)
    above = [rule for folder in reversed(chain[1 : chain.index(top) + 1]) for rule in _rules_in(folder)]
    rules = _rules_in(top, ".git/info/exclude") + above
    return [] if root != top and _is_ignored(root, rules) else rules


def _is_ignored(path: Path, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * path.is_dir()).include
        if verdict is not None:
            return verdict
    return False
