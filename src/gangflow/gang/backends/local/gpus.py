"""Shares this machine's GPUs out, so that no two nodes of local gangs get the same one."""

import functools
import itertools
import os
import shutil
import subprocess
from collections.abc import Sequence

from gangflow.core.aio import Changes
from gangflow.core.events import Emit
from gangflow.core.gang import Gang, Role
from gangflow.exception import GangflowError

_SERVERS = ("ps", "server", "scheduler")  # roles that need no GPU of their own


def visible_gpus() -> list[str]:
    """Return the devices of this machine that a rank may be given."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        done = subprocess.run(query, capture_output=True, text=True, check=False)
        listed = done.stdout if done.returncode == 0 else None
    devices = (listed or "").replace(",", " ").split()
    return list(itertools.takewhile(lambda device: device != "-1", dict.fromkeys(devices)))  # where CUDA stops too


def training_nodes(roles: Sequence[Role]) -> int:
    """Return among how many nodes a gang that asks for no GPUs divides this machine's."""
    return sum(role.replicas for role in roles if role.name not in _SERVERS)


class Gpus:
    """The devices that a run's local gangs hold."""

    def __init__(self, emit: Emit, share: Sequence[str] | None = None) -> None:
        """With a `share`, the run's ranks see no other devices."""
        self._emit = emit
        self._share = share
        self._changes = Changes()
        self._held: list[list[list[str]]] = []  # by gang, then by node

    @functools.cached_property
    def _all(self) -> list[str]:
        return list(self._share or visible_gpus())

    async def take(self, gang: Gang) -> list[list[str]]:
        """Take devices for each of the gang's nodes, waiting while other gangs of the run hold them."""
        wanted = [role.gpus for role in gang.roles for _ in range(role.replicas)]
        step = gang.assignment["step"]
        if not any(wanted):
            return self._even_shares(gang) or ([self._all] * len(wanted) if self._share else [])
        if not self._all:
            self._emit({"kind": "notice", "text": f"Step '{step}' asks for GPUs, and runs without: none is here."})
            return []
        if sum(wanted) > len(self._all):
            raise GangflowError(
                f"Step '{step}' needs {sum(wanted)} GPUs for its {len(wanted)} nodes, but this machine shows "
                f"{len(self._all)}. Ask for fewer nodes or a lower gpu=, or run --with kubernetes."
            )
        left = len(self._free())
        if left < sum(wanted):
            text = f"it needs {sum(wanted)} GPUs, and other tasks leave {left} free"
            self._emit({"kind": "waiting", "task": gang.assignment["task"], "text": text})
        await self._changes.until(lambda: len(self._free()) >= sum(wanted))
        free = iter(self._free())
        devices = [[next(free) for _ in range(count)] for count in wanted]
        self._held.append(devices)
        return devices

    def give_back(self, devices: list[list[str]]) -> None:
        self._held = [held for held in self._held if held is not devices]
        self._changes.notify()

    def _free(self) -> list[str]:
        taken = {device for gang in self._held for node in gang for device in node}
        return [device for device in self._all if device not in taken]

    def _even_shares(self, gang: Gang) -> list[list[str]]:
        """Divide the GPUs among the nodes of a gang that asks for none, if there is one for each of their ranks.

        Ranks choose by LOCAL_RANK, so all nodes would use the same. Such a gang may need none, so it holds none.
        """
        nodes = training_nodes(gang.roles)
        if nodes < 2 or len(self._all) < nodes * gang.assignment["nproc"]:
            return []
        share = len(self._all) // nodes
        left = iter(self._all)
        names = [role.name for role in gang.roles for _ in range(role.replicas)]
        return [self._all if name in _SERVERS else list(itertools.islice(left, share)) for name in names]
