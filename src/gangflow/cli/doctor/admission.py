"""Checks whether a gang with the user's options would be let in: its queue, scheduler, LimitRanges and quotas."""

from collections.abc import Sequence

from gangflow.cli.doctor import limit_ranges, quotas
from gangflow.cli.doctor.amounts import option_for, shown
from gangflow.cli.doctor.findings import Findings
from gangflow.cli.doctor.limit_ranges import SizedPod
from gangflow.cli.doctor.quotas import QuotaUse
from gangflow.core.debug import ignoring
from gangflow.core.gang import Gang
from gangflow.exception import GangflowError
from gangflow.gang.backends.kubernetes import access, source
from gangflow.gang.backends.kubernetes.grouping import Grouping
from gangflow.gang.backends.kubernetes.render import NEVER_RUN, in_queue, pod_of, render
from gangflow.gang.backends.kubernetes.render_pod import queue_labels
from gangflow.kube import pod_groups
from gangflow.kube.api import CONFIGMAPS, Api, ApiError, Resource
from gangflow.kube.objects import Object
from gangflow.kube.pod_status import false_condition
from gangflow.kube.queues import Queues, Quota, requests_of

_LEFT_TO_THE_GANG = "The check `gang` tries pods of that size."


async def check(findings: Findings, api: Api, asked: Gang, small: Gang, as_jobset: bool) -> Gang | None:
    """Check the gang that was asked for. Return which of the two the trial is to run, if either would be let in."""
    default = None if pod_of(asked.roles[0]).queue else await access.default_queue(api, asked)
    queued = in_queue(asked, default)
    with findings.checking("kueue"):
        await _check_queue(findings, api, queued, is_default=bool(default))
    with findings.checking("scheduler"):
        await _check_scheduler(findings, api, queued)
    ranges = await _listed(api, limit_ranges.RESOURCE)
    limits = await _listed(api, quotas.RESOURCE)
    objects = {"jobs.batch": 1, "services": 1, "secrets": 1, "jobsets.jobset.x-k8s.io": int(as_jobset)}
    with ignoring(ApiError):
        objects["configmaps"] = sum([not await api.has(CONFIGMAPS, name) for name in source.names()])

    def weighed(gang: Gang) -> tuple[list[str], QuotaUse]:
        pod = SizedPod(_template(in_queue(gang, default))["spec"], ranges or ())
        return pod.faults(), QuotaUse(limits or (), pod, gang.assignment["size"], objects)

    faults, use = weighed(asked)
    _judge(findings, "limit-range", "LimitRanges", ranges, faults, [], ["Your pods meet the namespace's LimitRanges."])
    _judge(findings, "quota", "ResourceQuotas", limits, use.faults, use.waits, use.left or ["None limits your pods."])
    is_in_doubt = ranges is None or limits is None or findings.found["kueue"]["state"] == "warning"
    for gang in [asked] if is_in_doubt else [small, asked]:
        faults, use = weighed(gang)
        if not faults and not use.faults:
            return gang
    return None


def _template(gang: Gang) -> Object:
    return dict(render(gang, None, False, NEVER_RUN)[0]["spec"]["template"])


async def _listed(api: Api, resource: Resource) -> list[Object] | None:
    """Return the namespace's objects, or None if they may not be read."""
    with ignoring(ApiError):
        return list((await api.list(resource))["items"])
    return None


def _judge(
    findings: Findings,
    check: str,
    kinds: str,
    found: Sequence[Object] | None,
    faults: list[str],
    waits: list[str],
    otherwise: list[str],
) -> None:
    if found is None:
        findings.add(check, "warning", f"You may not list {kinds}, so your pods are unchecked. {_LEFT_TO_THE_GANG}")
    elif not found:
        findings.add(check, "ok", f"The namespace has no {kinds}.")
    elif faults or waits:
        findings.add(check, "failed" if faults else "warning", "\n".join(faults + waits))
    else:
        findings.add(check, "ok", "\n".join(otherwise))


async def _check_queue(findings: Findings, api: Api, gang: Gang, is_default: bool) -> None:
    pod = pod_of(gang.roles[0])
    await access.check_queue(api, gang, queue_labels(pod))
    queues = await Queues.find(api)
    if not queues:
        findings.add("kueue", "absent", "Needed only by the option `queue`.")
    elif not pod.queue:
        names = ", ".join(sorted(await queues.local_queues() or ()))
        findings.add("kueue", "ok", "Installed. Your gangs use no queue." + (f" There are: {names}." if names else ""))
    else:
        await _check_active(api, queues, pod.queue)
        subject = f"The queue '{pod.queue}'" + (", which takes gangs that name none," if is_default else "")
        _judge_room(findings, subject, await queues.quota(pod.queue), gang)


async def _check_active(api: Api, queues: Queues, queue: str) -> None:
    """Raise if the LocalQueue is inactive. It also reports on its ClusterQueue, which few users may read."""
    inactive = None
    with ignoring(ApiError):
        inactive = false_condition(await api.get(queues.resource("localqueues"), queue) or {}, "Active")
    if inactive:
        why = inactive.get("message", "").rstrip(".")
        raise GangflowError(f"The queue '{queue}' is inactive: {why}. Tell its admin, or use another queue.")


def _judge_room(findings: Findings, subject: str, quota: Quota | None, gang: Gang) -> None:
    size = gang.assignment["size"]
    requests = requests_of(_template(gang), size)
    takes = f"A gang of {size} pods takes {', '.join(f'{shown(it)} {name}' for name, it in requests.items())}."
    if not quota:
        findings.add("kueue", "warning", f"{subject} has a quota that you may not read. {takes} {_LEFT_TO_THE_GANG}")
        return
    exceeded = quota.exceeded(requests | {"pods": size})
    uncovered = quota.uncovered(requests)
    if exceeded:
        most = " and ".join(f"{shown(quota.most[name])} {name}" for name in exceeded)
        options = " and ".join(option_for(name) for name in exceeded if name in requests)
        fix = f"Lower {options}, or use another queue" if options else "Use another queue"
        raise GangflowError(f"{subject} gives at most {most}. {takes} {fix}.")
    if uncovered:
        findings.add(
            "kueue",
            "warning",
            f"{subject} does not cover {' or '.join(uncovered)}, so it admits your pods only if Kueue overlooks that. "
            f"Ask for no {' or '.join(map(option_for, uncovered))}, or have the ClusterQueue '{quota.cluster_queue}' "
            f"cover it. {_LEFT_TO_THE_GANG}",
        )
    else:
        findings.add("kueue", "ok", f"{subject} can admit your pods. {takes}")


async def _check_scheduler(findings: Findings, api: Api, gang: Gang) -> None:
    name = pod_groups.scheduler_name([_template(gang)])
    if not name:
        findings.add("scheduler", "ok", "The default one.")
        return
    notices: list[str] = []
    grouping = Grouping()
    await grouping.prepare(api, [render(gang, api.namespace, False, NEVER_RUN)], notices.append)
    (support,) = grouping.supports.values()
    if support.lack:
        by_itself = f"'{name}' must group the pods by itself, as {support.lack}. Grant it to get all or none."
        findings.add("scheduler", "warning", "\n".join(notices) or by_itself)
    elif support.scheduler:
        findings.add("scheduler", "ok", f"'{name}' gets a PodGroup of {support.scheduler.title} for each gang.")
    else:
        findings.add("scheduler", "ok", f"'{name}', which is not known as a gang scheduler.")
