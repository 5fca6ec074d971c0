"""Finds hangs, deadlocks and stragglers in a running gang.

    probe.py        in each process that has a process group: reads PyTorch's flight recorder
    stack_hook.py   in each of a rank's Pythons: writes its stacks when `gang/agent/stacks.py` asks
    sampler.py      in its agent: asks the probes, and sees whether the processes are busy, asleep or stopped
    watcher.py      in the leader: takes samples of all ranks when they are due, and tells the user
    diagnosis.py    pure rules: who holds up a gang that stands still, and whether that is a certain deadlock
    stragglers.py   pure rules: who is late for the collectives of a gang that moves

`samples.py` and `processes.py` have the data that they pass on, and `gang/leader/alerts.py` shows what is found.
"""
