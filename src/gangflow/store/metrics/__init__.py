"""A run's metrics in the store. The leader writes those of all ranks, with `writer`, and `reading` reads them.

    metrics/points/TASK/ATTEMPT/FROM-TO.bin   a piece: the attempt's points, counted over all its ranks and names
    metrics/points/TASK/ATTEMPT/overview.bin  the curves of the points up to some piece, if there are many
    metrics/latest/TASK/ATTEMPT.json          the progress and the last values, if the task logs any
    metrics/sources/TASK/ATTEMPT.json         who has logged under each name, which tells whose curve goes on

Pieces are merged as they accumulate, and the merged one is written before the others are deleted. They may therefore
overlap. The overview is only a shortcut: a reader adds the pieces that came after it.
"""

from gangflow.core.metrics import Latest
from gangflow.core.task_ids import sort_key
from gangflow.store import fetching
from gangflow.store.runs import RunRecords

OVERVIEW = "overview.bin"
_MOST_RUNNING = 64


def of_running_tasks(records: RunRecords) -> dict[str, Latest]:
    """Return the latest figures of the first few attempts that are running and have some, by task."""
    logging = set(records.store.folders(records.latest_metrics_folder))
    attempts = records.attempts_by_task() if logging else {}
    unended = {task: numbers.started - numbers.concluded for task, numbers in attempts.items() if task in logging}
    tasks = sorted(filter(unended.__getitem__, unended), key=sort_key)[:_MOST_RUNNING]
    found = fetching.each(records.store, lambda task: records.latest_metrics(task)[max(unended[task])].read(), tasks)
    return {task: latest for task, latest in zip(tasks, found, strict=True) if latest}


def piece_name(start: int, end: int) -> str:
    return f"{start}-{end}.bin"
