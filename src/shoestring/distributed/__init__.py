"""Training on several processes: the process group, the coordinator and its workers, and gradient exchange."""
