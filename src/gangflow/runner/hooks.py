"""`@exit_hook`: once a run's outcome is known, its hooks are called in a task of their own."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from gangflow.core import values
from gangflow.core.events import Emit
from gangflow.core.gang import Gang
from gangflow.core.records import Verdict
from gangflow.core.task_ids import EXIT_HOOK
from gangflow.exception import GangflowError
from gangflow.runner.gangs import Gangs
from gangflow.runner.plan import StepPlan
from gangflow.runner.walk import Task

TASK = EXIT_HOOK
ON_SUCCESS = "on_success"
ON_ERROR = "on_error"
RunGang = Callable[[Gang], Awaitable[Verdict]]


class Hooks(NamedTuple):
    """A flow's exit hooks: the outcomes that have any, and the image that they run in."""

    occasions: list[str]
    image: str | None

    @classmethod
    def of(cls, flow: str, declared: list[Mapping[str, Any]]) -> "Hooks":
        """Check and gather the arguments of each `@exit_hook`."""
        from gangflow.core.kube_values import image  # a flow with no hooks does not pay for the import

        images = set()
        for each in declared:
            if not each.get(ON_SUCCESS) and not each.get(ON_ERROR):
                raise GangflowError(f"{flow}, @exit_hook: give it functions, as on_success=[...] or on_error=[...].")
            try:
                images |= set(values.arguments(each.get("options", {}), {"image": image}).values())
            except ValueError as error:
                raise GangflowError(f"{flow}, @exit_hook: in its options, {error}") from None
        if len(images) > 1:
            raise GangflowError(f"{flow}, @exit_hook: all hooks run in one pod, so they can name only one image.")
        occasions = [name for name in (ON_SUCCESS, ON_ERROR) if any(each.get(name) for each in declared)]
        return cls(occasions, next(iter(images), None))

    def gang(self, gangs: Gangs, occasion: str) -> Gang:
        """Return the hooks' gang. It has the end step's variables, secrets and packages, and its pod with no GPUs."""
        step = gangs.plan.steps[gangs.plan.graph.end]
        gang = gangs.of(Task(step.node, TASK, (), [], 1), 0, [])
        gang.assignment.update({"step": TASK, "work": {"hooks": occasion, "secrets": step.options.get("secrets")}})
        gang.assignment["policy"].update({"retries": 0, "timeout": None, "stall_timeout": None, "hold": 0})
        if step.pod:
            import dataclasses  # a local run does not pay for the import

            pod = dataclasses.replace(step.pod, gpu=0, image=self.image or step.pod.image)
            gang = gang._replace(roles=(gang.roles[0]._replace(pod=pod),))
        return gang._replace(about={**gang.about, "step_name": TASK})

    async def call(self, gangs: Gangs, state: str, run_gang: RunGang, emit: Emit) -> None:
        """Run the hooks for a run's final state. Nothing here changes that state."""
        occasion = ON_SUCCESS if state == "succeeded" else ON_ERROR
        if occasion not in self.occasions:
            return
        try:
            verdict = await run_gang(self.gang(gangs, occasion))
            trouble = verdict["cause"]["message"] if verdict["cause"] else None
        except GangflowError as error:
            trouble = str(error)
        if trouble:
            emit({"kind": "notice", "text": f"The exit hooks did not run to their end: {trouble}"})

    async def call_here(self, gangs: Gangs, state: str, run_gang: RunGang, emit: Emit) -> None:
        """Run the hooks on the launcher's machine, which has no use for packages that were locked for a pod."""
        end = gangs.plan.steps[gangs.plan.graph.end]
        if end.is_code_shipped:
            gangs = gangs_with(gangs, end._replace(pod=None, packages=None))
        await self.call(gangs, state, run_gang, emit)


def gangs_with(gangs: Gangs, step: StepPlan) -> Gangs:
    """Return the gangs with one step's plan replaced."""
    return gangs._replace(plan=gangs.plan._replace(steps=gangs.plan.steps | {step.node.name: step}))
