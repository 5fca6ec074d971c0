"""The two kinds of runtime, and the runtimes that gangflow brings along."""

import functools
from dataclasses import dataclass

from gangflow.kube.api import Resource
from gangflow.kube.objects import Object
from gangflow.manifests import schema
from gangflow.manifests.kinds.trainjob import fields, rules
from gangflow.manifests.schema import Problem, Schema

# The frameworks' usual images. A job that needs other packages names its own in `spec.trainer.image`.
_IMAGES = {
    "torch": "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime",
    "jax": "nvcr.io/nvidia/jax:25.10-py3",
    "xgboost": "ghcr.io/kubeflow/trainer/xgboost-runtime",
}


@dataclass(frozen=True)
class RuntimeKind:
    """A kind of template for TrainJobs. It has a schema and rules as a `Kind` does, but nothing of it runs."""

    name: str
    is_namespaced: bool
    api_version: str = fields.API_VERSION

    @property
    def plural(self) -> str:
        return self.name.lower() + "s"

    @property
    def resource(self) -> Resource:
        return Resource(fields.GROUP, self.api_version.partition("/")[2], self.plural)

    @functools.cached_property
    def schema(self) -> Schema:
        metadata = schema.partial(
            schema.METADATA["properties"] | {"name": fields.RUNTIME_NAME}, "name", title="ObjectMeta"
        )
        parts = {"apiVersion": schema.text(), "kind": schema.text(), "metadata": metadata, "spec": fields.RUNTIME_SPEC}
        return schema.record(parts, "metadata", "spec")

    def defaulted(self, runtime: Object) -> Object:
        return dict(schema.with_defaults(self.schema, runtime))

    def faults(self, runtime: Object) -> list[Problem]:
        """Return what is wrong with a defaulted runtime."""
        return rules.runtime_faults(self.schema, runtime)


NAMESPACED = RuntimeKind(fields.RUNTIME, is_namespaced=True)
CLUSTER = RuntimeKind(fields.CLUSTER_RUNTIME, is_namespaced=False)
KINDS = {kind.name: kind for kind in (NAMESPACED, CLUSTER)}


def built_in() -> dict[str, Object]:
    """Return gangflow's own ClusterTrainingRuntimes by name, with no defaults filled in."""
    return {f"{framework}-distributed": _plain(framework, image) for framework, image in _IMAGES.items()}


def _plain(framework: str, image: str) -> Object:
    """Return a runtime that has a framework's policy and a trainer, and nothing else."""
    pod = {"spec": {"containers": [{"name": fields.NODE, "image": image}]}}
    job = {"metadata": {"labels": {fields.STEP: fields.TRAINER}}, "spec": {"template": pod}}
    return {
        "apiVersion": fields.API_VERSION,
        "kind": CLUSTER.name,
        "metadata": {"name": f"{framework}-distributed", "labels": {fields.FRAMEWORK: framework}},
        "spec": {
            "mlPolicy": {"numNodes": 1, framework: {}},
            "template": {"spec": {"replicatedJobs": [{"name": fields.NODE, "template": job}]}},
        },
    }
