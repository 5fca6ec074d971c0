"""Installs the operator, and gives each scenario a namespace that is asked over HTTP."""

import contextlib
import json
import os
import socket
import subprocess
import threading
import time

import httpx2
import yaml

from gangflow.kube.actions import resource_of
from gangflow.kube.objects import dig, name_of, true_condition
from gangflow.manifests.operator.scope import HOME, NAME
from support import cluster as clusters
from support.manifests import container, template
from support.project import TOOL, Project
from support.proxy import Proxy

IMAGE = "local.test/operator:1"
ARBITRARY_UID = 1000680000  # as OpenShift gives one, which the image does not know


class Space(clusters.Namespace):
    """Asks over HTTP, since many scenarios that poll with kubectl would starve the cluster."""

    prefix = "gf-op"  # Metaflow's pods have their full DNS name as their host name, which leaves 14 characters

    def __init__(self, project, variables):
        super().__init__(project, variables)
        self.remarks = []  # shown with the scenario's result

    def path(self, kind, name="", api_version=""):
        return resource_of(kind, api_version).path(self.name, name)

    def path_of(self, item):
        return self.path(item["kind"], name_of(item), item["apiVersion"])

    def offer(self, item, **params):
        return self.http.post(self.path(item["kind"], "", item["apiVersion"]), json=item, params=params)

    def apply(self, item):
        response = self.offer(item, fieldValidation="Strict")
        assert response.is_success, response.text
        return response.json()

    def read(self, item):
        """None if it is gone."""
        response = self.http.get(self.path_of(item))
        return None if response.status_code == 404 else response.raise_for_status().json()

    def patch(self, item, **fields):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.http.patch(self.path_of(item), content=json.dumps(fields), headers=headers)

    def change(self, item, **spec):
        assert (response := self.patch(item, spec=spec)).is_success, response.text

    def remove(self, item, policy="Background"):
        self.ask("DELETE", self.path_of(item), params={"propagationPolicy": policy})

    def all(self, kind, api_version=""):
        listed = self.ask("GET", self.path(kind, "", api_version))
        return [item | {"kind": kind, "apiVersion": listed["apiVersion"]} for item in listed["items"]]

    def names(self, kind):
        return sorted(map(name_of, self.all(kind)))

    def running(self):
        return sorted(name_of(pod) for pod in self.all("Pod") if pod["status"]["phase"] == "Running")

    def log(self, pod):
        return self.http.get(self.path("Pod", pod) + "/log").text

    def until(self, condition, patience=180):
        deadline = time.monotonic() + patience
        while not (value := condition()):
            assert time.monotonic() < deadline, f"still not true: {condition}\n{self.kubectl('get', 'pods,events')}"
            time.sleep(0.5)
        return value

    def reaches(self, job, state):
        """The job, once that condition is true. Another end is a failure at once."""
        ending = self.until(
            lambda: true_condition(self.read(job), state, "Complete", "Completed", "Succeeded", "Failed")
        )
        assert ending["type"] == state, ending
        return self.read(job)

    def counts(self, jobset, counter):
        return sum(each[counter] for each in dig(self.read(jobset), "status", "replicatedJobsStatus") or ())

    def event(self, reason):
        return self.until(lambda: next((each for each in self.all("Event") if each["reason"] == reason), None))

    def record(self, kind):
        return History(self, kind)

    def pod(self, code, name="main", **spec):
        """A template whose code sees the project's folder as its own, and so can `wait_for` what the test `signals`."""
        main = container(code, name, workingDir="/test", volumeMounts=[{"name": "test", "mountPath": "/test"}])
        return template(main, volumes=[{"name": "test", "hostPath": {"path": str(self.project.folder)}}], **spec)

    def signal(self, name):
        self.project.write(name, "")

    def has(self, name):
        return (self.project.folder / name).exists()


class History:
    """Every change to the objects of a kind, from now on."""

    def __init__(self, space, kind):
        self._space, self._kind, self._changes = space, kind, []
        since = space.ask("GET", space.path(kind))["metadata"]["resourceVersion"]
        command = ["kubectl", "get", "--raw", f"{space.path(kind)}?watch=1&resourceVersion={since}"]
        watch = subprocess.Popen(command, env=os.environ | space.variables, stdout=subprocess.PIPE)
        space._undo.callback(lambda: (watch.kill(), watch.wait()))
        threading.Thread(target=self._follow, args=[watch.stdout], daemon=True).start()

    def changes(self):
        """Pairs of a type and an object, at least up to now."""
        present = {item["metadata"]["uid"] for item in self._space.all(self._kind)}
        self._space.until(lambda: self._changes and present <= {it["metadata"]["uid"] for _, it in self._changes})
        return list(self._changes)

    def added(self):
        return [item for change, item in self.changes() if change == "ADDED"]

    def _follow(self, lines):
        with lines:
            for event in map(json.loads, lines):
                self._changes.append((event["type"], event["object"]))


@contextlib.contextmanager
def new_space(folder, variables):
    with contextlib.closing(Space(Project(folder), variables)) as space:
        yield space


@contextlib.contextmanager
def applied(cluster, manifests):
    """CRDs concern every test, so this returns only when they are gone again."""
    try:
        cluster.kubectl("--namespace=", "apply", "-f", "-", stdin=manifests)
        cluster.wait_for_crds()
        yield
    finally:
        cluster.kubectl("--namespace=", "delete", "--ignore-not-found", "--wait=false", "-f", "-", stdin=manifests)
        for crd in cluster.get("crd"):
            if "deletionTimestamp" in crd["metadata"]:
                cluster.kubectl("delete", "--ignore-not-found", "crd", name_of(crd))


def crds(cluster, *options):
    return applied(cluster, cluster.project.tool("operator", "manifests", "--crds-only", *options).stdout)


@contextlib.contextmanager
def installed(cluster):
    """As a pod under its own service account, which must never be refused, and never crash."""
    cluster.kubectl("delete", "--ignore-not-found", "namespace", HOME)
    options = "--image", IMAGE, f"--run-as-user={ARBITRARY_UID}"
    with crds(cluster), applied(cluster, cluster.project.tool("operator", "manifests", *options).stdout):
        cluster.kubectl("-n", HOME, "label", "namespace", HOME, "pod-security.kubernetes.io/enforce=restricted")
        waited = cluster.kubectl("-n", HOME, "rollout", "status", "--timeout=90s", "deployment", NAME, check=False)
        assert "successfully" in waited, (
            f"`make images` builds {IMAGE}\n{cluster.kubectl('-n', HOME, 'describe', 'po')}"
        )
        yield
        (pod,) = cluster.get("pods", "-n", HOME)
        log = cluster.kubectl("-n", HOME, "logs", name_of(pod))
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0 and "Traceback" not in log, log


def bare_crds(cluster):
    """Install CRDs but no operator. JobSet's has no defaults here, as upstream's has few: its webhook fills them in."""
    options = "--crds-only", "--kinds=JobSet,PyTorchJob,JAXJob,TrainJob"
    definitions = list(yaml.safe_load_all(cluster.project.tool("operator", "manifests", *options).stdout))
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    definitions[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = anything
    return applied(cluster, yaml.safe_dump_all(definitions))


class Local:
    """`gangflow operator run` on this machine, for one namespace, behind a proxy of its own."""

    def __init__(self, space, *options, token=None):
        self.proxy = Proxy(space.config["clusters"][0]["cluster"]["server"])
        space._undo.callback(self.proxy.close)
        cluster = {**space.config["clusters"][0], "cluster": {"server": self.proxy.url}}
        user = space.config["users"][0] | ({"user": {"token": token}} if token else {})
        settings = space.config | {"clusters": [cluster], "users": [user]}
        config = space.project.write(f"config-{id(self)}", json.dumps(settings))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._address = f"127.0.0.1:{free.getsockname()[1]}"
        arguments = TOOL, "operator", "run", "--namespace", space.name, "--listen", self._address, *options
        self._start = lambda: space.project.command(*arguments, env={"KUBECONFIG": str(config)})
        self.start()

    def start(self):
        self.command = self._start()

    def get(self, path):
        return httpx2.get(f"http://{self._address}{path}", trust_env=False, timeout=60)

    def writes(self):
        """Since it started, but for the Lease and the questions about its permissions."""
        return [line for line in self.proxy.requests if is_write(line)]


def is_write(line):
    return not line.startswith("GET") and "/leases" not in line and "/selfsubjectaccessreviews" not in line
