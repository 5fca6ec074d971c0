"""The benchmark's namespace on the test cluster: where pods go, their name server, and the cut of a node's network.

A run's pods require an *anchor*, which is a pod on each node, to carry the run's label. Until the anchors have it, the
scheduler places none of them, so the benchmark can bind the first pods itself. The scheduler places all later ones.
"""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from gangflow.kube.objects import INDEX, dig, name_of, true_condition
from support import cluster as clusters

HEALTHY = "node1"  # has rank 0, and a spare
FAULTY = "node2"  # has rank 1
RUN_LABEL = "benchmark/run"
SHARED = "/shared"
# The cluster's own server caches for 30 s, which would keep the peers from finding a new pod of rank 0.
_COREFILE = ". {\n  kubernetes cluster.local in-addr.arpa {\n    kubeconfig /dns/kubeconfig test\n  }\n}\n"
# It mends the link when its standard input closes, and so however the benchmark ends.
_CUT = f"trap '' INT TERM HUP PIPE; ip link set {FAULTY} nomaster && echo cut; cat; ip link set {FAULTY} master lan"


class Testbed:
    def __init__(self, space):
        self.space = space
        self._anchors = {}  # by node
        self._is_ready = False
        self._await_nodes()
        self._name_server = self._start_name_server()

    def prepare(self):
        """Wait until both nodes start pods, which one that was silent does not do at once."""
        if self._is_ready:
            return
        self._await_nodes()
        for node in (HEALTHY, FAULTY):
            if node in self._anchors:
                self.space.http.delete(self.space.path_of(self._anchors[node]))
            self._anchors[node] = self._start_pod("anchor", node, {"command": ["sleep", "infinity"]})
        self._is_ready = True

    def pod_template(self, run, folder):
        """Return what all systems' pods have in common, apart from the image and the requests."""
        fields = {"POD_NAME": "metadata.name", "NODE_NAME": "spec.nodeName"}
        variables = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()]
        main = {
            "name": "main",
            "env": [*variables, {"name": "OMP_NUM_THREADS", "value": "1"}],
            "volumeMounts": [{"name": "shared", "mountPath": SHARED}],
        }
        anchors = {"matchLabels": {_anchor_label(run): "true"}}
        anchor = {"topologyKey": "kubernetes.io/hostname", "labelSelector": anchors}
        domains = [f"{self.space.name}.svc.cluster.local", "svc.cluster.local", "cluster.local"]
        spec = {
            "containers": [main],
            "volumes": [{"name": "shared", "hostPath": {"path": str(folder)}}],
            "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [anchor]}},
            "tolerations": [
                {
                    "key": f"node.kubernetes.io/{key}",
                    "operator": "Exists",
                    "effect": "NoExecute",
                    "tolerationSeconds": 0,
                }
                for key in ("unreachable", "not-ready")
            ],
            "dnsPolicy": "None",
            "dnsConfig": {
                "nameservers": [self._name_server],
                "searches": domains,
                "options": [{"name": "ndots", "value": "2"}],
            },
        }
        return {"metadata": {"labels": {RUN_LABEL: run}}, "spec": spec}

    def pods(self, run):
        """Return the run's pods, in the order of their indexes."""
        listed = self.space.ask("GET", self.space.path("Pod"), params={"labelSelector": f"{RUN_LABEL}={run}"})
        return sorted(listed["items"], key=lambda pod: int(pod["metadata"]["annotations"][INDEX]))

    def place(self, run, count):
        """Bind the run's first pods, and leave later ones to the scheduler."""
        self.space.until(lambda: len(self.pods(run)) >= count, 60)
        first, second, *spares = map(name_of, self.pods(run))
        self._bind(first, HEALTHY)
        self._bind(second, FAULTY)
        if spares:  # one that was up first might get a rank
            self.space.until(lambda: all(pod["status"]["phase"] == "Running" for pod in self.pods(run)[:2]), 60)
        for spare in spares:
            self._bind(spare, HEALTHY)
        for anchor in self._anchors.values():
            self.space.patch(anchor, metadata={"labels": {_anchor_label(run): "true"}}).raise_for_status()

    def clear(self):
        """Delete all runs' objects, and wait until their pods have ended."""
        for kind, version in (("JobSet", "jobset.x-k8s.io/v1alpha2"), ("Job", "batch/v1")):
            self.space.http.delete(self.space.path(kind, "", version), params={"propagationPolicy": "Background"})

        def are_gone():
            ours = {"labelSelector": RUN_LABEL, "gracePeriodSeconds": 1}
            return not self.space.ask("DELETE", self.space.path("Pod"), params=ours)["items"]

        self.space.until(are_gone, 120)

    @contextlib.contextmanager
    def node_cut_off(self):
        """Take the faulty node's link off the cluster's bridge, so that its packets are dropped with no answer."""
        self._is_ready = False
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["sh", "-c", _CUT], start_new_session=True, **pipes) as cutter:
            assert cutter.stdout.readline() == b"cut\n", f"the link of {FAULTY} could not be cut"
            yield

    def _await_nodes(self):
        def is_usable(name):
            node = self.space.ask("GET", f"/api/v1/nodes/{name}")
            return true_condition(node, "Ready") and not dig(node, "spec", "taints")

        self.space.until(lambda: is_usable(HEALTHY) and is_usable(FAULTY), 120)

    def _bind(self, pod, node):
        binding = {"metadata": {"name": pod}, "target": {"kind": "Node", "name": node}}
        self.space.ask("POST", f"{self.space.path('Pod', pod)}/binding", json=binding)

    def _start_name_server(self):
        """Return the address of a pod that runs the test cluster's CoreDNS with no cache."""
        project = self.space.project
        folder = project.home / "dns"
        folder.mkdir()
        (folder / "Corefile").write_text(_COREFILE)
        (folder / "kubeconfig").write_text(json.dumps(self.space.config))
        program = Path(shutil.which("coredns", path=self.space.variables["PATH"]))
        mounts = {"dns": folder, "tools": program.parent}
        container = {
            "command": ["/tools/coredns", "-conf", "/dns/Corefile"],
            "resources": {"requests": {"cpu": "0.05"}},  # or starting ranks would starve it
            "volumeMounts": [{"name": name, "mountPath": f"/{name}", "readOnly": True} for name in mounts],
        }
        volumes = [{"name": name, "hostPath": {"path": str(path)}} for name, path in mounts.items()]
        return self._start_pod("dns", HEALTHY, container, volumes)["status"]["podIP"]

    def _start_pod(self, name, node, container, volumes=()):
        spec = {
            "nodeName": node,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": clusters.IMAGE, **container}],
            "volumes": list(volumes),
        }
        metadata = {"name": f"{name}-{os.urandom(4).hex()}"}
        pod = self.space.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        self.space.until(lambda: self.space.read(pod)["status"]["phase"] == "Running", 120)
        return self.space.read(pod)


def _anchor_label(run):
    return f"anchors/{run}"
