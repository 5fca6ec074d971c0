"""Every command that a test waits for is checked for tracebacks of gangflow's own."""

import sys
from pathlib import Path

import pytest

import gangflow
from gangflow.gang.agent.config import POD_CODE, POD_WORK
from gangflow.gang.backends.kubernetes.source import ARCHIVE, CONNECT_SCRIPT, FIRST_PART
from support.project import our_frames

PACKAGE = Path(gangflow.__file__).parent


def frame(path):
    return f'[train/1]   File "{path}", line 1, in main'


@pytest.mark.parametrize(
    "root",
    [PACKAGE, f"{ARCHIVE}/gangflow", f"{POD_WORK}/source/gangflow", "/usr/lib/python3.11/site-packages/gangflow"],
)
def test_it_sees_every_file_of_the_package(root):
    paths = [f"{root}/{path.relative_to(PACKAGE)}" for path in PACKAGE.rglob("*.py")]
    assert our_frames("\n".join(map(frame, paths))) == paths


@pytest.mark.parametrize("path", [CONNECT_SCRIPT, f"{FIRST_PART}/__main__.py"])
def test_it_sees_a_pods_entry_points(path):
    assert our_frames(frame(path)) == [path]


@pytest.mark.parametrize(
    "path",
    [f"{POD_CODE}/flow.py", f"{POD_CODE}/gangflow/models/net.py", "/home/ada/gangflow/examples/flow.py"],
)
def test_it_passes_over_users_files(path):
    assert not our_frames(frame(path))


def test_a_command_that_shows_one_fails_its_test(project):
    command = project.command(sys.executable, "-c", f"print({frame(PACKAGE / 'a/b/c.py')!r})")
    with pytest.raises(AssertionError, match=r"a/b/c\.py"):
        command.wait()
