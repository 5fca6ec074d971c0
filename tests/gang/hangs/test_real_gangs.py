"""Hangs of real processes, with PyTorch and Gloo. `benchmarks/hangs.py` repeats each fault many times."""

import json
import os
import re
import signal
import sys

import pytest

from gangflow.cli.web.pages import Pages
from gangflow.cli.web.responses import Request
from support import flows
from support.project import eventually

SOON = {"GANGFLOW_HANG_AFTER": "3"}
TOP = """
    import datetime, threading
    import torch
    import torch.distributed as dist

    def train(seconds):
        for _ in range(10 * seconds):
            dist.all_reduce(torch.ones(4))
            dist.all_reduce(torch.ones(1))
            time.sleep(0.1)

    def read_shard():
        while not os.path.exists("shard"):
            time.sleep(0.1)
"""


@pytest.mark.framework
def test_a_hang_is_shown_everywhere_and_each_failed_collective_is_blamed_on_its_cause(project):
    body = """
        threads = threading.active_count()
        dist.init_process_group("gloo")
        assert threading.active_count() == threads
        if attempt == 0:
            pair = dist.new_group([0, 1])
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)  # which must not put their numbers apart
            train(2)
            if rank == 1:
                read_shard()
            train(4)
            os.rename("shard", "read") if rank else dist.barrier(pair)  # each then waits in another group
            dist.all_reduce(torch.ones(4))
        train(3)
        if attempt == 1:
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
            read_shard() if rank == 1 else train(1)
        if attempt > 1:  # Gloo hangs or aborts, by the sizes
            dist.all_reduce(torch.ones(4))
            dist.all_reduce(torch.ones((4 if attempt == 2 else 4000) if rank == 1 else 1))
            train(1)
    """
    project.flow(flows.gang(body, "retry(times=1)", size=2, top=TOP))
    run = project.start("run", env=SOON)
    text = r"rank 1 on \S+ never entered all-reduce 41, where rank 0 has waited for \d+ s; it is \w+ at flow.py:\d+, in"
    run.wait_for(rf"\[train\] Hang: {text} read_shard\.")
    records = project.records()
    eventually(records.present_alerts)
    assert re.search(rf"\nF/{run.run_id} \[train\] Hang, as of [\d:]+: {text}", project.tool("ps").stdout)
    pages = Pages(records.store)
    assert re.search(text, pages.run(Request("/"), "F", run.run_id))
    assert re.search(text, pages.task(Request("/"), "F", run.run_id, "train"))
    assert 'class="badge hang"' in pages.runs(Request("/"))
    project.write("shard", "")
    run.wait_for("The gang moves again")
    run.wait(1, timeout=70)
    assert len(re.findall(f"Hang: {text}", run.stderr)) == 1
    causes = [verdict["cause"] for verdict in records.verdicts("train")]
    assert [cause["kind"] for cause in causes] == ["deadlock", "collective_timeout", "deadlock", "collective_mismatch"]
    assert "barrier 1 of process group 1" in causes[0]["message"]
    assert [cause["rank"] for cause in causes[1:]] == [1, 1, 1] and "in read_shard" in causes[1]["message"], run.text


@pytest.mark.framework
def test_a_stall_is_seen_past_output_in_processes_that_a_shell_script_starts(project):
    body = """
        def chatter():
            while True:
                print("still here")
                time.sleep(0.3)

        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", rank=rank, world_size=2)
        if os.fork() == 0:  # as a DataLoader does
            sys.exit()
        threading.Thread(target=chatter, daemon=True).start()
        open("imported", "w").close()
        train(3)
        read_shard() if rank == 1 else train(1)
    """
    project.script(TOP + body.replace("\n    ", "\n"))
    command = f"while [ ! -e imported ]; do echo importing; sleep 0.5; done & {sys.executable} train.py; exit 0"
    project.tool("run", "--stall-timeout", "6", "--", "bash", "-c", command, code=1, env={"GANGFLOW_DISRUPTIONS": "0"})
    cause = project.why()["cause"]
    assert cause["kind"] == "stalled" and "gangflow" not in cause["stacks"]["0"].replace(str(project.folder), "")
    who = r"rank 1 on \S+ \(started by gangflow's rank 0\)"
    assert re.match(f"no collective, step or checkpoint for 6 s; {who} never entered", cause["message"])


@pytest.mark.framework
def test_a_rank_that_runs_behind_is_no_straggler_and_a_pipelines_slow_stage_is_one(project):
    body = """
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        time.sleep(0.05 * (rank == 2))
        work = None
        for step in range(80):  # each all-reduce overlaps with the next step
            time.sleep(0.1)
            work and work.wait()
            work = dist.all_reduce(torch.ones(4), async_op=True)
            work = work.get_future() if step >= 40 else work
        work.wait()
        while True:
            rank > 0 and dist.recv(torch.ones(1), rank - 1)
            time.sleep(0.1 if rank == 1 else 0.02)
            rank < 2 and dist.send(torch.ones(1), rank + 1)
    """
    project.script(TOP + body.replace("\n    ", "\n"))
    run = project.launch("--nproc-per-node", "3", "train.py", env=SOON)
    assert run.wait_for(r"Straggler: (.*) on ") == ["rank 1"]
    run.signal(signal.SIGINT)
    run.wait(130)


@pytest.mark.framework
def test_a_functional_collective_that_is_used_a_step_later_costs_only_the_wait_for_it(project):
    body = """
        dist.init_process_group("gloo")
        import torch.distributed._functional_collectives as functional

        x = torch.ones(4)
        while True:
            time.sleep(0.2 if dist.get_rank() else 0.1)
            x = functional.all_reduce(x / 2, "sum", dist.group.WORLD)
    """
    project.script(TOP + body.replace("\n    ", "\n"))
    run = project.launch("--nproc-per-node", "2", "train.py", env=SOON)
    (cost,) = run.wait_for(r"Straggler: rank 1 on \S+ keeps the others waiting (\d+)%")
    assert int(cost) < 75  # of 50; the rank arrives a whole step late, which would make 100
    run.signal(signal.SIGINT)
    run.wait(130)


@pytest.mark.framework
def test_a_timed_wait_is_unseen_by_a_traceback_the_compiler_and_a_subclass(project):
    body = """
        import traceback, warnings

        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", rank=rank, world_size=2)
        assert dist.Work.wait.__wrapped__

        class Impatient(dist.Work):
            def wait(self, timeout=None):
                try:
                    return super().wait(datetime.timedelta(milliseconds=1))
                except RuntimeError as error:
                    return str(error)

        assert Impatient().wait() == "Operation timed out!"

        @torch.compile(backend="eager")
        def step(x, work):
            y = x * 2
            work.wait()
            return y + x

        if rank:
            dist.all_reduce(torch.ones(1))
            os._exit(0)
        with warnings.catch_warnings(record=True) as said:
            x = torch.ones(1)
            work = dist.all_reduce(x, async_op=True)
            work.wait(timeout=datetime.timedelta(minutes=1))
            value = step(x, work).item()
        try:
            dist.all_reduce(x, async_op=True).wait()
        except RuntimeError as error:
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        result([value, [str(each.message) for each in said if "Dynamo" in str(each.message)], frames])
        dist.destroy_process_group()
    """
    project.script(TOP + body.replace("\n    ", "\n"))
    assert project.launch("train.py").wait().result == [6, [], ["<module>"]]


@pytest.mark.framework
def test_torchruns_workers_are_named_in_a_hang(project):
    body = """
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        train(2)
        read_shard() if rank == 1 else dist.barrier()
    """
    project.script(TOP + body.replace("\n    ", "\n"))
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "train.py")
    run = project.launch("--", *torchrun, env=SOON)
    run.wait_for(r"Hang: rank 1 on \S+ \(started by gangflow's rank 0\) never entered barrier 41, .* in read_shard")
    run.signal(signal.SIGINT)
    run.wait(130)


def test_a_stopped_rank_and_a_silent_gang_are_named_with_no_pytorch_and_no_signal_of_the_programs(project):
    project.script("""
        signal.signal(signal.SIGUSR2, lambda *_: os._exit(9))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"ends with torch: {'torch' in sys.modules}"))
        if os.environ["RANK"] == "1":
            result(os.getpid())
            time.sleep(600)
        time.sleep(600)
    """)
    run = project.launch("--nproc-per-node", "3", "train.py", env=SOON)
    run.wait_for(
        r"Hang: no rank has printed or computed for \d+ s: rank 1 on \S+ is asleep at train.py:\d+; ranks 0, 2"
    )
    os.kill(run.result, signal.SIGSTOP)
    eventually(
        lambda: any("stopped by a signal" in each["text"] for _, each in project.records("train").present_alerts())
    )
    (row,) = json.loads(project.tool("ps", "--json").stdout)
    assert [(alert["task"], alert["kind"], alert["ranks"]) for alert in row["alerts"]] == [("train", "hang", [1])]
    run.signal(signal.SIGINT)
    assert run.wait(130).text.count("ends with torch: False") == 3  # so the stopped one was woken for its SIGTERM


def test_a_hang_in_pods_is_named_with_its_node_for_a_command_that_is_not_python(project, cluster):
    command = "if [ $RANK = 1 ]; then kill -STOP $$; fi; sleep 600"
    run = project.launch("--nodes", "2", "--with", "kubernetes", "--name", "sh", "sh", "-c", command, env=SOON)
    (node,) = run.wait_for(r"Hang: rank 1 on (\S+) has a process that is stopped by a signal")
    (start,) = project.records("sh").open_attempts().values()
    assert node == start["members"][1]["kubernetes-node-name"]
    eventually(project.records("sh").present_alerts)
    run.signal(signal.SIGINT)
    run.wait(130)


def test_times_that_cannot_work_are_refused(project):
    project.script("")
    assert "3 s or more" in project.tool("run", "train.py", code=1, env={"GANGFLOW_HANG_AFTER": "1"}).stderr
    assert "--stall-timeout" in project.tool("run", "--stall-timeout", "soon", "train.py", code=1).stderr


@pytest.mark.framework
def test_a_python_that_a_step_starts_is_seen_although_its_rank_holds_the_gil(project):
    body = """
        assert "torch" not in sys.modules and sys.is_customized
        import torch.distributed as dist
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", rank=rank, world_size=2)
        for _ in range(30):
            dist.barrier()
            time.sleep(0.1)
        __import__("re").match("(a*)*b", "a" * 100) if rank == 0 else dist.barrier()
    """
    project.script(body)
    project.write("site/sitecustomize.py", "import sys\nsys.is_customized = True")
    project.flow(flows.gang("subprocess.run([sys.executable, 'train.py'])", size=1))
    run = project.start("run", env=SOON | {"PYTHONPATH": str(project.folder / "site")})
    run.wait_for(r"Hang: rank 0 on \S+ holds up barrier 31, where rank 1 has waited for \d+ s; it is busy\.")
    run.signal(signal.SIGINT)
    run.wait(130)
