"""Metrics written straight into a store."""

import math

from gangflow.store.metrics.columns import Column
from gangflow.store.metrics.writer import MetricsWriter


def column(steps, values):
    """Each point's time is its step, so that one is a second."""
    made = Column()
    made.steps.extend(steps)
    made.times.extend(steps)
    made.values.extend(values)
    return made


def add_training(records, steps, task="end", attempt=0, ranks=1, names=("loss",), at_once=100, value=None):
    """By default a point's value is its step, plus a half for each attempt before."""
    records.begin(task, {"attempt": attempt, "time": steps[0], "members": [{"host": "h"}] * ranks})
    value = value or (lambda step, rank: step + attempt / 2)
    writer = MetricsWriter(records, task, attempt)
    for start in range(0, len(steps), at_once):
        part = steps[start : start + at_once]
        values = [[value(step, rank) for step in part] for rank in range(ranks)]
        writer.append({(name, rank): column(part, values[rank]) for name in names for rank in range(ranks)})
        writer.tidy()


def falling(step, rank):
    """Like a loss."""
    return 0.2 + 2.5 / (1 + step / 50_000) + 0.01 * rank + 0.05 * math.sin(step * (rank + 1))
