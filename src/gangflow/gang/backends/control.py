"""Reaches a running gang from another terminal, by what its attempt's start record says of a member."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence

from gangflow.core.aio import first_of
from gangflow.core.records import Start, leader_of
from gangflow.core.terminals import UserTerminal
from gangflow.exception import GangflowError
from gangflow.gang.agent.connect import TERMINAL_OPTION
from gangflow.gang.backends import registry
from gangflow.gang.backends.base import Control, Member
from gangflow.gang.connection import ControlConnection
from gangflow.store.runs import RunRecords

_ANSWER_SECONDS = 30


def with_contexts(records: RunRecords, start: Start) -> Start:
    """Add its cluster's context to each member. Only a launcher knows it, and an attempt may have begun without one."""
    contexts = {site["namespace"]: site["context"] for site in records.sites.read_all().values()}
    for member in (*start["members"], leader_of(start)):
        member.setdefault("kubernetes-context", contexts.get(member.get("kubernetes-pod-namespace", "")) or "")
    return start


@contextlib.asynccontextmanager
async def connect(member: Member) -> AsyncIterator[ControlConnection]:
    """Connect to the control socket of a member's agent."""
    with _reaching(member) as control:
        async with control.connect_to(member) as connection:
            yield connection


async def stacks(leader: Member) -> dict[str, str]:
    """Return the Python stacks of a gang's tasks, by rank."""
    async with connect(leader) as connection:
        connection.send({"op": "get_stacks"})
        reply = await first_of(connection.receive(), asyncio.sleep(_ANSWER_SECONDS))
    if not reply or reply["op"] != "stacks":
        raise GangflowError("The gang's leader does not answer. It may just have ended.")
    return dict(reply["stacks"])


async def run_beside(member: Member, command: Sequence[str]) -> int:
    """Run a command with the task's variables and working folder, on this process's standard streams."""
    with _reaching(member) as control:
        return await control.run_beside(member, command)


async def run_on_terminal(member: Member, command: Sequence[str], terminal: UserTerminal) -> int:
    """Run a command in the same way, on a terminal of its own that is joined to the user's."""
    rows, columns = terminal.size()
    option = f"{TERMINAL_OPTION}{rows},{columns},{os.environ.get('TERM', '')}"
    with _reaching(member) as control:
        return await control.run_on_terminal(member, [option, *command], terminal)


@contextlib.contextmanager
def _reaching(member: Member) -> Iterator[Control]:
    if member.get("host", socket.gethostname()) != socket.gethostname():
        raise GangflowError(f"That gang runs as processes on {member['host']}. Run this command there.")
    try:
        yield registry.for_member(member).control()
    except ConnectionError as error:
        raise GangflowError(
            f"The gang cannot be reached ({error}). It may have ended, or that rank's pod may have been lost since its "
            "last attempt began."
        ) from None
