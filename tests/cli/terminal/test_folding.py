import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gangflow.cli.terminal.folding import Folding
from gangflow.cli.terminal.text import parse_ranks
from gangflow.core.task_ids import name_ranks


def add(folding, rank, texts, now=0):
    folding.add(rank, [[now, "stdout", text] for text in texts], now)


def taken(folding, now, size):
    return [(ranks, line[2]) for ranks, line in folding.take(now, size)]


def test_lines_fold_around_those_that_differ():
    folding = Folding(1)
    for rank, texts in enumerate(["AxB", "AyB", "AyBB"]):
        add(folding, rank, texts)
    assert taken(folding, 0, 3) == [([0, 1, 2], "A")]
    assert taken(folding, 1, 3) == [([0], "x"), ([1, 2], "y"), ([0, 1, 2], "B"), ([2], "B")]


def test_a_line_waits_while_ranks_keep_joining_it_but_not_for_ever():
    folding, shown = Folding(1), []
    for rank in range(10):
        add(folding, rank, "A", rank / 2)
        shown += taken(folding, rank / 2, 64)
    assert shown == [(list(range(9)), "A")]


@given(st.lists(st.tuples(st.integers(0, 3), st.text("ABC", max_size=4), st.floats(0, 1))))
def test_every_rank_can_read_its_own_output_in_order(batches):
    folding, shown, now = Folding(1), [], 0
    for rank, texts, pause in batches:
        add(folding, rank, texts, now)
        shown += taken(folding, now := now + pause, 4)
    shown += taken(folding, math.inf, 4)
    for rank in range(4):
        printed = "".join(texts for printer, texts, _ in batches if printer == rank)
        assert "".join(text for ranks, text in shown if rank in ranks) == printed


def test_ranks_are_read_and_named():
    assert name_ranks(parse_ranks("7, 0-2,5")) == "ranks 0-2, 5, 7"
    assert name_ranks(range(0, 64, 2), 2) == "ranks 0, 2 +30"


@pytest.mark.parametrize("text", ["", "1,", "-1", "a", "2-1", "0-10000", "9" * 5000, "²"])
def test_bad_ranks_are_refused(text):
    with pytest.raises(ValueError, match="must be ranks from 0"):
        parse_ranks(text)
