"""Asks a rank's Pythons for their stacks, by the signals that `gang/hangs/stack_hook.py` handles.

Reading the frames of a thread while it runs Python can crash the process, and `faulthandler`'s own handler does not
wait for the GIL. So there are up to three steps:

1. `ALL_THREADS` has a handler in Python, which holds the GIL as it reads. The main thread runs it when it can.
2. A main thread that has taken that signal and does not answer is in native code, so its own frames stand still.
   `MAIN_THREAD` has `faulthandler` write those alone.
3. If they show a wait for another thread, the other threads matter most. `WAKE` interrupts the wait, and the first
   handler then runs. No other wait is interrupted on purpose, since native code may take that for an error.
"""

import asyncio
import fcntl
import os
import re
from pathlib import Path

from gangflow.core.aio import all_of
from gangflow.core.debug import ignoring
from gangflow.gang.agent import proctree
from gangflow.gang.hangs.stack_hook import ALL_THREADS, MAIN_THREAD, STACKS_FILE, WAKE

_PAUSE_SECONDS = 0.05
_LOOKS = 40  # for each answer
_LOOKS_FOR_PYTHON = 3  # after the signal was taken
_WAITS_FOR_THREAD = re.compile(r'\AStack .*\n  File ".*/threading\.py"')
_DUMP_OF_ALL = re.compile(r"(?ms)^(?:Current thread|Thread) .*")


def files(folder: str) -> dict[int, Path]:
    """Return the file of each Python that has installed the hook in this attempt, by its process id."""
    return {int(path.suffix[1:]): path for path in Path(folder).glob(f"{STACKS_FILE}.*")}


async def dump(folder: str) -> str:
    """Return the stacks as `faulthandler` writes them. The oldest process is last, as its main thread is."""
    living = [(pid, path) for pid, path in files(folder).items() if _is_locked(path)]
    living.sort(key=lambda each: _started(each[0]), reverse=True)
    return "\n".join(await all_of(_dump_of(pid, path) for pid, path in living))


async def _dump_of(pid: int, path: Path) -> str:
    os.truncate(path, 0)
    proctree.send(ALL_THREADS, [pid])
    if not await _until_taken(pid):
        return ""
    text = await _answer(path, _LOOKS_FOR_PYTHON)
    if text or not _is_locked(path):
        return text
    proctree.send(MAIN_THREAD, [pid])
    text = await _answer(path, _LOOKS)
    late = _DUMP_OF_ALL.search(text)
    if late:
        return late[0]
    if not _WAITS_FOR_THREAD.match(text) or not _is_locked(path):
        return text
    os.truncate(path, 0)
    proctree.send(WAKE, [pid])
    return await _answer(path, _LOOKS) or text


async def _until_taken(pid: int) -> bool:
    """Wait until the process has taken `ALL_THREADS`. One that is stopped or gets no CPU may be at any instruction."""
    for _ in range(_LOOKS):
        if not proctree.is_pending(ALL_THREADS, pid):
            return True
        await asyncio.sleep(_PAUSE_SECONDS)
    return False


async def _answer(path: Path, looks: int) -> str:
    """Return the file's text once it has stopped growing, or nothing if it is still empty after so many looks."""
    before = 0
    for look in range(1, _LOOKS + 1):
        await asyncio.sleep(_PAUSE_SECONDS)
        size = path.stat().st_size
        if size == before and (size or look >= looks):
            break
        before = size
    return path.read_text("utf-8", "replace") if before else ""


def _is_locked(path: Path) -> bool:
    with path.open() as file, ignoring(BlockingIOError, PermissionError):
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    return True


def _started(pid: int) -> tuple[int, int]:
    """Return a key that sorts processes as they were started."""
    fields = proctree.status(pid)
    return int(fields[proctree.START_TIME]) if fields else 0, pid
