"""Finds a task's processes, and ends them.

`Termination` decides which of them get SIGTERM, and when, so that the rank can save before anything else ends.

- The rank's own process is first. Its children, such as a DataLoader's workers, are left to it while it lives.
- A wrapper, such as a shell, would die of the signal, or go on to its next command. It is paused instead, the programs
  that it runs are signalled in its place, and it gets the signal when they have ended.
- A filter, such as the `tee` of `python train.py | tee log`, is left to end with its input.
- Once the first processes have ended, each one that is left without a parent is treated in the same way.

No process gets SIGTERM twice. The grace period, and SIGKILL after it, are the caller's.
"""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from gangflow.core import debug
from gangflow.core.debug import ignoring

libc = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_WRAPPERS = {"sh", "ash", "bash", "busybox", "dash", "fish", "ksh", "tcsh", "zsh", "make", "time", "timeout"}
_DRAIN_SECONDS = 1.0  # for a filter to pass on the rest of its input
STOPPED = b"T"  # the state, in `status`, of a process that a signal has stopped
START_TIME = 19  # its place in `status`
_SIGCATCH = 31  # the place of the mask of handled signals in `status`


def adopt_orphans() -> None:
    """Keep even a daemon that a task starts among this process's descendants."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int | None = None) -> None:
    """Have the kernel kill this fork when its parent ends, and exit now if `parent` has ended already."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if parent and os.getppid() != parent:  # it has died already
        os._exit(1)


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files, often 1,024, as far towards `count` as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def descendants(root: int | None = None) -> set[int]:
    """Return the living descendants of a process, by default this one. Without /proc there are none: use `group`."""
    if sys.platform != "linux" or not (root or _has_children()):
        return set()
    # Reading all of /proc in each of a machine's agents is quadratic, but not every kernel lists children.
    is_listed = os.path.exists("/proc/thread-self/children")
    root = root or os.getpid()
    found: set[int] = set()
    for _ in range(2):  # one look can miss a process that is adopted meanwhile
        found |= _below(root, _listed_children if is_listed else _scanned_children())
    return set(filter(_is_alive, found))


def _below(root: int, children_of: Callable[[int], list[int]]) -> set[int]:
    found = children_of(root)
    for pid in found:
        found += children_of(pid)
    return set(found)


def _listed_children(pid: int) -> list[int]:
    found: list[int] = []
    with ignoring(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with ignoring(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                found += map(int, file.read().split())
    return found


def _scanned_children() -> Callable[[int], list[int]]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = status(pid)
        if fields:
            children.setdefault(int(fields[1]), []).append(pid)
    return lambda parent: children.pop(parent, [])


def _is_alive(pid: int) -> bool:
    fields = status(pid)
    return bool(fields) and fields[0] != b"Z"


def status(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat after the name: the state, the parent, and so on. Empty if it is gone."""
    with ignoring(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
    return []


def is_pending(signal_number: int, pid: int) -> bool:
    """Return whether a signal that was sent to the process is known to be still undelivered."""
    with ignoring(OSError), open(f"/proc/{pid}/status", "rb") as file:
        masks = [int(line.split()[1], 16) for line in file if line.startswith(b"ShdPnd:")]
        return any(mask & 1 << (signal_number - 1) for mask in masks)
    return False


def command_line(pid: int) -> str:
    """Return the process's arguments, each followed by a NUL. Empty if it is gone."""
    with ignoring(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read())
    return ""


def group(leader: int | None) -> set[int]:
    """Return the negative id of a process group that has members, on a system that has no `descendants`."""
    if sys.platform != "linux" and leader:
        with ignoring(OSError):
            os.killpg(leader, 0)
            return {-leader}
    return set()


def _has_children() -> bool:
    """Whether this process has children. It is far quicker than reading /proc."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def send(signal_number: int, pids: Iterable[int]) -> None:
    """Send a signal to those of the processes that still exist. A negative id names a process group."""
    for pid in pids:
        with ignoring(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)


def shell_code(code: int) -> int:
    """Convert Python's exit code, which is negative for a signal, to a shell's."""
    return 128 - code if code < 0 else code


class Process(NamedTuple):
    """What `Termination` needs to know of a process."""

    pid: int
    parent: int
    program: str
    filters: str = ""  # the pipe on its standard input, unless it has a handler for SIGTERM
    outputs: tuple[str, ...] = ()
    is_stopped: bool = False


class Termination:
    """Sends SIGTERM to one rank's processes, in the order that the module describes."""

    def __init__(self, root: int | None, is_root_ours: bool) -> None:
        """`root` is the rank's own process. If it is ours, it is never signalled here, and its child is the rank's."""
        self._root = root
        self._is_root_ours = is_root_ours
        self._living: dict[int, Process] = {}
        self._paused: set[int] = set()
        self._signalled: set[int] = set()
        self._draining_since: dict[int, float] = {}
        self._has_rank_ended = False

    def advance(self, pids: Collection[int]) -> None:
        """Send the signals that are due. Call it again and again, with all of the rank's living processes."""
        self._living = {process.pid: process for process in describe(pids)}
        if self._is_root_ours and self._root:
            self._living.pop(self._root, None)
        tops = [process for process in self._living.values() if process.parent not in self._living]
        own = [process for process in tops if self._root in (process.pid, process.parent)]
        if not own or (self._signalled and self._signalled.isdisjoint(self._living)):
            self._has_rank_ended = True
        due = tops if self._has_rank_ended else own
        for process in due:
            self._end(process)

    def _end(self, process: Process) -> None:
        if process.pid in self._signalled or self._is_filtering(process):
            return
        if process.program in _WRAPPERS:
            was_paused = process.pid in self._paused  # only then are all of its children known
            if not was_paused:
                self._paused.add(process.pid)
                send(signal.SIGSTOP, [process.pid])
            commands = self._commands_of(process)
            for command in commands:
                self._end(command)
            if commands or not was_paused:
                return
        self._signalled.add(process.pid)
        debug.log("sending SIGTERM to %s (%d)", process.program, process.pid)
        send(signal.SIGTERM, [process.pid])
        if process.pid in self._paused or process.is_stopped:
            send(signal.SIGCONT, [process.pid])

    def _commands_of(self, wrapper: Process) -> list[Process]:
        """Return a wrapper's children, less those that filter its own output, as after `exec > >(tee log)`."""
        children = (process for process in self._living.values() if process.parent == wrapper.pid)
        return [child for child in children if not (child.filters and child.filters in wrapper.outputs)]

    def _is_filtering(self, process: Process) -> bool:
        if not process.filters:
            return False
        if any(process.filters in other.outputs for other in self._living.values()):
            return True
        since = self._draining_since.setdefault(process.pid, time.monotonic())
        return time.monotonic() - since < _DRAIN_SECONDS


def describe(pids: Collection[int]) -> list[Process]:
    """Describe those of the processes that still live. Without /proc, a negative id names a process group."""
    if sys.platform != "linux":
        return [process for pid in pids for process in describe_group(-pid)]
    found = []
    for pid in pids:
        fields = status(pid)
        if not fields:
            continue
        has_handler = int(fields[_SIGCATCH]) & (1 << (signal.SIGTERM - 1))
        stdin = _link(pid, "fd/0")
        filters = stdin if stdin.startswith("pipe:") and not has_handler else ""
        program = os.path.basename(_link(pid, "exe"))
        outputs = (_link(pid, "fd/1"), _link(pid, "fd/2"))
        found.append(Process(pid, int(fields[1]), program, filters, outputs, fields[0] == STOPPED))
    return found


def describe_group(group: int) -> list[Process]:
    """Describe a process group's living members, from `ps`. It shows no pipes, so a `tee` is taken to filter all."""
    columns = [word for name in ("pid", "ppid", "pgid", "stat", "comm") for word in ("-o", f"{name}=")]
    listing = subprocess.run(["/bin/ps", "-A", *columns], capture_output=True, text=True, errors="replace").stdout
    found = []
    for line in listing.splitlines():
        pid, parent, its_group, state, *path = line.split(None, 4)
        if int(its_group) != group or state.startswith("Z"):
            continue
        program = os.path.basename("".join(path))
        if program == "tee":
            found.append(Process(int(pid), int(parent), program, filters="pipe"))
        else:
            found.append(Process(int(pid), int(parent), program, outputs=() if program in _WRAPPERS else ("pipe",)))
    return found


def _link(pid: int, name: str) -> str:
    with ignoring(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""
