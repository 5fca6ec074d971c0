"""Two operators, and seeded faults that strike at their writes. GANGFLOW_TEST_SEED chooses other faults."""

import collections
import os
import random
import signal
import threading
import time

import pytest

from gangflow.kube.objects import dig, labels_of, name_of, true_condition
from support import ddp
from support.manifests import KEY, jobset, training
from support.proxy import Proxy, reply

from .rig import Local, is_write
from .test_jobsets import attempts
from .trainjobs import JOBSETS, patch, runtime, step, trainjob

pytestmark = pytest.mark.scenario("outside", is_slow=True)

LEASE = 4
FAULTS = ("kill_before", "kill_after", "lose_reply", "stale_jobs", "stale_children", "outage", "freeze", "relist")
ON_NODE = {"kubernetes.io/hostname": "node2"}
FAILS_TWICE = """
    earlier = len([name for name in os.listdir() if name.startswith(socket.gethostname())])
    open(f"{socket.gethostname()}-{earlier}", "w")
    sys.exit(137 * (earlier < 2))
"""


class Saboteur:
    """Deals each fault once in every round, in a seeded order, with a seeded number of writes between two."""

    def __init__(self, seed):
        self._random, self._lock = random.Random(seed), threading.Lock()
        self._deck, self._countdown, self._held = [], 0, {}
        self.dealt, self.is_over = [], False

    def on_request(self, operator, line):
        if "watch=1" in line:
            time.sleep(max([0, *(end - time.monotonic() for word, end in self._held.items() if word in line)]))
            return reply(410) if self._held.pop("expired", None) else None
        with self._lock:
            self._countdown -= is_write(line) and "/events" not in line
            if self._countdown >= 0 or self.is_over:
                return None
            self._deck = self._deck or self._random.sample(FAULTS, len(FAULTS))
            self._countdown, fault = self._random.randint(2, 6), self._deck.pop()
            self.dealt.append(fault)
        return getattr(self, fault)(operator)

    def kill_before(self, operator):
        self.kill_after(operator)
        return reply(500)

    def kill_after(self, operator):
        operator.command.signal(signal.SIGKILL)

    def lose_reply(self, operator):
        return Proxy.LOSE_REPLY

    def stale_jobs(self, operator):
        self._hold(operator, "/jobsets?", "/pytorchjobs?", "/trainjobs?")

    def stale_children(self, operator):
        self._hold(operator, "/jobs?", "/pods?", "/services?", "/jobsets?")

    def outage(self, operator):
        operator.proxy.is_down = True
        operator.proxy.cut()
        threading.Timer(LEASE + 1, setattr, [operator.proxy, "is_down", False]).start()
        return reply(503)

    def freeze(self, operator):
        """It wakes with its old cache, after its rival has taken over."""
        operator.command.signal(signal.SIGSTOP)
        threading.Timer(LEASE + 3, operator.command.signal, [signal.SIGCONT]).start()

    def relist(self, operator):
        self._held = self._held | {"expired": 1}
        operator.proxy.cut("watch=1")

    def _hold(self, operator, *words):
        self._held = dict.fromkeys(words, time.monotonic() + 3)
        for word in words:
            operator.proxy.cut(word)


def test_no_fault_duplicates_a_child_counts_a_restart_twice_or_leaves_a_job_stuck(space):
    saboteur, jobs, pods = Saboteur(os.environ.get("GANGFLOW_TEST_SEED", "1")), space.record("Job"), space.record("Pod")
    jobsets = space.record("JobSet")
    operators = [Local(space, "--kinds=JobSet,PyTorchJob,TrainJob", f"--lease-seconds={LEASE}") for _ in range(2)]
    for operator in operators:
        operator.proxy.on_request = lambda line, operator=operator: saboteur.on_request(operator, line)

    whole = attempts(space, "sys.exit(index == 0 and attempt < 2)", replicas=2)
    single = attempts(space, "sys.exit(index == 0 and own_attempt < 2)", replicas=2)
    blocking, by_job = {"restartStrategy": "BlockingRecreate"}, {"rules": [{"action": "RestartJob"}]}
    master = {"Master": {"template": space.pod(FAILS_TWICE, "pytorch")}}
    node = step("node", space.pod(FAILS_TWICE, "node", restartPolicy="Never"), job={"backoffLimit": 0})
    space.apply(runtime(node, jobset={"failurePolicy": {"maxRestarts": 2}, "ttlSecondsAfterFinished": 0}))
    queued = trainjob("queued", suspend=True)
    idle = {"Worker": {"template": space.pod("time.sleep(600)", "pytorch")}}
    gang = training("PyTorchJob", master | idle, "", "gang", "OnFailure", runPolicy={"cleanPodPolicy": "All"})
    written = [
        jobset(whole, name="recreate", failurePolicy={"maxRestarts": 2}),
        jobset(whole, name="blocking", failurePolicy={"maxRestarts": 2, **blocking}),
        jobset(single, name="single", failurePolicy={"maxRestarts": 2, **by_job}),
        *(training("PyTorchJob", master, "", it, "ExitCode", runPolicy={"cleanPodPolicy": "All"}) for it in "xy"),
        ddp.as_gang(gang),
        queued,
    ]

    def have_ended():
        for operator in operators:
            if operator.command.code is not None:
                said = operator.command.wait(None).text
                has_begun_in_outage = "cannot be reached" in said and "Looking after" not in said
                operator.command.wait(1 if has_begun_in_outage else -signal.SIGKILL)
                operator.start()
        stored = space.read(queued)
        if stored["spec"]["suspend"] and dig(stored, "status", "jobsStatus"):
            space.change(queued, suspend=False, runtimePatches=[patch(nodeSelector=ON_NODE)])
        return all(true_condition(space.read(job), "Complete", "Completed", "Succeeded", "Failed") for job in written)

    for job in written:
        space.apply(job)
    try:
        space.until(have_ended, patience=400)
        saboteur.is_over = True
        space.until(lambda: have_ended() and not {"x-master-0", "y-master-0"} & set(space.names("Pod")))
        space.until(lambda: have_ended() and "queued" not in map(name_of, space.all(*JOBSETS)))
    finally:
        space.remarks.append(f"faults: {' '.join(saboteur.dealt)}")

    recreate, blocking, single = (space.reaches(job, "Completed")["status"] for job in written[:3])
    assert (recreate["restarts"], blocking["restarts"], single["restarts"]) == (2, 2, 0)
    assert single["replicatedJobsStatus"][0]["jobRestarts"] == [2, 0]
    assert [space.reaches(job, "Succeeded")["status"]["replacedPods"] for job in written[3:6]] == [2, 2, 2]
    assert space.reaches(queued, "Complete") and [name_of(it) for it in jobsets.added()].count("queued") == 1
    placed = [pod["spec"].get("nodeSelector") for pod in pods.added() if name_of(pod).startswith("queued-")]
    assert placed == [ON_NODE] * 3
    made = [(name_of(it), *(labels_of(it)[f"{KEY}{of}restart-attempt"] for of in ("", "job-"))) for it in jobs.added()]
    assert len(made) == len(set(made)), made
    made = collections.Counter(map(name_of, pods.added()))
    assert (made["x-master-0"], made["y-master-0"]) == (3, 3)
    of_gang = [pod for pod in pods.added() if name_of(pod).startswith("gang-")]
    made = [(name_of(pod), labels_of(pod)["gangflow/restart-attempt"]) for pod in of_gang]
    assert len(made) == len(set(made)), made
    assert [attempt for name, attempt in made if name == "gang-master-0"] == ["0", "1", "2"]
    assert set(saboteur.dealt) == set(FAULTS)
    assert not any("Traceback" in operator.command.text for operator in operators)
