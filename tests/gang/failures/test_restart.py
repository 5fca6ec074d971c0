"""Stopping a gang, and starting it again in the same pods."""

import itertools
import signal

import pytest

from support import flows
from support.project import eventually

FAMILY = """
    def note(number, frame):
        print("rank", rank, "got SIGTERM")

    if attempt == 0:
        signal.signal(signal.SIGTERM, note)
        daemon = "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.setsid(); os.fork() or time.sleep(600)"
        subprocess.run([sys.executable, "-c", daemon, os.environ["MASTER_PORT"], "a-grandchild"])
        time.sleep(1 if rank == 1 else 600)
        raise ValueError
    survivors = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            survivors += [pid] * open(f"/proc/{pid}/cmdline").read().endswith("a-grandchild\\0")
    self.survivors = survivors
"""


def test_the_others_get_sigterm_then_sigkill_and_no_grandchild_survives(project, on):
    project.flow(
        flows.gang(FAMILY, on, "retry", size=2, top="import contextlib", then="result([i.survivors for i in inputs])")
    )
    run = project.run("run", env={"GANGFLOW_KUBERNETES_TERMINATION_GRACE_PERIOD": "2"})
    assert "rank 0 got SIGTERM" in run.stdout
    assert run.result == [[], []]


def test_a_retry_keeps_its_pods_and_gets_a_new_port_and_has_no_cap(project, on):
    body = """
        result([attempt, rank, os.environ.get("METAFLOW_KUBERNETES_POD_ID"), os.getppid(), os.environ["MASTER_PORT"]])
        time.sleep(0.3)
        if attempt < 6 and rank == attempt % 3:
            raise KeyError  # a mistake in the code, which moves no rank
    """
    project.flow(flows.gang(body, on, "retry(times=6, minutes_between_retries=0)", size=3))
    seen = project.run("run").results
    assert {attempt for attempt, *_ in seen} == set(range(7))
    assert len({(rank, pod, template) for _, rank, pod, template, _ in seen}) == 3
    ports = sorted({(attempt, port) for attempt, *_, port in seen})
    assert len(ports) == 7
    assert all(earlier[1] != later[1] for earlier, later in itertools.pairwise(ports))


def test_a_rank_that_returns_early_on_sigterm_commits_nothing(project):
    body = """
        import threading
        stopped = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        print("up")
        stopped.wait()
    """
    project.flow(flows.gang(body, size=2))
    run = project.start("run")
    run.wait_for(r"\] up", count=2)
    run.signal(signal.SIGINT)
    run.wait(130)
    assert [verdict["cause"]["kind"] for verdict in project.records().verdicts("train")] == ["stopped"]


def test_catch_works_on_a_gang(project, on):
    body = "self.before = rank\nassert rank != 1, 'bad shard'\ntime.sleep(600)"
    then = "result([[i.index, i.error.exception, getattr(i, 'before', None)] for i in inputs])"
    project.flow(flows.gang(body, on, "catch(var='error')", "retry(times=1)", size=2, then=then))
    assert project.run("run").result == [[0, "bad shard", None], [1, "bad shard", 1]]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_lost_pod_is_replaced_and_rejoins_and_costs_no_retry(project, cluster, rank):
    body = """
        self.pod = os.environ["METAFLOW_KUBERNETES_POD_NAME"]
        print("up")
        time.sleep(600 * (attempt == 0))
    """
    project.flow(flows.gang(body, "kubernetes", size=3, then="result([i.pod for i in inputs])"))
    run = project.start("run")
    run.wait_for(r"\] up", count=3)
    before = [cluster.pod(number) for number in range(3)]
    cluster.kubectl("delete", "pod", before[rank], "--wait=false")
    assert [old == new for old, new in zip(before, run.wait().result, strict=True)] == [n != rank for n in range(3)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_launcher_leaves_nothing_running(project, on, number, request):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saving")))
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("up")
        time.sleep(600)
    """
    project.flow(flows.gang(body, on, size=2))
    run = project.start("run")
    run.wait_for(r"\] up", count=2)
    run.signal(number)
    assert run.wait(130).stdout.count("saving") == 2
    assert not project.processes()
    if on == "kubernetes":
        cluster = request.getfixturevalue("cluster")
        assert not cluster.running_pods()
        eventually(lambda: not cluster.get("jobs,services,secrets"))


def test_a_second_ctrl_c_skips_the_grace_period(project):
    project.flow(flows.single("signal.signal(15, lambda *_: print('not now'))\nprint('up')\ntime.sleep(600)"))
    run = project.start("run", env={"GANGFLOW_KUBERNETES_TERMINATION_GRACE_PERIOD": "1h"})
    for line in (r"\] up", "not now"):
        run.wait_for(line)
        run.signal(signal.SIGINT)
    run.wait(130)
    assert not project.processes()


def test_ctrl_c_while_pods_wait_removes_them(project, cluster):
    project.flow(flows.gang("pass", "kubernetes(node_selector='no=such')", size=2))
    run = project.start("run")
    run.wait_for("Waiting: 0 of 2 pods running; 0/. nodes: . didn't match")
    run.signal(signal.SIGINT)
    run.wait(130)
    assert not cluster.running_pods()


def test_a_leader_that_was_given_up_for_lost_writes_nothing_more(project):
    project.flow(flows.single("print('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.02)"))
    run = project.start("run")
    run.wait_for(r"\] up")
    records, lost = project.records(), {"kind": "node_lost", "message": "as its launcher saw it"}
    leader = records.open_attempts()["start"]["members"][0]["pid"]
    spec = {"task": "start", "size": 1, "nproc": 1, "lineage": "", "run": records.id}
    records.abandon_open_attempt(spec | {"framework": None, "program": {}, "work": {}}, lost)
    project.write("go", "")
    run.wait()
    assert [verdict["cause"] for verdict in records.verdicts("start")] == [lost, None]
    assert records.start("start", 1).read()["members"][0]["pid"] != leader


def test_a_failure_stops_the_runs_other_tasks(project):
    project.flow("""
        class F(FlowSpec):
            @step
            def start(self):
                self.items = range(3)
                self.next(self.work, foreach="items")

            @step
            def work(self):
                time.sleep(0.5 if self.input == 1 else 600)
                1 / 0
                self.next(self.join)

            @step
            def join(self, inputs):
                self.next(self.end)

            @step
            def end(self):
                pass
    """)
    assert "failed in step 'work' (task work-1)" in project.run("run", code=1).stderr
    assert not project.processes()
