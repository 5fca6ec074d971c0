from types import SimpleNamespace

from client.stored_runs import add_run

from gangflow.deploy.argo.watch import _Watch
from gangflow.kube import workloads
from gangflow.runner import api, waits
from gangflow.runner.event_log import EventLog
from gangflow.runner.gangs import Gangs
from gangflow.runner.owner_pods import Pending
from gangflow.store.folder import FolderStore
from gangflow.store.lease import Lease
from gangflow.store.runs import RunRecords
from support.kueue import workload


def test_a_run_is_waiting_only_while_a_task_waits_and_none_runs(tmp_path):
    records = RunRecords(FolderStore(str(tmp_path)), "F", "1")
    lease = Lease.take(records)
    heard = waits.Waits(lambda event: None)

    def state_after(*events):
        for event in events:
            heard.emit(event)
        lease.renew(heard.reason)
        return api.state_of(records)

    waiting = {"kind": "waiting", "task": "a", "text": "in the queue"}
    assert state_after() == "running"
    assert state_after(waiting, {"kind": "notice", "text": "hello"}) == "waiting"
    assert state_after({"kind": "started", "task": "a"}) == "running"
    records.begin("b", {"attempt": 0})
    assert state_after(waiting) == "running"


def test_an_update_ends_a_hold_although_no_attempt_can_begin_yet(tmp_path):
    records = add_run(FolderStore(str(tmp_path)), 1, state=None, kind="script")
    records.begin("F", {"attempt": 0, "version": 0})
    records.verdict("F", 0).create({"attempt": 0, "cause": {"kind": "exception"}})
    records.holds["F"].overwrite({"attempt": 0, "until": 0})
    heard = waits.Waits(lambda event: None)
    heard.emit({"kind": "held"})
    Lease.take(records).renew(heard.reason)
    assert list(api.status(records).holds) == ["F"] and "is held" in waits.reason_of(records)
    records.code_versions[1].create({"number": 1})
    assert not api.status(records).holds and "restarts with an update" in waits.reason_of(records)


def test_argos_watching_pod_explains_a_queued_step_and_fails_a_hopeless_one(tmp_path):
    records = RunRecords(FolderStore(str(tmp_path)), "F", "argo-1")
    log = EventLog(records)
    plan = SimpleNamespace(steps={"work": SimpleNamespace(pod=SimpleNamespace(start_timeout=0))})
    bundle = SimpleNamespace(work=Gangs(plan, None, None, "", 1))
    watch = _Watch(SimpleNamespace(bundle=bundle, records=records, emit=log.emit), "workflow", "steps")

    def is_ended_by(state):
        watch._workloads = SimpleNamespace(obstacle=lambda held: workloads.obstacle_of(workload(state)))
        return watch._must_shut_down({"node": Pending("work", None, {"spec": {}})}, running=())

    assert not is_ended_by("busy")
    log.flush()
    assert "50m more needed" in waits.reason_of(records)
    log.emit({"kind": "started", "task": "work-0"})
    log.flush()
    assert waits.reason_of(records) == ""
    assert is_ended_by("rejected") and "Rejected" in records.failure.require()["cause"]["message"]
