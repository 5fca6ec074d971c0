import json

import pytest

from gangflow.store.checkpoints import Checkpoints, Entry, group_of, keys_by_id
from gangflow.store.folder import FolderStore
from gangflow.store.gc.collector import Collector
from gangflow.store.runs import RunRecords
from gangflow.task.saved import Saved
from support.flows import gang, single

TOP = """
import json
import pickle
import threading
import types
import weakref
from pathlib import Path


def save(text, **options):
    Path(current.checkpoint.directory, "state").write_text(str(text))
    return current.checkpoint.save(**options)


def load(*reference, **options):
    folder = current.checkpoint.load(*reference, **options)
    return folder and (folder / "state").read_text()


def save_interrupted_by(number):
    \"""The signal comes while the save reads its last file, which is a pipe.\"""
    pipe = Path(current.checkpoint.directory, "below", "pipe")
    pipe.parent.mkdir()
    os.mkfifo(pipe)

    def interrupt():
        with pipe.open("w"):
            pipe.unlink()
            os.kill(os.getpid(), number)

    threading.Thread(target=interrupt).start()
    save("interrupted" * 100)


def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


def run(project, body, *decorators, code=0, env=None, size=None):
    source = gang(body, *decorators, size=size, top=TOP) if size else single(body, *decorators, top=TOP)
    project.flow(source)
    return project.run("run", code=code, env=env)


def stored(project):
    """How many checkpoints have an index, and how many have data."""
    records = project.records()
    folders = [key.split("/")[1] for key in records.store.keys(f"{records.folder}/checkpoints")]
    return folders.count("index"), len(set(folders) - {"index", "held", "savers"})


def test_a_retry_gets_the_latest_file(project):
    body = """
    if not attempt:
        assert current.checkpoint.load() is None and not current.checkpoint.is_loaded
        for epoch in range(3):
            Path("model.bin").write_bytes(bytes([epoch]) * (9 << 20))
            current.checkpoint.save("model.bin", metadata={"epoch": epoch})
        os._exit(1)
    file, other = current.checkpoint.load(), current.checkpoint.load(path="other.bin")
    assert file.read_bytes() == other.read_bytes() == bytes([2]) * (9 << 20)
    result([file.name, str(other), current.checkpoint.info.metadata, current.checkpoint.info.attempt])
    """
    assert run(project, body, "retry").result == ["model.bin", "other.bin", {"epoch": 2}, 0]


def test_a_folder_comes_back_whole(project):
    files = {"a": "1", "empty": "", ".hidden": "2", "deep/er/with space é": "3"}
    for name, text in files.items():
        project.write(f"model/{name}", text)
    body = """
    current.checkpoint.save("model")
    back = current.checkpoint.load(path="back")
    result({str(file.relative_to(back)): file.read_text() for file in back.rglob("*") if file.is_file()})
    """
    assert run(project, body).result == files


def test_a_save_that_is_killed_midway_does_not_count_and_its_data_goes(project):
    body = """
    if attempt == 0:
        save("whole")
        save_interrupted_by(signal.SIGKILL)
    result(load())
    if attempt == 1:
        raise ValueError
    save("later")
    """
    run(project, body, "retry(times=1)", code=1)
    assert stored(project) == (1, 1)  # small files are held in the index
    assert run(project, body, "retry(times=2, minutes_between_retries=0)").results == ["whole", "whole"]
    assert stored(project) == (2, 0)


def test_resumes_get_the_latest_but_a_new_run_or_a_named_step_starts_afresh(project):
    body = """
    result(load())
    if "SAVE" in os.environ:
        save(os.environ["SAVE"])
    raise ValueError
    """
    assert run(project, body, code=1, env={"SAVE": "first"}).result is None
    assert project.run("resume", code=1).result == "first"
    assert project.run("resume", code=1, env={"SAVE": "second"}).result == "first"
    assert project.run("resume", code=1).result == "second"
    assert project.run("resume", "start", code=1, env={"SAVE": "third"}).result is None
    assert project.run("run", code=1).result is None


def test_a_task_whose_inputs_were_made_again_starts_afresh(project):
    run(project, "result(load()); save('old'); raise ValueError", code=1, size=1)
    assert project.run("resume", code=1).result == "old"
    assert project.run("resume", "start", code=1).result is None


def test_shards_count_only_once_every_rank_has_saved(project):
    body = """
    if not attempt:
        for epoch in range(1, 7 if rank else 3):
            save(f"epoch {epoch} of rank {rank}", shard=True)
        Path(f"saved-{rank}").touch()
        for other in range(3):
            until(f"saved-{other}")
        raise ValueError
    result(load(shard=True))
    """
    assert sorted(run(project, body, "retry", size=3).results) == [f"epoch 2 of rank {rank}" for rank in range(3)]


def test_shards_of_another_size_are_an_error_that_names_the_way_out(project):
    body = """
    if not current.origin_run_id:
        key = save(rank, shard=True)["key"]
        Path(f"key-{rank}").write_text(key)
        until(f"key-{1 - rank}")
        raise ValueError
    key = Path("key-1").read_text()
    said = []
    for call in (lambda: load(shard=True), current.checkpoint.list, lambda: load(key, shard=True), lambda: load(key)):
        try:
            said.append(call())
        except GangflowError as error:
            said.append(str(error))
    if os.environ["RANK"] == "3":
        result(said)
    """
    source = gang(body, size=2, top=TOP)
    project.flow(source)
    first = project.run("run", code=1).run_id
    project.flow(source.replace("@parallel", "@parallel(nproc_per_node=2)"))
    *errors, part = project.run("resume").result
    sizes = f"run F/{first} saved this sharded checkpoint with 2 ranks, and the step now has 4. Give it 2 again"
    assert [sizes in error for error in errors] == [True] * 3 and part == "1"
    assert project.run("resume", "train", "--origin-run-id", first).result[:2] == [None, []]


def test_a_slow_rank_loads_what_the_first_did_however_far_that_has_got(project):
    body = """
    if not attempt:
        if rank == 0:
            save("common")
            raise ValueError
        until("never")
    if rank:
        until("ahead")
    result(load())
    if rank == 0:
        for epoch in range(5):
            save(epoch)
        Path("ahead").touch()
    result(load())
    """
    assert sorted(run(project, body, "retry", size=2).results) == ["4", "4", "common", "common"]


@pytest.mark.parametrize(("decorators", "kept"), [((), 3), (("checkpoint(keep=1)",), 1)])
def test_only_the_last_few_are_kept(project, decorators, kept):
    body = """
    for epoch in range(6):
        save(str(epoch) * 1000, metadata={"epoch": epoch})
    result([each["metadata"]["epoch"] for each in current.checkpoint.list()])
    """
    assert run(project, body, *decorators).result == [5, 4, 3][:kept]
    assert stored(project) == (kept, kept)


def test_what_the_step_holds_outlasts_pruning_and_only_what_its_artifacts_name_outlasts_the_step(project):
    body = """
    self.best = save("itself")
    self.top = [{"loss": 1, "saved": dict(save("in a list"))}]
    self.tracker = types.SimpleNamespace(padding="x" * 1000, key=save("in an object")["key"])
    self.as_json = {json.dumps(save("as JSON")): 0.5}
    local = save("in a local")
    copy = pickle.loads(pickle.dumps(save("in a copy")))
    os.elsewhere = save("in another module")
    dropped = save("dropped")
    model = threading.Event()
    is_alive = weakref.ref(model)
    for epoch in range(5):
        save(epoch)
    del model
    assert not is_alive(), "the search has left a reference behind"
    result([load(dropped), len(current.checkpoint.list())])
    self.late = [local, copy, os.elsewhere]
    """
    then = """
    references = [self.best, self.top[0]["saved"], self.tracker.key, json.loads(*self.as_json), *self.late]
    result([load(reference) for reference in references])
    """
    project.flow(single(body, then=then, top=TOP))
    texts = ["itself", "in a list", "in an object", "as JSON", "in a local", "in a copy", "in another module"]
    assert project.run("run").results == [["dropped", 8 + 3], texts]
    assert stored(project)[0] == 7 + 3


def test_a_copy_keeps_its_checkpoint_wherever_the_program_has_put_it(project):
    pytest.importorskip("numpy")
    project.write("helper.py", "class Tracker:\n    pass\n")
    body = """
    import io, numpy

    def copy(text):
        return save(text)["key"].encode().decode()

    def remember():
        import helper

        helper.BEST = copy("global")
        helper.Tracker.best = copy("class")

    log = open("log.txt", "w")
    remember()
    self.array = numpy.array([copy("array")])
    self.paths = [Path(copy("path")), Path(copy("second path"))]
    objects = numpy.array([copy("objects")], object)
    closure = (lambda key: lambda: key)(copy("closure"))
    text = io.StringIO(copy("text"))
    Path("best.tmp").write_text(copy("file"))
    os.replace("best.tmp", "best.txt")
    log.write(copy("open file"))
    for epoch in range(6):
        Path("last.txt").write_text(copy(epoch))
    result(len(current.checkpoint.list()))
    log.close()
    helper = sys.modules["helper"]
    self.late = [helper.BEST, helper.Tracker.best, objects[0], closure(), text.getvalue()]
    self.late += [Path(name).read_text() for name in ("best.txt", "log.txt")]
    """
    project.flow(
        single(body, then="result([load(str(key)) for key in (*self.array, *self.paths, *self.late)])", top=TOP)
    )
    texts = ["array", "path", "second path", "global", "class", "objects", "closure", "text", "file", "open file"]
    assert project.run("run").results == [len(texts) + 3, texts]


def test_gc_keeps_what_an_array_or_a_path_names(project):
    pytest.importorskip("numpy")
    body = """
    import numpy

    if "KEYS" not in os.environ:
        result([save(text)["key"] for text in ("array", "path", "unnamed")])
    else:
        keys = json.loads(os.environ["KEYS"])
        self.kept = [numpy.array(keys[:1]), Path(keys[1])]
    """
    first = run(project, body)
    records = project.records()
    run(project, body, env={"KEYS": json.dumps(first.result)})
    collector = Collector(records.store)
    collector.mark(collector.plan([str(records)]))
    assert collector.sweep(0).runs == [str(records)]
    left = keys_by_id(records)
    assert [key.rsplit("-", 2)[0] in left for key in first.result] == [True, True, False]


def test_a_checkpoint_goes_once_the_step_has_let_go_of_it(project):
    body = """
    for epoch in range(9):
        saved = save(epoch, metadata={"epoch": epoch, "before": saved["key"] if epoch else None})
        if epoch in (0, 2):
            self.best = saved["key"]
    result([each["metadata"]["epoch"] for each in current.checkpoint.list()])
    """
    assert run(project, body).result == [8, 7, 6, 5, 2]  # 5 is named by 6


@pytest.mark.parametrize("again", ["retry", "resume"])
def test_a_held_checkpoint_outlasts_later_attempts(project, again):
    body = """
    note = Path(current.checkpoint.directory, "note.json")
    if not current.checkpoint.load():
        self.best = save("held in memory", metadata={"is_best": True})
        note.write_text(json.dumps(save("named in a file")))
        for epoch in range(4):
            save(epoch)
        os._exit(1)
    for epoch in range(4):
        save(epoch)
    self.best = next(each for each in current.checkpoint.list() if each["metadata"])
    self.other = json.loads(note.read_text())
    """
    project.flow(
        single(body, *["retry"] * (again == "retry"), then="result([load(self.best), load(self.other)])", top=TOP)
    )
    if again == "resume":
        project.run("run", code=1)
    assert project.run("run" if again == "retry" else "resume").result == ["held in memory", "named in a file"]


def test_what_one_rank_holds_is_spared_by_the_others(project):
    body = """
    if rank == 0:
        save("chosen by rank 1", name="model")
        Path("saved").touch()
        until("chosen")
        for epoch in range(3):
            save(epoch, name="model")
    else:
        until("saved")
        (self.model,) = current.checkpoint.list(name="model")
        Path("chosen").touch()
    for epoch in range(4):
        saved = save(f"epoch {epoch} of rank {rank}", shard=True)
        if rank == 0 and epoch == 0:
            self.shards = saved
            Path("key").write_text(saved["key"])
        Path(f"saved-{epoch}-{rank}").touch()
        until(f"saved-{epoch}-{1 - rank}")
    result(load(Path("key").read_text(), shard=True))
    """
    project.flow(gang(body, "checkpoint(keep=1)", size=2, then="result(load(inputs[1].model))", top=TOP))
    assert sorted(project.run("run").results) == ["chosen by rank 1", "epoch 0 of rank 0", "epoch 0 of rank 1"]


def test_ranks_that_save_under_one_name_each_get_their_own_back(project):
    """Rank 0 outruns the others, rank 3 never saves, and in the second attempt only rank 1 does."""
    body = """
    listed = [load(each) for each in current.checkpoint.list(attempt=0)] if attempt == 1 else None
    result([attempt + 2 * bool(current.origin_run_id), rank, load(), listed])
    if not current.origin_run_id:
        if rank == 0 and not attempt:
            until("saved-0-1")
            until("saved-0-2")
        for epoch in range([[6, 2, 1, 0], [0, 1, 0, 0]][attempt][rank]):
            save(f"{rank}: {attempt}.{epoch}")
        Path(f"saved-{attempt}-{rank}").touch()
        for other in range(4):
            until(f"saved-{attempt}-{other}")
        raise ValueError
    """
    results = run(project, body, "retry(times=1)", size=4, code=1).results + project.run("resume").results
    loaded = [[text for number, _, text, _ in sorted(results) if number == attempt] for attempt in range(3)]
    assert loaded == [[None] * 4, ["0: 0.5", "1: 0.1", "2: 0.0", None], ["0: 0.5", "1: 1.0", "2: 0.0", None]]
    listed = [texts for attempt, _, _, texts in sorted(results) if attempt == 1]
    assert listed == [["0: 0.5", "0: 0.4", "0: 0.3"], ["1: 0.1", "1: 0.0"], ["2: 0.0"], []]


@pytest.mark.parametrize(
    ("saves", "nproc", "loaded"),
    [
        ("0a", 1, [0, 0, 0, 0]),
        ("2a", 1, [None, None, 2, None]),
        ("2a", 2, [None, None, 2, 2]),
        ("2a 2a", 1, [2, 2, 2, 2]),
        ("2a 2b", 1, [None, None, 2, None]),
        ("2a 2b 2c 2d", 1, [2, 2, 2, 2]),
        ("2a 2a 0a!", 1, [None, None, 2, None]),
        ("0a 1a 2a 3a 0b", 1, [0, 0, 0, 0]),
        ("0b 0a 1a 2a", 1, [0, 1, 2, 0]),
        ("0a 1b 2c 3d", 1, [0, 1, 2, 3]),
        ("0a 2a", 2, [0, 0, 2, 2]),
        ("0a 1a 2a", 2, [0, 1, 2, None]),
        ("0a! 1a", 1, [None, 1, None, None]),
    ],
)
def test_whose_checkpoint_a_rank_gets(tmp_path, saves, nproc, loaded):
    """Each save is a rank and a name. One with `!` was begun and never ended."""
    series = Checkpoints(RunRecords(FolderStore(str(tmp_path / "store")), "F", "1"), "train.0")
    (tmp_path / "state").touch()
    for number, save in enumerate(saves.split()):
        entry = Entry(0, number, int(save[0]), 0, group_of(save[1], True))
        series.announce(entry)
        if not save.endswith("!"):
            series.save(entry, tmp_path / "state", {})
    found = [Saved([series], rank, 4, nproc, lambda *_: True).latest(shard=False) for rank in range(4)]
    assert [each and each[1].rank for each in found] == loaded


@pytest.mark.parametrize(("saves", "of_rank_0"), [(1, None), (2, "state 1")])
def test_rank_0_gets_anothers_checkpoint_only_if_that_went_on_saving_alone(project, saves, of_rank_0):
    body = f"""
    if attempt:
        result([rank, load()])
    elif rank:
        for number in range({saves}):
            save(f"state {{number}}")
        raise ValueError
    else:
        until("never")
    """
    results = run(project, body, "retry(times=1)", "checkpoint(keep=1)", size=2).results
    assert sorted(results) == [[0, of_rank_0], [1, f"state {saves - 1}"]]


def test_a_secret_in_the_name_or_the_metadata_is_not_stored(project):
    body = """
    token = os.environ["TOKEN"]
    save(1, name=token, metadata={"config": [{"url": f"db:{token}", token: 1}]})
    result([each["metadata"] for each in current.checkpoint.list(name=token)])
    """
    decorator = (
        "secrets(sources=[{'type': 'inline', 'id': 'a', 'options': {'env_vars': {'TOKEN': os.environ['GIVEN']}}}])"
    )
    assert run(project, body, decorator, env={"GIVEN": "Xq7Zk-token"}).result == [
        {"config": [{"url": "db:***", "***": 1}]}
    ]
    files = [file for file in (project.folder / ".gangflow").rglob("*") if file.is_file()]
    assert not [file for file in files if b"Xq7Zk" in file.read_bytes()]


def test_old_shards_are_deleted_too(project):
    body = """
    for epoch in range(6):
        until(f"turn-{epoch}-{rank}")
        save(str(epoch) * 1000, shard=True)
        Path(f"turn-{epoch + rank}-{1 - rank}").touch()
    """
    project.write("turn-0-0", "")
    run(project, body, size=2)
    assert stored(project) == (7, 7)  # when rank 0 last saved, the sixth was not yet complete


def test_a_reference_loads_a_named_checkpoint_in_a_later_step(project):
    body = """
    self.best = save("best", name="best", metadata={"loss": 0.5}, latest=False, storage_format="tar")
    for epoch in range(5):
        save(epoch)
    save("aside", latest=False)
    result([load(), current.checkpoint.list(name="best") == [self.best], len(current.checkpoint.list(attempt=0))])
    """
    then = "result([load(self.best), load(self.best['key'], path='there'), current.checkpoint.info.metadata])"
    project.flow(single(body, "checkpoint", then=then, top=TOP))
    assert project.run("run").results == [["4", True, 5], ["best", "best", {"loss": 0.5}]]


@pytest.mark.parametrize(
    ("arguments", "in_a_retry", "in_a_new_run"),
    [
        ("", True, False),
        ("(load_policy='fresh', show_card=False, temp_dir_root='scratch')", True, False),
        ("(load_policy=None)", True, False),
        ("(load_policy='eager')", True, True),
        ("(load_policy='none')", False, False),
    ],
)
def test_the_decorator_loads_before_the_step(project, arguments, in_a_retry, in_a_new_run):
    body = """
    assert os.listdir(current.checkpoint.directory) == ["state"] * current.checkpoint.is_loaded
    result(current.checkpoint.is_loaded)
    save("some")
    assert attempt
    """
    assert run(project, body, "retry(times=1)", f"checkpoint{arguments}").results == [False, in_a_retry]
    assert project.run("run").results == [in_a_new_run, in_a_retry]
    assert project.run("run", "--namespace", "elsewhere").results == [False, in_a_retry]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("current.checkpoint.save('absent')", "there is no file or folder absent"),
        ("save(1, metadata={'set': {1}})", "metadata must be plain data"),
        ("current.checkpoint.load('model.pt')", "give that as path="),
        ("load([save(epoch)['key'][::-1] for epoch in range(4)][0][::-1])", "Only the last few of each name are kept"),
    ],
)
def test_misuse_is_explained(project, body, message):
    assert message in run(project, body, code=1).stderr


def test_a_sigterm_handler_can_save_even_if_a_save_is_under_way(project, on):
    body = """
    def on_sigterm(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # once it has failed, the gang's stop sends another
        save(f"from handler {attempt}")
        print("Saved", [each["attempt"] for each in current.checkpoint.list()])
        sys.exit(1)

    result([attempt, rank, load()])
    if rank == 0 and attempt < 2:
        signal.signal(signal.SIGTERM, on_sigterm)
        if attempt == 0:
            print("Ready")
            until("never")
        save_interrupted_by(signal.SIGTERM)
    elif attempt == 0:
        until("go")
        raise ValueError
    """
    project.flow(gang(body, on, "retry(minutes_between_retries=0)", size=2, top=TOP))
    launcher = project.start("run")
    launcher.wait_for("Ready")
    project.tool("exec", "F", "--rank", 1, "--", "touch", "go")
    loaded = {(attempt, rank): text for attempt, rank, text in launcher.wait().results}
    assert [loaded[1, 0], loaded[2, 0], loaded[2, 1]] == ["from handler 0", "from handler 1", "from handler 1"]
    assert launcher.wait_for(r"Saved (.*)") == ["[0]", "[1, 1, 0]"]
