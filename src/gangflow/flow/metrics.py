"""`current.log_metrics`. It appends a line to the rank's file of metrics, which outlasts a crash of the process."""

import json
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from gangflow.core.debug import ignoring
from gangflow.core.metrics import FILE_VARIABLE, TIME_KEY
from gangflow.exception import GangflowError

_WRITERS_OF_EVENTS = ("tensorboard", "tensorboardX", "tensorflow")


def log(values: Mapping[Any, Any]) -> None:
    """Log one line. Outside a run the values are only checked, so that the same code runs there too."""
    line = {TIME_KEY: time.time(), **_numbers(values)}
    _append(f"{json.dumps(line)}\n".encode())


def note_event_writers() -> None:
    """Make the file if this process may have written TensorBoard's events. The agent of a brief task then looks."""
    if not sys.modules.keys().isdisjoint(_WRITERS_OF_EVENTS):
        _append(b"")


def _numbers(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): _numbers(value) if isinstance(value, Mapping) else _number(name, value)
        for name, value in values.items()
        if value is not None
    }


def _number(name: object, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise GangflowError(
            f"current.log_metrics takes single numbers, and '{name}' ({type(value).__name__}) is none. "
            "Pass one number for it, such as its mean, or leave it out."
        ) from None


def _append(data: bytes) -> None:
    path = os.environ.get(FILE_VARIABLE)
    if path:
        with ignoring(OSError), open(path, "ab", buffering=0) as file:  # a full disk must not end the training
            file.write(data)
