"""The kinds that gangflow knows, and the checking of a file against them.

The inside of pod, Job and claim templates is checked against lightkube's models of Kubernetes' own types.
"""

import functools
import types
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from gangflow.kube.objects import Object, dig, random_suffix
from gangflow.manifests import reading, schema
from gangflow.manifests.kind import Kind
from gangflow.manifests.kinds import dl_operator, jax, mxnet, pytorch, tensorflow, xgboost
from gangflow.manifests.kinds.jobset.kind import JobSet
from gangflow.manifests.kinds.training.kind import TrainingKind
from gangflow.manifests.kinds.trainjob import runtimes
from gangflow.manifests.kinds.trainjob.kind import TrainJob
from gangflow.manifests.schema import Problem, Schema, join, suggest, walk, wrong_type

_KUBEFLOW = (tensorflow.TFJOB, pytorch.PYTORCHJOB, mxnet.MXJOB, xgboost.XGBOOSTJOB, jax.JAXJOB)
KINDS: tuple[Kind, ...] = (JobSet(), TrainJob(), *map(TrainingKind, _KUBEFLOW), *dl_operator.KINDS)
_OBJECT = schema.partial({"apiVersion": schema.text(), "kind": schema.text()}, "apiVersion", "kind")
_SCHEMA_TYPES = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}


class Document(NamedTuple):
    """One object of a file, with what is wrong with it."""

    where: str  # the file, and which of its documents if it has several
    content: Object  # as written, but with a name in place of `generateName`
    kind: Kind | None  # None for any other object, such as a ConfigMap or a runtime
    problems: list[Problem]

    @property
    def title(self) -> str:
        return f"{self.content['kind']} {dig(self.content, 'metadata', 'name') or ''}".strip()

    @property
    def is_runtime(self) -> bool:
        """Whether it is a TrainingRuntime or a ClusterTrainingRuntime."""
        return any(_is_of(kind, self.content) for kind in runtimes.KINDS.values())

    @property
    def is_valid(self) -> bool:
        return all(problem.is_warning for problem in self.problems)


def load(path: str) -> list[Document]:
    """Read and check every document of a file."""
    found = reading.documents(path)
    if len(found) == 1:
        return [examine(found[0], path)]
    return [examine(each, f"{path}, document {number}") for number, each in enumerate(found, start=1)]


def examine(content: Any, where: str) -> Document:
    """Check one document. A `generateName` in it is turned into a name."""
    document = functools.partial(Document, where, content)
    if not isinstance(content, dict):
        return Document(where, {}, None, [Problem("kind", "it is missing, as this is not a mapping of fields.")])
    faults = list(schema.check(_OBJECT, content))
    if faults:
        return document(None, faults)
    for kind in KINDS:
        if _is_of(kind, content):
            prefix = dig(content, "metadata", "generateName")
            if prefix and isinstance(prefix, str):
                content["metadata"]["name"] = content["metadata"].get("name") or prefix + random_suffix()
            return document(kind, _problems(kind, kind.defaulted(content)))
    for runtime_kind in runtimes.KINDS.values():
        if _is_of(runtime_kind, content):
            runtime = runtime_kind.defaulted(content)
            return document(None, _with_builtin_problems(runtime_kind.faults(runtime), runtime_kind.schema, runtime))
    return document(None, _near_misses(content["apiVersion"], content["kind"]))


def _is_of(kind: Kind | runtimes.RuntimeKind, content: Object) -> bool:
    return (kind.api_version, kind.name) == (content.get("apiVersion"), content.get("kind"))


def _problems(kind: Kind, job: Object) -> list[Problem]:
    faults = kind.faults(job)
    unsupported = [] if faults else [problem._replace(is_warning=True) for problem in kind.unsupported(job)]
    return _with_builtin_problems(faults, kind.schema, job) + unsupported


def _with_builtin_problems(faults: list[Problem], fields: Schema, document: Object) -> list[Problem]:
    said = {fault.path for fault in faults}
    return faults + [each for each in _builtin_problems(fields, document) if each.path not in said]


def _near_misses(api_version: str, name: str) -> list[Problem]:
    if name == "MPIJob":
        return [Problem("kind", "gangflow does not support MPIJob. Use a TrainJob, or Kubeflow's MPI operator.")]
    known: list[Kind | runtimes.RuntimeKind] = [*KINDS, *runtimes.KINDS.values()]
    versions = [kind.api_version for kind in known if kind.name == name]
    if versions:
        return [Problem("apiVersion", f"'{api_version}' is not supported for {name}. Use {' or '.join(versions)}.")]
    names = [kind.name for kind in known if kind.api_version == api_version]
    if names:
        return [Problem("kind", f"'{name}' is not supported in {api_version}. {suggest(name, names)}")]
    return []


def _builtin_problems(fields: Schema, document: Object) -> Iterator[Problem]:
    """Check Kubernetes' own types. An unknown field is only a warning: the cluster may be newer than the models."""
    from lightkube.models import autoscaling_v2, batch_v1, core_v1, meta_v1

    models = vars(autoscaling_v2) | vars(batch_v1) | vars(core_v1) | vars(meta_v1)
    for field, value, path in walk(fields, document):
        if "title" in field:
            yield from _check_builtin(models[field["title"]], value, path)


def _check_builtin(hint: Any, value: Any, path: str) -> Iterator[Problem]:
    is_model = hasattr(hint, "from_dict")
    wanted = "object" if is_model else _SCHEMA_TYPES.get(typing.get_origin(hint) or hint)
    fault = wrong_type(wanted, value) if wanted else None
    if fault:
        yield Problem(path, fault)
    elif wanted == "array":
        for index, item in enumerate(value):
            yield from _check_builtin(typing.get_args(hint)[0], item, f"{path}[{index}]")
    elif is_model:
        fields = _fields(hint)
        for key, item in value.items():
            if key not in fields:
                message = f"this field is unknown, and is kept as written. {suggest(key, fields)}"
                yield Problem(join(path, key), message, is_warning=True)
            elif item is not None:
                yield from _check_builtin(fields[key], item, join(path, key))
        for key in _required(hint):
            if value.get(key) is None:
                yield Problem(join(path, key), "it is missing. Add it.")


@functools.cache
def _fields(model: Any) -> dict[str, Any]:
    """Return a model's fields with their types. One that takes several, such as a port or a quantity, gets `Any`."""
    fields = {}
    for name, hint in typing.get_type_hints(model).items():
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        choices = [each for each in typing.get_args(hint) if each is not type(None)] if is_union else [hint]
        is_quantity = "Quantity" in str(model.__annotations__.get(name))
        fields[name] = choices[0] if len(choices) == 1 and not is_quantity else Any
    return fields


@functools.cache
def _required(model: Any) -> list[str]:
    return [name for name, hint in typing.get_type_hints(model).items() if type(None) not in typing.get_args(hint)]
