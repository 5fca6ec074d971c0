"""The commands that messages suggest are complete and quoted."""

import json
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

import gangflow
from gangflow.kube.api import kubectl
from gangflow.store.commands import command, completed, store_options
from gangflow.store.runs import RunRecords
from support.elsewhere import paste


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for name in [name for name in os.environ if name.startswith(("GANGFLOW_", "METAFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(project.home))
    return project


def store(root):
    return SimpleNamespace(url=f"{root}/.gangflow")


def test_the_store_is_named_unless_a_new_terminal_finds_it(here, monkeypatch):
    assert store_options(store(here.folder)) == []
    assert store_options(store("/data")) == ["--datastore-root", "/data"]
    assert store_options(store("/gangflow/store")) == []
    monkeypatch.setenv("GANGFLOW_DATASTORE_ROOT", "s3://bucket/runs")
    assert store_options(store("s3://bucket/runs")) == ["--datastore-root", "s3://bucket/runs"]
    assert store_options(store(here.folder)) == ["--datastore-root", str(here.folder)]
    monkeypatch.delenv("GANGFLOW_DATASTORE_ROOT")
    config = {"METAFLOW_DEFAULT_DATASTORE": "s3", "METAFLOW_DATASTORE_SYSROOT_S3": "s3://bucket/runs"}
    here.write(".metaflow/config.json", json.dumps(config))
    assert store_options(store("s3://bucket/runs")) == []
    assert store_options(store("/data")) == ["--datastore", "local", "--datastore-root", "/data"]


def test_words_are_quoted_and_a_pods_message_is_completed_once(here):
    odd = store("/it's $here")
    words = ["gangflow", "exec", "a/1", "--datastore-root", "/it's $here", "--", "bash"]
    assert shlex.split(command(odd, "exec", "a/1", "--", "bash")) == words
    records = RunRecords(odd, "a", "1")
    text = completed("See `gangflow ls a/1`, not `gangflow ls a/12`: gangflow debug a/1", records)
    assert text == f"See `{command(odd, 'ls', 'a/1')}`, not `gangflow ls a/12`: {command(odd, 'debug', 'a/1')}"
    assert completed(text, records) == text
    assert (
        kubectl("my cluster", "team", "delete", "jobs", "a") == "kubectl --context 'my cluster' -n team delete jobs a"
    )


def test_no_launchers_message_spells_a_command_on_a_run_by_itself():
    package = Path(gangflow.__file__).parent
    spelling = [path for path in package.rglob("*.py") if re.search(r"gangflow [a-z]+ (-\w+ )?\{", path.read_text())]
    # The leader says these, and the terminal completes them.
    assert sorted(path.name for path in spelling) == ["debugging.py", "notices.py"]


def test_hints_are_pasted_into_a_shell_with_no_environment_activated(project):
    project.script("breakpoint()")
    env = {"PATH": "/usr/bin:/bin"}
    odd = {"GANGFLOW_DATASTORE_ROOT": str(project.home / "it's $a store")}
    run = project.launch("train.py", env=env | odd)
    (debug,) = run.wait_for("Attach within 10 min: (.*)")
    assert "needs a terminal" in paste(project, debug, env).wait(1).stderr  # so it has found the run
    refused = project.launch("--resume", "train", "train.py", env=env | odd).wait(1)
    (stop,) = refused.wait_for("end it with `(.*)`")
    assert "Stopped run" in paste(project, stop, env).wait().stdout
    (resume,) = run.wait(130).wait_for("Go on with: (.*)")
    paste(project, resume, env | {"PYTHONBREAKPOINT": "0"}).wait()
