"""Which pod the operator names, given the pods' statuses in order and their logs."""

import asyncio
import json
import math
from types import SimpleNamespace

import pytest

from gangflow.kube.client import Declined
from gangflow.kube.decision import Decision, Event, Setback
from gangflow.kube.objects import timestamp
from gangflow.manifests.operator import diagnosis
from support.manifests import KEY

T = 1_000_000
JOB = {"metadata": {"uid": "js", "namespace": "ns"}}
LOST = "RuntimeError: Connection closed by peer [10.0.0.7] TOP-SECRET"


def ended(code, at, reason="Error"):
    return {
        "terminated": {"exitCode": code, "finishedAt": timestamp(T + at), "reason": reason, "message": "TOP-SECRET"}
    }


def pod(name, state=None, deleted=None, owner="job", restarts=0, last=None, **status):
    main = {"name": "main", "restartCount": restarts, "state": state or {"running": {}}, "lastState": last or {}}
    metadata = {"name": name, "uid": name, "labels": {KEY + "jobset-uid": "js"}, "ownerReferences": [{"uid": owner}]}
    metadata["creationTimestamp"] = timestamp(T - 100)
    if deleted is not None:
        metadata |= {"deletionTimestamp": timestamp(T + deleted + 30), "deletionGracePeriodSeconds": 30}
    spec = {"nodeName": f"node-{name}", "containers": [{"name": "main"}]}
    return {"metadata": metadata, "spec": spec, "status": {"phase": "Running", "containerStatuses": [main], **status}}


def explain(pods, logs, given_up=math.inf, status=None):
    """The decision, and how long the pass is put off. A log that is not given cannot be read."""

    async def stream(path, params, idle_seconds):
        name = path.split("/")[-2] + " before" * (params["previous"] == "true")
        if name not in logs:
            raise Declined(403)
        yield logs[name].encode()

    async def scenario():
        found = diagnosis.Diagnosis(SimpleNamespace(client=SimpleNamespace(stream=stream)), lambda uid: None)
        for each in pods:
            found.see(each, None)
            await found.read_logs(JOB)
        return found.explain(JOB, decision)

    decision = Decision(T, {"conditions": [{"message": "it failed"}], **(status or {})}, [Event("Failed", "it failed")])
    decision.setback = Setback("it failed", {"job": given_up})
    return decision, asyncio.run(scenario())


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(diagnosis, "_FOR_THE_PEER", 0)
    monkeypatch.setattr(diagnosis, "_FOR_THE_WATCH", 0)


EVICTED = {"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage.", "phase": "Failed"}
CASES = {
    "its peer exits first": ([pod("a", ended(1, 0)), pod("b", ended(1, 2))], {"a": LOST, "b": "boom"}, "exit_code"),
    "a kill in the same second": ([pod("a", ended(1, 0)), pod("b", ended(137, 0, "OOMKilled"))], {}, "out_of_memory"),
    "a kill beside a first process's abort": (
        [pod("a", ended(139, 0)), pod("b", ended(137, 0, "OOMKilled"))],
        {},
        "out_of_memory",
    ),
    "a crash in the same second": ([pod("a", ended(1, 0)), pod("b", ended(139, 0))], {}, "signal"),
    "the earlier of two, seen later": ([pod("a", ended(2, 1)), pod("b", ended(3, 0))], {}, "exit_code"),
    "a fault in the log": ([pod("b", ended(1, 0))], {"b": "CUDA out of memory TOP-SECRET"}, "cuda_out_of_memory"),
    "a deletion": (
        [pod("b", deleted=0), pod("a", ended(1, 30)), pod("b", ended(137, 30), 31)],
        {"a": LOST},
        "pod_deleted",
    ),
    "a deletion that fails the Job at once": ([pod("b", deleted=5), pod("a", deleted=5)], {}, "pod_deleted"),
    "the Job's clean-up": (
        [pod("b", ended(1, 4)), pod("a", deleted=5), pod("a", ended(143, 5), 5)],
        {"b": LOST},
        "peer_lost",
    ),
    "an end before the clean-up": ([pod("a", ended(1, 3)), pod("b", ended(1, 4), 5)], {"a": LOST}, "exit_code"),
    "an eviction": ([pod("a", ended(1, 0)), pod("b", ended(137, 0), **EVICTED)], {"a": LOST}, "disk_eviction"),
    "a failure that was ridden out": (
        [pod("a", restarts=1, last=ended(2, -60)), pod("b", ended(3, 0))],
        {},
        "exit_code",
    ),
    "restarts in place": (
        [pod("a", restarts=1, last=ended(1, 0)), pod("b", {"waiting": {}}, last=ended(1, 1))],
        {"a before": LOST, "a": "fine", "b before": "boom"},
        "exit_code",
    ),
    "an earlier attempt": ([pod("a", ended(2, 0), owner="old"), pod("b", ended(3, 1))], {}, "exit_code"),
    "a success": ([pod("a", ended(0, 0), phase="Succeeded"), pod("b", ended(128, 1, "StartError"))], {}, "refused"),
}


def test_code_139_is_not_put_down_to_a_bad_address_alone(impatient):
    decision, _ = explain([pod("b", ended(139, 0))], {}, given_up=T + 5)
    assert decision.status["lastFailure"]["message"].endswith("as after SIGSEGV, or an abort of its first process")


@pytest.mark.parametrize("case", CASES)
def test_the_first_pod_to_fail_is_named_with_no_text_of_a_log(case, impatient):
    pods, logs, reason = CASES[case]
    decision, _ = explain(pods, logs, given_up=T + 5)
    named = decision.status["lastFailure"]
    assert (named["pod"], named["node"], named["reason"]) == ("b", "node-b", reason)
    words = f"pod b on node node-b failed first: {named['message']}"
    assert [event.message for event in decision.events] == [f"{words}; it failed", words]
    assert decision.status["conditions"][0]["message"] == f"{words}; it failed"
    assert "SECRET" not in json.dumps([decision.status, decision.events])


def test_the_pass_waits_only_while_no_pod_has_failed_by_itself():
    assert explain([], {})[1] and explain([pod("a", ended(1, 0))], {"a": LOST})[1]
    assert not explain([pod("a", ended(1, 0))], {"a": "boom"})[1]


@pytest.mark.parametrize(("at", "named"), [(-2, "b"), (-200, "a")])
def test_a_peer_that_was_replaced_alone_stays_the_first(at, named, impatient):
    earlier = {"pod": "b", "node": "node-b", "reason": "signal", "message": "killed", "time": timestamp(T + at)}
    decision, _ = explain([pod("a", ended(1, 0))], {"a": LOST}, status={"lastFailure": earlier})
    assert decision.status["lastFailure"]["pod"] == named


def test_nothing_is_kept_of_a_healthy_pod_and_little_of_one_that_restarts_for_ever():
    found = diagnosis.Diagnosis(None, lambda uid: None)
    found.see(pod("a"), None)
    assert not found._cases
    for restarts in range(1, 100):
        found.see(pod("a", restarts=restarts, last=ended(1, restarts)), None)
    assert len(found._cases["js"].failures) == 3


def test_a_wait_for_a_setback_that_came_to_nothing_does_not_shorten_the_next(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1, time=lambda: T)
    monkeypatch.setattr(diagnosis, "time", clock)
    found = diagnosis.Diagnosis(None, lambda uid: None)
    failed = Decision(T, {}, [])
    failed.setback = Setback("it failed", {"job": math.inf})
    assert found.explain(JOB, failed)
    assert found.explain(JOB, Decision(T, {}, [])) is None
    clock.monotonic = lambda: 100
    found.see(pod("b", ended(1, 0)), None)
    assert found.explain(JOB, failed)  # its log is still unread
