"""Lays the figures out as Markdown tables."""

import statistics

from . import figures
from .schedule import KINDS

_OUTCOMES = {True: "pass", False: "miss", None: "not measured"}
_ANSWERS = {True: "yes", False: "NO", None: "-"}


def render(results):
    systems = figures.by_system(results)
    rows = [["", *systems]]

    def add(title, cell):
        rows.append([title, *map(cell, systems.values())])

    for kind, title in KINDS.items():
        add(title, lambda each, kind=kind: _fault(each, kind))
    add("Mean lost time, s", lambda each: f"{each.mean_lost(each.lost):.1f}" if each.lost else "-")
    add("Faults recovered", lambda each: f"{sum(each.outcomes)} of {len(each.outcomes)}")
    add("Goodput at one fault a minute", lambda each: "-" if each.goodput is None else f"{each.goodput:.1%}")
    add("Weights equal an undisturbed run's", lambda each: _ANSWERS[each.has_same_weights])
    add("A step with no fault, ms", lambda each: f"{each.step_seconds * 1000:.2f}" if each.step_seconds else "-")
    targets = [[*target[:3], _OUTCOMES[target.is_met]] for target in figures.targets(systems, KINDS)]
    parts = [
        results["about"],
        "A fault's cell has the seconds lost, and in brackets the seconds until the next step.\n"
        f"* Not recovered within {results['bound']:g} s, and counted as that. gangflow's operator served the JobSet.",
        _table(rows),
        _table([["Target", "System", "Found", "Outcome"], *targets]),
        *(f"Error: {error}" for error in results["errors"]),
    ]
    return "\n\n".join(parts)


def _fault(system, kind):
    if kind not in system.lost:
        return "-"
    cell = f"{statistics.mean(system.lost[kind]):.1f}"
    if not all(system.recovered[kind]):
        return f"{cell}*"
    return f"{cell} ({statistics.mean(system.next_step[kind]):.1f})"


def _table(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (rows[0], rule, *rows[1:]))
