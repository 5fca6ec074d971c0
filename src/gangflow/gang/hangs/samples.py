"""What a probe tells its agent, and an agent its leader, about a rank's processes."""

from typing import Literal, NamedTuple, TypedDict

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
    latest: list[Operation]  # the last few of each of Gloo's groups, which may finish one that does not match
    seconds: float  # since it last entered any
    is_threaded: bool  # several of the program's own threads make collectives


class Arrival(NamedTuple):
    """A process's times at one collective."""

    number: int
    entered: float
    went_on: float  # to its next operation, or to a wait that is timed
    kind: int  # the same for collectives that have the same place in each step
    ends_in_wait: bool  # it went on to such a wait


ArrivalRow = tuple[int, float, float, int, bool]  # an `Arrival`, as it travels
Spent = tuple[float, float]  # the seconds that a process has spent in some state, and up to when


class GroupPace(TypedDict):
    """What a process has done in one group."""

    size: int  # of the group
    operations: int  # so far, with Gloo's sends and receives
    collectives: int  # so far
    arrivals: list[ArrivalRow]  # the latest


class Pace(TypedDict):
    """How a process that moves has spent its time. All times are by its own clock."""

    began: float  # when it made its default group
    waited: Spent  # as far as it was seen to, up to the end of its last wait, so that a save counts in one round only
    busy: Spent  # its training thread ran or waited for a core, up to now; none if the kernel does not tell
    groups: dict[str, GroupPace]  # by back end and group


class Member(NamedTuple):
    """A process that makes collectives."""

    rank: int  # in the gang
    number: int  # its rank in PyTorch


class ProcessSample(TypedDict):
    """A process that has a process group."""

    rank: int  # PyTorch's
    condition: Condition
    stack: str  # of the thread that made the group
    trace: Trace | None  # None if it has not answered


class ProcessArrivals(TypedDict):
    """A process's answer to a request for its arrivals."""

    rank: int  # PyTorch's
    pace: Pace
    cost: float  # the seconds of CPU that reading them took
