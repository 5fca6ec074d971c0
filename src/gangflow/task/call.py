"""The task process's side of `gangflow.call`: it lays the call out as a script, and reports what that leaves.

    WORK/call/       fetched once for the ranks of a pod or a laptop: the main file, the pickle and cloudpickle
    AGENT/returned/  one attempt of one rank: its value, or why it failed

`task/called.py` is the side of the script's Python.
"""

import fcntl
import functools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from gangflow.core.causes import Cause
from gangflow.core.location import CALL_MAIN, IMPORT_ROOT
from gangflow.core.records import CallSpec
from gangflow.store import archives
from gangflow.store.blobs import CHUNK, Blobs
from gangflow.task.agent_client import AgentClient

FOLDER_VARIABLE = "GANGFLOW_CALL_RETURNS_TO"
SPEC = "call.json"
PICKLE = "call.pickle"
VALUE = "value.pickle"
CAUSE = "cause.json"
FINISHED = "finished"  # the function's threads and exit hooks have ended too, and its files are closed
# It finds our own source even where the image has another gangflow, and leaves no other package hidden.
_MAIN = f"""import sys
sys.path.insert(0, {IMPORT_ROOT!a})
import gangflow
del sys.path[0]
__import__("gangflow.task.called").task.called.enter(globals())
"""


def main_file(agent_folder: str) -> Path:
    """Return the script that makes the call."""
    return Path(agent_folder).parent / "call" / CALL_MAIN


class CallAttempt:
    """One attempt of one rank's call, before and after its script."""

    def __init__(self, agent: AgentClient, call: CallSpec) -> None:
        self._agent = agent
        self._call = call
        self._main = main_file(agent.attempt_spec["folder"])
        self._returned = Path(agent.attempt_spec["folder"], "returned")

    @functools.cached_property
    def _blobs(self) -> Blobs:
        return Blobs(self._agent.records().store)

    def refusal(self) -> Cause | None:
        """Return why this Python cannot run the function, if it cannot."""
        wanted = self._call["python"]
        here = "{}.{}".format(*sys.version_info)
        if wanted in (None, here):
            return None
        return {
            "kind": "no_python",
            "message": f"the function was pickled by Python {wanted}, and this rank has Python {here}",
            "advice": f"Use an image with Python {wanted}, or call from Python {here}. "
            "A function that is imported from a module runs on either.",
        }

    def lay_out(self) -> None:
        """Fetch the call, unless a neighbour or an earlier attempt has, and tell the script where its value goes."""
        folder = self._main.parent
        spec = json.dumps(self._call)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / SPEC).exists() or (folder / SPEC).read_text() != spec:
                _renew(folder)
                archives.unpack(b"".join(self._blobs.read(self._call["cloudpickle"])), str(folder))
                self._blobs.read_to(self._call["pickle"], folder / PICKLE)
                self._main.write_text(_MAIN)
                (folder / SPEC).write_text(spec)  # last, as it says that the rest is there
        _renew(self._returned)
        os.environ[FOLDER_VARIABLE] = str(self._returned)

    def report(self, code: int) -> None:
        """Report the outcome of a script that has exited with that code. Raises StoreError."""
        value = self._returned / VALUE
        cause = self._returned / CAUSE
        # Gloo's threads now and then abort a Python that is being taken apart. That must not cost the work.
        if code == -signal.SIGABRT and (self._returned / FINISHED).exists() and value.exists():
            print("Python aborted as it exited, after the function had returned. Its value is kept.", file=sys.stderr)
            code = 0
        if cause.exists():
            self._agent.report_failure(json.loads(cause.read_bytes()))
        elif code:
            self._agent.report_exit(code)
        elif not value.exists():
            message = "its process exited with code 0 before the function returned"
            self._agent.report_failure({"kind": "exit_code", "message": message, "advice": "Return in place of that."})
        else:
            self._agent.report_saving()
            with value.open("rb") as file:
                ref = self._blobs.write(iter(lambda: file.read(CHUNK), b""))
            value.unlink()
            self._agent.report_result({"artifacts": {}, "value": ref})


def _renew(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
