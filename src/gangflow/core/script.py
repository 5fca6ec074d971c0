"""A script or any other command, and the gang that is to run it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict


class CallRequest(TypedDict):
    """What `gangflow.call` tells its launcher, beside a `Script` that has no command."""

    function: str  # its name
    arguments: dict[str, str]  # a short text of each, by name
    pickle: str  # the path of a file
    file: str | None  # the one that the user has run
    modules: list[str]  # the top-level names that the caller has imported
    # As in `records.CallSpec`:
    python: str | None
    first_paths: list[str]
    last_paths: list[str]


class Script(NamedTuple):
    """The options of `gangflow run`, as data. Give it to `submit`."""

    command: Sequence[str]
    """`["train.py", ...]`, `["-m", "module", ...]`, or any other program with its arguments."""
    nodes: int | str | None = None
    """The workers: 1 unless this or `roles` says otherwise. `"2:4"` is an elastic size."""
    nproc_per_node: int | str = 1
    """A number, or as for torchrun `"gpu"`, `"cpu"` or `"auto"`."""
    framework: str = "torch"
    roles: Mapping[str, int | Mapping[str, Any]] = {}
    """By role, its nodes, or `{"nodes": 2, ...}` with the pod options in which it differs."""
    retries: int = 0
    timeout: float | str | None = None
    """Of each attempt: seconds, or a duration such as `"2h"`."""
    env: Mapping[str, str] = {}
    secrets: Sequence[str] = ()
    """Names of this process's variables, to pass on without showing their values anywhere."""
    output: str | Sequence[str] | None = None
    """A durable folder, or several, whose files come back from the pods."""
    resources: Mapping[str, Any] | None = None
    """The arguments of `@resources`, for each node."""
    kubernetes: Mapping[str, Any] | None = None
    """The arguments of `@kubernetes`. None runs local processes."""
    resume: str | None = None
    """An earlier run of this command, to adopt if its launcher was lost, and else to take the checkpoints of."""
    requirements: str | None = None
    """A requirements file, whose packages are added over those of the image, or of this Python."""
    checkpoint_dir: str | Sequence[str] | None = None
    """A durable folder, or several, whose files stay in the store."""
    from_run: str | None = None
    """A run of any script, whose durable folders this one starts with."""
    include: str | Sequence[str] = ()
    """Files and folders that go to the pods too, though they are ignored, large or outside the repository."""
    exclude: str | Sequence[str] = ()
    """Files, folders and patterns that do not go to the pods."""
    spares: int = 0
    """Nodes that are kept ready to take a lost one's place."""
    node_check: str | None = None
    """A shell line that must succeed on each node before it is used."""
    hold: float | str | None = None
    """How long to keep the gang after its last failure, for `gangflow exec` and `gangflow update`."""
    stall_timeout: float | str | None = None
    """The gang is restarted when training has made no progress for this long."""
    name: str | None = None
    """The name of the run. By default it is that of the script or the program."""
    tags: Sequence[str] = ()
    """Tags, to find the run by."""
    sweep: Mapping[str, Sequence[object]] = {}
    """Values by name. The script runs once for each combination, with each `{name}` filled in."""
    max_workers: int | None = None
    """How many of a sweep's combinations run at a time: 1 by default."""
