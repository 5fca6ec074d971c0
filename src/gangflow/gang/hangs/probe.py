"""Answers an agent's questions about this process's collectives, from a thread that reads PyTorch's flight recorder.

A script's Python gets a copy of this file beside its `sitecustomize`, and one that a step starts loads it through
`for_children/`. So it imports nothing of ours, and runs on any Python from 3.7. It must not harm the program:

- It never imports PyTorch. Where one of PyTorch's private calls is absent or fails, it does without.
- The thread lives from `init_process_group` to `destroy_process_group`, when the process has PyTorch's threads anyway.
  It is a real one under gevent too, `threading` does not count it, and it takes no signals.
- It is never inside PyTorch while a group is destroyed or Python exits.
- It works only when it is asked. Reading the counters takes 0.1 ms. Reading the entries holds the GIL for some 30 ms.

A request is a line of JSON, with a name and a count, and so is its answer.
"""

from __future__ import annotations

import os
import sys
from _thread import allocate_lock, get_ident, start_new_thread  # before gevent can replace these
from time import sleep, thread_time, time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any

    from gangflow.gang.hangs.samples import Arrivals, Operation, Trace

SOCKET = "hang"  # in the agent's folder; a process that fails leaves a file of this name and its id
FOLDER_VARIABLE = "_GANGFLOW_AGENT_FOLDER"  # tells it to the Pythons that a step starts
_C10D = "torch.distributed.distributed_c10d"
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_CONNECT_SECONDS = 0.5  # between tries; an agent listens only once its task has lasted
_CLOSE_SECONDS = 2.0
_IDLE_LOOKS = 50
_IDLE_LOOK_SECONDS = 0.03
_MOST_FRAMES = 64
_STANDARD_SIGNALS = range(1, 32)  # on Linux and macOS, whose numbers for them differ
_LAST_ENTRIES = 8  # of each group; some may have been entered after the one that went wrong


def install(folder: str) -> Callable[[], None]:
    """Have this process, and each of its forks, answer the agent of that folder while it has a process group.

    Returns a function that ends that early. It is for a caller that catches the program's exception.
    """
    hook = _Hook(os.path.join(folder, SOCKET))
    hook.find_spec()
    if not hook.is_set:
        sys.meta_path.insert(0, hook)
    return hook.close


class _Hook:
    """Starts and ends a `_Probe` with the default group. As a finder that finds nothing, it sees PyTorch arrive."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._probe: _Probe | None = None
        self.is_set = False

    def find_spec(self, name: str = "", path: object = None, target: object = None) -> None:
        if self.is_set or not hasattr(sys.modules.get(_C10D), "_update_default_pg"):
            return
        import atexit

        self.is_set = True
        c10d: Any = sys.modules[_C10D]
        update = c10d._update_default_pg

        def _update_default_pg(pg: Any) -> Any:
            self.close()
            result = update(pg)
            self._open(pg)
            return result

        c10d._update_default_pg = _update_default_pg
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget)

    def _open(self, group: Any) -> None:
        try:
            if group is not None and group.size() > 1:
                self._probe = _Probe(self._path, group.rank())
                start_new_thread(self._probe.serve, ())
        except Exception:
            self._probe = None

    def close(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None

    def _forget(self) -> None:
        if self._probe:
            self._probe.disconnect()
            self._probe = None


class _Probe:
    """The thread of one default group."""

    def __init__(self, path: str, rank: int) -> None:
        self._path = path
        self._rank = rank
        self._thread = get_ident()
        self._recorder = Recorder(sys.modules["torch"]._C, sys.modules[_C10D]._world)
        self._lock = allocate_lock()  # held while the thread is inside PyTorch
        self._is_closed = False
        self._descriptor: int | None = None

    def close(self) -> None:
        """Return once the thread has left PyTorch for good. It ends at the agent's next request."""
        self._is_closed = True
        if self._lock.acquire(timeout=_CLOSE_SECONDS):
            self._lock.release()
            if isinstance(sys.exc_info()[1] or getattr(sys, "last_value", None), RuntimeError):
                self._leave_trace()

    def disconnect(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)

    def serve(self) -> None:
        try:
            try:
                self._serve()
            finally:
                self.disconnect()
        except Exception:
            return  # the agent then goes by stacks, CPU and output

    def _leave_trace(self) -> None:
        """Write down the last collectives of a process that is about to fail, perhaps because one of them has."""
        try:
            import json

            with open(f"{self._path}.{os.getpid()}", "w", encoding="ascii") as file:
                json.dump({"rank": self._rank, "trace": self._recorder.trace(["gloo"])}, file)
        except Exception:
            return  # the program's own error must be the one that is seen

    def _serve(self) -> None:
        import json
        import signal

        signal.pthread_sigmask(signal.SIG_BLOCK, _STANDARD_SIGNALS)
        self._connect()
        answer: object = {"pid": os.getpid(), "rank": self._rank}
        while self._descriptor is not None:
            unsent = json.dumps(answer).encode() + b"\n"
            while unsent:
                unsent = unsent[os.write(self._descriptor, unsent) :]
            name, count = json.loads(os.read(self._descriptor, 100))
            with self._lock:
                if self._is_closed:
                    return
                answer = self._answer(name, count)

    def _connect(self) -> None:
        import _socket  # which gevent leaves alone

        while not self._is_closed:
            sock = _socket.socket(_socket.AF_UNIX)
            sock.setblocking(True)
            if not sock.connect_ex(self._path):
                self._descriptor = sock.detach()
                return
            sock.close()
            sleep(_CONNECT_SECONDS)

    def _answer(self, name: str, count: int) -> object:
        if name == "counters":
            return self._recorder.counters()
        if name == "trace":
            return {"trace": self._recorder.trace(), "frames": self._frames()}
        for _ in range(_IDLE_LOOKS):
            if self._is_closed:
                break
            began = thread_time()
            if not self._recorder.has_work_on_gpu():
                return {"groups": self._recorder.arrivals(count), "cost": thread_time() - began}
            sleep(_IDLE_LOOK_SECONDS)
        return None

    def _frames(self) -> list[tuple[str, int, str]]:
        """Return the stack of the thread that made the group, the latest call first."""
        frames: list[tuple[str, int, str]] = []
        frame = sys._current_frames().get(self._thread)
        while frame and len(frames) < _MOST_FRAMES:
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        return frames


class Recorder:
    """Reads the flight recorders of Gloo and NCCL, as far as this PyTorch has them.

    Reading an NCCL entry whose work is still on the GPU queries a CUDA event, which would spoil the capture of a CUDA
    graph. So those are read only by `trace`, which is for a gang that has long stood still.
    """

    def __init__(self, native: Any, world: Any) -> None:
        """`native` is `torch._C`, and `world` is where `torch.distributed` keeps its groups."""
        self._native = native
        self._world = world
        self._began = time()  # older entries are of an earlier default group, whose names are used again
        self._unrecorded: dict[str, int] = {}  # by group, how many sends and receives it is known to have had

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
                entered[key] = max((entry["collective_seq_id"] for entry in entries if not entry["is_p2p"]), default=0)
                latest = max(latest, _created(entries[-1]))
                threads |= {entry.get("thread_id") for entry in entries if not _is_of_autograd(entry)}
                trace["pending"] += _described(backend, key, entries, self._unfinished(backend, entries)[:1])
                if backend == "gloo":  # the parts of one of NCCL's may share a number, and differ
                    trace["latest"] += _described(backend, key, entries, entries[-_LAST_ENTRIES:])
        trace["seconds"] = time() - latest
        trace["is_threaded"] = len(threads) > 1
        return trace

    def arrivals(self, count: int) -> dict[str, Arrivals]:
        """Return when this process has entered its latest collectives, at most about `count` in all.

        One that follows a send or a receive is left out. The process may have waited there, as a pipeline's stages do.
        """
        keys, sizes = self._groups()
        numbers = {keys[name]: number for name, number in self._sequence_numbers().items() if name in keys}
        groups = {(backend, key): each for backend in _DUMPS for key, each in self._entries(backend, keys).items()}
        if self._has_new_unrecorded(numbers, groups):
            return {}
        p2p = sorted(_created(entry) for entries in groups.values() for entry in entries if entry["is_p2p"])
        return {
            f"{backend}:{key}": {"size": sizes[key], "times": _arrival_times(entries, p2p)[-count // len(groups) :]}
            for (backend, key), entries in groups.items()
        }

    def _sequence_numbers(self) -> dict[str, int]:
        """Return the count of each group's operations, by its name. It alone includes Gloo's sends and receives."""
        found = {}
        for group, name in list(self._world.pg_names.items()):
            try:
                found[name] = group._get_sequence_number_for_group()
            except Exception:
                continue
        return found

    def _has_new_unrecorded(self, numbers: dict[str, int], groups: dict[tuple[str, str], list[dict[str, Any]]]) -> bool:
        """Whether Gloo has sent or received since the last call. `numbers` must have been read before the entries."""
        before = sum(self._unrecorded.values())
        for key, number in numbers.items():
            recorded = [each[-1]["collective_seq_id"] for (_, group), each in groups.items() if group == key]
            if ("nccl", key) not in groups:
                self._unrecorded[key] = max(self._unrecorded.get(key, 0), number - max(recorded, default=0))
        return sum(self._unrecorded.values()) > before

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
        import pickle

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


def _created(entry: dict[str, Any]) -> float:
    return float(entry["time_created_ns"] / 1e9)


def _arrival_times(entries: list[dict[str, Any]], p2p: list[float]) -> list[tuple[int, float]]:
    """Return the number and the arrival of each collective of a group, unless a time in `p2p` came since its last."""
    from bisect import bisect

    times: dict[int, float] = {}
    free = 0.0  # when the GPU had finished the one before; until then a late CPU holds nobody up
    exchanges = 0
    for entry in entries:
        if entry["is_p2p"]:
            continue
        finished = (entry.get("time_discovered_completed_ns") or 0) / 1e9
        is_timed = finished and entry.get("duration_ms")
        arrival = finished - entry["duration_ms"] / 1e3 if is_timed else max(_created(entry), free)
        before = exchanges
        exchanges = bisect(p2p, _created(entry))
        if exchanges == before:
            times[entry["collective_seq_id"]] = round(arrival, 4)
        free = max(free, finished)
    return list(times.items())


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
