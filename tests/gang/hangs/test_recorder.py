"""NCCL's recorder, which needs a GPU and so is given here as data, and a PyTorch that has no recorder."""

import pickle
import time
from types import SimpleNamespace

import pytest

from gangflow.gang.hangs.arrivals import LEAST_OPERATIONS
from gangflow.gang.hangs.flight_recorder import Recorder
from gangflow.gang.hangs.probe import Waits

GROUP = object()
WORLD = SimpleNamespace(pg_names={GROUP: "0"}, pg_group_ranks={GROUP: {0: 0, 1: 1}})


def entry(number, name="all_reduce", state="scheduled", **more):
    return {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": (int(time.time()) + 100) * 10**9,
        "input_sizes": [[4]],
        "is_p2p": False,
        "state": state,
        "retired": state == "completed",
        **more,
    }


def nccl(entered, finished, *entries):
    """The recorder, and a list of what it has done that needs CUDA."""
    calls = []

    def dump(with_entries, with_stacks, only_active):
        calls.extend(["entries"] * with_entries)
        status = {"0": {"last_enqueued_collective": entered, "last_completed_collective": finished}}
        return pickle.dumps({"pg_status": status, "entries": entries if with_entries else []})

    native = SimpleNamespace(
        _distributed_c10d=SimpleNamespace(_dump_nccl_trace=dump),
        _cuda_getDeviceCount=lambda: 8,
        _cuda_hasPrimaryContext=lambda device: device == 5,
        _cuda_setDevice=calls.append,
    )
    return Recorder(native, WORLD), calls


def test_the_oldest_unfinished_collective_is_pending_and_is_read_on_the_ranks_own_gpu():
    recorder, calls = nccl(3, 1, entry(1), entry(1, "coalesced", "completed"), entry(2, "broadcast"), entry(3))
    assert (recorder.counters(), recorder.has_work_on_gpu(), calls) == ([3, 1], True, [])
    trace = recorder.trace()
    assert [(each["name"], each["number"]) for each in trace["pending"]] == [("broadcast", 2)]
    assert (trace["entered"]["nccl"], trace["groups"], calls) == ({"0/0": 3}, {"0/0": 2}, [5, "entries"])


def test_what_a_cuda_graph_has_captured_is_not_pending():
    recorder, _ = nccl(1, 1, entry(1, state="completed"), entry(2))
    assert recorder.trace()["pending"] == []


def test_no_entry_is_read_under_blocking_waits():
    recorder, calls = nccl(-1, -1, entry(1))
    assert (recorder.trace()["pending"], recorder.pace(10, Waits())["groups"], calls) == ([], {}, [])


def test_a_rank_arrives_no_sooner_than_its_gpu_does():
    def done(number, created, finished, **more):
        times = {"time_created_ns": (began + created) * 1e9, "time_discovered_completed_ns": (began + finished) * 1e9}
        return entry(number, state="completed", **times, **more)

    began = int(time.time()) + 100
    after_p2p = [done(3, 3, 10, is_p2p=True), done(4, 4, 11), done(5, 5, 12), done(6, 6, 13)]  # a stage waits there
    recorder, _ = nccl(6, 6, done(1, 0, 5), done(2, 1, 6), done(3, 2, 9, duration_ms=1000), *after_p2p)
    arrivals = recorder.pace(10, Waits())["groups"]["nccl:0/0"]["arrivals"]
    assert [(number, entered - began) for number, entered, *_ in arrivals] == [(1, 0), (2, 5), (3, 8), (5, 11)]


@pytest.mark.parametrize(("wait", "went_on"), [(0.0002, 4), (3, 3)])
def test_a_rank_can_be_held_by_nccl_only_if_it_asks_to_wait_at_once(wait, went_on):
    began = int(time.time()) + 100
    recorder, _ = nccl(2, 2, entry(1, time_created_ns=began * 1e9), entry(2, time_created_ns=(began + 4) * 1e9))
    waits = SimpleNamespace(ended=(0, 0), latest=lambda: [began + wait], MOST=10)
    ((_, *times, _, ends_in_wait),) = recorder.pace(10, waits)["groups"]["nccl:0/0"]["arrivals"]
    assert (times, ends_in_wait) == ([began, began + went_on], went_on < 4)


def test_a_wait_counts_once_it_has_ended_and_once_only():
    class Work:
        def wait(self, inner=None):
            if inner:
                inner.wait()
            seen.append(waits.ended)

    waits, seen = Waits(), []
    waits.begin(SimpleNamespace(_distributed_c10d=SimpleNamespace(Work=Work), Future=SimpleNamespace(wait=print)))
    before = waits.ended
    Work().wait(Work())
    (began,) = waits.latest()
    seconds, until = waits.ended
    assert seen == [before, before] and seconds == until - began


def test_a_rank_of_a_large_gang_still_gives_enough_arrivals_to_judge_a_group():
    recorder, _ = nccl(100, 100, *map(entry, range(1, 101)))
    assert len(recorder.pace(1, Waits())["groups"]["nccl:0/0"]["arrivals"]) > 2 * LEAST_OPERATIONS


def test_a_pytorch_without_the_private_calls_gives_an_empty_trace():
    recorder = Recorder(SimpleNamespace(), WORLD)
    assert (recorder.counters(), recorder.trace()["pending"], recorder.pace(10, Waits())["groups"]) == ([], [], {})
