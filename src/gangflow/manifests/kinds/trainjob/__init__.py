"""Kubeflow Trainer's TrainJob: its fields, its runtimes, its JobSet and its controller."""
