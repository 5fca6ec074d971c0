"""The rules in CEL by which the API server admits a JobSet, and a change to one."""

from collections.abc import Iterator

from gangflow.manifests.cel import (
    NAME_LENGTH,
    Rule,
    fixed,
    holds_for_each,
    last_index_digits,
    name_too_long,
    optional_list,
    optional_text,
)
from gangflow.manifests.kinds.jobset.policies import OF_ONE_JOB
from gangflow.manifests.schema import INT32

_ENTRY = "spec.replicatedJobs.*"
_JOB = f"{_ENTRY}.template.spec"
_RULE_LISTS = ("onJobFailureReasons", "onJobFailureMessagePatterns", "targetReplicatedJobs")


def rules() -> Iterator[Rule]:
    for group in (_names, _coordinator, _policies, _changes):
        yield from group()


def _names() -> Iterator[Rule]:
    job = "entry.template.spec"
    pod = f"has({job}.completions) ? {last_index_digits(f'{job}.completions')} + {len('--xxxxx')} : {len('-0')}"
    longest = f"{NAME_LENGTH} + size(entry.name) + {last_index_digits('entry.replicas')} + 2"
    longest += f" + ({job}.completionMode != 'NonIndexed' ? ({pod}) : 0)"
    message = name_too_long("a Job's or a pod's name", "metadata.name or the replicated job's name")
    yield Rule("", f"self.spec.replicatedJobs.all(entry, {longest} <= 63)", message)
    fits = f"policy.templates.all(claim, {NAME_LENGTH} + size(claim.metadata.name) + 1 <= 63)"
    message = name_too_long("a claim's name", "metadata.name or its template's name")
    yield Rule("", holds_for_each("self.spec.volumeClaimPolicies", "policy", fits), message)
    message = "a claim is made in the JobSet's namespace. Remove its own."
    yield Rule("spec.volumeClaimPolicies.*.templates.*.metadata", "self.?__namespace__.orValue('') == ''", message)


def _coordinator() -> Iterator[Rule]:
    def of_its_entry(holds: str, message: str) -> Rule:
        holds = f"self.replicatedJobs.all(entry, entry.name != self.coordinator.replicatedJob || {holds})"
        return Rule("spec", f"!has(self.coordinator) || {holds}", f"coordinator.{message}")

    job = "entry.template.spec"
    chosen = "self.spec.coordinator"
    message = "coordinator.replicatedJob must name a replicated job."
    yield Rule("spec", f"!has(self.coordinator) || {_is_entry('self.coordinator.replicatedJob')}", message)
    yield of_its_entry(
        f"{job}.completionMode != 'NonIndexed' && has({job}.completions)",
        "replicatedJob must be Indexed, and set completions.",
    )
    yield of_its_entry("self.coordinator.jobIndex < entry.replicas", "jobIndex must be below its job's replicas.")
    yield of_its_entry(
        f"self.coordinator.podIndex < {job}.?completions.orValue({INT32})",
        "podIndex must be below its job's completions.",
    )
    indexes = f"size(string({chosen}.jobIndex)) + size(string({chosen}.podIndex))"
    subdomain = f"size({optional_text('self.spec.network.subdomain', 'self.metadata.name')})"
    label = f"{NAME_LENGTH} + size({chosen}.replicatedJob) + {indexes} + {subdomain} + {len('---.')}"
    message = name_too_long("the label of spec.coordinator", "metadata.name, or set a short spec.network.subdomain")
    yield Rule("", f"!has({chosen}) || {label} <= 63", message)


def _policies() -> Iterator[Rule]:
    def names_entries(policy: str) -> str:
        return holds_for_each(f"{policy}.targetReplicatedJobs", "target", _is_entry("target"))

    def of_each_rule(holds: str, message: str) -> Rule:
        return Rule(
            "spec", f"!has(self.failurePolicy) || {holds_for_each('self.failurePolicy.rules', 'rule', holds)}", message
        )

    message = "targetReplicatedJobs must name replicated jobs."
    yield Rule("spec", names_entries("self.successPolicy"), f"successPolicy.{message}")
    yield of_each_rule(names_entries("rule"), f"failurePolicy.rules: {message}")
    yield of_each_rule(
        f"{optional_text('rule.name')} == '' || "
        "self.failurePolicy.rules.exists_one(other, has(other.name) && other.name == rule.name)",
        "failurePolicy.rules: a name is there twice. Rename one.",
    )
    yield of_each_rule(
        f"!(rule.action in {list(OF_ONE_JOB)}) || self.replicatedJobs.all(entry, entry.replicas <= 1024)",
        "with a rule that restarts single Jobs, replicas must be at most 1024.",
    )
    yield Rule(
        "spec",
        "self.replicatedJobs.all(entry, !has(entry.dependsOn) || size(entry.dependsOn) == 0 || "
        "entry.name != self.replicatedJobs[0].name && self.startupPolicy.startupPolicyOrder != 'InOrder')",
        "dependsOn cannot be on the first replicated job, or be used with startupPolicyOrder: InOrder.",
    )
    message = f"replicas times parallelism must be at most {INT32}."
    yield Rule(_ENTRY, f"self.replicas * self.template.spec.?parallelism.orValue(1) <= {INT32}", message)


def _changes() -> Iterator[Rule]:
    """Yield the rules on what may not change.

    Whole pod templates are not among that: a typed client such as Kueue writes them back with other spellings of their
    values.
    """
    network = ("self.network.enableDNSHostnames", "self.network.publishNotReadyAddresses")
    yield fixed("spec", "network", *network, optional_text("self.network.subdomain"))
    yield fixed("spec", "managedBy", optional_text("self.managedBy"))
    yield fixed("spec", "startupPolicy", "self.startupPolicy")
    yield fixed("spec.successPolicy", "successPolicy", "self.operator", optional_list("self.targetReplicatedJobs"))
    yield fixed("spec", "failurePolicy", "has(self.failurePolicy)")
    of_a_rule = [optional_text("it.name"), "it.action"]
    of_a_rule += [optional_list(f"it.{key}") for key in _RULE_LISTS]
    rules = [optional_list("self.rules", each) for each in of_a_rule]
    strategy = optional_text("self.restartStrategy", "'Recreate'")
    yield fixed("spec.failurePolicy", "failurePolicy", "self.maxRestarts", strategy, *rules)
    of_a_policy = [f"it.templates.map(claim, claim.{part})" for part in ("metadata.name", "spec")]
    of_a_policy.append("it.retentionPolicy.whenDeleted == 'Retain'")
    yield fixed(
        "spec", "volumeClaimPolicies", *(optional_list("self.volumeClaimPolicies", each) for each in of_a_policy)
    )
    yield fixed(_ENTRY, "replicas", "self.replicas")
    yield fixed(_ENTRY, "groupName", optional_text("self.groupName", "'default'"))
    yield fixed(_ENTRY, "dependsOn", optional_list("self.dependsOn"))
    yield fixed(_JOB, "completionMode", "self.completionMode == 'NonIndexed'")
    for field in ("completions", "parallelism"):
        yield fixed(_JOB, field, f"self.?{field}.orValue(-1)")
    message = "no entry can be added, removed or moved. Delete the job and apply it again."
    yield Rule("spec.replicatedJobs", "self.map(it, it.name) == oldSelf.map(it, it.name)", message)


def _is_entry(name: str) -> str:
    return f"self.replicatedJobs.exists(entry, entry.name == {name})"
