"""Makes and parses the ids of tasks.

An id depends only on the task's place in its run, so every launcher, driver and Argo pod gives it the same one. In
`train-2-0-r1-worker-3`:

    train     is the step;
    -2-0      is the task's index in each foreach around it, the outermost first;
    -r1       is the iteration of a step that loops, and is left out for the first;
    -worker-3 is rank 4 of a gang. Rank 0 has the id of the whole gang, under which all ranks are recorded.

A script's one task is named after the script, and a manifest's tasks after its pods.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

EXIT_HOOK = "_exit_hook"  # the task of a flow's exit hooks; no step can have this name
_WORKER = "-worker-"
_PATTERN = re.compile(rf"(\w+)((?:-\d+)*)(?:-r(\d+))?(?:{_WORKER}(\d+))?")


class TaskId(NamedTuple):
    """The parts of a flow's task id. `str()` gives its text."""

    step: str
    indices: tuple[int, ...] = ()
    iteration: int = 0
    rank: int = 0

    @classmethod
    def parse(cls, text: str) -> "TaskId | None":
        """Return the parts of an id, or None if no task would be given exactly that text."""
        match = _PATTERN.fullmatch(text)
        if not match:
            return None
        step, indices, iteration, worker = match.groups()
        rank = int(worker) + 1 if worker else 0
        parsed = cls(step, indices_of(indices), int(iteration or 0), rank)
        return parsed if str(parsed) == text else None

    def __str__(self) -> str:
        return rank_task_id(self.gang, self.rank)

    @property
    def gang(self) -> str:
        """The id under which all ranks are recorded."""
        parts = [self.step, *map(str, self.indices)]
        if self.iteration:
            parts.append(f"r{self.iteration}")
        return "-".join(parts)

    def may_follow(self, parent: "TaskId") -> bool:
        """Return whether that task can be a parent of this one, given that its step leads to this one's."""
        is_in_line = all(mine == its for mine, its in zip(self.indices, parent.indices, strict=False))
        iteration = parent.iteration + 1 if parent.step == self.step else 0
        return is_in_line and self.iteration == iteration


def script_name(text: str) -> str:
    """Return the name of a script's run. It is also its task's id, so each sign becomes `_`."""
    return re.sub(r"\W", "_", text)


def rank_task_id(task: str, rank: int) -> str:
    """Return the id of one rank of a gang."""
    return f"{task}{_WORKER}{rank - 1}" if rank else task


def split_task_id(task_id: str) -> tuple[str, int]:
    """Return the gang's id and the rank. This is the inverse of `rank_task_id`."""
    task, _, worker = task_id.partition(_WORKER)
    rank = int(worker) + 1 if worker else 0
    return task, rank


def step_name(task_id: str) -> str:
    """Return the step that a task belongs to."""
    return task_id.partition("-")[0]


def label_of(combination: Mapping[str, str]) -> str:
    """Return the name of one of a sweep's combinations, which stands for a task wherever the sweep is shown."""
    return ",".join(f"{name}={value}" for name, value in combination.items())


def indices_of(text: str) -> tuple[int, ...]:
    """Return the foreach indices in `NAME-INDEX-INDEX...`, whatever the name is."""
    return tuple(int(index) for index in text.split("-")[1:])


def sort_key(task_id: str) -> list[str]:
    """Return a key that sorts `train-2` before `train-10`. It also takes the names of pods."""
    return [part.zfill(9) if part.isdecimal() else part for part in task_id.split("-")]


def name_ranks(ranks: Iterable[int], most_spans: int | None = None) -> str:
    """Name ranks, as in `ranks 0-2, 5`. Those that need more spans than allowed are counted."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most_spans])
    more = len(ordered) - sum(map(len, runs[:most_spans]))
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {spans} +{more}" if more else f"{noun} {spans}"
