"""Short ways to write TrainJobs and their runtimes, for the operator's tests and its benchmark."""

from gangflow.manifests.kinds.trainjob.fields import API_VERSION, STEP
from support.manifests import container, entry, template

JOBSETS = "JobSet", "jobset.x-k8s.io/v1alpha2"


def step(name, pod=None, **fields):
    """A runtime's entry that a part of the TrainJob applies to."""
    made = entry(name, pod=pod or template(container(name=name)), **fields)
    made["template"]["metadata"] = {"labels": {STEP: "trainer" if name == "node" else name}}
    return made


def runtime(*entries, name="ours", jobset=None, **spec):
    spec |= {"template": {"spec": {"replicatedJobs": list(entries) or [step("node")], **(jobset or {})}}}
    spec.setdefault("mlPolicy", {"torch": {}})
    return {"apiVersion": API_VERSION, "kind": "TrainingRuntime", "metadata": {"name": name}, "spec": spec}


def trainjob(name="job", uses="ours", **spec):
    spec = {"runtimeRef": {"name": uses, "kind": "TrainingRuntime"}, **spec}
    return {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def patch(manager="kueue.x-k8s.io/manager", **pod):
    entries = [{"name": "node", "template": {"spec": {"template": {"spec": pod}}}}]
    return {"manager": manager, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": entries}}}}
