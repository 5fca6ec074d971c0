"""Starts local agents, as forks of a fork server that has loaded the flow's libraries."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from typing import NamedTuple

from gangflow.core import debug
from gangflow.exception import GangflowError
from gangflow.gang.agent.config import CONTROL_SOCKET, AgentConfig, open_control_socket
from gangflow.gang.forkserver.client import Child, ForkServer
from gangflow.gang.forkserver.libraries import can_fork
from gangflow.gang.forkserver.server import AGENT, remove_folder
from gangflow.store import cloud_variables

_LONGEST_SOCKET_PATH = 103  # bytes, on macOS
_ID_BYTES = 4


class Kind(NamedTuple):
    """Agents of one kind are forks of one fork server."""

    variables: tuple[tuple[str, str], ...]  # that libraries may read as they load
    flow: str  # the file whose libraries it loads, or none

    @classmethod
    def of(cls, variables: Mapping[str, str], flow: str) -> "Kind":
        return cls(tuple(sorted(variables.items())), flow)


class SpawnedAgent(NamedTuple):
    """An agent that has just been forked."""

    id: str
    port: int  # on which its leader calls it; 0 for one that always leads
    child: Child
    fork_server: ForkServer


class AgentSpawner:
    """Owns the fork servers of a launcher's agents, and the temporary folder that holds each agent's own."""

    def __init__(self, is_for_scripts: bool = False) -> None:
        """Start the first fork server, so that it gets ready while the launcher does.

        For scripts it is a fork of this process, so call this before any thread or event loop exists. A flow's tasks
        are forks of it in turn, so for them it is a fresh interpreter.
        """
        self.folder = _make_folder()
        self._fork_servers: dict[Kind, ForkServer] = {}
        self._may_load = True
        self._unused: ForkServer | None
        if is_for_scripts and can_fork():
            self._unused = ForkServer.from_here(folder=self.folder)
        else:
            self._unused = self._spawn({})

    def start(self, config: AgentConfig, kind: Kind) -> SpawnedAgent:
        """Fork an agent with a new id and folder. Its sockets are opened here, so that it can be called at once."""
        if kind not in self._fork_servers:
            self._fork_servers[kind] = self._new_fork_server(kind)
        fork_server = self._fork_servers[kind]
        agent_id = os.urandom(_ID_BYTES).hex()
        config = config._replace(
            id=agent_id, folder=f"{self.folder}/{agent_id}", cloud_variables=cloud_variables.present()
        )
        sockets = [open_control_socket(config.folder)]
        port = 0
        if config.slot or config.is_flexible:
            listener = socket.create_server(("127.0.0.1", 0))
            sockets.append(listener)
            port = listener.getsockname()[1]
        child = fork_server.fork(AGENT, sockets, {}, config=config)
        return SpawnedAgent(agent_id, port, child, fork_server)

    def discard(self, fork_server: ForkServer) -> None:
        """Forget a fork server that has died. Later ones load nothing: if loading killed it, a task will show how."""
        for kind, known in list(self._fork_servers.items()):
            if known is fork_server:
                debug.log("a fork server has died, so no other loads the flow's libraries")
                del self._fork_servers[kind]
                fork_server.close(kill=True)
                self._may_load = False

    def close(self, wait: bool = True) -> None:
        """End the fork servers, and remove the folder."""
        fork_servers = list(self._fork_servers.values())
        if self._unused:
            fork_servers.append(self._unused)
        self._fork_servers.clear()
        self._unused = None
        for fork_server in fork_servers:
            fork_server.let_go()
        if wait:
            for fork_server in fork_servers:
                fork_server.close()
        remove_folder(self.folder)

    def _new_fork_server(self, kind: Kind) -> ForkServer:
        if self._unused and not kind.variables:
            fork_server = self._unused
            self._unused = None
        else:
            fork_server = self._spawn(dict(kind.variables))
        if kind.flow and self._may_load:
            fork_server.load(kind.flow, os.getcwd(), {})
        return fork_server

    def _spawn(self, variables: Mapping[str, str]) -> ForkServer:
        output = (subprocess.DEVNULL, 2)  # the launcher has shown what importing prints
        return ForkServer.spawn(variables, output, folder=self.folder)


def _make_folder() -> str:
    """Create a folder in TMPDIR for the agents, under a name that suits their sockets and PYTHONPATH."""
    try:
        folder = tempfile.mkdtemp(prefix="gangflow-")
    except OSError as error:
        raise GangflowError(f"No temporary folder can be made: {error}. Set TMPDIR to a folder with room.") from None
    a_socket = f"{folder}/{bytes(_ID_BYTES).hex()}/{CONTROL_SOCKET}"
    is_short = len(os.fsencode(a_socket)) <= _LONGEST_SOCKET_PATH
    if is_short and os.pathsep not in folder:
        return folder
    link = f"/tmp/gangflow-{os.urandom(8).hex()}"
    try:
        os.symlink(folder, link)
    except OSError as error:
        os.rmdir(folder)
        raise GangflowError(
            f"The path of TMPDIR is too long or has a colon, and no link to it can be made in /tmp: {error.strerror}. "
            "Set TMPDIR to a path of at most 70 bytes, with no colon."
        ) from None
    return link
