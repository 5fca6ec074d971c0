"""The pages of one run in a browser: following a log, choosing an attempt, and a narrow window."""

from client.stored_runs import CountingStore, add_run
from playwright.sync_api import expect

from gangflow.store import logs
from gangflow.store.lease import Lease

from .site import add_attempt, add_output


def test_a_log_follows_the_rank_that_prints_and_says_when_it_is_paused(serve, page):
    records = add_run(CountingStore(), 1000, state=None)
    Lease.take(records)
    writer = add_output(records, "end", [["hello"]])
    add_output(records, "end-worker-0", [["hello"] * 500])
    page.goto(f"{serve(records.store).url}/runs/{records}/logs")
    paused = page.get_by_text("Paused while you read")
    writer.append(logs.encode([(1001, "stdout", "step 1")]))
    expect(page.get_by_text("step 1")).to_be_in_viewport()
    expect(paused).to_be_hidden()

    page.locator("#lines").evaluate("(it) => it.scrollBy(0, -1000)")
    expect(paused).to_be_in_viewport()
    earlier = page.get_by_role("link", name="Earlier").get_attribute("href")
    writer.append(logs.encode([(1002, "stdout", "step 2")]))
    records.finish({"state": "succeeded", "time": 1003, "report": None})
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    expect(paused).to_be_in_viewport()
    assert not page.get_by_text("step 2").count()
    assert page.get_by_role("link", name="Earlier").get_attribute("href") == earlier
    page.get_by_role("link", name="Follow").click()
    expect(page.get_by_text("step 2")).to_be_in_viewport()
    expect(paused).to_be_hidden()
    expect(page.get_by_role("link", name="Earlier")).not_to_have_attribute("href", earlier)


def test_an_attempt_opens_on_the_rank_that_it_blames_unless_one_was_chosen(serve, page):
    records = add_run(CountingStore(), 1000, state="stopped")
    add_attempt(records, "end", 1000, 1, size=3, cause={"kind": "signal", "message": "SIGSEGV", "rank": 2})
    add_attempt(records, "end", 1001, 1, attempt=1, size=3)
    site = serve(records.store)
    for query, rank in (("", "2"), ("?rank=0", "0")):
        page.goto(f"{site.url}/runs/{records}/tasks/end{query}")
        page.get_by_label("attempt", exact=True).select_option("1")
        expect(page.locator("h1 .badge")).to_have_text("failed")
        expect(page.get_by_label("Rank")).to_have_value(rank)


def test_a_lane_keeps_its_numbers_and_its_state_in_a_narrow_window(serve, page):
    records = add_run(CountingStore(), 1000, state=None, graph={"steps": {}})
    add_attempt(records, "fine_tune_the_language_model_on_each_shard_of_the_data-12-345", 1000, None, size=2)
    page.goto(f"{serve(records.store).url}/runs/{records}")
    for width in (1280, 420):
        page.set_viewport_size({"width": width, "height": 800})
        lane = page.locator(".lane").last
        expect(lane.get_by_text("lost", exact=True)).to_be_in_viewport(ratio=1)
        expect(lane.get_by_text("rank 1")).to_be_in_viewport(ratio=1)
        assert lane.locator("> a").evaluate("(it) => it.scrollWidth <= it.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
