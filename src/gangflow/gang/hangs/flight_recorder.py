"""Reads PyTorch's flight recorder for `probe.py`, which loads this file by its path once there is a process group.

Like that file, it imports nothing of ours and never PyTorch, runs on any Python from 3.7, and does without a private
call that is absent or fails.
"""

from __future__ import annotations

import os
import pickle
from bisect import bisect
from time import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

    from gangflow.gang.hangs.probe import Waits
    from gangflow.gang.hangs.samples import ArrivalRow, Operation, Pace, Trace

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_FEWEST_ARRIVALS = 32  # of each group, however large the gang; fewer would show nothing
_AT_ONCE_SECONDS = 0.001  # within which a wait for NCCL follows a collective that overlaps with nothing
_LAST_ENTRIES = 8  # of each group; some may have been entered after the one that went wrong


class Recorder:
    """Reads the flight recorders of Gloo and NCCL, as far as this PyTorch has them.

    Reading an NCCL entry whose work is still on the GPU queries a CUDA event, which would spoil the capture of a CUDA
    graph. So those are read only by `trace`, which is for a gang that has long stood still.
    """

    def __init__(self, native: Any, world: Any) -> None:
        """`native` is `torch._C`, and `world` has `torch.distributed`'s groups. The caller trains."""
        self._native = native
        self._world = world
        self._began = time()  # older entries are of an earlier default group, whose names are used again
        self._thread_folder = os.path.realpath("/proc/thread-self")
        self._busy_before = _busy_seconds(self._thread_folder)

    def counters(self) -> list[int]:
        """Return numbers that change whenever an operation is entered or finished. None is positive before that."""
        found = []
        for backend in _DUMPS:
            for entered, finished in self._statuses(backend).values():
                found += [entered, finished]
        return [*found, *self._sequence_numbers().values()]

    def has_work_on_gpu(self) -> bool:
        return any(entered != finished for entered, finished in self._statuses("nccl").values())

    def trace(self, backends: Collection[str] = tuple(_DUMPS)) -> Trace:
        if "nccl" in backends and self.has_work_on_gpu():
            self._use_own_gpu()
        keys, sizes = self._groups()
        trace: Trace = {"groups": sizes, "entered": {}, "pending": [], "latest": [], "seconds": 0, "is_threaded": False}
        threads = set()
        latest = self._began
        for backend in backends:
            entered = trace["entered"].setdefault(backend, {})
            for key, entries in self._entries(backend, keys).items():
                entered[key] = _last_number(entries)
                latest = max(latest, _created(entries[-1]))
                threads |= {entry.get("thread_id") for entry in entries if not _is_of_autograd(entry)}
                trace["pending"] += _described(backend, key, entries, self._unfinished(backend, entries)[:1])
                if backend == "gloo":  # the parts of one of NCCL's may share a number, and differ
                    trace["latest"] += _described(backend, key, entries, entries[-_LAST_ENTRIES:])
        trace["seconds"] = time() - latest
        trace["is_threaded"] = len(threads) > 1
        return trace

    def pace(self, count: int, waits: Waits) -> Pace:
        """Return how this process has spent its time, with about `count` of its latest arrivals."""
        keys, sizes = self._groups()
        numbers = {keys[name]: number for name, number in self._sequence_numbers().items() if name in keys}
        busy = max(_busy_seconds(self._thread_folder) - self._busy_before, 0)
        pace: Pace = {"began": self._began, "waited": waits.ended, "busy": (busy, time()), "groups": {}}
        groups = {(backend, key): each for backend in _DUMPS for key, each in self._entries(backend, keys).items()}
        arrivals = _arrivals(groups, waits)
        of_each = max(count // max(len(groups), 1), _FEWEST_ARRIVALS)
        unrecorded = [("", key) for key in numbers.keys() - {key for _, key in groups}]
        for backend, key in [*groups, *unrecorded]:
            collectives = _last_number(groups.get((backend, key), []))
            pace["groups"][f"{backend}:{key}"] = {
                "size": sizes[key],
                "operations": max(numbers.get(key, 0), collectives),
                "collectives": collectives,
                "arrivals": arrivals.get((backend, key), [])[-of_each:],
            }
        return pace

    def _sequence_numbers(self) -> dict[str, int]:
        """Return the count of each group's operations, by its name. It alone includes Gloo's sends and receives."""
        found = {}
        for group, name in list(self._world.pg_names.items()):
            try:
                found[name] = group._get_sequence_number_for_group()
            except Exception:
                continue
        return found

    def _groups(self) -> tuple[dict[str, str], dict[str, int]]:
        """Return each group's key by its name, and its size by its key. Gloo's recorder does not know the members."""
        keys = {}
        sizes = {}
        for group, name in list(self._world.pg_names.items()):
            ranks = self._world.pg_group_ranks.get(group)
            if ranks:
                keys[name] = f"{name}/{min(ranks)}"  # the parts of a split group may share a name
                sizes[keys[name]] = len(ranks)
        return keys, sizes

    def _dump(self, backend: str, with_entries: bool) -> dict[str, Any]:
        try:
            dump = getattr(self._native._distributed_c10d, _DUMPS[backend])
            return dict(pickle.loads(dump(with_entries, False, False)))  # which takes half as long as JSON
        except Exception:
            return {}

    def _statuses(self, backend: str) -> dict[int, tuple[int, int]]:
        """Return the numbers of the last operations that were entered and finished, by the recorder's id of a group."""
        statuses = self._dump(backend, False).get("pg_status", {})
        return {
            int(group): (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for group, status in statuses.items()
        }

    def _entries(self, backend: str, keys: dict[str, str]) -> dict[str, list[dict[str, Any]]]:
        """Return the entries by group, the oldest first."""
        found: dict[str, list[dict[str, Any]]] = {}
        # With TORCH_NCCL_BLOCKING_WAIT nothing is counted, and the entries point to events that have been freed.
        if any(entered > 0 for entered, _ in self._statuses(backend).values()):
            for entry in self._dump(backend, True).get("entries", ()):
                name = entry["process_group"][0]
                if name in keys and _created(entry) >= self._began:
                    found.setdefault(keys[name], []).append(entry)
        return found

    def _unfinished(self, backend: str, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return those of a group's entries that have not finished."""
        if backend == "gloo":  # whose threads finish in any order, and never set the state
            return [entry for entry in entries if not entry["retired"]]
        # NCCL finishes in order. It never retires the parts of a coalesced operation, or what a CUDA graph captures.
        entered, finished = self._statuses(backend).get(entries[-1]["pg_id"], (0, 0))
        done = [index for index, entry in enumerate(entries) if entry["retired"] or entry["state"] == "completed"]
        return entries[max(done, default=-1) + 1 :] if entered != finished else []

    def _use_own_gpu(self) -> None:
        """Give this thread a GPU that the process uses already. Otherwise a query would take memory on GPU 0."""
        devices = range(self._native._cuda_getDeviceCount())
        self._native._cuda_setDevice(next(filter(self._native._cuda_hasPrimaryContext, devices)))


def _busy_seconds(thread_folder: str) -> float:
    """Return for how long a thread has run or waited for a core, or 0 if there is no such folder in `/proc`."""
    try:
        with open(f"{thread_folder}/schedstat", "rb") as file:
            return sum(map(int, file.read().split()[:2])) / 1e9
    except OSError:
        return 0


def _created(entry: dict[str, Any]) -> float:
    return float(entry["time_created_ns"] / 1e9)


def _last_number(entries: list[dict[str, Any]]) -> int:
    return max((entry["collective_seq_id"] for entry in entries if not entry["is_p2p"]), default=0)


def _arrivals(
    groups: dict[tuple[str, str], list[dict[str, Any]]], timed: Waits
) -> dict[tuple[str, str], list[ArrivalRow]]:
    """Return each group's arrivals, as `samples.Arrival` describes them.

    One that follows a recorded send or receive is left out, since the process may have waited there unseen. A wait for
    NCCL only orders the GPU's work. One that comes late still ends the arrival, as nothing tells how much was queued.
    """
    order = []
    for group, entries in groups.items():
        times = _entered(entries)
        order += [(_created(entry), times[index], entry, group, _kind(entry)) for index, entry in enumerate(entries)]
    order.sort(key=lambda each: each[0])
    begins = timed.latest()
    known_from = begins[0] if len(begins) == timed.MOST else 0
    found: dict[tuple[str, str], dict[int, ArrivalRow]] = {each: {} for each in groups}
    after_p2p: set[tuple[str, str]] = set()
    for index in range(len(order) - 1):
        created, entered, entry, group, own_kind = order[index]
        next_created, went_on, _, next_group, next_kind = order[index + 1]
        if entry["is_p2p"]:
            after_p2p = set(groups)
            continue
        if group not in after_p2p and created >= known_from:
            wait = bisect(begins, created + (_AT_ONCE_SECONDS if group[0] == "nccl" else 0))
            ends_in_wait = wait < bisect(begins, next_created)
            if ends_in_wait:
                went_on = begins[wait]
            kind = hash((own_kind, next_kind, next_group)) % 2**31
            number = entry["collective_seq_id"]
            found[group][number] = (number, round(entered, 4), round(went_on, 4), kind, ends_in_wait)
        after_p2p.discard(group)
    return {group: list(arrivals.values()) for group, arrivals in found.items()}


def _entered(entries: list[dict[str, Any]]) -> list[float]:
    """Return when each of a group's entries was entered, as its other members saw it."""
    times = []
    free = 0.0  # when the GPU had finished the one before; until then a late CPU holds nobody up
    for entry in entries:
        finished = (entry.get("time_discovered_completed_ns") or 0) / 1e9
        is_timed = finished and entry.get("duration_ms")
        times.append(finished - entry["duration_ms"] / 1e3 if is_timed else max(_created(entry), free))
        if not entry["is_p2p"]:
            free = max(free, finished)
    return times


def _kind(entry: dict[str, Any]) -> tuple[object, ...]:
    """Return what stays the same from step to step. A flat buffer's size does, and a batch's shape may not."""
    return (entry["profiling_name"], *(shape[0] for shape in entry["input_sizes"][:1] if len(shape) == 1))


def _is_of_autograd(entry: dict[str, Any]) -> bool:
    return str(entry.get("thread_name")).startswith("pt_autograd")


def _described(
    backend: str, group: str, entries: list[dict[str, Any]], chosen: list[dict[str, Any]]
) -> list[Operation]:
    """Describe those that are chosen of a group's entries."""
    successions: set[tuple[object, object]] = set()
    found: list[Operation] = []
    before = None
    wanted = set(map(id, chosen))
    for entry in entries if chosen else ():
        kind = (entry["profiling_name"], *map(tuple, entry["input_sizes"][:1]))
        if id(entry) in wanted:
            operation: Operation = {
                "group": group,
                "backend": backend,
                "number": entry["collective_seq_id"],
                "name": entry["profiling_name"].rpartition(":")[2],
                "shapes": entry["input_sizes"][:4],
                "is_p2p": entry["is_p2p"],
                "is_unusual": (before, kind) not in successions,
                "seconds": time() - _created(entry),
            }
            found.append(operation)
        successions.add((before, kind))
        before = kind
    return found
