"""Decides when an attempt can begin, and which slot gets which rank.

A *place* is the slots of one pod, or of one node of a local gang. Ranks are given out by whole places. A place that
gets none is a spare.

- A place keeps the ranks that it had in the last attempt, as far as the new attempt has those ranks.
- The other ranks go first to the leader's place, since the leader's loss ends an attempt even if it has no rank. They
  then go to the places that have waited longest, which have had the most time to get ready.
- Ranks that are to move off a node change places with those of a pod on another, or else with a spare there.
- An elastic gang that starts waits a while for all its places. One that has lost a place goes on with what is left.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from gangflow.core.aio import Changes
from gangflow.core.gang import TaskSpec, roles_by_rank, sizes_of
from gangflow.gang.bad_nodes import Move
from gangflow.gang.leader.membership import JOINING_SECONDS, Membership, Slot
from gangflow.gang.protocol import attempt_id

LAST_CALL_SECONDS = 30.0  # that an elastic gang waits for more than its minimum, as torchrun's does


class Place(NamedTuple):
    """The slots of one pod, in order."""

    slots: list[Slot]

    @property
    def first(self) -> Slot:
        return self.slots[0]

    @property
    def is_new(self) -> bool:
        """Whether it knew no task when it joined. Any other has waited under an earlier leader too."""
        return not self.first.hello["last_task"]

    def number_in(self, attempt: str) -> int | None:
        """Return which of that attempt's nodes it was, counted from 0, or None if it had no rank."""
        for slot in self.slots:
            if slot.last_rank and slot.last_rank[0] == attempt:
                return slot.last_rank[1] // len(self.slots)
        return None


class Placement:
    """Gives out the ranks of one task's attempts."""

    def __init__(
        self, task_spec: TaskSpec, membership: Membership, changes: Changes, admits: Callable[[Slot], bool]
    ) -> None:
        """`admits` says whether the place that has this first slot may have ranks."""
        self._admits = admits
        self._task_spec = task_spec
        self._membership = membership
        self._changes = changes
        self._nproc = task_spec["nproc"]
        self._sizes = sizes_of(task_spec)

    def places(self) -> list[Place]:
        """Return the places whose agents could all begin an attempt, in order."""
        ready = [slot for slot in self._membership.all() if not slot.is_terminating and not slot.has_old_task]
        groups = (list(slots) for _, slots in itertools.groupby(ready, lambda slot: slot.index // self._nproc))
        return [Place(slots) for slots in groups if len(slots) == self._nproc and self._admits(slots[0])]

    def count(self) -> int:
        """Return on how many places an attempt would run if it began now."""
        return min(len(self.places()), self._sizes.most)

    def likely_rank(self, slot: Slot) -> int:
        return slot.index % (self._sizes.most * self._nproc)

    def has_enough(self) -> bool:
        """Return whether an attempt could begin."""
        own = self._membership.own
        if own and own.is_terminating:
            return False  # the launcher may say so before SIGTERM comes
        if self._membership.count() < self._sizes.least * self._nproc:
            return False  # without a pass over a large gang for each agent that joins
        return len(self.places()) >= self._sizes.least

    async def until_due(self, attempt: int, is_interrupted: Callable[[], bool]) -> None:
        """Return when that attempt should begin, or when the wait is interrupted."""

        async def until(condition: Callable[[], bool], seconds: float | None = None) -> None:
            await self._changes.until(lambda: is_interrupted() or condition(), seconds)

        while True:
            await until(self.has_enough)
            if self._sizes.is_flexible:
                await until(lambda: not self._membership.is_awaiting_any(self._is_full), JOINING_SECONDS)
                await until(self._have_old_tasks_ended)
                await until(lambda: self._has_all_there_is(attempt), LAST_CALL_SECONDS)
            if is_interrupted() or self.has_enough():
                return

    def choose(self, attempt: int) -> list[Place]:
        """Return the places of that attempt, in the order of their ranks."""
        places = self.places()
        count = self.count()
        last = attempt_id(self._task_spec, attempt - 1)
        kept: dict[int, Place] = {}
        others = []
        for place in places:
            number = place.number_in(last)
            if number is not None and number < count:
                kept[number] = place
            else:
                others.append(place)
        others.sort(key=lambda place: (place.first is not self._membership.own, place.is_new, place.first.joined))
        added = iter(sorted(others[: count - len(kept)], key=lambda place: place.first.index))
        return [kept.get(number) or next(added) for number in range(count)]

    def moved(self, chosen: list[Place], move: Move) -> list[Place] | None:
        """Return the chosen places with those ranks on another node, or None if the gang has no place on one."""
        number = move.number
        if number >= len(chosen) or chosen[number].first.node != move.node:
            return chosen
        roles = roles_by_rank(self._task_spec)[:: self._nproc]
        places = list(chosen)
        for other in reversed(range(len(chosen))):  # rank 0 last, as it is the likeliest to have files of its own
            if chosen[other].first.node != move.node and roles[other] == roles[number]:
                places[number] = chosen[other]
                places[other] = chosen[number]
                return places
        for spare in self.places():
            if spare not in chosen and spare.first.node != move.node:
                places[number] = spare
                return places
        return None

    def _is_full(self) -> bool:
        return self.count() == self._sizes.most

    def _have_old_tasks_ended(self) -> bool:
        """Return whether the ranks of a lost leader's attempt have stopped. Their places hold its last files."""
        return not any(slot.has_old_task and not slot.is_terminating for slot in self._membership.all())

    def _has_all_there_is(self, attempt: int) -> bool:
        places = self.places()
        if len(places) >= min(self._sizes.most, self._membership.room):
            return True
        last = attempt_id(self._task_spec, attempt - 1)
        return any(place.number_in(last) is not None for place in places)


def describe_change(task_spec: TaskSpec, attempt: int, places: list[Place]) -> str | None:
    """Return what a user should know of an attempt's places: that they are few, or that spares are among them."""
    sizes = sizes_of(task_spec)
    if sizes.least < sizes.most:
        return f"Attempt {attempt + 1} runs on {len(places)} of up to {sizes.most} nodes."
    spares = [(number, place) for number, place in enumerate(places) if place.first.is_spare]
    if not spares or not sizes.is_flexible:
        return None
    number, place = spares[0]
    more = f", and {len(spares) - 1} more" if len(spares) > 1 else ""
    rank = number * task_spec["nproc"]
    return f"A spare on {place.first.node} takes the place of rank {rank} in attempt {attempt + 1}{more}."
