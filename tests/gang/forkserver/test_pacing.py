"""Imports that nobody waits for give way. The clocks are made up: each module takes 50 ms of a core."""

import importlib.util
import sys

import pytest

from gangflow.gang.forkserver import pacing


class Clocks:
    def __init__(self):
        self.now = self.used = self.slept = 0.0
        self.on_sleep = lambda: None

    def monotonic(self):
        return self.now

    def process_time(self):
        return self.used

    def sleep(self, seconds):
        self.now += seconds
        self.slept += seconds
        self.on_sleep()

    def load(self, modules, waited):
        for _ in range(modules):
            self.used += 0.05
            self.now += 0.05 + waited
            importlib.util.find_spec("no_such_module")


@pytest.fixture
def clocks(monkeypatch):
    monkeypatch.setattr(pacing, "time", Clocks())
    return pacing.time


@pytest.mark.parametrize(("waited", "slept"), [(0, 0), (0.05, 4), (3, 4)], ids=["idle", "contended", "slow disk"])
def test_imports_pause_only_where_they_have_had_to_wait(clocks, tmp_path, waited, slept):
    finders = list(sys.meta_path)
    with pacing.paced(str(tmp_path)):
        clocks.load(10, waited)
    assert clocks.slept == pytest.approx(slept, abs=0.25)
    assert sys.meta_path == finders


def test_a_pause_ends_and_no_other_follows_once_an_attempt_waits(clocks, tmp_path):
    (tmp_path / "paced").touch()
    clocks.on_sleep = (tmp_path / "paced").unlink
    with pacing.paced(str(tmp_path / "paced")):
        clocks.load(10, waited=0.05)
    assert 0 < clocks.slept < 0.05
