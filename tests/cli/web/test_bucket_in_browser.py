"""Runs from pods and a bucket, in a Chromium of its own on the test cluster's network."""

import contextlib
import re

from playwright.sync_api import expect

from support.proxy import Proxy

from .chromium import chromium

TRAIN = """
    import json
    with open(os.environ["GANGFLOW_METRICS_FILE"], "a") as metrics:
        for step in range(30):
            print(json.dumps({"step": step, "loss": float(sys.argv[2]) * (30 - step)}), file=metrics)
"""


def test_runs_from_pods_are_compared_from_a_bucket_that_goes_away(project, own_cluster, ui):
    own_cluster.use_s3()
    project.script(TRAIN)
    project.tool("run", "--with", "kubernetes", "train.py", "--lr", 0.1, "--token", "hunter2")
    project.script(TRAIN + "    print('edited')\n")
    project.tool("run", "train.py", "--lr", 0.2, "--token", "hunter3")
    with contextlib.closing(Proxy(project.env["METAFLOW_S3_ENDPOINT_URL"])) as bucket, chromium() as browser:
        project.env["METAFLOW_S3_ENDPOINT_URL"] = bucket.url
        page, site = browser.new_page(), ui()
        page.set_default_timeout(120_000)
        page.clock.install()
        page.goto(site.url)
        expect(page.locator("td.differs")).to_have_text(["--lr 0.2", "--lr 0.1"])
        assert "hunter" not in page.content()
        page.get_by_label("Choose all").check()

        bucket.is_down = True
        bucket.cut()
        page.clock.fast_forward(60_000)
        expect(page.locator("#stale")).to_have_text("The store cannot be read. Trying again.")
        page.get_by_role("button", name="Compare 2 runs").click()
        expect(page.locator("h1")).to_have_text("The store cannot be read")
        bucket.is_down = False

        expect(page.get_by_role("row", name="argument --lr").locator("td")).to_have_text(["0.1", "0.2"])
        expect(page.get_by_role("row", name=re.compile("^image ")).locator("td").first).to_contain_text("sha256:")
        expect(page.get_by_role("img", name="loss").locator(".line")).to_have_count(2)
        expect(page.locator(".diff .added")).to_have_text("+print('edited')")
