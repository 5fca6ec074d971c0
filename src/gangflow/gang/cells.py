"""The source lines of code that a rank has no file for, such as a notebook's cell, for tracebacks and stacks.

The rank's Python gets them with a call's function, and leaves a copy for its agent, which formats its stacks.
"""

import json
import linecache
import os
from pathlib import Path

from gangflow.core.debug import ignoring

Sources = dict[str, list[str]]  # by a file's name; the lines of code that was not sent are empty
_FILE = "cells.json"  # in the agent's folder


def remember(sources: Sources) -> None:
    """Have this process find the lines, unless it has the file."""
    for name, lines in sources.items():
        if not os.path.exists(name):
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)  # with no time, it is never dropped


def share(sources: Sources, agent_folder: str) -> None:
    """Leave the lines for `recall`."""
    Path(agent_folder, _FILE).write_text(json.dumps(sources))


def recall(agent_folder: str) -> None:
    """Remember the lines that the agent's rank has left, if any."""
    with ignoring(FileNotFoundError, ValueError):
        remember(json.loads(Path(agent_folder, _FILE).read_bytes()))
