"""Makes sure that a run has one launcher at a time, with no lock and no shared clock.

Leases are records that are numbered from 1, and the newest is the one in force.

- A launcher takes over by claiming the next number, which only one can do.
- The holder rewrites its lease every `RENEWAL_SECONDS`, and first looks for the next number. If that exists it has
  been replaced, and must stop.
- A lease is free if it was released, if its holder was a process on this machine that is gone, or if it has not
  changed for `EXPIRY_SECONDS`. That time is measured on the taker's own clock, since clocks differ.

A holder that was only asleep may act once more before it notices. That is safe, since whatever decides a run's
outcome is claimed by create-if-absent too.
"""

import os
import socket
import time

from gangflow.core import debug
from gangflow.core.records import LeaseHolder
from gangflow.exception import GangflowError
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords

RENEWAL_SECONDS = 2.0
EXPIRY_SECONDS = 15.0
_POLL_SECONDS = 0.2


class StillDriven(GangflowError):
    """The run's launcher is alive."""


class Lease:
    """This launcher's right to drive a run."""

    def __init__(self, records: RunRecords, number: int) -> None:
        self._leases = records.leases
        self._number = number
        self.is_first = number == 1

    @classmethod
    def take(cls, records: RunRecords) -> "Lease":
        """Take the run's lease, or raise `StillDriven`. This may wait for up to `EXPIRY_SECONDS`."""
        number, holder = newest_lease(records)
        if not holder or not _is_alive(records, number, holder):
            mine = _this_process()
            if records.leases[number + 1].claim(mine) == mine:
                debug.log("took lease %d of run %s", number + 1, records)
                return cls(records, number + 1)
        raise _still_driven(records)

    def renew(self, waits_for: str = "") -> bool:
        """Show that this launcher is alive, and what it waits for. Return False once another has taken over."""
        if self._leases[self._number + 1].read():
            return False
        self._leases[self._number].overwrite({**_this_process(), "waits_for": waits_for})
        return True

    def release(self) -> None:
        """Give the lease up, so that the next launcher need not wait."""
        self._leases[self._number].overwrite({**_this_process(), "is_released": True})


def refuse_if_driven_from_here(records: RunRecords) -> None:
    """Raise `StillDriven` if the run's launcher lives on this machine. For another's, only `Lease.take` waits."""
    number, holder = newest_lease(records)
    if holder and holder["host"] == socket.gethostname() and _is_alive(records, number, holder) and not records.end():
        raise _still_driven(records)


def _still_driven(records: RunRecords) -> StillDriven:
    holder = records.leases[records.leases.last_number()].require()
    return StillDriven(
        f"Run {records} is still driven by process {holder['pid']} on {holder['host']}. "
        f"Follow it with {on_run(records, 'logs', '-f')}, or end it with {on_run(records, 'stop')}."
    )


def has_launcher(records: RunRecords) -> bool:
    """Guess, without waiting, whether the run is driven. It trusts another machine's clock, and a run's owner."""
    if records.owner.read():
        return not records.end()
    _, holder = newest_lease(records)
    return seems_alive(holder)


def seems_alive(holder: LeaseHolder | None) -> bool:
    """Guess, without waiting, whether a lease's holder still drives its run."""
    if not holder or _is_gone(holder):
        return False
    return time.time() - holder["time"] < EXPIRY_SECONDS


def _is_alive(records: RunRecords, number: int, holder: LeaseHolder) -> bool:
    """Watch the lease of that number until it is renewed, is seen to be free, or expires."""
    if _is_gone(holder):
        return False
    debug.log("waiting for lease %d of run %s to be renewed, or to expire", number, records)
    deadline = time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        newest, now = newest_lease(records)
        if newest != number or not now:
            return True
        is_renewed = now != holder and not now.get("is_released")
        if is_renewed or records.end():
            return True
        if _is_gone(now):
            return False
    return False


def _is_gone(holder: LeaseHolder) -> bool:
    """Return whether the holder is known to have gone. If not, only a renewal can tell that it lives."""
    if holder.get("is_released"):
        return True
    if holder["host"] != socket.gethostname() or holder["space"] != _process_space():
        return False
    try:
        os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False  # the process is another user's
    return False  # the id may be a zombie's, or another process's by now


def newest_lease(records: RunRecords) -> tuple[int, LeaseHolder | None]:
    """Return the number of the run's newest lease and its holder, or 0 and None."""
    number = records.leases.last_number()
    holder = records.leases[number].read() if number else None
    return number, holder


def _this_process() -> LeaseHolder:
    return {"host": socket.gethostname(), "pid": os.getpid(), "space": _process_space(), "time": time.time()}


def _process_space() -> str:
    """Return the namespace of this process's id. Containers can share a host name and not their process ids."""
    return os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
