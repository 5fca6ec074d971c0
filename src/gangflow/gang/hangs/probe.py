"""Answers an agent's questions about this process's collectives, from a thread that reads PyTorch's flight recorder.

A script's Python gets copies of this file and of `flight_recorder.py` beside its `sitecustomize`, and one that a step
starts loads it through `for_children/`. So it imports nothing of ours, and runs on any Python from 3.7. It must not
harm the program:

- It never imports PyTorch. Where one of PyTorch's private calls is absent or fails, it does without.
- The thread lives from `init_process_group` to `destroy_process_group`, when the process has PyTorch's threads anyway.
  It is a real one under gevent too, `threading` does not count it, and it takes no signals.
- It is never inside PyTorch while a group is destroyed or Python exits.
- It works only when it is asked. Reading the counters takes 0.1 ms. Reading the entries holds the GIL for some 30 ms.
- The program's own threads run none of this but the two clock readings around a call of `wait`.

A request is a line of JSON, with a name and a count, and so is its answer.
"""

from __future__ import annotations

import os
import sys
from _thread import allocate_lock, get_ident, start_new_thread  # before gevent can replace these
from time import sleep, thread_time, time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from gangflow.gang.hangs.flight_recorder import Recorder

SOCKET = "hang"  # in the agent's folder; a process that fails leaves a file of this name and its id
FOLDER_VARIABLE = "_GANGFLOW_AGENT_FOLDER"  # tells it to the Pythons that a step starts
_C10D = "torch.distributed.distributed_c10d"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_CONNECT_SECONDS = 0.5  # between tries; an agent listens only once its task has lasted
_CLOSE_SECONDS = 2.0
_IDLE_LOOKS = 50
_IDLE_LOOK_SECONDS = 0.03
_MOST_FRAMES = 64
_STANDARD_SIGNALS = range(1, 32)  # on Linux and macOS, whose numbers for them differ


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
        self._waits = Waits()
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
                self._waits.begin(sys.modules["torch"]._C)
                self._probe = _Probe(self._path, group.rank(), self._waits)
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


class Waits:
    """Times the waits for collectives in the thread that made the default group. NCCL's return at once."""

    MOST = 4000  # that are remembered singly; the recorder has 2,000 collectives

    def __init__(self) -> None:
        self._thread: int | None = None
        self._is_waiting = False
        self.ended = (0.0, 0.0)  # the seconds of those that have ended, and when the last one did
        self._latest: list[float] = []
        self._has_functional = False

    def begin(self, native: Any) -> None:
        """Begin to time the calling thread's waits, from nothing. `native` is `torch._C`."""
        if self._thread is None:
            for handle in (native._distributed_c10d.Work, native.Future):
                handle.wait = self._timed(handle.wait)
        self._thread = get_ident()
        self.ended = (0.0, time())
        self._latest = []

    def include_functional(self) -> None:
        """Time the waits for the results of functional collectives too, if the program has loaded those by now."""
        result: Any = getattr(sys.modules.get(_FUNCTIONAL), "AsyncCollectiveTensor", None)
        if result and not self._has_functional:
            self._has_functional = True
            for name in vars(result).keys() & {"wait", "trigger_wait"}:
                setattr(result, name, self._timed(getattr(result, name)))

    def latest(self) -> list[float]:
        """Return when the latest began."""
        return self._latest[-self.MOST :]

    def _timed(self, native: Callable[..., object]) -> Callable[..., object]:
        from functools import wraps

        # pybind11 knows a subclass's `super().wait()` by the calling frame's name and its first named parameter.
        @wraps(native)
        def wait(handle: object, *arguments: object, **options: object) -> object:
            is_timed = get_ident() == self._thread and not self._is_waiting  # one may lie within another
            began = time()
            if is_timed:
                self._is_waiting = True
            try:
                return native(handle, *arguments, **options)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
                raise
            finally:
                if is_timed:
                    self._is_waiting = False
                    ended = time()
                    self.ended = (self.ended[0] + ended - began, ended)
                    self._latest.append(began)
                    if len(self._latest) > 2 * self.MOST:
                        del self._latest[: self.MOST]

        vars(wait)["_torchdynamo_disable"] = True  # which has `torch.compile` call it, and not trace it
        return wait


class _Probe:
    """The thread of one default group."""

    def __init__(self, path: str, rank: int, waits: Waits) -> None:
        self._path = path
        self._rank = rank
        self._waits = waits
        self._thread = get_ident()
        self._recorder = _load_recorder()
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
        self._waits.include_functional()
        if name == "counters":
            return self._recorder.counters()
        if name == "trace":
            return {"trace": self._recorder.trace(), "frames": self._frames()}
        for _ in range(_IDLE_LOOKS):
            if self._is_closed:
                break
            began = thread_time()
            if not self._recorder.has_work_on_gpu():
                return {"pace": self._recorder.pace(count, self._waits), "cost": thread_time() - began}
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


def _load_recorder() -> Recorder:
    """Return a new reader of the flight recorder, from the file beside this one or beside its copy."""
    from importlib.machinery import SourceFileLoader

    path = __file__[: -len("probe.py")] + "flight_recorder.py"
    module: Any = type(sys)("_gangflow_flight_recorder")
    SourceFileLoader(module.__name__, path).exec_module(module)
    recorder: Recorder = module.Recorder(sys.modules["torch"]._C, sys.modules[_C10D]._world)
    return recorder
