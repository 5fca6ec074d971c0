"""TrainJobs under the operator, on a cluster."""

import pytest
import yaml

from gangflow.kube.objects import dig, true_condition
from support.manifests import container, template

from . import rig
from .trainjobs import JOBSETS, patch, runtime, step, trainjob

REFUSED = "TrainJobResourcesCreationFailed"


def active(space, job):
    return sum(each["active"] for each in dig(space.read(job), "status", "jobsStatus") or ())


@pytest.mark.scenario("installed", is_slow=True)
def test_a_trainjob_awaits_its_runtime_is_initialized_and_follows_a_queue(space):
    def pod(code, name):
        made = space.pod(code, name)
        made["spec"]["volumes"][0]["name"] = made["spec"]["containers"][0]["volumeMounts"][0]["name"] = "initializer"
        return made

    def admit(node):
        space.change(job, suspend=False, runtimePatches=[patch(nodeSelector={"kubernetes.io/hostname": node})])
        (name,) = space.until(lambda: [it for it in space.running() if "-node-" in it and space.log(it)])
        assert space.log(name) == "s3://data/set 1\n"
        return space.ask("GET", space.path("Pod", name))["spec"]["nodeName"]

    job = space.apply(trainjob(suspend=True, initializer={"dataset": {"storageUri": "s3://data/set"}}))
    assert "there is no TrainingRuntime ours" in space.event(REFUSED)["message"]
    fetch = step("dataset-initializer", pod("open('data', 'w').write(env['STORAGE_URI'])", "dataset-initializer"))
    train = pod("say(open('data').read(), env['PET_NNODES']); wait_for('end')", "node")
    used = space.apply(runtime(fetch, step("node", train, dependsOn=[{"name": fetch["name"], "status": "Complete"}])))
    space.until(lambda: space.all(*JOBSETS))
    space.remove(used)  # the snapshot does from here on
    assert admit("node1") == "node1"
    assert "only while the job is suspended" in space.patch(job, spec={"runtimePatches": []}).text
    space.until(lambda: active(space, job))
    space.change(job, suspend=True)
    space.until(lambda: not active(space, job) and not space.running())
    space.change(job, runtimePatches=[])
    assert admit("node2") == "node2"
    space.signal("end")
    assert [each["succeeded"] for each in space.reaches(job, "Complete")["status"]["jobsStatus"]] == [1, 1]
    assert space.kubectl("get", "trainjobs", "--no-headers").split()[:2] == ["job", "Complete"]
    space.remove(job)
    space.until(lambda: not space.all(*JOBSETS) and "job-runtime-snapshot" not in space.names("ConfigMap"))


@pytest.mark.scenario("installed")
def test_a_deadline_ends_a_trainjob_and_its_pods(space):
    space.apply(runtime(step("node", template(container("time.sleep(600)", "node")))))
    job = space.apply(trainjob(activeDeadlineSeconds=3))
    assert true_condition(space.reaches(job, "Failed"), "Failed")["reason"] == "DeadlineExceeded"
    space.until(lambda: not space.all(*JOBSETS) + space.all("Pod"))


@pytest.mark.scenario("installed")
def test_the_api_server_refuses_what_upstreams_webhooks_would(space):
    for item, said in (
        (trainjob(podTemplateOverrides=[{}]), "Use spec.runtimePatches"),
        (trainjob(runtimePatches=[patch(containers=[{"name": "node", "env": [{"name": "A"}]}])]), "spec.trainer.env"),
        (runtime(mlPolicy={"mpi": {}}), "MPI policy"),
        (runtime(mlPolicy={"torch": {}, "jax": {}}), "keep only one"),
    ):
        assert said in space.offer(item, dryRun="All").text
    trainer = {"env": [{"name": "A", "value": "1"}], "resourcesPerNode": {"limits": {"cpu": "1"}}}
    patches = [patch(serviceAccountName="a", volumes=[{"name": "v", "emptyDir": {}}])]
    job = trainjob(suspend=True, managedBy="kueue.x-k8s.io/multikueue", trainer=trainer, runtimePatches=patches)
    job = space.apply(job)
    for change in (
        {"runtimeRef": {"name": "other"}},
        {"trainer": None},
        {"trainer": {"numNodes": 0}},
        {"trainer": {"command": ["x"]}},
        {"trainer": {"env": [{"name": "A", "value": "2"}]}},
        {"trainer": {"resourcesPerNode": {"limits": {"cpu": "2"}}}},
        {"initializer": {"model": {"storageUri": "hf://a"}}},
        {"activeDeadlineSeconds": 1},
        {"managedBy": None},
        {"runtimePatches": [patch(serviceAccountName="b")]},
        {"runtimePatches": [patch(volumes=[{"name": "v", "emptyDir": {"medium": "Memory"}}])]},
    ):
        assert "cannot change" in space.patch(job, spec=change).text, change
    space.change(job, suspend=False, trainer={"image": "", "args": []}, runtimePatches=[*patches, patch("a.b/c")])
    space.patch(job, metadata={"labels": {"while": "running"}}).raise_for_status()


@pytest.mark.scenario("outside")
def test_an_operator_for_one_namespace_leaves_the_jobsets_to_another_controller(space):
    """It runs under the roles that are printed for it. The test stands in for the JobSets' controller."""
    printed = space.project.tool("operator", "manifests", "--image=none", "--kinds=TrainJob", "-n", space.name).stdout
    wanted = ("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding", "ClusterTrainingRuntime")
    objects = [it for it in yaml.safe_load_all(printed) if it["kind"] in wanted]
    objects = [it for it in objects if not it["metadata"]["name"].startswith((f"{rig.NAME}-view", f"{rig.NAME}-edit"))]
    with rig.applied(space, yaml.safe_dump_all(objects)):
        token = space.kubectl("create", "token", rig.NAME).strip()
        operator = rig.Local(space, "--kinds=TrainJob", token=token)
        job = space.apply(trainjob(runtimeRef={"name": "jax-distributed"}))
        (jobset,) = space.until(lambda: space.all(*JOBSETS))
        ending = {"type": "Completed", "status": "True", "reason": "AllJobsCompleted", "message": "done"}
        space.ask("PUT", space.path_of(jobset) + "/status", json=jobset | {"status": {"conditions": [ending]}})
        space.reaches(job, "Complete")
    assert not space.all("Job")
    reads = [line for line in operator.proxy.requests if line.startswith("GET") and "/configmaps" in line]
    assert reads and all("/configmaps/job-runtime-snapshot" in line for line in reads)
