"""Ends the ranks that do not decide an attempt's success, once those that do have returned.

Workers may finish first, for as long as their job allows. The servers are stopped after the last of them.
"""

import asyncio
from collections.abc import Callable

from gangflow.core.causes import Cause
from gangflow.gang import replicas
from gangflow.gang.leader.ranks import RankRun, Ranks, RankState

_RETURNED = (RankState.SAVING, RankState.LINGERING, RankState.ENDED)


class Dismissal:
    """The dismissed ranks of one attempt. `say` tells the user of one that does not end well."""

    def __init__(self, ranks: Ranks, say: Callable[[str], None]) -> None:
        self._ranks = ranks
        self._say = say
        self._has_begun = False
        self._is_closed = False
        self._finishing: set[int] = set()  # the workers that are still at work

    def begin_if_due(self) -> None:
        if self._has_begun or not self._ranks.dismissible or self._ranks.failed:
            return
        if not all(not rank.decides or rank.state in _RETURNED for rank in self._ranks):
            return
        self._has_begun = True
        for rank in self._ranks.dismissible:
            self._ranks.advance(rank, RankState.DISMISSED)
            if not rank.is_server and not rank.has_ended:
                self._finishing.add(rank.number)
                seconds = replicas.FINISHING_SECONDS if rank.finishing is None else rank.finishing
                asyncio.get_running_loop().call_later(seconds, self._on_slow_finish, rank, seconds)
        if not self._finishing:
            self._stop_servers()

    def on_failure(self, rank: RankRun, cause: Cause) -> None:
        if rank.state is RankState.DISMISSED and not rank.is_server and not cause.get("late"):
            self._say(f"Rank {rank.number} has failed after the job's success: {cause['message']}")

    def on_lost(self, rank: RankRun) -> None:
        if rank.number in self._finishing:
            self._say(f"Rank {rank.number} is lost after the job's success, before it has finished.")
        self.on_done(rank)

    def on_done(self, rank: RankRun) -> None:
        if rank.number in self._finishing:
            self._finishing.remove(rank.number)
            if not self._finishing:
                self._stop_servers()

    def on_timeout(self) -> None:
        for number in self._finishing:
            self._stop_unfinished(self._ranks[number], "the attempt has timed out after the job's success")

    def close(self) -> None:
        """Watch no longer for slow workers, as all ranks are told to stop."""
        self._is_closed = True

    def _stop_servers(self) -> None:
        for server in self._ranks.servers:
            if not server.has_ended:
                server.slot.connection.send({"op": "stop"})

    def _on_slow_finish(self, rank: RankRun, seconds: float) -> None:
        if rank.has_ended or self._is_closed:
            return
        why = f"it still runs {seconds:g} s after the job's success"
        if rank.finishing is None:
            self._say(f"The run waits for rank {rank.number}, as {why}. cleanPodPolicy: Running would stop it.")
        else:
            self._stop_unfinished(rank, why)

    def _stop_unfinished(self, rank: RankRun, why: str) -> None:
        self._say(f"Rank {rank.number} is stopped, as {why}.")
        rank.slot.connection.send({"op": "stop"})
