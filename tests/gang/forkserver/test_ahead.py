"""A pod that has not run the task, a replacement or a spare, begins its first attempt in a standby."""

import signal

import pytest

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
