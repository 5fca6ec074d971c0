"""The launcher's side of a gang, against a scripted leader and back end."""

import pytest

from .harness import (
    GRACE,
    HEARTBEAT_TIMEOUT,
    MEETING_TIMEOUT,
    FakeBackend,
    Member,
    RealSupervisor,
    ScriptedLeader,
    blamed,
)


@pytest.fixture
def backend(world):
    return FakeBackend(world)


@pytest.fixture
def supervisor(backend):
    return RealSupervisor(backend, disruptions=1)


@pytest.fixture
def leader(world, backend, supervisor):
    return backend.leader_up(ScriptedLeader(world))


def test_the_leaders_verdict_is_returned_and_its_agents_are_kept(backend, supervisor, leader):
    leader.started()
    verdict = leader.finish()
    assert supervisor.verdict == verdict
    assert [event["kind"] for event in supervisor.events] == ["started"]
    assert backend.releases == [True]


def test_a_leader_hears_all_news_of_members_before_its_task(world, backend, supervisor):
    old = backend.member_up(Member(world, 1))
    backend.member_down(old, "preempted")
    new = backend.member_up(Member(world, 1))
    leader = backend.leader_up(ScriptedLeader(world))
    expected = [("member_down", old.id), ("member_up", new.id), ("member_up", leader.id), ("assign", None)]
    assert leader.briefing == expected


def test_later_news_of_members_is_passed_on(world, backend, leader):
    member = backend.member_up(Member(world, 1))
    backend.member_down(member, "preempted")
    assert leader.briefing[-2:] == [("member_up", member.id), ("member_down", member.id)]


def test_it_reconnects_from_the_last_event_that_it_has(world, leader):
    leader.started()
    leader.disconnect()
    world.advance(1)
    assert leader.acknowledged == [leader.offset]
    assert leader.asked_offsets == [0, leader.offset]


def test_the_next_task_takes_over_the_open_channel(backend, leader):
    leader.finish()
    following = RealSupervisor(backend, task="next-1")
    backend.leader_up(leader)
    verdict = leader.finish(task="next-1")
    assert following.verdict == verdict
    assert leader.asked_offsets == [0]


def test_events_of_another_task_or_run_are_passed_over(supervisor, leader):
    leader.started(task="earlier-1")
    leader.finish(task="earlier-1")
    leader.finish(run="0")
    assert not supervisor.events
    assert not supervisor.has_ended


def test_a_verdict_from_before_a_resume_is_passed_over(world, backend):
    supervisor = RealSupervisor(backend, since=1)
    leader = backend.leader_up(ScriptedLeader(world))
    leader.finish(attempt=0)
    assert not supervisor.has_ended
    leader.finish(attempt=1)
    assert supervisor.verdict["attempt"] == 1


@pytest.mark.parametrize("dies_first", [True, False])
def test_a_lost_leaders_attempt_is_ended_and_its_successor_goes_on(world, backend, supervisor, leader, dies_first):
    world.store_start(0)
    leader.started()
    if dies_first:
        leader.die()
    backend.member_down(leader, "preempted")
    world.advance(2)
    successor = backend.leader_up(ScriptedLeader(world))
    assert [blamed(verdict) for verdict in world.verdicts()] == [("preempted", None)]
    assert len(supervisor.events_of("restarting")) == 1
    assert successor.asked_offsets == [0]


def test_a_leader_in_its_grace_period_keeps_its_attempt(world, backend, leader):
    world.store_start(0)
    backend.member_down(leader, "drained", gone=False)
    world.advance(5)
    assert leader.is_connected
    assert not world.verdicts()


def test_a_leaders_replacement_is_told_nothing_until_the_old_one_is_gone(world, backend, leader):
    world.store_start(0)
    backend.member_down(leader, "drained", gone=False)
    successor = backend.leader_up(ScriptedLeader(world))
    leader.disconnect()
    world.advance(5)
    assert leader.is_connected and not successor.is_connected
    assert not world.verdicts()
    leader.die()
    backend.member_down(leader, "drained")
    assert successor.briefing[-2:] == [("member_up", successor.id), ("assign", None)]


def test_a_lost_leaders_last_lines_are_still_heard(backend, supervisor, leader):
    backend.member_down(leader, "preempted")
    verdict = leader.finish()
    assert supervisor.verdict == verdict


def test_a_restart_that_the_lost_leader_announced_is_not_announced_again(world, backend, supervisor, leader):
    leader.restarting(world.store_verdict(0, "drained"))
    leader.die()
    backend.member_down(leader, "drained")
    assert len(supervisor.events_of("restarting")) == 1
    assert "leader is replaced" in supervisor.reasons


def test_a_lost_leader_with_no_budget_left_ends_the_task(world, backend, supervisor, leader):
    world.store_start(0)
    leader.die()
    backend.member_down(leader, "out_of_memory")
    assert blamed(supervisor.verdict) == ("out_of_memory", None)
    assert backend.releases == [False]


@pytest.mark.parametrize("allocation_fails", [True, False])
def test_a_success_that_the_lost_leader_stored_stands(world, backend, supervisor, leader, allocation_fails):
    verdict = world.store_verdict(0)
    leader.die()
    if allocation_fails:
        backend.fail("gang_deleted")
    else:
        backend.member_down(leader, "preempted")
    assert supervisor.verdict == verdict


@pytest.mark.parametrize("seems_lost", [True, False])
def test_a_silent_leader_is_replaced_only_if_the_back_end_agrees(world, backend, supervisor, leader, seems_lost):
    if seems_lost:
        backend.lost.add(leader.id)
    leader.fall_silent()
    world.advance(HEARTBEAT_TIMEOUT - 1)
    assert not backend.replaced
    world.advance(MEETING_TIMEOUT * 2)
    assert set(backend.replaced) == backend.lost
    assert "no channel to the gang's leader" in supervisor.reasons
    assert not supervisor.has_ended


def test_a_leader_that_never_answers_fails_the_start(world, backend, supervisor):
    leader = ScriptedLeader(world)
    leader.fall_silent()
    backend.leader_up(leader)
    world.advance(MEETING_TIMEOUT + 5)
    assert blamed(supervisor.verdict) == ("start_timeout", None)


def test_members_that_the_leader_cannot_reach_fail_the_start(world, backend, supervisor, leader):
    leader.absent = [1]
    world.advance(MEETING_TIMEOUT + 5)
    assert not supervisor.has_ended
    backend.member_up(Member(world, 1))
    world.advance(MEETING_TIMEOUT + 5)
    assert "NetworkPolicy" in supervisor.verdict["cause"]["message"]


def test_a_replacement_that_waits_out_a_long_grace_period_is_not_unreachable(world, backend, supervisor, leader):
    backend.member_down(backend.member_up(Member(world, 1)), "drained", gone=False)
    backend.member_up(Member(world, 1))
    leader.absent = [1]
    world.advance(MEETING_TIMEOUT + 5)
    assert not supervisor.has_ended


def test_a_refusal_fails_the_task(world, backend, supervisor):
    leader = ScriptedLeader(world)
    leader.refusal = "another version"
    backend.leader_up(leader)
    world.advance(2)
    assert blamed(supervisor.verdict) == ("refused", None)


def test_a_failed_allocation_fails_the_task_with_its_first_cause(world, backend, supervisor, leader):
    backend.fail("image_pull")
    backend.fail("gang_deleted")
    world.advance(2)
    assert blamed(supervisor.verdict) == ("image_pull", None)


def test_three_startup_failures_of_one_rank_fail_the_task(world, backend, supervisor):
    for rank in (1, 2, 1, 2, 1):
        assert not supervisor.has_ended
        backend.member_down(Member(world, rank), "agent_lost")
    assert blamed(supervisor.verdict) == ("agent_lost", None)


@pytest.mark.parametrize(("kind", "has_started"), [("preempted", False), ("agent_lost", True)])
def test_disruptions_and_deaths_between_attempts_are_no_startup_failures(
    world, backend, supervisor, leader, kind, has_started
):
    for attempt in range(4):
        backend.member_down(Member(world, 1), kind)
        if has_started:
            leader.started(attempt)
    world.advance(2)
    assert not supervisor.has_ended


def test_a_member_is_replaced_at_the_leaders_request(world, backend, leader):
    member = Member(world, 1)
    leader.ask_to_replace(member)
    assert backend.replaced == [member.id]


def test_retired_pods_are_released_and_others_allocated(backend, supervisor, leader):
    leader.ask_to_retire("/etc/hosts")
    assert "/etc/hosts" in supervisor.reasons
    assert backend.releases == [False]
    assert backend.allocations == 2


def test_agents_that_gave_up_are_allocated_again(backend, supervisor):
    backend.expire()
    assert backend.allocations == 2
    assert not supervisor.has_ended


@pytest.mark.parametrize("has_leader", [False, True])
def test_a_gang_that_gives_way_is_allocated_again_at_no_cost(world, backend, supervisor, has_leader):
    if has_leader:
        backend.leader_up(ScriptedLeader(world))
    backend.give_way()
    assert (backend.allocations, backend.releases) == (2, [False])
    assert [event["text"] for event in supervisor.events] == ["it gives its pods back"]
    assert not supervisor.has_ended


def test_cancelling_halts_the_gang_and_waits_for_its_end(backend, supervisor, leader):
    supervisor.cancel()
    assert leader.was_halted
    assert not backend.releases
    leader.finish()
    assert supervisor.has_ended
    assert backend.releases == [False]


@pytest.mark.parametrize("is_storing", [True, False])
def test_cancelling_waits_beyond_the_grace_period_only_for_files(world, supervisor, leader, is_storing):
    leader.is_storing = is_storing
    supervisor.cancel()
    world.advance(GRACE + 6)
    assert supervisor.has_ended != is_storing


def test_a_late_member_down_does_not_hide_the_replacement(world, backend, supervisor):
    old = backend.member_up(Member(world, 1))
    new = backend.member_up(Member(world, 1))
    backend.member_down(old, "preempted")
    leader = backend.leader_up(ScriptedLeader(world))
    assert ("member_up", new.id) in leader.briefing


def test_the_open_channel_to_an_earlier_leader_is_not_used(world, backend, leader):
    leader.finish()
    RealSupervisor(backend, task="next-1")
    successor = backend.leader_up(ScriptedLeader(world))
    assert successor.asked_offsets == [0]


def test_a_death_that_is_announced_ahead_counts_once(world, backend, supervisor):
    for _ in range(2):
        member = Member(world, 1)
        backend.member_down(member, "disk_eviction", gone=False)
        backend.member_down(member, "disk_eviction")
    assert not supervisor.has_ended
