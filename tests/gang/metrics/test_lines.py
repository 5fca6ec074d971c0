"""Reading `GANGFLOW_METRICS_FILE`, and writing it with `current.log_metrics`."""

import math

import numpy
import pytest

from gangflow import GangflowError, current
from gangflow.gang.metrics.batch import MOST_NAMES
from gangflow.gang.metrics.lines import LONGEST_LINE, LinesFile

CLEAN = '{"step": 1, "loss": 0.5}\n{"step": 2, "loss": 0.25}\n'
POINTS = {"loss": [(1, 0.5), (2, 0.25)]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


def read(path, batch, text=None):
    if text is not None:
        path.write_bytes(text.encode())
    file = LinesFile(str(path))
    while file.read(batch, is_last=True):
        pass
    return batch.points


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"\ufeff{CLEAN}",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n\t"),
        CLEAN.rstrip(),
        CLEAN + '{"step": 3, "loss": 0.1',
        CLEAN.replace("step", "Step"),
        CLEAN.replace("step", "global_step"),
        CLEAN.replace("0.5", '"0.5"').replace("1,", '"1",').replace("2,", "2.0,"),
        CLEAN.replace("}", ', "phase": "train", "at": "2026-01-31", "sizes": [1, 2], "best": null}'),
        '{"loss": 0.5, "step": 1}\n{"step": 2}\n{"loss": 0.25}\n',
    ],
)
def test_a_file_as_programs_write_it_gives_the_same_points(path, batch, text):
    assert read(path, batch, text) == POINTS and not batch.notices


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{'step': 3, 'loss': 1}", "is no JSON object"),
        ("[3, 1]", "is no JSON object"),
        ("[" * 100_000, "is no JSON object"),
        ('{"step": "last", "loss": 1}', "has a step that is no number"),
        ('{"step": Infinity, "loss": 1}', "has a step that is no number"),
        ('{"loss": "0,5"}', "has text for 'loss'"),
        ('{"loss": "tensor(0.5)"}', "has text for 'loss'"),
        ("x" * 3 * LONGEST_LINE, "is over 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_once_and_costs_no_other(path, batch, line, said):
    assert read(path, batch, CLEAN.replace("\n", f"\n{line}\n")) == POINTS
    (notice,) = batch.notices
    assert notice.startswith(f"Line 2 of GANGFLOW_METRICS_FILE {said}")


def test_a_line_is_taken_when_it_is_whole_and_a_file_may_be_written_anew(path, batch):
    file = LinesFile(str(path))
    for text in (None, CLEAN[:10], CLEAN[:30], CLEAN, CLEAN, CLEAN.replace("1", "3").replace("2,", "4,")):
        if text:
            path.write_text(text)
        file.read(batch, is_last=False)
    assert batch.points == {"loss": [(1, 0.5), (2, 0.25), (3, 0.5), (4, 0.25)]} and not batch.notices


def test_a_total_that_stands_for_none_is_ignored(path, batch):
    read(path, batch, '{"total_steps": 9, "max_steps": -1}\n{"max_steps": Infinity}\n')
    assert batch.total_steps == 9


def test_names_are_safe_distinct_and_bounded(path, batch):
    odd = r'{"at hunter2-token": 1, "a\u001b[2J\ud800": 2, "system/cpu": 3, "card": 4111111111111111, "": 5}'
    many = "".join(f'{{"loss{number}": 1}}\n' for number in range(MOST_NAMES))
    points = read(path, batch, f"{odd}\n{many}")
    assert list(points)[:4] == ["at ***", "a?[2J\\ud800", "system/cpu (file)", "value"]
    assert points["value"] == [(None, 5)] and len(points) == MOST_NAMES and "Only 2,000 names" in batch.notices[0]


def test_log_metrics_takes_what_training_code_has(path, batch, monkeypatch):
    current.log_metrics(step=1, loss=1)  # outside a run
    monkeypatch.setenv("GANGFLOW_METRICS_FILE", str(path))
    current.log_metrics({"val/acc": numpy.float32(0.5)}, step=numpy.int64(7), total_steps=9, best=None)
    current.log_metrics(loss=numpy.array([math.inf]), norms={"head": 2})
    for bad in ("high", numpy.zeros(2), [1]):
        with pytest.raises(GangflowError, match=r"takes single numbers, and 'loss' \(\w+\) is none"):
            current.log_metrics(step=8, loss=bad)
    assert read(path, batch) == {"val/acc": [(7, 0.5)], "loss": [(7, math.inf)], "norms/head": [(7, 2)]}
    assert batch.total_steps == 9
