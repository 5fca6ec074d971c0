"""Helpers for Kubernetes objects, and the labels that the launcher, the operator and Argo's exports agree on.

Objects are plain dicts, so that no field is lost.
"""

import copy
import random
from datetime import datetime, timezone
from typing import Any

from gangflow.core import kube_values

MANAGED_BY = "app.kubernetes.io/managed-by"
OURS = {MANAGED_BY: "gangflow"}
QUEUE_LABEL = kube_values.QUEUE_LABEL
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"


Object = dict[str, Any]
INDEX = "batch.kubernetes.io/job-completion-index"
# of children; the others are v1
API_VERSIONS = {"Job": "batch/v1", "JobSet": "jobset.x-k8s.io/v1alpha2", "HorizontalPodAutoscaler": "autoscaling/v2"}


def name_of(item: Object) -> str:
    return str(item["metadata"]["name"])


def uid_of(item: Object) -> str:
    return str(item["metadata"]["uid"])


def labels_of(item: Object) -> dict[str, str]:
    return dig(item, "metadata", "labels") or {}


def annotations_of(item: Object) -> dict[str, str]:
    return dig(item, "metadata", "annotations") or {}


def dig(item: Any, *path: str) -> Any:
    """Return the value at that path, or None."""
    for key in path:
        item = item.get(key) if isinstance(item, dict) else None
    return item


def is_terminating(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def is_owned_by(item: Object, owner: Object) -> bool:
    return any(reference["uid"] == uid_of(owner) for reference in item["metadata"].get("ownerReferences", ()))


def true_condition(item: Object, *types: str) -> Object | None:
    """Return the first condition of one of these types that is true."""
    conditions = dig(item, "status", "conditions") or ()
    return next((found for found in conditions if found["type"] in types and found["status"] == "True"), None)


def phase_of(pod: Object) -> str:
    return dig(pod, "status", "phase") or "Pending"


def has_ended(pod: Object) -> bool:
    return phase_of(pod) in ("Succeeded", "Failed")


def containers_of(pod: Object) -> list[Object]:
    """Return the containers of a pod or a pod template, init containers first."""
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def container_statuses(pod: Object) -> list[Object]:
    return [*(dig(pod, "status", "initContainerStatuses") or ()), *(dig(pod, "status", "containerStatuses") or ())]


def restarts_of(pod: Object) -> int:
    return sum(status.get("restartCount", 0) for status in container_statuses(pod))


def includes(stored: Any, wanted: Any) -> bool:
    """Return whether they are equal, but for the defaults that the API server has added."""
    if isinstance(wanted, dict) and isinstance(stored, dict):
        return all(includes(stored.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(stored, list):
        return len(stored) == len(wanted) and all(map(includes, stored, wanted))
    return str(stored) == str(wanted)  # a quantity comes back as text


def random_suffix() -> str:
    """Return a suffix such as the API server puts after a `generateName`."""
    return "".join(random.choices("bcdfghjklmnpqrstvwxz2456789", k=5))


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def moment_of(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def reference_to(owner: Object) -> Object:
    """Return an owner reference that is just enough for dependants to be deleted with the owner."""
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name_of(owner), "uid": uid_of(owner)}


def owner_reference(owner: Object) -> Object:
    """Return the owner reference of a controller."""
    return reference_to(owner) | {"controller": True, "blockOwnerDeletion": True}


def new_child(owner: Object, kind: str, name: str, template: Object) -> Object:
    """Return a copy of the template, in the owner's namespace, and owned by it if the owner exists yet."""
    template = copy.deepcopy(template)
    given = template.pop("metadata", {})
    metadata = {"name": name} | {key: given[key] for key in ("labels", "annotations", "finalizers") if given.get(key)}
    if "namespace" in owner["metadata"]:
        metadata["namespace"] = owner["metadata"]["namespace"]
    if "uid" in owner["metadata"]:
        metadata["ownerReferences"] = [owner_reference(owner)]
    return {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, "spec": template["spec"]}


def mark(item: Object, labels: dict[str, str], annotations: dict[str, str] | None = None) -> None:
    """Set labels and annotations, over those that it has."""
    for key, added in (("labels", labels), ("annotations", annotations)):
        if added:
            item.setdefault("metadata", {})[key] = (dig(item, "metadata", key) or {}) | added
