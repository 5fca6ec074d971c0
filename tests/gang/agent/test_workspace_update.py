"""How a pod's working folder takes an update."""

import os
import py_compile

import pytest

from gangflow.exception import StoreError
from gangflow.gang.agent import workspace
from gangflow.store import archives, included
from gangflow.store.blobs import Blobs
from gangflow.store.folder import FolderStore
from gangflow.store.runs import RunRecords


class Pod:
    def __init__(self, folder):
        self.code = folder / "work/code"
        self.code.parent.mkdir()
        self._data = folder / "data"
        self._data.mkdir()
        self._records = RunRecords(FolderStore(str(folder / "store")), "train", "1")

    def prepare(self, files, more=None, task="train"):
        blobs = Blobs(self._records.store)
        for name, content in (more or {}).items():
            (self._data / name).write_bytes(content)
        sizes = {name: len(content) for name, content in (more or {}).items()}
        index = included.upload(self._records, str(self._data), sizes, int) if more else None
        layout = {"root": str(self.code), "folder": ".", "included": index, "aliases": {}}

        def call(request):
            return workspace.changes(blobs, request["code"], request["have"])

        return workspace.prepare(blobs, blobs.write([archives.pack(files)]), layout, task, call, ["out"])

    def files(self):
        paths = [path for path in self.code.rglob("*") if path.is_file() or not os.listdir(path)]
        return {str(path.relative_to(self.code)): path.read_bytes() if path.is_file() else None for path in paths}


@pytest.fixture
def pod(tmp_path, monkeypatch):
    pod = Pod(tmp_path)
    monkeypatch.setattr(workspace, "POD_WORK", str(pod.code.parent))
    monkeypatch.setattr(workspace, "POD_CODE", str(pod.code))
    for name in ("_STATE", "_ARCHIVE", "_LOCK"):
        monkeypatch.setattr(workspace, name, pod.code.parent / getattr(workspace, name).name)
    return pod


def test_only_what_differs_is_written_or_removed_and_the_task_keeps_its_own_files(pod):
    old = {"a.py": b"x=1", "old/b.py": b"", "same.txt": b"same", "out/best": b"old", "out/gone": b"old", "c": b""}
    before = pod.prepare(old, {"kept.bin": b"1", "dropped.bin": b"1"})
    for name in ("a.py", "old/b.py"):
        py_compile.compile(pod.code / name)
    written = {"same.txt": b"the script's", "out/best": b"the script's", "notes": b"the script's"}
    for name, content in written.items():
        (pod.code / name).write_bytes(content)

    new = {"a.py": b"x=2", "new/b.py": b"", "same.txt": b"same", "out/best": b"came back", "c/d": b""}
    assert pod.prepare(new, {"kept.bin": b"2"}) != before
    assert pod.files() == {**new, **written, "out/gone": b"old", "kept.bin": b"2", "__pycache__": None}

    pod.prepare(new, {"kept.bin": b"2"}, task="another")
    assert pod.files() == {**new, "kept.bin": b"2"}


def test_an_update_that_was_cut_short_leaves_nothing_behind_the_next(pod, monkeypatch):
    def fail(*arguments):
        raise StoreError("the store is down")

    pod.prepare({"a.py": b"1"})
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(included, "fetch", fail)
        pod.prepare({"a.py": b"2", "b.py": b"2"})
    pod.prepare({"a.py": b"1"})
    assert pod.files() == {"a.py": b"1"}
