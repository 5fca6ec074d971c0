"""Words how an attempt has ended for one of its ranks. A card and a task's page both say it so."""

import re
from typing import NamedTuple

from gangflow.core.causes import COLLECTIVE_FAILURES, Cause
from gangflow.core.records import Verdict

_NOTICED = re.compile(r"rank (\d+) was the first to notice$")


class Blame(NamedTuple):
    """Which rank of a gang is to blame, as another or the same rank is told."""

    rank: int
    text: str


def was_stopped(cause: Cause) -> bool:
    """Return whether the attempt was ended on purpose, and so has not failed."""
    return cause["kind"] in ("stopped", "updated", "resized")


def blame(verdict: Verdict, rank: int | None, size: int) -> Blame | None:
    """Return None unless one of several ranks is to blame. With no `rank`, the text is for the whole gang."""
    cause = verdict["cause"]
    if not cause or size == 1 or "rank" not in cause or was_stopped(cause):
        return None
    culprit = cause["rank"]
    sentences = [f"Rank {culprit} was the first to fail."]
    if rank is not None and rank != culprit:
        sentences.append(f"This is rank {rank}, which {_fate(verdict, rank)}.")
    if cause.get("traceback"):
        # The rank that kept a collective waiting is blamed, with the traceback of one that waited.
        noticed = _NOTICED.search(cause["message"]) if cause["kind"] in COLLECTIVE_FAILURES else None
        sentences.append(f"The traceback is that of rank {noticed[1] if noticed else culprit}.")
    return Blame(culprit, " ".join(sentences))


def _fate(verdict: Verdict, rank: int) -> str:
    own = next((each for each in verdict["bystanders"] if each.get("rank") == rank), None)
    if not own:
        return "had no failure of its own"
    if own["kind"] == "stopped":
        return "was then stopped"
    if own["kind"] == "peer_lost":
        return "then lost the connection to a peer"
    return f"failed too ({own['message'] or own['kind'].replace('_', ' ')})"
