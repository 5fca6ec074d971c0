"""The pages as a browser sees them."""

import pytest
from client.stored_runs import CountingStore, add_run
from playwright.sync_api import expect

from support.flows import gang, single
from support.metrics import add_training

from .site import add_foreach, add_output


def test_a_run_is_followed_live_and_shows_its_restart_and_its_straggler(project, ui, page):
    body = """
        print("hello from", rank, "in attempt", attempt + 1)
        if rank == 1 and not attempt:
            open("failed", "w").close()
            raise ValueError
        open(f"returned-{attempt}-{rank}", "w").close()
        if attempt and rank == 2:
            while not all(os.path.exists(f"returned-1-{other}") for other in range(4)):
                time.sleep(0.05)
            time.sleep(2 + time.time() - os.path.getmtime("failed"))
    """
    then = "while not os.path.exists('finish'): time.sleep(0.05)"
    project.flow(gang(body, "retry(times=1)", then=then))
    site, launcher = ui(), project.start("run")
    page.goto(f"{site.url}/runs/F/{launcher.run_id}")
    page.evaluate("window.isFirstLoad = true")
    expect(page.get_by_label("join: running")).to_be_visible()
    expect(page.get_by_label("end: pending")).to_be_visible()
    project.write("finish", "")
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    expect(page.get_by_label("end: succeeded")).to_be_visible()
    assert page.evaluate("window.isFirstLoad")

    lanes = page.locator(".lane", has_text="train")
    expect(lanes.filter(has=page.locator("rect.failed"))).to_contain_text(["rank 1"])
    expect(lanes.nth(2)).to_contain_text("the median")
    assert lanes.nth(2).locator("rect.slow").bounding_box()["width"] > 3
    lanes.nth(1).locator("> a").click()
    expect(page.locator("#lines")).to_contain_text("hello from 1 in attempt 2")
    page.get_by_label("attempt", exact=True).select_option("1")
    expect(page.locator("#lines")).to_contain_text("hello from 1 in attempt 1")
    page.get_by_role("link", name="gangflow").click()
    page.get_by_label("state").select_option("failed")
    expect(page.locator("#runs")).to_have_text("No run matches.")


def test_users_text_stays_text_and_a_card_is_sandboxed(project, ui, page):
    site, asked = ui(), []
    text = f'"></pre></title><img src="{site.url}/img"><script src="{site.url}/script"></script>'
    body = f"""
        text = {text!r}
        print(text)
        current.card.append(Markdown("# Results\\n\\n" + text))
        setattr(self, text, 1)
        assert attempt, text
    """
    source = single(
        body, "retry(times=1)", "card", then=f"raise ValueError({text!r})", top="from gangflow.cards import *"
    )
    project.flow(source.replace("def start(self):", f"def start(self):\n        {text!r}"))
    run = f"{site.url}/runs/F/{project.run('run', '--tag', text, env={'GANGFLOW_USER': text}, code=1).run_id}"
    page.on("request", lambda request: asked.append(request.url))
    for address, times in {
        site.url: 2,
        run: 4,
        f"{run}/steps/start": 1,
        f"{run}/logs": 1,
        f"{run}/tasks/start": 3,
    }.items():
        page.goto(address)
        assert page.locator("main").text_content().count(text) >= times
        assert page.locator("main img, main script").count() == 0
    page.get_by_label("text").fill(text)
    page.get_by_role("button").click()
    expect(page.locator("mark")).to_have_text(text)
    expect(page.get_by_label("text")).to_have_value(text)

    card = page.frame_locator("iframe")
    expect(card.get_by_role("heading", name="Results")).to_be_visible()
    has_no_scripts = "matchMedia('(scripting: none)').matches"
    assert page.frames[1].evaluate(has_no_scripts) and not page.evaluate(has_no_scripts)
    page.goto(site.url + page.locator("iframe").get_attribute("src"))
    assert page.evaluate(has_no_scripts)
    assert all(url.startswith((run, f"{site.url}/static/")) or url == f"{site.url}/" for url in asked), asked


def test_a_page_goes_on_reading_a_wide_run_and_searching_a_long_log(serve, page):
    records = add_foreach(store := CountingStore(), 2500)
    add_output(records, "start", [["the needle"], *[["hay"]] * 2500])
    page.goto(f"{serve(store).url}/runs/{records}")
    expect(page.locator(".lane", has_text="work-2499")).to_contain_text("the median")
    page.get_by_role("link", name="Logs").click()
    page.get_by_label("text").fill("needle")
    page.keyboard.press("Enter")
    expect(page.locator("#lines span")).to_have_text(["the needle"])


def test_curves_grow_live_and_show_a_restart_where_it_was_in_a_narrow_window_too(serve, page):
    records = add_run(CountingStore(), 1, state=None)
    add_training(records, range(801), ranks=2)
    page.goto(f"{serve(records.store).url}/runs/{records}/logs")
    page.get_by_role("link", name="Metrics").click()
    chart = page.get_by_role("img", name="loss")
    expect(chart.locator(".line")).to_have_count(2)
    add_training(records, range(500, 1001), attempt=1, ranks=2)
    expect(chart.locator(".mark text")).to_have_text("attempt 2")
    expect(page.locator("figcaption b")).to_have_text("1,000")
    expect(page.locator("#ranks tr")).to_have_count(3)
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        whole = chart.evaluate("(it) => it.getBoundingClientRect().toJSON()")
        for lost in (".faded .stroke", ".mark rect"):
            box = chart.locator(lost).first.evaluate("(it) => it.getBoundingClientRect().toJSON()")
            shares = [(box[side] - whole["left"]) / whole["width"] for side in ("left", "right")]
            assert shares == pytest.approx([0.5, 0.8], abs=0.02)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
