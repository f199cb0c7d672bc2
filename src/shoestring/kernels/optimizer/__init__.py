"""The kernels of an update, and the small types in which weights and optimizer state are stored."""
