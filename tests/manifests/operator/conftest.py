"""Runs the operator's scenarios side by side, and reports each as a test of its own.

A scenario is a test that takes `space`, a namespace of its own, and whose `scenario` mark names a batch. A batch's
scenarios share one set of CRDs, and mostly wait for pods, so one after another they would take many times as long.

The first scenario that pytest reaches takes the whole cluster, plays all of its batch that were selected, and writes
their outcomes to a file. Each scenario then reports its own outcome from there, in whichever of xdist's processes it
lands, and with no turn on the cluster. So the first is listed with the time of all; `-rP` shows each one's own.
"""

import contextlib
import json
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from support import cluster as clusters
from support import pacing

from . import rig

_ENDINGS = (Exception, pytest.fail.Exception, pytest.skip.Exception)


class Batch(NamedTuple):
    prepare: Callable  # takes a namespace, and gives a context in which the scenarios can be played
    at_once: int


BATCHES = {"installed": Batch(rig.installed, at_once=10), "outside": Batch(rig.bare_crds, at_once=3)}


class Turn(NamedTuple):
    """What pytest holds for `space`. The scenario itself gets a `rig.Space`."""

    outcomes: Path
    cluster: clusters.Namespace | None  # only if this test has to play the batch


@pytest.fixture
def space(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent  # which xdist's processes share
    outcomes = folder / f"scenarios-{_batch_of(request.node)}.json"
    with contextlib.ExitStack() as stack:
        if clusters.IS_OURS and not outcomes.exists():
            stack.enter_context(clusters.turn(alone=True))
            stack.enter_context(pacing.of_worker(request.config))
        # Another process may have played the batch while this one waited.
        cluster = None if outcomes.exists() else request.getfixturevalue("own_cluster")
        yield Turn(outcomes, cluster)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    batch = _batch_of(pyfuncitem)
    if not batch:
        return None
    turn = pyfuncitem.funcargs["space"]
    if turn.cluster:
        selected = [item for item in pyfuncitem.session.items if _batch_of(item) == batch]
        partial = turn.outcomes.with_suffix(".partial")
        partial.write_text(json.dumps(_play_all(BATCHES[batch], selected, turn.cluster)))
        partial.rename(turn.outcomes)
    outcome = json.loads(turn.outcomes.read_text())[pyfuncitem.nodeid]
    print(*outcome.get("remarks", ()), sep="\n")
    if "failed" in outcome:
        pytest.fail(outcome["failed"], pytrace=False)
    if "skipped" in outcome:
        pytest.skip(outcome["skipped"])
    return True


def _batch_of(item):
    mark = item.get_closest_marker("scenario")
    return mark.args[0] if mark else None


def _play_all(batch, items, cluster):
    """Return the outcomes by test. An operator that cannot start, or has crashed, fails them all."""
    slow_first = sorted(items, key=lambda item: not item.get_closest_marker("scenario").kwargs.get("is_slow"))
    outcomes = {item.nodeid: {} for item in items}
    pool = ThreadPoolExecutor(batch.at_once)
    try:
        with batch.prepare(cluster), pool:
            for item in slow_first:
                pool.submit(_play, item, cluster, outcomes[item.nodeid])
    except _ENDINGS:
        for outcome in outcomes.values():
            outcome["failed"] = outcome.get("failed", "") + f"The batch has failed:\n{traceback.format_exc()}"
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C or a timeout
    return outcomes


def _play(item, cluster, outcome):
    began = time.monotonic()
    outcome["remarks"] = remarks = []
    try:
        with rig.new_space(cluster.project.home / item.name, cluster.variables) as space:
            space.remarks = remarks
            item.function(space)
    except pytest.skip.Exception as skip:
        outcome["skipped"] = skip.msg
    except BaseException:  # the pool would swallow it, and the scenario would pass
        outcome["failed"] = traceback.format_exc()
    remarks.append(f"played in {time.monotonic() - began:.1f} s")
