import pytest

from gangflow.core.records import NO_ATTEMPT
from gangflow.gang.policy import culprit, has_run_out, is_last_try, may_be_caught, wait_before_next

KINDS = {"x": "exception", "m": "out_of_memory", "p": "preempted", "n": "node_lost", ".": None}


def verdict(kind, attempt=0):
    return {"attempt": attempt, "cause": kind and {"kind": kind, "message": ""}}


def verdicts(history):
    return [verdict(KINDS[letter], attempt) for attempt, letter in enumerate(history)]


def policy(**given):
    return {"retries": 0, "wait": None, "disruptions": 10, "since": 0} | given


@pytest.mark.parametrize(
    ("history", "given", "wait"),
    [
        ("", {}, 0),
        ("", {"disruptions": 0, "wait": 120}, 0),
        (".", {"retries": 3}, None),
        ("xp.", {"retries": 3}, None),
        ("x", {}, None),
        ("x", {"retries": 1}, 0),
        ("xm", {"retries": 1}, None),
        ("xx", {"retries": 9}, 1),
        ("xxx", {"retries": 9}, 2),
        ("x" * 7, {"retries": 9}, 32),
        ("x" * 8, {"retries": 9}, 60),
        ("x" * 2000, {"retries": 2000}, 60),
        ("x", {"retries": 2, "wait": 120}, 120),
        ("xx", {"retries": 2, "wait": 0}, 0),
        ("p" * 10, {}, 0),
        ("p" * 10 + "n", {"retries": 3}, None),
        ("p", {"disruptions": 0, "retries": 3}, None),
        ("ppx", {"retries": 1}, 0),
        ("xxp", {"retries": 2, "wait": 120}, 0),
        ("xpx", {"retries": 2}, 1),
        ("xx", {"since": 2}, 0),
        ("xxx", {"since": 2}, None),
        ("xxx", {"since": 2, "retries": 1}, 0),
        ("x.", {"since": 2}, None),
    ],
)
def test_the_wait_before_the_next_attempt(history, given, wait):
    assert wait_before_next(verdicts(history), policy(**given)) == wait


@pytest.mark.parametrize(
    "kind", ["pod_deleted", "preempted", "drained", "suspended", "node_lost", "stalled", "stopped"]
)
def test_a_disruption_needs_no_retry(kind):
    assert wait_before_next([verdict(kind)], policy()) == 0


@pytest.mark.parametrize("kind", ["exception", "signal", "out_of_memory", "disk_eviction", "timeout", "agent_lost"])
def test_a_failure_does(kind):
    assert wait_before_next([verdict(kind)], policy()) is None


def test_exit_code_202_ends_a_task_until_its_budget_is_renewed():
    final = {"kind": "exit_code", "message": "", "exit_code": 202}
    history = [{"attempt": 0, "cause": final}]
    assert wait_before_next(history, policy(retries=3)) is None
    assert not may_be_caught(history[0])
    assert wait_before_next(history, policy(since=1)) == 0
    assert wait_before_next([{"attempt": 0, "cause": final | {"exit_code": 201}}], policy(retries=3)) == 0
    assert culprit([{"kind": "signal", "message": ""}, final]) is final


@pytest.mark.parametrize(
    ("history", "given", "expected"),
    [
        ("", {}, True),
        ("", {"retries": 1}, False),
        ("pp", {"retries": 1}, False),
        ("xp", {"retries": 1}, True),
        ("xx", {"retries": 1, "since": 2}, False),
    ],
)
def test_the_last_try(history, given, expected):
    assert is_last_try(verdicts(history), policy(**given)) is expected


@pytest.mark.parametrize(
    ("kind", "attempt", "expected"),
    [
        ("exception", 0, True),
        ("pod_deleted", 10, True),
        (None, 0, False),
        ("store", 0, False),
        ("stopped", 0, False),
        ("image_pull", NO_ATTEMPT, False),
    ],
)
def test_what_may_be_caught(kind, attempt, expected):
    assert may_be_caught(verdict(kind, attempt)) is expected


@pytest.mark.parametrize(
    ("history", "is_spent"), [("", False), ("pp", False), ("xpp", False), ("xx", True), ("xxpn", True)]
)
def test_a_budget_that_was_renewed_is_renewed_again_after_a_disruption(history, is_spent):
    assert has_run_out(verdicts(history), policy(retries=1)) is is_spent
