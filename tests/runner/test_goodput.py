import random
from pathlib import Path

import pytest

from gangflow.cli.terminal.goodput import lines
from gangflow.runner import goodput
from gangflow.runner.goodput import Fault, Timed, of_task
from gangflow.store import catalog, runs
from gangflow.store.folder import FolderStore


def attempt(kind, began, worked, noticed=None, ended=None, saves=None, waiting=0, released=1):
    saves = saves and dict(zip(("first", "last", "interval"), saves, strict=True))
    timing = {"began": began, "waiting": waiting, "released": released, "worked": worked, "noticed": noticed}
    return Timed(timing | {"ended": ended or noticed or worked, "saves": saves}, kind)


FAILED = attempt("node_lost", 1000, worked=60, noticed=80, ended=82, saves=(14, 54, 10), waiting=5)
DONE = attempt(None, 1100, worked=44, ended=45, saves=(13, 43, 10), waiting=18)


def test_the_parts_of_a_fault():
    found = of_task("train", [FAILED, DONE])
    assert found.faults == [Fault("train", 0, "node_lost", noticing=20, replacing=20, starting=3, redoing=6)]
    lost = {"waiting": 5, "starting": 7, "saving": 1, "noticing": 20, "replacing": 20, "redoing": 6, "unknown": 0}
    assert found.as_json()["seconds"] == {"whole": 150, "trained": 91, **lost}
    assert lines("train", found, "") == [
        "Goodput of train: 61% of 2m30s.",
        "  Fault                 Noticing  Replacing  Starting  Redoing",
        "  attempt 1, node lost     20.0s      20.0s     3.00s    6.00s",
    ]


def test_a_save_on_being_stopped_leaves_nothing_to_redo_and_a_repeated_one_saves_nothing():
    saved = attempt("preempted", 1000, worked=60, noticed=60, ended=62, saves=(14, 61, 10))
    assert of_task("train", [saved, DONE]).faults[0].redoing == 0
    assert of_task("train", [saved._replace(is_repeat=True), DONE]).faults[0].redoing == 56


def test_what_cannot_be_known_has_no_figure():
    unsaved = of_task("t", [attempt("exception", 0, 31, noticed=31), attempt(None, 39, 61)])
    assert unsaved.faults[0].redoing is None and (unsaved.share, unsaved.share_at_most) == pytest.approx((0.6, 0.9))
    assert lines("t", unsaved, "")[0].startswith("Goodput of t: 60% to 90% of 1m40s. No checkpoint was seen")
    leaderless = of_task("t", [attempt("node_lost", 1000, 60, saves=(14, 54, 10)), DONE]).faults[0]
    assert (leaderless.noticing, leaderless.replacing) == (None, 40)
    final = of_task("t", [FAILED]).faults[0]
    assert (final.replacing, final.starting) == (None, None)


def with_small_file(timed, *moments):
    return timed._replace(timing=timed.timing | {"small_files": {"model": list(moments)}})


def test_a_small_file_counts_from_its_first_save_if_any_attempt_shows_it_to_be_a_checkpoint():
    for moments, saves in [((14,), (14, 14, None)), ((14, 24), (14, 24, 10))]:
        failed = with_small_file(attempt("signal", 1000, worked=30, noticed=30), *moments)
        done = with_small_file(attempt(None, 1100, worked=34, saves=(33, 33, None)), 13, 23, 33)
        named = [attempt("signal", 1000, 30, 30, saves=saves), attempt(None, 1100, 34, saves=(13, 33, 10))]
        assert of_task("t", [failed, done]) == of_task("t", named)


def test_a_small_file_that_no_attempt_explains_may_be_the_checkpoint_unless_the_task_has_regular_ones():
    failed = attempt("signal", 1000, worked=30, noticed=30)
    found = of_task("t", [with_small_file(failed, 13, 23), attempt(None, 1100, worked=20, saves=(20, 20, None))])
    assert (found.seconds["unknown"], found.seconds["redoing"], found.faults[0].redoing) == (29, 0, None)
    assert of_task("t", [with_small_file(failed, 30), DONE]) == of_task("t", [failed, DONE])


def test_stopping_a_run_is_no_fault():
    assert of_task("t", [FAILED._replace(kind="stopped")]).faults == []


def test_a_clock_that_is_behind_cannot_shorten_the_wait():
    behind = Timed(DONE.timing | {"began": 900})
    assert of_task("t", [FAILED, behind]).faults[0].replacing == 20


def test_the_parts_are_never_negative_and_add_up_to_the_whole():
    for seed in range(300):
        draw = random.Random(seed)
        attempts = []
        began = 0
        for _ in range(draw.randint(1, 5)):
            released, worked, noticed, ended = sorted(draw.uniform(0, 99) for _ in range(4))
            saves = (*sorted(draw.uniform(released, ended) for _ in range(2)), draw.choice([None, 1, 50]))
            noticed, saves, released = (draw.choice([each, each, None]) for each in (noticed, saves, released))
            kind = draw.choice(["stopped", "signal"])
            attempts.append(attempt(kind, began, worked, noticed, ended, saves, 3, released))
            if draw.random() < 0.5:
                attempts[-1] = with_small_file(attempts[-1], *draw.sample(range(99), draw.randint(1, 3)))
            began += ended + 7
        found = of_task("t", attempts)
        assert min(found.seconds.values()) >= 0 and found.whole == pytest.approx(3 + began - 7), seed


def test_a_running_attempt_counts_as_far_as_its_leader_has_stored_it(tmp_path):
    records = runs.RunRecords(FolderStore(str(tmp_path)), "F", "1")
    records.begin("train", {"attempt": 0, "time": 1000, "members": [], "waiting": 2})
    assert goodput.by_step(records) == {}
    records.timing("train", 0).overwrite(attempt(None, 1000, worked=8, waiting=2).timing)
    assert goodput.by_step(records)["train"].share == 0.7


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_runs_with_no_timing_have_no_goodput(name):
    store = FolderStore(str(next((Path(__file__).parents[1] / "store" / name).rglob("flows")).parent))
    assert {goodput.as_json(goodput.by_step(records)) for records in catalog.candidates(store)} == {None}
