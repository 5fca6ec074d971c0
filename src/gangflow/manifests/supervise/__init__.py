"""`gangflow run job.yaml --supervise`: a training job or a TrainJob as one of gangflow's own gangs."""
