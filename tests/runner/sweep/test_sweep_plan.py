"""A sweep's values, placeholders, folders and GPUs, with no run."""

import contextlib
import os

import pytest

from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.runner.sweep import gpus, grid, working_copy
from gangflow.runner.sweep.plan import SweepPlan
from gangflow.runner.sweep.working_copy import Shared, WorkingCopy
from gangflow.store import archives

TOKEN = "hf_" + "aB3" * 11


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("train.py", "other.py"):
        (tmp_path / "project" / name).touch()
    return tmp_path / "project"


def plan(sweeps, *arguments, file="train.py", **options):
    script = Script([file, *arguments], sweep=grid.parse(sweeps.split("|")), **options)
    return SweepPlan(script, Settings({"test": {"GANGFLOW_USER": "tester"}}), {"url": "/nowhere", "endpoint": None})


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.1,1e-3", ["0.1", "1e-3"]),
        ('[64,64],(1,2),{"a": [1,2], "b": 3}', ["[64,64]", "(1,2)", '{"a": [1,2], "b": 3}']),
        (r"a\,b,\[,c\d,x=y,:)", ["a,b", "[", r"c\d", "x=y", ":)"]),
    ],
)
def test_values_are_divided_at_the_commas_outside_brackets(text, values):
    assert grid.parse([f"model.x={text}"]) == {"model.x": values}


def test_the_last_name_changes_fastest_and_only_placeholders_are_filled():
    words = ['{"opt":{"lr":{lr}}}', "{{lr}}/{{epoch}}", "${lr} ${HOME} {} {0} {lr:.2f}", "{seed}"]
    made = plan("lr=1,{seed}|seed=3,4", *words, env={"A": "{lr} {message}"}, name="n{seed}", nodes="{seed}")
    assert [each.label for each in made.combinations] == [f"lr={a},seed={b}" for a in (1, "{seed}") for b in (3, 4)]
    last = made.combinations[-1].script
    assert last.command[1:] == ['{"opt":{"lr":{seed}}}', "{lr}/{epoch}", "${lr} ${HOME} {} {0} {lr:.2f}", "4"]
    assert (last.env, last.nodes, last.sweep) == ({"A": "{seed} {message}"}, "4", {})
    assert [each.run["flow"] for each in made.runs.values()] == ["n3", "n4"] * 2 and made.run["flow"] == "n_sweep"


@pytest.mark.parametrize(
    ("sweeps", "arguments", "options", "message"),
    [
        ("lr", [], {}, "takes a name and its values"),
        ("lr=1|lr=2", ["{lr}"], {}, "given twice"),
        ("lr=1,", ["{lr}"], {}, "Value 2 of --sweep lr is empty"),
        ("lr=1, 2", ["{lr}"], {}, "Value 2 of --sweep lr has a space"),
        ("lr=1,2,1", ["{lr}"], {}, "Value 3 of --sweep lr repeats value 1"),
        ("lr=[1,2", ["{lr}"], {}, "lacks a closing ]"),
        ("lr=1|seed=1", ["{lr}"], {}, "--sweep seed is not used"),
        ("lr=1", ["{lr}", "{lrr}"], {}, r"Did you mean 'lr'\? To pass the braces on, write \{\{lrr\}\}"),
        ("|".join(f"{name}=1,2,3" for name in "abcdef"), [], {}, "729 combinations"),
        ("lr=1", ["{lr}"], {"max_workers": 0}, "--max-workers"),
        ("lr=1", ["{lr}"], {"kubernetes": {"image": "a:{lr}"}}, "--with is the same for all"),
        ("m=train,other", [], {"file": "{m}.py"}, "All combinations run one script"),
        ("n=1,x", [], {"nodes": "{n}"}, "--nodes"),
        ("lr=1,2", ["{lr}"], {"output": "."}, "would share --output"),
        ("a=1,2|b=1,2", ["{b}"], {"checkpoint_dir": "/mnt/{a}"}, r"Name one for each: /mnt/\{a\}/\{b\}"),
        ("a=1,11|b=1,11", [], {"output": "{a}{b}"}, "a=1,b=11 and a=11,b=1 would both write to 111"),
        ("a=x,x/y", [], {"output": "{a}"}, "would both write"),
    ],
)
def test_bad_input_is_refused(sweeps, arguments, options, message):
    with pytest.raises(GangflowError, match=message):
        plan(sweeps, *arguments, **options)


@pytest.mark.parametrize(
    ("sweeps", "arguments", "options"),
    [
        ("password=hunter22,b", ["{password}"], {}),
        (f"k=a,{TOKEN}", ["{k}"], {}),
        ("k=db://me:hunter22@host", ["{k}"], {}),
        ("k=hunter22", ["--api-key", "{k}"], {}),
        ("k=hunter22", ["db://me:{k}@host"], {}),
        ("k=hunter22", [], {"env": {"WANDB_API_KEY": "{k}"}}),
        ("k=hunter22", ["{k}"], {"secrets": ["MINE"]}),
    ],
)
def test_a_credential_is_refused_and_not_repeated(sweeps, arguments, options, monkeypatch):
    if "secrets" in options:
        monkeypatch.setenv("MINE", "hunter22")
    with pytest.raises(GangflowError, match="may hold a credential") as refusal:
        plan(sweeps, *arguments, **options)
    assert "hunter22" not in str(refusal.value) and TOKEN not in str(refusal.value)


def test_each_combination_has_folders_of_its_own():
    made = plan("m=a/../b,A,a|max_tokens=1", output=["out", "out/logs"], checkpoint_dir="ckpt/{max_tokens}{m}-")
    first, upper, lower = (each.places for each in made.combinations)
    own = "out/m=a%2F..%2Fb,max_tokens=1"
    assert first == {"out": own, "out/logs": f"{own}/logs", "ckpt/1a/../b-": "ckpt/1a/../b-"}
    assert upper["out"].lower() != lower["out"].lower()


@pytest.mark.parametrize(
    ("count", "options", "shares"),
    [
        (4, {}, (3, ["0", "1", "2"])),
        (4, {"nproc_per_node": 2}, (2, ["01", "23"])),
        (7, {"nodes": 3, "resources": {"gpu": 1}}, (2, ["012", "345"])),
        (1, {"nodes": 2}, (1, ["0"])),
        (0, {}, (3, [])),
        (1, {"env": {"CUDA_VISIBLE_DEVICES": ""}}, (3, [])),
    ],
)
def test_gpus_are_divided_and_limit_the_workers(count, options, shares):
    gangs = [each.gang for each in plan("a=1,2,3,4", "{a}", **options).runs.values()]
    divided = gpus.divide(list(map(str, range(count))), gangs, 3)
    assert (divided.workers, list(map("".join, divided.devices))) == shares


def write(folder, text, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_working_copy_has_the_stored_code_and_keeps_what_is_written_to_itself(folder, tmp_path):
    write(folder, "now", "logs/a/old", "pkg/ignored.txt", "../beside", "../scratch/last", "train.py", "out/old")
    (folder / "ckpt").symlink_to(tmp_path / "scratch")
    (folder / "loop").symlink_to(folder)
    files = {"train.py": b"then", "pkg/a.py": b"then", "out/.gitkeep": b"", ".git/HEAD": b""}
    archive = archives.pack({**files, "ckpt": archives.Link(str(tmp_path / "scratch"))})
    kept = folder / "sweep-1/a=1"
    shared = Shared(["out/a=1"])
    copy = WorkingCopy(archive, str(folder), {"out": "out/a=1"}, kept, shared)
    root = type(folder)(copy.root)
    assert [(root / name).read_text() for name in ("train.py", "pkg/a.py")] == ["then"] * 2
    assert [(root / name).read_text() for name in ("logs/a/old", "pkg/ignored.txt", "../beside")] == ["now"] * 3
    assert not (root / ".git").exists() and not os.listdir(root / "out")
    write(root, "written", "out/model", "logs/a/old", "ckpt/last", "ckpt/new", "pkg/a.py", "../up")
    assert (kept / "ckpt/new").read_text() == "written"  # as a killed launcher leaves it
    shared.check()
    assert sorted(copy.close()) == ["ckpt/last", "ckpt/new", "logs/a/old", f"outside{tmp_path}/up", "pkg/a.py"]
    assert (kept / "ckpt/last").read_text() == (folder / "out/a=1/model").read_text() == "written"
    assert (folder / "ckpt/last").read_text() == (folder / "logs/a/old").read_text() == "now"
    assert os.listdir(kept.parent) == ["a=1"] and not (folder / "ckpt/new").exists()


@pytest.mark.parametrize(
    ("written", "changed"),
    [
        ("ckpt/large", "ckpt/large"),
        ("many/new", "many"),
        ("many/deep/er", "many/deep/er"),
        ("ckpt/new", None),
        ("many/__pycache__/a.pyc", None),
        ("cache/large", None),
    ],
)
def test_a_write_to_what_is_too_large_to_copy_is_noticed(folder, monkeypatch, written, changed):
    monkeypatch.setattr(working_copy, "_MAX_FILE_BYTES", 3)
    monkeypatch.setattr(working_copy, "_MAX_ENTRIES", 2)
    write(folder, "large", "ckpt/large", "cache/large", "many/a", "many/b", "many/deep/er")
    os.utime(folder / "many", (0, 0))
    shared = Shared(["cache"])
    copy = WorkingCopy(archives.pack({}), str(folder), {}, folder / "sweep-1/a=1", shared)
    write(type(folder)(copy.root), "written", written)
    WorkingCopy(archives.pack({}), str(folder), {}, folder / "sweep-1/a=2", shared)  # which sees it changed already
    with pytest.raises(GangflowError, match=f"^{changed} has changed") if changed else contextlib.nullcontext():
        shared.check()
