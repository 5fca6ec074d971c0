"""Which of a script's writes are checkpoints."""

import asyncio
import os

import pytest

from gangflow.gang.durable.checkpoints import CheckpointFinder, ClaimWatcher
from gangflow.gang.leader.timing import Timer


def cut(finder, name, size=20, sha="a", time=7, **entry):
    name = f"checkpoints/{name}"
    written = {name: ({"kind": "file", "pieces": [(sha, size, "key", 0)], **entry}, 5, time)}
    return finder.in_cut([{"written": written, "saved": [name]}], ["checkpoints"])


@pytest.mark.parametrize("name", ["model.pt", "state.json", "step", "checkpoint-40/trainer.json", "epoch=3.bin"])
def test_a_name_tells(name):
    assert cut(CheckpointFinder(), name).time == 7


@pytest.mark.parametrize("name", ["run_info.json", "training_args.bin", "run-20260101/pid", "statement.txt"])
def test_what_a_start_writes_is_none_but_what_is_saved_again_and_again_is(name):
    finder = CheckpointFinder()
    assert [bool(cut(finder, name)) for _ in range(3)] == [False, False, True]


def test_the_first_saves_of_a_file_that_gives_no_sign_are_told_once():
    finder = CheckpointFinder()
    for time in (10, 20, 30, 40):
        cut(finder, f"model-{time}.pkl", time=time)
        cut(finder, "model.pt", time=time)
    assert finder.take_small_files() == [("model-#.pkl", time) for time in (10, 20, 30)]
    assert finder.take_small_files() == []


def test_a_large_file_is_one_unless_it_is_text():
    assert cut(CheckpointFinder(), "blob", size=10**6)
    assert not cut(CheckpointFinder(), "history", size=10**6, has_lines=True)
    assert not cut(CheckpointFinder(), "latest", kind="link")


def test_only_the_content_makes_one_new():
    one, same, other = (cut(CheckpointFinder(), *each) for each in [("a/m.pt",), ("b/m.pt",), ("a/m.pt", 20, "b")])
    assert one.digest == same.digest != other.digest


def test_a_folder_on_a_claim(tmp_path):
    (tmp_path / "old.pt").write_bytes(b"old")
    (tmp_path / "steps.txt").write_text("0\n")
    watcher = ClaimWatcher([str(tmp_path)])
    for number in range(1, 5):
        for name in ("train.log", "events.out.tfevents.1", "config.yaml", "steps.txt"):
            (tmp_path / name).write_text("0\n" * (1 + number))
        assert watcher.look() is None
    digests = []
    for number, content in enumerate([b"one", b"one", b"two"]):
        (tmp_path / "model.pt").write_bytes(content)
        os.utime(tmp_path / "model.pt", (number, number))
        digests.append(watcher.look().digest)
    assert digests[0] == digests[1] != digests[2] and watcher.look() is None


def test_many_files_of_a_start_do_not_crowd_out_one_that_is_saved_again():
    async def saves():
        timer = Timer({"time": 0, "waiting": 0}, None)
        for pattern in [*map(str, range(100)), "model.pkl", "model.pkl", *map(str, range(100, 200)), "model.pkl"]:
            timer.note_small_file(pattern, age=0)
        return sorted(map(len, timer.timing()["small_files"].values()))

    assert asyncio.run(saves()) == [1] * 63 + [3]
