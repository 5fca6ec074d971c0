"""Hands pdb to `prompts.py` when a program imports it, so that a program which never does pays nothing.

`breakpoint()` and `sys.breakpointhook` are left alone. PYTHONBREAKPOINT therefore means what it always does, and
`pdb.set_trace()` and the debuggers that subclass pdb's are served too.

A script's Python gets a copy of this file beside its `sitecustomize`, so it imports nothing of ours, and little else.
"""

import sys
from types import ModuleType

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

    from gangflow.gang.debugger.prompts import Prompts

_PRINT = print  # training code often replaces it with one that is silent on all ranks but the first
_finders: "list[_Finder]" = []


class _Finder:
    """Finds only pdb, where Python would, and has it patched once it has loaded."""

    def __init__(self, control_socket: str, load_prompts: "Callable[[], ModuleType]", own_folder: str) -> None:
        self._control_socket = control_socket
        self._load_prompts = load_prompts
        self._own_folder = own_folder
        self.prompts: Prompts | None = None

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if name != "pdb":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if not spec or not spec.loader:
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self.patch(module)

        vars(spec.loader)["exec_module"] = exec_module
        return spec

    def patch(self, module: "ModuleType | None") -> None:
        """Patch the module if it is the debugger. A project may have a pdb.py of its own, for protein files."""
        if module and module.__name__ == "pdb" and hasattr(vars(module).get("Pdb"), "interaction"):
            vars(module)["print"] = _PRINT
            self.prompts = self._load_prompts().Prompts(module, self._control_socket, self._own_folder)


def install(control_socket: str, load_prompts: "Callable[[], ModuleType]", own_folder: str = "") -> None:
    """Have pdb prompt through that agent, and hide the frames of the files in `own_folder`. Only one call counts."""
    if not _finders:
        _finders.append(_Finder(control_socket, load_prompts, own_folder))
        sys.meta_path.insert(0, _finders[0])
        _finders[0].patch(sys.modules.get("pdb"))


def load(path: str) -> ModuleType:
    """Load a file that is not on `sys.path`."""
    import importlib.util

    spec = importlib.util.spec_from_file_location("_gangflow_prompts", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def post_mortem(error: BaseException) -> None:
    """Open the debugger on an uncaught error. An exit or an interrupt is none."""
    if isinstance(error, Exception):
        try:
            __import__("pdb")
        except Exception:
            return  # a file of the project's hides a module that pdb needs, and the first error is what matters
        if _finders[0].prompts:
            _finders[0].prompts.post_mortem(error)


def is_quit(error: BaseException) -> bool:
    """Whether this is how the debugger's `quit` ends the program."""
    return any(finder.prompts and finder.prompts.exit is error for finder in _finders)


def catch_exceptions() -> None:
    """Open the debugger on the exception that ends this Python, even if the program sets its own `sys.excepthook`."""
    import atexit

    plain = sys.excepthook

    def at_exit() -> None:
        error = getattr(sys, "last_value", None)
        if error is not None and sys.excepthook is not excepthook:
            post_mortem(error)

    def excepthook(kind: "Any", error: BaseException, frames: "Any") -> None:
        atexit.unregister(at_exit)
        post_mortem(error)
        plain(kind, error, frames)

    sys.excepthook = excepthook
    atexit.register(at_exit)
