"""Writing and reading a task's metrics."""

import math

import pytest
from client.stored_runs import CountingStore, add_run
from hypothesis import given, settings
from hypothesis import strategies as st

from gangflow.exception import GangflowError, StoreError
from gangflow.store.metrics import writer
from gangflow.store.metrics.curves import Curve
from gangflow.store.metrics.reading import TaskMetrics, tasks_with_metrics
from gangflow.store.runs import new_verdict
from support.metrics import add_training, column


@pytest.fixture
def records():
    return add_run(CountingStore(), 1, state=None)


def objects(records):
    return records.store.keys(records.metric_points_folder)


def steps_of(records, **options):
    return [(each.step, each.attempt) for each in TaskMetrics(records, "end").points("loss", **options)]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.lists(st.floats(), min_size=1, max_size=30), min_size=1, max_size=8))
def test_a_curve_keeps_each_buckets_extremes_and_nans_however_its_points_arrive(parts):
    curve = Curve(0, 0)
    values = []
    for part in parts:
        again = values[-2:]  # as from pieces that overlap
        piece = column(range(len(values) - len(again), len(values) + len(part)), again + part)
        piece.start = len(values) - len(again)
        curve.add(piece, 8)
        values += part
    buckets = curve.buckets()
    assert len(buckets) <= 8 and curve.count == len(values) and curve.last_step == len(values) - 1
    for number, bucket in enumerate(buckets):
        own = values[number * curve.width : (number + 1) * curve.width]
        finite = list(filter(math.isfinite, own))
        assert (bucket.finite, bucket.not_finite) == (len(finite), len(own) - len(finite))
        if finite:
            assert (bucket.low, bucket.high) == (min(finite), max(finite))
            assert (
                abs(bucket.mean / 4 - sum(it / 4 / len(finite) for it in finite)) <= 1e-9 * max(map(abs, finite)) + 1e-9
            )


def test_objects_grow_with_neither_ranks_nor_writes():
    counts = []
    for ranks in (1, 32):
        records = add_run(CountingStore(), 1, state=None)
        add_training(records, range(300), ranks=ranks, at_once=1)
        counts.append(len(objects(records)))
        assert [it.value for it in TaskMetrics(records, "end").points("loss", rank=ranks - 1)] == list(range(300))
    assert counts == [13, 13]  # 300 is 454 in base 8


def test_the_curves_of_a_million_steps_take_few_requests_and_bytes_and_keep_a_spike(records):
    add_training(
        records, range(1_000_000), at_once=7000, value=lambda step, rank: 9 if step == 654_321 else 1 / (step + 1)
    )
    stored = sum(map(len, records.store.values.values()))
    records.store.calls = 0
    records.store.bytes = 0
    (series,) = TaskMetrics(records, "end").curves()["loss"]
    assert records.store.calls <= 10 and records.store.bytes < stored / 10
    assert (series.data.count, series.data.last_step) == (1_000_000, 999_999)
    (spike,) = (each for each in series.data.buckets() if each.high == 9)
    assert 0 <= spike.step - 654_321 < 2048


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("failing", ["put", "delete"])
def test_a_store_that_fails_now_and_then_loses_and_doubles_nothing(records, monkeypatch, failing, is_written):
    monkeypatch.setattr(writer, "FULL_PIECE", 50)
    monkeypatch.setattr(writer, "_BEYOND_OVERVIEW", 7)
    real = getattr(records.store, failing)
    calls = []

    def unreliable(*arguments):
        calls.append(arguments)
        if len(calls) % 3 or is_written:
            real(*arguments)
        if not len(calls) % 3:
            raise StoreError("no reply")

    monkeypatch.setattr(records.store, failing, unreliable)
    writing = writer.MetricsWriter(records, "end", 0)
    for step in range(0, 140, 2):
        columns = {("loss", 0): column([step, step + 1], [1, 1])}
        try:
            writing.append(columns)
        except StoreError:
            writing.append(columns)
        writing.tidy()
        assert steps_of(records) == [(each, 0) for each in range(step + 2)]
        assert TaskMetrics(records, "end").curves()["loss"][0].data.count == step + 2


def test_a_reader_follows_a_merge_but_reports_a_piece_that_is_lost(records, monkeypatch):
    writing = writer.MetricsWriter(records, "end", 0)
    for step in range(7):
        writing.append({("loss", 0): column([step], [1])})
    keys = records.store.keys

    def keys_before_merge(folder):
        listed = keys(folder)
        if len(listed) == 7 and folder.endswith("/0"):
            writing.append({("loss", 0): column([7], [1])})
            writing.tidy()
        return listed

    monkeypatch.setattr(records.store, "keys", keys_before_merge)
    assert len(steps_of(records)) == 8
    writing.append({("loss", 0): column([8], [1])})
    records.store.delete(f"{records.metric_points_folder}/end/0/0-8.bin")
    with pytest.raises(StoreError, match="has lost a piece"):
        steps_of(records)


def test_steps_that_a_later_attempt_does_again_are_marked_name_by_name(records):
    add_training(records, range(1, 7), ranks=2, names=("loss", "epoch"))
    add_training(records, range(5, 9), attempt=1)
    add_training(records, [math.nan, 3, 4], attempt=2)  # from an older checkpoint
    assert steps_of(records, rank=0) == [(1, 0), (2, 0), (None, 2), (3, 2), (4, 2)]
    assert steps_of(records, rank=1) == [(1, 0), (2, 0)]
    every = TaskMetrics(records, "end").points(rank=0, with_redone=True)
    assert [(it.name, it.step) for it in every if it.is_redone] == [("loss", n) for n in (3, 4, 5, 6, 5, 6, 7, 8)]
    with pytest.raises(GangflowError, match=r"has no 'los'.*loss"):
        TaskMetrics(records, "end").points("los")


def add_folder(records, attempt, place, **steps):
    """An attempt that has logged these names to one TensorBoard folder. Each value is the attempt's number."""
    sources = [{"name": name, "rank": 0, "place": place} for name in steps]
    records.metric_sources("end")[attempt].overwrite({"sources": sources})
    columns = {(name, 0): column(each, [attempt] * len(each)) for name, each in steps.items()}
    writer.MetricsWriter(records, "end", attempt).append(columns)


def kept(records):
    found = {}
    for point in TaskMetrics(records, "end").points():
        found.setdefault(point.name, []).append((point.step, point.value))
    return found


@pytest.mark.parametrize("steps", [[9], [9, 19], [0, 1], [49], [49, 99], [70, 140, 210]])
def test_a_new_folder_that_begins_from_the_start_hides_nothing_of_the_earlier_one(records, steps):
    add_folder(records, 0, "version_0", loss=range(9, 120, 10), only_here=[1])
    add_folder(records, 1, "version_1", loss=steps)
    earlier = [(step, 0) for step in range(9, 120, 10)]
    assert kept(records) == {"loss (attempt 1)": earlier, "only_here": [(1, 0)], "loss": [(it, 1) for it in steps]}


@pytest.mark.parametrize("steps", [[69], [109], [19, 29], [129, 139], [500]])
def test_a_new_folder_that_resumes_goes_on_with_the_curve_though_it_logs_its_settings_again(records, steps):
    add_folder(records, 0, "version_0", loss=range(9, 120, 10), hp_metric=[0])
    add_folder(records, 1, "version_1", loss=steps, hp_metric=[0])
    earlier = [(step, 0) for step in range(9, min(steps[0], 120), 10)]
    assert kept(records) == {"loss": earlier + [(it, 1) for it in steps], "hp_metric": [(0, 1)]}


def test_a_curve_that_an_attempt_did_not_reach_is_judged_against_its_own_folder(records):
    add_folder(records, 0, "version_0", loss=range(9, 300, 10), val=[99, 199])
    add_folder(records, 1, "version_1", loss=range(9, 70, 10))
    add_folder(records, 2, "version_2", loss=range(59, 300, 10), val=[99, 199, 299])
    counts = {name: len(kept(records)[name]) for name in TaskMetrics(records, "end").names()}
    assert list(counts.items()) == [("loss", 30), ("val", 3), ("loss (attempt 1)", 30), ("val (attempt 1)", 2)]


@pytest.mark.parametrize("other", [[100, 200, 300], [0, 1, 2]], ids=["evaluations", "a counter of the process"])
def test_a_sparse_curve_does_not_outvote_one_that_resumes(records, other):
    add_folder(records, 0, "version_0", loss=range(0, 140, 10), other=[0, 100])
    add_folder(records, 1, "version_1", loss=range(100, 400, 10), other=other)
    assert TaskMetrics(records, "end").names() == ["loss", "other"]


def test_a_curve_of_several_attempts_is_superseded_as_a_whole_and_only_by_another_folder(records):
    for attempt, (place, steps) in enumerate(
        [("a", [0, 1]), ("a", [0, 1, 2, 3]), ("b", [2, 3]), ("c", [2]), ("d", [0])]
    ):
        add_folder(records, attempt, place, loss=steps)
    assert kept(records) == {"loss (attempt 4)": [(0, 1), (1, 1), (2, 3)], "loss": [(0, 4)]}
    assert len(TaskMetrics(records, "end").points("loss (attempt 4)", with_redone=True)) == 9


@pytest.mark.parametrize(
    ("kind", "has_succeeded", "steps", "expected"),
    [
        ("flow", False, range(3, 5), [1, 2, 3, 4]),
        ("flow", True, None, [1, 2, 3]),  # reused
        ("flow", True, range(7, 9), [7, 8]),  # run anew, by `resume STEP`
        ("script", True, range(4, 6), [1, 2, 3, 4, 5]),
    ],
)
def test_a_resumed_run_goes_on_from_its_origins_curve(kind, has_succeeded, steps, expected):
    origin = add_run(CountingStore(), 1, state=None, kind=kind)
    add_training(origin, range(1, 4))
    add_training(origin, range(1, 4), task="other")
    spec = {"size": 1, "nproc": 1, "lineage": "", "run": origin.id, "program": {}, "work": {}}
    verdict = origin.conclude("end", new_verdict(spec, 0, cause=None if has_succeeded else {"kind": "exception"}))
    resumed = add_run(origin.store, 2, state=None, kind=kind, origin=origin.id)
    if steps:
        add_training(resumed, steps)
    else:
        resumed.conclude("end", verdict)
    assert [step for step, _ in steps_of(resumed)] == expected
    assert list(tasks_with_metrics(resumed)) == ["end"]
