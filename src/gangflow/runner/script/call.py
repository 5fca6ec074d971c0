"""A run of `gangflow.call`. It is a script's run, whose command only describes the call."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from gangflow.core import redaction
from gangflow.core.debug import ignoring
from gangflow.core.gang import Layout, StoreAddress
from gangflow.core.records import CallSpec, Ref
from gangflow.core.script import CallRequest, Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.runner.api import Listener
from gangflow.runner.code import editables
from gangflow.runner.code.code_package import SUFFIXES, Request, is_shared
from gangflow.runner.code.listing import included_paths, with_parents
from gangflow.runner.script.plan import ScriptPlan
from gangflow.runner.script.run import ScriptRun
from gangflow.store import archives, included
from gangflow.store.blobs import CHUNK, Blobs

if TYPE_CHECKING:
    from gangflow.runner.sending import Sending

_NOTEBOOKS = "*.ipynb"  # no rank needs one, and its cells and outputs may hold a secret
_OFFICIAL_IMAGE = r"(?:(?:docker\.io/)?(?:library/)?)python:(\d+\.\d+)(?:[.@-].*)?"


class CallPlan(ScriptPlan):
    """The gang of a call, and the files that it is sent."""

    def __init__(self, script: Script, settings: Settings, call: CallRequest) -> None:
        self._call = call
        super().__init__(script, settings)
        self.own_exclusions = [] if any(path.endswith(".ipynb") for path in self.include) else [_NOTEBOOKS]
        if self.file and _holds_secret(self.file, script):
            self.own_exclusions.append(str(self.file))
            self.file = None
        if (
            script.kubernetes is not None
            and is_shared(Path.cwd())
            and (not self.file or self.file.parent == Path.cwd())
        ):
            self.own_exclusions += self._unrelated()
        self.exclude += self.own_exclusions
        self._check_images()

    def request(self) -> Request:
        """From a home folder, where Jupyter starts, only code is sent."""
        return super().request()._replace(suffixes=() if is_shared(Path.cwd()) else None)

    def editables(self) -> editables.Editables:
        """Add what the caller has put on `sys.path`."""
        sent_anyway = {os.getcwd(), str(self.file and self.file.parent)}
        paths = map(os.path.abspath, self._call["first_paths"] + self._call["last_paths"])
        added = [path for path in paths if path not in sent_anyway]
        return super().editables().over(editables.NONE._replace(folders=added))

    def _unrelated(self) -> list[str]:
        """Return what a home folder holds beside the code that the function may import, such as other projects."""
        here = os.getcwd()
        wanted = {*self.editables().paths(), *self.project_folders, *included_paths(self.include)} - {here}
        for name in os.listdir(here):
            if name in self._call["modules"] or os.path.exists(os.path.join(name, "__init__.py")):
                wanted.add(os.path.join(here, name))
        on_the_way = {here} | {folder for path in wanted for folder in with_parents(path)}
        data = tuple(suffix.lower() for suffix in SUFFIXES if suffix != ".py")
        found = []
        for folder in (it for it in on_the_way if here in with_parents(it) and wanted.isdisjoint(with_parents(it))):
            with ignoring(OSError), os.scandir(folder) as entries:
                found += [it.path for it in entries if it.is_dir() or it.name.lower().endswith(data)]
        return sorted(set(found) - on_the_way)

    def _program(self) -> tuple[list[str], bool, Path | None]:
        file = self._call["file"]
        return [self._call["function"]], True, Path(file) if file else None

    def _command_in_pods(self, layout: Layout | None) -> list[str]:
        return self._command

    def _check_images(self) -> None:
        """Refuse an image whose name gives another Python, before any wait for pods. Each rank checks its own too."""
        wanted = self._call["python"]
        for pod in (role.pod for role in self.roles if role.pod):
            named = re.fullmatch(_OFFICIAL_IMAGE, pod.image or "")
            if wanted and named and named[1] != wanted and pod.executable in ("python", "python3"):
                raise GangflowError(
                    f"The function is pickled by Python {wanted}, and the image {pod.image} has Python {named[1]}. "
                    f"Use python:{wanted}, or import the function from a module, which runs on either."
                )


class CallRun(ScriptRun):
    """One call, as a `Workload`."""

    plan: CallPlan

    def __init__(self, script: Script, settings: Settings, address: StoreAddress, call: CallRequest) -> None:
        self._call = call
        words = [f"{name}={text}" for name, text in call["arguments"].items()]
        if script.name is None:
            script = script._replace(name=call["function"][:60] if call["function"].strip("_") else "call")
        super().__init__(script._replace(command=[call["function"], *words]), settings, address)

    def sending(self) -> "Sending":
        sending = super().sending()
        idle = [text for text in sending.package.idle_exclusions if text not in self.plan.own_exclusions]
        sending.package = sending.package._replace(idle_exclusions=idle)
        return sending

    def store(self, listener: Listener) -> None:
        """Store the call too, and name it in the task and in the run's record."""
        super().store(listener)
        blobs = Blobs(self.records.store)
        path = self._call["pickle"]
        with listener.progress("Sending the function and its arguments", os.path.getsize(path)) as advance:
            pickle = blobs.write(_read(path, advance))
        call: CallSpec = {
            "pickle": pickle,
            "cloudpickle": _store_cloudpickle(blobs),
            "python": self._call["python"],
            "secrets": list(self.script.secrets),
            "first_paths": self._call["first_paths"],
            "last_paths": self._call["last_paths"],
        }
        included.keep(self.records, [call["pickle"], call["cloudpickle"]])  # a run that is taken over has its record
        self.run["call"] = call
        self.gang.assignment["work"] = {**self.gang.assignment["work"], "call": call}

    def _plan(self) -> CallPlan:
        return CallPlan(self.script, self.settings, self._call)


def _read(path: str, advance: Callable[[int], None]) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for part in iter(lambda: file.read(CHUNK), b""):
            yield part
            advance(len(part))


def _store_cloudpickle(blobs: Blobs) -> Ref:
    """Store this Python's copy. It is pure Python, and only the same version is sure to load its pickles."""
    folder = Path(cloudpickle.__file__).parent
    return blobs.write([archives.pack({f"cloudpickle/{file.name}": file for file in folder.glob("*.py")})])


def _holds_secret(file: Path, script: Script) -> bool:
    content = file.read_bytes()
    return redaction.from_environment(script.secrets).redact(content) != content
