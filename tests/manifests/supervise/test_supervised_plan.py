"""What a supervised manifest's gang is made of, with no cluster."""

import json
import os
import re

import pytest
import yaml

from gangflow.cli import supervise
from gangflow.core import masking
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.deploy.driver_spec import DriverSpec
from gangflow.exception import GangflowError
from gangflow.gang import barrier, replicas
from gangflow.gang.backends.kubernetes.render import NEVER_RUN, jobs_of, render
from gangflow.kube.objects import QUEUE_LABEL
from gangflow.manifests import catalog
from gangflow.manifests.kinds.trainjob import jobset, runtimes
from gangflow.store import cloud_variables
from support.manifests import container, entry, listed, template, training, variables
from support.manifests import jobset as a_jobset

INDEX = {"fieldRef": {"fieldPath": "metadata.labels['training.kubeflow.org/replica-index']"}}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_of(*documents, retries=None, settings=None, **options):
    with open("job.yaml", "w") as file:
        yaml.safe_dump_all(documents, file, sort_keys=False)
    script = Script(["job.yaml"], **options)
    store = {"url": "/store", "endpoint": None}
    settings = Settings({"the test": settings or {}})
    return supervise.run_of(script, supervise.Request(retries, None, is_dry_run=True), settings, store, False)


def pods_of(run):
    return [job["spec"]["template"] for job in jobs_of(render(run.gang, None, False, NEVER_RUN))]


def started(run, inherited=None, address="10.0.0.{}"):
    """The command and the variables of each rank, as the kubelet, the leader and the task's process make them."""
    task = run.gang.assignment
    pods = [pod for role, pod in zip(run.gang.roles, pods_of(run), strict=True) for _ in range(role.replicas)]
    found = []
    with barrier.rank_variables(task, 0, list(map(address.format, range(task["size"])))) as by_rank:
        for rank, pod in enumerate(pods):
            own = dict(inherited or {})
            for each in pod["spec"]["containers"][0]["env"]:
                own[each["name"]] = replicas.expanded(each.get("value", "from the pod"), own)
            found.append(replicas.container(task["framework"]["job"], rank, own | by_rank[rank]["environment"]))
    return found


def pytorch(*others, roles=None, pod=None, spec=None, **fields):
    made = template(container(name="pytorch") | fields, *others, **(pod or {}))
    counts = roles or {"Master": 1, "Worker": 2}
    return training(
        "PyTorchJob", {role: {"replicas": n, "template": made} for role, n in counts.items()}, **(spec or {})
    )


def trainjob(runtime="torch-distributed", **trainer):
    spec = {"runtimeRef": {"name": runtime}, "trainer": {"numNodes": 3, "command": ["torchrun", "a.py"], **trainer}}
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {"name": "job"},
        "spec": spec,
    }


@pytest.mark.parametrize(
    ("job", "order", "deciding", "servers"),
    [
        (training("PyTorchJob", {"Worker": 11, "Master": 1}, nprocPerNode="4"), "master worker", [0], []),
        (training("PyTorchJob", {"Worker": 2}), "worker", [0, 1], []),
        (training("TFJob", {"PS": 2, "Worker": 1, "Chief": 1}), "chief worker ps", [0], [1, 2, 3]),
        (training("TFJob", {"Worker": 2, "PS": 1, "Evaluator": 1}), "worker ps evaluator", [0], [2]),
        (training("TFJob", {"Worker": 2}, successPolicy="AllWorkers"), "worker", [0, 1], []),
        (training("TFJob", {"Worker": 1}), "worker", [0], []),
        (training("JAXJob", {"Worker": 3}), "worker", [0, 1, 2], []),
        (training("XGBoostJob", {"Master": 1, "Worker": 2}), "master worker", [0], []),
        (training("MXJob", {"Scheduler": 1, "Server": 1, "Worker": 2}), "scheduler worker server", [0, 1, 2], [3]),
        (listed("TFJob", {"ps": 1, "worker": 2}), "worker ps", [0], [2]),
    ],
)
def test_each_replica_has_its_controllers_variables_and_its_part_in_success(job, order, deciding, servers):
    run = run_of(job)
    assert [role.name for role in run.gang.roles] == order.split()
    kind = catalog.examine(job, "").kind
    pods = [it for it in kind.children(kind.defaulted(job)) if it["kind"] == "Pod"]
    pods = [pod for role in order.split() for pod in pods if role in pod["metadata"]["name"].split("-")]
    ranks = {pod["metadata"]["name"]: rank for rank, pod in enumerate(pods)}

    def with_addresses(text):
        host = rf"({'|'.join(ranks)})(-service|\.default\.svc)?\b"
        return re.sub(host, lambda found: f"10.0.0.{ranks[found[1]]}", text)

    for pod, (_, ours) in zip(pods, started(run), strict=True):
        theirs = {name: with_addresses(value) for name, value in variables(pod).items()}
        if job["kind"] == "XGBoostJob":
            theirs["MASTER_PORT"] = ours[replicas.PORT]
        given = {name: it for name, it in ours.items() if not name.startswith(("GANGFLOW_", "MF_", "METAFLOW_"))}
        assert given == theirs
    places = [replicas.replica_of(run.gang.assignment["framework"]["job"], rank) for rank in ranks.values()]
    assert [rank for rank, each in enumerate(places) if each.decides] == deciding
    assert [rank for rank, each in enumerate(places) if each.spec["is_server"]] == servers


@pytest.mark.parametrize("policy", ["torch", "jax", "xgboost"])
def test_a_trainjobs_node_has_the_variables_of_its_jobset(policy):
    job = trainjob(f"{policy}-distributed", env=[{"name": "MINE", "value": "$(PET_NODE_RANK)"}])
    runtime = runtimes.built_in()[f"{policy}-distributed"]
    built = jobset.build(
        catalog.examine(job, "").kind.defaulted(job), runtimes.KINDS[runtime["kind"]].defaulted(runtime)
    )
    (node,) = built["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
    for rank, (command, ours) in enumerate(started(run_of(job))):
        theirs = {it["name"]: it.get("value", str(rank)).replace("job-node-0-0.job", "10.0.0.0") for it in node["env"]}
        theirs |= {"MINE": str(rank)} if policy == "torch" else {}
        theirs |= {"DMLC_TRACKER_PORT": ours[replicas.PORT]} if policy == "xgboost" else {}
        assert {name: ours[name] for name in theirs} == theirs
        assert command == ["torchrun", "a.py"] and ours["JOB_COMPLETION_INDEX"] == str(rank)


def test_references_are_expanded_as_the_kubelet_would():
    env = [
        {"name": "INDEX", "valueFrom": INDEX},
        {"name": "TOO_EARLY", "value": "$(RANK)"},
        {"name": "SECRET", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
        {"name": "MIXED", "value": "$(INDEX) $(SECRET) $(RANK) $$(INDEX)"},
        {"name": "RANK", "value": "the kind's wins"},
        {"name": "REPLACED", "value": "no"},
    ]
    line = "$(RANK) $(MIXED) $$ $$(RANK) $(HOME) $(echo $$) $RANK $(REPLACED)"
    args = [line, "tcp://job-worker-1.team.svc:1", "out/job-master-0", "job-master-0.log"]
    run = run_of(pytorch(command=["sh", "-c"], args=args, env=env), env={"REPLACED": "$(RANK)"})
    command, ours = started(run, {"HOME": "of the image"}, "fd00::{}")[2]
    expanded = "2 1 from the pod $(RANK) $(INDEX) $ $(RANK) $(HOME) $(echo $$) $RANK $(RANK)"
    assert command == ["sh", "-c", expanded, "tcp://[fd00::2]:1", *args[2:]]
    assert (ours["TOO_EARLY"], ours["MASTER_ADDR"]) == ("$(RANK)", "fd00::0")
    run = run_of(pytorch(command=["$(KEY)"], envFrom=[{"configMapRef": {"name": "c"}}]))
    assert started(run, {"KEY": "of the ConfigMap"})[0][0] == ["of the ConfigMap"]


def test_the_pod_keeps_its_template_and_gets_no_resources_of_ours():
    spec = {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "d"}}, {"name": "shm", "emptyDir": {}}],
        "initContainers": [container(name="fetch")],
        "nodeSelector": {"a": "b"},
        "securityContext": {"runAsUser": 7},
        "terminationGracePeriodSeconds": 4,
        "serviceAccountName": "trainer",
        "tolerations": [{"key": "own", "operator": "Exists"}],
    }
    mounts = [{"name": "data", "mountPath": "/data"}, {"name": "shm", "mountPath": "/dev/shm"}]
    cores = {"name": "CORES", "valueFrom": {"resourceFieldRef": {"containerName": "pytorch", "resource": "limits.cpu"}}}
    fields = {"workingDir": "/app", "envFrom": [{"configMapRef": {"name": "c"}}], "securityContext": {"runAsGroup": 8}}
    limits = {"cpu": "2", "nvidia.com/gpu": 1}
    job = pytorch(
        container(name="side"), pod=spec, volumeMounts=mounts, env=[cores], resources={"limits": limits}, **fields
    )
    job["metadata"] |= {"namespace": "team", "labels": {QUEUE_LABEL: "q", "team": "x"}}
    run = run_of(job, spares=1, output="/data/out", settings={"GANGFLOW_KUBERNETES_SECRETS": "s3"})
    root = render(run.gang, None, False, NEVER_RUN)[0]
    assert root["spec"]["suspend"] and root["spec"]["parallelism"] == 4
    assert {QUEUE_LABEL: "q", "team": "x"}.items() <= root["metadata"]["labels"].items()
    (pod,) = (each["spec"] for each in pods_of(run))
    main, side = pod["containers"]
    assert {name: pod[name] for name in spec} | {"volumes": pod["volumes"][-2:]} == spec and side == container(
        name="side"
    )
    assert main["resources"] == {"requests": {}, "limits": limits} and main["workingDir"] == "/app"
    assert [it for it in main["volumeMounts"] if "gangflow" not in it["name"]] == mounts
    assert main["envFrom"][:2] == [{"secretRef": {"name": "s3"}}, *fields["envFrom"]]
    assert '"containerName": "main"' in json.dumps(main["env"]) and main["securityContext"] == {"runAsGroup": 8}
    assert run.gang.roles[0].pod.namespace == "team" and run.gang.assignment["policy"]["grace"] == 4
    assert run.gang.assignment["work"]["durable"]["claims"] == ["/data"]
    assert run.plan.folders.outputs == {"/data/out": "out"}
    assert "workingDir" not in pods_of(run_of(pytorch()))[0]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("job", "given", "retries"),
    [
        (pytorch(), None, 6),
        (pytorch(), 0, 0),
        (pytorch(spec={"runPolicy": {"backoffLimit": 2}}), None, 1),
        (pytorch(spec={"runPolicy": {"backoffLimit": 0}}), None, 0),
        (
            training("TFJob", {"Worker": 1}) | {"metadata": {"name": "j", "annotations": {"gangflow/restart": "gang"}}},
            None,
            6,
        ),
        (training("TFJob", {"Worker": 1}, runPolicy={"backoffLimit": 2}), None, 0),
        (pytorch(roles={"Worker": 2}, spec={"elasticPolicy": {"maxRestarts": 9}}), None, 9),
        (trainjob(), None, 6),
    ],
)
def test_retries_default_to_the_jobs_own_limit(job, given, retries):
    assert run_of(job, retries=given).gang.assignment["policy"]["retries"] == retries


def test_roles_keep_their_restart_policy_and_workers_are_awaited_unless_the_job_cleans_its_pods():
    roles = {"Chief": 1, "Worker": {"restartPolicy": "ExitCode", "template": template(container(name="tensorflow"))}}

    def planned(retries=None, **spec):
        run = run_of(training("TFJob", roles | {"Evaluator": 1}, **spec), retries=retries)
        job = run.gang.assignment["framework"]["job"]
        return job["obeys_never"], [(role["restart_policy"], role["finishing"]) for role in job["roles"]]

    assert planned() == (True, [("Never", None), ("ExitCode", None), ("Never", 300)])
    cleaning = planned(2, runPolicy={"cleanPodPolicy": "Running"})
    assert cleaning == (False, [("Never", 300), ("ExitCode", 300), ("Never", 300)])


def test_the_stores_aws_variables_and_the_templates_are_kept_apart(monkeypatch):
    secrets = {
        "store": {"AWS_ACCESS_KEY_ID": "store", "AWS_SESSION_TOKEN": "store", "AWS_REGION": "same", "OTHER": "kept"},
        "data": {"AWS_ACCESS_KEY_ID": "data", "AWS_REGION": "same"},
    }
    own = {"name": "AWS_ENDPOINT_URL", "value": "http://127.0.0.1:1"}
    job = pytorch(env=[own], envFrom=[{"secretRef": {"name": "data"}}])
    run = run_of(job, kubernetes={"secrets": ["store"]})
    main = pods_of(run)[0]["spec"]["containers"][0]
    pod = {}
    for source in main["envFrom"]:
        pod |= {source.get("prefix", "") + name: value for name, value in secrets[source["secretRef"]["name"]].items()}
    command = started(run, pod)[0][1]
    aws = {name: value for name, value in command.items() if name.startswith("AWS_")}
    assert aws == secrets["data"] | {own["name"]: own["value"]} and command["OTHER"] == "kept"
    for each in main["env"]:
        pod[each["name"]] = replicas.expanded(each.get("value", ""), pod)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", pod)
        assert cloud_variables.for_store() | {"OTHER": "kept"} == secrets["store"]


def test_a_driver_gets_nothing_of_the_templates():
    job = pytorch(pod={"initContainers": [container(name="fetch")]})
    run = run_of(job, kubernetes={"store_claim": "runs"})
    driver = DriverSpec.of_script(run, is_dry_run=True, warn=print)
    assert "spec" in run.gang.roles[0].pod.pod_overlay and "spec" not in driver.pod.pod_overlay


def test_an_elastic_job_is_an_elastic_gang():
    run = run_of(pytorch(roles={"Worker": 3}, spec={"elasticPolicy": {"minReplicas": 2, "maxReplicas": 4}}))
    assert run.gang.assignment["elastic"] == [2, 3]
    ours = started(run)[1][1]
    assert (ours["PET_NNODES"], ours["PET_RDZV_ENDPOINT"], ours["PET_MAX_RESTARTS"]) == ("3:3", "10.0.0.0:23456", "0")


@pytest.mark.parametrize(
    ("job", "options", "said"),
    [
        (pytorch(command=None), {}, r"Master.template.spec.containers\[0\].command: it is missing"),
        (pytorch(livenessProbe={"exec": {"command": ["true"]}}), {}, "livenessProbe"),
        (pytorch(pod={"activeDeadlineSeconds": 5}), {}, "template.spec.activeDeadlineSeconds"),
        (pytorch(pod={"hostname": "a"}), {}, "spec.hostname"),
        (pytorch() | {"metadata": {"name": "job", "finalizers": ["a.b/c"]}}, {}, "metadata.finalizers"),
        (pytorch(container(name="main")), {}, r"containers\[1\].name"),
        (pytorch(workingDir="/gangflow/work"), {}, "workingDir"),
        (pytorch(args=["ping job-worker-$i"]), {}, "args: it puts a replica's host name together"),
        (
            pytorch(pod={"initContainers": [container(name="w", args=["job-master-0"])]}),
            {},
            r"initContainers\[0\].args",
        ),
        (pytorch(container(name="side", args=["$(RANK)"])), {}, r"containers\[1\].args\[0\]: RANK"),
        (pytorch(container(name="side", env=[{"name": "I", "valueFrom": INDEX}])), {}, "no such .*replica-index"),
        (pytorch(spec={"runPolicy": {"activeDeadlineSeconds": 5}}), {}, "activeDeadlineSeconds"),
        (pytorch(spec={"runPolicy": {"suspend": True}}), {}, "runPolicy.suspend"),
        (pytorch(spec={"runPolicy": {"schedulingPolicy": {"minAvailable": 1}}}), {}, "minAvailable"),
        (pytorch(spec={"elasticPolicy": {"rdzvBackend": "etcd"}}), {}, "rdzvBackend"),
        (training("TFJob", {"Worker": 1}, enableDynamicWorker=True), {}, "enableDynamicWorker"),
        (trainjob(command=None), {}, "torch-distributed, .*command: it is missing"),
        (a_jobset(entry("a")), {}, "a JobSet has no ranks"),
        (pytorch(), {"kubernetes": {"image": "x"}}, "kubernetes:image does not apply"),
        (
            training(
                "PyTorchJob", {"Master": 1, "Worker": {"template": template(container(name="pytorch", image="x"))}}
            ),
            {"spares": 1},
            "Worker.template: a spare .* in image",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(job, options, said):
    with pytest.raises(GangflowError, match=said):
        run_of(job, **options)


def test_no_value_of_a_variable_is_recorded_and_only_included_files_are_sent(tmp_path):
    def role(value):
        env = [{"name": "PATH", "value": value}, {"name": "MINE", "value": "plain-words"}]
        return {"template": template(container(name="pytorch", env=env, args=["plain-words"]))}

    job = training("PyTorchJob", {"Master": role("/m1"), "Worker": role("/w1")})
    job["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(job)}
    (tmp_path / "notes.py").touch()
    run = run_of(job)
    record = run._launch_record()
    assert not re.search("/m1|/w1|plain-words", json.dumps([record, run.gang.roles[0].pod.annotations]))
    answers = {"PATH": "/m1", "PATH__2": "/w1", "MINE": "plain-words"}
    whole = masking.filled(record, lambda place: answers[place["variable"].removeprefix("GANGFLOW_MASKED_ENV_")])
    assert whole["manifest"]["spec"] == job["spec"]
    package = run.sending().package
    assert not package.code and not package.included and not package.idle_exclusions
    assert list(run_of(job, include=".").sending().package.included) == [str(tmp_path / "notes.py")]
