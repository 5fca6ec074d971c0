"""torchrun's command lines, with `gangflow run` in its place."""

import pytest

from gangflow import Script
from gangflow.core.settings import Settings
from gangflow.runner.lifecycle import new_run
from gangflow.runner.script.plan import ScriptPlan


def test_standalone_with_a_rank_for_each_gpu_and_a_restart(project):
    project.script("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(1)
        result(os.environ["LOCAL_RANK"])
    """)
    flags = "--standalone", "--nnodes=1:1", "--nproc_per_node=gpu", "--max_restarts=1"
    run = project.launch(*flags, "train.py", env={"CUDA_VISIBLE_DEVICES": "4,5,6"})
    assert sorted(run.wait().results) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("word", "options", "ranks"),
    [
        ("gpu", {"kubernetes": {"gpu": 4}}, 4),
        ("auto", {"kubernetes": {"gpu": 4, "cpu": 6}}, 4),
        ("cpu", {"kubernetes": {"gpu": 4, "cpu": 6}}, 6),
        ("auto", {"kubernetes": {"cpu": "500m"}}, 1),
        ("auto", {}, 3),
        ("GPU", {"resources": {"gpu": 2}}, 2),
        ("cpu", {"resources": {"cpu": 5}}, 5),
    ],
)
def test_a_node_has_a_rank_for_each_of_what_it_asks_for(monkeypatch, word, options, ranks):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    plan = ScriptPlan(Script(["true"], nproc_per_node=word, **options), settings := Settings({}))
    gang = plan.gang(new_run("true", "script", settings), {"url": "/store", "endpoint": None})
    assert gang.assignment["nproc"] == ranks


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--rdzv_endpoint=host:29400", "gangflow starts every node"),
        ("--master-port 1234", "--master-port is a flag of torchrun"),
        ("-t 3", "Choose ranks with --ranks"),
        ("--no-python", "Give the program after --"),
        ("--nnodes 4:1", "Write 1:4"),
        ("--nproc-per-node xpu", "It may also be gpu, cpu or auto"),
        ("--nproc-per-node gpu", "this machine has no GPU"),
        ("--nproc-per-node gpu --with kubernetes", "as in --with kubernetes:gpu=8"),
    ],
)
def test_the_other_flags_say_what_to_do(project, flags, said):
    project.script("")
    run = project.launch(*flags.split(), "train.py", env={"CUDA_VISIBLE_DEVICES": ""}).wait(None)
    assert run.code and said in run.stderr
