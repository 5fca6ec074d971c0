"""Steps of 20 ms of pure Python and an all-reduce, for a little longer than one round of the search for stragglers.

A step is a fixed amount of CPU time, so that the machine's changing speed does not count. Rank 0 prints the mean step
in ms, and the percentage of a core that the probe's thread has taken.
"""

import sys
import threading
import time

import torch
import torch.distributed as dist

STEP_SECONDS = 0.02
STEPS = 1050
RECORDED = 2000  # a full recorder takes longest to read


def probe_seconds():
    others = sys._current_frames().keys() - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in others)


dist.init_process_group("gloo")
tensor = torch.zeros(16)
for work in [dist.all_reduce(torch.zeros(1), async_op=True) for _ in range(RECORDED)]:
    work.wait()
began, probed = time.perf_counter(), probe_seconds()
for _ in range(STEPS):
    done = time.thread_time() + STEP_SECONDS
    while time.thread_time() < done:
        pass
    dist.all_reduce(tensor)
seconds = time.perf_counter() - began
if dist.get_rank() == 0:
    print(f"STEP {1000 * seconds / STEPS:.4f} PROBE {100 * (probe_seconds() - probed) / seconds:.4f}")
del work
dist.destroy_process_group()
