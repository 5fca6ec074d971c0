"""Counts how often gangflow names the right rank for each kind of fault, and how often it accuses a healthy gang.

Each kind has one local gang, with real PyTorch and Gloo. A trial gives a random rank the fault, and takes the first
alert or verdict that follows. A healthy run is an attempt of its own, with new processes and a new watcher.
"""

import argparse
import concurrent.futures
import contextlib
import os
import random
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1] / "tests"))

from support.project import Project

FLOW = Path(__file__).with_name("flows") / "planted.py"
KINDS = {
    "hang": "a hang beside a rank that prints",
    "skip": "a skipped collective",
    "stop": "SIGSTOP",
    "slow": "a rank slower by 30%",
    "healthy": "healthy runs",
}
NOBODY = -1
END = -2
WARM_STEPS = 15
HEALTHY_STEPS = 80  # long enough to name a straggler


def within(seconds, condition):
    """The condition's first true value, or None."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if value := condition():
            return value
        time.sleep(0.25)
    return None


class Gang:
    def __init__(self, project, kind, options):
        self.project, self.kind, self.patience = project, kind, 60 + 3 * options.after
        self.plan(0, NOBODY)
        project.write("flow.py", FLOW.read_text())
        env = {"GANGFLOW_HANG_AFTER": str(options.after), "GANGFLOW_DISRUPTIONS": "1000"}
        env["TORCH_FR_BUFFER_SIZE"] = "100"  # or the rounds would be spread out, to keep their cost low
        retry = f"retry:times={options.trials},minutes_between_retries=0"
        self.run = project.start("run", "--fault", kind, "--ranks", options.ranks, "--with", retry, env=env)
        assert within(600, self.progress), self.run.text
        self.records = project.records("Planted")

    def plan(self, trial, rank):
        self.project.write("plan.new", f"{trial} {rank}").rename(self.project.folder / "plan")

    def progress(self):
        """The attempt and its step."""
        with contextlib.suppress(FileNotFoundError):
            return tuple(map(int, (self.project.folder / "progress").read_text().split()))

    def train(self, attempt, steps):
        assert within(600, lambda: (self.progress() or ()) >= (attempt, steps)), self.run.text

    def alerts(self):
        return [alert for _, alert in self.records.present_alerts()]

    def plant(self, trial, rank):
        """Whether the right rank is named, and what was said."""
        attempt = trial if self.kind == "skip" else 0
        self.train(attempt, WARM_STEPS + (0 if self.kind == "skip" else within(60, self.progress)[1]))
        pid = int((self.project.folder / f"pid-{rank}").read_text())
        self.plan(trial, rank)
        if self.kind == "skip":
            within(60, (self.project.folder / f"skipped-{trial}").exists)
            self.plan(trial, NOBODY)
            verdict = within(self.patience, self.records.verdict("train", attempt).read)
            cause = verdict["cause"] if verdict else {}
            return (cause.get("kind"), cause.get("rank")) == ("deadlock", rank), cause.get("message")
        if self.kind == "stop":
            os.kill(pid, signal.SIGSTOP)
        alerts = within(self.patience, self.alerts) or []
        self.plan(trial, NOBODY)
        if self.kind == "stop":
            os.kill(pid, signal.SIGCONT)
        is_cleared = within(self.patience, lambda: not self.alerts())
        expected = [("straggler" if self.kind == "slow" else "hang", [rank])]
        return is_cleared and [(alert["kind"], alert["ranks"]) for alert in alerts] == expected, alerts

    def stay_healthy(self, trial):
        """Whether nothing is said, and what was."""
        self.train(trial, HEALTHY_STEPS)
        record = self.records.alerts["train"].read()
        is_calm = self.progress()[0] == trial and not (record and record["attempt"] == trial)
        self.plan(trial + 1, NOBODY)
        return is_calm, re.findall(r"(?:Hang|Straggler|Attempt \d+ failed): .*", self.run.text)[-2:]


def count(kind, options):
    choices = random.Random(f"{options.seed} {kind}")
    right = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Project(folder)) as project:
        gang = Gang(project, kind, options)
        for trial in range(options.trials):
            rank = choices.randrange(options.ranks)
            is_right, said = gang.stay_healthy(trial) if kind == "healthy" else gang.plant(trial, rank)
            right += bool(is_right)
            if options.verbose or not is_right:
                print(f"{kind} {trial}, rank {rank}: {'right' if is_right else 'WRONG'}: {said}", flush=True)
        gang.plan(0, END)
        gang.run.wait(None)
    print(f"{KINDS[kind]}: {right} of {options.trials} right, at a load of {os.getloadavg()[1]:.1f}", flush=True)
    return right == options.trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"{', '.join(KINDS)}; all by default, side by side")
    parser.add_argument("--trials", type=int, default=20, help="of each kind (default: 20)")
    parser.add_argument("--ranks", type=int, default=4, help="(default: 4)")
    parser.add_argument("--after", type=int, default=3, help="GANGFLOW_HANG_AFTER, in seconds (default: 3)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print what was said in right trials too")
    options = parser.parse_args()
    if unknown := [kind for kind in options.kinds if kind not in KINDS]:
        parser.error(f"there is no kind {unknown[0]}; choose from {', '.join(KINDS)}")
    with concurrent.futures.ThreadPoolExecutor(len(KINDS)) as pool:
        outcomes = list(pool.map(lambda kind: count(kind, options), options.kinds or KINDS))
    raise SystemExit(not all(outcomes))


if __name__ == "__main__":
    main()
