"""Finding runs, telling them apart and comparing them. `test_list_in_browser.py` has the same pages in Chromium."""

import re

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow.cli.web import labels
from gangflow.store.blobs import Blobs
from support.metrics import add_training

from .site import add_attempt, add_output, add_with_parameters


@pytest.fixture
def store():
    return CountingStore()


def test_a_search_finds_parts_in_either_case(serve, store):
    old = str(add_run(store, 1, "123456", flow="FineTune", tags=["Baseline-v2"], user="ada"))
    new = str(add_run(store, 2, "987654", flow="Other", tags=["größe 7"]))
    site = serve(store)
    for text, found in {
        "345": [old],
        "netu": [old],
        "LINE-V": [old],
        "other/98": [new],
        "GR%C3%96SSE+7": [new],
        "ADA": [old],
        "user:te": [new],
        "fine+base": [old],
        "fine+987": [],
        "flow": [],  # which every run has in a system tag
        "+": [new, old],
    }.items():
        assert site.get(f"/?q={text}").runs == found, text
    assert not site.get("/?tag=Baseline").runs and 'title="Baseline-v2"' in site.get("/").html


def test_a_whole_id_is_found_on_the_first_page(serve, store):
    oldest, *_ = [add_run(store, time, str(10_000 + time)) for time in range(520)]
    assert serve(store).get(f"/?q={oldest.id}").runs == [str(oldest)]


def test_shortened_addresses(serve, store):
    own, other = add_run(store, 1, graph={"steps": {}}), add_run(store, 2, flow="G", state="failed")
    site = serve(store)
    assert site.get("/runs/").runs == [str(other), str(own)]
    for path in ("/runs/F", "/runs/F/"):
        assert site.get(path).runs == [str(own)] and "<option selected>F<" in site.get(path).html
    assert not site.get("/runs/F?state=failed").runs
    for path in (f"/runs/{own}/", f"/runs/{own.id}"):
        assert site.get(path).html == site.get(f"/runs/{own}").html
    assert "no run with the name or the id '..'" in site.get("/runs/..", 404).text


@pytest.mark.parametrize("damage", [b'[[1000, "stdout", "cut', b"\0\xff\n", b"[[1000, oops]]\n", b"[[1000, 1, 2]]\n"])
def test_a_damaged_log_gives_an_error_page(serve, store, damage):
    records = add_run(store, 1000)
    add_output(records, "end", [["some words that make a line"]])
    (name,) = store.keys(records.logs_folder)
    store.put(f"{records.logs_folder}/{name}", damage)
    site = serve(store)
    for page in ("logs", "tasks/end"):
        assert "damaged" in site.get(f"/runs/{records}/{page}", 500 if b"1, 2" in damage else 502).text


def test_each_task_of_nested_foreaches_shows_its_inputs(serve, store):
    steps = {
        "start": {"transition": "foreach", "next": ["outer"], "is_join": False},
        "outer": {"transition": "foreach", "next": ["inner"], "is_join": False},
        "inner": {"transition": "linear", "next": ["join"], "is_join": False, "doc": ""},
        "join": {"transition": "end", "next": [], "is_join": True},
    }
    records = add_run(store, 1, state="failed", graph={"start": "start", "steps": steps})
    for task, items in {
        "start": ["a", "b"],
        "outer-0": [1, 2],
        "outer-1": [3, b"x"],
        "inner-1-1": [],
        "join-1": [],
    }.items():
        splits = [Blobs(store).dump(item, "items") for item in items]
        add_attempt(records, task, 1, 1, result={"artifacts": {}, "splits": splits})
    site = serve(store)

    def inputs(task):
        return re.findall(r"Input (.*?) from (\S+)", site.get(f"/runs/{records}/tasks/{task}").text)

    assert inputs("inner-1-1") == [("'b'", "start"), ("<bytes, 16 B>", "outer-1")]
    assert inputs("join-1") == [("'b'", "start")] and inputs("outer-0") == [("'a'", "start")] and not inputs("start")
    assert "inner-1-1 'b', <bytes, 16 B>" in site.get(f"/runs/{records}/steps/inner").text


LINE = "cd /some/long/path && python train.py --lr {} --epochs 10"


@pytest.mark.parametrize(
    ("commands", "differing"),
    [
        ([["t.py", "--lr", "1", "--seed=3"], ["t.py", "--lr", "2", "--seed=3", "--amp"]], ["--lr 1", "--lr 2 --amp"]),
        ([["t.py", "a.yaml", "depth=1"], ["t.py", "b.yaml", "depth=2"]], ["a.yaml depth=1", "b.yaml depth=2"]),
        ([["sh", "-c", LINE.format(lr)] for lr in (1, 2)], ["-c … --lr 1 …", "-c … --lr 2 …"]),
        ([["t.py", "--lr", "1"], ["t.py", "--lr", "1"], None], ["", "", ""]),
    ],
)
def test_scripts_are_told_apart_by_their_arguments(commands, differing):
    launches = [{"launch": {"command": it, "omits_arguments": False}} if it else {} for it in commands]
    runs = [{"kind": "script", "flow": "t", **launch} for launch in launches]
    assert [label.differing for label in labels.of_runs(runs)] == differing


def test_runs_are_compared_on_one_chart(serve, store):
    runs = [add_with_parameters(store, time, lr=time / 10, depth=3) for time in (1, 2, 3)]
    add_training(runs[0], range(100), ranks=2, value=lambda step, rank: 7 + rank)
    add_training(runs[2], range(50), names=("loss", "accuracy"), value=lambda step, rank: 5)
    site, path = serve(store), "/compare?" + "&".join(f"run={records}" for records in reversed(runs))
    page = site.get(path)
    assert "parameter lr 0.1 0.2 0.3" in page.text and "depth" not in page.text
    assert "last loss 7 – 5 last accuracy – – 5" in page.text  # noqa: RUF001
    loss, accuracy = (re.findall(r'line (\S+)" data-label="(.*?)"', it) for it in page.html.split("<figure")[1:])
    assert sorted(loss) == [("colour-0", "lr=0.1"), ("colour-2", "lr=0.3")] and accuracy == [("colour-2", "lr=0.3")]
    assert site.get(f"{path}&q=ACC&by=time&scale=log&task=end").html.count("<figure") == 1
    assert "has a task 'other'" in site.get(f"{path}&task=other", 404).text
    assert "no run F/9" in site.get(f"{path}&run=F/9", 404).text
    assert "from 2 to 16 runs" in site.get(f"/compare?run={runs[0]}&run={runs[0]}", 400).text


def test_a_sweep_lists_its_combinations_and_the_list_tells_them_apart(project, ui):
    project.script("""
        with open(os.environ["GANGFLOW_METRICS_FILE"], "a") as metrics:
            print('{"step": 1, "loss": %s}' % sys.argv[2], file=metrics)
        sys.exit(sys.argv[2] == "0.25")
    """)
    project.tool("run", "--sweep", "lr=0.1,0.25", "train.py", "--lr", "{lr}", "--epochs", 3, code=1)
    site = ui()
    listed = site.get("/?q=sweep:")
    assert sorted(re.findall(r"<code>(--.*?)</code>", listed.html)) == ["--lr 0.1", "--lr 0.25"]
    (sweep,) = site.get("/runs/train_sweep").runs
    page = site.get(f"/runs/{sweep}")
    assert "succeeded lr=0.1 loss 0.1" in page.text and "failed lr=0.25 loss 0.25" in page.text
    assert "Failure report" in page.text
    assert f"lr=0.25 in {sweep}" in site.get(f"/runs/{page.runs[1]}").text
