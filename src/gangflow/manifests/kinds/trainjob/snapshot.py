"""The ConfigMap in which a TrainJob keeps its runtime as it first found it, so that later edits reach only new jobs."""

import json

import yaml

from gangflow.kube.objects import Object, annotations_of, dig, labels_of, mark, name_of, owner_reference
from gangflow.manifests import reading

_KEY = "runtime"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def reference(job: Object) -> Object:
    metadata = {"name": f"{name_of(job)}-runtime-snapshot", "namespace": job["metadata"]["namespace"]}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def take(job: Object, runtime: Object) -> Object:
    """Return the job's snapshot of that runtime."""
    kept = {key: runtime[key] for key in ("apiVersion", "kind", "spec")}
    kept["metadata"] = {key: value for key, value in runtime["metadata"].items() if key in ("name", "namespace")}
    annotations = {key: value for key, value in annotations_of(runtime).items() if key != _LAST_APPLIED}
    mark(kept, labels_of(runtime), annotations)
    unshared = json.loads(json.dumps(kept))  # or YAML would have anchors
    snapshot: Object = reference(job) | {
        "immutable": True,
        "data": {_KEY: yaml.dump(unshared, Dumper=yaml.CSafeDumper)},
    }
    snapshot["metadata"]["ownerReferences"] = [owner_reference(job)]
    return snapshot


def runtime_in(snapshot: Object, job: Object) -> Object | None:
    """Return the runtime that a snapshot holds, if that is the one that the job names."""
    wanted = job["spec"]["runtimeRef"]
    for found in reading.yaml_objects(dig(snapshot, "data", _KEY) or ""):
        if (found.get("kind"), dig(found, "metadata", "name")) == (wanted["kind"], wanted["name"]):
            return found
    return None
