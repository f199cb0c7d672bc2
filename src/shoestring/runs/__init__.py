"""The run folder: its lock, settings, metrics and checkpoint manifests. Nothing here needs torch."""
