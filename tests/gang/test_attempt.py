"""One attempt, seen through its leader: the barrier, blame, time limits and servers."""

import itertools

import pytest

from .harness import HEARTBEAT_TIMEOUT, ScriptedGang, blamed

ORDERS = list(itertools.permutations(range(3)))


@pytest.mark.parametrize("order", ORDERS)
def test_the_barrier_opens_when_the_last_rank_is_ready(world, order):
    gang = ScriptedGang(world)
    for rank in order:
        assert [member.orders for member in gang] == [["prepare"]] * 3
        gang[rank].ready()
    assert [member.orders for member in gang] == [["prepare", "go"]] * 3


@pytest.mark.parametrize("order", ORDERS)
def test_success_waits_for_every_result(world, order):
    gang = ScriptedGang(world).run()
    for rank in order:
        assert not world.verdicts()
        gang[rank].succeed()
    assert gang.verdict["cause"] is None
    assert [result["rank"] for result in gang.verdict["results"]] == [0, 1, 2]
    assert world.verdicts() == [gang.verdict]


def test_a_failure_before_the_barrier_starts_nobody(world):
    gang = ScriptedGang(world)
    gang[1].report("exception")
    gang.run()
    gang.wind_down()
    assert gang[0].orders == ["prepare", "stop"]
    assert blamed(gang.verdict) == ("exception", 1)


def test_a_rank_that_never_loads_is_named_and_then_blamed(world):
    gang = ScriptedGang(world, start_timeout=60)
    gang[0].ready()
    gang[2].ready()
    world.advance(59)
    assert "ranks [1] are still loading" in gang.launcher.reasons
    assert gang[0].orders == ["prepare"]
    world.advance(1)
    gang.wind_down()
    assert blamed(gang.verdict) == ("start_timeout", 1)


@pytest.mark.parametrize("order", ORDERS)
def test_blame_does_not_depend_on_who_speaks_first(world, order):
    gang = ScriptedGang(world).run()
    kinds = ["peer_lost", "exception", "out_of_memory"]
    for rank in order:
        gang[rank].fail(kinds[rank])
    world.advance(1)
    assert blamed(gang.verdict) == ("out_of_memory", 2)
    assert sorted(other["rank"] for other in gang.verdict["bystanders"]) == [0, 1]


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
def test_among_equal_failures_the_first_is_blamed(world, first, second):
    gang = ScriptedGang(world).run()
    gang[first].fail()
    gang[second].fail()
    gang.wind_down()
    assert blamed(gang.verdict) == ("exception", first)


def test_the_stop_waits_while_only_bystanders_have_spoken(world):
    gang = ScriptedGang(world).run()
    gang[0].fail("peer_lost")
    world.advance(0.5)
    assert "stop" not in gang[1].orders
    gang[2].fail()
    world.advance(0.05)
    assert gang[1].orders[-1] == "stop"


def test_a_failed_attempt_has_no_verdict_until_every_rank_has_ended(world):
    gang = ScriptedGang(world).run()
    gang[0].fail()
    gang[1].succeed()
    world.advance(30)
    assert not world.verdicts()
    gang[2].stopped()
    assert blamed(gang.verdict) == ("exception", 0)


@pytest.mark.parametrize("order", list(itertools.permutations(["connection ends", "member_down", "bystander"])))
def test_the_back_end_explains_a_lost_member_in_any_order(world, order):
    gang = ScriptedGang(world).run()
    actions = {
        "connection ends": gang[1].die,
        "member_down": lambda: gang.launcher.member_down(gang[1], "preempted"),
        "bystander": lambda: gang[2].fail("peer_lost"),
    }
    for name in order:
        actions[name]()
    gang.wind_down()
    assert blamed(gang.verdict) == ("preempted", 1)


def test_the_verdict_waits_for_a_late_member_down(world):
    gang = ScriptedGang(world).run()
    gang[1].memory = [900e6, 1000e6]
    world.advance(2)
    gang[1].die()
    gang.wind_down()
    world.advance(8)
    gang.launcher.member_down(gang[1], "out_of_memory")
    assert blamed(gang.verdict) == ("out_of_memory", 1)
    assert "900 MB" in gang.verdict["cause"]["message"]


def test_the_verdict_does_not_wait_for_ever_for_a_member_down(world):
    gang = ScriptedGang(world).run()
    gang[1].die()
    gang.wind_down()
    world.advance(11)
    assert blamed(gang.verdict) == ("agent_lost", 1)


def test_with_no_launcher_the_verdict_waits_for_no_member_down(world):
    gang = ScriptedGang(world).run()
    gang.launcher.disconnect()
    gang[1].terminating()
    gang.wind_down()
    assert blamed(world.verdicts()[0]) == ("pod_deleted", 1)


def test_a_member_down_does_not_replace_a_failure_that_the_rank_reported(world):
    gang = ScriptedGang(world).run()
    gang[1].report("exception")
    gang.launcher.member_down(gang[1], "preempted")
    gang.wind_down()
    assert blamed(gang.verdict) == ("exception", 1)


def test_a_member_lost_after_its_result_spoils_nothing(world):
    gang = ScriptedGang(world).run()
    gang[1].succeed()
    gang[1].die()
    gang[0].succeed()
    gang[2].succeed()
    assert gang.verdict["cause"] is None


def test_a_silent_member_is_a_lost_node(world):
    gang = ScriptedGang(world).run()
    gang[2].fall_silent()
    world.advance(HEARTBEAT_TIMEOUT - 1)
    assert gang[0].orders[-1] == "go"
    world.advance(3)
    gang.wind_down()
    assert blamed(gang.verdict) == ("node_lost", 2)


def test_a_timeout_raises_an_alarm_then_stops_and_blames_the_straggler(world):
    gang = ScriptedGang(world, timeout=30)
    world.advance(10)
    gang.run()
    gang[1].stack = "reading data"
    world.advance(29.5)
    assert gang[0].orders[-1] == "go"
    world.advance(1)
    assert gang[0].orders[-1] == "alarm"
    world.advance(3)
    gang.wind_down()
    assert blamed(gang.verdict) == ("timeout", 1)


def test_a_step_that_returns_on_its_alarm_may_finish_saving(world):
    gang = ScriptedGang(world, size=1, timeout=5).run()
    world.advance(6)
    gang[0].saving()
    world.advance(30)
    assert gang[0].orders[-1] == "alarm"
    gang.succeed()
    assert gang.verdict["cause"] is None


def test_a_stall_is_counted_from_the_last_progress_of_any_rank(world):
    gang = ScriptedGang(world, stall_timeout=10).run()
    gang[2].stack = "reading data"
    for _ in range(5):
        world.advance(8)
        gang[0].progress += 1
    world.advance(10)
    assert gang[0].orders[-1] == "go"
    world.advance(3)
    gang.wind_down()
    assert blamed(gang.verdict) == ("stalled", 2)


def test_waiting_for_the_launcher_is_no_stall(world):
    gang = ScriptedGang(world, stall_timeout=10).run()
    gang[1].is_blocked = True
    world.advance(30)
    assert gang[0].orders[-1] == "go"


def test_saving_is_no_stall_but_lingering_is(world):
    gang = ScriptedGang(world, size=1, stall_timeout=10).run()
    gang[0].saving()
    world.advance(30)
    assert gang[0].orders[-1] == "go"
    gang[0].lingering()
    world.advance(12)
    assert gang[0].orders[-1] == "stop"


def test_a_collective_that_timed_out_comes_with_the_stacks(world):
    gang = ScriptedGang(world).run()
    gang[1].stack = "reading data"
    gang[0].fail("nccl_timeout")
    gang.wind_down()
    assert gang.verdict["cause"]["stacks"]["1"] == "reading data"


@pytest.mark.parametrize("end", ["stopped", "die"])
def test_servers_are_dismissed_once_the_workers_have_returned(world, end):
    gang = ScriptedGang(world, servers=1).run()
    gang[0].succeed()
    assert gang[2].orders[-1] == "go"
    gang[1].succeed()
    assert gang[2].orders[-1] == "stop"
    getattr(gang[2], end)()
    assert gang.verdict["cause"] is None


def test_servers_are_dismissed_although_an_earlier_worker_lingers(world):
    gang = ScriptedGang(world, servers=1).run()
    gang[0].saving()
    gang[0].lingering()
    gang[1].succeed()
    assert gang[2].orders[-1] == "stop"


def job_of(obeys_never=True, **fields):
    """A manifest's job of a master, a worker and a server."""
    role = {"replicas": 1, "command": [], "variables": [], "peers": [], "deciding": 0, "is_server": False}
    role |= {"finishing": None, "restart_policy": "OnFailure", **fields}
    roles = [role | {"deciding": 1}, role, role | {"is_server": True}]
    return {"roles": roles, "defaults": {}, "obeys_never": obeys_never}


@pytest.mark.parametrize(
    ("end", "finishing", "timeout"),
    [("succeed", None, None), ("fail", None, None), (None, 400, None), (None, None, 400)],
)
def test_a_jobs_worker_finishes_with_its_server_after_the_master_and_cannot_fail_it(world, end, finishing, timeout):
    gang = ScriptedGang(world, job=job_of(finishing=finishing), timeout=timeout).run()
    gang[0].succeed()
    world.advance(399)
    assert gang[1].orders[-1] == gang[2].orders[-1] == "go" and not world.verdicts()
    if end:
        getattr(gang[1], end)()
    else:
        world.advance(2)
        assert gang[1].orders[-1] == "stop"
        gang[1].stopped()
    assert gang[2].orders[-1] == "stop"
    gang[2].stopped()
    assert gang.verdict["cause"] is None


@pytest.mark.parametrize(
    ("restart_policy", "obeys_never", "code", "is_retried"),
    [
        ("ExitCode", False, 1, False),
        ("ExitCode", True, 137, True),
        ("Never", True, 137, False),
        ("Never", False, 1, True),
    ],
)
def test_the_restart_policy_of_a_jobs_culprit_may_forbid_a_retry(world, restart_policy, obeys_never, code, is_retried):
    gang = ScriptedGang(world, job=job_of(obeys_never, restart_policy=restart_policy), retries=1).run()
    gang[0].fail("peer_lost", exit_code=1)
    gang[1].fail("exit_code", exit_code=code)
    gang.wind_down()
    assert blamed(world.verdicts()[0]) == ("exit_code", 1)
    assert (gang[2].orders.count("prepare") == 2) == is_retried


def test_a_server_that_fails_early_is_blamed_with_its_role(world):
    gang = ScriptedGang(world, servers=1).run()
    gang[2].fail()
    gang.wind_down()
    assert blamed(gang.verdict) == ("exception", 2)
    assert gang.verdict["cause"]["role"] == "ps 0"


def test_the_verdict_has_the_seconds_of_each_phase(world):
    gang = ScriptedGang(world, present=2)
    world.advance(7)
    gang[2].join(gang.leader)
    world.advance(3)
    gang.run()
    world.advance(5)
    gang.succeed()
    phases = [gang.verdict["usage"][name] for name in ("waiting", "startup", "code")]
    assert phases == pytest.approx([7, 3, 5], abs=0.05)


def test_a_server_is_not_dismissed_from_an_attempt_that_has_failed(world):
    gang = ScriptedGang(world, servers=1).run()
    gang[0].saving()
    gang[0].fail("peer_lost")
    gang[1].succeed()
    gang[2].fail("out_of_memory")
    world.advance(1)
    assert blamed(gang.verdict) == ("out_of_memory", 2)


def test_a_failure_while_stacks_are_collected_is_not_taken_for_a_stall(world):
    gang = ScriptedGang(world, stall_timeout=10).run()
    gang[1].stack = None
    world.advance(13)
    gang[1].fail("out_of_memory")
    world.advance(5)
    gang.wind_down()
    assert blamed(gang.verdict) == ("out_of_memory", 1)


def test_an_attempt_whose_start_cannot_be_stored_starts_nobody(world):
    gang = ScriptedGang(world, present=2)
    world.store.is_broken = True
    gang[2].join(gang.leader)
    world.store.is_broken = False
    gang.run().wind_down()
    assert gang[0].orders == ["prepare", "stop"]
    assert blamed(gang.verdict) == ("store", None)
