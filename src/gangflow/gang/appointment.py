"""The launcher's choice of a gang's leader.

In a gang that needs all its slots, slot 0 leads. A gang with spares or an elastic size must go on without any one of
its pods, so the launcher appoints the first agent of the pod that has been up longest. A leader always gets a rank,
and a newer pod would take it from a spare that is ready.

An agent that has a leader already names it instead, which is how a launcher finds the leader of a gang that it adopts.
It asks one that has a rank in the open attempt, since a pod that has only just started may not have found its leader.

Each appointment has a higher *term* than the last. A member leaves its leader for one with a higher term, so it need
not wait for a lost leader's heartbeats to stop.
"""

import time
from collections.abc import Collection, Mapping

from gangflow.core.gang import TaskSpec, sizes_of
from gangflow.gang.backends.base import Down, Up


class Appointments:
    """Says which agent is to lead, given those that are up by slot, oldest first, and those that are down by id."""

    def __init__(self, task_spec: TaskSpec, up: Mapping[int, Up], down: Mapping[str, Down]) -> None:
        self._is_flexible = sizes_of(task_spec).is_flexible
        self._nproc = task_spec["nproc"]
        self._up = up
        self._down = down
        self._former: set[str] = set()  # leaders that are lost, or have resigned
        self._doubted_node = ""  # of the last of those
        self._named = ""  # the leader that another agent has named
        self._has_accepted = False
        self.ranked: Collection[int] = ()  # the slots of an attempt that an earlier launcher has left open
        self.term = 0.0
        self.deposed = ""  # the leader that an agent is to leave, if it still has that one

    def candidate(self) -> Up | None:
        """Return the agent to connect to, if there is one."""
        if not self._is_flexible:
            up = self._up.get(0)
            return up if up and up.id not in self._former else None
        fit = filter(self._is_fit, self._up.values())
        return min(fit, key=self._reluctance, default=None)

    def has_ranked_agent(self) -> bool:
        return any(slot in self._up for slot in self.ranked)

    def begin(self) -> None:
        """Begin a term. The clock keeps it above those of earlier launchers."""
        self.term = max(time.time(), self.term + 1)
        self._has_accepted = False

    def note_accepted(self) -> None:
        self._has_accepted = True
        self.ranked = ()

    def note_named(self, agent: str) -> None:
        """Note that the candidate has another leader."""
        self._named = agent
        if agent in self._down and self._down[agent].gone:
            self.deposed = agent

    def note_ended(self, leader: Up) -> None:
        """Note that a leader leads no longer."""
        self._former.add(leader.id)
        self._doubted_node = leader.node
        self.deposed = leader.id

    def has_ended(self, leader: Up) -> bool:
        return leader.id in self._former

    def is_passed_over(self, candidate: Up) -> bool:
        """Return whether a candidate has not begun to lead, and is not going to."""
        if not self._is_flexible or self._has_accepted:
            return False
        best = self.candidate()
        return not self._is_fit(candidate) or bool(best and best.id == self._named and best.id != candidate.id)

    def _reluctance(self, up: Up) -> tuple[bool, bool, bool]:
        return up.id != self._named, up.slot not in self.ranked, up.node == self._doubted_node

    def _is_fit(self, up: Up) -> bool:
        return up.slot % self._nproc == 0 and up.id not in self._down and up.id not in self._former
