"""What a project's store says was committed, read apart from the scheduler."""

import json
import sys

from gangflow.core.settings import Settings
from gangflow.store import catalog
from gangflow.store.blobs import Blobs
from gangflow.store.folder import FolderStore
from gangflow.store.location import locate, open_store


def ledger(project):
    """The runs, oldest first. Each has its `commits`: every verdict with no cause, with each rank's artifacts."""
    if "METAFLOW_DATASTORE_SYSROOT_S3" in project.env:  # only the project's processes have the bucket's keys
        return json.loads(project.command(sys.executable, __file__).wait().stdout)
    return json.loads(_read(FolderStore(str(project.folder / ".gangflow"))))


def work_done(found):
    """The commits that were not copied from an earlier run."""
    return [commit for run in found for commit in run["commits"] if commit["made_by"] == run["id"]]


def _read(store):
    found = [
        {
            "id": run["id"],
            "origin": run["origin"],
            "state": (records.end() or {}).get("state"),
            "commits": list(_commits(records)),
        }
        for records, run in catalog.newest_first(store)
    ]
    return json.dumps(found[::-1])


def _commits(records):
    load = Blobs(records.store).load
    for task in records.task_ids():
        for verdict in records.verdicts(task):
            if not verdict["cause"]:
                ranks = [{name: load(ref) for name, ref in each["artifacts"].items()} for each in verdict["results"]]
                yield {"task": task, "attempt": verdict["attempt"], "made_by": verdict["made_by"], "ranks": ranks}


if __name__ == "__main__":
    print(_read(open_store(locate(Settings.load()))))
