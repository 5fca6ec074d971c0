"""The goodput benchmark's arithmetic: known logs in, known figures out."""

import json
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.goodput import figures, log, report
from benchmarks.goodput.schedule import KINDS, schedule, turns


def trained(process, first, last, began):
    """Steps of 0.1 s, the first of which ends at `began`."""
    return [log.Step(began + (n - first) / 10, process, n, f"w{n}", n % 50 == 0) for n in range(first, last + 1)]


BEFORE = trained("a", 1, 120, 0.1)  # up to 12 s, with its last checkpoint 2 s earlier


def fault(kind="kill", lost=6, window=60, is_recovered=True):
    figures = {"seconds_to_next_step": 1, "seconds_to_catch_up": lost, "seconds": window, "steps": (window - lost) * 10}
    return {"kind": kind, "is_recovered": is_recovered, **figures}


def run(system, faults=(), step=0.1, **fields):
    return {"system": system, "step_seconds": step, "has_same_weights": True, "faults": list(faults), **fields}


def results(*runs):
    return {"about": "", "bound": 60, "sleep": 0.1, "runs": list(runs), "errors": []}


def test_only_whole_lines_are_read_and_each_once(tmp_path):
    start = log.Start(1.0, "a", 1, "node2", "pod", 7)
    text = "".join(f"{json.dumps(each._asdict())}\n" for each in (start, *BEFORE[:2]))
    reader = log.Log(tmp_path / "log")
    assert reader.read().steps == []
    (tmp_path / "log").write_text(text[:-5])
    assert (reader.read().ranks, reader.steps) == ({1: start}, BEFORE[:1])
    (tmp_path / "log").write_text(text)
    assert reader.read().read().steps == BEFORE[:2]


def test_lost_time_is_the_pause_and_the_work_that_is_redone():
    steps = BEFORE + trained("b", 101, 300, 15.1)
    measured = log.measure_fault(steps, 12.01, 30.01, bound=60)
    expected = {"seconds_to_next_step": 3.09, "seconds_to_catch_up": 5.1, "seconds": 18, "steps": 130}
    assert measured == pytest.approx({"is_recovered": True, **expected})
    record = run("gangflow", [{"kind": "kill", **measured}], step=log.seconds_per_step(steps, 5, 12.01))
    found = figures.by_system(results(record))["gangflow"]
    assert found.lost["kill"] == pytest.approx([3 + 2])
    assert (found.step_seconds, found.goodput) == pytest.approx((0.1, 55 / 60))


def test_steps_in_a_grace_period_are_no_recovery():
    steps = trained("a", 1, 170, 0.1) + trained("b", 151, 300, 20.1)
    measured = log.measure_fault(steps, 12.01, 35.01, bound=60)
    assert (measured["seconds_to_next_step"], measured["steps"]) == pytest.approx((8.09, 180))


@pytest.mark.parametrize(
    ("after", "until"),
    [
        pytest.param([], 72, id="never restarted"),
        pytest.param(trained("b", 101, 110, 20) + trained("c", 101, 110, 70), 72, id="fails again and again"),
        pytest.param(trained("b", 101, 200, 71), 81, id="catches up after the bound"),
        pytest.param(trained("b", 101, 140, 15), 20, id="has not saved"),
        pytest.param(trained("b", 101, 160, 15), 40, id="stalls afterwards"),
    ],
)
def test_what_is_not_a_recovery(after, until):
    assert log.measure_fault(BEFORE + after, 12.01, until, bound=60)["is_recovered"] is False


def test_a_fault_that_missed_is_not_charged_to_the_system():
    with pytest.raises(ValueError, match="did not interrupt"):
        log.measure_fault(trained("a", 1, 720, 0.1), 12, 72, bound=60)


def test_weights_are_compared_at_every_step():
    reference = trained("r", 1, 130, 0)
    assert log.has_same_weights(BEFORE + trained("b", 101, 130, 15), reference)
    assert not log.has_same_weights([*BEFORE, BEFORE[100]._replace(weights="other")], reference)
    assert not log.has_same_weights(trained("a", 1, 131, 0), reference)
    assert not log.has_same_weights([], reference)


def test_a_shortened_window_gives_the_goodput_of_the_real_minute():
    def slow(system, window):  # 6 s are lost, and then a step takes a quarter longer than the fastest system's
        return run(system, [fault(window=window) | {"steps": (window - 6) / 0.125}], step=0.125)

    found = figures.by_system(results(slow("gangflow", 16), slow("gangflow-spare", 60), run("jobset")))
    assert [found[name].goodput for name in figures.OURS] == pytest.approx([54 * 0.8 / 60] * 2)


def test_a_slow_yardstick_does_not_hide_a_loss():
    found = figures.by_system(results(run("gangflow", [fault(lost=6)], step=0.11), run("gangflow", step=None)))
    assert found["gangflow"].lost["kill"] == pytest.approx([6 - 0.11])


def test_targets_are_judged_against_the_best_peer_and_over_what_it_recovered_from():
    def faults(lost, failed=()):
        return [fault(kind, lost, is_recovered=kind not in failed) for kind in KINDS]

    measured = results(
        run("gangflow-spare", faults(5)),
        run("gangflow", faults(2, ["bad-node"]), step=0.102, has_same_weights=False),
        run("torchrun", faults(1, KINDS)),
        run("jobset", faults(10, ["silent-node", "bad-node"])),
    )
    assert [target[1:] for target in figures.targets(figures.by_system(measured), KINDS)] == [
        ("gangflow-spare", "7 of 7", True),
        ("gangflow-spare", "0.21 of jobset's", True),
        ("gangflow-spare", "0.50 of jobset's", False),
        ("gangflow-spare", "91.7%", True),
        ("gangflow-spare", "+0.00% on the fastest peer", True),
        ("gangflow", "6 of 7", False),
        ("gangflow", "0.42 of jobset's", False),
        ("gangflow", "0.20 of jobset's", True),
        ("gangflow", "+2.00% on the fastest peer", False),
    ]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.render(measured).splitlines()]
    assert ["A node that always fails", "5.0 (1.0)", "60.0*", "60.0*", "60.0*"] in rows
    assert ["Weights equal an undisturbed run's", "yes", "NO", "yes", "yes"] in rows


def test_no_target_passes_on_some_of_the_faults():
    measured = results(run("gangflow-spare", [fault(lost=1)], step=None), run("jobset", [fault(lost=30)]))
    assert [target.is_met for target in figures.targets(figures.by_system(measured), KINDS)] == [None] * 4


def test_every_seed_has_each_fault_and_half_a_period_to_redo():
    assert schedule(1) == schedule(1) != schedule(2)
    for seed in range(20):
        assert sorted(each.kind for each in schedule(seed)) == sorted(KINDS)
        assert sum(each.phase for each in schedule(seed)) == 25 * len(KINDS)


@pytest.mark.parametrize("is_shortened", [True, False])
def test_every_system_meets_every_fault_once_and_gangflow_runs_alone(is_shortened):
    planned = turns(["ours"], ["a", "b"], schedule(0), is_shortened)
    met = [(system, each) for systems, faults in planned for system in systems for each in faults]
    assert sorted(met) == sorted((system, each) for system in ("ours", "a", "b") for each in schedule(0))
    assert [systems for systems, _ in planned if len(systems) > 1] == [["a", "b"]] * is_shortened
