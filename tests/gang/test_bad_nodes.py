"""Telling a bad node from a bad rank, and keeping off the node."""

import random

import pytest

from gangflow.gang import bad_nodes, policy
from gangflow.store import left_nodes

from .harness import NO_ATTEMPT, Member, ScriptedGang, blamed


def play(gang, fails, elsewhere="new", kind="exception", has_saved=False):
    """Run attempts in which the members that `fails` chooses do so. A pod that is to leave comes back elsewhere."""
    world = gang.world
    answered = 0
    for _ in range(40):
        while answered < len(gang.launcher.asked_to_leave):
            agent, _ = gang.launcher.asked_to_leave[answered]
            answered += 1
            [old] = [member for member in gang if member.id == agent]
            old.die()
            gang.replace(old.slot, elsewhere)
        attempt = len(world.verdicts())
        ranked = [member for member in gang if member.attempts and member.attempts[-1][0] == attempt]
        if gang.verdict:
            return gang
        if not ranked:
            world.advance(4)
            continue
        for member in ranked:
            member.ready()
        if has_saved:
            ranked[0].checkpoint(f"of attempt {attempt}")
        failing = [member for member in ranked if fails(member, attempt)]
        for member in failing:
            member.fail(kind)
        for member in ranked:
            if member not in failing:
                member.fail("peer_lost") if failing else member.succeed()
        world.advance(0.1)
    raise AssertionError("the task has not ended")


def left(world):
    return [each["node"] for each in left_nodes.of_run(world.records)]


def on(*nodes):
    return lambda member, attempt: member.node in nodes


@pytest.mark.parametrize("retries", [1, 2, 5])
def test_a_fault_that_stays_with_a_node_makes_the_gang_leave_it_at_no_cost(world, retries):
    gang = play(ScriptedGang(world, retries=retries), on("node-1"))
    assert [blamed(verdict)[1] for verdict in world.verdicts()[:-1]] == [1, 1, 2]
    assert gang.verdict["cause"] is None
    assert gang[0].attempts[-1] == (3, False)
    assert [each["why"] for each in left_nodes.recent(world.store)] == [
        "attempts 1, 2, 3 failed there, whichever rank it had"
    ]
    assert left(world) == ["node-1"]
    assert "Rank 1 moves from node-1 to node-2" in gang.launcher.notices


def test_a_fault_that_follows_its_rank_blames_no_node_and_moves_it_once(world):
    gang = play(ScriptedGang(world, retries=5), lambda member, attempt: member.rank == 1)
    assert [verdict["cause"]["node"] for verdict in world.verdicts()] == ["node-1"] * 2 + ["node-2"] * 4
    assert not left(world) and not gang.launcher.asked_to_leave


def test_a_fault_of_every_rank_moves_nothing(world):
    gang = play(ScriptedGang(world, retries=3), lambda member, attempt: True)
    assert [world.start_record(attempt)["slots"] for attempt in range(4)] == [[0, 1, 2]] * 4
    assert gang.verdict["attempt"] == 3


def test_a_mistake_in_the_code_moves_nothing(world):
    gang = ScriptedGang(world, size=1, retries=3)
    for _ in range(4):
        gang.run()[0].fail(type="builtins.NameError")
        world.advance(5)
    assert gang.verdict["attempt"] == 3
    assert not gang.launcher.asked_to_leave


def test_with_no_retries_only_hardware_gets_another_attempt(world):
    assert play(ScriptedGang(world), on("node-1")).verdict["attempt"] == 0


def test_hardware_moves_its_rank_at_once(world):
    gang = play(ScriptedGang(world), on("node-1"), kind="hardware")
    assert (gang.verdict["attempt"], gang.verdict["cause"]) == (2, None)
    assert left(world) == ["node-1"]


def test_hardware_that_follows_its_rank_gets_one_more_attempt_and_no_blame(world):
    gang = play(ScriptedGang(world), lambda member, attempt: member.rank == 1, kind="hardware")
    assert gang.verdict["attempt"] == 1
    assert not left(world)


@pytest.mark.parametrize("retries", [1, 3])
@pytest.mark.parametrize("kind", ["out_of_memory", "timeout"])
def test_a_move_gives_no_further_attempts_to_failures_that_are_no_nodes(world, kind, retries):
    gang = ScriptedGang(world, retries=retries)
    for attempt in range(max(retries + 1, 3)):
        assert not gang.verdict
        gang.run()[1].fail(kind if attempt > 1 else "exception")
        world.advance(3)
        gang.wind_down()
        world.advance(5)
    assert blamed(gang.verdict) == (kind, 2)


def test_hardware_that_follows_its_rank_from_checkpoint_to_checkpoint_gets_only_one_more_attempt(world):
    gang = play(ScriptedGang(world), lambda member, attempt: member.rank == 1, kind="hardware", has_saved=True)
    assert gang.verdict["attempt"] == 1


def test_hardware_errors_that_follow_a_single_pod_from_node_to_node_blame_none():
    cause = {"kind": "hardware", "message": "Xid 48", "rank": 0}
    verdicts = [
        {"attempt": attempt, "cause": cause, "placement": {"nodes": [node], "failed": [0]}}
        for attempt, node in enumerate("abc")
    ]
    assert bad_nodes.judge(verdicts, [True] * 3).left == {}
    verdicts[2]["cause"] = None
    assert bad_nodes.judge(verdicts, [True] * 3).left == {"b": [1]}


def test_a_gang_that_has_moved_and_trained_restarts_at_once_after_disruptions_with_no_retry_left(world):
    gang = ScriptedGang(world, disruptions=2)
    gang.run()[1].fail("hardware")
    gang.wind_down()
    gang.run()[0].checkpoint("after the move")
    gang[0].fail("preempted")
    world.advance(3)
    gang.wind_down()
    gang.run()[0].fail("preempted")
    gang.wind_down()
    assert gang[0].attempts[-1] == (3, True)


def test_failures_with_checkpoints_between_them_need_more_evidence(world):
    gang = play(ScriptedGang(world, retries=9), on("node-1"), has_saved=True)
    assert gang.verdict["attempt"] == 5  # a chance of 1 in 81
    assert left(world) == ["node-1"]


def test_a_node_is_cleared_if_the_gang_fails_alike_without_it(world):
    gang = play(ScriptedGang(world, retries=3), lambda member, attempt: member.slot == 1)
    assert gang.verdict["attempt"] == 3 and gang.verdict["cause"]
    assert not left(world) and not left_nodes.recent(world.store)
    assert "node-1 was not to blame" in gang.launcher.notices


def test_two_bad_nodes_are_both_left(world):
    gang = play(ScriptedGang(world, size=6, retries=3), on("node-1", "node-2"))
    assert gang.verdict["cause"] is None
    assert left(world) == ["node-1", "node-2"]


def test_a_spare_takes_over_from_a_bad_node_before_its_pod_is_replaced(world):
    gang = ScriptedGang(world, size=2, spares=1, retries=3)
    for failing in (1, 1, 1):
        for member in gang.members[:2]:
            member.ready()
        gang[failing].fail()
        gang[0].fail("peer_lost")
        world.advance(0.1)
    assert world.start_record(3)["slots"] == [2, 0]
    assert gang.launcher.asked_to_leave == [(gang[1].id, True)]


def test_a_gang_on_one_node_gets_a_pod_elsewhere_to_find_out(world):
    gang = ScriptedGang(world, nodes=["a", "b", "b"], retries=3, size=3, present=0)
    gang[0].node = "b"
    for member in gang:
        member.join(gang.leader)
    first = gang[1].id
    play(gang, lambda member, attempt: member.rank == 1 and attempt < 4, elsewhere="c")
    assert gang.launcher.asked_to_leave == [(first, False)]
    assert not left(world)


@pytest.mark.parametrize("seed", range(20))
def test_planted_faults_get_the_right_verdict(world, seed):
    chance = random.Random(seed)
    size = chance.randint(3, 8)
    nodes = ["leader", *(chance.choice("abc") for _ in range(size - 2)), "d"]
    gang = ScriptedGang(world, size=size, nodes=nodes, retries=chance.randint(2, 4))
    target = chance.randrange(1, size)
    kind = chance.choice(["exception", "signal", "hardware"])
    if seed % 2:
        assert play(gang, on(nodes[target]), kind=kind).verdict["cause"] is None
        assert left(world) == [nodes[target]]
    else:
        assert blamed(play(gang, lambda member, _: member.rank == target, kind=kind).verdict) == (kind, target)
        assert not left(world)


@pytest.mark.parametrize(
    ("text", "is_hardware"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", True),
        ("RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution", True),
        ("XlaRuntimeError: CUDA_ERROR_ECC_UNCORRECTABLE", True),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.", True),
        ("RuntimeError: Xid 48", True),
        ("NVMLError_GpuIsLost: GPU is lost", True),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=1, MMU Fault", False),
        ("KeyError: 'ECC'", False),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_what_reads_as_hardware(text, is_hardware):
    cause = policy.recognise({"kind": "exit_code", "message": ""}, text, in_gang=True)
    assert (cause["kind"] == "hardware") is is_hardware


def checked(world, *codes, **options):
    gang = ScriptedGang(world, size=len(codes), check="true", present=0, **options)
    for member, code in zip(gang, codes, strict=True):
        member.check_code = code
        member.join(gang.leader)
    return gang


def test_a_node_that_fails_its_check_is_left_before_any_attempt(world):
    gang = checked(world, 0, 1)
    assert not gang[0].orders
    assert gang.launcher.asked_to_leave == [(gang[1].id, True)]
    assert "its node check failed with exit code 1:\nits output" in gang.launcher.notices
    gang[1].die()
    gang.replace(1, "node-1")
    assert len(gang.launcher.asked_to_leave) == 2
    gang[1].die()
    gang.replace(1, "other")
    gang.run().succeed()
    assert gang.verdict["attempt"] == 0
    assert left(world) == ["node-1"]


@pytest.mark.parametrize("spares", [0, 1])
def test_a_check_that_breaks_after_a_pass_does_not_walk_through_the_cluster(world, spares):
    gang = ScriptedGang(world, size=2 - spares, spares=spares, check="true", present=0)
    gang[0].join(gang.leader)
    for number in range(5):
        member = Member(world, 1)
        member.check_code = 1
        member.node = f"tried-{number}"
        member.join(gang.leader)
        if number < 4:
            assert len(left(world)) == number + 1
            member.die()
    assert len(gang.launcher.asked_to_leave) == 4
    assert not left(world)
    if spares:
        gang[0].ready()
        gang[0].succeed()
        assert gang.verdict["cause"] is None
    else:
        assert "on 5 nodes in a row" in gang.verdict["cause"]["message"]


@pytest.mark.parametrize(("codes", "in_pod"), [((1, 1), True), ((127,), True), ((0, 1), False)])
def test_a_check_that_cannot_pass_fails_the_task_and_blames_no_node(world, codes, in_pod):
    gang = checked(world, *codes, in_pod=in_pod)
    assert (gang.verdict["attempt"], gang.verdict["cause"]["kind"]) == (NO_ATTEMPT, "node_check")
    assert not left(world)
