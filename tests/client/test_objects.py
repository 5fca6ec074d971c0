"""The expected values are what Metaflow 2.19.41 gives for such flows, but for the ids of tasks."""

import pickle
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from gangflow import DataArtifact, Flow, GangflowError, Metaflow, Run, Step, Task
from gangflow.exception import MetaflowException, MetaflowInvalidPathspec, MetaflowNotFound
from support.flows import gang, single

SHAPES = """
class F(FlowSpec):
    alpha = Parameter("alpha", default=0.5)
    LIMIT = 3

    @step
    def start(self):
        print("to out")
        print("to err", file=sys.stderr)
        self.sizes, self._hidden, self.big = [1, 2], 7, b"x" * 5000
        self.next(self.fan, self.loop)

    @step
    def fan(self):
        self.next(self.size, foreach="sizes")

    @step
    def size(self):
        self.next(self.train, num_parallel=self.input)

    @parallel
    @step
    def train(self):
        self.rank = current.parallel.node_index
        print("rank", self.rank)
        self.next(self.ranks)

    @step
    def ranks(self, inputs):
        self.next(self.sized)

    @step
    def sized(self, inputs):
        self.next(self.meet)

    @step
    def loop(self):
        self.turns = getattr(self, "turns", 0) + 1
        self.way = "again" if self.turns < 2 else "on"
        self.next({"again": self.loop, "on": self.after}, condition="way")

    @step
    def after(self):
        self.next(self.meet)

    @step
    def meet(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        self.answer = 42
"""


def ids(objects):
    return sorted(each.id for each in objects)


def test_a_run_gives_its_steps_tasks_and_artifacts(here):
    here.flow(SHAPES)
    run_id = here.run("run", "--tag", "first").run_id
    run = Flow("F").latest_run
    assert run == Run(f"F/{run_id}") == Flow("F")[run_id] == Flow("F").latest_successful_run
    assert Metaflow().flows == [Flow("F")] == [Metaflow()["F"]] == [run.parent]
    assert (run.successful, run.finished, run.trigger, run.origin_pathspec) == (True, True, None, None)
    assert run.code.script_name == "flow.py"
    assert (run.data.answer, run.data.alpha, run.data.LIMIT, run.data.name) == (42, 0.5, 3, "F")
    assert run["_parameters"].task.data.alpha == 0.5
    assert run.parent.created_at == run.created_at < run.finished_at == run.end_task.finished_at < datetime.now()

    steps = list(run)
    assert (len(steps), steps[0].id, steps[-1].id) == (10, "end", "start")
    assert [step.created_at for step in steps] == sorted((step.created_at for step in steps), reverse=True)
    assert (list(run.steps("first")), list(run.steps("first", "other"))) == (steps, [])
    assert [task.id for task in run["loop"]] == ["loop-r1", "loop"]
    assert run["loop"].finished_at == run["loop"].task.finished_at
    assert (ids(run["meet"].parent_steps), ids(run["start"].child_steps)) == (["after", "sized"], ["fan", "loop"])

    start = run["start"].task
    assert ids(start) == ids(start.artifacts) == ["LIMIT", "alpha", "big", "name", "sizes"]
    assert (start["_hidden"].data, "sizes" in start.data, "answer" in start) == (7, True, False)
    big = DataArtifact(f"{start.pathspec}/big")
    assert (big.data, big.finished_at, big.parent) == (b"x" * 5000, start.finished_at, start)
    assert 5000 < big.size < 5100
    assert big.sha == run["fan"].task.artifacts.big.sha != start["sizes"].sha
    assert (big.path_components, big.user_tags) == (["F", run_id, "start", "start", "big"], {"first"})
    assert big.system_tags >= {"user:tester", "runtime:dev"}
    assert (start.stdout, start.stderr, start.exception, start.index) == ("to out\n", "to err\n", None, None)
    ((time, line),) = start.loglines("stdout")
    assert line == "to out"
    assert timedelta() < datetime.now(timezone.utc) - time.replace(tzinfo=timezone.utc) < timedelta(minutes=10)

    assert repr([run.parent, run, start]) == f"[Flow('F'), Run('F/{run_id}'), Task('F/{run_id}/start/start')]"
    assert repr(run.data) == "<MetaflowData: name, answer, LIMIT, alpha>"
    assert pickle.loads(pickle.dumps(big)).data == big.data


def test_tasks_know_their_places_through_gangs_foreaches_and_switches(here):
    here.flow(SHAPES)
    run = Run(f"F/{here.run('run').run_id}")
    ranks = {task.id: (task.index, task.data.rank, task.stdout) for task in run["train"].tasks()}
    first, second = (0, 0, "rank 0\n"), (1, 1, "rank 1\n")
    assert ranks == {"train-0": first, "train-1": first, "train-1-worker-0": second}
    assert (ids(run["train"].control_tasks()), run["size"].control_task) == (["train-0", "train-1"], None)
    assert run["train"].control_task.metadata_dict["internal_task_type"] == "control_task"
    worker = run["train"]["train-1-worker-0"].metadata_dict
    wanted = {"parallel-node-index": "1", "parallel-world-size": "2", "foreach-execution-path": "size:1,train:1"}
    wanted |= {"attempt": "0", "attempt_ok": "True", "attempt-done": "0", "origin-run-id": "None", "ds-type": "local"}
    assert worker.items() >= (wanted | {"ds-root": str(here.folder / ".gangflow")}).items()
    assert not worker.keys() & {"internal_task_type", "code-package", "kubernetes-pod-name"}
    assert (run["ranks"]["ranks-1"].index, run["sized"].task.index) == (1, None)

    tasks = [task for step in run for task in step]
    parents = {task.id: ids(task.parent_tasks) for task in tasks}
    assert parents == {
        "start": [], "fan": ["start"], "size-0": ["fan"], "size-1": ["fan"],
        "train-0": ["size-0"], "train-1": ["size-1"], "train-1-worker-0": ["size-1"],
        "ranks-0": ["train-0"], "ranks-1": ["train-1", "train-1-worker-0"], "sized": ["ranks-0", "ranks-1"],
        "loop": ["start"], "loop-r1": ["loop"], "after": ["loop-r1"], "meet": ["after", "sized"], "end": ["meet"],
    }  # fmt: skip
    for task in tasks:
        assert ids(task.child_tasks) == sorted(child for child, its in parents.items() if task.id in its)


def test_ranks_that_share_a_node_are_tasks_with_their_own_output(here):
    here.flow(
        gang("self.x = rank; print(os.environ['RANK'])", size=2).replace("@parallel", "@parallel(nproc_per_node=2)")
    )
    train = Run(f"F/{here.run('run').run_id}")["train"]
    found = sorted((task.stdout, task.index, "x" in task) for task in train)
    assert found == [("0\n", 0, True), ("1\n", 0, False), ("2\n", 1, True), ("3\n", 1, False)]


def test_each_attempt_can_be_read_and_the_latest_is_the_default(here):
    here.flow(single("print('try', attempt); self.x = attempt; assert attempt, 'not yet'", "retry(times=1)"))
    pathspec = f"F/{here.run('run').run_id}/start/start"
    last, first = Task(pathspec), Task(pathspec, attempt=0)
    assert (last.current_attempt, last.successful, last.stdout, last.data.x) == (1, True, "try 1\n", 1)
    assert (first.current_attempt, first.finished, first.stdout, first.data.x) == (0, False, "try 0\n", 0)
    assert (first.exception.type, first.exception.exception) == ("builtins.AssertionError", "not yet")
    assert repr(first) == f"Task('{pathspec}', attempt=0)"
    outcomes = [(row.value, row.tags) for row in last.metadata if row.name == "attempt_ok"]
    assert outcomes == [("False", ("attempt_id:0",)), ("True", ("attempt_id:1",))]
    assert DataArtifact(f"{pathspec}/x", attempt=1).data == 1
    with pytest.raises(MetaflowNotFound, match="no attempt 2"):
        Task(pathspec, attempt=2)
    assert DataArtifact(f"{pathspec}/x", attempt=0).data == 0
    assert not list(first.child_tasks)


def test_a_failed_task_keeps_its_artifacts_for_the_client_alone(here):
    end = """
        assert not hasattr(self, "late")
        self.late, self.replaced = "set", threading.Lock()
        assert os.path.exists("mended.py"), "its own error"
        del self.replaced
    """
    here.flow(single("self.given = self.replaced = 1", then=end, top="import threading"))
    failed = here.run("run", code=1)
    assert "Not kept from the failed step: replaced" in failed.stderr
    run = Run(f"F/{failed.run_id}")
    task = run.end_task
    assert (task.data.late, task.data.given, "replaced" in task) == ("set", 1, False)
    assert (task.exception.exception, task.finished, run.successful, run.data) == ("its own error", False, False, None)
    here.write("mended.py", "")
    assert Run(f"F/{here.run('resume').run_id}").end_task.origin_pathspec is None


def test_an_artifact_whose_pickling_hangs_does_not_keep_a_gang_from_restarting(here):
    top = """
        class Stuck:
            def __reduce__(self):
                time.sleep(1000)
    """
    body = """
        if rank == 1 and not attempt:
            self.stuck, self.clue = Stuck(), "kept"
            raise ValueError("its own error")
    """
    here.flow(gang(body, "retry(times=1)", size=2, top=top, then="assert not hasattr(inputs[1], 'clue')"))
    first = Task(f"F/{here.run('run').run_id}/train/train-worker-0", attempt=0)
    assert (first.data.clue, first.exception.exception) == ("kept", "its own error")
    assert "stuck (unpicklable, or not stored in 1 s)" in first.stderr


def test_a_caught_task_has_finished_without_success_and_keeps_its_output(here):
    here.flow(single("print('before'); self.x = 1; {}['k']", "catch(var='problem')"))
    run = Run(f"F/{here.run('run').run_id}")
    task = run["start"].task
    assert (task.finished, task.successful, task.current_attempt, task.stdout) == (True, False, 0, "before\n")
    assert (task.data.x, task.data.problem.type, run.successful) == (1, "builtins.KeyError", True)


def test_a_failed_run_has_no_data_and_its_resumption_names_it(here):
    here.flow(single("print('once'); self.x = 1", then="assert current.origin_run_id"))
    failed = Run(f"F/{here.run('run', code=1).run_id}")
    assert (failed.finished, failed.successful, failed.data) == (False, False, None)
    assert Flow("F").latest_successful_run is None
    here.run("resume")
    resumed = Flow("F").latest_run
    assert list(Flow("F")) == [resumed, failed]
    reused = resumed["start"].task
    assert (resumed.origin_pathspec, reused.origin_pathspec) == (failed.pathspec, failed["start"].task.pathspec)
    assert (resumed.end_task.origin_pathspec, resumed.data.x, reused.stdout) == (None, 1, "once\n")
    assert reused.metadata_dict["origin-run-id"] == failed.id


def test_objects_follow_a_run_that_is_running(here):
    here.flow(single("print('waiting')\nwhile not os.path.exists('go'): time.sleep(0.02)\nself.x = 1"))
    command = here.start("run")
    command.wait_for("waiting")
    run = Flow("F").latest_run
    task = run["start"].task
    assert (task.finished, task.finished_at, run["start"].finished_at, run.end_task) == (False, None, None, None)
    here.write("go", "")
    command.wait()
    assert (task.data.x, run.successful) == (1, True)


def test_an_artifact_of_the_flows_own_class_loads_once_its_file_is_imported(project, notebook):
    top = "class Point:\n    class Unit:\n        pass"
    project.flow(single("self.p = [Point(), Point.Unit(), b'x' * 100000]", top=top), "shapes.py")
    project.run("run", file="shapes.py")
    shown = notebook("""
        from gangflow import Flow, GangflowError
        data = Flow("F").latest_run.data
        try:
            data.p
        except GangflowError as error:
            print(error)
        import shapes
        print(type(data.p[0]) is shapes.Point, type(data.p[1]) is shapes.Point.Unit, len(data.p[2]))
    """).stdout
    assert "needs Point, which the file of F defines. Import that file first" in shown
    assert shown.endswith("True True 100000\n")


def test_an_artifact_whose_module_is_missing_says_what_to_do(here):
    here.write("sibling_of_the_flow.py", "class Model: pass")
    here.flow(single("import sibling_of_the_flow as it; self.model = it.Model()"))
    run = Run(f"F/{here.run('run').run_id}")
    with pytest.raises(GangflowError, match=r"No module named 'sibling_of_the_flow'.*flow's folder on sys\.path"):
        _ = run.data.model


@pytest.fixture
def format1(here):
    shutil.copytree(Path(__file__).parents[1] / "store/format1/store", here.folder / ".gangflow")
    return "Stored/1798202368112853"


def test_a_run_of_format_1_opens(format1):
    run = Flow("Stored").latest_run
    worker = run["train"]["train-1-worker-0"]
    assert (run.pathspec, worker.data.scale, worker.data.total) == (format1, 3, 750000)
    assert (len(worker.data.numbers), worker.stdout) == (1000, "1 of 2 has 750000\n")
    assert run.end_task.exception.exception == "not mended yet"
    run.add_tag("old")
    assert list(Flow("Stored").runs("old")) == [run]


@pytest.mark.parametrize(
    ("kind", "pathspec", "error", "says"),
    [
        (Flow, "Storde", MetaflowNotFound, "Did you mean 'Stored'"),
        (Flow, "..", MetaflowNotFound, "no such flow"),
        (Flow, None, MetaflowInvalidPathspec, r"Flow\('FlowName'\)"),
        (Run, "Stored", MetaflowInvalidPathspec, "FlowName/RunID"),
        (Run, "Stored/", MetaflowInvalidPathspec, "FlowName/RunID"),
        (Run, "Stored/1", MetaflowNotFound, "has no run 1"),
        (Run, "Stored/a b", MetaflowNotFound, "has no run a b"),
        (Step, "{}/trian", MetaflowNotFound, "has only end, risky"),
        (Task, "{}/train/start", MetaflowNotFound, "train-1-worker-0"),
        (Task, "{}/train/train-0-worker-0", MetaflowNotFound, "does not exist"),
        (DataArtifact, "{}/start/start/nothing", MetaflowNotFound, "numbers"),
    ],
)
def test_a_wrong_pathspec_is_explained(format1, kind, pathspec, error, says):
    with pytest.raises(error, match=says) as raised:
        kind(pathspec and pathspec.format(format1))
    assert isinstance(raised.value, MetaflowException)


def test_a_missing_child_is_a_key_error(format1):
    for parent in (Flow("Stored"), Run(format1), Step(f"{format1}/start"), Task(f"{format1}/start/start")):
        with pytest.raises(KeyError):
            parent["../nothing"]
    with pytest.raises(AttributeError, match="Did you mean 'numbers'"):
        _ = parent.data.nubmers
