"""`current`: what a step may know about the task that it runs in."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gangflow.flow import metrics
from gangflow.store.base import Store


class Parallel(NamedTuple):
    """A task's place in its gang, as `current.parallel`."""

    main_ip: str
    num_nodes: int
    node_index: int
    control_task_id: str


class Current:
    """The type of `current`. The task fills it in, `@project` adds its attributes, and a gang adds `parallel`."""

    is_running_flow = False
    is_parallel = False
    flow_name: str | None = None
    run_id: str | None = None
    step_name: str | None = None
    task_id: str | None = None
    pathspec: str | None = None
    retry_count: int | None = None
    origin_run_id: str | None = None
    namespace: str | None = None
    username: str | None = None
    tags: set[str] | None = None
    parameter_names: list[str] | None = None
    tempdir = "."
    parallel: Parallel
    _store: Store | None = None  # where the client looks from inside a step

    def __init__(self) -> None:
        self._on_demand: dict[str, Callable[[], Any]] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_on_demand", ()):
            where = "in this step" if self.is_running_flow else "outside a step"
            raise AttributeError(f"current.{name} is not available {where}.")
        return self.__dict__.setdefault(name, self._on_demand[name]())

    def log_metrics(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Log numbers, as in `current.log_metrics(step=10, loss=0.5)`. `total_steps` gives the time left."""
        metrics.log({**(values or {}), **named})

    def _let_go(self) -> None:
        """Drop what refers to the flow, so that its objects are finalized while Python can still print."""
        self._on_demand = {}
        for name in ("card", "checkpoint"):
            vars(self).pop(name, None)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)


current = Current()
