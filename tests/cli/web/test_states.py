"""Pages and cards say what became of each task, attempt and rank."""

import re

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow.store import tags
from gangflow.store.lease import Lease

from .site import add_attempt, add_foreach

RAISED = {"kind": "exception", "type": "KeyError", "message": "k", "rank": 1, "traceback": "KeyError: k"}


@pytest.fixture
def store():
    return CountingStore()


def heading(page):
    return re.search(r'<h1>.*?"badge (\w+)"', page.html)[1]


def add_card(records, task_id, attempt=0):
    card = {"type": "default", "id": None, "title": None, "pathspec": f"{records}/end/{task_id}", "attempt": attempt}
    content = {"components": [], "parameters": [], "artifacts": []}
    records.cards(task_id)[f"{attempt}-0"].overwrite(card | content | {"state": "running", "began": 1, "time": 2})


def add_gang(store, state="failed", **fields):
    steps = {"end": {"transition": "end", "next": [], "is_join": False, "doc": ""}}
    records = add_run(store, 1000, state=state, graph={"steps": steps}, **fields)
    for task_id in ("end", "end-worker-0", "end-worker-1"):
        add_card(records, task_id)
    return records


def test_an_attempt_has_its_own_heading_and_every_rank_is_told_whose_traceback_it_sees(serve, store):
    records = add_gang(store)
    others = [{"kind": "stopped", "rank": 0, "message": ""}, {"kind": "exception", "rank": 2, "message": "its own"}]
    add_attempt(records, "end", 1000, 1, size=3, cause=RAISED, bystanders=others)
    add_attempt(records, "end", 1001, 1, attempt=1, size=3)
    site = serve(store)
    path = f"/runs/{records}/tasks/end"
    assert heading(site.get(path)) == "succeeded" and "first to fail" not in site.get(path).text
    page = site.get(f"{path}?attempt=1")
    assert heading(page) == "failed" and "rank 1 of 3" in page.text
    fates = {
        0: ("another rank failed", "This is rank 0, which was then stopped. "),
        1: ("failed", ""),
        2: ("failed", "This is rank 2, which failed too (its own). "),
    }
    for rank, (state, fate) in fates.items():
        said = f"Rank 1 was the first to fail. {fate}The traceback is that of rank 1."
        page = site.get(f"{path}?attempt=1&rank={rank}")
        assert said in page.text and bool(page.link("Open rank 1")) == (rank != 1)
        card = site.get(f"{path}/cards/0?attempt=1&rank={rank}")
        assert said in card.text and f"Attempt 1 Rank {rank} of 3" in card.text and f">{state}</span>" in card.html

    resumed = add_run(store, 2000, state="failed", origin=records.id)
    resumed.conclude("end", records.verdicts("end")[-1] | {"attempt": 0})
    assert [heading(site.get(f"/runs/{resumed}/tasks/end?attempt={n}")) for n in (1, 2)] == ["failed", "reused"]


def test_the_traceback_of_a_rank_that_waited_is_not_given_to_the_rank_that_is_blamed(serve, store):
    records = add_gang(store)
    late = {"kind": "collective_timeout", "message": "rank 1 never came; rank 2 was the first to notice"}
    add_attempt(records, "end", 1000, 1, size=3, cause=RAISED | late)
    assert "The traceback is that of rank 2." in serve(store).get(f"/runs/{records}/tasks/end").text


def test_a_card_has_the_present_state_and_tags(serve, store):
    records = add_gang(store, None, tags=["old"])
    add_attempt(records, "end", 1000, None)
    site = serve(store)

    def card():
        return site.get(f"/runs/{records}/tasks/end/cards/0").text

    assert "/end lost F" in card()
    Lease.take(records)
    assert "/end running F" in card() and "Tags old" in card()
    tags.change(records, records.run(), ["old"], ["new"])
    add_attempt(records, "end", 1000, 1, cause={"kind": "stopped", "message": "by Ctrl-C"})
    assert (
        "/end stopped F" in card() and "Duration 0:16:40 Attempt 1 Tags new The task was stopped: by Ctrl-C" in card()
    )


def test_a_wide_step_counts_its_tasks_by_state_and_its_slowest_may_have_failed_first(serve, store):
    records = add_foreach(store, 40, state=None)
    add_attempt(records, "work-40", 1001, 30, cause=RAISED)
    add_attempt(records, "work-40", 1031, 1, attempt=1)
    for task in ("work-41", "work-42", "work-43"):
        add_attempt(records, task, 1001, 1, cause=RAISED)
    records.conclude("work-43", records.verdicts("work-43")[0] | {"attempt": 1, "cause": None})
    add_attempt(records, "work-44", 1030, None)
    site = serve(store)
    page = site.get(f"/runs/{records}")
    assert "2 failed, 1 caught, 1 lost" in page.text and page.lanes[1].endswith("2 failed 1 caught 1 lost 2 restarted")
    page = site.get(page.link("2 failed"))
    assert page.lanes == ["work-41 failed", "work-42 failed"]
    assert site.get(page.link("1 caught")).lanes == ["work-43 caught"]
    assert site.get(page.link("1 lost")).lanes == ["work-44 lost"]
    assert len(site.get(page.link("2 restarted")).lanes) == 2
    slowest = site.get(site.get(page.link("All 45")).link("Slowest first"))
    assert [lane.split()[0] for lane in slowest.lanes[:2]] == ["work-40", "work-39"]
    assert re.search(r"work-40 Attempt [^w]* 31\.0s failed, restarted", slowest.text)
    assert "No task of this step has the state 'stopped'" in site.get(f"/runs/{records}/steps/work?state=stopped").text
    assert "must be one of failed" in site.get(f"/runs/{records}/steps/work?state=x", 400).text


def test_a_rank_in_the_debugger_is_shown_until_its_attempt_ends(serve, store):
    records = add_gang(store, None)
    Lease.take(records)
    add_attempt(records, "end", 1000, None, size=3)
    alert = {"kind": "debugger", "ranks": [2], "text": "rank 2 waits at flow.py:7", "time": 1001}
    records.alerts["end"].overwrite({"attempt": 0, "alerts": [alert]})
    site = serve(store)
    assert "running debugger" in site.get("/").text
    for path in (f"/runs/{records}", f"/runs/{records}/tasks/end"):
        assert re.search(f"rank 2 waits at flow.py:7. Attach with: .* debug {records}", site.get(path).text)
    add_attempt(records, "end", 1000, 1, size=3)
    assert "waits at" not in site.get(f"/runs/{records}").text
