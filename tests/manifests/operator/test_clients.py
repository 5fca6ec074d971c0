"""Real clients, unmodified, and gangflow's own gangs and manifests."""

import os
import sys
from pathlib import Path

import pytest

from gangflow.kube.objects import name_of
from gangflow.manifests.operator.scope import HOME
from support import flows
from support.cluster import IMAGE, TORCH_IMAGE
from support.manifests import entry, jobset, save

pytestmark = pytest.mark.scenario("installed", is_slow=True)

CLIENTS = Path(sys.prefix, "clients", "bin")
JOBSETS = "JobSet", "jobset.x-k8s.io/v1alpha2"
METAFLOW = """
    import socket, time
    from metaflow import FlowSpec, current, kubernetes, parallel, step

    class Gang(FlowSpec):
        @step
        def start(self):
            self.next(self.train, num_parallel=2)

        @kubernetes(image="local.test/clients:1", cpu=0.05, memory=512, disk=100)
        @parallel
        @step
        def train(self):
            self.seen = rank, leader = current.parallel.node_index, current.parallel.main_ip
            # The ranks must meet: Metaflow's control task waits for no worker, and its host name ends with it.
            if rank == 0:
                socket.create_server(("", 29500)).accept()
            else:
                while socket.socket().connect_ex((leader, 29500)):
                    time.sleep(0.1)
            self.next(self.join)

        @step
        def join(self, inputs):
            ranks, leaders = zip(*sorted(each.seen for each in inputs))
            print("RESULT", [list(ranks), len(set(leaders))])
            self.next(self.end)

        @step
        def end(self):
            pass

    Gang()
"""
KUBEFLOW = """
    import json, sys
    from kubeflow.training import TrainingClient

    def train():
        import os
        print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])

    client = TrainingClient(namespace=sys.argv[1])
    client.create_job(name="sdk", train_func=train, base_image=sys.argv[2], num_workers=1)
    client.wait_for_job_conditions("sdk", polling_interval=1)
    print("RESULT", json.dumps([client.is_job_succeeded("sdk"), client.get_job_logs("sdk")[0]]))
    client.delete_job("sdk")
"""
TRAINER = """
    import json, pathlib, sys
    from kubeflow.trainer import CustomTrainer, KubernetesBackendConfig, TrainerClient, options

    def train():
        import os, time, torch, torch.distributed.nn
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([float(os.environ["RANK"]) + 1])).backward()
        print("gradient", model.module.weight.grad.item(), flush=True)
        while not os.path.exists("/test/seen"):
            time.sleep(0.1)
        del model  # or Gloo's threads outlive the group, and can abort the exit
        torch.distributed.destroy_process_group()

    client = TrainerClient(KubernetesBackendConfig(namespace=sys.argv[1]))
    runtimes = sorted(runtime.name for runtime in client.list_runtimes())
    pod = options.PodSpecPatch(
        volumes=[{"name": "test", "hostPath": {"path": str(pathlib.Path.cwd())}}],
        containers=[options.ContainerPatch("node", volume_mounts=[{"name": "test", "mountPath": "/test"}])],
    )
    job = options.JobTemplatePatch(spec=options.JobSpecPatch(options.PodTemplatePatch(spec=pod)))
    template = options.JobSetTemplatePatch(spec=options.JobSetSpecPatch([options.ReplicatedJobPatch("node", job)]))
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin:/test"}
    name = client.train(
        trainer=CustomTrainer(train, image=sys.argv[2], num_nodes=2, env=env),
        options=[options.RuntimePatch(options.TrainingRuntimeSpecPatch(template))],
    )
    states = [client.wait_for_job_status(name, {"Running"}, polling_interval=1).status]
    pathlib.Path("seen").touch()
    states.append(client.wait_for_job_status(name, polling_interval=1).status)
    lines = [line for step in ("node-0", "node-1") for line in client.get_job_logs(name, step=step)]
    kinds = set()
    while not kinds >= {"TrainJob", "JobSet", "Pod"}:
        kinds = {event.involved_object_kind for event in client.get_job_events(name)}
    client.delete_job(name)
    print("RESULT", json.dumps([runtimes, states, [it for it in lines if "gradient" in it], client.list_jobs()]))
"""


def client(space, source, *arguments):
    if not CLIENTS.exists():
        pytest.skip("Metaflow and Kubeflow's SDKs are not installed; `make images` installs them")
    env = {"PATH": f"{CLIENTS}{os.pathsep}{os.environ['PATH']}", "USER": "tester"}
    return space.project.command(CLIENTS / "python", space.project.write("client.py", source), *arguments, env=env)


def test_metaflow_runs_a_parallel_step(space):
    space.use_s3()
    space.patch(space.all("Secret")[0], stringData={"METAFLOW_SKIP_INSTALL_DEPENDENCIES": "1"}).raise_for_status()
    space.project.env["METAFLOW_KUBERNETES_NAMESPACE"] = space.name
    assert client(space, METAFLOW, "--no-pylint", "run").wait().result == [[0, 1], 1]
    assert space.counts(space.reaches(*space.all(*JOBSETS), "Completed"), "succeeded") == 2


def test_the_kubeflow_sdk_creates_a_job_waits_and_reads_its_log(space):
    assert client(space, KUBEFLOW, space.name, IMAGE).wait().result == [True, {"sdk-master-0": "rank 0 of 1\n"}]
    space.until(lambda: not space.all("Pod"))


def test_the_trainer_sdk_trains_a_function_on_two_nodes_as_a_user_of_one_namespace(space):
    space.become("--clusterrole=edit")
    # The image has torch's modules, but not the commands that pip makes for them.
    space.project.write("torchrun", '#!/bin/sh\nexec python3 -m torch.distributed.run "$@"\n').chmod(0o755)
    space.project.env["KUBEFLOW_SYSTEM_NAMESPACE"] = HOME
    done = client(space, TRAINER, space.name, TORCH_IMAGE).wait()
    runtimes = [f"{framework}-distributed" for framework in ("jax", "torch", "xgboost")]
    assert done.result == [runtimes, ["Running", "Complete"], ["gradient 1.5"] * 2, []]
    assert "not available" not in done.stderr
    space.until(lambda: not space.all("Pod"))


def test_a_gang_restarts_in_its_pods_and_a_lost_pod_is_replaced(space):
    body = """
        result([attempt, rank, os.environ["METAFLOW_KUBERNETES_POD_ID"]])
        time.sleep([1, 600, 0][attempt])
        assert attempt or rank == 0
    """
    space.become("--clusterrole=edit")
    space.project.flow(flows.gang(body, "kubernetes", "retry(times=1, minutes_between_retries=0)", size=2))
    made = space.record("Pod")
    run = space.project.start("run")
    run.wait_for(r"RESULT \[1, ", count=2)
    (job,) = space.all(*JOBSETS)
    assert job["status"]["restarts"] == 0 and space.names("Job") == [f"{name_of(job)}-main-0"]
    space.remove(space.all("Pod")[1])
    pods = {(attempt, rank): pod for attempt, rank, pod in run.wait().results}
    assert pods[1, 0] == pods[2, 0] and pods[0, 1] == pods[1, 1] != pods[2, 1]
    assert any("generateName" not in pod["metadata"] for pod in made.added())  # the launcher's, and not the Job's
    space.until(lambda: not space.all(*JOBSETS) + space.all("Job") + space.all("Service"))


def test_a_gang_has_several_roles(space):
    jobs = space.record("Job")
    space.project.script("result(json.loads(os.environ['TF_CONFIG'])['task']['type'])")
    roles = "--framework", "tensorflow", "--role", "chief=1", "--role", "worker=1"
    assert sorted(space.project.launch("--with", "kubernetes", *roles, "train.py").wait().results) == [
        "chief",
        "worker",
    ]
    assert [job["metadata"]["ownerReferences"][0]["kind"] for job in jobs.added()] == ["JobSet"] * 2


def test_a_gang_of_one_is_one_pod(space):
    pods = space.record("Pod")
    space.project.flow(flows.gang("result(current.parallel.num_nodes)", "kubernetes", size=1))
    run = space.project.run("run")
    assert run.result == 1
    assert len(pods.added()) == 1, run.text + space.kubectl("get", "events")


def test_gangflow_run_hands_a_manifest_to_the_operator(space):
    run = space.project.launch(save(space.project, jobset(entry("a", "result(1)"))), "--with", "kubernetes").wait()
    assert run.result == 1 and "for its operator" in run.stderr
