"""The rule by which gangs give way: in virtual time under a scheduler that places pods one by one, and on a cluster."""

import asyncio
import itertools
import json
import random
import types

import pytest

from gangflow.core.gang import Gang, Role
from gangflow.gang.backends.kubernetes import standoff as rule
from gangflow.gang.backends.kubernetes.gang_pods import GangPods
from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from gangflow.gang.backends.kubernetes.standoff import Standoff, Surroundings
from gangflow.kube.api import EVENTS
from gangflow.kube.objects import QUEUE_LABEL, name_of, timestamp
from support.manifests import container, template
from support.project import eventually

from ...virtual import VirtualLoop

TIMEOUT = 1800
NOON = 1_800_000_000
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(rule, "time", types.SimpleNamespace(time=lambda: NOON + asyncio.get_running_loop().time()))


class Cluster:
    """Each pod takes one unit. With `in_order` the oldest waiting pod is placed first, and otherwise any."""

    def __init__(self, units, in_order=False, seed=0):
        random.seed(seed)
        self.units, self.in_order = units, in_order
        self.pods, self.events, self.gangs, self.requests = [], [], [], 0
        self._uids = itertools.count()

    def gang(self, size, holding, namespace="one", **options):
        self.gangs.append(Launcher(self, f"gang-{len(self.gangs)}", size, namespace, **options))
        self.gangs[-1].submit(holding)
        return self.gangs[-1]

    def add_pod(self, gang, is_placed=False):
        metadata = {"uid": str(next(self._uids)), "namespace": gang.namespace, "labels": {GANG_LABEL: gang.name}}
        pod = {"metadata": metadata, "spec": {"nodeName": "node"} if is_placed else {}, "status": dict(UNSCHEDULABLE)}
        self.pods.append(pod)
        gang.pods.present[metadata["uid"]] = pod
        return pod

    def remove(self, gang, *pods):
        for pod in pods or list(gang.pods.present.values()):
            self.pods.remove(gang.pods.present.pop(pod["metadata"]["uid"]))

    def tell_of(self, gang, reason, age=0):
        about = {"uid": gang.waiting()[0]["metadata"]["uid"]}
        self.events.append({"reason": reason, "involvedObject": about, "lastTimestamp": timestamp(NOON + 1000 - age)})

    def play(self, *scripts, seconds=TIMEOUT):
        """Until every gang has run, or the time is up."""

        async def main():
            loop = asyncio.get_running_loop()
            began = loop.time()
            self.now = lambda: loop.time() - began
            works = [self._schedule(), *(script() for script in scripts)]
            others = [asyncio.create_task(work) for work in works]
            gangs = [asyncio.create_task(gang.run()) for gang in self.gangs]
            await asyncio.wait(gangs, timeout=seconds)
            for task in others + gangs:
                task.cancel()
            for outcome in await asyncio.gather(*others, *gangs, return_exceptions=True):
                assert not isinstance(outcome, Exception), outcome

        loop = VirtualLoop()
        try:
            loop.run_until_complete(main())
        finally:
            loop.close()

    async def _schedule(self):
        while True:
            await asyncio.sleep(2)
            waiting = [pod for pod in self.pods if not pod["spec"]]
            free = self.units - len(self.pods) + len(waiting)
            if not self.in_order:
                random.shuffle(waiting)
            for pod in waiting[: max(free, 0)]:
                pod["spec"]["nodeName"] = "node"
            for gang in self.gangs:
                gang.pods.up.update(uid for uid, pod in gang.pods.present.items() if pod["spec"])


class Launcher:
    """One gang, which works for `works` seconds once it is complete. It is also its own view of the API server."""

    def __init__(self, cluster, name, size, namespace, works=10, has_begun=False, timeout=TIMEOUT):
        self.cluster, self.name, self.size, self.namespace = cluster, name, size, namespace
        self._works, self._has_begun, self._timeout = works, has_begun, timeout
        self.gave_way, self.lines, self.started = [], [], None

    def submit(self, holding=0):
        self.pods = GangPods(Gang((Role("main", self.size, None),), {"nproc": 1, "size": self.size}, {}))
        self.pods.root = {"metadata": {}, "spec": {}}
        for number in range(self.size):
            self.cluster.add_pod(self, number < holding)

    def waiting(self):
        return [pod for pod in self.pods.present.values() if not pod["spec"]]

    async def run(self):
        async def has_begun():
            return self._has_begun

        async def work():
            while self.waiting() or len(self.pods.present) < self.size:
                await asyncio.sleep(2)
            self.started = self.cluster.now()
            await asyncio.sleep(self._works)

        standoff = Standoff(Surroundings(self), self._timeout)
        while True:
            tasks = (
                asyncio.create_task(standoff.until_due(self.name, self.pods, has_begun)),
                asyncio.create_task(work()),
            )
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            self.cluster.remove(self)
            if not tasks[0].done():
                return
            self.lines.append(tasks[0].result())
            self.gave_way.append(self.cluster.now())
            await standoff.pause()
            self.submit()

    async def list(self, resource, labelSelector="", fieldSelector=""):
        self.cluster.requests += 1
        if resource is EVENTS:
            return {"items": [it for it in self.cluster.events if f"reason={it['reason']}" == fieldSelector]}
        names = labelSelector.removeprefix(GANG_LABEL).removeprefix(" in ").strip("=()")
        placings = {"spec.nodeName=": [False], "spec.nodeName!=": [True], "": [False, True]}[fieldSelector]
        pods = [it for it in self.cluster.pods if it["metadata"]["namespace"] == self.namespace]
        pods = [it for it in pods if not names or it["metadata"]["labels"][GANG_LABEL] in names.split(",")]
        return {"items": [it for it in pods if bool(it["spec"]) in placings]}


def test_of_two_gangs_that_see_each_other_one_gives_way_once_and_soon():
    cluster = Cluster(4)
    first, second = cluster.gang(3, 2), cluster.gang(3, 2)
    cluster.play()
    assert first.started < 30 and second.started < 60 and not first.gave_way
    assert second.lines == [
        "only 2 of 3 pods have room, so it gives them back for the gang gang-0, which is stuck too, "
        "and then tries again"
    ]


def test_the_gang_that_lacks_the_fewest_pods_keeps_its_own():
    cluster = Cluster(6)
    far, near = cluster.gang(6, 3), cluster.gang(4, 3)
    cluster.play()
    assert near.started < far.started and not near.gave_way


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize(
    ("units", "size", "held", "namespaces", "limit"),
    [
        (4, 3, [2, 2], "ab", 200),
        (6, 5, [2, 2, 2], "aaa", 150),
        (6, 5, [2, 2, 2], "aab", 900),
        (6, 5, [2, 2, 2], "abc", 900),
        (8, 8, [2, 2, 1, 1, 1, 1, 0, 0], "a" * 8, 900),
    ],
)
def test_every_gang_runs_in_the_end(units, size, held, namespaces, limit, in_order):
    for seed in range(5):
        cluster = Cluster(units, in_order, seed)
        gangs = [cluster.gang(size, *each) for each in zip(held, namespaces, strict=True)]
        cluster.play(seconds=limit)
        assert all(gang.started for gang in gangs), (seed, [gang.gave_way for gang in gangs])


def test_a_gang_that_is_ahead_but_can_never_fit_does_not_keep_the_room():
    cluster = Cluster(4)
    too_large, fitting = cluster.gang(5, 4), cluster.gang(3, 0)
    cluster.play(seconds=300)
    assert fitting.started and not too_large.started


def test_a_gang_that_waits_for_a_long_job_seldom_gives_way_and_starts_when_that_ends():
    cluster = Cluster(4)
    cluster.gang(2, 2, works=1500)
    waiter = cluster.gang(3, 2)
    cluster.play()
    assert 1500 <= waiter.started < 1550 and 0 < len(waiter.gave_way) <= 5 and waiter.gave_way[0] >= 40
    assert "in case another gang is stuck too, and tries again in" in waiter.lines[0]
    assert cluster.requests < 100


@pytest.mark.parametrize(
    ("events", "gives_way"),
    [
        ([("TriggeredScaleUp", 0)], False),
        ([("Nominated", 0)], False),
        ([("NotTriggerScaleUp", 60), ("TriggeredScaleUp", 0)], False),
        ([("TriggeredScaleUp", 60), ("NotTriggerScaleUp", 0)], True),
        ([("TriggeredScaleUp", 1000)], True),
    ],
)
def test_a_gang_keeps_its_pods_while_an_autoscaler_adds_a_node_for_it(events, gives_way):
    cluster = Cluster(2)
    gang = cluster.gang(3, 2)
    for reason, age in events:
        cluster.tell_of(gang, reason, age)
    cluster.play(seconds=200)
    assert bool(gang.gave_way) == gives_way


@pytest.mark.parametrize(
    "change",
    [
        lambda gang: gang.pods.root["metadata"].update(labels={QUEUE_LABEL: "q"}),
        lambda gang: gang.pods.root["spec"].update(suspend=True),
        lambda gang: gang.waiting()[0]["status"].update(nominatedNodeName="node"),
        lambda gang: gang.waiting()[0]["status"].update(conditions=[]),
    ],
    ids=["queued", "suspended", "preempting", "not yet tried"],
)
def test_a_gang_that_somebody_looks_after_asks_nothing(change):
    cluster = Cluster(2)
    gang = cluster.gang(3, 2)
    change(gang)
    cluster.play(seconds=200)
    assert not gang.gave_way and not cluster.requests


def test_a_gang_that_holds_nothing_or_has_no_time_left_does_not_give_way():
    cluster = Cluster(2)
    hurried, empty = cluster.gang(3, 2, timeout=60), cluster.gang(3, 0)
    cluster.play(seconds=200)
    assert not hurried.gave_way and not empty.gave_way


@pytest.mark.parametrize(("lost", "gives_way"), [(1, False), (3, True)])
def test_a_gang_that_was_complete_keeps_the_pods_that_it_had_then(lost, gives_way):
    cluster = Cluster(3)
    gang = cluster.gang(3, 3, works=TIMEOUT)

    async def lose():
        await asyncio.sleep(10)
        cluster.units = 2
        cluster.remove(gang, *cluster.pods[:lost])
        for _ in range(lost):
            cluster.add_pod(gang)

    cluster.play(lose, seconds=300)
    assert bool(gang.gave_way) == gives_way


def test_an_adopted_gang_that_has_begun_keeps_its_pods_and_the_other_gives_way():
    cluster = Cluster(4)
    other, trained = cluster.gang(3, 2), cluster.gang(3, 2, has_begun=True)
    cluster.play(seconds=300)
    assert not trained.gave_way and trained.started < other.started


def test_a_gang_that_a_quota_has_cut_short_pauses_until_the_others_job_has_tried_again():
    cluster = Cluster(4)
    gang = cluster.gang(3, 2)
    cluster.remove(gang, *gang.waiting())
    refusal = {"metadata": {"uid": "event", "resourceVersion": "1"}, "message": "forbidden: exceeded quota: gpus"}
    gang.pods.add_event("job", refusal)
    cluster.play(seconds=300)
    assert gang.started - gang.gave_way[0] > 60


FOREACH = """
if "GANGFLOW_POD_IP" not in os.environ:
    from gangflow.gang.backends.kubernetes import standoff
    standoff.HOLD_SECONDS, standoff.PAUSE_SECONDS, standoff._PERIODS = 2, 0.5, [10**12]

class F(FlowSpec):
    @step
    def start(self):
        self.items = [0, 1]
        self.next(self.split, foreach="items")

    @step
    def split(self):
        self.next(self.train, num_parallel=3)

    @kubernetes(extended_resources={{"{scarce}": 1}}, affinity={affinity})
    @parallel
    @step
    def train(self):
        result(current.retry_count)
        self.next(self.join)

    @step
    def join(self, inputs):
        self.next(self.gather)

    @step
    def gather(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        pass
"""


def test_two_gangs_of_3_that_each_hold_2_of_4_units_both_run(project, own_cluster):
    """The scheduler can place no pod until the beacon exists, so the test decides which get the units."""
    scarce = own_cluster.add_capacity("node1", f"example.com/{own_cluster.name}", 4)
    term = {"labelSelector": {"matchLabels": {"is": "beacon"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    project.flow(FOREACH.format(scarce=scarce, affinity=affinity))
    run = project.start("run")
    eventually(lambda: len(own_cluster.get("pods")) == 6)
    names = sorted(map(name_of, own_cluster.get("pods")))
    binding = {"apiVersion": "v1", "kind": "Binding", "target": {"name": "node1"}}
    items = [binding | {"metadata": {"name": name}} for name in names[:2] + names[3:5]]
    beacon = template(container("time.sleep(600)"), nodeName="node1")
    items.append(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "beacon", "labels": {"is": "beacon"}}} | beacon
    )
    own_cluster.kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    done = run.wait()
    assert done.results == [0] * 6
    (line,) = [line for line in (done.stdout + done.stderr).splitlines() if "gives them back" in line]
    assert f"only 2 of 3 pods have room, so it gives them back for the gang {names[0].partition('-main')[0]}," in line
    eventually(lambda: not own_cluster.get("jobs,services,secrets"))
