"""Recognises that a worker of PyTorch's DataLoader has died, and says why it may have.

The rank itself only raises an error. Which one depends on a race: it may name the worker and its signal, the worker
alone, or a connection to the worker that was reset, which reads like a fault of the network.
"""

import re
import shutil
from collections.abc import Iterable
from typing import NamedTuple

from gangflow.core.causes import Cause
from gangflow.core.debug import ignoring

_SHARED_MEMORY = "/dev/shm"
_NEARLY_FULL = 0.9
_DIED = re.compile(r"DataLoader worker \(pid.*\) (is killed|exited unexpectedly)")
_CUT_OFF = re.compile(r"multiprocessing/resource_sharer\.py(?s:.*)\n(Connection\w+|EOF|FileNotFound|BrokenPipe)Error")
_NO_ROOM = re.compile(r"</torch_\w+>.*No space left on device")
_SIGNAL = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: ([^.:\n]+)")
_SIGNAL_BY_WORKER = re.compile(r"ERROR: Unexpected (.+) encountered in worker")
_EXIT_CODE = re.compile(r"DataLoader worker \(pid \d+\) exited unexpectedly with exit code (\d+)")
_LOAD_LESS = "lower the DataLoader's num_workers, prefetch_factor or batch size"
_IN_RANK = "Run with num_workers=0, so that the dataset's code fails in the rank itself, with its stack."


class SharedMemory(NamedTuple):
    """The use and the size of /dev/shm, in bytes."""

    used: int
    size: int


class Evidence(NamedTuple):
    """What the agent knows, beside the rank's own words."""

    has_memory_kill: bool
    memory: str  # its limit and its last use, in words
    shared_memory: SharedMemory  # at its fullest, since a dead worker's batches are freed at once
    is_in_pod: bool
    is_stopping: bool


def shared_memory() -> SharedMemory:
    """Return how full /dev/shm is. Its size is 0 if there is none."""
    with ignoring(OSError):
        usage = shutil.disk_usage(_SHARED_MEMORY)
        return SharedMemory(usage.used, usage.total)
    return SharedMemory(0, 0)


def explain(error: Cause, last_errors: Iterable[str], evidence: Evidence) -> Cause | None:
    """Return the error as a worker's death, or None if it is not one. `last_errors` is the rank's standard error."""
    traceback = error.get("traceback", "")
    said = "\n".join([traceback, *last_errors])
    if not _is_about_worker(traceback, said):
        return None
    found = _SIGNAL.search(said) or _SIGNAL_BY_WORKER.search(said)
    signal = found[1].lower() if found else None
    if signal == "terminated" and evidence.is_stopping:  # a tool such as torchrun has passed our signal on
        return {"kind": "stopped", "message": "it was stopped"}
    message, advice = _finding(traceback, signal, evidence)
    return {**error, "kind": "data_loader", "message": message, "advice": advice}


def _is_about_worker(traceback: str, said: str) -> bool:
    if _DIED.search(traceback):
        return True
    if "torch/utils/data/" not in traceback:
        return False
    if "Pin memory thread exited unexpectedly" in traceback:  # which has printed its own error
        return bool(_CUT_OFF.search(said))
    return bool(_CUT_OFF.search(traceback) or _NO_ROOM.search(traceback))


def _finding(traceback: str, signal: str | None, evidence: Evidence) -> tuple[str, str]:
    """Return the message and the advice."""
    used, size = evidence.shared_memory
    shm = f"/dev/shm has {size / 2**20:.0f} MiB" if size else "there is no /dev/shm"
    more_memory = "raise memory= in @resources or @kubernetes" if evidence.is_in_pod else "free some memory"
    more_shm = "raise shared_memory= in @resources or @kubernetes" if evidence.is_in_pod else "enlarge /dev/shm"
    for_shm = f"Workers pass their batches through /dev/shm: {more_shm}, or {_LOAD_LESS}."
    if _NO_ROOM.search(traceback):
        return f"a DataLoader worker found no room for a batch; {shm}", for_shm
    if evidence.has_memory_kill and signal in ("killed", None):
        message = f"the kernel killed a DataLoader worker for lack of memory; {evidence.memory}"
        return message, f"Each worker takes memory of its own: {more_memory}, or {_LOAD_LESS}."
    exited = _EXIT_CODE.search(traceback)
    if exited:
        return f"a DataLoader worker exited with code {exited[1]}", _IN_RANK
    died = f"a DataLoader worker was ended by a signal ({signal})" if signal else "a DataLoader worker has died"
    if signal not in ("killed", "bus error", None):
        return died, _IN_RANK
    seen = f"{shm}, of which at most {used / 2**20:.0f} MiB were seen in use" if size else shm
    if signal == "bus error" or (signal is None and used > _NEARLY_FULL * size > 0):
        return f"{died}, as when shared memory runs out; {seen}", for_shm
    suspects = (
        f"Unless something else killed it, suspect memory or /dev/shm: {more_memory}, {more_shm}, or {_LOAD_LESS}."
    )
    return f"{died}; the kernel has counted no kill for lack of memory, and {seen}", suspects
