"""The stage seam: architectures as lists of stages."""
