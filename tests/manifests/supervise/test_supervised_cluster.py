"""Supervised manifests in pods."""

import re

import pytest

from gangflow.kube.api import PODS
from gangflow.kube.objects import name_of, uid_of
from support import manifests
from support.project import eventually

# Each step needs all ranks, and rank 0 saves it on its own disk. Rank 1 dies at step 3 and waits at step 6, once each.
TRAIN = """
import os, signal, time, torch, torch.distributed.nn
from torch import distributed

distributed.init_process_group("gloo")
rank = distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
weight = model.module.weight
first, value = torch.load("out/state") if os.path.exists("out/state") else (0, 0.0)
weight.data.fill_(value)
print("RANK", rank, os.environ["METAFLOW_KUBERNETES_POD_ID"], "FROM", first)
for step in range(first, 9):
    model.zero_grad()
    ((model(torch.ones(1)) - 4 * rank) ** 2).sum().backward()
    weight.data -= 0.25 * weight.grad
    if rank == 0:
        torch.save((step + 1, weight.item()), "out/new")
        os.rename("out/new", "out/state")
    distributed.barrier()
    if rank == 1 and step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 6:
        print("WAITING")
        time.sleep(600)
open(f"out/weight-{rank}", "w").write(repr(weight.item()))
distributed.barrier()
os._exit(0)
"""


@pytest.mark.framework
def test_ddp_goes_on_in_its_pods_after_a_killed_rank_and_a_deleted_pod(project, cluster, torch_image):
    main = {"name": "pytorch", "image": torch_image, "command": ["python3", "-c", TRAIN], "workingDir": "/scratch"}
    main["volumeMounts"] = [{"name": "scratch", "mountPath": "/scratch"}]
    pod = manifests.template(main, volumes=[{"name": "scratch", "emptyDir": {}}])
    job = manifests.training("PyTorchJob", {"Master": {"template": pod}, "Worker": {"template": pod}})
    run = project.launch(manifests.save(project, job), "--supervise", "--retries", 1, "--output", "/scratch/out")
    run.wait_for("WAITING", count=2)
    pods = {uid_of(pod): name_of(pod) for pod in cluster.running_pods()}
    (worker,) = [name for name in pods.values() if "worker" in name]
    cluster.ask("DELETE", PODS.path(cluster.name, worker))
    run.wait()

    starts = re.findall(r"RANK (\d) (\S+) FROM (\d)", run.stdout)
    by_rank = [[uid for each, uid, _ in starts if each == rank] for rank in "01"]
    assert [first for rank, _, first in sorted(starts, key=lambda it: it[0])] == ["0", "4", "7"] * 2
    assert len(set(by_rank[0])) == 1 and by_rank[0][0] in pods
    assert by_rank[1][0] == by_rank[1][1] != by_rank[1][2]
    # Each step halves the distance to 2, so a lost or a repeated one would show.
    assert [float((project.folder / f"out/weight-{rank}").read_text()) for rank in "01"] == [2 - 2 / 2**9] * 2
    assert [verdict["cause"] and verdict["cause"]["rank"] for verdict in project.records("job").verdicts("job")] == [
        1,
        1,
        None,
    ]


def test_a_tfjob_has_its_template_ends_with_its_chief_and_runs_again_from_its_record(project, cluster):
    cluster.create("v1", "ConfigMap", "settings", data={"SHARED": "from the map"})
    code = """
    task = json.loads(env["TF_CONFIG"])["task"]
    if task["type"] == "ps":
        wait_for("never")
    with open(env["GANGFLOW_METRICS_FILE"], "a") as file:
        print('{"step": 1, "loss": 0.5}', file=file)
    result([sys.argv[1:], env["MINE"], os.getcwd(), open("fetched").read()])
    """
    mount = {"volumeMounts": [{"name": "work", "mountPath": "/scratch"}], "workingDir": "/scratch"}
    env = [{"name": "MINE", "value": "private-words"}]
    main = manifests.container(code, "tensorflow", args=["$(SHARED)"], env=env, **mount)
    main["envFrom"] = [{"configMapRef": {"name": "settings"}}]
    fetch = manifests.container("open('fetched', 'w').write('data')", "fetch", **mount)
    pod = manifests.template(main, initContainers=[fetch], volumes=[{"name": "work", "emptyDir": {}}])
    job = manifests.training("TFJob", {"PS": {"template": pod}, "Chief": {"template": pod}})
    expected = [["from the map"], "private-words", "/scratch", "data"]
    assert project.tool("run", manifests.save(project, job), "--supervise").result == expected
    assert "loss" in project.tool("metrics", "job").stdout

    stored = b"".join(path.read_bytes() for path in project.folder.glob(".gangflow/**/*.json"))
    assert b"from the map" not in stored and b"private-words" not in stored and b"tfReplicaSpecs" in stored
    (project.folder / "job.yaml").unlink()
    assert "GANGFLOW_MASKED_ENV_MINE" in project.tool("rerun", "job", code=1).stderr
    assert project.tool("rerun", "job", env={"GANGFLOW_MASKED_ENV_MINE": "private-words"}).result == expected
    eventually(lambda: not cluster.running_pods())


def test_a_job_has_aws_keys_beside_the_stores_and_ends_at_a_permanent_exit_code(project, cluster):
    cluster.use_s3()
    own = {"AWS_ACCESS_KEY_ID": "mine", "AWS_SECRET_ACCESS_KEY": "wrong", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    env = [{"name": name, "value": value} for name, value in own.items()]
    code = 'print("KEY", env["AWS_ACCESS_KEY_ID"]); sys.exit(3)'
    pod = manifests.template(manifests.container(code, "pytorch", env=env))
    job = manifests.training("PyTorchJob", {"Master": {"template": pod, "restartPolicy": "ExitCode"}})
    ended = project.tool("run", manifests.save(project, job), "--supervise", code=3)
    assert ended.stdout.count("KEY mine") == 1 and "restartPolicy allows no restart" in ended.stderr
