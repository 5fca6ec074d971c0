"""Finds the one job in a file, and says what of the file cannot be run."""

from collections.abc import Iterable
from typing import NamedTuple

from gangflow.exception import GangflowError
from gangflow.kube.objects import Object, dig, name_of
from gangflow.manifests import catalog
from gangflow.manifests.kind import Kind
from gangflow.manifests.kinds.trainjob.bound import BoundTrainJob
from gangflow.manifests.kinds.trainjob.kind import TrainJob
from gangflow.manifests.run import runtimes
from gangflow.manifests.run.runtimes import Runtime
from gangflow.manifests.schema import Problem

_WRITTEN_METADATA = ("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences")


class Manifest(NamedTuple):
    """The one valid job of a file."""

    where: str
    kind: Kind
    written: Object
    warnings: list[Problem]
    others: list[str]  # the file's other objects, but for runtimes
    runtime: Runtime | None = None  # a TrainJob's; `workload.with_runtime` finds one that is in no file

    @property
    def title(self) -> str:
        return f"{self.kind.name} {name_of(self.written)}"

    def job(self, namespace: str | None = None) -> Object:
        """Return the job with its defaults, and without what only a stored object has."""
        job = self.kind.defaulted(self.written)
        metadata = {key: value for key, value in job["metadata"].items() if key in _WRITTEN_METADATA}
        job["metadata"] = metadata | ({"namespace": namespace} if namespace else {})
        job.pop("status", None)
        return job

    def as_recorded(self) -> Object:
        """Return what a rerun is to read. A runtime that came from no file is looked up again then."""
        if not self.runtime or not self.runtime.is_from_file:
            return self.written
        return {"apiVersion": "v1", "kind": "List", "items": [self.written, self.runtime.written]}

    def bound_to(self, runtime: Runtime) -> "Manifest":
        """Return the TrainJob with that runtime, or raise if the two cannot run together."""
        self.refuse(runtimes.mismatches(self.job(), runtime))
        if dig(self.written, "spec", "trainer", "numNodes") == 0:
            self.refuse([Problem("spec.trainer.numNodes", "it is 0, so nothing would train. Set 1 or more.")])
        bound = self._replace(kind=BoundTrainJob(runtime.defaulted()), runtime=runtime)
        bound.refuse_if_empty()
        return bound

    def refuse_if_empty(self) -> None:
        if not any(child["kind"] in ("Pod", "Job") for child in self.kind.children(self.job())):
            self.refuse([Problem("spec", "it has no replicas, and so would never end. Add one.")])

    def refuse(self, problems: Iterable[Problem]) -> None:
        """Raise if there are any problems."""
        lines = [f"{self.where}: {problem}" for problem in problems]
        if lines:
            raise GangflowError("\n".join(lines))


def choose(path: str, runtime_path: str | None = None) -> Manifest:
    """Return the file's job, or raise if it has not exactly one that can run. `runtime_path` is from `--runtime`."""
    documents = load(path)
    errors = [f"{it.where}: {each}" for it in documents for each in it.problems if not each.is_warning]
    if errors:
        raise GangflowError("\n".join(errors))
    jobs = [document for document in documents if document.kind]
    if not jobs:
        raise GangflowError(f"{path}: it has a runtime, but no job. Run a TrainJob's file with --runtime {path}.")
    job, *more = jobs
    if more:
        titles = ", ".join(document.title for document in (job, *more))
        raise GangflowError(f"{path}: it has several jobs ({titles}), and a run has one. Give each a file.")
    assert job.kind
    others = [document.title for document in documents if not document.kind and not document.is_runtime]
    manifest = Manifest(job.where, job.kind, job.content, job.problems, others)
    if isinstance(job.kind, TrainJob):
        runtime = runtimes.in_files(job.content, documents, runtime_path)
        return manifest.bound_to(runtime) if runtime else manifest
    if runtime_path:
        raise GangflowError(f"--runtime is for a TrainJob, and {path} has a {job.kind.name}. Leave it out.")
    manifest.refuse_if_empty()
    return manifest


def load(path: str) -> list[catalog.Document]:
    """Return the file's documents, or raise if none is a job or a runtime, or has a problem."""
    documents = catalog.load(path)
    if not any(document.kind or document.is_runtime or document.problems for document in documents):
        found = ", ".join(document.title for document in documents[:5]) or "nothing"
        kinds = ", ".join(dict.fromkeys(kind.name for kind in catalog.KINDS))
        raise GangflowError(f"{path}: it has {found}, but no job. The kinds of job are {kinds}.")
    return documents
