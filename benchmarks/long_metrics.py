"""How long a run of a million steps takes to open, beside one of a thousand."""

import contextlib
import threading
import time
import urllib.request

from bench import Ran
from client.stored_runs import add_run
from table import row

from gangflow.cli.web.pages import Pages
from gangflow.cli.web.server import Server
from gangflow.store.folder import FolderStore
from support.metrics import add_training, falling
from support.project import TOOL

RANKS = 4
NAMES = ("loss", "lr", "grad_norm")


def stored(bench):
    """Two runs, in which each rank has logged each name at every step."""
    store = FolderStore(f"{bench.project.env['GANGFLOW_DATASTORE_SYSROOT_LOCAL']}/.gangflow")
    runs = []
    for number, steps in enumerate((1_000_000, 1000), 1):
        runs.append(add_run(store, number, state=None))
        add_training(runs[-1], range(steps), ranks=RANKS, names=NAMES, at_once=999, value=falling)
    return runs


@row(2, "1,000 steps")
def million_steps_page(bench):
    """The browser's page of metrics, from the request to its last byte."""
    long, short = stored(bench)
    server = bench.stack.enter_context(Server(Pages(long.store), 0))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    bench.stack.callback(server.shutdown)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def seconds(records):
        began = time.perf_counter()
        with contextlib.closing(opener.open(f"{server.url}/runs/{records}/metrics")) as reply:
            assert reply.read().count(b"<figure") == len(NAMES)
        return time.perf_counter() - began

    return lambda: seconds(long), lambda: seconds(short)


@row(2, "1,000 steps")
def million_steps_command(bench):
    """`gangflow metrics`, from its start until it has exited."""
    long, short = stored(bench)

    def seconds(records, last):
        ran = Ran([TOOL, "metrics", str(records)], bench.project)
        assert ran.text.count(f" {last} ") == len(NAMES), ran.text
        return ran.seconds

    return lambda: seconds(long, "999,999"), lambda: seconds(short, "999")
