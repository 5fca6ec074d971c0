# gangflow's own sitecustomize, which only extends the import path.
"""Copied onto a task's PYTHONPATH as `sitecustomize`, with a call of `customize` at its end.

It does what the .pth files of the user's editable installs do on the launcher's machine. It runs in whatever Python
the task starts, and imports nothing of ours.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_SITES = frozenset({"site-packages", "dist-packages"})


class Finder:
    """Finds the modules that an editable install maps one by one."""

    def __init__(self, modules: dict[str, str]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        place = self._modules.get(name)
        if place is None and not any(other.startswith(name + ".") for other in self._modules):
            return None
        # What lies on the path wins, as it does on the launcher's machine, unless it is the image's older copy.
        found = PathFinder.find_spec(name, path)
        if found and (place is None or _SITES.isdisjoint((found.origin or "").split(os.sep))):
            return found
        if place is None:
            return _namespace(name, [])
        from importlib.util import spec_from_file_location

        for file in (os.path.join(place, "__init__.py"), place):
            if os.path.isfile(file):
                return spec_from_file_location(name, file)
        return _namespace(name, [place])


def _namespace(name: str, folders: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    return spec


def customize(folders: list[str], modules: dict[str, str], added_packages: str) -> None:
    """Make the folders and modules importable, and then run the sitecustomize that this one hides.

    The folders come after the standard library, and before an older copy that the image may have installed.
    """
    library = max(number for number, entry in enumerate(sys.path) if _is_library(entry) or number == 0)
    sys.path[library + 1 : library + 1] = folders
    if modules:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder(modules))  # type: ignore[arg-type]
    sys.path.remove(os.path.dirname(__file__))
    # That of the added packages reads their .pth files, and then runs the user's or the image's.
    hidden = PathFinder.find_spec(__name__, [added_packages]) if added_packages else None
    hidden = hidden or PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        from importlib.util import module_from_spec

        hidden.loader.exec_module(module_from_spec(hidden))


def _is_library(entry: str) -> bool:
    return entry == os.path.dirname(os.__file__) or os.path.basename(entry) == "lib-dynload"
