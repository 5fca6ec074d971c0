import re

import pytest

from gangflow.cli.terminal.summary import Summary
from support import flows

GB = 10**9


def summary(*asked):
    roles = [dict(zip(("role", "nodes", "cpu", "memory"), each, strict=True)) for each in asked]
    return Summary({"id": "2", "graph": {"steps": {}}, "asked": {"work": roles}})


def verdict(*ranks, nproc=1, code=60, time=100, **more):
    """Each rank as its cores and its memory."""
    ranks = [{"seconds": code, "cores": cores, "memory": memory} for cores, memory in ranks]
    usage = {"waiting": 3, "startup": 1, "code": code, "saving": 0, "ranks": ranks}
    results = [None] * (len(ranks) // nproc)
    return {"attempt": 0, "time": time, "made_by": "2", "cause": None, "results": results, "usage": usage} | more


def cells(table):
    return [re.split(r"  +", line.strip()) for line in table]


def test_a_step_has_its_span_the_means_of_its_tasks_and_the_peak_of_any():
    it = summary(("worker", 1, 2, 4 * GB))
    it.add("work-0", verdict((1.5, GB), code=10, time=20))
    it.add("work-1", verdict((0.5, 3 * GB), code=30, time=106))
    it.add("work-1", verdict((0.5, 3 * GB), code=30, time=106))
    it.add("work-2", verdict((9, 9 * GB), made_by="1"))
    assert cells(it.table()) == [
        ["Step", "Time", "Waiting", "Start-up", "Code", "Memory", "CPU"],
        ["work (2)", "1m40s", "3.00s", "1.00s", "20.0s", "3 GB / 4 GB", "1.5 / 2"],
    ]


def test_an_attempt_whose_leader_was_lost_counts_towards_the_time():
    it = summary(("worker", 1, 2, 4 * GB))
    lost = verdict((1, GB), time=40, timing={"began": 5, "waiting": 3, "released": 1, "ended": 20})
    del lost["usage"]
    it.add("work", lost)
    it.add("work", verdict((1, GB), code=6, time=52, attempt=1))
    assert cells(it.table())[1][:5] == ["work", "50.0s", "6.00s", "2.00s", "40.0s"]


def test_the_ranks_of_a_node_add_up_and_each_role_has_its_own_request():
    it = summary(("ps", 1, 1, 32 * GB), ("worker", 2, 4, 8 * GB))
    it.add("work", verdict(*[(0.5, GB)] * 2, *[(1, 2 * GB)] * 2, *[(2, GB)] * 2, nproc=2))
    assert cells(it.table())[2:] == [["ps", "2 GB / 32 GB", "1.0 / 1"], ["worker", "4 GB / 8 GB", "4.0 / 4"]]
    assert it.hints() == ["Hint: the role ps asked for 32 GB and peaked at 2 GB. Try memory=3072."]


@pytest.mark.parametrize(
    ("cpu", "memory", "used", "tries"),
    [
        (4, 8 * GB, verdict((2, 4 * GB)), []),
        (None, None, verdict((2, 4 * GB)), []),
        (16, 64 * GB, verdict((1.8, GB)), ["memory=1536", "cpu=2"]),
        (1, 4 * GB, verdict((3.5, 3.9 * GB)), ["memory=5888", "cpu=4"]),
        (1, GB, verdict((0.1, GB // 10)), []),  # too little to gain
        (16, 64 * GB, verdict((1, GB), code=2), []),  # too short to tell
        (16, 64 * GB, verdict((1, GB), cause={"kind": "exception"}), []),  # it might have grown
    ],
)
def test_a_hint_is_given_only_when_a_request_is_far_off(cpu, memory, used, tries):
    it = summary(("worker", 1, cpu, memory))
    it.add("work", used)
    assert [re.search(r"Try (.*)\.", hint)[1] for hint in it.hints()] == tries


def test_a_run_measures_a_steps_processes_together_even_if_it_is_killed(project, on):
    body = """
        hold = "import sys; held = b'x' * 60_000_000; print(flush=True); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children = [subprocess.Popen([sys.executable, "-c", hold], **pipes) for _ in range(3 * rank)]
        for child in children:
            child.stdout.readline()
        while time.process_time() < 1:
            pass
        time.sleep(3)
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    project.flow(flows.gang(body, f"{on}(memory=180, cpu=0.1)", size=2))
    table = project.run("run", code=1).stderr
    (usage,) = (each["usage"] for each in project.records().verdicts("train"))
    alone, parent = usage["ranks"]
    assert 5e6 < alone["memory"] < 60e6 and 180e6 < parent["memory"] < 300e6
    assert alone["cores"] > 0 and parent["cores"] > 0 and 3 < parent["seconds"] <= usage["code"]
    assert re.search(r"\ntrain( +\S+s){4,5} +\d{3} MB / 180 MB +[\d.]+ / 0.1\n", table)
    assert "Hint: train asked for 180 MB and peaked at" in table
    assert table.index("Hint") < table.index("failed in step 'train'")


def test_a_scripts_short_peak_is_caught_and_quiet_leaves_the_summary_out(project):
    project.script("b'x' * 150_000_000")
    done = project.launch("--with", "resources:memory=1000", "train.py").wait()
    assert 150 < int(re.search(r"\ntrain .* (\d+) MB / 1 GB", done.stderr)[1]) < 250
    assert project.launch("--quiet", "train.py").wait().text == ""
