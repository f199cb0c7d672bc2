"""From settings to an open run."""
