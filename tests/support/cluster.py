"""The cluster that GANGFLOW_TEST_CLUSTER names: `testcluster`, the project's own, or `kubeconfig`, any other."""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import httpx2
from lightkube import KubeConfig
from lightkube.config import client_adapter

from support.project import eventually

SCRIPT = str(Path(__file__).parents[1] / "cluster" / "testcluster")
KIND = os.environ.get("GANGFLOW_TEST_CLUSTER", "")
IS_OURS = KIND == "testcluster"
IMAGE = os.environ.get("GANGFLOW_TEST_IMAGE", "local.test/python:3.11" if IS_OURS else "python:3.11-slim")
TORCH_IMAGE = os.environ.get("GANGFLOW_TEST_FRAMEWORKS_IMAGE", "local.test/frameworks:1" if IS_OURS else "")
MXNET_IMAGE = os.environ.get("GANGFLOW_TEST_MXNET_IMAGE", "local.test/mxnet:1" if IS_OURS else "")
# Each node of the test cluster claims the machine's cores, so pods ask for little.
SMALL = {"GANGFLOW_KUBERNETES_CPU": "0.05", "GANGFLOW_KUBERNETES_MEMORY": "512", "GANGFLOW_KUBERNETES_DISK": "100"}
_CLONE_NEWNET = 0x40000000
# The kinds that tests list most. They are asked for over HTTP, since starting kubectl costs many times the request.
_COMMON_KINDS = {
    "pods": ("v1", "Pod"),
    "services": ("v1", "Service"),
    "secrets": ("v1", "Secret"),
    "configmaps": ("v1", "ConfigMap"),
    "events": ("v1", "Event"),
    "resourcequotas": ("v1", "ResourceQuota"),
    "serviceaccounts": ("v1", "ServiceAccount"),
    "jobs": ("batch/v1", "Job"),
    "cronjobs": ("batch/v1", "CronJob"),
}


@contextlib.contextmanager
def turn(alone):
    """One who waits to be alone holds the gate, and so is not overtaken for ever."""
    path = Path(tempfile.gettempdir(), "gangflow-test-cluster")
    with open(path.with_suffix(".lock"), "w") as lock:
        with open(path.with_suffix(".gate"), "w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def entered():
    """Put this thread, and all that it starts, on the cluster's network. Yields the variables to use there."""
    if not IS_OURS:
        yield {
            "PATH": os.environ["PATH"],
            "KUBECONFIG": os.environ.get("KUBECONFIG", str(Path.home() / ".kube/config")),
        }
        return
    inside = [SCRIPT, "run", "sh", "-c", "env -0; exec cat >&2"]
    with contextlib.ExitStack() as stack:
        holder = stack.enter_context(subprocess.Popen(inside, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        listed = holder.stdout.read().decode()
        assert listed, f"the test cluster is not up: run `{SCRIPT} up`"
        variables = dict(item.split("=", 1) for item in listed.split("\0") if item)
        home, there = (stack.enter_context(open(f"/proc/{who}/ns/net")) for who in ("thread-self", holder.pid))
        assert ctypes.CDLL(None).setns(there.fileno(), _CLONE_NEWNET) == 0
        stack.callback(ctypes.CDLL(None).setns, home.fileno(), _CLONE_NEWNET)
        variables.pop("AWS_CA_BUNDLE", None)  # a path on this machine, which would reach pods with the keys
        yield {key: value for key, value in variables.items() if key in ("PATH", "KUBECONFIG") or key[:4] == "AWS_"}


@functools.cache
def _flat_config(path, kubeconfig):
    command = ["kubectl", "config", "view", "--flatten", "--minify", "-o", "json"]
    return subprocess.check_output(command, env=os.environ | {"PATH": path, "KUBECONFIG": kubeconfig})


class Namespace:
    """A namespace of its own, which the project's kubeconfig and settings then point to."""

    prefix = "gangflow-test"

    def __init__(self, project, variables):
        self.project, self.variables = project, variables
        self.name = f"{self.prefix}-{os.urandom(4).hex()}"
        self._undo = contextlib.ExitStack()
        self.config = json.loads(_flat_config(variables["PATH"], variables["KUBECONFIG"]))
        self.config["contexts"][0]["context"]["namespace"] = self.name
        admin = KubeConfig.from_dict(self.config).get()
        self.http = httpx2.Client(**client_adapter.ConnectionParams(timeout=60).httpx_params(admin))
        self.ask("POST", "/api/v1/namespaces", json={"metadata": {"name": self.name}})
        self.use(self.config)
        project.env |= SMALL | {"GANGFLOW_KUBERNETES_CONTAINER_IMAGE": IMAGE}
        eventually(lambda: self.get("serviceaccounts"))

    def use(self, config):
        """Make this the project's kubeconfig. `kubectl` here stays the admin's."""
        path = self.project.home / "kubeconfig"
        path.write_text(json.dumps(config))
        self.project.env["KUBECONFIG"] = str(path)

    def kubectl(self, *arguments, stdin=None, check=True):
        done = subprocess.run(
            ["kubectl", "-n", self.name, *map(str, arguments)],
            env=os.environ | self.variables,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def ask(self, method, path, **options):
        response = self.http.request(method, path, **options)
        assert response.is_success, response.text
        return response.json()

    def get(self, kinds, *arguments):
        """The items of `kubectl get KINDS ARGUMENTS`."""
        plurals = kinds.split(",")
        if arguments or not all(plural in _COMMON_KINDS for plural in plurals):
            return json.loads(self.kubectl("get", kinds, *arguments, "-o", "json"))["items"]
        return [item for plural in plurals for item in self._list(plural)]

    def _collection(self, plural):
        version, _ = _COMMON_KINDS[plural]
        return f"/{'api' if version == 'v1' else 'apis'}/{version}/namespaces/{self.name}/{plural}"

    def _list(self, plural, **selectors):
        version, kind = _COMMON_KINDS[plural]
        items = self.ask("GET", self._collection(plural), params=selectors)["items"]
        for item in items:
            item["metadata"].pop("managedFields", None)  # as kubectl does
        return [{"apiVersion": version, "kind": kind, **item} for item in items]

    def create(self, api_version, kind, name, **fields):
        """An object that is deleted at the end, even if it lies outside the namespace."""
        body = json.dumps({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields})
        self.kubectl("create", "-f", "-", stdin=body)
        self.later("delete", "--ignore-not-found", "--wait=false", kind, name)

    def wait_for_crds(self):
        """`kubectl wait` fails on a CRD that is too new to have conditions."""

        def is_established(crd):
            conditions = crd.get("status", {}).get("conditions") or []
            return any(each["type"] == "Established" and each["status"] == "True" for each in conditions)

        eventually(lambda: all(map(is_established, self.get("crd"))), timeout=120)

    def later(self, *arguments):
        """A `kubectl` command that undoes something at the end."""
        self._undo.callback(self.kubectl, *arguments, check=False)

    def add_capacity(self, node, resource, amount):
        """Make a node offer an extended resource until the end, and return its name."""

        def patch(value):
            status = {key: {resource: value} for key in ("capacity", "allocatable")}
            return "patch", "node", node, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})

        self.kubectl(*patch(str(amount)))
        self.later(*patch(None))
        return resource

    def set_quota(self, pods):
        """Limit the namespace's pods, and return once that is in force."""
        quota = {"metadata": {"name": "pods"}, "spec": {"hard": {"pods": str(pods)}}}
        path = self._collection("resourcequotas")
        if self.get("resourcequotas"):
            headers = {"Content-Type": "application/merge-patch+json"}
            self.ask("PATCH", f"{path}/pods", content=json.dumps(quota), headers=headers)
        else:
            self.ask("POST", path, json=quota)
        eventually(lambda: self.get("resourcequotas")[0]["status"].get("hard") == quota["spec"]["hard"])

    def add_claim(self, name, folder):
        """The test cluster's nodes see this machine's files."""
        volume = f"{self.name}-{name}"
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        source = {"hostPath": {"path": str(folder), "type": "DirectoryOrCreate"}, "capacity": {"storage": "1Gi"}}
        self.create("v1", "PersistentVolume", volume, spec=shared | source)
        wanted = {"volumeName": volume, "resources": {"requests": {"storage": "1Gi"}}}
        self.create("v1", "PersistentVolumeClaim", name, spec=shared | wanted)
        self.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", f"pvc/{name}")

    def become(self, role):
        """Give the project a user who has only this role, in this namespace. Returns that user's kubeconfig."""
        self.create("v1", "ServiceAccount", "user")
        self.kubectl("create", "rolebinding", "user", role, f"--serviceaccount={self.name}:user")
        user = {**self.config["users"][0], "user": {"token": self.kubectl("create", "token", "user").strip()}}
        self.use(config := {**self.config, "users": [user]})
        return config

    def running_pods(self):
        return [pod for pod in self.get("pods") if pod["status"]["phase"] in ("Pending", "Running")]

    def pod(self, rank, step=""):
        """The name of that rank's running pod."""
        selector = f"batch.kubernetes.io/job-completion-index={rank}"

        def running():  # a task may begin before its pod's status says so
            listed = self._list("pods", labelSelector=selector, fieldSelector="status.phase=Running")
            pods = [pod["metadata"] for pod in listed]
            return [pod["name"] for pod in pods if "deletionTimestamp" not in pod and f"gf-{step}" in pod["name"]]

        (name,) = eventually(running)
        return name

    def use_s3(self):
        """Keep the project's runs in the test cluster's bucket."""
        keys = {key: value for key, value in self.variables.items() if key.startswith("AWS_")}
        endpoint = keys.pop("AWS_ENDPOINT_URL")
        self.ask("POST", self._collection("secrets"), json={"metadata": {"name": "s3"}, "stringData": keys})
        self.project.env |= keys | {
            "METAFLOW_DEFAULT_DATASTORE": "s3",
            "METAFLOW_DATASTORE_SYSROOT_S3": f"s3://test/{self.name}",
            "METAFLOW_S3_ENDPOINT_URL": endpoint,
            "METAFLOW_KUBERNETES_SECRETS": "s3",
        }

    def close(self):
        self.project.close()
        self._undo.close()
        soon = {"gracePeriodSeconds": 1, "propagationPolicy": "Background"}
        with contextlib.closing(self.http):
            for plural in ("jobs", "pods"):
                self.http.delete(self._collection(plural), params=soon)
            self.http.delete(f"/api/v1/namespaces/{self.name}")
