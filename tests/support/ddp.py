"""Real DDP in a manifest's two pods, of which rank 1 fails once in the middle of training."""

from gangflow.manifests import restart
from support.cluster import TORCH_IMAGE
from support.manifests import container, template

# Its state is in the working folder. The failing rank's sockets close well before its end, so its peer exits first.
CODE = """
    import torch, torch.distributed as dist, torch.distributed.nn
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    x = torch.randn(64, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in range(40):
        if (rank, step) == (1, 5) and not os.path.exists("failed"):
            open("failed", "w")
            say("TOP-SECRET: a bad batch")
            # The exec ends Gloo's threads, which would abort if their descriptors were closed under them.
            ending = "import os, time; os.closerange(3, 1000); time.sleep(2); os._exit(1)"
            os.execv(sys.executable, [sys.executable, "-c", ending])
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), 3 * x + 4 * rank).backward()
        optimizer.step()
    result([round(weight.item()) for weight in model.parameters()])
    dist.barrier()
    os._exit(0)
"""
WEIGHTS = [3, 2]  # only both shards together give that bias


def pod(folder, name, code=CODE):
    main = container(code, name, workingDir=str(folder), volumeMounts=[{"name": "state", "mountPath": str(folder)}])
    volumes = [{"name": "state", "hostPath": {"path": str(folder)}}]
    return template(main | {"image": TORCH_IMAGE or "unused"}, volumes=volumes, terminationGracePeriodSeconds=5)


def as_gang(job):
    job["metadata"]["annotations"] = {restart.ANNOTATION: "gang"}
    return job
