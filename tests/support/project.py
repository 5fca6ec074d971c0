"""A user's folder with a flow in it, and the commands that a user would type there."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import gangflow
from gangflow.store import catalog
from gangflow.store.folder import FolderStore

HEADER = """\
import json, os, signal, subprocess, sys, time
from gangflow import *


def result(value):
    print("RESULT " + json.dumps(value), flush=True)


"""
TOOL = str(Path(sys.executable).with_name("gangflow"))
# So that no library asks a cloud's metadata address where it is.
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}
MARK = "GANGFLOW_TEST_PROJECT"  # in the environment of every process that a project starts
_PACKAGE = Path(gangflow.__file__).parent
_OUR_FOLDERS = (
    re.escape(f"{_PACKAGE}/"),
    "/gangflow/(source|work/gangflow.zip)/",  # in a gang's pods
    "/gangflow/work/source/(gangflow/|__main__)",  # in a driver's pod and Argo's
    ".*/(site|dist)-packages/gangflow/",
)
_OUR_FILE = re.compile("|".join(_OUR_FOLDERS))


def our_frames(text):
    """The files of gangflow's own that tracebacks in the text name."""
    return [path for path in re.findall(r'File "([^"\n]+\.py)"', text) if _OUR_FILE.match(path)]


def eventually(condition, timeout=60, what=None):
    """The condition's first true value. One that is slow to ask is asked less often, to leave the CPU to the work."""
    deadline = time.monotonic() + timeout
    while True:
        asked = time.monotonic()
        value = condition()
        if value:
            return value
        answered = time.monotonic()
        assert answered < deadline, f"still not true after {timeout} s: {what() if what else condition}"
        time.sleep(min(0.05 + 4 * (answered - asked), 0.5))


def processes_with(variable):
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{variable}\0".encode() in file.read_bytes():
                found.append(int(file.parent.name))
    return sorted(found)


class Command:
    """A running or ended command. `text` is both of its streams, `stdout` and `stderr` one each."""

    def __init__(self, arguments, cwd, env, stdin=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(arguments, cwd=cwd, env=env, start_new_session=True, **pipes)
        with contextlib.suppress(BrokenPipeError), self.process.stdin:
            self.process.stdin.write((stdin or "").encode())
        self._lines = []
        self._readers = [threading.Thread(target=self._read, args=[n], daemon=True) for n in ("stdout", "stderr")]
        for reader in self._readers:
            reader.start()

    def _read(self, name):
        with getattr(self.process, name) as stream:
            for line in stream:
                self._lines.append((name, line.decode(errors="replace")))

    def _joined(self, *names):
        return "".join(line for name, line in list(self._lines) if name in names)

    text = property(lambda self: self._joined("stdout", "stderr"))
    stdout = property(lambda self: self._joined("stdout"))
    stderr = property(lambda self: self._joined("stderr"))
    code = property(lambda self: self.process.poll())

    @property
    def results(self):
        """What the steps passed to `result(...)`."""
        return [json.loads(found) for found in re.findall(r"RESULT (.*)", self.stdout)]

    @property
    def result(self):
        assert len(self.results) == 1, self.text
        return self.results[0]

    @property
    def run_id(self):
        return self.wait_for(r"Run \w+/(\d+)")[0]

    def wait_for(self, pattern, count=1, timeout=120):
        """The matches, once there are that many."""

        def matches():
            has_ended = self.code is not None and not any(reader.is_alive() for reader in self._readers)
            found = re.findall(pattern, self.text)
            assert len(found) >= count or not has_ended, f"ended without {count} of {pattern!r}:\n{self.text}"
            return found if len(found) >= count else None

        return eventually(matches, timeout, lambda: f"{count} of {pattern!r} in:\n{self.text[-5000:]}")

    def wait(self, code=0, timeout=240):
        """Assert the exit code, unless it is None, and that no traceback of ours was shown."""
        eventually(lambda: self.code is not None, timeout, lambda: f"the end of:\n{self.text[-5000:]}")
        for reader in self._readers:
            reader.join(30)
        assert code is None or self.code == code, f"exit code {self.code}:\n{self.text[-8000:]}"
        assert not our_frames(self.text), self.text[-8000:]
        return self

    def signal(self, number):
        """To the process group, as a terminal sends Ctrl-C."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Project:
    def __init__(self, folder):
        self.folder = Path(folder) / "project"
        self.home = Path(folder) / "home"
        for path in (self.folder, self.home):
            path.mkdir(parents=True)
        strays = [path for above in self.folder.parents for path in above.glob(".*flow") if path.is_dir()]
        assert not strays, f"{strays[0]} would be taken for the project's store or config; remove it"
        foreign = ("GANGFLOW_", "METAFLOW_", "AWS_", "AZURE_", "KUBE", "CUDA_", "PYTHONUNBUFFERED", "PYTHONDONTWRITE")
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
        self.env |= {"HOME": str(self.home), "GANGFLOW_USER": "tester", MARK: str(self.folder)}
        self.env |= {"OMP_NUM_THREADS": "1"} | NO_METADATA
        self._commands = []

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def flow(self, source, name="flow.py"):
        """Write a flow whose class is `F`, with the usual imports above and the call to it below."""
        return self.write(name, f'{HEADER}{textwrap.dedent(source)}\n\nif __name__ == "__main__":\n    F()\n')

    def command(self, *arguments, env=None, stdin=None):
        self._commands.append(Command([*map(str, arguments)], self.folder, self.env | (env or {}), stdin))
        return self._commands[-1]

    def start(self, *arguments, env=None, file="flow.py"):
        """`python flow.py ARGUMENTS`, in the background."""
        return self.command(sys.executable, file, *arguments, env=env)

    def run(self, *arguments, code=0, env=None, file="flow.py"):
        return self.start(*arguments, env=env, file=file).wait(code)

    def tool(self, *arguments, code=0, env=None, stdin=None):
        """`gangflow ARGUMENTS`."""
        return self.command(TOOL, *arguments, env=env, stdin=stdin).wait(code)

    def script(self, source, name="train.py"):
        return self.write(name, HEADER.replace("from gangflow import *\n", "") + textwrap.dedent(source))

    def launch(self, *arguments, env=None):
        """`gangflow run ARGUMENTS`, in the background."""
        return self.command(TOOL, "run", *arguments, env=env)

    def why(self):
        return json.loads(self.tool("why", "--json").stdout)

    def records(self, run="F"):
        """Of a run in the local store; by default the newest."""
        return catalog.find(FolderStore(str(self.folder / ".gangflow")), run)

    def processes(self):
        """Every living process that the project's commands have started, on Linux."""
        return processes_with(f"{MARK}={self.folder}")

    def close(self):
        for command in self._commands:
            if command.code is None:
                command.signal(signal.SIGKILL)
                command.process.wait()
