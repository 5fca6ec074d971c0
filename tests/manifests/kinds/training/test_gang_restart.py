import copy

import pytest

from gangflow.manifests import catalog, restart
from support.manifests import World, container, entry, jobset, listed, template, training

from ...operator.trainjobs import trainjob

MASTER, WORKER, OTHER = PODS = ["job-master-0", "job-worker-0", "job-worker-1"]


def annotated(job, **annotations):
    job["metadata"]["annotations"] = annotations or {restart.ANNOTATION: "gang"}
    return job


def start(policy="OnFailure", **run_policy):
    world = World(annotated(training("PyTorchJob", {"Master": 1, "Worker": 2}, restart=policy, runPolicy=run_policy)))
    for name in PODS:
        world.set_pod(name, "Running")
    return world


def attempts(world):
    return [restart.attempt_of(world.get("Pod", name)) for name in world.names("Pod")]


def vanish(world):
    world.objects.remove(world.get("Pod", WORKER))


def fail_beside_a_sidecar(world):
    world.set_pod(WORKER, 1, settle=False).get("Pod", WORKER)["status"]["phase"] = "Running"


FAULTS = {
    "exit": lambda world: world.set_pod(WORKER, 1, settle=False),
    "all exit": lambda world: [world.set_pod(name, 1, settle=False) for name in PODS],
    "eviction": lambda world: world.set_pod(WORKER, "Failed", settle=False),
    "deletion": lambda world: world.get("Pod", WORKER)["metadata"].update(deletionTimestamp="now"),
    "deletion that was never seen": vanish,
    "exit beside a sidecar": fail_beside_a_sidecar,
}


@pytest.mark.parametrize("policy", ["Never", "OnFailure", "ExitCode"])
@pytest.mark.parametrize("fault", FAULTS)
def test_all_pods_restart_once_and_only_when_the_old_ones_are_gone(policy, fault):
    world = start(policy, backoffLimit=2)
    assert world.get("Pod", MASTER)["spec"]["restartPolicy"] == "Never"
    FAULTS[fault](world)
    decision = world.decide()
    assert (decision.status["replacedPods"], decision.delete, decision.create) == (1, [], [])  # stored first
    world.settle().set_pod(MASTER, 0).set_pod(OTHER, 1).collect(OTHER).settle(600)
    assert (world.state, world.names("Pod"), len(world.names("Service"))) == ("Restarting", [], 3)
    assert attempts(world.collect()) == [1, 1, 1]
    assert world.set_pod(MASTER, "Running").state == "Running"
    assert world.reasons.count("PyTorchJobRestarting") == world.status["replacedPods"] == 1
    assert "backoffLimit (2)" in world.set_pod(OTHER, 1).status["conditions"][-1]["message"]


def test_an_old_pod_that_the_cache_shows_late_is_deleted_and_not_counted():
    world = start()
    old = copy.deepcopy(world.set_pod(OTHER, 1, settle=False).get("Pod", OTHER))
    world.objects.remove(world.get("Pod", OTHER))
    world.settle().objects.append(old)
    assert world.collect().names("Pod") == []
    assert attempts(world.collect()) == [1, 1, 1] and world.status["replacedPods"] == 1


def test_pods_that_the_cache_has_not_shown_yet_are_not_lost():
    world = World(annotated(training("JAXJob", {"Worker": 3})), settled=False)
    world.step()
    vanish(world)
    assert "replacedPods" not in world.settle().status


def test_suspending_and_scaling_cost_no_restart():
    world = start(backoffLimit=0)
    workers = world.spec["pytorchReplicaSpecs"]["Worker"]
    for workers["replicas"] in (1, 2):
        assert len(world.settle().collect().names("Pod")) == 1 + workers["replicas"]
    world.spec["runPolicy"]["suspend"] = True
    world.settle().spec["runPolicy"]["suspend"] = False
    assert attempts(world.settle().collect()) == [0, 0, 0] and not world.condition("Failed")


def test_a_job_that_always_fails_restarts_ever_more_slowly():
    world = start()
    for pause in (0, 1, 2, 4, 8, 16, 32, 60, 60):
        world.set_pod(WORKER, 1).collect()
        assert bool(world.names("Pod")) == (pause == 0)
        if pause:
            assert world.decision.recheck_at == world.now + pause
        assert world.settle(pause).names("Pod") == PODS


def test_dl_operators_kinds_restart_as_a_gang_too():
    world = World(annotated(listed("TFJob", {"worker": 2})))
    assert attempts(world.set_pod("worker-job-1", 1).collect()) == [1, 1]


@pytest.mark.parametrize(
    ("job", "annotations", "said"),
    [
        (training("JAXJob", {"Worker": 1}), {restart.ANNOTATION: "Gang"}, "it is 'Gang', and the only value is 'gang'"),
        (training("JAXJob", {"Worker": 1}), {restart.LIMIT: "3"}, "Use spec.runPolicy.backoffLimit"),
        (jobset(entry("a")), {restart.ANNOTATION: "gang"}, "set failurePolicy.maxRestarts"),
        (trainjob(), {restart.ANNOTATION: "all"}, "the only value is 'gang'"),
        (trainjob(), {restart.LIMIT: "-1", restart.ANNOTATION: "gang"}, "Give a whole number"),
        (trainjob(), {restart.LIMIT: "3"}, "it needs the annotation gangflow/restart: gang"),
    ],
)
def test_a_bad_annotation_is_named(job, annotations, said):
    kind = catalog.examine(job, "").kind
    (fault,) = kind.faults(kind.defaulted(annotated(job, **annotations)))
    assert fault.path == f"metadata.annotations['{next(iter(annotations))}']" and said in str(fault)


@pytest.mark.parametrize(("given", "of_runtime", "limit"), [(None, None, 6), (None, 2, 2), ("0", 2, 0), ("9", 2, 9)])
def test_a_trainjobs_first_failed_pod_restarts_its_jobset(given, of_runtime, limit):
    rules = [{"action": action, "onExitCodes": {"operator": "In", "values": [3]}} for action in ("Ignore", "FailJob")]
    job = {"backoffLimitPerIndex": 4, "podFailurePolicy": {"rules": rules}}
    made = jobset(entry("node", pod=template(container(), restartPolicy="OnFailure"), job=job))
    made["spec"]["failurePolicy"] = {"maxRestarts": of_runtime, "rules": [{"action": "RestartJob"}]}
    restart.apply({"metadata": {"annotations": {restart.ANNOTATION: "gang", restart.LIMIT: given}}}, made["spec"])
    rule = {"action": "RestartJobSet"}
    assert made["spec"]["failurePolicy"] == {
        "maxRestarts": limit,
        "restartStrategy": "BlockingRecreate",
        "rules": [rule],
    }
    spec = World(made).get("Job", "js-node-0")["spec"]
    assert (spec["backoffLimit"], spec["template"]["spec"]["restartPolicy"]) == (0, "Never")
    assert spec["podFailurePolicy"]["rules"] == rules[1:] and "backoffLimitPerIndex" not in spec
