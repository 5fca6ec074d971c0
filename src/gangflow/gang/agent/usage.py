"""Measures what a rank uses: its cgroup's memory, and its own processes' time, memory and CPU."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gangflow.core.debug import ignoring
from gangflow.core.records import RankUsage

_SAMPLE_SECONDS = 1.0
_SAMPLED_RANKS = 64
_CORES = os.cpu_count()


class Memory(NamedTuple):
    """A cgroup's use of memory and its limit, in bytes. None stands for unknown, or for no limit."""

    used: int | None
    limit: int | None


class MemoryGauge:
    """Reads this process's memory cgroup, of either version."""

    def __init__(self) -> None:
        self._files: list[Path] = []
        with ignoring(OSError):
            groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
            if "memory" in groups:
                root = Path("/sys/fs/cgroup/memory")
                group = groups["memory"]
                names = ("memory.usage_in_bytes", "memory.limit_in_bytes", "memory.oom_control")
            else:
                root = Path("/sys/fs/cgroup")
                group = groups.get("", "/")
                names = ("memory.current", "memory.max", "memory.events")
            folder = root / group.lstrip("/")
            self._files = [(folder if folder.is_dir() else root) / name for name in names]  # a container sees its own

    def read(self) -> Memory:
        with ignoring(OSError, ValueError):
            used, limit = (file.read_bytes().strip() for file in self._files[:2])
            has_limit = limit.isdigit() and int(limit) < 2**60
            return Memory(int(used), int(limit) if has_limit else None)
        return Memory(None, None)

    def fullness(self, more: int) -> float:
        """Return how full the cgroup or the machine would be with `more` bytes in use, whichever is the fuller."""
        with ignoring(OSError, ValueError, KeyError):
            machine = _figures(Path("/proc/meminfo"))
            share = 1 - (machine["MemAvailable:"] - more / 1024) / machine["MemTotal:"]
            used, limit = self.read()
            if not used or not limit:
                return share
            figures = _figures(self._files[0].with_name("memory.stat"))
            prefix = "total_" if "total_active_file" in figures else ""
            cache = figures[f"{prefix}active_file"] + figures[f"{prefix}inactive_file"]  # the kernel can drop it
            return max(share, (used - cache + more) / limit)
        return 1

    def kills(self) -> int:
        """Return how many processes the kernel has killed here for lack of memory."""
        with ignoring(OSError, ValueError, IndexError):
            events = self._files[2].read_bytes().split()
            return int(events[events.index(b"oom_kill") + 1])
        return 0


class Sample(NamedTuple):
    """What a rank's processes had taken at one moment."""

    time: float  # by the monotonic clock
    pids: set[int]
    cpu: float  # seconds so far
    memory: int  # bytes, at that moment


class Meter:
    """Measures how long one rank's code ran, and the most memory and CPU that its processes took.

    It combines the task's own reports with samples. The reports are exact, but know only the task's largest process,
    and a killed task sends none.
    """

    def __init__(self) -> None:
        self._began: float | None = None
        self._ended: float | None = None
        self._memory = 0
        self._cores = 0.0
        self._cpu_at_barrier = 0.0
        self.latest: Sample | None = None
        self.all_pids: set[int] = set()  # that any sample has seen

    def begin(self) -> None:
        self._began = time.monotonic()

    def hear(self, cpu: float, memory: int) -> None:
        """Record a task's own report. The first after the barrier marks the end of the user's code."""
        self._memory = max(self._memory, memory)
        if self._began is None:
            self._cpu_at_barrier = cpu
        elif self._ended is None:
            self.end()
            self._note_cores((cpu - self._cpu_at_barrier) / max(time.monotonic() - self._began, 0.001))

    def end(self) -> None:
        self._ended = self._ended or time.monotonic()

    def usage(self) -> RankUsage | None:
        if self._began is None:
            return None
        seconds = max((self._ended or time.monotonic()) - self._began, 0)
        return {"seconds": round(seconds, 4), "memory": self._memory, "cores": round(self._cores, 2)}

    async def keep_sampling(self, pids: Callable[[], set[int]], neighbours: int) -> None:
        """Sample the processes until cancelled. The more ranks share the machine, the less often."""
        cpu = 0.0
        sampled = 0.0
        memory_due = 0.0
        together = 0
        while True:
            tree = pids()
            now = time.monotonic()
            total = max(cpu, sum(map(_cpu_seconds, tree)))
            if self._began and sampled >= self._began:  # what imports take is not the step's
                self._note_cores((total - cpu) / (now - sampled))
            cpu = total
            sampled = now
            self._memory = max([self._memory, *(_bytes(pid, "status", b"VmHWM:") for pid in tree)])
            if len(tree) > 1 and now >= memory_due:
                # Pss counts once what forks share. The kernel walks every page for it, so it gets 1% of a core.
                spent = time.process_time()
                together = await asyncio.to_thread(_proportional_bytes, tree)
                self._memory = max(self._memory, together)
                memory_due = now + 100 * (time.process_time() - spent)
            if len(tree) == 1:
                together = _bytes(min(tree), "status", b"VmRSS:")
            self.latest = Sample(now, tree, total, together)
            self.all_pids |= tree
            await asyncio.sleep(_SAMPLE_SECONDS * max(1, neighbours / _SAMPLED_RANKS))

    def _note_cores(self, cores: float) -> None:
        self._cores = max(self._cores, min(cores, _CORES or cores))


def _figures(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}


def _cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process, with that of the children that it has waited for."""
    with ignoring(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return sum(map(int, file.read().rpartition(b")")[2].split()[11:15])) / os.sysconf("SC_CLK_TCK")
    return 0


def _proportional_bytes(pids: set[int]) -> int:
    return sum(_bytes(pid, "smaps_rollup", b"Pss:") for pid in pids)


def _bytes(pid: int, name: str, field: bytes) -> int:
    with ignoring(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return next((1024 * int(line.split()[1]) for line in file if line.startswith(field)), 0)
    return 0
