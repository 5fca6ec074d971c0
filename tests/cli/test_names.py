"""Which run a bare name means in a store that several users share, and what the store leaves in a repository."""

import json
import shutil
import subprocess
from unittest.mock import ANY

import pytest

ANNA = {"GANGFLOW_USER": "anna"}
BOB = {"GANGFLOW_USER": "bob"}
TRAIN = """
    path = os.environ["GANGFLOW_CHECKPOINT_DIR"] + "/weights"
    if not os.path.exists(path):
        with open(path, "w") as file:
            file.write(sys.argv[1])
    result(open(path).read())
    if "long" in sys.argv:
        time.sleep(600)
"""
FLOW = """
    class F(FlowSpec):
        @step
        def start(self):
            if os.environ.get("LONG"):
                result("at work")
                time.sleep(600)
            self.next(self.end)

        @step
        def end(self):
            pass
"""


def test_a_name_means_your_newest_run(project):
    project.script(TRAIN)
    project.launch("train.py", "anna's first", env=ANNA).wait()
    hers = project.launch("train.py", "anna's second", env=ANNA).wait()
    his = project.launch("train.py", "bob's", "long", env=BOB)
    his.wait_for("RESULT")

    logs = project.tool("logs", "train", env=ANNA)
    assert (logs.result, logs.stderr) == ("anna's second", "")
    stop = project.tool("stop", "train", env=ANNA)
    assert stop.stdout == f"Run train/{hers.run_id} had already ended (succeeded). Nothing of it is running.\n"
    assert project.launch("--resume", "train", "train.py", "new", env=ANNA).wait().result == "anna's second"
    assert his.code is None


def test_reading_falls_back_to_a_colleagues_run_and_changing_takes_its_id(project):
    project.script(TRAIN)
    his = project.launch("train.py", "bob's", "long", env=BOB)
    his.wait_for("RESULT")
    name = f"train/{his.run_id}"

    for command in (["why", "--json"], ["logs"], ["stacks"]):
        read = project.tool(*command, "train", env=ANNA)
        assert read.stderr == f"You (anna) have no run of train, so this is bob's run {name}.\n"
        if "--json" in command:
            assert json.loads(read.stdout) == {"run": name, "state": "running", "goodput": ANY, "left_nodes": []}
    for command in (["stop", "train"], ["exec", "train", "--", "true"], ["run", "--resume", "train", "train.py", "x"]):
        refused = project.tool(*command, env=ANNA, code=1)
        assert f"The newest is bob's. If you mean that one, give its id: {name}." in refused.stderr
    assert his.code is None

    assert project.tool("stop", name, env=ANNA).stdout.startswith(f"Stopped run {name}, which bob started at 2")
    his.wait(130)
    assert project.launch("--resume", his.run_id, "train.py", "anna's", env=ANNA).wait().result == "bob's"


def test_stop_names_a_flows_running_tasks(project):
    project.flow(FLOW)
    run = project.start("run", env={"LONG": "1"})
    run.wait_for("RESULT")
    assert project.tool("stop", "F").stdout.endswith(". It was running start.\n")
    assert "had already ended (stopped)" in project.tool("stop", "F").stdout


def test_tagging_a_colleagues_run_takes_its_id(project):
    project.flow(FLOW)
    hers = project.run("run", env=ANNA).run_id
    his = project.run("run", env=BOB).run_id
    assert f"Run F/{hers} now has the tags: good" in project.run("tag", "add", "--namespace=", "good", env=ANNA).stdout
    refused = project.run("tag", "add", "--namespace", "user:bob", "good", env=ANNA, code=1)
    assert f"The newest is bob's. If you mean that one, add --run-id {his}." in refused.stderr


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_local_store_ignores_itself_in_git(project):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=project.folder, env=project.env, text=True)

    project.script(TRAIN)
    git("init", "--quiet")
    project.tool("ps")
    assert not (project.folder / ".gangflow").exists()
    project.launch("train.py", "weights").wait()
    assert git("status", "--porcelain") == "?? train.py\n"

    ignore = project.folder / ".gangflow/.gitignore"
    ignore.unlink()  # as in a store that an earlier release made
    for command in (["ps", "--all"], ["why"], ["logs", "train"], ["attach", "train"]):
        project.tool(*command)
    assert not ignore.exists()
    project.launch("train.py", "weights").wait()
    assert git("status", "--porcelain") == "?? train.py\n"

    ignore.write_text("blobs\n")
    project.launch("train.py", "weights").wait()
    assert ignore.read_text() == "blobs\n"
