"""A shortcut that starts a small gang before its pods' statuses say that they run.

A pod's status, which has its address, comes up to a second after the Event of its container's start. That is a quarter
of a gang's start. So the pods of a small gang count as up from that Event on, and each is asked for its address.

Nothing depends on the shortcut: a pod that does not answer comes up by its status, as all do when it is off.
"""

from collections.abc import Callable

from gangflow.core.aio import Background
from gangflow.core.debug import ignoring
from gangflow.gang.backends.kubernetes.gang_pods import GangPods
from gangflow.gang.backends.kubernetes.render import node_of
from gangflow.kube.api import Api
from gangflow.kube.exec import STDOUT, execute
from gangflow.kube.objects import Object, name_of, uid_of

MAX_PODS = 16  # a larger gang is not worth a stream to each pod; 0 turns the shortcut off, with its watch
EVENT_SELECTOR = "reason=Started,involvedObject.fieldPath=spec.containers{main}"


class FastStart:
    """Finds the addresses of one gang's pods as soon as their containers have started."""

    def __init__(
        self, api: Api, executable: str, pods: GangPods, background: Background, on_up: Callable[[Object, str], None]
    ) -> None:
        """`on_up` is called with a pod and its address."""
        self._api = api
        self._executable = executable
        self._pods = pods
        self._background = background
        self._on_up = on_up
        self._started: set[str] = set()  # pods that have not been asked yet, by uid

    def note_started(self, uid: str) -> None:
        self._started.add(uid)

    def consider(self, pod: Object) -> None:
        """Ask a pod that is not up by its status for its address, once its Event has come and its node is known."""
        if uid_of(pod) in self._started and pod["spec"].get("nodeName"):
            self._started.remove(uid_of(pod))
            self._background.start(self._ask(pod))

    async def _ask(self, pod: Object) -> None:
        if node_of(pod) == 0 and self._pods.nproc == 1 and self._pods.needed == self._pods.size:
            self._on_up(pod, "")  # the leader calls the others, so nobody needs its address
            return
        with ignoring(ConnectionError):
            address = await self._address(name_of(pod))
            if address:
                self._on_up(pod, address)

    async def _address(self, pod: str) -> str:
        """Return the pod's address without waiting for its agent, or an empty string if it does not tell."""
        output = bytearray()

        async def write(stream: int, data: bytes) -> None:
            if stream == STDOUT:
                output.extend(data)

        command = [self._executable, "-I", "-S", "-c", "import os; print(os.environ['GANGFLOW_POD_IP'])"]
        if await execute(self._api, pod, command, None, write) != 0:
            return ""
        return output.decode(errors="replace").strip().rpartition("\n")[2]  # a wrapper may print something first
