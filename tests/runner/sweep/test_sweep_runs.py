"""Sweeps as a user runs them, on this machine and in pods."""

import json
import re
import signal

from support.project import TOOL, eventually

TRAIN = """
import helper

lr = sys.argv[1]
os.makedirs("out", exist_ok=True)
saved = os.path.exists("out/saved")
open("out/saved", "w").write(lr)
open("stray", "w").write(lr)
with open(os.environ["GANGFLOW_METRICS_FILE"], "a") as metrics:
    print(json.dumps({"loss": float(lr)}), file=metrics)
result([lr, helper.VERSION, saved, os.environ.get("CUDA_VISIBLE_DEVICES")])
while os.environ.get("WAIT") == lr and not saved and not os.path.exists(os.environ["GO"]):
    time.sleep(0.05)
if lr == "2" and not saved:
    raise ValueError("two is bad")
"""


def write(project):
    project.script(TRAIN)
    project.write("helper.py", "VERSION = 'first'")
    project.env["GO"] = str(project.home / "go")


def combinations(project):
    return json.loads(project.tool("metrics", "train_sweep", "--json").stdout)["combinations"]


def states(project):
    return [each["state"] for each in combinations(project)]


def test_a_sweep_outlasts_a_failure_and_an_edit_and_resumes_what_has_not_succeeded(project):
    write(project)
    sweep = project.launch("--sweep", "lr=1,2,3,4", "--output", "out", "train.py", "{lr}", env={"WAIT": "1"})
    sweep.wait_for(r"\[lr=1( rank 0)?\] RESULT")
    project.write("helper.py", "VERSION = 'second'")
    listed = project.tool("ps").stdout
    assert re.search(r"running .* lr=1\n", listed) and re.search(r"waiting .* lr=3: its turn in train_sweep/", listed)
    runs = [each["run"] for each in combinations(project)]
    assert "all run the same code" in project.tool("update", runs[0], code=1).text
    project.tool("stop", runs[3])
    (project.home / "go").touch()
    assert sweep.wait(1).results == [[lr, "first", False, None] for lr in "123"]
    assert re.search(
        rf"lr +RUN +STATE +loss\n1 +{runs[0]} +succeeded +1\n2 .* failed +2\n.*\n4 .* stopped +-\n", sweep.text
    )
    assert "[lr=2] ValueError: two is bad\n  " in sweep.text and "1 of 4 combinations failed" in sweep.text
    for lr in "123":
        assert (project.folder / f"out/lr={lr}/saved").read_text() == lr
        assert (project.folder / f"sweep-{sweep.run_id}/lr={lr}/stray").read_text() == lr

    resumed = project.tool("resume", "train_sweep")
    assert resumed.results == [["2", "second", True, None], ["4", "second", False, None]]
    after = combinations(project)
    assert [each["run"] in runs for each in after] == [True, False, True, False]
    assert [each["metrics"] for each in after] == [{"loss": lr} for lr in (1, 2, 3, 4)]
    attached = project.tool("attach", "train_sweep", "--output", "again")
    assert sorted(each[0] for each in attached.results) == list("1234") and "4   " in attached.text
    assert (project.folder / "again/lr=4/saved").read_text() == "4" and not project.processes()


def test_another_command_starts_afresh_and_a_write_to_a_shared_file_fails_the_sweep(project):
    project.script("""
        result([*sys.argv[1:], os.listdir("out")])
        open("out/saved", "w").close()
        open(sys.argv[2], "a").write("more")
    """)
    project.write("large", "x" * (9 << 20))
    options = ["--sweep", "lr=1,2", "--output", "out"]
    first = project.launch("--sweep", "lr=1", *options[2:], "train.py", "{lr}", "small").wait()
    options += ["--resume", "train_sweep"]
    assert project.launch(*options, "--retries", "1", "train.py", "{lr}", "small").wait().result == ["2", "small", []]
    changed = project.launch(*options, "train.py", "{lr}", "large").wait(1)
    assert changed.result == ["1", "large", []] and "in the arguments, so its runs start afresh" in changed.text
    assert "large has changed, and all combinations share it" in changed.text and "2 of 2 comb" in changed.text
    assert len(list(project.folder.glob("out/lr=?.*/saved"))) == 2
    assert (project.folder / f"sweep-{first.run_id}/lr=1/small").exists()
    assert not (project.folder / f"sweep-{changed.run_id}").exists()


def test_workers_share_no_gpu_and_stop_as_one(project):
    project.script('result([os.environ["LR"], os.environ["CUDA_VISIBLE_DEVICES"]]); time.sleep(600)')
    options = ["--sweep", "lr=1,2,3", "--max-workers", "3", "--env", "LR={lr}"]
    sweep = project.launch(*options, "train.py", env={"CUDA_VISIBLE_DEVICES": "4,5"})
    sweep.wait_for("RESULT", count=2)
    project.tool("stop", "train_sweep")
    assert sorted(sweep.wait(130).results) == [["1", "4"], ["2", "5"]] and "2 run at a time" in sweep.text
    assert states(project) == ["stopped"] * 3 and not project.processes()

    project.script('result(os.environ["LR"])')  # and no value of --env is asked for
    assert sorted(project.tool("resume", "train_sweep").results) == list("123")


def test_a_sweep_in_pods_is_adopted_after_its_launcher_is_lost(project, cluster):
    write(project)
    options = ["--with", "kubernetes", "--output", "out", "--env", "WAIT=1", "--env", "GO=/tmp/go"]
    command = [*options, "--sweep", "lr=1,3", "train.py", "{lr}"]
    sweep = project.launch(*command)
    sweep.wait_for("RESULT")
    sweep.signal(signal.SIGKILL)
    sweep.wait(None)
    first = combinations(project)[0]["run"]
    assert states(project) == ["lost", "lost"]
    resumed = project.command(TOOL, "resume", "train_sweep", env={"WAIT": "1", "GO": "/tmp/go"})
    resumed.wait_for(f"Run {first} goes on where its launcher was lost")
    project.tool("exec", first, "--", "touch", "/tmp/go")
    assert ["3", "first", False, None] in resumed.wait().results
    assert combinations(project)[0]["run"] == first and len(project.records(first).verdicts("train")) == 1
    assert [(project.folder / f"out/lr={lr}/saved").read_text() for lr in "13"] == ["1", "3"]
    eventually(lambda: not cluster.get("jobs"))


def test_a_lost_sweep_is_stopped_whole_and_a_combination_resumed_alone_leaves_the_others_files(project):
    write(project)
    variables = {"WAIT": "3"}
    sweep = project.launch("--sweep", "lr=1,3,4", "--output", "out", "train.py", "{lr}", env=variables)
    sweep.wait_for("RESULT", count=2)
    runs = [each["run"] for each in combinations(project)]
    eventually(project.records(runs[1]).cuts.names)
    sweep.process.kill()
    sweep.wait(None)
    eventually(lambda: not project.processes())
    assert (project.folder / f"sweep-{sweep.run_id}/lr=3/stray").read_text() == "3"
    project.tool("stop", "train_sweep")
    assert states(project) == ["succeeded", "stopped", "stopped"]
    assert project.tool("resume", runs[1]).result == ["3", "first", True, None]
    assert sorted(path.name for path in project.folder.glob("out*/*")) == ["lr=1", "lr=3", "saved"]
