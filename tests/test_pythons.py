"""gangflow, as `make pythons` installs it, on the oldest and the newest Python that it supports."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import flows
from support.standby import AT_ONCE, HELPER

from .cli.terminal.screen import terminal  # noqa: F401
from .gang.debugger.pdb_screen import PROMPT, ask, leave, typing  # noqa: F401

VERSION = "'%d.%d' % sys.version_info[:2]"


@pytest.fixture(params=["3.10", "3.14"])
def version(request):
    return request.param


@pytest.fixture
def folder(project, version):
    """Holds `bare`, a Python with no packages, and `venv`, an environment of that Python with gangflow."""
    folder = Path(sys.prefix, f"python{version}").resolve()
    if not (folder / "venv/bin/gangflow").exists():
        pytest.skip(f"`make pythons` installs gangflow for Python {version}")
    project.env.pop("PYTHONPATH", None)
    project.env["PATH"] = os.pathsep.join([str(folder / "venv/bin"), project.env["PATH"]])
    return folder


def test_a_gang_that_restarts_a_script_and_a_call_run(project, version, folder, on, request):
    in_pods = []
    if on == "kubernetes":
        in_pods = ["--with", "kubernetes"]
        request.getfixturevalue("own_cluster").add_claim("python", folder / "bare")
        # That is where the official images have their Python.
        claims = {"python": {"path": "/usr/local", "read_only": True}}
        project.env["GANGFLOW_KUBERNETES_PERSISTENT_VOLUME_CLAIMS"] = json.dumps(claims)

    body = f"assert attempt or rank == 0\nself.seen = [rank, attempt, {VERSION}]"
    project.flow(
        flows.gang(
            body, on, "retry(times=1, minutes_between_retries=0)", size=2, then="result([it.seen for it in inputs])"
        )
    )
    flow = project.command("python", "flow.py", "run").wait()
    assert flow.result == [[0, 1, version], [1, 1, version]]

    project.script(f"result([os.environ['RANK'], {VERSION}])")
    script = project.command("gangflow", "run", "--nodes", 2, *in_pods, "train.py").wait()
    assert sorted(script.results) == [["0", version], ["1", version]]
    assert "succeeded" in project.command("gangflow", "why").wait().stdout

    source = f"""
        import gangflow, inspect, json, os, sys
        def where():
            return [os.environ["RANK"], {VERSION}, inspect.getsource(where)]
        try:
            values = gangflow.call(where, kubernetes={{}} if sys.argv[1:] else None)
        except gangflow.CallFailed as failure:
            values = failure.report["cause"]["message"]
        print("RESULT", json.dumps(values))
    """
    project.write("launch.py", source)
    call = project.command("python", "launch.py", *in_pods).wait()
    ((rank, python, lines),) = call.result
    assert (rank, python) == ("0", version) and lines.startswith("def where")
    assert "Warning" not in flow.text + script.text + call.text
    if in_pods:
        assert f"this rank has Python {version}" in project.run(*in_pods, file="launch.py").result


def test_a_script_restarts_in_its_standby(project, folder):
    project.write("helper.py", HELPER)
    source = """
        import os, yaml, helper
        if helper.attempt() == 0:
            helper.show(helper.held_python())
            helper.die()
        helper.show(str(os.getpid()))
    """
    project.write("train.py", source)
    held, restarted = project.command("gangflow", "run", "--retries", 1, "train.py", env=AT_ONCE).wait().results
    assert restarted == held


def test_the_debugger_steps_continues_quits_and_opens_on_an_exception(project, version, folder, typing):  # noqa: F811
    body = """
        rows = 41
        breakpoint()
        rows += 1
        print("stepped" + " over")
        rows / 0
    """
    project.flow(flows.single(body, "retry(times=3)"))
    screen = typing("python", "flow.py", "run", "--pdb")
    ask(
        screen,
        "until " + str(project.folder.joinpath("flow.py").read_text().splitlines().index("        rows / 0") + 1),
        "-> rows / 0",
    )
    ask(screen, "p rows", "^42")
    leave(screen)
    screen.wait_for("^stepped over", "c lets it fail", PROMPT)
    ask(screen, "w", r"\(Pdb\) w\n> (?s:.*)-> rows / 0")
    leave(screen)
    screen.wait_for("Attempt 1 failed", PROMPT)
    screen.type("q\r")
    if version == "3.14":
        screen.wait_for(r"Quit anyway\? \[y/n\]\Z")
        screen.type("y\r")
    text = screen.wait(1)
    assert "after 2 attempts" in text and "Cause: debugger: it was quit" in text and screen.is_restored
