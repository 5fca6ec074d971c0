"""The runner's end of what train.py reports, and the oracle that judges it."""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field

from chaos import saves


@dataclass
class Start:
    """One start of the whole gang."""

    floor: int  # the phases that the store had ample time to take by then
    size: int
    ranks: dict[int, dict] = field(default_factory=dict)  # each one's first report
    phase: int = 0  # the last that it has reached
    writes: list[int] = field(default_factory=list)  # a rank, whenever it is in the middle of a file
    results: dict[int, str] = field(default_factory=dict)


def fault_of(plan, states, floor):
    """What is wrong with the states that a gang's ranks started with, or None."""
    for rank, state in states.items():
        cut = saves.find_cut(plan, state)
        if not cut:
            return f"rank {rank} got a state that the script never passed through: {dict(sorted(state.items()))}"
        if cut.phase < floor:
            return f"a save was lost: rank {rank} is back in phase {cut.phase}, though {floor} had time to be stored"
    if any(state != next(iter(states.values())) for state in states.values()):
        return f"the ranks got different states: {states}"
    return None


class Reports:
    def __init__(self, plan, host):
        self._plan = plan
        self._server = socket.create_server((host, 0))
        self.address = self._server.getsockname()
        self._lock = threading.Lock()
        self._starts = {}
        self._moved = threading.Condition()
        self.faults = []
        self.floor = 0
        self.hold_from = None  # the ranks are kept at their first barrier from this phase on
        self.held_at = None
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def starts(self):
        """Those of which every rank has reported, oldest first."""
        with self._lock:
            return [start for start in self._starts.values() if len(start.ranks) == start.size]

    def release(self):
        self.hold(None)

    def hold(self, phase):
        """Let the ranks that are held go on, as far as that phase."""
        with self._moved:
            self.hold_from = phase
            self.held_at = None
            self._moved.notify_all()

    def close(self):
        self.release()
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._listen, args=[self._server.accept()[0]], daemon=True).start()

    def _listen(self, connection):
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            for report in map(json.loads, lines):
                if report["kind"] == "holds":
                    rank = report["rank"]
                    start = self._begin(report)
                elif report["kind"] == "writing":
                    start.writes.append(rank)
                elif report["kind"] == "result":
                    start.results[rank] = report["weights"]
                else:
                    start.phase = report["phase"]
                    self._hold_if_asked(start.phase)
                    connection.sendall(b"{}\n")

    def _begin(self, report):
        with self._lock:
            start = self._starts.setdefault(report["start"], Start(self.floor, report["size"]))
            start.ranks[report["rank"]] = report
            states = {rank: each["state"] for rank, each in start.ranks.items()}
            if fault := fault_of(self._plan, states, start.floor):
                self.faults.append(f"at start {len(self._starts)}, {fault}")
        return start

    def _hold_if_asked(self, phase):
        with self._moved:
            while self.hold_from is not None and phase >= self.hold_from:
                self.held_at = phase
                self._moved.wait()
