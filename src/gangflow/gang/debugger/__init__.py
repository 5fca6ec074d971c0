"""Brings pdb's prompt from a rank to a terminal. The functions here are for a step's process.

    the rank's process ── a pseudo-terminal ── its agent ── the control socket ── the launcher, or `gangflow debug`

`hook.py` and `prompts.py` run in the rank's process, and `stops.py` in its agent. `gang/leader/debugging.py` tells
terminals where to attach, and `cli/terminal/console.py` is the terminal's end. Nothing listens on a port.
"""

import importlib
import os

from gangflow.core.location import PACKAGE
from gangflow.gang.debugger import hook


def enable(control_socket: str) -> None:
    """Have pdb in this process prompt through that agent, and show none of gangflow's frames."""
    hook.install(control_socket, lambda: importlib.import_module(f"{__name__}.prompts"), PACKAGE + os.sep)


post_mortem = hook.post_mortem
is_quit = hook.is_quit
