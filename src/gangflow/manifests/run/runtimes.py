"""Finds a TrainJob's runtime.

The first of these that has it counts: the file of `--runtime`, the job's own file, the cluster, and gangflow's built-in
runtimes. The cluster is asked only by a run that goes there.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gangflow.exception import GangflowError
from gangflow.kube.objects import Object, dig, name_of
from gangflow.manifests import catalog
from gangflow.manifests.kinds.trainjob import fields, rules, runtimes
from gangflow.manifests.schema import Problem, suggest

REFERENCE = "spec.runtimeRef.name"


class Runtime(NamedTuple):
    """A valid runtime, and where it was found."""

    written: Object
    origin: str  # what follows its title in a sentence
    is_from_file: bool = False
    is_on_cluster: bool = False  # whether the cluster's operator would use the same one

    def __str__(self) -> str:
        return f"the {self.written['kind']} {name_of(self.written)} {self.origin}"

    def defaulted(self) -> Object:
        return runtimes.KINDS[self.written["kind"]].defaulted(self.written)


def reference_of(job: Object) -> tuple[str, str]:
    """Return the kind and the name of the runtime that a valid TrainJob asks for."""
    reference = job["spec"]["runtimeRef"]
    return reference.get("kind") or fields.CLUSTER_RUNTIME, reference["name"]


def in_files(job: Object, documents: Sequence[catalog.Document], runtime_path: str | None) -> Runtime | None:
    """Return the job's runtime from the file of `--runtime`, or else from among the documents of its own."""
    kind, name = reference_of(job)
    if runtime_path:
        documents = catalog.load(runtime_path)
    named = [it for it in documents if it.is_runtime and dig(it.content, "metadata", "name") == name]
    found = [it for it in named if it.content["kind"] == kind]
    if len(found) > 1:
        raise GangflowError(f"{found[1].where}: the {kind} {name} is there twice. Keep one.")
    if named and not found:
        other = named[0].content["kind"]
        raise GangflowError(
            f"{named[0].where}: {name} is a {other}, and the job asks for a {kind}. Set spec.runtimeRef.kind: {other}."
        )
    if runtime_path and not found:
        titles = ", ".join(document.title for document in documents[:5]) or "nothing"
        raise GangflowError(f"{runtime_path}: it has {titles}, and the job asks for the {kind} {name}.")
    if not found:
        return None
    if not runtime_path and not found[0].is_valid:  # its errors are shown with the file's
        raise GangflowError(f"{found[0].where}: the TrainJob {name_of(job)} cannot use this runtime.")
    _raise_errors(found[0])
    return Runtime(found[0].content, f"from {runtime_path or 'the same file'}", is_from_file=True)


def examine(
    job: catalog.Document, documents: Sequence[catalog.Document], runtime_path: str | None
) -> tuple[Runtime | None, list[Problem]]:
    """Check a valid TrainJob against its runtime, with no cluster. One that only a cluster can have is a warning."""
    assert job.kind
    runtime = in_files(job.content, documents, runtime_path) or built_in(job.content)
    if not runtime:
        return None, [missing(job.content, has_asked_cluster=False)._replace(is_warning=True)]
    return runtime, mismatches(job.kind.defaulted(job.content), runtime)


def settled(from_file: Runtime | None, stored: Object | None) -> Runtime | None:
    """Return the runtime to use, given what the files and the cluster have."""
    if not stored:
        return from_file
    on_cluster = Runtime(stored, "from the cluster", is_on_cluster=True)
    if from_file:
        return from_file._replace(is_on_cluster=from_file.defaulted()["spec"] == on_cluster.defaulted()["spec"])
    _raise_errors(catalog.examine(stored, f"The cluster's {stored['kind']} {name_of(stored)}"))
    return on_cluster


def built_in(job: Object) -> Runtime | None:
    """Return the built-in runtime that a job asks for, if it is a TrainJob and asks for one."""
    if job["kind"] != fields.TRAINJOB:
        return None
    kind, name = reference_of(job)
    found = runtimes.built_in().get(name)
    return Runtime(found, "that is built into gangflow") if found and found["kind"] == kind else None


def mismatches(job: Object, runtime: Runtime) -> list[Problem]:
    """Return why a defaulted job cannot run with the runtime."""
    return rules.mismatches(job, runtime.defaulted())


def missing(job: Object, has_asked_cluster: bool) -> Problem:
    """Return the problem of a job whose runtime is nowhere."""
    kind, name = reference_of(job)
    places = "in this file, on the cluster or built in" if has_asked_cluster else "in this file or built in"
    hint = suggest(name, runtimes.built_in()) if kind == fields.CLUSTER_RUNTIME else ""
    near = hint if hint.startswith("Did you mean") else f"Built in are {', '.join(runtimes.built_in())}."
    fix = "Give its file with --runtime" + ("" if has_asked_cluster else ", or run --with kubernetes if it is there")
    return Problem(REFERENCE, f"no {kind} '{name}' is {places}. {fix}. {near}")


def _raise_errors(document: catalog.Document) -> None:
    if not document.is_valid:
        raise GangflowError("\n".join(f"{document.where}: {it}" for it in document.problems if not it.is_warning))
