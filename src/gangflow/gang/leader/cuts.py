"""The leader's side of a script's durable folders, through one attempt: restore them, take cuts, and take the last.

Each disk looks at its folders and reports a version, which changes with everything but a log's growth. A cut is:

1. Wait until a disk has changes, all have been quiet for a moment, and no file is being written.
2. Each disk looks. When all have, each pins its changed files. When all have, each looks again.
3. If no version has changed in between, all held those files at one instant. A file that is rewritten many times a
   second would never allow that, so after a few tries it is taken as it was pinned, and the rest must stand still.
4. Each uploads, to its end, however far the script gets meanwhile. Then one record commits the cut for all.

One cut is under way at a time, and one that fails at any step leaves the last one as it was. A disk whose ranks have
ended changes no more, so the last cut needs no second look, and a pod that is being taken away can give its part and
go. `gangflow.gang.durable` has the rules that a cut keeps.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from gangflow.core import debug
from gangflow.core.aio import Changes, all_of, first_of
from gangflow.core.causes import Cause
from gangflow.core.folders import CHECKPOINTS, Durable
from gangflow.core.gang import TaskSpec
from gangflow.core.records import Restored, Verdict
from gangflow.exception import StoreError
from gangflow.gang import policy, protocol
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.durable import history, notices
from gangflow.gang.durable.checkpoints import Checkpoint, CheckpointFinder, ClaimWatcher
from gangflow.gang.durable.ledger import Committed, Ledger
from gangflow.gang.durable.node import LastPart
from gangflow.gang.durable.tracker import Ending
from gangflow.gang.leader.cut_schedule import CutSchedule
from gangflow.gang.leader.cut_warnings import CutWarnings
from gangflow.gang.leader.disks import DiskClient, raise_if_error
from gangflow.gang.leader.membership import Slot
from gangflow.gang.leader.timing import Timer
from gangflow.store.runs import RunRecords

Endings = Callable[[range], Ending | None]  # of the ranks on one disk; None until all have ended

_LOG_SECONDS = 1.0  # between cuts for logs and restless files alone
_LONGEST_PAUSE = 10.0
_RETRY_SECONDS = 2.0
_STRICT_TRIES = 10
_CLAIM_SECONDS = 1.0  # between listings of the folders on a claim, or more if that would take over 2% of the time
_REST_SECONDS = 1.0
_LOOK_SECONDS = 1.5  # for the disks to see which files are open, before the ranks are stopped


class Cutter:
    """Restores and stores the durable folders of one attempt. The first rank on each disk answers for that node."""

    def __init__(
        self,
        config: AgentConfig,
        task_spec: TaskSpec,
        records: RunRecords,
        verdicts: Sequence[Verdict],
        members: list[Slot],
        changes: Changes,
        say: Callable[[str], None],
        timer: Timer,
        on_save: Callable[[str], None],
    ) -> None:
        """`on_save` is told the name of the cut that is restored, and of the first cut of each later save."""
        self._config = config
        self._task_spec = task_spec
        self._records = records
        self._verdicts = list(verdicts)
        self._changes = changes
        self._say = say
        self._timer = timer
        self._on_save = on_save
        self._told_save: int | None = None
        self._durable: Durable = task_spec["work"]["durable"]
        self._ranks_per_disk = task_spec["nproc"] if config.host.is_remote else len(members)
        self._slots = dict(enumerate(members[:: self._ranks_per_disk]))  # by node
        self._nodes = {slot: node for node, slot in self._slots.items()}
        self._disks = DiskClient(self._slots, len(verdicts), changes, self._needed)
        self._settling_id = f"{len(verdicts)}-settling"
        self._schedule = CutSchedule(len(self._slots))
        self._warnings = CutWarnings(self._schedule, self._disks, say)
        self._done: set[int] = set()  # ranks
        self._settled: set[int] = set()  # nodes that have looked since their ranks ended
        self._last_parts: dict[int, LastPart] = {}  # kept, so that a second try needs no node that has gone since
        self._variables: dict[int, dict[str, str]] = {}
        self._ledger: Ledger
        self._claims: ClaimWatcher | None = None
        self._restored_save: int | None = None
        self._misses = 0  # tries in a row in which the files did not stand still
        self._has_named_duplicate = False
        self._is_paused = False
        self._is_stopping = False

    def disks(self) -> list[range]:
        """Return the ranks that share each disk."""
        return list(map(self._ranks_of, self._slots))

    def variables(self, rank: int) -> dict[str, str]:
        """Return the variables that tell a rank where its folders are."""
        return self._variables[rank // self._ranks_per_disk]

    def restored(self) -> Restored | None:
        """Return which save the attempt began from and whether it has made another, for its verdict."""
        if self._restored_save is None:
            return None
        return {"save": self._restored_save, "has_saved": self._ledger.has_saved}

    def hear(self, slot: Slot, message: protocol.DiskReport) -> None:
        """Record a disk's report."""
        node = self._nodes.get(slot)
        if node is None:
            return
        match message["op"]:
            case "disk_reply":
                response = message["payload"]
                if message["id"] == self._settling_id:
                    self._settled.add(node)
                else:
                    self._disks.on_reply(message)
                if response["reply"] == "looked" or response["reply"] == "pinned":
                    self._schedule.statuses[node] = response["status"]
            case "disk_status":
                self._schedule.statuses[node] = message["status"]
            case "disk_too_large":
                self._say(notices.too_large(message["name"]))
            case "disk_notice":
                self._say(message["text"])
            case _:
                protocol.unknown(message)

    def note_done(self, rank: int) -> None:
        """Record that a rank has ended. After a node's last, ask whether all of its files are stored."""
        node = rank // self._ranks_per_disk
        self._done.add(rank)
        is_leaders = self._slots[node].index == self._config.slot  # which nobody would be left to miss
        if not is_leaders and node in self._variables and self._done.issuperset(self._ranks_of(node)):
            self._disks.send(node, self._settling_id, {"call": "look"})

    def has_unstored(self, slot: Slot) -> bool:
        """Whether the loss of that member may have taken files with it."""
        node = self._nodes.get(slot)
        if node is None or node not in self._variables or node in self._last_parts:
            return False
        return node not in self._settled or self._schedule.has_changes(node)

    async def restore(self) -> bool:
        """Give every disk the state to start from. Return False if one was lost meanwhile."""
        attempt = len(self._verdicts)
        task = self._task_spec["task"]
        host = None if self._config.host.is_remote else self._slots[0].node
        ledger = await asyncio.to_thread(Ledger, self._records, task, attempt, self._durable["folders"], host)
        self._ledger = ledger
        if attempt:
            await self._take_last_cut(None)
            self._last_parts.clear()
        excused = policy.judge_nodes(self._verdicts).excused
        since = self._task_spec["policy"]["since"] if self._task_spec["program"].get("version") else 0
        of_this_code = self._verdicts[since:]  # older code's failures say nothing of a save
        state = history.choose(ledger.states, [each for each in of_this_code if each["attempt"] not in excused])
        ledger.build_on(state)
        last_seen = max((each.cut["time"] for each in ledger.states), default=0)
        cut = state.name if state else None
        debug.log("attempt %d starts from the cut %s, of %d stored", attempt, cut, len(ledger.states))

        def restore(node: int) -> protocol.RestoreRequest:
            return protocol.RestoreRequest(
                call="restore", node=node, nodes=len(self._slots), attempt=attempt, cut=cut, last_seen=last_seen
            )

        responses = await self._disks.call_each(restore)
        replies = {node: reply for node, reply in responses.items() if reply["reply"] == "restored"}
        if len(replies) < len(self._slots):
            return False
        self._variables = {node: reply["variables"] for node, reply in replies.items()}
        if host:
            self._warnings.where_the_copy_is = notices.stays_in(self._variables[0][CHECKPOINTS])
        if replies[0]["unfollowed"]:
            self._claims = await asyncio.to_thread(ClaimWatcher, replies[0]["unfollowed"])
        self._restored_save = state.cut["save"] if state else 0
        self._tell_save()
        if attempt or self._durable["has_origin"]:
            self._say(notices.restored(state, ledger.states, attempt, replies[0]["on_claims"]))
        for text in replies[0]["notices"]:
            self._say(text)
        if host and len(self._durable["folders"]) > 1:
            await self._announce(await asyncio.to_thread(ledger.mark_start), self._slots, is_last=False)
        return True

    async def keep_cutting(self) -> None:
        """Take cuts until `stop_cutting`, and then finish the one that is under way."""
        await first_of(self._keep_cutting(), self._warnings.watch_delay(), self._watch_claims())

    async def until_at_rest(self) -> None:
        """Return once no save seems to be under way, as one may have several files with pauses between them."""
        while True:
            checkpoints = self._timer.checkpoints
            await asyncio.sleep(_REST_SECONDS)
            await self._look_at_claims()
            statuses = self._schedule.statuses.values()
            is_saving = self._schedule.holds() or any(status["has_steady_changes"] for status in statuses)
            if not is_saving and not (self._claims and self._timer.checkpoints > checkpoints):
                return

    async def note_stop(self) -> None:
        """Let each disk see which files are open, before the ranks are signalled. Cuts then go on."""
        deadline = time.monotonic() + self._task_spec["policy"]["grace"]
        while True:
            asking = self._disks.call_all({"call": "note_stop", "may_wait": time.monotonic() < deadline})
            try:
                replies = await first_of(asking, asyncio.sleep(_LOOK_SECONDS, {}))
            except StoreError as error:
                debug.log("a disk could not note the stop: %s", error)  # the last cut meets it again, and reports it
                break
            if all(reply["is_ready"] for reply in replies.values()):
                break
            await asyncio.sleep(0.1)  # our signal would destroy the only copy of a file that is being rewritten
        self._is_paused = False
        self._changes.notify()

    def pause(self) -> None:
        """Take no cut until `note_stop`: a rank may have died in the middle of a file, and the disks do not know."""
        self._is_paused = True

    def stop_cutting(self) -> None:
        self._is_stopping = True
        self._changes.notify()

    async def finish(self, ending: Endings) -> None:
        """Take the attempt's last cut."""
        if self._restored_save is not None:
            await self._take_last_cut(ending)
        await self._look_at_claims()

    async def explain(self, cause: Cause) -> Cause:
        """Add advice, if the rank has missed a file that another node has."""
        paths = notices.missing_paths(cause)
        node = cause.get("rank", 0) // self._ranks_per_disk
        if len(self._slots) == 1 or not paths or self._restored_save is None:
            return cause
        advice = await self._disks.advise_on_missing(node, paths)
        return {**cause, "advice": advice} if advice else cause

    async def _keep_cutting(self) -> None:
        pause = 0.0
        last_cut = 0.0
        while await self._until_due(last_cut, pause):
            began = time.time()
            try:
                is_cut = await self._cut()
            except StoreError as error:
                self._warnings.fail(error)
                is_cut = False
            last_cut = time.time()
            if is_cut:
                pause = max(_LOG_SECONDS, min(last_cut - began, _LONGEST_PAUSE))
                self._warnings.recover()
            else:
                debug.log("no cut was taken: %s", self._warnings.trouble or "a node or the store has failed")
                wait = _RETRY_SECONDS if self._warnings.has_failed else 0.05
                await self._changes.until(lambda: self._is_stopping, wait)

    async def _until_due(self, last_cut: float, pause: float) -> bool:
        """Wait for a good moment for a cut. Return False once the attempt is stopping."""
        while not self._is_stopping:
            await self._changes.until(lambda: self._is_stopping or not self._is_paused)
            wait = self._schedule.seconds_to_wait(last_cut, pause)
            if wait is not None and wait <= 0 and not self._is_stopping:
                return True
            await self._until_news(wait)
        return False

    async def _until_news(self, seconds: float | None) -> None:
        statuses = dict(self._schedule.statuses)
        await self._changes.until(lambda: self._is_stopping or self._schedule.statuses != statuses, seconds)

    async def _cut(self) -> bool:
        """Try to take one cut, and return whether it was committed."""
        moment = time.time()
        if not await self._pin():
            self._misses += 1
            self._warnings.trouble = "the folders change too often"
            return False
        self._misses = 0
        self._warnings.trouble = None
        replies = await self._disks.call_all({"call": "upload"})
        if not replies:
            return False
        rewritten = [reply["name"] for reply in replies.values() if reply["reply"] == "changed"]
        if rewritten:
            self._warnings.trouble = f"{rewritten[0]} was rewritten during its upload"
            return False
        parts = {node: reply["part"] for node, reply in replies.items() if reply["reply"] == "uploaded"}
        committed = await asyncio.to_thread(self._ledger.commit, parts, moment)
        if committed:
            self._note_checkpoint()
            self._tell_save()
            await self._announce(committed, self._slots, is_last=False)
        return bool(committed)

    async def _pin(self) -> bool:
        """Have the disks pin their changes, and return whether they all held those at one instant."""
        before = await self._disks.call_all({"call": "look"})
        wait = self._schedule.seconds_to_wait(0, 0)
        if not before or wait is None or wait > 0:
            return False
        pinned = await self._disks.call_all({"call": "pin", "saved_at": self._schedule.saved_at()})
        if not pinned or not all(reply["is_pinned"] for reply in pinned.values()):
            return False
        after = await self._disks.call_all({"call": "look"})
        statuses = [reply["status"] for reply in before.values()]
        # One restless file is still exact. Several are not, and are put up with only for the sake of a real save.
        is_worth_it = sum(each["restless"] for each in statuses) <= 1 or any(s["has_steady_changes"] for s in statuses)
        version: Literal["version", "steady_version"] = "version"
        if self._misses >= _STRICT_TRIES and is_worth_it:
            version = "steady_version"
        return bool(after) and all(before[n]["status"][version] == after[n]["status"][version] for n in after)

    async def _announce(self, committed: Committed, nodes: Iterable[int], is_last: bool) -> None:
        """Tell the nodes of a commit."""
        if not self._has_named_duplicate:
            place = self._ledger.duplicate()
            if place:
                self._has_named_duplicate = True
                self._say(notices.duplicate(place))

        def request_for(node: int) -> protocol.CommitRequest:
            dropped = [owner.own_name for owner in committed.dropped if owner.node == node]
            return {
                "call": "commit",
                "cut": committed.name,
                "deleted": committed.deleted,
                "dropped": dropped,
                "is_last": is_last,
            }

        await all_of(self._disks.call(node, request_for(node)) for node in nodes)

    async def _take_last_cut(self, ending: Endings | None) -> None:
        """Take the last cut of this attempt, or with no `ending` of an earlier one.

        Pods hold the only copy, so they keep trying for as long as they may.
        """
        deadline = time.monotonic() + self._config.patience
        while True:
            try:
                return await first_of(self._conclude(ending), self._warnings.watch_delay())
            except StoreError as error:
                self._warnings.fail(error)
                if time.monotonic() > deadline:
                    raise StoreError(f"{error} {self._warnings.where_the_copy_is}".strip()) from None
                self._say(notices.waits_for_store(self._config.patience))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _conclude(self, ending: Endings | None) -> None:
        ledger = self._ledger
        parts = self._last_parts

        async def fetch(node: int) -> protocol.DiskResponse | None:
            ranks = self._ranks_of(node)
            await self._changes.until(lambda: not ending or ending(ranks))
            reply = await self._disks.call(node, {"call": "finish", "ending": ending(ranks) if ending else None})
            if reply and reply["reply"] == "finished":
                parts[node] = reply["last_part"]
            return reply

        for reply in await all_of(fetch(node) for node in self._slots.keys() - parts.keys()):
            if reply and reply["reply"] == "changed":
                raise StoreError(f"{reply['name']} is being rewritten by something other than the script.")
            raise_if_error(reply)
        if not parts:
            return
        if ending:
            lost = {node: self._schedule.has_changes(node) for node in self._needed() if node not in parts}
            is_whole = await asyncio.to_thread(ledger.conclude, parts, lost)
            self._note_checkpoint()
        else:
            is_whole = await asyncio.to_thread(ledger.conclude_earlier, list(parts.values()))
        torn = [name for part in parts.values() for name in part["torn"]]
        if torn or not is_whole:
            unprotected = [name for part in parts.values() for name in part["unprotected"]]
            self._say(notices.not_whole(torn, unprotected))
        await self._announce(Committed(None, [], []), parts, is_last=True)
        self._warnings.recover()

    async def _watch_claims(self) -> None:
        """Keep looking for checkpoints in the folders that are on a claim."""
        took = 0.0
        while self._claims:
            await asyncio.sleep(max(_CLAIM_SECONDS, 50 * took))
            began = time.monotonic()
            await self._look_at_claims()
            took = time.monotonic() - began
        await asyncio.Future()

    async def _look_at_claims(self) -> None:
        if self._claims:
            self._note(await asyncio.to_thread(self._claims.look), self._claims.finder)

    def _tell_save(self) -> None:
        base = self._ledger.base
        if base and base.cut["save"] != self._told_save:
            self._told_save = base.cut["save"]
            self._on_save(base.name)

    def _note_checkpoint(self) -> None:
        self._note(self._ledger.checkpoint, self._ledger.finder)
        self._ledger.checkpoint = None

    def _note(self, checkpoint: Checkpoint | None, finder: CheckpointFinder) -> None:
        for file in finder.take_small_files():
            self._timer.note_small_file(file.pattern, age=max(time.time() - file.time, 0))
        if checkpoint:
            self._timer.note_checkpoint(checkpoint.digest, age=max(time.time() - checkpoint.time, 0))

    def _ranks_of(self, node: int) -> range:
        return range(node * self._ranks_per_disk, (node + 1) * self._ranks_per_disk)

    def _needed(self) -> list[int]:
        """Return the nodes without which there is no cut."""
        return [node for node, slot in self._slots.items() if not slot.is_gone or self.has_unstored(slot)]
