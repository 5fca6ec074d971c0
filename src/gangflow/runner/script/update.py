"""Sends a script's edited files to its run, as the next version of its code. The gang's leader does the rest.

All is checked before the version is recorded, so an update that is refused changes nothing.
"""

import io
import os
import re
import socket
import time
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gangflow.core.records import CodeVersion, Ref, Source
from gangflow.exception import GangflowError
from gangflow.gang.agent import workspace
from gangflow.gang.durable import reading
from gangflow.runner import api, holds, sending
from gangflow.runner.code import upload
from gangflow.runner.code.code_package import Package, choose
from gangflow.runner.code.listing import absolute, is_under, with_parents
from gangflow.runner.envs import from_requirements, with_projects
from gangflow.runner.script.source import digest_of, request_of
from gangflow.store import code_versions, included
from gangflow.store.blobs import Blobs
from gangflow.store.commands import command, on_run
from gangflow.store.cuts import Cuts
from gangflow.store.runs import RunRecords

_MAX_NAMED = 5
_LOOK_SECONDS = 0.25
_PATIENCE_SECONDS = 120.0
_LISTS_PACKAGES = re.compile(r"requirements.*\.txt|pyproject\.toml|uv\.lock|environment\.ya?ml")


class Changes(NamedTuple):
    """How the files differ from those that the gang has, by their absolute paths here."""

    changed: list[str]
    added: list[str]
    deleted: list[str]

    def paths(self) -> list[str]:
        return [*self.changed, *self.added, *self.deleted]

    def without(self, paths: set[str]) -> "Changes":
        return Changes(*([path for path in each if path not in paths] for each in self))

    def describe(self) -> str:
        return "; ".join(f"{verb} {_some_of(paths)}" for verb, paths in self._asdict().items() if paths)


class Update:
    """One update of a run. Making one checks that the run can take it, and enters the folder that it was started in."""

    def __init__(self, records: RunRecords, include: Sequence[str], exclude: Sequence[str]) -> None:
        """`include` and `exclude` add to the run's own."""
        self._records = records
        self._blobs = Blobs(records.store)
        self._last = _last_version(records)
        self._start = code_versions.last_start(records)
        source = self._last["source"]
        self._source: Source = {
            **source,
            "include": [*source["include"], *map(absolute, include)],
            "exclude": [*source["exclude"], *(it if _is_any_name(it) else absolute(it) for it in exclude)],
        }
        self._is_local = source["root"] is None
        self._enter_folder()
        self._check_packages()

    def send(self, user: str, is_forced: bool, listener: api.Listener) -> CodeVersion:
        """Store the files, and record them as the next version. `is_forced` waives the checks of their content."""
        old = self._old_digests()
        written = self._written_by_script()
        package = self._choose(old, written)
        archive = package.archive()
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            changes = changes_between(old, workspace.digests(opened), package)
            own = {path for path in changes.paths() if path in written or is_under(path, self._durable_subfolders())}
            changes = changes.without(own)
            for path in [] if is_forced else changes.changed + changes.added:
                if not package.code[path].link:
                    _check_syntax(path, opened.read(package.name(path)))
        for text in [] if self._is_local else self._cautions(package, changes, own):
            listener.emit({"kind": "notice", "text": text})
        with listener.progress("Sending the included files", sending.total_size(package.included.values())) as advance:
            index = upload.store_included(self._records, package, advance)
        has_new_included = self._check_included(package, index, is_forced)
        described = "; ".join(filter(None, [changes.describe(), "changed included files" * has_new_included]))
        if not described and not is_forced:
            raise GangflowError(
                f"No file of run {self._records} has changed in {Path.cwd()}, so it goes on as it is. Save your edits, "
                "name an ignored file with --include, or restart it anyway with --force."
            )
        if self._is_local:
            for path in changes.paths():
                workspace.remove_bytecode(path)
        version: CodeVersion = {
            "number": self._last["number"] + 1,
            "user": user,
            "source": self._source,
            "code": self._blobs.write([archive]),
            "included": index,
            "changes": described or "no file has changed",
        }
        if self._records.code_versions[version["number"]].claim(version) != version:
            raise GangflowError(f"Run {self._records} has just had another update. Give this one again.")
        return version

    def _enter_folder(self) -> None:
        """Go up to the folder that the run was started in. From any other, the files would be another project's."""
        folder = self._source["folder"]
        host = self._source["host"]
        is_same_host = host == socket.gethostname()
        if not Path.cwd().is_relative_to(folder) or (self._is_local and not is_same_host):
            where = folder if is_same_host else f"{folder} on {host}"
            update = command(self._records.store, "update", self._records, folder=folder)
            raise GangflowError(f"Run {self._records} was started in {where}. Edit its files there, then: {update}")
        os.chdir(folder)
        file = self._source["file"]
        if file and not os.path.isfile(file):
            raise GangflowError(f"{file} is gone, and an update keeps the command. Put it back, or {self._restart()}")

    def _check_packages(self) -> None:
        file = self._source["requirements"]
        if (
            file
            and digest_of(with_projects(from_requirements(Path(file)))[0], self._records) != self._source["packages"]
        ):
            raise GangflowError(
                f"The packages of {file} have changed, and an update sends only files. Undo that, or {self._restart()}"
            )

    def _restart(self) -> str:
        stop = on_run(self._records, "stop")
        return f"run {stop}, and go on from its checkpoints with {on_run(self._records, 'resume')}."

    def _old_digests(self) -> dict[str, str]:
        """Return the files of the gang's code package. A local run may have failed to store one."""
        code = self._last["code"]
        if self._start and self._start.get("version") == self._last["number"]:
            code = self._start.get("code", code)  # a launcher that has taken over may have packed another
        return digests_of(b"".join(self._blobs.read(code))) if code else {}

    def _durable_subfolders(self) -> list[str]:
        return [folder for folder in map(absolute, self._source["durable"]) if not is_under(os.getcwd(), [folder])]

    def _written_by_script(self) -> set[str]:
        """Return what pods have written among the code, if a durable folder holds that. It has come back to here."""
        if self._is_local or len(self._durable_subfolders()) == len(self._source["durable"]):
            return set()
        states = reading.retrying(Cuts(self._records).all)
        names = {name for state in states for name, entry in state.entries.items() if entry["kind"] != "folder"}
        return set(map(os.path.abspath, names))

    def _choose(self, old: dict[str, str], written: set[str]) -> Package:
        """Choose the files by the run's rules, without those that the script has made."""
        root = self._source["root"]
        sent = {parent for path in _by_path(old, root or "/") for parent in with_parents(path)}
        made = {min(set(with_parents(path)) - sent, key=len) for path in written - sent}
        request = request_of(self._source)
        package = choose(request._replace(durable=[*request.durable, *made]))
        if root and package.root != root:
            raise GangflowError(
                f"The pods have the files below {root}, and these lie below {package.root}. "
                f"An update cannot move them, so {self._restart()}"
            )
        return package

    def _check_included(self, package: Package, index: Ref | None, is_forced: bool) -> bool:
        """Return whether the files of `--include` have changed, and raise if one of those does not compile."""
        before = {part.key for part in included.parts(self._blobs, self._last["included"])}
        parts = included.parts(self._blobs, index)
        for piece in (piece for part in parts if part.key not in before for piece in part.pieces):
            if piece.name.lower().endswith(".py") and not is_forced:
                path = Path(package.root, piece.name)
                _check_syntax(str(path), path.read_bytes())
        return before != {part.key for part in parts}

    def _cautions(self, package: Package, changes: Changes, own: set[str]) -> list[str]:
        texts = list(sending.cautions(package._replace(idle_exclusions=[])))
        if own:
            texts.append(f"These lie in a durable folder, so the run keeps its own: {_some_of(sorted(own))}.")
        lists = [path for path in changes.paths() if _LISTS_PACKAGES.fullmatch(os.path.basename(path))]
        if lists:
            texts.append(f"An update installs no packages, whatever {_some_of(lists)} may say.")
        return texts


def digests_of(archive: bytes) -> dict[str, str]:
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return workspace.digests(opened)


def changes_between(old: dict[str, str], new: dict[str, str], package: Package) -> Changes:
    """Compare the digests of two archives, of which the new one is the package's."""
    before = _by_path(old, package.root)
    now = _by_path(new, package.root)
    return Changes(
        changed=sorted(path for path in now.keys() & before.keys() if now[path] != before[path]),
        added=sorted(now.keys() - before.keys()),
        deleted=sorted(before.keys() - now.keys() - package.included.keys()),
    )


def until_taken(records: RunRecords, number: int) -> int | None:
    """Return the attempt that has begun with an update, or None if the gang cannot begin one soon."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        state = api.state_of(records)
        start = code_versions.last_start(records)
        if start and start.get("version", 0) >= number:
            return start["attempt"]
        if state.has_ended or state is api.State.LOST:
            raise GangflowError(f"Update {number} has come too late. {_not_live(records, state)}")
        if state is api.State.WAITING and not holds.with_no_later_attempt(records):
            return None
        time.sleep(_LOOK_SECONDS)
    return None


def _last_version(records: RunRecords) -> CodeVersion:
    """Return the newest version of the run's code, or raise if the run cannot take another."""
    kind = records.run()["kind"]
    if kind != "script":
        instead = f" {on_run(records, 'resume')} runs its present code." if kind == "flow" else ""
        raise GangflowError(f"Only a script's run takes an update, and {records} is a {kind}'s.{instead}")
    if "sweep" in records.run():
        raise GangflowError(
            f"Run {records} is part of the sweep {records.run()['sweep']}, whose combinations all run the same code. "
            "Stop that, and give its command again with --resume."
        )
    state = api.state_of(records)
    if state.has_ended or state is api.State.LOST:
        raise GangflowError(_not_live(records, state))
    version = code_versions.current(records)
    if not version:
        raise GangflowError(f"Run {records} was started by an older gangflow. Stop it, and resume it with this one.")
    return version


def _not_live(records: RunRecords, state: api.State) -> str:
    how = f"has ended ({state})" if state.has_ended else "has lost its launcher"
    return f"Run {records} {how}. Go on from it with {on_run(records, 'resume')}."


def _is_any_name(exclusion: str) -> bool:
    """Whether it is a pattern that holds at any depth, and so does not depend on the working folder."""
    return not exclusion or ("/" not in exclusion.rstrip("/") and any(sign in exclusion for sign in "*?["))


def _by_path(digests: dict[str, str], root: str) -> dict[str, str]:
    """Key an archive's files by their paths here. The stand-in for `.git` is left out, as a commit is no edit."""
    return {os.path.join(root, name): digest for name, digest in digests.items() if ".git" not in name.split("/")}


def _check_syntax(path: str, source: bytes) -> None:
    if not path.lower().endswith(".py"):
        return
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        problem = f", line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else f": {error}"
        raise GangflowError(
            f"{sending.shown(path)}{problem}. The run goes on as it is. Mend that, or send it anyway with --force."
        ) from None


def _some_of(paths: Sequence[str]) -> str:
    named = ", ".join(map(sending.shown, paths[:_MAX_NAMED]))
    return f"{named} and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else named
