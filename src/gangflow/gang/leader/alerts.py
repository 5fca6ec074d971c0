"""Tells the user what holds an attempt up: once as a notice, and in a record for as long as it lasts."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import NoReturn

from gangflow.core.aio import Changes
from gangflow.core.debug import ignoring
from gangflow.core.events import alert_text
from gangflow.core.records import Alert, AlertKind, AttemptAlerts
from gangflow.exception import StoreError
from gangflow.gang.leader.ranks import Ranks
from gangflow.store.records import Record

_PAUSE_SECONDS = 1.0  # between writes of the record
_SHOWN: dict[AlertKind, str] = {"straggler": "slow", "hang": "awaited"}  # as a rank's state; the last one wins


class Alerts:
    """The alerts of one attempt. One that comes back, as with each evaluation, is recorded again but not said again."""

    def __init__(self, attempt: int, ranks: Ranks, record: Record[AttemptAlerts], say: Callable[[str], None]) -> None:
        self._attempt = attempt
        self._ranks = ranks
        self._record = record
        self._say = say
        self._changes = Changes()
        self._alerts: dict[AlertKind, Alert] = {}
        self._said: set[Hashable] = set()
        self._is_said: set[AlertKind] = set()  # of the present ones, whose end is then said too

    def raise_hang(self, ranks: list[int], text: str, place: str) -> None:
        """Show a hang. `place` tells it from an earlier one of the same ranks."""
        self._raise({"kind": "hang", "ranks": ranks, "text": text, "time": time.time()}, place)

    def clear_hang(self) -> None:
        self._clear("hang", "The gang moves again.")

    def set_stragglers(self, ranks: list[int], text: str) -> None:
        if ranks:
            self._raise({"kind": "straggler", "ranks": ranks, "text": text, "time": time.time()}, "")
        else:
            self._clear("straggler", "No rank is a straggler any more.")

    def set_debugger(self, ranks: list[int], text: str) -> None:
        """Record the ranks that are in the debugger. There is no notice, since `Debugging` has its own."""
        present = self._alerts.get("debugger")
        if not ranks:
            self._clear("debugger", "")
        elif not present or (present["ranks"], present["text"]) != (ranks, text):
            self._alerts["debugger"] = {"kind": "debugger", "ranks": ranks, "text": text, "time": time.time()}
            self._note_change()

    async def keep_storing(self) -> NoReturn:
        """Store each change until cancelled. An attempt with no alert costs no write."""
        stored: list[Alert] = []
        while True:
            await self._changes.until(lambda: list(self._alerts.values()) != stored)  # noqa: B023
            alerts = list(self._alerts.values())
            with ignoring(StoreError):
                await asyncio.to_thread(self._record.overwrite, {"attempt": self._attempt, "alerts": alerts})
                stored = alerts
            await asyncio.sleep(_PAUSE_SECONDS)

    def _raise(self, alert: Alert, place: str) -> None:
        kind = alert["kind"]
        is_present = kind in self._alerts and self._alerts[kind]["ranks"] == alert["ranks"]
        identity = (kind, tuple(alert["ranks"]), place)
        if not is_present and identity not in self._said:
            self._is_said.add(kind)
            self._say(alert_text(alert))
        self._said.add(identity)
        self._alerts[kind] = alert
        self._note_change()

    def _clear(self, kind: AlertKind, text: str) -> None:
        if self._alerts.pop(kind, None):
            if kind in self._is_said:
                self._is_said.remove(kind)
                self._say(text)
            self._note_change()

    def _note_change(self) -> None:
        shown = {rank: _SHOWN[kind] for kind in _SHOWN if kind in self._alerts for rank in self._alerts[kind]["ranks"]}
        for rank in self._ranks:
            rank.alert = shown.get(rank.number, "")
        self._changes.notify()
