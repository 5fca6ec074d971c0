"""Has this process write its stacks to a file when its agent signals it, or when it crashes.

A script's Python gets a copy of this file beside its `sitecustomize`, so it imports nothing of ours. It starts no
thread, which a program could notice. `gang/agent/stacks.py` says when each signal is safe to send.
"""

import atexit
import faulthandler
import fcntl
import os
import signal
import sys

CRASH_FILE = "crash"  # in the agent's folder, and shared by the rank's processes
STACKS_FILE = "stacks"  # there too, with a dot and the process's id

# They are sent unasked, so they are ones that programs leave alone.
if sys.platform == "linux":
    ALL_THREADS = signal.SIGRTMAX - 5
    MAIN_THREAD = signal.SIGRTMAX - 6
    WAKE = signal.SIGRTMAX - 7
else:
    ALL_THREADS = signal.SIGUSR2
    MAIN_THREAD = signal.SIGEMT
    WAKE = signal.SIGIO


def install(folder: str) -> None:
    """Answer the agent of that folder from now on."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    faulthandler.enable(os.open(os.path.join(folder, CRASH_FILE), flags))
    stacks = os.open(os.path.join(folder, f"{STACKS_FILE}.{os.getpid()}"), flags)
    signal.signal(ALL_THREADS, lambda *_: faulthandler.dump_traceback(stacks))
    signal.siginterrupt(ALL_THREADS, False)
    signal.signal(WAKE, lambda *_: None)
    # As Python exits it takes the handlers away, and then a signal that is not ignored would kill.
    signal.signal(MAIN_THREAD, signal.SIG_IGN)
    faulthandler.register(MAIN_THREAD, stacks, all_threads=False)
    for number in (ALL_THREADS, WAKE):
        atexit.register(signal.signal, number, signal.SIG_IGN)
    # The agent signals only a process that holds this lock. It ends with an exec, as the handlers do.
    fcntl.lockf(stacks, fcntl.LOCK_EX)
