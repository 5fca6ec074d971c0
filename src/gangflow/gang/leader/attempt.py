"""One attempt of a whole gang, as its leader runs it.

1. Prepare: each member is told its rank, and starts a task process. The start record is written meanwhile.
2. Barrier: when every rank is ready, and a script's folders are restored, all are told to go.
3. Watch: until all have ended, one has failed, the attempt is halted, or it has timed out, stalled or deadlocked.
4. Settle: after a failure the leader listens for a moment, since the first to speak is not always the first to fail.
5. Stop: the ranks that still run are stopped, and a script's last cut is taken.
6. Verdict: `gang/leader/verdict.py` works it out, and the leader stores it.

Invariants:

- No user's step runs before every rank is ready and the start record is this leader's.
- The slots and their ranks are fixed. An agent that joins meanwhile waits for the next attempt.
- A rank keeps its first cause. Only the guess at why an agent was lost gives way, to what the launcher knows.
- A rank that has ended can fail in one way only: its agent is lost with files that are not yet stored.
- There is no verdict until every rank has ended, so two attempts never run side by side in one agent.
"""

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from gangflow.core import debug
from gangflow.core.aio import Changes, cancel, first_of, now
from gangflow.core.causes import COLLECTIVE_FAILURES, Cause, advice_for
from gangflow.core.events import Rank
from gangflow.core.gang import TaskSpec
from gangflow.core.records import Placed, Verdict
from gangflow.exception import GangflowError, StoreError
from gangflow.gang import barrier, policy, protocol
from gangflow.gang.leader.alerts import Alerts
from gangflow.gang.leader.channel import Channel
from gangflow.gang.leader.debugging import Debugging
from gangflow.gang.leader.dismissal import Dismissal
from gangflow.gang.leader.membership import Membership, Slot
from gangflow.gang.leader.metrics import AttemptMetrics
from gangflow.gang.leader.ranks import RankRun, Ranks, RankState
from gangflow.gang.leader.stalls import Stall, Stalls
from gangflow.gang.leader.timing import Timer
from gangflow.gang.leader.verdict import Findings, placement_of, usage_of, verdict_of
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.gang.leader.cuts import Cutter

_ALARM_SECONDS = 3.0  # from TimeoutException to SIGTERM
_MEMBER_DOWN_SECONDS = 10.0  # a pod's status follows its death by a moment
_SLOW_SECONDS = 15.0  # a longer wait at the barrier is explained
_UNSEEN_ENDS = ("agent_lost", "node_lost")


class Attempt:
    """Runs one attempt on these slots, which are by rank. A script has a `cutter`, for its durable folders."""

    def __init__(
        self,
        task_spec: TaskSpec,
        number: int,
        slots: list[Slot],
        membership: Membership,
        channel: Channel,
        changes: Changes,
        cutter: "Cutter | None",
        timer: Timer,
        records: RunRecords,
    ) -> None:
        self._task_spec = task_spec
        self._number = number
        self._membership = membership
        self._channel = channel
        self._changes = changes
        self._cutter = cutter
        self._timer = timer
        self._metrics = AttemptMetrics(records, task_spec["task"], number, channel)
        self._ranks = Ranks(task_spec, slots)
        self._alerts = Alerts(number, self._ranks, records.alerts[task_spec["task"]], self._say_alert)
        self.debugging = Debugging(task_spec, number, self._ranks, channel, changes, self._alerts)
        self._findings = Findings()
        self.least_settling = 0.0  # seconds
        self._stalls = Stalls(task_spec, self._ranks, timer, self._alerts)
        self._is_stopping = False
        self._dismissal = Dismissal(self._ranks, self._say_alert)
        self._began = now()
        self._released: float | None = None
        self._heard = dict.fromkeys(slots, self._began)  # each one's last heartbeat
        self._fault: float | None = None  # the last sign of life of a gang that has failed

    @property
    def has_folders(self) -> bool:
        return self._cutter is not None

    def placement(self, verdict: Verdict) -> Placed:
        return placement_of(self._task_spec, self._ranks, verdict["cause"])

    def rank_views(self) -> list[Rank]:
        first, *others = (rank.view(self._is_stopping) for rank in self._ranks)
        return [first._replace(progress=self._metrics.progress()), *others]

    async def run(self, claim: Awaitable[bool], is_last_try: bool, waiting_since: float) -> Verdict | None:
        """Return the verdict, or None if `claim` finds that another leader has written the start record."""
        addresses = [rank.slot.address for rank in self._ranks]
        held = [rank.slot.rank_ports for rank in self._ranks]
        with barrier.rank_variables(self._task_spec, self._number, addresses, held) as variables:
            for rank in self._ranks:
                self._prepare(rank, is_last_try, variables[rank.number])
            is_ours = await self._claim(claim)
            if is_ours:
                await first_of(self._run_ranks(), self._timer.keep_storing(), self._alerts.keep_storing())
            else:
                await self._run_ranks()
        if not is_ours:
            return None
        await self._metrics.finish()
        await self._explain_lost_agents()
        self._findings.at_fault = self._stalls.at_fault()
        verdict = verdict_of(self._task_spec, self._number, self._ranks, self._findings)
        verdict["usage"] = usage_of(self._ranks, waiting_since, self._began, self._released or now(), now())
        if self._cutter:
            await self._add_folders(verdict, self._cutter, is_last_try)
        verdict["timing"] = self._timer.timing(verdict["usage"]["code"])
        cause = verdict["cause"]
        if cause:
            debug.log("attempt %d has failed: %s, of rank %s", self._number, cause["kind"], cause.get("rank"))
        else:
            debug.log("attempt %d has succeeded", self._number)
        return verdict

    def halt(self, why: str) -> None:
        debug.log("attempt %d is halted: %s", self._number, why)
        if not self._findings.halted:
            self._findings.halted = {"kind": "stopped", "message": why}
        self._changes.notify()

    def grow(self, nodes: int) -> None:
        """End the attempt so that the next can use that many nodes, unless it is about to end or is being debugged."""
        if self._ranks.all_in(RankState.RUNNING) and not self.debugging.is_active:
            self.interrupt({"kind": "resized", "message": f"the gang grows to {nodes} nodes"})

    def interrupt(self, cause: Cause) -> None:
        """Stop the ranks with their grace period. An attempt that is ending keeps its reason, and awaits no prompt."""
        if self._is_over() or self._findings.overdue:
            self.debugging.close()
        else:
            self._findings.halted = cause
        self._changes.notify()

    # What the members say and do.

    def on_rank_report(self, slot: Slot, report: protocol.RankReport) -> None:
        rank = self._live_rank(slot)
        if not rank:
            return
        match report["op"]:
            case "ready":
                self._ranks.advance(rank, RankState.READY)
            case "saving":
                self._ranks.advance(rank, RankState.SAVING)
                self._dismissal.begin_if_due()
            case "lingering":
                self._ranks.advance(rank, RankState.LINGERING)
                self._say_waiting(
                    f"the step has returned, and a thread, a process or an exit hook keeps rank {rank.number} running"
                )
            case "activity":
                rank.bar = report["bar"]
                rank.uploaded = report["uploaded"]
            case "checkpointed":
                self._on_checkpoint(rank, report)
            case "in_debugger":
                self.debugging.on_report(rank, report["stops"])
            case "metrics":
                if self._metrics.hear(rank.number, report):
                    self._stalls.progress.note_step()
            case "sample":
                self._stalls.on_sample(rank.number, report)
            case "failed":
                self._dismissal.on_failure(rank, report["cause"])
                self._ranks.fail(rank, report["cause"])
            case "done":
                self._on_done(rank, report)
            case _:
                protocol.unknown(report)

    def on_disk_report(self, slot: Slot, report: protocol.DiskReport) -> None:
        if self._cutter:
            self._cutter.hear(slot, report)

    def on_heartbeat(self, slot: Slot, status: protocol.MemberStatus) -> None:
        """Note progress. The slot still holds the status before this one."""
        self._heard[slot] = now()
        rank = self._live_rank(slot)
        if rank:
            self._stalls.on_heartbeat(rank.number, slot.status, status)

    def on_terminating(self, slot: Slot) -> None:
        rank = self._live_rank(slot)
        if rank:
            self._ranks.fail(rank, {"kind": "pod_deleted", "message": "its agent was told to end"}, is_guess=True)
        elif slot is self._membership.own and not self._ranks.of(slot) and not self._is_over():
            self._findings.halted = {"kind": "pod_deleted", "message": "its leader, which has no rank, was told to end"}

    def on_gone(self, slot: Slot) -> None:
        rank = self._ranks.of(slot)
        if not rank:
            return
        cause: Cause
        if rank.has_ended:
            if self._cutter and self._cutter.has_unstored(slot):
                cause = {"kind": "node_lost", "message": "it was lost before its files were stored"}
                self._ranks.fail(rank, cause, is_guess=True)
        elif slot.connection.fell_silent:
            if not self._is_stopping:
                self._note_fault(self._heard[slot])
            self._ranks.fail(rank, {"kind": "node_lost", "message": "its heartbeat stopped"})
        else:
            self._ranks.fail(rank, {"kind": "agent_lost", "message": "its agent died without a word"}, is_guess=True)
        self._ranks.advance(rank, RankState.ENDED)
        self._dismissal.on_lost(rank)

    def _live_rank(self, slot: Slot) -> RankRun | None:
        rank = self._ranks.of(slot)
        return rank if rank and not rank.has_ended else None

    def _on_checkpoint(self, rank: RankRun, report: protocol.Checkpointed) -> None:
        self._stalls.progress.note_training()
        if report["shard"]:
            self._timer.note_shard(rank.number, report["digest"], report["shard"], self._task_spec["size"])
        else:
            self._timer.note_checkpoint(report["digest"], rank.number)

    def _on_done(self, rank: RankRun, done: protocol.Done) -> None:
        self._ranks.advance(rank, RankState.ENDED)
        self._dismissal.on_done(rank)
        self._stalls.progress.note_end(rank.number)
        rank.bar = ""
        rank.uploaded = 0
        rank.usage = done["usage"]
        rank.result = done["result"]
        if rank.result:
            rank.result["metadata"] = self._membership.metadata(rank.slot)
        if self._cutter:
            self._cutter.note_done(rank.number)

    # The steps of an attempt.

    def _prepare(self, rank: RankRun, is_last_try: bool, variables: protocol.RankVariables) -> None:
        prepare: protocol.Prepare = {
            "op": "prepare",
            "task_spec": self._task_spec,
            "attempt": self._number,
            "rank": rank.number,
            "is_last_try": is_last_try,
            "variables": variables,
        }
        rank.slot.connection.send(prepare)

    async def _claim(self, claim: Awaitable[bool]) -> bool:
        """Wait for the start record. Returns False if it is another leader's."""
        try:
            is_ours = await claim
        except GangflowError as error:
            self._halt_for_store(str(error))
            return True
        if not is_ours:
            self.halt("another leader has taken over")
        return is_ours

    async def _run_ranks(self) -> None:
        await self._wait_at_barrier()
        if self._cutter:
            await self._run_with_folders(self._cutter)
        else:
            await self._run_plain()

    async def _wait_at_barrier(self) -> None:
        """Wait until no rank is loading, for a limited time: importing a flow can hang as any code can."""

        def is_through() -> bool:
            return self._is_over() or not self._ranks.any_in(RankState.LOADING)

        def loading() -> list[int]:
            return [rank.number for rank in self._ranks if rank.state is RankState.LOADING]

        limit = self._task_spec["policy"]["start_timeout"]
        if await self._changes.until(is_through, min(limit, _SLOW_SECONDS)):
            return
        if not self.debugging.is_active:
            self._say_waiting(f"ranks {loading()[:8]} are still loading the code")
        if not await self.debugging.until(is_through, limit - _SLOW_SECONDS):
            message = f"it was still loading the code after {limit:g} s"
            self._ranks.fail(self._ranks[loading()[0]], {"kind": "start_timeout", "message": message})

    async def _run_plain(self) -> None:
        if not self._is_over():
            self._open_barrier()
            await self._watch()
        await self._settle()
        self._stop()
        await self._changes.until(self._all_ended)

    def _open_barrier(self) -> None:
        debug.log("attempt %d: all ranks are ready, and the barrier opens", self._number)
        self._released = now()
        self._timer.note_release()
        for rank in self._ranks:
            self._ranks.advance(rank, RankState.RUNNING)
            environment = self._cutter.variables(rank.number) if self._cutter else {}
            rank.slot.connection.send({"op": "go", "environment": environment})
        nodes = [rank.slot.node for rank in self._ranks]
        task = self._task_spec["task"]
        self._channel.emit({"kind": "started", "task": task, "attempt": self._number, "nodes": nodes})

    async def _watch(self) -> None:
        """Return when the attempt is over, or has gone on or stood still for too long."""
        limit = self._task_spec["policy"]["timeout"]
        stall: Stall | None = await first_of(self._until_over(limit), self._stalls.until_stalled())
        if self._is_over():
            return
        if stall:
            await self._note_overdue(stall.cause)
            self._note_fault(stall.since)
            return
        await self._note_overdue({"kind": "timeout", "message": f"the step timed out after {limit:g} s"})
        self._send_to_live_ranks({"op": "alarm"})
        self._dismissal.on_timeout()
        await self._changes.until(self._is_over, _ALARM_SECONDS)
        await self._changes.until(lambda: self._is_over() or not self._ranks.all_returned())

    async def _until_over(self, limit: float | None) -> None:
        """Wait until the attempt is over, or has run for `limit` seconds outside the debugger."""
        began = now() - self.debugging.paused_seconds()
        while not await self._changes.until(self._is_over, 0.1 if limit else None):
            if limit and now() - self.debugging.paused_seconds() - began > limit:
                return

    async def _note_overdue(self, cause: Cause) -> None:
        debug.log("attempt %d is overdue: %s", self._number, cause["message"])
        stacks = await self._membership.stacks()
        if not self._ranks.failed:
            self._findings.overdue = {"rank": policy.straggler(stacks) if stacks else 0, **cause, "stacks": stacks}

    async def _settle(self) -> None:
        """After a failure, wait for the other ranks' own reports before they are stopped."""
        if self._ranks.failed or self._findings.halted or self._findings.overdue:
            self._note_fault(now())
        if not self._ranks.failed or self._findings.halted:
            return
        await self.debugging.hold(lambda: self._findings.halted)
        began = now()
        has_collectives = self._stalls.progress.has_had_collectives
        while not all(rank.cause or rank.has_ended for rank in self._ranks):
            if now() - began >= max(policy.settling_time(self._ranks.causes(), has_collectives), self.least_settling):
                break
            await asyncio.sleep(0.01)
        if policy.culprit(self._ranks.causes())["kind"] in COLLECTIVE_FAILURES:
            await self._stalls.look_at_survivors()
            self._findings.stacks = await self._membership.stacks()

    def _note_fault(self, moment: float) -> None:
        if self._fault is None or moment < self._fault:
            self._fault = moment

    def _stop(self) -> None:
        self._is_stopping = True
        self._dismissal.close()
        self.debugging.close()
        overdue = self._findings.overdue
        self._timer.note_stop(self._fault, is_stalled=bool(overdue and overdue["kind"] in policy.STALLS))
        self._send_to_live_ranks({"op": "stop"})

    async def _explain_lost_agents(self) -> None:
        """Replace each guessed cause by what the launcher knows, if it says so soon."""
        lost = [rank for rank in self._ranks.failed if rank.is_cause_guessed]
        known = self._membership.down_causes

        def has_heard_all() -> bool:
            return not self._channel.is_open or all(rank.slot.id in known for rank in lost)

        await self._changes.until(has_heard_all, _MEMBER_DOWN_SECONDS)
        for rank in lost:
            assert rank.cause
            rank.cause = policy.with_memory(known.get(rank.slot.id, rank.cause), rank.slot.status)

    # The same steps for a script, whose folders are cut meanwhile.

    async def _run_with_folders(self, cutter: "Cutter") -> None:
        if not self._is_over():
            await first_of(self._restore(cutter), self._changes.until(self._is_over))
        cutting = None
        try:
            if not self._is_over():
                self._open_barrier()
                cutting = asyncio.create_task(cutter.keep_cutting())
                await first_of(self._watch(), _failure_of(cutting))
            cutter.pause()
            await self._settle()
            if cutting and not self._all_ended():
                await cutter.note_stop()
            self._stop()
            await self._take_last_cut(cutter, cutting)
            await self._changes.until(self._all_ended)
        finally:
            if cutting:
                await cancel([cutting])

    async def _restore(self, cutter: "Cutter") -> None:
        try:
            if not await cutter.restore():
                await self._changes.until(self._is_over)
        except StoreError as error:
            self._halt_for_store(f"its folders cannot be restored: {error}")

    async def _take_last_cut(self, cutter: "Cutter", cutting: Awaitable[None] | None) -> None:
        """Take the last cut. Others go on while ranks stop, since one may hang until the leader's own pod is gone."""
        from gangflow.gang.durable.tracker import Ending  # which no flow needs

        own = self._membership.own
        other_disks = [disk for disk in cutter.disks() if self._ranks[disk[0]].slot is not own]

        def has_ended(disk: range) -> bool:
            return all(self._ranks[number].has_ended for number in disk)

        def is_due() -> bool:
            if self._all_ended() or any(self._ranks[disk[0]].slot.is_gone for disk in other_disks):
                return True
            if own and own.is_terminating:
                return False
            return any(self._ranks[disk[0]].slot.is_terminating and has_ended(disk) for disk in other_disks)

        def ending(disk: range) -> Ending | None:
            if not has_ended(disk):
                return None
            has_failed = bool(self._ranks.failed or self._findings.halted)
            return Ending(has_failed, any(_was_killed(self._ranks[number]) for number in disk))

        if cutting:
            await self._changes.until(is_due)
            cutter.stop_cutting()
            await cutting
        try:
            await cutter.finish(ending)
        except StoreError as error:
            debug.log("attempt %d has no last cut: %s", self._number, error)
            if not self._ranks.failed:
                self._halt_for_store(str(error))

    async def _add_folders(self, verdict: Verdict, cutter: "Cutter", is_last_try: bool) -> None:
        """Add which state was restored, and advice if a rank has missed a file."""
        restored = cutter.restored()
        if restored:
            verdict["restored"] = restored
        if verdict["cause"]:
            verdict["cause"] = await cutter.explain(verdict["cause"])
            if "advice" in verdict["cause"] and not is_last_try:  # there may be no report to give it in
                self._channel.notice(advice_for(verdict["cause"], has_retries=True, is_script=True))

    def _halt_for_store(self, message: str) -> None:
        debug.log("attempt %d is halted by the store: %s", self._number, message)
        self._findings.halted = {"kind": "store", "message": message}

    def _all_ended(self) -> bool:
        return self._ranks.all_in(RankState.ENDED)

    def _is_over(self) -> bool:
        return bool(self._ranks.failed or self._findings.halted) or self._all_ended()

    def _send_to_live_ranks(self, message: protocol.Alarm | protocol.Stop) -> None:
        for rank in self._ranks:
            if not rank.has_ended:
                rank.slot.connection.send(message)

    def _say_alert(self, text: str) -> None:
        self._channel.emit({"kind": "notice", "task": self._task_spec["task"], "text": text})

    def _say_waiting(self, text: str) -> None:
        self._channel.emit({"kind": "waiting", "task": self._task_spec["task"], "text": text})


def _was_killed(rank: RankRun) -> bool:
    if not rank.cause:
        return False
    return rank.cause.get("exit_code", 0) > 128 or rank.cause["kind"] in _UNSEEN_ENDS


async def _failure_of(task: "asyncio.Task[None]") -> None:
    """Raise what a task that should not end raises. Cancelling this leaves it running."""
    await asyncio.shield(task)
