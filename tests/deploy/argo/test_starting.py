"""Pods that cannot start, and Workflows that end with no pod to say why."""

import base64
import gzip
import json
import threading
from types import SimpleNamespace

import pytest

from gangflow.deploy.argo.watch import _Watch
from gangflow.kube.obstacles import ObstacleTimer, obstacle_to_creating
from gangflow.runner.owner_pods import Pending
from gangflow.runner.workflow_nodes import nodes_of, report_of, running_steps
from support import flows
from support.project import TOOL

from ..driving import WAITING, with_class
from .controller import Controller, Node, failed
from .kubelets import Pods, Processes


def states(project):
    return [row["state"] for row in json.loads(project.tool("ps", "--all", "--json").stdout)]


def test_a_step_and_hooks_that_cannot_start_end_the_run_with_the_reason(project, argo):
    source = """
        @exit_hook(on_error=[print], options={"image": "local.test/absent:1"})
        class F(FlowSpec):
            @step
            def start(self):
                self.next(self.needs_key, self.has_no_node)

            @kubernetes(secrets=["absent"])
            @step
            def needs_key(self):
                self.next(self.join)

            @kubernetes(node_selector="pool=none")
            @step
            def has_no_node(self):
                self.next(self.join)

            @step
            def join(self, inputs):
                self.next(self.end)

            @kubernetes(image_pull_policy="Never")
            @step
            def end(self):
                pass
    """
    project.flow(source)
    argo.create()
    run_id = argo.play(argo.trigger(), Pods, "Failed", left_out=())
    assert argo.pods[0] == "begin" and argo.pods.count("step-needs-key") == 1, argo.log
    report = project.why()
    assert report["step"] == "needs_key", argo.log
    assert report["cause"] == {"kind": "missing_reference", "message": 'secret "absent" not found'}
    said = project.tool("attach", run_id, code=1).stderr
    assert '[needs_key] Waiting: secret "absent" not found' in said
    assert "The exit hooks did not run: the image local.test/absent:1 cannot be pulled" in said
    assert not [pod for pod in argo.space.all("Pod") if pod["status"]["phase"] == "Pending"]


def test_a_drivers_image_that_cannot_be_pulled_is_named_and_the_run_fails(project, argo):
    project.flow(flows.single("pass"))
    argo.create("--with", "kubernetes:image_pull_policy=Never", env={"GANGFLOW_DRIVER_IMAGE": "local.test/not:1"})
    run_id = argo.trigger()
    playing = argo.start(run_id, Pods, left_out=())
    argo.space.until(lambda: "[driver] Waiting: " in project.tool("why", run_id).stdout)
    attached = project.command(TOOL, "attach", run_id)
    attached.wait_for(r"\[driver\] Waiting: .*local.test/not:1")
    argo.controllers[-1].skipped_seconds = 3600
    assert playing.result() == "Failed" and argo.pods == ["begin", "finish"]
    assert states(project) == ["failed"]
    assert "did not start within start_timeout" in attached.wait(1).stderr


def test_an_init_container_that_is_refused_fails_the_run_with_its_message(project, argo):
    project.flow(flows.single("pass"))
    argo.create()
    run_id = argo.trigger()
    argo.space.kubectl("patch", "secret", "s3", "-p", '{"stringData": {"AWS_SECRET_ACCESS_KEY": "wrong"}}')
    argo.play(run_id, phase="Failed")
    assert argo.pods.count("step-start") == 1
    said = project.tool("attach", run_id, code=1).stderr
    assert "failed in step 'start'" in said and "gangflow-fetch: Error (exit code 3): The store" in said
    assert project.why()["cause"]["kind"] == "store"


def test_terminating_while_a_driver_is_replaced_removes_its_gang(project, argo):
    is_replacing = threading.Event()

    class SlowToReplace(Processes):
        def __call__(self, name, pod, outputs, must_end):
            if name != "step-train":
                return super().__call__(name, pod, outputs, must_end)
            if not is_replacing.is_set():
                return super().__call__(name, pod, outputs, is_replacing.is_set)
            space.until(lambda: must_end(is_pending=True))
            return Node("Error")

    space = argo.space
    project.flow(flows.gang(WAITING, size=2))
    argo.create()
    run_id = argo.trigger()
    playing = argo.start(run_id, SlowToReplace, left_out=())
    space.until(lambda: len(space.running()) == 2)
    is_replacing.set()
    space.until(lambda: argo.pods.count("step-train") == 2)
    assert space.all("Job")
    space.change(argo.workflow(run_id), shutdown="Terminate")
    assert playing.result() == "Failed" and not space.all("Job"), argo.log
    assert project.why()["state"] == "stopped"


def test_a_watched_run_ends_by_itself_with_one_worker(project, argo):
    project.flow(with_class(flows.single("pass"), "exit_hook(on_success=[print])"))
    argo.create("--max-workers", "1")
    argo.play(argo.trigger(), left_out=())
    assert sorted(argo.pods) == ["begin", "finish", "hooks", "step-end", "step-start", "watch", "watch-hooks"]
    assert "shutdown" not in argo.all("Workflow")[0]["spec"]


@pytest.mark.parametrize(
    ("phase", "cpu", "fails"), [("Running", 1, False), ("Succeeded", 1, True), ("Running", 3, True)]
)
def test_a_pod_waits_for_the_room_of_its_steps_running_pods_unless_it_could_never_fit(phase, cpu, fails):
    reports = []
    failure = SimpleNamespace(claim=reports.append, read=lambda: None)
    watch = _Watch.__new__(_Watch)
    watch._pod = SimpleNamespace(emit=lambda event: None, records=SimpleNamespace(failure=failure))
    watch._workloads = SimpleNamespace(obstacle=lambda queued: None)
    watch._is_in_exit_handler = False
    watch._timers = {"fit_one": ObstacleTimer(0)}
    refusal = f"exceeded quota: q, requested: cpu={cpu}, used: cpu=2, limited: cpu=2"
    pending = {"b": Pending("fit_one", obstacle_to_creating(refusal, 1))}
    workflow = {"status": {"nodes": {"a": {"type": "Pod", "templateName": "step-fit-one", "phase": phase}}}}
    assert watch._must_shut_down(pending, running_steps(workflow)) == fails
    assert [report["step"] for report in reports] == ["fit_one"] * fails


def test_a_pod_of_argos_that_lacks_limits_is_told_of_qos():
    said = 'pods "f-1" is forbidden: failed quota: q: must specify limits.cpu for: main'
    node = {"type": "Pod", "name": "f-1", "templateName": "step-end", "phase": "Error", "message": said}
    assert 'qos="guaranteed"' in report_of({"metadata": {"name": "f"}, "status": {"nodes": {"a": node}}})["advice"]


def test_the_hint_for_argos_logs_has_the_context_and_the_namespace():
    workflow = {"metadata": {"name": "f", "namespace": "n"}, "status": {"message": "unheard of"}}
    assert "`argo logs --context 'my cluster' -n n f`" in report_of(workflow, "my cluster")["advice"]


NO_PYTHON = 'failed to find name in PATH: exec: "python3": executable file not found in $PATH'


def test_argo_replaces_only_a_pod_that_another_may_better_and_its_nodes_give_the_cause(project, export):
    project.flow(flows.single("pass"))
    (template,) = export()
    workflow = {"metadata": {"name": "f-1", "namespace": "n"}, "spec": {"workflowTemplateRef": {"name": "f"}}}
    for node, pods, kind in (
        (failed("gangflow-fetch", 3, "Error", "The store s3://b cannot be used"), 1, "store"),
        (failed("gangflow-fetch", 1, "Error", "The store s3://b cannot be used"), 12, "store"),
        (failed("main", 64, "Error", NO_PYTHON), 1, "no_python"),
        (failed("main", 137, "OOMKilled", "a line with (exit code 3)"), 12, "out_of_memory"),
        (Node("Error", message="pod deleted"), 1012, "pod_deleted"),  # checkpoints may refill its budget
    ):
        ends = {"step-end": node, "watch": Node("Error", message="pod deleted")}
        argo = Controller(workflow, template, lambda name, *_, ends=ends: ends.get(name, Node("Succeeded")), ())
        assert argo.run() == "Failed"
        report = report_of(workflow | {"status": {"nodes": argo.nodes}})
        assert (report["step"], report["attempts"]) == ("end", pods)
        assert report["cause"] == {"kind": kind, "message": node.message}
    del ends["step-end"]
    assert Controller(workflow, template, lambda name, *_: ends.get(name, Node("Succeeded")), ()).run() == "Succeeded"


@pytest.mark.parametrize(
    ("status", "nodes"),
    [
        ({}, {}),
        ({"compressedNodes": base64.b64encode(gzip.compress(b'{"a": {}}', mtime=0)).decode()}, {"a": {}}),
        ({"compressedNodes": base64.b64encode(b"another format").decode()}, None),
        ({"offloadNodeStatusVersion": "fnv:1"}, None),
    ],
)
def test_a_large_workflows_nodes_are_read_where_they_can_be(status, nodes):
    assert nodes_of({"status": status}) == nodes
