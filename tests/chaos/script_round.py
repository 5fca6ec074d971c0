"""A round of a script. It treats gangflow as a black box, and knows only what the ranks report."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

from chaos import saves, stores
from chaos.reports import Reports
from chaos.rounds import PATIENCE, Round, id_in_container, parents_with

from support.project import MARK, eventually

FOLDERS = {"-": (), "out": ("--output", "out"), "ckpt": ("--checkpoint-dir", "ckpt")}
SHAPES = [(1, 1), (2, 1), (2, 1), (3, 1), (1, 2)]  # nodes, and ranks on each
GATEWAY = "10.244.0.1"  # this machine, as the test cluster's pods see it
AMPLE_SECONDS = 2.5  # for the store to take a folder that is at rest, on a machine with a core to spare
_AGENT_DEPTH = 2  # below the launcher, whose root fork server forks it


class ScriptRound(Round):
    shapes = SHAPES

    def __init__(self, seed, project, namespace):
        super().__init__(project, namespace)
        self._seed, self._random = seed, random.Random(seed)
        self._nodes, self._nproc = self._random.choice(self.shapes)
        self._plan = saves.plan_of(seed, self._nodes * self._nproc)
        self._folder = self._random.choice(list(FOLDERS))
        self._store = self._random.choice(["relay", "S3", "slow S3"] if namespace else ["folder"] * 3 + ["slow S3"])
        self._struck = 0  # starts that a kill has ended
        where = " ".join(FOLDERS[self._folder]) or "GANGFLOW_CHECKPOINT_DIR"
        self.about = f"{self._nodes}x{self._nproc} ranks, {' + '.join(self._plan.patterns)}, {where}, {self._store}"

    @property
    def resumes(self):
        return self.kills.count("launcher")

    def play(self):
        for name in ("train.py", "saves.py"):
            self._project.write(name, Path(__file__).with_name(name).read_bytes())
        host = GATEWAY if self._namespace else "127.0.0.1"
        with contextlib.ExitStack() as stack:
            self._proxy = stack.enter_context(stores.used(self._store, self._project, self._namespace, host))
            self._reports = stack.enter_context(contextlib.closing(Reports(self._plan, host)))
            self._launch()
            self._disturb()
            self._go_on(lambda: False)
            self._check_outcome()
            self._check_nothing_is_left()

    def _size_options(self):
        return ["--nodes", self._nodes]

    def _launch(self):
        options = [*self._size_options(), "--nproc-per-node", self._nproc, "--retries", 10, *FOLDERS[self._folder]]
        if self._namespace:
            options += ["--with", "kubernetes"]
        if self.launchers:
            options += ["--resume", "train"]
        arguments = self._seed, self._nodes * self._nproc, self._folder, *self._reports.address
        self.launchers.append(self._project.launch(*options, "train.py", *arguments))

    def _go_on(self, condition):
        """True once the condition holds, False if the run succeeds first."""
        deadline = time.monotonic() + PATIENCE
        while True:
            has_ended = self.launchers[-1].code is not None
            assert not self._reports.faults, self._reports.faults[0]
            if has_ended:
                self.launchers[-1].wait()
                return False
            if condition():
                return True
            assert time.monotonic() < deadline, "the run hangs"
            time.sleep(0.02)

    def _running(self):
        """The gang's present start, if no kill has ended it."""
        starts = self._reports.starts
        return starts[-1] if len(starts) > self._struck else None

    def _disturb(self):
        count = self._random.randint(1, 3)
        moments = sorted(self._random.sample(range(1, len(self._plan.phases) - 1), count))
        rested = self._random.choice([None, self._random.randrange(count)])
        for number, moment in enumerate(moments):
            if number == rested:
                self._rest(moment)
            self._strike(moment)

    def _rest(self, moment):
        """Keep the ranks at a barrier, until the store has had ample time for what they have saved."""
        self._go_on(self._running)  # or a gang that is dying might be the one that is held
        self._reports.hold(moment)

        def is_held():
            return self._reports.held_at is not None and "Run train/" in self.launchers[-1].text

        if self._go_on(is_held):
            began = time.monotonic()

            def has_rested():
                since = max(began, self._proxy.last_upload) if self._proxy else began
                load = max(os.getloadavg()[0] / len(os.sched_getaffinity(0)), 1)
                return time.monotonic() - since > AMPLE_SECONDS * load

            self._go_on(has_rested)
            self._reports.floor = self._reports.held_at
            self._note(f"rested for {time.monotonic() - began:.1f} s before phase {self._reports.floor}")
        self._reports.release()

    def _strike(self, moment, kind=None, rank=None):
        node = "pod" if self._namespace else "agent"
        kind = kind or self._random.choice(["rank", "rank", "launcher", node, node])
        rank = self._random.randrange(self._nodes * self._nproc) if rank is None else rank
        is_in_mid_save, delay = self._random.random() < 0.6, self._random.random()
        if not self._go_on(lambda: self._running() and self._running().phase >= moment):
            return
        start = self._running()
        if is_in_mid_save:
            seen, phase = len(start.writes), start.phase
            self._go_on(lambda: start.writes[seen:] or start.phase > phase + 2 or start.results)
        else:
            time.sleep(delay * 0.2)
        if self._kill(kind, start.ranks[rank % start.size]):
            self.kills.append(kind)
            self._note(f"killed {kind} (rank {rank}) in phase {start.phase}")
            if kind != "launcher" or not self._namespace:
                self._struck = len(self._reports.starts)
            if kind == "launcher":
                self.launchers[-1].process.wait()
                time.sleep(delay * 2 if self._namespace else 0)  # for the pods to get on alone
                self._launch()

    def _kill(self, kind, report):
        """Whether there was a victim."""
        victims = self._victims(kind, report) if self.launchers[-1].code is None else []
        has_landed = False
        for pid in victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                has_landed = True
        return has_landed

    def _victims(self, kind, report):
        """Only processes that have this round's mark in their environment."""
        launcher = self.launchers[-1].process.pid
        if kind == "launcher":
            return [launcher]
        if self._namespace:
            pod = {id_in_container(pid): pid for pid in self._pod_processes() if _pid_space(pid) == report["pid_space"]}
            wanted = sorted(filter(None, pod)) if kind == "pod" else [report["pid"]]  # the first takes all with it
            return [pod[inside] for inside in wanted if inside in pod]
        parents = parents_with(f"{MARK}={self._project.folder}")
        line = [report["pid"]]
        while line[0] in parents and line[0] != launcher:
            line.insert(0, parents[line[0]])
        if line[0] != launcher:
            return []
        return [line[_AGENT_DEPTH] if kind == "agent" else line[-1]]

    def _check_outcome(self):
        final = saves.final_state(self._plan)
        if self._folder == "out":
            here = saves.describe(self._project.folder / "out")
            wrong = {path: here.get(path) for path in here.keys() | final.keys() if here.get(path) != final.get(path)}
            assert not wrong, f"the laptop's copy differs from the final state in {wrong}"
        self._check_results()
        # A run that resumes the finished one must get all of it.
        self._reports.floor = len(self._plan.phases)
        starts = len(self._reports.starts)
        self._launch()
        self._go_on(lambda: False)
        assert len(self._reports.starts) == starts + 1, "the resumed run did not start once"
        self._check_results()

    def _check_results(self):
        last = self._reports.starts[-1]
        results = last.results
        wanted = dict.fromkeys(range(last.size), saves.weights_at(saves.STEPS))
        eventually(lambda: results == wanted, 10, lambda: f"the results {results} equal an undisturbed run's")


def _pid_space(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return None
