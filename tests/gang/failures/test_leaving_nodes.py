"""Bad nodes on the real cluster, and node checks. `tests/gang/test_bad_nodes.py` has the rules' cases."""

import json
import time

from chaos.node_round import starting_on

from gangflow.gang.backends.kubernetes import avoidance
from gangflow.store import left_nodes


def test_a_script_that_fails_on_one_node_finishes_elsewhere_and_the_next_gang_keeps_off_it(project, own_cluster):
    own_cluster.become("--clusterrole=edit")
    project.env["GANGFLOW_KUBERNETES_POD_OVERLAY"] = json.dumps(starting_on("node2"))
    project.script("""
        if os.environ["GANGFLOW_NODE_NAME"] == "node2":
            raise OSError("this disk is broken")
        result(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    """)
    run = project.launch("--with", "kubernetes", "--nodes=2", "--retries=2", "train.py").wait()
    assert run.results[-2:] == [3, 3]
    said = "node2: attempts 1, 2, 3 failed there, whichever rank it had"
    assert f"The gang leaves the node {said}" in run.text
    assert f"Task train has left the node {said}." in project.tool("why").stdout
    assert [(left["node"], left["run"]) for left in json.loads(project.tool("nodes", "--json").stdout)] == [
        ("node2", f"train/{run.run_id}")
    ]
    assert project.launch("--with", "kubernetes", "--nodes=2", "train.py").wait().results == [0, 0]


def test_a_steps_node_check_runs_with_its_code_and_keeps_it_off_a_node(project, own_cluster):
    project.env["GANGFLOW_KUBERNETES_POD_OVERLAY"] = json.dumps(starting_on("node1"))
    project.write(
        "check.py", "import os, sys; sys.exit('too hot' if os.environ['GANGFLOW_NODE_NAME'] == 'node1' else 0)"
    )
    project.flow("""
        class F(FlowSpec):
            @step
            def start(self):
                self.next(self.train, num_parallel=2)

            @kubernetes
            @parallel(node_check="python check.py")
            @step
            def train(self):
                result([current.retry_count, os.environ["GANGFLOW_NODE_NAME"]])
                self.next(self.join)

            @step
            def join(self, inputs):
                self.next(self.end)

            @step
            def end(self):
                pass
    """)
    run = project.run("run")
    assert run.results == [[0, "node2"]] * 2
    assert "The gang leaves the node node1: its node check failed with exit code 1:" in run.text
    assert "too hot" in run.text


def test_a_failed_check_of_this_machine_ends_the_run_with_its_output_and_no_secret(project):
    project.script("result('ran')")
    secret = ("--secret", "TOKEN")
    failed = project.launch(
        *secret, "--node-check", 'echo "no GPU for $TOKEN"; exit 4', "train.py", env={"TOKEN": "hunter22"}
    )
    assert not failed.wait(1).results
    assert "exit code 4" in failed.stderr and "no GPU for" in failed.stderr
    assert "hunter22" not in failed.text + json.dumps(project.why())
    assert project.launch("--node-check", "test -f train.py", "--nodes=2", "train.py").wait().results == ["ran"] * 2
    assert "--node-check: it must be a command" in project.launch("--node-check", " ", "train.py").wait(1).stderr


def test_nodes_are_listed_for_a_week_or_until_they_are_forgotten(project, monkeypatch):
    project.script("pass")
    project.launch("train.py").wait()
    records = project.records("train")
    for node in ("gpu-1", "gpu-2"):
        left_nodes.note(records, "train", node, "it broke")
    long_ago = time.time() - left_nodes.RECENT_SECONDS - 1
    with monkeypatch.context() as patched:
        patched.setattr(time, "time", lambda: long_ago)
        left_nodes.note(records, "train", "gpu-0", "it broke")
    assert [line.split()[0] for line in project.tool("nodes").stdout.splitlines()] == ["NODE", "gpu-2", "gpu-1"]
    assert "gpu-1" not in project.tool("nodes", "--forget", "gpu-1").stdout
    assert "No run has left a node gpu-1" in project.tool("nodes", "--forget", "gpu-1", code=1).stderr
    assert len(left_nodes.of_run(records)) == 3


def test_a_node_is_excluded_from_each_of_the_users_own_terms():
    zone = {"key": "zone", "operator": "In", "values": ["a"]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [zone]}, {"matchFields": [zone]}]}
    avoidance.exclude(
        {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}, ["n"]
    )
    rule = {"key": "metadata.name", "operator": "NotIn", "values": ["n"]}
    assert required["nodeSelectorTerms"] == [
        {"matchExpressions": [zone], "matchFields": [rule]},
        {"matchFields": [zone, rule]},
    ]
