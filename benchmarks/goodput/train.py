"""The DDP script that every system runs. A step mostly sleeps, and rank 0 saves every 50 steps, which is every 5 s.

It appends a line of JSON to `log` in the shared folder when a rank has started, and when rank 0 has made a step.
A step raises if that folder has a file `raise-NAME`, where NAME is that of its process or of its node.
"""

import argparse
import datetime
import hashlib
import json
import os
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS_PER_SAVE = 50
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=20)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shared", type=Path, required=True)
parser.add_argument("--checkpoints", type=Path, required=True)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--sleep", type=float, default=0.1)
options = parser.parse_args()

process = uuid.uuid4().hex[:12]
node = os.environ.get("NODE_NAME")
checkpoint = options.checkpoints / "state.pt"


def log(**fields):
    with open(options.shared / "log", "a") as file:
        file.write(json.dumps({"time": time.time(), "process": process, **fields}) + "\n")


def digest(model):
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    return hashlib.sha256(weights).hexdigest()[:16]


dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
step = 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    step = state["step"]
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
log(rank=rank, node=node, pod=os.environ.get("POD_NAME"), pid=os.getpid())

while step < options.steps:
    for name in (process, node):
        if (options.shared / f"raise-{name}").exists():
            raise RuntimeError("the step has failed")
    time.sleep(options.sleep)
    batch = torch.randn(8, 17, generator=torch.Generator().manual_seed(step * dist.get_world_size() + rank))
    optimizer.zero_grad()
    (model(batch[:, :16]) - batch[:, 16:]).square().mean().backward()
    optimizer.step()
    step += 1
    if rank == 0:
        if step % STEPS_PER_SAVE == 0:
            options.checkpoints.mkdir(exist_ok=True)
            partial = checkpoint.with_suffix(".tmp")
            torch.save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, partial)
            partial.replace(checkpoint)
        log(step=step, weights=digest(model), saved=step % STEPS_PER_SAVE == 0)
dist.destroy_process_group()
