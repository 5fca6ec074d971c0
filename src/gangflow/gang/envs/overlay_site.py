# gangflow's own sitecustomize, which only extends the import path.
"""Copied beside packages that are put on PYTHONPATH, as `sitecustomize`, since Python reads no .pth files there.

It runs in whatever Python the task starts, and imports nothing of ours.
"""

import os
import site
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _read_pth_files(folder: str) -> None:
    """Read the folder's .pth files, and then run the sitecustomize that this one hides, if there is one."""
    site.addsitedir(folder)
    hidden = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != folder])
    if hidden and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))


if __name__ == "sitecustomize":
    _read_pth_files(os.path.dirname(__file__))
