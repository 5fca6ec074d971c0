"""The leader, while ranks are in the debugger: its clocks, whom it offers a prompt, and how long it waits."""

import pytest

from .harness import HEARTBEAT_TIMEOUT, ScriptedGang, Watcher, blamed


def announced(gang):
    return [event["text"] for event in gang.launcher.events_of("debugger")]


@pytest.mark.parametrize(("limit", "kind"), [("timeout", "timeout"), ("stall_timeout", "stalled")])
def test_the_time_in_the_debugger_counts_towards_no_limit(world, limit, kind):
    gang = ScriptedGang(world, **{limit: 30}).run()
    gang[1].in_debugger()
    world.advance(100)
    gang[1].leave_debugger()
    world.advance(25)
    assert gang[0].orders == ["prepare", "go"]
    world.advance(12)
    gang.wind_down()
    assert gang.verdict["cause"]["kind"] == kind


def test_a_breakpoint_at_the_top_of_a_flow_is_no_slow_start(world):
    gang = ScriptedGang(world, start_timeout=60)
    gang[1].in_debugger()
    world.advance(200)
    gang[1].leave_debugger()
    world.advance(30)
    assert gang.run()[0].orders == ["prepare", "go"] and not gang.launcher.reasons


def test_a_breakpoint_that_no_terminal_watches_ends_the_task_with_no_retry(world):
    gang = ScriptedGang(world, retries=3, debugger_wait=120).run()
    gang[2].in_debugger()
    gang[0].in_debugger()
    world.advance(119)
    assert announced(gang) == [
        "Rank 2 waits in the debugger at train.py:7, in main. Attach within 2 min: gangflow debug F/1"
    ]
    assert gang[0].orders[-1] == "go"
    world.advance(2)
    gang.wind_down()
    assert blamed(gang.verdict) == ("debugger", 2) and len(world.verdicts()) == 1 and not gang[2].was_released


def test_the_wait_begins_anew_when_the_terminal_is_lost(world):
    gang = ScriptedGang(world, debugger_wait=60).run()
    gang[1].in_debugger()
    watcher = Watcher(gang.leader)
    world.advance(200)
    assert watcher.offered == [1] and not announced(gang)
    watcher.fall_silent()
    world.advance(HEARTBEAT_TIMEOUT + 55)
    assert len(announced(gang)) == 1 and gang[0].orders[-1] == "go"
    world.advance(10)
    assert gang[0].orders[-1] == "stop"


def test_each_stop_goes_to_the_newest_terminal_that_wants_its_rank(world):
    gang = ScriptedGang(world).run()
    launcher = Watcher(gang.leader)
    for slot in (2, 0, 1):
        gang[slot].in_debugger()
    assert launcher.offered == [2, 0, 1]
    other = Watcher(gang.leader, rank=0)
    assert (launcher.offered, other.offered) == ([2, 1], [0])
    other.disconnect()
    gang[2].in_debugger(is_waiting=False, is_attached=True)
    assert launcher.offered == [0, 1]
    assert not Watcher(gang.leader, attempt=1).is_connected


@pytest.mark.parametrize("ending", ["continue", "quit", "halt", "eviction"])
def test_a_failure_waits_for_the_prompt_that_is_in_use(world, ending):
    gang = ScriptedGang(world).run()
    watcher = Watcher(gang.leader)
    gang[0].in_debugger(is_attached=True)
    gang[1].in_debugger()
    gang[2].fail("nccl_timeout")
    world.advance(100)
    assert gang[0].orders[-1] == "go" and watcher.offered == [0]
    endings = {
        "continue": gang[0].leave_debugger,
        "quit": lambda: gang[0].report("debugger", quit=True),
        "halt": gang.launcher.halt,
        "eviction": gang[1].terminating,
    }
    endings[ending]()
    world.advance(1)
    assert gang[0].orders[-1] == gang[1].orders[-1] == "stop" and not watcher.is_connected


def test_of_several_exceptions_one_is_offered_and_is_the_first_to_fail(world):
    gang = ScriptedGang(world, size=4).run()
    watcher = Watcher(gang.leader)
    gang[0].in_debugger("RuntimeError: Connection closed by peer", is_bystander=True)
    world.advance(2)
    assert watcher.offered == []
    gang[2].in_debugger("KeyError")
    gang[1].in_debugger("KeyError")
    world.advance(60)
    assert watcher.offered == [2] and Watcher(gang.leader, rank=1).offered == [1]
    gang[3].fail("nccl_timeout")
    gang[2].leave_debugger()
    world.advance(2)  # for its Python to exit
    assert watcher.offered == []
    gang[2].fail()
    gang.wind_down()
    assert blamed(gang.verdict) == ("exception", 2)


@pytest.mark.parametrize("end", ["killed", "returned"])
def test_a_bystander_of_a_rank_that_is_gone_gets_no_prompt(world, end):
    gang = ScriptedGang(world).run()
    gang[0].in_debugger("RuntimeError: Connection closed by peer", is_bystander=True)
    world.advance(1)
    gang[1].fail("signal") if end == "killed" else gang[1].succeed()
    world.advance(1)
    assert gang[0].was_released or gang[0].orders[-1] == "stop"
    assert not announced(gang)


def test_a_lost_connection_with_no_other_cause_is_offered_and_takes_its_course_if_nobody_comes(world):
    gang = ScriptedGang(world, debugger_wait=30).run()
    gang[0].in_debugger("ConnectionResetError", is_bystander=True)
    world.advance(30)
    assert "after ConnectionResetError. Attach" in announced(gang)[0] and not gang[0].was_released
    world.advance(10)
    assert gang[0].was_released and gang[1].orders[-1] == "go"


def test_the_store_says_who_is_in_the_debugger_for_as_long_as_that_lasts(world):
    def stored():
        world.advance(2)
        return [(each["kind"], each["ranks"], each["text"]) for _, each in world.records.present_alerts()]

    gang = ScriptedGang(world)
    gang[1].in_debugger()
    assert stored() == [("debugger", [1], "rank 1 waits at train.py:7, in main")]
    gang[1].leave_debugger()
    assert stored() == []
    gang.run()
    Watcher(gang.leader)
    for slot in (2, 1):
        gang[slot].in_debugger(is_attached=slot == 2)
    assert stored() == [("debugger", [1, 2], "ranks 1-2 wait at train.py:7, in main")]
    for slot in (2, 1):
        gang[slot].leave_debugger()
    gang[0].in_debugger("KeyError: a secret")
    assert stored() == [("debugger", [0], "rank 0 waits at train.py:7, in main, after an exception")]
    assert not gang.launcher.events_of("notice")
