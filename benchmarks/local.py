"""Runs on this machine."""

import sys
from pathlib import Path

from bench import Ran, needs
from pods import since_fault
from table import row

from support.project import TOOL

MIB = 256
SCRIPTS = Path(__file__).with_name("scripts")


@row(1 / 7, "Metaflow")
def linear(bench):
    return bench.both("linear")


@row(1 / 20, "Metaflow")
def foreach(bench):
    return bench.both("foreach")


@row(0.5)
def local_restart_torch(bench):
    """From a rank's failure until all 4 are in the step again."""
    needs("torch")

    def seconds():
        ran = bench.gangflow("restarting", "--fault", top="import torch\n")
        return since_fault(ran, "ATTEMPT 1")

    return [seconds]


@row(1 / 4, "torchrun")
def local_restart_script(bench):
    """From the kill of one of a DDP script's 2 ranks, after 20 s of training, until both have made the next step."""
    needs("torch")
    script = bench.project.write("restarting.py", (SCRIPTS / "restarting.py").read_text())
    options = "--nproc-per-node", "2", "--max-restarts", "1", script.name, "20"

    def seconds(*launcher, env=()):
        ran = Ran([*launcher, *options], bench.project, env)
        assert len(ran.figures("STEP")) == 2, ran.text
        return max(ran.figures("STEP")) - ran.figures("FAULT")[0]

    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # or the new ranks may read the old ones' addresses
    return lambda: seconds(TOOL, "run"), lambda: seconds(*torchrun, env=own_store)


def wide(bench, width, **how):
    return bench.gangflow("foreach", "--width", width, "--max-num-splits", width, **how)


@row(11, "1,000-way", is_long=True)
def wide_foreach(bench):
    return lambda: wide(bench, 10_000).seconds, lambda: wide(bench, 1000).seconds


@row(150, unit="MiB", is_long=True)
def wide_foreach_memory(bench):
    return [lambda: wide(bench, 10_000, watch=True).peak]


@row(2.5, "import torch")
def torch_at_the_top(bench):
    needs("torch")
    alone = [sys.executable, "-c", "import torch"]
    ours = "foreach", "--width", 17
    return lambda: bench.gangflow(*ours, top="import torch\n").seconds, lambda: Ran(alone, bench.project).seconds


@row(1 / 4, "Metaflow")
def artifact(bench):
    needs("numpy")
    return bench.both("artifact", "--mib", MIB)


@row(1.3 * MIB, unit="MiB")
def artifact_memory(bench):
    needs("numpy")
    return [lambda: max(bench.gangflow("artifact", "--mib", MIB).figures("PEAK"))]


@row(1)
def second_pypi_run(bench):
    """What it adds."""
    spec = 'pypi:packages={"numpy":""}'
    return [lambda: bench.gangflow("linear", "--with", spec).seconds - bench.gangflow("linear").seconds]


def watched(bench, hang_after):
    needs("torch")
    script = bench.project.write("watched.py", (SCRIPTS / "watched.py").read_text())
    return Ran([TOOL, "run", "--nproc-per-node", "2", script.name], bench.project, {"GANGFLOW_HANG_AFTER": hang_after})


@row(1.01, "unwatched", unit="ms", is_long=True)
def watched_step(bench):
    """The mean step of 2 ranks, with the search for hangs and stragglers and without it."""
    return lambda: watched(bench, "60").figures("STEP")[0], lambda: watched(bench, "0").figures("STEP")[0]


@row(1, unit="%", is_long=True)
def probe_cpu(bench):
    """The share of a core that the thread in a rank takes, which is also the most that it can hold the GIL."""
    return [lambda: watched(bench, "60").figures("PROBE")[0]]
