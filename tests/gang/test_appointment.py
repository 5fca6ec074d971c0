"""Which agent the launcher of a gang with spares asks to lead."""

import pytest

from .harness import HEARTBEAT_TIMEOUT, MEETING_TIMEOUT, FakeBackend, Member, RealSupervisor, ScriptedLeader, blamed


@pytest.fixture
def backend(world):
    return FakeBackend(world)


@pytest.fixture
def supervisor(backend):
    return RealSupervisor(backend, size=2, spares=1, disruptions=2)


def agents(world, backend, *nodes):
    return [backend.leader_up(ScriptedLeader(world, slot, node)) for slot, node in enumerate(nodes)]


def test_the_first_agent_that_is_up_leads_and_stays_the_leader(world, backend, supervisor):
    second = backend.leader_up(ScriptedLeader(world, 1))
    first = backend.leader_up(ScriptedLeader(world, 0))
    world.advance(5)
    assert second.is_connected and not first.terms


def test_a_lost_leader_is_followed_by_an_agent_on_another_node_with_a_later_term(world, backend, supervisor):
    old, neighbour, other = agents(world, backend, "a", "a", "b")
    other.led_by = old.id
    world.store_start(0)
    old.die()
    backend.member_down(old, "node_lost")
    assert other.is_connected and not neighbour.terms
    assert other.terms[0] > old.terms[0]
    assert [blamed(verdict) for verdict in world.verdicts()] == [("node_lost", None)]


def test_a_leader_that_resigns_is_followed_before_its_pod_is_gone(world, backend, supervisor):
    old, new, _ = agents(world, backend, "a", "b", "c")
    backend.member_down(old, "drained", gone=False)
    world.advance(5)
    assert not new.terms
    old.resign()
    assert new.is_connected and not old.is_connected


def test_the_leaders_own_replacement_does_not_lead_and_so_takes_no_rank_from_a_spare(world, backend, supervisor):
    old, new, _ = agents(world, backend, "a", "b", "c")
    backend.member_down(old, "drained", gone=False)
    replacement = backend.leader_up(ScriptedLeader(world, 0, "d"))
    old.resign()
    assert new.is_connected and not replacement.terms


def test_a_pod_that_has_yet_to_find_its_leader_is_not_appointed_over_it(world, backend):
    world.records.begin("train-1", {"attempt": 0, "time": 0, "members": [{}] * 2, "slots": [2, 1]})
    RealSupervisor(backend, size=2, spares=1)
    newcomer = backend.leader_up(ScriptedLeader(world, 0))
    world.advance(1)
    leader = backend.leader_up(ScriptedLeader(world, 2))
    assert leader.is_connected and not newcomer.terms


def test_a_spare_that_keeps_dying_between_attempts_ends_nothing(world, backend, supervisor):
    leader, _ = agents(world, backend, "a", "b")
    for _ in range(5):
        backend.member_down(backend.member_up(Member(world, 2)), "out_of_memory")
    assert leader.finish() == supervisor.verdict


def test_the_leader_of_an_adopted_gang_is_found_and_keeps_its_attempt(world, backend, supervisor):
    world.store_start(0)
    leader = ScriptedLeader(world, 2)
    member = ScriptedLeader(world, 0)
    member.led_by = leader.id
    backend.leader_up(member)
    world.advance(3)
    backend.leader_up(leader)
    world.advance(3)
    assert leader.is_connected and not member.is_connected
    assert not world.verdicts()


def test_a_candidate_that_is_lost_before_it_leads_ends_no_attempt(world, backend, supervisor):
    world.store_start(0)
    member = ScriptedLeader(world, 0)
    member.led_by = "someone"
    backend.leader_up(member)
    member.die()
    backend.member_down(member, "preempted")
    world.advance(3)
    assert not world.verdicts()


def test_a_spare_that_keeps_dying_does_not_end_a_running_attempt(world, backend, supervisor):
    [leader] = agents(world, backend, "a")
    leader.started()
    for _ in range(5):
        backend.member_down(backend.member_up(Member(world, 2)), "out_of_memory")
    assert leader.finish() == supervisor.verdict


def test_a_spare_that_the_leader_never_reaches_is_replaced(world, backend, supervisor):
    [leader] = agents(world, backend, "a")
    leader.started()
    spare = backend.member_up(Member(world, 2))
    leader.absent = [2]
    world.advance(MEETING_TIMEOUT - 5)
    assert not backend.replaced
    world.advance(10)
    assert backend.replaced == [spare.id]
    assert leader.finish() == supervisor.verdict


def test_a_member_that_was_lost_with_the_leader_is_replaced(world, backend, supervisor):
    old, neighbour, new = agents(world, backend, "a", "a", "b")
    old.started()
    old.die()
    backend.member_down(old, "node_lost")
    new.absent = [1]
    world.advance(HEARTBEAT_TIMEOUT + 5)
    assert backend.replaced == [neighbour.id]
