"""Measures goodput under a seeded schedule of faults, for gangflow and its peers, on the test cluster."""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[2] / "tests"))

from support import cluster as clusters
from support.project import TOOL
from tests.manifests.operator import rig

from . import report
from .driver import Driver, say
from .figures import MINUTE, OURS
from .schedule import KINDS, schedule, turns
from .systems import SYSTEMS
from .testbed import Testbed


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.goodput", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS), help="default: all")
    parser.add_argument("--faults", nargs="+", choices=KINDS, default=list(KINDS), help="default: all")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults' order and phases (default: 0)")
    parser.add_argument("--bound", type=float, default=MINUTE, help="the seconds allowed for a recovery (default: 60)")
    parser.add_argument(
        "--real-minute", action="store_true", help="run each system alone, with a minute for each fault"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build", time.strftime("goodput-%Y%m%d-%H%M%S")),
        help="the folder for results.json and the logs; results that it has already are added to",
    )
    parser.add_argument("--report", action="store_true", help="only print the results that --output has")
    options = parser.parse_args()
    options.output = options.output.resolve()
    if options.report:
        if not (options.output / "results.json").exists():
            parser.error(f"{options.output} has no results.json; give --output the folder of an earlier run")
    elif not clusters.IS_OURS:
        parser.error("it cuts a node's network, so it needs GANGFLOW_TEST_CLUSTER=testcluster")
    elif not importlib.util.find_spec("torch"):
        parser.error("it needs PyTorch; use `make benchmark-goodput`")
    elif not 0 < options.bound <= MINUTE:
        parser.error("--bound must be above 0 and at most 60, when the next fault is due")
    return options


def results_in(options):
    """Return the folder's results, or new ones."""
    path = options.output / "results.json"
    if path.exists():
        return json.loads(path.read_text())
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    about = f"{machine}, load {os.getloadavg()[0]:.1f} at the start. Seed {options.seed}."
    return {"about": about, "bound": options.bound, "sleep": 0.1, "runs": [], "errors": []}


def measure(options, results):
    faults = [fault for fault in schedule(options.seed) if fault.kind in options.faults]
    ours = [system for name, system in SYSTEMS.items() if name in options.systems and name in OURS]
    peers = [system for name, system in SYSTEMS.items() if name in options.systems and name not in OURS]
    has_jobset = "jobset" in options.systems
    with contextlib.ExitStack() as stack:
        say(f"waiting for the cluster; the results go to {options.output}")
        stack.enter_context(clusters.turn(alone=has_jobset or "silent-node" in options.faults))
        variables = stack.enter_context(clusters.entered())
        space = stack.enter_context(rig.new_space(stack.enter_context(tempfile.TemporaryDirectory()), variables))
        space.use_s3()
        if has_jobset:
            stack.enter_context(rig.crds(space, "--kinds=JobSet"))
            operator = ["operator", "run", "--kinds=JobSet", "--namespace", space.name]
            space.project.command(TOOL, *operator).wait_for("Leading")
        testbed = Testbed(space)
        stack.callback(testbed.prepare)  # so that whoever has the cluster next finds both nodes at work
        driver = Driver(testbed, results, options.output, is_shortened=not options.real_minute)
        for systems, their_faults in turns(ours, peers, faults, is_shortened=not options.real_minute):
            driver.play(systems, their_faults)


def main():
    options = parse()
    results = results_in(options)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if not options.report:
            options.output.mkdir(parents=True, exist_ok=True)
            measure(options, results)
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"\n{report.render(results)}")
    return 1 if results["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
