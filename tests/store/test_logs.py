"""Stored logs: their objects, and what reading and following them costs in calls of the store and in bytes."""

import json
import random
import time
import tracemalloc

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow.cli.following import Follower
from gangflow.exception import StoreError
from gangflow.store import logs
from gangflow.store.folder import FolderStore
from gangflow.store.logs import merge as log_merge
from gangflow.store.logs import writer as log_writer
from gangflow.store.logs.merge import Positions
from gangflow.store.logs.writer import LogWriter
from gangflow.store.runs import RunRecords
from support.project import TOOL


def chatter(rank, second, count=4):
    return b"".join(
        logs.encode([(second + n / count, "stdout", f"{rank} {second} {n} {'x' * 70}")]) for n in range(count)
    )


def texts(batches):
    return [text for _, lines in batches for _, _, text in lines]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(log_writer, "ARCHIVE_PIECE", 2000)
    monkeypatch.setattr(logs, "_ARCHIVE_FOLDER", 20_000)
    monkeypatch.setattr(log_merge, "BUFFER", 900)


def test_objects_grow_with_the_bytes_and_a_follower_pays_for_what_is_new(capsys):
    store = CountingStore()
    records = add_run(store, 1, state=None, kind="script")
    writers = [LogWriter(records, name, 0) for name in ("train", "train-worker-0")]
    for second in range(3600):
        for rank, writer in enumerate(writers):
            writer.append(chatter(rank, second))
        assert len(store.below[f"{records.folder}/logs"]) < 2 * 32
    assert (
        len(store.below[f"{records.folder}/log-archive"]) <= 2 * 3600 * len(chatter(0, 3600)) / log_writer.ARCHIVE_PIECE
    )

    for with_events in (False, True):
        follower = Follower(records, lambda task, rank: True, with_events)
        follower.skip(None, 3)
        store.calls = store.bytes = 0
        follower.catch_up()
        assert len(capsys.readouterr().out.splitlines()) == 3 and store.bytes < 6 * log_writer.ARCHIVE_PIECE
        for _ in range(1200):  # past a move to the archive
            second += 1
            writers[0].append(news := chatter(0, second))
            store.calls = store.bytes = 0
            follower.catch_up()
            assert capsys.readouterr().out.count(f"[train rank 0] 0 {second} ") == 4
            listings = 3 if with_events else 0  # of attempts, holds and alerts
            assert store.calls == 2 + listings and store.bytes < len(news) + 2000
        store.calls = 0
        follower.catch_up()
        assert store.calls == 1 + listings and not capsys.readouterr().out

    for writer in writers:
        writer.finish(b"")
    assert len(store.keys(f"{records.folder}/logs")) == 2


@pytest.mark.parametrize("seed", range(6))
def test_readers_get_each_line_once_while_pieces_are_merged_under_them_and_requests_fail(small_pieces, seed):
    chance, written, unsent, clock = random.Random(seed), [], dict.fromkeys("abc", b""), iter(range(10**6))

    class Unreliable(CountingStore):
        def put(self, key, data):
            if chance.random() < 0.9:
                super().put(key, data)
                if chance.random() < 0.9:
                    return
            raise StoreError("the request or its reply was lost")

    def write(how="append"):
        name = chance.choice("abc")
        for _ in range(chance.choice([1, 1, 1, 1, 3, 40])):
            moment = next(clock)
            batch = [(moment, "stdout", f"{name} {moment} {n}") for n in range(chance.choice([1, 1, 2, 20]))]
            written.extend(text for _, _, text in batch)
            unsent[name] += logs.encode(batch)
        send(name, how)

    def send(name, how):
        while True:
            try:
                getattr(writers[name], how)(unsent[name])
                unsent[name] = b""
                return
            except StoreError:
                if how == "append" and len(unsent[name]) < 3000:
                    return

    records = RunRecords(Unreliable(), "F", "1")
    writers = {name: LogWriter(records, name, 0) for name in "abc"}
    positions, followed = Positions(), []
    for _ in range(25):
        listed = logs.of_run(records)
        for _ in range(chance.choice([0, 1, 30])):
            write(chance.choice(["append"] * 30 + ["finish"]))
        followed += texts(positions.read(listed))
    for name in "abc":
        send(name, "finish")
    followed += texts(positions.read(logs.of_run(records)))
    for name in "abc":
        own = [text for text in written if text[0] == name]
        assert [text for text in followed if text[0] == name] == own
        assert [text for _, _, text in logs.of_task(records, name, 0).last_lines(100)] == own[-100:]
    for since, tail in [
        (None, None),
        (None, 0),
        (None, 1),
        (None, 777),
        (None, 10**9),
        (300, None),
        (300, 10**9),
        (5, 5),
    ]:
        positions, listed = Positions(), logs.of_run(records)
        positions.seek(listed, since, tail)
        wanted = [text for text in written if int(text.split()[1]) >= (since or 0)]
        assert texts(positions.read(listed)) == wanted[max(len(wanted) - (10**9 if tail is None else tail), 0) :]


def test_what_is_scrubbed_of_a_running_task_does_not_come_back_with_a_merge(small_pieces):
    records = RunRecords(CountingStore(), "F", "1")
    writer = LogWriter(records, "t", 0)
    for second in range(200):
        writer.append(
            logs.encode([(second, "stdout", "secret" if second <= 101 else "later"), (second, "stderr", "ok")])
        )
        if second == 101:
            logs.of_task(records, "t", 0).scrub(["stdout"], has_ended=False)
    writer.finish(b"")
    assert not any(b"secret" in data for data in records.store.values.values())
    assert [text for _, _, text in logs.of_task(records, "t", 0).lines()] == ["ok"] * 102 + ["later", "ok"] * 98
    logs.of_task(records, "t", 0).scrub(["stdout", "stderr"], has_ended=True)
    assert not records.store.values


def test_a_piece_that_someone_has_deleted_costs_only_its_own_lines(small_pieces):
    records = RunRecords(CountingStore(), "F", "1")
    writer = LogWriter(records, "t", 0)
    for second in range(100):
        writer.append(chatter(0, second))
    whole = list(logs.of_task(records, "t", 0).lines())
    key = sorted(key for key in records.store.values if "archive" in key)[3]
    lost = [line for batch in logs.batches(records.store.get(key), 0) for line in batch.lines()]
    records.store.delete(key)
    log = logs.of_task(records, "t", 0)
    assert list(log.lines()) == log.last_lines(1000) == [line for line in whole if line not in lost]


def test_the_memory_of_reading_depends_on_neither_the_length_nor_the_number_of_logs(monkeypatch):
    monkeypatch.setattr(log_merge, "BUFFER", 200_000)
    records = RunRecords(CountingStore(), "F", "1")
    for rank in range(40):
        writer = LogWriter(records, f"t-{rank}", 0)
        writer.finish(
            b"".join(logs.encode([(second, "stdout", "x" * (9000 if rank % 2 else 900))]) for second in range(30))
        )
    tracemalloc.start()
    count = sum(1 for _ in Positions().read(logs.of_run(records)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1200 and peak < sum(map(len, records.store.values.values())) / 6


def test_the_command_takes_tail_and_since_also_for_the_small_pieces_of_format_1(project):
    records = add_run(FolderStore(str(project.folder / ".gangflow")), 1, kind="script")
    began = int(time.time()) - 12 * 3600 + 1800
    writer = LogWriter(records, "train-worker-0", 0)
    for hour in range(12):
        old = json.dumps([[began + hour * 3600, "stdout", f"old{hour}"]]) + "\n"
        records.store.put(f"{records.folder}/logs/train/0-{hour * 10}.jsonl", old.encode())
        writer.append(logs.encode([(began + hour * 3600 + 1, "stdout", f"new{hour}")]))

    def shown(*options):
        return [line.split()[-1] for line in project.tool("logs", "F", *options).stdout.splitlines()]

    assert shown() == [f"{kind}{hour}" for hour in range(12) for kind in ("old", "new")]
    assert shown("--tail", 3, "--follow") == ["new10", "old11", "new11"]
    assert shown("--since", "2h", "--rank", 0) == ["old10", "old11"]
    assert shown("--since", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(began + 11 * 3600 + 1))) == ["new11"]
    assert "Give an age such as 10m" in project.tool("logs", "F", "--since", "lately", code=2).stderr

    records.store.delete(f"{records.folder}/end.json")
    writer.append(chatter(1, began, count=3000))
    assert "Error" not in project.command("sh", "-c", f"{TOOL} logs -f F | head -n 1").wait().text
