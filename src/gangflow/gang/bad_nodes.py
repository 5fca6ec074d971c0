"""Pure rules that tell a bad node from a bad rank, by a task's verdicts alone.

Here a *node* is a machine, and a *pod's number* is its place in an attempt, which decides its ranks.

1. A failure counts against the nodes whose ranks failed by themselves. If those are most of several nodes, it counts
   against none.
2. A node is a suspect when its failures in a row are unlikely to be chance, or one of them reads as hardware. The ranks
   that failed then *move* to another node for the next attempt.
3. If other ranks now fail on that node, while those that moved do not, the gang *leaves* it. Its attempts are excused.
4. Otherwise the fault has followed the rank, and nothing moves again before the next checkpoint.
5. If the gang leaves a node and fails in the same way elsewhere, with no checkpoint between, the node is cleared.
6. An update of the code clears the suspects, as their failures may have been the old code's.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gangflow.core.causes import Cause, forbids_retry
from gangflow.core.records import Placed, Verdict

# What a node can do to its ranks, and to no others.
_PLACEABLE = (
    "exception", "exit_code", "signal", "hardware", "cuda_out_of_memory", "agent_lost", "nccl_timeout",
    "collective_timeout",
)  # fmt: skip
_MISTAKES = re.compile(r"builtins\.(Syntax|Indentation|Name|UnboundLocal|Type|Attribute|Key|Index|ModuleNotFound)Error")
_CHANCE = 0.02  # below which failures that have checkpoints between them are not put down to chance
_TO_MOVE = 2  # failures in a row, with no checkpoint between them


class Move(NamedTuple):
    """The ranks of the pod with this number are to run on another node."""

    node: str
    number: int
    pod: str  # the name of the one that failed
    attempt: int  # in which it did
    is_free: bool  # it gets its attempt even if no retry is left


class Judgement(NamedTuple):
    """What a task's failures say of its nodes."""

    left: dict[str, list[int]]  # by node, the attempts that are put down to it
    move: Move | None

    @property
    def excused(self) -> set[int]:
        return {attempt for attempts in self.left.values() for attempt in attempts}


class _Failure(NamedTuple):
    attempt: int
    checkpoints: int  # the attempts up to this one that have made one
    cause: Cause
    placement: Placed

    @property
    def suspects(self) -> list[str]:
        """The nodes that it counts against."""
        nodes = self.placement["nodes"]
        failed = list(dict.fromkeys(nodes[number] for number in self.placement["failed"]))
        return failed if 2 * len(failed) <= max(len(set(nodes)), 2) else []


def may_be_the_nodes(cause: Cause) -> bool:
    """Return whether a node could be behind this cause. A stall counts only if the ranks stand in different places."""
    if "rank" not in cause or forbids_retry(cause) or _MISTAKES.fullmatch(cause.get("type", "")):
        return False
    if cause["kind"] == "stalled":
        return len(set(cause.get("stacks", {}).values())) > 1
    return cause["kind"] in _PLACEABLE


def signature(cause: Cause) -> tuple[str, str | None, int | None]:
    """Return a value that is equal for causes that are alike."""
    return cause["kind"], cause.get("type"), cause.get("exit_code")


def judge(verdicts: Sequence[Verdict], have_saved: Sequence[bool]) -> Judgement:
    """Judge the nodes. `have_saved` says for each attempt whether it has made a new checkpoint."""
    history = _History()
    for verdict, has_saved in zip(verdicts, have_saved, strict=True):
        cause = verdict["cause"]
        placement = verdict.get("placement")
        history.note_version(verdict.get("version", 0))
        if has_saved or not cause:
            history.note_progress(placement, cause)
        if cause and placement and placement["failed"]:
            history.note_failure(_Failure(verdict["attempt"], history.checkpoints, cause, placement))
        elif has_saved:
            history.move = None  # the ranks have trained where they are
    return Judgement(history.left, history.move)


class _History:
    """Goes through a task's attempts in order."""

    def __init__(self) -> None:
        self.left: dict[str, list[int]] = {}
        self.move: Move | None = None
        self.checkpoints = 0
        self._version = 0  # of the code
        self._rows: dict[str, list[_Failure]] = {}  # by node, the last failures in a row
        self._unconfirmed: dict[str, _Failure] = {}  # by node that was left since the last checkpoint, its last failure
        self._has_moved = False  # since the last checkpoint, and since a node was last left

    def note_version(self, version: int) -> None:
        if version != self._version:
            self._version = version
            self.move = None
            self._rows = {}
            self._has_moved = False

    def note_progress(self, placement: Placed | None, cause: Cause | None) -> None:
        self.checkpoints += 1
        move = self.move
        is_untried = move and placement and move.node not in placement["nodes"]  # no other rank was there
        has_followed = cause and cause["kind"] == "hardware"
        if move and is_untried and not has_followed and _has_hardware(self._rows[move.node]):
            self._leave(move.node, self._rows[move.node])
        self._unconfirmed = {}
        self._has_moved = False

    def note_failure(self, failure: _Failure) -> None:
        self._clear_nodes(failure)
        self._rows = {node: [*self._rows.get(node, ()), failure] for node in failure.suspects}
        move = self.move
        self.move = None
        if move:
            evidence = _evidence(move.node, self._rows[move.node]) if move.node in self._rows else []
            if evidence and _has_stayed(move, evidence):
                self._leave(move.node, evidence)
                return
        if not self._has_moved:
            self._choose_move(failure)

    def _choose_move(self, failure: _Failure) -> None:
        nodes = failure.placement["nodes"]
        for node, row in self._rows.items():
            if _is_suspect(node, row):
                number = next(number for number in failure.placement["failed"] if nodes[number] == node)
                is_free = _has_hardware(row[-1:]) or len(set(nodes)) > 1
                self.move = Move(node, number, failure.cause.get("pod", ""), failure.attempt, is_free)
                self._has_moved = True
                return

    def _leave(self, node: str, evidence: list[_Failure]) -> None:
        self.left[node] = [failure.attempt for failure in evidence]
        self._unconfirmed[node] = evidence[-1]
        del self._rows[node]
        self.move = None
        self._has_moved = False

    def _clear_nodes(self, failure: _Failure) -> None:
        """Clear the nodes that were left in vain. A second bad node, which failed beside the first, clears none."""
        for node, last in list(self._unconfirmed.items()):
            is_alike = signature(failure.cause) == signature(last.cause)
            if is_alike and set(last.suspects).isdisjoint(failure.suspects):
                del self.left[node]
                del self._unconfirmed[node]
                self._has_moved = True


def _has_hardware(failures: list[_Failure]) -> bool:
    return any(failure.cause["kind"] == "hardware" for failure in failures)


def _since_checkpoint(row: list[_Failure]) -> list[_Failure]:
    return [failure for failure in row if failure.checkpoints == row[-1].checkpoints]


def _is_no_chance(node: str, row: list[_Failure], repeats: int) -> bool:
    """Return whether failures that strike any pod would hardly return to this node so many times."""
    nodes = row[-1].placement["nodes"]
    return repeats >= _TO_MOVE and (nodes.count(node) / len(nodes)) ** repeats <= _CHANCE


def _is_suspect(node: str, row: list[_Failure]) -> bool:
    """Return whether one more failure there would be evidence enough."""
    return _has_hardware(row[-1:]) or len(_since_checkpoint(row)) >= _TO_MOVE or _is_no_chance(node, row, len(row))


def _evidence(node: str, row: list[_Failure]) -> list[_Failure]:
    """Return those of a suspect's failures in a row that are the node's, if the last has stayed there."""
    if _is_no_chance(node, row, len(row) - 1):
        return row
    if len(_since_checkpoint(row)) > _TO_MOVE:
        return _since_checkpoint(row)
    return row[-2:] if _has_hardware(row[-2:-1]) else []


def _has_stayed(move: Move, evidence: list[_Failure]) -> bool:
    """Return whether the last failure shows that the fault is the node's."""
    placement = evidence[-1].placement
    if move.number < len(placement["nodes"]) and placement["nodes"][move.number] != move.node:
        return move.number not in placement["failed"]
    return all(failure.cause["kind"] == "hardware" for failure in evidence[-2:])  # the ranks could not move
