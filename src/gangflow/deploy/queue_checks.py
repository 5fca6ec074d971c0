"""Checks the queues of a run that will have no launcher.

A driver names no queue. But a LocalQueue named `default` takes it all the same, and it then holds some of that queue's
quota for as long as its gangs wait for theirs.
"""

import collections
import dataclasses

from gangflow.core import values
from gangflow.core.gang import Gang
from gangflow.deploy.driver_spec import DriverSpec, Warn
from gangflow.exception import GangflowError
from gangflow.gang.backends.kubernetes.access import check_queue_of_step, default_queue
from gangflow.gang.backends.kubernetes.render import NEVER_RUN, in_queue, pod_of, render
from gangflow.gang.backends.kubernetes.render_pod import queue_labels
from gangflow.kube.api import Api
from gangflow.kube.queues import Queues, requests_of


async def check_queues(api: Api, driver: DriverSpec, warn: Warn) -> None:
    """Raise if a gang would never be admitted. If the driver is going to be queued, suit it to that."""
    queues = await Queues.find(api)
    default = await default_queue(api, driver.gang) if queues else None
    gangs = [in_queue(gang, default) for gang in driver.gangs]
    for gang in gangs:
        await check_queue_of_step(api, gang, queue_labels(pod_of(gang.roles[0])))
    if not queues or not default:
        return
    driver.default_queue = default
    driver.pod = dataclasses.replace(driver.pod, disk=values.disk(0))
    await queues.check(default)
    await _check_room(queues, default, driver, gangs, warn)


async def _check_room(queues: Queues, default: str, driver: DriverSpec, gangs: list[Gang], warn: Warn) -> None:
    """Raise if the driver is known to hold quota that a gang cannot do without, and warn if it may."""
    behind = await queues.local_queues() or {}
    sharing = [gang for gang in gangs if behind.get(str(pod_of(gang.roles[0]).queue)) == behind.get(default)]
    if not sharing:
        return
    held = f"The queue '{default}' takes the driver too, which holds cpu={driver.pod.cpu.text} and "
    held += f"memory={driver.pod.memory.text} of its quota during the run."
    quota = await queues.quota(default)
    for gang in sharing:
        is_size_known = not gang.assignment["program"]["path"] or not gang.assignment["framework"]
        if quota and is_size_known and not quota.exceeded(_requests(gang)):
            lacking = quota.exceeded(_requests(gang, driver.gang))
            if lacking:
                raise GangflowError(
                    f"{held} Step '{gang.assignment['step']}' would then lack {' and '.join(lacking)} for ever. "
                    "Ask for less, use another queue, or run with a launcher."
                )
    warn(f"{held} A gang that needs all of that quota will never start.")


def _requests(*gangs: Gang) -> dict[str, float]:
    total = collections.Counter[str]()
    for gang in gangs:
        for entry in render(gang, None, True, NEVER_RUN)[0]["spec"]["replicatedJobs"]:
            job = entry["template"]["spec"]
            total.update(requests_of(job["template"], job["parallelism"]))
    return dict(total)
