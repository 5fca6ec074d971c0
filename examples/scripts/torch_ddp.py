"""gangflow run --nodes 2 --nproc-per-node 2 examples/scripts/torch_ddp.py

An ordinary script for torchrun.
"""

import os

import torch
import torch.distributed.nn  # if imported later, it keeps the group alive, whose threads can abort the exit
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

distributed.init_process_group("gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()

# Each rank's rows tell of one weight only, so no rank can learn the others alone.
truth = torch.arange(1.0, size + 1)
torch.manual_seed(rank)
rows = torch.zeros(64, size)
rows[:, rank] = torch.randn(64)

model = DistributedDataParallel(torch.nn.Linear(size, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * size)
for _ in range(60):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(rows)[:, 0], rows @ truth).backward()
    optimizer.step()

weights = model.module.weight.detach()[0]
assert torch.allclose(weights, truth, atol=0.01), weights
print(f"Rank {rank} of {size}, local rank {os.environ.get('LOCAL_RANK', 0)}, has the weights {weights.tolist()}")
distributed.barrier()
del model  # if it outlives its group, PyTorch can deadlock when it is freed
distributed.destroy_process_group()
