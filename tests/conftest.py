import contextlib
import importlib.util
import json
import os
import signal
import sys

import pytest

pytest.register_assert_rewrite("support", "tests.manifests.operator.rig")

from support import cluster as clusters  # noqa: E402
from support import pacing  # noqa: E402
from support.project import Project  # noqa: E402
from support.proxy import Proxy  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped, as CI does")


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_cluster: changes nodes or CRDs, so no other cluster test runs meanwhile")
    config.addinivalue_line("markers", "scenario(batch, is_slow): see tests/manifests/operator/conftest.py")
    # A shell's background job ignores SIGINT, and so would every command that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # likewise, under nohup
    # Messages name the program by its path if it is not on PATH.
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Outside the test's time limit, since it may wait for other processes' tests."""
    if item.get_closest_marker("scenario"):  # its batch takes one turn for all
        return (yield)
    with contextlib.ExitStack() as stack:
        if item.get_closest_marker("cluster") and clusters.KIND:
            stack.enter_context(clusters.turn(bool(item.get_closest_marker("whole_cluster"))))
        stack.enter_context(pacing.of_worker(item.config))
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped, which --no-skips forbids: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("cluster")
        if item.get_closest_marker("scenario"):
            item.add_marker("cluster")
            item.add_marker("whole_cluster")
            item.add_marker(pytest.mark.timeout(900, func_only=True))  # not the wait for its turn
    # While one process has the cluster to itself, the others then have tests that need none.
    items.sort(
        key=lambda item: (not item.get_closest_marker("whole_cluster"), bool(item.get_closest_marker("cluster")))
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("framework") and not importlib.util.find_spec("transformers"):
        pytest.skip("the frameworks are not installed; `make test FRAMEWORKS=1` installs them")


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture
def cluster(project):
    """A fresh namespace, which the project's commands use."""
    if clusters.KIND not in ("testcluster", "kubeconfig"):
        pytest.skip("no cluster: set GANGFLOW_TEST_CLUSTER to `testcluster` or `kubeconfig`")
    with clusters.entered() as variables, contextlib.closing(clusters.Namespace(project, variables)) as namespace:
        yield namespace


@pytest.fixture
def own_cluster(cluster):
    """For tests that change nodes, or use the test cluster's S3 server, files or network."""
    if not clusters.IS_OURS:
        pytest.skip("needs the project's own test cluster")
    return cluster


@pytest.fixture
def api(own_cluster):
    """Stands between the launcher and the real API server."""
    config = json.loads(json.dumps(own_cluster.config))
    with contextlib.closing(Proxy(config["clusters"][0]["cluster"]["server"])) as proxy:
        config["clusters"][0]["cluster"] = {"server": proxy.url}
        own_cluster.use(config)
        yield proxy


@pytest.fixture
def torch_image(project, cluster):
    if not clusters.TORCH_IMAGE:
        pytest.skip("set GANGFLOW_TEST_FRAMEWORKS_IMAGE to an image with the frameworks")
    project.env["GANGFLOW_KUBERNETES_CONTAINER_IMAGE"] = clusters.TORCH_IMAGE
    return clusters.TORCH_IMAGE


@pytest.fixture(params=["local", pytest.param("kubernetes", marks=pytest.mark.cluster)])
def on(request):
    """Runs a test on each back end. It is the decorator to put on the steps under test, or to pass to `--with`."""
    if request.param == "local":
        return "resources"  # which has no effect locally
    request.getfixturevalue("cluster")
    return "kubernetes"
