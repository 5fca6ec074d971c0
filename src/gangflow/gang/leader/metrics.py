"""The leader's way to an attempt's metrics. `gang/metrics/recorder.py` does the work, and is loaded when some come."""

from typing import TYPE_CHECKING

from gangflow.core.metrics import Progress
from gangflow.gang import protocol
from gangflow.gang.leader.channel import Channel
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.gang.metrics.recorder import Recorder


class AttemptMetrics:
    """The metrics of all ranks of one attempt."""

    def __init__(self, records: RunRecords, task: str, attempt: int, channel: Channel) -> None:
        self._records = records
        self._task = task
        self._attempt = attempt
        self._channel = channel
        self._recorder: Recorder | None = None

    def progress(self) -> Progress | None:
        return self._recorder.training.progress() if self._recorder else None

    def hear(self, rank: int, report: protocol.Metrics) -> bool:
        """Record a rank's report, and return whether any of its series has reached another step."""
        if not self._recorder:
            from gangflow.gang.metrics.recorder import Recorder

            self._recorder = Recorder(self._records, self._task, self._attempt, self._say)
        moves = self._recorder.training.moves
        self._recorder.hear(rank, report)
        return self._recorder.training.moves != moves

    async def finish(self) -> None:
        """Store what is left, once every rank has ended."""
        if self._recorder:
            await self._recorder.finish()

    def _say(self, text: str) -> None:
        self._channel.emit({"kind": "notice", "task": self._task, "text": text})
