"""Tells a gang scheduler of a gang, by a PodGroup that the gang's root owns.

The role `edit` does not include PodGroups. Without that permission the Jobs are annotated, for a scheduler that can
make the group by itself.
"""

from collections.abc import Callable, Iterable

from gangflow.exception import GangflowError
from gangflow.gang.backends.kubernetes.render import jobs_of
from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from gangflow.kube import pod_groups
from gangflow.kube.api import Api
from gangflow.kube.objects import Object, labels_of
from gangflow.kube.pod_groups import Policy, Support

VERBS = ("create",)  # a group is deleted with its owner


class Grouping:
    """Adds to gangs' objects what their schedulers need, in one namespace."""

    def __init__(self) -> None:
        self.supports: dict[str | None, Support] = {}  # by the scheduler's name

    async def prepare(self, api: Api, samples: Iterable[list[Object]], say: Callable[[str], None]) -> None:
        """Find out what the cluster offers to each sample gang, and say where that is not all pods or none."""
        notices = []
        for objects in samples:
            name, _ = _scheduled(objects)
            if name not in self.supports:
                self.supports[name] = await pod_groups.support(api, name, VERBS)
            support = self.supports[name]
            if support.is_absent:
                raise GangflowError(
                    f"scheduler_name is '{name}', but {support.lack}, so nothing would place the pods. "
                    "Install that scheduler, or remove the option."
                )
            if not self.add_to(objects):
                fix = "Grant it" if support.is_served else "Install its CRD"
                notices.append(f"'{name}' may place only part of a gang, as {support.lack}. {fix} to get all or none.")
        for notice in dict.fromkeys(notices):
            say(notice)

    def add_to(self, objects: list[Object], optional: int = 0) -> bool:
        """Add to a gang's rendered objects. Return False if its gang scheduler cannot be told of the whole gang.

        The gang can start without `optional` of its pods. Without `prepare`, as in a dry run, a scheduler is known
        by its usual name.
        """
        name, jobs = _scheduled(objects)
        support = self.supports.get(name, Support(pod_groups.named(name)))
        scheduler = support.scheduler
        templates = [job["spec"]["template"] for job in jobs]
        size = sum(job["spec"]["parallelism"] for job in jobs) - optional
        if not scheduler or size < 2 or any(map(scheduler.group_of, templates)):  # the user may have made a group
            return True
        root = objects[0]
        if support.lack:
            return scheduler.annotate(root, jobs, optional)
        metadata = {key: value for key, value in root["metadata"].items() if key in ("namespace", "labels")}
        group = scheduler.group({"name": labels_of(root)[GANG_LABEL], **metadata}, Policy(size), templates)
        for template in templates:
            scheduler.join(template, group)
        objects.insert(1, group)
        return True


def _scheduled(objects: list[Object]) -> tuple[str | None, list[Object]]:
    """Return the name of the gang's scheduler, and the Jobs or Job templates whose pods it places."""
    jobs = jobs_of(objects)
    name = pod_groups.scheduler_name(job["spec"]["template"] for job in jobs)
    return name, [job for job in jobs if job["spec"]["template"]["spec"].get("schedulerName") == name]
