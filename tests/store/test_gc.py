"""`gangflow gc`, and the races that its two passes are for."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from client.stored_runs import add_run

from gangflow import Run
from gangflow.exception import StoreError
from gangflow.store import lookup
from gangflow.store.blobs import Blobs
from gangflow.store.checkpoints import Checkpoints, Entry, keys_by_id
from gangflow.store.folder import FolderStore
from gangflow.store.gc.collector import Collector
from gangflow.store.lease import Lease
from gangflow.store.runs import RunRecords
from support.flows import gang, single
from support.project import eventually

DAY = 86400


def large(letter):
    """Two chunks: its bytes, and their index."""
    return letter * 2000


@pytest.fixture
def store(project):
    return FolderStore(str(project.folder / ".gangflow"))


def contents(store):
    return {str(path): path.read_bytes() for path in Path(store.url).rglob("*") if path.is_file()}


def mark(store, *chosen):
    Collector(store).mark(Collector(store).plan([*map(str, chosen)]))


def value(records):
    return Run(str(records), _namespace_check=False, _store=records.store).data.x


@pytest.mark.parametrize("kind", ["folder_store", pytest.param("s3_store", marks=pytest.mark.cluster), "azure_store"])
def test_a_run_and_its_own_blobs_go_and_shared_ones_stay(kind, request):
    store = request.getfixturevalue(kind)
    old = add_run(store, 1, artifacts={"x": large("a"), "y": large("b")})
    new = add_run(store, 2, artifacts={"x": large("a")})
    assert lookup.unended(store) == []
    mark(store, old)
    assert (old.run(), len(store.keys("blobs")), len(store.keys("trash"))) == (None, 2, 3)
    assert Collector(store).sweep(3600)[:2] == ([], 0)
    assert Collector(store).sweep(0) == ([str(old)], 2, [])
    assert (store.keys("trash"), store.keys(old.folder), len(store.keys("index"))) == ([], [], 1)
    assert store.keys("ended") == ([] if kind == "folder_store" else [str(new)])
    assert value(new) == large("a")
    mark(store)
    assert (Collector(store).sweep(3600), store.keys("trash")) == (([], 0, []), [])


def test_runs_are_chosen_by_age_count_flow_and_user(project, store):
    now = time.time()
    mine = [add_run(store, now - days * DAY, artifacts={"x": large(str(days))}).id for days in (1, 10, 20, 30)]
    hers, unended = add_run(store, now - 40 * DAY, user="ada").id, add_run(store, now - 50 * DAY, state=None).id
    add_run(store, now - 60 * DAY, flow="G")

    def left(*arguments):
        project.tool("gc", "--grace", "0", *arguments)
        return store.folders("flows/F")[::-1]

    before = contents(store)
    shown = project.tool("gc", "--keep", "3", "--grace", "0", "--dry-run").stdout
    assert f"Would remove F/{mine[3]}.\nKeeping F/{unended}: it has not ended" in shown
    assert "Would set aside 1 run and 2 blob chunks" in shown
    assert left() == [*mine, hers, unended]
    assert contents(store) == before
    assert left("--keep", "3", "--older-than", "5d") == [*mine[:3], hers, unended]
    assert left("--older-than", "15d", "--flow", "F") == [*mine[:2], hers, unended]
    assert left("--keep", "1", "--all-users", "--latest-too") == [mine[0], unended]
    assert (store.folders("flows"), len(store.keys("blobs"))) == (["F", "G"], 2)
    assert "run `gangflow gc` again after" in project.tool("gc", "--keep", "0", "--latest-too").stdout
    assert "such as 90s" in project.tool("gc", "--older-than", "soon", code=2).stderr
    assert "no runs of 'H'" in project.tool("gc", "--flow", "H", code=1).stderr


def test_the_newest_success_of_each_flow_user_and_branch_stays(project, store):
    def add(time, *tags, **fields):
        return str(add_run(store, time, system_tags=list(tags), **fields))

    on_main = ("user:tester", "project:shop", "project_branch:prod")
    add(1, *on_main)
    add(2, "user:tester")
    staying = [add(3, *on_main), add(4, "user:tester"), add(5, "user:ada"), add(6, "production:token")]
    staying += [add(7, "user:tester", "project:shop", "project_branch:test.a"), add(8, "user:tester", flow="G")]
    add(9, *on_main, state="failed")
    add(10, "user:tester", state="stopped")
    shown = project.tool("gc", "--keep", "0", "--all-users", "--grace", "0").stdout
    assert sorted(Collector(store).runs()) == staying
    assert f"Keeping {staying[0]}: it is the newest that succeeded" in shown


def add_checkpoints(records, tmp_path, count):
    """Each has two shards. Returns the keys of rank 0's."""
    series = Checkpoints(records, "train.0")
    (tmp_path / "state").write_text(large("s"))
    for number in range(1, count + 1):
        for rank in range(2):
            series.save(Entry(0, number, rank, 2), tmp_path / "state", {})
    return [f"{series}/{Entry(0, number, 0, 2)}" for number in range(1, count + 1)]


def kept_checkpoints(records):
    return {int(checkpoint.rpartition("-")[2]): len(keys) for checkpoint, keys in keys_by_id(records).items()}


class Explosive:
    def __init__(self, content):
        self.content = content

    def __reduce__(self):
        return pytest.fail, ("gc has unpickled an artifact",), self.content


@pytest.mark.parametrize("kind", ["folder_store", pytest.param("s3_store", marks=pytest.mark.cluster)])
def test_a_checkpoint_outlives_its_run_for_as_long_as_anything_names_it(kind, request, tmp_path):
    store = request.getfixturevalue(kind)
    old = add_run(store, 1, artifacts={"x": large("a")})
    keys = add_checkpoints(old, tmp_path, 6)
    naming = add_run(store, 2, flow="G", artifacts={"small": {"key": keys[0]}, "x": Explosive([large("b"), keys[1]])})
    given = add_run(store, 3, constants={"start_from": Blobs(store).dump(keys[2])})
    store.put("deployments/f/1.json", json.dumps({"default": Blobs(store).dump(keys[3])}).encode())
    add_run(store, 4, artifacts={"x": keys[4].replace("/0-5-", "/0-55-")})

    def collect(*chosen):
        mark(store, *chosen)
        return Collector(store).sweep(0)

    assert collect(old).runs == [str(old)]
    assert kept_checkpoints(old) == dict.fromkeys([1, 2, 3, 4], 6)  # a record and two chunks for each shard
    assert collect() == ([], 0, [])
    store.delete("deployments/f/1.json")
    collect(given)
    assert kept_checkpoints(old) == {1: 6, 2: 6}
    collect(naming)
    assert store.keys(old.folder) == store.keys("trash") == []


def test_a_checkpoint_waits_for_the_runs_that_may_hold_its_reference(store, tmp_path):
    old = add_run(store, 1)
    key, _ = add_checkpoints(old, tmp_path, 2)
    running = add_run(store, 2, state=None)
    Lease.take(running)
    for _ in range(2):
        mark(store, old)
        assert [each.busy for each in Collector(store).sweep(0).waiting] == [[str(running)]]
    running.verdict("end", 0).claim({"artifacts": {"base": Blobs(store).dump(key)}})
    running.finish({"state": "succeeded", "time": 3, "report": None})
    Collector(store).sweep(0)
    assert kept_checkpoints(old) == {1: 6}


def link_out(store, key, disk):
    path = Path(store.url, key)
    target = Path(shutil.move(path, disk / path.name))
    path.symlink_to(target)
    return target


@pytest.fixture
def disk():
    """On another file system than the store, where there is one."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        yield Path(folder)


LINKED = ["flows", "flows/F", "flows/F/2000000", "flows/F/2000000/tasks", "flows/F/2000000/run.json"]


@pytest.mark.parametrize("key", [*LINKED, "flows/F/1000000", "blobs", "index"])
def test_it_sees_through_a_link_and_stops_at_one_that_is_broken(store, disk, key):
    old = add_run(store, 1, artifacts={"x": large("a")})
    new = add_run(store, 2, artifacts={"x": large("b")})
    target = link_out(store, key, disk)
    if key != "index":  # which holds only hints
        before = contents(store)
        away = target.rename(disk / "away")
        with pytest.raises(StoreError, match="which cannot be reached"):
            mark(store, old)
        if away.is_dir():
            target.mkdir()
            with pytest.raises(StoreError, match="as if a disk were not mounted"):
                mark(store, old)
        away.replace(target)
        assert contents(store) == before
    for chosen in ([old], []):
        mark(store, *chosen)
        Collector(store).sweep(0)
        assert (value(new), store.keys(old.folder), len(store.keys("blobs"))) == (large("b"), [], 2)


def test_a_link_that_breaks_between_the_passes_stops_the_second(store, disk):
    mark(store, add_run(store, 1, artifacts={"x": large("a")}))
    add_run(store, 2, flow="G")
    shutil.rmtree(link_out(store, "flows/G", disk))
    with pytest.raises(StoreError, match="flows/G is a link"):
        Collector(store).sweep(0)
    assert (store.folders("flows"), len(store.keys("trash"))) == (["F"], 3)  # others go on reading


def test_a_folder_that_cannot_be_read_stops_it(store, monkeypatch):
    records = add_run(store, 1, artifacts={"x": large("a")})
    scandir = os.scandir

    def refusing(path):  # root may read any folder
        if str(path).endswith("/tasks"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match=f"Permission denied.*{records.folder}/tasks"):
        patch.setattr(os, "scandir", refusing)
        mark(store)
    assert len(store.keys("blobs")) == 2


def test_links_cost_neither_a_run_nor_a_users_files(project, store, disk):
    oldest, aliased, second, newest = (add_run(store, time, artifacts={"x": large(str(time))}) for time in range(1, 5))
    flow = Path(store.url, "flows/F")
    (flow / "good").symlink_to(aliased.id)
    (flow / "latest").symlink_to(newest.id)
    (flow / second.id / "loop").symlink_to(".")
    (flow / oldest.id / "data").symlink_to(disk)
    for folder in (disk, Path(store.url, "blobs")):
        (folder / "notes.txt").write_text("mine")
    shown = project.tool("gc", "--keep", "2", "--grace", "0").stdout
    assert f"Keeping {aliased}: a link in the store gives it a second name" in shown
    assert store.folders("flows/F") == [aliased.id, second.id, newest.id, "good", "latest"]
    assert [value(records) for records in (aliased, second, newest)] == [large("2"), large("3"), large("4")]
    assert (disk / "notes.txt").exists() and store.exists("blobs/notes.txt")


def test_a_chunk_that_a_running_task_found_stored_outlives_gc(project, store):
    """Rank 0 has skipped writing the old run's chunk, and no record will name it until rank 1 returns."""
    body = """
        self.x = None if rank else "a" * 2000
        self.last = None if rank else "saved" * 2000
        while rank and not os.path.exists("go"):
            time.sleep(0.02)
    """
    padding = f"# {random.Random(0).randbytes(600).hex()}"  # so that the code is never held inline, and takes 2 blobs
    project.flow(gang(body, size=2, top=padding, then="result(len(inputs[0].x))"))
    old = add_run(store, 1, artifacts={"x": large("a")})
    running = project.start("run")
    eventually(lambda: len(store.keys("blobs")) == 6)
    for _ in range(2):
        shown = project.tool("gc", "--older-than", "1d", "--latest-too", "--grace", "0").stdout
        assert f"when these runs have ended: F/{running.run_id}" in shown
    assert (store.keys(old.folder), len(store.keys("blobs"))) == ([], 2)
    project.write("go", "")
    assert running.wait().result == 2000
    project.tool("gc", "--grace", "0")
    assert (len(store.keys("blobs")), store.keys("trash")) == (6, [])


def test_flows_lose_nothing_to_collectors_that_never_pause(project, store):
    project.flow(single("self.x = 'a' * 2000; self.y = current.run_id * 100", then="result(self.x[0] + self.y[0])"))
    stop, errors, deleted = threading.Event(), [], []

    def collect():
        while not stop.is_set():
            try:
                mark(store, *Collector(store).runs())
                deleted.extend(Collector(store).sweep(0).runs)
            except Exception as error:
                errors.append(error)

    collectors = [threading.Thread(target=collect) for _ in range(2)]
    for thread in collectors:
        thread.start()
    try:
        results = [project.run("run").result for _ in range(4)]
    finally:
        stop.set()
        for thread in collectors:
            thread.join()
    assert (results, errors, bool(deleted)) == (["a1"] * 4, [], True)


def test_a_resumed_run_keeps_its_origins_checkpoint(project):
    body = """
        if not current.origin_run_id:
            open("state", "w").write("halfway" * 1000)
            current.checkpoint.save("state")
        result(current.checkpoint.is_loaded)
        assert os.environ.get("MENDED")
    """
    project.flow(single(body, "checkpoint"))
    first = project.run("run", code=1).run_id
    project.run("resume", code=1)
    assert f"Keeping F/{first}: a run that stays" in project.tool("gc", "--keep", "1", "--grace", "0").stdout
    assert project.run("resume", env={"MENDED": "1"}).result is True
    project.tool("gc", "--keep", "0", "--latest-too", "--grace", "0")
    assert [path.name for path in project.folder.glob(".gangflow/*")] == [".gitignore"]


def test_a_run_that_was_resumed_while_it_was_set_aside_comes_back(store):
    origin = add_run(store, 1, artifacts={"x": large("a")})
    mark(store, origin)
    resumed = add_run(store, 2, origin=origin.id)
    assert [records.id for records, _ in resumed.origins()] == [resumed.id, origin.id]
    assert Collector(store).sweep(0) == ([], 0, [])
    assert (value(origin), store.keys("trash")) == (large("a"), [])


def test_deployments_and_any_record_of_a_run_keep_blobs_and_the_package_cache_does_not(store):
    refs = [Blobs(store).dump(large(letter)) for letter in "abc"]
    store.put("deployments/f/1.json", json.dumps({"steps": [{"code": refs[0]}]}).encode())
    add_run(store, 1).cards("end")["0"].claim({"cards": [[{"html": refs[1]}]]})
    for name, ref in (("used", refs[1]), ("unused", refs[2])):
        store.put(f"packages/{name}/lock.json", json.dumps({"wheels": {"a": ref}}).encode())
    mark(store)
    assert store.keys("packages") == ["used/lock.json"]
    assert Collector(store).sweep(0).chunks == 2
    assert [Blobs(store).load(ref) for ref in refs[:2]] == [large("a"), large("b")]


def test_what_a_launcher_left_long_ago_without_a_run_goes(store):
    for began in (time.time() - 30 * DAY, time.time()):
        records = RunRecords(store, "F", str(int(began * 1e6)))
        records.packages["lock"].claim({"wheel": Blobs(store).dump(large(str(began)))})
    mark(store)
    assert Collector(store).sweep(0).chunks == 2
    assert store.folders("flows/F") == [records.id]


def test_a_killed_writers_draft_goes_with_its_run_or_when_it_is_old(store):
    def killed_while_writing(key, age):
        """The draft that this leaves."""
        before = contents(store)
        code = f"import os, {FolderStore.__module__} as m; os.fsync = os._exit; m._write({key!r}, b'x', os.link, '.')"
        subprocess.run([sys.executable, "-c", code], cwd=store.url, check=False)
        (draft,) = contents(store).keys() - before.keys()
        os.utime(draft, (time.time() - age,) * 2)
        return Path(draft)

    old, new = add_run(store, 1), add_run(store, 2)
    stale = [killed_while_writing(key, 2 * DAY) for key in (f"{new.folder}/tasks/x/0.timing.json", "blobs/chunk")]
    killed_while_writing(f"{old.folder}/tasks/end/0.timing.json", 0)
    fresh = killed_while_writing("blobs/other", 0)
    mark(store, old)
    Collector(store).sweep(0)
    assert [draft.exists() for draft in (*stale, fresh)] == [False, False, True]
    assert store.folders("flows/F") == [new.id] and "x" not in new.task_ids()


def test_a_writer_whose_draft_is_deleted_writes_again(store, monkeypatch):
    def discard_once(descriptor):
        monkeypatch.undo()
        store.discard_drafts("flows", time.time() + 1)

    store.put("other", b"")
    monkeypatch.setattr(os, "fsync", discard_once)
    assert store.create("flows/F/1/record", b"x") and store.get("flows/F/1/record") == b"x"


@pytest.mark.parametrize(("record", "says"), [(b"{", "corrupt"), (b'{"format": 99}', "Upgrade gangflow")])
def test_a_record_that_cannot_be_read_stops_it_before_any_change(project, store, record, says):
    add_run(store, 1, artifacts={"x": large("a")})
    store.put(f"{add_run(store, 2).folder}/tasks/end/1.verdict.json", record)
    before = contents(store)
    assert says in project.tool("gc", "--keep", "1", "--grace", "0", code=1).stderr
    assert contents(store) == before


def test_a_collector_that_is_killed_at_any_change_harms_nothing_and_the_next_finishes(tmp_path):
    class Dying(FolderStore):
        def __getattribute__(self, name):
            if name in ("put", "create", "move", "delete") and not next(changes, None):
                raise StoreError("killed")
            return super().__getattribute__(name)

    for allowed in range(100):
        store, changes = FolderStore(str(tmp_path / str(allowed))), iter(range(1, allowed + 1))
        old = add_run(store, 1, artifacts={"x": large("a"), "y": large("b")})
        new = add_run(store, 2, artifacts={"x": large("a")})
        with contextlib.suppress(StoreError):
            mark(Dying(store.url), old)
            Collector(Dying(store.url)).sweep(0)
            break
        assert value(new) == large("a")
        mark(store, old)
        Collector(store).sweep(0)
        assert (store.folders("flows/F"), len(store.keys("blobs")), store.keys("trash")) == ([new.id], 2, [])
    assert 10 < allowed < 99
