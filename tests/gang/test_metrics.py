"""What the leader stores and says of its ranks' metrics."""

import math
from unittest import mock

from gangflow.exception import StoreError
from gangflow.gang.metrics import recorder
from gangflow.store.metrics.reading import TaskMetrics

from .harness import TASK, ScriptedGang


def metrics_of(world):
    world.records.run_record.claim({"kind": "flow", "origin": None})
    return TaskMetrics(world.records, TASK)


def notices(gang):
    return [event["text"] for event in gang.launcher.events_of("notice")]


def unreadable_sources():
    return mock.patch.object(TaskMetrics, "sources", side_effect=StoreError("the store is down"))


def restarted_after_two_writers(world, second):
    gang = ScriptedGang(world, size=1, retries=1).run()
    gang[0].log_metrics(1, loss=1)
    gang[0].log_metrics(1, writer=second, loss=2)
    gang[0].fail()
    gang.wind_down()
    return gang.run()


def test_all_ranks_points_are_stored_together_within_two_seconds_and_outlast_the_leader(world):
    gang = ScriptedGang(world, size=20).run()
    for member in gang.members:
        member.log_metrics(1, loss=member.rank)
    world.advance(2.1)
    gang.leader.process.kill()
    assert [(point.rank, point.value) for point in metrics_of(world).points("loss")] == [(n, n) for n in range(20)]
    assert len(world.store.keys(f"{world.records.folder}/metrics")) == 3


def test_the_step_is_that_of_the_furthest_series_and_gives_the_rate_and_the_time_left(world):
    gang = ScriptedGang(world, size=2).run()
    for second in range(1, 100):
        step = 10 * second if second < 30 else 300 + 2 * (second - 30)
        gang[1].log_metrics(step, time=second, total_steps=1000, loss=7)
        gang[0].log_metrics(step, time=second, val_loss=5, loss=1 / second)
        gang[0].log_metrics(second // 10, time=second, accuracy=0.5)  # by epoch
    gang.succeed()
    progress = metrics_of(world).progress()
    assert (progress["step"], progress["rate"], progress["seconds_left"]) == (438, 2, 281)
    assert (progress["loss_name"], progress["loss"]) == ("loss", 1 / 99)
    assert metrics_of(world).last() == {"loss": 1 / 99, "val_loss": 5, "accuracy": 0.5}


def test_a_series_that_counts_samples_gives_way_to_one_within_the_total(world):
    gang = ScriptedGang(world, size=1).run()
    for second in range(1, 11):
        gang[0].log_metrics(512 * second, time=second, samples_loss=1)
        gang[0].log_metrics(second, time=second, total_steps=100, loss=1)
    gang.succeed()
    progress = metrics_of(world).progress()
    assert (progress["step"], progress["rate"], progress["seconds_left"]) == (10, 1, 90)


def test_a_new_stage_gives_the_step_and_the_loss_once_the_one_before_has_ended(world):
    gang = ScriptedGang(world, size=1).run()
    for step in range(1, 21):
        gang[0].log_metrics(100 * step, time=step, loss=5, **{"loss_aux": 9} if step > 5 else {})
    world.advance(3)
    assert metrics_of(world).progress()["loss"] == 5
    for step in range(1, 11):
        gang[0].log_metrics(step, time=20 + step, writer="finetune", loss=1)
    gang.succeed()
    progress = metrics_of(world).progress()
    assert (progress["step"], progress["rate"], progress["loss_name"]) == (10, 1, "loss (finetune)")


def test_a_loss_that_each_rank_logs_once_begins_no_stage(world):
    gang = ScriptedGang(world, size=2).run()
    for step in range(1, 11):
        gang[0].log_metrics(100 * step, time=step, loss=5)
    for member in gang.members:
        member.log_metrics(0, time=11 + member.rank, epoch_loss=7)
    gang.succeed()
    progress = metrics_of(world).progress()
    assert (progress["step"], progress["rate"], progress["loss_name"]) == (1000, 100, "loss")


def test_a_name_means_one_writer_in_all_attempts_even_if_the_store_is_away_at_first(world):
    metrics = metrics_of(world)
    gang = restarted_after_two_writers(world, second="trainer")
    world.store.is_broken = True
    with unreadable_sources():
        gang[0].log_metrics(2, writer="trainer", loss=3)
        world.advance(3)
    world.advance(3)
    world.store.is_broken = False
    gang.succeed()
    points = [(point.name, point.value) for point in metrics.points()]
    assert points == [("loss", 1), ("loss (trainer)", 2), ("loss (trainer)", 3)]
    assert metrics.last() == {"loss": 1, "loss (trainer)": 3}


def test_new_steps_of_any_series_keep_the_stall_timeout_off_and_a_repeated_one_does_not(world):
    gang = ScriptedGang(world, size=1, stall_timeout=20).run()
    gang[0].log_metrics(5000, first_fold=1)
    for step in [*range(10), *[9] * 4]:
        assert gang[0].orders[-1] == "go"
        gang[0].log_metrics(step, second_fold=1)
        world.advance(5)
    assert gang[0].orders[-1] == "stop"


def test_many_ranks_complaints_leave_room_for_idle_gpus(world):
    gang = ScriptedGang(world, size=12).run()
    for member in gang.members:
        member.log_metrics(notices=[f"Line {member.rank} is bad."])
    for _ in range(12):
        gang[0].log_metrics(gpu_use={"GPU-0": 0})
        world.advance(30)
    assert len(notices(gang)) == 6 and notices(gang)[-1].startswith("Its GPU has been idle")


def test_two_ranks_first_reports_give_no_rate(world):
    gang = ScriptedGang(world, size=2).run()
    gang[0].log_metrics(40, time=1, loss=1)
    gang[1].log_metrics(42, time=1.01, loss=1)
    gang.succeed()
    assert (metrics_of(world).progress()["step"], metrics_of(world).progress()["rate"]) == (42, None)


def test_a_factor_of_the_loss_is_not_shown_as_the_loss(world):
    gang = ScriptedGang(world, size=1).run()
    gang[0].log_metrics(1, loss_scale=65536, loss_weight=1, loss_weighted=0.5)
    gang.succeed()
    assert metrics_of(world).progress()["loss_name"] == "loss_weighted"


def test_the_first_nan_of_a_loss_is_pointed_out_in_each_attempt(world):
    gang = ScriptedGang(world, size=2, retries=1).run()
    gang[0].log_metrics(1, grad_norm=math.nan, best_loss=math.inf, loss=1)
    for step, member in enumerate([gang[1], gang[0], gang[1]], 1000):
        member.log_metrics(step, loss=math.nan)
    gang[1].fail()
    gang.wind_down()
    gang.run()[0].log_metrics(math.nan, Loss=math.nan)
    world.advance(2.1)
    assert notices(gang) == ["'loss' has turned NaN at step 1,000, on rank 1.", "'Loss' has turned NaN, on rank 0."]


def test_a_nan_is_pointed_out_under_the_name_of_its_curve(world):
    metrics = metrics_of(world)
    gang = restarted_after_two_writers(world, second="finetune")
    gang[0].log_metrics(2, writer="finetune", loss=math.nan)  # which its new agent knows as `loss`
    gang.succeed()
    assert [point.name for point in metrics.points() if math.isnan(point.value)] == ["loss (finetune)"]
    assert notices(gang) == ["'loss (finetune)' has turned NaN at step 2, on rank 0."]


def test_a_nan_is_pointed_out_even_if_the_store_is_away_until_the_ranks_have_ended(world):
    gang = ScriptedGang(world, size=1).run()
    with unreadable_sources():
        gang[0].log_metrics(2, loss=math.nan)
        gang.succeed()
    assert "'loss' has turned NaN at step 2, on rank 0." in notices(gang)


def test_idle_gpus_are_told_after_five_minutes_once_and_counted_together(world):
    gang = ScriptedGang(world, size=2).run()

    def use(minutes, first, second):
        for _ in range(2 * minutes):
            for member, percent in zip(gang.members, (first, second), strict=True):
                member.log_metrics(gpu_use={f"GPU-{member.rank}": percent})
                world.advance(15)
        return metrics_of(world).progress()

    assert not use(4, 0, 0) and not use(1, 90, 90) and not use(4, 0, 0) and not use(1, 90, 90)
    assert use(6, 90, 1)["idle_gpus"] == 1
    assert use(1, 90, 90)["idle_gpus"] == 0
    assert use(12, 0, 0)["idle_gpus"] == 2
    assert [text.partition(". ")[0] for text in notices(gang)] == [
        "1 of its 2 GPUs has been idle for 5 minutes, the first on rank 1",
        "All 2 of its GPUs have been idle for 5 minutes",
    ]


def test_points_wait_for_a_store_that_is_away_up_to_a_limit(world, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_WAITING", 5)
    gang = ScriptedGang(world, size=1).run()
    world.store.is_broken = True
    for step in range(7):
        gang[0].log_metrics(step, loss=1)
        world.advance(3)
    world.store.is_broken = False
    world.advance(5)
    gang[0].log_metrics(7, loss=1)
    gang.succeed()
    assert [point.step for point in metrics_of(world).points("loss")] == [0, 1, 2, 3, 4, 7]
    assert notices(gang) == ["Some metrics are left out, since the store has not taken them in time."]
    assert not gang.verdict["cause"]
