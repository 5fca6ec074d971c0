"""A leader's life: restarts, the launcher's comings and goings, and taking over from another leader."""

import pytest

from .harness import HEARTBEAT_TIMEOUT, PATIENCE, Launcher, Member, RealLeader, ScriptedGang, blamed, task_spec


@pytest.mark.parametrize("in_pod", [True, False])
def test_no_attempt_begins_until_every_member_is_there(world, in_pod):
    gang = ScriptedGang(world, present=2, in_pod=in_pod)
    world.advance(5)
    assert gang[0].orders == []
    assert gang[0].was_told_to_preload == in_pod
    gang[2].join(gang.leader)
    assert [member.attempts for member in gang] == [[(0, True)]] * 3


@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_replacement_gets_ready_while_the_old_member_saves_and_starts_after_it(world, is_relayed):
    gang = ScriptedGang(world, size=2, disruptions=1, is_relayed=is_relayed).run()
    gang.launcher.member_down(gang[1], "drained", gone=False)
    new = Member(world, 1).join(gang.leader)
    world.advance(2)
    gang[0].stopped()
    world.advance(5)
    assert new.was_told_to_preload != is_relayed  # the relay is kept free for the last save
    assert not world.verdicts() and not new.orders
    gang[1].stopped()
    gang[1].die()
    assert [number for number, _ in new.attempts] == [1]


def test_retries_end_with_their_budget(world):
    gang = ScriptedGang(world, size=1, retries=2, in_pod=False)
    for _ in range(3):
        assert not gang.verdict
        gang.run()[0].fail()
        world.advance(2)
    assert gang[0].attempts == [(0, False), (1, False), (2, True)]
    assert [event["wait"] for event in gang.launcher.events_of("restarting")] == [0, 1]
    assert gang.verdict["attempt"] == 2


def test_a_retry_waits_as_long_as_it_was_told(world):
    gang = ScriptedGang(world, size=1, retries=1, wait=30).run()
    gang[0].fail()
    world.advance(29)
    assert len(gang[0].attempts) == 1
    world.advance(2)
    assert len(gang[0].attempts) == 2


def test_a_disruption_restarts_with_the_replacement_and_uses_no_retry(world):
    gang = ScriptedGang(world, disruptions=1, wait=30).run()
    gang.launcher.member_down(gang[1], "preempted")
    gang.wind_down()
    assert len(gang[0].attempts) == 1
    gang.replace(1)
    gang.run().succeed()
    assert gang.verdict["attempt"] == 1
    assert gang.verdict["cause"] is None


def test_a_replacement_that_comes_and_goes_is_no_part_of_the_attempt(world):
    gang = ScriptedGang(world).run()
    gang[1].succeed()
    gang[1].die()
    gang.replace(1)
    gang[1].die()
    gang[0].succeed()
    gang[2].succeed()
    assert gang.verdict["cause"] is None


def test_a_halt_stops_the_attempt_and_begins_no_other(world):
    gang = ScriptedGang(world, retries=3, disruptions=3).run()
    gang.launcher.halt()
    gang.wind_down()
    assert gang[0].orders == ["prepare", "go", "stop"]
    assert [blamed(verdict) for verdict in world.verdicts()] == [("stopped", None)]
    assert blamed(gang.verdict) == ("stopped", None)
    assert not gang.launcher.events_of("restarting")


def test_a_halt_ends_the_wait_for_members(world):
    gang = ScriptedGang(world, present=2)
    gang.launcher.halt()
    assert blamed(gang.verdict) == ("stopped", None)
    assert not world.verdicts()


def test_a_halt_ends_the_wait_for_a_retry(world):
    gang = ScriptedGang(world, size=1, retries=1, wait=30).run()
    gang[0].fail()
    gang.launcher.halt()
    assert blamed(gang.verdict) == ("stopped", None)
    assert len(gang[0].attempts) == 1


@pytest.mark.parametrize("acknowledges", [True, False])
def test_a_launcher_that_reconnects_gets_each_event_once(world, acknowledges):
    gang = ScriptedGang(world).run()
    gang.launcher.acknowledges = acknowledges
    gang[1].print("before")
    gang.launcher.disconnect()
    gang[1].print("meanwhile")
    gang.launcher.connect(gang.leader).assign(gang.spec)
    gang[1].print("after")
    assert gang.launcher.lines == ["before", "meanwhile", "after"]
    assert gang[1].orders == ["prepare", "go"]


def test_a_new_launcher_displaces_the_old_and_gets_what_was_not_acknowledged(world):
    gang = ScriptedGang(world).run()
    gang[1].print("acknowledged")
    gang.launcher.acknowledges = False
    gang[1].print("not acknowledged")
    new = Launcher(world).connect(gang.leader)
    assert not gang.launcher.is_connected
    assert new.lines == ["not acknowledged"]


def test_a_finished_task_that_is_assigned_again_does_not_run_again(world):
    gang = ScriptedGang(world).run()
    gang.succeed()
    gang.launcher.assign(gang.spec)
    assert [event["verdict"] for event in gang.launcher.events_of("finished")] == world.verdicts() * 2
    assert len(gang[0].attempts) == 1


def test_a_task_that_is_assigned_early_follows_the_present_one(world):
    gang = ScriptedGang(world).run()
    gang.launcher.assign(task_spec(task="next-1"))
    gang.succeed()
    gang.run().succeed()
    assert [event["task"] for event in gang.launcher.events_of("finished")] == ["train-1", "next-1"]


def test_a_launcher_of_another_version_is_refused(world):
    gang = ScriptedGang(world)
    assert Launcher(world).connect(gang.leader, version=0).was_refused
    assert gang.launcher.is_connected


@pytest.mark.parametrize("comes_back", [True, False])
def test_the_next_launcher_is_asked_to_replace_a_silent_member_unless_it_is_back(world, comes_back):
    gang = ScriptedGang(world).run()
    gang.launcher.disconnect()
    gang[1].fall_silent()
    world.advance(HEARTBEAT_TIMEOUT + 2)
    if comes_back:
        gang[1].process.is_cut_off = False
        gang[1].join(gang.leader)
    gang.launcher.connect(gang.leader)
    assert gang.launcher.asked_to_replace == ([] if comes_back else [gang[1].id])


def test_a_new_leader_learns_its_task_from_a_member_and_ends_the_open_attempt(world):
    world.store_start(0)
    leader = RealLeader(world, size=2)
    Member(world, 0).join(leader)
    survivor = Member(world, 1)
    survivor.last_task = task_spec(2, disruptions=1)
    survivor.join(leader)
    assert [blamed(verdict) for verdict in world.verdicts()] == [("node_lost", 0)]
    assert survivor.attempts == [(1, True)]


def test_a_leader_that_finds_its_attempt_claimed_starts_nobody_and_leaves(world):
    gang = ScriptedGang(world, present=2)
    world.store_start(0)
    gang[2].join(gang.leader)
    gang.run().wind_down()
    assert gang[0].orders == ["prepare", "stop"]
    assert not world.verdicts()
    assert gang.leader.outcome == "wants a successor"


def test_a_leader_that_was_given_up_announces_no_success(world):
    gang = ScriptedGang(world).run()
    standing = world.store_verdict(0, "node_lost")
    gang.succeed()
    assert not gang.verdict
    assert world.verdicts() == [standing]
    assert gang.leader.outcome == "wants a successor"


def test_a_terminated_leader_concludes_its_attempt_and_leaves_the_next_to_its_successor(world):
    gang = ScriptedGang(world, disruptions=1).run()
    gang.launcher.member_down(gang[0], "drained", gone=False)
    gang.leader.terminate()
    assert not gang.leader.outcome
    gang.wind_down()
    assert [blamed(verdict) for verdict in world.verdicts()] == [("drained", 0)]
    assert gang.leader.outcome == "wants a successor"
    assert gang[1].orders == ["prepare", "go", "stop"]


def test_a_store_that_fails_ends_the_task(world):
    gang = ScriptedGang(world, retries=3).run()
    world.store.is_broken = True
    gang.succeed()
    assert blamed(gang.verdict) == ("store", None)


def test_pods_that_a_task_has_changed_are_retired_and_run_nothing(world):
    gang = ScriptedGang(world, present=2)
    gang[2].changed = "/etc/hosts"
    gang[2].join(gang.leader)
    world.advance(5)
    assert gang.launcher.asked_to_retire == ["/etc/hosts"]
    assert gang[0].orders == []


def test_a_gang_outlives_its_launcher_for_as_long_as_it_gets_on(world):
    gang = ScriptedGang(world, size=1).run()
    gang[0].is_busy = True
    gang.launcher.disconnect()
    world.advance(PATIENCE + 10)
    gang[0].is_blocked = True
    world.advance(PATIENCE - 10)
    assert not gang.leader.outcome
    world.advance(20)
    assert gang.leader.outcome == "gang ends"
    assert gang[0].orders[-1] == "dismiss"


@pytest.mark.parametrize(("keep_warm", "seconds"), [(0, 120), (30, 30)])
def test_a_finished_gang_waits_only_briefly_for_a_launcher(world, keep_warm, seconds):
    gang = ScriptedGang(world, size=1, keep_warm=keep_warm).run()
    gang.succeed()
    gang.launcher.disconnect()
    world.advance(seconds - 2)
    assert not gang.leader.outcome
    world.advance(4)
    assert gang.leader.outcome == "gang ends"


def test_a_new_leader_does_not_announce_its_predecessors_restart(world):
    world.store_verdict(0, "preempted")
    gang = ScriptedGang(world, disruptions=1)
    assert gang[0].attempts == [(1, True)]
    assert not gang.launcher.events_of("restarting")


def test_a_members_earlier_task_is_not_taken_up_by_a_leader_that_has_one(world):
    gang = ScriptedGang(world, present=2)
    gang[2].last_task = task_spec(task="earlier-1")
    gang[2].join(gang.leader)
    gang.run().succeed()
    assert gang[0].orders == ["prepare", "go"]


def test_replacing_a_member_that_has_died_is_left_to_the_back_end(world):
    gang = ScriptedGang(world).run()
    gang[1].die()
    assert gang.leader.absent == [1]
    assert not gang.launcher.asked_to_replace


def test_a_member_lost_while_pods_are_cleared_holds_nothing_up(world):
    gang = ScriptedGang(world, present=2)
    gang[1].fall_silent()
    gang[2].join(gang.leader)
    world.advance(HEARTBEAT_TIMEOUT + 2)
    gang.replace(1)
    assert gang[0].orders == ["prepare"]
