"""Keeps a task off bad nodes: those that `gang/bad_nodes.py` has judged so, and those that fail the user's check.

The leader gives no rank to a slot on such a node, and asks the launcher to put its pod elsewhere. A pod that has a rank
stays until its attempt ends.

A check that fails everywhere is itself at fault. So if it has passed on no node, its failure on a second one fails the
task, and no node stays blamed. A check can also break later. So a pod that fails it on one node after another, with no
pass in between, stops moving, and those nodes are cleared. The task fails if it cannot do without that pod.
"""

import asyncio
from collections.abc import Iterable

from gangflow.core.aio import Background, Changes
from gangflow.core.causes import Cause
from gangflow.core.debug import ignoring
from gangflow.core.gang import TaskSpec, sizes_of
from gangflow.core.records import Verdict
from gangflow.exception import StoreError
from gangflow.gang import policy, protocol
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.bad_nodes import Judgement, Move
from gangflow.gang.leader.channel import Channel
from gangflow.gang.leader.membership import Membership, Slot
from gangflow.store import left_nodes
from gangflow.store.runs import RunRecords

_FAILED_CHECK = "its node check failed"
_RELOCATING_SECONDS = 120.0  # that a gang which could go on without a pod waits for that pod to move
_MOST_NODES_IN_A_ROW = 5  # on which one pod may fail the check
_UNRUNNABLE = (126, protocol.NO_COMMAND)


class NodeGuard:
    """Decides which nodes one task may use."""

    def __init__(
        self,
        config: AgentConfig,
        task_spec: TaskSpec,
        membership: Membership,
        channel: Channel,
        changes: Changes,
        background: Background,
    ) -> None:
        self._config = config
        self._task_spec = task_spec
        self._task = task_spec["task"]
        self._membership = membership
        self._channel = channel
        self._changes = changes
        self._background = background
        self._records: RunRecords | None = None
        self._judgement = Judgement({}, None)
        self._failed_checks: set[str] = set()  # nodes
        self._rows: dict[int, list[str]] = {}  # by slot, the nodes where it has failed the check since any pass
        self._checking: set[Slot] = set()
        self._passed: set[Slot] = set()
        self._has_passed = False  # on any node, under any leader
        self._judging = asyncio.Lock()
        self._leaving: set[Slot] = set()
        self.failure: Cause | None = None  # why the task cannot go on

    @property
    def move(self) -> Move | None:
        return self._judgement.move

    def admits(self, first: Slot) -> bool:
        """Return whether the pod that has this first slot may have ranks. None may while the leader's is leaving."""
        if first in self._leaving or self._is_bad(first.node) or self._membership.own in self._leaving:
            return False
        return "node_check" not in self._task_spec or first in self._passed

    async def begin(self, records: RunRecords, verdicts: list[Verdict]) -> None:
        """Recall what earlier leaders have found, and have the pods checked."""
        self._has_passed = bool(verdicts)
        if "node_check" in self._task_spec:
            for left in await asyncio.to_thread(left_nodes.of_run, records):
                if left["task"] == self._task and left["why"].startswith(_FAILED_CHECK):
                    self._failed_checks.add(left["node"])
        self._records = records
        self._judgement = policy.judge_nodes(verdicts[:-1])
        await self.review(verdicts)
        for slot in self._membership.all():
            self.on_joined(slot)

    def on_joined(self, slot: Slot) -> None:
        if not self._records or slot.index % self._task_spec["nproc"] or slot in self._checking | self._passed:
            return
        if self._is_bad(slot.node):
            self._leave([slot])
        elif "node_check" in self._task_spec:
            self._checking.add(slot)
            slot.connection.send({"op": "check_node", "task_spec": self._task_spec})

    def on_checked(self, slot: Slot, result: protocol.NodeChecked) -> None:
        if slot not in self._checking:
            return
        self._checking.remove(slot)
        if result["code"] == 0:
            self._passed.add(slot)
            self._has_passed = True
            self._rows.clear()
        else:
            self._background.start(self._on_failed_check(slot, result))

    async def review(self, verdicts: list[Verdict]) -> None:
        """Judge the nodes anew after a verdict, and record and say what has changed."""
        before = self._judgement.left
        self._judgement = policy.judge_nodes(verdicts)
        left = self._judgement.left
        for node in sorted(before.keys() - left.keys()):
            self._channel.notice(f"The node {node} was not to blame: the gang has failed in the same way without it.")
            await self._withdraw([node])
        for node in sorted(left.keys() - before.keys()):
            why = _describe(left[node], verdicts)
            if await self._record(node, why):
                self._channel.notice(f"The gang leaves the node {node}: {why}. That costs no retries.")

    def forget_move(self) -> None:
        """Leave the ranks where they are, as the code that failed there has been updated."""
        self._judgement = self._judgement._replace(move=None)

    def leave_bad_nodes(self) -> None:
        """Have the pods on bad nodes replaced. Call it between attempts."""
        self._leave(slot for slot in self._membership.all() if self._is_bad(slot.node))

    async def relocate(self, move: Move) -> None:
        """Give ranks that are to move a new pod, as the gang has none on another node.

        That takes a launcher. A gang that is to be held keeps its pods, since it might not get their room back.
        """
        failed = [slot for slot in self._membership.all() if slot.about.get("kubernetes-pod-name") == move.pod]
        if not failed or not self._channel.is_open or self._task_spec["policy"].get("hold"):
            return
        slot = failed[0]
        rank = move.number * self._task_spec["nproc"]
        self._channel.notice(f"Rank {rank} gets a new pod, away from {move.node} if there is room.")
        self._leave([slot], is_bad=False)

        def is_back() -> bool:
            return any(other.index == slot.index and other is not slot for other in self._membership.all())

        await self._changes.until(is_back, _RELOCATING_SECONDS)

    def _is_bad(self, node: str) -> bool:
        return node in self._judgement.left or node in self._failed_checks

    def _leave(self, slots: Iterable[Slot], is_bad: bool = True) -> None:
        for slot in slots:
            if slot.index % self._task_spec["nproc"] == 0 and slot not in self._leaving:
                self._leaving.add(slot)
                self._background.start(self._channel.rpc.call({"call": "leave", "agent": slot.id, "is_bad": is_bad}))

    async def _on_failed_check(self, slot: Slot, result: protocol.NodeChecked) -> None:
        code = result["code"]
        why = f"{_FAILED_CHECK} with exit code {code}" if code is not None else f"{_FAILED_CHECK}, as it never ended"
        output = f":\n{result['output']}" if result["output"] else ""
        await self._changes.until(lambda: self._has_passed or all(other.is_gone for other in self._checking))
        async with self._judging:
            if not self.failure:
                await self._judge_check(slot, code, why, output)
        self._changes.notify()

    async def _judge_check(self, slot: Slot, code: int | None, why: str, output: str) -> None:
        is_second = bool(self._failed_checks - {slot.node})
        is_unsound = not self._has_passed and (is_second or code in _UNRUNNABLE)
        row = self._rows.setdefault(slot.index, [])
        row.append(slot.node)
        if is_unsound or not self._config.host.is_remote:
            where = ", and passed on no node" if is_second else ""
            await self._withdraw(sorted(self._failed_checks))
            self.failure = {"kind": "node_check", "node": slot.node, "message": f"{why}{where}{output}"}
        elif len(row) >= _MOST_NODES_IN_A_ROW:
            await self._stop_moving(slot, row, f"{why}, on {len(row)} nodes in a row{output}")
        else:
            self._failed_checks.add(slot.node)
            if await self._record(slot.node, why):
                self._channel.notice(f"The gang leaves the node {slot.node}: {why}{output or '.'}")
            self._leave([slot])

    async def _stop_moving(self, slot: Slot, nodes: list[str], why: str) -> None:
        blamed = self._failed_checks.intersection(nodes)
        self._failed_checks -= blamed
        await self._withdraw(sorted(blamed))
        stopped = sum(len(row) >= _MOST_NODES_IN_A_ROW for row in self._rows.values())
        if stopped > sizes_of(self._task_spec).optional:
            self.failure = {"kind": "node_check", "node": slot.node, "message": why}
        else:
            self._channel.notice(f"The gang goes on without one pod, and blames no node: {why}")

    async def _record(self, node: str, why: str) -> bool:
        """Return whether it is news. The task goes on without the record, if it must."""
        assert self._records
        with ignoring(StoreError):
            return await asyncio.to_thread(left_nodes.note, self._records, self._task, node, why)
        return True

    async def _withdraw(self, nodes: Iterable[str]) -> None:
        assert self._records
        for node in nodes:
            with ignoring(StoreError):
                await asyncio.to_thread(left_nodes.withdraw, self._records, self._task, node)
            self._background.start(self._channel.rpc.call({"call": "return", "node": node}))


def _describe(attempts: list[int], verdicts: list[Verdict]) -> str:
    """Say why a node is left, with none of the task's own text, since everyone who has the store can list it."""
    causes = [verdicts[attempt]["cause"] for attempt in attempts]
    numbers = ", ".join(str(attempt + 1) for attempt in attempts)
    which = f"attempts {numbers}" if len(attempts) > 1 else f"attempt {numbers}"
    if any(cause and cause["kind"] == "hardware" for cause in causes):
        return f"{which} failed there, with a hardware error"
    return f"{which} failed there, whichever rank it had"
