"""Lets a flow that still says `from metaflow import ...` run unedited, whether or not Metaflow is installed."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from gangflow.core import main_file
from gangflow.flow.flowspec import STEP_ARGUMENTS
from gangflow.flow.not_offered import OF_EXTENSIONS, NotOffered
from gangflow.flow.source import library_of

_VERSION = "2.19.41+gangflow"  # the release whose behaviour is followed
_MODULES = {
    "metaflow": "gangflow",
    "metaflow._vendor": "gangflow",
    "metaflow._vendor.click": "click",  # for a parameter's type
    "metaflow.cards": "gangflow.cards",
    "metaflow.client": "gangflow.client",
    "metaflow.client.core": "gangflow.client",
    "metaflow.datatools": "gangflow.client.s3",
    "metaflow.decorators": "gangflow",
    "metaflow.exception": "gangflow.exception",
    "metaflow.flowspec": "gangflow",
    "metaflow.includefile": "gangflow",
    "metaflow.metaflow_current": "gangflow",
    "metaflow.metaflow_version": "gangflow",
    "metaflow.multicore_utils": "gangflow",
    "metaflow.parameters": "gangflow",
    "metaflow.runner": "gangflow.client.runner",
    "metaflow.runner.metaflow_runner": "gangflow.client.runner",
    "metaflow.runner.nbrun": "gangflow.client.notebook",
    "metaflow.user_configs": "gangflow",
    "metaflow.user_configs.config_parameters": "gangflow",
}
_OWN: dict[str, dict[str, object]] = {
    "metaflow": {"__version__": _VERSION},
    "metaflow.metaflow_version": {"get_version": lambda public=False: _VERSION},
}


class _Absent:
    """A name that is not offered. Flows often import more than they use, so only its use is an error."""

    def __init__(self, refusal: NotOffered) -> None:
        self._refusal = refusal
        if not set(STEP_ARGUMENTS) <= set(sys.argv):  # in a task, the launcher has said it already
            print(f"{refusal} It can be imported, but not used.", file=sys.stderr)

    def _refuse(self, *arguments: object, **more: object) -> NoReturn:
        raise self._refusal.with_traceback(None)

    __call__ = __mro_entries__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


class _StandIn:
    """The import hook that finds and loads `metaflow` and its submodules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _MODULES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name.startswith("metaflow."):
            raise NotOffered(f"gangflow does not offer Metaflow's {name}. See docs/start/metaflow.md.", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(_MODULES[module.__name__])

        def attribute(name: str) -> object:
            if f"{module.__name__}.{name}" in _MODULES:
                return importlib.import_module(f"{module.__name__}.{name}")
            try:
                return getattr(ours, name)
            except NotOffered as refusal:
                if name in OF_EXTENSIONS:
                    raise
                return vars(module).setdefault(name, _Absent(refusal))

        vars(module).update(_OWN.get(module.__name__, {}), __getattr__=attribute, __dir__=lambda: dir(ours))


def stand_in() -> None:
    """Have `import metaflow` give gangflow, here and in workers of multiprocessing, if the flow is Metaflow's."""
    folder = folder_for_children()
    if folder:
        install()
        sys.path.insert(0, folder)


def install() -> None:
    """Have `import metaflow` give gangflow in this process."""
    if not any(isinstance(finder, _StandIn) for finder in sys.meta_path):
        sys.meta_path.insert(0, _StandIn())


def folder_for_children() -> str:
    """Return the folder that makes another Python stand in for Metaflow too. Empty if this one does not."""
    if not os.environ.get(main_file.METAFLOW_VARIABLE):
        return ""
    return os.path.join(os.path.dirname(__file__), "as_metaflow")


def imports_metaflow(path: str) -> bool:
    """Whether the flow in that file is written for Metaflow."""
    return library_of(path) == "metaflow"
