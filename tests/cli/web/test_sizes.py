"""The pages of a script whose attempts differ in size."""

from client.stored_runs import CountingStore, add_run

from gangflow.store.runs import new_verdict


def test_a_resized_attempt_is_no_failure_and_a_rank_that_is_gone_keeps_its_lane(serve):
    store = CountingStore()
    records = add_run(store, 100, "1", state=None, flow="train", kind="script", graph={"steps": {}})
    causes = [{"kind": "resized", "message": "it grows"}, {"kind": "preempted", "message": "", "rank": 2}, None]
    for attempt, (size, cause) in enumerate(zip([2, 3, 1], causes, strict=True)):
        records.begin("train", {"attempt": attempt, "time": 100 + attempt, "members": [{"host": "here"}] * size})
        spec = {"size": size, "nproc": 1, "lineage": "", "run": "1", "program": {}, "work": {}}
        records.conclude("train", new_verdict(spec, attempt, cause=cause))
    site = serve(store)
    page = site.get("/runs/train/1/tasks/train")
    assert [f"Attempt {state}" in page.text for state in ("1 stopped", "2 failed", "3 succeeded")] == [True] * 3
    assert [lane[:6] for lane in page.lanes] == ["rank 0", "rank 1", "rank 2"]
    assert "Attempt 2 of 3 rank 2 of 3" in site.get("/runs/train/1/tasks/train?rank=2").text
