"""A stand-in for Kueue. It decides nothing: a test tells it which of the states in `SEEN` a job is in.

Its CRDs concern every namespace, so a test that installs it is marked `whole_cluster`.
"""

import base64
import contextlib
import hashlib
import http.server
import json
import ssl
import subprocess
import threading

from gangflow.kube.objects import annotations_of
from support.kueue_seen import CLUSTER_QUEUES, SEEN
from support.project import eventually

GROUP = "kueue.x-k8s.io"
VERSION = f"{GROUP}/v1beta2"
QUEUE = f"{GROUP}/queue-name"
_GATEWAY = "10.244.0.1"  # this machine, as the test cluster's API server sees it
_SCOPES = {"Workload": "Namespaced", "LocalQueue": "Namespaced"}
_SCOPES |= {"ClusterQueue": "Cluster", "WorkloadPriorityClass": "Cluster"}


def workload(state, owner=None, queue="q"):
    """A Workload as Kueue had it in that state, under the name that Kueue gives it."""
    owner = owner or {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job", "uid": "1"}}
    kind, name, uid = owner["kind"], owner["metadata"]["name"], owner["metadata"]["uid"]
    digest = hashlib.sha1("\n".join([kind, owner["apiVersion"].rpartition("/")[0], name, uid]).encode()).hexdigest()
    reference = {"apiVersion": owner["apiVersion"], "kind": kind, "name": name, "uid": uid}
    seen = SEEN[state]
    conditions = [dict(zip(("type", "status", "reason", "message"), it, strict=True)) for it in seen["conditions"]]
    return {
        "apiVersion": VERSION,
        "kind": "Workload",
        "metadata": {"name": f"{kind.lower()}-{name}-{digest[:5]}", "ownerReferences": [reference]},
        "spec": {"queueName": queue, "active": seen.get("active", True)},
        "status": {"conditions": conditions, **seen.get("status", {})},
    }


@contextlib.contextmanager
def installed(cluster):
    """Yields a `Kueue` for that namespace. As with the real one, `edit` may read its Workloads and LocalQueues."""
    rule = {"apiGroups": [GROUP], "resources": ["workloads", "localqueues"], "verbs": ["get", "list", "watch"]}
    about = {"name": "kueue-stand-in", "labels": {"rbac.authorization.k8s.io/aggregate-to-edit": "true"}}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": about, "rules": [rule]}
    objects = _listed(role, *(_crd(kind, scope) for kind, scope in _SCOPES.items()))
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.kubectl, "delete", "--ignore-not-found", "-f", "-", stdin=objects)
        cluster.kubectl("create", "-f", "-", stdin=objects)
        eventually(lambda: _served(cluster) == len(_SCOPES))
        yield Kueue(cluster, stack)


class Kueue:
    def __init__(self, cluster, stack):
        self._cluster = cluster
        self._stack = stack

    def add_queue(self, name="q", state="ready", **quotas):
        """A LocalQueue and its ClusterQueue, which by default covers only CPU and memory. `state=None`: it has none."""
        resources = [{"name": key, "nominalQuota": it} for key, it in ({"cpu": "1", "memory": "8Gi"} | quotas).items()]
        groups = [{"flavors": [{"name": "plain", "resources": resources}]}]
        objects = [_object("LocalQueue", name, spec={"clusterQueue": name})]
        if state:
            status = {"conditions": [CLUSTER_QUEUES[state]]}
            objects.append(_object("ClusterQueue", name, spec={"resourceGroups": groups}, status=status))
        self._apply(*objects)
        if name == "default":
            self._take_unqueued_jobs()

    def add_priority_class(self, name):
        self._apply(_object("WorkloadPriorityClass", name, value=100))

    def job(self, flow):
        """The Job of that flow or script, once there is one."""

        def found():
            return [it for it in self._cluster.get("jobs") if annotations_of(it).get("metaflow/flow_name") == flow]

        return eventually(found)[0]

    def put(self, item, state):
        """Give a job or a pod a Workload in that state, with its Event. A Job is resumed or suspended to match."""
        made = workload(state, item, item["metadata"]["labels"][QUEUE])
        objects = [made]
        if "event" in SEEN[state]:
            about = {"kind": "Workload", "name": made["metadata"]["name"], "namespace": self._cluster.name}
            event = dict(zip(("type", "reason", "message"), SEEN[state]["event"], strict=True))
            name = f"{about['name']}.{state.replace(' ', '-')}"
            objects.append(_object("Event", name, apiVersion="v1", involvedObject=about, **event))
        self._apply(*objects)
        if item["kind"] == "Job":
            change = json.dumps({"spec": {"suspend": state != "admitted"}})
            self._cluster.kubectl("patch", "job", item["metadata"]["name"], "-p", change, check=False)  # it may be gone

    def _apply(self, *objects):
        self._cluster.kubectl("apply", "--validate=false", "-f", "-", stdin=_listed(*objects))

    def _take_unqueued_jobs(self):
        """Serve the webhook by which a LocalQueue named `default` gets each Job that names no queue."""
        cluster = self._cluster
        key, certificate = cluster.project.home / "webhook.key", cluster.project.home / "webhook.crt"
        request = f"req -x509 -newkey ed25519 -nodes -subj /CN=webhook -addext subjectAltName=IP:{_GATEWAY}"
        subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        server = self._stack.enter_context(http.server.ThreadingHTTPServer((_GATEWAY, 0), _Webhook))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._stack.callback(server.shutdown)
        address = {"url": f"https://{_GATEWAY}:{server.server_port}", "caBundle": _base64(certificate.read_text())}
        hook = {
            "name": "jobs.kueue.test",
            "clientConfig": address,
            "rules": [{"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["jobs"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.name}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        cluster.create("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", cluster.name, webhooks=[hook])
        eventually(lambda: QUEUE in cluster.kubectl("create", "job", "a", "--image=a", "--dry-run=server", "-o=json"))


class _Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        labels = {QUEUE: "default"} | request["object"]["metadata"].get("labels", {})
        changes = {"/metadata/labels": labels, "/spec/suspend": True}
        patch = json.dumps([{"op": "add", "path": path, "value": value} for path, value in changes.items()])
        review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": _base64(patch)}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())

    def log_message(self, *arguments):
        pass


def _served(cluster):
    return len(
        json.loads(cluster.kubectl("get", "--raw", f"/apis/{VERSION}", check=False) or "{}").get("resources", ())
    )


def _crd(kind, scope):
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1beta2", "served": True, "storage": True, "schema": schema}
    spec = {"group": GROUP, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]}
    return _object("CustomResourceDefinition", f"{plural}.{GROUP}", apiVersion="apiextensions.k8s.io/v1", spec=spec)


def _object(kind, name, **fields):
    return {"apiVersion": VERSION, "kind": kind, "metadata": {"name": name}, **fields}


def _listed(*objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})


def _base64(text):
    return base64.b64encode(text.encode()).decode()
