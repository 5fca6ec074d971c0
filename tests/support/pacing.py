"""Lets xdist run more tests at once while those that run are waiting, and no more while they are computing.

Some tests compute for minutes, and others wait as long for a pod or a timeout. With few processes the cores are often
idle, and with many the computing tests starve each other until they time out. So there are many processes, and each
waits before a test until few tests are running or a core has time to spare.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

_ALWAYS = (os.cpu_count() or 1) + 1  # tests that may run however busy the cores are
_WINDOW_SECONDS = 0.5
_SPARE_CORES = 0.4
_POLL_SECONDS = 0.01
_STAT = Path("/proc/stat")


def of_worker(config):
    """The turn of a test in this pytest process, which has to wait only if it is one of xdist's."""
    if not hasattr(config, "workerinput"):
        return contextlib.nullcontext()
    return paced(Path(config.option.basetemp).parent, config.workerinput["workerid"])


@contextlib.contextmanager
def paced(folder, worker):
    """Wait for a test's turn. Each process locks a file of its own in the shared folder while its test runs."""
    with open(folder / f"{worker}.running", "w") as running:
        with open(folder / "next", "w") as gate:  # so that only one is let in for the same idle time
            fcntl.flock(gate, fcntl.LOCK_EX)
            _wait_for_room(folder)
            fcntl.flock(running, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(running, fcntl.LOCK_UN)  # a fork that the test has left would keep the lock


def _wait_for_room(folder):
    while _STAT.exists() and _is_crowded(folder):
        began = time.monotonic()
        idle = _idle_seconds()
        while time.monotonic() - began < _WINDOW_SECONDS:
            time.sleep(_POLL_SECONDS)
            if not _is_crowded(folder):
                return
        if _idle_seconds() - idle > _SPARE_CORES * (time.monotonic() - began):
            return


def _is_crowded(folder):
    return sum(map(_is_locked, folder.glob("*.running"))) >= _ALWAYS


def _is_locked(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _idle_seconds():
    """Of all cores together, since the machine started."""
    return int(_STAT.read_text().split()[4]) / os.sysconf("SC_CLK_TCK")
