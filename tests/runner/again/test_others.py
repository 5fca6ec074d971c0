"""`gangflow rerun` and `gangflow resume` for flows, manifests, detached runs and runs with no record."""

import json
import shutil
import signal
from pathlib import Path

from support.elsewhere import Elsewhere, paste
from support.project import TOOL

from ...deploy import driving

space = driving.space

FLOW = """
    class F(FlowSpec):
        alpha = Parameter("alpha", type=int, required=True)
        beta = Parameter("beta", default="b")
        notes = IncludeFile("notes")
        config = Config("config", required=True)

        @step
        def start(self):
            result(["start", self.alpha, self.beta, self.notes, self.config.depth, sorted(current.tags)[0]])
            self.next(self.end)

        @step
        def end(self):
            result(["end", os.environ["MODE"]])
            while os.environ["MODE"] == "wait" and not os.path.exists("go-on"):
                time.sleep(0.05)
            assert os.environ["MODE"] != "fail"
"""
MANIFEST = """
    apiVersion: kubeflow.org/v1
    kind: PyTorchJob
    metadata: {name: job}
    spec:
      pytorchReplicaSpecs:
        Master:
          template:
            spec:
              containers:
              - name: pytorch
                image: python
                command: [sh, job.sh]
                env: [{name: PASSWORD, value: hunter2}]
"""


def start_flow(project, mode, *options):
    project.flow(FLOW)
    project.write("notes.txt", "noted")
    given = "--alpha", 1, "--beta", "c", "--notes", "notes.txt", "--tag", "a", "--with", environment(mode)
    return project.start("--config-value", "config", '{"depth": 3}', "run", *given, *options)


def environment(mode):
    return "environment:vars=" + json.dumps({"MODE": mode})


def test_a_flow_is_resumed_and_rerun_with_no_copy_of_it(project):
    failed = start_flow(project, "fail").wait(1)
    first = project.records()
    (project.folder / "flow.py").unlink()
    other = Elsewhere(project)
    (line,) = failed.wait_for("Resume: (.*)")
    assert "GANGFLOW_MASKED_1  for the arguments of --with environment" in other.paste(line).wait(1).stderr

    env = {"GANGFLOW_MASKED_1": environment("pass").partition(":")[2]}
    assert other.paste(line, env=env).wait().results == [["end", "pass"]]
    assert project.records().run()["origin"] == first.id
    again = other.tool("rerun", first, "--", "--alpha", 2, env=env)
    assert again.results == [["start", 2, "c", "noted", 3, "a"], ["end", "pass"]]
    assert project.records().run()["origin"] is None
    assert "--with environment ($GANGFLOW_MASKED_1)" in again.stdout + again.stderr
    copies = set(other.folder.glob("gangflow-runs/[!.]*"))
    assert "No such option" in other.tool("rerun", first, "--", "--gamma", env=env, code=2).stderr
    assert len(copies) == 2 and set(other.folder.glob("gangflow-runs/[!.]*")) == copies
    assert "is a flow, which takes no --nodes" in other.tool("rerun", first, "--nodes", 2, code=1).stderr


def test_a_lost_flows_pods_are_adopted_from_another_machine(project, cluster):
    run = start_flow(project, "wait", "--with", "kubernetes")
    run.wait_for('"end", "wait"')
    run.signal(signal.SIGKILL)
    run.wait(-signal.SIGKILL)
    other = Elsewhere(project)
    env = {"GANGFLOW_MASKED_1": environment("wait").partition(":")[2]}
    resumed = other.command(TOOL, "resume", "F", env=env)
    resumed.wait_for(f"Run F/{run.run_id} goes on where its launcher was lost")
    other.tool("exec", "F", "--", "touch", "go-on")
    resumed.wait()
    assert len(project.records().verdicts("end")) == 1


def test_a_detached_run_is_resumed_detached(project, space):
    project.script("""
        folder = os.environ["GANGFLOW_CHECKPOINT_DIR"]
        saved = os.listdir(folder)
        open(f"{folder}/saved", "w").close()
        result(saved)
        sys.exit(not saved)
    """)
    paste(project, *project.launch("--detach", "train.py").wait(1).wait_for("grant that with: (.*)")).wait()
    failed = paste(project, *project.launch("--detach", "train.py").wait().wait_for("`(gangflow attach .*)`")).wait(1)
    other = Elsewhere(project)
    resumed = other.paste(*failed.wait_for("Resume: (.*)")).wait()
    assert other.paste(*resumed.wait_for("`(gangflow attach .*)`")).wait().result == ["saved"]


def test_a_manifest_is_rerun_from_its_record(project):
    project.write("job.yaml", MANIFEST)
    project.write("job.sh", 'echo "stored $PASSWORD"')
    project.launch("job.yaml").wait()
    project.write("job.sh", "exit 1")
    other = Elsewhere(project)
    (line,) = other.tool("resume", "job", code=1).wait_for("has no state. Use `(.*)`")
    assert "stored other" in other.paste(line, env={"GANGFLOW_MASKED_1": "other"}).wait().stdout


def test_a_run_with_no_record_says_how_to_go_on(project):
    stored = Path(__file__).parents[2] / "store"
    shutil.copytree(stored / "format1/tuned-store", project.folder / ".gangflow")
    said = project.tool("resume", "Tuned/1798570691229290", code=1).stderr
    assert "did not record its command" in said
    assert "resume --origin-run-id 1798570691229290" in said
