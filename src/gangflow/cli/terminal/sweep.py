"""Words the results of a sweep: a table of each combination's last metrics, and a line for each failure."""

from collections.abc import Sequence

from gangflow.cli.shared import table
from gangflow.cli.terminal import report, training
from gangflow.cli.terminal.text import plain
from gangflow.core.metrics import importance
from gangflow.core.records import CombinationResult
from gangflow.core.task_ids import label_of
from gangflow.store.base import Store
from gangflow.store.commands import command
from gangflow.store.runs import RunRecords

MOST_METRICS = 6  # columns, at the end of a run
_MOST_FAILURES = 10


def results_table(results: Sequence[CombinationResult], names: Sequence[str]) -> str:
    """Return a row for each combination, with those of its metrics."""
    swept = list(results[0]["values"])
    rows = [[*swept, "RUN", "STATE", *names]]
    for each in results:
        metrics = (training.value_text(each["metrics"][it]) if it in each["metrics"] else "-" for it in names)
        rows.append([*(each["values"][name] for name in swept), each["run"], each["state"], *metrics])
    return table(rows)


def metric_names(results: Sequence[CombinationResult]) -> list[str]:
    """Return the names that any combination has logged, losses first."""
    return sorted({name for each in results for name in each["metrics"]}, key=importance)


def summary(sweep: RunRecords, results: Sequence[CombinationResult]) -> str:
    """Return the table with its first few metrics."""
    names = metric_names(results)
    text = results_table(results, names[:MOST_METRICS])
    if len(names) > MOST_METRICS:
        text += f"\nFor all {len(names):,} metrics: {command(sweep.store, 'metrics', sweep)}"
    return text


def failures(store: Store, results: Sequence[CombinationResult]) -> str:
    """Return why the first few failed combinations have failed."""
    failed = [each for each in results if each["state"] == "failed"]
    lines = []
    for each in failed[:_MOST_FAILURES]:
        end = RunRecords(store, *each["run"].split("/")).end()
        found = end and end["report"]
        why = report.headline(found["cause"], found["size"]) if found else "it has failed in its launcher"
        lines += [plain(f"[{label_of(each['values'])}] {why}"), f"  {command(store, 'why', each['run'])}"]
    if len(failed) > _MOST_FAILURES:
        lines.append(f"And {len(failed) - _MOST_FAILURES} more have failed.")
    return "\n".join(lines)
