"""`gangflow metrics`: what a run's training has logged, and what its ranks have used."""

import json
import math
import sys
from collections.abc import Iterator, Sequence

import click

from gangflow.cli.shared import table
from gangflow.cli.terminal.training import for_json, stored_facts, value_text
from gangflow.core.metrics import RESOURCE_UNITS
from gangflow.core.task_ids import step_name
from gangflow.exception import GangflowError, nearest
from gangflow.store.metrics.curves import Curve
from gangflow.store.metrics.reading import Series, TaskMetrics, plain_step, tasks_with_metrics
from gangflow.store.runs import RunRecords

Curves = dict[str, list[Series[Curve]]]
_MOST_TASKS = 20
_MOST_RANKS = 64
_BARS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 20


def show(records: RunRecords, task: str | None, names: Sequence[str], rank: int | None, as_json: bool) -> None:
    """Print the metrics of a run's tasks. `task` may also name a step."""
    every = tasks_with_metrics(records)
    chosen = [TaskMetrics(records, name) for name in every if task in (None, name, step_name(name))]
    if task and not chosen:
        raise GangflowError(f"Run {records} has no task '{task}' with metrics. {nearest(task, every)}")
    if names:
        _check_names(records, chosen, names)
    if as_json:
        for text in _json(records, chosen, names, rank):
            click.echo(text, nl=False)
        return
    if not chosen:
        click.echo(f"Run {records} has no metrics. A task has some once it logs any, or has run for a few seconds.")
    chosen.sort(key=lambda each: not every[each.task])
    for number, each in enumerate(chosen[:_MOST_TASKS]):
        click.echo("\n" * bool(number) + "\n\n".join(_paragraphs(records, each, names, rank)))
    if len(chosen) > _MOST_TASKS:
        click.echo(f"\nAnd {len(chosen) - _MOST_TASKS:,} more tasks. Choose with --task.")


def _check_names(records: RunRecords, tasks: list[TaskMetrics], names: Sequence[str]) -> None:
    known: set[str] = set()
    for task in tasks:
        known.update(task.names())
        if known.issuperset(names):
            return
    unknown = next(name for name in names if name not in known)
    raise GangflowError(f"Run {records} has no metric '{unknown}'. {nearest(unknown, known)}")


def _chosen(task: TaskMetrics, names: Sequence[str], rank: int | None) -> Curves:
    curves = {name: each for name, each in task.curves().items() if not names or name in names}
    curves = {name: [it for it in each if rank in (None, it.rank)] for name, each in curves.items()}
    return {name: each for name, each in curves.items() if each}


def _paragraphs(records: RunRecords, task: TaskMetrics, names: Sequence[str], rank: int | None) -> Iterator[str]:
    shown, notices = stored_facts(records, task)
    yield "\n".join(["  ".join([click.style(f"Task {task.task}", bold=True), *shown]), *notices])
    curves = _chosen(task, names, rank)
    logged = [_row(name, each) for name, each in curves.items() if name not in RESOURCE_UNITS]
    if logged:
        yield table([["METRIC", "RANK", "STEP", "LAST", "LEAST", "MOST", "TREND"], *logged])
    restarts = _restarts(curves)
    if restarts:
        yield restarts
    used = {name: each for name, each in curves.items() if name in RESOURCE_UNITS}
    if used:
        yield _resources(used)
    if not curves:
        yield "It has no such metrics."


def _row(name: str, series: list[Series[Curve]]) -> list[str]:
    """Sum up the lowest rank's curve. What was redone is left out, to the precision of a bucket."""
    rank = min(each.rank for each in series)
    own = [each for each in series if each.rank == rank]
    buckets = [it for each in own for it in each.data.buckets() if not it.step >= each.redone_from]
    buckets = buckets or own[-1].data.buckets()
    finite = [each for each in buckets if each.finite]
    step = plain_step(own[-1].data.last_step)
    least = min((each.low for each in finite), default=math.nan)
    most = max((each.high for each in finite), default=math.nan)
    values = map(value_text, (own[-1].data.last, least, most))
    return [name, str(rank), "" if step is None else f"{step:,}", *values, _trend([it.mean for it in buckets])]


def _trend(values: list[float]) -> str:
    """Draw values as a few bars. `!` stands for a stretch with no finite one."""
    if len(values) < 2 or not (sys.stdout.encoding or "").lower().startswith("utf"):
        return ""
    width = min(_TREND_WIDTH, len(values))
    parts = (values[len(values) * place // width : len(values) * (place + 1) // width] for place in range(width))
    finite = [list(filter(math.isfinite, part)) for part in parts]
    halves = [sum(value / 2 / len(part) for value in part) if part else None for part in finite]  # none overflows
    low = min((each for each in halves if each is not None), default=0)
    span = max((each - low for each in halves if each is not None), default=0) or 1
    return "".join("!" if each is None else _BARS[round((each - low) / span * (len(_BARS) - 1))] for each in halves)


def _restarts(curves: Curves) -> str:
    """Say which steps of the first metric each restart has done again."""
    series = next((each for name, each in curves.items() if name not in RESOURCE_UNITS), [])
    lines: dict[tuple[str, int], str] = {}
    for each in series:
        last = each.data.last_step
        if last >= each.redone_from:
            first = max(each.redone_from, each.data.first_step)
            run = "" if each.run == series[-1].run else f" of run {each.run}"
            text = f"Steps {first:,.0f} to {last:,.0f} of attempt {each.attempt + 1}{run} were lost at a restart."
            lines.setdefault((each.run, each.attempt), text)
    return "\n".join(lines.values())


def _resources(curves: Curves) -> str:
    """Return a table of each rank's means, in its last attempt that has samples."""
    means = {(each.rank, name): each.data.mean() for name, series in curves.items() for each in series}
    ranks = sorted({rank for rank, _ in means})
    rows = [["MEAN OF", *(name.partition("/")[2].replace("_", " ").upper() for name in curves)]]
    for rank in ranks[:_MOST_RANKS]:
        cells = (value_text(means[rank, name], name) if (rank, name) in means else "" for name in curves)
        rows.append([f"rank {rank}", *cells])
    more = f"\nAnd {len(ranks) - _MOST_RANKS:,} more ranks. Choose with --rank." if ranks[_MOST_RANKS:] else ""
    return table(rows) + more


def _json(records: RunRecords, tasks: list[TaskMetrics], names: Sequence[str], rank: int | None) -> Iterator[str]:
    """Yield the document in parts, with a line for each series, since there may be millions of points."""
    yield f'{{"run": {json.dumps(str(records))}, "tasks": ['
    for number, task in enumerate(tasks):
        latest = task.latest()
        about = {
            "task": task.task,
            "progress": for_json(latest[-1]["progress"]) if latest else None,
            "notices": [text for each in latest for text in each["notices"]],
        }
        yield f'{"," * bool(number)}\n{json.dumps(about)[:-1]}, "series": ['
        known = list(_chosen(task, names, rank))
        for place, each in enumerate(task.series(known, rank) if known else ()):
            series = {
                "name": each.name,
                "unit": RESOURCE_UNITS.get(each.name),
                "rank": each.rank,
                "run": each.run,
                "attempt": each.attempt,
                "redone_from": None if math.isinf(each.redone_from) else plain_step(each.redone_from),
                "steps": list(map(plain_step, each.data.steps)),
                "times": each.data.times.tolist(),
                "values": [value if math.isfinite(value) else json.dumps(value) for value in each.data.values],
            }
            yield f"{',' * bool(place)}\n  {json.dumps(series)}"
        yield "]}"
    yield "]}\n"
