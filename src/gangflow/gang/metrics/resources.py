"""Samples what one rank uses over time: its processes' CPU and memory, its host's network, and its GPUs."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from gangflow.core import metrics
from gangflow.core.aio import first_of
from gangflow.core.debug import ignoring
from gangflow.gang.agent.config import CUDA_VARIABLE
from gangflow.gang.metrics import nvml
from gangflow.gang.metrics.batch import Batch
from gangflow.gang.metrics.rank import Source

_SAMPLE_SECONDS = 5.0
_LONGEST_SECONDS = 60.0
_SAMPLES_A_SECOND = 25  # that reach the leader, until their interval is the longest
_READINGS = 5  # of a GPU for each sample, since one covers a second at most
_GPU_DEVICE = re.compile(r"/dev/(nvidia\d+|dxg)")
_DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/dxg")


async def keep_sampling(
    source: Source, environment: Mapping[str, str], new_batch: Callable[[], Batch], send: Callable[[Batch], None]
) -> None:
    """Send samples until cancelled. The larger the gang, the less often."""
    interval = min(max(_SAMPLE_SECONDS, source.task_spec["size"] / _SAMPLES_A_SECOND), _LONGEST_SECONDS)
    await first_of(
        _keep_sampling_host(source, interval, new_batch, send),
        _keep_sampling_gpus(source, environment, interval, new_batch, send),
    )


async def _keep_sampling_host(
    source: Source, interval: float, new_batch: Callable[[], Batch], send: Callable[[Batch], None]
) -> NoReturn:
    has_loopback = not source.config.host.is_remote  # on which a local gang's ranks talk
    used = source.meter.latest
    moved = network_bytes(has_loopback)
    since = time.monotonic()
    while True:
        await asyncio.sleep(interval)
        batch = new_batch()
        now = time.time()
        latest = source.meter.latest
        if used and latest and latest.time > used.time and latest.memory:
            batch.add_sample(metrics.CPU, now, (latest.cpu - used.cpu) / (latest.time - used.time))
            batch.add_sample(metrics.MEMORY, now, latest.memory)
        used = latest
        before = moved
        moved = network_bytes(has_loopback)
        for name in moved.keys() & before.keys():
            batch.add_sample(name, now, max(moved[name] - before[name], 0) / (time.monotonic() - since))
        since = time.monotonic()
        send(batch)


def network_bytes(has_loopback: bool, table: str = "/proc/net/dev") -> dict[str, int]:
    """Return the bytes that the interfaces of this pod or machine have received and sent so far."""
    with ignoring(OSError, ValueError, IndexError):
        rows = (line.rpartition(":") for line in Path(table).read_text().splitlines()[2:])
        counts = [figures.split() for name, _, figures in rows if has_loopback or name.strip() != "lo"]
        received = sum(int(each[0]) for each in counts)
        return {metrics.NETWORK_RECEIVED: received, metrics.NETWORK_SENT: sum(int(each[8]) for each in counts)}
    return {}


async def _keep_sampling_gpus(
    source: Source,
    environment: Mapping[str, str],
    interval: float,
    new_batch: Callable[[], Batch],
    send: Callable[[Batch], None],
) -> NoReturn:
    """Sample the GPUs that the rank was given, or else this machine's once it has opened one."""
    are_given = CUDA_VARIABLE in os.environ or bool(source.task_spec["node_environments"])
    while not are_given and not _has_opened_gpu(source):
        await asyncio.sleep(interval)
    visible = await asyncio.to_thread(nvml.visible, environment.get("CUDA_VISIBLE_DEVICES"))
    gpus = share_of(visible, source.rank, source.task_spec["nproc"])
    if not gpus:
        await asyncio.Future()
    while True:
        rounds = []
        for _ in range(_READINGS):
            await asyncio.sleep(interval / _READINGS)
            rounds.append(await asyncio.to_thread(lambda: [gpu.read() for gpu in gpus]))
        batch = new_batch()
        uses = add_gpus(batch, rounds)
        if are_given:
            batch.gpu_use = {gpus[place].uuid: use for place, use in uses.items()}
        elif uses:
            batch.gpu_use = {gpus[0].uuid: max(uses.values())}  # nobody has asked for the others
        send(batch)


def share_of(gpus: list[nvml.Gpu], rank: int, nproc: int) -> list[nvml.Gpu]:
    """Return a rank's share of its node's GPUs. The first is the one that `LOCAL_RANK` chooses."""
    return gpus[rank % nproc % len(gpus) :: nproc] if gpus else []


def add_gpus(batch: Batch, rounds: list[list[nvml.Reading]]) -> dict[int, float]:
    """Add the GPUs' mean use, their total memory and their highest temperature. Return each one's use, by its place."""
    now = time.time()
    uses = {}
    for place, readings in enumerate(zip(*rounds, strict=True)):
        known = [each.use for each in readings if each.use is not None]
        if known:
            uses[place] = sum(known) / len(known)
    memories = [each.memory for each in rounds[-1] if each.memory is not None]
    temperatures = [each.temperature for each in rounds[-1] if each.temperature is not None]
    if uses:
        batch.add_sample(metrics.GPU_USE, now, sum(uses.values()) / len(uses))
    if memories:
        batch.add_sample(metrics.GPU_MEMORY, now, sum(memories))
    if temperatures:
        batch.add_sample(metrics.GPU_TEMPERATURE, now, max(temperatures))
    return uses


def _has_opened_gpu(source: Source) -> bool:
    if not any(map(os.path.exists, _DRIVER_DEVICES)):
        return False
    for pid in source.meter.latest.pids if source.meter.latest else ():
        with ignoring(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                if _GPU_DEVICE.fullmatch(os.readlink(descriptor)):
                    return True
    return False
