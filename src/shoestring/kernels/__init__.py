"""Native kernels, each beside its PyTorch reference: the reference in tests, and the fallback."""
