"""Every listed back end has the whole protocol, and is chosen for its own gangs and members."""

from types import SimpleNamespace

import pytest

from gangflow.core.gang import Role
from gangflow.core.pod import resolve
from gangflow.core.settings import Settings
from gangflow.gang.backends import base, registry


def lacking(implementation, protocol):
    return [name for name in vars(protocol) if not name.startswith("_") and not hasattr(implementation, name)]


@pytest.mark.parametrize("backend", registry.BACKENDS, ids=lambda backend: backend.name)
def test_it_has_the_whole_protocol(backend):
    context = base.BackendContext(SimpleNamespace(store=None), Settings({}), print, spawner=object())
    assert lacking(backend.create(context), base.Backend) == []
    assert lacking(backend.control(), base.Control) == []


def test_a_role_with_a_pod_runs_on_kubernetes():
    pod, _ = resolve({}, None, Settings({}))
    assert registry.for_roles([Role("worker", 1, pod)]).name == "kubernetes"
    assert registry.for_roles([Role("worker", 1, None)]).name == "local"


def test_a_member_is_reached_through_the_back_end_that_started_it():
    assert registry.for_member({"kubernetes-pod-name": "a-pod"}).name == "kubernetes"
    assert registry.for_member({"host": "a-laptop"}).name == "local"
