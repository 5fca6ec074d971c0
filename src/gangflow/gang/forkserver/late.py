"""Makes, in a standby, the slow import that the running attempt has made late. Only `late_notes.MODULE` is known safe.

- It is made only if the attempt made it in the state that the standby has: with no change to a variable that it reads,
  to the working folder or to PyTorch's settings, and with no folder on `sys.path` that hides one of its modules.
- Its modules stay hidden (`hidden.py`) until the program imports them, and so does what it changes around them
  and what it registers (`registries.py`).
- That state is checked again then. PyTorch cannot load a module twice, so if the next attempt has taken another course
  than the last, it ends there and is started again with nothing loaded late.
"""

import ast
import atexit
import contextlib
import functools
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gangflow.core import main_file
from gangflow.core.debug import ignoring
from gangflow.gang.forkserver import late_notes
from gangflow.gang.forkserver.ending import flush
from gangflow.gang.forkserver.hidden import HiddenModules
from gangflow.gang.forkserver.late_notes import BARRED, LOADED, MODULE, NOTES, PACED, STALE
from gangflow.gang.forkserver.leading_imports import Import
from gangflow.gang.forkserver.libraries import Libraries
from gangflow.gang.forkserver.pacing import paced

_READ_BY_NATIVE_CODE = ("TRITON_", "LLVM_")

Hook = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]


class LateImport:
    """The late import of one standby, whose agent keeps the notes in `folder`."""

    def __init__(self, libraries: Libraries, folder: str) -> None:
        self._libraries = libraries
        self._folder = Path(folder)
        self._pid = os.getpid()
        self._hidden: HiddenModules | None = None
        self._variables = dict(os.environ)
        self._path = list(sys.path)
        self._read: set[str] = set()  # the variables that the import has looked up
        self._settings: list[object] = []
        self._temporary: str | None = None  # the temporary folder that it has found

    def is_due(self) -> bool:
        """Whether the running attempt has made the import, and this process may."""
        if self._hidden is not None or "torch" not in sys.modules or MODULE in sys.modules:
            return False
        with ignoring(OSError):
            return (self._folder / NOTES).stat().st_size > 0 and not (self._folder / BARRED).exists()
        return False

    def make(self) -> bool:
        """Make the import, and hide it. If that returns False, this process cannot serve as a standby any more."""
        (self._folder / LOADED).unlink(missing_ok=True)
        with ignoring(Exception), main_file.without_collecting(), paced(str(self._folder / PACED)):
            notes = ast.literal_eval((self._folder / NOTES).read_text("ascii"))
            if self._load() and self._suits(*notes):
                return True
        (self._folder / BARRED).touch()
        return False

    def suits_now(self, folders: Iterable[str] = ()) -> bool:
        """Whether the import, if it has been made, would go the same way here and now, with these on `sys.path`."""
        if self._hidden is None:
            return True
        changed = late_notes.changed_since(self._variables)
        return self._suits(changed, [*folders, *sys.path], late_notes.settings(), tempfile.tempdir)

    def _load(self) -> bool:
        from gangflow.gang.forkserver.registries import Registries  # it loads `logging`, as PyTorch has by now

        torch: Any = sys.modules["torch"]
        manual_seed = torch.manual_seed
        filters = list(warnings.filters)
        self._settings = late_notes.settings()
        tempfile.tempdir = None
        registries = Registries()
        hidden = HiddenModules(self._check, registries.note)
        with captured_output(str(self._folder)) as output, _noting_exit_hooks() as hooks, hidden.recording():
            read = self._libraries.try_import(Import(MODULE, ()))
        if read is None or any(output):
            return False
        self._read = read
        self._hidden = hidden
        hidden.hide(MODULE)
        hidden.on_reveal([MODULE], functools.partial(setattr, torch, "manual_seed", torch.manual_seed))
        torch.manual_seed = manual_seed
        self._temporary = tempfile.tempdir
        if tempfile.tempdir:
            hidden.on_reveal([MODULE], tempfile.gettempdir)
        tempfile.tempdir = None
        self._put_off_variables(hidden)
        _put_off_exit_hooks(hidden, hooks)
        _put_off_filters(hidden, filters)
        registries.put_off(hidden)
        return True

    def _put_off_variables(self, hidden: HiddenModules) -> None:
        for name in late_notes.changed_since(self._variables):
            hidden.on_reveal([MODULE], functools.partial(_set_variable, name, os.environ.get(name)))
            _set_variable(name, self._variables.get(name))

    def _suits(self, changed: list[str], path: list[str], settings: list[object], temporary: str | None) -> bool:
        is_same = settings == self._settings and temporary in (None, self._temporary)
        return is_same and self._reads_none_of(changed) and self._finds_the_same(path)

    def _reads_none_of(self, variables: list[str]) -> bool:
        return not any(name in self._read or name.startswith(_READ_BY_NATIVE_CODE) for name in variables)

    def _finds_the_same(self, path: list[str]) -> bool:
        added = {str(folder) for folder in path if folder not in self._path}
        return not any(map(self._libraries.are_hidden_by, added))

    def _check(self, names: set[str]) -> None:
        """End the attempt unless the program would have loaded these modules just as they were loaded."""
        packages = {name.partition(".")[0] for name in names}
        if "torch" in packages:
            is_right = self.suits_now()
        else:
            is_standard = packages <= sys.stdlib_module_names
            is_right = is_standard or self._reads_none_of(late_notes.changed_since(self._variables))
            is_right = is_right and self._finds_the_same(sys.path)
        if is_right:
            return
        with ignoring(OSError):
            (self._folder / BARRED).touch()
            (self._folder / STALE).touch()
        flush()
        if os.getpid() != self._pid:  # a fork's parent would go on without its work, or wait for it for ever
            with ignoring(OSError):
                os.kill(self._pid, signal.SIGKILL)
        os._exit(1)


@contextlib.contextmanager
def captured_output(folder: str) -> Iterator[list[bytes]]:
    """Keep what the block writes to the two standard streams, which the running attempt's log is read from."""
    output: list[bytes] = []
    flush()
    streams = [(number, os.dup(number), _nameless_file(folder)) for number in (1, 2)]
    for number, _, file in streams:
        os.dup2(file, number)
    try:
        yield output
    finally:
        flush()
        for number, original, file in streams:
            os.dup2(original, number)
            output.append(os.pread(file, os.fstat(file).st_size, 0))
            os.close(original)
            os.close(file)


def _nameless_file(folder: str) -> int:
    """Open a file that has no name. conda's Pythons lack `os.memfd_create`."""
    descriptor, path = tempfile.mkstemp(dir=folder)
    os.unlink(path)
    return descriptor


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextlib.contextmanager
def _noting_exit_hooks() -> Iterator[list[Hook]]:
    hooks: list[Hook] = []
    plain = atexit.register

    def register(function: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
        hooks.append((function, arguments, keywords))
        return plain(function, *arguments, **keywords)

    vars(atexit)["register"] = register
    try:
        yield hooks
    finally:
        atexit.register = plain


def _put_off_exit_hooks(hidden: HiddenModules, hooks: list[Hook]) -> None:
    for function, arguments, keywords in hooks:
        if getattr(function, "__module__", None) in hidden:
            atexit.unregister(function)
            register = functools.partial(atexit.register, function, *arguments, **keywords)
            hidden.on_reveal([function.__module__], register)


def _put_off_filters(hidden: HiddenModules, before: list[Any]) -> None:
    filters: Any = warnings.filters
    for added in [each for each in reversed(filters) if each not in before]:
        filters.remove(added)
        owner = added[2].__module__ if added[2].__module__ in hidden else MODULE
        hidden.on_reveal([owner], functools.partial(vars(warnings)["_add_filter"], *added, append=False))
