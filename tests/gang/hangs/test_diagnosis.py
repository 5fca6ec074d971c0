"""Who holds up a gang that stands still, and when that is a certain deadlock."""

import pytest

from gangflow.gang.hangs import diagnosis
from gangflow.gang.hangs.processes import Process

from .traces import BACKWARD, C10D, READING, pending, stack, trace

WORLD = {"0/0": 4}


def process(rank, *waits, at=C10D, condition="asleep", entered=None, groups=WORLD, **more):
    return Process(
        rank, rank, f"node{rank}", condition, at, trace(*waits, entered=entered, groups=groups, **more), True
    )


def waiting(ranks, *waits, **more):
    return [process(rank, *(waits or [pending()]), **more) for rank in ranks]


def outcome(processes):
    finding = diagnosis.of_collectives(processes)
    return finding and (finding.kind, finding.ranks)


@pytest.mark.parametrize("condition", ["asleep", "busy"])
def test_the_rank_that_never_came_is_named_with_its_place(condition):
    late = process(3, at=READING, condition=condition, entered={"0/0": 4811})
    finding = diagnosis.of_collectives([*waiting(range(3)), late])
    assert (finding.kind, finding.ranks) == ("hang", [3])
    assert finding.text == (
        "rank 3 on node3 never entered all-reduce 4,812, where ranks 0-2 have waited for 60 s; "
        f"it is {condition} at data.py:88, in read_shard"
    )


def test_a_stopped_rank_is_blamed_before_another_that_does_not_answer():
    mute = [Process(2, 2, "a", "busy", has_group=True), Process(3, 3, "b", "stopped", has_group=True)]
    finding = diagnosis.of_stopped([*waiting(range(2)), *mute])
    assert (
        finding.ranks == [3] and "holds up all-reduce 4,812" in finding.text and "stopped by a signal" in finding.text
    )


def test_a_rank_that_has_returned_is_named():
    finding = diagnosis.of_collectives([*waiting(range(3)), Process(3, 3, "a", "ended")])
    assert (finding.kind, finding.ranks) == ("hang", [3]) and finding.text.endswith("it has returned already")


def test_a_rank_that_waits_in_another_group_is_only_a_victim():
    pair = WORLD | {"1/2": 2}
    victim = process(2, pending(group="1/2", number=7), groups=pair)
    assert outcome([*waiting(range(2)), victim, process(3, at=READING, groups=pair)]) == ("hang", [3])


def test_a_rank_that_receives_from_the_culprit_is_only_a_victim():
    assert outcome([*waiting(range(2)), process(2), process(3, at=READING)]) == ("hang", [3])


@pytest.mark.parametrize("other", [pending(name="barrier"), pending(shapes=[[5]])], ids=["operation", "shape"])
@pytest.mark.parametrize("at", [C10D, BACKWARD], ids=["plain", "ddp"])
def test_different_collectives_are_a_deadlock_of_the_fewest(other, at):
    assert outcome([process(0, other), *waiting([1, 2, 3], at=at)]) == ("deadlock", [0])


@pytest.mark.parametrize("odd", [0, 1])
def test_of_two_ranks_the_one_that_breaks_its_usual_order_is_blamed(odd):
    waits = {odd: pending(name="barrier", is_unusual=True), 1 - odd: pending()}
    assert outcome([process(rank, waits[rank], groups={"0/0": 2}) for rank in (0, 1)]) == ("deadlock", [odd])


def test_ranks_that_wait_for_each_other_in_two_groups_are_a_deadlock():
    both = WORLD | {"1/0": 4}
    assert outcome([*waiting(range(3), groups=both), process(3, pending(group="1/0"), groups=both)]) == (
        "deadlock",
        [3],
    )


@pytest.mark.parametrize(
    "doubt",
    [
        process(0, pending(name="barrier"), at=READING),
        process(0, pending(name="barrier"), at=BACKWARD, condition="busy"),
        process(0, pending(name="barrier"), condition="busy"),
        process(0, pending(name="barrier"), is_threaded=True),
        process(0, pending(name="barrier"), pending(name="recv 0<-1", is_p2p=True)),
        process(0),
        process(0, pending(name="barrier"), at=C10D.replace("all_reduce", "recv")),
        process(0, pending(name="barrier"), seconds=0.1),
        process(0, at=READING, condition="busy"),
        Process(0, 0, "a", "asleep", C10D, has_group=True),
    ],
    ids=[
        "asynchronous",
        "computing",
        "saving",
        "threads",
        "NCCL's recv",
        "Gloo's recv",
        "recv beside one",
        "moving",
        "evaluating",
        "no answer",
    ],
)
def test_no_deadlock_is_certain_while_one_rank_could_end_it(doubt):
    assert outcome([doubt, process(1, pending(name="broadcast")), *waiting([2, 3])])[0] == "hang"


def test_a_collective_that_all_have_entered_blames_nobody():
    finding = diagnosis.of_collectives(waiting(range(4)))
    assert (finding.kind, finding.ranks) == ("hang", []) and "suspect the network" in finding.text


def test_a_member_that_is_gone_is_no_deadlock():
    finding = diagnosis.of_collectives(waiting(range(3)))
    assert (finding.kind, finding.ranks) == ("hang", []) and finding.text.endswith("has left the group")


def test_inputs_of_different_sizes_are_no_mismatch_where_they_are_allowed():
    ranks = [process(rank, pending(name="all_to_all", shapes=[[rank]])) for rank in range(4)]
    assert outcome(ranks) == ("hang", [])


def test_shapes_of_one_size_are_no_mismatch():
    scalar = process(0, pending(shapes=[[]]))
    assert outcome([scalar, *waiting([1, 2, 3], pending(shapes=[[1]]))]) == ("hang", [])
    assert outcome([scalar, *waiting([1, 2], pending(shapes=[[1]])), process(3, at=READING)]) == ("hang", [3])


def test_a_slow_collective_of_one_group_keeps_those_who_wait_for_it_from_a_deadlock():
    pair = WORLD | {"1/2": 2}
    assert outcome([*waiting(range(2)), *waiting([2, 3], pending(group="1/2"), groups=pair)])[0] == "hang"


def test_ranks_that_all_work_by_themselves_are_no_hang():
    assert outcome([process(rank, at=READING, condition="busy") for rank in range(4)]) is None


@pytest.mark.parametrize(("at", "expected"), [(READING, None), (BACKWARD, ("hang", [3])), (C10D, ("hang", [3]))])
def test_ranks_that_compute_on_after_an_asynchronous_collective_wait_for_nobody(at, expected):
    assert outcome([*waiting(range(3), at=at, condition="busy"), process(3, at=READING, condition="busy")]) == expected


def test_a_gpu_that_is_waited_for_counts_although_it_spins():
    at = stack(("/work/train.py", 9, "main", "print(loss.item())"))
    waits = [pending(backend="nccl", name="all_reduce_barrier"), *[pending(backend="nccl")] * 3]
    finding = diagnosis.of_collectives([process(n, each, at=at, condition="busy") for n, each in enumerate(waits)])
    assert (finding.kind, finding.ranks) == ("deadlock", [0]) and "in barrier 4,812" in finding.text


def test_jobs_that_each_rank_runs_by_itself_are_not_compared():
    def job(rank, name):
        return [process(n, pending(name=name), groups={"0/0": 2})._replace(rank=rank) for n in range(2)]

    assert outcome([*job(0, "barrier"), *job(1, "all_reduce")]) == ("hang", [])


def test_a_process_of_torchrun_is_named_by_both_of_its_ranks():
    processes = [each._replace(rank=each.number // 2) for each in [*waiting(range(3)), process(3, at=READING)]]
    finding = diagnosis.of_collectives(processes)
    assert finding.ranks == [1] and finding.text.startswith("rank 3 on node3 (started by gangflow's rank 1) never")


def plain(rank, at, is_idle=True):
    return Process(rank, rank, "a", "asleep" if is_idle else "busy", at, is_idle=is_idle)


def test_with_no_recorder_the_stacks_and_the_cpu_tell():
    elsewhere = stack(("/work/train.py", 5, "<module>", "sock.recv(1)"))
    assert diagnosis.of_silence([plain(0, C10D), plain(1, "", is_idle=False)], 60).ranks == [1]
    assert diagnosis.of_silence([plain(0, elsewhere), plain(1, READING), plain(2, elsewhere)], 60).ranks == [1]
    assert diagnosis.of_silence([plain(0, ""), plain(1, "")], 60).ranks == []
    assert diagnosis.of_silence([plain(0, elsewhere), plain(1, "", is_idle=False)], 60) is None


def test_a_timeout_is_blamed_on_the_survivor_that_has_longest_entered_nothing():
    survivors = [process(1, pending()), process(2, at=READING, seconds=1), process(3, at=READING, seconds=30)]
    assert diagnosis.of_timeout([plain(0, ""), *survivors]).ranks == [3]
    assert diagnosis.of_timeout(survivors[:1]) is None


def test_a_mismatch_that_some_ranks_have_got_past_is_a_deadlock_too():
    past = waiting(range(3), pending(number=4813), finished=[pending(shapes=[[1]])])
    finding = diagnosis.of_collectives([*past, process(3, pending())])
    assert (finding.kind, finding.ranks) == ("deadlock", [3])
    assert "of shape [4] at train.py:20; ranks 0-2 entered all-reduce 4,812 of shape [1]" in finding.text


def test_a_crash_of_a_mismatch_is_blamed_on_the_rank_whose_collective_differed():
    def failed(rank, **fields):
        return process(rank, at="", condition="ended", finished=[pending(number=1), pending(**fields)])

    assert diagnosis.of_mismatch([failed(0), failed(1, shapes=[[9]]), failed(3)], True).ranks == [1]
    assert diagnosis.of_mismatch([failed(0), failed(1), failed(3)], True) is None
    assert diagnosis.of_mismatch([failed(1, is_unusual=True, seconds=0)], True).ranks == [1]
    assert diagnosis.of_mismatch([failed(1, is_unusual=True, seconds=0)], False) is None
