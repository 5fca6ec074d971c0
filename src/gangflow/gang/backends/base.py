"""The protocol between a launcher and a back end.

A back end starts agents and reports what becomes of them. It runs no task and decides on no retry: tasks reach the
agents as messages. It gives a gang *slots*, numbered from 0, and keeps an agent in each. `gang/appointment.py`
says which one leads.

- `Backend` lasts for a run. It is called in this order: `prepare`, `record_sites`, any number of `allocate` and
  `dismiss`, and `close`. For a run that has lost its launcher the order is `recall_sites` and `close`.
- `Allocation` is the agents of one gang. Its listener hears `Up` for each agent, and `Down` at most twice: when the
  agent is being taken away, and when it is gone. A replacement comes `Up` in the same slot, with a new id.
- `Control` reaches a running gang from another terminal.
- What an agent must know of where it runs is in the `AgentConfig` that its back end starts it with.

`registry.py` says how to add a back end.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, NamedTuple, Protocol

from gangflow.core import values
from gangflow.core.causes import Cause
from gangflow.core.debug import ignoring
from gangflow.core.events import Emit
from gangflow.core.gang import Gang, Role
from gangflow.core.settings import Settings
from gangflow.core.terminals import UserTerminal
from gangflow.gang.backends.local.spawner import AgentSpawner
from gangflow.gang.connection import ChannelToLeader, ControlConnection
from gangflow.gang.protocol import BackendRequest, BackendResponse
from gangflow.store.runs import RunRecords

_SHORTEST_HEARTBEAT_TIMEOUT = 2.0


class Up(NamedTuple):
    """An agent has started."""

    slot: int
    id: str
    host: str
    port: int
    about: dict[str, str]  # metadata that only the back end knows
    node: str = ""


class Down(NamedTuple):
    """An agent is ending, and the back end will replace it. Until it is `gone`, it is using its grace period."""

    slot: int
    id: str
    cause: Cause
    gone: bool


class Waiting(NamedTuple):
    """Some agents have not started, for a reason that the user should see."""

    reason: str


class Room(NamedTuple):
    """So many of the gang's nodes run, or are starting with nothing in their way."""

    nodes: int
    shortage: str = ""  # why the others do not, if the gang can go on without them


class AllocationFailed(NamedTuple):
    """The gang cannot get its agents, and waiting will not help."""

    cause: Cause


class Expired(NamedTuple):
    """The agents gave up on their launcher and ended."""


class GaveWay(NamedTuple):
    """The gang has only some of its agents, and gives them up so that another can start. It is allocated again."""

    reason: str


AllocationEvent = Up | Down | Waiting | Room | AllocationFailed | Expired | GaveWay
Listener = Callable[[AllocationEvent], None]


class OpenChannel(NamedTuple):
    """A channel to a leader that one task leaves for the next. Opening one to a pod takes longer than a short task."""

    leader: str
    connection: ChannelToLeader
    offset: int
    closing: AsyncExitStack

    async def close(self) -> None:
        with ignoring(ConnectionError):
            await self.closing.aclose()


class Allocation(Protocol):
    """The agents of one gang."""

    meeting_timeout: float  # seconds that agents which are up may take to reach each other
    is_code_shipped: bool  # as their `Host` says
    channel: OpenChannel | None  # the allocation closes it when its agents are let go

    def connect(self, agent: str) -> AbstractAsyncContextManager[ControlConnection]:
        """Connect to the agent's control socket. Raise ConnectionError if there is no way just now."""

    async def seems_lost(self, agent: str) -> bool:
        """Return whether something other than our own silent connection says that the agent's machine is gone."""

    async def replace(self, agent: str) -> None:
        """Give up an agent whose heartbeat has stopped, and start another in its slot."""

    def leave(self, agent: str, is_bad: bool) -> None:
        """Replace the agent's pod with one on another node. No later one runs on a node that `is_bad`."""

    def return_to(self, node: str) -> None:
        """Let agents run again on a node that was taken for bad."""

    async def answer(self, request: BackendRequest) -> BackendResponse:
        """Serve an agent's request that is particular to this back end."""

    async def failure(self) -> Any:
        """Raise when the allocation's own work breaks, which would otherwise leave the gang waiting for ever."""

    async def release(self, reusable: bool) -> None:
        """End the task's use of the agents. If they are `reusable`, the back end may keep them for another task."""


class Backend(Protocol):
    """Where a run's gangs get their agents."""

    async def prepare(self, samples: Sequence[Gang]) -> None:
        """Check all that can be checked before the run exists. `samples` has a gang for each step that runs here."""

    def record_sites(self) -> None:
        """Write to the run's records where its agents will be, so that another terminal can find them."""

    async def recall_sites(self) -> None:
        """Find the agents that an earlier launcher of the run has left, so that `close` removes them."""

    async def has_live_gang(self) -> bool:
        """Return whether a gang that an earlier launcher has left has agents, or is waiting for some."""

    async def site_changes(self, role: Role) -> list[str]:
        """Describe how the run's recorded sites differ from the one that the role would get today."""

    async def allocate(self, gang: Gang, listener: Listener) -> Allocation:
        """Start the gang's agents, reuse idle ones, or adopt those that an earlier launcher of the run started."""

    def dismiss(self, gang: Gang) -> None:
        """Remove the agents that an earlier launcher has left for a task which turns out to be over."""

    async def close(self, has_succeeded: bool = False) -> None:
        """Leave nothing of the run running. After a success only idle agents are left, which are not waited for."""


Member = Mapping[str, str]  # what an attempt's start record says of one rank


class Control(Protocol):
    """Reaches a member of a running gang with no launcher's help. A back end's module `control` implements it."""

    def connect_to(self, member: Member) -> AbstractAsyncContextManager[ControlConnection]:
        """Connect to its agent's control socket. Raise ConnectionError if there is no way."""

    async def run_beside(self, member: Member, command: Sequence[str]) -> int:
        """Run a command with its task's variables and working folder, on this process's standard streams."""

    async def run_on_terminal(self, member: Member, command: Sequence[str], terminal: UserTerminal) -> int:
        """Run it on a new terminal. Enter `terminal` once nothing else needs it, and pass on its keys and sizes."""


class BackendContext(NamedTuple):
    """What a back end is made from."""

    records: RunRecords
    settings: Settings
    emit: Emit
    spawner: AgentSpawner | None = None  # of agents on the launcher's machine
    owner: dict[str, Any] | None = None  # in a driver: the object that owns the run, which its gangs must not outlive
    only_gang: Gang | None = None  # in a driver that looks after one gang: the run's others are left alone
    gpus: Sequence[str] | None = None  # the run's share of the launcher's machine's, if it has not got them all


def heartbeat_timeout(settings: Settings) -> float:
    """Return the seconds of silence after which an agent or a launcher counts as lost."""
    return max(settings.get("HEARTBEAT_TIMEOUT", values.positive_duration), _SHORTEST_HEARTBEAT_TIMEOUT)
