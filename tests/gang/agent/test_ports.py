"""Agents' ports, on the loopback addresses."""

import asyncio
import contextlib
import errno
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from gangflow.core.aio import Changes
from gangflow.gang.agent import ports
from gangflow.gang.agent.config import AgentConfig, this_machine
from gangflow.gang.connection import Connection
from gangflow.gang.leader.membership import Membership

CONFIG = AgentConfig("a", 0, 16, "", "", 15, this_machine(), leader_host="leader", is_on_host_network=True)


def choices(slot):
    return ports.choices(ports.first(slot, 8, CONFIG.leader_host, is_on_host_network=True), CONFIG)


def test_the_slots_of_a_gang_on_its_nodes_network_have_no_choice_in_common():
    every = [port for slot in range(CONFIG.size) for port in choices(slot)]
    assert len(set(every)) == len(every) > CONFIG.size


def test_an_agent_whose_port_is_taken_listens_on_another_of_its_choices():
    with ports.listen(choices(0)) as other, ports.listen(choices(0)) as listener:
        assert listener.getsockname()[1] in set(choices(0)) - {other.getsockname()[1]}


def test_a_leader_finds_its_member_behind_an_agent_of_another_gang():
    async def meet():
        met = asyncio.Event()

        async def serve(token, reader, writer):
            with contextlib.closing(Connection(reader, writer)) as connection:
                if await connection.authenticate(token, calling=False):
                    hello = {"op": "hello", "id": "b", "slot": 1, "has_old_task": False, "obstore_platform": None}
                    hello |= {"last_task": None, "last_rank": None, "late_notes": None}
                    connection.send(hello | {"address": "::1", "rank_ports": [], "node": "n", "about": {}})
                    await asyncio.Event().wait()

        stranger = await asyncio.start_server(lambda *ends: serve("another", *ends), sock=ports.listen(choices(1)))
        member = await asyncio.start_server(lambda *ends: serve(CONFIG.token, *ends), sock=ports.listen(choices(1)))
        with contextlib.closing(stranger), contextlib.closing(member):
            membership = Membership(CONFIG, Changes(), SimpleNamespace(on_joined=lambda slot, hello: met.set()))
            membership.member_up({"slot": 1, "id": "b", "host": "::1", "port": choices(1)[0]})
            await asyncio.wait_for(met.wait(), 60)
            return [slot.id for slot in membership.all()]

    assert asyncio.run(meet()) == ["b"]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_an_agent_listens_in_both_families(address):
    with ports.listen([0]) as listener, socket.create_connection((address, listener.getsockname()[1])) as caller:
        caller.sendall(b"x")
        with listener.accept()[0] as accepted:
            assert accepted.recv(1) == b"x"


def test_a_rank_gets_no_port_that_is_in_use_in_ipv6_alone(monkeypatch):
    with contextlib.ExitStack() as stack:
        with ports.reserved() as taken, ports.reserved() as free:
            stack.enter_context(socket.create_server(("::1", taken), family=socket.AF_INET6))
        monkeypatch.setattr(ports, "_OF_RANKS", [taken] * 99 + [free])
        assert stack.enter_context(ports.reserved()) == free


def test_only_a_port_in_use_makes_a_reservation_try_another(monkeypatch):
    errors = [OSError(errno.EADDRINUSE, "in use"), PermissionError(errno.EACCES, "no port may be bound")]
    monkeypatch.setattr(ports, "_check_free", mock.Mock(side_effect=errors))
    with pytest.raises(PermissionError), ports.reserved():
        pass
