"""The JobSet kind, and its rules that span several fields."""

from collections.abc import Iterator, Sequence

from gangflow.kube.decision import Decision
from gangflow.kube.objects import Object, annotations_of, dig, name_of
from gangflow.manifests import restart
from gangflow.manifests.cel import Rule
from gangflow.manifests.kind import AGE, QUEUE, Column, Kind, Network, Path, in_use, too_many
from gangflow.manifests.kinds.jobset import admission, children, controller, fields, startup
from gangflow.manifests.kinds.jobset.fields import rules_of
from gangflow.manifests.kinds.jobset.policies import OF_ONE_JOB
from gangflow.manifests.schema import INT32, Problem, join, repeated, suggest, too_long

_SHORTEN = "Shorten this name or the JobSet's."


class JobSet(Kind):
    """Upstream's JobSet, but for what needs its webhooks or its agent in the pods."""

    api_version = "jobset.x-k8s.io/v1alpha2"
    name = "JobSet"
    spec = fields.SPEC
    success = "Completed"
    child_kinds = ("Service", "PersistentVolumeClaim", "Job")
    columns = (
        Column("TerminalState", "string", ".status.terminalState"),
        Column("Restarts", "integer", ".status.restarts"),
        Column("Completed", "string", '.status.conditions[?(@.type=="Completed")].status'),
        Column("Suspended", "string", ".spec.suspend"),
        AGE,
    )

    def admission_rules(self) -> Iterator[Rule]:
        return admission.rules()

    def broken_rules(self, job: Object) -> Iterator[Problem]:
        return _broken_rules(job)

    def unsupported(self, job: Object) -> Iterator[Problem]:
        return _unsupported(job)

    def reconcile(self, job: Object, observed: Sequence[Object], decision: Decision, network: Network) -> None:
        controller.reconcile(job, observed, decision)

    def reject(self, decision: Decision, message: str) -> None:
        controller.reject(decision, message)

    def manager_path(self, job: Object) -> Path | None:
        path = ("spec", "managedBy")
        return None if dig(job, *path) in (None, "", fields.CONTROLLER) else path

    def operator_paths(self, job: Object) -> list[Path]:
        return in_use(job, QUEUE, ("spec", "suspend"), ("spec", "ttlSecondsAfterFinished"), self.manager_path(job))

    def shared(self, job: Object) -> list[tuple[str, str]]:
        return [(item["kind"], name_of(item)) for item in controller.shared(job)]

    def children(self, job: Object) -> list[Object]:
        entries = job["spec"]["replicatedJobs"]
        jobs = [children.job(job, entry, index) for entry in entries for index in range(entry["replicas"])]
        return controller.shared(job) + jobs

    def selector(self, job: Object) -> str:
        return f"{fields.PREFIX}jobset-name={name_of(job)}"

    def hosts(self, job: Object) -> Iterator[tuple[str, str]]:
        return ((f"{hostname}.{children.subdomain(job)}", hostname) for hostname in children.hostnames(job))


def _broken_rules(jobset: Object) -> Iterator[Problem]:
    spec = jobset["spec"]
    entries = {entry["name"]: entry for entry in spec["replicatedJobs"]}
    yield from restart.faults_of_jobset(jobset)
    yield from too_many("spec.replicatedJobs", sum(entry["replicas"] for entry in entries.values()))
    for number, entry in enumerate(entries.values()):
        path = f"spec.replicatedJobs[{number}]"
        yield from _names(jobset, entry, f"{path}.name")
        yield from _sizes(spec, entry, path)
        yield from _dependencies(spec, entry, list(entries)[:number], f"{path}.dependsOn")
    rules = {f"spec.failurePolicy.rules[{number}]": rule for number, rule in enumerate(rules_of(spec))}
    yield from repeated((f"{path}.name", rule["name"]) for path, rule in rules.items())
    for path, policy in ({"spec.successPolicy": spec["successPolicy"]} | rules).items():
        for number, name in enumerate(policy.get("targetReplicatedJobs", ())):
            if name not in entries:
                yield _no_entry(f"{path}.targetReplicatedJobs[{number}]", name, entries)
    if "coordinator" in spec:
        yield from _coordinator(jobset, entries)
    yield from children.broken_rules(jobset)


def _unsupported(jobset: Object) -> Iterator[Problem]:
    if _is_in_place(jobset["spec"]):
        message = "InPlaceRestart needs upstream's JobSet controller. Without it, use Recreate or BlockingRecreate."
        yield Problem("spec.failurePolicy.restartStrategy", message)
    for number, entry in enumerate(jobset["spec"]["replicatedJobs"]):
        if list(children.placement_of(jobset, entry)) == [children.TOPOLOGY]:
            owner = "" if children.TOPOLOGY in annotations_of(jobset) else f"spec.replicatedJobs[{number}].template."
            message = (
                "this needs the pod webhook of upstream's JobSet controller. Without it, label the nodes for each Job "
                f"and add the annotation {children.BY_SELECTOR}."
            )
            yield Problem(join(f"{owner}metadata.annotations", children.TOPOLOGY), message)
            return


def _is_in_place(spec: Object) -> bool:
    return bool(dig(spec, "failurePolicy", "restartStrategy") == "InPlaceRestart")


def _no_entry(path: str, name: str, entries: dict[str, Object]) -> Problem:
    return Problem(path, f"there is no replicated job '{name}'. {suggest(name, entries)}")


def _names(jobset: Object, entry: Object, path: str) -> Iterator[Problem]:
    job = entry["template"]["spec"]
    last = children.job_name(jobset, entry["name"], max(entry["replicas"] - 1, 0))
    if job["completionMode"] != "Indexed":
        yield from too_long(path, "the Job", last, _SHORTEN)
    elif "completions" in job:
        yield from too_long(path, "the pod", f"{last}-{max(job['completions'] - 1, 0)}-xxxxx", _SHORTEN)
    else:
        yield from too_long(path, "the host name", f"{last}-0", _SHORTEN)
    if children.BY_SELECTOR in children.placement_of(jobset, entry):
        yield from too_long(path, "the node label", children.node_label(jobset, last), _SHORTEN)


def _sizes(spec: Object, entry: Object, path: str) -> Iterator[Problem]:
    job = entry["template"]["spec"]
    if job["completionMode"] == "Indexed" and "parallelism" in job and "completions" not in job:
        message = "it is missing, and an Indexed Job with parallelism needs it. Set both to the number of pods."
        yield Problem(f"{path}.template.spec.completions", message)
    if entry["replicas"] * job.get("parallelism", 1) > INT32:
        yield Problem(f"{path}.replicas", f"times parallelism, it must be at most {INT32}.")
    if entry["replicas"] > 1024 and any(rule["action"] in OF_ONE_JOB for rule in rules_of(spec)):
        yield Problem(f"{path}.replicas", "with a rule that restarts single Jobs, it must be at most 1024.")
    if _is_in_place(spec):
        pods = job.get("completions", 1)
        needed = {"backoffLimit": INT32, "podReplacementPolicy": "Failed", "completions": pods, "parallelism": pods}
        for key, value in needed.items():
            if job.get(key) != value:
                yield Problem(f"{path}.template.spec.{key}", f"with InPlaceRestart it must be {value}.")


def _dependencies(spec: Object, entry: Object, earlier: list[str], path: str) -> Iterator[Problem]:
    if entry.get("dependsOn") and startup.is_in_order(spec):
        yield Problem(path, "it cannot be used with startupPolicyOrder: InOrder. Keep one of the two.")
    for number, need in enumerate(entry.get("dependsOn", ())):
        if need["name"] not in earlier:
            message = f"'{need['name']}' is not an earlier replicated job. {suggest(need['name'], earlier)}"
            yield Problem(f"{path}[{number}].name", message)


def _coordinator(jobset: Object, entries: dict[str, Object]) -> Iterator[Problem]:
    chosen = jobset["spec"]["coordinator"]
    path = "spec.coordinator"
    name = chosen["replicatedJob"]
    entry = entries.get(name)
    if not entry:
        yield _no_entry(f"{path}.replicatedJob", name, entries)
        return
    job = entry["template"]["spec"]
    if job["completionMode"] != "Indexed" or "completions" not in job:
        yield Problem(f"{path}.replicatedJob", f"'{name}' must be Indexed, and set completions.")
    elif chosen["podIndex"] >= job["completions"]:
        yield Problem(f"{path}.podIndex", f"it must be below the completions of '{name}', {job['completions']}.")
    if chosen["jobIndex"] >= entry["replicas"]:
        yield Problem(f"{path}.jobIndex", f"it must be below the replicas of '{name}', {entry['replicas']}.")
    yield from too_long(path, "the label", children.coordinator(jobset) or "", "Set a short spec.network.subdomain.")
