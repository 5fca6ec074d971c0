"""A real supervisor and real leaders, over fake members and a fake back end, with seeded delays and faults."""

import asyncio
import collections
import os
import random

import pytest

from .harness import NO_ATTEMPT, FakeBackend, Member, RealLeader, RealSupervisor
from .real_agent import RealAgent

DISRUPTIONS = {"preempted", "drained", "node_lost", "pod_deleted", "stopped"}
SEEDS = range(int(os.environ.get("GANGFLOW_TEST_SIMULATIONS", 50)))


class SimulatedMember(Member):
    def __init__(self, cluster, rank, leader=None):
        super().__init__(cluster.world, rank, leader.process if leader else None)
        self.cluster = cluster
        self.leader = leader
        self.is_down = False
        self.is_replaced = False
        self.printed = []
        self._task = None
        if leader:
            self.id = leader.id

    @property
    def has_led(self):
        return self.leader is not None

    def get_sigterm(self):
        if self.is_connected:
            self.terminating()
        if self.leader:
            self.leader.terminate()

    def on_prepare(self, attempt):
        assert not self.has_old_task, "a rank was given two tasks at once"
        self.has_old_task = True
        self.is_busy = True
        self._attempt = attempt
        self._go = asyncio.Event()
        self._task = self.world.start(self.process, self._work())

    def on_go(self):
        size = self.last_task["size"]
        assert len(self.cluster.ready[self._attempt]) == size, "a rank started before all were ready"
        self.cluster.started[self._attempt].append(self.rank)
        self._go.set()

    def on_stop(self):
        if self._task:
            self._task.cancel()
            self._task = None
            self.world.start(self.process, self._stop(self._connection))

    on_leader_lost = on_stop

    async def _work(self):
        await self.cluster.pause(1)
        self.cluster.ready[self._attempt].add(self.rank)
        self.ready()
        await self._go.wait()
        for _ in range(3):
            await self.cluster.pause(1)
            self.printed.append(f"{self.id} {len(self.printed)}")
            self.print(self.printed[-1])
        self._task = None
        self.has_old_task = False
        if self.cluster.random.random() < 0.12:
            self.fail("out_of_memory")
        else:
            self.succeed(attempt=self._attempt)

    async def _stop(self, connection):
        await self.cluster.pause(1)
        self.has_old_task = False
        if connection is self._connection:
            self.stopped()
        else:
            self.end_old_task()


class Cluster(FakeBackend):
    """Replaces every agent that ends, and reports late."""

    def __init__(self, world, seed):
        super().__init__(world)
        self.random = random.Random(seed)
        self.size = self.random.randint(1, 4)
        self.slots = self.size
        self.options = {}
        self.agents = []
        self.ready = collections.defaultdict(set)
        self.started = collections.defaultdict(list)
        self.troubled = set()
        self.crashes = collections.Counter()  # by rank
        world.loop.latency = lambda: self.random.choice([0, 0, 0.01, 0.2]) * self.random.random()

    async def pause(self, longest):
        await asyncio.sleep(self.random.random() * longest)

    def spawn(self, work):
        self.world.start(self.process, work)

    async def start_agent(self, rank):
        await self.pause(2)
        if rank:
            agent = SimulatedMember(self, rank).listen()
            self.member_up(agent)
        else:
            leader = RealLeader(self.world, self.size)
            agent = SimulatedMember(self, 0, leader).join(leader)
            self.leader_up(leader)
        self.agents.append(agent)

    async def replace(self, agent):
        for each in self.agents:
            if each.id == agent:
                self.spawn(self._remove(each, "node_lost"))

    async def cause_trouble(self):
        await asyncio.sleep(self.random.triangular(1, 10, 3))  # most often during the first attempt
        fault = self.random.choice(["crash", "preempt", "drain", "silence", "channel", "channel"])
        healthy = [agent for agent in self.agents if agent not in self.troubled]
        if fault == "channel" or not healthy:
            for _ in range(8):
                self.cut_channel()
                await self.pause(0.8)
            return
        agent = self.random.choice(healthy)
        self.troubled.add(agent)
        if fault == "silence":
            agent.fall_silent()
            self.lost.add(agent.id)
            await asyncio.sleep(40)  # the cluster notices by itself in the end
            await self._remove(agent, "node_lost")
        elif fault == "drain":
            self.member_down(agent, "drained", gone=False)
            if self.random.random() < 0.7:  # or else it is in a queue
                self.spawn(self._start_replacement(agent))
            await self.pause(0.5)
            agent.get_sigterm()
            await self.pause(4)
            await self._remove(agent, "drained")
        else:
            if fault == "crash":
                self.crashes[agent.slot] += 1
            agent.die()
            await self._remove(agent, "out_of_memory" if fault == "crash" else "preempted")

    async def _remove(self, agent, kind):
        if agent.is_down:
            return
        agent.is_down = True
        await self.pause(2)
        if not agent.process.is_cut_off:  # one on a lost node runs on, and still reaches the store
            agent.die()
        self.member_down(agent, kind)
        await self._start_replacement(agent)

    async def _start_replacement(self, agent):
        if not agent.is_replaced:
            agent.is_replaced = True
            await self.start_agent(agent.slot)


class MemberOfRealAgent(SimulatedMember):
    @property
    def has_led(self):
        return self.agent.has_led

    def get_sigterm(self):
        if self.process.is_alive:
            self.agent.terminate()

    def done(self, result=None):
        super().done(result)
        self.agent.note_task_ended()


class FlexibleCluster(Cluster):
    """Its gang has spares, an elastic size or both, so any agent may lead. Some agents are long in coming."""

    def __init__(self, world, seed):
        super().__init__(world, seed)
        self.least = self.random.randint(1, self.size)
        spares = self.random.randint(0 if self.least < self.size else 1, 2)
        self.options = {"spares": spares, "least": self.least if self.least < self.size else None}
        self.slots = self.size + spares
        self.ended = []  # agents that nothing was done to
        self.has_outage = self.random.random() < 0.3
        self._is_out = False
        if self.has_outage:
            self.spawn(self._lose_api_server())

    def connect(self, agent):
        if self._is_out:
            raise ConnectionError("no API server")
        return super().connect(agent)

    async def _lose_api_server(self):
        """Meanwhile, new agents have to seek their leader, and a lost one is followed by slot 0."""
        await self.pause(6)
        self._is_out = True
        self.cut_channel()
        await self.pause(50)
        self._is_out = False

    async def start_agent(self, slot):
        await self.pause(self.random.choice([1, 1, 1, 1, 2, 20]))
        member = MemberOfRealAgent(self, slot)
        member.agent = RealAgent(member, self.slots, lambda: self._on_exit(member))
        self.leader_up(member.agent)
        self.agents.append(member)

    def _on_exit(self, member):
        if member not in self.troubled:
            self.troubled.add(member)
            self.ended.append(member)
            self.crashes[member.slot] += 1
            self.spawn(self._remove(member, "agent_lost"))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gang_keeps_its_invariants(world, seed):
    simulate(world, Cluster(world, seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gang_with_spares_or_an_elastic_size_keeps_them_as_its_leader_moves(world, seed):
    cluster = FlexibleCluster(world, seed)
    simulate(world, cluster)
    starts = [world.start_record(attempt) for attempt in range(len(world.verdicts()))]
    for start in starts:
        assert cluster.least <= len(set(start["slots"])) == len(start["slots"]) <= cluster.size
    if cluster.lost or cluster.has_outage:
        return  # two agents may lead then, and one of them has to end
    assert not cluster.ended
    causes = [verdict["cause"]["kind"] for verdict in world.verdicts() if verdict["cause"]]
    assert len(causes) - causes.count("out_of_memory") <= len(cluster.troubled)
    for start in starts:
        assert start.get("leader", start["members"][0]) in start["members"]


def simulate(world, cluster):
    retries = cluster.random.randint(0, 3)
    disruptions = cluster.random.randint(0, 3)
    supervisor = RealSupervisor(cluster, cluster.size, retries=retries, disruptions=disruptions, **cluster.options)
    for slot in range(cluster.slots):
        cluster.spawn(cluster.start_agent(slot))
    for _ in range(cluster.random.randint(0, 4)):
        cluster.spawn(cluster.cause_trouble())
    deadline = world.loop.time() + 300
    while not supervisor.has_ended:
        assert world.loop.time() < deadline, supervisor.events
        world.advance(1)

    verdicts = world.verdicts()
    assert [verdict["attempt"] for verdict in verdicts] == list(range(len(verdicts)))
    assert not world.open_attempts()
    assert len(cluster.releases) == 1
    if supervisor.verdict["attempt"] == NO_ATTEMPT:  # given up, as one rank's agent never stayed up
        assert max(cluster.crashes.values(), default=0) >= 3
        return
    assert supervisor.verdict == verdicts[-1]
    check_budgets(verdicts, retries, disruptions)
    check_ranks(cluster, verdicts)
    check_events(cluster, supervisor, verdicts)


def check_budgets(verdicts, retries, disruptions):
    def is_within_budget(failed):
        disrupted = [verdict["cause"]["kind"] in DISRUPTIONS for verdict in failed]
        return disrupted.count(False) <= retries and disrupted.count(True) <= disruptions

    assert all(verdict["cause"] for verdict in verdicts[:-1])
    assert is_within_budget(verdicts[:-1])
    if verdicts[-1]["cause"]:
        assert not is_within_budget(verdicts)


def check_ranks(cluster, verdicts):
    for attempt, ranks in cluster.started.items():
        assert attempt < len(verdicts)
        assert len(ranks) == len(set(ranks))
    last = verdicts[-1]
    if not last["cause"]:
        results = [(result["rank"], result["attempt"]) for result in last["results"]]
        assert results == [(rank, last["attempt"]) for rank in range(len(cluster.ready[last["attempt"]]))]


def check_events(cluster, supervisor, verdicts):
    """None is ever doubled. Only the loss of its sender or of a leader may lose one."""
    started = [event["attempt"] for event in supervisor.events_of("started")]
    restarted = [event["verdict"]["attempt"] for event in supervisor.events_of("restarting")]
    assert started == sorted(set(started))
    assert restarted == sorted(set(restarted))
    assert len(supervisor.lines) == len(set(supervisor.lines))
    if any(agent.has_led for agent in cluster.troubled):
        return
    assert restarted == list(range(len(verdicts) - 1))
    assert set(started) >= {attempt for attempt, ranks in cluster.started.items() if ranks}
    for agent in cluster.agents:
        if agent not in cluster.troubled:
            assert [line for line in supervisor.lines if line.startswith(f"{agent.id} ")] == agent.printed
