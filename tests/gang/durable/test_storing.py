"""Nodes and a ledger with no agents between them: what a cut holds, and what it costs."""

import mmap
import os
import random
import shutil
import time

import pytest

from gangflow.core.folders import CHECKPOINTS
from gangflow.exception import StoreError
from gangflow.gang.durable import history
from gangflow.gang.durable.layout import Layout
from gangflow.gang.durable.ledger import Ledger
from gangflow.gang.durable.node import Node
from gangflow.gang.durable.reading import OutputCopy
from gangflow.gang.durable.roots import Place
from gangflow.gang.durable.tracker import Ending
from gangflow.gang.durable.upload import Changed
from gangflow.store.cuts import Cuts
from gangflow.store.folder import FolderStore
from gangflow.store.runs import RunRecords
from support.files import tree

MIB = 1 << 20
FOLDERS = [{"name": CHECKPOINTS, "is_output": False}]


class CountingStore(FolderStore):
    written = read = puts = 0

    def put(self, key, data):
        self.written += len(data)
        self.puts += 1
        super().put(key, data)

    def get(self, key):
        data = super().get(key)
        self.read += len(data or b"")
        return data


class Gang:
    def __init__(self, folder, nodes):
        self.folder, self.store = folder, CountingStore(str(folder / "store"))
        self.records = RunRecords(self.store, "train", "1")
        self.nodes = [self.new_node(number) for number in range(nodes)]
        self.roots = [folder / f"pod-{number}/checkpoints" for number in range(nodes)]
        self.attempt = -1
        self.restart()

    def new_node(self, number):
        pod = self.folder / f"pod-{number}"
        shutil.rmtree(pod, ignore_errors=True)
        (pod / "code").mkdir(parents=True)
        place = Place(number, str(pod), str(pod / "code"), str(pod / "code"))
        return Node({"folders": FOLDERS, "claims": [], "has_origin": False}, place, self.records, lambda: [os.getpid()])

    def restart(self):
        """Returns the bytes that each node has fetched."""
        self.attempt += 1
        self.ledger = Ledger(self.records, "train", self.attempt, FOLDERS, None)
        state = history.choose(self.ledger.states, [])
        self.ledger.build_on(state)
        for number, node in enumerate(self.nodes):
            node.become(number, len(self.nodes))
        return [node.restore(self.attempt, state and state.name, 0)[0] for node in self.nodes]

    def pin(self):
        time.sleep(0.025)  # or the files would be too young for their stamps to be trusted
        pinned = [node.pin(0) for node in self.nodes]
        self.versions = [status["version"] for status, _ in pinned]
        return all(is_pinned for _, is_pinned in pinned)

    def have_changed(self):
        return [node.look()["version"] != version for node, version in zip(self.nodes, self.versions, strict=True)]

    def commit(self):
        """Returns the bytes written."""
        before = self.store.written
        committed = self.ledger.commit({number: node.upload() for number, node in enumerate(self.nodes)}, time.time())
        for node in self.nodes:
            node.commit(committed.name, committed.deleted, [])
        return self.store.written - before

    def cut(self):
        assert self.pin() and not any(self.have_changed())
        return self.commit()

    def lose(self, number):
        self.nodes[number].leave()
        self.nodes[number] = self.new_node(number)

    def restored(self):
        self.lose(0)
        self.restart()
        return tree(self.roots[0])


@pytest.fixture
def gang(tmp_path):
    gang = Gang(tmp_path, 2)
    yield gang
    for node in gang.nodes:
        node.leave()


def test_bytes_appended_to_a_large_log_cost_about_themselves(gang):
    log = gang.roots[0] / "history"
    log.write_text(text := os.urandom(8 * MIB).hex() + "end")
    assert gang.cut() > 16 * MIB
    for _ in range(40):
        with log.open("a") as file:
            file.write(line := os.urandom(25).hex())
        text += line
        assert gang.cut() < 8000
    assert len(gang.ledger.base.entries[f"{CHECKPOINTS}/history"]["pieces"]) < 9
    assert gang.restored() == {"history": text}


def test_a_changed_byte_among_20000_files_costs_little(gang):
    gang.nodes.pop().leave()  # one is enough, and restoring them takes a while
    for number in range(20_000):
        (gang.roots[0] / str(number)).write_text(f"{number:1000}")
    gang.cut()
    assert gang.store.puts < 200
    (gang.roots[0] / "7").write_text("x")
    assert gang.cut() < 100_000
    assert gang.restored() == {**{str(number): f"{number:1000}" for number in range(20_000)}, "7": "x"}


def test_a_surviving_pod_fetches_only_what_it_lacks_even_if_another_has_renamed_it(gang):
    for number, root in enumerate(gang.roots):
        (root / "tmp").mkdir()
        (root / f"tmp/{number}").write_text(str(number) * (number + 1) * MIB)
    gang.cut()
    (gang.roots[0] / "tmp").rename(gang.roots[0] / "step")
    assert gang.cut() < 2000
    assert gang.restart() == [2 * MIB, MIB]
    assert tree(gang.roots[0]) == tree(gang.roots[1]) == {"step/0": "0" * MIB, "step/1": "1" * 2 * MIB}
    assert gang.restart() == [0, 0]


def test_a_spare_that_has_fetched_earlier_cuts_fetches_only_what_has_changed(gang):
    spare = gang.new_node(2)
    for step, names in enumerate(["ab", "bc", "d"]):
        if step:
            spare.fetch(gang.ledger.base.name)
        (gang.roots[0] / "a").unlink(missing_ok=True)
        for name in names:
            (gang.roots[0] / name).write_text(f"{name}{step}" * MIB)
        gang.cut()
    gang.nodes.pop().leave()
    gang.nodes.append(spare)
    assert gang.restart() == [0, 2 * MIB]
    assert tree(gang.folder / "pod-2/checkpoints") == {"b": "b1" * MIB, "c": "c1" * MIB, "d": "d2" * MIB}


def test_a_gang_that_has_shrunk_with_its_leader_lost_still_misses_the_lost_nodes_part(gang):
    (gang.roots[1] / "done").write_text("1")
    time.sleep(0.05)
    gang.nodes.pop(0).leave()
    gang.nodes[0].note_stop()
    ledger = Ledger(gang.records, "train", 1, FOLDERS, None)
    assert not ledger.conclude_earlier([gang.nodes[0].finish(Ending(True, False))])
    assert gang.restored() == {}


def test_a_change_on_any_node_between_two_looks_refuses_the_cut(gang):
    (gang.roots[0] / "marker").write_text("1")
    assert gang.pin()
    (gang.roots[1] / "shard").write_text("2")
    assert gang.have_changed() == [False, True]


def test_a_file_that_is_being_rewritten_holds_the_cut_back(gang):
    (gang.roots[1] / "shard").write_text("old")
    gang.cut()
    with (gang.roots[1] / "shard").open("w") as file:
        print("new", file=file, flush=True)
        assert not gang.pin()
    gang.cut()
    assert gang.restored() == {"shard": "new\n"}


def test_a_memory_mapped_file_is_read_again_with_each_save(gang):
    with (gang.roots[0] / "buffer").open("w+b") as file:
        file.truncate(4)
        with mmap.mmap(file.fileno(), 4) as buffer:
            for step in (b"1111", b"2222"):
                buffer[:] = step
                (gang.roots[0] / "model").write_bytes(step)
                gang.nodes[0].pin(time.time() + 60)  # as a later save would, this shows it to be no part of one
                gang.cut()
    assert gang.restored() == {"buffer": "2222", "model": "2222"}


def test_a_node_that_moves_all_it_sees_out_of_a_folder_moves_the_others_files_too(gang):
    (gang.roots[0] / "step").mkdir()
    for number, root in enumerate(gang.roots):
        (root / "tmp").mkdir()
        (root / f"tmp/{number}").write_text(str(number))
    gang.cut()
    (gang.roots[0] / "tmp/0").rename(gang.roots[0] / "step/0")
    (gang.roots[0] / "tmp").rmdir()
    gang.cut()
    assert gang.restored() == {"step/0": "0", "step/1": "1"}


def test_a_copy_that_another_writer_keeps_replacing_is_set_aside_twice_at_most(gang, tmp_path):
    copy = OutputCopy(gang.records, {CHECKPOINTS + "/out": str(tmp_path / "out")})
    (gang.roots[0] / "out").mkdir()
    (tmp_path / "out").mkdir()
    for step in range(5):
        (tmp_path / "out/model").write_text(f"theirs {step}")
        (gang.roots[0] / "out/model").write_text(f"ours {step}")
        gang.cut()
        copy.update(has_ended=step == 4)
    assert tree(tmp_path / "out") == {"model": "ours 4"}
    assert tree(tmp_path / "out.kept-1") == {".gitignore": "*\n", "model": "theirs 0", "model.2": "theirs 4"}


def test_a_file_that_is_rewritten_before_its_first_cut_is_not_left_out_as_new(gang):
    for name in ("model", "optimizer"):
        (gang.roots[0] / name).write_text("1")
    with (gang.roots[0] / "optimizer").open("w"):
        assert not gang.pin()


def test_a_file_is_restless_if_it_is_saved_often_and_not_if_one_save_takes_many_looks(gang, monkeypatch):
    monkeypatch.setattr(time, "time", lambda now=time.time(): now)  # noqa: B008
    with (gang.roots[0] / "model").open("wb", buffering=0) as model:
        for step in range(8):
            model.write(bytes(MIB))
            (gang.roots[1] / "progress").write_text(str(step) * (8 - step))
            statuses = [node.look() for node in gang.nodes]
    assert [status["restless"] for status in statuses] == [0, 1]


def test_a_save_that_has_become_smaller_is_doubted_once_and_not_for_ever(gang):
    model = gang.roots[0] / "model"
    model.write_text("1" * 20 * MIB)
    gang.cut()
    model.write_text("2" * 5000)
    assert not gang.pin()
    model.write_text("3" * 5000)
    gang.cut()
    assert gang.restored() == {"model": "3" * 5000}


def test_an_upload_outlasts_rotation(gang):
    (gang.roots[0] / "step-1").write_text("1" * MIB)
    assert gang.pin()
    (gang.roots[0] / "step-1").unlink()
    gang.commit()
    assert gang.restored() == {"step-1": "1" * MIB}


def test_a_file_rewritten_during_its_upload_spoils_one_cut_and_is_copied_for_the_next(gang):
    model = gang.roots[0] / "model"
    model.write_text("1" * MIB)
    assert gang.pin()
    model.write_text("2" * MIB)
    with pytest.raises(Changed):
        gang.commit()
    assert gang.pin()
    model.write_text("3" * MIB)
    gang.commit()
    assert gang.restored() == {"model": "2" * MIB}


def test_the_store_holds_the_last_three_saves_however_often_logs_grow(gang):
    for step in [1, 2, 3, 4, 5, 1]:  # the first comes again once its objects are gone
        (gang.roots[0] / "model").write_text(str(step) * MIB)
        for _ in range(3):
            gang.cut()
            with (gang.roots[0] / "train.log").open("a") as log:
                log.write("line")
    cuts = Cuts(gang.records)
    assert len(history.candidates(cuts.all())) == 3 and len(cuts.names()) == 4
    assert cuts.objects.keys() == set().union(*(state.keys for state in cuts.all()))
    assert gang.restored()["model"] == "1" * MIB


@pytest.mark.parametrize(("is_writer", "expected"), [(False, {"model": "2"}), (True, {"model": "1", "shard": "1"})])
def test_a_save_on_being_stopped_counts_only_if_the_lost_node_never_writes(gang, is_writer, expected):
    (gang.roots[0] / "model").write_text("1")
    if is_writer:
        (gang.roots[1] / "shard").write_text("1")
    gang.cut()
    gang.nodes[0].note_stop()
    (gang.roots[0] / "model").write_text("2")
    gang.ledger.conclude({0: gang.nodes[0].finish(Ending(True, False))}, lost={1: False})
    assert gang.restored() == expected


def stop_just_as_a_file_is_finished(gang, then):
    """The file is doubted, since a handler of the stop signal may have closed it."""
    with open(gang.roots[0] / "shard", "w") as file:
        file.write("half")
        file.flush()
        gang.nodes[0].note_stop()
        file.write(" and half")
    gang.nodes[0].look()
    time.sleep(0.05)
    then()
    parts = {number: node.finish(Ending(True, False)) for number, node in enumerate(gang.nodes)}
    gang.ledger.conclude(parts, lost={})


def test_a_folder_that_was_made_after_a_doubted_file_is_not_restored_without_it(gang):
    (gang.roots[0] / "model").write_text("1")
    (gang.roots[0] / "earlier").mkdir()
    time.sleep(0.05)
    stop_just_as_a_file_is_finished(gang, then=(gang.roots[0] / "later").mkdir)
    gang.restored()
    assert sorted(os.listdir(gang.roots[0])) == ["earlier", "model"]


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_log_runs_ahead_of_a_doubted_file_only_to_keep_a_save(gang, is_stored):
    (gang.roots[0] / "model").write_text("1")
    if is_stored:
        gang.cut()
    time.sleep(0.05)
    stop_just_as_a_file_is_finished(gang, then=lambda: (gang.roots[0] / "train.log").write_text("saved"))
    assert gang.restored() == ({"model": "1"} if is_stored else {"model": "1", "train.log": "saved"})


def test_a_marker_from_before_a_node_was_lost_is_not_restored_without_its_shard(gang):
    (gang.roots[0] / "done").write_text("1")
    time.sleep(0.05)
    gang.nodes[0].note_stop()
    assert not gang.ledger.conclude({0: gang.nodes[0].finish(Ending(True, False))}, lost={1: False})
    assert gang.restored() == {}


def test_a_leader_that_was_given_up_commits_nothing(gang):
    gang.records.verdict("train", 0).claim({})
    (gang.roots[0] / "model").write_text("1")
    with pytest.raises(StoreError, match="Another leader"):
        gang.cut()


def test_a_corrupt_object_is_named_and_changes_nothing(gang):
    (gang.roots[0] / "model").write_text("weights")
    gang.cut()
    (key,) = gang.ledger.base.keys
    gang.store.put(key, b"weighty")
    (gang.roots[1] / "newer").write_text("x")
    gang.nodes.reverse()
    with pytest.raises(StoreError, match=f"{key} in the store is corrupt"):
        gang.restart()
    assert tree(gang.roots[1]) == {"newer": "x"}


@pytest.mark.parametrize("name", ["out/../outside", "out//outside", "out/a/../../outside"])
def test_no_stored_name_leads_out_of_its_folder(tmp_path, name):
    with pytest.raises(StoreError, match="would lie outside"):
        Layout({"out": str(tmp_path)}).path(name)


@pytest.mark.parametrize("seed", range(12))
def test_random_changes_are_restored_exactly(gang, seed):
    chance, root = random.Random(seed), gang.roots[0]
    for _ in range(6):
        for _ in range(8):
            change(root, chance)
        expected = tree(root)
        gang.ledger.conclude({n: node.finish(Ending(False, False)) for n, node in enumerate(gang.nodes)}, {})
        for _ in range(3):
            change(root, chance)  # which no cut has seen
        if chance.random() < 0.3:
            gang.lose(0)
        gang.restart()
        assert tree(root) == tree(gang.roots[1]) == expected


def change(root, chance):
    def any_path():
        folders = [root, *sorted(path for path in root.rglob("*") if path.is_dir() and not path.is_symlink())]
        return chance.choice(folders) / chance.choice("abc")

    path, other = any_path(), any_path()
    action = chance.choice(["write", "append", "folder", "folder", "link", "delete", "rename"])
    text = chance.randbytes(chance.choice([0, 5, 50_000])).hex()
    if action == "rename":
        if os.path.lexists(path) and not os.path.lexists(other) and path not in other.parents:
            path.rename(other)
    elif action in ("write", "append") and path.is_file() and not path.is_symlink():
        with path.open(action[0]) as file:
            file.write(text)
    else:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        if action == "folder":
            path.mkdir()
        elif action == "link":
            path.symlink_to("elsewhere")
        elif action != "delete":
            path.write_text(text)
