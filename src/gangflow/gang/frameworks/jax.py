"""The variables that a script passes to `jax.distributed.initialize`, under the names that a JAXJob uses."""

from gangflow.core.addresses import bracketed
from gangflow.gang.frameworks import Member

DEFAULTS = {"JAX_ENABLE_PREEMPTION_SERVICE": "false"}  # it swallows SIGTERM, so each stop would take the whole grace


def coordination(address: str, port: int, size: int, rank: int) -> dict[str, object]:
    host = bracketed(address)  # scripts for a JAXJob join it to the port with a colon
    return {"COORDINATOR_ADDRESS": host, "COORDINATOR_PORT": port, "NUM_PROCESSES": size, "PROCESS_ID": rank}


def environment(member: Member) -> dict[str, object]:
    return {
        **coordination(member.addresses[0], member.ports[0], member.size, member.rank),
        "LOCAL_RANK": member.local_rank,
    }


def defaults(member: Member) -> dict[str, object]:
    return dict(DEFAULTS)
