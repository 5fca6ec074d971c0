"""The debugger and `exec --tty` as a person uses them: on a real pseudo-terminal, locally and in pods."""

# ruff: noqa: F811

import re
import signal
import sys

import pytest

from support import flows
from support.project import TOOL, eventually

from ...cli.terminal.screen import terminal  # noqa: F401
from .pdb_screen import PLACE, PROMPT, ask, leave, typing  # noqa: F401

SECRET = "hunter2-s3cr3t"
WAIT = """
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


def stored(project):
    return b"".join(path.read_bytes() for path in (project.folder / ".gangflow").rglob("*") if path.is_file())


def test_a_step_prompts_under_the_live_view_as_pdb_does(project, typing, on):
    body = """
        self.rows = 4100
        print("before")
        breakpoint()
        print("stepped" + " over")
        self.more = 1
    """
    project.flow(flows.single(body, on, "timeout(seconds=600)", then="result(self.rows)"))
    screen = typing(sys.executable, "flow.py", "run")
    ask(screen, "p self.rows + 23", "4123")
    ask(screen, "\x1b[A" + "\x7f" * 2 + "24", "4124")  # readline's history
    ask(screen, "p self.ro\t", "4100")  # and its completion
    ask(screen, "w", rf"\(Pdb\) w\n{PLACE}-> print.*")
    screen.type("half a line\x03")
    screen.wait_for(rf"KeyboardInterrupt-*\n{PROMPT}")
    screen.type("print('sleep' + 'ing'); time.sleep(600)\r")
    screen.wait_for("^sleeping")
    screen.type("\x03")
    screen.wait_for(rf"^sleeping\n.*KeyboardInterrupt\n{PROMPT}")
    ask(screen, "!self.rows = 7; 'done'", "'done'")
    ask(screen, "n", rf"^stepped over\n{PLACE}-> self.more = 1")
    ask(screen, "n", r"-> self.next\(self.end\)")
    ask(screen, "s", rf"--Return--\n{PLACE}-> self.next.*")  # past gangflow's own frames
    leave(screen, "n\r")
    text = screen.wait()
    assert re.search(r"\] before\n\[start\] Debugger: c goes on, q ends the run.\n> ", text)
    assert text.count("stepped over") == 1 and "RESULT 7" in text and screen.is_restored
    logs = project.tool("logs", "F").text
    assert "stepped over" in logs and "Pdb" not in logs and "--Return--" not in logs


def test_the_ranks_of_a_script_take_turns_and_quitting_ends_the_run(project, typing, on):
    project.script(
        WAIT
        + """
rank = int(os.environ["RANK"])
if rank == 2:
    wait_for("chatter")
    print("from the third rank")
    open("chattered", "w").close()
    time.sleep(600)
if rank == 1:
    wait_for("first")
    import builtins, pdb
    builtins.print = lambda *_, **__: None
    pdb.set_trace()
    open("second", "w").close()
    time.sleep(600)
breakpoint()
wait_for("second")
os.write(1, b"past " + b"the end\\n")
"""
    )
    options = ["--with", on, "--nproc-per-node", 3, "--retries", 2, "--secret", "TOKEN"]
    screen = typing(TOOL, "run", *options, "train.py", env={"TOKEN": SECRET})
    ask(screen, "p os.environ['TOKEN'], rank", rf"\('{SECRET}', 0\)")
    text = ask(screen, "!open('chatter', 'w').close(); wait_for('chattered'); open('first', 'w').write('123')", "^3")
    assert "from the third rank" not in text
    screen.type("n\r")  # which cannot end until rank 1 has gone on
    screen.wait_for(r"rank 0\] It is still running", r"rank 2\] from the third rank", r"rank 1\] Debugger")
    ask(screen, "p rank", "^1")
    leave(screen)
    screen.wait_for(rf"rank 0\] Debugger.*\n{PLACE}-> os.write.*\n{PROMPT}")
    leave(screen, "\x04")
    text = screen.wait(1)
    assert "First to fail: rank 0" in text and "Cause: debugger: it was quit at train.py:" in text
    assert "past the end" not in text and "Traceback" not in text and "Restarting" not in text
    assert screen.is_restored and SECRET.encode() not in stored(project)


def test_with_no_terminal_another_attaches_and_a_stop_outlasts_it(project, typing, on):
    project.script("rank = int(os.environ['RANK'])\nif rank: breakpoint()\nresult(rank)")
    run = project.launch("--with", on, "--nodes", 2, "--env", "ADDED=yes", "train.py")
    (name,) = run.wait_for(r"Rank 1 waits in the debugger at train.py:\d+, .* within 10 min: gangflow debug (\S+)")
    assert "needs a terminal" in project.tool("debug", name, code=1).stderr
    assert "no rank 2" in project.tool("debug", name, "--rank", 2, code=1).stderr
    eventually(project.records("train").present_alerts)
    listed = project.tool("ps").stdout
    assert re.search(rf"\[train\] Debugger, .*: rank 1 waits at train.py:\d+.* Attach with: .* debug {name}", listed)

    first = typing(TOOL, "debug", name)
    ask(first, "!rank = 41; rank", "^41")
    second = typing(TOOL, "debug", name, "--rank", 1)
    first.wait_for("Another terminal has taken it over")
    first.type("\x03")
    first.wait(130)
    ask(second, "p rank + 1", "^42")
    second.signal(signal.SIGTERM)
    second.wait(128 + signal.SIGTERM)
    assert first.is_restored and second.is_restored

    shell = typing(TOOL, "exec", "-it", name, "--rank", 1, "--", "bash", "--norc")
    shell.wait_for(r"[#$]\Z")
    shell.type('echo "$RANK $ADDED $TERM $(stty size) $(ls train.py) $(yes | head -1)"\r')
    assert "Broken pipe" not in shell.wait_for(r"^1 yes xterm-256color 24 80 train.py y\n.*[#$]\Z")
    shell.resize(20, 70)
    shell.type("""until [ "$(stty size)" = "20 70" ]; do sleep 0.05; done; sh -c 'echo re""sized; exec cat'\r""")
    shell.wait_for("^resized")
    shell.type("\x03")
    shell.wait_for(r"\^C\n.*[#$]\Z")
    shell.type("exit $(($? + 1))\r")
    shell.wait(131)
    cut_off = typing(
        TOOL, "exec", "-it", name, "--rank", 1, "--", "sh", "-c", r"printf '\033[?25lfull screen'; exec cat"
    )
    cut_off.wait_for("full screen")
    cut_off.signal(signal.SIGTERM)
    cut_off.wait(128 + signal.SIGTERM)
    assert shell.is_restored and cut_off.is_restored and cut_off.raw.endswith(b"\x1b[?25h")

    third = typing(TOOL, "debug", name)
    leave(third)
    assert sorted(run.wait().results) == [0, 41]
    third.wait()


def test_pdb_opens_on_the_culprit_of_a_gang_and_not_on_its_bystander(project, typing):
    body = """
        if rank == 0:
            raise ConnectionResetError("Connection reset by peer")
        batch = [1, 2]
        batch[rank + 1]
    """
    project.flow(flows.gang(body, "retry(times=3)", size=2))
    screen = typing(sys.executable, "flow.py", "run", "--pdb")
    ask(screen, "p batch, attempt", r"\(\[1, 2\], 0\)")
    leave(screen)
    screen.wait_for("Attempt 1 failed: rank 1, IndexError", PROMPT)
    ask(screen, "p batch, attempt", r"\(\[1, 2\], 1\)")
    leave(screen, "q\r")
    text = screen.wait(1)
    assert len(re.findall(r"rank 1\] Debugger: c lets it fail.*\nTraceback", text)) == text.count("Debugger") == 2
    assert "after 2 attempts" in text and project.why()["cause"]["type"] == "builtins.IndexError"


def test_a_prompt_outlasts_another_ranks_failure_but_not_its_own(project, typing):
    source = """
if os.environ["RANK"] == "0":
    sys.excepthook = lambda *_: None
    import multiprocessing
    worker = multiprocessing.get_context("fork").Process(target=lambda: breakpoint())
    worker.start()
    worker.join()
    raise ValueError("in the parent")
wait_for("fail")
sys.exit(3)
"""
    project.script(WAIT + source)
    screen = typing(TOOL, "run", "--nodes", 2, "--pdb", "train.py")
    ask(screen, "p multiprocessing.parent_process() is not None", "True")
    leave(screen)
    screen.wait_for("ValueError: in the parent", PROMPT)
    project.write("fail", "")
    screen.wait_for("The gang has lost rank 1")
    screen.type("p 6 * 7\r")
    screen.wait_for(rf"^42\n{PROMPT}")
    screen.type("os.kill(os.getpid(), signal.SIGKILL)\r")
    text = screen.wait(3)
    assert "[train rank 0] Its process has ended." in text and screen.is_restored


def test_a_stop_at_the_prompt_reaches_the_programs_handler_with_its_own_streams(project, typing):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: print("told to stop"))
        breakpoint()
        print("has saved")
    """
    project.script(source)
    screen = typing(TOOL, "run", "--quiet", "train.py")
    leave(screen, "\x1d")
    screen.wait_for("It goes on waiting. Come back with: gangflow debug train/")
    other = typing(TOOL, "debug", "train")
    other.wait_for(PROMPT)
    screen.type("\x03")
    screen.wait(130)
    assert "It is being stopped." in other.wait() and other.is_restored
    assert re.findall(r"\] (.*)", project.tool("logs", "train").stdout) == ["told to stop", "has saved"]


def test_a_breakpoint_that_nobody_attaches_to_fails_the_run_unless_it_is_turned_off(project, on):
    project.script("breakpoint()\nresult('passed')")
    command = ["run", "--with", on, "--retries", 1, "--quiet"]
    run = project.tool(*command, "train.py", env={"GANGFLOW_DEBUGGER_WAIT": "1"}, code=1)
    assert run.text.count("Attach within 1 s: gangflow debug train/") == 1 and not run.results
    assert "for 1 s, and no terminal was attached" in run.text
    assert project.tool(*command, "train.py", env={"PYTHONBREAKPOINT": "0"}).result == "passed"


def test_an_exception_that_nobody_attaches_to_takes_its_course_and_shows_no_secret(project):
    project.script("raise ValueError('x' * 180 + os.environ['TOKEN'])")
    env = {"GANGFLOW_DEBUGGER_WAIT": "0.1", "TOKEN": SECRET}
    run = project.tool("run", "--pdb", "--secret", "TOKEN", "train.py", env=env, code=1)
    assert re.search(r"in <module>, after ValueError: x+\*\*\*\. Attach", run.text) and SECRET[:7] not in run.text
    assert project.why()["cause"]["type"] == "builtins.ValueError"


def test_a_launcher_that_was_sent_to_the_background_says_how_to_attach(project, typing):
    project.script(WAIT + "breakpoint()\nwait_for('again')\nbreakpoint()\nprint('passed')")
    screen = typing("bash", "--norc", env={"GANGFLOW_DEBUGGER_WAIT": "5", "PS1": "$ "})
    screen.type(f"{TOOL} run train.py\r")
    leave(screen)
    screen.wait_for("running on")
    screen.type("\x1a")
    screen.wait_for("Stopped")
    screen.type("bg; touch again; wait %1; exit\r")
    assert "waits in the debugger" in screen.wait(1)


def test_another_debugger_and_a_pdb_of_the_projects_own_are_left_alone(project):
    own = """
        import io, pdb, sys
        def stop():
            pdb.Pdb(stdin=io.StringIO("p 6 * 7\\nc\\n"), stdout=sys.stdout).set_trace(sys._getframe(1))
    """
    project.write("own.py", own)
    project.write("proteins/pdb.py", "class Pdb:\n    atoms = 3")
    project.script(
        "breakpoint()\nsubprocess.run([sys.executable, '-c', 'import pdb; print(pdb.Pdb.atoms)'], cwd='proteins')"
    )
    run = project.tool("run", "--quiet", "--env", "PYTHONBREAKPOINT=own.stop", "train.py")
    assert run.stdout.endswith("(Pdb) 42\n(Pdb) 3\n"), run.text


def test_a_worker_that_a_step_spawns_and_a_thread_prompt_too(project, typing):
    top = """
        import multiprocessing, threading

        def work(name):
            breakpoint()
            print("done in", name)
    """
    body = """
        for kind in (multiprocessing.get_context("spawn").Process, threading.Thread):
            worker = kind(target=work, args=[kind.__name__])
            worker.start()
            worker.join()
    """
    project.flow(flows.single(body, top=top))
    screen = typing(sys.executable, "flow.py", "run")
    ask(screen, "p name", "'SpawnProcess'")
    leave(screen)
    screen.wait_for("done in SpawnProcess", PROMPT)
    ask(screen, "p name", "'Thread'")
    leave(screen)
    assert "done in Thread" in screen.wait()


def test_a_rank_in_a_pod_keeps_its_prompt_when_the_launchers_terminal_closes(project, typing, own_cluster):
    project.script("step = 1\nbreakpoint()\nprint('stepped')\nresult(step)")
    command = [TOOL, "run", "--with", "kubernetes"]
    screen = typing(*command, "train.py")
    ask(screen, "!step = 5; step", "^5")
    ask(screen, "n", r"-> result\(step\)")
    eventually(lambda: "stepped\n" in own_cluster.kubectl("logs", own_cluster.pod(0)))
    screen.signal(signal.SIGHUP)
    screen.wait(128 + signal.SIGHUP)
    assert screen.is_restored
    resumed = typing(*command, "--resume", "train", "train.py")
    ask(resumed, "p step + 1", "^6")
    leave(resumed)
    assert "RESULT 5" in resumed.wait()


@pytest.mark.framework
def test_pytorchs_own_breakpoint_and_a_culprit_that_closes_its_group_first(project, typing):
    source = """
        import torch
        import torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            dist.breakpoint(rank=1)
            if dist.get_rank() == 1:
                raise KeyError("label")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
    """
    project.script(source)
    screen = typing(TOOL, "run", "--nproc-per-node", 2, "--pdb", "train.py")
    ask(screen, "p get_rank()", "^1")
    leave(screen)
    screen.wait_for(r"rank 1\] Debugger: c lets it fail", "^KeyError: 'label'", PROMPT)
    leave(screen)
    text = screen.wait(1)
    assert text.count("Debugger:") == 2 and "First to fail: rank 1" in text and "Cause: KeyError" in text
