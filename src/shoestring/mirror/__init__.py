"""A copy of a run's checkpoints on another disk, in a bucket or on the Hub."""
