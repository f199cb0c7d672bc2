"""Changing a model's shape or rank during a run."""
