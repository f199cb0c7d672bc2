"""What a run will take, before it starts: `plan`, `benchmark`, `autotune` and `hardware`."""
