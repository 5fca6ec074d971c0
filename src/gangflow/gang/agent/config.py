"""What a back end tells an agent when it starts it. Everything about a task comes later, as messages.

No other part of an agent asks which back end it runs on. It reads the field of `AgentConfig` that names the property.
"""

import os
import socket
import sys
from typing import Any, NamedTuple

# In an agent's folder:
CONTROL_SOCKET = "door"  # the name is fixed, so that a launcher reaches the agents of other versions too
SCRATCH = "scratch"  # emptied after each attempt

# In a pod:
POD_WORK = "/gangflow/work"
POD_CODE = f"{POD_WORK}/code"  # shared by the agents of a pod, as the processes of one torchrun share theirs
POD_FETCHED = f"{POD_WORK}/agent-0/{SCRATCH}/fetched"  # the checkpoint files that a spare has fetched, by hash
POD_PYTHON = f"{POD_WORK}/python"  # a link to the agent's interpreter, which only an ENTRYPOINT may have on its PATH
CUDA_VARIABLE = "GANGFLOW_POD_HAS_CUDA"  # set in a pod that asks for NVIDIA's GPUs
# By variable: the key of the task's metadata that it fills, and its field in the downward API.
POD_VARIABLES = {
    "METAFLOW_KUBERNETES_POD_NAME": ("kubernetes-pod-name", "metadata.name"),
    "METAFLOW_KUBERNETES_POD_NAMESPACE": ("kubernetes-pod-namespace", "metadata.namespace"),
    "METAFLOW_KUBERNETES_POD_ID": ("kubernetes-pod-id", "metadata.uid"),
    "METAFLOW_KUBERNETES_SERVICE_ACCOUNT_NAME": ("kubernetes-pod-service-account-name", "spec.serviceAccountName"),
    "METAFLOW_KUBERNETES_NODE_IP": ("kubernetes-node-ip", "status.hostIP"),
    "GANGFLOW_NODE_NAME": ("kubernetes-node-name", "spec.nodeName"),
    "GANGFLOW_POD_IP": ("kubernetes-pod-ip", "status.podIP"),
}


class Host(NamedTuple):
    """The machine or container that an agent runs in. The defaults describe the user's own machine."""

    node: str  # the machine's name, as people see it
    metadata: dict[str, str]  # stored with each attempt
    address: str = "127.0.0.1"  # at which the gang's other ranks reach this one
    is_remote: bool = False  # it is not the launcher's machine, and only the ranks of its node share its disk
    # Its disk, its memory limit and its processes belong to one node of one gang, and it is cleared between tasks.
    is_isolated: bool = False
    # The user's code, a step's packages and gangflow itself have been sent here, and are not installed.
    is_code_shipped: bool = False
    source: str = ""  # the archive that gangflow runs from, if it does
    has_secret_variables: bool = False  # a step's Kubernetes Secrets are in the environment already
    has_container_log: bool = False  # the agent's standard streams are one, and nobody else copies tasks' output there


class AgentConfig(NamedTuple):
    """An agent's identity, its gang and its host."""

    id: str  # new for each agent, so that a replacement is told from the one that it replaces
    slot: int  # its index in the allocation; the leader gives out ranks for each attempt
    size: int  # in slots
    folder: str
    token: str
    heartbeat_timeout: float
    host: Host
    outlives_launcher: bool = False  # if not, the next three fields are unused
    leader_host: str = ""  # the name of the first pod, as `NAME-0.DOMAIN`, for when no launcher introduces a leader
    patience: float = 0  # seconds to wait for a lost launcher or leader
    start_timeout: float = 0
    is_on_host_network: bool = False  # pods of its gang share their nodes' ports with other pods
    # The launcher's, for the store. A local agent's own environment includes its step's `@environment`.
    cloud_variables: dict[str, str] | None = None
    nproc: int = 1  # slots to a pod
    is_flexible: bool = False  # its gang can do without any one pod, so slot 0 need not be the one that leads

    @classmethod
    def from_json(cls, fields: list[Any]) -> "AgentConfig":
        """Rebuild a config that JSON has turned into lists."""
        config = cls(*fields)
        return config._replace(host=Host(*config.host))


def this_machine() -> Host:
    """Describe the machine of a launcher, for agents that run beside it."""
    name = socket.gethostname()
    return Host(name, {"host": name})


def this_pod() -> Host:
    """Describe the pod that this process runs in, for agents that are its children, as in a step's pod on Argo."""
    metadata = {"executable": sys.executable}
    for variable, (key, _) in POD_VARIABLES.items():
        metadata[key] = os.environ.get(variable, "")
    return Host(metadata["kubernetes-node-name"], metadata, is_code_shipped=True, has_secret_variables=True)


def pod_agent_id(pod_uid: str, place: int) -> str:
    """Return the id of the agent at that place among those of its pod."""
    return f"{pod_uid}/{place}"


def pod_agent_folder(place: int) -> str:
    return f"{POD_WORK}/agent-{place}"


def open_control_socket(folder: str) -> socket.socket:
    """Create an agent's folder, and listen there for the launcher, the task, `gangflow stacks` and `gangflow exec`."""
    os.makedirs(folder, 0o700, exist_ok=True)
    return socket.create_server(f"{folder}/{CONTROL_SOCKET}", family=socket.AF_UNIX)
