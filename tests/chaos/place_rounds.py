"""Rounds of a script whose ranks change their places: spares step in, the gang is resized, or ranks are moved.

They are judged as any script's round. Besides its kills, each notes the changes of place that the launcher has shown.
"""

import itertools
import json
import os
import re
import time

from chaos.node_round import starting_on
from chaos.script_round import ScriptRound

SHOWN = {
    "(a spare stepped in)": r"A spare on \S+ takes the place",
    "(grew after a checkpoint)": r"ends after a checkpoint, as the gang grows",
    "(a rank moved)": r"Rank \d+ moves from",
}
_GROWING_SECONDS = 4  # from a checkpoint, on a machine with a core to spare


class PlaceRound(ScriptRound):
    def play(self):
        self._project.env["GANGFLOW_STANDBY_AFTER"] = "0"
        super().play()
        sizes = [start.size for start in self._reports.starts]
        self.kills += ["(shrank)" for before, after in itertools.pairwise(sizes) if after < before]
        for change, pattern in SHOWN.items():
            self.kills += [change] * self._count(pattern)

    def _count(self, pattern):
        return sum(len(re.findall(pattern, launcher.text)) for launcher in self.launchers)


class SpareRound(PlaceRound):
    def __init__(self, seed, project, namespace):
        super().__init__(seed, project, namespace)
        self._spares = self._random.choice([1, 1, 2])
        self.about += f", {self._spares} spare"

    def _size_options(self):
        return ["--nodes", self._nodes, "--spares", self._spares]

    def _strike(self, moment):
        node = "pod" if self._namespace else "agent"
        super()._strike(moment, self._random.choice([node, node, node, node, "rank", "launcher"]))


class ResizingRound(PlaceRound):
    """The gang starts short of pods, grows, and loses one that its quota does not give back."""

    shapes = ((2, 1), (3, 1), (3, 1), (2, 2))

    def __init__(self, seed, project, namespace):
        super().__init__(seed, project, namespace)
        self.about += ", elastic"
        namespace.set_quota(self._random.randrange(1, self._nodes))
        self._project.env["GANGFLOW_KUBERNETES_TERMINATION_GRACE_PERIOD"] = "5"

    def _size_options(self):
        return ["--nodes", f"1:{self._nodes}"]

    def _disturb(self):
        phases = len(self._plan.phases)
        self._grow(self._random.randrange(1, phases // 2))
        self._namespace.set_quota(self._nodes - 1)
        self._reports.release()
        self._strike(self._random.randrange(phases // 2, phases - 1), "pod")

    def _grow(self, moment):
        """Hold the ranks until more pods are ready, and again after each phase, which may have made a checkpoint."""
        self._reports.hold(moment)
        self._go_on(lambda: self._reports.held_at is not None)
        self._namespace.set_quota(self._nodes)
        self._go_on(lambda: self._count(f"The gang has {self._nodes} nodes now"))
        starts = len(self._reports.starts)
        for phase in range(moment + 1, moment + 4):
            self._reports.hold(phase)
            self._go_on(lambda: self._reports.held_at is not None)
            load = max(os.getloadavg()[0] / len(os.sched_getaffinity(0)), 1)
            end = time.monotonic() + _GROWING_SECONDS * load
            self._go_on(lambda end=end: time.monotonic() > end or self._count("the gang grows"))
            if self._count("the gang grows"):
                self._struck = starts
                self._go_on(self._running)
                return


class MovingRound(PlaceRound):
    """One rank is killed twice at the same barrier, so that its node is suspected and it moves to another pod."""

    shapes = ((2, 1), (2, 1), (3, 1), (2, 2))

    def __init__(self, seed, project, namespace):
        super().__init__(seed, project, namespace)
        self.about += ", moved"
        project.env["GANGFLOW_KUBERNETES_POD_OVERLAY"] = json.dumps(starting_on(None))

    def _disturb(self):
        moment = self._random.randrange(1, len(self._plan.phases) - 2)
        rank = self._random.randrange(self._nodes * self._nproc)
        for _ in range(4):  # an attempt that makes a checkpoint begins the count anew
            if self._count(SHOWN["(a rank moved)"]):
                break
            self._reports.hold(moment)
            self._strike(moment, "rank", rank)
            self._go_on(self._running)
        self._reports.release()

    def _strike(self, moment, kind, rank):
        self._go_on(lambda: self._running() and self._running().phase >= moment)
        if self._kill(kind, self._running().ranks[rank]):
            self.kills.append(kind)
            self._struck = len(self._reports.starts)


def place_round(seed, project, namespace):
    kinds = (SpareRound, ResizingRound, MovingRound) if namespace else (SpareRound,)
    return kinds[seed % len(kinds)](seed, project, namespace)
