"""The names of series from attempt to attempt."""

import pytest

from gangflow.gang.metrics.naming import Naming


def names(*attempts):
    """The names in the last attempt. Each attempt lists the writers of `loss`, as a folder or with its first step."""
    sources = []
    for writers in attempts:
        naming = Naming(sources)
        for number, writer in enumerate(writers):
            place, step, rank = (*writer, 0)[:3] if isinstance(writer, tuple) else (writer, 0, 0)
            about = {"tag": "loss", "label": place.rpartition("/")[2], "place": f"./{place}", "first_step": step}
            naming.add({"name": str(number), "rank": rank, **about})
        sources = naming.sources()
    return [naming.of(str(number), rank) for number in range(len(writers))]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("runs/a", "runs/a"),
        ("runs/Dec31_23-59-58_HOST", "runs/Jan01_00-00-03_HOST"),
        ("runs/Dec31_23-59-58_HOSTlr_0.1", "runs/Jan01_00-00-03_HOSTlr_0.1"),
        ("lightning_logs/version_9", "lightning_logs/version_10"),
        ("outputs/2026-12-31/23-59-58/tb", "outputs/2027-01-01/00-00-03/tb"),
        ("logs/fit/20261231-235958", "logs/fit/20270101-000003"),
        ("logs/2026-12-31T23:59:58.123456", "logs/2027-01-01T00:00:03.000001"),
        ("logs/2026-12-31 23:59", "logs/2027-01-01 00:00"),
        ("runs/CartPole-v1__ppo__1__1798726279", "runs/CartPole-v1__ppo__1__1798726300"),
        ("wandb/run-20261231_235958-ab3de5gh/files", "wandb/run-20270101_000003-zzzzzzzz/files"),
    ],
)
def test_a_folder_that_is_new_at_each_start_continues_the_curve(first, second):
    assert names([first], [second]) == names([first], [second], [first]) == ["loss"]


@pytest.mark.parametrize(
    ("first", "second", "label"),
    [
        ("runs/pretrain", "runs/finetune", "finetune"),
        ("pretrain/logs/version_0", "finetune/logs/version_0", "finetune"),
        ("runs/seed1", "runs/seed2", "seed2"),
        ("runs/seed_123456", "runs/seed_654321", "seed_654321"),
        ("runs/lr_0.001", "runs/lr_0.0001", "lr_0.0001"),
        ("runs/20261231-235958-pretrain", "runs/20270101-000003-finetune", "finetune"),
    ],
)
def test_a_later_writer_keeps_off_the_first_ones_curve_wherever_an_attempt_begins(first, second, label):
    own = f"loss ({label})"
    assert names([first, second], [second]) == names([first], [second]) == [own]
    assert names([first, second], [second], [second, first]) == [own, "loss"]


def test_a_numbered_folder_continues_the_curve_only_if_it_resumes():
    assert names(["runs/exp"], [("runs/exp2", 500)], [("runs/exp3", 500)]) == ["loss"]
    assert names(["runs/pretrain"], [("runs/finetune", 500)]) == ["loss (finetune)"]


def test_a_writer_that_could_continue_either_of_two_continues_neither():
    assert names(["logs/version_0", "logs/version_1"], [("logs/version_2", 500)]) == ["loss (version_2)"]
    assert names(["logs/version_0", "logs/version_1"], ["logs/version_0"]) == ["loss (version_0)"]


def test_processes_that_share_a_folder_keep_their_names():
    assert names(["logs/version_0"] * 2, ["logs/version_1"] * 2) == ["loss", "loss (version_0)"]


def test_a_rank_that_is_new_to_the_gang_names_as_the_others_do():
    assert names(["pretrain", "finetune"], [("finetune", 0, 5)]) == ["loss (finetune)"]
