"""Collects each rank's metrics in its agent, and records those of all ranks in the leader.

    the rank's file of JSON lines (`lines`) ──────────────┐
    TensorBoard's files (`event_files`, `events`) ────────┤
    Kubeflow's progress protocol (`trainer_status`) ──────┼─► `batch` ─ a message ─► `recorder` ─► store/metrics
    CPU, memory, network and GPUs (`resources`, `nvml`) ──┘                          `training`, `naming`

- The task's process only writes to files and to a socket of its agent's, so what it has logged outlasts its crash.
- A brief task that logs nothing loads only `rank`, sends no message and stores no object.
- Nothing that a task logs can fail it. What cannot be used is left out, with one notice.
- Only names and numbers leave an agent, and secrets are hidden in both.
"""
