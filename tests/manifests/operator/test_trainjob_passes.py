"""The decisions of a TrainJob's passes, with no cluster."""

import pytest

from gangflow.kube.objects import name_of, timestamp
from gangflow.manifests.kinds.trainjob.fields import pod_of
from support.manifests import World, container, template

from .trainjobs import patch, runtime, step, trainjob

SNAPSHOT = "job-runtime-snapshot"
ELSEWHERE = {"nodeSelector": {"pool": "b"}}


def world_of(*others, **spec):
    job = trainjob(**spec)
    job["metadata"]["creationTimestamp"] = timestamp(1_000_000)
    return World(job, *others)


def report(world, ending=None, **counts):
    """Do what the JobSet's controller would."""
    conditions = [{"type": ending, "status": "True", "reason": "Why", "message": "because"}] * bool(ending)
    world.get("JobSet", "job")["status"] = {
        "replicatedJobsStatus": [{"name": "node", **counts}],
        "conditions": conditions,
    }
    return world.settle()


def pod_spec(world):
    return pod_of(world.get("JobSet", "job")["spec"]["replicatedJobs"][-1])["spec"]


def is_suspended(world):
    return world.get("JobSet", "job")["spec"]["suspend"]


def read(world):
    return [each["kind"] for each in world.kind.references(world.kind.defaulted(world.job), world.objects)]


def test_a_running_job_has_no_conditions_reads_nothing_and_ends_with_its_jobset():
    world = world_of(runtime())
    assert world.created == [("ConfigMap", SNAPSHOT), ("JobSet", "job")] and world.status == {}
    counts = {"name": "node", "ready": 0, "succeeded": 0, "failed": 0, "active": 1, "suspended": 0}
    assert report(world, active=1).status == {"jobsStatus": [counts]} and read(world) == []
    assert report(world, "Completed", succeeded=1).condition("Complete") == ("True", "Why")


def test_a_lost_jobset_is_made_again_from_the_snapshot():
    world = world_of(runtime())
    before = pod_spec(world)
    world.objects = [world.get("ConfigMap", SNAPSHOT), runtime(step("node", template(container("new", "node"))))]
    assert read(world) == ["ConfigMap"] and pod_spec(world.settle()) == before


def test_a_missing_runtime_is_awaited_until_the_deadline():
    world = world_of(activeDeadlineSeconds=10)
    assert "there is no TrainingRuntime ours" in world.decision.obstacle and world.status == {}
    assert world.settle(10).condition("Failed") == ("True", "DeadlineExceeded") and not world.decision.obstacle


@pytest.mark.parametrize(("owner", "said"), [("another", "is taken"), ("the-uid", "does not hold")])
def test_a_configmap_that_is_no_snapshot_of_the_job_is_neither_used_nor_quoted(owner, said):
    metadata = {"name": SNAPSHOT, "ownerReferences": [{"uid": owner}]}
    world = world_of(runtime(), {"kind": "ConfigMap", "metadata": metadata, "data": {"runtime": "hunter2: ["}})
    assert said in world.decision.obstacle and "hunter2" not in repr(world.decision) and not world.created


@pytest.mark.parametrize(
    ("used", "spec", "reason", "said"),
    [
        (runtime(mlPolicy={"mpi": {}}), {}, "InvalidSpec", "MPI policy"),
        (runtime(), {"trainer": {"env": [{"name": "PET_NNODES"}]}}, "InvalidSpec", "sets PET_NNODES"),
        (runtime(), {"runtimeRef": {"name": "ours", "kind": "Other"}}, "TrainingRuntimeNotSupported", "'Other'"),
    ],
)
def test_a_job_that_cannot_run_fails_and_gets_no_children(used, spec, reason, said):
    world = world_of(used, **spec)
    assert world.condition("Failed") == ("True", reason) and said in world.events[0].message and not world.created


def test_a_job_of_multikueue_is_left_alone():
    world = world_of(runtime(), managedBy="kueue.x-k8s.io/multikueue", suspend=True)
    assert world.status == {} and not world.created


def test_patches_wait_for_the_pods_to_go_and_the_resume_waits_for_them():
    world = report(world_of(runtime()), active=1)
    world.spec.update(suspend=True, runtimePatches=[patch(**ELSEWHERE)])
    assert is_suspended(world.settle()) and world.condition("Suspended") == ("True", "Suspended")
    world.spec.update(suspend=False)
    assert is_suspended(world.settle()) and "nodeSelector" not in pod_spec(world)
    assert not is_suspended(report(world, suspended=1)) and pod_spec(world)["nodeSelector"] == {"pool": "b"}
    assert world.condition("Suspended") == ("False", "Resumed")
    world.spec.update(suspend=True, runtimePatches=[])
    assert "nodeSelector" not in pod_spec(world.settle()) and world.created.count(("JobSet", "job")) == 1


def test_a_suspension_between_two_passes_still_moves_the_pods_but_another_spelling_does_not():
    world = report(world_of(runtime()), active=1)
    world.spec.update(runtimePatches=[patch(tolerations=[])])
    world.spec["runtimePatches"][0]["trainingRuntimeSpec"] = {"template": {"metadata": {}}}
    assert not is_suspended(world.settle())
    world.spec.update(runtimePatches=[patch(**ELSEWHERE)])
    assert is_suspended(world.settle())
    assert not is_suspended(report(world, suspended=1)) and pod_spec(world)["nodeSelector"] == {"pool": "b"}


def test_a_patch_that_a_jobset_cannot_take_gets_a_new_one_unless_claims_would_be_lost():
    claims = {"volumeClaimPolicies": [{"templates": [{"metadata": {"name": "data"}, "spec": {}}]}]}
    mounts = template(container(name="node", volumeMounts=[{"name": "data", "mountPath": "/data"}]))
    plain = world_of(runtime(), suspend=True)
    with_claims = world_of(runtime(step("node", mounts), jobset=claims), suspend=True)
    for world in (plain, with_claims):
        world.spec.update(suspend=False, runtimePatches=[patch(serviceAccountName="other")])
        world.settle().collect()
    assert pod_spec(plain)["serviceAccountName"] == "other" and not is_suspended(plain)
    assert "claims" in with_claims.decision.obstacle and is_suspended(with_claims)


def test_the_deadline_runs_from_the_last_resume_and_deletes_the_jobset():
    world = world_of(runtime(), suspend=True, activeDeadlineSeconds=10).settle(100)
    world.spec.update(suspend=False)
    assert not report(world.settle().settle(9), active=1).condition("Failed")
    assert world.decision.recheck_at == world.now + 1
    assert world.settle(1).collect().condition("Failed") == ("True", "DeadlineExceeded")
    assert not world.names("JobSet") and world.status["jobsStatus"][0]["active"] == 0


def test_the_ttl_runs_only_once_the_end_is_stored_and_nothing_runs_again():
    world = world_of(runtime(jobset={"ttlSecondsAfterFinished": 5}))
    assert "ttlSecondsAfterFinished" not in world.get("JobSet", "job")["spec"]
    assert report(world, "Failed", failed=1).settle(4).names("JobSet") == ["job"]
    assert not world.settle(1).collect().names("JobSet")
    assert world.state == "Failed" and world.status["jobsStatus"][0]["failed"] == 1


def test_a_pod_group_counts_what_starts_together_and_follows_the_patches():
    main = container(name="node", resources={"requests": {"cpu": "100m"}, "limits": {"nvidia.com/gpu": 2}})
    first = container(name="first", resources={"requests": {"cpu": "500m"}})
    later = step("later", dependsOn=[{"name": "node", "status": "Complete"}])
    policy = {"volcano": {"networkTopology": {"highestTierAllowed": 1}}}
    used = runtime(step("node", template(main, initContainers=[first])), later, podGroupPolicy=policy)
    world = world_of(used, suspend=True, trainer={"numNodes": 3})
    assert world.get("PodGroup", "job")["spec"] == {
        "minMember": 3,
        "minResources": {"cpu": "1500m", "nvidia.com/gpu": "6"},
        "networkTopology": {"mode": "hard", "highestTierAllowed": 1},
    }
    queue = {"template": {"metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "team"}}}}
    world.spec.update(suspend=False, runtimePatches=[{"manager": "a.b/c", "trainingRuntimeSpec": queue}])
    assert world.settle().get("PodGroup", "job")["spec"]["queue"] == "team"
    world.objects.remove(world.get("PodGroup", "job"))
    assert name_of(world.settle().get("PodGroup", "job")) == "job"


def test_a_job_that_an_edit_has_failed_loses_its_pods_once_it_is_corrected():
    world = report(world_of(runtime()), active=1)
    world.job["metadata"]["annotations"] = {"gangflow/restart": "gnag"}
    assert world.settle().condition("Failed") == ("True", "InvalidSpec") and world.names("JobSet")
    world.job["metadata"]["annotations"] = {}
    assert not world.settle().collect().names("JobSet")
