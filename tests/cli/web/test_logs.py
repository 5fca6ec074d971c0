"""A run's logs as one, in the order of time."""

import random

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow.cli.web import output
from gangflow.core.task_ids import rank_task_id
from gangflow.store import logs
from gangflow.store.logs import writer
from gangflow.store.logs.writer import LogWriter

from .site import add_attempt


@pytest.fixture
def store():
    return CountingStore()


def say(records, task_id, *timed, attempt=0):
    """Store a batch for each pair of a time and a text."""
    log = LogWriter(records, task_id, attempt)
    for time, text in timed:
        log.append(logs.encode((time, "stdout", line) for line in text.split("\n")))
    return log


def all_pages(site, path, is_forward):
    path += "&after=start" * is_forward
    pages = []
    while path:
        page = site.get(path)
        if "Reading the store" not in page.text:
            pages.append(page.lines)
            path = page.link("Later" if is_forward else "Earlier")
        assert len(pages) < 500
    return [line for lines in pages[:: 1 if is_forward else -1] for line in lines]


def test_the_last_lines_are_the_newest_whichever_rank_wrote_them(serve, store):
    records = add_run(store, 1000, kind="script", graph={"steps": {}})
    first = say(records, "train", (1000, "hello from 0"), (1003, "step 1"))
    say(records, "train-worker-0", (1001, "\n".join(["hello from 1"] * 500)))
    site = serve(store)
    assert site.get(f"/runs/{records}/logs").lines[-2:] == ["hello from 1", "step 1"]
    first.append(logs.encode([(1004, "stdout", "step 2")]))
    say(records, "train-worker-0", (1005, "again"), attempt=1)
    page = site.get(f"/runs/{records}/logs")
    assert page.lines[-3:] == ["step 1", "step 2", "again"]
    assert page.link("rank 1, attempt 2") == f"/runs/{records}/tasks/train?attempt=2&rank=1"


@pytest.mark.parametrize("seed", range(3))
def test_paging_gives_each_line_once_and_in_order_whatever_the_limits(serve, store, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(writer, "ARCHIVE_PIECE", 700)
    monkeypatch.setattr(output, "LINES", chance.choice([13, 50]))
    monkeypatch.setattr(output, "_MOST_PIECES", chance.choice([2, 5, 1000]))
    records = add_run(store, 1000)
    written = []
    for rank in range(7):
        began = chance.randrange(1000, 1060)
        times = sorted(chance.randrange(began, began + 40) for _ in range(chance.choice([1, 20, 60])))
        texts = [[f"{rank} {n} {part} {chance.choice('aaaaaaab')}" for part in range(1 + n % 3)] for n in range(60)]
        say(records, rank_task_id("end", rank), *zip(times, map("\n".join, texts), strict=False))
        written += [(time, line) for time, lines in zip(times, texts, strict=False) for line in lines]
    expected = [line for _, line in sorted(written, key=lambda each: each[0])]
    site = serve(store)
    for text in ("", "b"):
        for is_forward in (False, True):
            found = all_pages(site, f"/runs/{records}/logs?q={text}", is_forward)
            assert found == [line for line in expected if text in line]


@pytest.mark.parametrize("is_forward", [False, True])
def test_a_log_keeps_its_own_order_if_its_clock_is_set_back(serve, store, monkeypatch, is_forward):
    monkeypatch.setattr(output, "LINES", 2)
    records = add_run(store, 1000)
    say(records, "end", *zip([1005, 1006, 1007, 1001, 1002, 1003, 1008], "abcdefg", strict=True))
    assert all_pages(serve(store), f"/runs/{records}/logs?q=", is_forward) == list("abcdefg")


def test_a_search_of_many_logs_reads_each_about_once(serve, store, monkeypatch):
    monkeypatch.setattr(output, "_MOST_PIECES", 30)
    monkeypatch.setattr(output, "_CACHED_BYTES", 0)
    records = add_run(store, 1000)
    for n in range(300):
        say(records, f"end-{n}", (3000 - n, f"line {n}"))
    site = serve(store)
    assert "lines of 270 more logs may be missing" in site.get(f"/runs/{records}/logs").text
    assert all_pages(site, f"/runs/{records}/logs?q=line+299", False) == ["line 299"]
    store.calls = 0
    assert all_pages(site, f"/runs/{records}/logs?q=line+299", False) == ["line 299"]
    assert store.calls < 450


def test_a_resumed_run_has_the_logs_of_what_it_reused_and_no_others(serve, store):
    first = add_run(store, 1000, state="failed")
    second = add_run(store, 2000, state="failed", origin=first.id)
    third = add_run(store, 3000, state="failed", origin=second.id)
    for records, task in ((first, "a"), (first, "b"), (second, "b"), (second, "c"), (third, "c")):
        began = records.run()["time"]
        add_attempt(records, task, began, 1, size=2)
        say(records, task, (began, f"{task} at {began}"))
    say(first, "a-worker-0", (1001, "a's rank 1"))
    for maker, task in ((first, "a"), (second, "b")):
        third.conclude(task, maker.verdicts(task)[0])
    site = serve(store)
    assert site.get(f"/runs/{third}/logs").lines == ["a at 1000", "a's rank 1", "b at 2000", "c at 3000"]
    found = site.get(f"/runs/{third}/logs?q=rank")
    assert found.lines == site.get(found.link("a, rank 1")).lines == ["a's rank 1"]
