"""A pod's first process. It is the agent, or with several ranks to a pod it starts an agent for each.

An agent for each rank lets output, stacks and blame work by rank, with no second code path.
"""

import gc
import json
import os
import pwd
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from gangflow.core.causes import AGENT_DONE
from gangflow.core.debug import ignoring
from gangflow.gang.agent import gpu_driver, ports, proctree
from gangflow.gang.agent.config import (
    POD_PYTHON,
    POD_WORK,
    AgentConfig,
    open_control_socket,
    pod_agent_folder,
    pod_agent_id,
    this_pod,
)
from gangflow.gang.agent.container_log import TERMINATION_LOG
from gangflow.gang.agent.main import live
from gangflow.gang.agent.output import Pipes
from gangflow.gang.forkserver.client import ForkServer
from gangflow.gang.forkserver.server import Python


def main(argument: str) -> NoReturn:
    """Run this pod's agents. `argument` is the JSON that the back end has put in the pod's command."""
    gpu_driver.put_on_paths()
    gc.freeze()
    gc.enable()  # the archive's `__main__` has paused it for the imports
    given = json.loads(argument)
    with ignoring(OSError):
        os.symlink(sys.executable, POD_PYTHON)
    make_user_at_home()
    place = _fork_agents(given["nproc"]) if given["nproc"] > 1 else 0
    config = _config(given, place)
    pipes = Pipes()
    fork_server = ForkServer.from_here(pipes.write_ends, shed=[*pipes.read_ends, *pipes.write_ends])
    control_socket = open_control_socket(config.folder)
    listener = None
    if config.size > 1:
        first = ports.first(config.slot, given["nproc"], config.leader_host, config.is_on_host_network)
        listener = ports.listen(ports.choices(first, config))
    live(config, pipes, fork_server, control_socket, listener, on_done=_say_done)


def _say_done() -> None:
    """Tell this exit code 0 from that of an ENTRYPOINT which has ignored its arguments."""
    with ignoring(OSError):
        Path(TERMINATION_LOG).write_text(AGENT_DONE)


def make_user_at_home() -> None:
    """Give the pod's user a name and a writable HOME, which libraries expect and the image may not have."""
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        os.environ["HOME"] = f"{POD_WORK}/home"
        os.makedirs(os.environ["HOME"], exist_ok=True)
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        os.environ.setdefault("USER", "gangflow")


def _config(given: dict[str, Any], place: int) -> AgentConfig:
    node = given["first_node"] + int(os.environ["JOB_COMPLETION_INDEX"])
    return AgentConfig(
        id=pod_agent_id(os.environ["METAFLOW_KUBERNETES_POD_ID"], place),
        slot=node * given["nproc"] + place,
        size=given["size"],
        folder=pod_agent_folder(place),
        token=Path(given["token_file"]).read_text() if given["size"] > 1 else "",
        heartbeat_timeout=given["heartbeat_timeout"],
        host=this_pod()._replace(
            address=os.environ["GANGFLOW_POD_IP"],
            is_remote=True,
            is_isolated=True,
            has_container_log=True,
            source=Python().source,
        ),
        outlives_launcher=True,
        leader_host=given["leader_host"],
        patience=given["patience"],
        start_timeout=given["start_timeout"],
        is_on_host_network=given["is_on_host_network"],
        nproc=given["nproc"],
        is_flexible=given["is_flexible"],
    )


def _fork_agents(count: int) -> int:
    """Fork the agents, and return in each its place in the pod. The pod ends when all have, or when one is lost."""
    agents = set()
    for place in range(count):
        pid = os.fork()
        if pid == 0:
            return place
        agents.add(pid)
    os._exit(_wait_for(agents))


def _wait_for(agents: set[int]) -> int:
    """Return the pod's exit code. After a SIGTERM, which is passed on, every agent is waited for."""
    is_terminating = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal is_terminating
        is_terminating = True
        proctree.send(number, agents)

    signal.signal(signal.SIGTERM, pass_on)
    code = 0
    while agents and (is_terminating or not code):
        pid, status = os.wait()
        if pid in agents:
            agents.remove(pid)
            code = code or proctree.shell_code(os.waitstatus_to_exitcode(status))
    return code
