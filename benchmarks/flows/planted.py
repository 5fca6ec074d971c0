"""A gang that trains with DDP over Gloo, and has one fault after another. `benchmarks/hangs.py` plants them.

Rank 0 reads the file `plan` before each step, and broadcasts it: the number of the trial, and the rank to be faulty.
"""

import itertools
import os
import random
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from gangflow import FlowSpec, Parameter, current, parallel, step

STEP_SECONDS = 0.1
END = -2


def plan():
    return [int(word) for word in Path("plan").read_text().split()]


def chatter():
    while True:
        print("still here")
        time.sleep(0.5)


def read_shard(trial):
    while plan()[0] == trial and plan()[1] >= 0:
        time.sleep(0.2)


class Planted(FlowSpec):
    fault = Parameter("fault", default="healthy")
    ranks = Parameter("ranks", default=4)

    @step
    def start(self):
        self.next(self.train, num_parallel=self.ranks)

    @parallel
    @step
    def train(self):
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        Path(f"pid-{rank}").write_text(str(os.getpid()))
        model = torch.nn.Linear(16, 1)
        if self.fault in ("hang", "stop", "slow"):  # the others restart, and DDP takes seconds to import
            model = torch.nn.parallel.DistributedDataParallel(model)
        if self.fault == "hang" and rank == 0:
            threading.Thread(target=chatter, daemon=True).start()
        for number in itertools.count():
            order = torch.tensor(plan() if rank == 0 else [0, 0])
            dist.broadcast(order, 0)
            trial, faulty = order.tolist()
            if faulty == END:
                break
            if self.fault == "healthy" and trial > current.retry_count:
                raise RuntimeError("this run is over, and the next attempt is another")
            if rank == 0:
                Path("progress").write_text(f"{current.retry_count} {number}")
            self.train_step(model, trial, self.fault if faulty == rank else "", number)
        del model
        dist.destroy_process_group()
        self.next(self.join)

    def train_step(self, model, trial, fault, number):
        time.sleep(STEP_SECONDS * random.uniform(0.9, 1.1) * (1.3 if fault == "slow" else 1))
        if fault == "hang":
            read_shard(trial)
        if self.fault == "healthy" and dist.get_rank() == 0 and number % 50 == 30:
            time.sleep(1)  # a save
        loss = model(torch.randn(8, 16)).square().mean()
        loss.backward()
        if fault == "skip":
            Path(f"skipped-{trial}").touch()
        else:
            dist.all_reduce(loss.detach())

    @step
    def join(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    Planted()
