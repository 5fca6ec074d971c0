"""The leader's view of the ranks that are in the debugger, during one attempt.

Agents report their *stops*: the places at which a process waits in pdb. A terminal watches the leader, is offered the
stops, and attaches to one at its agent. So nothing that is typed or shown at a prompt passes through the leader.

- While `is_active`, the gang stands still on purpose. Whatever times it must leave `paused_seconds` out.
- Each stop is offered to one terminal: the newest that wants its rank.
- A breakpoint that no terminal watches fails the attempt after `debugger_wait`. It is never passed unseen, since it may
  guard what follows. An exception that nobody looks at takes its course.
- Of several uncaught exceptions one is offered. The others are its likely effects or its copies, and wait for it.
- Another rank's failure does not stop the gang under a prompt, unless a pod is being taken away.
"""

import asyncio
import dataclasses
import math
from collections.abc import Callable

from gangflow.core import debug
from gangflow.core.aio import Changes, first_of, now
from gangflow.core.gang import TaskSpec
from gangflow.core.task_ids import name_ranks
from gangflow.gang import protocol
from gangflow.gang.connection import WatcherConnection, heartbeat
from gangflow.gang.leader.alerts import Alerts
from gangflow.gang.leader.channel import Channel
from gangflow.gang.leader.ranks import RankRun, Ranks, RankState

_GATHERING_SECONDS = 0.02  # for the reports of the other ranks, which most often stop at the same line
_REVIEW_SECONDS = 0.25
_CULPRIT_SECONDS = 5.0  # for the rank that is to blame to raise, or to fail once its prompt is over
_MOST_SPANS = 6  # of ranks, in a text
_WAIT_ADVICE = (
    "Run it in a terminal, or attach with `gangflow debug` within GANGFLOW_DEBUGGER_WAIT. "
    "PYTHONBREAKPOINT=0 skips every breakpoint()."
)


@dataclasses.dataclass
class _Entry:
    rank: RankRun
    stop: protocol.DebuggerStop
    since: float
    is_secondary: bool = False  # its exception came while another was being looked at
    is_kept: bool = False  # it was in use when the attempt failed


@dataclasses.dataclass
class _Watcher:
    rank: int | None  # the only one that it wants
    told: protocol.Stops | None = None


class Debugging:
    """Knows an attempt's stops, offers them to terminals, and bounds the wait for one."""

    def __init__(
        self, task_spec: TaskSpec, attempt: int, ranks: Ranks, channel: Channel, changes: Changes, alerts: Alerts
    ) -> None:
        self._task_spec = task_spec
        self._attempt = attempt
        self._ranks = ranks
        self._channel = channel
        self._changes = changes
        self._alerts = alerts
        self._entries: dict[str, _Entry] = {}  # by the stop's id, in order of arrival
        self._released: set[str] = set()
        self._watchers: dict[WatcherConnection, _Watcher] = {}
        self._chosen: _Entry | None = None  # the exception that is offered, or was last
        self._chosen_seen = -math.inf
        self._unwatched_since: float | None = None
        self._active_since: float | None = None
        self._paused = 0.0
        self._reviewing: asyncio.TimerHandle | None = None
        self._is_closed = False

    @property
    def is_active(self) -> bool:
        """Whether a rank is in the debugger."""
        return bool(self._entries)

    def paused_seconds(self) -> float:
        """Return how long that has been so in all. A clock less this stands still while a rank is in the debugger."""
        if self._active_since is None:
            return self._paused
        return self._paused + now() - self._active_since

    async def until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait for a condition as `Changes.until` does, but not counting the time in the debugger."""
        deadline = now() - self.paused_seconds() + timeout
        while not await self._changes.until(condition, timeout):
            timeout = deadline - now() + self.paused_seconds()
            if self.is_active:
                timeout = max(timeout, _REVIEW_SECONDS)
            if timeout < _GATHERING_SECONDS:
                return False
        return True

    def on_report(self, rank: RankRun, stops: list[protocol.DebuggerStop]) -> None:
        """Note all the stops that a rank has now."""
        if self._is_closed:
            return
        present = {stop["id"]: stop for stop in stops if stop["id"] not in self._released}
        for entry in list(self._entries.values()):
            if entry.rank is rank and entry.stop["id"] not in present:
                self._remove(entry)
        for name, stop in present.items():
            self._entries.setdefault(name, _Entry(rank, stop, now())).stop = stop
        self._note_activity()
        self._review_within(_GATHERING_SECONDS)

    async def serve(self, connection: WatcherConnection, request: protocol.WatchStops, timeout: float) -> None:
        """Offer stops to a terminal, until it leaves or is silent for `timeout`, or the ranks are stopped."""
        if self._is_closed or (request["task"], request["attempt"]) != (self._task_spec["task"], self._attempt):
            return

        async def listen() -> None:
            async for _ in connection:
                pass

        self._watchers[connection] = _Watcher(request["rank"])
        self._review_within(0)
        try:
            await first_of(listen(), connection.keep_alive(timeout, heartbeat))
        finally:
            del self._watchers[connection]
            self._review_within(0)

    async def hold(self, is_halted: Callable[[], object]) -> None:
        """After a failure, wait until the prompts that are in use have ended. No other is offered meanwhile."""
        kept = [entry for entry in self._entries.values() if entry.stop["is_attached"] or entry is self._chosen]
        if not kept:
            return
        for entry in kept:
            entry.is_kept = True

        def must_stop() -> bool:
            has_quit = any(cause.get("quit") for cause in self._ranks.causes())
            return bool(is_halted()) or has_quit or any(rank.slot.is_terminating for rank in self._ranks)

        debug.log("attempt %d has failed, and waits for its debugger", self._attempt)
        await self._changes.until(lambda: must_stop() or not any(map(self._is_open, kept)))
        culprit = self._chosen
        if culprit and culprit in kept:  # a script's exception is reported only once its Python has exited
            await self._changes.until(
                lambda: must_stop() or culprit.rank.cause or culprit.rank.has_ended, _CULPRIT_SECONDS
            )

    def close(self) -> None:
        """Forget the stops and dismiss the terminals, as the ranks are told to stop."""
        self._is_closed = True
        for entry in list(self._entries.values()):
            self._remove(entry)
        self._note_activity()
        self._record()
        for connection in self._watchers:
            connection.close()

    def _is_open(self, entry: _Entry) -> bool:
        return entry.stop["id"] in self._entries

    def _remove(self, entry: _Entry) -> None:
        del self._entries[entry.stop["id"]]
        entry.rank.is_paused = False

    def _release(self, entry: _Entry) -> None:
        """Let an exception take its course."""
        self._released.add(entry.stop["id"])
        self._remove(entry)
        entry.rank.slot.connection.send({"op": "leave_debugger", "stop": entry.stop["id"]})

    def _note_activity(self) -> None:
        for entry in self._entries.values():
            entry.rank.is_paused = True
        self._paused = self.paused_seconds()
        self._active_since = now() if self._entries else None

    def _review_within(self, seconds: float) -> None:
        if self._reviewing and self._reviewing.when() <= now() + seconds:
            return
        if self._reviewing:
            self._reviewing.cancel()
        self._reviewing = asyncio.get_running_loop().call_later(seconds, self._review)

    def _review(self) -> None:
        self._reviewing = None
        for entry in list(self._entries.values()):
            if entry.rank.has_ended:
                self._remove(entry)
            elif entry.stop["error"]:
                self._judge_exception(entry)
        self._bound_wait(self._offer())
        self._note_activity()
        self._record()
        self._changes.notify()
        if self._entries:
            self._review_within(_REVIEW_SECONDS)

    def _judge_exception(self, entry: _Entry) -> None:
        """Choose the exception to be offered, release it, or leave it waiting."""
        if self._chosen and self._is_open(self._chosen):
            self._chosen_seen = now()
            entry.is_secondary = entry is not self._chosen
        elif self._ranks.failed:
            self._release(entry)
        elif now() - self._chosen_seen < _CULPRIT_SECONDS:
            entry.is_secondary = True  # so that the rank which was looked at is the first to fail
        elif entry.is_secondary or (entry.stop["is_bystander"] and (self._chosen or self._has_any_returned())):
            self._release(entry)
        elif not entry.stop["is_bystander"] or now() - entry.since > _CULPRIT_SECONDS:
            self._chosen = entry
            self._chosen_seen = now()

    def _has_any_returned(self) -> bool:
        return any(self._ranks.any_in(state) for state in (RankState.SAVING, RankState.LINGERING, RankState.ENDED))

    def _offer(self) -> list[_Entry]:
        """Tell each terminal of its stops, and return those that are left without one."""
        left = [entry for entry in self._entries.values() if entry.stop["is_waiting"]]
        if self._ranks.failed:
            left = [entry for entry in left if entry.is_kept or entry is self._chosen]
        failed = [rank.number for rank in self._ranks.failed]
        for connection, watcher in reversed(self._watchers.items()):
            offered = [_offer_of(entry) for entry in left if self._is_for(entry, watcher.rank)]
            left = [entry for entry in left if not self._is_for(entry, watcher.rank)]
            message: protocol.Stops = {"op": "stops", "stops": offered, "failed": failed}
            if message != watcher.told:
                watcher.told = message
                connection.send(message)
        return [entry for entry in left if self._is_for(entry, None) and not entry.stop["is_attached"]]

    def _is_for(self, entry: _Entry, rank: int | None) -> bool:
        """Whether a terminal that asks for that rank gets the stop. One that names a rank gets any exception of it."""
        if rank is not None:
            return entry.rank.number == rank
        return not entry.stop["error"] or entry is self._chosen

    def _bound_wait(self, unwatched: list[_Entry]) -> None:
        if not unwatched:
            self._unwatched_since = None
            return
        limit = self._task_spec["policy"]["debugger_wait"]
        first = unwatched[0]
        if self._unwatched_since is None:
            self._unwatched_since = now()
            self._announce(first, limit)
        if now() - self._unwatched_since < limit or any(each.stop["is_attached"] for each in self._entries.values()):
            return
        if first.stop["error"]:
            self._release(first)
            return
        message = f"it waited at {first.stop['place']} for {_duration(limit)}, and no terminal was attached"
        self._ranks.fail(first.rank, {"kind": "debugger", "message": message, "advice": _WAIT_ADVICE, "quit": True})

    def _record(self) -> None:
        """Keep the stops in the store, for `ps` and the browser. An exception's text stays out of it."""
        entries = [each for each in self._entries.values() if self._is_for(each, None) or each.stop["is_attached"]]
        ranks = sorted({entry.rank.number for entry in entries})
        text = ""
        if entries:
            first = min(entries, key=lambda entry: entry.rank.number)
            alike = {entry.rank.number for entry in entries if entry.stop["place"] == first.stop["place"]}
            who = name_ranks(alike, _MOST_SPANS) if self._task_spec["size"] > 1 else "the task"
            text = f"{who} {'wait' if len(alike) > 1 else 'waits'} at {first.stop['place']}"
            if first.stop["error"]:
                text += ", after an exception"
            if len(alike) < len(ranks):
                text += f", and {name_ranks(set(ranks) - alike, _MOST_SPANS)} elsewhere"
        self._alerts.set_debugger(ranks, text)

    def _announce(self, entry: _Entry, limit: float) -> None:
        spec = self._task_spec
        who = f"Rank {entry.rank.number}" if spec["size"] > 1 else "The task"
        why = f", after {entry.stop['error']}" if entry.stop["error"] else ""
        text = (
            f"{who} waits in the debugger at {entry.stop['place']}{why}. "
            f"Attach within {_duration(limit)}: gangflow debug {spec['flow']}/{spec['run']}"
        )
        self._channel.emit({"kind": "debugger", "task": spec["task"], "attempt": self._attempt, "text": text})


def _offer_of(entry: _Entry) -> protocol.OfferedStop:
    return {"id": entry.stop["id"], "rank": entry.rank.number, "is_post_mortem": bool(entry.stop["error"])}


def _duration(seconds: float) -> str:
    return f"{seconds / 60:g} min" if seconds >= 60 and seconds % 60 == 0 else f"{seconds:g} s"
