import json
import re

import pytest
import yaml

from gangflow import GangflowError
from gangflow.core.gang import Gang, Role
from gangflow.core.pod import resolve
from gangflow.core.redaction import POD_PREFIX
from gangflow.core.settings import Settings
from gangflow.gang.agent.config import CUDA_VARIABLE
from gangflow.gang.backends.kubernetes.render import Timeouts, gang_name, render
from gangflow.kube.objects import QUEUE_LABEL


def gang(size=1, step="train", task="train", roles=("main",), **options):
    pod, _ = resolve(options, None, Settings({}))
    assignment = {"flow": "F", "run": "1", "step": step, "task": task, "size": size * len(roles)}
    assignment |= {"framework": {"name": "torch"} if size > 1 else None, "nproc": 1, "secrets": []}
    assignment |= {"kubernetes_secrets": [], "store": {}}
    return Gang(tuple(Role(name, size, pod) for name in roles), assignment, {"step_name": step})


def objects(as_jobset=False, **options):
    return render(gang(**options), "team", as_jobset, Timeouts(15, 60))


def template(**options):
    return objects(**options)[0]["spec"]["template"]


def container(**options):
    return template(**options)["spec"]["containers"][0]


def mounts(**options):
    """By path, each volume and the rest of its mount."""
    volumes = {volume.pop("name"): volume for volume in template(**options)["spec"]["volumes"]}
    return {it.pop("mountPath"): volumes[it.pop("name")] | it for it in container(**options)["volumeMounts"]}


def test_a_plain_step_is_one_job_with_nothing_that_was_not_asked_for():
    (job,) = objects()
    spec = job["spec"]["template"]["spec"]
    assert (job["kind"], job["metadata"]["namespace"], job["spec"]["ttlSecondsAfterFinished"]) == (
        "Job",
        "team",
        604800,
    )
    assert spec.keys() == {"restartPolicy", "terminationGracePeriodSeconds", "containers", "volumes"}
    assert spec["terminationGracePeriodSeconds"] == 30
    assert not {"activeDeadlineSeconds", "suspend"} & job["spec"].keys()
    assert not {"envFrom", "ports", "securityContext", "imagePullPolicy"} & container().keys()
    assert container()["resources"] == {"requests": {"cpu": "1", "memory": "4096M", "ephemeral-storage": "10240M"}}
    assert mounts()[container()["workingDir"]] == {"emptyDir": {}}


def test_a_queued_job_replaces_only_pods_that_have_ended():
    assert objects(queue="q")[0]["spec"]["podReplacementPolicy"] == "Failed"
    assert "podReplacementPolicy" not in objects()[0]["spec"]


def test_a_gang_is_the_same_job_with_a_service_or_inside_a_jobset():
    options = {"size": 3, "labels": "team=a,gangflow/run=mine", "annotations": {"note": "b"}}
    job, secret, service = objects(**options)
    jobset, its_secret = objects(as_jobset=True, **options)
    (replicated,) = jobset["spec"]["replicatedJobs"]
    pods = job["spec"]["template"]
    assert (job["spec"]["completionMode"], job["spec"]["completions"], job["spec"]["parallelism"]) == ("Indexed", 3, 3)
    assert replicated["template"]["spec"] | {"ttlSecondsAfterFinished": 604800} == job["spec"] and secret == its_secret
    assert jobset["spec"]["coordinator"] == {"replicatedJob": replicated["name"], "jobIndex": 0, "podIndex": 0}
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", pods["spec"]["subdomain"])
    assert service["spec"]["selector"].items() <= pods["metadata"]["labels"].items()
    for item in (job, secret, service, jobset, replicated["template"], pods):
        assert {"team": "a", "gangflow/run": "1"}.items() <= item["metadata"]["labels"].items()
        assert {"note": "b", "metaflow/step_name": "train"}.items() <= item["metadata"]["annotations"].items()


@pytest.mark.parametrize(
    ("options", "field", "expected"),
    [
        ({"service_account": "a"}, "serviceAccountName", "a"),
        ({"image_pull_secrets": "a"}, "imagePullSecrets", [{"name": "a"}]),
        ({"pod_security_context": {"run_as_user": 0}}, "securityContext", {"runAsUser": 0}),
        ({"node_selector": "a=b", "compute_pool": "c"}, "nodeSelector", {"a": "b", "outerbounds.co/compute-pool": "c"}),
        ({"tolerations": [{"key": "a"}]}, "tolerations", [{"key": "a"}]),
        ({"priority_class": "a"}, "priorityClassName", "a"),
        ({"scheduler_name": "a"}, "schedulerName", "a"),
        ({"runtime_class": "a"}, "runtimeClassName", "a"),
        ({"termination_grace_period": 0}, "terminationGracePeriodSeconds", 0),
    ],
)
def test_an_option_reaches_the_pod(options, field, expected):
    assert template(**options)["spec"][field] == expected


@pytest.mark.parametrize(
    ("options", "field", "expected"),
    [
        ({"image": "a:1"}, "image", "a:1"),
        ({"image_pull_policy": "Never"}, "imagePullPolicy", "Never"),
        (
            {"secrets": "a,b"},
            "envFrom",
            [{"secretRef": {"name": name}, **marked} for marked in ({}, {"prefix": POD_PREFIX}) for name in "ab"],
        ),
        ({"port": 80}, "ports", [{"containerPort": 80}]),
        ({"security_context": {"privileged": False}}, "securityContext", {"privileged": False}),
    ],
)
def test_an_option_reaches_the_container(options, field, expected):
    assert container(**options)[field] == expected


def test_a_value_is_never_expanded_by_kubernetes():
    assert container(executable="$(HOME)/python")["command"][0] == "$$(HOME)/python"


def test_limits():
    assert "gpu" not in json.dumps(container(gpu=0)["resources"])
    assert container(gpu=1)["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    resources = container(gpu=2, gpu_vendor="amd", qos="guaranteed", extended_resources={"a.io/nic": 1})["resources"]
    assert resources["limits"] == resources["requests"] | {"amd.com/gpu": "2", "a.io/nic": "1"}
    assert resources["requests"]["a.io/nic"] == "1"


@pytest.mark.parametrize(
    ("options", "path", "expected"),
    [
        ({}, "/dev/shm", None),
        ({"size": 2}, "/dev/shm", {}),
        ({"gpu": 1}, "/dev/shm", {}),
        ({"size": 2, "shared_memory": 0}, "/dev/shm", None),
        ({"shared_memory": 64}, "/dev/shm", {"sizeLimit": "64Mi"}),
        ({}, "/metaflow_temp", None),
        ({"use_tmpfs": True, "memory": 100}, "/metaflow_temp", {"sizeLimit": "50000000"}),
        ({"tmpfs_size": 8, "tmpfs_path": "/fast"}, "/fast", {"sizeLimit": "8Mi"}),
    ],
)
def test_volumes_in_memory(options, path, expected):
    assert mounts(**options).get(path) == (None if expected is None else {"emptyDir": {"medium": "Memory", **expected}})


def test_tmpfs_is_the_temporary_folder_unless_told_otherwise():
    variable = {"name": "METAFLOW_TEMPDIR", "value": "/metaflow_temp"}
    assert variable in container(use_tmpfs=True)["env"]
    assert variable not in container(use_tmpfs=True, tmpfs_tempdir=False)["env"]


def test_claims():
    found = mounts(
        persistent_volume_claims={"a.b": {"path": "/a", "read_only": True, "sub_path": "x"}}, store_claim="c"
    )
    assert found["/a"] == {"persistentVolumeClaim": {"claimName": "a.b"}, "readOnly": True, "subPath": "x"}
    assert found["/gangflow/store"] == {"persistentVolumeClaim": {"claimName": "c"}}


def test_defaults_against_eviction_and_sidecars_can_be_overridden():
    defaults = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    defaults |= {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
    assert defaults.items() <= template()["metadata"]["annotations"].items()
    own = dict.fromkeys(defaults, "own")
    metadata = template(annotations=own)["metadata"]
    assert own.items() <= metadata["annotations"].items() and metadata["labels"]["sidecar.istio.io/inject"] == "own"


QUEUED = [{"queue": "q"}, {"labels": {QUEUE_LABEL: "q"}}, {"queue": "q", "labels": {QUEUE_LABEL: "other"}}]


@pytest.mark.parametrize("queued", QUEUED)
@pytest.mark.parametrize("as_jobset", [False, True])
def test_a_queued_gang_is_one_suspended_workload(as_jobset, queued):
    rendered = objects(as_jobset, size=2, workload_priority_class="urgent", **queued)
    assert rendered[0]["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "urgent"
    assert (rendered[0]["metadata"]["labels"][QUEUE_LABEL], rendered[0]["spec"]["suspend"]) == ("q", True)
    assert json.dumps(rendered).count(QUEUE_LABEL) == 1


@pytest.mark.parametrize("queued", QUEUED)
def test_a_queued_gang_of_several_jobs_is_refused(queued):
    with pytest.raises(GangflowError, match="Install JobSet"):
        objects(roles=("chief", "worker"), **queued)


def test_a_queue_that_one_role_names_is_the_whole_gangs():
    plain, first, second = (gang(**options) for options in ({}, {"queue": "a"}, {"queue": "b"}))
    jobset = render(plain._replace(roles=plain.roles + first.roles), "team", True, Timeouts(15, 60))[0]
    assert jobset["metadata"]["labels"][QUEUE_LABEL] == "a" and "ephemeral-storage" not in json.dumps(jobset)
    with pytest.raises(GangflowError, match="its roles name a and b"):
        render(plain._replace(roles=first.roles + second.roles), "team", True, Timeouts(15, 60))


@pytest.mark.parametrize(
    ("options", "asked"),
    [({"disk": 0}, None), *((queued, None) for queued in QUEUED), ({"queue": "q", "disk": 10240}, "10240M")],
)
def test_a_queued_pod_asks_for_disk_only_if_the_user_did(options, asked):
    resources = container(qos="guaranteed", **options)["resources"]
    assert resources["requests"].get("ephemeral-storage") == resources["limits"].get("ephemeral-storage") == asked


@pytest.mark.parametrize(("given", "strength"), [("rack", "required"), ({"preferred": "rack"}, "preferred")])
def test_topology_is_an_annotation_of_the_pods(given, strength):
    annotations = template(queue="q", topology=given)["metadata"]["annotations"]
    assert annotations[f"kueue.x-k8s.io/podset-{strength}-topology"] == "rack"


def test_same_topology_adds_to_the_affinity():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    own = {"topologyKey": "zone"}
    pods = template(size=2, same_topology="rack", affinity={"pod_affinity": {required: [own]}})
    first, second = pods["spec"]["affinity"]["podAffinity"][required]
    assert (first, second["topologyKey"]) == (own, "rack")
    assert second["labelSelector"] == {"matchLabels": {"gangflow/gang": pods["metadata"]["labels"]["gangflow/gang"]}}


def test_an_overlay_is_applied_last_and_merges_lists_by_name():
    twice = [{"name": "data", "mountPath": f"/{part}", "subPath": part} for part in "ab"]
    main = {"name": "main", "env": [{"name": "A", "value": "1"}], "volumeMounts": twice}
    main["resources"] = {"requests": {"cpu": "7", "ephemeral-storage": None}}
    sidecar = {"name": "sidecar", "image": "b"}
    metadata = {"labels": {"gangflow/run": None}, "annotations": {"karpenter.sh/do-not-disrupt": None}}
    pods = template(cpu=2, pod_overlay={"metadata": metadata, "spec": {"hostIPC": True, "containers": [sidecar, main]}})
    patched, added = pods["spec"]["containers"]
    assert (added, pods["spec"]["hostIPC"], pods["metadata"]["labels"]["gangflow/run"]) == (sidecar, True, "1")
    assert "karpenter.sh/do-not-disrupt" not in pods["metadata"]["annotations"]
    assert patched["resources"] == {"requests": {"cpu": "7", "memory": "4096M"}}
    assert patched["env"] == container()["env"] + main["env"]
    assert patched["volumeMounts"] == container()["volumeMounts"] + twice


@pytest.mark.parametrize("step", ["a", "9", "eleven_long_then_more", "a" * 100])
def test_every_derived_name_fits_whatever_the_step_is_called(step):
    name = gang_name(gang(step=step, task=f"{step}-1"))
    assert name != gang_name(gang(step=step, task=f"{step}-2"))
    assert re.fullmatch("[a-z][-a-z0-9]*[a-z0-9]", name)
    coordinator_label = f"{name}-scheduler-0-0.{name}"
    pod_name = f"{name}-main-0-99999-abcde"
    assert len(coordinator_label) <= 63 and len(pod_name) <= 63


FLOW = """
    @project(name="sensors")
    class F(FlowSpec):
        @resources(memory=256)
        @step
        def start(self):
            result("ran")
            self.next(self.train, num_parallel=4)

        @resources(cpu=2, memory=256, gpu=1)
        @parallel
        @step
        def train(self):
            self.next(self.join)

        @resources(cpu="1", gpu="0")
        @step
        def join(self, inputs):
            self.next(self.end)

        @step
        def end(self):
            pass
"""
TOLERATIONS = '[{"key":"app","value":"cpu","effect":"NoSchedule"}]'
SETTINGS = {"NODE_SELECTOR": "app=cpu", "TOLERATIONS": TOLERATIONS, "SECRETS": "db-login"}
SETTINGS = {f"METAFLOW_KUBERNETES_{name}": value for name, value in SETTINGS.items()}


@pytest.mark.parametrize("source", ["with", "environment", "file"])
def test_a_dry_run_needs_no_cluster_and_shows_the_options_on_every_pod(project, source):
    project.flow(FLOW)
    project.write(".metaflow/config.json", json.dumps(SETTINGS if source == "file" else {}))
    arguments = f":node_selector=app=cpu,secrets=db-login,tolerations={TOLERATIONS}" if source == "with" else ""
    env = SETTINGS if source == "environment" else {}
    run = project.run("run", "--dry-run", "--with", f"kubernetes{arguments}", env=env)
    shown = list(yaml.safe_load_all(run.stdout))
    assert [item["kind"] for item in shown] == ["Job", "Job", "Secret", "Service", "Job", "Job"]
    specs = [item["spec"]["template"]["spec"] for item in shown if item["kind"] == "Job"]
    for spec in specs:
        assert (spec["nodeSelector"], spec["tolerations"]) == ({"app": "cpu"}, json.loads(TOLERATIONS))
        assert spec["containers"][0]["envFrom"][0] == {"secretRef": {"name": "db-login"}}
        assert spec["containers"][0]["resources"]["requests"]["memory"] == "4096M"
    limits = [spec["containers"][0]["resources"].get("limits") for spec in specs]
    assert limits == [None, {"nvidia.com/gpu": "1"}, None, None]
    assert shown[0]["metadata"]["annotations"]["metaflow/project_flow_name"] == "sensors.user.tester.F"
    assert run.stderr.count("GANGFLOW_KUBERNETES_MEMORY") == 1
    assert not run.results and not (project.folder / ".gangflow").exists()


def test_a_dry_run_shows_a_jobset_on_request_and_says_when_there_is_nothing_to_show(project):
    project.flow(FLOW)
    run = project.run("run", "--dry-run", "--with", "kubernetes", env={"GANGFLOW_KUBERNETES_JOBSET": "true"})
    assert [item["kind"] for item in yaml.safe_load_all(run.stdout)] == ["Job", "JobSet", "Secret", "Job", "Job"]
    assert "No step runs on Kubernetes" in project.run("run", "--dry-run").stderr


def test_a_bad_option_names_its_step_and_value(project):
    project.flow(FLOW)
    refusal = project.run("run", "--with", "kubernetes:qos=BestEffort", code=1).stderr
    assert re.search(r"Step 'start' \(flow.py:\d+\), @kubernetes: qos: got 'BestEffort', .* guaranteed", refusal)


SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SPOT = "cloud.google.com/gke-spot"


def spot_affinity(operator, is_required=True):
    term = {"matchExpressions": [{"key": SPOT, "operator": operator, "values": ["true"]}]}
    if is_required:
        return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"node_selector": {SPOT: "true"}}, None),
        ({"pod_overlay": {"spec": {"nodeSelector": {SPOT: "true"}}}}, None),
        ({"affinity": spot_affinity("In")}, None),
        ({"affinity": spot_affinity("In", is_required=False)}, None),
        ({"affinity": spot_affinity("NotIn")}, "false"),
        ({"node_selector": {SPOT: "true"}, "annotations": {SAFE_TO_EVICT: "false"}}, "false"),
    ],
)
def test_a_pod_for_gkes_spot_nodes_does_not_forbid_its_eviction(options, expected):
    assert template(**options)["metadata"]["annotations"].get(SAFE_TO_EVICT) == expected


@pytest.mark.parametrize(
    ("options", "has_cuda"),
    [
        ({"gpu": 1}, True),
        ({"extended_resources": {"nvidia.com/mig-1g.5gb": 1}}, True),
        ({"gpu": 1, "gpu_vendor": "amd"}, False),
        ({}, False),
    ],
)
def test_only_a_pod_with_nvidias_gpus_checks_their_driver(options, has_cuda):
    names = {variable["name"] for variable in container(**options)["env"]}
    assert (CUDA_VARIABLE in names) == has_cuda
    assert not {"PATH", "LD_LIBRARY_PATH"} & names  # they would replace the image's


def test_a_pod_on_its_nodes_network_uses_the_clusters_dns_unless_told():
    assert template(pod_overlay={"spec": {"hostNetwork": True}})["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert template(pod_overlay={"spec": {"hostNetwork": True, "dnsPolicy": "None"}})["spec"]["dnsPolicy"] == "None"
