"""Pure rules for when a TensorBoard folder that is new at a restart has begun its curves again, and not resumed them.

That may be the same training from scratch, or its next stage, as with Lightning's `version_0` and `version_1`. Nothing
outside the program can tell which. So the earlier points are not taken for redone, and get a name of their own. The
plain name stays with the newer curve, which is the one that a restart from scratch has finished.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gangflow.store.metrics.curves import Curve


class Logged(NamedTuple):
    """What one attempt has logged under a name, on the lowest rank that logs it."""

    place: str  # as `SeriesSource` has it
    curve: Curve


class _Stretch(NamedTuple):
    """The attempts that have made one curve so far."""

    attempts: list[int]
    place: str  # of the last
    first_step: float
    last_step: float
    interval: float  # in steps, between the last attempt's points


def superseded(attempts: Sequence[Mapping[str, Logged]]) -> dict[tuple[int, str], int]:
    """Find the series that a later folder has begun again, by the index of their attempt and their name.

    Each comes with the index of the last attempt of its curve.
    """
    found = {}
    stretches: dict[str, _Stretch] = {}
    for index, logged in enumerate(attempts):
        moved: dict[tuple[str, str], list[str]] = collections.defaultdict(list)  # names, by their old and new place
        for name, each in logged.items():
            if name in stretches and stretches[name].place != each.place:
                moved[stretches[name].place, each.place].append(name)
        for names in moved.values():
            if _begins_again([(stretches[name], logged[name].curve) for name in names]):
                for name in names:
                    ended = stretches.pop(name).attempts
                    found.update({(attempt, name): ended[-1] for attempt in ended})
        for name, (place, curve) in logged.items():
            before = stretches.get(name) or _Stretch([], place, curve.first_step, curve.last_step, 0)
            interval = _interval(curve) or before.interval
            stretches[name] = _Stretch([*before.attempts, index], place, before.first_step, curve.last_step, interval)
    return found


def _begins_again(pairs: list[tuple[_Stretch, Curve]]) -> bool:
    """Judge a folder by all of its curves, each with the earlier one of its name. Each point has a vote.

    Those that never leave one step tell least, since a program that resumes may still log its settings at step 0.
    """
    if not any(curve.first_step <= earlier.last_step for earlier, curve in pairs):
        return False
    telling = [(earlier, curve) for earlier, curve in pairs if earlier.interval or _interval(curve)] or pairs
    return sum(curve.count if _is_from_start(earlier, curve) else -curve.count for earlier, curve in telling) >= 0


def _is_from_start(earlier: _Stretch, curve: Curve) -> bool:
    if curve.first_step <= earlier.first_step:
        return True
    interval = _interval(curve)
    if interval:  # one that logs less often has its first point later
        return interval > earlier.interval and curve.first_step <= interval
    return 2 * curve.first_step < earlier.last_step  # the last of regular checkpoints lies in the second half


def _interval(curve: Curve) -> float:
    """Return the mean number of steps between a curve's points, or 0 if it never leaves one step."""
    return (curve.last_step - curve.first_step) / (curve.count - 1) if curve.last_step > curve.first_step else 0
