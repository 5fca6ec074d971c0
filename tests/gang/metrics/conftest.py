import pytest

from gangflow.core.redaction import Redactor
from gangflow.gang.metrics.batch import Batch, Names
from gangflow.store.metrics.columns import decode
from gangflow.store.metrics.reading import plain_step


class Collected(Batch):
    @property
    def points(self):
        """By name, its steps and values."""
        columns = decode(self.message()["body"])
        return {name: list(zip(map(plain_step, it.steps), it.values, strict=True)) for (name, _), it in columns.items()}


@pytest.fixture
def batch():
    redactor = Redactor()
    redactor.add(["hunter2-token", "4111111111111111"])
    return Collected(0, Names(redactor))
