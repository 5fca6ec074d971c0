"""Many runs, tasks, ranks and lines. Cost is counted in calls of the store and in bytes."""

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow.store import logs, tags
from gangflow.store.lease import Lease

from .site import add_attempt, add_foreach, add_output


@pytest.fixture
def store():
    return CountingStore()


def counted(site, store, path):
    store.calls = 0
    return site.get(path), store.calls


def test_a_run_of_10000_tasks_is_read_once_and_a_part_at_a_time(serve, store):
    site, path = serve(store), f"/runs/{add_foreach(store, 10_000)}"
    visits = [counted(site, store, path) for _ in range(12)]
    assert max(calls for _, calls in visits) < 2020 and sum(calls for _, calls in visits) < 20_100
    assert max(len(page.html) for page, _ in visits) < 15_000
    (first, _), (last, calls) = visits[0], visits[-1]
    assert "9,001 more tasks" in first.text and "work-7 failed, restarted" in first.lanes
    assert calls < 5 and "more tasks" not in last.text and "data-wait" not in last.html
    assert last.lanes[1].startswith("work all 10,000 up to 1")
    assert last.lanes[2:] == ["work-7 failed, restarted", "work-9999 10.0× the median"]  # noqa: RUF001

    page, calls = counted(site, store, f"{path}/steps/work?order=slowest")
    assert calls < 9 and len(page.lanes) == 100 and page.lanes[0].startswith("work-9999")
    assert site.get(site.get(f"{path}/steps/work").link("Next")).lanes[:2] == ["work-100", "work-101"]
    assert counted(site, store, f"{path}/tasks/work-5000")[1] < 16


def test_a_running_run_costs_only_its_news(serve, store):
    records = add_foreach(store, 500, state=None)
    records.leases[1].claim({"host": "elsewhere", "space": "", "time": 1e10})  # a launcher that stays alive
    site, path = serve(store), f"/runs/{records}"
    site.get(path)
    add_attempt(records, "work-500", 1200, None)
    page, calls = counted(site, store, path)
    assert calls < 12 and page.states["work"] == "running" and "500 of 501" in page.text


def test_a_wide_gang_shows_the_ranks_that_stand_out(serve, store):
    records = add_run(store, 1000, state="stopped", graph={"steps": {}}, kind="script")
    add_attempt(records, "train", 1000, 5, size=512, cause={"kind": "signal", "message": "SIGSEGV", "rank": 300})
    add_attempt(
        records, "train", 1005, 40, 1, 512, by_rank=[40 if rank == 77 else 10 + rank % 5 for rank in range(512)]
    )
    site = serve(store)
    assert site.get(f"/runs/{records}").lanes == [
        "train 512 ranks failed, restarted",
        "train rank 77 3.3× the median",  # noqa: RUF001
        "train rank 300 failed, restarted",
    ]
    page, calls = counted(site, store, f"/runs/{records}/tasks/train?attempt=1")
    assert "rank 300 of 512" in page.text and len(page.lanes) == 100 and calls < 20


def test_runs_are_searched_by_flow_tag_and_state(serve, store):
    old = add_run(store, 1, flow="G", state="failed", user="ada")
    for time in range(2, 2000):
        add_run(store, time)
    live = add_run(store, 2000, state=None, tags=["first"])
    Lease.take(live)
    tags.change(live, live.run(), ["first"], ["best"])
    site = serve(store)

    page, calls = counted(site, store, "/")
    assert page.runs[0] == str(live) and len(page.runs) == 50 and calls < 200
    assert site.get(page.link("Older")).runs[0] == "F/1950000000"
    assert site.get("/?flow=G").runs == site.get("/?tag=user:ada").runs == [str(old)]
    assert site.get("/?tag=best").runs == site.get("/?state=running&flow=F").runs == [str(live)]
    assert not site.get("/?tag=first").runs
    path = "/?state=failed"
    for _ in range(4):
        page, calls = counted(site, store, path)
        path = page.link("Older")
        assert calls < 1600
    assert page.runs == [str(old)] and not path


@pytest.mark.parametrize(("text", "first", "link"), [("", "", "Earlier"), ("7", "start", "Later")])
def test_paging_shows_each_line_once(serve, store, text, first, link):
    records, written = add_run(store, 1000), []
    for task_id, attempt in (("end", 0), ("end-worker-1", 0), ("end-worker-9", 0), ("end", 1)):
        pieces = [[f"{task_id} {attempt} {piece} {n}" for n in range(37 * piece)] for piece in range(1, 9)]
        add_output(records, task_id, pieces, attempt)
        written += [line for lines in pieces for line in lines]
    site, path, seen = serve(store), f"/runs/{records}/logs?q={text}&after={first}", []
    while path:
        page = site.get(path)
        seen = seen + page.lines if first else page.lines + seen
        path = page.link(link)
        assert len(page.lines) <= 400
    assert seen == [line for line in written if text in line]
    assert {line.split()[0] for line in site.get(f"/runs/{records}/logs?rank=2").lines} == {"end-worker-1"}


def test_a_huge_log_is_read_only_as_far_as_a_page_needs(serve, store):
    records = add_run(store, 1000)
    add_output(records, "end", [["a NEEDLE"], *[["x" * 1000] * 4000] * 8])
    site = serve(store)
    page, calls = counted(site, store, f"/runs/{records}/logs")
    assert calls < 8 and len(page.lines) == 400
    page, calls = counted(site, store, f"/runs/{records}/logs?q=needle")
    assert calls < 12 and not page.lines
    assert site.get(page.link("Earlier")).lines == ["a NEEDLE"]


def test_a_page_of_a_long_log_fetches_only_what_is_new_and_forgets_what_is_scrubbed(serve, store):
    records = add_run(store, 1000)
    writer = add_output(records, "end", [[f"{second} {n} {'x' * 80}" for n in range(20)] for second in range(2000)])
    site, path = serve(store), f"/runs/{records}/logs"
    site.get(path)
    costs = []
    for second in range(40):
        writer.append(batch := logs.encode([(1000, "stdout", f"{second} {n} {'y' * 80}") for n in range(20)]))
        store.bytes = 0
        page, calls = counted(site, store, path)
        assert page.lines[-1].startswith(f"{second} 19 y") and len(page.lines) == 400 and calls < 12
        costs.append(store.bytes)
    assert sorted(costs)[30] < 2 * len(batch)  # the others fetch a piece that has been merged since
    logs.of_task(records, "end", 0).scrub(["stdout"], has_ended=False)
    assert not site.get(path).lines


def test_lines_look_as_on_a_terminal_and_a_long_one_is_cut_around_its_match(serve, store):
    records = add_run(store, 1000)
    add_output(records, "end", [["\x1b[31mred\x1b[0m", "10%\r100%\r", "\ud800", "x" * 10**6 + "a.b" + "y" * 10**6]])
    site = serve(store)
    assert site.get(f"/runs/{records}/logs").lines[:3] == ["red", "100%", "?"]
    page = site.get(f"/runs/{records}/logs?q=A.b")
    assert len(page.lines) == 1 and "x<mark>a.b</mark>y" in page.html and len(page.html) < 5000
