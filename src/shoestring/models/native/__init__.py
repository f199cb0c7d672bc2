"""The model families that have stages of their own, with fused kernels."""
