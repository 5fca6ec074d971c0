"""Says whose code a path holds: gangflow's own, an installed package's, or the user's."""

import os

PACKAGE = os.path.dirname(os.path.dirname(__file__))  # a folder, or in a pod a place inside a zip file
IMPORT_ROOT = os.path.dirname(PACKAGE)  # the entry of `sys.path` that leads to it
_SITES = frozenset({"site-packages", "dist-packages"})
PROBE_COPY = "_gangflow_probe.py"  # the name of `gang/hangs/probe.py` in a script's Python
STACK_HOOK_COPY = "_gangflow_stack_hook.py"  # and that of `gang/hangs/stack_hook.py`
CALL_MAIN = "_gangflow_call.py"  # the main file of a rank of `gangflow.call`
_COPY_PREFIX = "_gangflow_"  # of these, and of the other files that a script's Python is given


def is_ours(file: str) -> bool:
    """Return whether the file is part of gangflow's source."""
    return file.startswith(PACKAGE + os.sep) or os.path.basename(file).startswith(_COPY_PREFIX)


def is_installed(path: str) -> bool:
    """Return whether the path is, or lies in, a folder where installers put packages."""
    return not _SITES.isdisjoint(path.split(os.sep))
