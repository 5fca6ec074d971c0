"""What a probe tells its agent, and an agent its leader, about a rank's processes."""

from typing import Literal, TypedDict

LAST_SAMPLE = 0  # the id of the sample that an agent sends unasked, once its rank has failed
# What a process does, by the kernel. It is empty where there is no /proc. Only the leader knows of `ended`.
Condition = Literal["", "busy", "asleep", "stopped", "ended"]


class Operation(TypedDict):
    """An operation that a process has entered."""

    group: str
    backend: str
    number: int  # among the group's collectives, from 1
    name: str  # as the recorder has it, without the back end
    shapes: list[list[int]]  # of its inputs
    is_p2p: bool
    is_unusual: bool  # it has never before followed the operation that it follows now
    seconds: float  # since it was entered


class Trace(TypedDict):
    """What a process's flight recorder holds. A group has the same key in each of its members."""

    groups: dict[str, int]  # the size of each that it belongs to
    entered: dict[str, dict[str, int]]  # by back end and group, the number of its last collective
    pending: list[Operation]  # of each group, the oldest that has not finished
    latest: list[
        Operation
    ]  # the last few of each of Gloo's groups, which may finish one that does not match the others'
    seconds: float  # since it last entered any
    is_threaded: bool  # several of the program's own threads make collectives


class Arrivals(TypedDict):
    """When a process has entered one group's latest collectives, by its own clock."""

    size: int  # of the group
    times: list[tuple[int, float]]  # with each one's number


class ProcessSample(TypedDict):
    """A process that has a process group."""

    rank: int  # PyTorch's
    condition: Condition
    stack: str  # of the thread that made the group
    trace: Trace | None  # None if it has not answered


class ProcessArrivals(TypedDict):
    """A process's arrivals, by back end and group."""

    rank: int  # PyTorch's
    groups: dict[str, Arrivals]
    cost: float  # the seconds of CPU that reading them took
