"""What a spare fetches of a step's checkpoints."""

import shutil
import threading

import pytest

from gangflow.gang.agent import prefetch
from gangflow.store.checkpoints import Checkpoints, Entry
from gangflow.store.folder import FolderStore
from gangflow.store.runs import RunRecords

TASK = {"task": "train", "lineage": "abc", "work": {"earlier_runs": ["1"]}}
SIZE = 1000


class Spare:
    def __init__(self, folder):
        self.folder = folder
        self.store = FolderStore(str(folder / "store"))

    def series(self, run="2"):
        return Checkpoints.of_inputs(RunRecords(self.store, "F", run), "train", "abc")

    def save(self, letter, number, rank=0, shards=0, run="2", latest=True):
        (self.folder / "state").write_text(letter * SIZE)
        return self.series(run).save(Entry(0, number, rank, shards), self.folder / "state", {"latest": latest})

    def fetch(self):
        """Returns the letter of each file that it then has."""
        prefetch.fetch_latest(TASK, RunRecords(self.store, "F", "2"), self.folder / "fetched", threading.Event())
        return sorted(path.read_text()[0] for path in (self.folder / "fetched").iterdir())


@pytest.fixture
def spare(tmp_path):
    return Spare(tmp_path)


def test_it_keeps_only_the_latest_and_a_load_then_needs_no_store(spare, tmp_path):
    assert spare.fetch() == []
    spare.save("a", 1, run="1")
    assert spare.fetch() == ["a"]
    spare.save("b", 1)
    file = spare.save("c", 2)["files"]["state"]
    spare.save("d", 3, latest=False)
    assert spare.fetch() == ["c"]
    spare.series().restore(Entry(0, 2, 0, 0), file, tmp_path / "unfetched", tmp_path / "nowhere")
    shutil.rmtree(tmp_path / "store")
    spare.series().restore(Entry(0, 2, 0, 0), file, tmp_path / "loaded", tmp_path / "fetched")
    assert (tmp_path / "loaded").read_text() == (tmp_path / "unfetched").read_text() == "c" * SIZE


@pytest.mark.parametrize(("room", "expected"), [(3 * SIZE, "abc"), (2 * SIZE, "ab"), (1, "a")])
def test_it_fetches_the_complete_shards_that_it_has_room_for(spare, monkeypatch, room, expected):
    monkeypatch.setattr(prefetch, "_OF_ALL_RANKS_BYTES", room)
    for rank, letter in enumerate("abc"):
        spare.save(letter, 1, rank, shards=3)
    spare.save("x", 2, rank=0, shards=3)
    assert spare.fetch() == list(expected)
