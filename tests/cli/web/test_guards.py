import io
import os
import signal
import socket
import zipfile

import pytest
from client.stored_runs import CountingStore, add_run

from gangflow.cli.web.server import owner_of
from gangflow.deploy import bundle
from gangflow.gang.backends.kubernetes import source
from gangflow.store.blobs import Blobs
from gangflow.store.folder import FolderStore
from support.flows import single

from .site import add_foreach


@pytest.mark.parametrize("host", ["example.test", "localhost.example.test:80", "127.0.0.1.example.test", ""])
def test_another_host_name_is_refused(serve, host):
    store = CountingStore()
    site = serve(store)
    assert "only as localhost" in site.get("/", 403, Host=host).text and store.calls == 0
    site.get("/", Host="localhost:9000")  # through a tunnel


def test_another_user_needs_the_token(ui):
    if os.geteuid():
        pytest.skip("only root can open a socket as another user")
    site = ui()
    path = site.command.wait_for(r"/\?token=\S+")[0]
    os.seteuid(65534)
    try:
        for refused in ("/", "/?token=mistyped"):
            assert "only for the user who started" in site.get(refused, 403).text
        cookie = site.get(path).headers["Set-Cookie"].partition(";")[0]
        assert "no runs yet" in site.get("/", Cookie=f"other=1; {cookie}").text
        site.get("/", 403, Cookie=cookie[:-1])
    finally:
        os.seteuid(0)
    assert "Set-Cookie" not in site.get("/").headers


def test_a_connection_that_is_closed_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), server.getsockname()
            assert owner_of(*ends) == os.geteuid()
        assert owner_of(*ends) is None


def test_the_command_listens_on_loopback_and_ends_on_ctrl_c(project, ui):
    site = ui()
    port = int(site.url.rpartition(":")[2])
    assert "no runs yet" in site.get("/").text and not (project.folder / ".gangflow").exists()
    with socket.socket() as other:
        other.bind(("127.0.0.2", port))  # which a server on every address would hold
    assert "Choose another with --port" in project.tool("ui", "--port", port, code=1).stderr
    site.command.signal(signal.SIGINT)
    assert not site.command.wait().stderr


def test_nothing_is_written_or_unpickled(project, ui):
    top = """
        class Trap:
            def __reduce__(self):
                return os.mkdir, ("unpickled",)
    """
    project.flow(single("self.trap = Trap()", "card(type='blank')", top=top))
    path, root = f"/runs/F/{project.run('run').run_id}", project.folder / ".gangflow"
    before = {file: file.stat().st_mtime_ns for file in root.rglob("*")}
    site = ui()
    for page in ("/", path, *(f"{path}/{rest}" for rest in ("logs", "steps/start", "tasks/start/cards/0"))):
        assert "default-src 'none'" in site.get(page).headers["Content-Security-Policy"]
    assert "trap __main__.Trap" in site.get(f"{path}/tasks/start").text
    for method in ("POST", "PUT", "DELETE"):
        site.get(path, 501, method)
    assert not (project.folder / "unpickled").exists()
    assert {file: file.stat().st_mtime_ns for file in root.rglob("*")} == before


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/static/../pages.py", 404, "no such page"),
        ("/runs/..%2F..%2Fflows/1", 404, "no run ../../flows/1"),
        ("/?flow=G", 404, "no flow, script or manifest 'G'"),
        ("/?state=odd", 400, "one of running, waiting, succeeded"),
        ("/?skip=-1", 400, "whole number"),
        ("RUN/steps/other", 404, "no step 'other'"),
        ("RUN/tasks/..", 404, "no task '..'"),
        ("RUN/tasks/work-7?attempt=3", 404, "Its last is 2"),
        ("RUN/tasks/start?rank=1", 404, "no rank 1"),
        ("RUN/tasks/start/cards/0", 404, "no card 0"),
        ("RUN/logs?before=x", 400, "no place in a log"),
    ],
)
def test_a_wrong_address_is_explained(serve, path, status, said):
    records = add_foreach(store := CountingStore(), 8)
    assert said in serve(store).get(path.replace("RUN", f"/runs/{records}"), status).text


def test_a_corrupt_run_does_not_hide_the_others(serve, tmp_path):
    store = FolderStore(str(tmp_path))
    whole, broken = add_run(store, 1), add_run(store, 2)
    store.put(f"{broken.folder}/end.json", b"{")
    site = serve(store)
    assert site.get("/").runs == [str(whole)] and "end.json in the store is corrupt" in site.get("/").text
    assert "is corrupt" in site.get(f"/runs/{broken}", 502).text


def test_no_pod_is_sent_the_pages(tmp_path):
    records = add_run(store := FolderStore(str(tmp_path)), 1)
    key = bundle.save(records, bundle.Bundle(records.run(), None, {}), is_private=True)
    packed = b"".join(Blobs(store).read(bundle.record(store, key)["source"]))
    in_config_maps = [name for part in source._parts() for name in part]
    for names in (zipfile.ZipFile(io.BytesIO(packed)).namelist(), in_config_maps):
        assert "gangflow/store/runs.py" in names and not [name for name in names if "/web/" in name]
