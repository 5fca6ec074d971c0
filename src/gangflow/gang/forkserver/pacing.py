"""Has imports that nobody waits for give way to other processes.

A low priority would not do: no unprivileged process gets its priority back, and it counts only within one cgroup, so
not against another pod or a CPU limit. So the imports pause whenever they have had to wait for a core, as that shows
that others want it. On a machine with a core to spare they run at full speed.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

_SLICE_SECONDS = 0.02  # the least between two pauses
_PAUSE_FACTOR = 8  # which leaves the imports a tenth of a core that another process wants
_LONGEST_PAUSE_SECONDS = 1.0
_LOOK_SECONDS = 0.02


@contextlib.contextmanager
def paced(pace_file: str) -> Iterator[None]:
    """Pace the block's imports for as long as that file exists."""
    pacer = _Pacer(pace_file)
    sys.meta_path.insert(0, pacer)
    try:
        yield
    finally:
        sys.meta_path.remove(pacer)


class _Pacer:
    """A finder that finds nothing, and pauses between two modules."""

    def __init__(self, pace_file: str) -> None:
        self._pace_file = pace_file
        self._begin_slice()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        elapsed = time.monotonic() - self._began
        if elapsed < _SLICE_SECONDS:
            return
        used = time.process_time() - self._used
        waited = min(elapsed - used, used)  # a longer wait may have been for the disk
        end = time.monotonic() + min(_PAUSE_FACTOR * waited, _LONGEST_PAUSE_SECONDS)
        while end - time.monotonic() > _LOOK_SECONDS and os.path.exists(self._pace_file):
            time.sleep(_LOOK_SECONDS)
        self._begin_slice()

    def _begin_slice(self) -> None:
        self._began = time.monotonic()
        self._used = time.process_time()
