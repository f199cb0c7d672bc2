"""The store seam: tensors by name, in RAM or on disk, and checkpoints made of them."""
