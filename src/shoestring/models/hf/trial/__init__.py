"""Trying a model on made-up weights, to find its stages and what they cost."""
