"""Runs written straight into a store, for tests that need many or old ones."""

import collections

from gangflow.core.settings import Settings
from gangflow.runner.lifecycle import new_run
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords, new_verdict


def add_run(store, time, run_id=None, user="tester", state="succeeded", flow="F", artifacts=(), **fields):
    run_id = run_id or str(int(time * 1e6))
    run = new_run(flow, "flow", Settings({"the test": {"GANGFLOW_USER": user}}))
    graph = {"start": "end", "end": "end", "steps": {"end": {"transition": "end", "next": [], "is_join": False}}}
    records = RunRecords(store, flow, run_id)
    records.register(run | {"id": run_id, "time": time, "graph": graph} | fields)
    if state == "succeeded":
        result = {"artifacts": {name: Blobs(store).dump(value) for name, value in dict(artifacts).items()}}
        spec = {"size": 1, "nproc": 1, "lineage": "", "run": run_id, "program": {}, "work": {}}
        records.conclude("end", new_verdict(spec, 0, {0: result}))
    if state:
        records.finish({"state": state, "time": time, "report": None})
    return records


class CountingStore:
    """In memory, so that 10,000 runs are quick to write."""

    url = "/counted/.gangflow"

    def __init__(self):
        self.values, self.below, self.calls = {}, collections.defaultdict(set), 0
        self.bytes = 0  # of the values and keys that were read

    def put(self, key, data):
        self.values[key], parts = bytes(data), key.split("/")
        for depth in range(1, len(parts)):
            self.below["/".join(parts[:depth])].add("/".join(parts[depth:]))

    def create(self, key, data):
        return key not in self.values and not self.put(key, data)

    def delete(self, key):
        self.values.pop(key, None)
        parts = key.split("/")
        for depth in range(1, len(parts)):
            self.below["/".join(parts[:depth])].discard("/".join(parts[depth:]))

    def get(self, key):
        self.calls += 1
        self.bytes += len(self.values.get(key, b""))
        return self.values.get(key)

    def exists(self, key):
        return self.get(key) is not None

    def keys(self, folder):
        self.calls += 1
        self.bytes += sum(map(len, self.below[folder]))
        return sorted(self.below[folder])

    def folders(self, folder):
        return sorted({key.partition("/")[0] for key in self.keys(folder) if "/" in key})
