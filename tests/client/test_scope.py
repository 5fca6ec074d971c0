"""Namespaces, the choice of store, tags, and the order of runs."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow import Flow, GangflowError, Metaflow, Run, Step, client
from gangflow.exception import MetaflowNamespaceMismatch, MetaflowTaggingError
from gangflow.store import catalog
from gangflow.store.folder import FolderStore
from support.flows import single


@pytest.fixture
def store(here):
    return FolderStore(str(here.folder / ".gangflow"))


def test_a_namespace_is_a_tag_that_visible_runs_have(store):
    mine, hers = str(add_run(store, 1)), str(add_run(store, 2, user="ada", tags=["best"]))
    add_run(store, 3, user="ada", flow="G")
    assert client.get_namespace() == "user:tester"
    assert ([run.pathspec for run in Flow("F")], Metaflow().flows) == ([mine], [Flow("F")])
    for hidden in (lambda: Run(hers), lambda: Step(f"{hers}/end"), lambda: Flow("G"), lambda: Flow("F")["2000000"]):
        with pytest.raises(MetaflowNamespaceMismatch, match=r"namespace\(None\)"):
            hidden()
    assert client.namespace("best") == client.get_namespace() == "best"
    assert [run.pathspec for run in Flow("F")] == [hers]
    assert client.namespace(None) is client.get_namespace() is None
    assert ([run.pathspec for run in Flow("F")], len(Metaflow().flows)) == ([hers, mine], 2)
    run = Run(hers)
    assert client.default_namespace() == "user:tester"
    assert (run.is_in_namespace(), run.successful) == (False, True)


def test_metadata_chooses_the_store(here, store, tmp_path, monkeypatch):
    add_run(store, 1)
    add_run(FolderStore(str(tmp_path / "other/.gangflow")), 2, flow="G")
    monkeypatch.chdir(here.write("notebooks/empty", "").parent)
    first = Flow("F")
    assert client.get_metadata() == f"local@{here.folder}"
    for name in (f"local@{tmp_path}/other", f"{tmp_path}/other/.gangflow", "../../other"):
        assert client.metadata(name) == f"local@{tmp_path}/other"
        assert [flow.id for flow in Metaflow()] == ["G"]
    assert first.latest_run.successful
    with pytest.raises(GangflowError, match="There is no store at"):
        client.metadata("local@nowhere")
    with pytest.warns(UserWarning, match="no metadata service"):
        assert client.metadata("service@https://metaflow.invalid") == client.default_metadata()
    assert [flow.id for flow in Metaflow()] == ["F"]


def test_tags_can_be_changed_but_not_the_systems(store):
    run = Run(str(add_run(store, 1, tags=["a"])))
    run.add_tag("b")
    run.add_tags(["c", "d", "user:tester"])
    run.remove_tag("a")
    run.remove_tags(["absent", "d"])
    run.replace_tag("b", "żółw")
    run.replace_tags(["c"], ["c", "e"])
    assert Run(run.pathspec).user_tags == run["end"].task.user_tags == {"żółw", "c", "e"}
    assert [list(Flow("F").runs(*tags)) for tags in (["c", "e"], ["c", "a"], ["runtime:dev"])] == [[run], [], [run]]
    for remove, add in ((["c", "user:tester"], []), ([], [""]), ([], ["x" * 501]), ([], 7), ([], map(str, range(48)))):
        with pytest.raises(MetaflowTaggingError):
            run.replace_tags(remove, add)
    with pytest.raises(MetaflowTaggingError, match="at least one tag"):
        run.replace_tags([], [])
    run.add_tags(["x" * 500, *map(str, range(46))])
    assert len(run.user_tags) == 50


def test_concurrent_tag_changes_lose_nothing(store):
    pathspec = str(add_run(store, 1, tags=[f"old{number}" for number in range(40)]))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: Run(pathspec).replace_tag(f"old{number}", f"new{number}"), range(40)))
    assert Run(pathspec).user_tags == {f"new{number}" for number in range(40)}


def test_concurrent_runs_are_all_seen(here):
    here.flow(single("self.x = current.run_id"))
    started = {command.wait().run_id for command in [here.start("run") for _ in range(3)]}
    assert {run.data.x for run in Flow("F")} == started
    assert len(started) == 3


def test_named_runs_are_ordered_by_time_among_numbered_ones(store):
    now = time.time()
    made = [
        add_run(store, now + later, name) for later, name in enumerate(["argo-z", None, "argo-f.x-1", None, "argo-a"])
    ]
    for key in store.keys("index/F")[-1:]:
        store.delete(f"index/F/{key}")  # the index is only a hint
    assert [run.id for run in Flow("F")] == [records.id for records in reversed(made)]
    assert [catalog.find(store, spec).id for spec in ("F", "argo-z", "F/argo-f.x-1")] == [
        "argo-a",
        "argo-z",
        "argo-f.x-1",
    ]


def test_a_deployed_run_has_its_namespace_trigger_and_rows(store):
    first = add_run(store, 1, flow="G", artifacts={"x": 1})
    records = add_run(store, 2, "argo-f-1", system_tags=["production:f-0-abcd"])
    records.trigger.claim({"runs": [str(first)]})
    records.metadata.claim({"argo-workflow-name": "f-1"})
    records.begin("end", {"attempt": 0, "time": 2, "members": [{"kubernetes-jobset-name": "gf-end", "folder": "/x"}]})
    client.namespace("production:f-0-abcd")
    run = Flow("F").latest_successful_run
    assert (run.trigger.data.x, run.trigger["G"].pathspec) == (1, str(first))
    rows = run.end_task.metadata_dict
    assert (rows["argo-workflow-name"], rows["kubernetes-jobset-name"], "folder" in rows) == ("f-1", "gf-end", False)


def test_the_latest_of_10000_runs_takes_few_reads_even_under_those_of_others(here):
    store = CountingStore()
    oldest = add_run(store, 1, user="ada", tags=["baseline"])
    for number in range(2, 10_001):
        add_run(
            store, number, f"argo-{number}" if number % 2 else None, state="failed" if number > 9998 else "succeeded"
        )
    for space, expected in (("user:tester", "9998000000"), ("user:ada", oldest.id), ("baseline", oldest.id)):
        client.namespace(space)
        store.calls = 0
        assert Flow("F", _store=store).latest_successful_run.id == expected
        assert store.calls < 20
