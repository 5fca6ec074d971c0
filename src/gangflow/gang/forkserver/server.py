"""The fork server's process: it loads a flow's libraries once and forks on request, so that a process starts at once.

An agent has one to fork its tasks from, and the local back end has one to fork agents from. These hold:

- It runs none of the user's code, and has no threads and no event loop.
- It answers requests in order. A request to fork brings a socket, on which the child's id and later its exit code are
  reported.
- If it cannot load a flow's libraries as a fresh interpreter would, it replaces itself by one with `exec`, and keeps
  its control socket. A task's fork does the same if its files have changed since the load.
- A fork never returns into the server's loop. It leaves by `os._exit`, or by `Teardown`, which unwinds every frame.
- When its owner is gone, it kills all that descends from it.
"""

import hashlib
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from gangflow.core import debug, wire
from gangflow.core.debug import ignoring
from gangflow.core.folders import PRIVATE, UNSTORED
from gangflow.core.location import IMPORT_ROOT
from gangflow.core.main_file import without_collecting
from gangflow.gang import protocol
from gangflow.gang.agent import proctree
from gangflow.gang.forkserver.ending import Teardown, flush
from gangflow.gang.forkserver.libraries import Libraries, NeedsNewInterpreter
from gangflow.gang.forkserver.pacing import paced

_MAX_DESCRIPTORS = 8
# The functions that a fork can be asked to call.
STEP = "gangflow.task.main:run"
EXIT_HOOK = "gangflow.task.exit_hook:run"
SCRIPT = "gangflow.task.script:run"
AGENT = "gangflow.gang.agent.main:on_laptop"
_libraries: Libraries | None = None  # a fork server that descends from another inherits that one's


class Python(NamedTuple):
    """An interpreter in which gangflow's code can be started."""

    executable: str = sys.executable
    source: str = IMPORT_ROOT  # where it finds gangflow

    def command(self, entry: str, *arguments: Any) -> list[str]:
        """Return the command line that calls `module:function(*arguments)`."""
        boot = "import sys; sys.path[0] = sys.argv[1]; from gangflow.gang.forkserver.server import start; start()"
        return [self.executable, "-c", boot, self.source, entry, json.dumps(arguments)]

    def server_command(self, descriptor: int, folder: str, load: protocol.Load | None = None) -> list[str]:
        """Return the command line of a fork server that has that control socket."""
        return self.command(f"{__name__}:main", descriptor, folder, load)


def start() -> NoReturn:
    """Call the function that `Python.command` has named. It is the first code of such an interpreter."""
    sys.path.append(sys.path.pop(0))  # what lies beside our source must hide nothing
    entry, arguments = sys.argv[2:]
    _write_by_lines()
    sys.exit(_function(entry)(*json.loads(arguments)))


def main(descriptor: int, folder: str, load: protocol.Load | None) -> NoReturn:
    """Run a fork server in a fresh interpreter."""
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    serve(control, folder, load)


def fork() -> int:
    """Fork, with the standard streams flushed first so that nothing is written twice."""
    flush()
    return os.fork()


def serve(control: socket.socket, folder: str, load: protocol.Load | None = None) -> NoReturn:
    """Answer requests until the owner closes `control`. Only the server that forks agents has a `folder`."""
    global _libraries
    debug.disable()  # a fork of the launcher has its sink
    children: dict[int, socket.socket] = {}
    me = os.getpid()
    try:
        with without_collecting():
            _function(STEP)  # or each fork would import it
            if folder:
                _function(AGENT)
            hashlib.sha256()  # OpenSSL sets itself up on first use
        if not _libraries:
            _libraries = Libraries()
        libraries = _libraries
        if load:
            _load(libraries, load, control, folder)
        proctree.adopt_orphans()
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        inherited = {}
        for number in (signal.SIGCHLD, signal.SIGTERM):
            inherited[number] = signal.signal(number, lambda *_: None)
        poll = select.poll()
        for sock in (control, woken):
            poll.register(sock, select.POLLIN)
        while True:
            if control.fileno() not in dict(poll.poll()):
                woken.recv(4096)
                _reap(children)
                continue
            header, descriptors, _, _ = socket.recv_fds(control, wire.HEADER.size, _MAX_DESCRIPTORS)
            request: protocol.ToForkServer = wire.receive(control, header)
            if request["op"] == "load":
                _load(libraries, request, control, folder)
                continue
            if request["op"] != "fork":
                protocol.unknown(request)
                continue
            status = socket.socket(fileno=descriptors.pop(0))
            pid = fork()
            if not pid:
                signal.set_wakeup_fd(-1)
                for number, handler in inherited.items():
                    signal.signal(number, handler or signal.SIG_DFL)
                _become(me, libraries, request, descriptors, [control, woken, wake, status, *children.values()])
            children[pid] = status
            _report(status, {"op": "forked", "pid": pid})
            for descriptor in descriptors:
                os.close(descriptor)
    except ConnectionError:
        pass  # its owner has let go
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        if os.getpid() == me:  # or else a task is on its way out
            _end(children, folder)
    raise AssertionError("a fork has returned into its fork server")


def _end(children: dict[int, socket.socket], folder: str) -> NoReturn:
    """Kill every descendant, remove the folder, and exit."""
    proctree.send(signal.SIGKILL, [-pid for pid in children])
    deadline = time.monotonic() + 0.01  # most often all are ending already
    while not _reap(children) and time.monotonic() < deadline:
        time.sleep(0.0005)
    left = proctree.descendants()
    while left:
        proctree.send(signal.SIGKILL, left)
        left = proctree.descendants()
    if folder:
        remove_folder(folder)
    os._exit(0)


def _load(libraries: Libraries, request: protocol.Load, control: socket.socket, folder: str) -> None:
    """Load a flow's libraries. If this process cannot, a new interpreter takes its place, and its requests."""
    with ignoring(OSError):  # a task then says what is wrong with its working folder
        os.chdir(request["cwd"])
    try:
        with paced(request["pace_file"]):
            libraries.load(request["path"], request["settings"], request["usable"])
    except NeedsNewInterpreter as needs:
        control.set_inheritable(True)
        load: Any = {**request, "usable": needs.usable}
        load.pop("body", None)  # which the wire adds to every message, and a command line cannot hold
        os.execve(sys.executable, Python().server_command(control.fileno(), folder, load), libraries.environment)


def remove_folder(folder: str) -> None:
    """Remove a local run's folder, except for checkpoints of which the store has no copy."""
    checkpoints = os.path.join(folder, PRIVATE)
    with ignoring(OSError):
        if os.path.exists(os.path.join(folder, UNSTORED)) and os.listdir(checkpoints):
            for name in set(os.listdir(folder)) - {PRIVATE, UNSTORED}:
                shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
            return
    shutil.rmtree(os.path.realpath(folder), ignore_errors=True)
    with ignoring(OSError):
        os.unlink(folder)  # it is a link if the real one's path is too long for a socket


def _reap(children: dict[int, socket.socket]) -> bool:
    """Report the children that have ended, and say whether none is left."""
    ended = {}
    alone = False
    try:
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            ended[pid] = os.waitstatus_to_exitcode(wait_status)
    except ChildProcessError:
        alone = True
    is_known_alone = alone and sys.platform == "linux"  # only it adopts orphans
    for pid in ended.keys() & children.keys():
        with children.pop(pid) as status:
            _report(status, {"op": "exited", "code": ended[pid], "alone": is_known_alone})
    return alone


def _report(status: socket.socket, message: protocol.FromForkServer) -> None:
    with ignoring(OSError):
        status.sendall(wire.encode(message))


def _become(
    parent: int, libraries: Libraries, request: protocol.Fork, descriptors: list[int], others: Iterable[socket.socket]
) -> NoReturn:
    """Call the requested function in a new fork. One that runs the user's code ends the process itself."""
    code = 1
    try:
        for sock in others:
            sock.close()
        os.setsid()
        proctree.die_with_parent(parent)
        _write_by_lines()
        if request["entry"] == STEP and "standby" in request["arguments"]:
            from gangflow.gang.forkserver import standby  # few tasks last long enough

            standby.hold_step(libraries, descriptors[0], request["arguments"].pop("standby"))
        if request["entry"] in (STEP, EXIT_HOOK):
            _make_fresh(libraries, request["entry"], descriptors[0], request["variables"])
        code = _function(request["entry"])(*descriptors, **request["arguments"])
    except Teardown:
        raise
    except BaseException:
        sys.excepthook(*sys.exc_info())
    flush()
    os._exit(code)


def _make_fresh(libraries: Libraries, entry: str, connection: int, variables: dict[str, str]) -> None:
    """Make this fork as good as a fresh interpreter, or replace it by one."""
    if not libraries.are_current():
        os.set_inheritable(connection, True)
        os.execve(sys.executable, Python().command(entry, connection), libraries.environment | variables)
    libraries.renew()


def _function(entry: str) -> Any:
    module, _, function = entry.partition(":")
    return getattr(importlib.import_module(module), function)


def _write_by_lines() -> None:
    """Open the standard streams anew, since they may have been opened for a terminal or a file."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        stream = open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        stream.buffer.raw.name = f"<{name}>"  # type: ignore[attr-defined]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
