"""The hold after a task's last failure, and updates of a script's code."""

from types import SimpleNamespace

import pytest

from .harness import FakeBackend, Member, RealLeader, RealSupervisor, ScriptedGang, blamed

HOLD = 1000


def update(world, number):
    version = {"number": number, "user": "ada", "code": None, "included": None, "changes": "changed train.py"}
    world.records.code_versions[number].create(version)
    world.advance(2)


def fail(gang, error="builtins.KeyError"):
    """By default with a mistake in the code, for which no rank is moved."""
    gang.run()
    gang[1].fail(type=error)
    gang.wind_down()


def versions(world):
    return [world.start_record(verdict["attempt"])["version"] for verdict in world.verdicts()]


def test_the_hold_follows_the_last_retry_and_ends_with_the_true_cause(world):
    gang = ScriptedGang(world, retries=1, hold=HOLD)
    fail(gang)
    assert not gang.launcher.events_of("held")
    fail(gang)
    assert len(gang.launcher.events_of("held")) == 1
    world.advance(HOLD / 2)
    assert not gang.verdict
    world.advance(HOLD / 2)
    assert blamed(gang.verdict) == ("exception", 1)


def test_a_halt_ends_the_hold_and_a_halted_attempt_is_not_held(world):
    gang = ScriptedGang(world, hold=HOLD)
    fail(gang)
    gang.launcher.halt()
    assert blamed(gang.verdict) == ("exception", 1)

    other = ScriptedGang(world, task="train-2", hold=HOLD).run()
    other.launcher.halt()
    other.wind_down()
    assert other.verdict["cause"]["kind"] == "stopped"


def test_a_hold_outlasts_the_launcher_and_one_that_resumes_gets_new_attempts(world):
    gang = ScriptedGang(world, hold=HOLD)
    fail(gang)
    gang.launcher.disconnect()
    world.advance(HOLD / 2)
    assert gang.leader.outcome is None
    gang.launcher.connect(gang.leader).assign({**gang.spec, "policy": {**gang.spec["policy"], "since": 1}})
    assert gang[0].attempts == [(0, True), (1, True)]


def test_an_update_gives_a_held_gang_its_retries_afresh(world):
    gang = ScriptedGang(world, is_script=True, retries=1, hold=HOLD)
    fail(gang)
    fail(gang)
    update(world, 1)
    fail(gang)
    fail(gang)
    assert gang[0].attempts == [(0, False), (1, True), (2, False), (3, True)]
    assert versions(world) == [0, 0, 1, 1]
    assert len(gang.launcher.events_of("held")) == 2


def test_an_update_of_a_running_gang_needs_no_budget_and_two_at_once_make_one_restart(world):
    gang = ScriptedGang(world, is_script=True).run()
    update(world, 1)
    update(world, 2)
    gang.wind_down()
    gang.run().succeed()
    assert world.verdicts()[0]["cause"]["kind"] == "updated"
    assert versions(world) == [0, 2]
    assert gang.verdict["cause"] is None


def test_an_update_hides_no_failure_that_came_before_it(world):
    gang = ScriptedGang(world, is_script=True).run()
    gang[1].fail()
    update(world, 1)
    gang.wind_down()
    assert blamed(world.verdicts()[0]) == ("exception", 1)
    assert gang[0].last_task["program"]["version"] == 1


def test_an_update_ends_a_prompt_that_keeps_a_failed_gang_waiting(world):
    gang = ScriptedGang(world, is_script=True).run()
    gang[0].in_debugger(is_attached=True)
    gang[1].fail("nccl_timeout")
    world.advance(30)
    assert gang[0].orders == ["prepare", "go"]
    update(world, 1)
    world.advance(10)
    gang.wind_down()
    assert blamed(world.verdicts()[0]) == ("nccl_timeout", 1)
    assert gang[0].last_task["program"]["version"] == 1


def test_the_old_codes_failures_move_no_rank_after_an_update(world):
    gang = ScriptedGang(world, is_script=True, retries=5)
    fail(gang, "builtins.ValueError")
    gang.run()[1].fail()
    update(world, 1)
    gang.wind_down()
    fail(gang, "builtins.ValueError")
    assert [world.start_record(attempt)["slots"] for attempt in (2, 3)] == [[0, 1, 2]] * 2


def test_a_gang_that_waits_for_a_pod_begins_with_the_update(world):
    gang = ScriptedGang(world, present=2, is_script=True)
    update(world, 1)
    gang[2].join(gang.leader)
    gang.run().succeed()
    assert versions(world) == [1]


def test_a_new_leader_goes_on_with_the_hold_and_then_with_the_new_code(world):
    def new_leader():
        leader = backend.leader_up(RealLeader(world, size=1))
        return leader, Member(world, 0).join(leader)

    def lose(leader):
        leader.process.kill()
        backend.member_down(SimpleNamespace(slot=0, id=leader.id), "pod_deleted")
        world.advance(5)

    backend = FakeBackend(world)
    supervisor = RealSupervisor(backend, size=1, is_script=True, disruptions=1, hold=HOLD)
    leader, member = new_leader()
    member.ready()
    member.fail()
    lose(leader)
    leader, member = new_leader()
    assert (supervisor.has_ended, member.attempts) == (False, [])
    update(world, 1)
    assert [event["kind"] for event in supervisor.events if event["kind"] in ("held", "restarting")][-1] == "restarting"
    member.ready()
    lose(leader)
    leader, member = new_leader()
    member.ready()
    member.succeed()
    assert versions(world) == [0, 1, 1]
    assert supervisor.verdict["cause"] is None


@pytest.mark.parametrize("ending", ["time", "queue", "update"])
def test_a_hold_whose_leader_is_not_replaced_ends_all_the_same(world, ending):
    backend = FakeBackend(world)
    supervisor = RealSupervisor(backend, size=1, is_script=True, hold=HOLD)
    leader = backend.leader_up(RealLeader(world, size=1))
    member = Member(world, 0).join(leader)
    member.ready()
    member.fail()
    leader.terminate()  # it resigns before the back end says why
    world.advance(5)
    assert not supervisor.has_ended
    if ending == "update":
        update(world, 1)
    if ending == "queue":
        backend.member_down(SimpleNamespace(slot=0, id=leader.id), "suspended")
    world.advance(5 if ending == "queue" else HOLD)
    if ending == "update":
        assert not supervisor.has_ended
    else:
        assert blamed(supervisor.verdict) == ("exception", 0)
