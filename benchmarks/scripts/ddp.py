"""A small DDP script whose steps mostly sleep. Rank 0 prints the time of each step, and saves every 5 s."""

import os
import time

import torch
import torch.distributed as dist

STEP_SECONDS = 0.1
STEPS_PER_SAVE = 50
PATH = os.path.join(os.environ["GANGFLOW_CHECKPOINT_DIR"], "state.pt")

dist.init_process_group("gloo")
print("RANK", dist.get_rank(), "IS IN", os.environ.get("METAFLOW_KUBERNETES_POD_NAME"), flush=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step = 0
if os.path.exists(PATH):
    step, weights = torch.load(PATH)
    model.load_state_dict(weights)

while True:
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    step += 1
    if dist.get_rank() == 0:
        print("ATTEMPT", os.environ["TORCHELASTIC_RESTART_COUNT"], "STEP", time.time(), flush=True)
        if step % STEPS_PER_SAVE == 0:
            torch.save((step, model.state_dict()), f"{PATH}.tmp")
            os.replace(f"{PATH}.tmp", PATH)
    time.sleep(STEP_SECONDS)
