"""Keeps what a late import registers out of a program's sight, until it imports the module that has registered it.

These are the public registries that `torch._dynamo` adds to: the loggers, the classes that `torch.load` allows, the
back ends of `torch.distributed`, and pytree's types. Its operators stay in `torch.ops`, since PyTorch cannot take back
what its dispatcher has. All else is a cache, or a table with a private name.
"""

import functools
import logging
import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from gangflow.gang.forkserver.hidden import HiddenModules


class _Key(NamedTuple):
    registry: str
    name: Any


_LOGGERS = "loggers"
_SAFE_GLOBALS = "safe globals"


class Registries:
    """The registries through one import. Make it just before that import."""

    def __init__(self) -> None:
        self._before = _entries()
        self._last = self._before
        self._owners: dict[_Key, Collection[str]] = {}

    def note(self, modules: Collection[str]) -> None:
        """Note that one of these modules has made the changes since the last call."""
        entries = _entries()
        for key, value in entries.items():
            if key not in self._last or self._last[key] is not value:
                self._owners[key] = modules
        self._last = entries

    def put_off(self, hidden: HiddenModules) -> None:
        """Put the registries back as they were, and have each entry return with its module."""
        for key, modules in self._owners.items():
            if key in self._last:
                hidden.on_reveal(modules, _adding(key, self._last[key]))
        logging.root.manager.loggerDict.clear()  # with its placeholders, which are made again
        if _has_safe_globals():
            sys.modules["torch.serialization"].clear_safe_globals()
        for table in _tables().values():
            table.clear()
        for key, value in self._before.items():
            _adding(key, value)()


def _entries() -> dict[_Key, object]:
    loggers = logging.root.manager.loggerDict.items()
    entries: dict[_Key, object] = {_Key(_LOGGERS, name): it for name, it in loggers if isinstance(it, logging.Logger)}
    if _has_safe_globals():
        entries |= {_Key(_SAFE_GLOBALS, it): it for it in sys.modules["torch.serialization"].get_safe_globals()}
    for registry, table in _tables().items():
        entries |= {_Key(registry, name): value for name, value in table.items()}
    return entries


def _adding(key: _Key, value: Any) -> Callable[[], object]:
    if key.registry == _LOGGERS:
        return functools.partial(_add_logger, value)
    if key.registry == _SAFE_GLOBALS:
        return functools.partial(sys.modules["torch.serialization"].add_safe_globals, [value])
    return functools.partial(_tables()[key.registry].__setitem__, key.name, value)


def _add_logger(logger: logging.Logger) -> None:
    """Put a logger into the hierarchy. If the program has made one of that name, this one becomes its twin."""
    manager: Any = logging.root.manager
    plain = manager.loggerClass
    manager.loggerClass = lambda name: logger
    try:
        listed = manager.getLogger(logger.name)
    finally:
        manager.loggerClass = plain
    if listed is not logger:
        listed.handlers += logger.handlers
        listed.filters += logger.filters
        logger.__dict__ = vars(listed)
    vars(logger)["_cache"].clear()  # of which levels are enabled


def _has_safe_globals() -> bool:
    return hasattr(sys.modules.get("torch.serialization"), "get_safe_globals")  # since PyTorch 2.4


def _tables() -> dict[str, dict[Any, Any]]:
    backend = getattr(sys.modules.get("torch.distributed"), "Backend", object)
    tables = {name: value for name, value in vars(backend).items() if isinstance(value, dict) and name[:2] != "__"}
    return tables | {"pytree": getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})}
