"""Which ranks the others keep waiting for."""

import random

import pytest

from gangflow.gang.hangs import stragglers
from gangflow.gang.hangs.stragglers import Member


def train(slowness, steps=60, jitter=0.0, buckets=1):
    """The arrivals of ranks whose steps take 1 s times their slowness. Only a step's last collective blocks."""
    choices = random.Random(0)
    times = [[] for _ in slowness]
    began = 0
    for step in range(steps):
        lengths = [factor * choices.uniform(1 - jitter, 1 + jitter) for factor in slowness]
        for own, length in zip(times, lengths, strict=True):
            own += [(step * buckets + n, began + length * (1 - 0.02 * (buckets - 1 - n))) for n in range(buckets)]
        began += max(lengths)
    return {Member(rank, rank): {"g": {"size": len(times), "times": own}} for rank, own in enumerate(times)}


def costs(arrivals):
    return {member.rank: cost for member, cost in stragglers.judge(arrivals, {}).costs.items()}


@pytest.mark.parametrize("slowness", [[1.3, 1], [1, 1, 1.3, 1], [1] * 6 + [1.3] * 2])
@pytest.mark.parametrize("buckets", [1, 10])
def test_slow_ranks_are_found_with_what_they_cost(slowness, buckets):
    expected = {rank: 0.3 / 1.3 for rank, factor in enumerate(slowness) if factor > 1}
    assert costs(train(slowness, jitter=0.02, buckets=buckets)) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("size", [2, 3, 32])
def test_jitter_makes_no_straggler(size):
    assert costs(train([1] * size, steps=200, jitter=0.8)) == {}


def test_a_rank_that_is_late_because_it_waits_for_the_straggler_is_not_one():
    def times(*offsets):
        return [{"size": 2, "times": [(n, 1.3 * n + offset) for n in range(20)]} for offset in offsets]

    pairs = {
        "a": (0, 1, times(1.3, 1)),
        "b": (2, 3, times(1, 1)),
        "c": (0, 2, times(1.3, 1)),
        "d": (1, 3, times(1.3, 1)),
    }
    arrivals = {Member(rank, rank): {} for rank in range(4)}
    for group, (*ranks, both) in pairs.items():
        for rank, each in zip(ranks, both, strict=True):
            arrivals[Member(rank, rank)][group] = each
    assert list(costs(arrivals)) == [0]


def test_a_collective_counts_in_one_round_only_and_a_group_only_when_whole():
    arrivals = train([1, 1, 1.3])
    assert stragglers.judge(arrivals, stragglers.judge(arrivals, {}).judged) == ({}, {})
    assert stragglers.judge(arrivals, {"g": 1000}).costs  # a new group of the same name
    del arrivals[Member(0, 0)]
    assert stragglers.judge(arrivals, {}) == ({}, {})


def test_a_straggler_is_named_and_cleared_only_by_several_rounds_in_a_row():
    named, rounds, seen = {}, [], []
    for is_late in [1, 1, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0]:
        rounds.append({Member(1, 1): 0.2} if is_late else {})
        named = stragglers.named(named, rounds)
        seen.append(len(named))
    assert seen == [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0]
