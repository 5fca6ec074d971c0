"""Words a run's end. For a failure it says which rank, where, why, and what to do next."""

import textwrap
from collections.abc import Mapping, Sequence

from gangflow.cli.terminal.text import clock, plain
from gangflow.core.causes import COLLECTIVE_FAILURES, Cause
from gangflow.core.records import Alert, End, Run
from gangflow.core.task_ids import name_ranks
from gangflow.store.base import Store
from gangflow.store.commands import command
from gangflow.store.runs import RunRecords

# Kinds whose message says more without the exception's type.
_SELF_EXPLAINING = ("exit_code", "timeout", "store", "data_loader", *COLLECTIVE_FAILURES)
_FATES = {"stopped": "stopped by gangflow", "peer_lost": "lost the connection to a peer"}


def ending(store: Store, run: Run, end: End, seconds: float | None = None) -> str:
    """Return the text that ends a run. It reads nothing from the store, which may be what has failed."""
    name = f"{run['flow']}/{run['id']}"
    is_flow = run["kind"] == "flow"
    resume = None if run["kind"] == "manifest" else command(store, "resume", name)
    if end["state"] == "succeeded":
        took = f" in {seconds:.1f} s" if seconds is not None else ""
        return f"Run {name} succeeded{took}."
    if "call" in run:
        resume = f"gangflow.call(..., resume={name!r})"
    report = end["report"]
    if not report:
        how = "was stopped" if end["state"] == "stopped" else "failed in its launcher, not in a task"
        advice = f" Go on with: {resume}" if resume else ""
        return f"Run {name} {how}.{advice}"
    if report["cause"]["kind"] == "combination":  # the table above it says which, and why
        return f"Run {name} has ended, and {report['cause']['message']}. Go on with: {resume}"
    attempts = f", after {report['attempts']} attempts" if report["attempts"] > 1 else ""
    task = f" (task {report['task']})" if report["task"] != report["step"] else ""
    where = f" in step '{report['step']}'{task}" if is_flow else ""
    commands = [*([f"Resume: {resume}"] if resume else []), f"Output: {command(store, 'logs', name)}"]
    next_steps = "\n  ".join([f"Next: {report['advice']}", *commands])
    about = details(report["cause"], report["bystanders"], report["size"])
    return "\n\n".join([f"Run {name} failed{where}{attempts}.", about, next_steps])


def exit_code(end: End) -> int:
    """Return the command's exit code. For a failure it is that of the process which failed first, if it has one."""
    if end["state"] != "failed":
        return 0 if end["state"] == "succeeded" else 130
    return (end["report"] and end["report"]["cause"].get("exit_code")) or 1


def headline(cause: Cause, size: int) -> str:
    """Describe a cause in one line. `size` is that of the gang."""
    who = f"rank {cause['rank']}, " if size > 1 and "rank" in cause else ""
    return who + _what(cause).partition("\n")[0][:300]


def alert(records: RunRecords, task: str, found: Alert) -> str:
    """Describe one of a running task's alerts in one line."""
    text = plain(f"[{task}] {found['kind'].capitalize()}, as of {clock(found['time'])[:8]}: {found['text']}.")
    return f"{text} Attach with: {debug_command(records)}" if found["kind"] == "debugger" else text


def debug_command(records: RunRecords) -> str:
    return command(records.store, "debug", str(records))


def stacks(by_rank: Mapping[str, str]) -> str:
    """Format the ranks' stacks. Ranks with the same stack share one, and the rarest comes first."""
    groups: dict[str, list[int]] = {}
    for rank, stack in by_rank.items():
        groups.setdefault(stack, []).append(int(rank))
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return "\n".join(f"Stack of {name_ranks(ranks)}:\n{stack}" for stack, ranks in ordered)


def _what(cause: Cause) -> str:
    kind = cause["kind"].replace("_", " ")
    if "type" not in cause or cause["kind"] in _SELF_EXPLAINING:
        return f"{kind}: {cause['message']}"
    raised = ": ".join(filter(None, (cause["type"].rpartition(".")[2], cause["message"])))
    return raised if cause["kind"] == "exception" else f"{kind}: {raised}"


def details(cause: Cause, bystanders: Sequence[Cause], size: int) -> str:
    """Return the indented lines that say which rank has failed, where and why. `size` is that of the gang."""
    places = [f"{key} {cause.get(key)}" for key in ("node", "pod") if key in cause]
    where = ", ".join([cause["role"], *places] if "role" in cause else places)
    lines = []
    if size > 1 and "rank" in cause:
        place = f" ({where})" if where else ""
        lines.append(f"First to fail: rank {cause['rank']} of {size}{place}")
    elif where:
        lines.append(f"Where: {where}")
    lines.append(f"Cause: {_what(cause)}")
    if cause.get("stacks"):
        lines += ["", stacks(cause["stacks"])]
    elif "traceback" in cause:
        lines += ["", cause["traceback"]]
    fates: dict[str, list[int]] = {}
    for other in bystanders:
        fate = _FATES.get(other["kind"], f"failed too ({other['kind'].replace('_', ' ')})")
        fates.setdefault(fate, []).append(other["rank"])
    if fates:
        then = "; ".join(f"{name_ranks(ranks)} {fate}" for fate, ranks in fates.items())
        lines += ["", f"Then: {then}."]
    return textwrap.indent("\n".join(lines), "  ")
