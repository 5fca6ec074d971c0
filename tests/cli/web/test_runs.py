"""What the pages say of real runs."""

import json
import re
import shutil
import signal
from pathlib import Path

from client.stored_runs import add_run

from gangflow.store.folder import FolderStore
from support.flows import gang, single
from support.manifests import jobset, once, save
from support.project import eventually

STORED = Path(__file__).parents[2] / "store" / "format1"


def test_a_script_on_a_bucket(project, own_cluster, ui):
    own_cluster.use_s3()
    project.script("""
        print("hello from", os.environ["RANK"])
        os.makedirs("out", exist_ok=True)
        open("out/model.bin", "w").write("x" * 3_000_000)
    """)
    run = project.tool("run", "--nodes", 2, "--output", "out", "--with", "kubernetes", "train.py").run_id
    site, path = ui(), f"/runs/train/{run}"
    assert site.get("/?state=succeeded").runs == [f"train/{run}"] and "s3://test/" in site.get("/").text
    assert [lane[:12] for lane in site.get(path).lanes] == ["train rank 0", "train rank 1"]
    assert sorted(site.get(f"{path}/logs?q=hello").lines) == ["hello from 0", "hello from 1"]
    task = site.get(f"{path}/tasks/train?rank=1")
    assert task.lines == ["hello from 1"] and "model.bin 3 MB" in task.text
    assert re.search(r"rank 1 of 2 node \S+ pod \S+ peak memory", task.text)


def test_a_manifests_pods_and_their_restarts(project, on, ui):
    second = once("second", "say('two'); sys.exit(3)", dependsOn=[{"name": "first", "status": "Complete"}])
    job = jobset(once("first", "say('one')"), second, failurePolicy={"maxRestarts": 1})
    run = project.tool("run", save(project, job), *["--with", on] * (on == "kubernetes"), code=3).run_id
    site, path = ui(), f"/runs/js/{run}"
    page = site.get(path)
    assert [lane.split()[0] for lane in page.lanes] == ["js-first-0-0", "js-second-0-0"]
    assert "failed" not in page.lanes[0] and "failed" in page.lanes[1] and "exited with code 3" in page.text
    task = site.get(page.link("Open the task and its log"))
    assert "Attempt 1 failed" in task.text and "Attempt 2 failed" in task.text and task.lines == ["two"]
    assert "Attempt 2 succeeded" in site.get(f"{path}/tasks/js-first-0-0").text
    assert sorted(site.get(f"{path}/logs").lines) == ["one", "one", "two", "two"]


def test_a_failure_reads_as_in_the_terminal_and_a_resumed_run_shows_what_it_reused(project, ui):
    body = """
        print("hello from", rank)
        self.weights = bytes(2_000_000)
    """
    project.flow(gang(body, size=2, then="assert os.environ.get('MENDED'), 'bad sum'"))
    failed = project.run("run", code=1).run_id
    why = project.tool("why").stdout
    project.run("resume", env={"MENDED": "1"})
    site, resumed = ui(), project.records().id

    page = site.get(f"/runs/F/{failed}")
    assert " ".join(why.split()) in page.text and "bad sum" in why
    assert page.states == {"start": "succeeded", "train": "succeeded", "join": "failed", "end": "pending"}
    page = site.get(f"/runs/F/{resumed}")
    assert page.states == {"start": "reused", "train": "reused", "join": "succeeded", "end": "succeeded"}
    assert page.lanes == ["start reused", "train 2 ranks reused", "join", "end"]
    task = site.get(f"/runs/F/{resumed}/tasks/train?rank=1")
    assert task.lines == ["hello from 1"] and f"from run {failed}" in task.text and "weights bytes 2 MB" in task.text


def test_a_run_whose_launcher_is_lost(project, ui):
    project.flow(single("print('begun')\ntime.sleep(600)"))
    launcher, site = project.start("run"), ui()
    launcher.wait_for("begun")
    launcher.signal(signal.SIGKILL)
    launcher.process.wait()
    path = f"/runs/F/{launcher.run_id}"
    eventually(lambda: site.get("/?state=lost").runs)
    assert site.get(path).states == {"start": "lost", "end": "pending"} and "lost its launcher" in site.get(path).text
    project.tool("stop", "F")
    assert site.get(path).states["start"] == "stopped" and "was stopped" in site.get(path).text


def test_it_agrees_with_ps_about_detached_runs(project, cluster, ui):
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}
    spec = {"suspend": True, "template": {"spec": pod}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "there"}, "spec": spec}
    cluster.kubectl("create", "-f", "-", stdin=json.dumps(job))
    store = FolderStore(str(project.folder / ".gangflow"))
    for time, name in enumerate(["gone", "there"], 1):
        owner = {"kind": "Job", "name": name, "namespace": cluster.name, "context": None}
        add_run(store, time, name, state=None, kind="script", graph={"steps": {}}).owner.claim(owner)
    site = ui()
    states = {row["run"]: row["state"] for row in json.loads(project.tool("ps", "--json").stdout)}
    assert states == {"F/there": "waiting", "F/gone": "lost"}
    assert [site.get(f"/?state={state}").runs for state in ("waiting", "lost")] == [["F/there"], ["F/gone"]]
    assert "lost its launcher" in site.get("/runs/F/gone").text


def test_runs_of_format_1(project, ui):
    for name in ("store", "script-store"):
        shutil.copytree(STORED / name, project.folder / ".gangflow", dirs_exist_ok=True)
    site = ui()
    script, flow = site.get("/").runs
    page = site.get(f"/runs/{flow}")
    assert page.states["risky"] == "caught" and "risky caught" in page.lanes and "train-1 rank 1" in page.lanes
    assert "numbers list" in site.get(f"/runs/{flow}/tasks/train-0").text
    assert site.get(f"/runs/{flow}/steps/train").lanes == ["train-0", "train-1 2 ranks"]
    assert site.get(f"/runs/{script}/tasks/train").lines
