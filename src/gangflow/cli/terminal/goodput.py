"""Words a step's goodput, and what its faults have cost."""

from gangflow.cli.terminal import text
from gangflow.core.task_ids import step_name
from gangflow.runner.goodput import Fault, Goodput

_FAULTS = 10  # the last of each step


def lines(step: str, goodput: Goodput, listing: str) -> list[str]:
    """Return a line on the step's share, and a table of its faults. `listing` is the command that has them all."""
    faults = goodput.faults[-_FAULTS:]
    heading = f"Goodput of {step}: {share(goodput)} of {text.duration(goodput.whole)}."
    if goodput.seconds["unknown"]:
        heading += " No checkpoint was seen before a fault, so what was redone is unknown."
    rows = [["Fault", "Noticing", "Replacing", "Starting", "Redoing"]]
    rows += [[name(fault), *costs(fault)] for fault in faults]
    more = len(goodput.faults) - len(faults)
    rest = [f"And {more:,} more, which {listing} lists."] if more else []
    return [heading, *(f"  {line}" for line in (*text.aligned(rows), *rest))]


def share(goodput: Goodput) -> str:
    """Return the share that trained, as a range if part of the time is unknown."""
    return " to ".join(dict.fromkeys(f"{each:.0%}" for each in (goodput.share, goodput.share_at_most)))


def name(fault: Fault) -> str:
    task = "" if fault.task == step_name(fault.task) else f"{fault.task}, "
    return f"{task}attempt {fault.attempt + 1}, {fault.kind.replace('_', ' ')}"


def costs(fault: Fault) -> list[str]:
    parts = (fault.noticing, fault.replacing, fault.starting, fault.redoing)
    return ["-" if seconds is None else text.duration(seconds) for seconds in parts]
