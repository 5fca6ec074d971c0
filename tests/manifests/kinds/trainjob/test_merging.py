"""A TrainJob and its runtime: the JobSet that they come to, what is refused, and how a launcher controls them."""

import copy

import pytest

from gangflow.manifests import catalog
from gangflow.manifests.kinds.trainjob import jobset, rules, runtimes
from gangflow.manifests.kinds.trainjob.bound import BoundTrainJob
from support.manifests import World, container, template
from support.trainjobs import patch, runtime, step, trainjob

INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
MOUNT = {"name": "initializer", "mountPath": "/workspace"}


def defaulted(job, its_runtime):
    documents = [catalog.examine(each, "") for each in (job, its_runtime)]
    assert [problem for document in documents for problem in document.problems] == []
    return documents[0].kind.defaulted(job), runtimes.CLUSTER.defaulted(its_runtime)


def build(job, its_runtime):
    pair = defaulted(job, its_runtime)
    before = copy.deepcopy(pair)
    assert rules.mismatches(*pair) == []
    made = jobset.build(*pair)
    assert pair == before, "building changed its input"
    return made


def pod(made, number=0):
    return made["spec"]["replicatedJobs"][number]["template"]["spec"]["template"]


def variables(main):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in main.get("env", ())}


def node(**fields):
    return step("node", "trainer", template(container(name="node", **fields)))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (
            "torch",
            {"PET_NNODES": "3", "PET_NPROC_PER_NODE": "auto", "PET_NODE_RANK": INDEX}
            | {"PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": "29500"},
        ),
        (
            "jax",
            {"JAX_NUM_PROCESSES": "3", "JAX_PROCESS_ID": INDEX, "JAX_COORDINATOR_ADDRESS": "job-node-0-0.job:29500"},
        ),
        (
            "xgboost",
            {"DMLC_TRACKER_URI": "job-node-0-0.job", "DMLC_TRACKER_PORT": "29500"}
            | {"DMLC_TASK_ID": INDEX, "DMLC_NUM_WORKER": "6"},
        ),
    ],
)
def test_the_built_in_runtimes_give_their_frameworks_variables(name, wanted):
    trainer = {"numNodes": 3, "resourcesPerNode": {"limits": {"nvidia.com/gpu": 2}}}
    made = build(trainjob(f"{name}-distributed", trainer=trainer), runtimes.built_in()[f"{name}-distributed"])
    job = made["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert (job["parallelism"], job["completions"]) == (3, 3)
    assert variables(pod(made)["spec"]["containers"][0]) == wanted


@pytest.mark.parametrize(
    ("own", "trainer", "processes"),
    [
        ({}, {}, "1"),
        ({}, {"resourcesPerNode": {"requests": {"cpu": "2500m"}, "limits": {"cpu": 8}}}, "3"),
        ({"limits": {"cpu": 4}}, {}, "4"),
        ({"limits": {"amd.com/gpu": 1}}, {"resourcesPerNode": {"requests": {"cpu": 4}}}, "auto"),
        ({"limits": {"amd.com/gpu": 1}}, {"numProcPerNode": 5}, "5"),
    ],
)
def test_processes_are_counted_from_the_merged_resources(own, trainer, processes):
    made = build(trainjob(trainer=trainer), runtime(node(resources=own)))
    assert variables(pod(made)["spec"]["containers"][0])["PET_NPROC_PER_NODE"] == processes


def test_the_trainer_is_laid_over_the_runtimes_container():
    env = [{"name": "A", "valueFrom": INDEX}, {"name": "B", "value": "$(A)"}]
    resources = {"requests": {"cpu": 1, "memory": "1Gi"}, "claims": [{"name": "gpu"}]}
    main = container(name="node", args=["x"], env=env, resources=resources, ports=[{"containerPort": 80}])
    entry = step("work", "trainer", template(main, container(name="side")))
    injection = {"envInjection": {"targets": [{"jobName": "work", "containerNames": ["side"]}]}}
    its_runtime = runtime(entry, jobset={"network": {"subdomain": "net"}}, mlPolicy={"numNodes": 2, "torch": injection})
    trainer = {"image": "new", "env": [{"name": "A", "value": "a"}], "resourcesPerNode": {"requests": {"cpu": 2}}}
    job = trainjob(trainer=trainer)
    job["metadata"]["labels"] = {"not": "copied"}
    made = build(job, its_runtime)
    merged, side = pod(made)["spec"]["containers"]
    assert (merged["image"], merged["command"], merged["args"]) == ("new", main["command"], ["x"])
    assert merged["env"][:2] == [{"name": "A", "value": "a"}, env[1]]
    assert merged["resources"] == resources | {"requests": {"cpu": 2, "memory": "1Gi"}}
    assert [port["containerPort"] for port in merged["ports"]] == [80, 29500]
    assert (variables(side)["PET_MASTER_ADDR"], variables(side)["PET_NNODES"]) == ("job-work-0-0.net", "2")
    assert made["metadata"] == {"name": "job"}


def test_patches_are_merged_in_order():
    volumes = [{"name": "a", "emptyDir": {}}, {"name": "b", "configMap": {"name": "old", "optional": True}}]
    given = {"nodeSelector": {"a": "1"}, "tolerations": [{"key": "old"}], "volumes": volumes}
    main = container(name="node", volumeMounts=[{"name": "a", "mountPath": "/a"}])
    claim = {"name": "a", "persistentVolumeClaim": {"claimName": "c"}}
    first = {"nodeSelector": {"b": "1"}, "volumes": [claim, {"name": "b", "configMap": {"name": "new"}}]}
    first["containers"] = [{"name": "node", "volumeMounts": [{"name": "b", "mountPath": "/b"}]}]
    second = {"nodeSelector": {"b": "2"}, "tolerations": [{"key": "new"}]}
    job = trainjob(runtimePatches=[patch(first), patch(second, manager="kueue.x-k8s.io/manager")])
    spec = pod(build(job, runtime(step("node", "trainer", template(main, **given)))))["spec"]
    assert (spec["nodeSelector"], spec["tolerations"]) == ({"a": "1", "b": "2"}, [{"key": "new"}])
    assert spec["volumes"] == [claim, {"name": "b", "configMap": {"name": "new", "optional": True}}]
    assert [mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]] == ["/a", "/b"]
    assert spec["containers"][0]["image"] == main["image"]


def test_a_patched_variable_has_one_source():
    secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    side = container(name="side", env=[{"name": "A", "valueFrom": INDEX}])
    job = trainjob(runtimePatches=[patch({"containers": [{"name": "side", "env": [secret]}]})])
    made = build(job, runtime(step("node", "trainer", template(container(name="node"), side))))
    assert pod(made)["spec"]["containers"][1]["env"] == [secret]


def test_an_initializer_gets_its_uri_and_secret_and_every_pod_joins_the_group():
    name = "dataset-initializer"
    fetch = step(name, name, template(container(name=name, volumeMounts=[MOUNT])))
    dataset = {"storageUri": "s3://b/k", "env": [{"name": "A", "value": "a"}], "secretRef": {"name": "keys"}}
    its_runtime = runtime(fetch, node(), podGroupPolicy={"coscheduling": {}})
    made = build(trainjob(initializer={"dataset": dataset}), its_runtime)
    main = pod(made)["spec"]["containers"][0]
    assert variables(main) == {"STORAGE_URI": "s3://b/k", "A": "a"}
    assert main["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert [pod(made, number)["metadata"]["labels"] for number in (0, 1)] == [
        {"scheduling.x-k8s.io/pod-group": "job"}
    ] * 2


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (trainjob(podTemplateOverrides=[{}]), "spec.podTemplateOverrides: Kubeflow Trainer v2.2 removed"),
        (trainjob(podSpecOverrides=[{}]), "Use spec.runtimePatches"),
        (trainjob(labels={"a": "b"}), "spec.labels: Kubeflow Trainer v2.2 removed"),
        (trainjob(trainer={"numProcPerNode": "auto"}), "this is a number. Remove it"),
        (trainjob(trainer={"command": ["tune", "run"]}), "does not support `tune run`"),
        (trainjob(trainer={"numNode": 2}), "Did you mean 'numNodes'?"),
        (trainjob(kind="Runtime"), "spec.runtimeRef.kind: 'Runtime' is not allowed"),
        (trainjob(runtimePatches=[patch({"hostNetwork": True})]), "hostNetwork: there is no such field"),
        (trainjob(runtimePatches=[patch({"containers": [{"name": "node", "env": [{"name": "A"}]}]})]), "trainer.env"),
        (runtime(name="Mine"), "metadata.name: it is 'Mine'"),
        (runtime(mlPolicy={"mpi": {}}), "does not support the MPI policy"),
        (runtime(mlPolicy={"flux": {}}), "does not support the Flux policy"),
        (runtime(mlPolicy={"torch": {"numProcPerNode": "auto"}}), "Set spec.trainer.numProcPerNode"),
        (runtime(mlPolicy={"torch": {"elasticPolicy": {}}}), "use a PyTorchJob"),
        (runtime(mlPolicy={"torch": {}, "jax": {}}), "it has torch and jax"),
        (runtime(step("node", "trainer", replicas=2)), "replicas: it must be 1"),
        (runtime(step("work", "trainer")), "none is named 'node'"),
        (runtime(step("a", dependsOn=[{"name": "b", "status": "Ready"}])), "spec.template.spec.replicatedJobs[0].dep"),
        (
            runtime(mlPolicy={"torch": {"envInjection": {"targets": [{"jobName": "a", "containerNames": ["b"]}]}}}),
            "'a'",
        ),
        ({"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob"}, "does not support MPIJob"),
    ],
)
def test_what_is_refused_by_itself(document, said):
    (problem,) = catalog.examine(document, "").problems
    assert said in str(problem) and not problem.is_warning


@pytest.mark.parametrize(
    ("job", "its_runtime", "said"),
    [
        (trainjob(trainer={"env": [{"name": "PET_NNODES"}]}), runtime(), "policy sets PET_NNODES"),
        (trainjob(trainer={"numNodes": 2}), runtime(step("node")), "has no replicated job with the label"),
        (trainjob(initializer={"model": {}}), runtime(), "has no replicated job 'model-initializer'"),
        (trainjob(initializer={"model": {}}), runtime(step(*["model-initializer"] * 2)), "mounts no volume"),
        (trainjob(runtimePatches=[patch({}, "nodes")]), runtime(), "Did you mean 'node'?"),
        (trainjob(runtimePatches=[patch({"initContainers": [{"name": "node"}]})]), runtime(), "its initContainers"),
        (trainjob(name="a" * 55), runtime(), "Shorten the TrainJob's name"),
    ],
)
def test_what_is_refused_of_the_two_together(job, its_runtime, said):
    (problem,) = rules.mismatches(*defaulted(job, its_runtime))
    assert said in str(problem)


def launched(job, its_runtime):
    world = World(job, settled=False)
    world.kind = BoundTrainJob(runtimes.CLUSTER.defaulted(its_runtime))
    return world.settle()


def test_a_launcher_makes_the_group_and_the_jobs_in_order():
    after = step("node", "trainer", dependsOn=[{"name": "first", "status": "Complete"}])
    world = launched(trainjob(), runtime(step("first"), after, podGroupPolicy={"volcano": {}}))
    assert world.created == [("PodGroup", "job"), ("Service", "job"), ("Job", "job-first-0")]
    world.set_job("job-first-0", "Complete").set_job("job-node-0", "Complete")
    assert world.kind.outcome(world.job)["type"] == "Completed"


def test_a_launcher_holds_the_deadline():
    world = launched(trainjob(activeDeadlineSeconds=60), runtime())
    assert not world.kind.outcome(world.settle(59).job) and world.decision.recheck_at == world.now + 1
    assert world.settle(1).condition("Failed") == ("True", "DeadlineExceeded")
    assert not world.names("Job")
