"""How a session deletes a gang: the order of its requests, and what the real Job controller makes of them."""

import asyncio
import time
from types import SimpleNamespace

from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from gangflow.gang.backends.kubernetes.session import NamespaceSession, Watched
from gangflow.kube.api import JOBS, JOBSETS
from support import flows

AT_ONCE = {"gracePeriodSeconds": 1}
IN_FOREGROUND = {"propagationPolicy": "Foreground"}


def about(name, gang="gang"):
    return {"name": name, "uid": name, "labels": {GANG_LABEL: gang}}


def pod(name, phase="Pending", node="node", gang="gang", job="job"):
    metadata = about(name, gang) | {"ownerReferences": [{"kind": "Job", "name": job}]}
    return {"metadata": metadata, "spec": {"nodeName": node}, "status": {"phase": phase}}


def deletions(resource, root, pods):
    deleted = []

    async def delete(resource, name, **options):
        deleted.append((resource.plural, name, options))

    async def discard():
        session = NamespaceSession(SimpleNamespace(delete=delete), "run")
        session._informers.append((Watched.POD, SimpleNamespace(objects=dict(enumerate(pods)))))
        session.discard(resource, {"metadata": about(root)})
        await session.discarded(root)

    asyncio.run(discard())
    return deleted


def test_pods_that_are_starting_go_first_and_only_they_lose_their_grace_period():
    pods = [pod("starting"), pod("running", "Running"), pod("unplaced", node=None), pod("another's", gang="other")]
    assert deletions(JOBS, "job", pods) == [("pods", "starting", AT_ONCE), ("jobs", "job", IN_FOREGROUND)]


def test_a_job_that_would_replace_such_a_pod_is_not_left_to_the_garbage_collector():
    pods = [pod("starting", job="workers"), pod("running", "Running", job="chief")]
    assert deletions(JOBSETS, "set", pods) == [
        ("pods", "starting", AT_ONCE),
        ("jobsets", "set", IN_FOREGROUND),
        ("jobs", "workers", IN_FOREGROUND),
    ]


def test_no_pod_is_made_in_place_of_one_whose_task_has_ended_before_its_status_said_that_it_runs(project, cluster, api):
    # The hook holds the status back. A Job replaces a pod at once if that has been unready for 10 s.
    main = {"name": "main", "lifecycle": {"postStart": {"sleep": {"seconds": 25}}}}
    project.flow(flows.gang("time.sleep(10)", f"kubernetes(pod_overlay={ {'spec': {'containers': [main]}} })", size=1))
    api.on_request = lambda line: time.sleep(3) if line.startswith("DELETE") and "/jobs/" in line else None
    project.run("run")
    assert len([event for event in cluster.get("events") if event["reason"] == "SuccessfulCreate"]) == 1
