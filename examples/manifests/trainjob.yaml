# DDP on three pods. Each rank trains on its own shard, and all must end with the same weights.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: pytorch/pytorch:latest
    numNodes: 3
    resourcesPerNode:
      requests: {cpu: 50m, memory: 512Mi}
    command:
      - torchrun
      - --no-python
      - python3
      - -c
      - |
        import torch
        import torch.distributed as dist
        import torch.distributed.nn  # if imported later, it keeps the group alive, which can abort the exit

        dist.init_process_group("gloo")
        rank, size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(rank)
        x = torch.randn(256, 2)
        y = x @ torch.tensor([[2.0], [-3.0]]) + rank  # only all shards together give the mean rank as bias

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for _ in range(40):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

        mine = torch.cat([p.detach().flatten() for p in model.parameters()])
        everyones = [torch.empty_like(mine) for _ in range(size)]
        dist.all_gather(everyones, mine)
        assert all(torch.equal(mine, theirs) for theirs in everyones)
        print(f"rank {rank} of {size} has the weights {[round(w) for w in mine.tolist()]}")
        dist.barrier()
        del model  # it holds the group too
        dist.destroy_process_group()
