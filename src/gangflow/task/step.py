"""Runs a step's method on a flow that holds the task's artifacts, and stores what it leaves."""

import contextlib
import importlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from gangflow.core import redaction
from gangflow.core.debug import ignoring
from gangflow.core.records import ChangedElement, Ref, Result
from gangflow.core.settings import PREFIXES
from gangflow.core.task_ids import rank_task_id
from gangflow.exception import GangflowError, StoreError
from gangflow.flow import constants
from gangflow.flow.constants import computed_constants, store_constants
from gangflow.flow.current import Parallel, current
from gangflow.flow.flowspec import FlowSpec
from gangflow.flow.graph import members
from gangflow.flow.parameters import Input
from gangflow.flow.state import Inputs, JoinInput, State
from gangflow.gang.protocol import AttemptSpec, Work
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords
from gangflow.task.checkpoint import Checkpointer

if TYPE_CHECKING:
    from gangflow.cards.writing import Reports


class StepRun:
    """One call of a step's method: `execute` makes it, and `result` stores what it has left."""

    def __init__(
        self,
        flow_class: type[FlowSpec],
        attempt_spec: AttemptSpec,
        records: RunRecords,
        on_progress: Callable[[str, int], None],
    ) -> None:
        self._attempt_spec = attempt_spec
        self._task_spec = attempt_spec["task_spec"]
        self._on_progress = on_progress
        work = cast(Work, self._task_spec["work"])
        self._work = work
        self._records = records
        self._blobs = Blobs(records.store)
        self._node, self._local_rank = divmod(attempt_spec["rank"], self._task_spec["nproc"])
        inherited = work["parents"][0]["artifacts"] if work["parents"] and not work["is_join"] else {}
        frames = [*work["frames"], (self._node, None, None)] if work["is_gang"] else work["frames"]
        self._state = State(self._blobs, work["constants"], inherited, frames)
        self._state.is_join = work["is_join"]
        self._flow = flow_class.__new__(flow_class)
        self._flow._gangflow = self._state
        self.reports: Reports | None = None

    def execute(self, keeps_cards: bool = True) -> None:
        """Set up the flow and `current`, and call the step's method."""
        self._fix_constants()
        self._fill_current()
        if self._work["cards"] and keeps_cards:
            self._open_cards()
        elif self._work["cards"]:
            self._open_unstored_cards()
        options = self._work["checkpoint"]
        if options is not None and options.get("load_policy") != "none":
            current.checkpoint.load()
        arguments = [Inputs(self._inputs())] if self._work["is_join"] else []
        getattr(type(self._flow), self._task_spec["step"])(self._flow, *arguments)
        catch = self._work["catch"]
        if catch and catch.get("var"):
            setattr(self._flow, catch["var"], None)

    def result(self) -> Result:
        """Store the step's artifacts, and return them with where the flow goes next."""
        result: Result = {**self._transition(), **self.save()}
        checkpointer = vars(current).get("checkpoint")
        if checkpointer:
            checkpointer.finish(result)
        return result

    def save(self, skip_unpicklable: bool = False) -> Result:
        """Store the step's artifacts, and the foreach elements that it has changed."""
        if self._local_rank:
            return {"artifacts": {}}  # a join receives only what a node's first process leaves
        attributes = vars(self._flow)
        tolerated = ignoring(GangflowError) if skip_unpicklable else contextlib.nullcontext()
        self._state.load_changed_sources(attributes)
        result: Result = {"artifacts": self._state.artifacts}
        for name, value in self._values().items():
            with tolerated:
                result["artifacts"][name] = self._dump("The artifact", name, value)
        for depth in range(len(self._state.frames)):
            with tolerated:
                changed = self._changed_element(depth)
                if changed:
                    result.setdefault("elements", {})[str(depth)] = changed
        return result

    def salvage(self, seconds: float) -> Result:
        """Store those of a failed step's artifacts that can be stored in that time, and name the others."""
        from gangflow.task.deadline import results_within

        if self._local_rank:
            return {"artifacts": {}}
        results_within(seconds / 4, {"": lambda: self._state.load_changed_sources(vars(self._flow))})
        values = self._values()
        dumps = {name: partial(self._blobs.dump, value, name) for name, value in values.items()}
        stored = results_within(seconds, dumps)
        lost = sorted(values.keys() - stored.keys())
        if lost:
            print(
                f"Not kept from the failed step: {', '.join(lost)} (unpicklable, or not stored in {seconds:g} s).",
                file=sys.stderr,
            )
        # An older value must not pass for the one that was lost, unless @catch may pass it on.
        given = {name: ref for name, ref in self._state.artifacts.items() if self._work["catch"] or name not in lost}
        return {"artifacts": given | stored}

    def _values(self) -> dict[str, object]:
        """Return the attributes of `self` that are artifacts."""
        return {
            name: value
            for name, value in list(vars(self._flow).items())
            if name != "_gangflow" and not inspect.isfunction(value) and not inspect.ismethod(value)
        }

    def _changed_element(self, depth: int) -> ChangedElement | None:
        """Return what later steps get as the element of one enclosing foreach, unless it is what this step got."""
        attributes = vars(self._flow)
        element = self._state.element(depth, attributes)
        _, _, item, name, source = element.frame
        if not item or not source:
            return None  # a rank, or an element of a parameter, which is the same in every step
        if name in attributes and element.is_tied(attributes, self._state.artifacts):
            item = self._dump("An element of", name, element.latest())
            source = self._state.artifacts.get(name, source)
        elif element.has_changed:
            item = self._dump("An element of", name, element.value())
        given = self._state.frames[depth]
        return None if (item, source) == (given.item, given.source) else {"item": item, "source": source}

    def _dump(self, what: str, name: str, value: object) -> Ref:
        try:
            return self._blobs.dump(value, name)
        except StoreError:
            raise
        except Exception as error:
            raise GangflowError(
                f"{what} '{name}' ({type(value).__name__}) cannot be pickled: {error}. "
                "Keep it in a local variable, or delete it from self before the step ends."
            ) from None

    def _inputs(self) -> list[JoinInput]:
        inputs = [
            JoinInput(parent["step"], State(self._blobs, self._state.constants, parent["artifacts"], parent["frames"]))
            for parent in self._work["parents"]
        ]
        self._state.joined = [item._gangflow for item in inputs]
        return inputs

    def _transition(self) -> Result:
        """Return what `self.next(...)` has chosen: a foreach's elements, a gang's size or a switch's case."""
        result: Result = {"artifacts": {}}
        if self._work["transition"] == "end":
            return result
        if not self._state.next and self._attempt_spec["rank"] > 0:
            return result  # only rank 0 has to say that the gang goes on
        if not self._state.next:
            raise GangflowError("The step returned before it reached self.next(...). Every path must end there.")
        steps, how = self._state.next
        if "foreach" in how:
            result["splits"] = self._splits(how["foreach"])
        elif "num_parallel" in how:
            size = how["num_parallel"]
            if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
                raise GangflowError(f"num_parallel is {size!r}, but it must be a whole number, 1 or more.")
            result["num_parallel"] = int(size)
        elif "condition" in how:
            value = self._named("condition", how["condition"])
            chosen = [step for case, step in steps[0].items() if case == value]
            if not chosen:
                raise GangflowError(f"self.{how['condition']} is {value!r}, but the switch has only {list(steps[0])}.")
            if not inspect.ismethod(chosen[0]):
                raise GangflowError(f"The switch's case {value!r} names a step that an artifact hides. Rename one.")
            result["case"] = next(name for name, it in members(type(self._flow)).items() if it is chosen[0].__func__)
        return result

    def _splits(self, name: str) -> list[Ref]:
        value = self._named("foreach", name)
        limit = self._work["max_splits"]
        try:
            items = list(itertools.islice(value, limit + 1))
        except TypeError:
            raise GangflowError(f"foreach needs self.{name} to be iterable, but it is {value!r}.") from None
        if not items:
            raise GangflowError(f"foreach needs self.{name} to have an element, but it is empty.")
        if len(items) > limit:
            raise GangflowError(f"foreach over self.{name} has more than {limit} elements. Raise --max-num-splits.")
        return [self._dump("An element of", name, item) for item in items]

    def _named(self, keyword: str, name: str) -> Any:
        if not hasattr(self._flow, name):
            raise GangflowError(f'self.next has {keyword}="{name}", but self.{name} is not set.')
        return getattr(self._flow, name)

    def _fix_constants(self) -> None:
        """Replace the class constants that this process has worked out by the run's."""
        flow_class = type(self._flow)
        if self._work["defers_constants"]:
            deferred = self._records.deferred_constants()
            if deferred is None:
                own = store_constants(flow_class, self._blobs, redaction.of_task())
                deferred = self._records.claim_constants(own)
            self._state.constants = {**deferred, **self._state.constants}
        shared = {name for name, value in members(flow_class).items() if not isinstance(value, Input)}
        shared &= self._state.constants.keys()
        variables = {name for name in self._attempt_spec["environment"] if not name.startswith(PREFIXES)}
        if shared and variables:
            shared -= constants.depending_on(flow_class, variables) & computed_constants(flow_class).keys()
        for name in shared:
            setattr(flow_class, name, _Constant(name, self._state))

    def _open_cards(self) -> None:
        from gangflow.cards.writing import Reports  # cards would add a tenth to the start of every fork server

        self.reports = Reports(self._records, self._work["cards"], self._state, vars(self._flow))
        vars(current)["card"] = self.reports.current

    def _open_unstored_cards(self) -> None:
        from gangflow.cards.editing import CurrentCard, Draft

        vars(current)["card"] = CurrentCard([Draft(options) for options in self._work["cards"]])

    def _fill_current(self) -> None:
        task_spec = self._task_spec
        rank = self._attempt_spec["rank"]
        vars(current).update(self._work["current"], is_running_flow=True, is_parallel=self._work["is_gang"])
        current.flow_name = task_spec["flow"]
        current.run_id = task_spec["run"]
        current.step_name = task_spec["step"]
        current.task_id = rank_task_id(task_spec["task"], rank)
        current.retry_count = self._attempt_spec["attempt"]
        current.pathspec = f"{self._records}/{current.step_name}/{current.task_id}"
        current.tags = set(current.tags or ())
        current.tempdir = os.environ.get("GANGFLOW_TEMPDIR") or os.environ.get("METAFLOW_TEMPDIR", ".")
        if self._work["is_gang"]:
            nodes = task_spec["size"] // task_spec["nproc"]
            current.parallel = Parallel(os.environ["MF_PARALLEL_MAIN_IP"], nodes, self._node, task_spec["task"])
        current._store = self._records.store
        current._on_demand = {
            "run": lambda: _client().Run(str(self._records), _namespace_check=False),
            "task": lambda: _client().Task(current.pathspec, _namespace_check=False),
            "trigger": lambda: current.run.trigger,
            "graph": lambda: self._records.run()["graph"],
            "checkpoint": lambda: Checkpointer(self._records, self._attempt_spec, self._flow, self._on_progress),
        }


def _client() -> Any:
    return importlib.import_module("gangflow.client")


class _Constant:
    """Gives every task the run's one value of a class constant, even of one such as `time.time()`."""

    def __init__(self, name: str, state: State) -> None:
        self._name = name
        self._state = state

    def __get__(self, flow: FlowSpec | None, owner: type | None = None) -> object:
        return self._state.constant(self._name)
