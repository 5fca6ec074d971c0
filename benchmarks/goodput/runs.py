"""One run of the script under one system, the faults that can be done to it, and the run that is never disturbed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from gangflow.kube.objects import name_of

from . import log
from .systems import RANKS, SCRIPT
from .testbed import FAULTY, HEALTHY

_STOP_SECONDS = 8


class Run:
    """Its folder is the pods' shared volume, and keeps what is needed to see why a fault cost what it did."""

    def __init__(self, system, testbed, output):
        self.system = system
        self.name = f"{system.name}-{os.urandom(2).hex()}"
        self.folder = output / self.name
        self.folder.mkdir()
        self.record = {
            "system": system.name,
            "name": self.name,
            "step_seconds": None,
            "faults": [],
            "has_same_weights": None,
        }
        self._testbed = testbed
        self._space = testbed.space
        self._log = log.Log(self.folder / "log")
        self._launcher = None

    @property
    def steps(self):
        return self._log.read().steps

    def start(self):
        template = self._testbed.pod_template(self.name, self.folder)
        self._launcher = self.system.start(self._space, self.name, self.folder, template)
        self._testbed.place(self.name, RANKS + self.system.spares)

    def check_places(self):
        nodes = [self._rank(rank).node for rank in range(RANKS)]
        assert nodes == [HEALTHY, FAULTY], f"the ranks of {self.name} are on {nodes}"

    def strike(self, kind, undo):
        """Do a fault that concerns this run alone. One that lasts leaves its end in the exit stack `undo`."""
        victim = self._rank(0 if kind == "delete-rank-0" else 1)
        pod = self._space.path("Pod", victim.pod)
        match kind:
            case "exception":
                (self.folder / f"raise-{victim.process}").touch()
            case "kill":
                self._space.kubectl("exec", victim.pod, "--", "sh", "-c", f"kill -KILL {victim.pid}", check=False)
            case "delete" | "delete-rank-0":
                self._space.ask("DELETE", pod)
            case "evict":
                eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim.pod}}
                self._space.ask("POST", f"{pod}/eviction", json=eviction)
            case "bad-node":
                marker = self.folder / f"raise-{victim.node}"
                marker.touch()
                undo.callback(marker.unlink)

    def stop(self):
        """Keep the pods' and the launcher's output, and end the launcher."""
        try:
            (self.folder / "cluster.txt").write_text(self._space.kubectl("get", "pods,events", "-o=wide", check=False))
            for name in map(name_of, self._testbed.pods(self.name)):
                with contextlib.suppress(httpx2.TimeoutException):
                    output = self._space.http.get(f"{self._space.path('Pod', name)}/log", timeout=2)
                    (self.folder / f"{name}.txt").write_text(output.text)
        finally:
            if self._launcher:
                self._launcher.signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._launcher.process.wait(_STOP_SECONDS)
                self._launcher.signal(signal.SIGKILL)
                (self.folder / "launcher.txt").write_text(self._launcher.text)

    def _rank(self, rank):
        return self._log.read().ranks[rank]


def reference(steps):
    """Return the steps of an undisturbed run, in plain processes on this machine and without the sleep."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        command = [sys.executable, SCRIPT, "--shared", folder, "--checkpoints", folder, f"--steps={steps}", "--sleep=0"]
        ranks = []
        for rank in range(RANKS):
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | variables | {"RANK": str(rank)}))
            stack.callback(process.kill)
            ranks.append(process)
        for process in ranks:
            process.wait(300)
        made = log.Log(Path(folder, "log")).read().steps
    assert len(made) == steps, f"the undisturbed run made {len(made)} of {steps} steps"
    return made


def wait(condition, deadline, pause=0.2):
    """Return whether the condition became true before that time."""
    while not condition():
        if time.time() > deadline:
            return False
        time.sleep(pause)
    return True
