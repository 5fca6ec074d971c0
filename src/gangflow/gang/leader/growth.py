"""Ends an elastic gang's attempt at the moment when a larger one costs least.

That is just after a checkpoint, so that little is redone, and once every agent has the next attempt's code and
libraries, so that no rank waits for another's imports.
"""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from gangflow.gang.connection import BEAT_SECONDS
from gangflow.gang.leader.attempt import Attempt
from gangflow.gang.leader.placement import Placement
from gangflow.gang.leader.timing import Timer

if TYPE_CHECKING:
    from gangflow.gang.leader.cuts import Cutter


async def grow_when_due(
    attempt: Attempt, nodes: int, placement: Placement, timer: Timer, cutter: "Cutter", say: Callable[[str], None]
) -> None:
    """Watch an attempt that runs on so many nodes, until cancelled."""

    def can_grow() -> bool:
        slots = (slot for place in placement.places() for slot in place.slots)
        return placement.count() > nodes and all(slot.status.get("is_loaded") for slot in slots)

    announced = nodes
    while True:
        while not can_grow():
            await asyncio.sleep(BEAT_SECONDS)
        if placement.count() > announced:
            announced = placement.count()
            say(f"The gang has {announced} nodes now, and runs on {nodes}. It grows at the script's next checkpoint.")
        await timer.until_more_than(timer.checkpoints)
        await cutter.until_at_rest()
        if can_grow():
            attempt.grow(placement.count())
