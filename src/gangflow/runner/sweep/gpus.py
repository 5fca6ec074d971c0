"""Divides this machine's GPUs among the local combinations that run at the same time."""

from collections.abc import Sequence
from typing import NamedTuple

from gangflow.core.gang import Gang


class Shares(NamedTuple):
    """How many combinations may run at once, and the devices of each worker."""

    workers: int
    devices: list[list[str]]  # empty if there is nothing to divide


def divide(devices: Sequence[str], gangs: Sequence[Gang], max_workers: int) -> Shares:
    """Return equal shares that suffice for any of the gangs. One that asks for no GPU may use one for each rank."""
    workers = min(max_workers, len(gangs))
    is_users_choice = any("CUDA_VISIBLE_DEVICES" in gang.assignment["program"]["environment"] for gang in gangs)
    if not devices or workers < 2 or is_users_choice:
        return Shares(max_workers, [])
    need = max(sum(role.gpus * role.replicas for role in gang.roles) or gang.assignment["size"] for gang in gangs)
    workers = max(min(workers, len(devices) // need), 1)
    share = len(devices) // workers
    return Shares(workers, [list(devices[number * share : (number + 1) * share]) for number in range(workers)])
