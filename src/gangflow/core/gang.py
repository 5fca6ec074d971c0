"""Describes a gang: a set of processes with one outcome. An ordinary step is a gang of one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from gangflow.core.records import Ref

if TYPE_CHECKING:
    from gangflow.core.pod import Pod

WORKER = "worker"  # the role that every framework has
MAX_RANKS = 10_000


class _StoreAddress(TypedDict):
    url: str  # a folder, a bucket's URL, or empty for the relay
    endpoint: str | None


class StoreAddress(_StoreAddress, total=False):
    """Where a store is. It holds no credentials: each process finds its own."""

    settings: dict[str, str]  # S3's region, encryption and CA bundle, by the setting's name


class _FailurePolicy(TypedDict):
    retries: int
    wait: float | None  # seconds between retries; None backs off from no wait at all
    disruptions: int
    since: int  # attempts before this one belong to an earlier launcher's budget
    timeout: float | None
    stall_timeout: float | None
    hang_after: float  # seconds for which a gang must stand still to be called hung; with 0 it is not watched
    start_timeout: float
    grace: float
    keep_warm: float  # seconds that agents wait for another task, with no launcher
    pdb: bool  # an uncaught exception opens the debugger
    debugger_wait: float  # seconds that a rank in the debugger waits for a terminal


class FailurePolicy(_FailurePolicy, total=False):
    """When a task's attempt is given up, and how often another is made."""

    hold: float  # seconds that its agents are kept after its last failure


class Project(TypedDict):
    """A folder that a requirements file names. Only its metadata is installed, since its source travels as code."""

    extras: str  # separated by commas
    files: dict[str, str]  # of its .dist-info, by name


class _Packages(TypedDict):
    conda: list[str] | None  # match specifications
    pypi: list[str]  # lines of a requirements file
    pylock: str | None  # or the text of a pylock.toml
    python: str | None
    folder: str | None  # on the launcher, where their relative paths start
    is_isolated: bool  # or else added over the packages that are there


class Packages(_Packages, total=False):
    """What a program asks to have installed. It is locked for each platform that runs it."""

    projects: list[Project]


class Imports(TypedDict):
    """What the launcher's Python imports from the user's own folders."""

    pythonpath: list[str]
    folders: list[str]  # that .pth files add
    modules: dict[str, str]  # by name, the file or folder that an editable install's finder gives
    distributions: dict[str, dict[str, str]]  # by the name of each .dist-info, its files


class Layout(TypedDict):
    """Where a program's files lie. The other paths are relative to `root`."""

    root: str
    folder: str  # the working folder
    file: str  # the script, or the flow's file; empty for a command
    imports: Imports | None
    included: Ref | None  # the index of the files of --include
    aliases: dict[str, str]  # by a path on the launcher's machine, where it is to lead in a pod
    left_out: Ref | None  # what stayed on the launcher's machine, to explain a failure with


class _Program(TypedDict):
    path: str  # of the flow's file, relative to the code package if there is one; empty for a script
    code: Ref | None
    environment: dict[str, str]
    packages: Packages | None


class Program(_Program, total=False):
    """What a fork server loads. Tasks with equal programs can share one."""

    layout: Layout | None
    version: int  # of a script's code, which each `gangflow update` raises
    keeps_folder: bool  # it runs in its container's working folder, and not in that of the code package


class ReplicaSpec(TypedDict):
    """One role of a supervised manifest. Its texts have references, as `gang/replicas.py` describes."""

    replicas: int
    command: list[str]
    variables: list[list[str]]  # each name with its text, in order
    peers: list[int]  # the ranks whose addresses those refer to
    deciding: int  # how many of its first replicas must succeed for the job to
    is_server: bool  # it never ends by itself
    finishing: float | None  # the seconds that it gets after the job's success; None sets no limit
    restart_policy: str


class JobSpec(TypedDict):
    """A supervised manifest's job."""

    roles: list[ReplicaSpec]  # in the order of ranks
    defaults: dict[str, str]  # variables to set where they are absent
    obeys_never: bool  # a failure in a role with `restartPolicy: Never` ends the job, whatever retries are left


class _RendezvousSpec(TypedDict):
    name: str  # of the framework
    source: str | None  # of one that another package adds
    roles: dict[str, int]  # the nodes of each, in the order of ranks
    awaited: list[str]  # the job ends when the ranks of these roles have
    port: int | None


class RendezvousSpec(_RendezvousSpec, total=False):
    """How a gang's ranks find each other."""

    job: JobSpec  # takes the place of the framework and of `awaited`


class _TaskSpec(TypedDict):
    flow: str
    run: str
    step: str
    task: str
    lineage: str
    size: int  # in ranks
    nproc: int  # ranks to a node
    framework: RendezvousSpec | None  # None for an ordinary step
    store: StoreAddress
    program: Program
    policy: FailurePolicy
    secrets: list[str]  # names of variables
    kubernetes_secrets: list[str]  # names of Secrets that the task reads
    node_environments: list[dict[str, str]]
    work: Mapping[str, Any]  # read by the task process alone


class TaskSpec(_TaskSpec, total=False):
    """One task, as it is sent to a gang's leader. Only a gang of one role can have spares or an elastic size."""

    node_check: str  # a shell line that must succeed in a pod before it gets a rank
    spares: int  # nodes that wait with no rank
    elastic: list[int]  # the fewest and the most nodes; `size` is that of the most, but in an attempt's own copy


class Sizes(NamedTuple):
    """How many nodes an attempt needs, how many it can use, and how many the back end is to provide."""

    least: int
    most: int
    total: int

    @property
    def optional(self) -> int:
        return self.total - self.least

    @property
    def is_flexible(self) -> bool:
        """Whether the gang can do without any one of its nodes."""
        return self.optional > 0


class Role(NamedTuple):
    """The nodes of a gang that are alike, without its spares."""

    name: str
    replicas: int  # nodes
    pod: "Pod | None"  # None runs on this machine
    gpus: int = 0


class Gang(NamedTuple):
    """All that a back end needs to run one task."""

    roles: tuple[Role, ...]
    assignment: TaskSpec
    about: Mapping[str, str]  # for people and tools that look at the cluster
    secrets: Mapping[str, str] = {}


def sizes_of(task_spec: TaskSpec) -> Sizes:
    nodes = task_spec["size"] // task_spec["nproc"]
    least, most = task_spec.get("elastic", (nodes, nodes))
    return Sizes(least, most, most + task_spec.get("spares", 0))


def slot_count(task_spec: TaskSpec) -> int:
    """Return how many agents the back end is to provide."""
    return sizes_of(task_spec).total * task_spec["nproc"]


def resized(task_spec: TaskSpec, nodes: int) -> TaskSpec:
    """Return the task as an attempt on that many nodes sees it."""
    rendezvous = task_spec["framework"]
    if "elastic" not in task_spec or not rendezvous:
        return task_spec
    roles = dict.fromkeys(rendezvous["roles"], nodes)
    return {**task_spec, "size": nodes * task_spec["nproc"], "framework": {**rendezvous, "roles": roles}}


def is_watched_for_hangs(assignment: TaskSpec) -> bool:
    """Return whether gangflow looks for the task's hangs and stragglers. An ordinary step waits for no other rank."""
    return bool(assignment["framework"] and assignment["policy"]["hang_after"])


def roles_by_rank(assignment: TaskSpec) -> list[str]:
    """Return the name of each rank's role."""
    roles = assignment["framework"]["roles"] if assignment["framework"] else {WORKER: 1}
    return [role for role, nodes in roles.items() for _ in range(nodes * assignment["nproc"])]
