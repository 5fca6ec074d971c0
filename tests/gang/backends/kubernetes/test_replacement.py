"""Lost pods are replaced by the launcher: beside the real Job controller, and in orders that only a fake can choose."""

import asyncio
import copy
import json
import signal
from types import SimpleNamespace

import pytest
import yaml

from gangflow.gang.backends.base import AllocationFailed, Down, Room, Up, Waiting
from gangflow.gang.backends.kubernetes import fast_start
from gangflow.gang.backends.kubernetes.allocation import PodAllocation
from gangflow.gang.backends.kubernetes.render import Timeouts, node_of, render
from gangflow.gang.backends.kubernetes.replacement import pod_for
from gangflow.gang.backends.kubernetes.session import Watched
from gangflow.kube.api import JOBS, PODS, ApiError
from gangflow.kube.objects import INDEX, is_owned_by, is_terminating, name_of, uid_of
from support import flows
from support.project import eventually

from ...virtual import VirtualLoop
from .test_render import gang

# A rank that is told to stop saves only once the test lets it.
SAVING = """
    path = os.environ["GANGFLOW_CHECKPOINT_DIR"] + "/" + os.environ["RANK"]
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]

    def save(*_):
        while os.path.exists("/tmp/hold"):
            time.sleep(0.02)
        with open(path, "a") as file:
            file.write(attempt)
        sys.exit(1)

    signal.signal(signal.SIGTERM, save)
    print("attempt", attempt, "has", repr(open(path).read() if os.path.exists(path) else ""))
    while not os.path.exists("/tmp/enough"):
        time.sleep(0.02)
"""


def living(cluster):
    return sorted((pod for pod in cluster.running_pods() if not is_terminating(pod)), key=node_of)


def comparable(pod):
    """Leave out what differs between any two pods, and the two spellings of the index's variable."""
    spec = copy.deepcopy(pod["spec"])
    del spec["nodeName"]
    spec["volumes"].pop()  # the service account's token, whose name is random
    spec["containers"][0]["volumeMounts"].pop()
    assert spec["containers"][0]["env"].pop()["name"] == "JOB_COMPLETION_INDEX"
    return spec, [pod["metadata"][key] for key in ("labels", "annotations", "finalizers")]


def test_three_lost_pods_are_replaced_during_their_grace_periods_and_their_saves_are_kept(project, own_cluster):
    cluster = own_cluster
    cluster.use_s3()
    cluster.become("--clusterrole=edit")
    project.script(SAVING)
    run = project.launch("--with", "kubernetes:termination_grace_period=600,keep_warm=1", "--nodes", 2, "train.py")
    run.wait_for("attempt 0 has ''", count=2)
    first = living(cluster)

    kept = cluster.pod(1)  # as if the Job and the launcher had both made one
    cluster.kubectl("create", "-f", "-", stdin=json.dumps(pod_for(cluster.get("jobs")[0], 1)))
    eventually(lambda: [name_of(pod) for pod in living(cluster)[1:]] == [kept])

    for attempt, rank in enumerate([1, 0, 1], start=1):
        old = cluster.pod(rank)
        cluster.kubectl("exec", old, "--", "touch", "/tmp/hold")
        cluster.kubectl("delete", "pod", old, "--wait=false")
        assert cluster.pod(rank) != old
        assert f"attempt {attempt} has" not in run.stdout
        cluster.kubectl("exec", old, "--", "rm", "/tmp/hold", check=False)  # the pod may end under it
        run.wait_for(f"attempt {attempt} has '{'012'[:attempt]}'", count=2)

    last = living(cluster)
    assert list(map(comparable, last)) == list(map(comparable, first))
    assert not any("generateName" in pod["metadata"] for pod in last)

    run.signal(signal.SIGKILL)
    for pod in last:
        cluster.kubectl("exec", name_of(pod), "--", "touch", "/tmp/enough", check=False)
    eventually(lambda: cluster.get("jobs")[0]["status"].get("completedIndexes") == "0,1")


def test_a_quota_with_no_room_for_both_pods_only_delays_the_replacement(project, cluster):
    cluster.create("v1", "ResourceQuota", "team", spec={"hard": {"pods": 1}})
    eventually(lambda: cluster.get("resourcequotas")[0].get("status"))
    project.script(SAVING)
    run = project.launch("--with", "kubernetes:termination_grace_period=600", "train.py")
    run.wait_for("attempt 0 has ''")
    old = cluster.pod(0)
    cluster.kubectl("exec", old, "--", "touch", "/tmp/hold")
    cluster.kubectl("delete", "pod", old, "--wait=false")
    run.wait_for("Waiting: .*exceeded quota")
    cluster.kubectl("exec", old, "--", "rm", "/tmp/hold", check=False)
    run.wait_for("attempt 1 has '0'")


NO_RIGHT = 'pods is forbidden: User "driver" cannot create resource "pods" in API group "" in the namespace "team"'
NO_ROOM = 'pods "a" is forbidden: exceeded quota: team, requested: pods=1, used: pods=2, limited: pods=2'


class Cluster:
    """A real allocation of two pods to a role, in virtual time. The test plays the Job controller and the kubelet."""

    def __init__(self, loop, status=None, roles=("main",), is_elastic=False, **options):
        self._loop = loop
        self._gang = gang(size=2, roles=roles, **options)
        if is_elastic:
            self._gang.assignment["elastic"] = [1, 2]
        self._status = status or {}
        self._watchers = {}
        self.context = ""
        self.jobs = {}
        self.pods = []
        self.requests = []  # to create or delete a pod
        self.refusal = None
        self.events = []
        self.allocation = loop.run_until_complete(self._allocate())

    async def _allocate(self):
        async def nothing(*_):
            return {}

        workloads = SimpleNamespace(watch=lambda: None, obstacle=lambda held: None, eviction=lambda root: None)
        session = SimpleNamespace(api=self, watchers=self._watchers, workloads=workloads, discarded=nothing)
        session.replay = lambda *_: None
        session.about_node = lambda name: asyncio.ensure_future(nothing())
        objects = render(self._gang, "team", False, Timeouts(15, 60))
        session.proven = set()
        allocation = PodAllocation(session, self._gang, objects, None, lambda *_: None)
        allocation.assign(self.events.append, nothing, {})
        await allocation.submit(nothing)
        return allocation

    async def create(self, resource, item):
        if resource == PODS:
            self.requests.append("create")
            if self.refusal:
                raise ApiError(403, self.refusal)
            self._add(item)
        elif resource == JOBS:
            item["metadata"]["uid"] = name_of(item)
            item["status"] = dict(self._status)
            self.jobs[name_of(item)] = item
        return item

    async def get(self, resource, name):
        return self.jobs.get(name)

    async def delete(self, resource, name, **options):
        self.requests.append("delete")

    def _add(self, pod):
        pod["metadata"]["uid"] = name_of(pod)
        pod["status"] = {}
        self.pods.append(pod)
        self._show(pod)
        return pod

    def _show(self, pod, deleted=False):
        for watcher in self._watchers.values():
            self._loop.call_soon(watcher, Watched.POD, copy.deepcopy(pod), deleted)

    @property
    def job(self):
        return next(iter(self.jobs.values()))

    @property
    def ups(self):
        return [event.id.partition("/")[0] for event in self.events if isinstance(event, Up)]

    def advance(self, seconds=0.01):
        self._loop.run_until_complete(asyncio.sleep(seconds))

    def start(self):
        self.job["spec"]["suspend"] = False
        return [self.run(self.add(index, job)) for job in self.jobs.values() for index in range(2)]

    def add(self, index, job=None):
        return self._add(pod_for(job or self.job, index))

    def run(self, pod, state=None, node="node"):
        pod["spec"]["nodeName"] = node
        container = {"name": "main", "state": state or {"running": {"startedAt": "now"}}}
        pod["status"] = {"phase": "Running", "podIP": "192.0.2.1", "containerStatuses": [container]}
        self._show(pod)
        self.advance()
        return pod

    def warn(self, pod, message):
        """About a pod that has its node."""
        pod["spec"]["nodeName"] = "node"
        self._show(pod)
        event = {"metadata": {"uid": "event"}, "involvedObject": {"uid": uid_of(pod)}, "message": message}
        for watcher in self._watchers.values():
            self._loop.call_soon(watcher, Watched.WARNING, event, False)

    def crash(self, pod):
        self.run(pod, {"terminated": {"exitCode": 1}})

    def terminate(self, pod, is_gone=False):
        pod["metadata"] |= {"deletionTimestamp": "now", "deletionGracePeriodSeconds": 30}
        self._show(pod, deleted=is_gone)
        self.advance()


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(fast_start, "MAX_PODS", 0)
    loop = VirtualLoop()
    made = []

    def make(**options):
        made.append(Cluster(loop, **options))
        return made[-1]

    yield make
    for cluster in made:
        assert not any(isinstance(event, AllocationFailed) for event in cluster.events)
        assert not cluster.allocation._background._failure.done()
        loop.run_until_complete(cluster.allocation.let_go())
    loop.close()


def test_losses_never_add_up_to_a_wait(fake):
    cluster = fake()
    cluster.start()
    for count in range(1, 21):
        cluster.terminate(cluster.pods[-1])
        assert cluster.requests == ["create"] * count
        cluster.run(cluster.pods[-1])


def test_a_replacement_has_its_own_jobs_present_template(fake):
    cluster = fake(roles=("chief", "worker"))
    lost = cluster.start()[3]
    job = list(cluster.jobs.values())[1]
    job["spec"]["template"]["spec"]["schedulingGates"] = [{"name": "added"}]
    cluster.terminate(lost)
    new = cluster.pods[4]
    assert is_owned_by(new, job) and (node_of(new), new["metadata"]["labels"][INDEX]) == (3, "1")
    assert new["spec"]["schedulingGates"] == [{"name": "added"}]


def test_a_pod_whose_container_has_failed_is_deleted_first(fake):
    cluster = fake()
    pods = cluster.start()
    cluster.advance(60)
    cluster.crash(pods[1])
    assert cluster.requests == ["delete", "create"]


def test_a_pod_on_a_node_that_is_given_up_is_replaced_at_once(fake):
    cluster = fake()
    lost = cluster.start()[1]
    cluster._loop.run_until_complete(cluster.allocation.replace(f"{uid_of(lost)}/0"))
    cluster.advance()
    assert cluster.requests[0] == "delete" and cluster.requests.count("create") == 1


@pytest.mark.parametrize("end", ["crash", "terminate"])
def test_pods_that_fail_at_their_start_come_ever_more_slowly_until_one_works(fake, end):
    cluster = fake()
    cluster.terminate(cluster.start()[1])
    for pause in (1, 2, 4, 8, 16, 32, 60, 60):
        failing = cluster.pods[-1]
        getattr(cluster, end)(failing)
        cluster.advance(pause - 0.1)
        assert cluster.pods[-1] is failing
        cluster.advance(0.2)
        assert cluster.pods[-1] is not failing
    working = cluster.run(cluster.pods[-1])
    cluster.terminate(working)
    assert cluster.pods[-1] is not working


def test_a_pod_that_is_to_move_may_come_back_to_the_only_node_again_and_again(fake):
    cluster = fake()
    pod = cluster.start()[1]
    for count in range(1, 9):
        cluster._loop.call_soon(cluster.allocation.leave, f"{uid_of(pod)}/0", False)
        cluster.advance()
        cluster.terminate(pod, is_gone=True)
        assert cluster.requests.count("create") == count
        pod = cluster.run(cluster.pods[-1])


def test_an_elastic_gang_counts_on_a_pod_that_has_a_node_and_a_warning_until_that_lasts(fake):
    cluster = fake(is_elastic=True)
    cluster.run(cluster.add(0))
    cluster.warn(cluster.add(1), "MountVolume.SetUp failed: failed to sync configmap cache")
    for seconds, rooms in [(29, []), (2, [1])]:
        cluster.advance(seconds)
        assert [event.nodes for event in cluster.events if isinstance(event, Room)] == rooms


def test_in_a_queue_the_old_pod_must_be_gone_first(fake):
    cluster = fake(queue="q")
    lost = cluster.start()[1]
    cluster.terminate(lost)
    cluster.advance(5)
    assert not cluster.requests
    cluster.terminate(lost, is_gone=True)
    cluster.advance(0.1)
    assert cluster.requests == ["create"]


@pytest.mark.parametrize(
    "change",
    [
        {"spec": {"suspend": True}},
        {"metadata": {"deletionTimestamp": "now"}},
        {"metadata": {"uid": "a later Job's"}},
        {"status": {"succeeded": 1}},
        {"status": {"conditions": [{"type": "Failed", "status": "True"}]}},
        None,
    ],
    ids=json.dumps,
)
def test_nothing_is_made_for_a_job_that_wants_no_pod_though_the_watch_has_not_said_so(fake, change):
    cluster = fake()
    lost = cluster.start()[1]
    job = cluster.job
    cluster.jobs[name_of(job)] = change and job | {key: job[key] | part for key, part in change.items()}
    cluster.terminate(lost, is_gone=True)
    cluster.advance(60)
    assert not cluster.requests


def test_an_idle_gang_gets_no_replacement(fake):
    cluster = fake()
    lost = cluster.start()[1]
    cluster._loop.run_until_complete(cluster.allocation.release(reusable=True))
    cluster.terminate(lost)
    cluster.advance(60)
    assert not cluster.requests and cluster.allocation.is_degraded


@pytest.mark.parametrize("failed", [0, 7])
def test_a_resumed_job_makes_its_own_pods_unless_it_is_backing_off(fake, failed):
    cluster = fake(queue="q")
    pods = cluster.start()
    cluster.job["spec"]["suspend"] = True
    cluster.job["status"]["failed"] = failed
    for pod in pods:
        cluster.terminate(pod, is_gone=True)
    cluster.advance(60)
    cluster.job["spec"]["suspend"] = False
    cluster.advance(1)
    assert not cluster.requests
    cluster.advance(10)
    assert cluster.requests == ["create"] * (2 if failed else 0)


def test_an_adopted_gang_gets_the_pod_that_it_lost_with_no_launcher(fake):
    cluster = fake(status={"failed": 7})
    cluster.run(cluster.add(0))
    cluster.advance(5)
    assert list(map(node_of, cluster.pods)) == [0, 1]


def test_a_pod_that_was_ending_before_it_was_adopted_keeps_its_grace_period(fake):
    cluster = fake(status={"failed": 7})
    cluster.run(cluster.add(1))
    ending = pod_for(cluster.job, 0)
    ending["metadata"] |= {"uid": "ending", "deletionTimestamp": "now", "deletionGracePeriodSeconds": 30}
    cluster.run(ending)
    cluster.advance(29)
    assert not cluster.requests
    cluster.advance(2)
    assert cluster.requests == ["create"]


def test_without_the_right_to_create_pods_it_is_left_to_the_job(fake):
    cluster = fake()
    cluster.refusal = NO_RIGHT
    cluster.terminate(cluster.start()[1])
    cluster.advance(10)
    own = cluster.run(cluster.add(1))
    assert cluster.requests == ["create"] and cluster.ups[-1] == uid_of(own)
    assert not any("forbidden" in event.reason for event in cluster.events if isinstance(event, Waiting))


def test_a_full_quota_is_tried_again_until_it_has_room(fake):
    cluster = fake()
    lost = cluster.start()[1]
    cluster.refusal = NO_ROOM
    cluster.terminate(lost)
    cluster.advance(30)
    cluster.terminate(lost, is_gone=True)
    cluster.refusal = None
    cluster.advance(0.5)
    assert list(map(node_of, cluster.pods)) == [0, 1, 1]


@pytest.mark.parametrize("loser", [0, 1])
def test_of_two_pods_for_one_index_only_one_is_up_and_the_others_end_is_no_loss(fake, loser):
    cluster = fake()
    cluster.terminate(cluster.start()[1], is_gone=True)
    twins = [cluster.run(cluster.pods[-1]), cluster.run(cluster.add(1))]
    assert cluster.ups[2:] == [uid_of(twins[0])]
    cluster.terminate(twins[loser])
    cluster.advance(60)
    assert cluster.ups[-1] == uid_of(twins[1 - loser])
    assert cluster.requests == ["create"]
    assert not any(event.id.startswith(cluster.ups[-1]) for event in cluster.events if isinstance(event, Down))


def test_a_leaders_replacement_is_not_asked_whether_it_has_lost_the_leader(fake):
    cluster = fake()
    leader = cluster.start()[0]
    cluster.terminate(leader)
    cluster.run(cluster.pods[-1], node="another")
    assert not cluster.allocation._pods.witness_of(leader)


def test_a_driver_may_create_pods(project):
    project.flow(flows.gang("pass", size=2))
    env = {"GANGFLOW_DRIVER_IMAGE": "driver", "GANGFLOW_KUBERNETES_STORE_CLAIM": "store"}
    for printed in (project.tool("driver-role"), project.run("argo-workflows", "create", "--only-role", env=env)):
        rules = [rule for item in yaml.safe_load_all(printed.stdout) for rule in item.get("rules", ())]
        assert any("pods" in rule["resources"] and "create" in rule["verbs"] for rule in rules)
