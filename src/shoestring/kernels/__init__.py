"""Native kernels, each beside its PyTorch twin: the reference in tests, and the fallback."""
