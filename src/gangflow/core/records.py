"""The shapes of the JSON records that a run leaves in the store. `store/runs.py` says where each lies.

A change here is a change of the stored format. Fields that older records lack are declared with `total=False`.
"""

from typing import TYPE_CHECKING, Any, Literal, TypedDict

from gangflow.core.causes import Cause

if TYPE_CHECKING:
    from gangflow.core.gang import Imports

FORMAT = 2  # the newest that is read
FIRST_FORMAT = 1  # a record is written in the oldest format that can hold it
NO_ATTEMPT = -1  # of a verdict on a task that cannot have an attempt; it is never stored


class _Ref(TypedDict):
    sha: str
    size: int
    type: str


class Ref(_Ref, total=False):
    """A stored value. A small one is held in the reference itself."""

    inline: str
    checkpoints: list[str]  # the ids that a pickle names; absent in format 1, and if an inline one names none
    secrets: list[list[int]]  # where a pickle holds any, each as a stream, an offset and a length
    text: str  # a plain value in short, for people; no other value has it, nor one that holds a secret
    parts: list[list[str]]  # of a flow's input that is a mapping: each value's dotted name, and its text


class ChangedElement(TypedDict):
    """A foreach's element, and the artifact that holds it, after a task has changed either in place."""

    item: Ref
    source: Ref


class _Result(TypedDict):
    artifacts: dict[str, Ref]


class Result(_Result, total=False):
    """What one rank leaves behind, and its choice of transition."""

    splits: list[Ref]
    elements: dict[str, ChangedElement]  # by the depth of their foreach, from 0
    num_parallel: int
    case: str
    value: Ref  # the pickle of what the function of a call has returned
    metadata: dict[str, str]


class RankUsage(TypedDict):
    """What one rank took in one attempt."""

    seconds: float  # of the user's code, from the barrier
    memory: int  # bytes at the peak, of all its processes
    cores: float  # in its busiest second


class Usage(TypedDict):
    """An attempt's seconds, in their order up to its verdict, and what each rank took.

    They are durations inside the verdict, so the summary and the timeline need no second record, and no two clocks.
    """

    waiting: float  # for agents, and between attempts
    startup: float  # from the start record to the barrier
    code: float  # until the last rank has returned
    saving: float
    ranks: list[RankUsage | None]


class Saves(TypedDict):
    """The checkpoints of one attempt. Its moments count as those of `Timing` do."""

    first: float
    last: float
    interval: float | None  # the usual one; None with a single checkpoint
    digest: str  # of what was saved last


SAVES_OF_A_CHECKPOINT = 3  # in one attempt, for a file with no other sign; ranks may write a description apart


class _Timing(TypedDict):
    began: float  # the time in the start record
    waiting: float  # seconds before that
    released: float | None  # the barrier opened
    worked: float  # the code returned, or else the gang gave its last sign of life
    noticed: float | None  # the ranks were told to stop, after a failure
    ended: float  # or, if the leader was lost, it last stored this
    saves: Saves | None


class Timing(_Timing, total=False):
    """When things happened in an attempt, in seconds from its start record, by its leader's monotonic clock."""

    small_files: dict[str, list[float]]  # the first saves of each file that only repetition shows to be a checkpoint


class _Verdict(TypedDict):
    attempt: int
    time: float
    results: list[Result | None]  # by node; an abandoned attempt's are only for the client and @catch
    cause: Cause | None
    bystanders: list[Cause]
    lineage: str  # a hash of which tasks fed this one
    made_by: str  # the run that did the work, which a resumed run keeps


class Restored(TypedDict):
    """Which state of a script's folders an attempt began with."""

    save: int
    has_saved: bool  # it made a newer one


class Placed(TypedDict):
    """Where an attempt's pods ran, and which of them failed by themselves."""

    nodes: list[str]  # of each pod, in the order of ranks
    failed: list[int]  # indexes of that list, with the culprit's first; empty if no node could be the cause


class Verdict(_Verdict, total=False):
    """The one outcome of an attempt. With no cause it is committed; with one it is abandoned."""

    usage: Usage  # only a leader that saw the attempt to its end knows it
    restored: Restored
    version: int  # of a script's code, once it has had an update
    values: list[Ref | None]  # by rank, in the verdict that commits a call; a server that was stopped has none
    placement: Placed  # only in pods, and not for a first attempt that succeeds
    timing: Timing


class _Start(TypedDict):
    attempt: int
    time: float
    members: list[dict[str, str]]  # by rank: how to reach it


class Start(_Start, total=False):
    """Written before an attempt runs, so that no two leaders run the same one."""

    slots: list[int]  # by rank: the slot that it was given to; only a gang's leader writes it
    waiting: float  # seconds, for agents; only a leader that keeps a `Timing` writes it
    leader: dict[str, str]  # how to reach the leader, unless it has rank 0
    code: Ref  # the package that its pods run
    version: int  # of a script's code


def leader_of(start: Start) -> dict[str, str]:
    """Return how to reach the leader of an attempt."""
    return start.get("leader") or start["members"][0]


def first_timing(start: Start) -> Timing:
    """Return the timing of an attempt that has only just begun."""
    return {
        "began": start["time"],
        "waiting": start["waiting"],
        "released": None,
        "worked": 0,
        "noticed": None,
        "ended": 0,
        "saves": None,
    }


AlertKind = Literal["hang", "straggler", "debugger"]


class Alert(TypedDict):
    """Something that holds a running gang up."""

    kind: AlertKind
    ranks: list[int]  # that are to blame, or in the debugger; none if that is not known
    text: str
    time: float  # when the text was true


class AttemptAlerts(TypedDict):
    """A task's present alerts. They lapse when their attempt has a verdict."""

    attempt: int
    alerts: list[Alert]


RunKind = Literal["flow", "script", "manifest", "sweep"]


class ResourceRequest(TypedDict):
    """What each node of one role asks for."""

    role: str
    nodes: int  # a step has one role, which holds all its nodes whatever this says
    cpu: float | None
    memory: float | None  # bytes


MASK = "***"  # stands in a `LaunchRecord` for what is not stored


class Masked(TypedDict):
    """One place in a `LaunchRecord` where MASK stands for text that is not stored. `masking.filled` puts it back."""

    path: list[str | int]  # the keys and indexes that lead from the record to a text, such as ["command", 2]
    offset: int  # of MASK in that text, which may have more around it, as in --token=***
    label: str  # what to ask for, such as "--token", "--env SEED" or "the password in argument 3"
    variable: str | None  # its name, if it is the whole value of a variable, such as one of --env


class Commit(TypedDict):
    """The state of the git repository that a run's code lay in."""

    sha: str | None  # None before the first commit
    branch: str | None  # None for a detached HEAD
    is_dirty: bool | None  # a file was changed or untracked; None if git took too long to say


class _StoredCode(TypedDict):
    package: Ref  # a zip archive; see `store/archives.py`
    root: str  # absolute, on the launcher's machine; a command's absolute paths may begin with it
    folder: str  # the working folder, relative to the root, or "."; it is not in the archive if no file of it is
    file: str | None  # the script or the flow's file, relative to the root; None for a module or another command
    imported: list[str]  # what PYTHONPATH and editable installs add to `sys.path`; relative to the root
    included: Ref | None  # the index of the files of --include; see `store/included.py`
    is_sent: bool  # pods got just this; otherwise it is a small copy, with no large file and nothing of --include


class StoredCode(_StoredCode, total=False):
    """A run's files at its start. Unpack `package` into any folder, which then stands for `root`, and enter `folder`.

    A script's later updates are in its `CodeVersion` records.
    """

    imports: "Imports"  # as the pods had them, with the metadata of editable installs


class _LaunchRecord(TypedDict):
    # A script's is `Script.command`. A flow's or a manifest's holds only its file, relative to `folder`.
    command: list[str]
    # As JSON, and only those that differ from their defaults.
    # - A script's are the fields of `Script` but `command`, `resume` and `tags`. `env` has MASK for each value, and
    #   `secrets` has names, as always.
    # - A flow's are fields of `FlowOptions` and `RunOptions`: `decospecs` (every --with, strongest first), `config`,
    #   `package_suffixes`, `include`, `exclude`, `branch`, `production`, `environment`, `local`, `namespace`,
    #   `max_workers`, `max_splits` and `hold`; and `module`, if it ran with `python -m`. The values of its
    #   parameters and configs are the run's `constants`, each with its `text`.
    # - A manifest's are `specs` (every --with), `replace` and `runtime`.
    options: dict[str, Any]
    settings: dict[str, Any]  # those that shaped the run, by their names with no prefix, such as KUBERNETES_IMAGE
    masked: list[Masked]
    omits_arguments: bool  # by the setting RECORD_ARGUMENTS; `command` then holds only the program, or -m and a module
    mode: Literal["attached", "detached", "deployed", "argo"]  # "attached" has a launcher
    host: str
    folder: str  # the working folder on that host
    commit: Commit | None  # None outside a repository
    code: StoredCode | None  # None if it could not be packed, and for a manifest on a cluster


class LaunchRecord(_LaunchRecord, total=False):
    """How a run was started: all that is needed to start it again on another machine, but for what is `masked`."""

    home: str  # what ~ stood for
    # A manifest's job as it was written, with masks, or a `List` of a TrainJob and a runtime that came from a file.
    manifest: dict[str, Any]  # absent if arguments are omitted


class Image(TypedDict):
    """An image that a run's pods have run."""

    image: str  # as it was asked for
    digest: str  # as the node has reported it, such as sha256:...


class CallSpec(TypedDict):
    """The function of `gangflow.call`, which a script's run has in place of a command."""

    pickle: Ref  # of the function and its arguments
    cloudpickle: Ref  # a zip archive of the version that wrote it
    python: str | None  # the version, such as 3.11, if the pickle holds bytecode
    secrets: list[str]  # the variables whose values are left out of it, and out of the ranks' values
    first_paths: list[str]  # the caller's own entries of `sys.path`, relative to the working folder
    last_paths: list[str]  # those that came after the standard library


class _Run(TypedDict):
    kind: RunKind
    flow: str  # or the name of the script or the manifest
    id: str
    time: float
    user: str
    tags: list[str]
    system_tags: list[str]
    namespace: str
    project: dict[str, Any]
    graph: dict[str, Any]
    constants: dict[str, Ref]  # parameters, files, configs and class constants
    parameter_names: list[str]
    code: Ref | None
    origin: str | None
    rerun: str | None  # the step that `resume STEP` named
    decospecs: list[str | None]  # its --with; None stands for one that may hold secrets
    local: bool


class Run(_Run, total=False):
    """A run's own record. The run exists once this does."""

    asked: dict[str, list[ResourceRequest]]  # by step
    call: CallSpec
    defers_constants: bool  # it is a deployment's, so its first task works out the class constants, and records them
    launch: LaunchRecord  # older runs lack it
    sweep: str  # as FLOW/ID, if the run is one of its combinations
    combination: dict[str, str]  # its values in that sweep


class Combination(TypedDict):
    """One combination of a sweep's values."""

    values: dict[str, str]
    run: str  # as FLOW/ID; one that had succeeded before a resume stays
    folder: str  # the name of its share of a folder


class Combinations(TypedDict):
    """A sweep's combinations, in their order."""

    combinations: list[Combination]
    digests: dict[str, str]  # of the parts of its command that decide results, salted with its id


class CombinationResult(TypedDict):
    """How far one of a sweep's combinations has got. It is read from other records, and is not stored."""

    values: dict[str, str]
    run: str
    state: str
    metrics: dict[str, float]  # the last value of each


class Report(TypedDict):
    """Why a run failed."""

    step: str
    task: str
    size: int
    attempts: int
    cause: Cause
    bystanders: list[Cause]
    advice: str


class End(TypedDict):
    """A run's outcome. The run has ended once this exists."""

    state: str  # succeeded, failed or stopped
    time: float
    report: Report | None


class SetAside(Run):
    """The record of a run that `gangflow gc` has hidden."""

    set_aside: float  # the time


class Timestamp(TypedDict):
    """A record that only says that something has happened, and when."""

    time: float


class Constants(TypedDict):
    """The class constants of a deployment's run, by name."""

    values: dict[str, Ref]


class Tags(TypedDict):
    """All of a run's user tags, after one change."""

    tags: list[str]


class _LeaseHolder(TypedDict):
    host: str
    pid: int
    space: str  # its namespace of process ids
    time: float  # of its last renewal


class LeaseHolder(_LeaseHolder, total=False):
    """The launcher that drives a run, or drove it."""

    is_released: bool
    waits_for: str  # why a task of the run has not started


class ScriptOptions(TypedDict):
    """How a script's run in pods was started, for `--resume` to compare with."""

    salt: str
    plain: dict[str, str]  # by option
    digests: dict[str, str]  # of the options that may hold secrets


class _Source(TypedDict):
    host: str
    folder: str
    root: str | None  # the folder that pods have a copy of; None for a local run
    file: str | None
    include: list[str]
    exclude: list[str]
    durable: list[str]
    projects: list[str]
    imported: list[str]
    requirements: str | None
    packages: str  # a digest of what that file asks for


class Source(_Source, total=False):
    """Where a script's files are, and the rules that choose them. Relative paths start at `folder`."""

    only_included: bool  # a supervised manifest's image has the code


class CodeVersion(TypedDict):
    """A script's code, as its launcher or one `gangflow update` has found it."""

    number: int
    user: str
    source: Source
    code: Ref | None  # None if a local run could not pack its files
    included: Ref | None
    changes: str  # since the version before, in words


class AttemptCode(TypedDict):
    """The files that a local script had when one of its later attempts began."""

    code: Ref | None  # None if they could not be packed
    changes: str  # since the attempt before, in words


class Hold(TypedDict):
    """That a task's agents are kept after its last failure."""

    attempt: int
    until: float  # a time


class Pins(TypedDict):
    """The exact packages that a request was resolved to."""

    conda: list[str]
    pypi: list[str]


class Lock(TypedDict):
    """A step's packages, as resolved for one platform."""

    pins: Pins
    parts: list[Ref]  # archives of the installed files, for pods


class SentBlobs(TypedDict):
    """Blobs that a run sends to its pods. They are named here so that `gangflow gc` keeps them."""

    blobs: list[Ref]


class CardRecord(TypedDict):
    """One card of a task. Each reference is to a block, which is a blob of JSON."""

    type: str
    id: str | None
    title: str | None
    pathspec: str
    attempt: int
    state: str  # running, succeeded or failed
    began: float
    time: float
    components: list[Ref]
    parameters: list[Ref]
    artifacts: list[Ref]


class Site(TypedDict):
    """A namespace in which a run has gangs, so that another terminal can find its pods."""

    context: str | None
    namespace: str
    has_jobsets: bool


class AllocationId(TypedDict):
    """The task that a gang's Kubernetes objects are named after. Later tasks may run in the same pods."""

    flow: str
    run: str
    step: str
    task: str


class AllocationUse(TypedDict):
    """Which task runs in a gang's pods now."""

    host: AllocationId
    guest: str  # the current task
    time: float


class Kept(TypedDict):
    """A gang whose pods are kept warm for the next run."""

    host: AllocationId
    kind: str  # equal for gangs whose pods are alike
    pods: int
    until: float


class Offer(TypedDict):
    """The gangs that a run has kept for its user's next run."""

    flow: str
    run: str
    user: str
    time: float
    place: list[str]  # the contexts and namespaces of the run
    gangs: list[Kept]


class HandedOn(TypedDict):
    """Which run has taken this one's warm pods."""

    to: str  # as FLOW/ID


class LeftNode(TypedDict):
    """A node that a task has left as bad."""

    node: str
    run: str  # as FLOW/ID
    task: str
    time: float
    why: str


class ManifestRoot(TypedDict):
    """The object at the top of a manifest's run in a cluster, so that another terminal can find it."""

    context: str | None
    root: dict[str, Any]  # only its apiVersion, kind, name and namespace


class OwnerRecord(TypedDict):
    """The object in a cluster that drives a run in a launcher's place."""

    kind: str  # Job or Workflow
    name: str
    namespace: str
    context: str | None


class UpstreamRun(TypedDict):
    """A run whose end a deployment waits for."""

    run: str  # as FLOW/ID


class Trigger(TypedDict):
    """The runs whose end started this one."""

    runs: list[str]  # as FLOW/ID
