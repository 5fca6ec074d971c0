"""A run's metrics in the store. The leader writes those of all ranks, with `writer`, and `reading` reads them.

    metrics/points/TASK/ATTEMPT/FROM-TO.bin   a piece: the attempt's points, counted over all its ranks and names
    metrics/points/TASK/ATTEMPT/overview.bin  the curves of the points up to some piece, if there are many
    metrics/latest/TASK/ATTEMPT.json          the progress and the last values, if the task logs any

Pieces are merged as they accumulate, and the merged one is written before the others are deleted. They may therefore
overlap. The overview is only a shortcut: a reader adds the pieces that came after it.
"""

OVERVIEW = "overview.bin"


def piece_name(start: int, end: int) -> str:
    return f"{start}-{end}.bin"
