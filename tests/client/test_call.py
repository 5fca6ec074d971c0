"""`call` from a file and from a REPL, its refusals, and its pickles. test_notebook.py has it in Jupyter."""

import io
import os
import sys
import threading

import pytest

import gangflow
from gangflow.client import call_pickles
from gangflow.client.call_pickles import Payload
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.runner.code.code_package import choose
from gangflow.runner.script.call import CallPlan
from support.stored import stored_with

LOCK = threading.Lock()


def test_a_file_needs_no_guard_and_its_definitions_reach_spawned_workers(project, on):
    project.write("lib/shared.py", "OFFSET = 100")
    project.write("tools/beside.py", "def rank():\n    return int(__import__('os').environ['RANK'])")
    source = """
        import json, multiprocessing, os, sys
        sys.path.append("lib")
        import gangflow, beside, shared

        os.environ["TOKEN"] = "typed-into-the-file"
        print("top of the file")

        def square(number):
            return number * number + shared.OFFSET

        async def work(number):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(square, [number + beside.rank()]), sys.argv[1:]

        pods = {} if sys.argv[1] == "kubernetes" else None
        values = gangflow.call(work, [2], nodes=2, kubernetes=pods, secrets=["TOKEN"], name="squares", tags=["a"])
        print("RESULT", json.dumps(values))
    """
    project.write("tools/launch.py", source)
    done = project.run(on, file="tools/launch.py")
    assert done.result == [[104, []], [109, []]] and done.text.count("top of the file") == 1
    assert project.records("squares").run()["tags"] == ["a"]
    assert not stored_with(project, "typed-into-the-file")


def test_each_way_to_fail_is_reported_in_a_repl(project):
    project.write("eager.py", "import gangflow\ndef work(): pass\ngangflow.call(work)")
    typed = """
import gangflow, json, os, sys, threading, types
from gangflow.client import call_pickles
sys.excepthook = lambda kind, error, _: print("RESULT", json.dumps(f"{kind.__name__}: {error}"))
gangflow.call(lambda: sys.exit(0))
gangflow.call(lambda: threading.Lock())
gangflow.returned("lambda")
absent = sys.modules["absent"] = types.ModuleType("absent")
gangflow.call(lambda: absent)
import eager
gangflow.call(print, nodes=0)
call_pickles.PYTHON = "3.99"
gangflow.call(lambda: 1)
print("RESULT", json.dumps(gangflow.call(os.getenv, ["RANK"], quiet=True)))
"""
    repl = project.command(sys.executable, "-i", stdin=typed).wait()
    left, unpicklable, no_values, absent, eager, nodes, other_python, no_bytecode = repl.results
    assert left.startswith("CallFailed") and "exited with code 0 before the function returned" in left
    assert "The function's value (lock) cannot be pickled" in unpicklable
    assert "has not succeeded" in no_values
    assert "No module named 'absent' (while the function" in absent and "requirements=" in absent
    assert "makes a gangflow.call at its top" in eager
    assert nodes.startswith("GangflowError") and "1 or more" in nodes
    assert f"pickled by Python 3.99, and this rank has Python {call_pickles.PYTHON}" in other_python
    assert no_bytecode == ["0"]


def test_an_abort_costs_the_value_only_while_the_functions_own_work_goes_on(project):
    source = """
        import atexit, os, resource, sys, threading, gangflow

        class Late:
            def __del__(self, abort=os.abort):
                abort()

        def work(when):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if when == "thread":
                threading.Thread(target=lambda: (threading.main_thread().join(), os.abort())).start()
            elif when == "hook":
                atexit.register(os.abort)
            else:
                sys.late = Late()
            if when == "file":
                sys.late.log = open("log", "w")
                sys.late.log.write("still in the buffer")
            return 7

        for when in ("thread", "hook", "file", "teardown"):
            try:
                print("RESULT", gangflow.call(work, [when]))
            except gangflow.exception.CallFailed as error:
                print("RESULT", int("SIGABRT" in str(error)))
    """
    project.write("launch.py", source)
    run = project.run(file="launch.py")
    assert run.results == [1, 1, 1, [7]]
    assert run.text.count("Its value is kept") == 1


@pytest.mark.framework
def test_torch_trains_and_a_gpus_tensors_come_back_on_the_cpu(project):
    source = """
        import json, os, gangflow, torch, torch.distributed as dist

        def train(model):
            dist.init_process_group("gloo")
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            wrapped(torch.tensor([1.0 + dist.get_rank()])).backward()
            dist.destroy_process_group()
            torch.serialization.register_package(0, lambda storage: "cuda:7", lambda *_: None)
            return model.weight.grad

        print("RESULT", json.dumps([it.item() for it in gangflow.call(train, [torch.nn.Linear(1, 1)], nodes=2)]))
    """
    project.write("launch.py", source)
    assert project.run(file="launch.py").result == [1.5, 1.5]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"function": 3}, "call takes a function"),
        ({"args": "abc"}, r"args=\(value,\)"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"args": [1, 2]}, "lambda cannot take those args"),
        ({"node": 2}, "no option 'node'.*Did you mean 'nodes'"),
        ({"args": [LOCK]}, r"args\[0\] \(lock\) cannot be pickled"),
        ({"function": lambda: LOCK}, "The variable 'LOCK' that the function uses"),
        ({"args": ["a%20long%20secret"], "secrets": ["TOKEN"]}, "encoded form of the secret TOKEN"),
    ],
)
def test_a_mistake_is_refused_before_any_run(here, monkeypatch, given, said):
    monkeypatch.setenv("TOKEN", "a long secret")
    monkeypatch.setattr("gangflow.core.redaction.of_task", gangflow.core.redaction.Redactor)
    with pytest.raises(gangflow.GangflowError, match=said):
        gangflow.call(**{"function": lambda number=0: number, **given})
    assert not os.listdir()


def test_an_image_that_names_another_python_is_refused_only_for_bytecode(here):
    def plan(image, python):
        call = {"function": "f", "file": None, "python": python}
        return CallPlan(Script(["f"], kubernetes={"image": image}), Settings.load(), call)

    with pytest.raises(gangflow.GangflowError, match=r"Python 3\.11, and the image python:3\.12-slim has Python 3\.12"):
        plan("python:3.12-slim", "3.11")
    for image, python in [("python:3.11.4", "3.11"), ("python:3.12", None), ("acme/python:1.2", "3.11")]:
        assert plan(image, python).roles[0].pod.image == image


def test_from_a_home_folder_pods_get_only_what_the_function_may_import(here, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    sent = ["code/lib/a.py", "helper.py", "imported/a.py", "package/__init__.py", "package/sub/a.py"]
    for name in [*sent, "code/other/keys.py", "Documents/keys.py", "data/set.csv", "notes.txt", "patients.RDS"]:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        open(name, "w").close()
    call = {"function": "f", "file": None, "python": None, "modules": ["imported"]}
    call |= {"first_paths": ["."], "last_paths": ["code/lib"]}
    package = choose(CallPlan(Script(["f"], kubernetes={}, include="data/set.csv"), Settings.load(), call).request())
    assert sorted(map(package.name, package.code)) == sent and list(package.included) == [
        os.path.abspath("data/set.csv")
    ]


def test_no_variable_is_pickled_and_a_secret_comes_from_the_other_side(monkeypatch):
    monkeypatch.setenv("UNNAMED", "a key of the shell's")
    file = io.BytesIO()
    payload = Payload(print, (os.environ, "Bearer first-value", b"first-value!"), {})
    call_pickles.dump_call(file, payload, {"TOKEN": "first-value\n"})
    assert b"a key of" not in file.getvalue() and b"first-value" not in file.getvalue()
    file.seek(0)
    loaded, _, _ = call_pickles.load_call(file, {"TOKEN": "rotated"})
    assert loaded.args[0] is os.environ and loaded.args[1:] == ("Bearer rotated", b"rotated!")


def test_bytecode_in_a_value_is_refused_by_another_python(monkeypatch):
    file = io.BytesIO()
    call_pickles.dump_value(file, lambda: 1, {}, {})
    monkeypatch.setattr(call_pickles, "PYTHON", "3.99")
    with pytest.raises(gangflow.GangflowError, match=r"Python 3\.99 here cannot run"):
        call_pickles.value_unpickler({}, {})(io.BytesIO(file.getvalue())).load()
