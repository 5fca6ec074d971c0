"""The table that ends a run: where each step's time went, and what it took against what it asked for."""

import math
from collections.abc import Iterator
from typing import Literal

from gangflow.cli.terminal import text
from gangflow.core.events import Event
from gangflow.core.records import ResourceRequest, Run, Usage, Verdict
from gangflow.core.task_ids import step_name
from gangflow.core.values import size_text

_PHASES: tuple[Literal["waiting", "startup", "code", "saving"], ...] = ("waiting", "startup", "code", "saving")
_TELLING_SECONDS = 10.0  # of user code: a request that is held for less wastes nothing to speak of
_CPU_SECONDS = 0.5  # over a shorter time, a number of cores is noise
_FAR = 4
_HEADROOM = 1.5


class _Peak:
    """The most memory and CPU that any node of one role took."""

    def __init__(self, asked: ResourceRequest) -> None:
        self.asked = asked
        self.memory = 0
        self.cores = 0.0


class _Step:
    def __init__(self, asked: list[ResourceRequest]) -> None:
        self.peaks = [_Peak(each) for each in asked or [{"role": "", "nodes": 1, "cpu": None, "memory": None}]]
        self.tasks: set[str] = set()
        self.first = math.inf
        self.last = 0.0
        self.longest = 0.0
        self.seconds = dict.fromkeys(_PHASES, 0.0)
        self.is_cut_short = False  # so it may have needed more than it was seen to take

    def add(self, task: str, verdict: Verdict, usage: Usage) -> None:
        self.tasks.add(task)
        for phase in _PHASES:
            self.seconds[phase] += usage[phase]
        self.first = min(self.first, verdict["time"] - sum(usage[phase] for phase in _PHASES))
        self.last = max(self.last, verdict["time"])
        self.longest = max(self.longest, usage["code"])
        self.is_cut_short |= bool(verdict["cause"])
        nodes = len(verdict["results"])
        nproc = len(usage["ranks"]) // nodes
        by_node = [p for p in self.peaks for _ in range(p.asked["nodes"])]
        for node in range(nodes):
            ranks = [rank for rank in usage["ranks"][node * nproc : (node + 1) * nproc] if rank]
            peak = by_node[min(node, len(by_node) - 1)]
            peak.memory = max(peak.memory, sum(rank["memory"] for rank in ranks))
            peak.cores = max(peak.cores, sum(rank["cores"] for rank in ranks if rank["seconds"] >= _CPU_SECONDS))


class Summary:
    """Adds up the usage in a run's verdicts, step by step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._steps: dict[str, _Step] = {}
        self._counted: set[tuple[str, int]] = set()
        self.restarted: set[str] = set()  # steps
        self.unfinished: set[str] = set()  # no event brings the verdict of a task that fails for good, or is stopped

    def hear(self, event: Event) -> None:
        if event.get("attempt") or event["kind"] == "restarting":
            self.restarted.add(step_name(event["task"]))
        if event["kind"] == "started":
            self.unfinished.add(event["task"])
        elif "verdict" in event:
            self.add(event["task"], event["verdict"])
            if not event["verdict"]["cause"]:
                self.unfinished.discard(event["task"])

    def add(self, task: str, verdict: Verdict) -> None:
        key = (task, verdict["attempt"])
        name = step_name(task)
        usage = verdict.get("usage") or _usage_until_lost(verdict)
        if usage and verdict["made_by"] == self._run["id"] and key not in self._counted:
            self._counted.add(key)
            if name not in self._steps:
                self._steps[name] = _Step(self._run.get("asked", {}).get(name, []))
            self._steps[name].add(task, verdict, usage)

    def table(self) -> list[str]:
        """Return the table's lines, or none if nothing has run."""
        steps = self._in_order()
        if not steps:
            return []
        is_saving_slow = any(step.seconds["saving"] / len(step.tasks) >= 0.5 for step in steps.values())
        phases = _PHASES if is_saving_slow else _PHASES[:-1]
        rows = [["Step", "Time", *["Waiting", "Start-up", "Code", "Saving"][: len(phases)], "Memory", "CPU"]]
        for name, step in steps.items():
            count = len(step.tasks)
            times = map(text.duration, (step.last - step.first, *(step.seconds[phase] / count for phase in phases)))
            row = [f"{name} ({count:,})" if count > 1 else name, *times]
            if len(step.peaks) == 1:
                rows.append([*row, *_taken(step.peaks[0])])
            else:
                rows.append([*row, "", ""])
                blanks = [""] * (len(row) - 1)
                for peak in step.peaks:
                    rows.append([f"  {peak.asked['role']}", *blanks, *_taken(peak)])
        return text.aligned(rows)

    def hints(self) -> list[str]:
        """Return advice on each request that was far from what was taken."""
        lines = []
        for name, step in self._in_order().items():
            for peak in step.peaks:
                subject = name if len(step.peaks) == 1 else f"the role {peak.asked['role']}"
                lines += [f"Hint: {subject} {hint}" for hint in _hints(step, peak)]
        return lines

    def _in_order(self) -> dict[str, _Step]:
        return {name: self._steps[name] for name in (*self._run["graph"]["steps"], *self._steps) if name in self._steps}


def _usage_until_lost(verdict: Verdict) -> Usage | None:
    """Return the phases of an attempt whose leader was lost. The time until that was noticed counts as the code's."""
    if "timing" not in verdict:
        return None
    timing = verdict["timing"]
    whole = max(verdict["time"] - timing["began"], timing["ended"])
    startup = timing["released"] or whole
    return {"waiting": timing["waiting"], "startup": startup, "code": whole - startup, "saving": 0, "ranks": []}


def _taken(peak: _Peak) -> list[str]:
    memory = peak.asked["memory"]
    cpu = peak.asked["cpu"]
    return [
        (size_text(peak.memory) if peak.memory else "-") + (f" / {size_text(memory)}" if memory else ""),
        (f"{peak.cores:.1f}" if peak.cores else "-") + (f" / {cpu:g}" if cpu else ""),
    ]


def _hints(step: _Step, peak: _Peak) -> Iterator[str]:
    memory = peak.asked["memory"]
    cpu = peak.asked["cpu"]
    is_long = step.seconds["code"] >= _TELLING_SECONDS
    may_shrink = is_long and not step.is_cut_short
    if memory and peak.memory:
        enough = 256 * math.ceil(_HEADROOM * peak.memory / 256e6)
        is_wasted = may_shrink and memory > _FAR * peak.memory and memory - peak.memory > 1e9
        if is_wasted or peak.memory > 0.9 * memory:
            yield f"asked for {size_text(memory)} and peaked at {size_text(peak.memory)}. Try memory={enough}."
    if cpu and is_long and step.longest >= _CPU_SECONDS:
        is_wasted = may_shrink and cpu > _FAR * peak.cores and cpu - peak.cores > 1
        if is_wasted or (peak.cores > 2 * cpu and peak.cores - cpu > 0.5):
            cores = max(math.ceil(peak.cores - 0.1), 1)
            yield f"asked for cpu={cpu:g} and peaked at {peak.cores:.1f}. Try cpu={cores}."
