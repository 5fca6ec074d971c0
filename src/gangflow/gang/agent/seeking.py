"""Finds a pod's leader by DNS, for when no launcher has told the leader where the pod is.

Where slot 0 always leads, only its pod is asked. In a gang with spares or an elastic size, each pod is asked in turn
until one leads or names the leader.
"""

import asyncio
from typing import Any, NamedTuple

from gangflow.core import debug
from gangflow.core.aio import first_of
from gangflow.gang import protocol
from gangflow.gang.agent import ports
from gangflow.gang.agent.config import AgentConfig
from gangflow.gang.connection import Connection, LeaderConnection, dial

_ANSWER_SECONDS = 5.0


class Found(NamedTuple):
    """A leader that waits for the member's hello."""

    connection: LeaderConnection
    lead: protocol.Lead


async def seek(config: AgentConfig) -> Found | list[protocol.LeaderHint]:
    """Return the leader, or else the answers of the pods that know none."""
    own = config.slot // config.nproc
    places = range(config.size // config.nproc) if config.is_flexible else [0]
    hints = []
    for place in places:
        if place == own and config.slot % config.nproc == 0:
            continue
        host = config.leader_host.replace("-0.", f"-{place}.")
        debug.log("no leader has called; trying %s", host)
        answer = await _ask(config, host, place * config.nproc)
        if isinstance(answer, dict) and answer["leader"]:
            named = await _ask(config, *answer["leader"])
            return named if isinstance(named, Found) else []
        if isinstance(answer, Found):
            return answer
        if answer:
            hints.append(answer)
    return hints


def hint(lead: protocol.Lead | None, has_lost_leader: bool) -> protocol.LeaderHint:
    """Return the answer to a `seek` of an agent that does not lead."""
    where = (lead["address"], lead["slot"]) if lead else None
    return {"op": "leader_hint", "leader": where, "has_lost_leader": has_lost_leader}


async def _ask(config: AgentConfig, host: str, slot: int) -> Found | protocol.LeaderHint | None:
    first = ports.first(slot, config.nproc, config.leader_host, config.is_on_host_network)
    for port in ports.choices(first, config):
        connection = await dial(host, port, config.token, "the leader")
        if connection:
            return await _answer_of(connection)
    return None


async def _answer_of(connection: Connection[protocol.Seek, Any]) -> Found | protocol.LeaderHint | None:
    connection.send({"op": "seek"})
    answer: protocol.Lead | protocol.LeaderHint | None = await first_of(
        connection.receive(), asyncio.sleep(_ANSWER_SECONDS)
    )
    if answer and answer["op"] == "lead":
        return Found(connection.switch_to("the leader"), answer)
    connection.close()
    return answer
