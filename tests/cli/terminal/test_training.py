"""How far training has got, in the live view, in `attach` and in `ps`."""

import json
import math
import re

import pytest

from gangflow.cli.terminal import training
from support.project import TOOL

PROGRESS = {
    "step": 1200,
    "total_steps": 5000,
    "rate": 12.34,
    "seconds_left": 308,
    "loss_name": "loss",
    "loss": 0.123456,
}
PROGRESS |= {"time": 1000, "interval": 1, "idle_gpus": 0}


@pytest.mark.parametrize(
    ("changes", "now", "shown"),
    [
        ({}, 1001, "step 1,200/5,000  12.3 steps/s  loss 0.1235  5m08s left"),
        ({}, 1100, "step 1,200/5,000 for 1m40s  loss 0.1235"),
        ({"interval": 50, "rate": 0.02, "loss": None}, 1100, "step 1,200/5,000  50 s/step  5m08s left"),
        ({"loss": math.nan, "idle_gpus": 2}, None, "step 1,200/5,000  12.3 steps/s  loss NaN"),
        ({"step": None, "rate": None, "seconds_left": None, "idle_gpus": 2}, 2000, "loss 0.1235  2 GPUs idle"),
    ],
)
def test_a_pace_that_has_ended_is_not_shown_as_the_present_one(changes, now, shown):
    assert "  ".join(training.facts(PROGRESS | changes, now)) == shown


def test_the_launcher_attach_and_ps_show_the_step_the_rate_the_loss_and_the_time_left(project, terminal):
    project.script("""
        with open(os.environ["GANGFLOW_METRICS_FILE"], "a", buffering=1) as file:
            for step in range(100_000):
                loss = float("nan") if os.path.exists("diverge") else 0.25
                print(json.dumps({"step": step, "total_steps": 100_000, "loss": loss}), file=file)
                if os.path.exists("go"):
                    break
                time.sleep(0.05)
    """)
    line = r"step [\d,]+/100,000  [\d.]+ (steps/s|s/step)  loss {}  \d+h\d+m left"
    run = terminal(TOOL, "run", "--nodes", "2", "train.py")
    run.wait_for(f"^    {line.format(0.25)}$", r"^    ranks 0-1 +running")
    attached = terminal(TOOL, "attach", "train")
    project.write("diverge", "")
    for screen in (run, attached):
        screen.wait_for(f"^    {line.format('NaN')}$", r"'loss' has turned NaN at step \d+")
    assert re.search(rf"PROGRESS\ntrain/\d+ +running .* train +{line.format('NaN')}\n", project.tool("ps").stdout)
    assert json.loads(project.tool("ps", "--json").stdout)[0]["progress"]["train"]["loss"] == "NaN"
    project.write("go", "")
    for text in (run.wait(), attached.wait()):
        assert text.count("has turned NaN") == 1 and " left" not in text


def test_the_cpu_of_a_nearly_idle_rank_is_not_shown_as_none():
    shown = [training.value_text(cores, "system/cpu") for cores in (0, 0.004, 1.5)]
    assert shown == ["0.00 cores", "0.004 cores", "1.50 cores"]
