"""The systems that are compared, and how each starts the script on two pods."""

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gangflow.gang.backends.kubernetes.render_pod import merged
from support import cluster as clusters

from .testbed import RUN_LABEL, SHARED

SCRIPT = Path(__file__).with_name("train.py")
RANKS = 2
RESTARTS = 1000
_ON_THE_VOLUME = f"{SHARED}/train.py --shared {SHARED} --checkpoints {SHARED}/checkpoints"
_CPU = "0.05"
_MEMORY = "1Gi"


class System(NamedTuple):
    name: str
    start: Callable  # given the namespace, a run's name and folder, and its pods' template; returns a launcher or None
    spares: int = 0
    settling_seconds: float = 0  # for what it loads after a start or a recovery, which counts towards that fault


def _gangflow(space, run, folder, template, spares=0):
    """With its default settings. The checkpoints are a durable folder, which it keeps in a bucket."""
    shutil.copy(SCRIPT, space.project.folder)
    pods = f"kubernetes:image={clusters.TORCH_IMAGE},cpu={_CPU},memory={_MEMORY},pod_overlay={json.dumps(template)}"
    options = ["--with", pods, "--nodes", RANKS, "--retries", RESTARTS, "--checkpoint-dir", "checkpoints"]
    if spares:
        options += ["--spares", spares]
    settings = {
        "GANGFLOW_KUBERNETES_JOBSET": "false",  # which is what it does on a cluster with no operator
        "METAFLOW_DATASTORE_SYSROOT_S3": f"s3://test/{space.name}/{run}",  # so it knows of no earlier run's bad node
    }
    return space.project.launch(*options, SCRIPT.name, "--shared", SHARED, "--checkpoints", "checkpoints", env=settings)


def _torchrun(space, run, folder, template, variables=""):
    """A failed agent restarts in its pod, which is sooner than the Job would replace that pod."""
    command = (
        f"{variables} exec python3 -m torch.distributed.run --nnodes {RANKS} --nproc-per-node 1 "
        f"--max-restarts {RESTARTS} --rdzv-backend c10d --rdzv-id {run} --rdzv-endpoint {run}-0.{run}:29400 "
        f'--rdzv-conf is_host="$(test $JOB_COMPLETION_INDEX = 0 && echo 1 || echo 0)" {_ON_THE_VOLUME}'
    )
    job = _job(folder, template, command, RESTARTS, restartPolicy="OnFailure", subdomain=run)
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {RUN_LABEL: run}}
    space.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": run}, "spec": service})
    space.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": run}, "spec": job})


def _jobset(space, run, folder, template):
    """Its pods run Python, which starts sooner than torchrun. That is not process 1, so SIGTERM ends it at once."""
    command = (
        f"RANK=$JOB_COMPLETION_INDEX WORLD_SIZE={RANKS} MASTER_ADDR={run}-main-0-0.{run} MASTER_PORT=29500 "
        f"exec python3 {_ON_THE_VOLUME}"
    )
    job = _job(folder, template, command, 0, restartPolicy="Never", shareProcessNamespace=True)
    spec = {
        "failurePolicy": {"maxRestarts": RESTARTS, "restartStrategy": "Recreate"},
        "replicatedJobs": [{"name": "main", "template": {"spec": job}}],
    }
    space.apply({"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": run}, "spec": spec})


def _job(folder, template, command, backoff_limit, **pod):
    """Return an Indexed Job's spec, and put the script on its volume."""
    shutil.copy(SCRIPT, folder)
    main = {
        "name": "main",
        "image": clusters.TORCH_IMAGE,
        "command": ["sh", "-c", command],
        "resources": {"requests": {"cpu": _CPU, "memory": _MEMORY}},
    }
    return {
        "completionMode": "Indexed",
        "completions": RANKS,
        "parallelism": RANKS,
        "backoffLimit": backoff_limit,
        "template": merged(template, {"spec": {"containers": [main], **pod}}),
    }


SYSTEMS = {
    system.name: system
    for system in (
        System("gangflow-spare", functools.partial(_gangflow, spares=1), spares=1, settling_seconds=20),
        System("gangflow", _gangflow, settling_seconds=20),
        System("jobset", _jobset),
        System("torchrun-unshared", functools.partial(_torchrun, variables="TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")),
        System("torchrun", _torchrun),
    )
}
