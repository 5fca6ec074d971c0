"""What running gangs in a namespace takes: permissions, and a queue that can admit them."""

from collections.abc import Mapping

from gangflow.core.debug import ignoring
from gangflow.core.gang import Gang
from gangflow.exception import GangflowError
from gangflow.gang.backends.kubernetes import grouping
from gangflow.gang.backends.kubernetes.render import NEVER_RUN, pod_of, render
from gangflow.kube import api as kube
from gangflow.kube import pod_groups, queues
from gangflow.kube.objects import QUEUE_LABEL, labels_of
from gangflow.kube.rbac import Permission

_ROOT_VERBS = ("create", "get", "list", "watch", "delete")
FOR_STEPS = [
    Permission(kube.JOBS, _ROOT_VERBS),
    Permission(kube.PODS, ("list", "watch", "delete")),
    Permission(kube.PODS, ("get", "create"), "exec"),  # a WebSocket opens with GET
    Permission(kube.EVENTS, ("list", "watch")),
    Permission(kube.CONFIGMAPS, ("get", "create")),
]
FOR_GANGS = [Permission(kube.SECRETS, ("create",)), Permission(kube.SERVICES, ("create",))]
FOR_JOBSETS = [Permission(kube.JOBSETS, _ROOT_VERBS)]
FOR_POD_GROUPS = pod_groups.permissions(grouping.VERBS)
FOR_REPLACING = [Permission(kube.PODS, ("create",))]  # without it a lost pod waits for its Job
FOR_DRIVERS = [*FOR_STEPS, *FOR_GANGS, *FOR_REPLACING, *FOR_JOBSETS, *FOR_POD_GROUPS, *queues.TO_READ]


def needed(has_gangs: bool) -> list[Permission]:
    """Return what a launcher cannot do without. JobSets are used only where they are allowed."""
    return [*FOR_STEPS, *FOR_GANGS] if has_gangs else [*FOR_STEPS]


async def check_queue(api: kube.Api, gang: Gang, labels: Mapping[str, str]) -> None:
    """Raise if the gang, whose root has these labels, would never be admitted, or needs a queue and has none."""
    for option in ("topology", "workload_priority_class"):
        if QUEUE_LABEL not in labels and any(getattr(pod_of(role), option) for role in gang.roles):
            raise GangflowError(f"The option {option} works only in a queue. Give a queue too, or leave it out.")
    await queues.check(api, labels)


async def check_queue_of_step(api: kube.Api, gang: Gang, labels: Mapping[str, str]) -> None:
    """Check as `check_queue` does, and name the gang's step in the error."""
    try:
        await check_queue(api, gang, labels)
    except GangflowError as error:
        raise GangflowError(f"Step '{gang.assignment['step']}': {error}") from None


async def default_queue(api: kube.Api, gang: Gang) -> str | None:
    """Return the queue that the API server puts the gang's Job in if it names none."""
    with ignoring(kube.ApiError):
        trial = render(gang, api.namespace, False, NEVER_RUN)[0]
        return labels_of(await api.create(kube.JOBS, trial, dry_run=True) or {}).get(QUEUE_LABEL)
    return None
