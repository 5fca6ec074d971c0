"""Gives each rank of a supervised manifest the variables and the command of one of the job's replicas.

A pod's own variables are fixed, but its rank and its peers' addresses change from one attempt to the next. The launcher
therefore writes all that depends on those with references, in Kubernetes' form `$(NAME)`, to the variables named here.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gangflow.core.addresses import bracketed
from gangflow.core.causes import Cause
from gangflow.core.gang import JobSpec, ReplicaSpec
from gangflow.store import cloud_variables

INDEX = "GANGFLOW_REPLICA_INDEX"  # within its role
RANK = "GANGFLOW_REPLICA_RANK"
COUNT = "GANGFLOW_REPLICAS"
PORT = "GANGFLOW_REPLICA_PORT"  # free at rank 0, and new for each attempt
HOST = "GANGFLOW_REPLICA_HOST_"  # and a rank
REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
FINISHING_SECONDS = 300.0  # after a job's success, for a replica that is not awaited to its end


class Replica(NamedTuple):
    """A rank's place in its job."""

    spec: ReplicaSpec
    number: int  # within its role

    @property
    def decides(self) -> bool:
        return self.number < self.spec["deciding"]


def replica_of(job: JobSpec, rank: int) -> Replica:
    for spec in job["roles"][:-1]:
        if rank < spec["replicas"]:
            return Replica(spec, rank)
        rank -= spec["replicas"]
    return Replica(job["roles"][-1], rank)


def is_final(job: JobSpec, cause: Cause) -> bool:
    """Return whether the restart policy of the culprit's role ends the job. A rank that lost its peer is no culprit."""
    if "exit_code" not in cause or cause["kind"] == "peer_lost" or cause.get("late"):
        return False
    policy = replica_of(job, cause["rank"]).spec["restart_policy"]
    if policy == "ExitCode":
        return 1 <= cause["exit_code"] <= 127 and cause["kind"] != "out_of_memory"  # which kills a whole container
    return policy == "Never" and job["obeys_never"]


def environment(job: JobSpec, rank: int, addresses: list[str], port: int) -> dict[str, str]:
    """Return a rank's variables, but for those that refer to the pod's own, which `container` adds."""
    replica = replica_of(job, rank)
    variables = {INDEX: str(replica.number), RANK: str(rank), COUNT: str(len(addresses)), PORT: str(port)}
    variables |= {f"{HOST}{peer}": addresses[peer] for peer in replica.spec["peers"] if peer < len(addresses)}
    for name, text in replica.spec["variables"]:
        if all(each in variables for each in REFERENCE.findall(text) if each):
            variables[name] = expanded(text, variables)
    return variables


def container(job: JobSpec, rank: int, inherited: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return a rank's command, and all of its variables."""
    spec = replica_of(job, rank).spec
    variables = cloud_variables.for_replica(inherited)
    for name, text in spec["variables"]:
        variables[name] = expanded(text, variables)
    return [expanded(word, variables) for word in spec["command"]], variables


def expanded(text: str, variables: Mapping[str, str]) -> str:
    """Expand a text as the kubelet does: `$$` is a dollar sign, and a reference to an unknown name stays."""

    def value(found: re.Match[str]) -> str:
        name = found[1]
        if name is None:
            return "$"
        has_port = name.startswith(HOST) and text.startswith(":", found.end())
        known = variables.get(name, found[0])
        return bracketed(known) if has_port else known

    return REFERENCE.sub(value, text)
