"""What a run records of its start, and how `show`, `diff`, `ps` and the client read it."""

import io
import json
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import yaml
from client.conftest import here  # noqa: F401
from client.stored_runs import add_run

from gangflow import Flow, Run, Script
from gangflow.core import masking
from gangflow.core.settings import Settings
from gangflow.runner.code import git as asking_git
from gangflow.runner.code.code_package import Request
from gangflow.runner.record import Recorder, store_small_copy
from gangflow.store import catalog, code_changes, description
from gangflow.store.blobs import Blobs
from gangflow.store.folder import FolderStore
from support.cluster import IMAGE
from support.manifests import container, entry, jobset, template
from support.repositories import commit, git

SCRIPT = """
rank = os.environ["RANK"]
print(f"rank {rank}")
with open(os.environ["GANGFLOW_METRICS_FILE"], "a") as file:
    print(json.dumps({"step": 1, "loss": 0.5}), file=file)
if rank == "0":
    open("out/model.txt", "w").write("weights")
"""
FLOW = """
class F(FlowSpec):
    alpha = Parameter("alpha", default=0.5)
    wandb_key = Parameter("wandb-key", default="")
    config = Config("config", default_value={"names": ["a" * 300], "model": {"depth": 2, "token": "abc"}})

    @step
    def start(self):
        self.next(self.end)

    @step
    def end(self):
        pass
"""


def shown(project, run):
    return json.loads(project.tool("show", run, "--json").stdout)


def everything_stored(project):
    contents = [path.read_bytes() for path in (project.folder / ".gangflow").rglob("*") if path.is_file()]
    archives = [zipfile.ZipFile(io.BytesIO(it)) for it in contents if it.startswith(b"PK")]
    return b"".join([*contents, *(archive.read(name) for archive in archives for name in archive.namelist())])


def test_a_script_is_recorded_with_no_credential_and_is_read_like_a_flow(here, on):  # noqa: F811
    project = here
    project.script(SCRIPT, "src/train.py")
    project.write(".gitignore", "out\n")
    commit(project.folder)
    options = "--with", on, "--nodes", 2, "--name", "lr-0.1", "--tag", "best", "--output", "out"
    variables = "--env", "E=hush-env", "--secret", "S"
    arguments = "--lr", "0.1", "--api-key", "hush-key", "db://me:hush-url@host", "hush-secret"
    project.launch(*options, *variables, "src/train.py", *arguments, env={"S": "hush-secret"}).wait()
    assert b"hush" not in everything_stored(project)

    found = shown(project, "lr-0.1")
    expected = {
        "state": "succeeded",
        "command": "src/train.py --lr 0.1 --api-key '***' 'db://me:***@host' '***'",
        "tags": "best",
        "--nodes": "2",
        "--env E": "***",
        "--secret": "S",
        "commit": git(project.folder, "rev-parse", "HEAD"),
        "working tree": "clean",
    }
    assert expected.items() <= found["record"].items()
    assert (found["launch"]["code"]["file"], found["launch"]["code"]["folder"]) == ("src/train.py", ".")
    if on == "kubernetes":
        assert re.fullmatch("sha256:[0-9a-f]{64}", found["record"][f"image {IMAGE}"])

    run = Flow("lr_0_1").latest_successful_run
    assert (run.kind, run.state, run.finished, run.user_tags) == ("script", "succeeded", True, {"best"})
    assert run.record["command"] == expected["command"]
    assert sorted((line.rank, line.text) for line in run.logs()) == [(n, f"rank {n}") for n in (0, 1)]
    assert {task.index: task.stdout[:6] for task in run["lr_0_1"]} == {0: "rank 0", 1: "rank 1"}
    assert {path: file.read_text() for path, file in run.files.items()} == {"out/model.txt": "weights"}
    assert run.metrics["lr_0_1"].last()["loss"] == 0.5
    assert run.code.script_name == "src/train.py"


def test_two_local_flows_differ_in_their_parameters_their_tree_and_their_code(here):  # noqa: F811
    project = here
    project.flow(FLOW)
    project.write("helper.py", "a = 1\n")
    commit(project.folder)
    spec = "--with", "kubernetes:annotations=url=https://me:hush@host", "--local"
    first = project.run("run", "--wandb-key", "abc", *spec).run_id
    assert b"hush" not in everything_stored(project)
    project.write("helper.py", "a = '\x1b[2J'\n")
    project.write("new.bin", b"\0")
    config = json.dumps({"names": ["a" * 300], "model": {"depth": 3, "token": "other"}})
    options = "--alpha", "0.1", "--max-workers", "2", "--wandb-key", "x", *spec
    project.run("--config-value", "config", config, "run", *options)

    found = json.loads(project.tool("diff", first, "F", "--json").stdout)
    assert found["differences"] == {
        "parameter alpha": ["0.5", "0.1"],
        "parameter config.model.depth": ["2", "3"],
        "working tree": ["clean", "dirty"],
        "--max-workers": [None, "2"],
    }
    assert [(it["path"], it["kind"]) for it in found["code"]] == [("helper.py", "changed"), ("new.bin", "added")]
    assert "\n-a = 1\n+a = '\\x1b[2J'\n" in project.tool("diff", first, "F").stdout
    assert Run(f"F/{first}").record["parameter wandb_key"] == "***"
    project.tool("code", first, "before")
    assert (project.folder / "before/helper.py").read_text() == "a = 1\n"


@pytest.mark.parametrize("where", ["local", pytest.param("kubernetes", marks=pytest.mark.cluster)])
def test_a_manifest_is_recorded_with_masks(here, where, request):  # noqa: F811
    project = here
    main = container("say('hello')", env=[{"name": "DB_PASSWORD", "value": "hush"}, {"name": "LR", "value": "0.1"}])
    project.write("job.yaml", yaml.safe_dump(jobset(entry("a", pod=template(main)))))
    if where == "kubernetes":
        request.getfixturevalue("cluster")
    project.tool("run", "job.yaml", "--tag", "t", *(["--with", where] if where == "kubernetes" else []))
    assert b"hush" not in everything_stored(project)
    found = shown(project, "js")
    whole = masking.filled(found["launch"], lambda place: "hush")["manifest"]
    assert whole == yaml.safe_load((project.folder / "job.yaml").read_text())
    assert [image["image"] for image in found["images"]] == [IMAGE] * (where == "kubernetes")
    run = next(Flow("js").runs("t"))
    assert (run.successful, run.command, [line.text for line in run.logs()]) == (True, ["job.yaml"], ["hello"])


def test_the_options_rebuild_the_script_once_their_masks_are_filled(here):  # noqa: F811
    overlay = {"spec": {"containers": [{"name": "main", "env": [{"name": "A", "value": "hush"}]}]}}
    script = Script(
        ["tool", "--token=hush"],
        nodes="2:4",
        env={"B": "hush"},
        kubernetes={"gpu": 1, "pod_overlay": overlay},
        roles={"ps": {"nodes": 1, "pod_overlay": json.dumps(overlay)}},
        node_check="check --password hush",
    )
    settings = Settings({"here": {"METAFLOW_KUBERNETES_CONTAINER_IMAGE": "mine:1"}})
    record = Recorder(settings, None, True, script).of_script(script)
    assert "hush" not in json.dumps(record)
    assert record["settings"] == {"KUBERNETES_CONTAINER_IMAGE": "mine:1"}
    whole = masking.filled(record, lambda place: json.dumps(overlay) if "roles" in place["path"] else "hush")
    assert Script(whole["command"], **whole["options"]) == script
    bare = Script(["tool"], kubernetes={})
    assert Recorder(settings, None, True, bare).of_script(bare)["options"] == {"kubernetes": {}}


@pytest.mark.parametrize(("command", "kept"), [(["sh", "-c", "tool x"], ["sh"]), (["-m", "fit", "x"], ["-m", "fit"])])
def test_a_setting_leaves_all_arguments_out(here, command, kept):  # noqa: F811
    script = Script(command, node_check="check x")
    record = Recorder(Settings({"here": {"GANGFLOW_RECORD_ARGUMENTS": "false"}}), None, False, script).of_script(script)
    assert (record["command"], record["options"], record["omits_arguments"]) == (kept, {"node_check": "***"}, True)


def test_a_variable_that_is_part_of_the_scripts_path_does_not_mask_the_script(here):  # noqa: F811
    file = here.folder / "pretrain.py"
    script = Script(["pretrain.py", str(here.folder)], env={"PROJECT": "pretrain", "PYTHONPATH": str(here.folder)})
    assert Recorder(Settings.load(), file, False, script).of_script(script)["command"] == script.command


def test_where_git_takes_long_only_the_file_is_copied(here, monkeypatch):  # noqa: F811
    def slow(arguments, timeout, **more):
        if "ls-files" in arguments or "status" in arguments:
            raise subprocess.TimeoutExpired(arguments, timeout)
        return run(arguments, **more)

    here.write("flow.py", "")
    here.write("other.py", "")
    commit(here.folder)
    sha = git(here.folder, "rev-parse", "HEAD")
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", slow)
    store = FolderStore(str(here.folder / ".gangflow"))
    code = store_small_copy(store, Request(Path("flow.py"), is_local=True), "")
    assert zipfile.ZipFile(io.BytesIO(b"".join(Blobs(store).read(code["package"])))).namelist() == ["flow.py"]
    assert asking_git.commit_of([here.folder]) == {"sha": sha, "branch": None, "is_dirty": None}


def test_arguments_are_compared_by_their_names():
    command = ["-m", "fit", "data", "--lr", "-1", "--wd=0", "model.depth=2", "--set", "a=b", "--fp16"]
    assert description.arguments_of({"launch": {"command": command}}) == {
        "1": "data", "--lr": "-1", "--wd": "0", "model.depth": "2", "--set": "a=b", "--fp16": "given",
    }  # fmt: skip


def test_every_older_run_is_described_and_compared():
    stores = [FolderStore(str(path)) for path in Path(__file__).parents[1].glob("store/format?/*store")]
    found = [each for store in stores for each in catalog.newest_first(store)]
    assert {run["kind"] for _, run in found} >= {"flow", "script"}
    for records, run in found:
        rows = description.describe(records, run)
        assert rows["run"] == str(records)
        assert ("older gangflow" in rows.get("note", "")) == (not records.flow.startswith("fit"))  # which has a record
        assert description.compare([(records, run)] * 2) == {}
        assert not code_changes.between((records, run), (records, run))


def test_ps_filters_by_name_tag_user_and_state(project):
    store = FolderStore(str(project.folder / ".gangflow"))
    add_run(store, 1, flow="train_a", tags=["x", "y"], state="failed")
    add_run(store, 2, flow="train_b", tags=["x"], user="ada")
    add_run(store, 3, flow="other", tags=["x", "y"], state=None)

    def names(*options):
        return [row["run"].partition("/")[0] for row in json.loads(project.tool("ps", "--json", *options).stdout)]

    assert names("--all", "--name", "train*", "--user", "ada") == ["train_b"]
    assert names("--all", "--tag", "x", "--tag", "y", "--name", "train-a", "--name", "train_b") == ["train_a"]
    assert names("--state", "failed", "--state", "lost") == ["other", "train_a"]
