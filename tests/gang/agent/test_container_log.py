"""A rank's output in its pod's own log."""

import os
import re

from gangflow.gang.agent import container_log
from gangflow.gang.agent.container_log import ContainerLog
from gangflow.gang.agent.lines import stamp
from support.project import eventually


def logs_on_one_pipe(folder, count):
    reading, writing = os.pipe()
    descriptors = {"stdout": writing, "stderr": writing}
    return open(reading), [ContainerLog(str(folder / "lock"), descriptors) for _ in range(count)]


def test_a_blocked_log_holds_nobody_up_and_counts_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(container_log, "_ROOM", 100_000)
    pipe, (log,) = logs_on_one_pipe(tmp_path, 1)
    texts = [f"{number:0999}" for number in range(1000)]
    for text in texts:
        log.add(stamp("stdout", [text]))
    shown = []
    missing = 0
    with pipe:
        while len(shown) + missing < len(texts):
            line = pipe.readline().rstrip()
            gap = re.match(r"\((\d+) lines? \w+ missing here", line)
            if gap:
                missing += int(gap[1])
            else:
                assert line == texts[len(shown) + missing]
                shown.append(line)
        assert missing > 500
        log.add(stamp("stdout", ["later"]))
        assert pipe.readline() == "later\n"


def test_long_lines_of_the_ranks_of_one_pod_stay_whole(tmp_path):
    pipe, logs = logs_on_one_pipe(tmp_path, 2)
    for _ in range(10):
        for rank, log in enumerate(logs):
            log.add(stamp("stdout", [str(rank) * 200_000]), f"[rank {rank}] ")
    with pipe:
        lines = sorted(pipe.readline() for _ in range(20))
    assert lines == [f"[rank {rank}] {str(rank) * 200_000}\n" for rank in (0, 1) for _ in range(10)]


def test_an_agent_that_crashes_says_why_in_its_pods_status(tmp_path, monkeypatch, capsys):
    message = tmp_path / "message"
    monkeypatch.setattr(container_log, "TERMINATION_LOG", str(message))
    monkeypatch.setattr("sys.excepthook", None)
    container_log.of_this_agent(str(tmp_path / "agent"))
    container_log.sys.excepthook(KeyError, KeyError("slot"), None)
    assert message.read_text() == capsys.readouterr().err == "KeyError: 'slot'\n"


def test_kubectl_logs_has_each_line_once_with_no_secret_and_a_report_has_none(project, cluster):
    project.script("""
        print("token", os.environ["TOKEN"], "of", os.environ["RANK"])
        print("warning of", os.environ["RANK"], file=sys.stderr)
        time.sleep(600)
    """)
    arguments = ("--nproc-per-node", 2, "--secret", "TOKEN", "--with", "kubernetes", "train.py")
    run = project.launch(*arguments, env={"TOKEN": "hunter2-hunter2"})
    run.wait_for("warning of", count=2)
    pod = cluster.pod(0)
    eventually(lambda: cluster.kubectl("logs", pod).count("\n") >= 6)
    expected = []
    for rank in (0, 1):
        heading = f"gangflow: Run train/{run.run_id}, task train, rank {rank}, attempt 1"
        expected += [f"[rank {rank}] {text}" for text in (heading, f"token *** of {rank}", f"warning of {rank}")]
    assert sorted(cluster.kubectl("logs", pod).splitlines()) == expected

    kill = "import os; os.kill(int(open('/proc/1/task/1/children').read().split()[0]), 9)"
    cluster.kubectl("exec", pod, "--", "python3", "-c", kill, check=False)
    run.wait(1)
    assert project.why()["cause"]["message"] == "its container ended with code 137."
