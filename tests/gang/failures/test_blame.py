import os

import pytest

from gangflow.gang import policy
from support import flows

KILLED = {"kind": "signal", "message": "SIGSEGV"}
RAISED = {"kind": "exception", "type": "builtins.ValueError", "message": "nan"}
BYSTANDER = {"kind": "peer_lost", "type": "builtins.RuntimeError", "message": "Connection closed by peer"}
STOPPED = {"kind": "stopped", "message": "it was stopped"}
NCCL = {"kind": "nccl_timeout", "message": "Watchdog"}


@pytest.mark.parametrize(
    ("arrivals", "guilty"),
    [
        ([BYSTANDER, RAISED, KILLED], 2),
        ([BYSTANDER, STOPPED, RAISED], 2),
        ([RAISED, {**RAISED, "message": "second"}], 0),
        ([RAISED, {**KILLED, "late": True}], 0),
        ([BYSTANDER, {**RAISED, "late": True}], 1),
        ([NCCL, RAISED], 1),
        ([STOPPED, BYSTANDER], 1),
    ],
)
def test_blame_goes_by_class_and_then_by_arrival(arrivals, guilty):
    assert policy.culprit(arrivals) is arrivals[guilty]


def test_a_lone_task_has_no_peer_to_lose():
    assert policy.recognise(RAISED, "ConnectionResetError: Connection reset by peer", in_gang=False) == RAISED


def test_of_two_ranks_the_straggler_is_the_one_outside_the_collective():
    assert policy.straggler({"0": 'File "torch/distributed/distributed_c10d.py"', "1": 'File "flow.py"'}) == 1


# Twenty failures bring each of the five faults to each of the four ranks.
FAILURES = int(os.environ.get("GANGFLOW_TEST_FAILURES", "5"))
DDP = """
    fault, victim = (FIRST + attempt) % 5, (FIRST + attempt) % 4
    if rank == 0:  # with progress between them, the failures move no rank
        current.checkpoint.save(metadata={"attempt": attempt})
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    try:
        for batch in range(10**6):
            if attempt == FAILURES and batch == 3:
                break
            if batch == 5 and rank == victim:
                if fault == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                if fault == 1:
                    __import__("ctypes").string_at(0)
                if fault == 2:
                    os._exit(3)
                raise ValueError("the loss is nan")
            model(torch.ones(4, 8)).sum().backward()
    finally:
        if fault == 4:  # its peers then hear of it before its agent does
            del model
            dist.destroy_process_group()
            time.sleep(0.1 * (rank == victim))
"""


@pytest.mark.framework
def test_with_real_ddp_the_culprit_is_named_every_time(project, on, request):
    if on == "kubernetes":
        request.getfixturevalue("torch_image")
    first = FAILURES if on == "kubernetes" else 0  # so that the back ends try different pairs
    top = f"import torch, torch._dynamo\nimport torch.distributed as dist\nFIRST, FAILURES = {first}, {FAILURES}"
    project.flow(flows.gang(DDP, on, f"retry(times={FAILURES}, minutes_between_retries=0)", top=top))
    project.run("run")
    verdicts = project.records().verdicts("train")[:FAILURES]
    kinds = ["signal", "signal", "exit_code", "exception", "exception"]
    wanted = [(n % 4, kinds[n % 5]) for n in range(first, first + FAILURES)]
    assert [(v["cause"]["rank"], v["cause"]["kind"]) for v in verdicts] == wanted
    assert any(other["kind"] == "peer_lost" for verdict in verdicts for other in verdict["bystanders"])
