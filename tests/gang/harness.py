"""The only place in this folder that constructs gangflow's objects and spells their messages.

The leader, its attempts and membership, the supervisor, their connections and the records are real. Members, the back
end and the store are fakes, and so is whichever of the launcher and the leader a test scripts. In a script, each action
returns once all that follows from it at once has happened. Only `World.advance` lets more time pass.
"""

import asyncio
import contextlib
import itertools
import json
import sys
import time

from gangflow.core import records, wire
from gangflow.core.gang import Gang, Role, sizes_of, slot_count
from gangflow.core.redaction import Redactor
from gangflow.exception import StoreError
from gangflow.gang.agent.config import AgentConfig, Host
from gangflow.gang.backends import base
from gangflow.gang.connection import Connection
from gangflow.gang.leader.leader import Leader
from gangflow.gang.leader.placement import Placement
from gangflow.gang.metrics.batch import Batch, Names, Writer
from gangflow.gang.protocol import attempt_id
from gangflow.gang.supervisor import run_gang
from gangflow.store.runs import RunRecords, new_verdict

from .virtual import Process, VirtualLoop

HEARTBEAT_TIMEOUT = 20
MEETING_TIMEOUT = 120
PATIENCE = 300
GRACE = 5
TASK = "train-1"
NO_ATTEMPT = records.NO_ATTEMPT
_TOKEN = "token"
_POLICY = {
    "retries": 0,
    "wait": None,
    "disruptions": 0,
    "since": 0,
    "timeout": None,
    "stall_timeout": None,
    "hang_after": 0,
    "start_timeout": 60,
    "grace": GRACE,
    "keep_warm": 0,
    "pdb": False,
    "debugger_wait": 600,
}


def cause(kind, **details):
    raised = {"type": "ValueError"} if kind == "exception" else {}
    return {"kind": kind, "message": kind, **raised, **details}


def blamed(verdict):
    """The kind of a verdict's cause, and its rank."""
    return verdict["cause"]["kind"], verdict["cause"].get("rank")


def task_spec(
    size=3,
    task=TASK,
    servers=0,
    is_relayed=False,
    spares=0,
    least=None,
    check=None,
    is_script=False,
    job=None,
    **policy,
):
    """The last `servers` ranks never end by themselves. With `least` it is elastic. `job` is a manifest's."""
    roles = {"worker": size - servers, "ps": servers} if servers else {"worker": size}
    name = "tensorflow" if servers else "torch"
    return {
        "flow": "F",
        "run": "1",
        "step": "train",
        "task": task,
        "lineage": "",
        "size": size,
        "nproc": 1,
        "framework": {"name": name, "source": None, "roles": roles, "awaited": ["worker"], "port": None}
        | ({"job": job} if job else {}),
        "store": {"url": "" if is_relayed else "memory", "endpoint": None},
        "program": {"path": "" if is_script else "flow.py", "code": None, "environment": {}, "packages": None},
        "policy": _POLICY | policy,
        "secrets": [],
        "kubernetes_secrets": [],
        "node_environments": [],
        "work": {},
        **({"node_check": check} if check else {}),
        **({"spares": spares} if spares else {}),
        **({"elastic": [least, size]} if least else {}),
    }


def give_ranks(monkeypatch, slots):
    """Make leaders give out ranks in this order of slots."""

    monkeypatch.setattr(Placement, "choose", lambda self, *_: [self.places()[slot] for slot in slots])


class MemoryStore:
    url = "memory"

    def __init__(self):
        self._values = {}
        self.is_broken = False

    def get(self, key):
        return self._values.get(key)

    def exists(self, key):
        return key in self._values

    def create(self, key, data):
        if self.is_broken:
            raise StoreError("the store is down")
        is_new = key not in self._values
        self._values.setdefault(key, data)
        return is_new

    def put(self, key, data):
        if self.is_broken:
            raise StoreError("the store is down")
        self._values[key] = data

    def delete(self, key):
        self._values.pop(key, None)

    def keys(self, folder):
        return [key.removeprefix(f"{folder}/") for key in self._values if key.startswith(f"{folder}/")]

    def folders(self, folder):
        return sorted({key.partition("/")[0] for key in self.keys(folder) if "/" in key})


class _AgentServices:
    """What a leader needs of its agent."""

    def __init__(self, records):
        self._records = records
        self.store = self

    async def records(self, spec):
        return self._records

    async def call(self, function, *arguments):
        return await asyncio.to_thread(function, *arguments)


class World:
    """A clock, a network and a store."""

    def __init__(self):
        self.loop = VirtualLoop()
        self.store = MemoryStore()
        self.records = RunRecords(self.store, "F", "1")
        self._processes = []
        self._numbers = itertools.count()
        self._tasks = []

    def process(self):
        self._processes.append(Process(self.loop))
        return self._processes[-1]

    def start(self, process, work):
        """Run it in that process. If it raises, the test fails."""
        self._tasks.append(process.start(work))
        return self._tasks[-1]

    def new_id(self, slot):
        return f"agent-{slot}-{next(self._numbers)}"

    def connect(self, one, other):
        near, far = self.loop.stream_pair(one, other)
        return Connection(*near), Connection(*far)

    def advance(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()

    def settle(self):
        if not self.loop.is_running():
            self.advance(0.001)

    def verdicts(self, task=TASK):
        return self.records.verdicts(task)

    def open_attempts(self):
        return self.records.open_attempts()

    def start_record(self, attempt):
        return json.loads(self.store.get(f"{self.records.folder}/tasks/{TASK}/{attempt}.start.json"))

    def store_start(self, attempt):
        """As another leader would."""
        self.records.begin(TASK, {"attempt": attempt, "time": 0, "members": []})

    def store_verdict(self, attempt, kind=None):
        self.store_start(attempt)
        return self.records.conclude(TASK, new_verdict(task_spec(), attempt, cause=cause(kind) if kind else None))

    def close(self):
        for process in self._processes:
            process.kill()
        self.advance(1)
        self.loop.close()


class _Peer:
    """The scripted end of a connection."""

    def __init__(self, world, process=None):
        self.world = world
        self.process = process or world.process()
        self.is_connected = False
        self._connection = None
        self._received = []

    def disconnect(self):
        self._connection.close()
        self.world.settle()

    def die(self):
        self.process.kill()
        self.world.settle()

    def fall_silent(self):
        self.process.is_cut_off = True

    def send_unknown(self):
        self._send("from_the_future", count=3, text="confidential")

    def _send(self, op, /, **fields):
        self._connection.send({"op": op, **fields})
        self.world.settle()

    def _all(self, op):
        return [message for message in self._received if message["op"] == op]

    async def _listen(self, connection, timeout=None):
        self.is_connected = True
        beating = asyncio.create_task(connection.keep_alive(timeout, self._heartbeat))
        async for message in connection:
            if message["op"] != "heartbeat":
                self._received.append(message)
                self._hear(message)
        beating.cancel()
        connection.close()
        if self._connection is connection:
            self.is_connected = False

    def _heartbeat(self):
        return {"op": "heartbeat"}

    def _hear(self, message):
        pass


class Member(_Peer):
    """An agent that does as its test says. It answers `clean_pod`, `get_stack` and `get_sample` by itself."""

    def __init__(self, world, slot, process=None):
        super().__init__(world, process)
        self.slot = slot
        self.rank = slot  # until an attempt gives it one
        self.id = world.new_id(slot)
        self.last_task = None  # the task that it ran under an earlier leader
        self.last_rank = None
        self.node = f"node-{slot}"
        self.leads = slot == 0
        self.check_code = 0
        self.has_old_task = False
        self._notes = None
        self.changed = None  # a file of its image that a task has changed
        self.stack = "waiting in torch/distributed"
        self.progress = 0
        self.is_busy = False
        self.is_blocked = False
        self.memory = None
        self.condition = ""
        self.collectives = None  # it has a process group once this is a number
        self.trace = None
        self.children = []  # the samples of its other processes that have a group
        self.arrivals = []
        self.clock_lead = 0

    @property
    def orders(self):
        """What it was told about attempts, in order."""
        return [each["op"] for each in self._received if each["op"] in ("prepare", "go", "alarm", "stop", "dismiss")]

    @property
    def attempts(self):
        """The number of each attempt that it was to prepare, and whether that was the last try."""
        return [(each["attempt"], each["is_last_try"]) for each in self._all("prepare")]

    @property
    def was_told_to_preload(self):
        return bool(self._all("preload"))

    @property
    def heard_notes(self):
        return [(each["text"], each["is_barred"]) for each in self._all("late_notes")]

    def heard(self, *ops):
        """Its messages of those kinds, in order."""
        return [each["op"] for each in self._received if each["op"] in ops]

    def note_late_import(self, text, is_barred=False, task=TASK):
        self._notes = {"op": "late_notes", "run": "1", "task": task, "text": text, "is_barred": is_barred}
        if self.is_connected:
            self._connection.send(self._notes)
            self.world.settle()

    @property
    def debug_settings(self):
        return [each["is_enabled"] for each in self._all("set_debug")]

    def log(self, text):
        self._send("debug_line", slot=self.slot, text=text)

    def join(self, leader):
        near, far = self.world.connect(self.process, leader.process)
        leader.admit(far)
        self.world.start(self.process, self._serve(near))
        self.world.settle()
        return self

    def listen(self):
        """Wait for a leader to call."""
        self.world.loop.listeners[self.id] = (self.process, self._accept)
        return self

    def ready(self):
        self._send("ready")

    def saving(self):
        self._send("saving")

    def lingering(self):
        self._send("lingering")

    def checkpoint(self, digest, shard=0):
        self._send("checkpointed", digest=digest, shard=shard)

    def in_debugger(self, error="", is_bystander=False, is_waiting=True, is_attached=False):
        about = {"is_bystander": is_bystander, "is_waiting": is_waiting, "is_attached": is_attached}
        self._send("in_debugger", stops=[{"id": self.id, "place": "train.py:7, in main", "error": error, **about}])

    def leave_debugger(self):
        self._send("in_debugger", stops=[])

    @property
    def was_released(self):
        return bool(self._all("leave_debugger"))

    def log_metrics(self, step=0, time=0, total_steps=None, gpu_use=(), notices=(), writer="file", **values):
        batch = Batch(self.rank, self.names)
        batch.notices = list(notices)
        batch.total_steps = total_steps
        batch.gpu_use = dict(gpu_use)
        for name, value in values.items():
            batch.add(Writer(writer, writer), name, step, time, value)
        self._connection.send(batch.message())
        self.world.settle()

    def print(self, text):
        self._send("output", rank=self.rank, lines=[[0, "stdout", text]], is_bar=False)

    def report(self, kind, **details):
        """Say that its task has failed, while the process still runs."""
        self._send("failed", cause=cause(kind, **details))

    def done(self, result=None):
        self._send("done", result=result, usage=None)

    def succeed(self, **result):
        self.saving()
        self.done({"artifacts": {}, "rank": self.rank, **result})

    def fail(self, kind="exception", **details):
        self.report(kind, **details)
        self.done()

    def stopped(self):
        self.fail("stopped", late=True)

    def terminating(self):
        self._send("terminating")

    def end_old_task(self):
        self.has_old_task = False
        self._send("old_task_ended")

    async def _accept(self, reader, writer):
        connection = Connection(reader, writer)
        if await connection.authenticate(_TOKEN, calling=False) and not self.is_connected:
            await self._serve(connection)
        connection.close()

    async def _serve(self, connection):
        self._connection = connection
        past = {"last_task": self.last_task, "obstore_platform": None, "has_old_task": self.has_old_task}
        past |= {"last_rank": self.last_rank, "late_notes": self._notes}
        host = {"node": self.node, "address": f"192.0.2.{self.slot + 1}", "rank_ports": []}
        self._send(
            "hello",
            id=self.id,
            slot=self.slot,
            about={"host": self.node, "kubernetes-pod-name": self.id},
            **host,
            **past,
        )
        await self._listen(connection, None if self.leads else HEARTBEAT_TIMEOUT)
        self.on_leader_lost()

    def _heartbeat(self):
        status = {"progress": self.progress, "busy": self.is_busy, "blocked": self.is_blocked}
        status["condition"] = self.condition
        if self.collectives is not None:
            status |= {"collectives": self.collectives, "time": time.time() + self.clock_lead}
        if self.memory:
            status["memory"] = self.memory
        return {"op": "heartbeat", "status": status}

    def _hear(self, message):
        match message["op"]:
            case "clean_pod":
                self._send("pod_cleaned", changed=self.changed)
            case "check_node":
                self._send("node_checked", code=self.check_code, output="its output")
            case "get_stack" if self.stack is not None:
                self._send("stack", rank=self.rank, text=self.stack)
            case "get_sample" if self.stack is not None:
                self._send_sample(message)
            case "prepare":
                self.last_task = message["task_spec"]
                self.rank = message["rank"]
                self.names = Names(Redactor())
                self.last_rank = attempt_id(self.last_task, message["attempt"]), self.rank
                self.on_prepare(message["attempt"])
            case "go":
                self.on_go()
            case "stop":
                self.on_stop()

    def _send_sample(self, request):
        process = {"rank": self.rank, "condition": self.condition, "stack": self.stack, "trace": self.trace}
        arrivals = [(n, at, later, 0, False) for (n, at), (_, later) in itertools.pairwise(self.arrivals)]
        counts = {"operations": len(self.arrivals), "collectives": len(self.arrivals)}
        groups = {"gloo:0/0": {"size": self.last_task["size"], **counts, "arrivals": arrivals}}
        pace = {"began": 0, "waited": (0, 0), "busy": (0, len(self.arrivals)), "groups": groups}
        self._send(
            "sample",
            id=request["id"],
            processes=[] if self.collectives is None else [process, *self.children],
            stack=self.stack if request["wants_stack"] else "",
            arrivals=[{"rank": self.rank, "pace": pace, "cost": 0.03}] if request["arrivals"] else [],
        )

    def on_prepare(self, attempt):
        """This and the three below are for a member that acts by itself."""

    def on_go(self):
        pass

    def on_stop(self):
        pass

    def on_leader_lost(self):
        pass


class RealLeader:
    def __init__(self, world, size=3, in_pod=True, is_flexible=False, member=None):
        """`size` is in slots. With a `member`, it is that agent which begins to lead."""
        self.world = world
        self.process = member.process if member else world.process()
        self.id = member.id if member else world.new_id(0)
        self.slot = member.slot if member else 0
        self.node = member.node if member else "node-0"
        host = Host("node-0", {}, is_remote=in_pod, is_isolated=in_pod)
        config = AgentConfig(self.id, self.slot, size, None, _TOKEN, HEARTBEAT_TIMEOUT, host, in_pod, patience=PATIENCE)
        config = config._replace(is_flexible=is_flexible)
        self._size = size
        self._task = world.start(self.process, self._lead(config))
        world.settle()

    @property
    def outcome(self):
        if not self._task.done() or self._task.cancelled():
            return None
        return "gang ends" if self._task.result() else "wants a successor"

    @property
    def absent(self):
        return self._leader.membership.absent()

    @property
    def is_complete(self):
        return Placement(task_spec(self._size), self._leader.membership, None, lambda slot: True).has_enough()

    def admit(self, connection):
        self.world.start(self.process, self._admit(connection))

    def serve_launcher(self, connection):
        self.world.start(self.process, self._serve_launcher(connection))

    def terminate(self):
        self._leader.terminate()
        self.world.settle()

    def stacks(self):
        """A task that collects them."""
        task = self.world.start(self.process, self._leader.membership.stacks())
        self.world.settle()
        return task

    async def _lead(self, config):
        self._leader = Leader(config, _AgentServices(self.world.records))
        return await self._leader.lead()

    async def serve_watcher(self, connection, request):
        with contextlib.closing(connection):
            await self._leader.serve_watcher(connection, request)

    async def _admit(self, connection):
        await self._leader.membership.serve(connection)

    async def _serve_launcher(self, connection):
        with contextlib.closing(connection):
            hello = await connection.receive()
            if hello:
                await self._leader.serve_launcher(connection, hello)


class _Events:
    def events_of(self, kind):
        return [event for event in self.events if event["kind"] == kind]

    @property
    def lines(self):
        return [line[2] for event in self.events_of("output") for line in event["lines"]]

    @property
    def notices(self):
        return "\n".join(event["text"] for event in self.events_of("notice"))

    @property
    def reasons(self):
        """What it was told that the gang waits for."""
        return "\n".join(event["text"] for event in self.events_of("waiting"))


class Launcher(_Peer, _Events):
    """Scripted, for a real leader."""

    def __init__(self, world):
        super().__init__(world)
        self.events = []
        self.acknowledges = True
        self._offset = 0

    @property
    def verdict(self):
        finished = self.events_of("finished")
        return finished[-1]["verdict"] if finished else None

    @property
    def debug_lines(self):
        return [(each["slot"], each["text"]) for each in self._all("debug_line")]

    @property
    def was_refused(self):
        return bool(self._all("refused"))

    @property
    def asked_to_replace(self):
        return [each["agent"] for each in self._requests() if each["call"] == "replace"]

    @property
    def asked_to_leave(self):
        return [(each["agent"], each["is_bad"]) for each in self._requests() if each["call"] == "leave"]

    @property
    def asked_to_retire(self):
        return [each["changed"] for each in self._requests() if each["call"] == "retire"]

    def connect(self, leader, version=wire.VERSION, is_debugging=False):
        self._connection, far = self.world.connect(self.process, leader.process)
        leader.serve_launcher(far)
        self.world.start(self.process, self._listen(self._connection))
        self._send("launcher", version=version, offset=self._offset, is_debugging=is_debugging, term=1, deposed="")
        return self

    def assign(self, spec, waited=0):
        self._send("assign", task_spec=spec, waited=waited, is_watched=False)

    def member_up(self, member):
        self._send("member_up", slot=member.slot, id=member.id, host=member.id, port=1, about={})

    def member_down(self, member, kind, gone=True):
        self._send("member_down", slot=member.slot, id=member.id, cause=cause(kind), gone=gone)

    def room(self, nodes):
        self._send("room", nodes=nodes)

    def halt(self):
        self._send("halt")

    def _requests(self):
        return [call["payload"] for call in self._all("call")]

    def _hear(self, message):
        if message["op"] == "events":
            self.events += map(json.loads, message["body"].splitlines())
            self._offset = message["offset"]
            if self.acknowledges:
                self._send("ack", offset=self._offset)
        if message["op"] == "resigned":
            self._connection.close()


class Watcher(_Peer):
    """A terminal that watches a real leader for ranks in the debugger."""

    def __init__(self, leader, rank=None, attempt=0):
        super().__init__(leader.world)
        self._connection, far = self.world.connect(self.process, leader.process)
        request = {"op": "watch_stops", "task": TASK, "attempt": attempt, "rank": rank}
        self.world.start(leader.process, leader.serve_watcher(far, request))
        self.world.start(self.process, self._listen(self._connection))
        self.world.settle()

    @property
    def offered(self):
        """The ranks, once the leader has had a moment to decide."""
        self.world.advance(0.3)
        return [stop["rank"] for stop in self._all("stops")[-1]["stops"]]


class ScriptedGang:
    """A real leader that has its task, with a scripted launcher and members."""

    def __init__(self, world, size=3, present=None, in_pod=True, nodes=(), **options):
        self.world = world
        self.spec = task_spec(size, **options)
        slots = slot_count(self.spec)
        self.leader = RealLeader(world, slots, in_pod, sizes_of(self.spec).is_flexible)
        self.launcher = Launcher(world).connect(self.leader)
        self.members = [Member(world, slot) for slot in range(slots)]
        for member, node in zip(self.members, nodes, strict=False):
            member.node = node
        for member in self.members[:present]:
            member.join(self.leader)
        self.launcher.assign(self.spec)

    def __getitem__(self, slot):
        return self.members[slot]

    @property
    def verdict(self):
        return self.launcher.verdict

    def run(self):
        """Pass the barrier."""
        for member in self.members:
            member.ready()
        return self

    def succeed(self):
        for member in self.members:
            member.succeed()

    def wind_down(self):
        """Wait for the order to stop, and have all that get it obey."""
        self.world.advance(1)
        for member in self.members:
            if member.is_connected and member.orders[-1] == "stop":
                member.stopped()

    def replace(self, slot, node=None):
        self.members[slot] = Member(self.world, slot)
        self.members[slot].node = node or self.members[slot].node
        self.members[slot].join(self.leader)


class ScriptedLeader(_Peer):
    """For a real supervisor. It sends a batch of events once, whatever the offset that it is asked for."""

    def __init__(self, world, slot=0, node=None):
        super().__init__(world)
        self.slot = slot
        self.id = world.new_id(slot)
        self.node = node or f"node-{slot}"
        self.led_by = None  # the id of the leader that it has
        self.absent = []
        self.is_storing = False
        self.refusal = None
        self.python = sys.version_info[:2]
        self.offset = 0

    @property
    def asked_offsets(self):
        return [each["offset"] for each in self._all("launcher")]

    @property
    def terms(self):
        return [each["term"] for each in self._all("launcher")]

    @property
    def acknowledged(self):
        return [each["offset"] for each in self._all("ack")]

    @property
    def briefing(self):
        """What it was told of members and tasks, in order."""
        kinds = ("member_up", "member_down", "assign")
        return [(each["op"], each.get("id")) for each in self._received if each["op"] in kinds]

    @property
    def was_halted(self):
        return bool(self._all("halt"))

    def serve_launcher(self, connection):
        self._connection = connection
        self.world.start(self.process, self._listen(connection))

    def _hear(self, message):
        if message["op"] != "launcher":
            return
        if self.refusal:
            self._send("refused", why=self.refusal)
        elif self.led_by not in (None, message["deposed"]):
            self._send("led_by", agent=self.led_by)
            self._connection.close()
        else:
            self._send("welcome", python=self.python)

    def started(self, attempt=0, task=TASK):
        self._emit(kind="started", task=task, attempt=attempt, nodes=[])

    def resign(self):
        self._send("resigned")

    def restarting(self, verdict):
        self._emit(kind="restarting", task=TASK, verdict=verdict, wait=0)

    def finish(self, attempt=0, task=TASK, run="1"):
        verdict = new_verdict({**task_spec(), "run": run}, attempt)
        self._emit(kind="finished", task=task, verdict=verdict)
        return verdict

    def ask_to_replace(self, member):
        self._send("call", id="1", payload={"call": "replace", "agent": member.id})

    def call_unknown(self):
        """Returns the response."""
        self._send("call", id="1", payload={"call": "from_the_future"})
        return self._all("reply")[-1]["payload"]

    def ask_to_retire(self, changed):
        self._send("call", id="1", payload={"call": "retire", "changed": changed})

    def _emit(self, **event):
        body = json.dumps(event).encode() + b"\n"
        self.offset += len(body)
        self._send("events", offset=self.offset, body=body)

    def _heartbeat(self):
        return {"op": "heartbeat", "status": {}, "absent": self.absent, "is_storing": self.is_storing}


class FakeBackend:
    """A back end, and the allocation that it gives."""

    meeting_timeout = MEETING_TIMEOUT

    def __init__(self, world):
        self.world = world
        self.process = world.process()  # the launcher's
        self.channel = None
        self.allocations = 0
        self.releases = []  # whether the agents could be used again
        self.replaced = []
        self.lost = set()  # agents whose nodes are known to be gone
        self._leaders = {}
        self._connection = None

    def leader_up(self, leader):
        self._leaders[leader.id] = leader
        self._tell(base.Up(leader.slot, leader.id, leader.id, 1, {}, leader.node))
        return leader

    def member_up(self, member):
        self._tell(base.Up(member.slot, member.id, member.id, 1, {}))
        return member

    def member_down(self, member, kind, gone=True):
        self._tell(base.Down(member.slot, member.id, cause(kind), gone))

    def fail(self, kind):
        self._tell(base.AllocationFailed(cause(kind)))

    def expire(self):
        self._tell(base.Expired())

    def give_way(self):
        self._tell(base.GaveWay("it gives its pods back"))

    def cut_channel(self):
        if self._connection:
            self._connection.abort()

    def _tell(self, event):
        self._listener(event)
        self.world.settle()

    async def allocate(self, gang, listener):
        self._listener = listener
        self.allocations += 1
        return self

    @contextlib.asynccontextmanager
    async def connect(self, agent):
        leader = self._leaders[agent]
        if not leader.process.is_alive or leader.process.is_cut_off:
            raise ConnectionError("no route")
        self._connection, far = self.world.connect(self.process, leader.process)
        leader.serve_launcher(far)
        with contextlib.closing(self._connection) as connection:
            yield connection

    async def seems_lost(self, agent):
        return agent in self.lost

    async def replace(self, agent):
        self.replaced.append(agent)

    async def failure(self):
        await asyncio.Future()

    async def release(self, reusable):
        self.releases.append(reusable)


class RealSupervisor(_Events):
    def __init__(self, backend, size=3, **options):
        self.events = []
        self._world = backend.world
        gang = Gang((Role("worker", size, None),), task_spec(size, **options), {})
        work = run_gang(gang, backend, self._world.records, self.events.append, HEARTBEAT_TIMEOUT)
        self._task = self._world.start(backend.process, work)
        self._world.settle()

    @property
    def has_ended(self):
        return self._task.done()

    @property
    def verdict(self):
        return self._task.result() if self._task.done() and not self._task.cancelled() else None

    def cancel(self):
        self._task.cancel()
        self._world.settle()
