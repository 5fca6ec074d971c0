"""Metrics from real flows and scripts."""

import json
import re
import subprocess
import sys

import pytest

from gangflow.store.metrics.reading import TaskMetrics
from support.flows import gang, single
from support.project import eventually

# The names, structures and units are those of NVIDIA's nvml.h. The last GPU is divided by MIG.
NVML = r"""
#include <stdio.h>
typedef struct { unsigned gpu, memory; } rates;
typedef struct { unsigned long long total, free, used; } bytes;
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 5; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = (1L << 40) + index; return 0; }
static int of(long device) { return device >> 40 ? device & 7 : 1000; }
int nvmlDeviceGetUUID(long d, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%d0-ab", of(d)); return 0; }
int nvmlDeviceGetUtilizationRates(long d, rates *it) { *it = (rates){10 * of(d), 99}; return of(d) == 4 ? 3 : 0; }
int nvmlDeviceGetMemoryInfo(long d, bytes *it) { *it = (bytes){80ULL << 30, 1, (5ULL + of(d)) << 30}; return 0; }
int nvmlDeviceGetTemperature(long d, int sensor, unsigned *it) { *it = 60 + of(d); return sensor; }
"""


def series_of(project, run, *options):
    def refuse(word):
        raise AssertionError(f"{word} is no JSON")

    (task,) = json.loads(project.tool("metrics", run, "--json", *options).stdout, parse_constant=refuse)["tasks"]
    return task["series"]


def test_a_gang_loses_no_point_to_a_crash_and_shows_what_it_redid_and_no_secret(project, on):
    body = """
        for step in range(3 if attempt else 1, 7):
            current.log_metrics(step=step, total_steps=6, loss=float("nan") if (rank, step) == (1, 6) else 1 / step)
            if step == 4 and not attempt:
                if not rank:
                    time.sleep(600)
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
        current.log_metrics({f"at {os.environ['TOKEN']}": 1})
    """
    then = """
        metrics = current.run["train"].control_task.metrics
        result([[(it.step, it.attempt) for it in metrics.points("loss", rank=1)], metrics.last()])
    """
    secret = (
        "secrets(sources=[{'type': 'inline', 'id': 'a', 'options': {'env_vars': {'TOKEN': 'hunter' + '2-token'}}}])"
    )
    project.flow(gang(body, on, "retry(times=1, minutes_between_retries=0)", secret, size=2, then=then))
    run = project.run("run")
    assert run.result == [[[1, 0], [2, 0], [3, 1], [4, 1], [5, 1], [6, 1]], {"loss": 1 / 6, "at ***": 1}]
    assert "'loss' has turned NaN at step 6, on rank 1." in run.stderr

    first, second = series_of(project, "F", "--task", "train", "--name", "loss", "--rank", "1")
    assert (first["steps"], first["redone_from"], second["redone_from"]) == ([1, 2, 3, 4], 3, None)
    assert second["values"] == [1 / 3, 1 / 4, 1 / 5, "NaN"]
    shown = project.tool("metrics", "F").stdout
    assert re.search(r"Task train  step 6/6 .*loss 0.1667\n", shown) and re.search(
        r"\nloss +0 +6 +0.1667 +0.1667 +1 ", shown
    )
    assert "Steps 3 to 4 of attempt 1 were lost at a restart." in shown
    assert "has no metric 'los'" in project.tool("metrics", "F", "--name", "los", code=1).stderr


def test_a_brief_task_that_logs_nothing_loads_no_collector_and_stores_nothing(project):
    project.flow(single("pass"))
    imports = project.run("run", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "gangflow.gang.metrics.rank" in imports
    records = project.records()
    if all(verdict["usage"]["code"] < 1 for task in ("start", "end") for verdict in records.verdicts(task)):
        assert "metrics.collector" not in imports and "metrics.recorder" not in imports
        assert "metrics" not in records.store.folders(records.folder)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_each_rank_has_its_own_memory_and_its_share_of_the_gpus(project, tmp_path):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"], input=NVML.encode(), check=True
    )
    project.script("""
        held = b"x" * (200_000_000 if os.environ["RANK"] == "1" else 1)
        while not os.path.exists("go"):
            time.sleep(0.1)
    """)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3,GPU-20,1,4"}
    launcher = project.launch("--nproc-per-node", "2", "--with", "resources:gpu=4", "train.py", env=env)
    metrics = TaskMetrics(project.records(launcher.run_id), "train")

    def last():
        values = {(point.name, point.rank): point.value for point in metrics.points()}
        return len(values) == 14 and values["system/memory", 1] > 2e8 and values

    values = eventually(last)
    project.write("go", "")
    launcher.wait()
    gpus = [[values[f"system/gpu_{name}", rank] for name in ("use", "memory", "temperature")] for rank in (0, 1)]
    assert gpus == [[20, (8 + 6) << 30, 63], [20, (7 + 9) << 30, 64]]
    assert 1e6 < values["system/memory", 0] < 1e8 and values["system/cpu", 0] < 0.5
    assert re.search(r"\nrank 1 +[\d.]+ cores +\d+ MB +20% +17.2 GB +64°C ", project.tool("metrics", "train").stdout)


@pytest.mark.framework
def test_the_trainer_and_the_tensorboard_writers_report_with_no_edit(project):
    project.script("""
        import torch
        from torch.utils.tensorboard import SummaryWriter
        from transformers import Trainer, TrainingArguments
        from transformers.integrations import KubeflowCallback
        import tensorflow as tf

        KubeflowCallback._MIN_UPDATE_INTERVAL = 0  # so that the test need not last

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).square().mean()}

        arguments = TrainingArguments("out", max_steps=6, logging_steps=2, report_to="tensorboard", use_cpu=True)
        trainer = Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 64)
        trainer.train()
        result([each["loss"] for each in trainer.state.log_history if "loss" in each])

        with SummaryWriter("out/torch") as writer:
            writer.add_scalar("double", 0.1, 1, new_style=True, double_precision=True)
            writer.add_scalar("new", 0.5, 2, new_style=True)
            writer.add_image("image", torch.rand(3, 700, 700), 3)
            writer.add_histogram("histogram", torch.rand(9), 3)
            writer.add_scalars("both", {"a": 1, "b": 2}, 4)
        with tf.summary.create_file_writer("out/keras/validation").as_default():
            tf.summary.text("text", "abc", 1)
            tf.summary.scalar("epoch_loss", 0.25, 1)
            tf.summary.scalar("epoch_loss", 0.0, 2)
            tf.summary.flush()
    """)
    losses = project.launch("--output", "out", "train.py").wait().result
    metrics = TaskMetrics(project.records("train"), "train")
    points = {name: [] for name in metrics.names()}
    for point in metrics.points():
        points[point.name].append((point.step, point.value))
    assert points["loss"] == list(zip((3, 5, 6), losses, strict=True))  # each is reported after the next step
    assert points["train/loss"] == [(step, pytest.approx(loss)) for step, loss in zip((2, 4, 6), losses, strict=True)]
    assert points["validation/epoch_loss"] == [(1, 0.25), (2, 0)]
    assert [points[name] for name in ("double", "new", "both_b/both")] == [[(1, 0.1)], [(2, 0.5)], [(4, 2)]]
    assert not [name for name in points if re.search("image|histogram|text", name)]
    assert (metrics.progress()["step"], metrics.progress()["total_steps"]) == (6, 6)


@pytest.mark.framework
def test_a_brief_steps_event_files_are_found_in_its_working_folder(project):
    body = """
        from tensorboard.summary import Writer

        writer = Writer("runs/today")
        writer.add_scalar("loss", rank, 1)
        writer.close()
    """
    project.flow(gang(body, size=2))
    project.run("run")
    assert [(it.rank, it.value) for it in TaskMetrics(project.records(), "train").points("loss")] == [(0, 0), (1, 1)]


@pytest.mark.framework
def test_each_writer_keeps_its_curve_through_a_restart_and_a_resume(project):
    project.script("""
        from tensorboard.summary import Writer

        life = len(os.listdir("lives"))
        open(f"lives/{life}", "w").close()
        for stage, value in [("pretrain", 1), ("finetune", 2)][bool(life) :]:
            writer = Writer(f"out/{stage}/version_{life}")
            writer.add_scalar("loss", value, life)
            writer.close()
        sys.exit(life < 2)
    """)
    (project.folder / "lives").mkdir()
    project.launch("--output", "out", "--max-restarts", "1", "train.py").wait(1)
    project.tool("resume", "train")
    points = [(it.name, it.step, it.value) for it in TaskMetrics(project.records("train"), "train").points()]
    logged = [point for point in points if not point[0].startswith("system/")]
    assert logged == [("loss", 0, 1), *[("loss (finetune)", step, 2) for step in range(3)]]


@pytest.mark.framework
def test_a_stage_that_has_logged_nothing_before_a_resume_hides_nothing_of_the_one_before(project):
    project.script("""
        from tensorboard.summary import Writer

        version = len(os.listdir("logs"))
        writer = Writer(f"logs/version_{version}")
        for step in range(2):
            writer.add_scalar("loss", version, step)
        writer.close()
        time.sleep(3)  # for the working folder to be searched
        sys.exit(version == 0)
    """)
    (project.folder / "logs").mkdir()
    first = project.launch("--max-restarts", "0", "train.py").wait(1).run_id
    project.tool("resume", "train")
    (task,) = json.loads(project.tool("metrics", "train", "--json").stdout)["tasks"]
    logged = [(it["name"], it["values"], it["redone_from"]) for it in task["series"] if not it["unit"]]
    assert logged == [(f"loss (attempt 1 of run {first})", [0, 0], None), ("loss", [1, 1], None)]


@pytest.mark.framework
def test_a_steps_checkpoint_folder_is_one_place_in_every_attempt(project):
    body = """
        from tensorboard.summary import Writer

        writer = Writer(f"{current.checkpoint.directory}/tb")
        writer.add_scalar("loss", attempt, 1)
        writer.close()
        assert attempt
    """
    project.flow(single(body, "retry(times=1, minutes_between_retries=0)"))
    project.run("run")
    points = TaskMetrics(project.records(), "start").points(with_redone=True)
    assert [(it.name, it.is_redone) for it in points if it.step == 1] == [("loss", True), ("loss", False)]
