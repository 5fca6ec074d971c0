"""The short text of a value, which is stored beside its pickle."""

import collections
import datetime
from pathlib import PurePosixPath

import numpy
import pytest
from client.stored_runs import CountingStore

from gangflow.core import redaction
from gangflow.core.previews import LONGEST, preview
from gangflow.store.blobs import Blobs


class Loud(list):
    def __repr__(self):
        raise AssertionError("the user's code was called")


@pytest.mark.parametrize(
    "value", [None, True, -3, 1e-5, "", "é\n'\ud800", (1,), [], set(), {"a": [1, (2, None)], 3: {}}, range(3)]
)
def test_a_plain_value_reads_as_python_writes_it(value):
    assert preview("x", value) == repr(value)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (numpy.float32(0.5), "0.5"),
        ({"c", "a", "b"}, "{'a', 'b', 'c'}"),
        (collections.Counter("aa"), "{'a': 2}"),
        ([datetime.date(2020, 1, 2), PurePosixPath("/data")], "[2020-01-02, /data]"),
        ([Loud(), b"x"], "[<Loud>, <bytes>]"),
        (Loud(), None),
        (numpy.zeros(3), None),
        pytest.param(10**5000, None, id="huge"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values(value, text):
    assert preview("x", value) == text


def test_a_huge_or_endless_value_is_cut():
    cycle, doubling = [], [0]
    cycle.append(cycle)
    for _ in range(100):
        doubling = [doubling, doubling]  # whose whole text would never be finished
    for value in (cycle, doubling, "x" * 10**7, list(range(10**5)), set(range(10**5))):
        text = preview("x", value)
        assert len(text) == LONGEST and text.endswith("…")


def test_credentials_are_masked():
    assert preview("api_key", "hunter2") == "***" and preview("max_tokens", 5) == "5"
    assert preview("headers", ["hf_" + "aB3" * 12]) == "['***']"
    assert preview("config", {"db": {"password": "hunter2", "port": 1}}) == "{'db': {'password': ***, 'port': 1}}"
    assert preview("url", "postgres://ada:hunter2@db/x") == "'postgres://ada:***@db/x'"
    assert "hunter2" not in preview("url", "https://host/file?signature=hunter2")
    assert "hunter2" not in preview("url", f"{'x' * (LONGEST - 20)} s3://ada:hunter2{'y' * 50}@host")


def test_the_text_holds_no_secret_and_changes_no_hash(monkeypatch):
    blobs, redactor = Blobs(CountingStore()), redaction.Redactor()
    assert blobs.dump([1], "x") == blobs.dump([1]) | {"text": "[1]"}
    redactor.add(["hunter2-hunter2", "31415926535"])
    monkeypatch.setattr(redaction, "of_task", lambda: redactor)
    assert "text" not in blobs.dump("x" * (LONGEST - 8) + "hunter2-hunter2", "x")
    assert blobs.dump([31415926535], "x")["text"] == "[***]"
