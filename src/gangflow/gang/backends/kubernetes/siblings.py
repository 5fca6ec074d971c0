"""The tasks of a run's foreaches, which often ask for more room than the cluster has, and then take turns."""

from gangflow.core.task_ids import TaskId
from gangflow.gang.backends.kubernetes.gang_pods import GangPods


class Siblings:
    """Lets each task inside a foreach know whether another one is running."""

    def __init__(self) -> None:
        self._pods: dict[str, GangPods] = {}  # by task

    def add(self, task: str, pods: GangPods) -> None:
        """Note a task's pods until `remove`. A task outside any foreach has no siblings, and is none."""
        parsed = TaskId.parse(task)
        if parsed and parsed.indices:
            self._pods[task] = pods
        pods.has_running_sibling = lambda: task in self._pods and self._is_any_running()

    def remove(self, task: str) -> None:
        self._pods.pop(task, None)

    def _is_any_running(self) -> bool:
        """Only a whole gang counts, or two that each hold a part would wait for ever."""
        return any(pods.is_whole for pods in self._pods.values())
