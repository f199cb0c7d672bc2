"""What watches a run: alarms, notifications and trackers. Nothing here knows the model."""
