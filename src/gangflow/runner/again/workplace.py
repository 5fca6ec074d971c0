"""Chooses the folder in which a run is started again, and says where the run's paths lead from there.

It is either the user's own folder with the files as they are now, or a new copy of the stored code.
"""

import glob
import itertools
import os
import re
import shutil
import socket
from collections.abc import Sequence
from pathlib import Path

from gangflow.core.records import LaunchRecord
from gangflow.exception import GangflowError
from gangflow.runner.again import unpacking
from gangflow.runner.code import copies
from gangflow.runner.code.copies import Copy
from gangflow.runner.code.listing import absolute, is_under
from gangflow.store import code_versions
from gangflow.store.runs import RunRecords

_MAX_NAMED = 8


class Workplace:
    """The folder that a run is started again in. `enter_own` or `enter_copy` makes it the working folder."""

    def __init__(self, records: RunRecords, launch: LaunchRecord) -> None:
        self._records = records
        self._launch = launch
        self._code = launch["code"]
        self._typed_in = Path.cwd()
        self._is_same_host = launch["host"] == socket.gethostname()
        self._version = code_versions.current(records)
        self.copy: Copy | None = None  # if it has made one
        self.notices: list[str] = []
        self.moves: dict[str, str] = {}  # by a path on the run's machine, where it is now; the longest counts
        options = launch["options"]
        source = self._version["source"] if self._version else None
        added = source["include"][len(listed(options.get("include"))) :] if source else []  # by updates
        self.include = [*listed(options.get("include")), *added]
        self.durable = [*listed(options.get("output")), *listed(options.get("checkpoint_dir"))]

    @property
    def file(self) -> str | None:
        """The script or the flow's file, on the run's machine."""
        code = self._code
        if code:
            return os.path.join(code["root"], code["file"]) if code["file"] else None
        first = self._launch["command"][0]
        return self.as_it_was(first) if first.lower().endswith(".py") else None

    def own_folder(self) -> str | None:
        """Return the folder that the run worked in, if this process is in or below it, and its script is there."""
        folders = [self._launch["folder"], *([self._version["source"]["folder"]] if self._version else [])]
        for folder in sorted(folders, key=len, reverse=True):
            if self._typed_in.is_relative_to(folder) and self._has_program(folder):
                return folder
        return None

    def enter_own(self) -> None:
        """Work with the user's files as they are now."""
        os.chdir(self.own_folder() or ".")
        if not self._code or not self._is_wide(self._code["root"]):
            self.moves[self._launch["folder"]] = os.getcwd()
        if self.file:
            self.moves[self.file] = os.path.abspath(os.path.relpath(self.file, self._launch["folder"]))
            if not os.path.isfile(self.moves[self.file]):
                name = os.path.relpath(self.moves[self.file])
                raise GangflowError(f"There is no {name} in {Path.cwd()}. Leave out --here, to run the stored code.")
        _import_from(copies.around(Path.cwd()))

    def enter_copy(self, given: Sequence[str], arguments: Sequence[str]) -> None:
        """Unpack the stored code, and work there.

        `given` are paths of the user's to link into it. Of those that `arguments` name, files are copied in.
        """
        code = unpacking.last_code(self._records, self._launch)
        if not code:
            raise GangflowError(f"Run {self._records} has stored no code. Go to a folder that has it, and give --here.")
        links = {self._place_of(path): absolute(path) for path in given}
        for source in links.values():
            if not os.path.exists(source):
                raise GangflowError(f"--include {source}: there is no such file or folder.")
        inputs = [*self.include, *listed(self._launch["options"].get("requirements"))]
        relative = [self.as_it_was(path) for path in (*inputs, *self.durable) if not path.startswith(("/", "~"))]
        beside = [] if code["is_sent"] else [os.path.dirname(path) for path in (*relative, *links)]
        self.copy = unpacking.unpack(self._records, self._launch, code, beside)
        root = self.copy.marker["root"]
        known = [self.as_it_was(_fixed_part(path)) for path in inputs] + listed(self.file)
        known += [path for path in map(self.as_it_was, self.durable) if is_under(path, [self._launch["folder"]])]
        if not code["is_sent"] and not self._is_wide(code["root"]):  # in pods, links make the old paths hold
            known.append(code["root"])
        self.moves = {path: self._in_copy(path) for path in known if is_under(path, [root])}
        for path, source in links.items():
            if not is_under(path, [root]):
                raise GangflowError(f"--include {source} lies outside the files of run {self._records}.")
            unpacking.link(Path(source), Path(self._in_copy(path)))
        for path in inputs:
            self._supply(path, is_stored=code["is_sent"])
        self.include += [os.path.relpath(path, self._launch["folder"]) for path in links]
        os.chdir(self._in_copy(self._launch["folder"]))
        self._copy_named_files(arguments)
        _import_from(self.copy)
        self._describe(is_whole=code["is_sent"])

    def discard(self) -> None:
        """Remove the copy, in which nothing has run."""
        os.chdir(self._typed_in)
        if self.copy:
            shutil.rmtree(self.copy.top, ignore_errors=True)

    def as_it_was(self, path: str) -> str:
        """Return one of the run's paths as an absolute one on its machine."""
        if path == "~" or path.startswith("~/"):
            path = self._launch.get("home", os.path.expanduser("~")) + path[1:]
        return os.path.normpath(os.path.join(self._launch["folder"], path))

    def moved(self, word: str) -> str:
        """Return a word with the run's absolute paths in it, as a whole or after `=` or `:`, as they are now."""
        if not self.moves:
            return word
        known = "|".join(map(re.escape, sorted(self.moves, key=len, reverse=True)))
        return re.sub(rf"(?<![^=:,\s])(?:{known})(?![^/:,\s])", lambda found: self.moves[found[0]], word)

    def moved_path(self, path: str) -> str:
        """Return an option's path as it is now."""
        whole = self.as_it_was(path) if path.startswith("~") else path
        moved = self.moved(whole)
        return path if moved == whole else moved

    def shown(self) -> str:
        """Return the working folder as it is named from where the user is."""
        here = Path.cwd()
        return str(here.relative_to(self._typed_in) if here.is_relative_to(self._typed_in) else here)

    def _has_program(self, folder: str) -> bool:
        if not self.file:
            return self._is_same_host and os.path.isdir(folder)
        return os.path.isfile(os.path.join(folder, os.path.relpath(self.file, self._launch["folder"])))

    def _is_wide(self, folder: str) -> bool:
        """Whether the folder holds much more than the project, so that a path below it may be anything."""
        return is_under(self._launch.get("home", "/"), [folder]) or folder == "/tmp"

    def _in_copy(self, path: str) -> str:
        assert self.copy
        return os.path.normpath(self.copy.top / os.path.relpath(path, self.copy.marker["root"]))

    def _place_of(self, path: str) -> str:
        """Return which of the run's paths a path of the user's stands for."""
        whole = absolute(path)
        is_runs_own = self._is_same_host and self._code and is_under(whole, [self._code["root"]])
        if is_runs_own and (os.path.isabs(path) or self.own_folder()):
            return whole
        name = os.path.relpath(whole)
        return self.as_it_was(os.path.basename(whole) if os.path.isabs(path) and name.startswith("..") else name)

    def _supply(self, path: str, is_stored: bool) -> None:
        """Link in what an option names and the copy lacks, from the run's own folder or else from the user's."""
        assert self.copy
        whole = self.as_it_was(path)
        if not is_under(whole, [self.copy.marker["root"]]):
            return
        place = self._in_copy(whole)
        if is_stored and _matches(place):
            return
        folders = [*([self._launch["folder"]] if self._is_same_host else []), str(self._typed_in)]
        for folder in folders:
            sources = _matches(os.path.join(folder, os.path.relpath(whole, self._launch["folder"])))
            for source in sources:
                original = self.as_it_was(os.path.relpath(source, folder))
                unpacking.link(Path(source), Path(self._in_copy(original)))
            if sources:
                return
        if not _matches(place):
            raise GangflowError(
                f"Run {self._records} read {path} in place, and has not stored it. "
                "Put it at that path from this folder, and try again."
            )

    def _copy_named_files(self, arguments: Sequence[str]) -> None:
        """Copy in the user's files that added arguments name. With a link, the run could write to them."""
        assert self.copy
        for name in (word.rpartition("=")[2] for word in arguments):
            place = os.path.abspath(name)
            source = os.path.join(self._typed_in, name)
            if is_under(place, [str(self.copy.top)]) and os.path.isfile(source) and not os.path.lexists(place):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                shutil.copy(source, place)
                self.include.append(name)

    def _describe(self, is_whole: bool) -> None:
        assert self._code
        updates = self._version["number"] if self._version else 0
        which = f", as update {updates} left it," if updates else ""
        self.notices.append(f"The stored code of run {self._records}{which} runs in {self.shown()}.")
        if is_whole:
            return
        root = self._code["root"]
        fix = "If the run reads one, add --include PATH."
        if not self._is_same_host or not os.path.isdir(root) or self._is_wide(root):
            self.notices.append(f"A local run stores no ignored file, and none over 1 MiB. {fix}")
            return
        durable = list(map(self.as_it_was, self.durable))
        paths = (it for it in unpacking.left_out(Path(root), Path(self._in_copy(root))) if str(it) not in durable)
        names = [os.path.relpath(path, self._launch["folder"]) for path in itertools.islice(paths, _MAX_NAMED + 1)]
        if names:
            more = " and more" if len(names) > _MAX_NAMED else ""
            self.notices.append(
                f"It lacks these of {self._launch['folder']}: {', '.join(names[:_MAX_NAMED])}{more}. {fix}"
            )


def listed(given: str | Sequence[str] | None) -> list[str]:
    """Return an option that takes one path or several as a list."""
    return [given] if isinstance(given, str) else list(given or ())


def _fixed_part(path: str) -> str:
    """Return a path, or the folder below which all of a pattern's matches lie."""
    before, *rest = re.split(r"[*?[]", path, maxsplit=1)
    return (os.path.dirname(before) or ".") if rest else path


def _matches(path: str) -> list[str]:
    return [path] if os.path.exists(path) else glob.glob(path, recursive=True)


def _import_from(copy: Copy | None) -> None:
    """Put a copy's packages before those of an editable install, which are the user's present ones."""
    folders = [os.path.normpath(copy.top / name) for name in copy.marker["imported"]] if copy else []
    if folders:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
