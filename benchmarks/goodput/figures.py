"""Works out each system's figures, and the targets' outcomes, from the results of the runs."""

import statistics
from typing import NamedTuple

MINUTE = 60.0
OURS = ("gangflow-spare", "gangflow")


class Figures(NamedTuple):
    """One system's. A figure that was not measured is None."""

    lost: dict[str, list[float]]  # seconds, by kind of fault
    recovered: dict[str, list[bool]]  # in the same order
    next_step: dict[str, list[float]]  # seconds after each fault that it recovered from
    step_seconds: float | None  # with no fault
    goodput: float | None
    has_same_weights: bool | None

    @property
    def outcomes(self):
        return [outcome for outcomes in self.recovered.values() for outcome in outcomes]

    def mean_lost(self, kinds):
        return statistics.mean(statistics.mean(self.lost[kind]) for kind in kinds)


class Target(NamedTuple):
    name: str
    system: str
    found: str
    is_met: bool | None  # None if it was not measured


def step_seconds(runs):
    """Return the mean time of a step with no fault, from the runs in which that was timed."""
    timed = [run["step_seconds"] for run in runs if run["step_seconds"]]
    return statistics.mean(timed) if timed else None


def by_system(results):
    """Return each system's figures. A step is worth the same to all: the time that the fastest takes for one."""
    runs = {}
    for run in results["runs"]:
        runs.setdefault(run["system"], []).append(run)
    worth = min(filter(None, map(step_seconds, runs.values())), default=results["sleep"])
    return {system: _figures(own, worth, results["bound"]) for system, own in runs.items()}


def _figures(runs, worth, bound):
    own_step = step_seconds(runs)
    lost = {}
    recovered = {}
    next_step = {}
    trained = []  # the seconds of each fault's minute
    for fault in (fault for run in runs for fault in run["faults"]):
        kind = fault["kind"]
        seconds = bound
        window = bound
        if fault["is_recovered"]:
            window = fault["seconds"]
            # Steps that happen to be quick later in the window do not make up for the fault.
            seconds = max(window - fault["steps"] * worth, fault["seconds_to_catch_up"] - worth)
            next_step.setdefault(kind, []).append(fault["seconds_to_next_step"])
        lost.setdefault(kind, []).append(seconds)
        recovered.setdefault(kind, []).append(fault["is_recovered"])
        overhead_of_rest = max(MINUTE - window, 0) * (1 - worth / (own_step or worth))
        trained.append(max(MINUTE - seconds - overhead_of_rest, 0))
    goodput = statistics.mean(trained) / MINUTE if trained else None
    checks = [run["has_same_weights"] for run in runs if run["has_same_weights"] is not None]
    return Figures(lost, recovered, next_step, own_step, goodput, all(checks) if checks else None)


def targets(figures, kinds):
    """Return the outcomes for gangflow's systems. One that needs a fault that was not measured has none."""
    peers = {name: each for name, each in figures.items() if name not in OURS}
    found = []
    for name in OURS:
        if name in figures:
            ours = figures[name]
            found.append(_recovery(name, ours, kinds))
            found += _against_peers(name, ours, peers, kinds)
            if name == "gangflow-spare" and ours.goodput is not None:
                is_met = ours.goodput >= 0.9 if _is_complete(ours, kinds) else None
                found.append(Target("90% goodput with one spare", name, f"{ours.goodput:.1%}", is_met))
            found.append(_overhead(name, ours, peers))
    return found


def _is_complete(figures, kinds):
    return set(kinds) <= set(figures.lost)


def _recovery(name, ours, kinds):
    is_met = all(ours.outcomes)
    if is_met and not _is_complete(ours, kinds):
        is_met = None
    return Target("Every fault recovered", name, f"{sum(ours.outcomes)} of {len(ours.outcomes)}", is_met)


def _against_peers(name, ours, peers, kinds):
    """Compare with the peer that loses least, over all faults and then over only those that it recovered from."""
    target = "A third of the best peer's lost time"
    complete = {peer: each for peer, each in peers.items() if _is_complete(each, kinds)}
    if not complete or not _is_complete(ours, kinds):
        return [Target(target, name, "", None)]
    best = min(complete, key=lambda peer: complete[peer].mean_lost(kinds))
    survived = [kind for kind in kinds if all(complete[best].recovered[kind])]
    found = []
    for title, chosen in ((target, kinds), ("  over only the faults that it recovered from", survived)):
        if chosen:
            ratio = ours.mean_lost(chosen) / complete[best].mean_lost(chosen)
            found.append(Target(title, name, f"{ratio:.2f} of {best}'s", ratio <= 1 / 3))
    return found


def _overhead(name, ours, peers):
    target = "Under 1% overhead with no fault"
    fastest = min(filter(None, (each.step_seconds for each in peers.values())), default=None)
    if not fastest or not ours.step_seconds:
        return Target(target, name, "", None)
    overhead = ours.step_seconds / fastest - 1
    return Target(target, name, f"{overhead:+.2%} on the fastest peer", overhead < 0.01)
