"""One pass over a TrainJob, which makes one JobSet and then follows it.

- The runtime is needed only to make the JobSet or its PodGroup, or to pass on changed patches. Annotations of the
  JobSet tell whether that is so. No other pass reads it, so a job can be suspended though its runtime is gone.
- Patches reach the JobSet only while it is suspended and has no active Job, and it is not resumed without them.
- A JobSet's templates take only what a queue changes. For any other change the JobSet is made anew.
- The JobSet's TTL is kept from it, and applied here once the job's end is stored. A JobSet that deleted itself before
  its end was seen would be made, and run, again.
"""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence

from gangflow.kube import pod_groups
from gangflow.kube.decision import Decision
from gangflow.kube.objects import (
    Object,
    annotations_of,
    dig,
    is_owned_by,
    is_terminating,
    labels_of,
    mark,
    name_of,
    true_condition,
)
from gangflow.manifests.kinds.jobset.startup import MUTABLE
from gangflow.manifests.kinds.trainjob import fields, pod_group, rules, runtimes, snapshot, status
from gangflow.manifests.kinds.trainjob import jobset as merging
from gangflow.manifests.schema import Problem

# annotations of the JobSet
_PATCHES = "gangflow/patches"  # a digest of those that it has
_FIXED_PATCHES = "gangflow/fixed-patches"  # a digest of their part that cannot change in a JobSet
_POD_GROUP = "gangflow/pod-group"  # the group's apiVersion
_TTL = "gangflow/ttl-seconds"


def references(job: Object, observed: Sequence[Object]) -> Iterator[Object]:
    """Yield what a pass has to read besides the JobSet. See `Kind.references`."""
    jobset = _child(job, observed, "JobSet")
    if true_condition(job, "Complete", "Failed"):
        return
    if jobset and _POD_GROUP in annotations_of(jobset):
        yield _reference(job, annotations_of(jobset)[_POD_GROUP], pod_groups.KIND, name_of(job))
    if jobset and not _lacks_group(job, jobset, observed) and not _takes_patches(job, jobset):
        return
    yield snapshot.reference(job)
    if not _find(observed, snapshot.reference(job)):
        yield _runtime_reference(job)
    runtime = _runtime(job, observed, Decision(0, {}))
    scheduler = merging.scheduler_of(runtime) if runtime else None
    if scheduler and not jobset:
        group, version, _ = scheduler.resource
        yield _reference(job, f"{group}/{version}", pod_groups.KIND, name_of(job))


def reconcile(job: Object, observed: Sequence[Object], decision: Decision) -> None:
    jobset = _child(job, observed, "JobSet")
    status.count_jobs(jobset, decision)
    status.follow_failures(jobset, decision)
    ending = true_condition(job, "Complete", "Failed")
    if ending:
        if jobset and _is_expired(jobset, ending, decision):
            decision.remove(jobset)
        return
    status.follow_suspension(job, decision)
    if status.follow_ending(jobset, decision) or status.enforce_deadline(job, decision):
        return
    if jobset and is_terminating(jobset):
        return
    if not jobset or _takes_patches(job, jobset):
        _write_children(job, jobset, observed, decision)
        return
    is_suspended = bool(jobset["spec"].get("suspend"))
    if is_suspended != job["spec"]["suspend"] and not (is_suspended and _lacks_patches(job, jobset)):
        decision.update.append(jobset | {"spec": jobset["spec"] | {"suspend": not is_suspended}})
    elif _lacks_group(job, jobset, observed):
        _write_children(job, jobset, observed, decision)
    elif not is_suspended and _has_missed_suspension(job, jobset):
        decision.update.append(jobset | {"spec": jobset["spec"] | {"suspend": True}})


def _write_children(job: Object, jobset: Object | None, observed: Sequence[Object], decision: Decision) -> None:
    """Make what is missing, and bring a JobSet that can take the job's patches up to date."""
    runtime = _runtime(job, observed, decision)
    if not runtime:
        return
    mismatches = rules.mismatches(job, runtime)
    if mismatches and jobset:  # a change of the patches, which can be undone
        decision.obstacle = _summary(mismatches)
        return
    wanted = None if mismatches else _wanted(job, runtime)
    if not wanted:
        status.fail(decision, status.INVALID, _summary(mismatches))
        return
    if not _find(observed, snapshot.reference(job)):
        decision.create.append(snapshot.take(job, runtime))
    group = pod_group.build(job, runtime, wanted)
    if group:
        mark(wanted, {}, {_POD_GROUP: group["apiVersion"]})
        found = _child(job, observed, pod_groups.KIND)
        if not found:
            decision.create.append(group)
        elif found["spec"] | group["spec"] != found["spec"]:
            decision.update.append(found | {"spec": found["spec"] | group["spec"]})
    if not jobset:
        decision.create.append(wanted)
    elif _takes_patches(job, jobset):
        _pass_on_patches(jobset, wanted, decision)


def _runtime(job: Object, observed: Sequence[Object], decision: Decision) -> Object | None:
    """Return the job's runtime, defaulted and valid. If there is none, say why in the decision."""
    wanted = job["spec"]["runtimeRef"]
    title = f"{wanted['kind']} {wanted['name']}"
    kept = _find(observed, snapshot.reference(job))
    if not kept:
        runtime = _find(observed, _runtime_reference(job))
        obstacle = f"there is no {title}. The job starts once it is created"
    elif is_owned_by(kept, job):
        runtime = snapshot.runtime_in(kept, job)
        obstacle = f"the ConfigMap {name_of(kept)} does not hold the {title}. Delete the ConfigMap"
    else:
        runtime = None
        obstacle = f"the name of the ConfigMap {name_of(kept)} is taken. Delete that, or rename the job"
    if not runtime:
        decision.obstacle = obstacle
        return None
    kind = runtimes.KINDS[wanted["kind"]]
    runtime = kind.defaulted(runtime)
    faults = kind.faults(runtime)
    if faults:
        status.fail(decision, status.INVALID, f"the {title} is invalid. {_summary(faults)}")
        return None
    return runtime


def _wanted(job: Object, runtime: Object) -> Object:
    jobset = merging.build(job, runtime)
    patches = _patches(job)
    mark(jobset, {}, {_PATCHES: _digest(patches), _FIXED_PATCHES: _digest(_fixed_part(patches))})
    if "ttlSecondsAfterFinished" in jobset["spec"]:
        mark(jobset, {}, {_TTL: str(jobset["spec"].pop("ttlSecondsAfterFinished"))})
    return jobset


def _pass_on_patches(jobset: Object, wanted: Object, decision: Decision) -> None:
    fixed = annotations_of(wanted)[_FIXED_PATCHES]
    if annotations_of(jobset).get(_FIXED_PATCHES, fixed) == fixed:
        decision.update.append(_updated(jobset, wanted))
    elif any(it["retentionPolicy"]["whenDeleted"] == "Delete" for it in wanted["spec"].get("volumeClaimPolicies", ())):
        decision.obstacle = (
            "this change of runtimePatches needs a new JobSet, and the claims of the old one would be deleted with it. "
            "Undo the change, or delete the JobSet"
        )
    else:
        decision.remove(jobset)


def _updated(stored: Object, wanted: Object) -> Object:
    """Return the stored JobSet with what may change of the wanted one. The rest stays as a webhook may have left it."""
    jobset = copy.deepcopy(stored)
    mark(jobset, labels_of(wanted), annotations_of(wanted))
    jobset["spec"]["suspend"] = wanted["spec"]["suspend"]
    templates = {entry["name"]: fields.pod_of(entry) for entry in wanted["spec"]["replicatedJobs"]}
    for entry in jobset["spec"]["replicatedJobs"]:
        for part, names in MUTABLE.items():
            for name in names:
                value = dig(templates, entry["name"], part, name)
                if value:
                    fields.pod_of(entry).setdefault(part, {})[name] = value
                else:
                    fields.pod_of(entry).get(part, {}).pop(name, None)
    return jobset


def _is_expired(jobset: Object, ending: Object, decision: Decision) -> bool:
    """Return whether an ended job's JobSet is to be deleted."""
    if not true_condition(jobset, "Completed", "Failed"):
        return ending["reason"] in (status.DEADLINE_EXCEEDED, status.INVALID)
    seconds = annotations_of(jobset).get(_TTL, "")
    return seconds.isdecimal() and decision.has_passed(ending["lastTransitionTime"], int(seconds))


def _lacks_group(job: Object, jobset: Object, observed: Sequence[Object]) -> bool:
    return _POD_GROUP in annotations_of(jobset) and not _child(job, observed, pod_groups.KIND)


def _lacks_patches(job: Object, jobset: Object) -> bool:
    return annotations_of(jobset).get(_PATCHES) != _digest(_patches(job))


def _takes_patches(job: Object, jobset: Object) -> bool:
    """Return whether the JobSet lacks the job's present patches, and can be given them now."""
    is_active = any(entry.get("active") for entry in dig(jobset, "status", "replicatedJobsStatus") or ())
    return bool(jobset["spec"].get("suspend")) and not is_active and _lacks_patches(job, jobset)


def _has_missed_suspension(job: Object, jobset: Object) -> bool:
    """Return whether the job was suspended, patched and resumed between two passes. Patches change at no other time."""
    return _PATCHES in annotations_of(jobset) and _lacks_patches(job, jobset)


def _patches(job: Object) -> list[Object]:
    return [dig(patch, "trainingRuntimeSpec", "template") or {} for patch in job["spec"].get("runtimePatches", ())]


def _fixed_part(patches: list[Object]) -> list[Object]:
    """Return what the patches say of each entry, less what a suspended JobSet can take."""
    found = []
    for entry in (entry for patch in patches for entry in dig(patch, "spec", "replicatedJobs") or ()):
        pod = dig(entry, "template", "spec", "template", "spec") or {}
        fixed = {key: value for key, value in pod.items() if key not in MUTABLE["spec"]}
        found.append({entry["name"]: fixed | {"metadata": dig(entry, "template", "metadata")}})
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_pruned(value), sort_keys=True).encode()).hexdigest()[:16]


def _pruned(value: object) -> object:
    """Return the value without its empty parts, which a Go client adds or drops when it writes a job back."""
    if isinstance(value, dict):
        pairs = ((key, _pruned(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item not in (None, {}, [])}
    if isinstance(value, list):
        return [item for item in map(_pruned, value) if item not in (None, {}, [])]
    return value


def _child(job: Object, observed: Sequence[Object], kind: str) -> Object | None:
    named = (item for item in observed if item["kind"] == kind and name_of(item) == name_of(job))
    return next((item for item in named if is_owned_by(item, job)), None)


def _find(observed: Sequence[Object], reference: Object) -> Object | None:
    return next((it for it in observed if (it["kind"], name_of(it)) == (reference["kind"], name_of(reference))), None)


def _runtime_reference(job: Object) -> Object:
    wanted = job["spec"]["runtimeRef"]
    reference = _reference(job, fields.API_VERSION, wanted["kind"], wanted["name"])
    if not runtimes.KINDS[wanted["kind"]].is_namespaced:
        del reference["metadata"]["namespace"]
    return reference


def _reference(job: Object, api_version: str, kind: str, name: str) -> Object:
    metadata = {"name": name, "namespace": job["metadata"]["namespace"]}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _summary(problems: Sequence[Problem]) -> str:
    return " ".join(map(str, problems[:5]))
