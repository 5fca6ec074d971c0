"""Lets each Python of a script show its stack and collectives, open the debugger, and tell which files it died writing.

This file is copied onto the script's PYTHONPATH. It runs in whatever Python the command starts, and imports nothing of
ours, except in the Python that `task/held_python.py` has started.
"""

import fcntl
import os
import resource
import sys
from types import ModuleType


def _take_module(name: str) -> ModuleType:
    """Import a module of this folder, and leave no trace of it in `sys.modules`."""
    __import__(name)
    return sys.modules.pop(name)


def _hold_sentinels(folder: str) -> None:
    """Keep two files open, below and above the script's descriptors. `gang/durable/kernel.py` says what for."""
    held = []  # type: list[tuple[int, os.stat_result]]

    def open_one(end: str) -> int:
        path = os.path.join(folder, os.pardir, os.pardir, "sentinels", f"{os.getpid()}.{end}")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
        os.unlink(path)
        return descriptor

    def renew() -> None:
        """Open new sentinels. A fork must not keep its parent's, or they would outlast the parent."""
        try:
            while held:
                descriptor, status = held.pop()
                if os.path.samestat(os.fstat(descriptor), status):
                    os.close(descriptor)
            low = open_one("low")
            spare = open_one("high")
            limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 4096)
            high = fcntl.fcntl(spare, fcntl.F_DUPFD_CLOEXEC, limit - 8)
            os.close(spare)
            held.extend((descriptor, os.fstat(descriptor)) for descriptor in (low, high))
        except OSError:
            pass  # the agent then trusts less of what this process wrote last

    if sys.platform == "linux":
        renew()
        os.register_at_fork(after_in_child=renew)


def _offer_debugger(folder: str) -> ModuleType:
    """Have pdb's prompt appear on the run's terminal, and return the module that does it."""
    hook = _take_module("_gangflow_pdb_hook")
    hook.install(
        os.path.join(os.path.dirname(folder), "door"), lambda: hook.load(os.path.join(folder, "_gangflow_prompts.py"))
    )
    return hook


def _offer_collectives(folder: str) -> None:
    """Let the agent see this Python's collectives, if it ever makes a process group."""
    try:
        probe = _take_module("_gangflow_probe")
    except (ImportError, SyntaxError):
        return  # the gang is not watched, or this Python is too old
    probe.install(os.path.dirname(folder))


def _give_way() -> None:
    """Import the sitecustomize that this one hides, if there is one. This one's folder must be off the path."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this


def _hold(folder: str, notes: str, source: str, hold: str, environment: "dict[str, str]") -> None:
    """Load the script's libraries, and return when the next attempt begins. On any error the script must not run."""
    try:
        place = sys.path.index(folder)
        sys.path[place] = source
        __import__("gangflow")
        del sys.path[place]
        standby = __import__("gangflow.gang.forkserver.standby", fromlist=["*"])
        standby.hold_script(hold, notes, source, environment, _give_way)
        sys.path.insert(place, folder)
        for name in [name for name in sys.modules if name.partition(".")[0] == "gangflow"]:
            del sys.modules[name]
    except BaseException:
        os._exit(1)


def _serve_restarts(folder: str) -> bool:
    """Be a standby if this Python is one, and then take notes for the next. Return whether it was one.

    The variable is empty for notes alone.
    """
    environment = dict(os.environ)
    source, _, hold = os.environ.pop("GANGFLOW_STANDBY").rpartition("\n")
    notes = os.path.join(os.path.dirname(folder), "standby")
    if hold:
        _hold(folder, notes, source, hold, environment)
    _take_module("_gangflow_late_notes").watch(notes)
    return bool(hold)


if __name__ == "sitecustomize":
    _debugger = _offer_debugger(os.path.dirname(__file__))  # first, as a standby's libraries may load pdb
    _was_standby = "GANGFLOW_STANDBY" in os.environ and _serve_restarts(os.path.dirname(__file__))
    _hold_sentinels(os.path.dirname(__file__))
    _offer_collectives(os.path.dirname(__file__))
    _stack_hook = _take_module("_gangflow_stack_hook")
    sys.path.remove(os.path.dirname(__file__))
    if not _was_standby:
        _give_way()
    if os.path.exists(os.path.join(os.path.dirname(__file__), "post-mortem")):
        _debugger.catch_exceptions()
    if "from multiprocessing" not in " ".join(getattr(sys, "orig_argv", ())):  # its helpers only wait for work
        _stack_hook.install(os.path.dirname(os.path.dirname(__file__)))
