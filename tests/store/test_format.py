"""`format1` and `format2` hold runs as written, but for host names. Never write them anew: users have such."""

import json
import pickle
import re
import shutil
from pathlib import Path

import pytest

import gangflow
from gangflow.core.records import FORMAT
from gangflow.exception import StoreError
from gangflow.store.blobs import Unpickler
from gangflow.store.runs import RunRecords
from support.files import tree

STORED = Path(__file__).with_name("format1")


@pytest.fixture
def stored(project):
    shutil.copy(STORED / "flow.py", project.folder)
    shutil.copytree(STORED / "store", project.folder / ".gangflow")
    return project


def test_a_run_of_format_1_says_why_it_failed(stored):
    shown = stored.tool("why").stdout
    assert "failed in step 'end'" in shown
    assert "ValueError: not mended yet" in shown


def test_a_run_of_format_1_shows_its_logs(stored):
    assert "rank 1] 1 of 2 has 750000" in stored.tool("logs", "Stored").stdout


def test_a_run_of_format_1_resumes_with_its_parameters_artifacts_and_checkpoint(stored):
    run = stored.run("resume", env={"MENDED": "1"})
    assert "Found 3 [1498500, 1498500] builtins.KeyError halfway" in run.stdout
    assert run.stderr.count("Started") == 1


def test_a_run_of_format_1_gives_its_blobs_to_a_step_that_runs_again(stored):
    assert "1 of 2 has 750000" in stored.run("resume", "train", code=1).stdout


def test_a_scripts_run_of_format_1_gives_its_report_its_log_and_its_checkpoint_folder(project):
    shutil.copy(STORED / "train.py", project.folder)
    shutil.copytree(STORED / "script-store", project.folder / ".gangflow")
    assert project.why()["cause"]["exit_code"] == 1
    assert "out of patience" in project.tool("logs", "train").stderr
    assert "Found 100" in project.launch("--resume", "train", "train.py").wait().stdout


def test_a_resumed_run_of_format_1_gives_every_nodes_checkpoints_and_output(project):
    shutil.copy(STORED / "shards.py", project.folder)
    shutil.copytree(STORED / "pods-store", project.folder / ".gangflow")
    output = {"rank": "0", "node-1/rank": "1", "second": "result"}
    project.tool("attach", "shards", "--output", "back")
    project.tool("cp", "shards:output", "copy")
    assert tree(project.folder / "back") == tree(project.folder / "copy") == output
    found = {f"{run}-{rank}": f"rank {rank}" for run in ("first", "second") for rank in range(2)}
    for _ in range(2):
        assert f"Found {found}" in project.launch("--resume", "shards", "--output", "out", "shards.py").wait().stdout
        project.tool("gc", "--keep", 1, "--grace", 0)
    assert tree(project.folder / "out") == {"rank": "0", "second": "result"}


def test_a_run_of_format_1_gives_its_card_its_changed_tags_and_its_summary(project):
    shutil.copy(STORED / "reported.py", project.folder / "flow.py")
    shutil.copytree(STORED / "reported-store", project.folder / ".gangflow")
    project.env["USER"] = "tester"
    assert "The loss is <strong>0.25</strong>" in project.run("card", "get", "start").stdout
    assert re.search(r"(?s)first.*kept", project.run("tag", "list").text)
    assert re.search(r"\nstart .* MB / 500 MB", project.tool("attach", "Reported").stderr)


def test_a_resumed_run_of_format_2_gives_its_folders_and_what_it_wrote_elsewhere(project):
    shutil.copy(STORED.with_name("format2") / "train.py", project.folder)
    shutil.copytree(STORED.with_name("format2") / "store", project.folder / ".gangflow")
    project.tool("cp", "train:.", "copy")
    steps = {f"GANGFLOW_CHECKPOINT_DIR/step-{step}/{rank}": f"{step}.{rank}" for step in (1, 2) for rank in (0, 1)}
    output = {f"out/{number}": str(number % 2) for number in range(300)} | {"out/latest": "-> 0", "out/empty": None}
    assert tree(project.folder / "copy") == steps | output | {"elsewhere": "0", "node-1/elsewhere": "1"}
    assert "Found ['1.0', '1.1', '2.0', '2.1'] 302" in project.launch("--resume", "train", "train.py").wait().stdout


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_checkpoints_that_a_later_runs_artifacts_name_outlive_their_run_and_load(project, version):
    shutil.copy(STORED / "tuned.py", project.folder / "flow.py")
    shutil.copytree(STORED.with_name(version) / "tuned-store", project.folder / ".gangflow")
    assert "that a remaining run names: 2." in project.tool("gc", "--keep", 1, "--all-users", "--grace", 0).stdout
    assert len(list(project.folder.glob(".gangflow/flows/Tuned/*/run.json"))) == 1
    assert len(list(project.folder.glob(".gangflow/flows/Tuned/*/checkpoints/*/index/*"))) == 2
    assert "Found small large" in project.run("run").stdout


def test_a_deployed_run_of_format_2_gives_its_constants_and_its_changed_elements(project):
    shutil.copy(STORED.with_name("format2") / "trials.py", project.folder / "flow.py")
    shutil.copytree(STORED.with_name("format2") / "deployed-store", project.folder / ".gangflow")
    run = project.records("Trials").id
    project.run("dump", f"{run}/start", "--file", "start.pickle")
    (start,) = pickle.loads((project.folder / "start.pickle").read_bytes()).values()
    assert start["BEGAN"] == start["began"]
    assert "Found [10, 20]" in project.run("resume", "--origin-run-id", run, env={"MENDED": "1"}).stdout


def test_a_log_of_format_2_is_read_from_its_archive_and_its_recent_piece(project):
    shutil.copytree(STORED.with_name("format2") / "logs-store", project.folder / ".gangflow")
    shown = project.tool("logs", "chatty").stdout
    assert re.findall(r"\] line (\d+)", shown) == [str(number) for number in range(30)]
    assert project.tool("logs", "chatty", "--tail", 1).stdout.endswith("] line 29\n")


def test_a_sweep_of_format_2_gives_its_records_its_metrics_and_its_code(project):
    shutil.copytree(STORED.with_name("format2") / "sweep-store", project.folder / ".gangflow")
    assert re.findall(r"succeeded +(\S+)", project.tool("metrics", "fit_sweep").stdout) == ["0.5", "2"]
    assert re.search(r"command +fit.py 4\n", project.tool("show", "fit").stdout)
    assert "fitted 4 more" in project.tool("rerun", "fit", "--", "more").stdout


def test_a_newer_format_is_refused(stored):
    (record,) = stored.folder.glob(".gangflow/flows/Stored/*/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": FORMAT + 1}))
    for command in (stored.tool("why", code=1), stored.run("resume", code=1)):
        assert f"has format {FORMAT + 1}, and this gangflow reads up to {FORMAT}. Upgrade gangflow." in command.stderr


@pytest.mark.parametrize("data", [b"", b'{"format": 1', b"\xff", b"[]", b"1", b"{}", b'{"format": "1"}'])
def test_a_damaged_record_is_named(folder_store, data):
    folder_store.put("flows/F/1/run.json", data)
    with pytest.raises(StoreError, match=r"flows/F/1/run\.json in the store is corrupt"):
        RunRecords(folder_store, "F", "1").run()


def test_format_1s_pickles_of_our_public_classes_load():
    with open(STORED / "public_classes.pickle", "rb") as file:
        data, artifacts, trigger, outcome, member, script = Unpickler(file).load()
    assert (repr(data), len(artifacts), trigger.run) == ("<MetaflowData: >", 0, "a run")
    assert outcome == gangflow.Outcome("failed", 1, None)
    assert (type(member), member.addresses) == (gangflow.Member, ["a", "b"])
    assert script == gangflow.Script(["train.py"], nodes=2, retries=3, output=["out"], kubernetes={"cpu": 2})
