"""Measures gangflow beside its peers, taking turns, and compares the medians with the targets.

The cluster rows use the cluster that GANGFLOW_TEST_CLUSTER names.
"""

import argparse
import contextlib
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))
sys.path.insert(1, str(Path(__file__).parents[1] / "tests"))

import local  # noqa: F401
import long_metrics  # noqa: F401
import pods  # noqa: F401
import saves  # noqa: F401
import scale  # noqa: F401
from bench import Bench
from table import ROWS, Unavailable

from support.project import Project


def measure(row, options):
    """By side, its measurements."""
    warmups, usual = (0, 3) if row.is_long else (options.warmups, 5)
    repetitions = options.repetitions or usual
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        project = stack.enter_context(contextlib.closing(Project(folder)))
        project.env["GANGFLOW_DATASTORE_SYSROOT_LOCAL"] = folder
        sides = row.sides(Bench(project, options.metaflow_python, stack))
        rounds = [[side() for side in sides] for _ in range(warmups + repetitions)]
        return list(zip(*rounds[warmups:], strict=True))


def short(value):
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def summary(values, unit):
    spread = f" ({short(min(values))}-{short(max(values))})" if len(values) > 1 else ""
    return f"{short(statistics.median(values))}{spread} {unit}"


def compared(ratio):
    return f"1/{1 / ratio:.3g}" if ratio < 0.5 else f"{ratio:.3g}x"


def show(*cells):
    print("".join(map(str.ljust, cells, (25, 30, 38, 9, 14, 0))).rstrip(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; all by default")
    parser.add_argument("-n", "--repetitions", type=int, help="of each side (default: 5; long rows: 3)")
    parser.add_argument("--warmups", type=int, default=1, help="uncounted repetitions before those (default: 1)")
    parser.add_argument("--metaflow-python", type=os.path.abspath, default=sys.executable, help="one with Metaflow")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if (options.repetitions is not None and options.repetitions < 1) or options.warmups < 0:
        parser.error("give 1 or more repetitions, and 0 or more warmups")

    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}. Median (least-most).\n")
    show("ROW", "GANGFLOW", "PEER", "RATIO", "AT MOST")
    for name in options.rows or ROWS:
        row = ROWS[name]
        try:
            ours, *theirs = measure(row, options)
        except Unavailable as reason:
            show(name, f"skipped: {reason}")
            continue
        figure, cells = max(ours), ("", "", f"{short(row.at_most)} {row.unit}")
        if theirs:
            figure = statistics.median(ours) / statistics.median(theirs[0])
            cells = f"{summary(theirs[0], row.unit)}, {row.peer}", compared(figure), compared(row.at_most)
        show(name, summary(ours, row.unit), *cells, "met" if figure <= row.at_most else "missed")


if __name__ == "__main__":
    main()
