"""Choosing and comparing runs in Chromium, and what a live page keeps as it changes."""

import re

from client.stored_runs import CountingStore, add_run
from playwright.sync_api import expect

from gangflow.store.lease import Lease
from support.flows import single

from .site import add_attempt, add_output, add_with_parameters


def test_fields_agree_with_the_list_after_back_and_forward(serve, page):
    store = CountingStore()
    add_run(store, 1, flow="A", tags=["first"])
    add_run(store, 2, flow="B", tags=["second" * 30])
    page.goto(serve(store).url)
    names, flow, text = page.locator("td.run b"), page.get_by_label("flow"), page.get_by_label("text")
    flow.select_option("A")
    expect(names).to_have_text(["A"])
    page.go_back()
    expect(names).to_have_text(["B", "A"])
    expect(flow).to_have_value("")
    text.fill("COND")
    text.press("Enter")
    expect(names).to_have_text(["B"])
    page.go_back()
    expect(names).to_have_text(["B", "A"])
    expect(text).to_have_value("")
    page.go_forward()
    expect(text).to_have_value("COND")
    page.get_by_title("second" * 30).click()
    page.get_by_label("With the tag").click()
    expect(names).to_have_text(["B", "A"])
    page.go_back()
    expect(names).to_have_text(["B"])
    expect(page.get_by_label("With the tag")).to_be_checked()


def test_a_live_list_keeps_its_ticks_and_its_focus_and_fits_a_phone(serve, page):
    store = CountingStore()
    runs = [add_with_parameters(store, time, lr=time, data="x" * 150 + str(time)) for time in (1, 2, 3)]
    page.set_viewport_size({"width": 420, "height": 800})
    page.clock.install()
    page.goto(serve(store).url)
    for records in runs[:2]:
        page.get_by_label(f"Choose {records}").check()
    add_with_parameters(store, 4, lr=4)
    page.clock.fast_forward(60_000)
    expect(page.locator("td.run")).to_have_count(4)
    expect(page.get_by_label(f"Choose {runs[1]}")).to_be_focused()
    assert page.evaluate("runs.scrollWidth <= runs.clientWidth && document.documentElement.scrollWidth <= 420")
    page.get_by_role("button", name="Compare 2 runs").click()
    expect(page.get_by_role("row", name="parameter lr").locator("td")).to_have_text(["1", "2"])
    page.get_by_label("scale").select_option("log")
    page.wait_for_url(re.compile("scale=log"))
    expect(page.locator("h1")).to_have_text("2 runs compared")
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_fields_follow_a_live_task_to_its_next_attempt_and_rank(serve, page):
    records = add_run(CountingStore(), 1000, state=None, kind="script", graph={"steps": {}})
    Lease.take(records)
    add_attempt(records, "train", 1000, None, size=3)
    add_output(records, "train", [["first of 0"]])
    add_output(records, "train-worker-1", [["first of 2"]])
    page.goto(f"{serve(records.store).url}/runs/{records}/tasks/train")
    rank, text = page.get_by_label("Rank"), page.get_by_label("text")
    expect(rank).to_have_value("0")
    text.fill("a draft")

    add_attempt(records, "train", 1000, 1, size=3, cause={"kind": "signal", "message": "SIGSEGV", "rank": 2})
    expect(page.locator("#lines")).to_contain_text("first of 2")
    assert rank.input_value() == "2"
    expect(text).to_be_focused()

    lane = page.locator(".lane > a", has_text="rank 1")
    lane.focus()
    add_output(records, "train", [["second of 0"]], attempt=1)
    add_attempt(records, "train", 1001, None, attempt=1, size=3)
    expect(page.locator("#lines")).to_contain_text("second of 0")
    assert (rank.input_value(), text.input_value()) == ("0", "a draft")
    expect(page.get_by_label("attempt", exact=True).locator("option")).to_have_text(["Last attempt", "1", "2"])
    expect(lane).to_be_focused()


def test_a_real_flow_shows_its_values_and_its_live_card_stays_scrolled(project, ui, page):
    body = """
        self.score = {"loss": 0.25}
        current.card.append(Markdown("line\\n\\n" * 200))
        current.card.refresh(force=True)
        while not os.path.exists("go"): time.sleep(0.05)
        current.card.append(Markdown("the news"))
    """
    inputs = "class F(FlowSpec):\n    lr = Parameter('lr', default=0.1)\n    keys = IncludeFile('keys')\n"
    source = single(body, "card(type='blank')", top="from gangflow.cards import *\nfrom gangflow import IncludeFile")
    project.flow(source.replace("class F(FlowSpec):\n", inputs))
    project.write("keys.txt", "hunter2")
    site, launcher = ui(), project.start("run", "--lr", 0.5, "--keys", "keys.txt")
    page.goto(f"{site.url}/runs/F/{launcher.run_id}")
    expect(page.locator("#header")).to_contain_text("lr=0.5")
    assert "hunter2" not in page.content()
    expect(page.get_by_label("start: running")).to_be_visible()
    page.goto(f"{site.url}/runs/F/{launcher.run_id}/tasks/start")
    card = page.frame_locator("iframe")
    card.get_by_text("line").nth(100).scroll_into_view_if_needed()
    visits = page.evaluate("history.length")
    project.write("go", "")
    expect(card.get_by_text("the news")).to_be_attached()
    expect(card.get_by_text("line").nth(100)).to_be_in_viewport()
    expect(page.locator("#artifacts")).to_contain_text("{'loss': 0.25}")
    assert page.evaluate("history.length") == visits
