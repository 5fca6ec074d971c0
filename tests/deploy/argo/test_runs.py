"""Exports whose real containers run under the interpreter, with the cluster's API server and S3."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
from runner.model import Flow

from gangflow.store import catalog
from gangflow.store.blobs import Blobs
from support import flows
from support.project import TOOL
from support.repositories import commit

from ...gang.backends.kubernetes.test_access import OLD_FIELDS, install_jobset_api
from ..driving import WAITING, everything_but_secrets, store_of, webhook
from .kubelets import Pods, Processes

EXAMPLES = Path(__file__).parents[3] / "examples"


def artifacts(records, names=None):
    """By task and rank."""
    tasks = set(records.attempts_by_task())

    def load(ref):
        value = Blobs(records.store).load(ref)
        return value.tolist() if hasattr(value, "tolist") else value

    return {
        (task, rank): {name: load(ref) for name, ref in result["artifacts"].items() if name in (names or [name])}
        for task in tasks
        for rank, result in enumerate(records.verdicts(task)[-1]["results"])
    }


def assert_same_as_locally(argo, run_id, *arguments, flow="F", names=None):
    argo.project.run("--datastore", "local", "run", "--local", *arguments)
    wanted = artifacts(argo.project.records(flow), names)
    assert artifacts(catalog.find(store_of(argo.space), run_id), names) == wanted and any(wanted.values())


def source_of(graph):
    """Each task's value depends on its place and on all its inputs, and decides what follows."""
    lines = ["import zlib", "", "class F(FlowSpec):"]
    for name, node in graph.nodes.items():
        given = "[it.value for it in inputs]" if node.is_join else "getattr(self, 'value', 0)"
        targets = [f"self.{target}" for target in node.targets]
        onward = {
            "foreach": f"{', '.join(targets)}, foreach='items'",
            "gang": f"{', '.join(targets)}, num_parallel=len(self.items)",
            "switch": f"{{{', '.join(f'{number}: {it}' for number, it in enumerate(targets))}}}, condition='case'",
        }.get(node.transition, ", ".join(targets))
        lines += ["    @parallel"] * node.has("parallel")
        lines += [
            f"    @step(start={name == graph.start}, end={name == graph.end})",
            f"    def {name}(self{', inputs' * node.is_join}):",
            f"        self.value = zlib.crc32(repr((current.task_id, self.input, {given})).encode()) >> 4",
            "        self.case, self.items = self.value % 2, [self.value, -self.value][: 1 + self.value // 2 % 2]",
            *([f"        self.next({onward})"] if targets else []),
        ]
    return "\n".join(lines)


@pytest.mark.parametrize(("seed", "on"), [(337, Processes), (253, Pods)])
def test_a_random_graph_gives_what_a_local_run_does(project, argo, seed, on):
    project.flow(source_of(Flow(random.Random(seed)).graph))
    argo.create()
    run_id = argo.play(argo.trigger(), on)
    assert_same_as_locally(argo, run_id)
    if on is Pods:
        assert any(
            name.startswith("image ") for name in json.loads(project.tool("show", run_id, "--json").stdout)["record"]
        )


@pytest.mark.framework
@pytest.mark.parametrize(
    ("example", "flow", "arguments", "artifact"),
    [
        ("xgboost_digits", "XGBoostDigits", ["--ranks", "2", "--rounds", "3"], "model"),
        ("ddp_checkpoint", "DDPCheckpoint", ["--epochs", "2"], "weights"),
    ],
)
def test_an_example_gives_what_a_local_run_does(project, argo, torch_image, example, flow, arguments, artifact):
    shutil.copy(EXAMPLES / f"{example}.py", project.folder / "flow.py")
    argo.space.create("v1", "Secret", "variables", stringData={"OMP_NUM_THREADS": "1"})
    argo.create("--with", "kubernetes:secrets=variables")
    run_id = argo.play(argo.trigger(*arguments), Pods)
    assert_same_as_locally(argo, run_id, *arguments, flow=flow, names=[artifact])


def test_a_step_imports_and_opens_what_it_does_locally_and_is_told_what_stayed(project, argo):
    body = "self.seen = [helper.X, open('../conf.yaml').read(), open('../data/a').read()]"
    project.flow(flows.single(body, then="open('../data/b')", top="import helper"), "flows/flow.py")
    for name in ("lib/helper.py", "conf.yaml", "data/a", "data/b"):
        project.write(name, "X = 1")
    project.write(".gitignore", "data")
    commit(project.folder)
    project.folder /= "flows"
    project.env["PYTHONPATH"] = "../lib"
    argo.create(before=["--include", "../data/a"])
    run_id = argo.play(argo.trigger(), Pods, "Failed")
    records = catalog.find(store_of(argo.space), run_id)
    assert Blobs(records.store).load(records.verdicts("start")[0]["results"][0]["artifacts"]["seen"]) == [
        1,
        "X = 1",
        "X = 1",
    ]
    assert "Send it with --include ../data/b." in records.end()["report"]["advice"]


VALUES = """
import decimal

class F(FlowSpec):
    word = Parameter("word", default="abc", help="As in {{workflow.name}}")
    nothing = Parameter("nothing", default=None)
    spelt = Parameter("spelt", default="null")
    count = Parameter("count", type=int, required=True)
    rate = Parameter("rate", default=0.5)
    flag = Parameter("flag", default=False)
    listed = Parameter("listed", type=JSONType, default='["x"]')
    mapped = Parameter("mapped", type=JSONType, default={"a": {"b": "{{workflow.name}} $(HOME)"}})
    exact = Parameter("exact", type=decimal.Decimal, default="0.1")
    größe = Parameter("size", multiple=True, default=[1, 2])
    text = IncludeFile("text", default="text.txt")
    NOW = time.time()

    @step
    def start(self):
        result(self.NOW)
        self.seen = {name: repr(getattr(self, name)) for name in current.parameter_names}
        self.next(self.end)

    @step
    def end(self):
        result(self.NOW)
"""


def test_parameters_keep_their_values_and_types(project, argo):
    project.flow(VALUES)
    project.write("text.txt", "{{item}}\n" * 50_000)
    project.write("other.txt", "other")
    argo.create()
    awkward = ["--word", """a b it's say "hi" żółw {{workflow.name}} {{=1+1}} $(HOME) $$ \\u007b\n"""]
    given = [
        *awkward,
        "--count",
        "3",
        "--flag",
        "true",
        "--listed",
        "[1, null]",
        "--nothing",
        "5",
        "--text",
        "other.txt",
    ]

    def submitted(name, values):
        """As from Argo's UI, so that the pods alone have to read the values."""
        spec = {"workflowTemplateRef": {"name": "f"}, "arguments": {"parameters": values}}
        argo.space.apply(
            {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": name}, "spec": spec}
        )
        return f"argo-{name}"

    triggered = argo.trigger(*given)
    again = argo.play(submitted("f-again", argo.workflow(triggered)["spec"]["arguments"]["parameters"]))
    assert_same_as_locally(argo, again, *given)
    recorded = [catalog.find(store_of(argo.space), it).run()["constants"] for it in (triggered, again)]
    assert recorded[0] == recorded[1]
    by_hand = submitted("f-hand", [{"name": "count", "value": "4"}, {"name": "word", "value": "007"}])
    assert_same_as_locally(argo, argo.play(by_hand), "--count", "4", "--word", "007")
    earlier, later = (project.tool("logs", it).results for it in (again, by_hand))
    assert earlier[0] == earlier[1] < later[0] == later[1]  # each run works out the class constants once
    argo.play(submitted("f-bad", [{"name": "count", "value": "many"}]), phase="Failed")
    assert "'count' is 'many'" in project.tool("why", "argo-f-bad").stdout and argo.pods == ["step-start", "finish"]


FAILING = """
def hook(run):
    result(["hook", run.successful])

@exit_hook(on_error=[hook])
class F(FlowSpec):
    @retry(times=1, minutes_between_retries=0)
    @step
    def start(self):
        assert current.retry_count == 1
        self.next(self.slow)

    @environment(vars={"TOKEN": os.environ.get("MY_TOKEN")})
    @catch(var="error")
    @timeout(seconds=1)
    @step
    def slow(self):
        self.length = len(os.environ["TOKEN"])
        time.sleep(100)
        self.next(self.dies)

    @catch(var="death")
    @step
    def dies(self):
        os.kill(int(open("../pid").read()), signal.SIGKILL)  # as when the whole container runs out of memory
        time.sleep(100)
        self.next(self.split)

    @step
    def split(self):
        self.next(self.breaks, self.waits)

    @step
    def breaks(self):
        print("about to break")
        assert os.path.exists("mended"), "<!channel> broke"
        self.next(self.join)

    @step
    def waits(self):
        time.sleep(0 if os.path.exists("mended") else 200)
        self.next(self.join)

    @step
    def join(self, inputs):
        result([inputs.breaks.error.type, inputs.breaks.length, inputs.breaks.death.exception])
        self.next(self.end)

    @step
    def end(self):
        pass
"""


def test_a_failed_run_is_explained_announced_and_resumed_from_a_laptop(project, argo):
    project.flow(FAILING)
    with webhook() as (url, texts):
        argo.create("--notify-on-error", "--notify-slack-webhook-url", url, env={"MY_TOKEN": "t0ken-value"})
        run_id = argo.play(argo.trigger(), phase="Failed")
    steps = [f"step-{it}" for it in ("breaks", "dies", "dies", "slow", "split", "start", "waits")]
    assert sorted(argo.pods) == ["finish", "hooks", *steps], argo.log
    why = f"gangflow why F/{run_id} --datastore-root {project.env['METAFLOW_DATASTORE_SYSROOT_S3']}"
    assert texts == [f"Run F/{run_id} failed in 'breaks': &lt;!channel&gt; broke\nSee `{why}`."]
    assert argo.command("status", run_id).stdout == "Failed\n" and project.why()["step"] == "breaks"
    attached = project.tool("attach", run_id, code=1)
    assert "[breaks] about to break" in attached.stdout and attached.result == ["hook", False]
    everything = everything_but_secrets(argo.space, "workflows", "workflowtemplates") + argo.log.encode()
    assert b"t0ken-value" not in everything and b"hook-s3cr3t" not in everything
    project.write("mended", "")
    resumed = project.tool("resume", run_id, "--include", "mended")
    assert resumed.result[:2] == ["gangflow.exception.TimeoutException", 11] and "[slow] Reused" in resumed.stderr
    assert "ended without a word" in resumed.result[2]


def test_lost_pods_are_replaced_and_a_driver_adopts_its_gang(project, argo):
    source = flows.gang(WAITING, size="self.size", then="result([it.pair for it in inputs])")
    first = "self.size = 1 + current.retry_count\n        print('begun')\n        time.sleep(200 * (self.size == 1))\n"
    project.flow(source.replace("def start(self):\n", f"def start(self):\n        {first}"))
    argo.create()
    space = argo.space
    run_id = argo.trigger()
    playing = argo.start(run_id, Pods)
    attached = project.command(TOOL, "attach", run_id)
    attached.wait_for("begun")
    assert "in start" in project.tool("stacks", run_id).stdout
    space.kubectl("delete", "pod", *space.running())
    attached.wait_for("waiting 0", count=2)
    attached.wait_for(r"\[start\] Attempt 1 failed.*pod deleted")
    records, _ = next(catalog.newest_first(store_of(space)))
    assert records.verdicts("start")[0]["cause"]["kind"] == "pod_deleted"  # which the client and the ui read
    space.kubectl("delete", "pod", *(name for name in space.running() if name.startswith("step-train")))
    space.until(lambda: any(name.startswith("step-train") for name in space.running()))
    assert "still driven by the Workflow" in project.run("resume", code=1).stderr
    store_of(space).put("signals/go", b"")
    assert playing.result() == "Succeeded", argo.log
    assert attached.wait().result == [[0, 0], [1, 0]] and not space.all("Job")
    assert argo.pods == ["step-start", "step-start", "step-train", "step-train", "step-join", "step-end", "finish"]
    look = "namespace(None); run = Flow('F').latest_successful_run; result([run.id, run.end_task.metadata_dict])"
    project.flow(look + "; sys.exit()", "look.py")
    found, metadata = project.command(sys.executable, "look.py").wait().result
    assert (found, f"argo-{metadata['argo-workflow-name']}") == (run_id, run_id)
    assert metadata["kubernetes-pod-name"].startswith("step-end")


def test_a_gang_restarts_in_its_pods_and_its_failure_names_the_rank(project, argo):
    body = """
        print("in", attempt, os.environ["METAFLOW_KUBERNETES_POD_ID"], flush=True)
        current._store.put(f"signals/{attempt}-{rank}", b"")
        while rank == 0 or not current._store.exists(f"signals/{attempt}-0"):
            time.sleep(0.1)
        raise TypeError("the loss is None")  # a mistake in the code, which moves no rank
    """
    project.flow(flows.gang(body, "retry(times=1, minutes_between_retries=0)", size=2))
    argo.create()
    run_id = argo.play(argo.trigger(), phase="Failed")
    assert argo.pods == ["step-start", "step-train", "finish"] and not argo.space.all("Job")
    report = project.why()
    assert (report["attempts"], report["cause"]["rank"], report["cause"]["message"]) == (2, 1, "the loss is None")
    said = set(re.findall(r"rank (\d).*\] in (\d) (\S+)", project.tool("attach", run_id, code=1).stdout))
    assert len(said) == 4 and len({(rank, pod) for rank, _, pod in said}) == 2


def test_exit_code_202_is_neither_retried_nor_caught_nor_given_another_pod(project, argo):
    project.flow(flows.single("sys.exit(202)", "retry", "catch"))
    argo.create()
    argo.play(argo.trigger(), phase="Failed")
    assert argo.pods == ["step-start", "finish"]
    assert project.why()["attempts"] == 1

    project.flow(flows.gang("os._exit(202) if rank else time.sleep(60)", "retry", "catch", size=2))
    argo.create()
    argo.play(argo.trigger(), phase="Failed")
    assert argo.pods == ["step-start", "step-train", "finish"]
    assert project.why()["attempts"] == 1


CHANGES_ITS_INPUT = """
    class F(FlowSpec):
        LABEL = "plain"
        KEY = os.environ.get("AWS_SECRET_ACCESS_KEY")

        @step
        def start(self):
            self.trials = [[], []]
            self.next(self.first, foreach="trials")

        @step
        def first(self):
            self.input.append(self.index)
            self.next(self.second)

        @step
        def second(self):
            self.input.append(self.LABEL)
            self.next(self.join)

        @step
        def join(self, inputs):
            result([[task.input for task in inputs], bool(self.KEY)])
            self.next(self.end)

        @step
        def end(self):
            pass
"""


def test_a_changed_element_reaches_later_pods_and_a_constant_with_a_secret_is_not_stored(project, argo):
    project.flow(CHANGES_ITS_INPUT)
    argo.create()
    run_id = argo.play(argo.trigger())
    assert project.tool("logs", run_id).result == [[[0, "plain"], [1, "plain"]], True]
    assert catalog.find(store_of(argo.space), run_id).deferred_constants().keys() == {"LABEL"}


def test_a_workflow_that_times_out_says_so_and_removes_its_gang(project, argo):
    project.flow(flows.gang(WAITING, size=2))
    argo.create("--workflow-timeout", "3600")
    playing = argo.start(argo.trigger())
    argo.space.until(lambda: len(argo.space.running()) == 2)
    argo.controllers[-1].deadline -= 3600
    assert playing.result() == "Failed" and not argo.space.all("Job"), argo.log
    report = project.why()
    assert (report["step"], report["cause"]["kind"]) == ("train", "timeout")
    assert "--workflow-timeout of 3600 s" in report["cause"]["message"]


def test_ending_a_workflow_in_any_way_removes_its_gang(project, argo):
    project.flow(flows.gang(WAITING, size=2))
    argo.create()

    def delete_gang_first(run_id):
        argo.controllers[-1]._must_end = lambda: False  # so the driver gets no signal
        space.remove(argo.workflow(run_id))

    space = argo.space
    ways = {
        "argo terminate": lambda run_id: space.change(argo.workflow(run_id), shutdown="Terminate"),
        "ours": lambda run_id: argo.command("terminate", run_id),
        "kubectl delete": lambda run_id: space.remove(argo.workflow(run_id)),
        "kubectl delete, and the collector takes the gang first": delete_gang_first,
    }  # fmt: skip
    started = {}
    for _ in ways:
        run_id = argo.trigger()
        started[run_id] = argo.start(run_id)
    space.until(lambda: len(space.running()) == 8)
    owners = [job["metadata"]["ownerReferences"][0] for job in space.all("Job")]
    assert {owner["uid"] for owner in owners} == {argo.workflow(run_id)["metadata"]["uid"] for run_id in started}
    for left, end, (run_id, playing) in zip((3, 2, 1, 0), ways.values(), started.items(), strict=True):
        end(run_id)
        assert playing.result() == "Failed"
        space.until(lambda left=left: len(space.all("Job")) == left)  # and so no other run's
    assert [row["state"] for row in json.loads(project.tool("ps", "--all", "--json").stdout)] == ["stopped"] * 4


@pytest.mark.whole_cluster
def test_a_gang_is_a_jobset_where_the_service_account_may_create_one(project, argo):
    install_jobset_api(argo.space, [*OLD_FIELDS, "coordinator"])
    project.flow(flows.gang("pass", size=3))
    argo.create()
    run_id = argo.trigger()
    playing = argo.start(run_id, Pods)
    (jobset,) = argo.space.until(lambda: argo.space.all("JobSet", "jobset.x-k8s.io/v1alpha2"))
    assert jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["completions"] == 3
    assert jobset["metadata"]["ownerReferences"][0]["uid"] == argo.workflow(run_id)["metadata"]["uid"]
    argo.command("terminate", run_id)
    assert playing.result() == "Failed" and not argo.space.read(jobset)


def test_a_flow_starts_when_all_that_it_waits_for_have_succeeded(project, argo):
    def write(name, body, *decorators):
        step = (
            f"class {name}(FlowSpec):\n    @step(start=True, end=True)\n    def only(self):\n        {body}\nF = {name}"
        )
        project.flow("".join(f"@{it}\n" for it in (*decorators, "project(name='shop')")) + step, f"{name}.py")
        argo.create(file=f"{name}.py")

    def followers():
        return [f"argo-{it['metadata']['name']}" for it in argo.all("Workflow") if ".after-" in it["metadata"]["name"]]

    write("A", "self.value = 1")
    write("B", "self.value = 2")
    write("After", "result([run.data.value for run in current.trigger.runs])", "trigger_on_finish(flows=['A', 'B'])")
    argo.play(argo.trigger(file="A.py"))
    assert not followers()
    argo.play(argo.trigger(file="B.py"))
    (follower,) = followers()
    argo.play(argo.trigger(file="B.py"))
    assert followers() == [follower]  # A's run has been used
    assert project.tool("logs", argo.play(follower)).result == [1, 2]


UNEDITED = """
from metaflow import FlowSpec, pypi, step

class F(FlowSpec):
    @pypi(packages={"alpha": "1.0"})
    @step(start=True, end=True)
    def only(self):
        import alpha
        print("has alpha", alpha.version)

if __name__ == "__main__":
    F()
"""


def test_a_flow_of_metaflows_gets_its_packages_with_no_launcher_and_no_index(project, argo, index):
    project.write("flow.py", UNEDITED)
    for printing in (["run", "flow.py", "argo-workflows", "create", "--only-role"], ["driver-role"]):
        argo.space.kubectl("apply", "-f", "-", stdin=project.tool(*printing).stdout)
    project.tool("run", "flow.py", "argo-workflows", "create")
    detached = project.tool("run", "--detach", "flow.py").stdout.strip()
    on_argo = argo.play(project.tool("run", "flow.py", "argo-workflows", "trigger").stdout.strip(), Pods)
    for run in (detached, on_argo):
        assert "has alpha 1.0" in project.tool("attach", run).stdout
