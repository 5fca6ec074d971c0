"""What one pass of a controller wants done. This is plain data, and `actions` carries it out.

Whoever carries it out writes `status` first, if it differs, guarded by `resourceVersion`, and does the rest only if
that write succeeds. A deletion always follows from a status that was observed, and so stored. A crash or a stale cache
can therefore delay a step, but never count a restart twice. Only a new job's first children may come before its status.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gangflow.kube.objects import Object, is_terminating, moment_of

_BATCH = 250


class Event(NamedTuple):
    """A Kubernetes Event to record. It only ever accompanies a change of status, so it is recorded once."""

    reason: str
    message: str
    is_warning: bool = False


class Setback(NamedTuple):
    """That a pass has failed or restarted the job because of its pods. The operator then names the first to fail."""

    message: str  # of the conditions and Events that tell of it
    # The uids of the pods, or of their Jobs, that may be to blame. Each has the time from which deletions are clean-up.
    suspects: Mapping[str, float]


@dataclass
class Decision:
    """A job's new status, and the writes that follow from it."""

    now: float
    status: Object
    events: list[Event] = field(default_factory=list)
    create: list[Object] = field(default_factory=list)  # Services and claims come first; one that exists is no error
    update: list[Object] = field(default_factory=list)  # whole objects, guarded by their `resourceVersion`
    update_status: list[Object] = field(default_factory=list)  # the same, through their status subresource
    delete: list[Object] = field(default_factory=list)  # in the foreground, guarded by their uid; may be the job itself
    obstacle: str = ""  # why a child cannot be written yet; it is reported, and the pass is tried again
    recheck_at: float | None = None  # when to decide again though nothing has changed
    setback: Setback | None = None

    def make(self, items: Iterable[Object]) -> None:
        """Ask for a batch of these to be created. The rest wait for the next pass, so a huge job holds up no other."""
        self.create += itertools.islice(items, _BATCH)

    def remove(self, *items: Object) -> None:
        """Ask for these to be deleted, unless they are terminating already."""
        self.delete += [item for item in items if not is_terminating(item)]

    def has_passed(self, since: str, seconds: float | None) -> bool:
        """Return whether `seconds` have passed since that time. If not yet, ask for another pass then."""
        if seconds is None:
            return False
        due = moment_of(since) + seconds
        if self.now < due:
            self.recheck_at = min(due, self.recheck_at or due)
        return self.now >= due
