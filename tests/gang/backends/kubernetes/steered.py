"""A light script in pods that a test steers and observes through a shared folder, so that it needs no launcher."""

import json
import os
from typing import NamedTuple
from unittest import mock

from gangflow.gang.backends.kubernetes.render import node_of
from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from gangflow.kube.api import PODS
from gangflow.kube.objects import is_terminating, name_of
from gangflow.store import catalog
from support.project import eventually

from ....deploy.driving import store_of

REPORT = """
def report(step):
    names = "TORCHELASTIC_RESTART_COUNT", "RANK", "WORLD_SIZE"
    line = [*(int(os.environ[name]) for name in names), os.environ["METAFLOW_KUBERNETES_POD_NAME"], step]
    with open("/shared/reports", "a") as file:
        file.write(json.dumps(line) + "\\n")


def steps_after(step):
    while not os.path.exists("/shared/end"):
        if os.path.exists(f"/shared/step-{step + 1}"):
            step += 1
            yield step
            open(f"/shared/saved-{step}", "w").close()
        time.sleep(0.1)
"""
SCRIPT = f"""{REPORT}

folder = os.environ["GANGFLOW_CHECKPOINT_DIR"]
first = len(os.listdir(folder))
report(first)
if os.environ["RANK"] == "0":
    for step in steps_after(first):
        with open(f"{{folder}}/step-{{step}}.ckpt", "w") as file:
            file.write(str(step))
while not os.path.exists("/shared/end"):
    time.sleep(0.1)
"""
PATIENCE = 180


class Attempt(NamedTuple):
    pods: list[str]  # by rank
    step: int  # that every rank began from


class Steered:
    def __init__(self, project, cluster, **spec):
        """`spec` is added to that of each pod."""
        self._project = project
        self._cluster = cluster
        self._folder = project.home / "shared"
        self._folder.mkdir()
        self._folder.chmod(0o777)
        self._step = 0
        (self._folder / "reports").touch()
        (self._folder / "reports").chmod(0o666)
        spec["volumes"] = [{"name": "shared", "hostPath": {"path": str(self._folder)}}]
        spec["containers"] = [{"name": "main", "volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}]
        project.env["GANGFLOW_KUBERNETES_POD_OVERLAY"] = json.dumps({"spec": spec})
        project.script(SCRIPT)
        self.launcher = None

    def launch(self, *options):
        common = "--with", "kubernetes", "--env", "GANGFLOW_STANDBY_AFTER=0"
        self.launcher = self._project.launch(*common, *options, "train.py")
        return self.launcher

    def attempt(self, number):
        """Once all of its ranks run."""

        def reports():
            found = sorted(report for report in self._reports() if report[0] == number)
            return found if found and len(found) == found[0][2] else None

        found = self.until(reports)
        (step,) = {report[4] for report in found}
        return Attempt([report[3] for report in found], step)

    @property
    def attempts(self):
        return len({report[0] for report in self._reports()})

    def save(self):
        """Have the ranks train one step, and save."""
        self._step += 1
        (self._folder / f"step-{self._step}").touch()
        self.until((self._folder / f"saved-{self._step}").exists)

    def end(self):
        (self._folder / "end").touch()

    def pods(self, count):
        """The gang's running pods by their places, once there are that many."""

        def running():
            pods = [pod for pod in self._cluster.get("pods") if pod["status"]["phase"] == "Running"]
            pods = [pod for pod in pods if not is_terminating(pod) and name_of(pod).startswith("gf-train")]
            return len(pods) == count and {node_of(pod): name_of(pod) for pod in pods}

        return self.until(running)

    def delete(self, *pods):
        for pod in pods:
            self._cluster.ask("DELETE", PODS.path(self._cluster.name, pod))

    def records(self, name="train"):
        if "METAFLOW_DATASTORE_SYSROOT_S3" not in self._project.env:
            return self._project.records(name)
        keys = {key: value for key, value in self._project.env.items() if key.startswith("AWS_")}
        with mock.patch.dict(os.environ, keys):
            return catalog.find(store_of(self._cluster), name)

    def leader(self, attempt):
        """The name of its pod."""
        start = self.records().start("train", attempt).require()
        return start.get("leader", start["members"][0])["kubernetes-pod-name"]

    def causes(self, name="train"):
        return [verdict["cause"] and verdict["cause"]["kind"] for verdict in self.records(name).verdicts("train")]

    def until(self, condition):
        return eventually(condition, PATIENCE, self._transcript)

    def _transcript(self):
        pods = self._cluster.kubectl("get", "pods", "-o", "wide")
        logs = self._cluster.kubectl("logs", "-l", GANG_LABEL, "--prefix", "--tail=30", check=False)
        return f"{self._reports()}\n{self.launcher.text[-6000:]}\n{pods}{logs}"

    def _reports(self):
        return [json.loads(line) for line in (self._folder / "reports").read_text().splitlines()]
