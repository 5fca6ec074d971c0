"""When an attempt's ranks last did what, from their heartbeats. The stall timeout and the search for hangs go by it.

Collectives, training's steps and checkpoints are *training*, which is always progress. Whether output is progress too
depends on what else is known:

| The gang | Output that counts |
|---|---|
| Has no collectives and no steps | Any rank's, as nothing else tells |
| Is a step's | That of a rank with a process that does not wait for others, such as one that evaluates |
| Is a script's | That of a busy rank, while no rank waits for others. Its work may be one that is not recorded |
"""

import collections
from collections.abc import Collection

from gangflow.core.aio import now
from gangflow.gang.connection import BEAT_SECONDS
from gangflow.gang.protocol import MemberStatus

_MUCH_LONGER = 10  # than the usual pause
_RECENT = 64  # pauses, from which the usual one is taken
_FEWEST = 3


class Pace:
    """Something that happens again and again."""

    def __init__(self) -> None:
        self.last = now()
        self._pauses: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._counted = self.last

    def note(self) -> None:
        self.last = now()
        if self.last - self._counted >= BEAT_SECONDS / 2:  # each rank tells of the same event
            self._pauses.append(self.last - self._counted)
            self._counted = self.last

    def excuse(self) -> None:
        """Count the present pause from now, and not as a usual one."""
        self.last = now()
        self._counted = self.last

    def is_overdue(self, least: float) -> bool:
        """Whether the present pause is much longer than usual, and at least that long."""
        usual = sorted(self._pauses)[(len(self._pauses) - 1) // 2] if len(self._pauses) >= _FEWEST else 0
        return now() - self.last >= max(least, _MUCH_LONGER * (usual - BEAT_SECONDS))  # heartbeats round a pause up


class AttemptProgress:
    """The progress of one attempt."""

    def __init__(self, is_script: bool) -> None:
        self._is_script = is_script
        self._trained = now()
        self._printed: dict[int, float] = {}  # by rank
        self._printed_while_busy = 0.0
        self._computed: dict[int, float] = {}
        self._stopped: dict[int, float] = {}  # since when
        self._excused = now()
        self._has_steps = False
        self._waiting: Collection[int] = ()  # the ranks that were seen to wait for others, since the last collective
        self.collectives = Pace()
        self.activity = Pace()  # training or output
        self.with_collectives: set[int] = set()  # the ranks whose collectives are seen
        self.has_had_collectives = False

    @property
    def is_training(self) -> bool:
        """Whether more than output and checkpoints tells how the gang gets on."""
        return bool(self.with_collectives) or self._has_steps

    def hear(self, rank: int, before: MemberStatus, status: MemberStatus) -> None:
        """Note what has changed between two of a rank's heartbeats."""
        # `before` may be of the last attempt, whose count says nothing of this one's.
        collectives = before.get("collectives") if rank in self.with_collectives else None
        if status.get("collectives") != collectives:  # or its process group is gone
            self.with_collectives.discard(rank)
            if "collectives" in status:
                self.with_collectives.add(rank)
                self.has_had_collectives = True
            self.collectives.note()
            self._waiting = ()
            self.note_training()
        condition = status.get("condition")
        if status.get("progress") != before.get("progress") or status.get("blocked"):
            self._printed[rank] = now()
            self.activity.note()
            if condition != "asleep":
                self._printed_while_busy = now()
        if condition != "asleep" or rank not in self._computed:
            self._computed[rank] = now()
        if condition == "stopped":
            self._stopped.setdefault(rank, now())
        else:
            self._stopped.pop(rank, None)

    def note_training(self) -> None:
        self._trained = now()
        self.activity.note()

    def note_step(self) -> None:
        """Note that training has reported a new step."""
        self._has_steps = True
        self.note_training()

    def note_waiting(self, waiting: set[int], working: set[int]) -> None:
        """Note which ranks have a process that waits for others, and which have one that does not."""
        self._waiting = waiting if self._is_script else waiting - working

    def note_end(self, rank: int) -> None:
        self.with_collectives.discard(rank)
        self._stopped.pop(rank, None)

    def excuse(self) -> None:
        """Count every pause from now, since the gang was not expected to move."""
        self._excused = now()
        self.collectives.excuse()
        self.activity.excuse()
        self._waiting = ()

    def last(self) -> float:
        """Return when the gang last made progress."""
        return max(self._excused, self._trained, self._last_output())

    def stopped(self, seconds: float) -> frozenset[int]:
        """Return the ranks that have had a stopped process for that long."""
        return frozenset(rank for rank, since in self._stopped.items() if self._age(since) >= seconds)

    def idle(self, seconds: float) -> frozenset[int]:
        """Return the ranks that have been asleep for that long."""
        return frozenset(rank for rank, moment in self._computed.items() if self._age(moment) >= seconds)

    def _last_output(self) -> float:
        """Return when there was last output that counts as progress."""
        printed = max((moment for rank, moment in self._printed.items() if rank not in self._waiting), default=0)
        if not self._is_script:
            return printed
        if self._waiting:
            return 0
        return min([self._printed_while_busy if self.is_training else printed, *self._stopped.values()])

    def _age(self, moment: float) -> float:
        return now() - max(moment, self._excused)
