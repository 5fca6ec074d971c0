"""The task process's side of a script's standby. `gang/forkserver/standby.py` is the side of the script's Python."""

import json
import marshal
import os
import select
import socket
import subprocess

from gangflow.core.debug import ignoring
from gangflow.core.location import IMPORT_ROOT
from gangflow.gang.forkserver.late_notes import FOLDER, SIGN, VARIABLE, note_loaded
from gangflow.gang.forkserver.libraries import is_rank_variable
from gangflow.gang.forkserver.standby import Hold, answer, until_woken


class HeldPython:
    """The script's Python, started before its attempt. It waits in its `sitecustomize` with the libraries loaded."""

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self._command = command
        self._socket, theirs = socket.socketpair()
        hold: Hold = {"socket": theirs.fileno(), "usable": None}
        variables = {name: value for name, value in variables.items() if not is_rank_variable(name)}
        variables[VARIABLE] = f"{IMPORT_ROOT}\n{json.dumps(hold)}"
        with theirs:
            self._process = subprocess.Popen(command, env=variables, pass_fds=[hold["socket"]])

    def reap_if_it_leaves_before(self, descriptor: int) -> None:
        """Wait until there is something to read at the descriptor, or the Python has ended."""
        poll = select.poll()
        for each in (descriptor, self._socket):
            poll.register(each, select.POLLIN)
        if self._socket.fileno() in dict(poll.poll()):
            self._process.wait()

    def release(self, command: list[str], variables: dict[str, str]) -> "subprocess.Popen[bytes] | None":
        """Let it run the script with these variables. Return None if it cannot, once it has ended."""
        with self._socket, ignoring(OSError):
            if command == self._command:
                self._socket.sendall(SIGN + marshal.dumps((os.getcwd(), variables)))
                if self._socket.recv(1) == SIGN:
                    return self._process
        self._process.kill()
        self._process.wait()
        return None


def until_attempt(descriptor: int, agent_folder: str, held: HeldPython | None) -> None:
    """Return when the agent at that socket begins the next attempt."""
    if held:
        held.reap_if_it_leaves_before(descriptor)
    note_loaded(os.path.join(agent_folder, FOLDER))  # no Python is left to load anything
    until_woken(descriptor)
    answer(descriptor)
