"""Each cause that a step's own code can bring about, provoked on both back ends."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from support import flows
from support.project import eventually


def fail_rank_2(project, on, line, *decorators):
    project.flow(flows.gang(f"if rank == 2:\n    {line}\ntime.sleep(600)", on, *decorators))
    run, report = project.run("run", code=1), project.why()
    assert (report["step"], report["cause"]["rank"]) == ("train", 2)
    return run, report["cause"]


def test_a_scripts_error_is_recognised_though_it_ends_as_a_secret_begins(project):
    project.script("raise ValueError('no such model')")
    project.launch("--secret", "TOKEN", "train.py", env={"TOKEN": "model-key-81734"}).wait(1)
    cause = project.why()["cause"]
    assert (cause["kind"], cause["message"]) == ("exception", "no such model")


def test_an_exception_is_reported_with_rank_node_and_the_users_frames(project, on):
    run, cause = fail_rank_2(project, on, "{}['weights']")
    assert (cause["kind"], cause["type"]) == ("exception", "builtins.KeyError")
    assert re.findall(r'File ".*/(.*)", line \d+, in (.*)', cause["traceback"]) == [("flow.py", "train")]
    report = project.tool("why").stdout
    assert f"First to fail: rank 2 of 4 (node {cause['node']}" in report
    assert "Cause: KeyError: 'weights'" in report
    assert "Then: ranks 0-1, 3 stopped by gangflow." in report
    assert report.replace("FLOW_FILE", "flow.py").strip() == run.stderr[run.stderr.index("\nRun F/") :].strip()


def test_an_exit_code_is_reported(project, on):
    _, cause = fail_rank_2(project, on, "os._exit(7)")
    assert cause["kind"] == "exit_code"
    assert "code 7" in cause["message"]


@pytest.mark.parametrize("line", ["sys.exit(0)", "os._exit(0)"])
def test_leaving_early_with_zero_is_no_success(project, line):
    assert fail_rank_2(project, "resources", line)[1]["kind"] == "exit_code"


def test_a_segmentation_fault_names_the_signal_and_the_line(project, on):
    run, cause = fail_rank_2(project, on, "__import__('ctypes').string_at(0)")
    assert cause["kind"] == "signal"
    assert "SIGSEGV" in run.stderr
    assert "string_at(0)" in cause["traceback"]
    said = re.findall(r"\[train rank (\d)\] Task failed: (.*)", project.tool("logs", "F").stderr)
    assert said == [("2", "it was killed by signal 11 (segmentation fault).")]


def test_a_crash_while_importing_is_reported(project):
    top = "if 'CRASH' in os.environ:\n    __import__('ctypes').string_at(0)"
    project.flow(flows.single("pass", "environment(vars={'CRASH': 1})", top=top))
    assert "SIGSEGV" in project.run("run", code=1).stderr


def test_an_import_that_fails_only_in_the_task_is_reported_as_its_exception(project, on):
    top = "if 'THERE' in os.environ:\n    import no_such_package"
    project.flow(flows.single("pass", on, "environment(vars={'THERE': 1})", top=top))
    project.run("run", code=1)
    assert project.why()["cause"]["type"] == "builtins.ModuleNotFoundError"


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 20.00 GiB.')", "cuda_out_of_memory"),
        (
            "print('[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE)',"
            " file=sys.stderr); os.abort()",
            "nccl_timeout",
        ),
    ],
)
def test_gpu_failures_are_told_by_their_messages(project, line, kind):
    _, cause = fail_rank_2(project, "resources", line)
    assert cause["kind"] == kind
    assert sorted(cause.get("stacks", ())) == (["0", "1", "3"] if kind == "nccl_timeout" else [])


def test_a_timeout_shows_every_stack_and_who_never_arrived(project, on):
    body = """
        if rank == 3:
            time.sleep(600)  # loading
        __import__("ctypes").CDLL(None).system(b"sleep 600")  # native code, which no Python handler interrupts
    """
    project.flow(flows.gang(body, on, "timeout(seconds=2)"))
    run, cause = project.run("run", code=1), project.why()["cause"]
    assert (cause["kind"], cause["rank"], sorted(cause["stacks"])) == ("timeout", 3, ["0", "1", "2", "3"])
    assert re.search(r"Stack of rank 3:\n.*\n.*# loading\n.*Stack of ranks 0-2:\n.*\n.*# native", run.stderr)


def test_a_silent_gang_is_restarted_and_a_talking_one_is_not(project, on):
    body = """
        if attempt == 0:
            time.sleep(600)
        for _ in range(12):
            time.sleep(0.5)
            if rank == 1:
                print(".", end="", flush=True)
        self.attempt = attempt
    """
    project.flow(flows.gang(body, on, "timeout(stall_timeout=3)", size=2, then="result(inputs[0].attempt)"))
    run = project.run("run")
    assert run.result == 1
    assert "stalled: no output or checkpoint for 3 s" in run.stderr


def test_a_killed_agent_is_reported(project):
    project.flow(flows.gang("print('up')\ntime.sleep(600)"))
    run = project.start("run")
    run.wait_for(r"\] up", count=4)
    os.kill(int(project.records().open_attempts()["train"]["members"][1]["pid"]), signal.SIGKILL)
    run.wait(1)
    cause = project.why()["cause"]
    assert (cause["kind"], cause["rank"]) == ("agent_lost", 1)
    eventually(lambda: not project.processes())


@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_agent_is_noticed_by_its_heartbeat_and_costs_no_retry(project, rank):
    project.flow(flows.gang("print('up')\ntime.sleep(600 * (attempt == 0))", size=2))
    run = project.start("run", env={"GANGFLOW_HEARTBEAT_TIMEOUT": "3"})
    run.wait_for(r"\] up", count=2)
    os.kill(int(project.records().open_attempts()["train"]["members"][rank]["pid"]), signal.SIGSTOP)
    assert f"rank {rank}, node lost" in run.wait().stderr


@pytest.fixture
def small_cgroup():
    """A cgroup of 300 MB, as a Slurm job or a container would give a local run."""
    is_v2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    group = Path("/sys/fs/cgroup" if is_v2 else "/sys/fs/cgroup/memory", f"gangflow-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("making a memory cgroup needs root, on Linux")
    (group / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text("300000000")
    yield group / "cgroup.procs"

    def removed():
        with contextlib.suppress(OSError):
            group.rmdir()
        return not group.exists()

    eventually(removed)


def test_running_out_of_memory_locally_gives_the_limit(project, small_cgroup):
    top = f"open({str(small_cgroup)!r}, 'w').write(str(os.getpid()))"
    project.flow(flows.single("hoard = [b'x' * 10**7 for _ in range(200)]", top=top))
    run = project.run("run", code=1)
    assert project.why()["cause"]["kind"] == "out_of_memory"
    assert re.search(r"its limit is 300 MB, and its last known use was \d+ MB", run.stderr)
    assert "needs more memory" in run.stderr
