"""The base class of flows."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from gangflow.core.records import Ref
from gangflow.exception import GangflowError, MissingInMergeArtifactsException, UnhandledInMergeArtifactsException
from gangflow.flow.current import current
from gangflow.flow.state import Artifacts, JoinInput

STEP_ARGUMENTS = ("step", "--gangflow-agent")  # in a task's `sys.argv`, each before its value
pending_tasks: "list[Callable[[type[FlowSpec]], int]]" = []  # in a task's process, what `MyFlow()` is to call


class FlowSpec(Artifacts):
    """The base class of flows. Mark methods with `@step`, and instantiate the class to start its command line."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__ == "__mp_main__" and STEP_ARGUMENTS[1] in sys.argv[:-1]:  # a worker that a step has spawned
            from gangflow.gang import debugger

            debugger.enable(sys.argv[sys.argv.index(STEP_ARGUMENTS[1]) + 1])

    def __init__(self, use_cli: bool = True) -> None:
        if not use_cli or type(self).__module__ == "__mp_main__":  # a worker of multiprocessing runs the file too
            return
        if pending_tasks:
            sys.exit(pending_tasks.pop()(type(self)))
        if current.is_running_flow:
            name = type(self).__name__
            raise GangflowError(f"{name}() cannot start a flow inside a step. Use Runner, or {name}(use_cli=False).")
        if set(STEP_ARGUMENTS) <= set(sys.argv):
            from gangflow.task import reentry

            sys.exit(reentry.run(type(self), sys.argv))
        from gangflow.cli.start import main

        main(type(self))

    def next(self, *steps: Callable[..., object] | dict[Any, Callable[..., object]], **how: Any) -> None:
        """Name what follows this step. `how` is one of `foreach`, `num_parallel` and `condition`."""
        if self._gangflow.next:
            raise GangflowError(f"Step '{current.step_name}' called self.next(...) twice. Call it once, at the end.")
        self._gangflow.next = steps, how

    def merge_artifacts(
        self, inputs: Iterable[JoinInput], exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """In a join, adopt each artifact on which the inputs agree, unless it is already set."""
        state = self._gangflow
        if not state.is_join:
            raise GangflowError(f"merge_artifacts is for joins, and step '{current.step_name}' takes no inputs.")
        excluded = _names(exclude)
        included = _names(include)
        if excluded and included:
            raise GangflowError("merge_artifacts takes either exclude or include, not both.")
        settled = {*self.__dict__, *state.artifacts, *state.constants}
        merged: dict[str, Ref] = {}
        conflicts = set()
        for item in inputs:
            for name, ref in item._gangflow.artifacts.items():
                wanted = name in included if included else name not in excluded
                if wanted and name not in settled and merged.setdefault(name, ref)["sha"] != ref["sha"]:
                    conflicts.add(name)
        # A conflict over a private name is no error, unless that name was asked for.
        unhandled = sorted(name for name in conflicts if not name.startswith("_") or name in included)
        if unhandled:
            raise UnhandledInMergeArtifactsException(
                f"The inputs of '{current.step_name}' disagree about {', '.join(unhandled)}. "
                "Set each on self before merge_artifacts, or exclude it.",
                unhandled,
            )
        missing = sorted(included - settled - merged.keys())
        if missing:
            raise MissingInMergeArtifactsException(
                f"No input of '{current.step_name}' has {', '.join(missing)}. Remove it from include.", missing
            )
        state.artifacts.update({name: ref for name, ref in merged.items() if name not in conflicts})

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if name == "name":
                return type(self).__name__
            raise error from None

    def __setattr__(self, name: str, value: Any) -> None:
        if "_gangflow" in self.__dict__ and name in self._gangflow.constants:
            raise AttributeError(f"'{name}' is a parameter or a class constant, and is read-only. Use another name.")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._gangflow.artifacts.pop(name, None) is None or name in self.__dict__:
            super().__delattr__(name)


def _names(names: Iterable[str] | None) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())
