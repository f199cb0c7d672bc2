"""Layers that own no tensors: each fetches its weights from a `Bench`, and hands its gradients to it."""
