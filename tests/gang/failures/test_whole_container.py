"""Running out of memory as under cgroup v2, where the kernel kills every process of the container at once.

With cgroup v1 the kernel picks one process. The tests make that the container's first, which takes all others with it.
"""

import re

from support import flows

SMALL = "memory=300,cpu=0.5,qos=guaranteed"
TOP = """
import socket

def run_out_of_memory():
    open("/proc/1/oom_score_adj", "w").write("1000")
    open("/proc/self/oom_score_adj", "w").write("0")
    hoard = []
    while True:
        hoard.append(b"x" * 10**7)

def train(rank, victim):
    '''The other rank fails at once too, as in a collective.'''
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    peer = socket.create_server(address).accept()[0] if rank == 0 else None
    while not peer:
        try:
            peer = socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.05)
    if rank == victim:
        run_out_of_memory()
    if victim not in (0, 1):
        sys.exit(1)  # after which a script's files are stored
    peer.recv(1)
    raise RuntimeError("Connection closed by peer")
"""


def check_failures(project, run, ranks, advice):
    """Each has cost a retry. As disruptions, they would have had ten restarts."""
    assert re.findall(r"Attempt \d failed: rank (\d), out of memory", run.text) == [str(ranks[0])], run.text
    report = project.why()
    assert (report["cause"]["kind"], report["cause"]["rank"]) == ("out_of_memory", ranks[1])
    assert report["cause"]["message"].startswith("the whole container was killed; its limit is 300 MB")
    assert advice in report["advice"]


def test_a_step_loses_its_leaders_pod_and_then_a_members_and_keeps_its_checkpoint(project, own_cluster):
    body = """
        saved = current.checkpoint.load()
        result([attempt, rank, saved and open(saved).read()])
        if rank == 0:
            open("state", "w").write(f"of attempt {attempt}")
            current.checkpoint.save("state")
        train(rank, victim=attempt)
    """
    project.flow(
        flows.gang(body, "kubernetes(memory=300, cpu=0.5, qos='guaranteed')", "retry(times=1)", size=2, top=TOP)
    )
    run = project.run("run", code=1)
    check_failures(project, run, [0, 1], "raise memory= in @resources or @kubernetes")
    assert sorted(run.results)[-2:] == [[1, 0, "of attempt 0"], [1, 1, "of attempt 0"]]


def test_a_script_loses_a_members_pod_and_then_its_leaders_and_keeps_its_files(project, own_cluster):
    project.script(
        TOP
        + """
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
folder = os.environ["GANGFLOW_CHECKPOINT_DIR"]
result([attempt, rank, sorted(os.listdir(folder))])
if attempt == 0:
    with open(f"{folder}/of-rank-{rank}", "w") as file:
        file.write("state")
train(rank, victim=2 - attempt)
"""
    )
    run = project.launch("--with", f"kubernetes:{SMALL}", "--nodes=2", "--retries=2", "train.py").wait(1)
    check_failures(project, run, [1, 0], "raise memory= in --with kubernetes")
    assert sorted(run.results)[-2:] == [[2, rank, ["of-rank-0", "of-rank-1"]] for rank in (0, 1)]
