"""A rank's own side of `gangflow.call`: the script that loads the function, calls it, and leaves its value."""

import atexit
import gc
import io
import json
import os
import stat
import sys
from pathlib import Path
from types import CoroutineType, TracebackType
from typing import Any

from gangflow.client import call_pickles
from gangflow.client.call_pickles import Definitions, Payload, Secrets
from gangflow.core import redaction
from gangflow.core.debug import ignoring
from gangflow.core.records import CallSpec
from gangflow.gang import cells, tracebacks
from gangflow.store.blobs import write_whole
from gangflow.task.call import CAUSE, FINISHED, FOLDER_VARIABLE, PICKLE, SPEC, VALUE


def enter(main: dict[str, Any]) -> None:
    """Be the body of the main file, whose globals are `main`."""
    rank = Rank(Path(main["__file__"]).parent)
    if main["__name__"] == "__main__":
        rank.run()
    else:
        main["__getattr__"] = rank.definition  # a worker that multiprocessing has spawned


class Rank:
    """The call in a folder that `task/call.py` has laid out."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._call: CallSpec = json.loads((folder / SPEC).read_bytes())
        self._secrets: Secrets = {name: os.environ.get(name) for name in self._call["secrets"]}
        redaction.of_task().add(filter(None, self._secrets.values()))  # before a long message is cut
        self._pid = os.getpid()
        # A library may start this command line again, and that process is no rank.
        self._returned = os.environ.pop(FOLDER_VARIABLE, None)
        self._definitions: Definitions = {}

    def run(self) -> None:
        """Call the function. An exception ends this Python as it would any script."""
        sys.path[1:1] = map(os.path.abspath, self._call["first_paths"])
        sys.path += map(os.path.abspath, self._call["last_paths"])
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _print_traceback
        atexit.register(self._note_finished)  # before the function's own hooks, so that it runs after them
        stage = " (while the function and its arguments were loaded)"
        try:
            function, args, kwargs = self._load()
            stage = ""
            value = function(*args, **kwargs)
            if isinstance(value, CoroutineType):
                import asyncio  # which few calls need

                value = asyncio.run(value)
            self._leave_value(value)
        except SystemExit:
            raise
        except BaseException as error:
            self._leave_cause(error, stage)
            raise

    def definition(self, name: str) -> object:
        """Return one of the caller's functions or classes, as an attribute of a worker's `__main__`."""
        main = sys.modules["__main__"]
        if name.startswith("__"):
            raise AttributeError(f"module '__main__' has no attribute '{name}'")
        vars(main).pop("__getattr__", None)
        self._load()
        return getattr(main, name)

    @property
    def _is_rank(self) -> bool:
        return bool(self._returned) and os.getpid() == self._pid

    def _load(self) -> Payload:
        """Unpickle the call. Its definitions go into `__main__`, where `pickle` and `torch.save` look for them."""
        with (self._folder / PICKLE).open("rb") as file:
            payload, self._definitions, sources = call_pickles.load_call(file, self._secrets)
        vars(sys.modules["__main__"]).update({key: it for key, it in self._definitions.items() if "#" not in key})
        cells.remember(sources)
        if self._returned:
            cells.share(sources, os.path.dirname(self._returned))
        return payload

    def _leave_value(self, value: object) -> None:
        if self._is_rank:
            draft = Path(str(self._returned), "draft")
            with draft.open("wb") as file:
                call_pickles.dump_value(file, value, self._secrets, self._definitions)
            draft.rename(draft.with_name(VALUE))

    def _note_finished(self) -> None:
        if self._is_rank and not any(map(_is_being_written, gc.get_objects())):
            Path(str(self._returned), FINISHED).touch()

    def _leave_cause(self, error: BaseException, stage: str) -> None:
        if self._is_rank:
            cause = tracebacks.cause_of(error)
            cause["message"] += stage
            write_whole([json.dumps(cause).encode()], Path(str(self._returned), CAUSE))


def _is_being_written(value: object) -> bool:
    """Return whether it is a file that is open for writing, whose buffer an abort would lose."""
    if type(value) is not io.FileIO or value.closed or not value.writable():
        return False
    with ignoring(OSError):
        return stat.S_ISREG(os.fstat(value.fileno()).st_mode)
    return False


def _print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Print it with a cell's lines, which Python's own hook looks for in a file, and without our frames."""
    print(tracebacks.cause_of(error).get("traceback") or error, file=sys.stderr)
