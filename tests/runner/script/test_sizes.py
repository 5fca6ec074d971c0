"""What `--spares` and a range in `--nodes` make of a script's gang, with no cluster."""

import pytest

from gangflow import GangflowError
from gangflow.core.gang import sizes_of
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.deploy.render import as_driver
from gangflow.gang.backends.kubernetes.grouping import Grouping
from gangflow.gang.backends.kubernetes.render import NEVER_RUN, render
from gangflow.kube.pod_groups import KAI, VOLCANO, Support
from gangflow.runner.lifecycle import Failed
from gangflow.runner.script.run import ScriptRun
from gangflow.store.runs import new_verdict


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gang(**options):
    return ScriptRun(Script(["true"], **options), Settings({}), {"url": "store", "endpoint": None}).gang


@pytest.mark.parametrize(
    ("visible", "options", "sizes"),
    [
        ("0,1,2", {"resources": {"gpu": 1}}, (2, 3, 3)),
        ("0,1,2,3,4", {"resources": {"gpu": 2}, "spares": 1}, (2, 2, 3)),
        ("0,1,2", {"nproc_per_node": "gpu"}, (2, 3, 3)),
        ("0", {"resources": {"gpu": 1}}, (2, 2, 2)),  # which the back end refuses
        ("0,1,2,3,4", {"resources": {"gpu": 1}}, (2, 4, 4)),
        ("0,1,2", {}, (2, 4, 4)),
        ("", {"resources": {"gpu": 1}}, (2, 4, 4)),
        ("0,1,2", {"kubernetes": {"gpu": 1}}, (2, 4, 4)),
    ],
)
def test_a_local_range_ends_where_the_gpus_do(monkeypatch, visible, options, sizes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert sizes_of(gang(nodes="2:4", **options).assignment) == sizes


def test_local_nodes_take_the_gpus_and_a_spare_gets_those_of_the_rank_that_it_takes(project):
    project.script("""
        result([os.environ[name] for name in ("TORCHELASTIC_RESTART_COUNT", "RANK", "CUDA_VISIBLE_DEVICES")])
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(600)
    """)
    options = "--nodes", "1:4", "--spares", 1, "--retries", 1, "--with", "resources:gpu=1"
    run = project.launch(*options, "train.py", env={"CUDA_VISIBLE_DEVICES": "5,6"})
    run.wait_for("RESULT", count=2)
    first = project.records("train").start("train", 0).require()
    project.command("kill", "-9", first["members"][1]["pid"]).wait()
    assert sorted(map("".join, run.wait().results)) == ["005", "016", "105", "116"]
    assert "This machine has GPUs for 2 of the 4 nodes." in run.stderr
    assert project.records("train").start("train", 1).require()["slots"][1] not in first["slots"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"nodes": "4:2"}, "Write 2:4"),
        ({"nodes": "0:2"}, "1 or more"),
        ({"spares": -1}, "--spares"),
        ({"spares": 1, "framework": "tensorflow", "roles": {"ps": 1}}, "--spares is for a gang of one role"),
        ({"nodes": "1:2", "framework": "tensorflow", "roles": {"ps": 1}}, "A range in --nodes is for a gang of one"),
    ],
)
def test_sizes_that_cannot_be_are_refused(options, said):
    with pytest.raises(GangflowError, match=said):
        gang(**options)


@pytest.mark.parametrize(("name", "scheduler"), [("volcano", VOLCANO), ("kai-scheduler", KAI)])
@pytest.mark.parametrize("is_served", [True, False])
def test_the_job_has_every_pod_and_its_scheduler_needs_only_the_minimum(name, scheduler, is_served):
    flexible = gang(nodes="2:4", spares=1, kubernetes={"scheduler_name": name})
    job, *_ = objects = render(flexible, "team", False, NEVER_RUN)
    grouping = Grouping()
    grouping.supports[name] = Support(scheduler, is_served=is_served)
    grouping.add_to(objects, sizes_of(flexible.assignment).optional)
    assert (job["spec"]["parallelism"], job["spec"]["successPolicy"]) == (5, {"rules": [{"succeededCount": 2}]})
    minimums = [item["spec"]["minMember"] for item in objects if item["kind"] == "PodGroup"]
    minimums += [int(value) for key, value in job["metadata"]["annotations"].items() if key.endswith("min-member")]
    assert minimums == [2]


def test_a_drivers_pod_has_nothing_of_its_gangs_size():
    def drivers(**options):
        its_gang = gang(kubernetes={}, **options)
        (job,) = render(as_driver(its_gang.roles[0].pod, its_gang), "team", False, NEVER_RUN)
        return job["spec"]["parallelism"], len(job["spec"]["template"]["spec"]["volumes"])

    assert drivers(nodes="2:4", spares=1) == drivers()


def test_a_report_has_the_size_of_the_attempt_that_failed():
    assignment = gang(nodes="1:4", nproc_per_node=2).assignment
    verdict = new_verdict(assignment | {"size": 6}, 0, cause={"kind": "exit_code", "message": "", "rank": 5})
    assert Failed.by(verdict, assignment).report["size"] == 6
