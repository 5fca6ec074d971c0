"""The tests' own pacing, with a clock and cores that the test controls."""

import contextlib
from types import SimpleNamespace

import pytest

from support import pacing

pytestmark = pytest.mark.skipif(not pacing._STAT.exists(), reason="idle time is read from /proc")


@pytest.mark.parametrize(("others", "idle_cores", "waited"), [(1, 0, 0), (2, 1, 0.5), (2, 0.1, 3)])
def test_a_test_waits_until_few_run_or_a_core_is_idle(tmp_path, monkeypatch, others, idle_cores, waited):
    running = contextlib.ExitStack()
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += seconds
        if clock.now >= 3:
            running.close()

    clock.sleep = sleep
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "_ALWAYS", 2)
    monkeypatch.setattr(pacing, "_idle_seconds", lambda: idle_cores * clock.now)
    with running:
        for other in range(others):
            running.enter_context(pacing.paced(tmp_path, other))
        with pacing.paced(tmp_path, "last"):
            assert clock.now == pytest.approx(waited, abs=0.05)
