"""The program of Argo's pod that runs beside the others, and does two things that Argo does not.

- It fails the run when a pod cannot start, by a launcher's rules. Argo would wait for ever: its limits on a pending pod
  do not apply under a `retryStrategy`, and it creates one again that is deleted. So this shuts the Workflow down.
- It ends the run, and removes its gangs, when the Workflow is terminated or deleted. No exit handler runs then.

The run does not depend on this pod: it goes on if the pod is lost.
"""

import asyncio
import signal
from collections.abc import Collection, Mapping

from gangflow.core import debug
from gangflow.core.aio import Background
from gangflow.core.causes import Cause
from gangflow.deploy.argo.pod import ArgoPod
from gangflow.deploy.argo.workflows import HOOKS
from gangflow.deploy.boot import REPLACE_ME, PodStart
from gangflow.exception import GangflowError
from gangflow.kube.api import WORKFLOWS, Api
from gangflow.kube.objects import Object, is_terminating
from gangflow.kube.obstacles import Obstacle, ObstacleTimer
from gangflow.kube.workloads import Workloads
from gangflow.runner import launch, owner_pods, workflow_nodes
from gangflow.runner.gangs import Gangs
from gangflow.runner.lifecycle import Failed
from gangflow.runner.owner import connected, is_over
from gangflow.runner.owner_pods import Pending

_POLL_SECONDS = 3.0
_STARTING = Obstacle({"kind": "start_timeout", "message": "its pod is still pending"})


def main(start: PodStart, workflow: str, namespace: str, call: str) -> int:
    """Watch until the `call` beside this pod is over, which is the flow's steps or its exit hooks."""
    with ArgoPod(start, workflow, namespace) as pod:
        return asyncio.run(_Watch(pod, workflow, call).run(namespace))


class _Watch:
    """Looks at the Workflow every few seconds, and once more when the pod is told to end."""

    def __init__(self, pod: ArgoPod, workflow: str, call: str) -> None:
        assert isinstance(pod.bundle.work, Gangs)
        self._pod = pod
        self._plan = pod.bundle.work.plan
        self._workflow = workflow
        self._call = call
        self._is_in_exit_handler = call == HOOKS
        self._has_run: set[str] = set()  # the steps whose images are recorded
        self._timers = {name: ObstacleTimer(it.pod.start_timeout) for name, it in self._plan.steps.items() if it.pod}

    async def run(self, namespace: str) -> int:
        sigterm = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sigterm.set)
        async with connected(self._pod.bundle.context, namespace) as api:
            self._workloads = Workloads(api, Background())
            while True:
                is_last = sigterm.is_set()
                with debug.ignoring(GangflowError):  # an outage of the store or the cluster
                    if await self._look(api):
                        return 0
                if is_last:
                    return REPLACE_ME
                with debug.ignoring(asyncio.TimeoutError):
                    await asyncio.wait_for(sigterm.wait(), _POLL_SECONDS)

    async def _look(self, api: Api) -> bool:
        """Do what is due, and return whether that is all."""
        workflow = await api.get(WORKFLOWS, self._workflow)
        if not workflow or is_terminating(workflow) or workflow["spec"].get("shutdown") == "Terminate":
            records = self._pod.records
            records.finish(owner_pods.end_of_workflow(records, workflow))
            await launch.clear(records, self._pod.bundle.settings, self._pod.emit)
            return True
        if workflow_nodes.nodes_of(workflow) is None:
            self._say("Argo no longer keeps its nodes in this Workflow, so pods that cannot start are not noticed.")
            return True
        if self._is_call_over(workflow):
            return True
        pending = await owner_pods.pending(api, workflow)
        running = workflow_nodes.running_steps(workflow)
        if not self._has_run.issuperset(running):
            await owner_pods.note_images(api, self._pod.records, self._workflow)
            self._has_run.update(running)
        if self._must_shut_down(pending, running):
            shutdown = "Terminate" if self._is_in_exit_handler else "Stop"  # Stop spares the exit handler
            await api.patch(WORKFLOWS, self._workflow, {"spec": {"shutdown": shutdown}})
            return True
        return False

    def _is_call_over(self, workflow: Object) -> bool:
        if is_over(workflow) or workflow_nodes.has_ended(workflow, self._call):
            return True
        if self._is_in_exit_handler:
            return False
        verdicts = self._pod.records.verdicts(self._plan.graph.end)  # which comes some seconds before Argo's word
        return bool(verdicts) and not verdicts[-1]["cause"]

    def _must_shut_down(self, pending: Mapping[str, Pending], running: Collection[str]) -> bool:
        """Return whether a pod is not worth waiting for. If that fails the run, record it."""
        if self._is_in_exit_handler:
            cause = self._overdue(self._plan.graph.end, pending)  # their pod is like the end step's
            if cause:
                self._say(f"The exit hooks did not run: {cause['message']}")
            return bool(cause)
        for step in self._timers:
            cause = self._overdue(step, {key: it for key, it in pending.items() if it.step == step}, step in running)
            if cause:
                self._pod.records.failure.claim(Failed.for_cause(step, cause).report)
                return True
        is_held_up = any(it.obstacle or it.queued for it in pending.values())
        return is_held_up and bool(self._pod.records.failure.read())

    def _overdue(self, step: str, pending: Mapping[str, Pending], is_running: bool = False) -> Cause | None:
        """Say what a step's pods wait for, and return the cause of a wait that has been too long.

        While another pod of the step `is_running`, the start's timeout does not apply, since its end will make room.
        """
        obstacles = {key: it.obstacle or _STARTING for key, it in pending.items() if not it.queued}
        if is_running:
            obstacles = {key: it for key, it in obstacles.items() if it.patience is not None}
        queued = [it.queued for it in pending.values() if it.queued]
        in_queue = self._workloads.obstacle(queued)
        if in_queue:
            obstacles["queue"] = in_queue
        shown = in_queue or next((it.obstacle for it in pending.values() if it.obstacle), None)
        if shown:
            self._pod.emit({"kind": "waiting", "task": step, "text": shown.cause["message"]})
        return self._timers[step].expired(obstacles)

    def _say(self, text: str) -> None:
        self._pod.emit({"kind": "notice", "text": text})
