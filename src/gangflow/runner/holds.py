"""The tasks that `--hold` keeps after their last failure, as a launcher and other terminals see them."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping

from gangflow.core.debug import ignoring
from gangflow.core.gang import TaskSpec
from gangflow.core.records import Hold
from gangflow.exception import StoreError
from gangflow.runner.lifecycle import Failed
from gangflow.store import code_versions
from gangflow.store.runs import RunRecords


def of_run(records: RunRecords) -> dict[str, Hold]:
    """Return the holds of a run that has not ended, by task. An update ends one, even while the gang lacks a pod."""
    holds = with_no_later_attempt(records)
    return {task: hold for task, hold in holds.items() if not code_versions.has_newer(records, task, hold["attempt"])}


def with_no_later_attempt(records: RunRecords) -> dict[str, Hold]:
    """Return the holds of the tasks that have not begun another attempt, whether or not an update has come."""
    holds = records.holds.read_all()
    return {task: hold for task, hold in holds.items() if not records.start(task, hold["attempt"] + 1).exists()}


@contextlib.contextmanager
def failing_with_true_cause(records: RunRecords, holdable: Mapping[str, TaskSpec]) -> Iterator[None]:
    """Raise a held task's own failure if the block is stopped, or loses its pods. The run had failed before that."""

    def raise_held(tasks: Mapping[str, TaskSpec]) -> None:
        with ignoring(StoreError):
            for task, hold in of_run(records).items() if tasks else ():
                if task in tasks:
                    raise Failed.by(records.verdict(task, hold["attempt"]).require(), tasks[task]) from None

    try:
        yield
    except asyncio.CancelledError:
        raise_held(holdable)
        raise
    except Failed as failure:
        raise_held({task: spec for task, spec in holdable.items() if task == failure.report["task"]})
        raise
