"""A pod takes one task after another, within a run and, if asked, across runs."""

import json
import signal
import zipfile
from io import BytesIO

from gangflow.gang.agent import workspace
from gangflow.store import archives
from gangflow.store.blobs import Blobs
from gangflow.store.folder import FolderStore
from support.project import eventually

STEPS = """
    import helper
    os.makedirs("made_at_import", exist_ok=True)

    def look(self):
        seen = [os.environ["METAFLOW_KUBERNETES_POD_NAME"], os.getpid(), sorted(set(os.listdir()) - {{"__pycache__"}})]
        self.seen = [*getattr(self, "seen", []), [*seen, helper.VALUE, os.environ.get("OWN"), open("helper.py").read()]]
        helper.VALUE = "changed"
        open("litter", "w"), open("helper.py", "w")

    class F(FlowSpec):
        @step
        def start(self):
            look(self)
            self.next(self.middle)

        {}
        @step
        def middle(self):
            look(self)
            {}
            self.next(self.end)

        @step
        def end(self):
            look(self)
            result(self.seen)
"""
GANG = """
    import helper

    class F(FlowSpec):
        @step
        def start(self):
            self.next(self.train, num_parallel=2)

        @kubernetes
        @parallel
        @step
        def train(self):
            self.pod = os.environ["METAFLOW_KUBERNETES_POD_NAME"]
            print("in", self.pod)
            assert helper.VALUE
            self.next(self.join)

        @step
        def join(self, inputs):
            result([helper.VALUE, *(task.pod for task in inputs)])
            self.next(self.end)

        @step
        def end(self):
            pass
"""


def steps(project, decorator="", body=""):
    project.write("helper.py", "VALUE = 1")
    project.flow(STEPS.format(decorator, body))


def test_each_task_has_a_fresh_process_a_clean_folder_and_records_of_its_own(project, cluster):
    steps(project, "@environment(vars={'OWN': 'x'})\n        @timeout(seconds=5)\n        @catch", "")
    pods, pids, files, values, variables, sources = zip(*project.run("run", "--with", "kubernetes").result, strict=True)
    assert len(set(pods)) == 1 and len(set(pids)) == 3
    assert files == (["flow.py", "helper.py", "made_at_import"],) * 3
    assert (values, variables, sources) == ((1,) * 3, (None, "x", None), ("VALUE = 1",) * 3)
    assert project.records().verdicts("end")[0]["results"][0]["metadata"]["kubernetes-pod-name"] == pods[0]
    eventually(lambda: not cluster.running_pods())


def test_a_later_task_has_its_own_timeout_and_diagnosis_and_the_pod_says_whose_it_is(project, cluster):
    steps(project, "@timeout(seconds=6)", "time.sleep(600)")
    run = project.start("run", "--with", "kubernetes")
    eventually(
        lambda: [pod["metadata"]["annotations"]["metaflow/task_id"] for pod in cluster.get("pods")] == ["middle"]
    )
    run.wait(1)
    report = project.why()
    assert (report["step"], report["cause"]["kind"]) == ("middle", "timeout")
    assert report["cause"]["pod"].startswith("gf-start-")


def test_a_volume_in_the_working_folder_is_never_cleaned(project, own_cluster, tmp_path):
    own_cluster.add_claim("data", tmp_path / "data")
    steps(project, body="open('data/kept', 'w')")
    seen = project.run(
        "run", "--with", 'kubernetes:persistent_volume_claims={"data":"/gangflow/work/code/data"}'
    ).result
    assert len({pod for pod, *_ in seen}) == 3 and (tmp_path / "data" / "kept").exists()


def test_reuse_can_be_turned_off(project, cluster):
    steps(project)
    assert len({seen[0] for seen in project.run("run", "--with", "kubernetes:reuse=false").result}) == 3


def test_an_idle_pod_goes_within_seconds(project, cluster):
    steps(project, "@kubernetes(memory=500)", "time.sleep(600)")
    run = project.start("run", "--with", "kubernetes")
    run.wait_for(r"\[middle\] Started")
    eventually(lambda: [pod["metadata"]["name"][:9] for pod in cluster.running_pods()] == ["gf-middle"], 30)
    run.signal(signal.SIGINT)
    run.wait(130)


def test_an_idle_pod_makes_room_even_if_it_was_to_be_kept(project, own_cluster):
    scarce = own_cluster.add_capacity("node1", f"example.com/{own_cluster.name}", 1)
    steps(project, f"@kubernetes(memory=500, extended_resources={{'{scarce}': 1}})")
    spec = f"kubernetes:extended_resources={json.dumps({scarce: 1})}"
    seen = project.run("run", "--with", spec, env={"GANGFLOW_KUBERNETES_KEEP_WARM": "1h"}).result
    assert len({pod for pod, *_ in seen}) == 3
    project.tool("stop", "F")
    assert not own_cluster.running_pods()


def test_a_new_launcher_adopts_a_task_in_another_tasks_pod(project, cluster):
    steps(project, body="print('working'); time.sleep(6)")
    lost = project.start("run", "--with", "kubernetes")
    lost.wait_for("working")
    lost.signal(signal.SIGKILL)
    lost.wait(None)
    assert len({pod for pod, *_ in project.run("resume").result}) == 1
    assert len(project.records().verdicts("middle")) == 1


def test_a_gang_is_kept_for_the_users_next_run_even_after_a_failure(project, cluster):
    project.flow(GANG)
    project.write("helper.py", "VALUE = 0")
    pods = sorted(project.run("run", "--keep-warm", "10m", code=1).wait_for(r"\] in (\S+)", 2))
    (row,) = json.loads(project.tool("ps", "--json").stdout)
    assert row["state"] == "warm" and row["tasks"][0].startswith("2 idle pods")
    project.write("helper.py", "VALUE = 2")
    assert not {*pods} & {*project.run("run", env={"GANGFLOW_USER": "other"}).result}
    assert project.run("run", "--keep-warm", "10m").result == [2, *pods]
    project.tool("stop", row["run"])  # they are no longer that run's
    project.write("helper.py", "VALUE = 3")
    assert project.run("run").result == [3, *pods]
    eventually(lambda: not cluster.running_pods())
    assert project.tool("ps", "--json").stdout.strip() == "[]"


def test_a_kept_pod_runs_edited_code_from_the_same_fork_server(project, cluster):
    flow = """
        class F(FlowSpec):
            @kubernetes
            @step
            def start(self):
                result([{}, str(os.getppid()), os.listdir()])
    """
    project.flow(flow.format(1))
    _, fork_server, _ = project.run("run", "--keep-warm", "10m").result
    project.flow(flow.format(2))
    assert project.run("run").result == [2, fork_server, ["flow.py"]]


def test_a_pod_that_is_up_early_fetches_the_code_while_another_waits(project, own_cluster):
    scarce = own_cluster.add_capacity("node1", f"example.com/{own_cluster.name}", 1)
    project.flow(GANG.replace("@kubernetes", f"@kubernetes(extended_resources={{'{scarce}': 1}})"))
    project.write("helper.py", "import os\nVALUE = 1\nif 'GANGFLOW_POD_IP' in os.environ: open('/tmp/imported', 'x')")
    run = project.start("run")
    run.wait_for("1 of 2 pods running")
    (pod,) = eventually(lambda: own_cluster.get("pods", "--field-selector=status.phase=Running"))
    listing = ("exec", pod["metadata"]["name"], "--", "ls", "-R", "/gangflow/work", "/tmp")
    eventually(lambda: "helper.py" in own_cluster.kubectl(*listing))
    assert "imported" not in own_cluster.kubectl(*listing)  # only the task runs the user's modules
    own_cluster.add_capacity("node1", scarce, 2)
    assert run.wait().result[0] == 1  # a second import would have failed


def test_kept_pods_end_by_themselves(project, cluster):
    project.script("open('litter', 'x'); result(os.environ['METAFLOW_KUBERNETES_POD_NAME'])")
    first = project.launch("--nodes", 2, "--keep-warm", "30s", "--with", "kubernetes", "train.py").wait().results
    again = project.launch("--nodes", 2, "--keep-warm", "2s", "--with", "kubernetes", "train.py").wait().results
    assert sorted(first) == sorted(again) and not project.processes()
    eventually(lambda: [pod["status"]["phase"] for pod in cluster.get("pods")] == ["Succeeded"] * 2)
    assert project.tool("ps", "--json").stdout.strip() == "[]"


def test_only_changed_files_are_shipped(tmp_path):
    old = {"same.py": b"1" * 9999, "changed.py": b"2", "gone.py": b"3"}
    new = {"same.py": old["same.py"], "changed.py": b"4", "added.py": b"5"}
    archive = tmp_path / "old.zip"
    archive.write_bytes(archives.pack(old))
    blobs = Blobs(FolderStore(str(tmp_path)))
    reply = workspace.changes(blobs, blobs.write([archives.pack(new)]), workspace.digests(zipfile.ZipFile(archive)))
    assert zipfile.ZipFile(BytesIO(reply["body"])).namelist() == ["added.py", "changed.py"]
    updated = zipfile.ZipFile(BytesIO(workspace._updated(archive, reply)))
    assert {name: updated.read(name) for name in updated.namelist()} == new
