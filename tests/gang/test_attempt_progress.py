"""What the leader makes of an attempt's heartbeats."""

import asyncio

from gangflow.gang.leader.progress import AttemptProgress


def test_collectives_are_seen_even_if_their_count_is_that_of_the_last_attempt():
    async def first_heartbeat():
        progress = AttemptProgress(is_script=True)
        progress.hear(0, {"collectives": 1}, {"collectives": 1})
        return progress

    progress = asyncio.run(first_heartbeat())
    assert progress.with_collectives == {0}
    assert progress.is_training
