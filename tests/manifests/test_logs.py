"""Following a pod's log, from an API server that the test plays."""

import asyncio
from types import SimpleNamespace

from gangflow.kube.client import Declined
from gangflow.standalone.cluster.logs import Follower
from gangflow.waiting import Changes, cancel


def line(number, text=None):
    return b"2026-01-01T00:00:00.%09dZ %s" % (number, text or b"line %d\n" % number)


def pod(restarts, state):
    status = {"name": "main", "restartCount": restarts, "state": {state: {"startedAt": "then"}}}
    return {"metadata": {"name": "p", "uid": "u"}, "status": {"containerStatuses": [status]}}


def test_no_line_is_lost_cut_or_doubled_through_breaks_and_restarts():
    replies = [  # each with the pod's state after it
        ([line(1), line(2)[:35], ConnectionError("cut")], pod(0, "running")),
        ([Declined(503)], pod(0, "running")),
        ([line(1), line(2)[:9], line(2)[9:], line(3)[:35]], pod(0, "running")),
        ([line(5)], pod(1, "running")),  # the kubelet is at the next life before the pod's status is
        ([line(1), line(2), line(3), line(4)], pod(1, "terminated")),
        ([line(5), line(6, b"no line end")], pod(1, "terminated")),
    ]
    asked, written = [], []

    async def scenario():
        async def stream(path, params, idle_seconds):
            asked.append(sorted(params.keys() - {"container", "timestamps"}))
            parts, follower.pod = replies.pop(0)
            for part in parts:
                if isinstance(part, Exception):
                    raise part
                yield part

        journal, changes = SimpleNamespace(write=lambda source, stream, lines: written.extend(lines)), Changes()
        api = SimpleNamespace(client=SimpleNamespace(stream=stream), namespace="ns")
        follower = Follower(api, pod(0, "running"), "main", journal, changes)
        following = asyncio.create_task(follower.follow())
        assert await changes.until(lambda: not replies and not follower.is_behind, 30)
        await cancel([following])

    asyncio.run(scenario())
    assert written == [b"line 1", b"line 2", b"line 5", b"line 3", b"line 4", b"no line end"]
    assert asked == [["follow"], *[["follow", "sinceTime"]] * 3, ["previous"], ["sinceTime"]]
