"""Pure rules for a gang that stands still: who holds it up, and whether that is a certain deadlock.

A collective is *stuck* if some process has entered it and not finished it. A member of its group that has not entered
it is *absent*. An absent process that waits somewhere itself is only a victim, so the blame goes to one that does not.

A deadlock is certain only if nothing is left that could end it:

- every process of the gang has answered, has an unfinished collective, and by its stack waits for one;
- every stuck collective lacks a member, or its members have entered different operations under its number.

So a rank that computes or saves beside an asynchronous collective rules a deadlock out. So does a send or a receive,
whose peer is not known, and a program that makes collectives from several threads.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from gangflow.core.task_ids import name_ranks
from gangflow.gang.hangs.processes import Process
from gangflow.gang.hangs.samples import Operation

T = TypeVar("T")
_SAME_SIZES = ("all_reduce", "broadcast", "reduce")  # the others may have inputs that differ between ranks
_SETTLED_SECONDS = 2.0  # since its last collective; the processes are not all sampled at one instant
_MOST_SPANS = 4
_MOST_PLACES = 3
_CONDITIONS = {"busy": "busy", "asleep": "asleep", "stopped": "stopped by a signal"}


class Finding(NamedTuple):
    """Why a gang stands still."""

    kind: Literal["hang", "deadlock"]  # a hang may yet end by itself
    blamed: list[Process]  # none if nothing tells the ranks apart
    text: str

    @property
    def ranks(self) -> list[int]:
        return sorted({process.rank for process in self.blamed})


_Entry = tuple[Process, Operation]


class _Stuck(NamedTuple):
    """One collective that is unfinished."""

    entries: list[_Entry]  # of those who wait in it
    others: list[_Entry]  # of those who have finished it, or have an older one unfinished too
    absent: list[Process]
    is_entered_by_all: bool

    @property
    def sides(self) -> list[list[_Entry]]:
        """The entries by what they take the collective to be, the likeliest to be wrong last."""
        return _sides(self.entries + self.others, _signature)


def of_collectives(processes: Sequence[Process]) -> Finding | None:
    """Explain why the collectives stand still. Return None if nobody waits for one."""
    if not any(process.may_be_waiting for process in processes):
        return None
    stuck = [each for world in _worlds(processes) for each in _stuck(world)]
    is_deadlock = _is_deadlock(processes, stuck)
    suspects: list[Callable[[Process], bool]] = [
        lambda process: process.condition == "stopped",
        lambda process: not process.is_waiting and not process.pending,
        lambda process: not process.is_waiting,
    ]
    for is_suspect in suspects:
        for each in stuck:
            absent = list(filter(is_suspect, each.absent))
            if absent and len(each.sides) == 1:
                return _never_entered(each, absent)
    for each in stuck:
        if len(each.sides) > 1:
            return _apart(each.sides, is_deadlock)
    if not all(process.pending or process.is_waiting for process in processes):
        return of_stacks(processes)  # the absent ones wait in turn, for a receive perhaps
    if not stuck:
        return _all_wait(processes)
    if not any(each.absent for each in stuck):
        return Finding("hang", [], _unfinished(stuck[0]))
    return _crossed(processes, is_deadlock)


def of_stopped(processes: Sequence[Process]) -> Finding | None:
    """Name the processes that a signal has stopped, with the collective that waits for them if there is one."""
    stopped = [process for process in processes if process.condition == "stopped"]
    if not stopped:
        return None
    finding = of_collectives(processes)
    if finding and finding.blamed and all(process.condition == "stopped" for process in finding.blamed):
        return finding
    verb = "has" if len(stopped) == 1 else "have"
    return Finding("hang", stopped, f"{_who(stopped)} {verb} a process that is stopped by a signal, such as SIGSTOP")


def of_stacks(processes: Sequence[Process]) -> Finding | None:
    """Name those that the others wait for, going by the stacks alone. Return None unless some wait and some do not."""
    waiting = [process for process in processes if process.is_waiting]
    others = [process for process in processes if not process.is_waiting]
    if not waiting or not others:
        return None
    others = [process for process in others if not process.pending] or others
    verb = "keeps" if len(others) == 1 else "keep"
    text = f"{_who(others)} {verb} {_numbers(waiting)} waiting at {waiting[0].place}{_doing(others)}"
    return Finding("hang", others, text)


def of_silence(processes: Sequence[Process], seconds: float) -> Finding | None:
    """Explain a gang that has printed nothing for that long. Return None if some rank may just be at work."""
    running = [process for process in processes if process.condition != "ended"]
    finding = of_stacks(processes)
    if finding or len(running) < 2 or not all(process.is_idle for process in running):
        return finding
    places = _grouped(running, lambda process: process.place)
    is_one_apart = len(places) == 2 and len(places[0]) > len(places[1])
    told = [f"{_who(there)} {_be(there)} asleep{_at(there[0])}" for there in reversed(places)]
    text = f"no rank has printed or computed for {seconds:,.0f} s: {_some(told)}"
    return Finding("hang", places[1] if is_one_apart else [], text)


def of_timeout(survivors: Sequence[Process]) -> Finding | None:
    """Name the process that never came to a collective which has timed out, among those that have not failed."""
    suspects = [each for each in survivors if each.condition != "ended" and not each.is_waiting]
    if not suspects:
        return None

    def suspicion(process: Process) -> tuple[bool, bool, bool, float]:
        seconds = process.trace["seconds"] if process.trace else float("inf")
        return process.condition == "stopped", process.has_group, not process.pending, seconds

    blamed = [max(suspects, key=suspicion)]
    return Finding("hang", blamed, f"{_who(blamed)} never entered the collective that timed out{_doing(blamed)}")


def of_mismatch(failed: Sequence[Process], is_certain: bool) -> Finding | None:
    """Name those of the failed processes whose last collectives were not the others'.

    Gloo aborts a process that is sent more than it expects, which leaves no trace. If it `is_certain` that this has
    happened, a single trace may still show an operation out of its usual order.
    """
    for world in _worlds(failed):
        for _, entries in sorted(_latest(world).items()):
            sides = _sides(entries, _signature)
            if len(sides) > 1:
                return _apart(sides, is_deadlock=False)
    latest = [operation for process in failed for operation in process.latest]
    last = min(latest, key=lambda operation: operation["seconds"], default=None)
    if is_certain and len(failed) == 1 and last and last["is_unusual"]:
        return Finding(
            "hang", [*failed], f"{_who(failed)} entered {_title(last)}{_shapes(last)} out of its usual order"
        )
    return None


def name_process(rank: int, number: int, node: str) -> str:
    """Name a process by its rank in PyTorch, which is the one in the program's own output."""
    return f"rank {number} on {node}" + ("" if rank == number else f" (started by gangflow's rank {rank})")


def _worlds(processes: Sequence[Process]) -> list[list[Process]]:
    """Return the processes by default group. They share one, unless each rank runs a job of its own."""
    numbers = [process.number for process in processes if process.has_group]
    if len(set(numbers)) == len(numbers):
        return [list(processes)]
    return _grouped(processes, lambda process: process.rank)


def _stuck(processes: Sequence[Process]) -> list[_Stuck]:
    """Return the stuck collectives of one world, those with the most waiting first."""
    members = collections.defaultdict(list)
    for process in processes:
        if process.trace:
            for group in process.trace["groups"]:
                members[group].append((process, process.trace))
    unknown = [process for process in processes if not process.trace]
    entries = [(process, pending) for process in processes for pending in process.pending if not pending["is_p2p"]]
    latest = _latest(processes)
    found = []
    for same in _grouped(entries, lambda entry: _identity(entry[1])):
        pending = same[0][1]
        waiting = {process.number for process, _ in same}
        others = [entry for entry in latest.get(_identity(pending), ()) if entry[0].number not in waiting]
        known = members[pending["group"]]
        absent = [
            process
            for process, trace in known
            if trace["entered"].get(pending["backend"], {}).get(pending["group"], 0) < pending["number"]
        ]
        is_known = len(known) >= known[0][1]["groups"][pending["group"]]
        found.append(_Stuck(same, others, absent if is_known else absent + unknown, is_known and not absent))
    return found


def _latest(processes: Sequence[Process]) -> dict[tuple[str, str, int], list[_Entry]]:
    """Return Gloo's latest collectives in one world, each as its members have entered it."""
    found: dict[tuple[str, str, int], list[_Entry]] = collections.defaultdict(list)
    for process in processes:
        for operation in process.latest:
            found[_identity(operation)].append((process, operation))
    return found


def _is_deadlock(processes: Sequence[Process], stuck: Sequence[_Stuck]) -> bool:
    for process in processes:
        if not process.trace or process.trace["is_threaded"] or not process.is_waiting or process.is_working:
            return False
        if not process.pending or process.is_in_p2p or process.trace["seconds"] < _SETTLED_SECONDS:
            return False
    # What follows a mismatch in its own group never gets its turn, although all may have entered it.
    mismatched = {each.entries[0][1]["group"] for each in stuck if len(each.sides) > 1}
    return all(each.absent or each.entries[0][1]["group"] in mismatched for each in stuck)


def _never_entered(stuck: _Stuck, absent: list[Process]) -> Finding:
    waiting = [process for process, _ in stuck.entries]
    if all(process.trace or process.condition == "ended" for process in absent):
        verb = "never entered"
    else:  # it has not answered, so it may be inside
        verb = "holds up" if len(absent) == 1 else "hold up"
    where = f"where {_numbers(waiting)} {_have_waited(stuck.entries)}"
    return Finding("hang", absent, f"{_who(absent)} {verb} {_title(stuck.entries[0][1])}, {where}{_doing(absent)}")


def _crossed(processes: Sequence[Process], is_deadlock: bool) -> Finding:
    """Describe processes that wait for each other in different groups."""
    entries = [(each, min(each.pending, key=lambda pending: pending["seconds"])) for each in processes if each.pending]
    sides = _sides(entries, _title)
    receiving = [process for process in processes if not process.pending]
    if not receiving:
        return _apart(sides, is_deadlock)
    waiting = [process for process, _ in sides[0]]
    there = f"{_numbers(waiting)} {_have_waited(sides[0])} in {_title(sides[0][0][1])}"
    verb = "waits" if len(receiving) == 1 else "wait"
    return Finding("hang", receiving, f"{_who(receiving)} {verb}{_at(receiving[0])}, while {there}")


def _apart(sides: list[list[_Entry]], is_deadlock: bool) -> Finding:
    """Describe processes that wait in different collectives, and blame the fewest."""
    has_same_titles = len({_title(side[0][1]) for side in sides}) < len(sides)
    told: list[str] = []
    for side in reversed(sides):
        there = [process for process, _ in side]
        shapes = _shapes(side[0][1]) if has_same_titles else ""
        who = _numbers(there) if told else _who(there)
        if side[0][1] in there[0].pending:
            told.append(f"{who} {_have_waited(side)} in {_title(side[0][1])}{shapes}{_at(there[0])}")
        else:
            told.append(f"{who} entered {_title(side[0][1])}{shapes}")
    blamed = [process for process, _ in sides[-1]]
    text = f"the ranks' collectives do not match: {_some(told)}"
    return Finding("deadlock" if is_deadlock else "hang", blamed, text)


def _sides(entries: list[_Entry], key: Callable[[Operation], Hashable]) -> list[list[_Entry]]:
    """Group entries, the most common first. Of two that are as common, one that breaks its usual order is later."""
    sides = _grouped(entries, lambda entry: key(entry[1]))
    return sorted(sides, key=lambda side: (-len(side), side[0][1]["is_unusual"]))


def _unfinished(stuck: _Stuck) -> str:
    waiting = [process for process, _ in stuck.entries]
    there = f"{_numbers(waiting)} {_have_waited(stuck.entries)}"
    if not stuck.is_entered_by_all:
        return f"{there} in {_title(stuck.entries[0][1])}, for a process that has ended or has left the group"
    return f"every rank has entered {_title(stuck.entries[0][1])}, where {there}; suspect the network or a GPU"


def _all_wait(processes: Sequence[Process]) -> Finding:
    """Describe a gang in which all wait, and none in a collective that is recorded."""
    places = _grouped(processes, lambda process: process.place)
    told = [f"{_numbers(there)} {_be(there)}{_at(there[0])}" for there in reversed(places)]
    return Finding("hang", [], f"every rank waits for another: {_some(told)}")


def _identity(operation: Operation) -> tuple[str, str, int]:
    return operation["backend"], operation["group"], operation["number"]


def _signature(pending: Operation) -> tuple[str, tuple[int, ...]]:
    """Return what all members must agree on. Shapes may differ, as `[]` and `[1]` do, if their sizes are equal."""
    return pending["name"], tuple(map(math.prod, pending["shapes"])) if pending["name"] in _SAME_SIZES else ()


def _shapes(pending: Operation) -> str:
    return f" of shape {', '.join(map(str, pending['shapes']))}" if pending["shapes"] else ""


def _title(pending: Operation) -> str:
    name = pending["name"].removeprefix("all_reduce_").strip("_").removesuffix("_base").replace("_", "-")
    if pending["is_p2p"]:
        return name
    group = pending["group"].partition("/")[0]
    return f"{name} {pending['number']:,}" + ("" if group == "0" else f" of process group {group[:12]}")


def _have_waited(entries: Sequence[_Entry]) -> str:
    seconds = min(pending["seconds"] for _, pending in entries)
    return f"{'has' if len(entries) == 1 else 'have'} waited for {seconds:,.0f} s"


def _who(processes: Sequence[Process]) -> str:
    first = processes[0]
    if len(processes) == 1:
        return name_process(first.rank, first.number, first.node)
    nodes = {process.node for process in processes}
    return f"{_numbers(processes)} on {first.node if len(nodes) == 1 else f'{len(nodes):,} nodes'}"


def _numbers(processes: Iterable[Process]) -> str:
    return name_ranks({process.number for process in processes}, _MOST_SPANS)


def _doing(processes: Sequence[Process]) -> str:
    """Say what the first of the processes does, and where, as the end of a sentence."""
    first = processes[0]
    subject = "it" if len(processes) == 1 else f"rank {first.number}"
    if first.condition == "ended":
        return f"; {subject} has returned already"
    state = " ".join(filter(None, (_CONDITIONS.get(first.condition), _at(first).strip())))
    return f"; {subject} is {state}" if state else ""


def _at(process: Process) -> str:
    return f" at {process.place}" if process.place else ""


def _be(processes: Sequence[Process]) -> str:
    return "is" if len(processes) == 1 else "are"


def _some(told: list[str]) -> str:
    """Join what is told of several places. Of many, the first and the last are the rarest and the most common."""
    if len(told) > _MOST_PLACES:
        told = [*told[: _MOST_PLACES - 1], told[-1], "others are elsewhere"]
    return "; ".join(told)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the items in groups with equal keys, the largest first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=len, reverse=True)
