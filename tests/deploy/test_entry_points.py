"""How a pod with no launcher starts and ends, with no cluster."""

import compileall
import importlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import yaml

from gangflow.deploy import bundle
from gangflow.deploy.fetch import REFUSED
from gangflow.store.location import open_store
from gangflow.store.runs import RunRecords
from support import flows

from .driving import store_of, with_class

FETCH = ["python3", "-m", "gangflow.deploy.fetch"]  # installed objects have this, so it must never change


def pod_specs(item):
    """Return the main container and the init containers of each pod that an object describes."""
    if item["kind"] == "WorkflowTemplate":
        return [(it["container"], it["initContainers"]) for it in item["spec"]["templates"] if "container" in it]
    job = item["spec"]["jobTemplate"] if item["kind"] == "CronJob" else item
    spec = job["spec"]["template"]["spec"]
    return [(spec["containers"][0], spec["initContainers"])]


@pytest.mark.parametrize(
    ("command", "modules"),
    [
        (["run", "--detach"], {"driver"}),
        (["deploy"], {"driver"}),
        (["argo-workflows", "create"], {"argo.begin", "argo.step", "argo.watch", "argo.finish", "argo.hooks"}),
    ],
)
def test_rendered_pods_name_the_stable_init_module_and_programs_that_exist(project, command, modules):
    project.env |= {"GANGFLOW_DRIVER_IMAGE": "driver:1", "GANGFLOW_KUBERNETES_STORE_CLAIM": "runs"}
    project.flow(with_class(flows.gang("pass"), "schedule", "exit_hook(on_error=[print])"))
    first = next(yaml.safe_load_all(project.run(*command, "--dry-run").stdout))
    named = set()
    for main, (fetch,) in pod_specs(first):
        *program, url, endpoint, key = fetch["command"]
        assert program == FETCH
        assert main["command"][1] == f"{fetch['workingDir']}/source"
        assert main["command"][3:6] == [url, endpoint, key]
        named.add(main["command"][2])
    assert named == {f"gangflow.deploy.{module}" for module in modules}
    assert all(callable(importlib.import_module(module).main) for module in named)


@pytest.fixture
def fetched(tmp_path):
    """A pod's working folder after its init container, and the arguments that lead to its bundle."""
    url = str(tmp_path / "store")
    records = RunRecords(open_store({"url": url, "endpoint": None}), "F", "1")
    key = bundle.save(records, bundle.Bundle({}, None, {}), is_private=True)
    folder = tmp_path / "pod"
    folder.mkdir()
    subprocess.run([sys.executable, *FETCH[1:], url, "", key], cwd=folder, check=True)
    return folder, [url, "", key]


def start(fetched, program):
    """Run a program's text from the pod's entry point."""
    folder, where = fetched
    (folder / "source/program.py").write_text(program)
    command = [sys.executable, "source", "program", *where, "private", "argument"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=30)


def test_the_init_container_fills_its_two_folders_and_the_pod_runs_that_source(fetched):
    folder, (_, _, key) = fetched
    assert {path.name for path in folder.iterdir()} == {"source", "lent"}
    assert (folder / "lent/obstore/__init__.py").exists()
    program = """
import json, os, gangflow

def main(start, *arguments):
    print(json.dumps([os.path.relpath(gangflow.__file__), start.key, start.private_file, *arguments]))
    return 7
"""
    done = start(fetched, program)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == ["source/gangflow/__init__.py", key, "private", "argument"]


def test_the_init_container_needs_no_certificate_authorities_and_tells_a_final_error(space, tmp_path):
    store = store_of(space)
    env = {name: value for name, value in space.project.env.items() if name.startswith("AWS_")}
    with mock.patch.dict(os.environ, env):  # a large upload makes another client, which reads the keys again
        key = bundle.save(RunRecords(store, "F", "1"), bundle.Bundle({}, None, {}), is_private=True)
    env["AWS_ENDPOINT_URL"] = space.project.env["METAFLOW_S3_ENDPOINT_URL"]
    env |= {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": str(tmp_path / "none")}

    def fetch(key):
        command = [sys.executable, *FETCH[1:], store.url, "", key]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    done = fetch(key)
    assert done.returncode == 0 and (tmp_path / "source/gangflow").is_dir(), done.stderr
    done = fetch("flows/other.json")
    assert done.returncode == REFUSED and "does not find flows/other.json" in done.stderr


def test_a_pod_that_abandons_its_run_cleans_nothing_up_and_waits_for_no_thread(fetched):
    program = """
import asyncio, threading
from gangflow.deploy.boot import REPLACE_ME
from gangflow.runner.lifecycle import Abandoned, run_loop

async def leave():
    await asyncio.sleep(0.1)
    raise Abandoned(REPLACE_ME)

async def drive():
    leaving = asyncio.create_task(leave())
    try:
        await asyncio.to_thread(threading.Event().wait)
    finally:
        print("stops the gangs", flush=True)

def main(start, *arguments):
    run_loop(drive())
"""
    done = start(fetched, program)
    assert (done.returncode, done.stdout, done.stderr) == (143, "", "")


def test_a_pod_runs_the_launchers_bytecode_under_its_own_paths(request):
    assert compileall.compile_file(bundle.__file__, quiet=1)
    folder, _ = request.getfixturevalue("fetched")
    program = "from gangflow.deploy import bundle; print(bundle.save.__code__.co_filename)"
    command = [sys.executable, "-v", "-B", "-c", program]
    done = subprocess.run(command, cwd=folder / "source", capture_output=True, text=True, check=True)
    copy = folder / "source/gangflow/deploy/bundle.py"
    assert f".pyc matches {copy}" in done.stderr and done.stdout == f"{copy}\n"


def test_stale_bytecode_is_not_sent(tmp_path):
    module = tmp_path / "module.py"
    module.write_text("A = 1")
    assert bundle._bytecode(module) is None
    compileall.compile_file(module, quiet=1)
    assert bundle._bytecode(module)
    module.write_text("A = 22")
    assert bundle._bytecode(module) is None
