"""The page of metrics. `test_browser.py` has it in Chromium."""

import math
import re

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow.cli.web.charts import SIZE, Axis, Chart, Line, Spot
from support.metrics import add_training


def labels(page):
    return set(re.findall(r'class="line (\S+)" data-label="rank (\d+)"', page.html))


@pytest.mark.parametrize("is_logarithmic", [False, True])
@pytest.mark.parametrize(
    "values",
    [[0], [5, 5], [math.nan], [-1.7e308, 1.7e308], [5e-324, 1e-320], [1, 1 + 1e-15], [-3, 0, 2e-9, 7], [1e-8, 1e8]],
)
def test_any_values_lie_inside_a_chart_that_has_few_ticks(values, is_logarithmic):
    spots = [Spot(x, value, value, value, False) for x, value in enumerate(values)]
    chart = Chart("", "", [Line("", 0, spots)], [], Axis(str, is_whole=True), Axis(str, is_logarithmic=is_logarithmic))
    (shape,) = chart.shapes()
    assert all(0 <= int(number) <= SIZE for number in re.findall(r"-?\d+", shape.path + shape.dots))
    assert bool(shape.dots) != math.isnan(values[0])
    assert 1 <= len(chart.up.ticks()) <= 7 and 1 <= len(chart.across.ticks()) <= 7


def test_a_wide_gang_shows_the_chosen_ranks_and_those_that_differ_most(serve):
    records = add_run(CountingStore(), 1, state=None)
    site = serve(records.store)
    address = f"/runs/{records}/metrics"
    assert "Nothing has been logged" in site.get(address).text
    odd = {77: 100, 123: math.nan}
    add_training(
        records, range(40), ranks=150, names=("loss", "<b>"), value=lambda step, rank: odd.get(rank, rank / 99)
    )
    page = site.get(address)
    assert {("colour-0", "0"), ("colour-7", "7"), ("colour-none", "77"), ("colour-none", "149")} <= labels(page)
    assert len(labels(page)) <= 24 and "not finite" in page.text and 'aria-label="&lt;b&gt;"' in page.html
    assert "123 NaN" in site.get(page.link("Next")).text
    chosen = site.get(f"{address}?ranks=60,70&q=LOSS&by=time&scale=log")
    assert {("colour-0", "60"), ("colour-1", "70")} <= labels(chosen) and chosen.html.count("<figure") == 1
    assert "must be ranks from 0" in site.get(f"{address}?ranks=x", 400).text
    assert "has no task 'other'" in site.get(f"{address}?task=other", 404).text
    assert site.get(f"/runs/{records}/tasks/end").link("Metrics") == f"{address}?task=end"
