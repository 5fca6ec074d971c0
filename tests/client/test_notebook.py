"""`call` and `NBRunner` in a real Jupyter kernel, with local ranks and with pods."""

import contextlib
import os
from pathlib import Path

import pytest

from support.jupyter import Kernel
from support.project import eventually, our_frames
from support.stored import stored_with

SECRET = "hunter2-of-the-notebook"
DEFINITIONS = """
import dataclasses, os, time
import gangflow
import helper

TOKEN = os.environ["TOKEN"]
SCALE = 1

@dataclasses.dataclass
class Score:
    rank: int
    attempt: int

    def scaled(self):
        return self.rank * SCALE
"""
TRAIN = """
def train(data, lr):
    import pickle
    rank = int(os.environ["RANK"])
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print("training", rank, "with", TOKEN)
    if attempt == 0 and rank == 3:
        raise OSError("not yet")
    score = pickle.loads(pickle.dumps(Score(rank, attempt)))
    return score, helper.double(lr), data[::-1] if rank == 1 else None, f"Bearer {TOKEN}"

data = os.urandom(9_000_000)
options = dict(nodes=2, nproc_per_node=2, retries=1, secrets=["TOKEN"], kubernetes=pods)
values = gangflow.call(train, args=(data,), kwargs={"lr": 0.1}, **options)
"""
FLOW = """
%time pass
from gangflow import FlowSpec, NBRunner, Parameter, step
import helper

class Cells(FlowSpec):
    size = Parameter("size", default=1)

    @step
    def start(self):
        self.doubled = helper.double(self.size)
        self.next(self.end)

    @step
    def end(self):
        assert helper.IS_MENDED, "not mended"

failed = NBRunner(Cells, pylint=False).nbrun(size=21, decospecs=[on])
"""


@pytest.fixture
def kernel(project, on):
    project.write("helper.py", "IS_MENDED = False\ndef double(number):\n    return 2 * number\n")
    project.write("notes.ipynb", f"{{\"source\": \"os.environ['TOKEN'] = '{SECRET}'\"}}")
    project.env |= {"TOKEN": SECRET, "TMPDIR": str(project.home / "tmp")}
    (project.home / "tmp").mkdir()
    with contextlib.closing(Kernel(project)) as kernel:
        kernel.run(f"on = {on!r}; pods = {{}} if on == 'kubernetes' else None")
        yield kernel


def assert_tidy(project):
    assert set(os.listdir(project.folder)) - {"__pycache__", ".gangflow"} == {"helper.py", "notes.ipynb"}


def test_a_function_of_a_cell_returns_fails_and_is_interrupted(project, kernel, on, request):
    kernel.run(DEFINITIONS)
    shown = kernel.run(TRAIN).text
    assert "[train rank 3] training 3 with ***" in shown and "matches nothing" not in shown
    kernel.run("SCALE = 10")  # the notebook's class is as it was, and so sees this
    assert kernel.value("[(type(it) is Score, it.scaled(), it.attempt, lr) for it, lr, *_ in values]") == [
        [True, 10 * rank, 1, 0.2] for rank in range(4)
    ]
    assert kernel.value("[values[1][2] == data[::-1], values[2][3]]") == [True, f"Bearer {SECRET}"]
    assert kernel.value("gangflow.returned('train') == values")
    records = project.records("train")
    assert str(records) in project.tool("ps", "--all").stdout
    assert not stored_with(project, SECRET)

    kernel.run("def divide(rank):\n    return 1 / (rank - 1)")
    source = "def broken():\n    divide(int(os.environ['RANK']))\ngangflow.call(broken, nodes=2, kubernetes=pods)"
    failed = kernel.run(source, "CallFailed")
    assert "First to fail: rank 1 of 2" in failed.message and "Cause: ZeroDivisionError" in failed.message
    assert f"resume='{project.records('broken')}')" in failed.message
    for text in (failed.message, failed.text):
        assert '"<cell In[' in text and "return 1 / (rank - 1)" in text and not our_frames(text)
    assert "Call it again from Python" in project.tool("resume", "broken", code=1).stderr
    assert kernel.value("__import__('sys').last_value.report['cause']['rank']") == 1

    stacks = []

    def interrupt():
        stacks.append(project.tool("stacks", "asleep").stdout)
        kernel.interrupt()

    source = "def asleep():\n    print('snore')\n    time.sleep(600)\ngangflow.call(asleep, nodes=2, kubernetes=pods)"
    stopped = kernel.run(source, "KeyboardInterrupt", on={r"(?s)snore.*snore": interrupt})
    assert "was stopped" in stopped.text and project.records("asleep").end()["state"] == "stopped"
    assert "time.sleep(600)" in stacks[0] and "_gangflow_call" not in stacks[0]
    eventually(lambda: len(project.processes()) == 1)  # the kernel
    if on == "kubernetes":
        eventually(lambda: not request.getfixturevalue("cluster").get("pods"))
    assert_tidy(project)
    assert not list(Path(project.env["TMPDIR"]).glob("gangflow*"))


def test_a_flow_of_a_cell_runs_and_resumes(project, kernel):
    assert "not mended" in kernel.run(FLOW).text
    assert kernel.value("[failed.successful, failed['start'].task.data.doubled]") == [False, 42]
    assert_tidy(project)

    project.write("helper.py", "IS_MENDED = True\n")  # `start` could not run again
    kernel.run("running = await NBRunner(Cells).async_resume(decospecs=[on])\nawait running.wait()")
    assert kernel.value("[running.status, running.run.data.doubled]") == ["successful", 42]
    eventually(lambda: not list(project.folder.glob("Cells*")))

    cell = "class Lacking(FlowSpec):\n    def start(self): return helper, len\nNBRunner(Lacking)"
    assert "uses FlowSpec, helper from other cells" in kernel.run(cell).text
