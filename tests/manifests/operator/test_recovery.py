"""Restarts as a gang under the operator, and what `kubectl describe` then says."""

import json

import pytest

from gangflow.kube.objects import dig, name_of, true_condition
from support import ddp
from support.manifests import container, entry, jobset, template, training

from .trainjobs import runtime, step, trainjob

pytestmark = pytest.mark.scenario("installed", is_slow=True)


def described(space, job):
    space.until(
        lambda: any(
            (event["reason"], event["involvedObject"]["kind"]) == ("PodFailedFirst", job["kind"])
            for event in space.all("Event")
        )
    )
    assert "SECRET:" not in json.dumps([space.read(job)["status"], space.all("Event")])
    return space.kubectl("describe", job["kind"], name_of(job))


def never_met(history):
    """Whether each pod was made only when all that had been deleted were gone."""
    leaving = set()
    for change, pod in history.changes():
        if change == "ADDED" and leaving:
            return False
        if change == "DELETED":
            leaving.discard(pod["metadata"]["uid"])
        elif "deletionTimestamp" in pod["metadata"]:
            leaving.add(pod["metadata"]["uid"])
    return True


def test_a_trainjobs_ddp_restarts_as_a_gang_and_the_rank_that_exits_last_is_named(space):
    pods = space.record("Pod")
    pod = ddp.pod(space.project.folder, "node")
    main = pod["spec"]["containers"][0]
    names = {"RANK": "NODE_RANK", "WORLD_SIZE": "NNODES", "MASTER_ADDR": "MASTER_ADDR", "MASTER_PORT": "MASTER_PORT"}
    main["command"] = ["env", *(f"{name}=$(PET_{pet})" for name, pet in names.items()), *main["command"]]
    space.apply(runtime(step("node", pod)))
    job = space.apply(ddp.as_gang(trainjob(trainer={"numNodes": 2})))
    status = space.until(lambda: dig(space.read(job), "status", "restarts") and space.read(job)["status"])
    assert "conditions" not in status  # or the SDK would not say `Running`
    status = space.reaches(job, "Complete")["status"]
    culprit = next(pod for _, pod in pods.changes() if "-0-1-" in name_of(pod) and pod["spec"].get("nodeName"))
    said = f"pod {name_of(culprit)} on node {culprit['spec']['nodeName']} failed first: its container node exited with"
    assert said in described(space, job), status["lastFailure"]
    assert status["restarts"] == 1 and never_met(pods)
    assert [f"RESULT {ddp.WEIGHTS}" in space.log(name) for name in space.names("Pod")] == [True, True]
    space.remarks.append(described(space, job).partition("Status:")[2])


def test_a_training_job_restarts_once_for_a_pod_that_vanishes_and_then_fails_at_its_limit(space):
    pods = space.record("Pod")
    code = "wait_for('fail'); time.sleep(600 * (env['PROCESS_ID'] == '0')); sys.exit('TOP-SECRET: CUDA out of memory')"
    role = {"template": space.pod(code, "jax"), "replicas": 2}
    job = space.apply(ddp.as_gang(training("JAXJob", {"Worker": role}, runPolicy={"backoffLimit": 2})))
    space.until(lambda: len(space.running()) == 2)
    space.ask("DELETE", space.path("Pod", "job-worker-0"), params={"gracePeriodSeconds": 0})
    space.until(lambda: len(pods.added()) == 4)
    named = space.read(job)["status"]["lastFailure"]
    assert (named["pod"], named["reason"]) == ("job-worker-0", "pod_deleted") and never_met(pods)
    space.signal("fail")
    message = true_condition(space.reaches(job, "Failed"), "Failed")["message"]
    assert message.startswith("pod job-worker-1 on node ")
    assert message.endswith("exited with code 1, after it ran out of GPU memory; backoffLimit (2) is used up")
    assert "cuda_out_of_memory" in described(space, job)


def test_a_container_that_restarted_in_place_is_named_though_its_job_has_deleted_the_pod(space):
    pod = template(container("time.sleep(600 * (env['JOB_COMPLETION_INDEX'] == '0')); sys.exit(9)"))
    job = space.apply(jobset(entry("a", pod=pod, job={"completions": 2, "parallelism": 2, "backoffLimit": 1})))
    named = space.reaches(job, "Failed")["status"]["lastFailure"]
    assert named["pod"].startswith("js-a-0-1-") and named["pod"] not in space.names("Pod")
    assert "its container main exited with code 9" in described(space, job)
