"""What of a TrainJob's runtime is set aside or refused on this machine."""

import copy
from collections.abc import Iterator

from gangflow.kube.objects import Object, annotations_of, containers_of, dig
from gangflow.manifests import schema
from gangflow.manifests.kinds.jobset.children import TOPOLOGY
from gangflow.manifests.kinds.trainjob import fields, jobset
from gangflow.manifests.kinds.trainjob.bound import BoundTrainJob
from gangflow.manifests.schema import Problem

_NO_IMAGE = "a laptop has no image to take it from. Add it, or run --with kubernetes."


def for_this_machine(kind: BoundTrainJob, job: Object) -> tuple[BoundTrainJob, list[str]]:
    """Return the kind without what only a cluster could honour, and the names of that. The job loses the same."""
    runtime = copy.deepcopy(kind.runtime)
    removed = ["podGroupPolicy"] if runtime["spec"].pop("podGroupPolicy", None) else []
    patches = [dig(patch, "trainingRuntimeSpec", "template") or {} for patch in job["spec"].get("runtimePatches", ())]
    for template in (runtime["spec"]["template"], *patches):
        for *parents, key in jobset.KIND.cluster_paths(template):
            del dig(template, *parents)[key]
            removed.append(key)
    for _, value, _ in schema.walk(fields.RUNTIME_SPEC, runtime["spec"]):
        if TOPOLOGY in annotations_of(value):
            del value["metadata"]["annotations"][TOPOLOGY]
            removed.append("exclusive placement")
    return BoundTrainJob(runtime), list(dict.fromkeys(removed))


def refusals(kind: BoundTrainJob, job: Object) -> Iterator[Problem]:
    """Yield a problem for each container that has no command."""
    for entry in kind.jobset(job)["spec"]["replicatedJobs"]:
        for container in containers_of(fields.pod_of(entry)):
            if container.get("command"):
                continue
            if fields.step_of(entry) == fields.TRAINER and container["name"] == fields.NODE:
                yield Problem("spec.trainer.command", f"it is missing, and {_NO_IMAGE}")
            else:
                message = f"the runtime's container '{container['name']}' has no command, and {_NO_IMAGE}"
                yield Problem("spec.runtimeRef", message)
