"""A DataLoader's worker that dies."""

import pytest

from gangflow.core.causes import advice_for
from gangflow.gang import policy, tracebacks
from gangflow.gang.agent import data_loader
from gangflow.gang.agent.data_loader import Evidence, SharedMemory
from support import flows

MIB = 1 << 20
QUIET = Evidence(False, "its limit is 300 MB", SharedMemory(MIB, 64 * MIB), is_in_pod=True, is_stopping=False)
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
AT_EXIT = "Exception ignored in atexit callback: <function _exit_function at 0x7f>\n"


def printed(error, *files):
    frames = "".join(f'  File "{file}", line 1, in f\n    f()\n' for file in ("train.py", *files))
    return f"Traceback (most recent call last):\n{frames}{error}\n"


def killed(signal):
    return printed(f"RuntimeError: DataLoader worker (pid 7) is killed by signal: {signal}. ")


def explained(output, **evidence):
    lines = [f"[rank1]: {line}" for line in output.splitlines()]
    return data_loader.explain(tracebacks.from_output(lines), lines, QUIET._replace(**evidence))


PEER = printed("RuntimeError: Connection closed by peer")
RESET = "ConnectionResetError: [Errno 104] Connection reset by peer"
CUT_OFF = printed(RESET, "torch/utils/data/dataloader.py", "multiprocessing/resource_sharer.py")
EXITED = printed("RuntimeError: DataLoader worker (pid 7) exited unexpectedly with exit code 3. Details are lost")
CAUGHT = printed("KeyError: Caught KeyError in DataLoader worker process 0.", "torch/utils/data/dataloader.py")


@pytest.mark.parametrize(
    ("output", "evidence", "message", "advice"),
    [
        (
            killed("Killed"),
            {"has_memory_kill": True},
            "lack of memory; its limit is 300 MB",
            ": raise memory= in --with",
        ),
        (killed("Killed") + DURING + PEER, {}, "no kill for lack of memory", "suspect memory or /dev/shm"),
        (killed("Bus error"), {}, "/dev/shm has 64 MiB", ": raise shared_memory= in --with kubernetes"),
        (killed("Bus error"), {"is_in_pod": False}, "(bus error)", ": enlarge /dev/shm"),
        (killed("Segmentation fault"), {"has_memory_kill": True}, "(segmentation fault)", "num_workers=0"),
        (EXITED, {}, "exited with code 3", "num_workers=0"),
        (CUT_OFF, {"shared_memory": SharedMemory(63 * MIB, 64 * MIB)}, "at most 63 MiB", ": raise shared_memory="),
        (CUT_OFF + AT_EXIT + killed("Killed"), {}, "(killed)", "suspect memory or /dev/shm"),
    ],
)
def test_the_advice_follows_the_evidence(output, evidence, message, advice):
    cause = explained(output, **evidence)
    assert cause["kind"] == "data_loader"
    assert message in cause["message"]
    assert advice in advice_for(cause, has_retries=False, is_script=True)


@pytest.mark.parametrize(
    "output",
    [
        PEER + AT_EXIT + killed("Aborted"),
        killed("Killed") + "The loader was made again.\n" + printed("ValueError: nan"),
        printed(RESET, "torch/utils/data/dataloader.py", "urllib3/connection.py"),
        CAUGHT + "Original " + printed("KeyError: 'label'"),
    ],
)
def test_other_errors_are_not_put_down_to_a_worker(output):
    assert explained(output) is None


def test_a_worker_that_got_our_own_signal_was_stopped():
    assert explained(killed("Terminated"), is_stopping=True)["kind"] == "stopped"


def test_a_bystander_that_shares_the_pods_memory_is_not_blamed():
    bystander = {"kind": "out_of_memory", "type": "builtins.RuntimeError", "message": "one of its child processes"}
    cause = explained(killed("Killed"), has_memory_kill=True)
    assert policy.culprit([bystander, cause]) is cause


DATA = """
import torch


class Data(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.fault() if self.fault and index == 8 else torch.ones(4)
"""
TRAIN = """
import torch.distributed as dist

dist.init_process_group("gloo")
fault = (lambda: os.kill(os.getpid(), signal.SIGKILL)) if dist.get_rank() == 1 else None
try:
    try:
        for batch in torch.utils.data.DataLoader(Data(fault), num_workers=1):
            dist.all_reduce(batch)
    finally:  # PyTorch's handler raises once, at any line, and must not cut the rest short
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
finally:
    dist.destroy_process_group()
    if fault:  # so slow to exit that its peer is heard first
        __import__("atexit").register(time.sleep, 600)
"""


@pytest.mark.framework
def test_a_killed_worker_is_blamed_though_its_peer_speaks_first(project):
    project.script(DATA + TRAIN)
    run = project.launch("--nodes", 2, "train.py").wait(1)
    report = project.why()
    assert (report["cause"]["kind"], report["cause"]["rank"]) == ("data_loader", 1)
    assert [other["kind"] for other in report["bystanders"]] == ["peer_lost"]
    assert "Cause: data loader: a DataLoader worker" in run.stderr
    assert "suspect memory or /dev/shm" in report["advice"]


@pytest.mark.framework
def test_a_full_dev_shm_and_a_lack_of_memory_each_name_their_option(project, own_cluster, torch_image):
    body = """
        faults = [lambda: torch.ones(10**7), lambda: [b"x" * 10**8 for _ in range(100)]]
        for batch in torch.utils.data.DataLoader(Data(faults[attempt]), num_workers=1):
            pass
    """
    pod = "kubernetes(memory=700, cpu=0.5, qos='guaranteed', shared_memory=16)"
    project.flow(flows.single(body, pod, "retry(times=1, minutes_between_retries=0)", top=DATA))
    project.run("run", code=1)
    full, killed = (verdict["cause"] for verdict in project.records().verdicts("start"))
    assert full["message"] == "a DataLoader worker found no room for a batch; /dev/shm has 16 MiB"
    assert ": raise shared_memory=" in full["advice"]
    assert "killed a DataLoader worker for lack of memory; its limit is 700 MB" in killed["message"]
    assert ": raise memory=" in killed["advice"]
