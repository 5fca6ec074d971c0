"""Keeps modules that were loaded ahead out of a program's sight until it imports them.

A hidden module is neither in `sys.modules` nor an attribute of its package. Importing it reveals it, with the modules
that it imported as it loaded, so a program has just those that its own imports would have given it.
"""

import builtins
import collections
import contextlib
import copy
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from gangflow.core.debug import ignoring


class HiddenModules:
    """The modules that one import has loaded. Make it just before that import, which goes in `recording`."""

    def __init__(self, before_reveal: Callable[[set[str]], None], after_running: Callable[[set[str]], None]) -> None:
        """`after_running` is called during the import, with the modules that may have run since its last call."""
        self._before_reveal = before_reveal
        self._after_running = after_running
        self._running: set[str] = set()
        self._visible = set(sys.modules)
        self._needs: dict[str, set[str]] = collections.defaultdict(set)
        self._sought: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        self._attributes: set[str] = set()  # the modules that were attributes of their packages
        self._effects: list[tuple[Collection[str], Callable[[], object]]] = []

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record which modules import which during the block."""
        plain = builtins.__import__

        def recorded(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            running = self._running
            module = plain(name, globals, locals, fromlist, level)
            if self._running is not running:
                self._run({_loading()})
            if level:
                name = importlib.util.resolve_name("." * level + name, globals["__package__"])
            self._needs[_loading()].update([name, *(f"{name}.{part}" for part in fromlist or ())])
            return module

        builtins.__import__ = recorded
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            builtins.__import__ = plain
            sys.meta_path.remove(self)
            self._run(set())

    def hide(self, root: str) -> None:
        """Hide what the import of `root` has loaded."""
        self._modules = {name: module for name, module in sys.modules.items() if name not in self._visible}
        self._needs[root].update(self._modules)
        aliases = []  # which a module has put there itself, before it was done and took its own place
        for name, module in self._modules.items():
            aliases.append(name)
            if name in self._sought:
                self._needs[name].update(aliases)
                aliases.clear()
            package, _, last = name.rpartition(".")
            if getattr(sys.modules.get(package), "__dict__", {}).get(last) is module:
                self._attributes.add(name)
                del vars(sys.modules[package])[last]
        for name in self._modules:
            del sys.modules[name]
        sys.meta_path.insert(0, self)

    def on_reveal(self, names: Collection[str], effect: Callable[[], object]) -> None:
        """Have something happen when the first of these modules is revealed."""
        self._effects.append((names, effect))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not self._modules:
            self._sought.add(name)
            self._needs[_loading()].add(name)
            self._run({name, _loading()})  # the second goes on unannounced if the first does not exist
        if name not in self._modules:
            return None
        module = self._modules[name]
        real = getattr(module, "__spec__", None)
        spec = copy.copy(real) if real and real.name == name else ModuleSpec(name, None)
        spec.loader = _Revealer(module, lambda: self._reveal(name))
        return spec

    def _reveal(self, wanted: str) -> None:
        names = self._closure([wanted])
        self._before_reveal(names)
        modules = {name: module for name, module in list(self._modules.items()) if name in names}
        for name in self._attributes & names:
            package, _, last = name.rpartition(".")
            vars(modules.get(package) or sys.modules[package])[last] = modules[name]
        sys.modules.update(modules)
        self._modules = {name: module for name, module in self._modules.items() if name not in names}
        if not self._modules:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # the old list is being read
        due = [effect for owners, effect in self._effects if not names.isdisjoint(owners)]
        self._effects = [(owners, effect) for owners, effect in self._effects if names.isdisjoint(owners)]
        for effect in due:
            effect()

    def _run(self, modules: set[str]) -> None:
        self._after_running(self._running)
        self._running = modules

    def _closure(self, wanted: Iterable[str]) -> set[str]:
        """Return the hidden modules that importing these would load."""
        found: set[str] = set()
        waiting = list(wanted)
        while waiting:
            name = waiting.pop()
            if name in self._modules and name not in found:
                found.add(name)
                waiting += [name.rpartition(".")[0], *self._needs[name]]
        return found


class _Revealer:
    """The loader of a hidden module. Whatever else is asked of it, the module's own loader answers."""

    def __init__(self, module: ModuleType, reveal: Callable[[], None]) -> None:
        self._module = module
        self._spec = getattr(module, "__spec__", None)
        self._reveal = reveal

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self._spec, "loader", None), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._reveal()
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        with ignoring(AttributeError):
            module.__spec__ = self._spec  # Python has just replaced it


def _loading() -> str:
    """Return the name of the innermost module whose top level is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        spec = frame.f_globals.get("__spec__")
        if frame.f_code.co_name == "<module>" and spec:
            return str(spec.name)
        frame = frame.f_back
    return ""
