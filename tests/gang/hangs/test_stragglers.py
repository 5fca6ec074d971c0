"""Which ranks the others keep waiting for."""

import random

import pytest

from gangflow.gang.hangs.samples import Member
from gangflow.gang.hangs.stragglers import Stragglers


class Gang:
    """Ranks whose work takes some seconds times their slowness, with what their probes would report."""

    def __init__(self, *slowness, jitter=0.02, backend="nccl"):
        self.backend, self.slept = backend, [0.0 for _ in slowness]
        self.slowness, self.jitter, self.choices = list(slowness), jitter, random.Random(0)
        self.ranks = range(len(slowness))
        self.clocks, self.waited = [0.0 for _ in slowness], [(0.0, 0.0) for _ in slowness]
        self.groups = [{} for _ in slowness]
        self.last = [None for _ in slowness]  # the arrival from which each has not gone on yet
        self.stragglers = Stragglers()

    def work(self, seconds, *ranks):
        for rank in ranks or self.ranks:
            self.clocks[rank] += seconds * self.slowness[rank] * self.choices.uniform(1 - self.jitter, 1 + self.jitter)

    def enter(self, *ranks, kind=0):
        """Enter a collective, and return when it is complete."""
        ranks = ranks or tuple(self.ranks)
        for rank in ranks:
            self.go_on(rank, False)
            group = self.count(rank, ranks)
            group["collectives"] += 1
            self.last[rank] = (group, group["collectives"], self.clocks[rank], kind)
        return max(self.clocks[rank] for rank in ranks)

    def wait(self, until, *ranks, is_timed=False):
        for rank in ranks or self.ranks:
            if is_timed:
                self.go_on(rank, True)
                ended = max(until, self.clocks[rank])
                self.waited[rank] = (self.waited[rank][0] + ended - self.clocks[rank], ended)
            self.slept[rank] += max(until - self.clocks[rank], 0)
            self.clocks[rank] = max(self.clocks[rank], until)

    def send(self, *pair):
        for rank in pair:
            self.count(rank, self.ranks)
        self.wait(max(self.clocks[rank] for rank in pair), *pair, is_timed=True)

    def count(self, rank, ranks):
        empty = {"size": len(ranks), "operations": 0, "collectives": 0, "arrivals": []}
        group = self.groups[rank].setdefault(f"{self.backend}:{list(ranks)}", empty)
        group["operations"] += 1
        return group

    def go_on(self, rank, ends_in_wait):
        if self.last[rank]:
            group, number, entered, kind = self.last[rank]
            group["arrivals"] = [*group["arrivals"], (number, entered, self.clocks[rank], kind, ends_in_wait)]
            self.last[rank] = None

    def judge(self, silent=None):
        paces = {}
        for rank in self.ranks:
            groups = {key: dict(group) for key, group in self.groups[rank].items()}
            if rank != silent:
                pace = {"began": 0, "waited": self.waited[rank], "groups": groups}
                busy = self.clocks[rank] - self.slept[rank] * (self.backend == "gloo")  # a wait for a GPU spins
                paces[Member(rank, rank)] = pace | {"busy": (busy, self.clocks[rank])}
        self.stragglers.judge(paces, dict.fromkeys(paces, 0))
        return {member.rank: cost for member, cost in self.stragglers.named.items()}

    def train(self, step, rounds=4, steps=20):
        """The costs of all that were named after any round."""
        named = {}
        for _ in range(rounds):
            for _ in range(steps):
                step(self)
            named |= self.judge()
        return named


def blocking(gang):
    gang.work(1)
    gang.wait(gang.enter(), is_timed=True)


def on_gpu(gang):
    gang.work(1)
    gang.wait(gang.enter())


def ddp(gang):
    """Its buckets are all of one size, and far apart."""
    gang.work(0.3)
    for _ in range(7):
        gang.work(0.1)
        complete = gang.enter()
    gang.wait(complete)


def overlapped(gang):
    gang.work(1)
    gang.wait(vars(gang).get("complete", 0), is_timed=True)
    gang.complete = gang.enter()


def prefetching(gang):
    gang.work(1)
    complete = gang.enter()
    gang.wait(vars(gang).get("complete", 0), is_timed=True)
    gang.complete = complete


def never_waiting(gang):
    gang.work(1)
    gang.enter()


def pipeline(gang):
    for _ in range(4):
        for stage in gang.ranks:
            gang.work(0.25, stage)
            if stage + 1 in gang.ranks:
                gang.send(stage, stage + 1)


STEPS = [blocking, on_gpu, ddp, overlapped, prefetching]


@pytest.mark.parametrize("slowness", [[1.3, 1], [1, 1, 1.3, 1], [1] * 6 + [1.3] * 2])
@pytest.mark.parametrize("step", STEPS)
def test_slow_ranks_are_named_with_what_they_cost(slowness, step):
    expected = {rank: 0.3 / 1.3 for rank, factor in enumerate(slowness) if factor > 1}
    assert Gang(*slowness).train(step) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("step", STEPS)
def test_a_rank_that_costs_under_a_tenth_is_not_named_however_far_behind_it_falls(step):
    assert Gang(1, 1.07, 1).train(step, rounds=8) == {}


def test_what_a_rank_computes_between_a_collective_and_a_native_wait_is_no_waiting():
    def step(gang):
        gang.work(0.5)
        complete = gang.enter()
        gang.work(0.5)
        gang.wait(complete)

    assert Gang(1, 1.05, 1, backend="gloo").train(step, rounds=8) == {}
    assert Gang(1, 1.3, 1, backend="gloo").train(step) == pytest.approx({1: 0.3 / 1.3}, abs=0.02)


@pytest.mark.parametrize("step", [overlapped, prefetching, never_waiting])
@pytest.mark.parametrize("jitter", [0.001, 0.02])
def test_a_rank_that_merely_runs_behind_is_not_named(step, jitter):
    gang = Gang(1, 1, jitter=jitter)
    gang.clocks[1] = 0.5
    assert gang.train(step, rounds=8) == {}


@pytest.mark.parametrize("size", [2, 3, 32])
@pytest.mark.parametrize("step", [blocking, on_gpu])
def test_jitter_makes_no_straggler(size, step):
    assert Gang(*[1] * size, jitter=0.8).train(step, steps=100) == {}


def test_a_pipelines_slow_stage_is_named_and_not_those_that_it_makes_late():
    assert Gang(1, 1, 1, 1).train(pipeline) == {}
    assert Gang(1, 1.3, 1, 1).train(pipeline) == pytest.approx({1: 0.3 / 1.3}, abs=0.02)


def test_a_worker_is_no_straggler_for_the_rank_that_serves_it():
    assert Gang(0.01, 1).train(pipeline) == {}


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_rank_that_is_late_because_it_waits_for_the_straggler_is_not_one(is_timed):
    def step(gang):
        gang.work(1)
        for pair in [(0, 1), (2, 3), (0, 2), (1, 3)]:
            gang.wait(gang.enter(*pair), *pair, is_timed=is_timed)

    assert list(Gang(1.3, 1, 1, 1).train(step)) == [0]


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_slow_node_is_named_if_a_step_outlasts_a_round_and_cleared_if_its_group_falls_silent(is_timed):
    def within_nodes(gang):
        gang.work(1)
        for pair in [(0, 1), (2, 3)]:
            gang.wait(gang.enter(*pair), *pair, is_timed=is_timed)

    gang = Gang(1.3, 1.3, 1, 1)
    for _ in range(10):
        gang.train(within_nodes, rounds=2)
        for bucket in range(10):
            for pair in [(0, 2), (1, 3)]:
                gang.wait(gang.enter(*pair, kind=bucket + 1), *pair, is_timed=is_timed)
        named = gang.train(within_nodes, rounds=1)
    assert named == pytest.approx({0: 0.3 / 1.3, 1: 0.3 / 1.3}, abs=0.02)
    gang.train(within_nodes, rounds=20)
    assert gang.judge() == {}


def test_a_rank_that_is_late_only_for_an_occasional_save_in_a_group_of_its_own_is_not_named():
    gang = Gang(1, 1, 1)
    for _ in range(6):
        assert gang.train(blocking, rounds=8) == {}
        gang.work(10, 0)
        for _ in range(10):
            gang.wait(gang.enter(0, 1), 0, 1, is_timed=True)


def test_a_save_that_is_under_way_at_the_end_of_a_round_counts_in_the_next_alone():
    def step(gang):
        gang.work(1)
        gang.wait(gang.enter() + 1, is_timed=True)  # a slow network

    gang = Gang(1.5, 1, 1)
    gang.train(step, rounds=1)
    gang.slowness[0] = 1
    for _ in range(20):
        step(gang)
    gang.work(100, 0)
    assert gang.judge() == gang.train(step) == {}


def test_a_collective_counts_in_one_round_only_and_a_group_only_when_whole():
    gang = Gang(1, 1, 1.3)
    assert gang.train(on_gpu, rounds=2) == {}
    assert [gang.judge() for _ in range(3)] == [{}] * 3
    for _ in range(20):
        on_gpu(gang)
    assert (gang.judge(silent=0), list(gang.judge())) == ({}, [2])


def test_a_group_that_is_made_anew_under_its_name_is_judged_again():
    gang = Gang(1, 1.3)
    gang.train(on_gpu, rounds=1, steps=200)
    gang.groups = [{}, {}]
    assert list(gang.train(on_gpu, rounds=2)) == [1]


def test_a_straggler_is_named_and_cleared_only_by_several_rounds_in_a_row():
    gang, seen = Gang(1, 1), []
    for is_late in [1, 1, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0]:
        gang.slowness[1] = 1.3 if is_late else 1
        seen.append(len(gang.train(blocking, rounds=1)))
    assert seen == [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0]
