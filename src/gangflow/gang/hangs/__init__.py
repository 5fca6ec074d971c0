"""Finds hangs, deadlocks and stragglers in a running gang.

    probe.py            in each process that has a process group: times its waits, and answers its agent
    flight_recorder.py  there too: reads PyTorch's flight recorder
    stack_hook.py       in each of a rank's Pythons: writes its stacks when `gang/agent/stacks.py` asks
    sampler.py          in its agent: asks the probes, and sees whether the processes are busy, asleep or stopped
    watcher.py          in the leader: takes samples of all ranks when they are due, and tells the user
    diagnosis.py        rules: who holds up a gang that stands still, and whether that is a certain deadlock
    stragglers.py       rules: whom the others keep waiting for in a gang that moves
    arrivals.py         rules: how long they have waited, where no probe can time it

`samples.py` and `processes.py` have the data that they pass on, and `gang/leader/alerts.py` shows what is found.
"""
