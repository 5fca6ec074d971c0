"""TensorBoard's event files, as its own writer makes them. `test_runs.py` has those of PyTorch and TensorFlow."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gangflow.gang.agent.config import Host
from gangflow.gang.agent.usage import Meter
from gangflow.gang.metrics.event_files import EventFiles
from gangflow.gang.metrics.events import EventFile

pytestmark = pytest.mark.framework


def write(folder, *points):
    from tensorboard.summary import Writer

    before = set(Path(folder).glob("events.*"))
    writer = Writer(str(folder))
    for tag, step, value in points:
        writer.add_scalar(tag, value, step)
    writer.close()
    (path,) = set(Path(folder).glob("events.*")) - before
    return path


def following(tmp_path):
    config = SimpleNamespace(host=Host("here", {}), folder=str(tmp_path))
    source = SimpleNamespace(config=config, rank=0, neighbours=1, meter=Meter())
    folders = {"cwd": str(tmp_path), "durable_folders": [str(tmp_path / "out")]}
    return EventFiles(SimpleNamespace(source=source, pid=os.getpid(), began=time.time(), **folders))


def test_a_file_gives_each_scalar_once_wherever_it_is_cut_and_never_a_wrong_one_after_damage(tmp_path):
    points = [("loss", 1, 0.5), ("größe", 2**40, -2.0), ("loss", -3, 0.0)]
    data = write(tmp_path, *points).read_bytes()
    growing = EventFile(str(tmp_path / "copy"))
    found = []
    for size in range(len(data) + 1):
        Path(growing.path).write_bytes(data[:size])
        found += growing.read()
    assert [(each.tag, each.step, each.value) for each in found] == points and not growing.is_corrupt

    for place in range(len(data)):  # none may raise
        Path(growing.path).write_bytes(data[:place] + b"\xff" + data[place + 1 :])
        assert len(EventFile(growing.path).read()) <= len(points)
    Path(growing.path).write_bytes(data + bytes(50) + data)
    damaged = EventFile(growing.path)
    assert damaged.read() == found and damaged.is_corrupt


def test_a_rank_reads_only_its_own_files_of_this_attempt_and_keeps_their_series_apart(tmp_path, batch):
    files = following(tmp_path)
    out = tmp_path / "out"
    own = write(out / "runs/Jan01_host", ("loss", 1, 1))
    write(out / "runs/Jan01_host/loss_a", ("loss", 1, 2))
    write(out / "keras/validation", ("loss", 1, 3))
    write(tmp_path / "runs/second/other", ("loss", 1, 4))
    (out / "z/copy").mkdir(parents=True)
    shutil.copy(own, out / "z/copy")

    def renamed(tag, folder, change):
        path = write(folder, (tag, 1, 5))
        path.rename(folder / change(path.name))

    stamp = own.name.split(".")[3]
    renamed("restored", out / "a", lambda name: name.replace(name.split(".")[3], str(int(stamp) - 60)))
    renamed("of another rank", out / "b", lambda name: name.replace(f".{os.getpid()}.", ".1."))
    renamed("of another node", out / "c", lambda name: name.replace(os.uname().nodename, "elsewhere"))
    renamed("of a longer name", out / "f", lambda name: name.replace(os.uname().nodename, f"{os.uname().nodename}0"))
    renamed("with no pid", out / "d", lambda name: name.partition(f".{os.getpid()}.")[0])
    renamed("of whichever run", tmp_path / "e", lambda name: name.partition(f".{os.getpid()}.")[0])
    files.read(batch, is_last=False)
    (out / "runs").rename(out / "moved")
    files.read(batch, is_last=True)
    values = {name: [value for _, value in points] for name, points in batch.points.items()}
    assert values == {"loss": [1], "loss_a/loss": [2], "validation/loss": [3], "loss (other)": [4], "with no pid": [5]}


@pytest.mark.parametrize(("folder", "name"), [("Fold_1", "Fold_1/loss"), ("fold1/logs/version_3", "fold1/loss")])
def test_a_fold_has_its_own_name_in_an_attempt_that_begins_with_it(tmp_path, batch, folder, name):
    files = following(tmp_path)
    write(tmp_path / "out" / folder, ("loss", 1, 1))
    files.read(batch, is_last=True)
    assert list(batch.points) == [name]
