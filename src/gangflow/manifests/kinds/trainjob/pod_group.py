"""The PodGroup of a TrainJob whose runtime has a `podGroupPolicy`. It has the job's name."""

import math
from collections import Counter

from gangflow.kube import pod_groups
from gangflow.kube.objects import Object, dig, name_of, new_child
from gangflow.kube.queues import amount_of
from gangflow.manifests.kinds.jobset import startup
from gangflow.manifests.kinds.jobset.fields import pods_at_once
from gangflow.manifests.kinds.trainjob import fields
from gangflow.manifests.kinds.trainjob.jobset import scheduler_of


def build(job: Object, runtime: Object, jobset: Object) -> Object | None:
    """Return the group for the JobSet that the two come to, if the runtime asks for one."""
    scheduler = scheduler_of(runtime)
    if not scheduler:
        return None
    policy = runtime["spec"]["podGroupPolicy"]
    entries = _first_to_start(jobset["spec"])
    requests: Counter[str] = Counter()
    for entry in entries:
        for name, amount in _requests(fields.pod_of(entry)["spec"]).items():
            requests[name] += amount * _pods(entry)
    asked = pod_groups.Policy(
        members=sum(map(_pods, entries)),
        resources={name: _quantity(amount) for name, amount in sorted(requests.items())},
        timeout=dig(policy, "coscheduling", "scheduleTimeoutSeconds"),
    )
    metadata = new_child(job, pod_groups.KIND, name_of(job), {"spec": {}})["metadata"]
    templates = [fields.pod_of(entry) for entry in reversed(jobset["spec"]["replicatedJobs"])]
    group = scheduler.group(metadata, asked, [jobset, *templates])
    if dig(policy, "volcano", "networkTopology"):
        group["spec"]["networkTopology"] = policy["volcano"]["networkTopology"]
    return group


def _first_to_start(spec: Object) -> list[Object]:
    """Return the entries that wait for no other. A group that counted the rest could never be placed."""
    entries = [entry for entry in spec["replicatedJobs"] if not entry.get("dependsOn")]
    return entries[:1] if startup.is_in_order(spec) else entries


def _pods(entry: Object) -> int:
    return int(entry["replicas"]) * pods_at_once(entry["template"]["spec"])


def _requests(pod: Object) -> Counter[str]:
    """Return what a pod needs at its peak. Init containers run one by one, beside the sidecars started before them."""
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            running += _thousandths(container)
        else:
            peak |= running + _thousandths(container)
    for container in pod["containers"]:
        running += _thousandths(container)
    return running | peak


def _thousandths(container: Object) -> Counter[str]:
    """Return a container's requests, in thousandths so that they add up exactly. A limit stands in for a request."""
    asked = (dig(container, "resources", "limits") or {}) | (dig(container, "resources", "requests") or {})
    amounts = {name: amount_of(quantity) for name, quantity in asked.items()}
    return Counter({name: round(amount * 1000) for name, amount in amounts.items() if math.isfinite(amount)})


def _quantity(thousandths: int) -> str:
    return f"{thousandths}m" if thousandths % 1000 else str(thousandths // 1000)
