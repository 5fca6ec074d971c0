"""The order in which a session deletes a gang, with no cluster."""

import asyncio
from types import SimpleNamespace

from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from gangflow.gang.backends.kubernetes.session import NamespaceSession, Watched
from gangflow.kube.api import JOBS


def about(name, gang="gang"):
    return {"name": name, "labels": {GANG_LABEL: gang}}


def test_pods_that_are_starting_go_first_and_only_they_lose_their_grace_period():
    placed = {"nodeName": "node"}
    pods = [
        {"metadata": about("starting"), "spec": placed, "status": {"phase": "Pending"}},
        {"metadata": about("running"), "spec": placed, "status": {"phase": "Running"}},
        {"metadata": about("unplaced"), "spec": {}, "status": {"phase": "Pending"}},
        {"metadata": about("another's", "other"), "spec": placed, "status": {"phase": "Pending"}},
    ]
    deleted = []

    async def delete(resource, name, **options):
        deleted.append((name, options))

    async def discard():
        session = NamespaceSession(SimpleNamespace(delete=delete), "run")
        session._informers.append((Watched.POD, SimpleNamespace(objects=dict(enumerate(pods)))))
        session.discard(JOBS, {"metadata": about("job")})
        await session.discarded("job")

    asyncio.run(discard())
    assert deleted == [("starting", {"gracePeriodSeconds": 1}), ("job", {"propagationPolicy": "Foreground"})]
