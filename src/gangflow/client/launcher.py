"""A launcher as a subprocess, which is how `submit`, `call` and `Runner` start a run.

The caller's own process is thus never forked, and keeps its signal handlers. The launcher writes to files, so that a
run never waits for its reader.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gangflow.exception import GangflowError

POLL_SECONDS = 0.02
STREAMS = ("stdout", "stderr")
_ATTRIBUTES = "attributes"


class Launcher:
    """A launcher's process and its files, which are deleted along with this object."""

    _process: "subprocess.Popen[bytes]"

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gangflow-launcher-"))
        self._removal = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._printed = dict.fromkeys(STREAMS, 0)  # positions

    def path(self, name: str) -> Path:
        """Return the place for a file that the process is to read."""
        return self._folder / name

    def remove_files(self) -> None:
        self._removal()

    @property
    def attribute_file(self) -> str:
        """The path to give a flow as `--runner-attribute-file`."""
        return str(self._folder / _ATTRIBUTES)

    def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        captured: Sequence[str] = STREAMS,
        request: bytes | None = None,
        inherited: Sequence[int] = (),
    ) -> None:
        """Start the process. A stream that is not `captured` is the caller's own.

        `request` is written to its standard input, which stays open so that it can tell when the caller has ended.
        `inherited` are descriptors that it holds open.
        """
        with contextlib.ExitStack() as stack:
            files = {stream: stack.enter_context(open(self._folder / stream, "wb")) for stream in captured}
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE if request else subprocess.DEVNULL,
                stdout=files.get("stdout"),
                stderr=files.get("stderr"),
                env=env,
                cwd=cwd,
                pass_fds=inherited,
                start_new_session=True,  # or Ctrl-C would reach it twice, which skips the grace period
            )
        if request and self._process.stdin:
            self._process.stdin.write(request)

    def poll(self) -> int | None:
        """Return the exit code, or None while it runs."""
        return self._process.poll()

    def wait(self, timeout: float | None = None) -> int:
        """Return the exit code. Raises `subprocess.TimeoutExpired`."""
        code = self._process.wait(timeout)
        if self._process.stdin:
            self._process.stdin.close()
        return code

    def interrupt(self) -> None:
        """Do what Ctrl-C does."""
        self._process.terminate()

    def stop(self) -> None:
        """Do what Ctrl-C does, and wait: the launcher stops its tasks, and removes its pods."""
        self.interrupt()
        self.wait()

    def attributes(self) -> dict[str, Any] | None:
        """Return a flow's name, run id and store, once its run has begun."""
        text = self.text(_ATTRIBUTES) if (self._folder / _ATTRIBUTES).exists() else ""
        return dict(json.loads(text)) if text.endswith("\n") else None

    def text(self, stream: str) -> str:
        """Return all that it has written to a stream so far."""
        return (self._folder / stream).read_text("utf-8", errors="replace")

    def lines(self, stream: str, position: int = 0, with_unfinished: bool = True) -> Iterator[tuple[int, str]]:
        """Yield the whole lines from a position on, each with the position after it.

        With `with_unfinished`, a last line that lacks its end is included once the process has ended.
        """
        takes_unfinished = with_unfinished and self.poll() is not None
        with open(self._folder / stream, "rb") as file:
            file.seek(position)
            for line in file:
                if not line.endswith(b"\n") and not takes_unfinished:
                    return
                position += len(line)
                yield position, line.decode(errors="replace").removesuffix("\n")

    def polls(self) -> Iterator[None]:
        """Yield at short intervals, and for the last time after the process has ended."""
        while self.poll() is None:
            yield
            time.sleep(POLL_SECONDS)
        yield

    def print_until_end(self) -> None:
        """Copy its output to `sys.stdout` and `sys.stderr`, which are what a notebook shows."""
        for _ in self.polls():
            for stream in STREAMS:
                file = getattr(sys, stream)
                before = self._printed[stream]
                for position, line in self.lines(stream, before):
                    self._printed[stream] = position
                    print(line, file=file)
                if self._printed[stream] != before:
                    file.flush()  # not for each line, as a notebook sends a message for it


def check_stream(stream: str) -> None:
    if stream not in STREAMS:
        raise GangflowError(f"The stream must be 'stdout' or 'stderr', not {stream!r}.")
