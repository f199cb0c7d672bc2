"""What fits in a memory budget, and at what cost."""
