"""The decorators. They only record their arguments, which `options` checks once configs have their values."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

T = TypeVar("T", bound=Callable[..., Any])


class Use(NamedTuple):
    """A decorator with its arguments, from the source or from `--with`."""

    name: str
    arguments: dict[str, Any]
    positional: tuple[Any, ...] = ()


class Decorator:
    """A decorator that adds a `Use` to its target. It works with arguments, and without parentheses."""

    def __init__(self, name: str, doc: str, **fixed: Any) -> None:
        self.__name__ = name
        self.__doc__ = doc
        self._fixed = fixed

    @overload
    def __call__(self, target: T, /) -> T: ...

    @overload
    def __call__(self, /, **arguments: Any) -> Callable[[T], T]: ...

    def __call__(self, /, *positional: Any, **arguments: Any) -> Any:
        def apply(target: T) -> T:
            use = Use(self.__name__, arguments | self._fixed, positional)
            target._decorators = [use, *uses(target)]  # type: ignore[attr-defined]
            return target

        if len(positional) == 1 and callable(positional[0]):
            target = positional[0]
            positional = ()
            return apply(target)
        return apply


def uses(target: object) -> list[Use]:
    """Return the decorators on a function, or on a class itself."""
    return list(getattr(target, "__dict__", {}).get("_decorators", ()))


step = Decorator("step", "Make a method a step. `start=True` and `end=True` free the first and last of their names.")
parallel = Decorator("parallel", "Run a gang of `num_parallel` nodes: `framework`, `nproc_per_node`, `spares`.")
pytorch_parallel = Decorator("parallel", "Metaflow's gang for PyTorch: `master_port`.", framework="pytorch_parallel")
retry = Decorator("retry", "Run a failed step again: `times=3`, `minutes_between_retries`, `disruptions=10`.")
catch = Decorator("catch", "Go on after the step has failed for good: `var=None`, `print_exception=True`.")
timeout = Decorator("timeout", "Limit each attempt: `seconds`, `minutes`, `hours`; or its silence: `stall_timeout`.")
resources = Decorator("resources", "What the step needs: `cpu=1`, `memory=4096`, `gpu`, `disk`, `shared_memory`.")
environment = Decorator("environment", "Set variables for the step: `vars={}`.")
kubernetes = Decorator("kubernetes", "Run the step in pods. It takes every pod option, and `preset`.")
checkpoint = Decorator("checkpoint", "Load the latest checkpoint before the step: `load_policy`, `keep=3`.")
card = Decorator("card", "Render a report of the task: `type`, `id`, `options`, `timeout=45`, `save_errors`.")
secrets = Decorator("secrets", "Set variables from secrets: `sources=[]`, `role`, `allow_override=False`.")
pypi = Decorator("pypi", "Run the step with these packages from an index: `packages={}`, `python`, `disabled`.")
conda = Decorator("conda", "Run the step in a conda environment: `packages={}`, `libraries={}`, `python`, `disabled`.")
pypi_base = Decorator("pypi_base", "On the class: what `@pypi` has on every step.")
conda_base = Decorator("conda_base", "On the class: what `@conda` has on every step.")
exit_hook = Decorator("exit_hook", "On the class: functions to call when a run ends, `on_success=[]`, `on_error=[]`.")
trigger_on_finish = Decorator("trigger_on_finish", "On the class: once deployed, start when `flow` or `flows` succeed.")
project = Decorator("project", "On the class: `name`, `branch=None`, `production=False`.")
schedule = Decorator("schedule", "On the class: `hourly`, `daily`, `weekly`, `cron`, `timezone`. `run` ignores it.")
