"""What looks after a run: watchdog, mirror, notifications, trackers and signals. Nothing here knows the model."""
