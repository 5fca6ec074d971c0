"""Short ways to write TrainJobs and their runtimes."""

from support.manifests import container, template

API = "trainer.kubeflow.org/v1alpha1"
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"


def step(name, label=None, pod=None, job=None, **fields):
    """A replicated job of a runtime, whose container has its name."""
    marks = {"metadata": {"labels": {STEP: label}}} if label else {}
    spec = {"template": pod or template(container(name=name))} | (job or {})
    return {"name": name, "template": marks | {"spec": spec}, **fields}


def runtime(*entries, name="mine", kind="ClusterTrainingRuntime", jobset=None, **spec):
    made = {"replicatedJobs": list(entries) or [step("node", "trainer")], **(jobset or {})}
    spec = {"mlPolicy": {"torch": {}}, "template": {"spec": made}} | spec
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec}


def trainjob(of="mine", kind=None, name="job", **spec):
    reference = {"name": of} | ({"kind": kind} if kind else {})
    return {"apiVersion": API, "kind": "TrainJob", "metadata": {"name": name}, "spec": {"runtimeRef": reference} | spec}


def running(code, **trainer):
    """A `trainer` that runs this Python."""
    return {key: container(code)[key] for key in ("image", "command")} | trainer


def patch(pod, entry="node", manager="example.com/me"):
    entries = [{"name": entry, "template": {"spec": {"template": {"spec": pod}}}}]
    return {"manager": manager, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": entries}}}}
