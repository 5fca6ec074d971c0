import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from gangflow.store.blobs import Blobs

EXAMPLES = Path(__file__).parents[2] / "examples"
# The gang's pods repel each other, so that the scheduler uses more than one node.
SPREAD = (
    'affinity={"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, '
    '"podAffinityTerm": {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}}]}}'
)
# As in local tests. On a busy machine, a rank's threads spin for each other.
ONE_THREAD = "--with", 'environment:vars={"OMP_NUM_THREADS": "1"}'


def use(project, example):
    shutil.copy(EXAMPLES / example, project.folder / "flow.py")


def accuracy(run):
    return float(re.search(r"Accuracy on 450 unseen digits: (\S+)", run.stdout)[1])


def weights(project, flow):
    records = project.records(flow)
    return Blobs(records.store).load(records.verdicts("end")[-1]["results"][0]["artifacts"]["weights"]).tobytes()


def test_the_demo_trains_one_model_on_four_shares(project):
    use(project, "xgboost_digits.py")
    run = project.run("run")
    shares = dict(re.findall(r"\[train rank (\d)\] Training on (\d+) of 1347 rows", run.stdout))
    assert shares == {"0": "337", "1": "337", "2": "337", "3": "336"}
    assert accuracy(run) > 0.93
    assert "Warning" not in run.text


@pytest.mark.framework
def test_ddp_trains_on_local_processes_and_reaches_the_same_accuracy_across_two_nodes(project, torch_image):
    use(project, "ddp_digits.py")
    local = project.run("run")
    assert sorted(re.findall(r"\[train rank (\d)\] Loss", local.stdout)) == ["0", "1", "2", "3"]
    assert accuracy(local) > 0.93
    in_pods = project.run("run", *ONE_THREAD, "--with", f"kubernetes:image={torch_image},memory=1024,{SPREAD}")
    (verdict,) = project.records("DDPDigits").verdicts("train")
    assert len({result["metadata"]["kubernetes-node-name"] for result in verdict["results"]}) >= 2
    assert accuracy(in_pods) == accuracy(local)


def check_recovery(project, disturb, *options):
    use(project, "ddp_checkpoint.py")
    project.run("run")  # locally, which gives the same weights as pods do
    undisturbed = weights(project, "DDPCheckpoint")

    run = project.start("run", "--pause", 0.5, *options)
    run.wait_for(r"Saved epoch 3,", timeout=180)
    disturb(run)
    run.wait()

    beginnings = [int(epoch) for epoch in re.findall(r"begins after epoch (\d+)", run.stdout)]
    resumed = beginnings[-1]
    assert beginnings == [0] * 4 + [resumed] * 4
    assert 3 <= resumed < 20
    assert re.findall(r"Saved epoch (\d+),", run.stdout).count("1") == 1
    assert weights(project, "DDPCheckpoint") == undisturbed


@pytest.mark.framework
def test_ddp_goes_on_from_its_checkpoint_when_a_rank_is_killed(project):
    check_recovery(project, lambda run: os.kill(int(run.wait_for(r"rank 2\] Process (\d+)")[0]), signal.SIGKILL))


@pytest.mark.framework
def test_ddp_goes_on_from_its_checkpoint_when_a_pod_is_deleted(project, cluster, torch_image):
    def delete_a_pod(run):
        cluster.kubectl("delete", "pod", cluster.pod(2, "train"), "--wait=false")

    check_recovery(project, delete_a_pod, *ONE_THREAD, "--with", f"kubernetes:image={torch_image},memory=1024")
