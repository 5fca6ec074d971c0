"""A restarted attempt runs in a standby, and no program can tell.

Each probe observes the same things in every attempt. The first attempt is a plain `python train.py`, so it gives the
right values. It ends by SIGKILL, once its standby exists.
"""

import asyncio
import re
import shutil
import signal
import socket
import sys
import textwrap
from types import SimpleNamespace

import pytest

from gangflow.gang.agent import editables
from gangflow.gang.agent.standby import Standby, Started
from gangflow.gang.agent.usage import MemoryGauge
from gangflow.gang.envs import overlay_site
from gangflow.task.script import can_be_held
from support.project import eventually
from support.standby import AT_ONCE, HELPER

PROBE = """
import atexit, faulthandler, gc, multiprocessing, os, signal, subprocess, sys, tempfile, threading, traceback
import numpy.random
import helper

def child():
    return __name__, sys.argv, os.environ["RANK"]

if __name__ == "__main__":
    varying = ("PORT", "RESTART_COUNT", "ATTEMPT", "RETRY")
    main = {name: repr(value) for name, value in vars(sys.modules["__main__"]).items() if name.startswith("__")}
    seen = {
        "main": {name: text.partition(" at 0x")[0] for name, text in main.items()},
        "arguments": [sys.argv, sys.orig_argv, helper.read("self", "cmdline"), repr(sys.flags)],
        "path": [sys.path, os.getcwd(), tempfile.tempdir],
        "variables": {name: value for name, value in os.environ.items() if not any(it in name for it in varying)},
        "inherited": subprocess.getoutput("echo $RANK $WORLD_SIZE $GANGFLOW_STANDBY"),
        "stack": traceback.format_stack(),
        "signals": [[str(signal.getsignal(it)) for it in range(1, 32)], list(signal.pthread_sigmask(0, []))],
        "handled": [line for line in helper.read("self", "status").splitlines() if line[:6] in ("SigCgt", "SigIgn")],
        "streams": [[it.name, it.encoding, it.line_buffering, it.write_through] for it in (sys.stdout, sys.stderr)],
        "stdin": sys.stdin.read(),
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "state": [threading.active_count(), gc.isenabled(), gc.get_freeze_count(), faulthandler.is_enabled()],
        "ours": [name for name in sys.modules if "gangflow" in name],
        "seeded": numpy.random.RandomState(0).rand(),
    }
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seen["spawned"] = pool.apply(child)
    first = helper.attempt() == 0
    helper.show([helper.held_python() if first else str(os.getpid()), numpy.random.rand(), seen])
    if first:
        helper.die()
    atexit.register(print, "the exit hook ran")
    raise ValueError("the second attempt's own")
"""


def restart(project, *command, code=0, retries=1):
    project.write("helper.py", HELPER)
    return project.launch("--retries", retries, *command, env=AT_ONCE).wait(code)


@pytest.mark.parametrize("command", [["train.py"], ["-m", "package.train"]])
def test_a_script_cannot_tell_that_it_was_held(project, command):
    project.write("train.py", PROBE)
    project.write("package/__init__.py", "")
    project.write("package/train.py", PROBE)
    ran = restart(project, *command, "--rate", "0.1", code=1)
    (held, drawn, fresh), (pid, drawn_again, restarted) = ran.results
    assert pid == held
    assert restarted == fresh
    assert drawn != drawn_again
    assert "the exit hook ran" in ran.text
    assert "ValueError: the second attempt's own" in ran.text
    eventually(lambda: not project.processes())


def test_a_standby_serves_each_restart_and_gets_none_of_the_attempts_signals(project):
    source = """
        import os, signal, sys, time
        import numpy
        import helper

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped", os.getpid())))
        if helper.attempt() == 2:
            helper.show([os.environ["RANK"], str(os.getpid()), None])
            sys.exit()
        helper.show([os.environ["RANK"], str(os.getpid()), helper.held_python()])
        if os.environ["RANK"] == "0":
            open(f"waiting{helper.attempt()}", "w").close()
            time.sleep(600)
        while not os.path.exists(f"waiting{helper.attempt()}"):
            time.sleep(0.02)
        helper.die()
    """
    project.write("train.py", source)
    ran = restart(project, "--nproc-per-node", 2, "train.py", retries=3)
    for rank in "01":
        _, pids, held = zip(*(each for each in ran.results if each[0] == rank), strict=True)
        assert pids[1:] == held[:2]
    assert len(re.findall(r"stopped \d+", ran.text)) == 2
    assert ran.text.count("rank 1, signal") == 2
    eventually(lambda: not project.processes())


@pytest.mark.parametrize(
    "change",
    [
        "open('early.py', 'w').write('import os; os.environ[\"MODE\"] = \"edited\"')",
        "open('numpy.py', 'w').write('import os; os.environ[\"MODE\"] = \"edited\"')",
        "os.kill(int(held), 9); open('mode', 'w').close()",
    ],
)
def test_a_script_starts_afresh_if_its_standby_is_out_of_date_or_gone(project, change):
    project.write("early.py", "")
    source = f"""
        import os, time
        import early
        import numpy
        import helper

        if helper.attempt() == 0:
            held = helper.held_python()
            while "_multiarray_umath" not in helper.read(held, "maps"):
                time.sleep(0.02)
            {change}
            helper.show(held)
            helper.die()
        helper.show([str(os.getpid()), os.environ.get("MODE") == "edited" or os.path.exists("mode")])
    """
    project.write("train.py", source)
    held, (pid, sees_change) = restart(project, "train.py").results
    assert pid != held
    assert sees_change


def test_a_sitecustomize_runs_once_in_each_attempt_and_in_no_standby(project):
    project.write("site/sitecustomize.py", "import sys\nif sys.argv == ['train.py']:\n    print('customized')\n")
    source = """
        import numpy, os, helper
        if helper.attempt() == 0:
            helper.standby(os.getppid())
            helper.die()
    """
    project.write("train.py", source)
    assert restart(project, "--env", f"PYTHONPATH={project.folder}/site", "train.py").text.count("customized") == 2


def test_a_script_with_editable_installs_and_added_pth_files_has_a_standby(project, tmp_path):
    project.write("src/edited.py", "")
    project.write("added/more/listed.py", "")
    added = project.write("added/more.pth", "more\n").parent
    shutil.copy(overlay_site.__file__, added / "sitecustomize.py")
    imports = {"distributions": {}, "folders": ["src"], "modules": {}}
    editables.install(imports, str(project.folder), tmp_path / "site", sys.executable, str(added))
    source = """
        import os, sys
        import numpy
        import edited, helper, listed
        first = helper.attempt() == 0
        helper.show([helper.held_python() if first else str(os.getpid()), sys.path])
        if first:
            helper.die()
    """
    project.write("train.py", source)
    fresh, restarted = restart(project, "--env", f"PYTHONPATH={tmp_path}/site:{added}", "train.py").results
    assert restarted == fresh


def test_a_standby_ends_with_a_run_that_succeeds_and_is_not_taken_for_a_process_left_behind(project):
    project.write("train.py", "import numpy, helper\nhelper.held_python()\nprint('trained')")
    assert re.findall(r"\[train rank 0\] (.*)", restart(project, "train.py").text) == ["trained"]
    eventually(lambda: not project.processes())


def test_an_attempt_in_a_standby_has_its_secret_its_torn_file_dropped_its_stack_and_its_stop(project):
    source = """
        import os, signal, sys, time
        import numpy
        import helper

        os.chdir(os.environ["GANGFLOW_CHECKPOINT_DIR"])
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("told to stop")))
        helper.show([str(os.getpid()), helper.held_python(), os.listdir(), os.environ["KEY"]])
        if helper.attempt() == 2:
            print("resting") or time.sleep(600)
        if helper.attempt() == 1:
            with open("whole.pt", "w") as file:
                file.write("all")
            torn = open("torn.pt", "w")
            print("half", file=torn, flush=True)
        helper.die()
    """
    project.write("train.py", source)
    project.write("helper.py", HELPER)
    run = project.launch("--debug", "--retries", 3, "--secret", "KEY", "train.py", env=AT_ONCE | {"KEY": "k3y-value"})
    run.wait_for("resting")
    assert "time.sleep(600)" in project.tool("stacks", run.run_id).text
    run.signal(signal.SIGINT)
    pids, held, files, keys = zip(*run.wait(None).results, strict=True)
    assert pids[1:] == held[:2]
    assert files[2] == ["whole.pt"]
    assert set(keys) == {"***"} and "k3y-value" not in run.text
    assert "rank 0] told to stop" in run.text
    eventually(lambda: not project.processes())


def test_only_this_python_with_no_option_is_held(tmp_path):
    script = tmp_path / "train.py"
    script.touch()
    (tmp_path / "python").symlink_to(sys.executable)
    assert can_be_held([sys.executable, str(script), "-u"], {})
    assert can_be_held([sys.executable, "-m", "train"], {})
    assert not can_be_held([sys.executable, str(script)], {"PYTHONSAFEPATH": "1"})
    for start in ([sys.executable, "-O"], [sys.executable, "-c"], [str(tmp_path / "python")], ["/bin/sh"]):
        assert not can_be_held([*start, str(script)], {})


def test_a_cgroups_fullness_leaves_out_what_the_kernel_can_drop(tmp_path):
    files = {"current": "900", "max": "1000", "events": "", "stat": "anon 500\nactive_file 100\ninactive_file 300\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    gauge = MemoryGauge()
    gauge._files = [tmp_path / f"memory.{name}" for name in ("current", "max", "events")]
    assert gauge.fullness(1500) == 2


@pytest.mark.parametrize("trouble", ["little room", "a kill", "memory fills"])
def test_a_standby_gives_way_when_memory_is_short(tmp_path, trouble):
    memory = SimpleNamespace(used=600 << 20 if trouble == "little room" else 0, kills=0)
    gauge = SimpleNamespace(kills=lambda: memory.kills, fullness=lambda more: (memory.used + more) / (1 << 30))
    task = {"run": "1", "task": "train", "program": {"environment": AT_ONCE}}
    started = []

    def start():
        memory.used = 800 << 20
        ours, theirs = socket.socketpair()
        theirs.close()
        started.append(ours)
        return Started(SimpleNamespace(pid=None, exit=asyncio.Future), ours)

    async def attempt():
        standby = Standby(str(tmp_path), gauge)
        await standby.take(task, start)
        memory.kills = int(trouble == "a kill")
        (tmp_path / "standby").mkdir()
        (tmp_path / "standby/notes").touch()
        standby.keep(task, neighbours=1)
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=60)

    asyncio.run(attempt())
    assert [sock.fileno() for sock in started] == ([-1] if trouble == "memory fills" else [])


LATE = """
import atexit, logging.config, os, random, sys, tempfile, warnings
import torch
import helper

def tables():
    # The size of each public table of PyTorch's public modules and of their classes.
    def public(owner):
        return [(name, value) for name, value in sorted(vars(owner).items()) if name[0] != "_"]

    modules = {name: it for name, it in sys.modules.items() if name.startswith("torch") and "._" not in name}
    found = {f"{name}.{key}": value for name, module in modules.items() for key, value in public(module)}
    classes = {name: it for name, it in found.items() if issubclass(type(it), type)}
    found |= {f"{name}.{key}": value for name, kind in classes.items() for key, value in public(kind)}
    return {name: len(it) for name, it in found.items() if type(it) in (dict, list, set)}

def registries():
    listed = sorted(logging.root.manager.loggerDict.items())
    loggers = [it for name, it in listed if name.startswith("torch") and isinstance(it, logging.Logger)]
    loggers = [[it.name, it.parent.name, it.getEffectiveLevel(), it.disabled, len(it.handlers)] for it in loggers]
    allowed = sorted(it.__name__ for it in torch.serialization.get_safe_globals())
    return [loggers, allowed, sorted(torch.distributed.Backend._plugins), tables()]

def look():
    names = sorted(name for name in sys.modules if name.partition(".")[0] in ("torch", "sympy", "numpy", "mpmath"))
    packages = {name: sorted(vars(sys.modules[name])) for name in ("torch", "torch.utils", "torch.fx", "numpy")}
    hooks = [os.environ.get("TORCHINDUCTOR_CACHE_DIR"), tempfile.tempdir, hasattr(torch.manual_seed, "__wrapped__")]
    return [names, packages, hooks, [str(each) for each in warnings.filters], registries()]

def observe():
    run = []
    sys.addaudithook(lambda event, given: event == "exec" and run.append(getattr(given[0], "co_filename", "")))
    torch.manual_seed(0)
    random.seed(0)
    seen = [look()]
    logging.config.dictConfig({"version": 1, "loggers": {"torch._dynamo.utils": {"level": "ERROR"}}})
    import mpmath
    seen.append(look())
    import torch.nested._internal.nested_tensor as _
    seen.append(look())
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    seen.append(look())
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    seen.append(torch._dynamo.utils.log.level)
    seen += [model.weight.tolist(), random.random(), torch._dynamo.config.verbose, torch._dynamo.__spec__.origin]
    return any(file.endswith("_dynamo/__init__.py") for file in run), seen
"""


@pytest.mark.cluster
@pytest.mark.framework
def test_a_scripts_late_import_is_made_ahead_and_hidden_and_never_used_in_another_state(project, cluster, torch_image):
    rest = """
        if helper.attempt() >= 2:
            os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        helper.show(observe())
        if helper.attempt() < 2:
            with open(os.environ["GANGFLOW_CHECKPOINT_DIR"] + "/step", "w") as file:
                file.write(str(helper.attempt()))  # or its second failure would give it a new pod
            helper.held_python()
            helper.die()
    """
    project.write("train.py", LATE + textwrap.dedent(rest))
    options = "--with", "kubernetes:memory=2048", "--env", "GANGFLOW_STANDBY_AFTER=0"
    ran = restart(project, *options, "train.py", retries=2)
    (has_imported, fresh), (has_imported_again, restarted), (has_imported_last, changed) = ran.results
    assert [has_imported, has_imported_again, has_imported_last] == [True, False, True]
    assert restarted == fresh
    assert [fresh[-2], changed[-2]] == [False, True]
    assert re.search("Attempt 3 failed: .*other variables or settings", ran.text)  # which takes no retry


@pytest.mark.framework
def test_a_steps_late_import_is_made_ahead_unless_the_step_changes_what_it_reads(project):
    project.write("helper.py", HELPER)
    flow = """
        def probe():
            if current.retry_count == 0:
                helper.standby(os.getpid())
            result(observe())
            if current.retry_count == 0:
                helper.die()

        class F(FlowSpec):
            @retry(times=1)
            @step
            def start(self):
                probe()
                self.next(self.end)

            @retry(times=1)
            @step
            def end(self):
                os.environ["TORCHDYNAMO_VERBOSE"] = "1"
                probe()
    """
    project.flow(LATE + textwrap.dedent(flow))
    ran = project.run("run", env=AT_ONCE)
    have_imported, seen = zip(*ran.results, strict=True)
    assert have_imported == (True, False, True, True)
    assert seen[0] == seen[1]
    assert seen[2] == seen[3]
    assert "other variables or settings" not in ran.text


@pytest.mark.framework
def test_a_stale_import_in_a_fork_restarts_the_whole_attempt(project):
    source = """
        import multiprocessing, os
        import torch
        import helper

        def evaluate():
            os.environ["TORCHDYNAMO_VERBOSE"] = "1"
            import torch._dynamo

        if helper.attempt() == 0:
            import torch._dynamo
            helper.held_python()
            helper.die()
        fork = multiprocessing.get_context("fork").Process(target=evaluate)
        fork.start()
        fork.join()
        helper.show(fork.exitcode)
    """
    project.write("train.py", source)
    ran = restart(project, "train.py")
    assert ran.results == [0]
    assert "Attempt 2 failed: stale import" in ran.text  # though no retry was left
