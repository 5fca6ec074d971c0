"""Every message between gangflow's processes, as types that mypy checks at both ends.

    launcher ─ LauncherToLeader ─► leader ─ LeaderToMember ─► member ─ AgentToTask ─► task
             ◄─ LeaderToLauncher ─        ◄─ MemberToLeader ─        ◄─ TaskToAgent ─

    launcher, task, `gangflow stacks` and `exec` ─ ControlRequest ─► an agent's control socket
                                                 ◄─ ControlReply ──

    agent, local back end ─ ToForkServer ──► fork server
                          ◄─ FromForkServer ─

The leader is one of the agents, and a member too. A message is a TypedDict whose `op` tells its kind, and
`gangflow.core.wire` frames it. A remote call is a `Request`, tagged by `call`, in a `Call`. It travels from a task
towards the launcher until someone can answer it. The `Response`, tagged by `reply`, comes back in a `Reply`.

To add a message, declare it here and put it in the union of its direction. Every receiver ends its `match` with
`unknown`, so mypy then names the ones that must handle it. A call also needs an overload of `RpcClient.call`. Raise
`wire.VERSION` if a released launcher could meet the changed agents.

Each task's fork server imports this module, so what only names a field's type is imported for mypy alone.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict

from gangflow.core import debug
from gangflow.core.causes import Cause
from gangflow.core.folders import Durable
from gangflow.core.gang import TaskSpec
from gangflow.core.metrics import SeriesSource
from gangflow.core.records import CallSpec, RankUsage, Ref, Result
from gangflow.core.wire import ErrorReply
from gangflow.store.relay import StoreRequest, StoreResponse

if TYPE_CHECKING:
    from gangflow.core.events import Line, Rank
    from gangflow.gang.agent.envs import Platform
    from gangflow.gang.durable.node import LastPart, Part
    from gangflow.gang.durable.tracker import Status
    from gangflow.gang.hangs.samples import Condition, ProcessArrivals, ProcessSample

# What a task is to do.


class Parent(TypedDict):
    """What a task inherits from one that fed it."""

    step: str
    artifacts: dict[str, Ref]
    frames: list[Any]


class Work(TypedDict):
    """The `work` of a step's `TaskSpec`."""

    is_join: bool
    is_gang: bool
    transition: str
    max_splits: int
    parents: list[Parent]
    frames: list[Any]
    constants: dict[str, Ref]
    defers_constants: bool  # as in the run's record
    current: dict[str, Any]
    catch: dict[str, Any] | None
    checkpoint: dict[str, Any] | None
    cards: list[dict[str, Any]]  # the arguments of each @card
    secrets: dict[str, Any] | None
    earlier_runs: list[str]  # whose checkpoints this task may go on from, newest first


class _ScriptWork(TypedDict):
    command: list[str]
    is_python: bool  # the command is what follows `python`
    durable: Durable


class ScriptWork(_ScriptWork, total=False):
    """The `work` of a script's `TaskSpec`."""

    call: CallSpec  # runs in place of the command


# Remote calls, each followed by its response.


class SecretRequest(TypedDict):
    """Read a Kubernetes Secret for a local step."""

    call: Literal["secret"]
    name: str


class SecretValues(TypedDict):
    """The Secret's values, by key."""

    reply: Literal["secret"]
    values: dict[str, str]


class HideRequest(TypedDict):
    """Keep these values out of the task's output. The task's own agent answers it."""

    call: Literal["hide"]
    values: list[str]


class Hidden(TypedDict):
    """All values that are hidden from now on, whichever of the task's processes has asked for it."""

    reply: Literal["hidden"]
    values: list[str]


class PackagesRequest(TypedDict):
    """Lock the task's packages for this platform, and install them."""

    call: Literal["packages"]
    platform: "Platform"


class PackagesReady(TypedDict):
    """The packages are installed. A pod finds their lock in the run's records."""

    reply: Literal["packages"]
    folder: str  # of the environment; empty for a pod


class CodeRequest(TypedDict):
    """Send what differs between the task's code and the code that this pod has."""

    call: Literal["code"]
    code: Ref  # the task's, which an update may have replaced
    have: dict[str, str]  # digests, by file


class CodeChanges(TypedDict):
    """The files to keep, and an archive of the others."""

    reply: Literal["code"]
    same: list[str]
    body: bytes


class ObstoreRequest(TypedDict):
    """Send obstore, which the image lacks."""

    call: Literal["obstore_bundle"]
    platform: list[str | int]  # machine, Python's major and minor version, C library; empty for the CA bundle alone


class ObstoreBundle(TypedDict):
    """An archive of obstore, and the CA certificates without which it does not start."""

    reply: Literal["obstore_bundle"]
    platform: list[str | int]
    ca_bundle: str
    body: bytes


class AllowanceRequest(TypedDict):
    """Ask the leader how much a pod may store of what its script writes outside the durable folders."""

    call: Literal["allowance"]
    agent: str
    size: int
    largest: str  # the name of a file


class Allowance(TypedDict):
    """The bytes that the pod may store."""

    reply: Literal["allowance"]
    size: int


class ReplaceRequest(TypedDict):
    """Replace an agent whose heartbeat has stopped."""

    call: Literal["replace"]
    agent: str


class LeaveRequest(TypedDict):
    """Replace an agent's pod with one on another node. Unless its node `is_bad`, that is only preferred."""

    call: Literal["leave"]
    agent: str
    is_bad: bool


class ReturnRequest(TypedDict):
    """Let pods run again on a node that the gang has left."""

    call: Literal["return"]
    node: str


class RetireRequest(TypedDict):
    """Replace the gang's reused pods, as an earlier task has changed a file of the image."""

    call: Literal["retire"]
    changed: str


class Ok(TypedDict):
    """The response to a call that has no result."""

    reply: Literal["ok"]


TaskRequest = StoreRequest | SecretRequest | HideRequest
BackendRequest = SecretRequest | ObstoreRequest
BackendResponse = SecretValues | ObstoreBundle | ErrorReply
Request = (
    StoreRequest
    | BackendRequest
    | PackagesRequest
    | CodeRequest
    | AllowanceRequest
    | ReplaceRequest
    | LeaveRequest
    | ReturnRequest
    | RetireRequest
)
Response = StoreResponse | BackendResponse | PackagesReady | CodeChanges | Allowance | Hidden | Ok


class Call(TypedDict):
    """A request on its way."""

    op: Literal["call"]
    id: str
    payload: Request


class Reply(TypedDict):
    """The response to the `Call` with this id."""

    op: Literal["reply"]
    id: str
    payload: Response


# The leader's calls to the member that looks after a disk's durable folders. `gang/leader/cuts.py` has their order.


class RestoreRequest(TypedDict):
    """Make the folders hold this cut, and begin to follow them."""

    call: Literal["restore"]
    node: int  # of this attempt; the disk may have been another node in the last
    nodes: int
    attempt: int
    cut: str | None
    last_seen: float


class DiskRestored(TypedDict):
    """The folders are ready for the script."""

    reply: Literal["restored"]
    variables: dict[str, str]
    fetched: int  # bytes
    notices: list[str]
    on_claims: list[str]
    unfollowed: list[str]  # the paths of the folders there that no cut holds


class LookRequest(TypedDict):
    """List the folders."""

    call: Literal["look"]


class DiskLooked(TypedDict):
    """The state of the folders, after a look or a commit."""

    reply: Literal["looked"]
    status: "Status"


class PinRequest(TypedDict):
    """List the folders, and pin the files that have changed."""

    call: Literal["pin"]
    saved_at: float


class DiskPinned(TypedDict):
    """The state of the folders, and whether their files could be pinned."""

    reply: Literal["pinned"]
    status: "Status"
    is_pinned: bool


class UploadRequest(TypedDict):
    """Store the pinned files."""

    call: Literal["upload"]


class DiskUploaded(TypedDict):
    """The disk's part of the cut is in the store."""

    reply: Literal["uploaded"]
    part: "Part"


class FileChanged(TypedDict):
    """A file was rewritten during its upload."""

    reply: Literal["changed"]
    name: str


class CommitRequest(TypedDict):
    """Build on this cut from now on."""

    call: Literal["commit"]
    cut: str | None
    deleted: list[str]  # keys that are no longer in the store
    dropped: list[str]  # files of this disk that are no longer in the state
    is_last: bool


class NoteStopRequest(TypedDict):
    """See which files are open, as the ranks are about to be signalled."""

    call: Literal["note_stop"]
    may_wait: bool


class StopNoted(TypedDict):
    """Whether the ranks may be signalled now."""

    reply: Literal["stop_noted"]
    is_ready: bool


class FinishRequest(TypedDict):
    """Store the disk's part of the attempt's last cut. A disk that has none answers `Ok`."""

    call: Literal["finish"]
    ending: tuple[bool, bool] | None  # an `Ending`; None for an attempt of an earlier leader


class DiskFinished(TypedDict):
    """The disk's part of the last cut is in the store."""

    reply: Literal["finished"]
    last_part: "LastPart"


class HasRequest(TypedDict):
    """Say which of these paths exist."""

    call: Literal["has"]
    paths: list[str]


class PathsFound(TypedDict):
    """For each path, whether it exists, and the folder that would have to be shared for it."""

    reply: Literal["found"]
    found: list[tuple[bool, str]]


class AtRiskRequest(TypedDict):
    """Keep the folders after a local run, as the store lacks some of their files."""

    call: Literal["at_risk"]


DiskRequest = (
    RestoreRequest
    | LookRequest
    | PinRequest
    | UploadRequest
    | CommitRequest
    | NoteStopRequest
    | FinishRequest
    | HasRequest
    | AtRiskRequest
)
DiskResponse = (
    DiskRestored
    | DiskLooked
    | DiskPinned
    | DiskUploaded
    | FileChanged
    | StopNoted
    | DiskFinished
    | PathsFound
    | Ok
    | ErrorReply
)


# From the launcher to the leader, after a `LauncherHello` on its control socket.


class Heartbeat(TypedDict):
    """A sign of life, from the launcher to the leader or from the leader to a member."""

    op: Literal["heartbeat"]


class Assign(TypedDict):
    """Run this task. It is repeated on every new connection."""

    op: Literal["assign"]
    task_spec: TaskSpec
    waited: float  # seconds, for agents
    is_watched: bool  # a live view wants `RankStates`


class MemberUp(TypedDict):
    """An agent has started, and listens at this address."""

    op: Literal["member_up"]
    slot: int
    id: str
    host: str
    port: int
    about: dict[str, str]


class MemberDown(TypedDict):
    """An agent is being taken away. Until it is `gone`, it is using its grace period."""

    op: Literal["member_down"]
    slot: int
    id: str
    cause: Cause
    gone: bool


class Room(TypedDict):
    """So many of the gang's nodes run, or are starting with nothing in their way."""

    op: Literal["room"]
    nodes: int


class Halt(TypedDict):
    """Stop the task, with no further attempt."""

    op: Literal["halt"]


class Ack(TypedDict):
    """The events up to this offset have arrived."""

    op: Literal["ack"]
    offset: int


LauncherToLeader = Heartbeat | Assign | MemberUp | MemberDown | Room | Halt | Ack | Reply


# From the leader to the launcher.


class Welcome(TypedDict):
    """The leader serves this launcher from now on."""

    op: Literal["welcome"]
    python: tuple[int, int]


class Refused(TypedDict):
    """The leader cannot serve this launcher."""

    op: Literal["refused"]
    why: str


class LedBy(TypedDict):
    """The agent does not lead, as it has a leader."""

    op: Literal["led_by"]
    agent: str


class Resigned(TypedDict):
    """The leader is about to end. It has no attempt under way, and another may lead at once."""

    op: Literal["resigned"]


class MemberStatus(TypedDict, total=False):
    """How a member's task is doing. It is empty between tasks."""

    memory: tuple[int | None, int | None]  # the bytes used, and their limit
    progress: int  # grows with output, checkpoints and cuts
    busy: bool
    blocked: bool  # it waits for the launcher
    condition: "Condition"  # of a gang's rank
    collectives: int  # changes whenever they move; absent unless a process has a group and has used it
    time: float  # by its clock, if it has `collectives`
    is_loaded: bool  # it has the code and the libraries for the task's next attempt


class LeaderHeartbeat(TypedDict):
    """The leader's sign of life."""

    op: Literal["heartbeat"]
    status: MemberStatus  # of its own member
    absent: list[int]  # the first few slots that have not joined
    is_storing: bool  # a stop has to wait for durable folders


class Events(TypedDict):
    """A batch from the leader's spool."""

    op: Literal["events"]
    offset: int  # of its end
    body: bytes  # an `Event` on each line, as JSON


class RankStates(TypedDict):
    """What each rank is doing just now."""

    op: Literal["ranks"]
    task: str
    ranks: "list[Rank]"  # each arrives as a plain list


class DebugLine(TypedDict):
    """A line of an agent's debug log. A member sends it to the leader, which passes it on."""

    op: Literal["debug_line"]
    slot: int
    text: str


LeaderToLauncher = Welcome | Refused | LedBy | Resigned | LeaderHeartbeat | Events | RankStates | DebugLine | Call


# Between two agents, before one is the other's member.


class Seek(TypedDict):
    """The caller looks for its leader. It is answered by `Lead` or `LeaderHint`."""

    op: Literal["seek"]


class Lead(TypedDict):
    """A leader's first message to a member, whichever has called."""

    op: Literal["lead"]
    agent: str
    slot: int
    address: str
    term: float  # 0 if no launcher has appointed it


class LeaderHint(TypedDict):
    """What an agent that does not lead knows of the leader."""

    op: Literal["leader_hint"]
    leader: tuple[str, int] | None  # its address and its slot
    has_lost_leader: bool


# From the leader to a member.


class SetDebug(TypedDict):
    """Start or stop sending `DebugLine`s."""

    op: Literal["set_debug"]
    is_enabled: bool


class Preload(TypedDict):
    """Get ready for this task: its code, its packages and its libraries. A later `Prepare` may name any rank."""

    op: Literal["preload"]
    task_spec: TaskSpec
    rank: int | None  # the one that it is likely to get; None for a spare, which gives way to the running ranks


class LateNotes(TypedDict):
    """What an attempt has noted of its late import. A member sends it, and the leader passes it to the others."""

    op: Literal["late_notes"]
    run: str
    task: str
    text: str  # empty until the import is made
    is_barred: bool  # it is not to be made ahead


class FetchCheckpoint(TypedDict):
    """Fetch a checkpoint of the preloaded task ahead of the attempt that will load it."""

    op: Literal["fetch_checkpoint"]
    cut: str | None  # a script's; None for a step's latest checkpoint


class CleanPod(TypedDict):
    """Remove what tasks other than this one have left in the pod. It is answered by `PodCleaned`."""

    op: Literal["clean_pod"]
    run: str
    task: str


class CheckNode(TypedDict):
    """Run the task's `node_check`, unless this pod has. It is answered by `NodeChecked`."""

    op: Literal["check_node"]
    task_spec: TaskSpec


class RankVariables(TypedDict):
    """The variables that tell a rank where the others are."""

    environment: dict[str, str]
    defaults: dict[str, str]  # for those that the agent's own environment does not set


class Prepare(TypedDict):
    """Start a task process as this rank, and hold it at the barrier. The attempt ends with `Done`."""

    op: Literal["prepare"]
    task_spec: TaskSpec
    attempt: int
    rank: int
    is_last_try: bool
    variables: RankVariables


class Go(TypedDict):
    """The barrier is open. The member passes this on to its task."""

    op: Literal["go"]
    environment: dict[str, str]


class Alarm(TypedDict):
    """Raise `TimeoutException` in the task."""

    op: Literal["alarm"]


class Stop(TypedDict):
    """End the task's processes, within the grace period."""

    op: Literal["stop"]


class GetStack(TypedDict):
    """Send the task's `Stack`."""

    op: Literal["get_stack"]


class GetSample(TypedDict):
    """Send a `Sample` of the task's processes."""

    op: Literal["get_sample"]
    id: int
    arrivals: int  # how many each process is to send; with 0 they send their states
    wants_stack: bool  # even if it has no process group, so that this takes a signal


class FetchFromPeer(TypedDict):
    """Send your obstore bundle, in a `PeerBundle`, for a member that lacks it."""

    op: Literal["fetch_from_peer"]


class DiskCall(TypedDict):
    """A request for the member's disk. It is answered by `DiskReply`."""

    op: Literal["disk_call"]
    id: str
    now: float  # by the leader's clock
    payload: DiskRequest


class LeaveDebugger(TypedDict):
    """Let the exception of this stop take its course."""

    op: Literal["leave_debugger"]
    stop: str


class Dismiss(TypedDict):
    """The gang ends, and no agent is to be replaced."""

    op: Literal["dismiss"]


LeaderToMember = (
    Heartbeat
    | Lead
    | SetDebug
    | Preload
    | LateNotes
    | FetchCheckpoint
    | CleanPod
    | CheckNode
    | Prepare
    | Go
    | Alarm
    | Stop
    | GetStack
    | GetSample
    | FetchFromPeer
    | DiskCall
    | LeaveDebugger
    | Dismiss
    | Reply
)


# From a member to the leader.


class Hello(TypedDict):
    """A member's first message on each connection."""

    op: Literal["hello"]
    id: str
    slot: int
    address: str  # at which the other ranks reach its task
    rank_ports: list[int]  # that it holds for its task, if it shares its node's network
    node: str
    about: dict[str, str]
    last_task: TaskSpec | None  # a leader that replaces another may have no launcher to tell it
    late_notes: LateNotes | None
    last_rank: tuple[str, int] | None  # with the `attempt_id` before it
    obstore_platform: list[str | int] | None  # of the bundle that it holds
    has_old_task: bool  # its task under the last leader still runs; `OldTaskEnded` follows


def attempt_id(task_spec: TaskSpec, attempt: int) -> str:
    return f"{task_spec['run']}/{task_spec['task']}/{attempt}"


class MemberHeartbeat(TypedDict):
    """A member's sign of life."""

    op: Literal["heartbeat"]
    status: MemberStatus


class OldTaskEnded(TypedDict):
    """The task that it ran under the last leader has ended."""

    op: Literal["old_task_ended"]


class Terminating(TypedDict):
    """The agent was told to end, which in a pod means that the pod is being taken away."""

    op: Literal["terminating"]


class PodCleaned(TypedDict):
    """The pod looks like a new one, unless a file of its image has changed for good."""

    op: Literal["pod_cleaned"]
    changed: str | None


NO_COMMAND = 127  # a shell's exit code


class NodeChecked(TypedDict):
    """How the check has ended."""

    op: Literal["node_checked"]
    code: int | None  # None if it took too long
    output: str  # its last lines


class Stack(TypedDict):
    """The stacks of the task's threads."""

    op: Literal["stack"]
    rank: int | None  # None, with no text, if it runs no task
    text: str


class PeerBundle(TypedDict):
    """The member's copy of obstore."""

    op: Literal["peer_bundle"]
    payload: ObstoreBundle


class Output(TypedDict):
    """Lines that the task has written."""

    op: Literal["output"]
    rank: int
    lines: "list[Line]"
    is_bar: bool


class Ready(TypedDict):
    """The task has loaded its code, and waits at the barrier."""

    op: Literal["ready"]


class Saving(TypedDict):
    """The user's code has returned, and the task stores its results."""

    op: Literal["saving"]


class Lingering(TypedDict):
    """The task has a result, but a thread, a process or an exit hook keeps it running."""

    op: Literal["lingering"]


class Activity(TypedDict):
    """What a live view shows of the task."""

    op: Literal["activity"]
    bar: str
    uploaded: int


class Checkpointed(TypedDict):
    """The task has stored a checkpoint. The fields are those of `Progress`."""

    op: Literal["checkpointed"]
    digest: str
    shard: int


class DebuggerStop(TypedDict):
    """A thread of the task that is in the debugger, from its first prompt until it continues."""

    id: str
    place: str
    error: str  # the uncaught exception, in one line; empty at a breakpoint
    is_bystander: bool  # that exception says only that another process has failed
    is_waiting: bool  # at the prompt; if not, it runs a command such as `next`
    is_attached: bool  # to a terminal


class InDebugger(TypedDict):
    """The task's stops have changed. One that neither waits nor has a terminal is left out."""

    op: Literal["in_debugger"]
    stops: list[DebuggerStop]


class Metrics(TypedDict):
    """What the task has logged or used since its last such report."""

    op: Literal["metrics"]
    step: tuple[float, float] | None  # with its time; one that came with no value
    total_steps: int | None
    seconds_left: float | None
    gpu_use: dict[str, float]  # percentages, by each GPU's id
    notices: list[str]
    sources: list[SeriesSource]  # of the series that begin with this report
    body: bytes  # the points, as `store/metrics/columns.py` encodes them


class Sample(TypedDict):
    """The answer to the `GetSample` with this id."""

    op: Literal["sample"]
    id: int
    processes: "list[ProcessSample]"
    stack: str  # of a task that has no such processes
    arrivals: "list[ProcessArrivals]"


class Failed(TypedDict):
    """The task has failed. Its processes may still run."""

    op: Literal["failed"]
    cause: Cause


class Done(TypedDict):
    """No process of the attempt is left."""

    op: Literal["done"]
    result: Result | None
    usage: RankUsage | None


class DiskReply(TypedDict):
    """The response to the `DiskCall` with this id."""

    op: Literal["disk_reply"]
    id: str
    payload: DiskResponse


class DiskStatus(TypedDict):
    """The state of the disk's folders has changed."""

    op: Literal["disk_status"]
    status: "Status"


class DiskNotice(TypedDict):
    """Something that the user should know about the disk."""

    op: Literal["disk_notice"]
    text: str


class DiskTooLarge(TypedDict):
    """A file outside the durable folders is over the pod's allowance."""

    op: Literal["disk_too_large"]
    name: str


RankReport = Ready | Saving | Lingering | Activity | Checkpointed | InDebugger | Metrics | Sample | Failed | Done
DiskReport = DiskReply | DiskStatus | DiskNotice | DiskTooLarge
MemberToLeader = (
    Hello
    | MemberHeartbeat
    | OldTaskEnded
    | Terminating
    | PodCleaned
    | NodeChecked
    | Stack
    | PeerBundle
    | LateNotes
    | Output
    | RankReport
    | DiskReport
    | DebugLine
    | Call
)


# From an agent to its task process.


class AttemptSpec(TypedDict):
    """All that a task process is told. It is the first message."""

    op: Literal["attempt"]
    task_spec: TaskSpec
    attempt: int
    rank: int
    is_last_try: bool
    path: str  # of the flow's file
    cwd: str
    environment: dict[str, str]  # what the rank's variables add to the agent's
    cloud_variables: dict[str, str]  # with which to open the store
    source: str  # where a Python that the task starts finds gangflow, if it is not installed
    libraries: list[str]
    folder: str  # the agent's own
    control_socket: str  # the agent's, for the relay
    hidden: list[str]  # values of secrets that are known already
    has_secret_variables: bool  # its Kubernetes Secrets are in the environment already
    is_task: bool  # false for another process that has the task's command line
    has_begun: bool  # the step had begun before this process came


AgentToTask = AttemptSpec | Go


# From a task process to its agent.


Used = tuple[float, int]  # CPU seconds so far, and the bytes of the largest process


class TaskReady(TypedDict):
    """The task waits at the barrier for `Go`."""

    op: Literal["ready"]
    used: Used


class TaskSaving(TypedDict):
    """The user's code has returned."""

    op: Literal["saving"]
    used: Used


class TaskResult(TypedDict):
    """The task's artifacts are stored."""

    op: Literal["result"]
    result: Result
    used: Used


class TaskFailed(TypedDict):
    """The user's code has raised, or could not be run."""

    op: Literal["failed"]
    cause: Cause
    used: Used


class CommandExited(TypedDict):
    """A script's command has failed."""

    op: Literal["exited"]
    code: int  # negative for a signal
    used: Used


class Progress(TypedDict):
    """A checkpoint was saved, so the task has not stalled."""

    op: Literal["progress"]
    digest: str  # of its files and metadata
    shard: int  # which of the rank's sharded saves it is, from 1; 0 for a whole checkpoint


class Uploaded(TypedDict):
    """So many more bytes have gone to the store."""

    op: Literal["uploaded"]
    size: int


TaskToAgent = TaskReady | TaskSaving | TaskResult | TaskFailed | CommandExited | Progress | Uploaded


# On an agent's control socket. The first message says what the connection is for.


class LauncherHello(TypedDict):
    """Make this connection the launcher's channel. It is answered by `Welcome`, `Refused` or `LedBy`."""

    op: Literal["launcher"]
    version: int
    offset: int  # up to which it has the events
    is_debugging: bool
    term: float  # see `gang/appointment.py`
    deposed: str


class Reenter(TypedDict):
    """Make this a task's connection, for a process that was started with the task's command line."""

    op: Literal["reenter"]
    pid: int


class TaskCall(TypedDict):
    """One request of a task. It is answered by `Reply`."""

    op: Literal["call"]
    payload: TaskRequest


class GetStacks(TypedDict):
    """Ask the leader for the stacks of all ranks."""

    op: Literal["get_stacks"]


class Stacks(TypedDict):
    """The stacks, by rank."""

    op: Literal["stacks"]
    stacks: dict[str, str]


class GetTaskEnvironment(TypedDict):
    """Ask how the task was started. `gang/agent/connect.py` spells this message by hand."""

    op: Literal["get_task_environment"]


class TaskEnvironment(TypedDict):
    """The task's variables and working folder."""

    op: Literal["task_environment"]
    environment: dict[str, str]
    cwd: str


class GetLeaderContact(TypedDict):
    """Ask a member whether it, too, has lost the leader."""

    op: Literal["get_leader_contact"]


class LeaderContact(TypedDict):
    """Whether the member's last connection to a leader has ended."""

    op: Literal["leader_contact"]
    has_lost_leader: bool


# The debugger, on control sockets. A terminal watches the leader, and attaches at the agent of a stop.


class WatchStops(TypedDict):
    """Ask the leader for the `Stops` of this attempt, now and whenever they change."""

    op: Literal["watch_stops"]
    task: str
    attempt: int
    rank: int | None  # None for all


class OfferedStop(TypedDict):
    """A stop that waits at its prompt."""

    id: str
    rank: int
    is_post_mortem: bool


class Stops(TypedDict):
    """The stops that this terminal may attach to, oldest first."""

    op: Literal["stops"]
    stops: list[OfferedStop]
    failed: list[int]  # ranks


class Stopped(TypedDict):
    """A thread has come to a prompt, and waits for `Prompt`. `gang/debugger/prompts.py` spells this and `Resumed`."""

    op: Literal["stopped"]
    pid: int
    is_main_thread: bool
    place: str
    error: str  # the type and the message of an uncaught exception; empty at a breakpoint


class Resumed(TypedDict):
    """The thread has left the prompt. Unless it steps, its stop is over, and it waits for the connection to close."""

    op: Literal["resumed"]
    how: Literal["step", "continue", "quit"]


class Prompt(TypedDict):
    """Show the prompt on this pseudo-terminal. If there is none, go on."""

    op: Literal["prompt"]
    terminal: str


class Attach(TypedDict):
    """Make this connection the terminal of a stop. It is answered by `Screen`s, and last by `Detached`."""

    op: Literal["attach"]
    stop: str
    size: tuple[int, int]  # rows and columns
    takes_output: bool  # it shows the rank's output in the launcher's place, and not as well


class Keys(TypedDict):
    """What was typed."""

    op: Literal["keys"]
    body: bytes


class Resize(TypedDict):
    """The terminal's window has a new size."""

    op: Literal["resize"]
    size: tuple[int, int]


class Screen(TypedDict):
    """What the terminal is to show."""

    op: Literal["screen"]
    body: bytes


DetachReason = Literal["continue", "quit", "exited", "released", "taken"]


class Detached(TypedDict):
    """The stop is over, or another terminal has taken it."""

    op: Literal["detached"]
    why: DetachReason


ControlRequest = (
    LauncherHello
    | Reenter
    | TaskCall
    | GetStacks
    | GetTaskEnvironment
    | GetLeaderContact
    | WatchStops
    | Stopped
    | Attach
)
ControlReply = Reply | Stacks | TaskEnvironment | LeaderContact


# Between a fork server and its owner.


class Load(TypedDict):
    """Import the libraries of a flow."""

    op: Literal["load"]
    path: str
    cwd: str
    settings: dict[str, str]
    usable: int | None  # as `NeedsNewInterpreter` gives it
    pace_file: str  # the imports are paced while it exists


class Fork(TypedDict):
    """Call `entry` in a new process. The sockets that come with it are for `FromForkServer`, and for `entry`."""

    op: Literal["fork"]
    entry: str  # module:function
    variables: dict[str, str]
    arguments: dict[str, Any]  # the keyword arguments of `entry`


class Forked(TypedDict):
    """The process has started."""

    op: Literal["forked"]
    pid: int


class ChildExited(TypedDict):
    """The process has ended."""

    op: Literal["exited"]
    code: int  # negative for a signal
    alone: bool  # it left no process behind


ToForkServer = Load | Fork
FromForkServer = Forked | ChildExited


# The debug log.

_UNLOGGED = frozenset(
    {"keys", "screen", "heartbeat", "output", "events", "ack", "ranks", "activity", "metrics", "uploaded", "debug_line"}
)
_TAGS = ("op", "call", "reply")
_LOGGED_TEXTS = frozenset({"id", "agent", "host", "address", "run", "task", "key", "cut", "entry"})


def log(verb: str, peer: str, message: Mapping[str, Any]) -> None:
    """Log that a message was "sent to" or "received from" a peer, unless it is of a kind that comes all the time."""
    if debug.is_enabled() and message.get("op") not in _UNLOGGED:
        debug.log("%s %s: %s", verb, peer, describe(message))


def describe(message: Mapping[str, Any]) -> str:
    """Return a message's tag, its numbers and flags, and those of its texts that cannot hold a secret."""
    words = [str(message[tag]) for tag in _TAGS if tag in message]
    for name, value in message.items():
        if isinstance(value, int | float) or (isinstance(value, str) and name in _LOGGED_TEXTS):
            words.append(f"{name}={value}")
        elif name == "task_spec":
            words.append(f"task={value['task']}")
        elif name == "cause":
            words.append(f"cause={value['kind']}")
        elif name == "payload":
            words.append(f"({describe(value)})")
    return " ".join(words)


def unknown(message: NoReturn) -> None:
    """Log a message that its receiver has no case for. mypy accepts the call only if the protocol has no such one."""
    debug.log("ignoring a message of an unknown kind: %s", describe(message))


def unknown_call(request: NoReturn) -> ErrorReply:
    """Return the error for a request that its receiver has no case for. mypy checks the call as that of `unknown`."""
    return {"reply": "error", "error": f"There is no such call: {describe(request)}."}
