"""examples/repository, run in pods as it is, and disturbed at the worst moments."""

import contextlib
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from chaos.rounds import id_in_container, parents_with
from chaos.script_round import GATEWAY

from support import repositories
from support.project import eventually
from support.stepping import Stepped
from support.uploads import HoldingProxy

EXAMPLE = Path(__file__).parents[2] / "examples" / "repository"
OPTIONS = "--nodes", 2, "--with", "kubernetes", "--include", "data", "--output", "out", "--retries", 2
PATIENCE = 240


class Board:
    """TensorBoard's reader, which stays open on a folder."""

    def __init__(self, out):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        self._folder = out / "tensorboard"
        self._reader = EventAccumulator(str(self._folder))

    def losses(self):
        """Each step with its loss, in the order in which they are shown."""
        if self._folder.exists():
            self._reader.Reload()
        events = self._reader.Scalars("loss") if self._reader.Tags()["scalars"] else []
        return [(event.step, event.value) for event in events]


def weights(checkpoint, scratch):
    """The bytes of each of the model's tensors. Every shard is read."""
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(checkpoint, scratch)
    return {name: tensor.numpy().tobytes() for name, tensor in torch.load(scratch)["model"].items()}


def install(project, folder):
    """Set the example up as its README says, in a new environment. Returns that environment's Python."""
    leftovers = shutil.ignore_patterns("out", "data", "*.egg-info", "__pycache__", ".git", ".gangflow")
    shutil.copytree(EXAMPLE, project.folder, ignore=leftovers, dirs_exist_ok=True)
    repositories.commit(project.folder)
    python, _ = repositories.environment(folder)
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    project.command(python, "-m", "pip", "install", *offline, "-e", ".").wait()
    project.command(python, "-m", "waves.data").wait()
    return python


def train_undisturbed(project, python, out):
    """Train with torchrun alone, and move its out/ to that path."""
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = python, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting
    project.command(*torchrun, "train.py", env={"GLOO_SOCKET_IFNAME": "lo"}).wait()
    (project.folder / "out").rename(out)


def processes(cluster, node):
    """The ids of a pod's processes. The test cluster's containers run on this machine."""
    return parents_with(f"METAFLOW_KUBERNETES_POD_NAME={cluster.pod(node)}")


def rank_one(cluster, run, attempt):
    """Its process, stopped while it is still importing PyTorch."""
    marks = f"METAFLOW_KUBERNETES_POD_NAMESPACE={cluster.name}", "RANK=1", f"TORCHELASTIC_RESTART_COUNT={attempt}"

    def find():
        assert run.code is None, run.text
        return set.intersection(*(set(parents_with(mark)) for mark in marks))

    return Stepped(min(eventually(find, PATIENCE, lambda: run.text)))


@pytest.mark.framework
@pytest.mark.timeout(900)
def test_a_repository_loses_no_work_to_a_killed_rank_and_a_vanished_pod(project, own_cluster, torch_image, tmp_path):
    out, undisturbed = project.folder / "out", tmp_path / "undisturbed"
    python = install(project, tmp_path / "environment")
    train_undisturbed(project, python, undisturbed)
    losses = Board(undisturbed).losses()
    assert [step for step, _ in losses] == list(range(1, 61))
    board = Board(out)

    def wait_for_laptop(step):
        def has_arrived():
            assert run.code is None, run.text
            return (out / f"step-{step:06}" / ".metadata").exists() and board.losses()[:step] == losses[:step]

        eventually(has_arrived, PATIENCE, lambda: f"step {step} on the laptop:\n{run.text}")

    own_cluster.use_s3()
    with contextlib.closing(HoldingProxy(project.env["METAFLOW_S3_ENDPOINT_URL"], GATEWAY)) as proxy:
        project.env["METAFLOW_S3_ENDPOINT_URL"] = proxy.url
        # With an option of Python's, each attempt starts afresh, and so can be stopped before it trains.
        run = project.command(python, "-m", "gangflow", "run", *OPTIONS, "python", "-u", "train.py")

        # Rank 1 is killed with the first bytes of a shard written.
        rank = rank_one(own_cluster, run, attempt=0)
        rank.run_until_made("out/step-000030")
        wait_for_laptop(20)
        rank.run_until_written("out/step-000030")
        shard = "step-000030/__1_0.distcp"
        whole_size = (undisturbed / "step-000060" / "__1_0.distcp").stat().st_size
        assert 0 < rank.files_being_written()[f"out/{shard}"] < whole_size
        os.kill(rank.pid, signal.SIGKILL)

        # Rank 0's pod vanishes while it uploads step 40, by when it has deleted step 20.
        rank = rank_one(own_cluster, run, attempt=1)
        rank.run_until_made("out/step-000040")
        wait_for_laptop(30)
        (pod,) = own_cluster.get("pods", f"--field-selector=metadata.name={own_cluster.pod(0)}")
        proxy.victim = pod["status"]["podIP"]
        rank.run_until_made("out/step-000050")
        assert "/files/data/" in eventually(lambda: proxy.held, PATIENCE, lambda: run.text)[0]
        (first,) = [pid for pid in processes(own_cluster, 0) if id_in_container(pid) == 1]
        os.kill(first, signal.SIGKILL)  # the kernel kills the rest of the pod with it
        proxy.victim = None
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank.pid, signal.SIGCONT)

        run.wait(timeout=2 * PATIENCE)

    for number in (0, 1):
        assert re.findall(rf"rank {number}\] Starting after step (\d+)", run.stdout) == ["0", "20", "30"], run.text
    assert sorted(os.listdir(out)) == ["step-000050", "step-000060", "tensorboard"]
    for name in ("step-000050", "step-000060"):
        assert sorted(os.listdir(out / name)) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
        assert weights(out / name, tmp_path / "ours.pt") == weights(undisturbed / name, tmp_path / "theirs.pt")
    assert board.losses() == losses
    assert not repositories.git(project.folder, "status", "--porcelain")
