"""Spares and elastic sizes: when an attempt begins, and on which slots."""

from gangflow.gang.leader.placement import LAST_CALL_SECONDS

from .harness import Launcher, Member, RealLeader, ScriptedGang, blamed, give_ranks, task_spec


def lose(gang, slot, *survivors):
    gang[slot].die()
    gang.launcher.member_down(gang[slot], "preempted")
    gang.world.advance(1)
    for survivor in survivors:
        gang[survivor].stopped()


def run(*members):
    for member in members:
        member.ready()


def test_a_gang_does_not_wait_for_its_spares_and_readies_one_that_comes_late(world):
    gang = ScriptedGang(world, size=2, spares=1, present=2)
    assert world.start_record(0)["slots"] == [0, 1]
    gang[2].join(gang.leader)
    assert gang[2].was_told_to_preload
    assert not gang[2].orders
    run(gang[0], gang[1])
    gang[0].succeed()
    gang[1].succeed()
    assert len(gang.verdict["results"]) == 2


def test_a_spare_takes_the_lost_rank_and_its_replacement_becomes_the_spare(world):
    gang = ScriptedGang(world, size=3, spares=1, disruptions=2)
    run(gang[0], gang[1], gang[2])
    lose(gang, 1, 0, 2)
    assert world.start_record(1)["slots"] == [0, 3, 2]
    assert "A spare on node-3 takes the place of rank 1 in attempt 2." in gang.launcher.notices
    gang.replace(1)
    run(gang[0], gang[3], gang[2])
    assert not gang[1].orders
    lose(gang, 2, 0, 3)
    assert world.start_record(2)["slots"] == [0, 3, 1]
    assert [blamed(verdict) for verdict in world.verdicts()] == [("preempted", 1), ("preempted", 2)]


def test_the_spare_that_has_waited_longest_goes_first(world):
    gang = ScriptedGang(world, size=2, spares=2, present=2, disruptions=1)
    run(gang[0], gang[1])
    gang[3].join(gang.leader)
    world.advance(1)
    gang[2].join(gang.leader)
    lose(gang, 1, 0)
    assert world.start_record(1)["slots"] == [0, 3]


def test_a_spare_does_not_wait_for_the_lost_pods_replacement_to_join(world):
    gang = ScriptedGang(world, size=2, spares=1, disruptions=1)
    run(gang[0], gang[1])
    lose(gang, 1)
    gang.launcher.member_up(Member(world, 1))
    gang[0].stopped()
    assert world.start_record(1)["slots"] == [0, 2]


def test_a_leader_whose_pod_is_being_taken_away_begins_no_attempt_without_it(world):
    gang = ScriptedGang(world, size=2, spares=1, disruptions=1)
    run(gang[0], gang[1])
    gang.launcher.member_down(gang[0], "drained", gone=False)
    world.advance(1)
    gang[0].stopped()
    gang[1].stopped()
    world.advance(10)
    assert len(world.verdicts()) == 1 and not world.open_attempts()


def test_a_leader_with_no_rank_ends_its_attempt_when_its_pod_is_taken_away(world, monkeypatch):
    give_ranks(monkeypatch, [1, 2])
    gang = ScriptedGang(world, size=2, spares=1)
    run(gang[1], gang[2])
    gang[0].terminating()
    gang[1].stopped()
    gang[2].stopped()
    assert blamed(gang.verdict) == ("pod_deleted", None)


def test_the_loss_of_a_spare_ends_nothing(world):
    gang = ScriptedGang(world, size=2, spares=1)
    run(gang[0], gang[1])
    lose(gang, 2)
    assert gang[0].orders == ["prepare", "go"]


def test_a_new_leader_leaves_the_survivors_their_ranks_and_waits_for_their_last_files(world):
    spec = task_spec(3, spares=2, disruptions=1)
    world.records.begin("train-1", {"attempt": 0, "time": 0, "members": [{}] * 3, "slots": [0, 2, 1]})
    members = {slot: Member(world, slot) for slot in (1, 2, 3, 4)}
    members[1].last_rank = ["1/train-1/0", 2]
    members[2].last_rank = ["1/train-1/0", 1]
    members[2].has_old_task = True
    members[1].leads = True
    members[4].last_task = spec  # as a spare has, while the other has only just come
    leader = RealLeader(world, 5, is_flexible=True, member=members[1])
    launcher = Launcher(world).connect(leader)
    launcher.assign(spec)
    for slot in (2, 1, 3, 4):
        members[slot].join(leader)
    world.advance(2)
    assert not members[1].orders
    members[2].end_old_task()
    start = world.start_record(1)
    assert start["slots"] == [4, 2, 1]
    assert "A spare on node-4 takes the place of rank 0" in launcher.notices
    assert start["leader"] == start["members"][2]


def test_a_lost_leaders_attempt_blames_the_rank_that_its_slot_had(world):
    world.records.begin("train-1", {"attempt": 0, "time": 0, "members": [{}] * 2, "slots": [3, 1]})
    lost = {"kind": "preempted", "message": "", "rank": 3}
    [verdict] = world.records.abandon_open_attempt(task_spec(4, least=1), lost)
    assert blamed(verdict) == ("preempted", 0)
    assert len(verdict["results"]) == 2


def test_an_elastic_gang_waits_a_while_for_more_than_its_minimum(world):
    gang = ScriptedGang(world, size=4, least=2, present=2)
    world.advance(LAST_CALL_SECONDS - 1)
    gang[3].join(gang.leader)
    assert not gang[0].orders
    world.advance(2)
    assert world.start_record(0)["slots"] == [0, 1, 3]
    assert gang[3].rank == 2
    assert gang[3].last_task["size"] == 3
    assert "Attempt 1 runs on 3 of up to 4 nodes." in gang.launcher.notices


def test_it_does_not_wait_for_nodes_that_cannot_be_had(world):
    gang = ScriptedGang(world, size=4, least=2, present=2)
    gang.launcher.room(3)
    assert not gang[0].orders
    gang[2].join(gang.leader)
    assert world.start_record(0)["slots"] == [0, 1, 2]


def test_it_goes_on_with_what_is_left_and_waits_below_its_minimum(world):
    gang = ScriptedGang(world, size=3, least=2, disruptions=2).run()
    lose(gang, 1, 0, 2)
    assert world.start_record(1)["slots"] == [0, 2]
    run(gang[0], gang[2])
    lose(gang, 2, 0)
    world.advance(600)
    assert len(gang[0].attempts) == 2
    gang.replace(1)
    assert world.start_record(2)["slots"] == [0, 1]
    run(gang[0], gang[1])
    gang[0].succeed()
    gang[1].succeed()
    assert [len(verdict["results"]) for verdict in world.verdicts()] == [3, 2, 2]
