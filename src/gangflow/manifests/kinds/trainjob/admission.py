"""The rules in CEL by which the API server admits a TrainJob or a runtime, and a change to a TrainJob."""

from collections.abc import Iterator, Mapping

from gangflow.manifests.cel import Rule, fixed, optional_list, optional_text
from gangflow.manifests.kinds.trainjob import fields, rules

_POD_PATCH = "spec.runtimePatches.*.trainingRuntimeSpec.template.spec.replicatedJobs.*.template.spec.template.spec"
_SET_ONCE = (
    "serviceAccountName",
    "volumes",
    "imagePullSecrets",
    "securityContext",
    "terminationGracePeriodSeconds",
    "containers",
    "initContainers",
)


def of_job() -> Iterator[Rule]:
    yield from _refusals(rules.REFUSED_IN_JOB)
    for field in ("name", "kind", "apiGroup"):
        yield fixed("spec.runtimeRef", field, f"self.{field}")
    yield fixed("spec", "managedBy", optional_text("self.managedBy", f"'{fields.CONTROLLER}'"))
    yield fixed("spec", "activeDeadlineSeconds", "self.?activeDeadlineSeconds.orValue(0)")
    yield from _fixed_trainer()
    for key in fields.INITIALIZERS:
        at = f"self.initializer.{key}"
        texts = [optional_text(f"{at}.{field}") for field in ("storageUri", "secretRef.name")]
        yield fixed("spec", f"initializer.{key}", *texts, _list(f"{at}.env"))
    patches = optional_list("self.runtimePatches")
    holds = f"self.suspend || oldSelf.suspend || {patches} == {patches.replace('self', 'oldSelf')}"
    yield Rule("spec", holds, "runtimePatches can change only while the job is suspended. Set suspend: true first.")
    for field in _SET_ONCE:
        yield fixed(f"{_POD_PATCH}.{field}", field, "self")
    for part in ("containers", "initContainers"):
        holds = f"!(self.name in {list(fields.CONTAINERS.values())}) || size({optional_list('self.env')}) == 0"
        message = "a patch cannot set this container's variables. Use spec.trainer.env or spec.initializer."
        yield Rule(f"{_POD_PATCH}.{part}.*", holds, message)


def of_runtime() -> Iterator[Rule]:
    # A rule sees only declared fields, so those below a policy are left to the operator.
    yield from _refusals({path: message for path, message in rules.REFUSED_IN_RUNTIME.items() if len(path) == 3})
    for field, choices in (("mlPolicy", fields.POLICIES), ("podGroupPolicy", ("coscheduling", "volcano"))):
        chosen = " + ".join(f"(has(self.{choice}) ? 1 : 0)" for choice in choices)
        yield Rule(f"spec.{field}", f"{chosen} <= 1", f"keep only one of {', '.join(choices)}.")


def _fixed_trainer() -> Iterator[Rule]:
    yield fixed("spec", "trainer.image", optional_text("self.trainer.image"))
    for field in ("command", "args", "env"):
        yield fixed("spec", f"trainer.{field}", _list(f"self.trainer.{field}"))
    for field, unset in (("numNodes", -1), ("numProcPerNode", 0)):
        yield fixed("spec", f"trainer.{field}", f"self.?trainer.?{field}.orValue({unset})")
    for part in ("requests", "limits"):
        yield fixed("spec", "trainer.resourcesPerNode", f"self.?trainer.?resourcesPerNode.?{part}.hasValue()")
    yield fixed("spec.trainer.resourcesPerNode", "resourcesPerNode", "self")


def _list(path: str) -> str:
    """Return an expression for a list below optional fields. With `orValue` its cost could not be estimated."""
    return f"({path.replace('.', '.?')}.hasValue() ? {path} : [])"


def _refusals(messages: Mapping[tuple[str, ...], str]) -> Iterator[Rule]:
    for (*parents, field), message in messages.items():
        yield Rule(".".join(parents), f"!has(self.{field})", f"{field}: {message}")
