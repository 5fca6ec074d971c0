"""What a leader tells the slots that run no rank: the notes on a late import, and new checkpoints."""

from .harness import Launcher, Member, RealLeader, ScriptedGang, task_spec


def test_notes_reach_a_spare_once_and_a_later_replacement_as_it_joins(world):
    gang = ScriptedGang(world, size=2, spares=1, disruptions=1)
    gang[0].note_late_import("", task="another")
    assert gang[2].heard_notes == []
    for text in ("", "imported"):
        for rank in (0, 1):
            gang[rank].note_late_import(text)
    gang[1].note_late_import("", is_barred=True)
    assert gang[2].heard_notes == [("", False), ("imported", False), ("imported", True)]
    gang[2].die()
    gang.replace(2)
    assert gang[2].heard_notes == [("imported", True)]


def test_a_new_leaders_own_pod_begins_to_load_alone_and_gets_the_notes_before_its_attempt(world):
    world.store_verdict(0, "pod_deleted")
    leader = RealLeader(world, 2)
    own = Member(world, 0).join(leader)
    Launcher(world).connect(leader).assign(task_spec(2, disruptions=1))
    assert own.heard_notes == [("", False)]
    survivor = Member(world, 1)
    survivor.note_late_import("imported")
    survivor.join(leader)
    assert own.heard("late_notes", "prepare") == ["late_notes", "late_notes", "prepare"]
    assert own.heard_notes[-1] == ("imported", False)


def test_ranks_that_wait_for_a_replacement_load_meanwhile(world):
    gang = ScriptedGang(world, size=2, disruptions=1).run()
    gang[1].die()
    gang.launcher.member_down(gang[1], "preempted")
    world.advance(1)
    assert not gang[0].was_told_to_preload
    gang[0].stopped()
    assert gang[0].was_told_to_preload


def test_only_a_spare_is_told_of_each_checkpoint(world):
    gang = ScriptedGang(world, size=2, spares=1, disruptions=1).run()
    gang[0].checkpoint("a")
    assert gang[2].heard("preload", "fetch_checkpoint") == ["preload", "fetch_checkpoint", "fetch_checkpoint"]
    gang[1].die()
    gang.launcher.member_down(gang[1], "preempted")
    world.advance(1)
    gang[0].stopped()
    gang[0].ready()
    gang[2].ready()
    gang[0].checkpoint("b")
    assert gang[2].heard("prepare", "fetch_checkpoint")[-1] == "prepare"
    assert gang[0].heard("fetch_checkpoint") == []


def test_a_new_leader_prefers_a_spare_that_is_ready_to_a_new_pod_that_has_joined_first(world):
    spec = task_spec(2, spares=1, disruptions=1)
    world.store_verdict(0, "pod_deleted")
    survivor, new, spare = (Member(world, slot) for slot in range(3))
    survivor.last_rank = ["1/train-1/0", 0]
    spare.last_task = spec
    leader = RealLeader(world, 3, is_flexible=True)
    for member in (survivor, new, spare):
        member.join(leader)
    assert world.start_record(1)["slots"] == [0, 2]
