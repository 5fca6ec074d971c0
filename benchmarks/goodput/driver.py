"""Takes systems through their faults, and writes the results down as they come.

A fault's *window* lasts from the fault to the next one, or to the end of its run. A run ends when it has not recovered,
and before a node's fault, which needs the ranks in known places. The next run begins at step 0.
"""

import contextlib
import json
import time
import traceback

from . import log, runs
from .figures import MINUTE
from .runs import Run, wait
from .schedule import NODE_KINDS, STEPS_PER_SAVE

_START_SECONDS = 120
_UNDISTURBED_SECONDS = 20  # that are timed, for a system's overhead
_SAVE_SECONDS = 5
_TRIES = 2  # of a turn in which the benchmark itself fails


def say(text):
    print(time.strftime("%H:%M:%S"), text, flush=True)


class Driver:
    def __init__(self, testbed, results, output, is_shortened):
        self._testbed = testbed
        self._results = results
        self._output = output
        self._is_shortened = is_shortened
        self._bound = results["bound"]
        self._timed = set()  # the systems whose undisturbed steps have been timed
        self._unchecked = []  # the runs whose weights have not been compared
        self._reference = []

    def play(self, systems, faults):
        """Take one turn. An error of the benchmark's is recorded, and the fault that it met is tried once more."""
        pending = list(faults)
        errors = 0
        while pending and errors < _TRIES:
            with self._recording_errors(f"{' and '.join(each.name for each in systems)}, {pending[0].kind}"):
                errors += 1
                self._run(systems, pending)
                errors -= 1
        with self._recording_errors("the undisturbed run"):
            self._compare_weights()

    @contextlib.contextmanager
    def _recording_errors(self, what):
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._results["errors"].append(f"{what}: {error!r:.200}")
        finally:
            self._save()

    def _save(self):
        partial = self._output / "results.tmp"
        partial.write_text(json.dumps(self._results, indent=1))
        partial.replace(self._output / "results.json")

    def _run(self, systems, pending):
        """Start a run of each system, and take faults off the list for as long as those runs can go on."""
        self._testbed.prepare()
        with contextlib.ExitStack() as stack:
            stack.callback(self._testbed.clear)
            group = [Run(system, self._testbed, self._output) for system in systems]
            for run in group:
                say(f"starting {run.name}")
                stack.callback(run.stop)
                run.start()
            self._lead_in(group, pending[0])
            while self._window(group, pending):
                pass

    def _lead_in(self, group, fault):
        """Let new runs train undisturbed, up to the first fault's phase."""
        assert wait(lambda: all(run.steps for run in group), time.time() + _START_SECONDS), "the script did not start"
        if fault.kind in NODE_KINDS:
            for run in group:
                run.check_places()
        time.sleep(max(_SAVE_SECONDS, *(run.system.settling_seconds for run in group)))
        first = group[0]
        if len(group) == 1 and first.system.name not in self._timed:
            since = time.time()
            time.sleep(_UNDISTURBED_SECONDS)
            first.record["step_seconds"] = log.seconds_per_step(first.steps, since, time.time())
            self._timed.add(first.system.name)
        self._results["runs"] += [run.record for run in group]
        self._unchecked += group
        assert self._reach_phase(first, fault), "the script stopped with no fault"

    def _window(self, group, pending):
        """Do the first fault, and measure it. Return whether the runs are ready for the next, at its phase."""
        fault = pending[0]
        following = pending[1] if len(pending) > 1 and pending[1].kind not in NODE_KINDS else None
        with contextlib.ExitStack() as undo:
            began = time.time()
            if fault.kind == "silent-node":
                undo.enter_context(self._testbed.node_cut_off())
            else:
                for run in group:
                    run.strike(fault.kind, undo)
            recovered = [run for run in group if self._recovers(run, began)]
            for run in recovered:
                self._settle(run, began, is_last=not following)
            goes_on = bool(following) and recovered == group and self._reach_phase(group[0], following)
            ended = time.time()
        measured = [log.measure_fault(run.steps, began, ended, self._bound) for run in group]
        del pending[0]
        for run, figures in zip(group, measured, strict=True):
            run.record["faults"].append({**fault._asdict(), "time": began, **figures})
            outcome = "not recovered"
            if figures["is_recovered"]:
                outcome = f"next step after {figures['seconds_to_next_step']:.1f} s"
            say(f"{run.system.name}, {fault.kind}: {outcome}")
        self._save()
        return goes_on

    def _recovers(self, run, began):
        if not wait(lambda: log.caught_up(run.steps, began), began + self._bound):
            return False
        return wait(lambda: log.has_recovered(run.steps, began, self._bound), time.time() + log.STALL_SECONDS)

    def _settle(self, run, began, is_last):
        """Wait until all that the fault can cost has been paid, or for the rest of its minute."""
        until = log.restarted(run.steps, began)[0].time + run.system.settling_seconds
        if run.system.spares or not self._is_shortened:
            wait_for_phase = 0 if is_last else _SAVE_SECONDS / 2  # on average
            until = max(until, began + MINUTE - wait_for_phase)
        time.sleep(max(until - time.time(), 0))

    def _reach_phase(self, run, fault):
        """Return as soon as the run is at the fault's phase, or False if it no longer trains."""
        step = run.steps[-1].step + 1
        step += (fault.phase - step) % STEPS_PER_SAVE
        return wait(lambda: run.steps[-1].step >= step, time.time() + _SAVE_SECONDS + log.STALL_SECONDS, pause=0.02)

    def _compare_weights(self):
        needed = max((step.step for run in self._unchecked for step in run.steps), default=0)
        if needed > len(self._reference):
            self._reference = runs.reference(needed)
        for run in self._unchecked:
            run.record["has_same_weights"] = log.has_same_weights(run.steps, self._reference)
        self._unchecked.clear()
