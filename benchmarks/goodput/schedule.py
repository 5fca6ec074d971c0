"""The seeded schedule of faults, and the order in which the systems go through it."""

import random
from typing import NamedTuple

STEPS_PER_SAVE = 50  # as in train.py, which cannot be imported
KINDS = {
    "exception": "An exception",
    "kill": "A killed rank",
    "delete": "A deleted pod",
    "delete-rank-0": "Rank 0's pod",
    "evict": "An eviction",
    "silent-node": "A node that goes silent",
    "bad-node": "A node that always fails",
}
NODE_KINDS = ("bad-node", "silent-node")


class Fault(NamedTuple):
    kind: str
    phase: int  # steps after a checkpoint


def schedule(seed):
    """Return one fault of each kind. The phases are evenly spread, so that no seed has less work to redo."""
    generator = random.Random(seed)
    others = [kind for kind in KINDS if kind not in NODE_KINDS]
    generator.shuffle(others)
    phases = [round((place + 0.5) * STEPS_PER_SAVE / len(KINDS)) for place in range(len(KINDS))]
    generator.shuffle(phases)
    # A node's fault needs a new run, whose pods are in known places. The first fault has one anyway.
    return list(map(Fault, ["bad-node", *others, "silent-node"], phases))


def turns(ours, peers, faults, is_shortened):
    """Return pairs of the systems that run side by side and their faults, in order.

    The peers only wait out a node's fault, so a shortened benchmark has them do that at the same time.
    """
    if not is_shortened or len(peers) < 2:
        return [([system], faults) for system in (*ours, *peers)]
    of_nodes = [fault for fault in faults if fault.kind in NODE_KINDS]
    others = [fault for fault in faults if fault.kind not in NODE_KINDS]
    planned = [*(([system], faults) for system in ours), (peers, of_nodes), *(([peer], others) for peer in peers)]
    return [turn for turn in planned if turn[1]]
