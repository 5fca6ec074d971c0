"""Runs all collectors of one rank's metrics, from when it has some until it has ended."""

import asyncio
import contextlib

from gangflow.core.aio import first_of
from gangflow.core.debug import ignoring
from gangflow.gang.metrics import resources, trainer_status
from gangflow.gang.metrics.batch import Batch, Names
from gangflow.gang.metrics.event_files import EventFiles
from gangflow.gang.metrics.lines import LinesFile
from gangflow.gang.metrics.rank import RankMetrics


async def collect(rank: RankMetrics) -> None:
    """Send the rank's metrics to the leader, and return once it has ended and all are sent."""
    names = Names(rank.source.redactor)

    def new_batch() -> Batch:
        return Batch(rank.source.rank, names)

    def send(batch: Batch) -> None:
        if batch:
            rank.source.leader.send(batch.message())

    async def follow_files() -> None:
        lines = LinesFile(str(rank.file))
        events = EventFiles(rank)

        def read(batch: Batch, is_last: bool) -> bool:
            has_more_lines = lines.read(batch, is_last)
            return events.read(batch, is_last) or has_more_lines

        is_last = False
        while True:
            batch = new_batch()
            has_more = await asyncio.to_thread(read, batch, is_last)
            send(batch)
            await rank.source.leader.drain()
            if has_more:
                continue
            if is_last:
                return
            is_last = await rank.until_next_round()

    async with contextlib.AsyncExitStack() as stack:
        if rank.listener:
            server = await trainer_status.serve(rank.listener, rank.token, new_batch, send)
            stack.callback(server.close)
        await first_of(follow_files(), resources.keep_sampling(rank.source, rank.environment, new_batch, send))
    with ignoring(OSError):
        rank.file.unlink()
