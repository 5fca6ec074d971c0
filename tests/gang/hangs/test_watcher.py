"""What a leader says and does about a gang that stands still or lags, in virtual time."""

import pytest

from ..harness import ScriptedGang, blamed
from .traces import C10D, READING, pending, trace

GROUPS = {"0/0": 3}


def training(world, seconds=10, pause=1, **options):
    gang = ScriptedGang(world, hang_after=60, **options).run()
    for member in gang.members:
        member.condition = "asleep"
    train(gang, seconds, pause)
    return gang


def train(gang, seconds, pause=1):
    for _ in range(seconds // pause):
        for member in gang.members:
            member.collectives = (member.collectives or 0) + 1
        gang.world.advance(pause)


def hang(gang, rank):
    for member in gang.members:
        member.stack = READING if member.rank == rank else C10D
        member.trace = trace(groups=GROUPS) if member.rank == rank else trace(pending(), groups=GROUPS)


def deadlock(gang, rank):
    hang(gang, None)
    gang[rank].trace = trace(pending(name="barrier"), groups=GROUPS)


def chatter(gang, rank, seconds):
    for _ in range(seconds):
        gang[rank].progress += 1
        gang.world.advance(1)


def said(gang):
    return [event["text"] for event in gang.launcher.events_of("notice")]


def alerts(gang):
    return [(alert["kind"], alert["ranks"]) for _, alert in gang.world.records.present_alerts()]


def test_a_hang_beside_a_rank_that_prints_is_said_once_and_cleared_and_never_interrupted(world):
    gang = training(world)
    hang(gang, 2)
    chatter(gang, 0, 57)
    assert (said(gang), alerts(gang)) == ([], [])
    chatter(gang, 0, 8)
    assert alerts(gang) == [("hang", [2])]
    chatter(gang, 0, 600)
    train(gang, 3)
    first, second = said(gang)
    assert first.startswith("Hang: rank 2 on node-2 never entered") and second == "The gang moves again."
    assert (alerts(gang), gang[0].orders[-1]) == ([], "go")
    world.advance(70)  # as at the next evaluation
    assert (len(said(gang)), alerts(gang)) == (2, [("hang", [2])])
    gang.succeed()
    assert alerts(gang) == []


def test_a_gang_with_slow_steps_gets_longer(world):
    gang = training(world, seconds=200, pause=40)
    hang(gang, 1)
    chatter(gang, 0, 300)
    assert said(gang) == []
    chatter(gang, 0, 80)
    assert alerts(gang) == [("hang", [1])]


def test_a_deadlock_is_restarted_with_no_retry_until_that_is_futile(world):
    gang = training(world, disruptions=10)
    for attempt in range(3):
        deadlock(gang, 1)
        world.advance(65)
        gang.wind_down()
        assert blamed(world.verdicts()[attempt]) == ("deadlock", 1)
        train(gang.run(), 3)
    assert "3 attempts in a row" in gang.verdict["cause"]["message"]


def test_what_torchrun_raises_when_it_is_stopped_is_no_part_of_a_deadlocks_cause(world):
    gang = training(world)
    deadlock(gang, 1)
    world.advance(65)
    gang[1].fail(type="torch.distributed.elastic.multiprocessing.api.SignalException", late=True)
    gang.wind_down()
    assert blamed(gang.verdict) == ("deadlock", 1) and "type" not in gang.verdict["cause"]


def test_no_deadlock_is_declared_while_an_agent_does_not_answer(world):
    gang = training(world)
    deadlock(gang, 1)
    gang[2].stack = None
    world.advance(300)
    assert (said(gang), gang[0].orders[-1]) == ([], "go")


def test_a_stopped_process_is_named_sooner_and_needs_no_collectives(world):
    gang = training(world, seconds=0)
    gang[1].condition = "stopped"
    chatter(gang, 0, 20)
    assert alerts(gang) == [("hang", [1])] and "stopped by a signal" in said(gang)[0]


def test_with_no_recorder_a_silent_gang_hangs_only_once_nobody_computes(world):
    gang = training(world, seconds=0)
    for member in gang.members:
        member.stack = READING
    gang[0].condition = "busy"
    world.advance(600)
    gang[0].condition = "asleep"
    world.advance(55)
    assert said(gang) == []
    world.advance(10)
    assert alerts(gang) == [("hang", [])]


@pytest.mark.parametrize(
    ("is_script", "printer", "is_restarted"), [(False, 0, True), (False, 2, False), (True, 0, True), (True, 2, True)]
)
def test_output_hides_no_stall_but_a_steps_rank_may_evaluate(world, is_script, printer, is_restarted):
    gang = training(world, stall_timeout=20, is_script=is_script)
    hang(gang, 2)
    gang[printer].condition = "busy"
    chatter(gang, printer, 18)
    assert gang[0].orders[-1] == "go"
    chatter(gang, printer, 6)
    assert gang[0].orders[-1] == ("stop" if is_restarted else "go")
    gang.wind_down()
    assert not is_restarted or blamed(gang.verdict) == ("stalled", 2)


@pytest.mark.parametrize(("condition", "order"), [("busy", "go"), ("asleep", "stop")])
def test_a_scripts_output_counts_only_if_it_computes_while_nobody_waits(world, condition, order):
    gang = training(world, stall_timeout=20, is_script=True)
    for member in gang.members:
        member.stack, member.trace, member.condition = READING, trace(groups=GROUPS), condition
    chatter(gang, 0, 100)
    assert gang[0].orders[-1] == order


@pytest.mark.parametrize(("child", "order"), [(READING, "go"), (C10D, "stop")], ids=["evaluates", "waits"])
def test_a_step_that_starts_several_workers_is_kept_alive_by_one_that_prints_while_the_others_wait(world, child, order):
    gang = training(world, stall_timeout=20)
    hang(gang, 2)
    gang[0].children = [{"rank": 3, "condition": "asleep", "stack": child, "trace": trace(groups=GROUPS)}]
    chatter(gang, 0, 25)
    assert gang[0].orders[-1] == order


def test_a_stopped_process_does_not_undo_what_a_script_has_printed_before(world):
    gang = training(world, seconds=0, stall_timeout=20, is_script=True)
    chatter(gang, 0, 100)
    gang[1].condition = "stopped"
    chatter(gang, 0, 15)
    assert gang[0].orders[-1] == "go"
    chatter(gang, 0, 10)
    assert gang[0].orders[-1] == "stop"


def test_a_hang_is_named_although_some_rank_is_always_just_falling_asleep(world):
    gang = training(world, size=70)
    hang(gang, 69)
    for second in range(75):
        for member in gang.members:
            member.condition = "busy" if member.rank == second % 70 else "asleep"
        world.advance(1)
    assert alerts(gang) == [("hang", [69])]


def test_collectives_are_progress_for_a_gang_that_prints_nothing(world):
    assert training(world, seconds=100, stall_timeout=20)[0].orders[-1] == "go"


@pytest.mark.parametrize("seconds", [5, 600])
def test_a_collectives_timeout_is_blamed_on_the_rank_that_never_came(world, seconds):
    gang = training(world)
    hang(gang, 2)
    world.advance(seconds)
    gang[1].fail("peer_lost")
    world.advance(2)
    gang[0].fail("collective_timeout")
    world.advance(4)
    gang.wind_down()
    assert blamed(gang.verdict) == ("collective_timeout", 2)
    assert "never entered" in gang.verdict["cause"]["message"] and "data.py:88" in gang.verdict["cause"]["message"]


@pytest.mark.parametrize("slow", [None, 1])
def test_a_straggler_is_named_whatever_the_nodes_clocks_say(world, slow):
    gang = training(world, seconds=1)
    gang[2].clock_lead = 0.5
    for second in range(130):
        for member in gang.members:
            late = 0.23 if member.rank == slow and second < 60 else 0
            member.arrivals.append((second, second + late + member.clock_lead))
        train(gang, 1)
        if second == 65:
            assert alerts(gang) == ([("straggler", [1])] if slow else [])
    expected = "Straggler: rank 1 on node-1 keeps the others waiting 23% of the time, which makes training take"
    assert alerts(gang) == []
    assert [text[: len(expected)] for text in said(gang)] == [expected, "No rank is a straggler any more."] * bool(slow)


def test_a_rank_in_the_debugger_is_no_hang_and_no_deadlock(world):
    gang = training(world, stall_timeout=120)
    deadlock(gang, 2)
    gang[2].in_debugger(is_attached=True)
    world.advance(900)
    gang[2].leave_debugger()
    world.advance(50)
    assert (said(gang), alerts(gang), gang[0].orders[-1]) == ([], [], "go")
    world.advance(30)
    gang.wind_down()
    assert blamed(gang.verdict) == ("deadlock", 2)
