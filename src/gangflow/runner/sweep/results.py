"""The state and the last metrics of each of a sweep's combinations."""

import functools

from gangflow.core.records import CombinationResult
from gangflow.runner import api
from gangflow.runner.sweep import members
from gangflow.store import fetching
from gangflow.store.metrics.reading import TaskMetrics
from gangflow.store.runs import RunRecords

MISSING = "missing"  # the state of a run that was never recorded, or that `gangflow gc` has deleted


def of(sweep: RunRecords) -> list[CombinationResult]:
    """Return the results in the order of the combinations."""
    is_ownerless = functools.cache(lambda: api.has_lost_owner(sweep))  # all have the sweep's driver

    def read(member: members.Member) -> CombinationResult:
        records = member.records
        exists = records.run_record.exists()
        return {
            "values": member.values,
            "run": str(records),
            "state": api.state_of(records, lambda _: is_ownerless()).value if exists else MISSING,
            "metrics": TaskMetrics(records, records.flow).last(),
        }

    return fetching.each(sweep.store, read, members.of(sweep))
