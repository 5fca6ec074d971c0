"""A pod that has not run the task, a replacement or a spare, begins its first attempt in a standby."""

import re
import signal

import pytest

from support import flows
from support.standby import HELPER

pytestmark = [pytest.mark.cluster, pytest.mark.framework]

# A standby gets its rank's variables only when it is woken.
PROBE = """
import os, time
import numpy
import helper

def is_standby():
    return "\\0RANK=" not in helper.read("self", "environ")

def report(*more):
    rank = int(os.environ["RANK"])
    helper.show([helper.attempt(), rank, os.environ["METAFLOW_KUBERNETES_POD_NAME"], is_standby(), *more])
"""
AT_ONCE = "--env", "GANGFLOW_STANDBY_AFTER=0"


def reports(run, attempt, count):
    """By rank: its pod, whether it began in a standby, and what else it has reported."""
    run.wait_for(rf"RESULT \[{attempt},.*\n", count=count)
    return [each[2:] for each in sorted(run.results) if each[0] == attempt]


def delete_follower(cluster, run, ranks):
    """Delete a rank's pod other than the leader's, and return the first of its ranks."""
    (leader,) = run.wait_for(r"train slot (\d+): attempt 0 begins")
    rank = 0 if int(leader) // (len(ranks) // 2) == int(ranks[-1][0].split("-")[-2]) else len(ranks) // 2
    cluster.kubectl("delete", "pod", ranks[rank][0], "--wait=false")
    return rank


def stop(run):
    run.signal(signal.SIGINT)
    run.wait(None)


def test_every_rank_restarts_in_a_standby_after_a_lost_pod_in_the_last_try(project, cluster, torch_image):
    project.write("helper.py", HELPER)
    project.write("train.py", PROBE + "helper.held_python()\nreport()\ntime.sleep(600)")
    run = project.launch("--with", "kubernetes:memory=2048", "--nodes", 2, "--retries", 0, *AT_ONCE, "train.py")
    ranks = reports(run, 0, count=2)
    assert [is_standby for _, is_standby in ranks] == [False, False]
    for attempt, rank in enumerate([1, 0], start=1):
        lost = ranks[rank][0]
        cluster.kubectl("delete", "pod", lost, "--wait=false")
        ranks = reports(run, attempt, count=2)
        assert ranks[rank][0] != lost
        assert [is_standby for _, is_standby in ranks] == [True, True]
    stop(run)


def test_a_scripts_spare_has_the_libraries_the_late_import_and_the_checkpoint(project, cluster, torch_image):
    rest = """
import sys
state = os.path.join(os.environ["GANGFLOW_CHECKPOINT_DIR"], "state")
run = []
sys.addaudithook(lambda event, given: event == "exec" and run.append(getattr(given[0], "co_filename", "")))
if helper.attempt() == 0:
    import torch._dynamo
    with open(state, "w") as file:
        file.write("saved" * 100_000)
import torch._dynamo
report(any(file.endswith("_dynamo/__init__.py") for file in run), os.path.getsize(state))
time.sleep(600)
"""
    project.write("helper.py", HELPER)
    project.write("train.py", "import torch" + PROBE + rest)
    run = project.launch("--debug", "--with", "kubernetes:memory=2048", "--spares", 1, "--retries", 0, "train.py")
    run.wait_for("fetched the cut .* ahead: 500000 bytes")
    run.wait_for("the notes of the late import have come")
    ((lost, *seen),) = reports(run, 0, count=1)
    assert seen == [False, True, 500_000]
    cluster.kubectl("delete", "pod", lost, "--wait=false")
    ((_, *seen),) = reports(run, 1, count=1)
    assert seen == [True, False, 500_000]
    assert re.findall(r"restored the cut \d.*, and fetched (\d+) bytes", run.text) == ["0"]
    stop(run)


def test_a_scripts_spare_has_a_standby_for_each_rank_of_its_node(project, cluster, torch_image):
    project.write("helper.py", HELPER)
    project.write("train.py", PROBE + "report()\ntime.sleep(600)")
    shape = "--nodes", 2, "--nproc-per-node", 2, "--spares", 1
    run = project.launch("--debug", "--with", "kubernetes:memory=2048", *shape, "--retries", 0, "train.py")
    ranks = reports(run, 0, count=4)
    (ranked,) = run.wait_for(r"attempt 0 begins; its slots, by rank: (.*)\n")
    run.wait_for(rf"slot [^{re.escape(ranked)}]: starting a standby", count=2)
    (spare,) = {pod["metadata"]["name"] for pod in cluster.get("pods")} - {pod for pod, _ in ranks}
    first = delete_follower(cluster, run, ranks)
    assert reports(run, 1, count=4)[first : first + 2] == [[spare, True]] * 2
    stop(run)


def test_a_steps_spare_loads_the_checkpoint_that_it_has_fetched(project, cluster):
    body = """
        from gangflow.gang.agent.config import POD_FETCHED
        if attempt == 0 and rank == 0:
            with open("state", "w") as file:
                file.write("saved" * 1000)
            current.checkpoint.save("state")
        if os.path.exists(POD_FETCHED):
            (fetched,) = os.listdir(POD_FETCHED)
            with open(f"{POD_FETCHED}/{fetched}", "a") as file:
                file.write("by the spare")
        loaded = current.checkpoint.load(path="loaded").read_text() if attempt else ""
        result([attempt, rank, os.environ["METAFLOW_KUBERNETES_POD_NAME"], loaded.replace("saved" * 1000, "saved ")])
        time.sleep(0 if attempt else 600)
    """
    project.flow(flows.gang(body, "kubernetes", "checkpoint", size=2).replace("@parallel", "@parallel(spares=1)"))
    run = project.start("--debug", "run")
    run.wait_for("fetched a checkpoint ahead: 1 files")
    rank = delete_follower(cluster, run, reports(run, 0, count=2))
    loaded = [text for _, text in reports(run.wait(), 1, count=2)]
    assert [loaded[rank], loaded[1 - rank]] == ["saved by the spare", "saved "]
