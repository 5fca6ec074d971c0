"""What a gang that is held, or lacks room, is told, with no cluster."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from gangflow.core.pod import Pod
from gangflow.gang.backends.base import AllocationFailed, Waiting
from gangflow.gang.backends.kubernetes import gang_pods
from gangflow.gang.backends.kubernetes.render import FIRST_NODE, INDEX
from gangflow.gang.backends.kubernetes.siblings import Siblings
from gangflow.kube.obstacles import Obstacle

TURN = Obstacle({"kind": "suspended", "message": "in the queue"}, math.inf)
NEVER = Obstacle({"kind": "refused", "message": "deactivated"}, 0)
UNATTENDED = Obstacle({"kind": "start_timeout", "message": "no Workload"})


@pytest.fixture
def told(monkeypatch):
    """Gives the kinds of event that a suspended gang hears in a few ticks. Its `start_timeout` is over at once."""
    monkeypatch.setattr(gang_pods, "TICK", 1e-6)

    def run(obstacle, ending=()):
        pods = gang_pods.GangPods(SimpleNamespace(assignment={"nproc": 1, "size": 1}))
        pods.root = {"spec": {"suspend": True}}
        for uid in ending:
            pods.present[uid] = {"spec": {}}
            pods.up.add(uid)
            pods.down[uid] = {"kind": "suspended", "message": ""}
        events = []

        async def watch():
            ticks = asyncio.Queue()
            workloads = SimpleNamespace(obstacle=lambda held: obstacle)
            options = Pod(start_timeout=0)
            monitor = gang_pods.StartMonitor(pods, options, workloads, events.append, ticks.put_nowait, None)
            running = asyncio.create_task(monitor.run(0))
            for _ in range(3):
                assert await ticks.get()  # it is short of room, so idle pods give their quota back
            running.cancel()

        asyncio.run(watch())
        return set(map(type, events))

    return run


def test_time_in_a_queue_is_not_counted_and_waiting_for_kueue_itself_is(told):
    assert told(TURN) == {Waiting}
    assert told(UNATTENDED) == {AllocationFailed}


def test_a_deactivated_gang_fails_only_once_its_pods_have_had_their_grace_period(told):
    assert told(NEVER, ending=["pod"]) == set()
    assert told(NEVER) == {AllocationFailed}


NO_ROOM = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def gang_of_two(up, status):
    """The pods that are not up have that status."""
    pods = gang_pods.GangPods(SimpleNamespace(assignment={"nproc": 1, "size": 2}))
    pods.root = {"spec": {}}
    for uid in "01":
        metadata = {"name": uid, "uid": uid, "annotations": {FIRST_NODE: "0", INDEX: uid}}
        pods.add({"metadata": metadata, "spec": {}, "status": {} if uid in up else status})
    pods.up.update(up)
    return pods


@pytest.mark.parametrize(
    ("task", "status", "other", "others_up", "is_excused"),
    [
        ("train-1", NO_ROOM, "train-0", "01", True),
        ("train-1", NO_ROOM, "score-0", "01", True),
        ("train-1", NO_ROOM, "train-0", "0", False),
        ("train-1", NO_ROOM, "watch", "01", False),
        ("train", NO_ROOM, "score-0", "01", False),
        ("train-1", {}, "train-0", "01", False),
    ],
    ids=["sibling", "later step", "stuck sibling", "no sibling", "no foreach", "has room"],
)
def test_start_timeout_counts_only_while_no_sibling_runs(monkeypatch, task, status, other, others_up, is_excused):
    monkeypatch.setattr(gang_pods, "TICK", 1e-6)
    events = []

    async def watch():
        pods = gang_of_two("", status)
        siblings = Siblings()
        siblings.add(task, pods)
        siblings.add(other, gang_of_two(others_up, NO_ROOM))
        ticks = asyncio.Queue()
        workloads = SimpleNamespace(obstacle=lambda held: None)
        monitor = gang_pods.StartMonitor(pods, Pod(start_timeout=0), workloads, events.append, ticks.put_nowait, None)
        running = asyncio.create_task(monitor.run(0))

        async def has_failed():
            for _ in range(3):
                await ticks.get()
            return AllocationFailed in map(type, events)

        assert await has_failed() != is_excused
        siblings.remove(other)
        assert await has_failed()
        running.cancel()

    asyncio.run(asyncio.wait_for(watch(), 60))
