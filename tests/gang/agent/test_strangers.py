"""Nobody without the gang's token gets into it."""

import asyncio
import contextlib
import os
import pickle
import re
import socket
import stat
from pathlib import Path

from gangflow.core import wire
from gangflow.gang import connection
from support import flows


def listening(pid):
    """The addresses of the process's listening TCP sockets."""
    mine = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [row.split() for kind in ("tcp", "tcp6") for row in Path(f"/proc/{pid}/net/{kind}").read_text().splitlines()]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine]
    return [(socket.inet_ntoa(bytes.fromhex(host)[::-1]), int(port, 16)) for host, port in found]


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_local_agent_listens_on_loopback_and_ignores_strangers(project):
    body = "print('up', os.environ['KUBEFLOW_TRAINER_SERVER_URL'])\nwhile not os.path.exists('go'): time.sleep(0.05)"
    project.flow(flows.gang(body, size=2))
    run = project.start("run")
    run.wait_for(r"\] up", count=2)
    leader, member = project.records().open_attempts()["train"]["members"]
    for_progress = {(host, int(port)) for host, port in re.findall(r"up http://(127\.[\d.]+):(\d+)", run.text)}
    ((host, port),) = set(listening(member["pid"])) - for_progress
    assert (host, set(listening(leader["pid"])) - for_progress) == ("127.0.0.1", set())
    assert stat.S_IMODE(os.stat(leader["folder"]).st_mode) == 0o700

    assert asyncio.run(connection.dial(host, port, "a wrong token", "a member")) is None
    for message in (wire.encode({"op": "dismiss"}), pickle.dumps(Marker(str(project.folder / "unpickled")))):
        with socket.create_connection((host, port)) as stranger, contextlib.suppress(ConnectionResetError):
            stranger.sendall(message * 4)
            assert len(stranger.makefile("rb").read()) <= 48  # the handshake, and no hello

    project.write("go", "")
    assert "Restarting" not in run.wait().stderr
    assert not (project.folder / "unpickled").exists()


def test_both_sides_must_know_the_token_and_take_opposite_parts():
    async def handshake(tokens, parts):
        ends = [await connection.Connection.over(sock, "peer") for sock in socket.socketpair()]
        try:
            return await asyncio.gather(*map(connection.Connection.authenticate, ends, tokens, parts))
        finally:
            for end in ends:
                end.close()

    assert asyncio.run(handshake(["a", "a"], [True, False])) == [True, True]
    assert asyncio.run(handshake(["a", "b"], [True, False])) == [False, False]
    assert asyncio.run(handshake(["a", "a"], [False, False])) == [False, False]  # two agents, joined by a stranger
