"""Pickles a call for its ranks, and each rank's value for the caller.

cloudpickle sends *by value* what a rank cannot import, such as a notebook's functions and classes. This adds:

- Bytecode is loaded only by the Python version that made it. Another version would crash on it.
- The source lines of such code travel with it, for tracebacks.
- The caller's classes come back as references. By value they would overwrite the methods of the originals.
- The value of a secret is left out of each text, and put back from the variable on the other side.

Ranks have the caller's own copy of cloudpickle. Stored pickles name this module and its functions.
"""

import importlib
import inspect
import io
import os
import pickle
import sys
import tokenize
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import IO, Any, NamedTuple

import cloudpickle

from gangflow.core.debug import ignoring
from gangflow.core.location import is_installed, is_ours
from gangflow.exception import GangflowError
from gangflow.gang.cells import Sources
from gangflow.store import blobs

PYTHON = "{}.{}".format(*sys.version_info)
LOADING = "GANGFLOW_CALL_IS_LOADING"  # set while a rank imports the modules of its call
_STANDARD = os.path.dirname(os.__file__) + os.sep
_SHORTEST_SECRET = 4  # characters, as for redaction

Secrets = Mapping[str, str | None]  # by variable, in the same order on both sides; None if it is not set
Definitions = dict[str, Any]  # what was sent by value: by its name in `__main__`, or else by a key with a `#`


class Payload(NamedTuple):
    """What a rank is to call."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what it sends by value, and refers to what is `known` to the other side."""

    def __init__(self, file: IO[bytes], secrets: Secrets, known: Definitions) -> None:
        super().__init__(file, protocol=5)
        self._secrets = secrets
        self._keys = {id(item): key for key, item in known.items()}
        self._cell_names: dict[str, str] = {}  # by IPython's name for the cell's file
        self.definitions: Definitions = {}
        self.sources: Sources = {}
        self.has_code = False

    def reducer_override(self, item: Any) -> Any:
        if id(item) in self._keys:
            return _definition, (self._keys[id(item)],)
        if item is os.environ:  # after `from os import environ`; by value it would store every variable
            return getattr, (os, "environ")
        if type(item) is CodeType:
            self.has_code = True
            return _code, (PYTHON, self._note_source(item), *self.dispatch_table[CodeType](item))
        reduced = super().reducer_override(item)
        if reduced is not NotImplemented:
            self._note_definition(item)
        return reduced

    def _note_source(self, code: CodeType) -> str:
        """Note the code's lines, and return the name of its file. A cell gets the one that it has on the screen."""
        file = code.co_filename
        if is_installed(file) or is_ours(file) or file.startswith(_STANDARD):
            return file
        name = self._cell_names.get(file) or _cell_name(file)
        if file not in self._cell_names and name in self._cell_names.values():
            name = file  # two cells have one number
        self._cell_names[file] = name
        with ignoring(OSError, SyntaxError, tokenize.TokenError):
            own, first = inspect.getsourcelines(code)
            lines = self.sources.setdefault(name, [])
            lines += ["\n"] * (first - 1 + len(own) - len(lines))
            lines[first - 1 : first - 1 + len(own)] = own
        return name

    def _note_definition(self, item: type | FunctionType) -> None:
        name = item.__qualname__
        if vars(sys.modules["__main__"]).get(name) is item:
            self.definitions[name] = item
        elif isinstance(item, type) and item.__module__ != "builtins":
            self.definitions[f"{name}#{len(self.definitions)}"] = item


class _SecretPickler(_Pickler):
    """Cuts secrets out of texts. It is slower, since Python is called for every object."""

    def persistent_id(self, item: Any) -> object:
        if type(item) not in (str, bytes):
            return None
        for number, secret in enumerate(self._secrets.values()):
            if secret and len(secret.strip()) >= _SHORTEST_SECRET:
                pieces = item.split(_like(item, secret))
                if len(pieces) > 1:
                    return number, pieces
        return None


def dump_call(file: IO[bytes], payload: Payload, secrets: Secrets) -> tuple[Definitions, bool]:
    """Write a call. Return what was sent by value, and whether any of that is bytecode."""
    pickler = _pickler(file, secrets, {})
    try:
        pickler.dump((payload, pickler.definitions, pickler.sources))  # which fill while the first is written
    except OSError:
        raise
    except Exception as error:  # a user's class may raise anything
        problem = f"{_culprit(payload)} cannot be pickled: {error}"
        raise GangflowError(f"{problem}. Have the function make it by itself, on each rank.") from None
    return pickler.definitions, pickler.has_code


def load_call(file: IO[bytes], secrets: Secrets) -> tuple[Payload, Definitions, Sources]:
    """Read what `dump_call` has written."""
    os.environ[LOADING] = "1"
    payload, definitions, sources = _unpickler(secrets, None)(file).load()
    del os.environ[LOADING]
    return payload, definitions, sources


def dump_value(file: IO[bytes], value: object, secrets: Secrets, known: Definitions) -> None:
    """Write a rank's value. `known` is what `load_call` gave."""
    try:
        _pickler(file, secrets, known).dump(value)
    except OSError:
        raise
    except Exception as error:
        raise GangflowError(
            f"The function's value ({type(value).__name__}) cannot be pickled: {error}. Return plain data."
        ) from None


def value_unpickler(secrets: Secrets, known: Definitions) -> type[blobs.Unpickler]:
    """Return the class that loads a rank's value. `known` is what `dump_call` gave, if this process made the call."""
    return _unpickler(secrets, known)


def _pickler(file: IO[bytes], secrets: Secrets, known: Definitions) -> _Pickler:
    return (_SecretPickler if secrets else _Pickler)(file, secrets, known)


def _unpickler(secrets: Secrets, known: Definitions | None) -> type[blobs.Unpickler]:
    """`known` is None in a rank."""

    class Unpickler(blobs.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if known is not None and (module, name) == (__name__, _definition.__name__):
                return lambda key: known[key] if key in known else _definition(key)
            if known is not None and (module, name) == ("torch.storage", "_load_from_bytes"):
                return _storage_on_cpu
            return super().find_class(module, name)

        def persistent_load(self, cut: tuple[int, list[Any]]) -> Any:
            number, pieces = cut
            name, secret = list(secrets.items())[number]
            if secret is None:
                raise GangflowError(f"it holds the secret {name}, which is not set here. Export it first")
            return _like(pieces[0], secret).join(pieces)

    return Unpickler


def _like(text: str | bytes, secret: str) -> Any:
    """Return the secret in the type of `text`, without the line end that one read from a file often has."""
    return secret.strip() if isinstance(text, str) else os.fsencode(secret.strip())


def _code(python: str, file: str, build: Callable[..., CodeType], arguments: tuple[object, ...]) -> CodeType:
    if python != PYTHON:
        raise GangflowError(f"it holds a function of Python {python}, which Python {PYTHON} here cannot run")
    return build(*arguments).replace(co_filename=file)  # cloudpickle drops it


def _definition(key: str) -> object:
    """Find one of the caller's classes or functions by its name, in a process that did not make the call."""
    name = key.partition("#")[0]
    found = vars(sys.modules["__main__"]).get(name)
    if found is None:
        raise GangflowError(f"it needs {name}, which is not defined here. Define it first")
    return found


def _storage_on_cpu(data: bytes) -> object:
    """Load a tensor's memory. The caller seldom has the rank's GPU."""
    return importlib.import_module("torch").load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _cell_name(file: str) -> str:
    """Return a name such as `<cell In[3]>` for the file of one of IPython's cells, and any other file's as it is."""
    with ignoring(AttributeError, KeyError, TypeError):
        _, number = sys.modules["IPython"].get_ipython().compile.format_code_name(file)
        return f"<cell {number}>"
    return file


def _culprit(payload: Payload) -> str:
    """Say which argument or variable keeps a call from being pickled."""
    suspects = {f"args[{number}]": value for number, value in enumerate(payload.args)}
    suspects |= {f"kwargs[{name!r}]": value for name, value in payload.kwargs.items()}
    with ignoring(TypeError, ValueError):
        used = inspect.getclosurevars(payload.function)
        for name, value in {**used.globals, **used.nonlocals}.items():
            suspects[f"The variable '{name}' that the function uses"] = value
    with open(os.devnull, "wb") as nowhere:
        for what, value in suspects.items():
            try:
                cloudpickle.dump(value, nowhere, pickle.HIGHEST_PROTOCOL)
            except Exception:
                return f"{what} ({type(value).__name__})"
    return "Something that the function uses"
