"""What all parts agree on about a run's metrics: the names of resources, and how far training has got."""

import re
from collections.abc import Mapping
from typing import TypedDict

FILE_VARIABLE = "GANGFLOW_METRICS_FILE"
TIME_KEY = "_time"  # in a line of that file: when it was written, in seconds since 1970
URL_VARIABLE = "KUBEFLOW_TRAINER_SERVER_URL"

CPU = "system/cpu"
MEMORY = "system/memory"
NETWORK_RECEIVED = "system/network_received"
NETWORK_SENT = "system/network_sent"
GPU_USE = "system/gpu_use"
GPU_MEMORY = "system/gpu_memory"
GPU_TEMPERATURE = "system/gpu_temperature"
RESOURCE_UNITS = {
    CPU: "cores",
    MEMORY: "B",
    GPU_USE: "%",
    GPU_MEMORY: "B",
    GPU_TEMPERATURE: "°C",
    NETWORK_RECEIVED: "B/s",
    NETWORK_SENT: "B/s",
}


class Progress(TypedDict):
    """How far an attempt's training has got. None stands for unknown."""

    step: int | None
    total_steps: int | None
    rate: float | None  # steps a second, over the last minute
    seconds_left: float | None
    loss_name: str | None
    loss: float | None
    time: float  # when the step last changed, by the leader's clock
    interval: float  # seconds between its last two changes
    idle_gpus: int


class Latest(TypedDict):
    """The record of an attempt's latest figures. It is replaced as they change."""

    progress: Progress
    values: dict[str, float]  # by name, the last of the lowest rank that logs it; resources are left out
    notices: list[str]


class SeriesSource(TypedDict):
    """Where the points of one rank's series come from."""

    name: str  # of the series
    rank: int
    tag: str  # the name that they are logged under
    label: str  # of their writer, for people
    place: str  # a TensorBoard folder below the one that was searched, with `HOST` for the host; or else the label
    first_step: float | None  # of the series, in the attempt in which it began


class SeriesSources(TypedDict):
    """The record of the last source of each name, as of one attempt."""

    sources: list[SeriesSource]


def is_loss(name: str) -> bool:
    """Whether the name is that of a loss, and not of a factor of one, as DeepSpeed's `loss_scale` is."""
    return bool(re.search(r"loss(?![-_ /]?(scale|weight)(?![a-z]))", name.lower()))


def is_training_loss(name: str) -> bool:
    return is_loss(name) and not any(word in name.lower() for word in ("val", "test"))


def importance(name: str) -> tuple[bool, bool, int, str]:
    """Return a key that sorts the training loss first, then the other losses, and then the rest by name."""
    if not is_loss(name):
        return True, True, 0, name
    return False, not is_training_loss(name), len(name), name


def past_proxy(url: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep requests for the URL from a proxy. urllib sends even loopback's there."""
    if not any(name in environment for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")):
        return {}
    address = url.split("/")[2]
    # With neither name set, it takes the weaker one, so that either still works if the program sets it later.
    given = {name: environment[name] for name in ("no_proxy", "NO_PROXY") if name in environment} or {"NO_PROXY": ""}
    return {name: f"{hosts},{address}".lstrip(",") for name, hosts in given.items() if hosts != "*"}
