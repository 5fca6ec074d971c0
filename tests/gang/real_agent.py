"""A real agent around a scripted member, for gangs whose leader moves. It follows, seeks and leads as in a pod."""

from unittest import mock

from gangflow.core.aio import Changes, first_of
from gangflow.gang.agent import main, member
from gangflow.gang.agent.config import AgentConfig, Host
from gangflow.gang.connection import Connection

from .harness import _TOKEN, HEARTBEAT_TIMEOUT, PATIENCE, _AgentServices


class _Following:
    """What an agent needs of its member."""

    leave = member.Member.leave
    terminate = member.Member.terminate
    process = None

    def __init__(self, scripted):
        self._scripted = scripted
        self.changes = Changes()
        self.leader = None
        self.lead = None
        self.is_terminating = False
        self.is_dismissed = False
        self.has_lost_leader = False

    @property
    def is_working(self):
        return bool(self.leader and self._scripted.has_old_task)

    async def serve(self, leader, lead):
        self.leader = leader
        self.lead = lead
        self.has_lost_leader = False
        self.changes.notify()
        self._scripted.leads = lead is None
        await self._scripted._serve(leader)
        self.leader = None
        self.lead = None
        self.has_lost_leader = True
        self.changes.notify()

    def stop_debug_lines(self):
        pass


class RealAgent:
    def __init__(self, scripted, size, on_exit):
        """`size` is in slots. `on_exit` is called if the agent ends by itself."""
        self.world = scripted.world
        self.process = scripted.process
        self.id = scripted.id
        self.slot = scripted.slot
        self.node = scripted.node
        self._member = _Following(scripted)
        host = Host(self.node, {}, self.id, is_remote=True, is_isolated=True)
        config = AgentConfig(self.id, self.slot, size, None, _TOKEN, HEARTBEAT_TIMEOUT, host, True, "gang-0.test")
        config = config._replace(patience=PATIENCE, is_flexible=True)
        with mock.patch.object(main, "Member", lambda *_: self._member):
            self._agent = main.Agent(config, _AgentServices(self.world.records))
        for name in (self.id, f"gang-{self.slot}.test"):
            self.world.loop.listeners[name] = (self.process, self._accept)
        self.world.start(self.process, self._live(on_exit))

    @property
    def has_led(self):
        return self._agent._leader is not None

    def serve_launcher(self, connection):
        self.world.start(self.process, self._agent._serve_client(connection))

    def terminate(self):
        self._agent._terminate()

    def note_task_ended(self):
        self._member.changes.notify()

    async def _accept(self, reader, writer):
        await self.world.start(self.process, self._agent._serve_agent(Connection(reader, writer)))

    async def _live(self, on_exit):
        await first_of(self._agent._work(), self._agent._background.failure())
        self.world.loop.call_soon(self.process.kill)
        on_exit()
