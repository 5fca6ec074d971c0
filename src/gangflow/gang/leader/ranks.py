"""The ranks of one attempt: the state of each, and what has become of it."""

import dataclasses
import enum
from collections.abc import Iterator

from gangflow.core import debug
from gangflow.core.causes import Cause
from gangflow.core.events import Rank
from gangflow.core.gang import TaskSpec, roles_by_rank
from gangflow.core.records import RankUsage, Result
from gangflow.gang import replicas
from gangflow.gang.leader.membership import Slot


class RankState(enum.Enum):
    """How far a rank has got. It only moves down this list, and may skip steps. It can fail in any state."""

    LOADING = enum.auto()
    READY = enum.auto()  # at the barrier
    RUNNING = enum.auto()
    SAVING = enum.auto()  # its code has returned
    LINGERING = enum.auto()  # it has a result, and something keeps its process running
    DISMISSED = enum.auto()  # the ranks that decide have done the work, so it is stopped and can no longer fail
    ENDED = enum.auto()  # no process of it is left, or its agent is gone


_SHOWN = {
    RankState.LOADING: "loading",
    RankState.READY: "ready",
    RankState.RUNNING: "running",
    RankState.LINGERING: "running",
    RankState.DISMISSED: "stopping",
}


@dataclasses.dataclass(eq=False)
class RankRun:
    """One rank in one attempt."""

    number: int
    slot: Slot
    role: str
    is_server: bool  # it never ends by itself
    decides: bool  # the attempt succeeds only if it does
    finishing: float | None = None  # the seconds that it gets after those that decide; None sets no limit
    state: RankState = RankState.LOADING
    cause: Cause | None = None
    is_cause_guessed: bool = False  # its agent was lost, and the launcher may know why
    result: Result | None = None
    usage: RankUsage | None = None
    bar: str = ""
    uploaded: int = 0
    alert: str = ""  # shown in place of `running`, while it holds the gang up
    is_paused: bool = False  # a person holds it, as at a breakpoint, so the gang neither hangs nor stalls

    @property
    def has_ended(self) -> bool:
        return self.state is RankState.ENDED

    def view(self, is_stopping: bool) -> Rank:
        """Return what a live view shows. `is_stopping` is whether the whole attempt is."""
        return Rank(self._shown_state(is_stopping), self.slot.node, self.bar, self.uploaded)

    def _shown_state(self, is_stopping: bool) -> str:
        if self.cause and self.cause["kind"] != "stopped":
            return "failed"
        if self.state is RankState.ENDED:
            return "done" if self.result else "stopped"
        if self.is_paused:
            return "debugger"
        if self.state is RankState.SAVING:
            return "saving"
        return "stopping" if is_stopping else self.alert or _SHOWN[self.state]


def _rank(task_spec: TaskSpec, number: int, slot: Slot, role: str) -> RankRun:
    rendezvous = task_spec["framework"]
    if rendezvous and "job" in rendezvous:
        replica = replicas.replica_of(rendezvous["job"], number)
        return RankRun(number, slot, role, replica.spec["is_server"], replica.decides, replica.spec["finishing"])
    is_awaited = not rendezvous or role in rendezvous["awaited"]
    return RankRun(number, slot, role, not is_awaited, is_awaited)


class Ranks:
    """All ranks of an attempt. Their states and causes change only through its methods."""

    def __init__(self, task_spec: TaskSpec, slots: list[Slot]) -> None:
        """`slots` is by rank."""
        roles = roles_by_rank(task_spec)
        self._ranks = [_rank(task_spec, number, slot, roles[number]) for number, slot in enumerate(slots)]
        self._by_slot = {rank.slot: rank for rank in self._ranks}
        self._counts = dict.fromkeys(RankState, 0)  # or each message of a large gang would cost a pass over it
        self._counts[RankState.LOADING] = len(slots)
        self.servers = [rank for rank in self._ranks if rank.is_server]
        self.dismissible = [rank for rank in self._ranks if not rank.decides]
        self.failed: list[RankRun] = []  # in the order in which the leader heard of it

    def __getitem__(self, number: int) -> RankRun:
        return self._ranks[number]

    def __iter__(self) -> Iterator[RankRun]:
        return iter(self._ranks)

    @property
    def has_several_workers(self) -> bool:
        return len(self._ranks) - len(self.servers) > 1

    def of(self, slot: Slot) -> RankRun | None:
        """Return the rank that this agent was given, or None if it has joined since."""
        return self._by_slot.get(slot)

    def any_in(self, state: RankState) -> bool:
        return self._counts[state] > 0

    def all_in(self, *states: RankState) -> bool:
        return sum(self._counts[state] for state in states) == len(self._ranks)

    def all_returned(self) -> bool:
        """Return whether only saving and stopping are left. A rank that lingers can stall, so it does not count."""
        return self.all_in(RankState.SAVING, RankState.DISMISSED, RankState.ENDED)

    def any_paused(self) -> bool:
        return any(rank.is_paused and not rank.has_ended for rank in self._ranks)

    def causes(self) -> list[Cause]:
        """Return the causes of the failed ranks, in their order of arrival."""
        return [rank.cause for rank in self.failed if rank.cause]

    def advance(self, rank: RankRun, state: RankState) -> None:
        """Move a rank on to that state, unless it is past it."""
        if state.value > rank.state.value:
            self._counts[rank.state] -= 1
            self._counts[state] += 1
            rank.state = state

    def fail(self, rank: RankRun, cause: Cause, is_guess: bool = False) -> None:
        """Note why a rank has failed. Only its first cause counts."""
        if rank.cause or rank.state is RankState.DISMISSED:
            return
        debug.log("rank %d has failed: %s", rank.number, cause["kind"])
        rank.cause = cause
        rank.is_cause_guessed = is_guess
        self.failed.append(rank)
